"""Distances between all pairs of points."""

import scipy.spatial

from flatgrad.scipy.spatial.distance.metrics import cdist
from flatgrad.scipy.twins import covers

covers(scipy.spatial.distance_matrix, ignores="threshold")(lambda x, y, p=2: cdist(x, y, "minkowski", p=p))
