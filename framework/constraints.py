"""Sets in which a parameter must lie, for ``support=`` of ``fit``, ``minimize``, ``least_squares`` and ``sample``."""

from flatgrad import exports
from flatgrad.parameters.constraints import Constraint, interval, ordered, positive, positive_definite, simplex

__all__ = ["Constraint", "interval", "ordered", "positive", "positive_definite", "simplex"]

exports.publish(__name__)
