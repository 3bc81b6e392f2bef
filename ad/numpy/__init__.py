"""NumPy on traced values: the array that users hold, its functions, and where their trees enter a transform."""
