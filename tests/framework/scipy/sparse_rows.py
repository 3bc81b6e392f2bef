import numpy as np
import scipy.sparse.linalg

from .table import Row

PLACES = ([0, 0, 1, 2, 2, 0], [0, 2, 1, 0, 2, 2])
V, B = (6,), (3,)
FIXED = scipy.sparse.csc_array([[3.0, 1, 0], [0, 2, 0], [1, 0, 4]])


def matrix(sp, v):
    return sp.sparse.csc_matrix((v, PLACES)) + 2 * sp.sparse.eye(3)


def dense(*matrices):
    return [m.toarray() for m in matrices]


def classes(sp, v):
    made = [
        getattr(sp.sparse, f"{f}_{kind}")((v, PLACES)) for f in ("coo", "csr", "csc") for kind in ("array", "matrix")
    ]
    return [(m * m).toarray() * sp.sparse.issparse(m) + sp.sparse.isspmatrix_csr(m) for m in made]


def diagonals(sp, v):
    ss, rows = sp.sparse, v.reshape(2, 3)
    made = ss.diags([v[:2], v[0], -1.0], [1, 0, -1], (3, 3), "csc"), ss.diags_array(v), ss.spdiags(rows, [0, 1], 3, 3)
    return dense(*(m * m for m in made), ss.dia_matrix((rows, [-1, 1]), shape=(3, 3)))


def blocks(sp, v, b):
    ss, A = sp.sparse, matrix(sp, v)
    whole = ss.bmat([[A, FIXED], [None, A.T]], format="csr")
    joined = ss.hstack([A, b[:, None]]), ss.vstack([A, FIXED]), ss.block_diag([A, np.outer(b, b)])
    return dense(whole * whole, ss.block_array([[A], [A]]), *joined, ss.tril(A), ss.triu(A, 1))


def products(sp, v, b):
    ss, A = sp.sparse, matrix(sp, v)
    product = ss.kron(A, ss.eye(2))
    return dense(product * product, ss.kron([[1.0, 0, 2]], A, "csc"), ss.kronsum(A, np.outer(b, b)))


def iterative(sp, v, b):
    sl, A = sp.sparse.linalg, matrix(sp, v)
    options = {"x0": np.ones(3), "rtol": 1e-13, "M": scipy.sparse.linalg.inv(FIXED)}
    return sl.cg(A + A.T, b, rtol=1e-13), sl.gmres(A, b, restart=3, **options), sl.bicgstab(A, b, **options)


def matrix_free(sp, v, b):
    sl, A = sp.sparse.linalg, matrix(sp, v)
    general = sl.LinearOperator((3, 3), lambda x: A @ x + v[0] * np.roll(x, 1))
    positive = sl.LinearOperator((3, 3), matvec=lambda x: A.T @ (A @ x), dtype=float)
    options = {"rtol": 1e-13, "M": scipy.sparse.eye_array(3) / 3, "x0": b}
    return sl.cg(positive, b, **options), sl.gmres(general, b, **options), sl.bicgstab(general, b, rtol=1e-13)


def factors(sp, v, b):
    sl, A = sp.sparse.linalg, matrix(sp, v * (1 + 0.5j)).tocsc()
    lu = sl.splu(A)
    return [lu.solve(b, trans) for trans in "NTH"], sl.factorized(A)(b), sl.spsolve(A, b), sl.splu(FIXED).solve(b, "T")


def triangular(sp, v, b):
    A = sp.sparse.tril(matrix(sp, v), format="csr")
    return sp.sparse.linalg.spsolve_triangular(A, b), sp.sparse.linalg.spsolve_triangular(
        A.T, b, False, unit_diagonal=True
    )


ROWS = [
    Row("classes", classes, V),
    Row("diagonals", diagonals, V, compiled=True),
    Row("blocks", blocks, V, B),
    Row("kron", products, V, B, compiled=True),
    Row("iterative", iterative, V, B, compiled=True),
    Row("matrix-free", matrix_free, V, B),
    Row("splu", factors, V, B, compiled=True),
    Row("triangular", triangular, V, B),
    Row("methods", lambda sp, b: (FIXED.multiply(b).toarray(), FIXED.dot(b)), B),
    Row("norm", lambda sp, v: [sp.sparse.linalg.norm(matrix(sp, v), order) for order in (None, 1, np.inf)], V),
]
