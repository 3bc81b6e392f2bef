"""Passes from graph to graph.

``loops.py`` optimises the user's loops as they are recorded, before any derivative is taken, so that an adjoint is as
parallel as its loop.
"""
