"""The functions of ``flatgrad.losses``. That module's docstring gives the rules that they share."""

import numpy as np

from flatgrad.ad.core.dtypes import dtype_kind, is_half, widened
from flatgrad.ad.core.types import Array, ArrayLike, Shape
from flatgrad.ad.numpy.boundary import is_weak_leaf
from flatgrad.ad.transforms import debug
from flatgrad.layers import log_softmax
from flatgrad.optim.walks import abs_squared
from flatgrad.parameters.components import ComponentArray
from flatgrad.parameters.packing import as_array


def _floating(x: ArrayLike) -> Array:
    x = as_array(x)
    return x if dtype_kind(x.dtype) in "fc" else x.astype(np.float64)


def _mask(where: ArrayLike | None, shape: Shape) -> Array | None:
    if where is None:
        return None
    where = as_array(where)
    if where.dtype != bool:
        raise TypeError(f"where must be boolean, not {where.dtype}")
    if where.ndim and (
        where.ndim != len(shape) or any(n not in (1, m) for n, m in zip(where.shape, shape, strict=True))
    ):
        raise ValueError(f"where: expected shape {shape}, or 1 in place of a length, found {where.shape}")
    return np.broadcast_to(where, shape)


def _cleared(x: Array, mask: Array | None) -> Array:
    return x if mask is None else np.where(mask, x, 0)


def _mean(terms: Array, mask: Array | None) -> Array:
    if mask is None:
        return np.mean(widened(terms)).astype(terms.dtype) if terms.size else np.sum(terms)
    precise = np.result_type(terms.dtype, np.float32)
    total = np.sum(np.where(mask, terms, 0), dtype=precise)
    return (total / np.maximum(np.sum(mask), 1).astype(precise)).astype(terms.dtype)


def _pair(prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array, Array | None]:
    """The prediction and the target, zero where they are masked, and the mask."""
    if isinstance(prediction, ComponentArray):
        target = prediction._operand(target)
    prediction, number, target = _floating(prediction), is_weak_leaf(target), as_array(target)
    if target.shape not in (prediction.shape, ()):
        raise ValueError(
            f"the prediction has shape {prediction.shape} but the target {target.shape}; reshape one of them"
        )
    if target.dtype.kind in "biu" or (number and dtype_kind(target.dtype) == "f"):
        target = target.astype(prediction.dtype)
    mask = _mask(where, prediction.shape)
    return _cleared(prediction, mask), _cleared(target, mask), mask


def mse(prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None = None) -> Array:
    """The mean squared error: the mean of ``abs(prediction - target) ** 2``.

    Args:
        prediction: An array of any shape, real or complex.
        target: An array of exactly that shape, or a scalar.
        where: A boolean array of that shape, in which a length may be 1, that selects the terms to average. The other
            terms may hold NaN, and get no gradient.

    Returns:
        A scalar, which is 0 if there are no terms.

    Examples:
        >>> target = np.array([3.0, np.nan])
        >>> float(fg.losses.mse(np.array([1.0, 2.0]), target, where=~np.isnan(target)))
        4.0
    """
    prediction, target, mask = _pair(prediction, target, where)
    mean = _mean(abs_squared(widened(prediction) - widened(target)), mask)
    return mean.astype(target.dtype) if prediction.dtype == target.dtype and is_half(target.dtype) else mean


def mae(prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None = None) -> Array:
    """The mean absolute error: the mean of ``abs(prediction - target)``.

    Args:
        prediction: An array of any shape, real or complex.
        target: An array of exactly that shape, or a scalar.
        where: A boolean array that selects the terms to average, as for ``mse``.

    Returns:
        A scalar, which is 0 if there are no terms.

    Examples:
        >>> float(fg.losses.mae([1.0, 2.0], [2.0, 5.0]))
        2.0
    """
    prediction, target, mask = _pair(prediction, target, where)
    return _mean(abs(prediction - target), mask)


def huber(prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None = None, *, delta: float = 1.0) -> Array:
    """The mean Huber loss (1964), which is quadratic for small errors and linear for large ones.

    For ``e = abs(prediction - target)``, a term is e² / 2 if e ≤ delta, and otherwise delta (e - delta / 2).

    Args:
        prediction: An array of any shape, real or complex.
        target: An array of exactly that shape, or a scalar.
        where: A boolean array that selects the terms to average, as for ``mse``.
        delta: The positive error at which the loss becomes linear.

    Returns:
        A scalar, which is 0 if there are no terms.

    Examples:
        >>> float(fg.losses.huber([0.0, 0.0], [1.0, 3.0]))
        1.5
    """
    debug.check(delta > 0, "delta must be positive, not {}", delta)
    prediction, target, mask = _pair(prediction, target, where)
    error = prediction - target
    return _mean(np.where(abs(error) <= delta, abs_squared(error) / 2, delta * (abs(error) - delta / 2)), mask)


