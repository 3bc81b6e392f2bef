"""Neural-network layers, initialisers and activations, all plain NumPy code.

A layer holds configuration only: ``layer.init(rng, dtype)`` gives ``(params, state)``, and
``layer(x, params, state)`` gives ``(y, state)``. The batch axis comes first and the channels last.
"""

from flatgrad.layers.activations import elu, gelu, identity, leaky_relu, mish, relu, selu, sigmoid, silu, softplus
from flatgrad.layers.base import Layer, Parameter, parameter_count, testmode, trainmode
from flatgrad.layers.basic import Dense
from flatgrad.layers.containers import Chain
from flatgrad.layers.initializers import (
    constant,
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    lecun_normal,
    lecun_uniform,
    normal,
    ones,
    orthogonal,
    uniform,
    variance_scaling,
    zeros,
)

__all__ = [
    "Chain",
    "Dense",
    "Layer",
    "Parameter",
    "constant",
    "elu",
    "gelu",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "leaky_relu",
    "lecun_normal",
    "lecun_uniform",
    "mish",
    "normal",
    "ones",
    "orthogonal",
    "parameter_count",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "testmode",
    "trainmode",
    "uniform",
    "variance_scaling",
    "zeros",
]
