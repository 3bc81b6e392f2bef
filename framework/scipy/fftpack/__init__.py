"""``scipy.fftpack`` for plain and traced values. Its ``rfft``, which packs its result differently, is not covered."""

import scipy.fft
import scipy.fftpack

import flatgrad.scipy.fft  # noqa: F401
from flatgrad.scipy.dispatch import FUNCTIONS, overrides
from flatgrad.scipy.wrappers import wrap_module

for _name in ("fft", "ifft", "fft2", "ifft2", "fftn", "ifftn", "dct", "dst"):
    _override = FUNCTIONS[getattr(scipy.fft, _name)]
    overrides(getattr(scipy.fftpack, _name), ignores="overwrite_x")(_override.function)


def _override_inverse(name: str) -> None:
    """Unlike those of ``scipy.fft``, these inverses are not normalised by default."""
    inverse = FUNCTIONS[getattr(scipy.fft, name)].function
    overrides(getattr(scipy.fftpack, name), ignores="overwrite_x")(
        lambda x, type=2, n=None, axis=-1, norm=None: inverse(x, type, n, axis, norm or "forward")
    )


_override_inverse("idct")
_override_inverse("idst")

__getattr__, __dir__, __all__ = wrap_module(__name__)
