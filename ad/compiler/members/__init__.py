"""Graph to graph: the members of a map run in the lanes of a vector, and add into shared totals."""
