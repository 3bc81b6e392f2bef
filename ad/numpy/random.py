"""Counter-based random numbers: element i of a draw is the Threefry-2x32 cipher of i under the key.

The cipher is that of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011), with 20 rounds. It is
integer arithmetic only, so every backend gives the same bits. Saved keys rely on the stream: it must never change.
"""

import functools
import math
from typing import Any

import numpy as np

from flatgrad.ad.core import Shape, Value
from flatgrad.ad.numpy.functions.shapes import as_shape
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.numpy.values import asvalue

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_LN2 = 0.6931471805599453


def threefry(key: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """The cipher of the blocks ``(x, y)``; all words are uint32."""
    words = [key[:1], key[1:], key[:1] ^ key[1:] ^ _PARITY]  # arrays, since NumPy's scalars warn as they wrap
    x, y = x + words[0], y + words[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + words[group % 3], y + (words[(group + 1) % 3] + group)
    return x, y


def _blocks(key: Any, shape: Shape, stream: int = 0) -> tuple[Value, Value]:
    """Two flat arrays with a random word per element."""
    if isinstance(key, int | np.random.Generator) or (key := asvalue(key)).shape != (2,) or key.dtype != np.uint32:
        found = f"{key.dtype} of shape {key.shape}" if hasattr(key, "dtype") else type(key).__name__
        raise TypeError(
            f"expected a key (uint32 of shape (2,)), found {found}; make one with flatgrad.random.key(seed), "
            "and use vmap for several"
        )
    if min(shape, default=0) < 0 or math.prod(shape) > 2**32:
        raise ValueError(f"a draw has between 0 and 2**32 elements, which the shape {shape} does not")
    return threefry(key, np.uint32(stream), np.arange(math.prod(shape), dtype=np.uint32))


def _float_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"random numbers are drawn as float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _fraction(word: Value) -> Value:
    """A float32 in [0, 1) from a word's first 23 bits. Signed integers convert faster than unsigned ones."""
    return (word >> 9).astype(np.int32).astype(np.float32) * 2.0**-23


def _unit(key: Any, shape: Shape, dtype: np.dtype, stream: int = 0) -> Value:
    """Uniform in [0, 1). No step rounds, so the order of evaluation cannot change a bit."""
    x, y = _blocks(key, shape, stream)
    if dtype == np.float32:
        return _fraction(x ^ y).reshape(shape)
    return (x.astype(dtype) * 2.0**-32 + (y >> 12).astype(dtype) * 2.0**-52).reshape(shape)


def _polynomial(coefficients: list[float], x: Value) -> Value:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _log(x: Value) -> Value:
    """For x in [eps / 2, 1). It and ``_sin`` use only arithmetic, as each backend's own rounds differently."""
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


def _require_fits(name: str, value: Value, shape: Shape) -> None:
    own = np.shape(value)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has the shape {own}, which does not broadcast to the draw's shape {shape}")


@on_values
def key(seed: Any) -> Any:
    """The key, a uint32 array of shape ``(2,)``, for an integer seed of up to 64 bits. The seed may be traced.

    >>> key(42)
    array([ 0, 42], dtype=uint32)
    """
    if type(seed) is int and not -(2**63) <= seed < 2**64:
        raise ValueError(f"a seed has at most 64 bits, which {seed} does not")
    if type(seed) is not int and (getattr(seed, "shape", None) != () or seed.dtype.kind not in "iu"):
        raise TypeError(f"a seed is one integer, not {seed!r}")
    bits = asvalue(seed).astype(np.uint64)
    return np.stack([bits >> 32, bits]).astype(np.uint32)


@on_values
def split(key: Any, num: Any = 2) -> Any:
    """``num`` independent keys, of shape ``(num, 2)``. Use each key once: to draw or to split.

    >>> first, second = split(key(0))
    >>> second
    array([ 928981903, 3453687069], dtype=uint32)
    """
    shape = as_shape(num)
    return np.stack(_blocks(key, shape), axis=-1).reshape(*shape, 2)


@on_values
def uniform(key: Any, shape: Any = (), dtype: Any = float, minval: Any = 0.0, maxval: Any = 1.0) -> Any:
    """Numbers spread evenly over ``[minval, maxval)``. The bounds broadcast to ``shape`` and are differentiable.

    >>> uniform(key(0), (2,))
    array([0.41845711, 0.21629545])
    """
    shape, dtype = as_shape(shape), _float_dtype(dtype)
    low, high = asvalue(minval).astype(dtype), asvalue(maxval).astype(dtype)
    _require_fits("minval", low, shape)
    _require_fits("maxval", high, shape)
    return low + (high - low) * _unit(key, shape, dtype)


@on_values
def normal(key: Any, shape: Any = (), dtype: Any = float) -> Any:
    """Standard normal numbers, by the Box-Muller transform.

    >>> normal(key(0), (2, 3), np.float32).shape
    (2, 3)
    """
    shape, dtype = as_shape(shape), _float_dtype(dtype)
    if dtype == np.float32:
        radial, angular = (_fraction(word).reshape(shape) for word in _blocks(key, shape))
    else:
        radial, angular = (_unit(key, shape, dtype, stream) for stream in (0, 1))
    half_step = np.finfo(dtype).eps / 2  # which makes the grid symmetric and leaves out 0
    return np.sqrt(-2 * _log(radial + half_step)) * _sin(math.pi * (angular + (half_step - 0.5)))


@on_values
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """Booleans that are true with probability ``p``, which broadcasts to ``shape`` or else gives it.

    >>> bernoulli(key(0), 0.3, (2,))
    array([False,  True])
    """
    p = asvalue(p)
    shape = p.shape if shape is None else as_shape(shape)
    _require_fits("p", p, shape)
    return _unit(key, shape, np.dtype(np.float32 if p.dtype == np.float32 else np.float64)) < p
