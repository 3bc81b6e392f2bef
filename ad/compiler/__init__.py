"""From a graph to native code. ``graph``, ``kernels`` and ``ir`` are its three levels, and ``schedule`` and ``render``
lead from the second to the third and on to C. ``cpu`` and ``cuda`` add what is particular to a target.
"""
