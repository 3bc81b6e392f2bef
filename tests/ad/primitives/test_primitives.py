"""One table over the primitives: each against finite differences, and compiled against NumPy."""

import numpy as np
import pytest
from oracles import check_batched, check_compiled, check_everything
from primitives import CASES, DTYPES, UFUNCS, A, B, Z, check_awkward_values, has_loop, operands

import flatgrad as fg


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_primitive(name):
    check_everything(*CASES[name])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("ufunc", "x"),
    [(u, x) for u in UFUNCS for x in (A, Z) if has_loop(u, x.dtype)],
    ids=lambda x: getattr(x, "__name__", None) or str(x.dtype),
)
def test_elementwise_derivatives(ufunc, x):
    if x.dtype.kind == "c" and ufunc in (np.maximum, np.minimum):
        x = x + np.arange(5) / 100
    check_everything(ufunc, *operands(ufunc, x))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
def test_compiled_ufuncs_match_numpy_at_awkward_values(dtype):
    check_awkward_values(dtype, fg.jit)


@pytest.mark.parametrize("dtype", ["?", "i4", "u1", "f2", "f4"])
def test_other_dtypes(dtype):
    def f(a, b):
        return (
            a @ b,
            a.sum(0),
            a.max(1),
            a.any(0),
            a.all(),
            a.argmax(),
            np.concatenate([a, b.T])[[1, 4]],
            a.astype("f8"),
        )

    args = [(4 * x - 1).astype(dtype) for x in (A, B)]
    check_compiled(f, args, differentiable=False)
    if dtype[0] != "f":
        check_batched(f, args)
