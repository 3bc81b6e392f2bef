"""Sums of exponentials."""

import scipy.special

from flatgrad.ad.scipy import special
from flatgrad.scipy.twins import covers

covers(scipy.special.logsumexp)(special.logsumexp)
covers(scipy.special.softmax)(special.softmax)
covers(scipy.special.log_softmax)(special.log_softmax)
