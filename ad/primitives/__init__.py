"""The primitives: the fixed set of operations that the interpreters and the compiler know, each with its rules."""
