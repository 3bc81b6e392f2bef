"""Loops and branches as conditional nodes of a CUDA graph, which the device runs without the host."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from flatgrad.ad.compiler.cuda.libraries import BLOCK, LibraryError, aligned, call, current_stream, launch_blocks
from flatgrad.ad.compiler.kernels.program import Block, BranchStep, Buffer, LoopStep, Step, View

_CONDITIONAL_NODE, _IF, _WHILE = 13, 0, 1
_REPLACE_DEPENDENCIES, _RELAXED_CAPTURE = 1, 2
_STATE_WORDS, _PIECE_WORDS = 16, 6  # of control.h's fg_loop and fg_piece
_PIECE = 16_384  # bytes


class _NodeParameters(ctypes.Structure):
    """The driver's CUgraphNodeParams for a conditional node."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
        ("handle", c_uint64),
        ("kind", ctypes.c_int),
        ("count", ctypes.c_uint),
        ("bodies", ctypes.POINTER(c_void_p)),
        ("context", c_void_p),
        ("unused", c_uint64 * 26),
    )


def _context() -> c_void_p:
    context = c_void_p()
    call("cuda", "CtxGetCurrent", byref(context))
    return context


def _capture() -> tuple[c_void_p, c_void_p, c_size_t]:
    """The graph that the current stream is capturing, and the nodes that its next node will depend on."""
    graph, last, count = c_void_p(), c_void_p(), c_size_t()
    found = byref(ctypes.c_int()), None, byref(graph), byref(last), byref(count)
    call("cuda", "StreamGetCaptureInfo_v2", current_stream(), *found)
    return graph, last, count


def _new_condition() -> int:
    handle = c_uint64()
    call("cuda", "GraphConditionalHandleCreate", byref(handle), _capture()[0], _context(), 0, 0)
    return handle.value


@contextlib.contextmanager
def _conditional(kind: int, condition: int) -> Iterator[None]:
    """Capture the launches inside the ``with`` block as the body of a new conditional node."""
    node = c_void_p()
    parameters = _NodeParameters(type=_CONDITIONAL_NODE, handle=condition, kind=kind, count=1, context=_context())
    call("cuda", "GraphAddNode", byref(node), *_capture(), byref(parameters))
    call("cuda", "StreamUpdateCaptureDependencies", current_stream(), byref(node), c_size_t(1), _REPLACE_DEPENDENCIES)
    with sys.modules["cupy"].cuda.Stream(non_blocking=True):
        body = c_void_p(parameters.bodies[0])
        call("cuda", "StreamBeginCaptureToGraph", current_stream(), body, None, None, c_size_t(0), _RELAXED_CAPTURE)
        end = functools.partial(call, "cuda", "StreamEndCapture", current_stream(), byref(body))
        try:
            yield
        except BaseException:
            with contextlib.suppress(LibraryError):  # it would only repeat an earlier failure
                end()
            raise
        end()


def element_offsets(loops: Sequence[LoopStep]) -> tuple[dict[Buffer, int], int]:
    """An offset for each element that these loops read from a tape or save to one, and the total size in bytes."""
    offsets, size = {}, 0
    for part in (part for loop in loops for part in loop.xs + loop.ys):
        offsets[part.element.buffer], size = size, size + aligned(part.element.buffer.nbytes)
    return offsets, size


def _starts(buffer: Buffer) -> range:
    return range(0, max(buffer.nbytes, 1), _PIECE)


class Recording:
    """Records the loops and branches of one CUDA graph.

    ``tables`` holds the state of the loops, and must live as long as the graph. ``run`` is the address of the run
    record, ``address`` gives the address of a view, and ``record`` launches a block.
    """

    def __init__(
        self, loops: Sequence[LoopStep], run: int, address: Callable[[View], int], record: Callable[[Block], None]
    ) -> None:
        pieces = sum(len(_starts(part.element.buffer)) for loop in loops for part in loop.xs + loop.ys)
        self.tables = sys.modules["cupy"].empty(_STATE_WORDS * len(loops) + _PIECE_WORDS * pieces, "i8")
        self._words: list[int] = []
        self._run, self._address, self._record = run, address, record

    def finish(self) -> None:
        """Upload the tables. Call this after the capture has ended."""
        if self._words:
            self.tables.set(np.array(self._words, np.int64))

    def _table(self, words: Sequence[int]) -> int:
        self._words += words
        return self.tables.data.ptr + 8 * (len(self._words) - len(words))

    def _place(self, view: View) -> int:
        return self._address(view) if view.buffer.literal is None else 0

    def loop(self, loop: LoopStep) -> None:
        offsets, record_size = loop.record()
        is_off = loop.go.buffer.literal is not None and not loop.go.buffer.literal
        words = [0 if is_off else self._place(loop.limit), *map(self._place, (loop.counter, loop.iterations, loop.go))]
        words += [0 if is_off else int(loop.limit.buffer.literal or 0), loop.reverse, loop.is_counted, loop.frees_tapes]
        words += [record_size if loop.ys else 0]
        state, pieces = self._table(words + [0] * (_STATE_WORDS - len(words))), []
        for element, whole in loop.xs + loop.ys:
            buffer = element.buffer
            shared = self._place(whole), self._place(element), buffer in offsets, offsets.get(buffer, 0)
            pieces += [self._table([*shared, start, min(_PIECE, buffer.nbytes - start)]) for start in _starts(buffer)]
        condition = _new_condition()

        def advance(is_first: bool) -> None:
            launch_blocks("fg_advance", 1, 1, self._run, state, condition, is_first)
            if pieces:
                launch_blocks("fg_exchange", len(pieces), BLOCK, state, pieces[0])

        advance(is_first=True)
        with _conditional(_WHILE, condition):
            self._record(loop.body)
            advance(is_first=False)

    def branch(self, branch: BranchStep) -> None:
        if (known := branch.predicate.buffer.literal) is not None:
            return self._record(branch.blocks[0 if known else 1])
        sides = [side for side, block in enumerate(branch.blocks) if any(type(s) is not Step for s in block.steps)]
        conditions = [_new_condition() if side in sides else 0 for side in range(2)]
        bits = sum(1 << side for side in sides)
        launch_blocks("fg_choose", 1, 1, self._run, self._address(branch.predicate), bits, *conditions)
        for side in sides:
            with _conditional(_IF, conditions[side]):
                self._record(branch.blocks[side])
