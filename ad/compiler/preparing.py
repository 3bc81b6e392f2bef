"""The passes from graph to graph, in order."""

from flatgrad.ad.compiler.members.blocks import by_blocks, has_large_rows
from flatgrad.ad.compiler.members.groups import has_maps, regrouped
from flatgrad.ad.compiler.simplify import inlined, simplify
from flatgrad.ad.core import untraced
from flatgrad.ad.core.graph import Closure


def prepared(closure: Closure, gpu: bool = False) -> Closure:
    wants_groups, wants_blocks = has_maps(closure.graph), not gpu and has_large_rows(closure.graph)
    if wants_groups or wants_blocks:
        with untraced():
            closure = Closure(inlined(closure.graph), closure.captured)
            closure = regrouped(closure, gpu) if wants_groups else closure
            closure = by_blocks(closure) if wants_blocks else closure
    return Closure(simplify(closure.graph, gpu), closure.captured)
