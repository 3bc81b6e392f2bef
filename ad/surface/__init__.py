"""NumPy's functions on traced arrays, written as compositions of the primitives. Importing registers them."""

from flatgrad.ad.surface import (
    creation,
    cumulative,
    fft,
    indexing,
    linalg,
    products,
    reductions,
    shapes,
    sorting,
    special,
    ufuncs,
)

__all__ = [
    "creation",
    "cumulative",
    "fft",
    "indexing",
    "linalg",
    "products",
    "reductions",
    "shapes",
    "sorting",
    "special",
    "ufuncs",
]
