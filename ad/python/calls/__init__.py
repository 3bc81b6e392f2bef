"""What runs in place of a call: the user's functions rewritten, and Python's, NumPy's and SciPy's redirected."""
