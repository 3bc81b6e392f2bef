"""The traced sparse array. SciPy's functions are in ``flatgrad.scipy``."""
