"""Rows for linalg, fft, scipy.special, sorting and running results."""

import numpy as np
import scipy.special as sp
from numpy import fft, linalg

from .table import Row

TURNING = np.array([[1, -5], [5, 1]], np.int8)
EMATH = ["sqrt", "log", "log2", "log10", "logn", "power", "arcsin", "arccos", "arctanh"]


def regular(a):
    """Well conditioned, and in need of pivoting."""
    return a + 2 * np.eye(*a.shape[-2:], dtype=a.dtype)[::-1]


def graded(a):
    """Positive definite as LAPACK reads it, with well separated eigenvalues and singular values."""
    return a + np.eye(*a.shape[-2:], dtype=a.dtype) * (3 + 2 * np.arange(a.shape[-1])).astype(a.dtype)


def unary(*names, shift=0.0, real=True):
    functions = [getattr(sp, name) for name in names]
    return Row(" ".join(names), lambda x: [f(x + shift) for f in functions], (3,), real=real)


def binary(*names, real=True):
    return Row(" ".join(names), lambda x, y: [getattr(sp, name)(x, y) for name in names], (2, 1), (3,), real=real)


def given(names, *constants):
    return Row(names, lambda x: [getattr(sp, name)(*constants, x) for name in names.split()], (3,), real=True)


def of_x(*names):
    return Row(" ".join(names), lambda x: [getattr(sp, name)(1.5, x + 1) for name in names], (3,), real=True)


SHUFFLED = np.array([[0.5, 0.1, 0.9, 0.3, 0.7], [0.85, 0.65, 0.25, 0.45, 0.05]])
KNOTS = np.array([0.1, 0.35, 0.6, 0.8])
POINTS = np.array([[0.0, 0.2], [0.7, 1.0]])
WITH_NAN = np.array([[0, np.nan, 0, 0, 0], [np.nan, 0, 0, np.nan, 0]], np.float32)

