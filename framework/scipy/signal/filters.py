"""Recursive filters, and the analytic signal."""

from collections.abc import Callable

import numpy as np
import scipy.signal as ss

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.primitives.banded import convolve_rows, feedback
from flatgrad.scipy.operands import alike, check, covers_values, inexact

Filter = Callable[[Value, Value], Value]  # from a signal, and the level at which it rested before


def _lengthened(x: Value, n: int) -> Value:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])])


def _normalised(b: Value, a: Value) -> tuple[Value, Value]:
    b, a = np.atleast_1d(b, a)
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size):
        raise ValueError(f"{user_line()}: a filter's b and a are vectors that are not empty")
    check(a[0] != 0, "the first coefficient of the denominator is zero")
    return b / a[0], a / a[0]


def _run(b: Value, a: Value, x: Value, state: Value | None) -> tuple[Value, Value]:
    """The output along the last axis, and the final state. A state is what is yet to be added to later inputs."""
    n, order = x.shape[-1], max(len(a), len(b)) - 1
    drive = _lengthened(convolve_rows(x, b), n + order)
    if state is not None:
        if state.shape[-1] != order:
            raise ValueError(
                f"{user_line()}: Unexpected shape for zi: expected {order} values, found {state.shape[-1]}"
            )
        drive = drive + _lengthened(state, n + order)
    y = feedback(a[1:], drive[..., :n]) if len(a) > 1 else drive[..., :n]
    recent = min(order, n)
    echo = _lengthened(convolve_rows(y[..., n - recent :], a), recent + order) if order else y[..., :0]
    return y, drive[..., n:] - echo[..., recent:]


@covers_values(ss.lfilter)
def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> Value | tuple[Value, Value]:
    top, bottom, signal, *given = alike(b, a, x, *([] if zi is None else [zi]))
    state = np.moveaxis(given[0], axis, -1) if given else None
    y, last = (
        np.moveaxis(part, -1, axis) for part in _run(*_normalised(top, bottom), np.moveaxis(signal, axis, -1), state)
    )
    return (y, last) if given else y


@covers_values(ss.lfilter_zi)
def lfilter_zi(b: ArrayLike, a: ArrayLike) -> Value:
    """The state at rest under an input of 1."""
    top, bottom = _normalised(*alike(b, a))
    top, bottom = (_lengthened(part, max(len(top), len(bottom))) for part in (top, bottom))
    return np.cumsum((top - bottom * np.sum(top) / np.sum(bottom))[:0:-1])[::-1]


def _sections(sos: Value) -> Value:
    sections = np.atleast_2d(sos)
    if sections.shape[1:] != (6,):
        raise ValueError(f"{user_line()}: sos array must be shape (n_sections, 6)")
    check(sections[:, 3] == 1, "sos[:, 3] should be all ones")
    return sections


@covers_values(ss.sosfilt)
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Value | tuple[Value, Value]:
    sections, y, *given = alike(sos, x, *([] if zi is None else [zi]))
    y, finals = np.moveaxis(y, axis, -1), []
    for i, section in enumerate(_sections(sections)):
        y, last = _run(section[:3], section[3:], y, np.moveaxis(given[0][i], axis, -1) if given else None)
        finals.append(np.moveaxis(last, -1, axis))
    return (np.moveaxis(y, -1, axis), np.stack(finals)) if given else np.moveaxis(y, -1, axis)


def _both_ways(run: Filter, x: Value, axis: int, padtype: str | None, edge: int) -> Value:
    y, edge = np.moveaxis(x, axis, -1), edge if padtype else 0
    if padtype not in ("odd", "even", "constant", None) or y.shape[-1] <= edge:
        raise ValueError(
            f"{user_line()}: padtype is 'odd', 'even', 'constant' or None, and x is longer than padlen, {edge}"
        )
    sign = {"odd": -1, "even": 1}.get(padtype or "", 0)
    first, last = y[..., :1], y[..., -1:]
    before, after = y[..., edge:0:-1], y[..., -2 : -edge - 2 : -1]
    y = np.concatenate([first + sign * (before - first), y, last + sign * (after - last)], -1)
    for _ in range(2):
        y = run(y, y[..., :1])[..., ::-1]
    return np.moveaxis(y[..., edge : y.shape[-1] - edge], -1, axis)


@covers_values(ss.filtfilt)
def filtfilt(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None
) -> Value:
    top, bottom, signal = alike(b, a, x)
    (top, bottom), rest = _normalised(top, bottom), lfilter_zi(top, bottom)
    edge = 3 * max(len(top), len(bottom)) if padlen is None else padlen
    return _both_ways(lambda y, level: _run(top, bottom, y, rest * level)[0], signal, axis, padtype, edge)


@covers_values(ss.sosfiltfilt)
def sosfiltfilt(
    sos: ArrayLike, x: ArrayLike, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None
) -> Value:
    sections, signal = alike(sos, x)
    sections = _sections(sections)

    def run(y: Value, level: Value) -> Value:
        for section in sections:
            b, a = section[:3], section[3:]
            y, level = _run(b, a, y, lfilter_zi(b, a) * level)[0], level * np.sum(b) / np.sum(a)
        return y

    if padlen is None:  # SciPy leaves out the poles and zeros at the origin, so this needs their values
        padlen = 3 * (2 * len(sections) + 1 - min(int(np.sum(sections[:, k] == 0)) for k in (2, 5)))
    return _both_ways(run, signal, axis, padtype, padlen)


@covers_values(ss.hilbert)
def hilbert(x: ArrayLike, N: int | None = None, axis: int = -1) -> Value:
    signal = np.moveaxis(inexact(x), axis, -1)
    if signal.dtype.kind == "c":
        raise ValueError(f"{user_line()}: x must be real.")
    n = signal.shape[-1] if N is None else N
    doubled = 2 * np.arange(n)
    gain = np.where(doubled % n == 0, 1, 2 * (doubled < n)).astype(signal.dtype)
    return np.moveaxis(np.fft.ifft(np.fft.fft(signal, n) * gain), -1, axis)
