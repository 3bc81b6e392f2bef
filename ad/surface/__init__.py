"""NumPy's functions on traced arrays, written as compositions of the primitives. Importing registers them."""

from flatgrad.ad.surface import creation, indexing, products, reductions, shapes, ufuncs

__all__ = ["creation", "indexing", "products", "reductions", "shapes", "ufuncs"]
