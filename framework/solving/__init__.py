"""Solvers for use inside a model. They iterate without derivatives, which come from the implicit function theorem.

roots.py and fitting.py have the public functions, which take trees. The other files work on flat vectors of values.
"""
