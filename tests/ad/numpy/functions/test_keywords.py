"""Keywords, odd shapes and other dtypes: each call gives what NumPy gives, or fails where NumPy fails."""

import functools
import itertools
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracles import assert_same

import flatgrad as fg
from flatgrad import tree

BASE = np.array([[3, 1, 0, 2], [1, 4, 2, 2], [5, 0, 1, 3]])
MASK = BASE % 2 == 1
FAILURES = (ValueError, IndexError, ZeroDivisionError, RuntimeError)
ARRAYS = [
    *((BASE * 0.7 - 1).astype(dtype) for dtype in ("f8", "f4")),
    *(BASE.astype(dtype) for dtype in ("i8", "i1", "u1", "?")),
    (BASE + 0.5j * BASE[::-1]).astype("c8"),
    BASE[0] * 0.5,
    BASE[:1, :1] * 0.5,
    BASE.reshape(2, 3, 2) * 0.5,
    np.zeros((0, 4)),
    np.array(1.5),
]
EACH = """
    fabs deg2rad modf frexp fix round angle sinc nan_to_num isreal isposinf flip flipud fliplr rot90 atleast_1d
    atleast_2d atleast_3d diagonal diag diagflat trace tril triu var std ptp average cov corrcoef nansum nanprod nanmean
    nanvar nanmax nanargmin diff ediff1d gradient trapezoid unwrap vander count_nonzero matrix_transpose unstack
    hstack vstack dstack column_stack meshgrid block ones_like copy
"""
PAIRS = """
    fmax heaviside float_power gcd ldexp isclose array_equal append outer inner vdot vecdot kron dot isin polyval
    convolve broadcast_arrays meshgrid cov
"""
CALLS = {
    **{name: getattr(np, name) for name in EACH.split()},
    **{f"{name}-pair": lambda a, name=name: getattr(np, name)(a, a[-1]) for name in PAIRS.split()},
    "round-decimals": lambda a: (np.round(a * 7, -1), np.round(a * 1.234, 1)),
    "rot90-turns": lambda a: [np.rot90(a, k, (1, 0)) for k in range(-1, 4)],
    "rollaxis": lambda a: [np.rollaxis(a, axis, start) for axis in (0, -1) for start in (0, 1, -1, a.ndim)],
    "meshgrid-options": lambda a: np.meshgrid(a, [1, 2], a, indexing="ij", sparse=True),
    "split-uneven": lambda a: np.split(a, 3, -1),
    "array_split": lambda a: np.array_split(a, 5) + np.array_split(a, [3, 1, 9], -1),
    "diagonal-offsets": lambda a: [np.diagonal(a, k, -1, 0) for k in (-9, -1, 2)],
    "tril-offsets": lambda a: (np.tril(a, -1), np.triu(a, 2)),
    "windows": lambda a: sliding_window_view(a, (2, 2), (-1, -1)),
    "tile": lambda a: (np.tile(a, 2), np.tile(a, (2, 0, 1, 1)), np.tile(a, ())),
    "repeat": lambda a: (np.repeat(a, 0), np.repeat(a, [3], -1)),
    "resize": lambda a: (np.resize(a, 2), np.resize(a, (5, 3))),
    "roll": lambda a: (np.roll(a, -14), np.roll(a, (1, 2))),
    "roll-axes": lambda a: np.roll(a, 1, (0, -1, 0)),
    "delete": lambda a: (np.delete(a, slice(None, None, 2), -1), np.delete(a, []), np.delete(a, [-1, 0, 0])),
    "insert": lambda a: (np.insert(a, 0, 1), np.insert(a, [0], [1, 0]), np.insert(a, slice(1, 3), 1)),
    "insert-rows": lambda a: (np.insert(a, -1, a[..., 0], -1), np.insert(a, [1, 0, 1], a[:1], 0)),
    "take": lambda a: (a.take([]), a.take([[0], [-1]], -1), a.take(99, mode="clip"), a.take(-99, 0, mode="wrap")),
    "take-nothing": lambda a: a[..., :0].take([1], -1, mode="wrap"),
    "take-outside": lambda a: a.take(12),
    "take_along_axis": lambda a: np.take_along_axis(a, np.argmax(a, 0, keepdims=True), 0),
    "choose": lambda a: np.choose(BASE[0], [a, 1], mode="wrap"),
    "select": lambda a: np.select([a == 1, a != 2], [a, 5], default=a + a),
    "piecewise": lambda a: np.piecewise(a, [a == 1], [lambda x, k: k * x, 1], 3),
    "var-options": lambda a: (a.var(-1, keepdims=True, ddof=9), np.std(a, correction=1), np.var(a, mean=a.mean())),
    "var-where": lambda a: (a.var(0, where=MASK), np.nanstd(a, 1, ddof=1, where=MASK)),
    "average-weights": lambda a: np.average(a, (1, 0), BASE.T, True, keepdims=True),
    "average-zero": lambda a: np.average(a, weights=a * 0),
    "cov-options": lambda a: (np.cov(a, rowvar=False, bias=True), np.cov(a, a, ddof=2, fweights=[1, 2, 0, 3])),
    "histogram": lambda a: (np.histogram(a.real * 1, 3), np.histogram(a.real * 1, 4, (0, 4), weights=a * 1.0)),
    "diff-options": lambda a: (np.diff(a, 0), np.diff(a, 9), np.diff(a, 2, 0, prepend=0, append=a)),
    "gradient-spacing": lambda a: np.gradient(a, 0.5, [0, 1, 3, 7], edge_order=2),
    "trapezoid-grid": lambda a: (np.trapezoid(a, a + a, axis=0), np.trapezoid(a, dx=0.3)),
    "unwrap-period": lambda a: (np.unwrap(a, period=4), np.unwrap(a, 2.5, 0, period=3)),
    "linspace": lambda a: [np.linspace(a, 3, n, end, axis=-1) for n in (0, 1, 4) for end in (True, False)],
    "linspace-integers": lambda a: np.linspace(a.real, 9, 3, dtype=int),
    "geomspace": lambda a: (np.geomspace(abs(a) + 1, 9, 3), np.logspace(a, 2, 3, False, base=2)),
    "cross": lambda a: np.cross(a, a[..., ::-1], axis=0),
    "tensordot": lambda a: (np.tensordot(a, a, 0), np.tensordot(a, a, (0, 0)), np.tensordot(a, a.T, 1)),
    "vecdot-axis": lambda a: np.vecdot(a, a, axis=0),
    "apply_along_axis": lambda a: (np.apply_along_axis(np.sum, 0, a), np.apply_along_axis(np.diag, -1, a)),
    "einsum-implicit": lambda a: (np.einsum("ba", a), np.einsum("ij,kj", a, a), np.einsum("Ba,aA", a, a.T)),
    "einsum-ellipsis": lambda a: (np.einsum("...,...", a, a), np.einsum("i...,...->...i", a, a[0])),
    "einsum-lists": lambda a: np.einsum(a, [0, ...], a, [1, ...], [..., 1, 0]),
    "einsum-many": lambda a: np.einsum("ij,kj,kl,,il->l", a, a, a, a[0, 0], a[:1]),
    "einsum-sums": lambda a: (np.einsum("ij->", a), np.einsum("ii", a[:1, :1]), np.einsum("ij,kl->k", a, a)),
    "einsum-mismatch": lambda a: np.einsum("ij,ij", a, a.T),
    "einsum-unknown": lambda a: np.einsum("ij->k", a),
    **{
        f"pad-{mode}-{len(options)}": lambda a, mode=mode, options=options: np.pad(a * 1, (2, 9), mode, **options)
        for mode, options in [
            *((mode, {}) for mode in ("constant", "edge", "wrap", "reflect", "symmetric", "mean", "minimum")),
            ("constant", {"constant_values": (1, 0)}),
            ("linear_ramp", {"end_values": (4, 0)}),
            ("median", {"stat_length": (1, 2)}),
            ("reflect", {"reflect_type": "odd"}),
            ("symmetric", {"reflect_type": "odd"}),
            ("edge", {"constant_values": 1}),
        ]
    },
}


