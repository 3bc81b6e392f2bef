"""Every registered function against NumPy and finite differences, under every transform, real and complex."""

import collections
import functools
import importlib
from pathlib import Path

import numpy as np
import pytest
from as_written import recorded
from oracles import assert_same, check_batched, check_derivatives, copied, with_gradient
from ways import compiles, falls_back, loops

import flatgrad as fg
from flatgrad import tree
from flatgrad.ad.core import dispatch
from flatgrad.ad.numpy import handle

ROWS_PER_COMPILATION = 24
MODULES = sorted(path.stem for path in Path(__file__).parent.glob("*_rows.py"))
ROWS = {module: importlib.import_module(f".{module}", __package__).ROWS for module in MODULES}


class Case:
    def __init__(self, row, kind, group):
        self.row, self.f, self.args, self.group = row, row.f, row.arguments(kind), group
        self.id = f"{group[0]}-{row.names[0]}-{kind}"

    @functools.cached_property
    def differentiable(self):
        return all(any(map(is_inexact, tree.leaves(x))) for x in (self.args, self.f(*copied(self.args))))

    @functools.cached_property
    def with_gradient(self):
        return with_gradient(self.f, self.args) if self.differentiable else lambda *args: (self.f(*args), None)


def is_inexact(x):
    return np.asarray(x).dtype.kind in "fc"


CASES = [
    Case(row, kind, (module, position // ROWS_PER_COMPILATION))
    for module, rows in ROWS.items()
    for position, row in enumerate(rows)
    for kind in row.kinds
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def traced_value(f, args):
    """The value of ``f`` with every argument traced, integers too where vmap can take them."""
    if any(map(is_inexact, args)):
        return fg.vjp(f, *args)[0]
    return tree.map(lambda y: y[0], fg.vmap(f)(*(np.stack([a]) for a in args)))


@pytest.mark.sampled
@each_case
def test_value_derivatives_and_vmap(case):
    assert_same(traced_value(case.f, case.args), case.f(*copied(case.args)))
    single = tuple(a.astype({"f": "f4", "c": "c8"}.get(a.dtype.kind, a.dtype)) for a in case.args)
    assert_same(traced_value(case.f, single), case.f(*copied(single)), rtol=1e-3)
    if case.differentiable:
        check_derivatives(case.f, case.args, case.row.order, case.row.rtol)
    if case.row.concrete:
        with pytest.raises(fg.TraceError):
            recorded(case.f)(*case.args)
        if case.row.names[0] in ("getitem", "nonzero"):  # a mask has a length to specialise on
            compiles(case.f, case.args)
        else:
            falls_back(case.f, *case.args, match="needs the numbers")
        (x,) = case.args
        loops(case.f, np.stack([x, 1.001 * x]), match="needs (the numbers|a fixed shape)")
    else:
        check_batched(case.f, case.args)


@pytest.mark.sampled
@pytest.mark.parametrize("group", sorted({case.group for case in CASES}), ids="{0[0]}-{0[1]}".format)
def test_compiled(group, monkeypatch):
    monkeypatch.setenv("FLATGRAD_CFLAGS", "-O1")  # these large programs then build in half the time
    cases = [case for case in CASES if case.group == group and not case.row.concrete]
    functions = [case.with_gradient for case in cases]
    together = fg.jit(lambda arguments: [f(*args) for f, args in zip(functions, arguments, strict=True)])
    for case, (value, gradient) in zip(cases, together([case.args for case in cases]), strict=True):
        try:
            assert_same(value, case.f(*copied(case.args)))
            assert_same(gradient, case.with_gradient(*copied(case.args))[1], rtol=1e-9, atol=1e-11)
        except AssertionError as error:
            error.add_note(f"in the row {case.id}")
            raise


def test_every_registered_name_has_a_row_that_reaches_it(monkeypatch):
    reached = collections.defaultdict(set)

    def spy(implementation, args, kwargs, invoke=dispatch.invoke):
        reached[case.row].add(implementation.name)
        return invoke(implementation, args, kwargs)

    for module in (dispatch, handle):
        monkeypatch.setattr(module, "invoke", spy)
    monkeypatch.delattr(handle.TracedArray, "_on_floats")  # the shorter way passes the spy by
    for case in CASES:
        if case.row not in reached:
            traced_value(fg.as_is(case.f), case.args)
    assert [name for rows in ROWS.values() for row in rows for name in row.names if name not in reached[row]] == []
    named = {name for row in reached for name in row.names}
    hooks = {"sparse operator", "sparse conversion", "labelled ufunc"}  # these lead to classes with their own tests
    hooks |= {"labelled and traced", "labelled numbers", "masked piece", "follow mixed", "refuse mixed"}
    absent = {name for name in ("matvec", "vecmat") if not hasattr(np, name)}  # until NumPy 2.2
    assert sorted({entry.name for entry in dispatch.REGISTRY.values()} - named - hooks - absent) == []
