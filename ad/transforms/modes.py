"""Debugging modes: raising an error at the first NaN, and running without compilation."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer, concrete, state, untraced, with_weak
from flatgrad.ad.core.errors import here
from flatgrad.ad.core.graph import Closure, Graph, Node
from flatgrad.ad.core.libraries import is_within
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.effects import Guard, check, miss_of
from flatgrad.ad.primitives.nans import Cause, NanWatch, has_nan, numbers_in

_SEARCH_SECONDS = 5.0  # the time limit, in seconds, on a search for a NaN that only improves an error message


@contextlib.contextmanager
def nans() -> Iterator[None]:
    """Return a context manager in which a NaN raises an error that names the line where it arose.

    It covers the forward and the backward pass. Under a transform, a NaN counts only if it reaches a result or stops a
    solver, so one that ``np.where`` discards does not. A compiled function runs at its usual speed, and only after a
    NaN is it run again on NumPy, without its side effects, to find the line. Arithmetic on plain arrays raises at once,
    as under ``np.errstate(invalid="raise")``.

    Raises:
        FloatingPointError: Inside the block, for a NaN.

    Examples:
        >>> with fg.debug.nans():
        ...     fg.value_and_grad(lambda x: 1 + np.log(x))(-2.0)
        Traceback (most recent call last):
        FloatingPointError: ... makes a NaN: log of -2
        ...
    """
    with setting(state, "nans", NanWatch()), np.errstate(invalid="call", call=_on_plain_arrays):
        yield


def _on_plain_arrays(kind: str, flags: int) -> None:
    """NumPy's error callback.

    It ignores NaNs in the engine's rules, but not in the hooks, which run the user's line.
    """
    module = sys._getframe(1).f_globals.get("__name__")
    if kind == "invalid value" and (not is_within(module, "flatgrad.ad") or is_within(module, "flatgrad.ad.python")):
        raise FloatingPointError(str(Cause(here(), "makes a NaN")))


def no_jit() -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which jitted functions run as plain Python.

    A debugger can then step through them and show values. The environment variable ``FLATGRAD_JIT=0`` does the same for
    a whole program.

    Examples:
        >>> double = fg.jit(lambda x: 2 * x)
        >>> with fg.debug.no_jit():
        ...     double(1.5), double.compilations
        (3.0, 0)
    """
    return setting(state, "is_jit_off", True)


def _is_kept(effect: Node) -> bool:
    """Whether to keep this effect when replaying a graph.

    Only checks are kept, and not the guards against ties: a NaN often comes with a tie, and the plain chain rule shows
    where it arises.
    """
    if effect.primitive is not check:
        return False
    error = effect.params["error"]
    return not (isinstance(error, Guard) and any(line.backward for line in error.miss.lines))


def _only_checks(graph: Graph) -> Graph:
    nodes = [node for node in graph.nodes if not node.primitive.effect or _is_kept(node)]
    return Graph(graph.inputs, [node.with_graphs(_only_checks) for node in nodes], graph.outputs)


def _can_replay(graph: Graph) -> bool:
    """Whether the graph can be replayed without its effects, which requires that no effect returns a value."""
    return not any(node.primitive.effect and node.outputs for node in graph.walk())


def _on_numpy(graph: Graph, values: Sequence[Value]) -> list[Value]:
    with untraced(), np.errstate(all="ignore"):
        return graph(*[np.asarray(concrete(x))[()] for x in values])


def run_watched(compiled: Any, values: Sequence[Value], watch: NanWatch) -> list[Value]:
    """Run ``compiled(*values)`` under ``debug.nans``. After a NaN, replay the graph on NumPy to find its line."""
    graph, captured = compiled.closure
    if not _can_replay(graph) and not any(isinstance(x, Tracer) for x in [*captured, *values]):
        watch.release(outputs := _on_numpy(graph, [*captured, *values]))
        return [np.array(x) for x in outputs]
    kept = [np.array(concrete(with_weak(x, False))) for x in values]  # copies, since donated inputs may be overwritten

    def search() -> None:
        if _can_replay(graph):
            watch.release(_on_numpy(_only_checks(graph), [*captured, *kept]))

    try:
        outputs = compiled(*values)
    except (RuntimeError, np.linalg.LinAlgError) as error:
        if not miss_of(error):
            search()
        raise
    with np.errstate(all="ignore"):
        found_nan = any(map(has_nan, outputs))
    if found_nan:
        search()
    return outputs


def origin_of_non_finite(trace: Callable[[], tuple[Closure, Sequence[Value]]]) -> Cause | None:
    """Find where a NaN, or else an infinity, among the results arises, within a time limit and without side effects.

    ``trace`` returns the function and its arguments. It is watched too, since arithmetic on constants happens in
    tracing.
    """
    with setting(state, "nans", watch := NanWatch()), np.errstate(all="ignore"):
        try:
            with watch.calling_back():
                closure, values = trace()
            if not _can_replay(closure.graph):
                return None
            watch.give_up_after(_SEARCH_SECONDS)
            outputs = _on_numpy(_only_checks(closure.graph), [*closure.captured, *values])
        except FloatingPointError:  # a NaN has stopped a solver
            return watch.latest
        except Exception:
            return None
        is_finite = all(np.isfinite(x).all() for x in map(numbers_in, outputs) if x is not None)
    return None if is_finite else watch.origin_in(outputs[:1]) or watch.origin_in(outputs) or watch.infinity
