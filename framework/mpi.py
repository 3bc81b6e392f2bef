"""Data-parallel training over MPI. Every rank runs the same script on its own share of the data."""

from flatgrad import exports
from flatgrad.training.mpi import broadcast, mean, shard, sum, world

__all__ = ["broadcast", "mean", "shard", "sum", "world"]

exports.publish(__name__)
