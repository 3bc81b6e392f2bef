"""The GPU target: partitions a program into launches, generates their CUDA C, and runs them through CuPy."""
