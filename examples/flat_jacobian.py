"""A Jacobian with respect to a flat vector that stands for a tree of parameters."""

import numpy as np

import flatgrad as fg

a = np.array([[1.0, 2.0], [3.0, 4.0]])

# By columns, as Julia and Fortran store matrices. The Python number stays inside restructure.
flat, restructure = fg.destructure({"a": a, "b": 2.0}, order="F")
print("flat:", flat)
print("Jacobian of a[0]:", fg.jacobian(lambda v: restructure(v)["a"][0])(flat), sep="\n")

flat, restructure = fg.destructure({"a": a, "b": np.array([5.0, 6.0])}, order="F")


def power(v):
    p = restructure(v)
    return p["a"][0] ** p["b"][0]


for mode in ("forward", "reverse"):
    print(f"Jacobian of a[0] ** b[0], {mode} mode:", fg.jit(fg.jacobian(power, mode=mode))(flat), sep="\n")

# With a ComponentArray, the columns of the Jacobian keep their names.
jacobian = fg.jacobian(lambda p: p.a[0] ** p.b[0])(fg.ComponentArray(a=a, b=[5.0, 6.0]))
print("Its columns for b:", jacobian.b, sep="\n")
