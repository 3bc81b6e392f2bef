"""Finding the form of an object, and one form that holds two others."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from flatgrad.ad.core import Tracer, tree, type_of
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.tracing import Lost
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import bound, has_bound, is_traced
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.forms import Composite, Form, Gone, Leaf, Listed, Options, Ragged, Raw, Same
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.regions import Region
from flatgrad.ad.python.memory.session import is_older
from flatgrad.ad.python.memory.slots import ANYTHING, ArrayContents, Items, Location
from flatgrad.ad.python.memory.standins import Choice, Spoiled, rows_of
from flatgrad.ad.python.memory.views import is_plain, owner_of

_DEEPEST, _MOST_OPTIONS = 8, 16
_OUTLIVED = "uses a value from a function that has ended; return it from there instead of storing it"


def comes_apart(cls: type) -> bool:
    if tree.kind_of(cls) or cls is SimpleNamespace:
        return cls is not type(None)
    is_plain = all(not is_library(base.__module__) or base.__module__ in ("abc", "typing") for base in cls.__mro__[:-1])
    return is_plain and cls is not object and not any(vars(base).get("__slots__") for base in cls.__mro__)


def _why_lost(value: object) -> str | None:
    if not isinstance(value, Tracer) or value.owner.alive:
        return None
    return value.owner.epitaph if type(value) is Lost else _OUTLIVED


def opened(value: object, inner: Callable[[object], Form]) -> Form | None:
    """The form of all objects like this one, with ``inner`` for its parts."""
    if type(value) is Spoiled:
        return Gone(value.reason)
    if type(value) is Choice:
        return join_all([Options(()), *map(inner, value.options)])
    if type(value) is RunTimeArray:
        if not all(map(has_bound, value.lengths)):
            return Gone("uses an array of unbounded length that a traced branch or a compiled loop has made")
        return Ragged(tuple(map(bound, value.lengths)), tuple(map(is_traced, value.lengths)), value.dtype)
    if is_numeric(value):
        array = read(value) if is_plain(value) and is_awake(value) else value
        reason = _why_lost(array.storage.value) if type(array) is TracedArray else None
        return Gone(reason) if reason else Leaf.of(value)
    if type(value) is list and (rows := rows_of(value)):
        if reason := _why_lost(rows.guard.value):
            return Gone(reason)
        prefix, length = tuple(map(Same, rows.prefix)), None if is_traced(rows.count) else int(rows.count)
        return Listed(rows.item, rows.capacity, prefix, rows.least, rows.most, length, rows.start is not None)
    if not comes_apart(type(value)):
        return None
    parts, meta = Composite.kind_of(type(value)).flatten(value)
    return Composite(type(value), meta, tuple(map(inner, parts)))


def general(value: object, depth: int = 0) -> Form:
    """The form in which every number of an object is a value."""
    form = opened(value, lambda part: general(part, depth + 1)) if depth < _DEEPEST else None
    return form or Same(value)


def _is_inner(value: Any, region: Region, depth: int = 0) -> bool:
    """Whether an object cannot be kept as it is once the region has ended."""
    kind = type(value)
    if kind is TracedArray:
        return bool(value.steps and not depth) or region.holds(value.storage)
    if is_plain(value):
        return not is_older(owner_of(value), region.level)
    if kind in (Choice, Spoiled, RunTimeArray):
        return not depth or kind is not Spoiled
    if not comes_apart(kind) or depth > 3:
        return False
    if issubclass(kind, tuple) and not depth:
        return True
    if not is_older(value, region.level):
        return True
    if any(slot.owner is value for slot, _ in region.journal.values()) or rows_of(value):
        return False
    return any(_is_inner(part, region, depth + 1) for part in Composite.kind_of(kind).flatten(value)[0])


def describe(value: object, region: Region, depth: int = 0) -> Form:
    """The form of what a region leaves behind."""
    if depth < _DEEPEST and _is_inner(value, region):
        return opened(value, lambda part: describe(part, region, depth + 1)) or Same(value)
    return Same(value)


def form_in(slot: Location, value: Any, before: object, region: Region) -> Form | None:
    """The form of what a slot holds, which held ``before`` when the region began."""
    if value is ANYTHING:
        return None
    if type(slot) is ArrayContents:
        reason = _why_lost(value)
        return Raw(type_of(value), reason is not None, reason or "")
    if type(slot) is Items:
        kept = {id(item) for item in before}  # type: ignore[attr-defined]
        if len(value) == 1 and type(value[0]) is Spoiled:
            return Gone(value[0].reason)
        return opened(value, lambda item: Same(item) if id(item) in kept else describe(item, region, 1))
    return Same(value) if value is before and not isinstance(value, Choice | Spoiled) else describe(value, region)


def _loosened(form: Form) -> Form:
    """A form whose numbers are all values."""
    if type(form) is Same:
        return general(form.value)
    if type(form) is Composite:
        return dataclasses.replace(form, parts=tuple(map(_loosened, form.parts)))
    return form


def evened(form: Composite) -> Composite:
    """A form in which all the items of a list are alike, if they can be."""
    item = join_all(list(map(_loosened, form.parts))) if form.cls is list else None
    return dataclasses.replace(form, parts=(item,) * len(form.parts)) if item and is_uniform(item) else form


def _as_listed(form: Form, like: Form) -> Listed | None:
    if type(form) is not Composite or form.cls is not list:
        return form if type(form) is Listed else None
    others = [like.item] if type(like) is Listed else list(map(_loosened, like.parts))  # type: ignore[attr-defined]
    item = functools.reduce(join, dict.fromkeys([*map(_loosened, form.parts), *others]))
    prefix = tuple(form.parts[: next((k for k, p in enumerate(form.parts) if type(p) is not Same), None)])
    count = len(form.parts)
    return Listed(item, count, prefix, count, count, count) if is_uniform(item) else None  # type: ignore[arg-type]


def is_uniform(form: Form) -> bool:
    """Whether objects of this form can be stacked."""
    return all(map(is_uniform, form.parts)) if type(form) is Composite else type(form) in (Leaf, Same)


def _lists(a: Form, b: Form) -> Form | None:
    first, second = _as_listed(a, b), _as_listed(b, a)
    if first is None or second is None or not is_uniform(item := join(first.item, second.item)):
        return None
    pairs = list(zip(first.prefix, second.prefix, strict=False))
    prefix = first.prefix[: next((k for k, (x, y) in enumerate(pairs) if x != y), len(pairs))]
    capacity = max(first.capacity, second.capacity)
    least, most = min(first.least, second.least), max(first.most, second.most)
    length = first.length if first.length == second.length else None
    return Listed(item, capacity, prefix, least, most, length, first.is_ring or second.is_ring)


def as_ragged(form: Form) -> Ragged | None:
    if type(form) is Leaf and not form.is_scalar:
        return Ragged(form.type.shape, (False,) * len(form.type.shape), form.type.dtype)
    return form if type(form) is Ragged else None


def widened(a: Ragged | None, b: Ragged | None) -> Ragged | None:
    """One form for two arrays, in which an axis has a run-time length if their sizes differ there."""
    if a is None or b is None or (a.dtype, len(a.sizes)) != (b.dtype, len(b.sizes)):
        return None
    moves = tuple(x or y or m != n for x, y, m, n in zip(a.moves, b.moves, a.sizes, b.sizes, strict=True))
    return Ragged(tuple(map(max, a.sizes, b.sizes)), moves, a.dtype)


def _raggeds(a: Ragged | None, b: Ragged | None) -> Ragged | None:
    """The same, unless that takes a new axis of run-time length."""
    if a is None or b is None or (both := widened(a, b)) is None:
        return None
    return both if both.moves == tuple(x or y for x, y in zip(a.moves, b.moves, strict=True)) else None


def _is_list(form: Form) -> bool:
    return type(form) is Listed or (type(form) is Composite and form.cls is list)


def _merged(a: Form, b: Form) -> Form | None:
    """One form for two that are not Options, if they have one."""
    if a == b and not _is_list(a):
        return a
    both_kept = type(a) is Same and type(b) is Same
    a, b = ((opened(form.value, Same) or form) if type(form) is Same else form for form in (a, b))
    if type(a) is Gone or type(b) is Gone:
        return a if type(a) is Gone else b
    if type(a) is Raw and type(b) is Raw:
        return a if a.is_lost else b
    if type(a) is Leaf and type(b) is Leaf:
        return a.join(b)
    if type(a) is Composite and type(b) is Composite:
        if both_kept and a.is_mutable:
            return None  # a choice between the objects themselves keeps their identity
        if (a.cls, len(a.parts)) == (b.cls, len(b.parts)) and a.meta == b.meta:
            return Composite(a.cls, a.meta, tuple(map(join, a.parts, b.parts)))
    if _is_list(a) and _is_list(b):
        return _lists(a, b)
    return _raggeds(as_ragged(a), as_ragged(b))


def _options(form: Form) -> Sequence[Form]:
    if type(form) is Same and type(form.value) is Choice:
        return [Same(option) for option in form.value.options]
    return form.forms if type(form) is Options else [form]


def join(a: Form, b: Form) -> Form:
    if a == b and type(a) is Same:
        return a
    forms = list(_options(a))
    for new in _options(b):
        for k, old in enumerate(forms):
            if (merged := _merged(old, new)) is not None:
                forms[k] = merged
                break
        else:
            forms.append(new)
    if gone := [form for form in forms if type(form) is Gone]:
        return gone[0]
    if len(forms) > _MOST_OPTIONS:
        return Gone("uses a value that takes too many types or shapes, depending on traced conditions")
    is_choice = any(type(form) is Options or type(getattr(form, "value", None)) is Choice for form in (a, b))
    return Options(tuple(forms)) if len(forms) > 1 or is_choice else forms[0]


def join_all(forms: Sequence[Form | None]) -> Form | None:
    present = [form for form in forms if form is not None]
    return functools.reduce(join, present) if present else None


def any_part(form: Form | None, test: Callable[[Form], bool]) -> bool:
    parts = getattr(form, "parts", None) or getattr(form, "forms", ())
    return form is not None and (test(form) or any(any_part(part, test) for part in parts))


def is_lossy(form: Form) -> bool:
    """Whether what is built from it cannot answer everything that Python's own object would."""

    def loses(part: Form) -> bool:
        return len(part.types) > 1 if type(part) is Leaf else type(part) not in (Same, Raw)

    return any_part(form, loses)
