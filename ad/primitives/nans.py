"""Finding the line at which a NaN arises.

Many NaNs are harmless: ``np.where`` discards them, a solver rejects their step, or a zero cancels them. So a new NaN is
only marked, with an identifier in its payload bits, which arithmetic, copies and views preserve. The error is raised
when a marked NaN is about to reach the user.
"""

import contextlib
import linecache
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, shapes, state
from flatgrad.ad.core.dtypes import dtype_kind, finfo
from flatgrad.ad.core.errors import SourceLine, TraceError, here
from flatgrad.ad.core.graph import HigherOrder
from flatgrad.ad.core.types import Params, Values
from flatgrad.ad.primitives import elementwise, indexing
from flatgrad.ad.primitives.control.implicit import ConvergenceError
from flatgrad.ad.primitives.effects import barrier, miss_of

_MOVES = {indexing.slice_, indexing.update, indexing.gather, indexing.scatter, shapes.concatenate, barrier}
_MOVES |= {elementwise.cast, elementwise.stop_gradient, elementwise.untied}
_PAYLOAD = 22  # bits, as in float32


class Cause(NamedTuple):
    """The origin of a NaN or an infinity."""

    line: SourceLine
    what: str  # what that line does

    def __str__(self) -> str:
        text = linecache.getline(self.line.file, self.line.number).strip()
        return f"{self.line} {self.what}" + (f"\n    {text}" if text else "")


def numbers_in(value: object) -> np.ndarray | None:
    """The concrete floating-point array behind a value, or None if there is none yet."""
    while isinstance(value, Tracer):
        value = value.lower() if value.owner.concrete else getattr(value, "batch_elements", None)
    is_float = isinstance(value, np.ndarray | np.generic) and dtype_kind(value.dtype) in "fc"
    return np.asarray(value) if is_float and np.asarray(value).dtype.char not in "gG" else None


def has_nan(value: object) -> bool:
    return (x := numbers_in(value)) is not None and bool(np.any(x != x))


def _bits(x: np.ndarray) -> tuple[np.ndarray, int]:
    """A float array viewed as integers, and how many more payload bits it has than float32."""
    return x.view(f"u{x.itemsize}"), int(finfo(x.dtype).nmant) - 1 - _PAYLOAD


def _payloads(x: np.ndarray) -> np.ndarray:
    """The payload of each NaN, aligned as in float32, and 0 for the other elements."""
    if x.dtype.kind == "c":
        return np.maximum(_payloads(x.real), _payloads(x.imag))
    bits, more = _bits(x)
    aligned = bits.astype(np.int64) >> more if more > 0 else bits.astype(np.int64) << -more
    return (aligned & 2**_PAYLOAD - 1) * (x != x)


def _write(x: np.ndarray, where: np.ndarray, mark: int) -> None:
    for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
        bits, more = _bits(part)
        payload = mark << more if more > 0 else mark >> -more
        bits[where & (part != part)] = int(np.array(np.nan, part.dtype).view(bits.dtype)) | payload


def _listed(operands: Sequence[np.ndarray], where: np.ndarray) -> str:
    """Format the operands at the first element where ``where`` is true."""
    first = np.unravel_index(np.argmax(where), where.shape)
    return " and ".join(f"{np.broadcast_to(x, where.shape)[first].item():.6g}" for x in operands)


