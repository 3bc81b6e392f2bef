"""Classifies a module as the user's, a library's or ours. Every such decision goes through this file."""

import enum
import functools
import sys

_NUMERICAL = {"numpy", "scipy", "cupy", "cupyx"}
_OTHERS = {"tqdm", "pandas", "matplotlib", "torch", "jax", "numba", "mpi4py", "pytest", "_pytest"}
_TRACED_AS_USERS: set[str] = set()


class Author(enum.Enum):
    USER = enum.auto()  # or any package that is not named here: it always runs with hooks
    STANDARD = enum.auto()  # Python's own library: it gets hooks where it is handed something of the user's
    NUMERICAL = enum.auto()  # NumPy and its like, whose functions we stand in for
    OTHER = enum.auto()  # too large to rewrite, and never given hooks
    FLATGRAD = enum.auto()


@functools.cache
def author(module: str | None) -> Author:
    """A user's file may share its name with one of the standard library."""
    top = str(module).partition(".")[0]
    if top in sys.stdlib_module_names:
        file = getattr(sys.modules.get(top), "__file__", None)
        is_elsewhere = file and not file.startswith((sys.base_prefix, sys.base_exec_prefix))
        return Author.USER if is_elsewhere else Author.STANDARD
    if f"{module}.".startswith(("xarray.", "numpy.polynomial.", "numpy.ma.")):  # plain Python on top of NumPy
        return Author.STANDARD
    if top == "flatgrad" and module not in _TRACED_AS_USERS:
        return Author.FLATGRAD
    return Author.NUMERICAL if top in _NUMERICAL else Author.OTHER if top in _OTHERS else Author.USER


@functools.cache
def is_library(module: str | None) -> bool:
    return author(module) is not Author.USER


def trace_as_users_code(module: str) -> None:
    """Declare that a module of ours branches or loops on traced values, so it must get hooks as a user's code does.

    The module calls this with its ``__name__``, straight after its imports.
    """
    _TRACED_AS_USERS.add(module)
    author.cache_clear()  # they may have been asked about it earlier in its import
    is_library.cache_clear()


@functools.cache
def is_inlined(module: str | None) -> bool:
    """Whether this is Python of SciPy's, which gets hooks where it is handed a traced value. Its sparse arrays do not,
    since traced ones stand in for them."""
    name = f"{module}."
    return name.startswith("scipy.") and (
        not name.startswith("scipy.sparse.") or name.startswith("scipy.sparse.linalg.")
    )


@functools.cache
def is_within(module: str | None, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def is_numbas(cls: type) -> bool:
    return is_within(cls.__module__, "numba")


def shows_its_fields(cls: type) -> bool:
    """Whether a class in C is known to show the collector every object that it holds, as Cython's do in pandas."""
    return is_within(cls.__module__, "pandas")


def is_interface(cls: type) -> bool:
    """Whether a base class of the standard library holds nothing, and only adds methods in Python."""
    return cls.__module__ in ("abc", "collections.abc", "numbers", "typing")


def is_installed(file: str) -> bool:
    """Whether a file belongs to a package, which the user does not edit."""
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def is_of_a_package(module: str | None) -> bool:
    return is_installed(getattr(sys.modules.get(str(module)), "__file__", None) or "")


def home(cls: type) -> str:
    """The module of a class. SciPy's SuperLU does not state its own."""
    return "scipy.sparse.linalg" if cls.__name__ == "SuperLU" else cls.__module__


def is_traceable(cls: type) -> bool:
    """Whether a class is ours or of a library that we stand in for, so that we know what its instances do."""
    return author(cls.__module__) in (Author.FLATGRAD, Author.NUMERICAL)
