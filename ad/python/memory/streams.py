"""Random number generators whose state is a traced value.

A generator gets a *stream* when its draws can no longer be made at trace time: it comes from outside a jitted function,
or is drawn from in a compiled branch or loop. The generator's own state is then stale. A stream is an ordinary traced
array, so branches and loops carry it.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import Trace, Tracer, refuse, state
from flatgrad.ad.core.errors import FinalError, user_line
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.draws import Generator, bits_of, set_words, words_of
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import GeneratorState


class Stream(NamedTuple):
    generator: Generator
    words: TracedArray
    start: np.ndarray  # the state that the generator itself holds
    is_input: bool


def will_draw(generator: Generator) -> None:
    """Journal a draw, or raise if one of the running transforms cannot allow that side effect."""
    if local.transaction and state.seal and is_older(generator, state.seal):
        local.transaction.require_unsealed(GeneratorState(generator))
    if (ledger := local.now.ledger) and is_older(generator, ledger.trace.level):
        ledger.changes.keep(GeneratorState(generator))
    repeating = [trace for trace in state.traces if isinstance(trace, Stage) and not trace.runs_once]
    for trace in [*repeating, *filter(None, [local.solver])]:
        if is_older(generator, trace.level):
            raise FinalError(
                f"{user_line()} draws from a generator that outlives the call, but {trace.name} needs a deterministic "
                "function, since it calls it an unknown number of times. Draw beforehand and pass the numbers in, or "
                "create the generator inside the function with a fixed seed"
            )


@contextlib.contextmanager
def deterministic(name: str) -> Iterator[None]:
    """Forbid draws from outer generators while the solver of this name runs the user's functions."""
    solver = Trace()
    solver.name = name
    with setting(local, "solver", solver):
        yield


def find(generator: object) -> Stream | None:
    """The generator's stream, or None. A stream whose state is concrete is written back to the generator and closed."""
    streams, key = local.now.streams, id(bits_of(generator))
    if (stream := streams.get(key)) is None:
        return None
    storage = stream.words.storage
    if stream.is_input or isinstance(storage.value, Tracer) or storage.stage is not state.stage:
        return stream
    require_undisturbed(streams.pop(key).generator, stream.start)
    set_words(stream.generator, storage.value)
    return None


def require_undisturbed(generator: Generator, start: np.ndarray) -> None:
    if not np.array_equal(words_of(generator), start):
        set_words(generator, start)
        raise refuse("lets code without hooks draw from a generator, which compiled code could not repeat")


def open_stream(generator: Generator, given: Value | None = None) -> Stream:
    """Give a generator a stream. ``given`` is the graph input that holds its state, if it is an outer generator."""
    start, now = words_of(generator), local.now
    words = TracedArray(start if given is None else given)
    enclosing_traces = [
        trace for trace in state.traces if not is_older(generator, trace.level) or trace.owns(words.value)
    ]
    words.storage.stage = next((trace for trace in reversed(enclosing_traces) if isinstance(trace, Stage)), None)
    words.storage.level = enclosing_traces[-1].level if enclosing_traces else 0
    stream = now.streams[id(bits_of(generator))] = Stream(generator, words, start, given is not None)
    now.has_stand_ins = True
    return stream


def rest_all() -> None:
    for stream in list(local.now.streams.values()):
        find(stream.generator)
