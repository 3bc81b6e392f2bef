"""Gradients through sparse matrices that are built from the variables, plain and compiled."""

import numpy as np

import flatgrad as fg
from flatgrad import sparse

ROWS, COLUMNS = [0, 0, 1, 2], [0, 2, 1, 2]
b = np.array([1.0, 2.0, 3.0])


def matrices(x):
    A = sparse.csc_array(([2 * x[1] ** 3, 1 - x[0], 2 + x[2], -1], (ROWS, COLUMNS)))
    B = sparse.csc_array(([2 * x[1], 1 - x[0], 2 + x[2], -1], (ROWS, COLUMNS)))
    return A, B


def corner(C):
    return C[0, 0] + C[1, 1]


# A rule of our own. Each gradient is restricted to the pattern of its argument.
add = fg.custom_vjp(lambda A, B: A + B)
add.defvjp(lambda A, B: (A + B, None), lambda _, g: (g, g))

EXPRESSIONS = {
    "corner(A + B)": lambda A, B: corner(A + B),
    "corner(add(A, B))": lambda A, B: corner(add(A, B)),
    "corner(A @ B)": lambda A, B: corner(A @ B),
    "corner(2 * A)": lambda A, B: corner(2 * A),
    "b @ A @ b": lambda A, B: b @ A @ b,
}


def gradients(x):
    return {name: fg.value_and_grad(lambda x, f=f: f(*matrices(x)))(x) for name, f in EXPRESSIONS.items()}


x = np.array([0.5, 2.0, 3.0])
plain, compiled = gradients(x), fg.jit(gradients)(x)
for name, (value, gradient) in plain.items():
    print(f"{name:18} = {value:4}, gradient {gradient}, compiled {compiled[name][1]}")

fg.check_grads(add, matrices(x))
wrong = fg.custom_vjp(lambda A, B: A + B)
wrong.defvjp(lambda A, B: (A + B, None), lambda _, g: (g, 2 * g))
try:
    fg.check_grads(wrong, matrices(x))
except AssertionError as error:
    print(f"check_grads accepts add, and rejects a wrong rule:\n  {error}")
