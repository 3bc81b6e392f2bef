"""np.einsum, as diagonals, sums and a sequence of matrix products."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import concrete
from flatgrad.ad.core.dispatch import ArrayMethods, implements
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Casting, DTypeLike, Value
from flatgrad.ad.numpy.functions.products import memory_order
from flatgrad.ad.numpy.functions.ufuncs import as_dtype
from flatgrad.ad.numpy.functions.views import diagonal_view
from flatgrad.ad.numpy.handle import TracedArray, unwrap, wrap
from flatgrad.ad.numpy.values import asvalue

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
Labels = list[int]  # letters by their place in _LETTERS; the axes of an ellipsis count back from -1


class Term(NamedTuple):
    array: Any
    labels: Labels

    def arranged(self, *groups: Labels) -> Value:
        """The array with one axis for each group of labels."""
        array = self.array.transpose([self.labels.index(label) for group in groups for label in group])
        return array.reshape([math.prod(self.lengths(group)) for group in groups])

    def lengths(self, labels: Labels) -> list[int]:
        return [self.array.shape[self.labels.index(label)] for label in labels]


def _invalid(cause: str) -> ValueError:
    return ValueError(f"{user_line()}: einsum {cause}")


def _sublist(text: str) -> list[int | EllipsisType]:
    symbols = text.replace("...", "*")
    if "*" in text or not set(symbols) <= {*_LETTERS, "*"}:
        raise _invalid(f"subscripts must be letters or '...', found {text!r}")
    return [... if symbol == "*" else _LETTERS.index(symbol) for symbol in symbols]


def _expanded(sublist: Sequence[int | EllipsisType], count: int) -> Labels:
    return [label for item in sublist for label in (range(-count, 0) if item is ... else [int(item)])]


def _parse(args: Sequence[Any]) -> tuple[list[Term], Labels]:
    """The operands with a label per axis, and the result's labels, from either way of calling einsum."""
    sublists: Sequence[Any]
    if isinstance(args[0], str):
        left, arrow, right = args[0].replace(" ", "").partition("->")
        arrays, sublists, output = args[1:], [*map(_sublist, left.split(","))], _sublist(right) if arrow else None
    else:
        arrays, sublists, output = args[: len(args) // 2 * 2 : 2], args[1::2], args[-1] if len(args) % 2 else None
    if len(arrays) != len(sublists):
        raise _invalid(f"has subscripts for {len(sublists)} operands, but was given {len(arrays)}")
    terms = []
    for array, sublist in zip(arrays, sublists, strict=True):
        array = array if isinstance(array, ArrayMethods) else asvalue(unwrap(array))
        terms.append(Term(array, _expanded(sublist, array.ndim - len(sublist) + 1)))
        if len(terms[-1].labels) != array.ndim:
            raise _invalid(f"has {len(sublist)} subscripts for operand {len(terms) - 1}, of shape {array.shape}")
    counts = Counter(label for term in terms for label in term.labels)
    unnamed = sum(label < 0 for label in counts)
    if output is None:
        output = [..., *sorted(label for label, count in counts.items() if count == 1 and label >= 0)]
    labels = _expanded(output, unnamed)
    if len(set(labels)) < len(labels) or not {*range(-unnamed, 0)} <= set(labels) <= set(counts):
        raise _invalid("needs each subscript of the result once, from the operands, and '...' if they have it")
    return terms, labels


def _without_repeats(term: Term) -> Term:
    array, labels = term
    for label in labels:
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if array.shape[first] != array.shape[second]:
                raise _invalid(f"takes a diagonal of axes of unequal length, in the shape {array.shape}")
            array = diagonal_view(array, 0, first, second, writable=True)
            labels = [*(other for i, other in enumerate(labels) if i not in (first, second)), label]
    return Term(array, labels)


def _in_memory_order(term: Term) -> Term:
    order = memory_order(term.array)
    return Term(term.array.transpose(order), [term.labels[axis] for axis in order]) if order != sorted(order) else term


def _without_broadcasts(terms: list[Term]) -> tuple[list[Term], dict[int, int]]:
    """Drop the axes of length 1 that only broadcast. Returns the new terms and the length of each label."""
    lengths: dict[int, int] = {}
    for array, labels in terms:
        for label, length in zip(labels, array.shape, strict=True):
            if length != 1 and lengths.get(label, 1) not in (1, length):
                raise _invalid(f"cannot broadcast the shapes {[term.array.shape for term in terms]}")
            lengths[label] = lengths.get(label, 1) if length == 1 else length
    kept = [[label for label in term.labels if term.lengths([label]) == [lengths[label]]] for term in terms]
    return [Term(t.array.reshape(t.lengths(own)), own) for t, own in zip(terms, kept, strict=True)], lengths


def _summed(term: Term, needed: set[int]) -> Term:
    axes = tuple(i for i, label in enumerate(term.labels) if label not in needed)
    return Term(term.array.sum(axes, term.array.dtype), [label for label in term.labels if label in needed])


def _product(a: Term, b: Term, needed: set[int]) -> Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    stack, larger = [label for label in shared if label in needed], b if b.array.size > a.array.size else a
    inner = [label for label in larger.labels if label in shared and label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    left, right = a.arranged(stack, rows, inner), b.arranged(stack, inner, columns)
    if not inner:
        result = left * right
    elif stack and not rows and not columns:
        result = (left.mT * right).sum(1, left.dtype)
    else:
        result = left @ right if stack else left.reshape(left.shape[1:]) @ right.reshape(right.shape[1:])
    return Term(result.reshape(a.lengths(stack + rows) + b.lengths(columns)), stack + rows + columns)


def _contracted(terms: list[Term], output: Labels) -> Term:
    """Multiply the terms pair by pair, each time the pair that frees the most memory."""
    terms, lengths = _without_broadcasts(terms)

    def needed(pair: tuple[int, int]) -> set[int]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))

    def growth(pair: tuple[int, int]) -> int:
        kept = needed(pair) & {label for i in pair for label in terms[i].labels}
        return math.prod(lengths[label] for label in kept) - sum(terms[i].array.size for i in pair)

    while len(terms) > 1:
        pair = min(((i, j) for j in range(len(terms)) for i in range(j)), key=growth)
        product = _product(terms[pair[0]], terms[pair[1]], needed(pair))
        terms = [*(term for i, term in enumerate(terms) if i not in pair), product]
    return _summed(terms[0], set(output))


