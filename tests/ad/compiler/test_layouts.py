"""What a later NumPy or Python would look like: our copies of their structs no longer fit."""

import ctypes

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler import pipeline
from flatgrad.ad.compiler.cpu.runtime import executable, watching
from flatgrad.ad.compiler.render.text import header
from flatgrad.ad.primitives import draws, fourier, ufunc_loops

X = np.array([0.3, 0.7])


def test_the_layouts_here_are_known():
    fg.jit(lambda x: x + 1)(X)
    assert executable._runtimes and fourier.numpys_loops() and draws.numpys_functions()
    assert -1 not in watching._offsets()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{ char *data;", "{ char *other, *data;"),
        ("*shape, *strides;", "*strides, *shape;"),
        ("*base, *dtype;", "*dtype, *base;"),
        ("WRITEABLE = 0x400", "WRITEABLE = 0x200"),
        ("ALIGNED = 0x100", "ALIGNED = 0x1"),
        ("code, byte_order;", "code, other, byte_order;"),
        ("(x) + header_size)", "(x) + header_size + 8)"),
    ],
)
@pytest.mark.sampled
def test_unknown_arrays_are_left_to_numpy(old, new, monkeypatch, request):
    assert old in header("python.h")
    monkeypatch.setattr(executable, "header", lambda name: header(name).replace(old, new))
    monkeypatch.setattr(executable, "_runtimes", [])
    pipeline._warn_of_no_compiler.cache_clear()
    request.addfinalizer(pipeline._warn_of_no_compiler.cache_clear)
    f = fg.jit(lambda x, scale: np.sin(x) * scale)
    with pytest.warns(UserWarning, match=f"NumPy {np.__version__} lay out"):
        assert_same(f(X, 2.0), np.sin(X) * 2)
    assert_same(f(X, 3.0), np.sin(X) * 3)


def test_unknown_ufuncs_are_not_called_from_c(monkeypatch):
    first, *rest = ufunc_loops._UfuncObject._fields_

    class Shifted(ctypes.Structure):
        _fields_ = (first, ("other", ctypes.c_void_p), *rest)

    monkeypatch.setattr(ufunc_loops, "_UfuncObject", Shifted)
    assert fourier.numpys_loops.__wrapped__() == ufunc_loops.linalg_ufuncs.__wrapped__() == []


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("_BITGEN", ("bit_generator", "state", "next_uint32", "next_uint64", "next_double")),
        ("_BINOMIAL_WORDS", 8),
        ("NUMPYS", ("standard_exponential", *draws.NUMPYS[1:])),
    ],
)
def test_unknown_generators_draw_in_python(name, other, monkeypatch):
    monkeypatch.setattr(draws, name, other)
    monkeypatch.setattr(draws, "numpys_functions", draws.numpys_functions.__wrapped__)
    assert draws.numpys_functions() is None
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    assert_same(fg.jit(lambda x: x + ours.normal(size=2))(X), X + theirs.normal(size=2))


def test_unknown_cells_are_checked_in_python(monkeypatch):
    monkeypatch.setattr(watching, "_offsets", lambda: (-1, -1, -1))
    step = np.sin
    f = fg.jit(lambda x: step(x))
    for step in (np.sin, np.sin, np.sin, np.cos):
        assert_same(f(X), step(X))
