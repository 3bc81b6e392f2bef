"""The gradient of a compiled loop with a branch in it, whose length is an argument."""

import numpy as np

import flatgrad as fg


@fg.jit
@fg.value_and_grad
def total(x, k):
    for _ in range(k):
        x = 0.99 * x
        if x.sum() < 1:
            x += 1
    return x.sum()


for k in (10, 100, 1000):
    value, gradient = total(np.array([-4.0, 0.0, 1.0]), k)
    print(f"k = {k}: value {value:.10f}, gradient {gradient}")
print("compilations:", total.compilations)
