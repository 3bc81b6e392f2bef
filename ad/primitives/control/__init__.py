"""Loops, branches and maps: the primitives that hold graphs, and the interpreter of vmap, which falls back on a map."""
