"""Data-parallel training over MPI. Every rank runs the same script on its own share of the data."""

import contextlib
import functools
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive
from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.replay import once
from flatgrad.ad.core.types import Flags, Scalar, Tree, TreeT, Value, Values
from flatgrad.ad.numpy.boundary import Flat, by_value, is_array, is_numeric, is_weak_leaf, to_value
from flatgrad.parameters.packing import is_flat, named_tree, with_own_arrays
from flatgrad.storage.conforming import conform
from flatgrad.training.batching import Dataset

T = TypeVar("T")
Reduce = Callable[[np.ndarray, np.ndarray], None]
_LONGEST = 2**27  # elements in one message; before version 4, MPI counts in 32 bits


class Comm(Protocol):
    """The part of an mpi4py communicator that this module uses."""

    rank: int
    size: int

    def Abort(self, errorcode: int) -> None: ...
    def Allreduce(self, sendbuf: np.ndarray, recvbuf: np.ndarray, op: Any = ...) -> None: ...
    def allgather(self, sendobj: T) -> list[T]: ...


def _abort(comm: Comm, error: BaseException) -> NoReturn:
    """Report an error and abort every rank, since the others would otherwise wait for this one for ever."""
    sys.stdout.flush()
    sys.stderr.write(f"Rank {comm.rank} of {comm.size} failed:\n{''.join(traceback.format_exception(error))}")
    sys.stderr.flush()
    time.sleep(0.5)  # an abort also kills the launcher, which may not have printed the message yet
    comm.Abort(1)
    raise error


@contextlib.contextmanager
def abort_on_error(comm: Comm | None) -> Iterator[None]:
    """Abort every rank if the block raises an exception. If ``comm`` is None, the exception just propagates."""
    try:
        yield
    except BaseException as error:
        if comm is None:
            raise
        _abort(comm, error)


def world() -> Comm:
    """Return mpi4py's ``COMM_WORLD``, and make an uncaught exception on any rank abort the whole job.

    Returns:
        The communicator of all ranks.

    Examples:
        >>> comm = fg.mpi.world()  # doctest: +SKIP
        >>> comm.size  # under mpiexec -n 2  # doctest: +SKIP
        2
    """
    from mpi4py import MPI

    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = lambda _, error, __: _abort(MPI.COMM_WORLD, error)
    return MPI.COMM_WORLD


def shard(data: Tree, comm: Comm) -> Any:
    """Take this rank's share of a data set: every ``comm.size``-th row, starting at row ``comm.rank``.

    Args:
        data: A tree of arrays that all have the same length on axis 0, as for ``batches``.
        comm: An MPI communicator.

    Returns:
        A tree like ``data``, with this rank's rows.

    Raises:
        ValueError: If there are fewer rows than ranks.

    Examples:
        >>> fg.mpi.shard(np.arange(5), fg.mpi.world())  # on rank 1 of 2  # doctest: +SKIP
        array([1, 3])
    """
    rows = Dataset(data)
    if rows.count < comm.size:
        raise ValueError(f"data has {rows.count} rows, too few for {comm.size} ranks")
    return rows[slice(comm.rank, None, comm.size)]


def require_agreement(facts: Mapping[str, str], comm: Comm) -> None:
    """Raise on every rank unless all pass the same ``facts``. If they agree, only a checksum is exchanged."""
    from mpi4py import MPI

    digest = zlib.crc32("\n".join(sorted(map(" is ".join, facts.items()))).encode())
    extremes = np.empty(2, np.int64)
    comm.Allreduce(np.array([digest, -digest], np.int64), extremes, MPI.MAX)
    if extremes[0] == -extremes[1]:
        return
    first, *others = comm.allgather(dict(facts))
    for rank, own in enumerate(others, 1):
        for name in [name for name in first | own if first.get(name) != own.get(name)]:
            found = f"{first.get(name, 'missing')} on rank 0, but {own.get(name, 'missing')} on rank {rank}"
            raise ValueError(f"the ranks disagree: {name} is {found}")


def _layout(whole: Tree) -> dict[str, str]:
    """A description of everything that decides where the numbers of a tree go in a message."""
    nodes, structure = trees.flatten(whole, lambda node: is_flat(node) or is_sparse(node))
    facts: dict[str, str] = {}
    for node, path in zip(nodes, structure.paths("tree"), strict=True):
        if is_flat(node):
            places = zip(node.axes.structure.paths(path), node.axes.spans, strict=True)
            facts |= {name: f"at {span}" for name, span in places if span}
        if is_sparse(node):
            pattern = trees.flatten(node)[1].meta.pattern
            indices = zlib.crc32(np.concatenate(pattern.arrays, dtype=np.int64).data)
            facts[path] = f"{pattern.format} of shape {pattern.shape} with the pattern {indices:x}"
        elif is_flat(node) or is_numeric(node):
            facts[path] = f"of shape {np.shape(node)}"
    return facts


def from_root(thing: T, comm: Any, root: int = 0) -> T:
    """Broadcast any object from ``root``. Its arrays travel outside the pickle, so they may be of any size."""
    from mpi4py.util import pkl5

    return pkl5.Intracomm(comm).bcast(thing, root)


