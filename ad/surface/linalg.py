"""`np.linalg` on traced arrays."""
