"""Errors that name the user's line."""

import os
import re
import sys
from types import FrameType
from typing import NamedTuple

from flatgrad.ad.core.libraries import is_installed, is_library

LINE = re.compile(r"\S+:\d+(?: \(in (\w+), from \S+:\d+\))?")  # as user_line gives it


class TraceError(TypeError):
    """A traced value was used in a way that would lose its derivative or cannot be compiled.

    The message starts with the user's line, and says what to write instead.

    Examples:
        >>> try:
        ...     fg.grad(lambda x: np.unpackbits(x).sum())(np.ones(2))
        ... except fg.TraceError as error:
        ...     print("unpackbits" in str(error))
        True
    """

    def __str__(self) -> str:
        text = super().__str__()
        if not (line := LINE.match(text)) or not line[1] or "docs/packages.md" in text:
            return text
        return (
            f"{text}. To leave {line[1]} as it is, call it in a function that has a rule from custom_jvp or "
            "custom_vjp, or in flatgrad.constant if it gets no traced value; see docs/packages.md"
        )


class FinalError(TraceError):
    """Running the function uncompiled would end in the same error."""


class NeedsValueError(TraceError):
    """Python needs the numbers in a traced value, which a transform cannot give it."""


class AbsentAttributeError(AttributeError):
    """A traced object lacks an attribute, and so does the object that it stands for."""


class UntracedAttributeError(AttributeError, TraceError):
    """A traced object lacks an attribute that the object it stands for has."""


def missing_attribute(model: type, name: str, message: str) -> AttributeError:
    is_untraced = not name.startswith("__") and hasattr(model, name)
    return UntracedAttributeError(f"{user_line()}: {message}") if is_untraced else AbsentAttributeError(message)


class Bailout(BaseException):
    """Abandons the current attempt to trace a function. It is no Exception, so the user's handlers let it pass."""


class OuterEffect(Bailout):
    """A function that is recorded once for many runs is about to change something outside itself."""


class FallbackWarning(UserWarning):
    """A function could not be compiled or batched, so Python runs it. The result is the same, but is much slower.

    The message gives the line and the reason. ``jit(f, strict=True)`` raises ``TraceError`` instead.

    Examples:
        To make every fallback an error:

        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", fg.FallbackWarning)
        ...     print(fg.vmap(np.sum)(np.ones((2, 3))))
        [3. 3.]
    """


class SourceLine(NamedTuple):
    """A line of the user's, and whether the work is that of its backward pass."""

    file: str
    number: int
    backward: bool = False

    def __str__(self) -> str:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)  # such as ("Cell", "In[2]")
        return f"{cell[1] if cell else os.path.basename(self.file)}:{self.number}"


def user_frame() -> FrameType:
    """The innermost frame that is the user's."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def here() -> SourceLine:
    """The user's current line."""
    frame = user_frame()
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


def user_line() -> str:
    """The user's current line as text, such as ``model.py:14``. A line in an installed package is followed by the
    user's own line that led there."""
    frame: FrameType | None = user_frame()
    line, package = here(), None
    while frame and is_installed(line.file):
        if not is_library(module := frame.f_globals.get("__name__")):
            if is_installed(file := frame.f_code.co_filename):
                package = str(module).partition(".")[0]
            elif not file.startswith("<string"):
                return f"{line} (in {package}, from {SourceLine(file, frame.f_lineno)})"
        frame = frame.f_back
    return str(line)


def scipy_function(user: FrameType) -> str | None:
    """The name of the function of SciPy that the user's frame has called, if it is running one."""
    frame, names = sys._getframe(1), []
    while frame.f_back and frame is not user:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("scipy."):
            name = frame.f_code.co_qualname.removesuffix(".__init__")
            names.append((module.startswith("scipy._lib.") or "<locals>" in name, name))
        frame = frame.f_back
    # The outermost one, decorators aside.
    return min(reversed(names), key=lambda name: name[0])[1] if names else None
