"""One recorded call, run plainly and traced, and how the two differ."""

import random
import re
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
from replay.calls import Call, Record

import flatgrad as fg
from flatgrad.ad.python.calls.polynomials import TracedPoly1d
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix

FIELDS = ("x", "fun", "t", "y", "root")  # of a solver's result; the rest depends on its path
LONGEST = 8  # a list of more numbers becomes an array


class Outcome(NamedTuple):
    kind: str  # "same", "refused", "skipped", or the kind of fault
    detail: str = ""


class Hole(NamedTuple):
    """The place of a traced argument."""

    position: int


def _is_number(x, kinds):
    if type(x) in (float, complex):
        return True
    return (type(x) is np.ndarray or isinstance(x, np.inexact)) and x.dtype.kind in kinds and x.dtype.char not in "egG"


def _mapped(function, x):
    if type(x) is Call:
        return Call(_mapped(function, x.callee), x.method, _mapped(function, x.args), _mapped(function, x.kwargs))
    if type(x) in (list, tuple):
        return type(x)([_mapped(function, item) for item in x])
    return {key: _mapped(function, item) for key, item in x.items()} if type(x) is dict else function(x)


def _as_array(x, kinds):
    """A list of numbers as an array, if its kind is one of these."""
    try:
        array = np.array(x) if type(x) is list else x
    except Exception:
        return x
    return array if type(array) is np.ndarray and array.dtype.kind in kinds else x


def _prepared(call: Call) -> Call:
    """Tests often give integers where any numbers will do. The first such argument becomes floats, if none is."""
    callee = _prepared(call.callee) if type(call.callee) is Call else call.callee
    operands = [callee, *(_as_array(x, "fc") if type(x) is list and len(x) > LONGEST else x for x in call.args)]
    call = Call(operands[0], call.method, tuple(operands[1:]), call.kwargs)
    if not _opened(call, "fc")[1]:
        for i, x in enumerate(operands):
            if type(x := _as_array(x, "i")) is np.ndarray and x.dtype.kind == "i":
                operands[i] = x.astype(float)
                break
    return Call(operands[0], call.method, tuple(operands[1:]), call.kwargs)


def _opened(call: Call, kinds: str, most: int = 64) -> tuple[Call, list]:
    """The call with holes for its first numbers of these kinds, and those numbers."""
    values = []

    def opened(x):
        known = [i for i, value in enumerate(values) if value is x and np.ndim(x)]
        if known or (len(values) < most and _is_number(x, kinds)):
            values.extend([] if known else [x])
            return Hole(known[0] if known else len(values) - 1)
        return x

    return _mapped(opened, call), values


def _run(call):
    callee = _run(call.callee) if type(call.callee) is Call else call.callee
    if call.method not in (None, "__call__"):
        callee = getattr(callee, call.method)
    return callee(*call.args, **call.kwargs)


def _arrays(result):
    if isinstance(result, dict):
        return _arrays([result[key] for key in FIELDS if key in result])
    if isinstance(result, tuple | list):
        return [array for item in result for array in _arrays(item)]
    if isinstance(result, np.poly1d | TracedPoly1d):
        return [result.coeffs]
    if isinstance(result, DenseMatrix):
        return [result.A]
    if "toarray" in dir(type(result)):
        return [result.toarray()]
    return [result] if isinstance(result, np.ndarray | np.number | np.bool | int | float | complex) else []


