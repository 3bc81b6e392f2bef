"""Derivatives at points where the chain rule fails although the function has one.

Code takes a shortcut where two numbers are equal, or a zero meets the infinite slope of a root. ``ties.py`` finds such
a tie, with the help of ``facts.py``. ``probe.py`` asks whether it moves with the inputs. If it does, ``limits.py``
takes the derivative from nearby points, and ``primitive.py`` does so in compiled code.
"""
