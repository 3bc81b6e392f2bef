"""Printing and checking values where they are computed, under any transform."""

import builtins
from collections.abc import Callable

from flatgrad.ad.core import untraced
from flatgrad.ad.core.types import ArrayLike, Shape, Tree, Value, Values
from flatgrad.ad.numpy.boundary import Flat, to_value
from flatgrad.ad.numpy.values import truth
from flatgrad.ad.primitives.effects import ErrorMaker, Notice, host_effect, in_batch, require


def callback(function: Callable[..., object], *args: Tree, **kwargs: Tree) -> None:
    """Call a Python function on the plain values of traced arguments, to log or plot them.

    It works under every transform. In compiled code, the call happens each time that execution reaches this line. Under
    ``vmap`` it happens once for each batch element. It is not repeated when reverse mode recomputes a checkpoint.

    Args:
        function: Any callable. It gets NumPy arrays and numbers, and its result is discarded.
        *args: Its positional arguments: arrays, numbers or trees, which may be traced.
        **kwargs: Its keyword arguments, likewise.

    Examples:
        >>> seen = []
        >>> def loss(x):
        ...     fg.debug.callback(seen.append, 2 * x)
        ...     return np.sum(x**2)
        >>> gradient = fg.grad(loss)(np.array([1.0, 2.0]))
        >>> seen
        [array([2., 4.])]
    """
    inputs = Flat((args, kwargs))

    def on_host(*arrays: Value) -> Values:
        with untraced():
            own_args, own_kwargs = inputs.rebuild(arrays)
            function(*own_args, **own_kwargs)
        return []

    host_effect(*inputs.values, function=on_host, types=())


def notify(warn: Callable[[str], object], message: str) -> None:
    """Call ``warn(message)`` at run time. Unlike ``callback``, it does not prevent the function's export to C."""
    host_effect(function=Notice(warn, message), types=())


def print(fmt: str, *args: Tree, **kwargs: Tree) -> None:
    """Print ``fmt.format(*args, **kwargs)`` with the run-time values of traced arguments.

    It works under every transform. Compiled code prints on every call, and ``vmap`` prints once for each batch element.

    Args:
        fmt: A format string, as for ``str.format``.
        *args: The values of its positional fields: arrays, numbers or trees, which may be traced.
        **kwargs: The values of its named fields.

    Raises:
        TypeError: If ``fmt`` is not a string.

    Examples:
        >>> fg.vmap(lambda x: fg.debug.print("x = {:.1f}", x))(np.array([1.0, 2.0]))
        x = 1.0
        x = 2.0
    """
    if not isinstance(fmt, str):
        raise TypeError('debug.print takes a format string first, as in debug.print("{}", x)')
    callback(lambda *a, **k: builtins.print(fmt.format(*a, **k)), *args, **kwargs)


def check(ok: ArrayLike, message: str, *values: ArrayLike) -> None:
    """Raise ``ValueError`` unless every element of ``ok`` is true, in compiled and batched code too.

    Args:
        ok: The condition, a boolean or an array of them, which may be traced.
        message: The error message, with a ``{}`` field for each value.
        *values: Up to six real numbers or arrays that broadcast with ``ok``. The message shows their values at the
            first element that fails.

    Raises:
        ValueError: If the check fails. Under ``vmap``, the message also names the batch element.
        TypeError: If a value is complex.

    Examples:
        >>> rates = np.array([0.5, -1.0])
        >>> fg.debug.check(rates > 0, "the rate {} is not positive", rates)
        Traceback (most recent call last):
        ValueError: the rate -1.0 is not positive
    """

    def error(batch_index: Shape, *found: object) -> ValueError:
        return ValueError((message.format(*found) if found else message) + in_batch(batch_index))

    check_with(ok, error, *values)


def check_with(ok: ArrayLike, error: ErrorMaker, *values: ArrayLike) -> None:
    """Like ``check``, but raise ``error(batch_index, *values)``.

    ``batch_index`` is the position in each enclosing vmap.
    """
    reported = [to_value(value) for value in values]
    if any(value.dtype.kind == "c" for value in reported):
        raise TypeError("a check reports real values only; pass the real and imaginary parts")
    require(truth(to_value(ok)), error, *reported)
