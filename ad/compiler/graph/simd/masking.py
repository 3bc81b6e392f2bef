"""Runs a map's body for several batch elements at once, as ISPC does. A mask holds the lanes that are active in a loop
or a branch."""

import functools
from collections.abc import Sequence

from flatgrad.ad.compiler.graph import chains
from flatgrad.ad.compiler.graph.rewriting import UnsuitedError
from flatgrad.ad.compiler.graph.simd.lanes import Lanes, has_lanes, only
from flatgrad.ad.core import Shape, shapes, state, type_of, zeros
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, select, stage
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import Thunk, branch, run_cond
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, TapeDType, counter, run_loop, settled
from flatgrad.ad.primitives.control.tapes import empty
from flatgrad.ad.primitives.effects import MAX_CHECK_VALUES, ErrorMaker, check, is_anonymous
from flatgrad.ad.primitives.elementwise import TABLE, where
from flatgrad.ad.primitives.indexing import scatter
from flatgrad.ad.primitives.reductions import reduce_max, reduce_min

Mask = Value | None  # None is every lane
_AND, _OR, _NOT, _LESS = (TABLE[name] for name in ("bitwise_and", "bitwise_or", "invert", "less"))
WIDEST = 256  # size of a per-element array that fills the vectors by itself
_PATIENCE = 2**22
_SELECTED = 8  # elements up to which choosing between a whole old and new array is cheaper than masking its writes


def _both(mask: Mask, condition: Value) -> Value:
    return condition if mask is None else _AND(mask, condition)


def _any(mask: Value) -> Value:
    return reduce_max(mask, axes=tuple(range(mask.ndim)))


def _require_small(selected: Sequence[Var]) -> None:
    """A select goes through both arrays whole, where the code as written may only have handed one on."""
    if any(type_of(var).size > WIDEST for var in selected):
        raise UnsuitedError


def _numbered(error: ErrorMaker, own_axes: int, batch_index: Shape, *values: int) -> BaseException:
    """The error for the right batch element. The map's index now counts groups, so the element's own comes as the last
    value."""
    at = len(batch_index) - own_axes - 1
    return error((*batch_index[:at], values[-1], *batch_index[at + 1 :]), *values[:-1])


