"""Counter-based random numbers: element i of a draw is the Threefry-2x32 cipher of i under the key.

The cipher is that of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011), with 20 rounds. It is
integer arithmetic only, so every backend gives the same bits. Saved keys rely on the stream: it must never change.
"""

import math
import operator
from typing import cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core.dtypes import finfo, is_half
from flatgrad.ad.core.shapes import broadcasts, moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Key, Shape, ShapeLike, Value
from flatgrad.ad.numpy.functions.shapes import as_shape
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.numpy.values import asvalue

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_LN2 = 0.6931471805599453


def threefry(key: Value, x: Value | np.uint32, y: Value) -> tuple[Value, Value]:
    """The cipher of the blocks ``(x, y)``; all words are uint32."""
    words = [key[:1], key[1:], key[:1] ^ key[1:] ^ _PARITY]  # arrays, since NumPy scalars warn on overflow
    x, y = words[0] + x, y + words[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + words[group % 3], y + (words[(group + 1) % 3] + group)
    return x, y


def _checked(key: Value) -> Value:
    if isinstance(key, int | np.random.Generator) or (key := asvalue(key)).shape != (2,) or key.dtype != np.uint32:
        found = f"{key.dtype} of shape {key.shape}" if hasattr(key, "dtype") else type(key).__name__
        raise TypeError(
            f"expected a key (uint32 of shape (2,)), found {found}; make one with flatgrad.random.key(seed), "
            "and use vmap for several"
        )
    return key


def _blocks(key: Value, shape: Shape, stream: int = 0) -> tuple[Value, Value]:
    """Two flat arrays with a random word per element."""
    key = _checked(key)
    if min(shape, default=0) < 0 or math.prod(shape) > 2**32:
        raise ValueError(f"a draw has between 0 and 2**32 elements, which the shape {shape} does not")
    return threefry(key, np.uint32(stream), np.arange(math.prod(shape), dtype=np.uint32))


def _bits(key: Key, shape: Shape, stream: int = 0) -> Value:
    """A random uint64 per element, in a flat array."""
    x, y = _blocks(key, shape, stream)
    return (x.astype(np.uint64) << 32) | y.astype(np.uint64)


def _high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of the product of two uint64."""
    mask = 2**32 - 1
    middle = (a >> 32) * (b & mask) + (((a & mask) * (b & mask)) >> 32)
    other = (a & mask) * (b >> 32) + (middle & mask)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32)


def float_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64) and not is_half(np.dtype(dtype)):
        raise TypeError(f"random numbers are drawn as float16, bfloat16, float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _fraction(word: Value) -> Value:
    """A float32 in [0, 1) from a word's first 23 bits. Signed integers convert faster than unsigned ones."""
    return (word >> 9).astype(np.int32).astype(np.float32) * 2.0**-23


def _unit(key: Key, shape: Shape, dtype: np.dtype, stream: int = 0) -> Value:
    """Uniform in [0, 1). No step rounds, so the order of evaluation cannot change a bit."""
    x, y = _blocks(key, shape, stream)
    if dtype != np.float64:
        spare = 32 - int(finfo(dtype).nmant)
        word = (x ^ y) >> spare << spare if is_half(dtype) else x ^ y
        return _fraction(word).reshape(shape).astype(dtype)
    return (x.astype(dtype) * 2.0**-32 + (y >> 12).astype(dtype) * 2.0**-52).reshape(shape)


def _polynomial(coefficients: list[float], x: Value) -> Value:
    total = coefficients[-1] * x + coefficients[-2]
    for c in coefficients[-3::-1]:
        total = total * x + c
    return total


def _log(x: Value) -> Value:
    """log(x) for x in [eps / 2, 1).

    Like ``_sin`` it uses only arithmetic, since each backend's libm rounds differently.
    """
    single, doublings = x.dtype == np.float32, x.dtype.type(0)
    for shift in (32, 16, 8, 4, 2, 1)[int(single) :]:
        small = x < math.sqrt(2) / 2**shift
        x, doublings = np.where(small, x * 2.0**shift, x), np.where(small, doublings + shift, doublings)
    z = (x - 1) / (x + 1)  # log(x) = 2 artanh(z), and |z| < 0.18
    return z * _polynomial([2 / (2 * k + 1) for k in range(5 if single else 10)], z * z) - _LN2 * doublings


def _sin(x: Value) -> Value:
    """For x in [-π/2, π/2]."""
    terms = 7 if x.dtype == np.float32 else 11
    return x * _polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)], x * x)


