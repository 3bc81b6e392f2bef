"""``scipy.fftpack`` for plain and traced values. Its ``rfft``, which packs its result differently, is not covered."""

import scipy.fft
import scipy.fftpack

import flatgrad.scipy.fft  # noqa: F401
from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.twins import FUNCTIONS, covers

for _name in ("fft", "ifft", "fft2", "ifft2", "fftn", "ifftn", "dct", "dst"):
    _cover = FUNCTIONS[getattr(scipy.fft, _name)]
    covers(getattr(scipy.fftpack, _name), ignores="overwrite_x")(_cover.function)


def _cover_inverse(name: str) -> None:
    """Unlike scipy.fft's, these divide by nothing unless ``norm`` says so."""
    inverse = FUNCTIONS[getattr(scipy.fft, name)].function
    covers(getattr(scipy.fftpack, name), ignores="overwrite_x")(
        lambda x, type=2, n=None, axis=-1, norm=None: inverse(x, type, n, axis, norm or "forward")
    )


_cover_inverse("idct")
_cover_inverse("idst")

__getattr__, __dir__, __all__ = mirror(__name__)
