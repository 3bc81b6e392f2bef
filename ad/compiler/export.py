"""A compiled function as a C99 file and its header, which need neither Python nor flatgrad.

The file is the generated source with the headers of include/plain in place of their namesakes, followed by the
constants, a small runtime and the entry point.
"""

import ctypes
import re
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.kernels.program import CallStep, View, walk
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.compiler.render.text import braced, c_literal, c_type, header
from flatgrad.ad.core import files
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives.effects import HostCall, HostEffect, Notice, example_error

_REPLACED = ("cpu.h", "product.h", "blas.h")
_EXTENSIONS = {
    r"__attribute__\(\([\w, ]*\)\) ?": "",
    r"_Alignas\(\d+\) ": "",
    r"__builtin_expect\((.*?), 0\)": r"(\1)",
    r"__restrict(__)?": "restrict",
}
_SERVICES = {"poll", "host", "map", "grow", "release", "fuel", "tapes", "report"}  # those of plain/runtime.c
# Those of C++ too, which may include the header.
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long main mutable namespace new
noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq"""
_RESERVED = r"\w+_t|linux|unix|i386|sun|WIN32"  # types, and macros that other machines predefine
_STANDARD = """assert complex ctype errno fenv float inttypes limits locale math setjmp signal stdarg stdbool stddef
stdint stdio stdlib string time wchar wctype"""
_INCLUDED = "alloca endian features strings"  # by those


class Port(NamedTuple):
    """A pointer that the function takes: the leaf's path, and which of the program's inputs or outputs it is."""

    path: str
    number: int


class _Declared(NamedTuple):
    name: str
    path: str
    view: View
    is_input: bool

    def __str__(self) -> str:
        return f"{'const ' * self.is_input}{_element(self.view.dtype)} *{self.name}"


def _element(dtype: np.dtype) -> str:
    if dtype.char in "gG":
        raise TraceError(f"{user_line()} exports an array of {dtype}, which differs between machines; use float64")
    floats = {"e": "uint16_t", "E": "uint16_t", "f": "float", "F": "float", "d": "double", "D": "double"}
    return floats.get(dtype.char, "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t")


def _pointers(ports: Sequence[Port], views: Sequence[View], is_input: bool) -> Iterator[_Declared]:
    taken = set()
    for path, number in ports:
        name = "_".join(["in" if is_input else "out", *re.findall(r"[A-Za-z0-9]+", path)])
        while name in taken:
            name += "_"
        taken.add(name)
        yield _Declared(name, path, views[number], is_input)


def _has_plain_form(call: CallStep) -> bool:
    if call.routine is None:
        return isinstance(call.node.params.get("function"), Notice)
    return not call.routine.is_foreign or (call.routine.header == "lapack.h" and call.routine.dtype.kind == "f")


def _refusal(node: Node) -> TraceError:
    line = node.line or user_line()
    if isinstance(node.primitive, HostEffect):
        return TraceError(f"{line} prints, logs or calls back to Python, which exported C cannot do; take that out")
    dtypes = " and ".join(dict.fromkeys(str(atom.dtype) for atom in [*node.inputs, *node.outputs]))
    what = (
        "a function that runs in Python"
        if isinstance(node.primitive, HostCall)
        else f"{node.primitive.name} of {dtypes}"
    )
    return TraceError(f"{line} needs {what}, which has no form in plain C, so it cannot be exported")


def _plain_source(compiled: Compiled) -> str:
    for step in walk(compiled.program.body.steps):
        if isinstance(step, CallStep) and not _has_plain_form(step):
            raise _refusal(step.node)
    linalg = header("linalg.h").replace("NAME(", "NAME(plain_")
    source = str(compiled.code.source).replace(header("lapack.h"), f"{linalg}\n{header('plain/lapack.h')}")
    for name in _REPLACED:
        source = source.replace(header(name), header(f"plain/{name}"))
    for pattern, replacement in _EXTENSIONS.items():
        source = re.sub(pattern, replacement, source)
    if missing := set(re.findall(r"context->(\w+)", source)) - _SERVICES:
        raise TraceError(f"{user_line()} exports a function that needs a library ({', '.join(sorted(missing))})")
    return source.replace(f"\nint {compiled.code.entry}(", f"\nstatic int {compiled.code.entry}(")


def require_identifier(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in _KEYWORDS.split():
        raise ValueError(f"the name must be a C identifier that starts with a letter and is no keyword, not {name!r}")


def _is_declared(name: str, source: str) -> bool:
    """Whether the compiler knows the name, from the source or from a standard header that a caller may include."""
    includes = "".join(f"#if __has_include(<{own}.h>)\n#include <{own}.h>\n#endif\n" for own in _STANDARD.split())
    probe = f"#ifdef {name}\n#error\n#endif\nint {name}(struct fg_probe *);\n"
    compiler = toolchain.find_compiler()
    for before in (source, f"#define _GNU_SOURCE\n{includes}"):
        if compiler and not toolchain.accepts(f"{before}\n{probe}", compiler) and toolchain.accepts(before, compiler):
            return True
    return False


def _require_unused(name: str, source: str) -> None:
    is_standard = hasattr(ctypes.CDLL(None), name) or re.fullmatch(_RESERVED, name)
    hides_a_header = name.lower() in f"{_STANDARD} {_INCLUDED}".split()  # once its folder is on the search path
    if is_standard or hides_a_header or name.lower().startswith("fg_") or _is_declared(name, source):
        raise ValueError(f"the name {name!r} is taken by the C library or the generated code; choose another")


def _constant(name: str, array: np.ndarray) -> str:
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    stored = {"e": np.uint16, "E": np.uint16, "F": np.float32, "D": np.float64, "?": np.uint8}.get(
        flat.dtype.char, flat.dtype
    )
    _element(flat.dtype)
    flat = flat.view(stored)
    numbers = (f"{x!s}f" if flat.dtype == np.float32 and np.isfinite(x) else c_literal(x) for x in flat)
    items = list(numbers) or ["0"]
    rows = [", ".join(items[start : start + 6]) + "," for start in range(0, len(items), 6)]
    return "\n".join(braced(f"static const {c_type(flat.dtype)} {name}[] =", rows)) + ";\n"


def _entry_point(signature: str, compiled: Compiled, pointers: Sequence[_Declared], fixed: Sequence[np.ndarray]) -> str:
    program = compiled.program
    last_inputs = [view.buffer for view in program.inputs[len(program.inputs) - len(fixed) :]]
    arrays = dict(zip(last_inputs, fixed, strict=True)) | program.constants
    names = {buffer: f"fg_constant{number}" for number, buffer in enumerate(arrays)}
    constants = [_constant(names[buffer], array) for buffer, array in arrays.items()]
    copies = []
    for pointer in pointers:
        first = names.setdefault(pointer.view.buffer, pointer.name)
        if first != pointer.name and pointer.view.size:  # one array is two leaves of the result
            copies.append(f"memcpy({pointer.name}, {first}, {pointer.view.buffer.nbytes});")
    addresses = ", ".join(f"(char *){names[buffer]}" for buffer in program.parameters)
    run = f"int status = fg_run({compiled.code.entry}, parameters, {compiled.code.arena_size});"
    lines = [f"char *parameters[] = {{{addresses or 0}}};", run, *copies, "return status;"]
    return "\n".join([*constants, *braced(signature, lines), ""])


def _described(check: Node) -> str:
    """The error that a check raises in Python. If its message shows values, only its type and line are known."""
    if (error := example_error(check)) is None:
        return "A check has failed"
    if len(check.inputs) == 1:
        return f"{type(error).__name__}: {error}"
    line = re.match(r"\S+:\d+", str(error))
    return f"{type(error).__name__} at {line[0]}" if line else type(error).__name__


def _return_codes(compiled: Compiled) -> dict[str, list[int]]:
    codes = {"Success": [0], "Out of memory": [1]}
    for number, check in enumerate(compiled.code.checks):
        codes.setdefault(_described(check), []).append(2 + number)
    for number, call in enumerate(compiled.code.calls):
        codes.setdefault(f"Warning: {call.node.params['function'].message}", []).append(-1 - number)
    return codes


def _visible(text: str) -> str:
    """In printable ASCII, with Python's escapes for the rest. No line break is left for a backslash to splice."""
    return re.sub(r"[^ -~]", lambda found: found[0].encode("unicode_escape").decode(), text)


