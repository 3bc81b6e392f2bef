"""The pieces of a source file: types, numbers, headers, and functions that are written once however often used."""

import functools
import importlib.resources
from collections.abc import Iterable
from typing import Any

import numpy as np

from flatgrad.ad.primitives.elementwise import c_suffix

_ARITHMETIC = {
    "i": ["integer.h"],
    "u": ["integer.h"],
    "f": ["exponential.h", "elementary.h", "real.h", "probe.h"],
    "c": ["complex.h", "probe.h"],
}
_PER_UNIT = 16  # functions, of about 30 ms each, that are worth another process


def c_type(dtype: Any) -> str:
    return c_suffix(dtype) if isinstance(dtype, np.dtype) else "tape_view"


def c_literal(value: Any) -> str:
    if not isinstance(value, np.generic):
        return "fg_tape_view(0, 0, 0)"
    if isinstance(value, np.complexfloating):
        return f"fg_{c_type(value.dtype)}({c_literal(value.real)}, {c_literal(value.imag)})"
    if value.dtype.kind == "f":
        return repr(float(value.item())).replace("inf", "INFINITY").replace("nan", "NAN")
    number = int(value.item())
    return str(number) if abs(number) < 2**31 else f"({c_type(value.dtype)}){number % 2**64}ULL"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braced(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *indented(lines), "}"]


@functools.cache
def header(name: str) -> str:
    return importlib.resources.files("flatgrad.ad.compiler").joinpath("include", name).read_text("utf-8")


class Source:
    """One file of C or CUDA C. Headers are pasted in, so that the text alone decides what is built."""

    def __init__(self, *headers: str) -> None:
        self._headers: dict[Any, str] = {name: header(name) for name in headers}
        self._functions: dict[tuple[str, str], str] = {}

    def include(self, name: str, dtype: np.dtype, lanes: int | None = None) -> str:
        """Paste a header that is written for a type ``T``. Gives the suffix of the names that it defines."""
        suffix = c_type(dtype) + (f"_{lanes}" if lanes else "")
        if (name, suffix) not in self._headers:
            bits = 8 * dtype.itemsize
            macros = {"T": c_type(dtype), "BITS": bits, "UNSIGNED": f"u{bits}", "SIGNED_BITS": f"i{bits}"}
            macros |= {"IS_COMPLEX": str(int(dtype.kind == "c")), "LANES": lanes, "NAME(name)": f"fg_##name##_{suffix}"}
            defined = "".join(f"#define {macro} {text}\n" for macro, text in macros.items() if text)
            undefined = "".join(f"#undef {macro.removesuffix('(name)')}\n" for macro in macros)
            self._headers[name, suffix] = defined + header(name) + undefined
        return suffix

    def include_arithmetic(self, dtype: Any) -> None:
        for name in _ARITHMETIC.get(dtype.kind, ()) if isinstance(dtype, np.dtype) else ():
            self.include(name, dtype)

    def struct(self, stem: str, fields: list[str]) -> str:
        """Add a type, and give its name."""
        name = f"struct {stem}{len(self._headers)}"
        self._headers[name] = "\n".join(braced(name, fields)) + ";\n"
        return name

    def function(self, prefix: str, stem: str, parameters: Iterable[str], body: Iterable[str]) -> str:
        """Add a function unless the same one is there already, and give its name."""
        key = (prefix, "\n".join(braced(f"({', '.join(parameters)})", body)))
        return self._functions.setdefault(key, f"{stem}{len(self._functions)}")

    def units(self, most: int) -> list[str]:
        """Texts for the CPU that compile side by side, and link to what the whole would give."""
        apart = [key for key in self._functions if "FG_INLINE" not in key[0]]
        count = min(most, len(apart) // _PER_UNIT)
        if count < 2:
            return [str(self)]
        homes = {key: k % count for k, key in enumerate(sorted(apart, key=lambda key: -len(key[1])))}
        start = [*self._headers.values(), "#undef FG_LOCAL", '#define FG_LOCAL __attribute__((visibility("hidden")))']

        def text(key: tuple[str, str], unit: int) -> str:
            prefix, rest = key
            declaration = rest.partition(" {\n")[0] + ";"
            return f"{prefix} {self._functions[key]}{rest if homes.get(key, unit) == unit else declaration}"

        return ["\n".join([*start, *(text(key, unit) for key in self._functions)]) for unit in range(count)]

    def __str__(self) -> str:
        functions = (f"{prefix} {name}{rest}\n" for (prefix, rest), name in self._functions.items())
        return "\n".join([*self._headers.values(), *functions])
