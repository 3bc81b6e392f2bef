"""Interpolation of scattered data. SciPy finds the neighbours or the simplex, and the weights are traced."""

import functools
import sys
from collections.abc import Callable

import numpy as np
import scipy.interpolate as si
import scipy.spatial

from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Scalar, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method, refuse_option
from flatgrad.scipy.interpolate.samples import Interpolant, coordinates
from flatgrad.scipy.operands import check, doubles, overrides_values, pick, trailing

_INDEX = np.dtype(np.int64)


def _odd_power(square: Value, power: float) -> Value:
    return np.where(square == 0, 0, np.where(square == 0, 1, square) ** (power / 2))


# Each is a function of the squared distance, so that the smooth ones have all their derivatives at 0.
_KERNELS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda s: -_odd_power(s, 1),
    "thin_plate_spline": lambda s: s / 2 * np.log(np.where(s == 0, 1, s)),
    "cubic": lambda s: _odd_power(s, 3),
    "quintic": lambda s: -_odd_power(s, 5),
    "multiquadric": lambda s: -np.sqrt(s + 1),
    "inverse_multiquadric": lambda s: 1 / np.sqrt(s + 1),
    "inverse_quadratic": lambda s: 1 / (s + 1),
    "gaussian": lambda s: np.exp(-s),
}
_RBF = sys.modules[si.RBFInterpolator.__module__]
_RBF = sys.modules.get(f"{_RBF.__name__}_np", _RBF)


@overrides_values(_RBF._build_evaluation_coefficients)
def _basis(
    x: Value, y: Value, kernel: str, epsilon: Scalar, powers: Value, shift: Value, scale: Value, /, *_: object
) -> Value:
    """The radial functions around ``y`` and then the monomials, at each ``x``."""
    radial, scaled = _KERNELS[kernel](np.sum(((x[:, None] - y) * epsilon) ** 2, -1)), (x - shift) / scale
    factors = [[scaled[:, axis] ** int(power) for axis, power in enumerate(row)] for row in np.asarray(powers)]
    return np.concatenate([radial, *(functools.reduce(np.multiply, row)[:, None] for row in factors)], 1)


@overrides_values(_RBF._build_and_solve_system)
def _fit(
    y: Value, d: Value, smoothing: Value, kernel: str, epsilon: Scalar, powers: Value, /, *_: object
) -> tuple[Value, Value, Value]:
    """Solve for the coefficients.

    The monomials' shift and scale need no derivative: the interpolant does not depend on them.
    """
    low, high, extra = np.min(stop_gradient(y), 0), np.max(stop_gradient(y), 0), len(powers)
    shift, scale = (high + low) / 2, np.where(high == low, 1, (high - low) / 2)
    rows = _basis(y, y, kernel, epsilon, powers, shift, scale) + np.pad(np.diag(smoothing), [(0, 0), (0, extra)])
    matrix = np.concatenate([rows, np.pad(rows[:, len(y) :].T, [(0, 0), (0, extra)])])
    return shift, scale, np.linalg.solve(matrix, np.pad(d, [(0, extra), (0, 0)]))


overrides_values(sys.modules[si.griddata.__module__]._ndim_coords_from_arrays)(
    lambda points, /, ndim=None: np.stack(coordinates(points, ndim), -1)
)


def _scattered(
    cls: type, points: ArrayLike, values: ArrayLike, rescale: bool = False, fill_value: Scalar = np.nan
) -> Proxy:
    """As in SciPy, ``points`` is kept rescaled."""
    if hasattr(points, "simplices"):
        refuse_option(f"interpolate.{cls.__name__}", "a triangulation (give its points)")
    sites, table = np.stack(coordinates(points), -1), doubles(values)
    if sites.ndim != 2 or sites.shape[:1] != table.shape[:1]:
        raise ValueError(f"{user_line()}: different number of values and points")
    offset, scale = (np.mean(sites, 0), np.ptp(sites, 0)) if rescale else (np.zeros(()), np.ones(()))
    scale = np.where(scale > 0, scale, 1)
    arrays = {"points": (sites - offset) / scale, "values": table, "offset": offset, "scale": scale}
    held = {name: to_public(value) for name, value in arrays.items()}
    return Proxy(cls, **held, values_shape=table.shape[1:], fill_value=fill_value)


@overrides(si.LinearNDInterpolator)
def _linear(points: ArrayLike, values: ArrayLike, fill_value: Scalar = np.nan, rescale: bool = False) -> Proxy:
    return _scattered(si.LinearNDInterpolator, points, values, rescale, fill_value)


overrides(si.NearestNDInterpolator)(lambda x, y, rescale=False: _scattered(si.NearestNDInterpolator, x, y, rescale))


def _places(self: Interpolant, args: tuple[ArrayLike, ...]) -> tuple[Value, Value, tuple[int, ...]]:
    """The data points, the query points as rows, and the shape of the query."""
    sites = doubles(self.points)
    at = np.stack(coordinates(args, sites.shape[1]), -1)
    at = at if self.scale is None else (at - to_value(self.offset)) / to_value(self.scale)
    return sites, at.reshape(-1, sites.shape[1]), at.shape[:-1]


def _corners(mesh: scipy.spatial.Delaunay | None, sites: np.ndarray, at: np.ndarray) -> list[np.ndarray]:
    mesh = mesh or scipy.spatial.Delaunay(sites)
    found = mesh.find_simplex(at)
    areas = np.abs(np.linalg.det(np.diff(sites[mesh.simplices], axis=1)))
    return [mesh.simplices[np.where(found < 0, np.argmax(areas), found)], found >= 0]


@overrides_method(si.LinearNDInterpolator, "__call__")
def _between_corners(self: Interpolant, /, *args: ArrayLike, simplex_tolerance: float = 1.0) -> Array:
    if simplex_tolerance != 1:
        refuse_option("interpolate.LinearNDInterpolator", "the option simplex_tolerance")
    sites, at, shape = _places(self, args)
    types = ArrayType((len(at), sites.shape[1] + 1), _INDEX), ArrayType((len(at),), np.dtype(bool))
    search = functools.partial(_corners, getattr(self, "tri", None))
    corners, inside = host_call(stop_gradient(sites), stop_gradient(at), function=search, types=types)
    vertices, heights = pick(sites, corners), pick(doubles(self.values).reshape(len(sites), -1), corners)
    weights = np.linalg.solve((vertices[:, 1:] - vertices[:, :1]).mT, (at - vertices[:, 0])[..., None])
    y = heights[:, 0] + np.sum(weights * (heights[:, 1:] - heights[:, :1]), 1)
    return to_public(np.where(trailing(inside, 1), y, doubles(self.fill_value)).reshape(shape + self.values_shape))


@overrides_method(si.NearestNDInterpolator, "__call__")
def _nearest(self: Interpolant, /, *args: ArrayLike, **options: object) -> Array:
    for option in options:
        refuse_option("interpolate.NearestNDInterpolator", f"the option {option}")
    sites, at, shape = _places(self, args)
    check(np.isfinite(at), "'x' must be finite, check for nan or inf values")
    (found,) = host_call(
        stop_gradient(sites),
        stop_gradient(at),
        function=lambda sites, at: [scipy.spatial.KDTree(sites).query(at)[1]],
        types=(ArrayType((len(at),), _INDEX),),
    )
    return to_public(pick(doubles(self.values), found.reshape(shape)))
