"""``solve_bvp``. SciPy finds the mesh and the solution, whose derivatives are those of its collocation equations."""

from collections.abc import Callable

import numpy as np
import scipy.integrate
import scipy.interpolate
import scipy.optimize

from flatgrad.ad.core import ArrayType, concrete, type_of
from flatgrad.ad.core.graph import stage
from flatgrad.ad.core.tracing import TO_COUNT
from flatgrad.ad.core.types import Array, ArrayLike, Params, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.python import as_written
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy import hosting
from flatgrad.scipy.dispatch import overrides
from flatgrad.scipy.hosting import COUNT, FLAG, REAL, Callback, UserFunction, hosted, real
from flatgrad.scipy.operands import pick
from flatgrad.scipy.optimize import results  # noqa: F401

_NAME = "integrate.solve_bvp"
_REPORT = {"niter": COUNT, "status": COUNT, "success": FLAG}


def _on_mesh(at_node: Callable[..., Value], x: Value, y: Value, p: Value) -> Value:
    """Apply a function of one node to every node of the mesh, that is, to each column of ``y``."""
    return batch_flat(lambda *node: [to_value(at_node(*node))], [x, y.T, p], [True, True, False])[0][0].T


def _moving_with(mesh: Value, nodes: Value) -> Value:
    """The refined ``nodes``, with derivatives that keep each at its relative position in an interval of the user's
    ``mesh``."""
    given = stop_gradient(mesh)
    i, moves = np.searchsorted(given[1:-1], nodes, "right"), mesh - given
    share = (nodes - pick(given, i)) / pick(np.diff(given), i)
    return nodes + pick(moves, i) + share * pick(np.diff(moves), i)


@overrides(scipy.integrate.solve_bvp, ignores="fun_jac bc_jac verbose")
def solve_bvp(
    fun: UserFunction,
    bc: UserFunction,
    x: ArrayLike,
    y: ArrayLike,
    p: ArrayLike | None = None,
    tol: float = 1e-3,
    max_nodes: int = 1000,
    bc_tol: float | None = None,
) -> scipy.optimize.OptimizeResult:
    mesh, guess, unknown = real(x, _NAME), real(y, _NAME), real(() if p is None else p, _NAME)
    if mesh.ndim != 1 or guess.shape[1:] != mesh.shape or unknown.ndim != 1:
        raise ValueError("`x` and `p` must be 1 dimensional, and `y` must have a column for each node.")
    n, most, count = len(guess), max(int(max_nodes), len(mesh)), int(p is not None)

    def slope(t: Array, u: Array, *own: ArrayLike) -> ArrayLike:
        return to_user(real(as_written(fun)(t, u[:, None], *own[:count]), _NAME).reshape(n))

    rates = Callback(_NAME, slope, [(1,), (n,), unknown.shape])
    ends = Callback(
        _NAME, lambda *a: to_user(real(as_written(bc)(*a[: 2 + count]), _NAME)), [(n,), (n,), unknown.shape]
    )
    graph = rates.closure.graph

    def solve(captured: list[Value], bc: UserFunction, x: Value, y: Value, p: Value, **options: object) -> Params:
        def f(x: Value, y: Value, p: Value = p) -> Value:
            return np.array(_on_mesh(lambda *node: graph(*map(to_value, captured), *node)[0], x[:, None], y, p))

        found = scipy.integrate.solve_bvp(f, lambda a, b, p=p: bc(a, b, p), x, y, p if count else None, **options)
        padding = most - len(found.x)
        padded = {"x": np.pad(found.x, (0, padding)), "y": np.pad(found.y, [(0, 0), (0, padding)])}
        return {**found, **padded, "m": len(found.x), "p": found.p if count else p}

    given = {"captured": list(map(to_user, rates.closure.captured)), "bc": ends, "tol": tol, "bc_tol": bc_tol}
    given |= {"x": to_user(mesh), "y": to_user(guess), "p": to_user(unknown), "max_nodes": max_nodes}
    shapes = {"x": (most,), "y": (n, most), "p": unknown.shape}
    found = hosted(
        solve, given, {key: ArrayType(shape, REAL) for key, shape in shapes.items()} | {"m": COUNT} | _REPORT
    )
    m = int(concrete(found["m"], TO_COUNT))
    nodes = _moving_with(mesh, found["x"][:m])

    def f(x: Value, y: Value, p: Value) -> Value:
        return _on_mesh(lambda *node: rates.closure(*node)[0], x[:, None], y, p)

    def collocation(z: Value) -> list[Value]:
        u, own, h = z[: n * m].reshape(n, m), z[n * m :], np.diff(nodes)
        at_nodes = f(nodes, u, own)
        middle = f(nodes[:-1] + h / 2, (u[:, 1:] + u[:, :-1]) / 2 - h / 8 * np.diff(at_nodes), own)
        defects = np.diff(u) - h / 6 * (at_nodes[:, :-1] + 4 * middle + at_nodes[:, 1:])
        return [np.concatenate([defects.reshape(-1), ends.closure(u[:, 0], u[:, -1], own)[0]])]

    z: Value = np.concatenate([found["y"][:, :m].reshape(-1), found["p"]])
    start = np.concatenate([guess.reshape(-1), unknown])
    z = hosting.differentiable(_NAME, stage(collocation, [type_of(z)]), z, found["success"], hosting.slack(z, z), start)
    u, own = z[: n * m].reshape(n, m), z[n * m :]
    values = {"x": to_user(nodes), "y": to_user(u), "yp": to_user(f(nodes, u, own))}
    sol = resolved(scipy.interpolate.CubicHermiteSpline)(*values.values(), axis=1)
    rest = {"p": to_user(own) if count else None, "rms_residuals": hosting.UnsupportedField(_NAME, "rms_residuals")}
    return scipy.optimize.OptimizeResult(
        hosting.for_user(found, _REPORT, sol=sol, message=hosting.message(found), **values, **rest)
    )
