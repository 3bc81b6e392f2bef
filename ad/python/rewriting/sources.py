"""Finds the syntax tree of a code object, and verifies that it is the code that runs.

A text is accepted only if it compiles to an equal code object. Only the positions may differ, as they do when an edit
elsewhere has moved the function.
"""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

MAIN = "_fg_main"
Definition = ast.FunctionDef | ast.Lambda
_Part = tuple[ast.stmt, ...]  # top-level statements that are compiled together
_FUTURES = sum(getattr(__future__, name).compiler_flag for name in __future__.all_feature_names) & ~inspect.CO_NESTED


class ParsedFunction(NamedTuple):
    node: Definition
    class_name: str | None  # the innermost enclosing class, for name mangling
    code: CodeType  # equal to the loaded code, but with the positions of the node
    text: str  # the whole file or cell


class NoSourceError(Exception):
    """The message completes a sentence about the function, as in "has no source"."""


class _Settings(NamedTuple):
    """What determines a function's bytecode, besides its text."""

    flags: int
    has_pytest_asserts: bool
    pytest_config: object


class _File:
    """A parsed text. Its parts are compiled on demand, so a large file costs little more than the parse."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            with warnings.catch_warnings(action="ignore"):
                self.statements = tuple(ast.parse(text).body)
        except (SyntaxError, ValueError):
            self.statements = ()
        names = sorted(set(_imported_names(self.statements)) - {"*"})
        self._imports = [ast.fix_missing_locations(ast.Import([ast.alias(name) for name in names]))] if names else []
        self._compiled: dict[tuple[_Part, _Settings], CodeType | None] = {}

    def parts(self, line: int | None) -> Iterator[_Part]:
        """The groups of statements that may have been compiled together with this line, or with any line if None.

        Bytecode depends on the module's other names. Nearly always only its imports matter, which saves compiling the
        whole file. A notebook or a prompt compiles each statement alone.
        """
        statements = [one for one in self.statements if line is None or _spans(one, line)]
        yield from ((one, *self._imports) for one in statements)
        yield from ((one,) for one in statements)
        yield self.statements

    def compiled(self, part: _Part, settings: _Settings) -> CodeType | None:
        if (part, settings) not in self._compiled:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._compiled[part, settings] = self._compile(part, settings)
            except SyntaxError:
                self._compiled[part, settings] = None
        return self._compiled[part, settings]

    def _compile(self, part: _Part, settings: _Settings) -> CodeType:
        module = ast.Module([*part], [])
        if settings.has_pytest_asserts and (pytest := sys.modules.get("_pytest.assertion.rewrite")):
            module = copy.deepcopy(module)
            pytest.rewrite_asserts(module, self.text.encode(), "<source>", settings.pytest_config)
        return compile(module, "<source>", "exec", settings.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


_file = functools.lru_cache(32)(_File)
_received: dict[str, dict[str, None]] = {}  # source texts that arrived in pickles, by a name that they define


def _imported_names(statements: Sequence[ast.AST]) -> Iterator[str]:
    """The names that imports bind in the module's own scope."""
    todo = list(statements)
    while todo:
        node = todo.pop()
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            todo += ast.iter_child_nodes(node)


def _outermost(qualified_name: str) -> str:
    return qualified_name.partition(".")[0]


def receive(texts: Iterable[tuple[str, str]]) -> None:
    """Register source texts from another process, each with a function's qualified name. Pickles keep no file name."""
    for name, text in texts:
        _received.setdefault(_outermost(name), {})[text] = None


def _given_to_magics() -> Iterator[str]:
    """The code passed to IPython's ``%time``, ``%%time`` and the like, latest first. A cell holds it as a string."""
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    for name in reversed(list(linecache.cache) if shell else []):
        cell = "".join(linecache.getlines(name)) if shell.compile.format_code_name(name) else ""
        for node in ast.walk(ast.Module([*_file(cell).statements], [])) if "_magic(" in cell else ():
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("run_line_magic", "run_cell_magic"):
                text = str(getattr(node.args[-1], "value", ""))
                yield shell.transform_cell(re.sub(r"\A(--?[a-z][\w-]* +(\d+ +)?)*", "", text))


def _texts(code: CodeType, scope: dict[str, object]) -> Iterator[str]:
    """The texts that the code may come from. After an edit, linecache's stale copy may be the only matching one."""
    name = code.co_filename
    if name.startswith(("<frozen ", "<dynamic-")):  # the second is from cloudpickle
        name = str(scope.get("__file__", name))
    yield "".join(linecache.getlines(name, scope))
    linecache.checkcache(name)
    yield "".join(linecache.getlines(name, scope))
    if typed_at_the_prompt := getattr(linecache, "_getlines_from_code", None):
        yield "".join(typed_at_the_prompt(code))
    yield from reversed(list(_received.get(_outermost(code.co_qualname), ())))
    if name.startswith(("<timed ", "<magic-", "<string>")):
        yield from _given_to_magics()
    if name == "<string>":
        pairs = zip(sys.orig_argv, sys.orig_argv[1:], strict=False)
        yield from (command for option, command in pairs if re.fullmatch("-[a-zA-Z]*c", option))


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _spans(statement: ast.stmt, line: int) -> bool:
    return _first_line(statement) <= line <= (statement.end_lineno or line)


