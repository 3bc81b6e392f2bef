"""The passes from graph to graph, in order."""

from flatgrad.ad.compiler.graph.columns import by_columns
from flatgrad.ad.compiler.graph.half import in_float32
from flatgrad.ad.compiler.graph.map_fusion import with_fused_maps
from flatgrad.ad.compiler.graph.simd.groups import has_maps, regrouped, with_selects
from flatgrad.ad.compiler.graph.simplify import inlined, simplify
from flatgrad.ad.compiler.graph.tiles import tiled
from flatgrad.ad.compiler.target import Target
from flatgrad.ad.core import untraced
from flatgrad.ad.core.graph import Closure


def prepared(closure: Closure, target: Target) -> Closure:
    gpu, closure = target.is_gpu, in_float32(closure)
    if gpu and not has_maps(closure.graph):
        return Closure(simplify(closure.graph, gpu), closure.captured)
    with untraced():
        closure = Closure(inlined(closure.graph), closure.captured)
        if not gpu:
            graph, captured = with_selects(closure)
            closure = tiled(Closure(with_fused_maps(graph), captured))
        closure = regrouped(closure, target) if has_maps(closure.graph) else closure
        if not gpu:
            closure = Closure(by_columns(closure.graph, closure.captured), closure.captured)
    return Closure(simplify(closure.graph, gpu), closure.captured)
