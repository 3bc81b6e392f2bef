"""Type narrowing: on each side of ``if x is y``, a tagged union keeps only the options that lead there."""

import functools
import operator
from collections.abc import Iterable

import numpy as np

from flatgrad.ad.core.types import Value
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.standins import TaggedUnion


def test_of(union: TaggedUnion, answers: Iterable[bool]) -> Value:
    """A traced condition on the union's tag, given its answer for each option."""
    true = frozenset(number for number, answer in enumerate(answers) if answer)
    condition = functools.reduce(operator.or_, [np.equal(union.index, number) for number in true])
    _note(condition, (union.index, true, True))
    return condition


def _note(condition: Value, test: tuple[Value, frozenset[int], bool]) -> None:
    if (var := getattr(condition, "variable", None)) is not None:
        local.now.tests[var] = test


def negated(condition: Value) -> Value:
    opposite = ~condition
    if test := local.now.tests.get(getattr(condition, "variable", None)):
        _note(opposite, (test[0], test[1], not test[2]))
    return opposite


def possible(union: TaggedUnion) -> list[tuple[int, object]]:
    """The options, with their indices, that the enclosing branches have not ruled out."""
    every = options = list(enumerate(union.options))
    for region in local.now.regions:
        test = local.now.tests.get(getattr(region.condition, "variable", None))
        if test and test[0] is union.index:
            options = [pair for pair in options if (pair[0] in test[1]) == (test[2] == region.is_true)]
    return options or every
