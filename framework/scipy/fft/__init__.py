"""``scipy.fft`` for plain and traced values."""

from flatgrad.scipy.fft import transforms  # noqa: F401
from flatgrad.scipy.wrappers import wrap_module

__getattr__, __dir__, __all__ = wrap_module(__name__)