def _definitions(root: ast.AST, code: CodeType) -> dict[Definition, str | None]:
    """The functions with the code's name and first line, each with the name of the class around it."""
    found: dict[Definition, str | None] = {}
    todo: list[tuple[ast.AST, str | None]] = [(root, None)]
    while todo:
        node, class_name = todo.pop()
        if isinstance(node, ast.stmt) and not _spans(node, code.co_firstlineno):
            continue
        name = getattr(node, "name", "<lambda>")
        if isinstance(node, Definition) and (name, _first_line(node)) == (code.co_name, code.co_firstlineno):
            found[node] = class_name
        for child in ast.iter_child_nodes(node):
            # A class's bases and decorators are outside it.
            todo.append((child, name if isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt) else class_name))
    return found


def definitions_of(code: CodeType, parent: CodeType, root: ast.AST) -> dict[Definition, str | None]:
    """The nodes under ``root`` that compiled to ``code``, a constant of ``parent``, each with its class's name.

    Only lambdas can share a line. The instruction that loads one has its span, unless Python keeps no columns.
    """
    found = _definitions(root, code)
    if len(found) < 2:
        return found
    spans = [dis.Positions(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) for node in found]
    loads = {step.positions for step in dis.get_instructions(parent) if step.argval is code}
    return {
        node: found[node] for node, span in zip(found, spans, strict=True) if span in loads and spans.count(span) == 1
    }


def _without_positions(code: CodeType) -> CodeType:
    constants = tuple(_without_positions(one) if isinstance(one, CodeType) else one for one in code.co_consts)
    flags = code.co_flags & ~inspect.CO_NESTED  # as under %timeit, which puts a function around the code
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants, co_flags=flags)


def _descendants(parent: CodeType) -> Iterator[tuple[CodeType, CodeType]]:
    """All the nested code objects, each with its parent."""
    for code in nested(parent):
        yield code, parent
        yield from _descendants(code)


def _has_pytest_asserts(code: CodeType) -> bool:
    return "@pytest_ar" in code.co_names or any(map(_has_pytest_asserts, nested(code)))


def _matches(
    code: CodeType, scope: dict[str, object], file: _File, line: int | None
) -> Iterator[ParsedFunction | None]:
    """The functions of a file that compile to this code, at ``line`` or anywhere. None marks an ambiguous match."""
    wanted, asserts = _without_positions(code), _has_pytest_asserts(code)
    config = getattr(scope.get("__loader__"), "config", None) if asserts else None
    for part in file.parts(line):
        module = file.compiled(part, _Settings(code.co_flags & _FUTURES, asserts, config))
        named = [pair for pair in _descendants(module) if pair[0].co_name == code.co_name] if module else []
        # Lambdas on one line may differ in nothing but their columns.
        for ours, parent in sorted(named, key=lambda pair: pair[0].co_linetable != code.co_linetable):
            if line in (None, ours.co_firstlineno) and _without_positions(ours) == wanted:
                nodes = definitions_of(ours, parent, ast.Module([*part], []))
                yield next((ParsedFunction(node, owner, ours, file.text) for node, owner in nodes.items()), None)


def find(code: CodeType, scope: dict[str, object]) -> ParsedFunction:
    """The source of a function's code, given its globals."""
    has_text = has_match = False
    for line in (code.co_firstlineno, None):
        for text in filter(None, _texts(code, scope)):
            has_text = True
            for source in _matches(code, scope, _file(text), line):
                if source:
                    return source
                has_match = True
    if has_match and code.co_name == "<lambda>":
        raise NoSourceError("has no source that can be distinguished from the other lambdas on its line")
    if has_text and not has_match and not code.co_filename.startswith("<"):
        raise NoSourceError("does not match its source file, which has changed since it was imported")
    if scope.get("__name__") == "__main__" and scope is not getattr(sys.modules.get("__main__"), "__dict__", None):
        raise NoSourceError("has no source in this process (define it in a module, or send a transform of it)")
    raise NoSourceError("has no source")


def text_of(code: CodeType, scope: dict[str, object]) -> str | None:
    """The text of the file or the cell in which ``find`` finds the code."""
    try:
        return find(code, scope).text
    except NoSourceError:
        return None


def as_function(node: Definition) -> ast.FunctionDef:
    """A copy of the definition under our own name, without its defaults, annotations and decorators."""
    node = copy.deepcopy(node)
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(ast.FunctionDef(MAIN, arguments, [*body], []), node)


def compiled(function: ast.FunctionDef, class_name: str | None, like: CodeType) -> CodeType:
    """Compile a function in a scope that provides the same free variables as ``like`` has."""
    inner = f"class {class_name}: pass" if class_name else "pass"
    unbinds = f"global {class_name}" if class_name and class_name not in like.co_freevars else "pass"
    module = ast.parse(f"def _fg_outer({', '.join(like.co_freevars)}):\n {unbinds}\n {inner}")
    body = module.body[0].body  # type: ignore[attr-defined]
    (body[1].body if class_name else body)[-1] = function
    flags = like.co_flags & _FUTURES
    with warnings.catch_warnings(action="ignore"):
        code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != MAIN:
        code = next(nested(code))
    return code


def nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
