"""Makes the rewritten copy of a function. The new code is cached for each code object."""

import ast
import copy
import dis
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from flatgrad.ad.python.rewriting import sources
from flatgrad.ad.python.rewriting.conditions import Conditions
from flatgrad.ad.python.rewriting.expressions import Expressions
from flatgrad.ad.python.rewriting.generators import push_items
from flatgrad.ad.python.rewriting.liveness import assigned, own_nodes
from flatgrad.ad.python.rewriting.masks import masks_in
from flatgrad.ad.python.rewriting.statements import Scope, touch


class Hooks:
    """The namespace of hooks that rewritten code calls. The parent package fills it in."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...


# Keyed by whether conditions may be traced. If not, as under plain grad, control flow stays Python's own.
HOOKS = {False: Hooks(), True: Hooks()}
_made: dict[tuple[int, bool, bool], CodeType | str] = {}  # by the original's id: the new code, or why there is none


def _originals(tree: ast.FunctionDef, parsed: CodeType, loaded: CodeType) -> Iterator[tuple[object, CodeType]]:
    """The original code of each nested function, with the key by which ``_finished`` recognises our recompiled copy.

    The key is a name and a line. Lambdas share those with each other and with our thunks, so each of the user's is
    marked in the tree by an extra parameter, whose name is its key.
    """
    keys = [(inner.co_name, inner.co_firstlineno) for inner in sources.nested(parsed)]
    for key, inner, theirs in zip(keys, sources.nested(parsed), sources.nested(loaded), strict=True):
        if sources.is_comprehension(inner):
            yield from _originals(tree, inner, theirs)
        elif inner.co_name == "<lambda>":
            for node in sources.definitions_of(inner, parsed, tree):
                node.args.kwonlyargs.append(mark := ast.copy_location(ast.arg(f"_fg_lambda_{id(node)}"), node))
                node.args.kw_defaults.append(None)
                yield mark.arg, theirs
        elif keys.count(key) == 1:
            yield key, theirs


def _finished(
    code: CodeType, original: CodeType, constants: dict[str, object], originals: dict[object, CodeType]
) -> CodeType:
    """Restore the user's name, replace the placeholders by their objects, and restore nested functions' original
    code."""

    def replaced(constant: object) -> object:
        if isinstance(constant, tuple):
            return tuple(map(replaced, constant))
        if not isinstance(constant, CodeType):
            return constants.get(constant, constant) if isinstance(constant, str) else constant
        mark = next((name for name in constant.co_varnames if name in originals), None)
        theirs = originals.get(mark or (constant.co_name, constant.co_firstlineno))
        if theirs and theirs.co_freevars == constant.co_freevars:
            return theirs
        if mark:
            raise SyntaxError("a lambda in it would close over other variables")
        return _finished(constant, original, constants, originals)

    code = code.replace(co_consts=tuple(map(replaced, code.co_consts)))
    is_ours = code.co_name.startswith("_fg_")
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname) if is_ours else code


def _globals(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*map(_globals, sources.nested(code)))


def _plainly(function: ast.FunctionDef, expressions: Expressions) -> ast.FunctionDef:
    """Rewrite without changing control flow. Stores to globals and nonlocals are announced on entry."""
    nodes = list(own_nodes(function.body))
    declared = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
    ast.NodeTransformer.generic_visit(expressions, function)
    if declared:
        names = [(name, isinstance(node, ast.Global)) for node in declared for name in node.names]
        function.body = [
            *map(copy.copy, declared),
            *(touch(expressions, function, *both) for both in names),
            *_Undeclared().all(function.body),
        ]
    return function


class _Undeclared(ast.NodeTransformer):
    """Removes the ``global`` and ``nonlocal`` declarations from one scope."""

    def all(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return list(map(self.visit, body))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        is_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr)
        return node if is_scope else self.generic_visit(node)


def _rewrite(function: FunctionType, staged: bool, pushes: bool) -> CodeType | str:
    code = function.__code__
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return "is a coroutine"
    try:
        source = sources.find(code, function.__globals__)
        tree, constants = sources.as_function(source.node), dict[str, object]()
        originals = dict(_originals(tree, source.code, code))
        first = code.co_varnames[0] if code.co_argcount and "__class__" in code.co_freevars else None
        if pushes and not push_items(tree):
            return "has a yield that cannot be turned into a callback"
        if staged:
            conditions = Conditions(HOOKS[True], constants, source.class_name, first)
            conditions.shadowed = {*function.__globals__, *code.co_varnames, *code.co_freevars, *assigned(tree.body)}
            conditions.outer = {*_globals(code), *code.co_freevars} - {"__class__"}
            bound = {
                node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is not ast.Load
            }
            conditions.shadowed = {*conditions.shadowed, *bound}
            conditions.globals_ = _globals(code) - bound - {*code.co_freevars, *code.co_varnames, *code.co_cellvars}
            conditions.masks = masks_in(tree)
            tree = Scope(tree, conditions, code.co_filename, itertools.count()).rewritten()
        else:
            expressions = Expressions(HOOKS[False], constants, source.class_name, first)
            expressions.masks = masks_in(tree)
            tree = _plainly(tree, expressions)
        return _finished(sources.compiled(tree, source.class_name, code), code, constants, originals)
    except sources.NoSourceError as error:
        return str(error)
    except SyntaxError as error:
        return f"cannot be rewritten ({error.msg})"
    except RecursionError:
        if len(inspect.stack(0)) > sys.getrecursionlimit() // 2:
            raise  # the caller's stack is too deep, and a failure would be cached for other callers
        return "is nested too deeply to be rewritten"


def _rewritten_code(function: FunctionType, staged: bool, pushes: bool = False) -> CodeType | str:
    key = id(function.__code__), staged, pushes
    try:
        return _made[key]
    except KeyError:
        weakref.finalize(function.__code__, _made.pop, key, None)
        return _made.setdefault(key, _rewrite(function, staged, pushes))


def rewritten(function: FunctionType, staged: bool, pushes: bool = False) -> FunctionType | None:
    """The function with hooks in it, or None if it cannot be rewritten. See generators.py for ``pushes``."""
    code = _rewritten_code(function, staged, pushes)
    if isinstance(code, str):
        return None
    closure = function.__closure__
    if code.co_freevars != function.__code__.co_freevars:
        cells = dict(zip(function.__code__.co_freevars, closure or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def missing_source(function: FunctionType, staged: bool) -> str:
    """Why a function is not rewritten."""
    return f"{function.__qualname__} {_rewritten_code(function, staged)}"
