"""Random sparse expressions agree with the same expressions on dense arrays."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same

import flatgrad as fg
from flatgrad import sparse

N, STORED = 4, 9
indices = st.lists(st.integers(0, N - 1), min_size=N, max_size=N)
places = st.lists(st.tuples(st.integers(0, N - 1), st.integers(0, N - 1)), max_size=STORED)
formats = st.sampled_from(["coo", "csr", "csc"])
leaves = st.tuples(st.sampled_from(["traced", "traced", "plain"]), formats, places)


def grow(trees):
    return st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "@"]), trees, trees),
        st.tuples(st.sampled_from(["T", "scaled", "squared", "rows weighted", "diagonal"]), trees),
        st.tuples(st.just("select"), trees, indices, indices),
        st.tuples(st.just("format"), trees, formats),
    )


def evaluate(expression, v, dense):
    kind, *rest = expression
    if kind in ("traced", "plain"):
        rows, columns = np.array(rest[1], int).reshape(-1, 2).T
        data = v[: len(rows)] if kind == "traced" else np.arange(len(rows)) - 2.0
        if dense:
            return (np.eye(N)[:, rows] * data) @ np.eye(N)[columns]
        return getattr(sparse, f"{rest[0]}_array")((data, (rows, columns)), shape=(N, N))
    A = evaluate(rest[0], v, dense)
    if kind in "+-*@":
        B = evaluate(rest[1], v, dense)
        return A + B if kind == "+" else A - B if kind == "-" else A * B if kind == "*" else A @ B
    return {
        "T": lambda: A.T,
        "scaled": lambda: A * v[-1],
        "squared": lambda: A**2,
        "rows weighted": lambda: A * v[:N, None],
        "diagonal": lambda: np.eye(N) * A.sum(axis=0) if dense else sparse.diags_array(A.sum(axis=0)),
        "select": lambda: (A if dense else A.tocsr())[rest[1]][:, rest[2]],
        "format": lambda: A if dense else A.asformat(rest[1]),
    }[kind]()


def value_and_gradient(expression, dense):
    def f(v):
        A = evaluate(expression, v, dense)
        return v[:N] @ A @ v[-N:] + (A @ v[:N]) @ A.sum(axis=1)

    return fg.value_and_grad(f)


expressions = st.recursive(leaves, grow, max_leaves=5)
# Small integers make the arithmetic exact, and make stored zeros and cancellation common.
values = st.lists(st.integers(-2, 2), min_size=STORED, max_size=STORED).map(lambda v: np.array(v, float))


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(expressions, values)
def test_plain(expression, v):
    assert_same(value_and_gradient(expression, False)(v), value_and_gradient(expression, True)(v))


@settings(derandomize=True, deadline=None, max_examples=4, database=None)
@given(st.lists(expressions, min_size=4, max_size=4), values)
def test_compiled(several, v):
    found = fg.jit(lambda v: [value_and_gradient(e, False)(v) for e in several])(v)
    assert_same(found, [value_and_gradient(e, True)(v) for e in several])