def broadcast(tree: TreeT, comm: Comm, root: int = 0) -> TreeT:
    """Copy the numbers in the root's tree to every rank. Call it outside transforms.

    Args:
        tree: A tree that has the same names and shapes on every rank.
        comm: An MPI communicator.
        root: The rank whose numbers are sent.

    Returns:
        A new tree, with this rank's containers and the root's numbers.

    Raises:
        ValueError: On every rank, if their names, shapes or ``root`` differ.

    Examples:
        >>> comm = fg.mpi.world()  # doctest: +SKIP
        >>> fg.mpi.broadcast({"w": np.full(2, comm.rank + 1.0)}, comm)  # doctest: +SKIP
        {'w': array([1., 1.])}
    """
    tree = with_own_arrays(tree)
    named = named_tree(tree)
    require_agreement({"the call": f"a broadcast from rank {root}"} | _layout(named), comm)
    leaves, structure = trees.flatten(named)
    pairs = list(zip(structure.paths(), leaves, strict=True))
    own = {path: leaf for path, leaf in pairs if is_numeric(leaf)} if comm.rank == root else {}
    received = from_root(to_cpu(own), comm, root)
    if comm.rank == root:
        return by_value(tree)
    return conform(structure.unflatten([received.get(path, leaf) for path, leaf in pairs]), tree)


def _sum_over_ranks(comm: Comm, layout: Mapping[str, str], send: np.ndarray, receive: np.ndarray) -> None:
    require_agreement({**layout, "the message": f"{send.dtype} of shape {send.shape}"}, comm)
    send, receive = send.reshape(-1), receive.reshape(-1)
    for start in range(0, send.size, _LONGEST):
        comm.Allreduce(send[start : start + _LONGEST], receive[start : start + _LONGEST])


class AllReduce(Primitive):
    """The sum of an array over the ranks. It is an effect, so every rank keeps it and runs it in the same order."""

    name = "an all-reduce"
    effect = True

    def evaluate(self, x: np.ndarray, reduce: Reduce) -> Value:
        def summed() -> np.ndarray:
            total = np.empty(x.shape, x.dtype)
            reduce(np.ascontiguousarray(to_cpu(x)), total)
            return total

        return np.asarray(once(self, summed), like=x)

    def infer(self, x: ArrayType, reduce: Reduce) -> ArrayType:
        return x

    def batch(self, args: Values, batched: Flags, reduce: Reduce) -> Value:
        return self(args[0], reduce=reduce)

    def jvp(self, *args: object, **params: object) -> NoReturn:
        raise TraceError(
            f"{user_line()} differentiates through an all-reduce; take each rank's gradient first, then reduce it"
        )

    vjp = jvp


all_reduce = AllReduce()


def _reduced(tree: TreeT, comm: Comm, weight: Scalar | None) -> TreeT:
    """The sum or, given a weight, the weighted mean: all the leaves in one message, in the order of their names."""
    tree = with_own_arrays(tree)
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
    order = sorted(range(len(flat.values)), key=flat.paths().__getitem__)
    parts = [flat.values[i].astype(dtype).reshape(-1) for i in order]
    if weight is not None:
        share = to_value(weight).astype(dtype).reshape(1)
        parts = [*(np.where(share == 0, 0, part) * share for part in parts), share]
    layout = {"the call": "a sum" if weight is None else "a mean"} | _layout(tree)
    total = all_reduce(np.concatenate(parts), reduce=functools.partial(_sum_over_ranks, comm, layout))
    total = total if weight is None else total / total[-1]
    results, stop = list(flat.values), 0
    for i in order:
        value, start = flat.values[i], stop
        stop += value.size
        part = total[start:stop].reshape(value.shape)
        own = value.dtype if weight is None or value.dtype.kind in "fc" else np.dtype(np.float64)
        results[i] = (part if own.kind == "c" else part.real).astype(own)[()]
    return flat.rebuild(results)


def sum(tree: TreeT, comm: Comm) -> TreeT:
    """Sum each numeric leaf over the ranks, in one all-reduce.

    It works inside a compiled step, but has no derivative: take each rank's gradient first, and then reduce it.

    Args:
        tree: A tree that has the same names and shapes on every rank. Booleans and other leaves pass through.
        comm: An MPI communicator.

    Returns:
        A tree like ``tree``, with the same sums on every rank.

    Raises:
        ValueError: On every rank, if their names or shapes differ.

    Examples:
        >>> fg.mpi.sum({"count": np.ones(2)}, fg.mpi.world())  # on 2 ranks  # doctest: +SKIP
        {'count': array([2., 2.])}
    """
    return _reduced(tree, comm, None)


def mean(tree: TreeT, comm: Comm, weight: Scalar = 1) -> TreeT:
    """Average each numeric leaf over the ranks, in one all-reduce: Σ weight leaf / Σ weight.

    It works inside a compiled step, but has no derivative. With each rank's number of examples as its ``weight``, the
    mean of the gradients of mean losses is the gradient for all the examples together.

    Args:
        tree: A tree that has the same names and shapes on every rank. Booleans and other leaves pass through.
        comm: An MPI communicator.
        weight: This rank's weight, a scalar. A rank of weight 0 adds nothing, not even a NaN.

    Returns:
        A tree like ``tree``, with the same means on every rank. Integers become floats.

    Raises:
        ValueError: On every rank, if their names or shapes differ.

    Examples:
        >>> comm = fg.mpi.world()  # doctest: +SKIP
        >>> fg.mpi.mean(np.full(2, float(comm.rank)), comm)  # on 2 ranks  # doctest: +SKIP
        array([0.5, 0.5])
    """
    return _reduced(tree, comm, weight)
