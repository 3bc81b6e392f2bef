"""Eigenvalues and eigenvectors of general matrices. Both are always complex here.

With W = inv(V) and C = W dA V, the tangents of the eigenvalues are the diagonal of C, and dV = V M with M[i, j] = C[i,
j] / (w[j] - w[i]). The diagonal of M preserves LAPACK's normalisation: unit length, and a real largest entry.
"""

import numpy as np

from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult
from flatgrad.ad.primitives.decompositions import Decomposition, pull, require_derivative
from flatgrad.ad.primitives.solves import Stacked

_REPEATED = (
    "an eigenvalue that is repeated, or too ill-conditioned to tell from another, has no derivative, nor has its "
    "vector; use eigh or eigvalsh for a symmetric matrix, or reverse mode if only the other eigenvalues matter"
)


def _errors(a: np.ndarray, v: np.ndarray, left: np.ndarray) -> np.ndarray:
    """How far each eigenvalue moves if the entries lose the last quarter of their digits.

    It is invariant to balancing.
    """
    return np.finfo(a.dtype).eps ** 0.75 * np.sum((np.abs(left) @ np.abs(a)) * np.abs(v.T), -1)


def _left_vectors(a: np.ndarray, w: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The left eigenvectors, normalised as the rows of inv(V) would be, for a matrix whose V is (nearly) singular."""
    import scipy.linalg

    others, left = scipy.linalg.eig(a, left=True, right=False)
    rows = left.conj().T[np.abs(w[:, None] - others).argmin(1)]
    return rows / np.sum(rows * v.T, -1, keepdims=True)


def _decomposed(a: np.ndarray) -> tuple[np.ndarray, ...]:
    w, v = (x.astype(np.result_type(a.dtype, 1j)) for x in np.linalg.eig(a))
    gaps = np.min(np.abs(w[:, None] - w) + np.diag(np.full(len(w), np.inf)), -1, initial=np.inf)
    with np.errstate(all="ignore"):
        try:
            left = np.linalg.inv(v)
        except np.linalg.LinAlgError:
            left = np.full_like(v, np.nan)
        growth = np.max(np.abs(left) @ np.abs(v), initial=0)  # near 1 for a basis, however the rows are scaled
        is_basis = growth < np.finfo(a.dtype).eps ** -0.4
        left = left if is_basis else _left_vectors(a, w, v)
        simple = gaps > np.maximum(_errors(a, v, left), 8 * np.finfo(a.dtype).eps * np.max(np.abs(w), initial=0))
    return w, v, np.where(simple[:, None] | is_basis, left, 0), simple, simple & is_basis


class Eig(Decomposition):
    """``a -> [w, V, W, simple, movable]``.

    The two masks say which eigenvalues and which eigenvectors have a derivative.
    """

    name = "eig"

    def evaluate(self, a: np.ndarray) -> list[np.ndarray]:
        results = [np.empty(t.shape, t.dtype) for t in self.infer(ArrayType(a.shape, a.dtype))]
        for index in np.ndindex(a.shape[:-2]):
            for result, part in zip(results, _decomposed(a[index]), strict=True):
                result[index] = part
        return results

    def infer(self, a: ArrayType) -> list[ArrayType]:
        dtype, flags = np.result_type(a.dtype, 1j), ArrayType(a.shape[:-1], np.dtype(bool))
        return [ArrayType(a.shape[:-1], dtype), ArrayType(a.shape, dtype), ArrayType(a.shape, dtype), flags, flags]

    def admit(self, a: Value, factors: Values, g: Cotangents | None) -> None:
        *_, simple, movable = factors
        if g is None:
            require_derivative(movable, _REPEATED)
            return
        if g[0] is not None:
            require_derivative(simple | (g[0] == 0), _REPEATED)
        for vectors, axis in [(g[1], -2), (g[2], -1)]:
            if vectors is not None:
                unused = np.all(vectors == 0, axis)
                require_derivative(simple | unused, _REPEATED)
                require_derivative(movable | unused, "eig has no rule for the vectors of a defective matrix")

    def push(self, a: Value, factors: Values, da: Value) -> list[Value]:
        w, v, left, simple, movable = factors
        coupling, gaps = left @ da @ v, w[..., None, :] - w[..., :, None]
        own = np.eye(a.shape[-1], dtype=bool)
        apart = (simple[..., None, :] | simple[..., :, None]) & ~own
        mixing = np.where(apart, coupling / np.where(apart, gaps, 1), 0)
        moved = v @ mixing
        sizes = np.where(v.imag == 0, np.abs(v), 0)
        anchor = np.arange(a.shape[-1])[:, None] == np.argmax(sizes, -2, keepdims=True)
        turn = np.sum(np.where(anchor, moved, 0), -2).imag / np.sum(np.where(anchor, v, 0), -2).real
        mixing = mixing - own * (np.sum(v.conj() * moved, -2).real + 1j * turn)[..., None, :]
        return [np.sum(np.where(own, coupling, 0), -1), v @ mixing, -mixing @ left, simple, movable]


class Eigvals(Stacked):
    """The eigenvalues alone.

    The vectors are computed only for a derivative, and differentiated only for a second one.
    """

    raises = True
    name = "eigvals"

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        return np.linalg.eigvals(a).astype(np.result_type(a.dtype, 1j))

    def infer(self, a: ArrayType) -> ArrayType:
        return eig.infer(a)[0]

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        w, v, left, simple, _ = eig(*args)
        require_derivative(simple, _REPEATED)
        return w, _rates(v, left, tangents[0])

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        w, v, left, simple, _ = eig(*args)

        def pullback(g: Value) -> Cotangents:
            require_derivative(simple | (g == 0), _REPEATED)
            return pull(lambda da: [_rates(v, left, da)], args[0], [g])

        return w, pullback


def _rates(v: Value, left: Value, da: Value) -> Value:
    return np.sum(left.mT * (da @ v), -2)


eig, eigvals = Eig(), Eigvals()
