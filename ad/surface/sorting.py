"""Sorting, searching and order statistics."""
