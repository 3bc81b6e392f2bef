"""Graph to graph: work is divided among the members of a map, and members are put into the lanes of a vector."""
