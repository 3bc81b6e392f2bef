"""From steps to IR for a GPU: launches across the grid, and the work of a thread group."""