def require_fits(name: str, value: Value, shape: Shape) -> None:
    own = np.shape(value)
    if not broadcasts(own, shape):
        raise ValueError(f"{name} has the shape {own}, which does not broadcast to the draw's shape {shape}")


def _is_integer(x: object) -> bool:
    return type(x) is int or (getattr(x, "shape", None) == () and asvalue(x).dtype.kind in "iu")


@on_values
def key(seed: int | Array) -> Key:
    """Make a random key from a seed.

    A draw is a pure function of its key, so the same key gives the same numbers in plain, compiled and batched code.
    Use ``split`` or ``fold_in`` to get a new key for each draw. The generator is Threefry-2x32 (Salmon et al., 2011).

    Args:
        seed: An integer of up to 64 bits, which may be traced.

    Returns:
        The key, a uint32 array of shape ``(2,)``.

    Raises:
        TypeError: If ``seed`` is not one integer.
        ValueError: If it does not fit in 64 bits.

    Examples:
        >>> fg.random.key(42)
        array([ 0, 42], dtype=uint32)
    """
    if type(seed) is int and not -(2**63) <= seed < 2**64:
        raise ValueError(f"a seed has at most 64 bits, which {seed} does not")
    if not _is_integer(seed):
        raise TypeError(f"a seed is one integer, not {seed!r}")
    bits = asvalue(seed).astype(np.uint64)
    return np.stack([bits >> 32, bits]).astype(np.uint32)


@on_values
def split(key: Key, num: ShapeLike = 2) -> Key:
    """Derive several independent keys from one.

    Use each key once, either to draw or to split. Otherwise the numbers are not independent.

    Args:
        key: A key, as from ``key``.
        num: The number of new keys, or a shape.

    Returns:
        A uint32 array of shape ``(num, 2)``, or ``(*num, 2)`` for a shape.

    Examples:
        >>> first, second = fg.random.split(fg.random.key(0))
        >>> second
        array([ 928981903, 3453687069], dtype=uint32)
    """
    shape = as_shape(num)
    return np.stack(_blocks(key, shape), axis=-1).reshape(*shape, 2)


@on_values
def fold_in(key: Key, data: int | Array) -> Key:
    """Derive a new key from a key and an integer, such as a step number.

    For ``0 <= i < n``, ``fold_in(key, i)`` equals ``split(key, n)[i]``.

    Args:
        key: A key, as from ``key``.
        data: An integer of up to 64 bits, which may be traced.

    Returns:
        The new key, a uint32 array of shape ``(2,)``.

    Examples:
        >>> fg.random.fold_in(fg.random.key(0), 1)
        array([ 928981903, 3453687069], dtype=uint32)
    """
    if not _is_integer(data) or (type(data) is int and not -(2**63) <= data < 2**64):
        raise TypeError(f"fold_in takes one integer of at most 64 bits, not {data!r}")
    bits = asvalue(data).astype(np.uint64).reshape(1)
    return np.concatenate(threefry(_checked(key), (bits >> 32).astype(np.uint32), bits.astype(np.uint32)))


