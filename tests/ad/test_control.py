"""Loops and branches, under every transform."""

import numpy as np
import pytest
from oracles import assert_same, check_batched, check_compiled, check_derivatives, check_everything, with_gradient
from programs import PROGRAMS, W, X, counted, scanned, until_large

import flatgrad as fg

POLICIES = [fg.Periodic(3), fg.Binomial(1), fg.Binomial(3)]


def recorded(f):
    """``f`` as graph nodes that NumPy runs, and not as Python's own loops."""
    return lambda *args: fg.vjp(fg.checkpoint(f), *args)[0]


@pytest.mark.parametrize("f", PROGRAMS)
def test_programs_under_every_transform(f):
    check_everything(f, X, W)


@pytest.mark.parametrize("f", PROGRAMS)
def test_graph_nodes_have_second_derivatives(f):
    check_derivatives(recorded(f), (X, W), order=2)


@pytest.mark.parametrize("f", PROGRAMS)
def test_compiled_second_derivatives_of_a_batch(f):
    batched = fg.vmap(with_gradient(f, (X, W)), (0, None))
    check_compiled(lambda xs, w: batched(xs, w)[1], (np.stack([X, 2 * X]), W))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("f", [counted, until_large, scanned])
def test_checkpoint_policies_give_the_same_derivatives(f, policy):
    def g(x, w):
        return f(x, w, policy)

    assert_same(fg.jit(with_gradient(g, (X, W)))(X, W), with_gradient(f, (X, W))(X, W))
    check_derivatives(g, (X, W), order=2)
    check_batched(with_gradient(g, (X, W)), (X, W))
