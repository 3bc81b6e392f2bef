"""Finding the syntax tree of a code object, and making sure that it is the code that runs."""

import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
import warnings
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import NamedTuple

MAIN = "_fg_main"
Definition = ast.FunctionDef | ast.Lambda
# How a call is laid out depends on what else was compiled with the function, which differs in a notebook.
_SCAFFOLDING = {"PUSH_NULL", "PRECALL", "CALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS"}


class ParsedFunction(NamedTuple):
    node: Definition
    class_name: str | None  # of the innermost class around it, for private names


class NoSourceError(Exception):
    """It says why, as in "has no source"."""


def _text(code: CodeType, scope: dict[str, object]) -> str:
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(code.co_filename, scope))


@functools.lru_cache(32)
def _definitions(text: str) -> dict[tuple[str, int], list[ParsedFunction]]:
    """The functions of a file, by name and first line."""
    found: dict[tuple[str, int], list[ParsedFunction]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            todo: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except SyntaxError:
        return found
    while todo:
        node, class_name = todo.pop()
        if isinstance(node, Definition):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append(ParsedFunction(node, class_name))
        inner = node.name if isinstance(node, ast.ClassDef) else class_name
        todo += [(child, inner) for child in ast.iter_child_nodes(node)]
    return found


def as_function(node: Definition) -> ast.FunctionDef:
    """A copy with a name of ours, and without what is evaluated where it is defined."""
    node = copy.deepcopy(node)
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(ast.FunctionDef(MAIN, arguments, [*body], []), node)


def compiled(function: ast.FunctionDef, class_name: str | None, like: CodeType) -> CodeType:
    """The function's code, with the same free variables at hand as ``like`` has."""
    inner = f"class {class_name}: pass" if class_name else "pass"
    unbinds = f"global {class_name}" if class_name and class_name not in like.co_freevars else "pass"
    module = ast.parse(f"def _fg_outer({', '.join(like.co_freevars)}):\n {unbinds}\n {inner}")
    body = module.body[0].body  # type: ignore[attr-defined]
    (body[1].body if class_name else body)[-1] = function
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != MAIN:
        code = next(nested(code))
    return code


def nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def is_comprehension(code: CodeType) -> bool:
    return code.co_name.startswith("<") and code.co_name != "<lambda>"


def fingerprint(code: CodeType, skipped: frozenset[int] = frozenset()) -> set[Hashable]:
    """What the code does and where it says so, but for the skipped lines."""
    marks: set[Hashable] = {code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    for step in dis.get_instructions(code):
        line, column = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
        if line in skipped or step.opname in _SCAFFOLDING or column is None or step.opname.startswith("RETURN"):
            continue
        if isinstance(step.argval, CodeType):
            marks |= fingerprint(step.argval, skipped) if is_comprehension(step.argval) else set()
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            marks.add(step.argval)
        elif step.opcode in dis.hasconst:
            marks |= set() if step.argval is None else {(step.argval, type(step.argval).__name__, line, column)}
        elif step.opcode in dis.hasname + dis.haslocal + dis.hasfree + dis.hascompare:
            marks.add((step.argval, line, column) if step.opname != "MAKE_CELL" else None)
        elif step.opname.startswith(("BINARY", "UNARY", "IS_OP", "CONTAINS")):
            marks.add((step.opname, step.arg, line, column))
        elif "JUMP" in step.opname and "_IF_" in step.opname:
            marks.add((step.opname.partition("_IF_")[2], line, column))
    return marks - {None}


def _matches(source: ParsedFunction, code: CodeType) -> bool:
    """pytest rewrites ``assert``, so those lines may differ."""
    asserts = [node for node in ast.walk(source.node) if isinstance(node, ast.Assert)]
    edited = any(name.startswith("@py") for name in code.co_names + code.co_varnames)
    skipped = frozenset(n for node in asserts if edited for n in range(node.lineno, (node.end_lineno or 0) + 1))
    try:
        ours = compiled(as_function(source.node), source.class_name, code)
    except SyntaxError:
        return False
    return fingerprint(ours, skipped) == fingerprint(code, skipped)


def find(code: CodeType, scope: dict[str, object]) -> ParsedFunction:
    for _ in range(2):
        text = _text(code, scope)
        for source in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
            if _matches(source, code):
                return source
        linecache.checkcache(code.co_filename)
    if text and not code.co_filename.startswith("<string"):
        raise NoSourceError("does not match its source file, which has changed since it was imported")
    raise NoSourceError("has no source")
