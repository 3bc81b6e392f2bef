"""The functions of ``scipy.linalg`` for traced arrays. Those of ``np.linalg`` take traced arrays as they are."""

from flatgrad import exports
from flatgrad.ad.numpy.factors import cho_solve, expm, solve_triangular

__all__ = ["cho_solve", "expm", "solve_triangular"]

exports.publish(__name__)
