"""The memory in which loops save their values is used again by later calls."""

import resource

import numpy as np

import flatgrad as fg


def total(x, n):
    return fg.fori_loop(0, n, lambda i, y: y * y, x).sum()


def until_large(x, n):
    return fg.while_loop(lambda state: state[0] < n, lambda state: (state[0] + 1, state[1] ** 2), (0, x))[1].sum()


def test_a_large_tape_touches_no_new_pages_the_second_time():
    gradient, x = fg.jit(fg.grad(total)), np.ones(10_000)
    gradient(x, 600)  # 48 MB
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert (gradient(x, 600) == 2.0**600).all()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000


def test_tapes_that_grow_into_spare_blocks_of_other_sizes():
    both, x = fg.jit(fg.grad(lambda x, m, n: total(x, m) + until_large(x, n))), np.ones(10_000)
    for m, n in [(300, 250), (10, 900), (1000, 230), (220, 400)]:
        np.testing.assert_allclose(both(x, m, n), 2.0**m + 2.0**n)
