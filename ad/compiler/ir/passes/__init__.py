"""Passes from IR to IR, each in near-linear time. They serve the loops of scalars that plain Python gives."""

from collections.abc import Callable

from flatgrad.ad.compiler.ir import verifier
from flatgrad.ad.compiler.ir.nodes import Procedure
from flatgrad.ad.compiler.ir.passes.bounds import check_bounds_once
from flatgrad.ad.compiler.ir.passes.invariants import hoist_invariants
from flatgrad.ad.compiler.ir.passes.lanes import use_lanes
from flatgrad.ad.compiler.ir.passes.registers import keep_in_registers
from flatgrad.ad.compiler.ir.passes.unused import drop_unused

PASSES: list[Callable[[Procedure], Procedure]] = [
    keep_in_registers,
    hoist_invariants,
    check_bounds_once,
    drop_unused,
    use_lanes,
]


def run_passes(function: Procedure, has_lanes: bool = True) -> Procedure:
    for run in [lambda same: same, *(one for one in PASSES if has_lanes or one is not use_lanes)]:
        function = run(function)
        if verifier.ENABLED:
            verifier.verify(function)
    return function