class Case:
    """A call as a function of some of its numbers. It returns the result's arrays, and then the arguments'."""

    def __init__(self, record: Record, way: str) -> None:
        def opened():
            if way == "integers":
                return _opened(record.load(), "fciub")
            return _opened(_prepared(record.load()), "fc", 1 if way == "first" else 64)

        self.opened, (call, self.values) = opened, opened()
        self.writes = "overwrite_input" not in call.kwargs and (
            not record.name.startswith("scipy.") or any(key in call.kwargs for key in ("out", "output"))
        )  # whether what the call leaves in its arguments is specified

    def function(self):
        template, writes = self.opened()[0], self.writes
        np.random.seed(0)
        random.seed(0)

        def replayed(*values):
            result = _run(_mapped(lambda x: values[x.position] if type(x) is Hole else x, template))
            return _arrays(result), [value for value in values if writes and np.ndim(value)]

        return replayed

    def copies(self):
        return [x.copy("K") if type(x) is np.ndarray else x for x in self.values]

    def plain(self, steps=None, scale=1.0):
        values = self.copies()
        for i, step in enumerate(steps or ()):
            if step is not None and type(values[i]) is np.ndarray:
                values[i] += scale * step
            elif step is not None:
                values[i] = type(values[i])(values[i] + scale * step)
        results, arguments = self.function()(*values)
        return [np.asarray(x) for x in results + arguments]

    def direction(self, seed, moves_zeros):
        """A random step in proportion to each number. A symmetric matrix stays so."""
        rng, steps = np.random.default_rng(seed), []
        for x in map(np.asarray, self.values):
            step = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
            step = step * np.exp(1j * rng.uniform(0, 3, x.shape)) if x.dtype.kind == "c" else step
            if x.ndim > 1 and np.array_equal(x, x.mT.conj()):
                step = (step + step.mT.conj()) / 2
            size = np.where(x == 0, moves_zeros, np.nan_to_num(abs(x), posinf=0)) if x.dtype.kind in "fc" else None
            steps.append(None if size is None else np.asarray(step * size, x.dtype)[()])
        return steps


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "flatgrad" in f.filename]
    place = f" [{Path(frames[-1].filename).name}:{frames[-1].lineno}]" if frames else ""
    return f"{type(error).__name__}: {re.sub(r'^checks.py:[0-9]+', '', str(error))[:160]}{place}".replace("\n", " ")


def _rounding(case: Case, expected: list[np.ndarray]) -> list[np.ndarray | float]:
    """How far each result moves when the arguments move by a few units in their last place."""
    moves = [0.0] * len(expected)
    for seed in range(4):
        steps = [s if s is None else 4 * np.finfo(s.dtype).eps * s for s in case.direction(seed, False)]
        try:
            for i, (a, b) in enumerate(zip(case.plain(steps), expected, strict=True)):
                if b.dtype.kind in "fc" and a.shape == b.shape:
                    moves[i] = np.fmax(moves[i], np.where(np.isfinite(a - b), abs(a - b), 0))
        except Exception:
            continue
    return moves


def _differs(found, expected, slack):
    if expected.dtype.kind not in "fc":
        return found != expected
    size = np.max(abs(expected), initial=0, where=np.isfinite(expected))
    limit = np.finfo(expected.dtype).eps ** 0.6 * (abs(expected) + size / 100) + 30 * slack
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return ~(same | (np.isfinite(expected) & (abs(found - expected) <= limit + np.finfo(expected.dtype).tiny)))


def _sample(found, expected, wrong) -> str:
    return f"{found[wrong][:3].tolist()} for {expected[wrong][:3].tolist()} ({wrong.sum()} of {wrong.size})"


def _compare(case: Case, found: list, expected: list[np.ndarray]) -> Outcome:
    if len(found) != len(expected):
        return Outcome("shape", f"{len(found)} arrays for {len(expected)}")
    for i, (a, b) in enumerate(zip(map(np.asarray, found), expected, strict=True)):
        if a.shape != b.shape:
            return Outcome("shape", f"result {i}: {a.shape} for {b.shape}")
        if a.dtype == object or a.dtype.newbyteorder("=") != b.dtype.newbyteorder("="):
            return Outcome("dtype", f"result {i}: {a.dtype} for {b.dtype}")
        if np.any(_differs(a, b, 0.0)) and np.any(wrong := _differs(a, b, _rounding(case, expected)[i])):
            return Outcome("value", f"result {i}: {_sample(a, b, wrong)}")
    return Outcome("same")


