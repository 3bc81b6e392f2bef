"""The functions of ``scipy.special`` that are not ufuncs. Its ufuncs take traced arrays as they are."""

from flatgrad import exports
from flatgrad.ad.numpy.exponentials import log_softmax, logsumexp, softmax

__all__ = ["log_softmax", "logsumexp", "softmax"]

exports.publish(__name__)