def traced(f):
    """``f`` on a traced array of any dtype: the one element of a batch."""
    return lambda a: tree.map(lambda y: y[0], fg.vmap(f)(a[None]))


def disagreement(f, a):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            expected = f(a.copy())
        except FAILURES:
            try:
                traced(f)(a)
            except (*FAILURES, TypeError):
                return None
            return "no error" if a.ndim else None  # some functions take a scalar that NumPy's do not
        except (TypeError, OverflowError):  # NumPy has no loop for this dtype
            return None
        try:
            assert_same(traced(f)(a), expected)
        except Exception as error:
            return repr(error)


def disagreements(f, arrays):
    return {f"{a.dtype}{a.shape}": found for a in arrays if (found := disagreement(f, a))}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_numpy(name):
    assert disagreements(CALLS[name], ARRAYS) == {}


BINARY = [
    ufunc
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc)
    and (ufunc.nin, ufunc.nout, ufunc.signature, ufunc.__name__) == (2, 1, None, name)
    and name != "ldexp"  # its two operands differ in kind, so it has nothing to fold
]


@pytest.mark.parametrize("ufunc", BINARY, ids=lambda ufunc: ufunc.__name__)
def test_ufunc_methods(ufunc):
    def at(a):
        ufunc.at(a, ([0, 2, 0, 0], [1, 1, 1, 1]), a[1].copy())
        return a

    def or_folded(method, parts):
        """With AVX-512, NumPy's own folds of these two are wrong, so Python's stand in."""

        def call(a):
            found = method(a)
            if not isinstance(a, np.ndarray) or ufunc not in (np.power, np.arctan2):
                return found
            rows = zip(a.astype(found.dtype), MASK, strict=True)
            folds = [[functools.reduce(ufunc, part) for part in parts(row, mask)] for row, mask in rows]
            return np.array(folds, found.dtype).reshape(found.shape)

        return call

    methods = {
        "reduce": ufunc.reduce,
        "reduce-all": lambda a: ufunc.reduce(a, None, keepdims=True),
        "reduce-where": or_folded(lambda a: ufunc.reduce(a, 1, initial=1, where=MASK), lambda x, m: [[1, *x[m]]]),
        "reduce-empty": lambda a: ufunc.reduce(a[:0]),
        "accumulate": lambda a: ufunc.accumulate(a, 1),
        "reduceat": or_folded(lambda a: ufunc.reduceat(a, [0, 3, 1], 1), lambda x, _: [x[:3], x[3:], x[1:]]),
        "outer": lambda a: ufunc.outer(a, a[0]),
        "at": at,
    }
    arrays = [BASE * 0.3 + 0.2, BASE.astype("i4"), MASK]
    assert {name: found for name, f in methods.items() if (found := disagreements(f, arrays))} == {}


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_convolution_of_every_pair_of_lengths(function):
    for n, m, mode in itertools.product(range(1, 6), range(1, 6), ["full", "same", "valid"]):
        a, v = np.arange(1.0, n + 1), np.arange(2.0, m + 2) ** 2
        columns = np.stack([function(unit, v, mode) for unit in np.eye(n)], 1)
        assert_same(fg.jacobian(lambda a, v=v, mode=mode: function(a, v, mode), mode="reverse")(a), columns)
        assert_same(traced(lambda v, a=a, mode=mode: function(a, v, mode))(v), function(a, v, mode))


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda x: np.add(x, 1, signature="dd->d"), "signature"),
        (lambda x: np.quantile(x, 0.5, weights=x, method="inverted_cdf"), "weights"),
        (lambda x: np.einsum("i,i", x, x, order="F"), "order"),
        (lambda x: np.pad(x, 1, lambda *_: None), "mode"),
    ],
)
def test_a_keyword_that_is_not_honoured_is_refused(call, keyword):
    with pytest.raises(fg.TraceError, match=rf"test_keywords.py:\d+ .*{keyword}"):
        fg.vjp(call, np.ones(2))
