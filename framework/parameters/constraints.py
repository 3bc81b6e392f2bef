"""Constraints: smooth bijections from unconstrained (free) numbers onto a set, such as the simplex."""

import abc
import math
from collections.abc import Hashable

import numpy as np

from flatgrad.ad import stop_gradient
from flatgrad.ad.core.shapes import broadcasts
from flatgrad.ad.core.types import Array, ArrayLike, Shape
from flatgrad.ad.numpy.boundary import on_any_device
from flatgrad.ad.transforms.debug import check
from flatgrad.parameters.axes import Constant
from flatgrad.parameters.packing import as_array

Flag = Array | np.bool_ | bool


def _real(x: ArrayLike) -> Array:
    array = as_array(x)
    if array.dtype.kind == "c":
        raise TypeError(f"a constraint takes real numbers, not {array.dtype}")
    return array.astype(float) if array.dtype.kind in "biu" else array


def _slack(x: Array) -> float:
    """The tolerance, for the dtype of ``x``, of an equality that a value must satisfy."""
    return max(math.sqrt(np.finfo(np.result_type(x.dtype, np.float32)).eps), 1e-6) * (1 if x.itemsize > 2 else 30)


def _log_sigmoid(x: Array) -> Array:
    return -np.logaddexp(0, -x)


