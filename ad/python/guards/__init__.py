"""What a jitted function reads and writes outside itself, and the code that checks and repeats that on every call."""