def _require_valid(operands: Sequence[Any], optimize: Any, casting: Any) -> None:
    """Let NumPy validate the subscript lists and the options, on arrays of one element."""
    is_text = isinstance(operands[0], str)
    is_array = [k > 0 if is_text else k % 2 == 0 and k + 1 < len(operands) for k in range(len(operands))]
    small: list[Any] = [
        np.ones((1,) * np.ndim(x)) if flag else concrete(asvalue(x)) if isinstance(x, ArrayMethods) else x
        for x, flag in zip(operands, is_array, strict=True)
    ]
    np.einsum(*small, optimize=False if isinstance(optimize, str) else optimize, casting=casting)


@implements(np.einsum, role="handles")
def einsum(
    *operands: ArrayLike, dtype: DTypeLike | None = None, casting: Casting = "safe", optimize: ArrayLike = False
) -> Value | TracedArray:
    """``optimize`` is validated but has no effect: the contraction order is always chosen greedily."""
    terms, output = _parse(operands)
    if not isinstance(operands[0], str) or not isinstance(optimize, bool) or casting != "safe":
        _require_valid(operands, optimize, casting)
    terms = [_without_repeats(term) for term in terms]
    if len(terms) == 1 and len(terms[0].labels) == len(output) > 0 and dtype is None:  # a view, as in NumPy
        return terms[0].array.transpose([terms[0].labels.index(label) for label in output])
    dtype = np.result_type(*(term.array.dtype for term in terms)) if dtype is None else dtype
    terms = list(map(_in_memory_order, terms))
    result = _contracted([Term(as_dtype(asvalue(array), dtype, casting), labels) for array, labels in terms], output)
    value = result.arranged(*([label] for label in output))
    return wrap(value) if any(type(operand) is TracedArray for operand in operands) else value
