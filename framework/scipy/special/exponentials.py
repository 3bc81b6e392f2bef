"""Sums of exponentials."""

import scipy.special

from flatgrad.ad.numpy import exponentials
from flatgrad.scipy.twins import covers

covers(scipy.special.logsumexp)(exponentials.logsumexp)
covers(scipy.special.softmax)(exponentials.softmax)
covers(scipy.special.log_softmax)(exponentials.log_softmax)
