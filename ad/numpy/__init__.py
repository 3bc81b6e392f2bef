"""NumPy on traced values: the array that user code holds, its functions, and the flattening of users' trees."""
