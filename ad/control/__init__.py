"""Loops, branches and maps: primitives that hold graphs, and the functions that users call to make them."""
