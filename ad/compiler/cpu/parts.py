"""C for a function that is cut into parts. The names that several of them need are the fields of a frame."""

import contextlib
from collections.abc import Iterator

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Handle, Pointer, Scalar, Statement
from flatgrad.ad.compiler.render.c import TASK, Renderer, of_value, spelled
from flatgrad.ad.compiler.render.text import Source, braced
from flatgrad.ad.primitives.elementwise import Elementwise

Name = Scalar | Pointer
_SHORT = {"add", "accumulate", "subtract", "multiply", "square"}  # of complex numbers
_COSTLY = 8


class _Frame:
    """``fields`` are the names that several parts use. Those in ``local`` also have a C variable at the current
    point."""

    def __init__(self, body: Body) -> None:
        self.fields: dict[Name, None] = {}
        self.arrays: dict[Name, int] = {}
        self.changing: set[Name] = set()
        self.local: set[Name] = set()
        self.type, self.is_in_loop = "", False
        self._users: dict[Name, object] = {}
        self._visit(body, None)

    def _visit(self, body: Body, function: object) -> None:
        for statement in body:
            is_apart = walks.is_over_batch(statement)
            names = walks.free([statement]) if is_apart else [*walks.used(statement), *walks.defined(statement)]
            for name in names:
                is_known = name in self._users or name in walks.defined(statement)
                if self._users.setdefault(name, function if is_known else None) is not function:
                    self.fields[name] = None
            if isinstance(statement, ir.Alloc):
                self.arrays[statement.pointer] = statement.size
            elif isinstance(statement, ir.Rotate):
                self.changing.update(statement.pointers)
            elif isinstance(statement, ir.Let) and statement.name.mutable:
                self.changing.add(statement.name)
            for inner in [] if is_apart else walks.bodies(statement):
                self._visit(inner, statement if isinstance(statement, ir.Outlined) else function)


def _has_parts(body: Body) -> bool:
    return any(
        isinstance(own, ir.Outlined) or (not walks.is_over_batch(own) and any(map(_has_parts, walks.bodies(own))))
        for own in body
    )


def _is_long(expr: ir.Apply) -> bool:
    if not isinstance(expr.operator, Elementwise) or not expr.operator.calls_header(dtype := expr.args[-1].dtype):
        return False
    return expr.operator.name not in _SHORT if getattr(dtype, "kind", "") == "c" else expr.operator.cost >= _COSTLY


def _declared(name: Name, text: str) -> str:
    return f"{spelled(name.dtype)} *{text}" if isinstance(name, Pointer) else f"{of_value(name.dtype)} {text}"


class PartsRenderer(Renderer):
    """An immutable name is a C variable where it is defined, and is copied to its field. A loop that is not split works
    on C variables only."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._frame: _Frame | None = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer, self._frame = self._frame, None
        with super().scope():
            yield
        self._frame = outer

    def name(self, thing: Name) -> str:
        frame, own = self._frame, super().name(thing)
        return f"frame->{own}" if frame and thing in frame.fields and thing not in frame.local else own

    def expr(self, expr: ir.Expr) -> str:
        """Outside unsplit loops, a long formula becomes a function, so that its text is compiled once."""
        if not self._frame or self._frame.is_in_loop or not isinstance(expr, ir.Apply) or not _is_long(expr):
            return super().expr(expr)
        operands = [Scalar(arg.dtype) for arg in expr.args]
        with self.scope():
            parameters = [_declared(x, self.name(x)) for x in operands]
            result = self.expr(ir.Apply(expr.operator, operands, expr.dtype))
        function = self.source.function(
            f"FG_KERNEL {of_value(expr.dtype)}", "formula", parameters, [f"return {result};"]
        )
        return f"{function}({', '.join(map(self.operand, expr.args))})"

    def task(self, body: Body) -> list[str]:
        if not _has_parts(body):
            return self.body(body)
        frame, given = _Frame(body), dict(self.names)
        frame.fields = {name: None for name in frame.fields if name.dtype is not Handle.BYTE}  # each part has the arena
        fields = [
            self.array(ir.Alloc(name, frame.arrays[name]))  # type: ignore[arg-type]
            if name in frame.arrays
            else f"{_declared(name, self.name(name))};"
            for name in frame.fields
        ]
        frame.type, frame.local, self._frame = self.source.struct("frame", fields or ["char none;"]), set(given), frame
        return [f"{frame.type} frame[1];", *self._kept([*given]), *self.body(body)]

    def _kept(self, names: list[Name]) -> list[str]:
        assert self._frame
        return [f"frame->{self.names[name]} = {self.names[name]};" for name in names if name in self._frame.fields]

    def statement(self, statement: Statement) -> list[str]:
        if (frame := self._frame) is None or frame.is_in_loop or walks.is_over_batch(statement):
            return super().statement(statement)
        if isinstance(statement, ir.Outlined):
            return self._part(statement, frame)
        if isinstance(statement, ir.For | ir.While) and not _has_parts(statement.body):
            return self._whole_loop(statement, frame)
        if not (names := [name for name in walks.defined(statement) if name in frame.fields]):
            return super().statement(statement)
        if isinstance(statement, ir.Alloc):
            frame.local.difference_update(names)
            return []
        frame.local.update(names)
        lines = super().statement(statement)
        frame.local.difference_update(frame.changing.intersection(names))
        if isinstance(statement, ir.For):
            return [lines[0], *(f"  {line}" for line in self._kept(names)), *lines[1:]]
        return lines + self._kept(names)

    def _part(self, part: ir.Outlined, frame: _Frame) -> list[str]:
        outer, frame.local = frame.local, set()
        lines = [*self.body(part.body), "return 0;"]
        frame.local = outer.difference(*map(walks.defined, part.body))  # two versions of a loop use the same names
        has_loops = any(isinstance(own, ir.For | ir.While) for own in walks.statements(part.body))
        parameters = [*TASK[:3], f"{frame.type} *frame"]
        function = self.source.function(f"FG_PART{'_WITH_LOOPS' * has_loops} int", "part", parameters, lines)
        return [f"FG_TRY({function}(context, parameters, arena, frame));"]

    def _whole_loop(self, loop: Statement, frame: _Frame) -> list[str]:
        outer = frame.local
        copied = [x for x in walks.free([loop]) if x in frame.fields and x not in outer and x not in frame.arrays]
        loads = [f"{_declared(name, self.names[name])} = {self.name(name)};" for name in copied]
        frame.local, frame.is_in_loop = outer.union(copied, *map(walks.defined, walks.statements([loop]))), True
        lines = super().statement(loop)
        frame.local, frame.is_in_loop = outer, False
        return braced("", [*loads, *lines, *self._kept([name for name in copied if name in frame.changing])])
