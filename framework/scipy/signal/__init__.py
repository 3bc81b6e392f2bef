"""``scipy.signal`` for plain and traced values."""

from flatgrad.scipy.mirrors import mirror
from flatgrad.scipy.signal import convolutions, designs, filters, spectra  # noqa: F401

__getattr__, __dir__, __all__ = mirror(__name__)