def _require_probabilities(target: Array) -> None:
    debug.check(np.logical_not((target < 0) | (target > 1)), "the target {} is not between 0 and 1", target)


def binary_cross_entropy(prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None = None) -> Array:
    """The mean binary cross-entropy of logits.

    For a logit x and a target y, a term is -y log σ(x) - (1 - y) log(1 - σ(x)), where σ is the sigmoid.

    Args:
        prediction: Logits, not probabilities, of any shape.
        target: Booleans or numbers from 0 to 1, of exactly that shape, or a scalar.
        where: A boolean array that selects the terms to average, as for ``mse``.

    Returns:
        A scalar, which is 0 if there are no terms.

    Raises:
        ValueError: If a selected target is outside [0, 1].

    Examples:
        >>> round(float(fg.losses.binary_cross_entropy([0.0], [True])), 4)
        0.6931
    """
    logits, target, mask = _pair(prediction, target, where)
    _require_probabilities(target)
    # An infinite logit on the side of its target costs nothing, where 0 times infinity would be NaN.
    is_certain = np.isinf(logits) & (target == (logits > 0))
    logits = np.where(is_certain, 0, logits)
    terms = target * np.logaddexp(0, -logits) + (1 - target) * np.logaddexp(0, logits)
    return _mean(np.where(is_certain, 0, terms), mask)


def cross_entropy(
    prediction: ArrayLike, target: ArrayLike, where: ArrayLike | None = None, *, label_smoothing: float = 0.0
) -> Array:
    """The mean softmax cross-entropy of logits: the mean of -Σ target log softmax(prediction), summed over classes.

    Args:
        prediction: Logits of shape ``(..., classes)``, with at least two classes.
        target: Integer labels of shape ``(...)``, or probabilities of shape ``(..., classes)``.
        where: A boolean array of shape ``(...)`` that selects the terms to average, as for ``mse``.
        label_smoothing: A number ε from 0 to 1. The target becomes (1 - ε) target + ε / classes (Szegedy et al., 2016).

    Returns:
        A scalar, which is 0 if there are no terms.

    Raises:
        ValueError: If the shapes do not match, or a selected label or probability is out of range.

    Examples:
        >>> round(float(fg.losses.cross_entropy(np.zeros((2, 4)), [0, 3])), 4)
        1.3863
        >>> round(float(fg.losses.cross_entropy([0.0, 10.0], 1, label_smoothing=0.1)), 4)
        0.5
    """
    logits, target = _floating(prediction), as_array(target)
    labelled = target.shape == logits.shape[:-1] and target.dtype.kind in "iu"
    if not logits.ndim or not (labelled or target.shape == logits.shape):
        raise ValueError(
            f"logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]} or probabilities of "
            f"shape {logits.shape}, but the target is {target.dtype} of shape {target.shape}"
        )
    classes, mask = logits.shape[-1], _mask(where, logits.shape[:-1])
    if classes < 2:
        raise ValueError(f"logits of shape {logits.shape} have no two classes to tell apart; use binary_cross_entropy")
    rows = None if mask is None else mask[..., None]
    log_p, dtype = log_softmax(widened(_cleared(logits, rows))), logits.dtype
    if labelled:
        labels = _cleared(target, mask)
        debug.check((labels >= 0) & (labels < classes), f"the label {{}} is not one of {classes} classes", labels)
        terms = -np.take_along_axis(log_p, labels[..., None], -1)[..., 0]
    else:
        target = _cleared(target if dtype_kind(target.dtype) == "f" else target.astype(dtype), rows)
        _require_probabilities(target)
        ruled_out, dtype = (target == 0) & np.isinf(log_p), np.promote_types(dtype, target.dtype)
        terms = -np.sum(target * np.where(ruled_out, 0, log_p), axis=-1)
    return _mean(_smoothed(terms, log_p, label_smoothing), mask).astype(dtype)


def _smoothed(terms: Array, log_p: Array, share: float) -> Array:
    """Apply label smoothing. A part with weight zero is dropped, since a logit of -inf would make it 0 times
    infinity."""
    if np.ndim(share):
        raise ValueError(f"label_smoothing must be one number, not an array of shape {np.shape(share)}")
    debug.check((share >= 0) & (share <= 1), "label_smoothing must lie between 0 and 1, not {}", share)
    if type(share) in (int, float) and not share:
        return terms
    uniform = -np.mean(log_p, axis=-1)
    terms = np.where((share == 1) & np.isinf(terms), 0, terms)
    return (1 - share) * terms + share * np.where((share == 0) & np.isinf(uniform), 0, uniform)
