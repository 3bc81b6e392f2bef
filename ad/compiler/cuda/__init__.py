"""The GPU target: which steps go where, their CUDA C, and the run that launches them through CuPy."""
