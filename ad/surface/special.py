"""The ufuncs of `scipy.special` on traced arrays."""
