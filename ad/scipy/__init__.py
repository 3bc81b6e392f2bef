"""What SciPy offers beyond NumPy, in terms of primitives: linear algebra, special functions and sparse arrays."""
