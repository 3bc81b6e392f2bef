"""A program loaded on the CPU: the plan that launch.c launches it by, and its calls back into Python."""

import _ctypes
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cpu.code import CpuCode
from flatgrad.ad.compiler.cpu.runtime import foreign, layouts, machine, toolchain
from flatgrad.ad.compiler.kernels.program import CallStep, LoopStep, Program, View, walk
from flatgrad.ad.compiler.kernels.reports import REPORT, evaluate, failure
from flatgrad.ad.compiler.render.text import Source, header

_RUNTIME = "cpu.h base.h context.h python.h runtime.h tapes.c threads.c launch.c watch.c layouts.c"
_LONG = 100_000  # operations from which other Python threads may run meanwhile
_PYTHON_TYPES = {"f": float, "c": complex, "i": int}


_runtimes: list[ctypes.CDLL] = []


def _start_runtime(compiler: list[str], meanwhile: Callable[[], None]) -> None:
    if _runtimes:
        meanwhile()
    else:
        source = "\n".join(["#define _GNU_SOURCE", *map(header, _RUNTIME.split())])
        library = toolchain.load(source, compiler, ctypes.PyDLL, meanwhile)
        library.fg_start.argtypes = [ctypes.py_object, ctypes.py_object, ctypes.c_long, ctypes.c_int]
        library.fg_start(np.ndarray, np.empty, object.__basicsize__, machine.thread_count())
        if not layouts.are_known(library):
            return
        for core in machine.cores_for_threads():
            library.fg_allow_core(core)
        for maker in (library.fg_launcher, library.fg_watcher):
            maker.argtypes, maker.restype = [ctypes.py_object], ctypes.py_object
        _runtimes.append(library)


def watcher(facts: tuple[np.ndarray, object]) -> Callable[[], bool]:
    """The function of watch.c that checks these facts. Without a runtime, one that always gives False."""
    return _runtimes[0].fg_watcher(facts) if _runtimes else bool


def _load(program: Program, source: Source, compiler: list[str]) -> ctypes.CDLL:
    """With an empty cache, the program, the runtime and the vector functions are built side by side."""
    maths = functools.partial(foreign.provide_vector_maths, str(source), compiler)
    library = toolchain.load(source, compiler, ctypes.CDLL, functools.partial(_start_runtime, compiler, maths))
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    foreign.bind(library, [s.routine for s in walk(program.body.steps) if isinstance(s, CallStep) and s.routine])
    return library


def _at(address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def _call_back(calls: Sequence[CallStep], checks: Any, status: int, number: int, address: int) -> None:
    """What compiled code calls: with a status to raise its error, and otherwise to run a primitive on the host."""
    if status:
        raise failure(status, _at(address, (), REPORT), checks)
    call = calls[number]
    views = call.operands + call.results
    addresses = _at(address, (len(views),), np.dtype(np.uintp)).tolist()
    arrays = [_at(at, view.shape, view.dtype) for at, view in zip(addresses, views, strict=True)]
    count = len(call.operands)
    results = evaluate(call.node, [array.copy()[()] for array in arrays[:count]])  # a traceback may outlive the arena
    for array, result in zip(arrays[count:], results, strict=True):
        array[...] = result


def _argument(view: View, shape: np.ndarray, weak: bool, donated: bool) -> list[int]:
    """A row of launch.c's ``argument``."""
    scalar_type = _PYTHON_TYPES[view.dtype.kind] if weak else None if view.shape or donated else view.dtype.type
    kind = 1 + (scalar_type is int) if weak else 0
    return [id(view.dtype.type), id(scalar_type), kind, len(shape), shape.ctypes.data, view.buffer.nbytes, donated]


def launcher(program: Program, code: CpuCode, compiler: list[str], weak: Sequence[bool]) -> Callable[..., Any] | None:
    """A built-in function from the arguments to the tuple of those outputs that take no argument's memory.

    A ``weak`` argument is a Python number. The function gives None, and does nothing, unless each array is
    contiguous, aligned and of the planned type, and each donated one is writable and overlaps no other.
    There is no such function if the runtime cannot read this Python's or this NumPy's objects.
    """
    library = _load(program, code.source, compiler)
    if not _runtimes:
        return None
    inputs, code.library = program.inputs, library
    donated = {view.buffer for view in program.outputs} & {view.buffer for view in inputs}
    results = tuple((view.shape, view.dtype) for view in program.new_outputs)
    constants = [np.require(array, requirements=["C", "A"]) for array in program.constants.values()]
    parameters = np.array([0] * (len(inputs) + len(results)) + [c.ctypes.data for c in constants], np.uintp)
    shapes = [np.array(view.shape, np.int64) for view in inputs]
    rows = zip(inputs, shapes, weak, strict=True)
    arguments = np.array([_argument(v, shape, flag, v.buffer in donated) for v, shape, flag in rows], np.uintp)
    steps = program.body.steps
    is_long = sum(step.work for step in steps) > _LONG or any(isinstance(step, LoopStep) for step in walk(steps))
    entry = ctypes.cast(library[code.entry], ctypes.c_void_p).value
    plan = [entry, parameters.ctypes.data, arguments.ctypes.data, foreign.blas().ctypes.data if code.blas else 0]
    plan += [
        len(inputs),
        len(results),
        len(parameters),
        code.arena_size,
        machine.memory_limit(),
        is_long or code.is_profiled,
    ]
    kept = (library, constants, parameters, shapes, arguments)
    callback = functools.partial(_call_back, code.calls, code.checks)
    return _runtimes[0].fg_launcher((np.array(plan, np.uintp), callback, results, kept))
