"""``scipy.signal`` for plain and traced values."""

from flatgrad.scipy.signal import convolutions, designs, filters, spectra  # noqa: F401
from flatgrad.scipy.wrappers import wrap_module

__getattr__, __dir__, __all__ = wrap_module(__name__)
