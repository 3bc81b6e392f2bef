"""Solvers that sit inside a model. They iterate without derivatives, and get them from the implicit function theorem.

``roots`` and ``fitting`` are the public functions, on trees. The others work on vectors of values.
"""
