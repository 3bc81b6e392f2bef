"""Choosing the leaves of a tree by name.

A pattern is a path such as ``blocks[0].mlp``, in which ``*`` stands for any characters, dots too, and ``?`` for one.
It matches that leaf, or every leaf below that node. Brackets are those of a path, and no class of characters.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")


@functools.lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".") + r"(?:[.\[]|$)")


def matches(pattern: str, path: str) -> bool:
    """``*.bias`` also matches a ``bias`` at the root, so that it means every one."""
    return bool(_compiled(pattern).match(path) or (pattern.startswith("*.") and matches(pattern[2:], path)))


def is_pattern_list(x: object) -> TypeGuard[str | Collection[str]]:
    """Whether this is one pattern, or a collection of them."""
    is_collection = isinstance(x, list | tuple | set | frozenset)
    return isinstance(x, str) or (is_collection and all(isinstance(item, str) for item in x))  # type: ignore[attr-defined]


def chosen(patterns: str | Collection[str], paths: Sequence[str], what: str) -> set[str]:
    """The paths that any pattern matches. One that matches none is most likely a slip, and so an error."""
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (own := [path for path in paths if matches(pattern, path)]):
            raise ValueError(f"{what}: no parameter is named {pattern!r}; there are {list(paths)}")
        found.update(own)
    return found


def is_table(x: object, params: Any) -> TypeGuard[dict[str, Any]]:
    """Whether this is a dict keyed by patterns, as opposed to a tree with the parameters' own keys."""
    if not isinstance(x, dict) or not is_pattern_list(list(x)):
        return False
    own = set(params.keys()) if hasattr(params, "keys") else set()
    return any(set(name) & set("*?.[") for name in x.keys() - own)


def looked_up(table: Mapping[str, T], paths: Sequence[str], what: str) -> dict[str, T | None]:
    """For each path, the value of the first pattern that matches it, or None."""
    chosen(list(table), paths, what)
    return {path: next((value for pattern, value in table.items() if matches(pattern, path)), None) for path in paths}