class NanWatch:
    """Marks NaNs. While it is installed as ``state.nans``, every primitive that runs on NumPy goes through
    ``evaluate``."""

    def __init__(self) -> None:
        self.origins: dict[int, Cause] = {}  # by mark, the oldest first
        self.latest: Cause | None = None  # of the most recent NaN since a result last reached the user
        self.infinity: Cause | None = None  # of the last infinity that came from finite operands
        self._unseen: Cause | None = None  # of the last NaN that NumPy has made outside any primitive
        self._fillers: set[int] = set()  # marks of constant NaNs from np.where that no arithmetic has used yet
        self._marks: dict[tuple[SourceLine, str], int] = {}
        self._deadline = math.inf

    def give_up_after(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def evaluate(self, primitive: Primitive, args: Values, params: Params) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if isinstance(primitive, HigherOrder):
            return primitive.evaluate(*args, **params)
        try:
            with np.errstate(all="ignore"):
                result = primitive.evaluate(*args, **params)
        except (ConvergenceError, np.linalg.LinAlgError) as error:
            if self.latest is None or miss_of(error) or isinstance(error, TraceError):
                raise
            raise FloatingPointError(f"{self.latest}\nIt has led to this error: {error}") from error
        if primitive is elementwise.where:
            return self._filled(result, args[1:])
        if primitive.view or primitive in _MOVES:
            return result
        if primitive.multiple:
            return [self.marked(x, primitive, args) for x in result]
        return self.marked(result, primitive, args)

    def _filled(self, result: Any, choices: Values) -> Any:
        """Mark the constant NaNs that ``np.where`` selects.

        They may signal an invalid argument, as in scipy.stats, or be padding.
        """
        with np.errstate(all="ignore"):
            if not (has_nan(result) and any(not np.ndim(x) and has_nan(x) for x in choices)):
                return result
            x = np.array(result)
            if not np.any(new := (x != x) & ~np.isin(_payloads(x), list(self.origins))):
                return result
            known = len(self.origins)
            _write(
                x, new, mark := self._mark_of(Cause(state.line or here(), "makes a NaN: where chooses one"), "where")
            )
        if len(self.origins) > known:
            self._fillers.add(mark)
        return x if isinstance(result, np.ndarray) else x[()]

    def marked(self, result: Any, primitive: Primitive | None = None, args: Values = ()) -> Any:
        """The result with every NaN marked. ``primitive`` is None for the result of a derivative rule."""
        if isinstance(result, Tracer) or (x := numbers_in(result)) is None or np.isfinite(x).all():
            return result
        with np.errstate(all="ignore"):
            operands = [own for own in map(numbers_in, args) if own is not None]
            if primitive and np.isinf(x).any():
                self._note_infinity(x, primitive, operands)
            payloads = set(_payloads(x[x != x]).tolist())
            if not payloads <= self.origins.keys():
                self._mark(x := x.copy(), primitive, operands)
                result, payloads = x if isinstance(result, np.ndarray) else x[()], set(_payloads(x[x != x]).tolist())
        self._fillers -= payloads
        self.latest = self._oldest(payloads) or self.latest
        return result

    def _mark(self, x: np.ndarray, primitive: Primitive | None, operands: Sequence[np.ndarray]) -> None:
        is_aligned, line = isinstance(primitive, elementwise.Elementwise), state.line or here()
        left = (x != x) & ~np.isin(_payloads(x), list(self.origins))
        for payloads in map(_payloads, operands):  # some functions replace an input NaN by a fresh one
            for mark in self.origins.keys() & set(np.unique(payloads).tolist()):
                _write(x, chosen := left & (payloads == mark if is_aligned else True), mark)
                left = left & ~chosen
        given: Any = sum((own != own) if is_aligned else np.any(own != own) for own in operands)
        if np.any(old := left & ((given > 0) | (primitive is None))):
            what = "makes a NaN in its backward pass" if line.backward else "computes with a NaN that it was given"
            _write(x, old, self._mark_of(self._unseen or Cause(line, what), ""))
        if primitive and np.any(new := left & (given == 0)):
            listed = _listed(operands, new) if is_aligned else ""
            what = _making("a NaN", line, primitive, listed)
            if "inf" in listed and self.infinity and self.infinity.line != line:
                what += f"; the latest infinity came from {self.infinity.line}"
            _write(x, new, self._mark_of(Cause(line, what), primitive.name))

    def _mark_of(self, origin: Cause, operation: str) -> int:
        """The mark for an origin.

        Marks count from the payload's top bit down, so that narrower dtypes keep the first ones.
        """
        if (key := (origin.line, operation)) not in self._marks:
            self._marks[key] = int(f"{len(self.origins) + 1:0{_PAYLOAD}b}"[::-1], 2)
            self.origins[self._marks[key]] = origin
        return self._marks[key]

    def _note_infinity(self, x: np.ndarray, primitive: Primitive, operands: Sequence[np.ndarray]) -> None:
        new, is_aligned = np.isinf(x), isinstance(primitive, elementwise.Elementwise)
        for operand in operands:
            new = new & (np.isfinite(operand) if is_aligned else np.isfinite(operand).all())
        if new.any():
            line, listed = state.line or here(), _listed(operands, new) if is_aligned else ""
            self.infinity = Cause(line, _making("an infinity", line, primitive, listed))

    def _oldest(self, payloads: set[int]) -> Cause | None:
        return next((origin for mark, origin in self.origins.items() if mark in payloads), None)

    def origin_in(self, values: Sequence[object]) -> Cause | None:
        """The origin of the oldest marked NaN in these values."""
        with np.errstate(all="ignore"):
            arrays = [x for x in map(numbers_in, values) if x is not None]
            return self._oldest({mark for x in arrays for mark in _payloads(x[x != x]).tolist()} - self._fillers)

    def release(self, values: Sequence[object]) -> None:
        """Raise if these values hold a marked NaN.

        Called before they reach the user, or a solver that runs on plain arrays.
        """
        if np.geterr()["invalid"] != "ignore":
            self.latest = self._unseen = None
        if origin := self.origin_in(values):
            raise FloatingPointError(str(origin))

    def pulled(self, pullback: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a pullback to mark its NaNs, since on plain arrays it also calls NumPy directly."""
        return lambda *args, **options: [self.marked(part) for part in pullback(*args, **options)]

    def calling_back(self) -> contextlib.AbstractContextManager[object]:
        """A context for running a user's function on plain arrays.

        It notes NaNs even if a solver has silenced NumPy's warnings.
        """

        def note(kind: str, flags: int) -> None:
            self.latest = self._unseen = Cause(here(), "makes a NaN")

        is_silenced = np.geterr()["invalid"] == "ignore"
        return np.errstate(invalid="call", call=note) if is_silenced else contextlib.nullcontext()


def _making(what: str, line: SourceLine, primitive: Primitive, operands: str) -> str:
    name = {"strong_multiply": "multiply", "accumulate": "add"}.get(primitive.name, primitive.name)
    return f"makes {what}{' in its backward pass' * line.backward}: {name}{f' of {operands}' * bool(operands)}"
