"""The compiled gradient of a loop over a float64 state, whose iteration count is a constant of the program."""

import numpy as np

import flatgrad as fg


def with_flatgrad(steps, policy=None, width=1000):
    checkpoint = policy and getattr(fg, policy[0])(policy[1])

    def total(x):
        return fg.fori_loop(0, steps, lambda _, x: x + np.tanh(x) / steps, x, checkpoint=checkpoint).sum()

    gradient, x = fg.jit(fg.grad(total)), np.linspace(-1, 1, width)
    return lambda: [gradient(x)]
