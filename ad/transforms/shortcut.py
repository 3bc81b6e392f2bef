"""The quick way into a compiled function: straight-line Python, written for one structure of arguments.

A small training step takes less time than a general walk over its trees. Only numbered names enter the generated
text; keys, static values and classes are passed beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flatgrad.ad.core.tree import Structure, kind_of, known_kind
from flatgrad.ad.scipy.sparse.late import Binding

MISS = object()


def ties(leaves: Sequence[object]) -> list[int]:
    """For each leaf, the position of the first that is the same array."""
    first: dict[int, int] = {}
    return [first.setdefault(id(leaf), i) if getattr(leaf, "shape", ()) else i for i, leaf in enumerate(leaves)]


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"MISS": MISS, "kind_of": known_kind, "ties": ties}
        self._count = 0

    def constant(self, value: object) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def variables(self, count: int) -> list[str]:
        self._count += count
        return [f"x{i}" for i in range(self._count - count, self._count)]

    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def take_apart(self, node: str, structure: Structure) -> list[str]:
        """Check a node against its structure, and give the variables that hold its leaves."""
        kind, meta, children = structure
        if kind is None:
            return [node]
        if kind.label in _PLAIN and kind is kind_of(cls := _PLAIN[kind.label]):
            self.miss_if(f"type({node}) is not {self.constant(cls)}")
            parts = None if cls is type(None) else node
            if cls is dict:
                self.miss_if(f"tuple({node}) != {self.constant(meta)}" if meta else node)
                parts = f"{node}.values()" if meta else None
        else:
            self.miss_if(f"kind_of(type({node})) is not {self.constant(kind)}")
            self.lines.append(f"parts, meta = {self.constant(kind.flatten)}({node})")
            known = self.constant(meta)
            self.miss_if(f"meta is not {known} and meta != {known}")
            parts = "parts"
        names = self.variables(len(children))
        if parts:
            self.lines += [f"try: [{', '.join(names)}] = {parts}", "except ValueError: return MISS"]
        return [leaf for name, child in zip(names, children, strict=True) for leaf in self.take_apart(name, child)]

    def put_together(self, structure: Structure, leaves: Iterator[str]) -> str:
        kind, meta, children = structure
        if kind is None:
            return next(leaves)
        parts = [self.put_together(child, leaves) for child in children]
        if kind is kind_of(dict):
            text = "{" + ", ".join(f"{self.constant(key)}: {part}" for key, part in zip(meta, parts, strict=True)) + "}"
        else:
            text = "(" + "".join(f"{part}, " for part in parts) + ")"
            if kind is not kind_of(tuple):
                text = f"{self.constant(kind.unflatten)}({self.constant(meta)}, {text})"
        (name,) = self.variables(1)
        self.lines.append(f"{name} = {text}")
        return name


_PLAIN: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "None": type(None)}


def shortcut(
    structure: Structure, leaves: Sequence[object], traced: Sequence[bool], entry: Any, binding: Binding
) -> Callable[..., object]:
    """A function of ``(args, kwargs)`` that runs jit's ``entry``, or gives MISS if they are of another kind."""
    writer, arguments, compiled = _Writer(), [], entry.compiled
    names = writer.take_apart("args", structure.children[0]) + writer.take_apart("kwargs", structure.children[1])
    for name, leaf, flag in zip(names, leaves, traced, strict=True):
        if flag:
            arguments.append(name)
        else:
            known = writer.constant(leaf)
            equal = f"type({name}) is type({known}) and {name} == {known}" if type(leaf) in (str, int) else "False"
            writer.miss_if(f"not ({name} is {known} or {equal})")
    if entry.contents is not None:
        writer.miss_if(f"{writer.constant(entry.contents.changed)}()")
    if entry.ties is not None:
        writer.miss_if(f"ties([{', '.join(arguments)}]) != {writer.constant(entry.ties)}")
    arguments += map(writer.constant, binding.indices)
    writer.lines.append(f"results = {writer.constant(compiled.launch)}({', '.join(arguments)})")
    writer.miss_if("results is None")
    program = compiled.program
    arrays = program.all_outputs(arguments, (f"results[{i}]" for i in range(len(program.new_outputs))))
    outputs = [array if view.shape else f"{array}[()]" for array, view in zip(arrays, program.outputs, strict=True)]
    results = (writer.constant(x) if i is None else outputs[i] + ".item()" * x for i, x in entry.leaves)
    writer.lines.append(f"return {writer.put_together(binding.structure, results)}")
    exec("def call(args, kwargs):\n    " + "\n    ".join(writer.lines), writer.names)
    return writer.names.pop("call")