# fmt: off
ROWS = [
    Row("linalg.solve", lambda a, b: linalg.solve(regular(a), b), (3, 3), (3,)),
    Row("linalg.solve", lambda a, b: linalg.solve(regular(a), b), (2, 1, 2, 2), (3, 2, 1)),
    Row("linalg.inv", lambda a: linalg.inv(regular(a)), (9, 2, 2)),
    Row("linalg.tensorsolve linalg.tensorinv",
        lambda a, b: (linalg.tensorsolve(regular(a).reshape(4, 2, 2), b), linalg.tensorinv(regular(a), 1)),
        (4, 4), (4,)),
    Row("linalg.det", lambda a: [linalg.det(a[..., :n, :n]) for n in (1, 2, 3, 4)], (2, 4, 4)),
    Row("linalg.slogdet", lambda a: linalg.slogdet(regular(a)), (2, 3, 3)),
    Row("linalg.cholesky", lambda a: (linalg.cholesky(graded(a)), linalg.cholesky(graded(a), upper=True)), (2, 3, 3)),
    Row("linalg.qr", lambda a: (linalg.qr(graded(a)), linalg.qr(graded(a).mT, "complete")), (2, 4, 2)),
    Row("linalg.eigh", lambda a: linalg.eigh(graded(a)), (2, 3, 3)),
    Row("linalg.eigh linalg.eigvalsh", lambda a: (linalg.eigh(graded(a), "U"), linalg.eigvalsh(graded(a))), (3, 3)),
    Row("linalg.svd", lambda a: linalg.svd(graded(a), full_matrices=False), (2, 4, 2)),
    Row("linalg.svd linalg.svdvals", lambda a: (linalg.svd(graded(a), False), linalg.svdvals(graded(a))), (2, 3)),
    Row("linalg.svd", lambda a: (linalg.svd(graded(a)), linalg.svd(-graded(a), hermitian=True)), (2, 2)),
    Row("linalg.pinv linalg.matrix_rank", lambda a: (linalg.pinv(graded(a)), linalg.matrix_rank(a)), (2, 2, 3)),
    Row("linalg.lstsq", lambda a, b: linalg.lstsq(graded(a), b), (4, 2), (4,)),
    # NumPy 2.1 gives a complex matrix a complex condition number.
    Row("linalg.cond", lambda a: [linalg.cond(graded(a), p).real for p in (None, 1)], (2, 2, 2)),
    Row("linalg.norm", lambda a: [linalg.norm(a), *(linalg.norm(a, p, 1) for p in (0, 1, 3, -np.inf))], (2, 3)),
    Row("linalg.matrix_norm", lambda a: [linalg.matrix_norm(graded(a), ord=p) for p in ("nuc", 2, -1, np.inf)], (2, 3)),
    Row("linalg.vector_norm", lambda a: linalg.vector_norm(a, axis=(0, 2), keepdims=True), (2, 3, 2)),
    Row("linalg.matrix_power", lambda a: [linalg.matrix_power(regular(a), n) for n in (0, 5, -2)], (2, 2)),
    Row("linalg.multi_dot", lambda u, a, b: linalg.multi_dot([u, a, b, u]), (2,), (2, 3), (3, 2)),
    Row("linalg.matmul linalg.vecdot linalg.tensordot linalg.outer linalg.cross",
        lambda x, y: [f(x, y) for f in (linalg.matmul, linalg.vecdot, linalg.outer, linalg.cross)]
        + [linalg.tensordot(x, y, axes=1)], (3,), (3,)),
    Row("linalg.trace linalg.diagonal linalg.matrix_transpose",
        lambda a: (linalg.trace(a, offset=1), linalg.diagonal(a), linalg.matrix_transpose(a)), (2, 2, 3)),

    Row("fft.fft fft.ifft", lambda x: (fft.fft(x, 4, 0), fft.ifft(x, 2, norm="ortho")), (2, 3)),
    Row("fft.rfft fft.ihfft", lambda x: (fft.rfft(x), fft.rfft(x, 4, norm="forward"), fft.ihfft(x)), (2, 5), real=True),
    Row("fft.irfft fft.hfft", lambda x: (fft.irfft(x), fft.irfft(x, 7, norm="ortho"), fft.hfft(x, 3)), (2, 3)),
    Row("fft.fft2 fft.ifft2 fft.irfft2", lambda x: (fft.fft2(x), fft.ifft2(x, (3, -1)), fft.irfft2(x)), (2, 3)),
    Row("fft.fftn fft.ifftn fft.irfftn",
        lambda x: (fft.fftn(x), fft.ifftn(x, axes=(1,)), fft.irfftn(x, (3, 3), (2, 0))), (2, 1, 2)),
    Row("fft.rfft2 fft.rfftn", lambda x: (fft.rfft2(x), fft.rfftn(x, (2, 4), (1, 0), "ortho")), (2, 3), real=True),
    Row("fft.fftshift fft.ifftshift", lambda x: (fft.fftshift(x), fft.ifftshift(x, 1)), (2, 3)),

    unary("erf", "erfc", "erfcx", "erfi", "dawsn", "ndtr", "exp1", real=False),
    unary("erfinv", "erfcinv", "ndtri", "log_ndtr", "expi"),
    unary("expit", "log_expit", "logit", "entr"),
    unary("gamma", "gammaln", "loggamma", "psi", "gammasgn"),
    unary("j0", "j1", "y0", "y1", shift=1.0),
    unary("i0", "i1", "i0e", "i1e", "k0", "k1", "k0e", "k1e", shift=0.5),
    binary("xlogy", "xlog1py", real=False),
    binary("rel_entr", "kl_div", "beta", "betaln"),
    of_x("jv", "yv", "iv", "kv", "ive", "kve", "gammainc", "gammaincc"),
    Row("betainc", lambda x: sp.betainc(1.5, 2.5, x), (3,), real=True),
    unary("exprel", "ellipk", "ellipe", "airy", "sici", "fresnel", "wofz", "exp10", "cosm1"),
    binary("poch", "binom", "huber", "pseudo_huber", "boxcox", "boxcox1p"),
    given("gammaincinv gammainccinv stdtr stdtrit", 1.5),
    given("betaincc betaincinv betainccinv hyp1f1 voigt_profile", 1.5, 2.5),
    given("hyp2f1", 0.5, 1.0, 2.5),
    unary("sindg", "cosdg", "tandg", "rgamma"),
    unary("ndtri_exp", shift=-2.0),
    binary("chdtr", "chdtrc", "ellipkinc", "ellipeinc", "ellipj"),
    given("fdtr fdtrc lpmv", 1.0, 3.0),
    given("yn kn expn hankel1 hankel2 eval_legendre eval_chebyt eval_chebyu eval_laguerre eval_hermite", 1),
    given("eval_hermitenorm", 3),
    given("eval_gegenbauer eval_genlaguerre", 3, 0.5),
    given("eval_jacobi", 3, 0.5, 1.5),
    Row("linalg.eig linalg.eigvals", lambda a: (tuple(linalg.eig(a * TURNING)), linalg.eigvals(a * TURNING)), (2, 2),
        real=True),
    Row("polymul polydiv", lambda p, q: (np.polymul(p, q), np.polydiv(p, q)[0], np.polydiv(p, q)[1][-2:]), (4,), (3,)),
    Row("sort_complex array_equiv common_type",
        lambda x: (np.sort_complex(x), np.array_equiv(x, x[None]), np.zeros(1, np.common_type(x))), (3,)),
    Row("histogram2d histogramdd histogram_bin_edges",
        lambda x, w: (np.histogram2d(*x, 2, [(0, 1)] * 2, weights=w), np.histogramdd(x.T, (2, 1), density=True),
                      np.histogram_bin_edges(x, 3)), (2, 5), (5,), real=True),
    Row("unique_values unique_counts unique_inverse unique_all union1d",
        lambda x: (np.sort(np.unique_values(x)), *np.unique_counts(x), *np.unique_inverse(x), *np.unique_all(x),
                   np.union1d(x[0], x[1])), SHUFFLED, concrete=True),
    Row("roots poly", lambda p: (np.roots(p + np.array([1, 0, 1])), np.poly(p)), (3,), real=True),
    Row(" ".join(f"lib.scimath.{name}" for name in EMATH),
        lambda x: [getattr(np.emath, name)(x - 3, *[1.5] * (name in ("logn", "power"))) for name in EMATH], (3,)),
    Row("i0", np.i0, (3,), real=True),

    Row("cumsum cumulative_sum add.accumulate",
        lambda x: (x.cumsum(), np.cumulative_sum(x, axis=1, include_initial=True), np.add.accumulate(x)), (2, 3)),
    Row("cumprod cumulative_prod multiply.accumulate",
        lambda x: (x.cumprod(), np.cumulative_prod(x, axis=1, include_initial=True), np.multiply.accumulate(x)),
        (2, 3)),
    Row("nancumsum nancumprod", lambda x: (np.nancumsum(x + WITH_NAN), np.nancumprod(x + WITH_NAN, 1)), SHUFFLED),
    Row("maximum.accumulate minimum.accumulate logaddexp.accumulate",
        lambda x: (np.maximum.accumulate(x, 1), np.minimum.accumulate(x, 1), np.logaddexp.accumulate(x)), SHUFFLED),

    Row("sort argsort", lambda x: (np.sort(x, 0), np.sort(x, None), x.argsort()), (2, 3)),
    Row("partition argpartition", lambda x: (np.partition(x, 2)[:, 2], np.argpartition(x, 1)[:, 1]), SHUFFLED),
    Row("lexsort", lambda x: np.lexsort((x[0], x[1] > 0.4)), SHUFFLED),
    Row("searchsorted digitize",
        lambda t, x: (np.searchsorted(t, x, "right"), np.digitize(x, t), np.digitize(x, t[::-1], True)), KNOTS, POINTS),
    Row("interp", lambda x, t, f: (np.interp(x, t, f), np.interp(x, t, f, -1, f[1].real)), POINTS, KNOTS, (4,)),
    Row("interp", lambda x, t, f: np.interp(x, t, f, period=0.57), POINTS, KNOTS, (4,), real=True),
    Row("median", lambda x: (np.median(x), np.median(x, 1, keepdims=True)), SHUFFLED),
    Row("quantile percentile", lambda x, q: (np.quantile(x, q, 1), np.percentile(x, 30)), SHUFFLED, KNOTS),
    Row("nanmedian nanquantile nanpercentile",
        lambda x: (np.nanmedian(x + WITH_NAN, 1), np.nanquantile(x + WITH_NAN, 0.3),
                   np.nanpercentile(x + WITH_NAN, [10, 80], 1)), SHUFFLED),
    Row("unique", lambda x: np.unique(x[[0, 1, 0]], True, True, True), SHUFFLED, concrete=True),
]
# fmt: on
