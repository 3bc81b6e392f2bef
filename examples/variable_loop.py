"""The gradient of a compiled loop with a branch in it, whose length is an argument."""

import numpy as np

import flatgrad as fg


def body(i, x):
    y = 0.99 * x
    return np.where(y.sum() < 1, y + 1, y)


@fg.jit
@fg.value_and_grad
def total(x, k):
    return fg.fori_loop(0, k, body, x, checkpoint=fg.Periodic(3)).sum()


for k in (10, 100, 1000):
    value, gradient = total(np.array([-4.0, 0.0, 1.0]), k)
    print(f"k = {k}: value {value:.10f}, gradient {gradient}")
print("compilations:", total.compilations)
