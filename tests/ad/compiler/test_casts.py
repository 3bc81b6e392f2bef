"""Conversions that C leaves undefined, and that differ between processors."""

import numpy as np
import pytest

import flatgrad as fg


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_that_do_not_fit_become_the_integers_of_this_processor(dtype):
    """NumPy casts one number at a time here, because its vector loops give other integers."""
    sizes = [0.5, 1.5, 300.5, 7e4, 2**31 - 1, 2**31, 3e9, 2**32, 5e9 + 512, 2**63, 1e19, 2**64, 1e30, np.inf, np.nan]
    x, codes = np.array([*sizes, *np.negative(sizes)], dtype), "bBhHiIqQ"
    with np.errstate(invalid="ignore"):
        for code, found in zip(codes, fg.jit(lambda x: list(map(x.astype, codes)))(x), strict=True):
            assert found.tolist() == [number.astype(code) for number in x], code
