"""Rotary position embeddings."""

import numpy as np

from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.types import Array, ArrayLike
from flatgrad.layers.base import as_array


def rotary(x: ArrayLike, positions: ArrayLike | None = None, *, base: float = 1e4, interleaved: bool = False) -> Array:
    """Apply rotary position embeddings (Su et al., 2021).

    Pair i of the features is rotated by the angle ``position * base ** (-2 * i / features)``. The dot product of a
    query and a key then depends on their positions only through the difference.

    Args:
        x: Real queries or keys, of shape ``(..., time, features)``. ``features`` must be even.
        positions: The positions, which broadcast to ``(..., time)``; 0, 1, 2, ... by default.
        base: The base of the geometric series of wavelengths.
        interleaved: Whether pair i is the features 2i and 2i + 1, as in GPT-J. Otherwise it is i and
            ``i + features / 2``, as in GPT-NeoX.

    Returns:
        An array with the shape of ``x``.

    Examples:
        >>> fg.layers.rotary([[1.0, 0.0], [1.0, 0.0]]).round(3)
        array([[1.   , 0.   ],
               [0.54 , 0.841]])
    """
    x = as_array(x)
    if x.ndim < 2 or x.shape[-1] % 2 or x.dtype.kind == "c":
        raise ValueError(f"rotary expected real (..., time, an even number of features), found {x.dtype} {x.shape}")
    if not base > 0:
        raise ValueError(f"base must be positive, not {base!r}")
    positions = np.arange(x.shape[-2], like=x) if positions is None else as_array(positions)
    pairs = zip(positions.shape[::-1], x.shape[-2::-1], strict=False)
    if positions.ndim >= x.ndim or any(n not in (1, m) for n, m in pairs):
        raise ValueError(f"positions: expected a shape that broadcasts to {x.shape[:-1]}, found {positions.shape}")
    half, wide = x.shape[-1] // 2, widened(x)
    # The angles grow with the position, so they need float64.
    angles = positions[..., None] * base ** (-np.arange(half, like=positions[..., None]) / half)
    cos, sin = (f(angles).astype(np.result_type(wide.dtype, 1.0)) for f in (np.cos, np.sin))
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else (wide[..., :half], wide[..., half:])
    y = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(x.shape)
    return y.astype(x.dtype) if is_half(x.dtype) else y