class MaskedInterpreter:
    """``numbers`` holds the batch index of each lane, or a single index to run without lanes. The values in ``totals``
    have no lanes, since only their sum over the batch is needed. Lanes outside ``is_real``
    repeat the last batch element: they run like it, but add nothing to the totals.

    A lane that has left a loop waits for the others, so a loop that never ends would hide an earlier lane's failure.
    After ``_PATIENCE`` iterations it therefore fails the check ``guard``, which has jit keep the loop's order.
    """

    def __init__(self, numbers: Value, totals: chains.Links, is_real: Mask, guard: Node | None) -> None:
        self.is_real, self.guard = is_real, guard
        self.numbers, self.totals, self.lanes = numbers, totals, Lanes(numbers.shape[0] if numbers.shape else 0)
        self.kept: chains.Links = {}  # results that must equal their operand in the inactive lanes

    def run(self, graph: Graph, args: Values, mask: Mask) -> list[Value]:
        """Run a graph under ``mask``, which must have at least one active lane."""
        values, outer = dict(zip(graph.inputs, args, strict=True)), state.line
        try:
            for node in graph.nodes:
                operands = node.operands(values)
                if not node.graphs and node.outputs and node.outputs[0] in self.totals and self.lanes.width:
                    values[node.outputs[0]] = self._add(graph, node, operands, values, mask)
                else:
                    values.update(zip(node.outputs, self._node(node, operands, mask), strict=True))
        finally:
            state.line = outer
        return [values[atom] if type(atom) is Var else atom for atom in graph.outputs]

    def _node(self, node: Node, args: Values, mask: Mask) -> Sequence[Value]:
        is_marked = any(out in self.totals or out in self.kept for out in node.outputs) and self.lanes.width
        if not (is_marked or node.has_effect or any(map(has_lanes, args, node.inputs))):
            results = node.primitive(*args, **node.params)
            return results if node.primitive.multiple else [results]
        if node.primitive is check:
            return self._check(node, args, mask)
        if node.primitive is branch:
            return self._branch(node, args, mask)
        if node.primitive.name == "loop":
            return self._loop(node, args, mask)
        if node.graphs or node.has_effect:
            raise UnsuitedError
        return [self.lanes.write(node, args, mask)] if is_marked else self.lanes.apply(node, args)

    def _add(self, graph: Graph, node: Node, args: Values, values: dict[Var, Value], mask: Mask) -> Value:
        position = self.totals[node.outputs[0]]
        mask = mask if self.is_real is None else _both(mask, self.is_real)
        if node.primitive is shapes.reshape:
            return node.primitive(*args, **node.params)
        if node.primitive is scatter and any(map(has_lanes, args[2:], node.inputs[2:])):
            return self.lanes.add_scattered(node, args, mask)
        term = self.lanes.summed(graph, node.inputs[1 - position], values, mask)
        return node.primitive(args[position], term, *args[2:], **node.params)

    def _check(self, node: Node, args: Values, mask: Mask) -> list[Value]:
        if is_anonymous(node.params):
            is_uniform = not has_lanes(args[0], node.inputs[0])  # some lane is active, so it needs no mask
            return check(args[0] if mask is None or is_uniform else _OR(args[0], _NOT(mask)), **node.params)
        if len(args) > MAX_CHECK_VALUES:
            raise UnsuitedError
        error = functools.partial(_numbered, node.params["error"], node.params["batch_axes"])
        params, numbers = {**node.params, "error": error}, self.numbers
        if not any(map(has_lanes, args, node.inputs)):
            running = numbers if mask is None else where(mask, numbers, counter(2**62))
            first = reduce_min(running, axes=(0,)) if numbers.shape else numbers
            return check(*args, broadcasted(first, args[0].shape), **params)
        ok, *values = map(self.lanes.widened, args, node.inputs)
        failed = _both(mask, _NOT(ok))
        return run_cond(
            _any(failed), lambda: check(_NOT(failed), *values, broadcasted(numbers, ok.shape), **params), list
        )

    def _keeps(self, graph: Graph, output: Atom, source: int) -> bool:
        """Whether masked writes will leave this output as that input in the lanes that are not running."""
        links: chains.Links = {}
        is_large = type_of(output).size > _SELECTED or output is graph.inputs[source]
        if found := is_large and chains.written_into(graph, output, links) == source:
            self.kept.update(links)
        return found

    def _loop(self, node: Node, args: Values, mask: Mask) -> list[Value]:
        (graph,), sizes, reverse = node.graphs, node.params["sizes"], node.params["reverse"]
        p, atoms = sizes.operands(args), sizes.operands(node.inputs)
        _, outs, _ = sizes.results(node.outputs)
        _, ends, saved = sizes.results(graph.outputs)
        is_total = [out in self.totals for out in outs]
        is_kept = [out in self.kept and mask is not None for out in outs]
        flags = sizes.operands(list(map(has_lanes, args, node.inputs)))
        wide = [flag or kept for flag, kept in zip(flags.carry, is_kept, strict=True)]
        go_differs, wide, _ = settled(graph, sizes, flags._replace(carry=wide), False)
        diverges = go_differs or flags.limit or flags.go
        wide = [(flag or diverges) and not total for flag, total in zip(wide, is_total, strict=True)]
        is_chosen = [
            flag and (diverges or kept) and not self._keeps(graph, end, sizes.constants + 1 + k)
            for k, (flag, kept, end) in enumerate(zip(wide, is_kept, ends, strict=True))
        ]

        _require_small(select(outs, is_chosen))

        def fitted(values: Values, like: Sequence[Atom]) -> list[Value]:
            if any(has_lanes(v, atom) and not flag for v, atom, flag in zip(values, like, wide, strict=True)):
                raise UnsuitedError
            return [
                self.lanes.widened(v, atom) if flag else v for v, atom, flag in zip(values, like, wide, strict=True)
            ]

        def iteration(i: Value, carry: Values, x: Values, running: Mask) -> Iteration:
            if self.guard and running is not None and node.params["most"] is None and type(graph.outputs[0]) is Var:
                check(_LESS(i, counter(_PATIENCE)), **self.guard.params | {"batch_axes": 0})
            go, new, y = sizes.results(self.run(graph, [*p.constants, i, *carry, *x], running))
            if has_lanes(go, graph.outputs[0]) and not diverges:
                raise UnsuitedError
            new = [
                where(running, value, old) if chosen and running is not None else value
                for value, old, chosen in zip(fitted(new, ends), carry, is_chosen, strict=True)
            ]
            return go, new, [self._saved(value, atom, running) for value, atom in zip(y, saved, strict=True)]

        options = {"reverse": reverse, "most": node.params["most"]}
        start = fitted(p.carry, atoms.carry)
        if not diverges:
            return run_loop(functools.partial(iteration, running=mask), p.limit, start, p.xs, p.go, **options).flat()

        limit = self.lanes.widened(p.limit, atoms.limit)
        alive = _both(mask, _AND(p.go, _LESS(counter(0), limit)))

        def masked(i: Value, carry: Values, x: Values) -> Iteration:
            *own, alive, iterations = carry
            running = _AND(alive, _LESS(i, limit)) if reverse else alive
            go, new, y = iteration(i, own, x, running)
            alive = alive if reverse else _AND(_AND(alive, go), _LESS(TABLE["add"](i, counter(1)), limit))
            iterations = where(running, TABLE["add"](iterations, counter(1)), iterations)
            return TRUE if reverse else _any(alive), [*new, alive, iterations], y

        longest = reduce_max(only(alive, limit), axes=(0,))
        _, (*carry, _, iterations), ys = run_loop(
            masked, longest, [*start, alive, zeros(type_of(limit))], p.xs, **options
        )
        return [iterations, *carry, *ys]

    def _saved(self, value: Value, atom: Atom, mask: Mask) -> Value:
        """The residual with zeros in the inactive lanes, which is what those would read past the end of their own
        tapes."""
        is_number = not is_tape(atom) and atom.dtype.kind in "fc"
        return only(mask, self.lanes.widened(value, atom)) if is_number and mask is not None else value

    def _branch(self, node: Node, args: Values, mask: Mask) -> list[Value]:
        pred, *operands = args
        if has_lanes(pred, node.inputs[0]):
            return self._both_sides(node, operands, _both(mask, pred), _both(mask, _NOT(pred)))
        sides = [stage(functools.partial(self.run, graph, operands, mask), []) for graph in node.graphs]
        types = [
            type_of(a if has_lanes(a, out) else b)
            for a, b, out in zip(*(side.graph.outputs for side in sides), node.outputs, strict=True)
        ]

        def unified(side: int) -> list[Value]:
            graph = node.graphs[side]
            return [
                value
                if type_of(value) == of
                else zeros(of)
                if _is_empty(graph, atom)
                else self.lanes.widened(value, atom)
                for value, of, atom in zip(sides[side](), types, graph.outputs, strict=True)
            ]

        return run_cond(pred, lambda: unified(0), lambda: unified(1))

    def _both_sides(self, node: Node, operands: list[Value], *masks: Value) -> list[Value]:
        """Run both sides of a divergent branch. The second continues with the totals and write-only arrays of the
        first."""
        passed: dict[int, int] = {}
        for position, out in enumerate(node.outputs):
            links: chains.Links = {}
            is_worth = out in self.kept or type_of(out).size > _SELECTED
            if out in self.totals:
                passed[position] = self.totals[out] - 1
            elif (
                is_worth
                and (source := chains.overwritten_by(node, position, links))
                and source - 1 not in passed.values()
            ):
                self.kept.update(links)
                passed[position] = source - 1
                operands[source - 1] = self.lanes.widened(operands[source - 1], out)
            elif out in self.kept:
                raise UnsuitedError
        (first, its_mask), (second, mask) = sorted(zip(node.graphs, masks, strict=True), key=lambda x: len(x[0].nodes))
        earlier = self._unless_idle(first, its_mask, lambda: self.run(first, operands, its_mask), operands, passed, {})
        for position, source in passed.items():
            operands[source] = earlier[position]
        chosen = [k for k, out in enumerate(node.outputs) if k not in passed and not is_tape(out)]
        _require_small([node.outputs[k] for k in chosen])
        kept = {k: self.lanes.widened(earlier[k], node.outputs[k]) for k in chosen}

        def joining() -> list[Value]:
            own = enumerate(self.run(second, operands, mask))
            return [where(mask, self.lanes.aligned(x, node.outputs[k]), kept[k]) if k in kept else x for k, x in own]

        results = self._unless_idle(second, mask, joining, operands, passed, kept)
        for k, out in enumerate(node.outputs):
            if is_tape(out):
                is_empty = [_is_empty(graph, graph.outputs[k]) for graph in (first, second)]
                graph, results[k] = (second, results[k]) if is_empty[0] else (first, earlier[k])
                is_made_here = graph.outputs[k] in graph.makers
                if not (any(is_empty) and is_made_here and (has_lanes(results[k], out) or out.dtype.kind not in "fc")):
                    raise UnsuitedError
        return results

    def _unless_idle(
        self, graph: Graph, mask: Value, run: Thunk, operands: Values, passed: dict[int, int], kept: dict[int, Value]
    ) -> list[Value]:
        """Run a side unless no lane takes it. A skipped side yields the ``passed`` operands, the ``kept`` values, and
        else zeros."""
        if all(node.primitive.total for node in graph.nodes) and len(graph.nodes) < 8:
            return list(run())
        side, known = stage(run, []), {**kept, **{k: operands[source] for k, source in passed.items()}}
        outputs = list(enumerate(side.graph.outputs))
        return run_cond(_any(mask), side, lambda: [known[k] if k in known else zeros(type_of(a)) for k, a in outputs])


def is_tape(atom: Atom) -> bool:
    return isinstance(atom.dtype, TapeDType)


def _is_empty(graph: Graph, atom: Atom) -> bool:
    return atom in graph.makers and graph.makers[atom].primitive is empty