@on_values
def uniform(
    key: Key, shape: ShapeLike = (), dtype: DTypeLike = float, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Array:
    """Draw from the uniform distribution on ``[minval, maxval)``.

    Args:
        key: A key, as from ``key`` or ``split``.
        shape: The shape of the result.
        dtype: float16, bfloat16, float32 or float64.
        minval: The lower bound, which broadcasts to ``shape``.
        maxval: The upper bound, which broadcasts to ``shape``.

    Returns:
        An array of this shape and dtype, differentiable in both bounds.

    Examples:
        >>> fg.random.uniform(fg.random.key(0), (2,)).round(3)
        array([0.418, 0.216])
    """
    shape, dtype = as_shape(shape), float_dtype(dtype)
    low, high = asvalue(minval).astype(dtype), asvalue(maxval).astype(dtype)
    require_fits("minval", low, shape)
    require_fits("maxval", high, shape)
    return cast(Array, low + (high - low) * _unit(key, shape, dtype))


@on_values
def normal(key: Key, shape: ShapeLike = (), dtype: DTypeLike = float) -> Array:
    """Draw from the standard normal distribution, by the Box-Muller transform.

    Args:
        key: A key, as from ``key`` or ``split``.
        shape: The shape of the result.
        dtype: float16, bfloat16, float32 or float64.

    Returns:
        An array of this shape and dtype, with mean 0 and variance 1.

    Examples:
        >>> fg.random.normal(fg.random.key(0), (2, 3), np.float32).shape
        (2, 3)
    """
    shape, dtype = as_shape(shape), float_dtype(dtype)
    radial: Value
    angular: Value
    if dtype != np.float64:
        radial, angular = (_fraction(word).reshape(shape) for word in _blocks(key, shape))
    else:
        radial, angular = (_unit(key, shape, dtype, stream) for stream in (0, 1))
    return cast(Array, _box_muller(radial, angular).astype(dtype))


def _box_muller(radial: Value, angular: Value) -> Value:
    half_step = np.finfo(radial.dtype).eps / 2  # which makes the grid symmetric and leaves out 0
    return np.sqrt(-2 * _log(radial + half_step)) * _sin(math.pi * (angular + (half_step - 0.5)))


@on_values
def normal_at(key: Key, x: Array, y: Array) -> Array:
    """The float32 standard normal number of each block ``(x, y)``. The words are uint32, and broadcast."""
    return cast(Array, _box_muller(*map(_fraction, threefry(_checked(key), x, y))))


@on_values
def bernoulli(key: Key, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Draw booleans that are true with probability ``p``.

    Args:
        key: A key, as from ``key`` or ``split``.
        p: The probability, which broadcasts to ``shape``.
        shape: The shape of the result, by default that of ``p``.

    Returns:
        A boolean array of this shape.

    Examples:
        >>> fg.random.bernoulli(fg.random.key(0), 0.3, (2,))
        array([False,  True])
    """
    p = asvalue(p)
    shape = p.shape if shape is None else as_shape(shape)
    require_fits("p", p, shape)
    return cast(Array, _unit(key, shape, np.dtype(np.float32 if p.dtype == np.float32 else np.float64)) < p)


def _offset(bound: ArrayLike, name: str, shape: Shape, limits: np.iinfo, below: int) -> Value:
    """``bound - below``, clipped to the dtype, as a flat uint64 that counts from the dtype's least value."""
    if type(bound) is int:
        return np.full(1, min(max(bound - below, limits.min), limits.max) - limits.min, np.uint64)
    value = asvalue(bound)
    if value.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {value.dtype}")
    require_fits(name, value, shape)
    wide = np.broadcast_to(value, shape).reshape(-1).astype(np.uint64 if value.dtype.kind == "u" else np.int64)
    own = np.iinfo(wide.dtype)
    least, most = max(limits.min, own.min), min(limits.max, own.max)
    offset = np.minimum(np.maximum(wide, least), most).astype(np.uint64) + np.uint64(-limits.min)
    return offset - ((offset > 0) & (wide <= most)) if below else offset


@on_values
def randint(key: Key, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike = int) -> Array:
    """Draw integers uniformly from ``[minval, maxval)``.

    The range is clipped to what ``dtype`` can hold. An empty range gives ``minval``.

    Args:
        key: A key, as from ``key`` or ``split``.
        shape: The shape of the result.
        minval: The lowest value, as integers that broadcast to ``shape``.
        maxval: One more than the highest value, as integers that broadcast to ``shape``.
        dtype: An integer dtype.

    Returns:
        An array of this shape and dtype.

    Examples:
        >>> fg.random.randint(fg.random.key(0), (4,), 0, 10)
        array([4, 2, 9, 5])
    """
    shape, dtype = as_shape(shape), np.dtype(dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"randint draws integers, not {dtype}")
    limits = np.iinfo(dtype.name)
    first, last = _offset(minval, "minval", shape, limits, 0), _offset(maxval, "maxval", shape, limits, 1)
    span = np.maximum(last, first) - first + 1  # 2**64 wraps to 0
    # floor(span * u) for a 128-bit fraction u, which is uniform to within 2**-64.
    upper, lower = _bits(key, shape), _bits(key, shape, 1)
    carried = upper * span + _high_product(lower, span) < upper * span
    drawn = np.where(span == 0, upper, _high_product(upper, span) + carried)
    return cast(Array, (first + drawn - np.uint64(-limits.min)).astype(dtype).reshape(shape)[()])


@on_values
def permutation(key: Key, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """Shuffle an array along one axis, or draw a permutation of ``arange(x)``.

    Args:
        key: A key, as from ``key`` or ``split``.
        x: An array, or an integer that stands for ``arange(x)``.
        axis: The axis to shuffle along.
        independent: Whether each one-dimensional slice along ``axis`` gets its own permutation. By default all share
            one, so that rows stay together.

    Returns:
        A shuffled copy of the array.

    Examples:
        >>> fg.random.permutation(fg.random.key(0), 4)
        array([1, 0, 3, 2])
    """
    if not np.ndim(x):
        if operator.index(x) < 0:  # type: ignore[arg-type]
            raise ValueError(f"permutation takes an array or a length, not {x!r}")
        x = np.arange(x)  # type: ignore[arg-type]
    x = asvalue(x)
    axis = normalize_axis_index(axis, x.ndim)
    shape = tuple(n if independent or own == axis else 1 for own, n in enumerate(x.shape))
    return np.take_along_axis(x, np.argsort(_bits(key, shape).reshape(shape), axis, kind="stable"), axis)


@on_values
def categorical(
    key: Key, logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None, replace: bool = True
) -> Array:
    """Draw class indices with the probabilities ``softmax(logits, axis)``, by the Gumbel-max trick.

    Args:
        key: A key, as from ``key`` or ``split``.
        logits: Unnormalised log-probabilities, with the classes along ``axis``.
        axis: The axis of the classes.
        shape: The shape of the result, to which the other axes of ``logits`` must broadcast. By default it is the shape
            of those axes.
        replace: Whether to draw with replacement. Without it, the draws along the leading axes that ``shape`` adds are
            all different.

    Returns:
        An integer array of this shape.

    Raises:
        ValueError: If there are no classes, or fewer classes than draws without replacement.

    Examples:
        >>> fg.random.categorical(fg.random.key(0), np.array([0.0, -np.inf, 50.0]), shape=(3,))
        array([2, 2, 2])
    """
    logits = moveaxis(asvalue(logits), axis, -1).astype(np.float64)
    *batch, classes = logits.shape
    sizes: Shape = tuple(batch) if shape is None else as_shape(shape)
    if not classes:
        raise ValueError("categorical needs at least one class")
    require_fits("logits, without its axis of classes,", logits[..., 0], sizes)
    added = 0 if replace else len(sizes) - len(batch)
    uniform = _unit(key, (*sizes[added:], classes), np.dtype(float)) + 2.0**-53
    scores = logits - np.log(-np.log(uniform))  # the Gumbel-max trick
    if replace:
        return np.argmax(scores, axis=-1)
    count = math.prod(sizes[:added])
    if count > classes:
        raise ValueError(f"without replacement, {classes} classes cannot give {count} draws")
    return moveaxis(np.argsort(-scores, axis=-1, kind="stable")[..., :count], -1, 0).reshape(sizes)[()]
