import numpy as np

from .table import Row

M, TALL, V = (3, 3), (4, 3), (3,)
ROTATING = np.array([[0.3, -1.0, 0.2], [0.9, 0.4, 0.1], [0.2, 0.3, 1.5]])
COMPLEX = ROTATING + 0.3j * ROTATING.T**2
STRUCTURES = ["gen", "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular", "lower triangular"]


def strong(a):
    """Either triangle makes a positive definite matrix."""
    return a + 2 * np.eye(a.shape[-1])


def positive(a):
    return strong(a @ a.conj().T)


def factors(sp, a, b):
    lu = sp.linalg.lu_factor(a)
    return lu, [sp.linalg.lu_solve(lu, b, trans) for trans in range(3)]


def cholesky(sp, a, b):
    factor = sp.linalg.cho_factor(strong(a))
    low = sp.linalg.cholesky(strong(a), lower=True)
    return factor[0], sp.linalg.cho_solve(factor, b), sp.linalg.solve_triangular(low, b, "T", lower=True)


def banded(sp, ab, b):
    return [sp.linalg.solve_banded((n, 3 - n), ab + np.eye(4)[3 - n, :, None] * (n % 3 == 0), b) for n in range(4)]


def hermitian_band(sp, ab, b):
    return [sp.linalg.solveh_banded(ab + 4 * np.eye(3)[2 * (not low), :, None], b, lower=low) for low in (False, True)]


def eigh(sp, a):
    """The signs of the default driver's vectors jump between nearby matrices; the rows below compare signs."""
    return [(w, v * v[0]) for w, v in (sp.linalg.eigh(a), sp.linalg.eigh(a, lower=False, subset_by_index=[1, 2]))]


def riccati(sp, a, b, q, r):
    return [f(a, b, positive(q), positive(r)) for f in (sp.linalg.solve_continuous_are, sp.linalg.solve_discrete_are)]


def lyapunov(sp, a, q):
    return sp.linalg.solve_continuous_lyapunov(strong(a), q), sp.linalg.solve_discrete_lyapunov(a / len(a), q)


def functions(sp, a):
    return [getattr(sp.linalg, name)(strong(a)) for name in ("expm", "sqrtm", "logm", "sinm", "cosm")]


def structured(sp, c, r):
    sl = sp.linalg
    return sl.toeplitz(c), sl.toeplitz(c, r), sl.circulant(c), sl.hankel(c, r), sl.block_diag(c, [[2.0]], r[:, None])


ROWS = [
    Row("solve", lambda sp, a, b: [sp.linalg.solve(strong(a), b, assume_a=s) for s in STRUCTURES], M, V),
    Row("solve options", lambda sp, a, b: sp.linalg.solve(strong(a), b, True, assume_a="sym", transposed=True), M, M),
    Row("inv", lambda sp, a: (sp.linalg.inv(strong(a)), sp.linalg.det(a), sp.linalg.norm(a, 1, (1, 2))), (2, 3, 3)),
    Row("cholesky", cholesky, M, V),
    Row("lu_factor", factors, ROTATING[[2, 0, 1]], (3, 2), compiled=True),
    Row("complex lu_factor", factors, COMPLEX, V),
    Row(
        "lu",
        lambda sp, a: (sp.linalg.lu(a), sp.linalg.lu(a, True), sp.linalg.lu(a, p_indices=True)),
        ROTATING[[2, 0, 1]],
    ),
    Row("solve_banded", banded, (4, 6), (6, 2), step=1e-5, compiled=True),
    Row(
        "complex band", lambda sp, ab, b: sp.linalg.solve_banded((1, 1), ab, b), COMPLEX + np.array([[0], [2], [0]]), V
    ),
    Row("solveh_banded", hermitian_band, (3, 5), (5,)),
    Row("lstsq", lambda sp, a, b: (sp.linalg.lstsq(a, b), sp.linalg.pinv(a, atol=1e-9, return_rank=True)), TALL, (4,)),
    Row("pinvh", lambda sp, a: sp.linalg.pinvh(strong(a), lower=False), M),
    Row("qr", lambda sp, a: (sp.linalg.qr(a), sp.linalg.qr(a, mode="economic"), sp.linalg.qr(a, mode="r")), TALL),
    Row("svd", lambda sp, a: (sp.linalg.svd(a, False), sp.linalg.svdvals(a)), TALL),
    Row("eigh", eigh, M),
    Row("generalised eigh", lambda sp, a, b: [sp.linalg.eigh(a, strong(b), type=k) for k in (1, 2, 3)], M, M),
    Row("complex eigh", lambda sp, a, b: (sp.linalg.eigh(a), sp.linalg.eigh(a, strong(b))), COMPLEX, M),
    Row("eigvalsh", lambda sp, a, b: sp.linalg.eigvalsh(a, strong(b), subset_by_index=(0, 1)), M, M),
    Row("tridiagonal", lambda sp, d, e: sp.linalg.eigh_tridiagonal(d, e, select="i", select_range=(0, 1)), (4,), V),
    Row(
        "eig", lambda sp, a: (sp.linalg.eig(a), sp.linalg.eigvals(a), tuple(np.linalg.eig(a))), ROTATING, compiled=True
    ),
    Row("complex eig", lambda sp, a: (tuple(np.linalg.eig(a)), np.linalg.eigvals(a)), np.stack([COMPLEX, COMPLEX.T])),
    Row("generalised eigvals", lambda sp, a, b: sp.linalg.eigvals(a, strong(b)), ROTATING, M),
    Row("roots", lambda sp, p, a: (np.roots(p), np.poly(p), np.poly(a)), (4,), ROTATING),
    Row("emath", lambda sp, x: [f(x) for f in (np.emath.sqrt, np.emath.log, np.emath.log10)], [-2.0, 0.5]),
    Row("emath of two", lambda sp, x, p: (np.emath.power(x, p), np.emath.logn(p, x)), [-2.0, 0.5], 0.3),
    Row(
        "emath's inverses", lambda sp, x: [np.emath.arcsin(x), np.emath.arccos(x), np.emath.arctanh(x)], [-2.0, 0.5, 3]
    ),
    Row("functions", functions, ROTATING),
    Row("complex functions", functions, COMPLEX, slow=True),
    Row("sylvester", lambda sp, a, b, q: sp.linalg.solve_sylvester(strong(a), b, q), ROTATING, (2, 2), (3, 2)),
    Row("lyapunov", lyapunov, COMPLEX, COMPLEX.T),
    Row("large lyapunov", lyapunov, (10, 10), (10, 10)),
    Row("riccati", riccati, ROTATING, (3, 2), M, (2, 2)),
    Row("structured", structured, V, (2,)),
    Row("solve_toeplitz", lambda sp, c, b: sp.linalg.solve_toeplitz(c + 2 * np.eye(3)[0], b), V, V),
]