class Constraint(abc.ABC):
    """A smooth bijection from unconstrained (free) numbers onto a set.

    ``c(free)`` returns the constrained value, and ``c.inverse(value)`` the free numbers. Any leading axes beyond those
    that the set needs are batch axes. The call and both methods work under every transform.

    Examples:
        >>> free = fg.constraints.simplex.inverse([0.2, 0.3, 0.5])
        >>> free.shape, fg.constraints.simplex(free)
        ((2,), array([0.2, 0.3, 0.5]))
    """

    _is_fixed = True
    rank = 0  # the number of axes of one value
    requirement: str

    def __call__(self, free: ArrayLike) -> Array:
        return self._value(self._as_free(free))[()]

    def inverse(self, value: ArrayLike, name: str = "the value") -> Array:
        """Map a constrained value to its free numbers.

        Args:
            value: A value inside the set, or a batch of them.
            name: What an error message calls the value.

        Returns:
            The free numbers.

        Raises:
            ValueError: If the value is outside the set, or on its boundary.
        """
        value = _real(value)
        self._require_shape(value.shape, name)
        with np.errstate(all="ignore"):
            free, holds = self._free(value)
        message = f"{name} must be {self.requirement}".replace("{", "{{").replace("}", "}}")
        if self.rank:
            check(np.all(holds) & np.all(np.isfinite(free)), message)
        else:
            check(holds & np.isfinite(free), message + ", but has the value {}", value)
        return free[()]

    def log_jacobian(self, free: ArrayLike) -> Array:
        """Compute the log of the absolute determinant of the map's Jacobian.

        Added to a log density of the value, it gives the log density of the free numbers.

        Args:
            free: The free numbers, or a batch of them.

        Returns:
            A scalar, summed over the batch.
        """
        return np.sum(self._log_slopes(self._as_free(free)))

    def _as_free(self, free: ArrayLike) -> Array:
        free = _real(free)
        if self.rank and not free.ndim:
            raise ValueError(f"{self} maps a vector of free numbers, not a scalar")
        return free

    def _require_shape(self, shape: Shape, name: str) -> None:
        own = shape[len(shape) - self.rank :]
        if len(shape) < self.rank or 0 in own or len(set(own)) > 1:
            what = "a vector" if self.rank == 1 else "a square matrix"
            raise ValueError(f"{name}: expected {what} for {self}, found shape {shape}")

    @abc.abstractmethod
    def _value(self, free: Array) -> Array: ...

    @abc.abstractmethod
    def _free(self, value: Array) -> tuple[Array, Flag]:
        """The free numbers and a validity flag. Outside the set, the numbers are not finite or the flag is false."""

    @abc.abstractmethod
    def _log_slopes(self, free: Array) -> Array:
        """Terms whose sum is the log-Jacobian."""

    def _key(self) -> Hashable:
        return type(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constraint) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class _Singleton(Constraint):
    """A constraint with no options. Its one instance prints and pickles as its public name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


class _Positive(_Singleton):
    """Numbers above 0, as ``exp(free)``.

    Args:
        free: Real numbers, of any shape.

    Returns:
        Positive numbers, of the same shape.

    Examples:
        >>> fg.constraints.positive([0.0, 1.0]).round(3)
        array([1.   , 2.718])
    """

    requirement = "positive and finite"

    def _value(self, free: Array) -> Array:
        return np.exp(free)

    def _free(self, value: Array) -> tuple[Array, bool]:
        return np.log(value), True

    def _log_slopes(self, free: Array) -> Array:
        return free


class _Interval(Constraint):
    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = low, high
        self.requirement = f"strictly inside {self}"

    def _ends(self, like: Array) -> tuple[Array, Array, Array, Array]:
        """Whether each end is finite, and the ends, with 0 for those that are not."""
        low, high = self.low.astype(like.dtype), self.high.astype(like.dtype)
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        return has_low, has_high, np.where(has_low, low, 0), np.where(has_high, high, 0)

    @on_any_device
    def _value(self, free: Array) -> Array:
        has_low, has_high, low, high = self._ends(free)
        # Measuring from the nearer end keeps full precision there, and the value cannot round past that end.
        gap = (high - low) * np.exp(_log_sigmoid(np.where(free < 0, free, -free)))
        between = np.where(free < 0, low + gap, high - gap)
        beyond = np.exp(np.where(has_low == has_high, 0, np.where(has_low, free, -free)))
        return np.where(has_low, np.where(has_high, between, low + beyond), np.where(has_high, high - beyond, free))

    @on_any_device
    def _free(self, value: Array) -> tuple[Array, bool]:
        has_low, has_high, low, high = self._ends(value)
        odds = np.log(np.where(has_low, value - low, 1)) - np.log(np.where(has_high, high - value, 1))
        return np.where(has_low | has_high, odds, value), True

    @on_any_device
    def _log_slopes(self, free: Array) -> Array:
        has_low, has_high, low, high = self._ends(free)
        between = np.log(np.where(has_low & has_high, high - low, 1)) + 2 * _log_sigmoid(free) - free
        return np.where(has_low, np.where(has_high, between, free), np.where(has_high, -free, 0))

    def _require_shape(self, shape: Shape, name: str) -> None:
        own = np.broadcast_shapes(self.low.shape, self.high.shape)
        if not broadcasts(own, shape):
            raise ValueError(f"{name} has the shape {shape}, to which an interval of shape {own} does not broadcast")

    def _key(self) -> Hashable:
        return tuple(Constant(end) if type(end) is np.ndarray else id(end) for end in (self.low, self.high))

    def __repr__(self) -> str:
        low, high = (end if type(end) is np.ndarray else "..." for end in (self.low, self.high))
        return f"interval({low}, {high})"


def interval(low: ArrayLike, high: ArrayLike) -> Constraint:
    """Make the constraint of numbers between ``low`` and ``high``, by the logistic function.

    Where one end is infinite, the distance from the other end is an exponential. Where both are, the map is the
    identity.

    Args:
        low: The lower end, which broadcasts to the value's shape. It may be ``-np.inf``.
        high: The upper end, which broadcasts likewise. It may be ``np.inf``.

    Returns:
        A `Constraint`.

    Raises:
        ValueError: Unless ``low < high`` everywhere.

    Examples:
        >>> fg.constraints.interval(2, [4, np.inf])([0.0, 0.0])
        array([3., 3.])
    """
    low, high = _real(low).copy(), _real(high).copy()
    check(low < high, "an interval needs low < high, not {} and {}", low, high)
    return _Interval(*(np.array(end) if isinstance(end, np.generic) else end for end in (low, high)))


class _Simplex(_Singleton):
    """Vectors of n positive numbers that sum to 1, from n - 1 free numbers.

    A Householder reflection maps the free numbers to n logits that sum to 0, so that no element is special. The value
    is their softmax.

    Args:
        free: Real numbers, of shape ``(..., n - 1)``.

    Returns:
        An array of shape ``(..., n)``.

    Examples:
        >>> fg.constraints.simplex(np.zeros(3))
        array([0.25, 0.25, 0.25, 0.25])
    """

    rank, requirement = 1, "positive, with a sum of 1 along its last axis"

    def _logs(self, free: Array) -> Array:
        root, total = math.sqrt(free.shape[-1] + 1), np.sum(free, -1, keepdims=True)
        logits = np.concatenate([free - total / (root * (root + 1)), -total / root], -1)
        logits = logits - stop_gradient(np.max(logits, -1, keepdims=True))
        return logits - np.log(np.sum(np.exp(logits), -1, keepdims=True))

    def _value(self, free: Array) -> Array:
        return np.exp(self._logs(free))

    def _free(self, value: Array) -> tuple[Array, Array]:
        logits = np.log(value) - np.mean(np.log(value), -1, keepdims=True)
        free = logits[..., :-1] - logits[..., -1:] / (math.sqrt(value.shape[-1]) + 1)
        return free, np.abs(np.sum(value, -1) - 1) <= _slack(value)

    def _log_slopes(self, free: Array) -> Array:
        """The volume is that of the first n - 1 elements, as in the density of a Dirichlet distribution."""
        return np.sum(self._logs(free), -1) + math.log(free.shape[-1] + 1) / 2


class _Ordered(_Singleton):
    """Strictly increasing vectors.

    Args:
        free: The first element and then the logs of the gaps, of shape ``(..., n)``.

    Returns:
        An array of shape ``(..., n)``.

    Examples:
        >>> fg.constraints.ordered([-1.0, 0.0, 0.0])
        array([-1.,  0.,  1.])
    """

    rank, requirement = 1, "finite and strictly increasing along its last axis"

    def _value(self, free: Array) -> Array:
        return np.cumsum(np.concatenate([free[..., :1], np.exp(free[..., 1:])], -1), -1)

    def _free(self, value: Array) -> tuple[Array, bool]:
        return np.concatenate([value[..., :1], np.log(np.diff(value))], -1), True

    def _log_slopes(self, free: Array) -> Array:
        return free[..., 1:]


class _PositiveDefinite(_Singleton):
    """Symmetric positive definite matrices, through their Cholesky factor.

    Args:
        free: Real numbers, of shape ``(..., n * (n + 1) // 2)``. The first n are the logs of the factor's diagonal. The
            others are its elements below the diagonal, each divided by the diagonal element of its row, so that they do
            not depend on the units.

    Returns:
        An array of shape ``(..., n, n)``.

    Examples:
        >>> fg.constraints.positive_definite([0.0, 0.0, 2.0])
        array([[1., 2.],
               [2., 5.]])
    """

    rank, requirement = 2, "symmetric and positive definite"

    def _order(self, free: Array) -> int:
        n = math.isqrt(2 * free.shape[-1])
        if n * (n + 1) != 2 * free.shape[-1]:
            raise ValueError(f"{self} maps n (n + 1) / 2 free numbers, not {free.shape[-1]}")
        return n

    @on_any_device
    def _value(self, free: Array) -> Array:
        n = self._order(free)
        places = np.eye(n, dtype=int)  # each element's index in the vector (0, 1, *below_diagonal)
        places[np.tril_indices(n, -1)] = np.arange(2, 2 + free.shape[-1] - n)
        one = np.ones_like(free[..., :1])
        unit = np.concatenate([np.zeros_like(one), one, free[..., n:]], -1)[..., places]
        factor = np.exp(free[..., :n, None]) * unit
        matrix = factor @ np.swapaxes(factor, -1, -2)
        return (matrix + np.swapaxes(matrix, -1, -2)) / 2

    @on_any_device
    def _free(self, value: Array) -> tuple[Array, Flag]:
        sizes, unit = np.sqrt(np.diagonal(value, 0, -2, -1)), np.eye(value.shape[-1], dtype=value.dtype)
        correlation = stop_gradient(value / sizes[..., None] / sizes[..., None, :])
        holds = np.all(np.abs(correlation - np.swapaxes(correlation, -1, -2)) <= _slack(value))
        # Replace an invalid matrix by the identity: NumPy's own error would not name the parameter.
        holds &= np.all(np.linalg.eigvalsh(np.where(holds, correlation, unit)) > len(unit) * np.finfo(value.dtype).eps)
        factor = np.linalg.cholesky(np.where(holds, value, unit))
        diagonal, (rows, columns) = np.diagonal(factor, 0, -2, -1), np.tril_indices(value.shape[-1], -1)
        return np.concatenate([np.log(diagonal), factor[..., rows, columns] / diagonal[..., rows]], -1), holds

    def _log_slopes(self, free: Array) -> Array:
        """The volume is that of the lower triangle, as in the density of a Wishart distribution."""
        n = self._order(free)
        return (n + 1) * free[..., :n] + math.log(2)


positive: Constraint = _Positive("positive")
simplex: Constraint = _Simplex("simplex")
ordered: Constraint = _Ordered("ordered")
positive_definite: Constraint = _PositiveDefinite("positive_definite")