def _manual(name: str, compiled: Compiled, pointers: Sequence[_Declared]) -> str:
    """The comment in the header."""
    rows = [(p.name, str(p.view.dtype), str(p.view.shape), _visible(p.path)) for p in pointers]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{name}, exported by flatgrad. Build {name}.c as C99 or later, and link with -lm.", ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = (
        "Arrays are contiguous, with the last axis varying fastest, and no output may overlap another array. A complex "
        "element is a pair (real, imaginary), and a bool is 0 or 1. Several threads may call the function at once. "
        f"Each call takes {compiled.code.arena_size} bytes from malloc, and more if it differentiates a loop."
    )
    lines += ["", *textwrap.wrap(notes, 110), "", "The outputs are complete unless the result is positive:"]
    for text, numbers in _return_codes(compiled).items():
        lines += textwrap.wrap(
            f"{', '.join(map(str, numbers))}: {_visible(text)}", 110, initial_indent="  ", subsequent_indent="      "
        )
    text = "\n".join(f" * {line}".rstrip() for line in lines)
    return "/*\n" + re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", text) + "\n */"


def write(
    folder: Path,
    name: str,
    compiled: Compiled,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    fixed: Sequence[np.ndarray],
) -> None:
    """``fixed`` gives the program's last inputs, which become constants. No argument of ``compiled`` is donated."""
    program = compiled.program
    pointers = [*_pointers(inputs, program.inputs, True), *_pointers(outputs, program.outputs, False)]
    signature = f"int {name}({', '.join(map(str, pointers)) or 'void'})"
    parts = [header("plain/prologue.h"), _plain_source(compiled), header("plain/runtime.c")]
    _require_unused(name, "\n".join(parts))
    manual, guard = _manual(name, compiled, pointers), f"FG_EXPORTED_{name}"
    # Two files cannot be replaced in one step, and a process that is killed in between must not go unnoticed.
    stamp = f"0x{zlib.crc32(f'{manual}{signature}'.encode()):08x}"
    belongs = f'#if {guard} != {stamp}\n#error "{name}.h is from another export; export again"\n#endif\n'
    parts = [f'#include "{name}.h"\n', belongs, *parts, _entry_point(signature, compiled, pointers, fixed)]
    declaration = ["#ifdef __cplusplus", 'extern "C"', "#endif", f"{signature};"]
    lines = [f"#ifndef {guard}", f"#define {guard} {stamp}", "", "#include <stdint.h>", "", *declaration, "", "#endif"]
    folder.mkdir(parents=True, exist_ok=True)
    with files.replacing(folder / f"{name}.c", folder / f"{name}.h") as (source, interface):
        source.write_text("\n".join(parts), "utf-8")
        interface.write_text("\n".join([manual, "", *lines, ""]), "utf-8")
