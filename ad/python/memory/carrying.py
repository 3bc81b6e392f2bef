"""Carries slots through a graph: flattens their contents before a branch or a loop, and rebuilds them after it."""

from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType

from flatgrad.ad.python.memory.abstract import AbstractType, BuildInputs, Flattened, holds_rows
from flatgrad.ad.python.memory.regions import is_outside
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import UNBOUND, ArrayContents, Attribute, Box, Entry, Items, Location, Variable
from flatgrad.ad.python.memory.standins import TaggedUnion, rows_of
from flatgrad.ad.python.rewriting import Ending, Site


def variables(site: Site, *blocks: Callable[..., object]) -> list[Variable]:
    """The running function's variables that these blocks assign."""
    cells: dict[str, CellType] = {}
    for block in blocks:
        assert isinstance(block, FunctionType)
        cells.update(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
    return [Variable(cells[name], name) for name in sorted(site.assigned)]


def is_live(slot: Location, site: Site, kinds: Iterable[Ending]) -> bool:
    return any(slot.name in site.live.get(kind, ()) for kind in kinds)


def take(slots: Sequence[Location], avals: Sequence[AbstractType], contents: Sequence[object]) -> Flattened:
    out = Flattened()
    for slot, aval, held in zip(slots, avals, contents, strict=True):
        before = len(out.objects)
        aval.take(held, out)
        if type(slot) is Items and len(out.objects) > before:
            out.objects[-1] = []  # the list that was flattened is only a snapshot, so nothing aliases it
    return out


def keys_of(slot: Location) -> object:
    """The dict that holds this slot, if there is one."""
    return slot.namespace if type(slot) is Attribute else slot.owner if type(slot) is Entry else None


def lose_order(slot: Location) -> None:
    """Record that the keys of this slot's dict, or their order, now depend on traced conditions."""
    if (keys := keys_of(slot)) is not None:
        local.now.unordered[id(keys)] = keys


def install(slot: Location, aval: AbstractType, given: BuildInputs, is_own: bool) -> None:
    """Rebuild a slot's contents. The enclosing region journals the write, unless ``is_own`` says it is a local."""
    value = aval.build(given)
    if type(slot) is ArrayContents:
        slot.owner.unlock()
    elif not is_own and type(slot) is not Box and is_outside(slot.owner):
        local.now.regions[-1].note(slot)
    if type(value) is TaggedUnion and any(option is UNBOUND for option in value.options):
        lose_order(slot)
    slot.put(value)
    if type(slot) is Items and rows_of(value):
        del local.now.lists[id(value)]
        holds_rows(slot.owner)
