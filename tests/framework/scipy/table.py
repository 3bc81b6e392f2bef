"""The format of the table that test_table.py checks. Its rows are the ``ROWS`` of each ``*_rows.py`` beside it."""

import zlib

import numpy as np


class Row:
    """``f(sp, *args)`` gives a tree of arrays, and is called with ``scipy`` and with ``flatgrad.scipy`` as ``sp``.

    An argument is an array, a float, or a shape, which becomes random float64 numbers between 0.2 and 0.9. All are
    traced; ``f`` closes over the rest. ``rtol`` is for the value, against SciPy's, and ``slope`` for derivatives up
    to ``order``, against differences with this ``step``. With ``loops``, shapes depend on the values, so ``vmap``
    falls back on a loop.

    CI checks the value and the first derivatives of every row that is not ``slow``, and compiles the rows of a file
    that say ``compiled`` together. The slow tests check everything of every row.
    """

    def __init__(
        self, name, f, *args, rtol=1e-10, slope=1e-6, step=1e-4, order=2, compiled=False, slow=False, loops=False
    ):
        self.loops = loops
        self.name, self.f, self.order, self.compiled, self.slow = name, f, order, compiled, slow
        self.rtol, self.slope, self.step = rtol, slope, step
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.args = tuple(rng.uniform(0.2, 0.9, x) if type(x) is tuple else x for x in args)
        self.args = tuple(np.asarray(x)[()] for x in self.args)
