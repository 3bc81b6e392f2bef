"""Rewrite api.md from the public names: ``python docs/list_api.py``."""

import dataclasses
import importlib
import inspect
import operator
import re
from pathlib import Path
from typing import Any

import flatgrad

PAGE = Path(__file__).with_name("api.md")
MODULES = ["flatgrad", *(f"flatgrad.{name}" for name in flatgrad._MODULES if name not in ("numpy", "scipy"))]
METHODS = {
    "ComponentArray": ["ComponentArray.labels", "ComponentArray.like", "ComponentArray.to_tree"],
    "custom_jvp": ["custom_jvp.defjvp"],
    "custom_vjp": ["custom_vjp.defvjp"],
    "Layer": ["Layer.init", "Layer.forward", "Layer.initial_state", "Layer.apply", "Layer.checked_input"],
}
HEAD = """# API reference

<!-- This page is written by list_api.py. -->

These names are the public interface; anything else, `flatgrad.ad` included, may change. `help(name)` gives the rest of
each description, and the members of classes. `flatgrad.numpy` has NumPy's own names; see [numpy.md](numpy.md).
"""


class Text(str):
    """A default that prints as a user would write it."""

    __repr__ = str.__str__


def default(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return Text(f"{type(value).__name__}()")
    return Text(getattr(value, "__name__", "...")) if callable(value) or hasattr(value, "init") else value


def signature(thing: Any) -> str:
    """The parameters without their annotations; nothing for an exception."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return ""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty else default(p.default))
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def summary(thing: Any) -> str:
    """The first sentence of the docstring, as Markdown for a table's cell."""
    paragraph = " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())
    sentence = re.split(r"(?<!\bal\.)(?<=\.) (?=[A-Z`])", paragraph)[0]
    return sentence.replace("``", "`").replace("|", r"\|")


def entries(module: Any) -> list[tuple[str, Any]]:
    names = [key for name in sorted(module.__all__, key=str.lower) for key in [name, *METHODS.get(name, ())]]
    return [(name, operator.attrgetter(name)(module)) for name in names]


def section(name: str) -> str:
    module = importlib.import_module(name)
    rows = "".join(f"| `{key}{signature(thing)}` | {summary(thing)} |\n" for key, thing in entries(module))
    return f"\n## {name}\n\n{summary(module)}\n\n| Name | What it is |\n|---|---|\n{rows}"


def current_page() -> str:
    return HEAD + "".join(map(section, MODULES))


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
