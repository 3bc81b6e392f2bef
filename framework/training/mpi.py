"""Data-parallel training over MPI. Every rank runs the same script on its own share of the data."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from flatgrad.ad.core import ArrayType, Flags, Primitive, Value
from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tree import Tree
from flatgrad.ad.numpy.boundary import Flat, is_array, is_numeric, is_weak_leaf, to_value
from flatgrad.storage.conforming import conform
from flatgrad.training.batching import as_arrays, row_count, rows_of

Comm = Any  # an mpi4py communicator


def _abort(comm: Comm, error: BaseException) -> NoReturn:
    """Report an error and end every rank. The others would wait for this one for ever."""
    sys.stdout.flush()
    sys.stderr.write(f"Rank {comm.rank} of {comm.size} failed:\n{''.join(traceback.format_exception(error))}")
    sys.stderr.flush()
    comm.Abort(1)
    raise error


@contextlib.contextmanager
def ending_the_job(comm: Comm) -> Iterator[None]:
    """An exception inside ends every rank, unless ``comm`` is None."""
    try:
        yield
    except BaseException as error:
        if comm is None:
            raise
        _abort(comm, error)


def world() -> Comm:
    """mpi4py's ``COMM_WORLD``. From now on, an uncaught exception on one rank ends the whole job."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = lambda _, error, __: _abort(MPI.COMM_WORLD, error)
    return MPI.COMM_WORLD


def shard(data: Tree, comm: Comm) -> Tree:
    """This rank's rows of each array: every ``comm.size``-th, from row ``comm.rank``."""
    data = as_arrays(data)
    if row_count(data) < comm.size:
        raise ValueError(f"data has {row_count(data)} rows, too few for {comm.size} ranks")
    return rows_of(data)(slice(comm.rank, None, comm.size))


def broadcast(tree: Tree, comm: Comm, root: int = 0) -> Tree:
    """The root's numbers, in every rank's tree of the same layout. Call it outside transforms."""
    leaves, structure = trees.flatten(tree)
    own = [leaf for leaf in leaves if is_numeric(leaf)]
    received = iter(comm.bcast(to_cpu(own), root))
    return conform(structure.unflatten([next(received) if is_numeric(leaf) else leaf for leaf in leaves]), tree)


class AllReduce(Primitive):
    """The sum of an array over the ranks. It is an effect, so every rank keeps it and runs it in the same order."""

    name = "an all-reduce"
    effect = True

    def evaluate(self, x: Any, reduce: Callable[[np.ndarray, np.ndarray], None]) -> Any:
        total = np.empty(x.shape, x.dtype)
        reduce(np.ascontiguousarray(to_cpu(x)), total)
        return np.asarray(total, like=x)

    def infer(self, x: ArrayType, reduce: Any) -> ArrayType:
        return x

    def batch(self, args: Sequence[Value], batched: Flags, reduce: Any) -> Value:
        return self(args[0], reduce=reduce)

    def jvp(self, *args: Any, **params: Any) -> NoReturn:
        raise TraceError(
            f"{user_line()} differentiates through an all-reduce; take each rank's gradient first, then reduce it"
        )

    vjp = jvp


all_reduce = AllReduce()


def _reduced(tree: Tree, comm: Comm, weight: Any) -> Tree:
    """The sum or, given a weight, the weighted mean: all the leaves in one message."""
    flat = Flat(tree, lambda leaf: is_numeric(leaf) and np.result_type(getattr(leaf, "dtype", type(leaf))).kind != "b")
    arrays = [leaf.dtype for leaf in flat.leaves if is_array(leaf) and not is_weak_leaf(leaf)]
    if not flat.values:
        return tree
    # Python floats travel in the arrays' precision, so that a number beside a float32 gradient does not widen it.
    dtypes = {
        v.dtype for v, weak in zip(flat.values, flat.weak, strict=True) if not (weak and arrays and v.dtype.kind == "f")
    }
    integral = weight is None and all(v.dtype.kind in "iu" for v in flat.values)
    dtype = np.result_type(*dtypes, np.int64 if integral else np.float32)
    parts = [value.astype(dtype).reshape(-1) for value in flat.values]
    if weight is not None:
        weight = to_value(weight).astype(dtype).reshape(1)
        parts = [*(np.where(weight == 0, 0, part) * weight for part in parts), weight]
    total = all_reduce(np.concatenate(parts), reduce=lambda send, receive: comm.Allreduce(send, receive))
    total, results, stop = total if weight is None else total / total[-1], [], 0
    for value in flat.values:
        part = total[stop : (stop := stop + value.size)].reshape(value.shape)
        own = value.dtype if weight is None or value.dtype.kind in "fc" else np.dtype(np.float64)
        results.append((part if own.kind == "c" else part.real).astype(own)[()])
    return flat.rebuild(results)


def sum(tree: Tree, comm: Comm) -> Tree:
    """The sum of each numeric leaf over the ranks, by one all-reduce. It works inside a compiled step."""
    return _reduced(tree, comm, None)


def mean(tree: Tree, comm: Comm, weight: Any = 1) -> Tree:
    """The mean of each numeric leaf over the ranks, by one all-reduce. It works inside a compiled step.

    With each rank's number of examples as its ``weight``, the mean of the gradients of mean losses is the gradient
    for all the examples together. A rank of weight 0 adds nothing, not even a NaN.
    """
    return _reduced(tree, comm, weight)
