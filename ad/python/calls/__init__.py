"""Redirects calls: the user's functions are rewritten, and those of Python, NumPy and SciPy are replaced as needed."""
