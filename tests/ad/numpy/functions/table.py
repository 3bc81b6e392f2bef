"""The format of the table that test_table.py checks. Its rows are the ``ROWS`` of each ``*_rows.py`` beside it."""

import zlib

import numpy as np


class Row:
    """One call of the functions in ``names``: their names in the registry, separated by spaces.

    An argument is an array or a shape. A shape becomes random numbers between 0.2 and 0.9: float64, float32 and,
    unless ``real``, complex128. An array is passed as it is, and in single precision for the check of dtypes.
    ``f`` returns a tree of arrays. With ``concrete`` it needs the numbers, so jit specialises or falls back,
    and vmap loops.
    ``order`` and ``rtol`` are those of the comparison with finite differences.
    """

    def __init__(self, names, f, *args, real=False, concrete=False, order=2, rtol=1e-6):
        self.names, self.f, self.args = names.split(), f, args
        self.concrete, self.order, self.rtol = concrete, order, rtol
        self.kinds = ["real"] if real or tuple not in map(type, args) else ["real", "complex"]

    def arguments(self, kind):
        rng = np.random.default_rng(zlib.crc32(self.names[0].encode()))

        def draw(shape):
            x = rng.uniform(0.2, 0.9, shape)
            return (x + 1j * rng.uniform(0.2, 0.9, shape) if kind == "complex" else x)[()]

        return tuple(draw(arg) if type(arg) is tuple else arg for arg in self.args)
