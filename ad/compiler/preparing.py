"""The passes from graph to graph, in order."""

from flatgrad.ad.compiler.members.groups import has_maps, regrouped
from flatgrad.ad.compiler.simplify import inlined, simplify
from flatgrad.ad.core import untraced
from flatgrad.ad.core.graph import Closure


def prepared(closure: Closure, gpu: bool = False) -> Closure:
    if has_maps(closure.graph):
        with untraced():
            closure = regrouped(Closure(inlined(closure.graph), closure.captured), gpu)
    return Closure(simplify(closure.graph, gpu), closure.captured)
