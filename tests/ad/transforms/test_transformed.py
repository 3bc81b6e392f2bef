import pickle

import numpy as np
import pytest

import flatgrad as fg


def cubes(x, power=3):
    return np.sum(x**power)


@fg.grad
def slope(x):
    return x * x


@fg.custom_jvp
def doubled(x):
    return 2 * x


doubled.defjvp(lambda primals, tangents: (2 * primals[0], 2 * tangents[0]))


@pytest.mark.parametrize(
    "f",
    [
        fg.grad(cubes),
        fg.value_and_grad(fun=cubes, argnums=(0,)),
        fg.jacobian(cubes, mode="forward"),
        fg.hessian(fg.checkpoint(cubes)),
        fg.vmap(slope),
        fg.vmap(fg.grad(doubled)),
        fg.jit(fg.grad(cubes), static_argnames="power"),
    ],
)
def test_a_transformed_function_pickles(f):
    x = np.array([1.0, 2.0])
    np.testing.assert_equal(pickle.loads(pickle.dumps(f))(x), f(x))
