"""Sparse Jacobians: ``dependence`` reads the pattern from a graph, and ``colouring`` computes its entries."""
