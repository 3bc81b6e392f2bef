"""The fast path into a compiled function: Python code generated for one structure of arguments.

It exists because a generic walk over the argument trees takes longer than a small training step.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core.graph import select
from flatgrad.ad.core.tree import Structure, kind_of, known_kind
from flatgrad.ad.python.guards.provenance import same
from flatgrad.ad.python.guards.script import Script, as_tuple
from flatgrad.ad.scipy.sparse.dynamic import Binding
from flatgrad.ad.transforms import subclasses
from flatgrad.ad.transforms.arguments import JitArguments
from flatgrad.ad.transforms.locks import lock_of

MISS = object()
_OUTPUT = re.compile(r"\bo\[(\d+)\]")


def ties(leaves: Sequence[object]) -> list[int]:
    """For each leaf, the position of the first that is the same array."""
    first: dict[int, int] = {}
    return [first.setdefault(id(leaf), i) if getattr(leaf, "shape", ()) else i for i, leaf in enumerate(leaves)]


class _Writer(Script):
    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def unpack(self, node: str, structure: Structure) -> list[str]:
        """Emit code that checks a node against its structure, and return the variables that hold its leaves."""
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
            node = self.assign(f"{self.constant(subclasses.as_nodes)}({node})") if kind is subclasses.KIND else node
            self.miss_if(f"kind_of(type({node})) is not {self.constant(kind)}")
            self.lines.append(f"parts, meta = {self.constant(kind.flatten)}({node})")
            known = self.constant(meta)
            self.miss_if(f"meta is not {known} and meta != {known}")
            parts = "parts"
        names = [self.variable() for _ in children]
        if parts:
            self.lines += [f"try: [{', '.join(names)}] = {parts}", "except ValueError: return MISS"]
        return [leaf for name, child in zip(names, children, strict=True) for leaf in self.unpack(name, child)]

    def pack(self, structure: Structure, leaves: Iterator[str]) -> str:
        kind, meta, children = structure
        if kind is None:
            return next(leaves)
        parts = [self.pack(child, leaves) for child in children]
        if kind is kind_of(dict):
            text = "{" + ", ".join(f"{self.constant(key)}: {part}" for key, part in zip(meta, parts, strict=True)) + "}"
        else:
            text = as_tuple(parts)
            if kind is not kind_of(tuple):
                text = f"{self.constant(kind.unflatten)}({self.constant(meta)}, {text})"
        return self.assign(text)


_PLAIN: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "None": type(None)}


def make_fast_path(call: JitArguments, variant: Any, binding: Binding) -> Callable[..., object]:
    """Generate a function of ``(args, kwargs)`` that runs a variant, or returns MISS if the variant does not apply."""
    writer, compiled = _Writer("xq", MISS=MISS, kind_of=known_kind, ties=ties), variant.compiled
    by_position, by_name = call.structure.children
    names = writer.unpack("args", by_position) + writer.unpack("kwargs", by_name)
    for name, leaf, is_traced, is_root in zip(names, call.leaves, call.traced, call.is_root, strict=True):
        # A 0-d array is mutable, a scalar not.
        if is_traced and isinstance(leaf, np.generic | np.ndarray) and not leaf.shape:
            writer.miss_if(f"type({name}) is not {writer.constant(type(leaf))}")
        elif not (is_traced or is_root):
            writer.miss_if(
                f"not ({name} is {writer.constant(leaf)} or {writer.constant(same)}({name}, {writer.constant(leaf)}))"
            )
    arguments = select(names, call.traced)
    start = len(writer.lines)
    writer.lines.append(f"a = {as_tuple(arguments)}")
    if variant.ties is not None:
        writer.miss_if(f"ties(a) != {writer.constant(variant.ties)}")
    given, is_unchanged = ", ".join(["a", *select(names, call.is_root)]), writer.constant(variant.watch.check())
    slowly, quickly = (f"{writer.constant(own)}({given})" for own in (variant.enter, variant.enter_if_unchanged))
    if variant.enter_if_unchanged:
        writer.miss_if(f"type(e := {quickly} if {is_unchanged}() else {slowly}) is int")
    else:
        writer.miss_if(f"not {is_unchanged}() and type({slowly}) is int")
    program = compiled.program
    outer = len(program.inputs) - len(arguments) - len(binding.indices)
    arguments += [*(f"e[{variant.objects + k}]" for k in range(outer)), *map(writer.constant, binding.indices)]
    results = writer.assign(f"{writer.constant(compiled.launch)}({', '.join(arguments)})")
    writer.miss_if(f"{results} is None")
    outputs = program.all_outputs(arguments, (f"{results}[{k}]" for k in range(len(program.new_outputs))))
    writer.lines += [_OUTPUT.sub(lambda found: outputs[int(found[1])], line) for line in variant.script.lines]
    leaves = [_OUTPUT.sub(lambda found: outputs[int(found[1])], text) for text in variant.leaves]
    result = writer.pack(binding.structure, iter(leaves))
    lines = [*writer.lines, f"return {result}"]
    if (home := variant.home) is not None:
        address = home if type(home) is int else f"id({select(names, call.is_root)[int(home[1:])]})"
        lines[start:] = [
            f"with {writer.constant(lock_of)}({address})._lock:",
            *(f"    {line}" for line in lines[start:]),
        ]
    return writer.function(["args", "kwargs"], lines, **variant.script.names)
