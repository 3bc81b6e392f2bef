"""Printing and checking values where they are computed, under any transform."""

import builtins
from collections.abc import Callable

from flatgrad.ad.core import untraced
from flatgrad.ad.core.types import ArrayLike, Shape, Value, Values
from flatgrad.ad.numpy.boundary import Flat, to_value
from flatgrad.ad.numpy.values import truth
from flatgrad.ad.primitives.effects import ErrorMaker, Notice, host_effect, in_batch, require


def callback(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Call ``function`` on the plain values of the arguments: now, or each time that the compiled code gets here.

    >>> from flatgrad import jit
    >>> seen = []
    >>> jit(lambda x: callback(seen.append, 2 * x))(1.5)
    >>> seen
    [3.0]
    """
    inputs = Flat((args, kwargs))

    def on_host(*arrays: Value) -> Values:
        with untraced():
            own_args, own_kwargs = inputs.rebuild(arrays)
            function(*own_args, **own_kwargs)
        return []

    host_effect(*inputs.values, function=on_host, types=())


def notify(warn: Callable[[str], object], message: str) -> None:
    """``callback(warn, message)`` for a warning, which does not keep a function from being exported."""
    host_effect(function=Notice(warn, message), types=())


def print(fmt: str, *args: object, **kwargs: object) -> None:
    """Print ``fmt.format(*args, **kwargs)`` with the values of each run, and of each batch element under vmap.

    >>> from flatgrad import jit
    >>> jit(lambda x: print("x = {:.1f}", x))(2.0)
    x = 2.0
    """
    if not isinstance(fmt, str):
        raise TypeError('debug.print takes a format string first, as in debug.print("{}", x)')
    callback(lambda *a, **k: builtins.print(fmt.format(*a, **k)), *args, **kwargs)


def check(ok: ArrayLike, message: str, *values: ArrayLike) -> None:
    """Raise ValueError unless all of ``ok`` is true. Up to six real ``values`` fill ``{}`` fields in the message,
    each taken at the first element that fails.

    >>> from flatgrad import jit
    >>> jit(lambda x: check(x > 0, "{} is not positive", x))(-1.0)
    Traceback (most recent call last):
    ValueError: -1.0 is not positive
    """

    def error(batch_index: Shape, *found: object) -> ValueError:
        return ValueError((message.format(*found) if found else message) + in_batch(batch_index))

    check_with(ok, error, *values)


def check_with(ok: ArrayLike, error: ErrorMaker, *values: ArrayLike) -> None:
    """Like ``check``, but raise ``error(batch_element, *values)``; ``batch_element`` is the position in each enclosing
    vmap."""
    reported = [to_value(value) for value in values]
    if any(value.dtype.kind == "c" for value in reported):
        raise TypeError("a check reports real values only; pass the real and imaginary parts")
    require(truth(to_value(ok)), error, *reported)
