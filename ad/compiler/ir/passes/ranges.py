"""Range analysis: integers as affine forms, and the bounds on their values."""

import math
from typing import NamedTuple

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Expr, Scalar

_DEEPEST = 12  # substitutions


class IndexForm(NamedTuple):
    terms: frozenset[tuple[Scalar, int]] = frozenset()
    offset: int = 0

    def plus(self, other: "IndexForm", factor: int = 1) -> "IndexForm":
        sums = dict(self.terms)
        for name, own in other.terms:
            sums[name] = sums.get(name, 0) + factor * own
        return IndexForm(frozenset(term for term in sums.items() if term[1]), self.offset + factor * other.offset)

    def times(self, factor: int) -> "IndexForm":
        return IndexForm().plus(self, factor)

    def shifted(self, by: int) -> "IndexForm":
        return IndexForm(self.terms, self.offset + by)

    def factor(self, name: Scalar) -> int:
        return dict(self.terms).get(name, 0)

    def replaced(self, name: Scalar, by: "IndexForm") -> "IndexForm":
        return self.plus(IndexForm(frozenset({(name, 1)})), -self.factor(name)).plus(by, self.factor(name))


class Ranges:
    """What is known of the fixed integer names that have been met."""

    def __init__(self) -> None:
        self.values: dict[Scalar, Expr] = {}
        self.forms: dict[Scalar, IndexForm] = {}
        self.order: dict[Scalar, int] = {}
        self.tops: dict[Scalar, list[IndexForm]] = {}  # upper bounds, in terms of earlier names
        self.bottoms: dict[Scalar, list[IndexForm]] = {}
        self.assumed: dict[frozenset[tuple[Scalar, int]], int] = {}  # upper bounds of sums

    def form(self, expr: Expr) -> IndexForm | None:
        if expr.dtype != ir.INT:
            return None
        match expr:
            case ir.Const():
                return IndexForm(offset=ir.known(expr) or 0)
            case Scalar(mutable=False):
                return self.forms.get(expr) or IndexForm(frozenset({(expr, 1)}))
            case ir.Affine(terms, offset):
                return self._sum([*terms], offset)
            case ir.Apply(operator, args) if operator.name in ("add", "subtract", "negative"):
                signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}[operator.name]
                return self._sum(list(zip(args, signs, strict=True)), 0)
            case ir.Apply(operator, (a, b)) if operator.name == "multiply":
                factor, other = (ir.known(a), b) if ir.known(a) is not None else (ir.known(b), a)
                return self._sum([(other, factor)], 0) if factor is not None and abs(factor) < 2**24 else None
        return None

    def _sum(self, terms: list[tuple[Expr, int]], offset: int) -> IndexForm | None:
        total = IndexForm(offset=offset)
        for term, factor in terms:
            if (form := self.form(term)) is None:
                return None
            total = total.plus(form, factor)
        return total if len(total.terms) < 8 and abs(total.offset) < 2**48 else None

    def expression(self, form: IndexForm) -> Expr:
        return ir.affine(*sorted(form.terms, key=lambda term: self.order.get(term[0], -1)), offset=form.offset)

    def _forms(self, *exprs: Expr) -> list[IndexForm]:
        return [form for form in map(self.form, exprs) if form is not None]

    def define(self, name: Scalar, value: Expr) -> None:
        self.values[name], self.order[name] = value, len(self.order)
        self.forms.pop(name, None), self.tops.pop(name, None), self.bottoms.pop(name, None)
        if name.dtype != ir.INT:
            return
        if (form := self.form(value)) is not None:
            self.forms[name] = form
            return
        match value:
            case ir.Apply(operator, args) if operator.name in ("minimum", "maximum"):
                near, far, way = (
                    (self.tops, self.bottoms, -1) if operator.name == "minimum" else (self.bottoms, self.tops, 1)
                )
                near[name] = forms = self._forms(*args)
                end = max((self.highest(form.times(way)) for form in forms), default=math.inf)
                far[name] = [IndexForm(offset=way * int(end))] if len(forms) == 2 and end < math.inf else []
            case ir.Apply(operator, (_, divisor)) if operator.name == "remainder" and (ir.known(divisor) or 0) > 0:
                self.bottoms[name], self.tops[name] = [IndexForm()], [IndexForm(offset=(ir.known(divisor) or 0) - 1)]

    def enter(self, loop: ir.For) -> None:
        """A loop that runs at all has a positive length, so a length of ``max(n, 0)`` is n."""
        stops = [loop.stop]
        match self.values.get(loop.stop) if isinstance(loop.stop, Scalar) else None:
            case ir.Apply(operator, (length, zero)) if operator.name == "maximum" and ir.known(zero) == 0:
                stops = [length] if ir.known(loop.start) == 0 else stops
        self.order[loop.counter] = len(self.order)
        self.bottoms[loop.counter] = self._forms(loop.start)
        most = [IndexForm(offset=loop.most - 1)] if loop.most is not None and ir.known(loop.start) == 0 else []
        self.tops[loop.counter] = [form.shifted(-1) for form in self._forms(*stops)] + most

    def highest(self, form: IndexForm, depth: int = 0) -> float:
        """An upper bound. The latest name is replaced by its bound first, so that earlier names may cancel."""
        if not form.terms:
            return form.offset
        if form.terms in self.assumed:
            return self.assumed[form.terms] + form.offset
        name, factor = max(form.terms, key=lambda term: self.order.get(term[0], -1))
        bounds = (self.tops if factor > 0 else self.bottoms).get(name, ()) if depth < _DEEPEST else ()
        step = max(len(bounds), 1)  # a choice of bounds halves the depth, which keeps the search small
        return min((self.highest(form.replaced(name, bound), depth + step) for bound in bounds), default=math.inf)

    def gap(self, a: Expr, b: Expr) -> tuple[float, float]:
        """The least and the greatest value of ``a - b``. It is unbounded unless each of them is bounded, as
        arithmetic wraps around."""
        first, second = self.form(a), self.form(b)
        if first is None or second is None:
            return -math.inf, math.inf
        ends = [self.highest(form.times(way)) for form in (first, second) for way in (1, -1)]
        if max(ends) > 2**62:
            return -math.inf, math.inf
        gap = first.plus(second, -1)
        return -self.highest(gap.times(-1)), self.highest(gap)
