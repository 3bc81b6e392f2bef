"""The rows for NumPy's own namespace."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .table import Row

V, M, S, T = (4,), (3, 4), (3, 3), (2, 3, 4)
INDEX, COUNTS = np.array([2, 0, 2, 1]), np.array([12, 18, 7, 1])
SIGNED = np.array([[-1.3, 0.4, 2.6, -0.7], [3.2, -2.4, 0.9, 1.7], [0.3, 1.1, -3.8, -0.2]])
GAPS = np.where(np.arange(12).reshape(M) % 5 == 1, np.nan, SIGNED)
MASK = SIGNED > 0


def each(names, *args, **options):
    """One row that calls each function on the same arguments."""
    names = [name for name in names.split() if hasattr(np, name)]
    return Row(" ".join(names), lambda *a: [getattr(np, name)(*a) for name in names], *args, **options)


def edited(edit):
    """A function that applies ``edit`` to a copy of its first argument."""

    def f(a, *rest):
        a = a.copy()
        edit(a, *rest)
        return a

    return f


@edited
def assignments(a, v):
    a[0, 1:] = v[1:]
    a[[2, 1, 2], [0, 0, 0]] = v[:3]
    a[MASK] *= 2
    a[a.real > 0.7] = v[0]
    a.T[3] += a[:, 0]


@edited
def flat_access(a, v):
    a.T.flat[1::3] = v[:2]
    a.flat[0] = a.flat[-1] * a.flat[[1, 2]].sum() + sum(v.flat)


def at(ufunc):
    return edited(lambda a, i, *v: ufunc.at(a, (slice(None), i), *v))


def pads(*modes, **options):
    return lambda a: [np.pad(a, ((1, 5), (2, 0)), mode, **options) for mode in modes]


# fmt: off
UFUNCS = [
    each("add subtract multiply divide power float_power", M, V),
    each("negative positive conjugate square sqrt reciprocal absolute sign", V),
    each("exp exp2 expm1 log log2 log10 log1p", V),
    each("sin cos tan sinh cosh tanh", V),
    each("arcsin arccos arctan arcsinh arctanh", V),
    Row("arccosh", lambda x: np.arccosh(1 + x), V),
    each("cbrt fabs floor ceil trunc fix rint modf frexp", SIGNED),
    each("deg2rad radians rad2deg degrees", SIGNED),
    each("maximum minimum hypot arctan2 logaddexp logaddexp2 copysign nextafter", SIGNED, V, real=True),
    each("floor_divide remainder fmod divmod", SIGNED, V, real=True),
    Row("fmax fmin", lambda a, b: (np.fmax(a, b), np.fmin(b, a)), GAPS, V, real=True),
    Row("heaviside", lambda a, b: np.heaviside(a * MASK, b), SIGNED, V, real=True),
    Row("ldexp spacing", lambda a, n: (np.ldexp(a, n - 1), np.spacing(a)), SIGNED, INDEX),
    each("equal not_equal logical_and logical_or logical_xor", M, V),
    each("less less_equal greater greater_equal", SIGNED, V, real=True),
    each("isnan isinf isfinite isposinf isneginf signbit logical_not", np.array([np.nan, -np.inf, np.inf, -1.0, 0.0])),
    each("bitwise_and bitwise_or bitwise_xor left_shift right_shift gcd lcm", COUNTS, INDEX),
    each("invert bitwise_count", COUNTS),
    Row("operator", lambda a, b: (-a + 2 * b - a / b) ** 2 @ abs(b), M, V),
    Row("where clip", lambda a, b: (np.where(a > b, a, 0), np.clip(a, -b, 1), a.clip(max=b)), SIGNED, V, real=True),
    Row("round around", lambda a: (np.round(a, 1), np.around(50 * a, -1), a.round()), V),
    each("real imag angle sinc isreal iscomplex", M),
    Row("sinc", np.sinc, np.array([0.0, 1e-9, -0.15, 0.17])),
    Row("nan_to_num", lambda a, b: np.nan_to_num(a * b, nan=2.0), GAPS, V),
    Row("real_if_close", lambda z: np.real_if_close(z.real + 0j), V, concrete=True),
    Row("isclose allclose array_equal",
        lambda a, b: (np.isclose(a, b, atol=0.1), np.allclose(a, a + 1e-9), np.array_equal(a[0], b)), M, V),
    Row("ufunc.reduce", lambda a: (np.add.reduce(a), np.multiply.reduce(a, 1), np.subtract.reduce(a, 1)), M),
    Row("ufunc.reduce", lambda a: (np.logaddexp.reduce(a, None), np.hypot.reduce(a, 1, where=MASK)), SIGNED),
    Row("ufunc.accumulate", lambda a: np.divide.accumulate(a, 1), M),
    Row("ufunc.reduceat", lambda a: (np.add.reduceat(a, [0, 3, 1], 1), np.multiply.reduceat(a, [0, 2])), M),
    Row("ufunc.outer", np.subtract.outer, M, V),
    Row("add.at", at(np.add), M, INDEX, V),
    Row("subtract.at", at(np.subtract), M, INDEX, V),
    Row("ufunc.at", lambda a, i, v: (at(np.multiply)(a, i, v), at(np.multiply)(a, INDEX, v)), M, INDEX, V),
]

SHAPES = [
    Row("reshape ravel", lambda a: (a.reshape(4, -1), a.reshape(2, 6, order="F"), a.T.ravel(), a.flatten("F")), M),
    Row("transpose swapaxes moveaxis rollaxis matrix_transpose", lambda a: (
        a.transpose(1, 0, 2), a.swapaxes(0, 2), np.moveaxis(a, 0, -1), np.rollaxis(a, 2), np.matrix_transpose(a)), T),
    Row("expand_dims squeeze", lambda a: np.expand_dims(a, (0, 2)).squeeze(2), M),
    Row("broadcast_to broadcast_arrays", lambda a, b: (np.broadcast_to(a, T), np.broadcast_arrays(a, b, 1.0)), M, V),
    each("atleast_1d atleast_2d atleast_3d", (), V, M),
    each("flip flipud fliplr rot90 copy unstack", M),
    Row("astype", lambda a: (a.astype(complex), np.astype(a.real * 9, int)), V),
    Row("split array_split hsplit vsplit dsplit", lambda a: (
        np.split(a, [1, 3], -1), np.array_split(a, 3, 2), np.hsplit(a, [1]), np.vsplit(a, 2), np.dsplit(a, 2)), T),
    Row("concatenate stack", lambda a, b: (np.concatenate([a, [b], SIGNED]), np.stack([b, a[0]], -1)), M, V),
    Row("hstack vstack dstack column_stack append", lambda a, b: (
        np.hstack([b, 1, b[0]]), np.vstack([a, b]), np.dstack([a, a]), np.column_stack([a.T, b]), np.append(a, b)
    ), M, V),
    Row("block", lambda a, b: np.block([[a, a[:, :1]], [b, b[0]]]), M, V),
    Row("tile repeat resize",
        lambda a: (np.tile(a, (2, 1, 2)), a.repeat(2), np.repeat(a, [1, 0, 2], 0), np.resize(a, (5, 5))), M),
    Row("roll", lambda a, k: (np.roll(a, 5), np.roll(a, (1, -1), (0, 1)), np.roll(a, k[0], 1)), M, INDEX),
    Row("insert delete",
        lambda a, b: (np.insert(a, 1, b, 0), np.insert(b, [3, 0], a[0, :2]), np.delete(a, [0, 2], 1)), M, V),
    Row("pad", lambda a, c: np.pad(a, (1, 2), constant_values=(c, 2)), M, ()),
    Row("pad", pads("edge", "wrap", "reflect", "symmetric"), M),
    Row("pad", pads("mean", "maximum", stat_length=2), SIGNED),
    Row("pad", lambda a: pads("linear_ramp", end_values=2)(a) + pads("reflect", reflect_type="odd")(a), M),
    Row("lib.stride_tricks.sliding_window_view", lambda a: sliding_window_view(a, (2, 3)), M),
    Row("trim_zeros", lambda a: np.trim_zeros(a * [0, 1, 1, 0]), V, concrete=True),
    each("shape ndim size iscomplexobj isrealobj", M),
    Row("result_type can_cast", lambda a: (a.astype(np.result_type(a, 1j)), np.can_cast(a, float)), V),
    Row("shares_memory may_share_memory",
        lambda a: (np.shares_memory(a[::2], a[1::2]), np.may_share_memory(a.T, a[0])), M),
]

CREATION = [
    each("zeros_like ones_like", M),
    Row("full_like empty_like", lambda a, c: (np.full_like(a, c), np.empty_like(a).shape), M, ()),
    Row("zeros ones full empty", lambda a: (
        np.zeros(2, like=a), np.ones((2, 1), like=a), np.full(M, a, like=a), np.empty(2, like=a).shape), V),
    Row("arange eye identity tri",
        lambda a: (np.arange(3, like=a), np.eye(2, 3, 1, like=a), np.identity(2, like=a), np.tri(3, like=a)), V),
    Row("array asarray asanyarray ascontiguousarray asfortranarray", lambda a: [
        f([a[0], 2 * a[1]], like=a)
        for f in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)], M),
    Row("linspace", lambda a, b: (np.linspace(a, b, 3, axis=1), np.linspace(0, b, 4, False, retstep=True)), V, ()),
    Row("logspace geomspace", lambda a, b: (np.logspace(a, 1, 3, base=b), np.geomspace(a, b, 3)), V, ()),
    each("meshgrid", V, (2,), (3,)),
]

INDEXING = [
    Row("getitem", lambda a, i: (a[1], a[::-1, None, 1:], a[:, i[:2], i[2:]], a[..., i[0]], a[:, MASK]), T, INDEX),
    Row("getitem", lambda a: a[a.real > 0.5], M, concrete=True),
    Row("setitem", assignments, M, V),
    Row("flat", flat_access, M, V),
    Row("take take_along_axis", lambda a, i: (
        a.take(i, 1), np.take(a, 9 * i, mode="wrap"), np.take(a, i - 1, 0, mode="clip"),
        np.take_along_axis(a, i[None], 0)), M, INDEX),
    Row("compress extract", lambda a: (a.compress([True, False, True], 0), np.extract(MASK, a)), M),
    Row("nonzero flatnonzero argwhere where", lambda a: [
        f(a * MASK) for f in (np.nonzero, np.flatnonzero, np.argwhere, np.where)], M, concrete=True),
    Row("count_nonzero isin", lambda a: (np.count_nonzero(a * MASK, 1), np.isin(a, a[1])), M),
    Row("choose", lambda a, i: np.choose(i, [a[0], 2, a[2]]), M, INDEX),
    Row("select", lambda a, b: np.select([a.real > 0.7, a.real > 0.4], [a, b], -1), M, V),
    Row("piecewise", lambda a: np.piecewise(a, [a < 0, a > 2], [np.sin, 3, np.sqrt]), SIGNED),
    Row("unravel_index ravel_multi_index ix_", lambda i, j: (
        np.unravel_index(j, T), np.ravel_multi_index((i, j), M, mode="clip"), np.ix_(i, j)), INDEX, COUNTS),
    each("diag diagonal trace tril triu tril_indices_from triu_indices_from", M),
    Row("diag diagflat diagonal diag_indices_from", lambda a: (
        np.diag(a[0], -1), np.diagflat(a[:2, :1], 1), a.diagonal(1, 1, 0), a[np.diag_indices_from(a)]), S),
    Row("copyto", edited(lambda a, v: np.copyto(a, v, where=a.real > 0.5)), M, V),
    Row("put", edited(lambda a, i, v: a.T.put(5 * i, v[:3])), M, INDEX, V),
    Row("put_along_axis", edited(lambda a, i, v: np.put_along_axis(a, i[None], v, 0)), M, INDEX, V),
    Row("putmask", edited(lambda a, v: np.putmask(a, a.real > 0.5, v[:3])), M, V),
    Row("place", edited(lambda a, v: np.place(a, a.real > 0.5, v[:3])), M, V),
    Row("fill_diagonal", edited(lambda a, v: np.fill_diagonal(a.T, v)), M, V),
]

REDUCTIONS = [
    each("sum prod mean var std any all average", M),
    each("max amax min amin ptp argmax argmin", SIGNED),
    Row("sum prod mean",
        lambda a: (a.sum(0, where=MASK, initial=1), a.prod(1, keepdims=True), a.mean(1, where=MASK)), M),
    Row("var std", lambda a: (a.var(0, ddof=1), np.std(a, 1, keepdims=True, where=MASK)), M),
    Row("average", lambda a, w: np.average(a, 1, w, returned=True), M, V),
    each("cov corrcoef", M),
    Row("cov", lambda a, w: np.cov(a, a[0] ** 2, fweights=INDEX + 1, aweights=w.real), M, V),
    each("nansum nanprod nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin", GAPS),
    Row("bincount", lambda i, w: (np.bincount(i, w, 5), np.bincount(i, minlength=3)), INDEX, V, real=True),
    Row("histogram", lambda a, w: (np.histogram(a, 3, weights=w, density=True), np.histogram(a, [-1, 0, 2])),
        SIGNED, M, real=True),
    Row("apply_along_axis", lambda a: np.apply_along_axis(lambda v, k: np.outer(v, v[:k]), 1, a, 2), T),
]

PRODUCTS = [
    each("matmul dot inner outer kron vecdot matvec", M, V),
    each("vdot dot vecdot", V, V),
    each("matmul dot vecmat", (3,), T),
    Row("tensordot", lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, ([2], [1]))), T, M),
    Row("cross", lambda a, b: np.cross(a, b, axisa=0), M, (3,)),
    Row("einsum", lambda a, b, v: (
        np.einsum("bij,kj,j->bki", a, b, v), np.einsum("...j,...j", a, b), np.einsum("ii->i", b[:, 1:])), T, M, V),
]

CALCULUS = [
    Row("diff ediff1d", lambda a: (np.diff(a, 2), np.diff(a, axis=0, prepend=a[0, 0]), np.ediff1d(a, a[0])), M),
    Row("gradient", lambda a, h: (np.gradient(a, h[0]), np.gradient(a, h + np.arange(4), axis=1, edge_order=2)), M, V),
    Row("trapezoid", lambda a, x: (np.trapezoid(a, x), np.trapezoid(a, dx=x[0], axis=0)), M, V),
    Row("unwrap", lambda a: np.unwrap(2 * a), SIGNED),
    Row("convolve", lambda a, v: [np.convolve(a, v, mode) for mode in ("full", "same", "valid")], (7,), V),
    Row("correlate", lambda a, v: [np.correlate(a, v, mode) for mode in ("full", "same", "valid")], (18,), (21,)),
    each("polyval polyadd polysub", V, (2,)),
    each("vander polyder polyint", V),
    Row("polyfit", lambda x, y: np.polyfit(x + np.arange(4), y.T, 2, w=x.real), V, M),
]
# fmt: on

ROWS = UFUNCS + SHAPES + CREATION + INDEXING + REDUCTIONS + PRODUCTS + CALCULUS