def _is_linear(case: Case, steps: list, position: int, y: np.ndarray) -> np.ndarray:
    """Where the changes of a result add up over directions. At a tie, as in a median, they do not."""
    found = np.ones(y.shape, bool)
    for seed in range(1, 9):
        others = case.direction(seed, True)
        ways = steps, others, [a + b for a, b in zip(steps, others, strict=True)]
        try:
            a, b, both = (case.plain(way, 1e-6)[position] - y for way in ways)
            found &= abs(a + b - both) <= 1e-3 * (abs(a) + abs(b))
        except Exception:
            continue
    return found


def _compare_slopes(case: Case, steps: list, tangents: list, expected: list[np.ndarray]) -> Outcome:
    """Only where the differences from both sides and of two widths agree, so that the function is smooth."""
    widths = (1e-5, -1e-5, 1.3e-6, -1.3e-6)
    try:
        moved = [case.plain(steps, width) for width in widths]
    except Exception:
        return Outcome("same")
    if any([(x.shape, x.dtype) for x in ys] != [(x.shape, x.dtype) for x in expected] for ys in moved):
        return Outcome("same")
    for i, (tangent, y) in enumerate(zip(tangents, expected, strict=True)):
        if y.dtype.char in "dD":
            slopes = np.array([(ys[i] - y) / width for ys, width in zip(moved, widths, strict=True)])
            slope, tangent = slopes[:2].mean(0), np.zeros_like(y) if tangent is None else np.asarray(tangent)
            spread = abs(slopes - slope).max(0)
            noise = 1e-8 * np.max(abs(y), initial=0, where=np.isfinite(y))
            is_smooth = np.isfinite(spread) & (spread <= 1e-3 * abs(slope)) & (abs(slope) > 100 * noise)
            wrong = is_smooth & ~(abs(tangent - slope) <= 3 * spread + 1e-4 * abs(slope) + noise)
            if np.any(wrong) and np.any(wrong := wrong & _is_linear(case, steps, i, y)):
                return Outcome("derivative", f"result {i}: {_sample(tangent, slope, wrong)}")
    return Outcome("same")


def _is_alike(found: Exception, expected: Exception) -> bool:
    """Whether a handler of the built-in class of the error would catch ours."""
    return isinstance(found, tuple(c for c in type(expected).__mro__[:-3] if c.__module__ == "builtins") or Exception)


def check(record: Record, way: str, begin=lambda: None) -> Outcome:
    """``way`` is "jvp" or "jit" with every float traced, "first" for jvp with only one, or "integers" for jit with
    arrays of integers traced too. ``begin`` is called once the library's own run is over."""
    try:
        case = Case(record, way)
    except Exception as error:
        return Outcome("skipped", _describe(error))
    others = {"first": "jvp", "integers": "jit"}
    if not case.values or (way in others and _types(case) == _types(Case(record, others[way]))):
        return Outcome("skipped")
    try:
        expected, failure = case.plain(), None
    except Exception as error:
        expected, failure = [], error
    if any(x.dtype.kind not in "biufc" or x.size > 10**7 or x.ndim > 32 for x in expected):
        return Outcome("skipped")
    begin()
    steps, tangents = case.direction(0, True), None
    try:
        if way in ("jvp", "first"):
            found, tangents = fg.jvp(case.function(), case.copies(), steps)
        else:
            found = fg.jit(case.function(), strict=True)(*case.copies())
    except Exception as error:
        if failure and _is_alike(error, failure):
            return Outcome("same")
        if isinstance(error, fg.TraceError | NotImplementedError) or (
            way in ("jvp", "first") and "derivative" in str(error)
        ):
            return Outcome("refused", _describe(error))
        if failure:
            return Outcome("other error", f"{_describe(error)} for {_describe(failure)}")
        return Outcome("failure", _describe(error))
    if failure:
        return Outcome("lost error", _describe(failure))
    outcome = _compare(case, found[0] + found[1], expected)
    if outcome.kind == "same" and tangents and all(step.dtype.char in "dD" for step in steps):
        return _compare_slopes(case, steps, tangents[0] + tangents[1], expected)
    return outcome


def _types(case: Case) -> list[np.dtype]:
    return [np.asarray(x).dtype for x in case.values]
