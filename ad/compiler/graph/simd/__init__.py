"""Masked vectorisation: the elements of a map run in the lanes of a vector."""
