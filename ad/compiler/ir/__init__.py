"""The loop-level IR: typed statements on scalars and pointers, with a printer and a verifier. It holds no C."""
