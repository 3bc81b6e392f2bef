"""Sums of exponentials."""

import scipy.special

from flatgrad.ad.numpy import exponentials
from flatgrad.scipy.dispatch import overrides

overrides(scipy.special.logsumexp)(exponentials.logsumexp)
overrides(scipy.special.softmax)(exponentials.softmax)
overrides(scipy.special.log_softmax)(exponentials.log_softmax)
