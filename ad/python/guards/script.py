"""A builder of straight-line Python, generated once and run on every call, where a general walk would be too slow.

The text holds only numbered names. Keys, values and classes are passed through its globals.
"""

from collections.abc import Callable, Iterable
from typing import Any


class Script:
    """``prefixes`` is two letters: the first starts the names of variables, and the second those of constants."""

    def __init__(self, prefixes: str, **helpers: object) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = dict(helpers)
        self._prefixes, self._count = prefixes, 0
        self._constants: dict[int, str] = {}

    def constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"{self._prefixes[1]}{len(self.names)}")
        self.names[name] = value
        return name

    def variable(self) -> str:
        self._count += 1
        return f"{self._prefixes[0]}{self._count}"

    def assign(self, expression: str) -> str:
        self.lines.append(f"{(name := self.variable())} = {expression}")
        return name

    def function(self, parameters: Iterable[str], lines: Iterable[str], /, **more: object) -> Callable[..., Any]:
        names: dict[str, Any] = self.names | more
        exec(f"def call({', '.join(parameters)}):\n    " + "\n    ".join(lines), names)
        return names.pop("call")


def as_tuple(parts: Iterable[str]) -> str:
    return "(" + "".join(f"{part}, " for part in parts) + ")"
