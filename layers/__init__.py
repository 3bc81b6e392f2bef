"""Neural-network layers, initialisers and activations, all plain NumPy code.

A layer holds configuration only: ``layer.init(rng, dtype)`` gives ``(params, state)``, and
``layer(x, params, state)`` gives ``(y, state)``. The batch axis comes first and the channels last.
"""

from flatgrad import exports
from flatgrad.layers.activations import (
    elu,
    gelu,
    identity,
    leaky_relu,
    log_softmax,
    mish,
    one_hot,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from flatgrad.layers.attention import MultiHeadAttention, with_cache
from flatgrad.layers.base import Layer, Parameter, parameter_count
from flatgrad.layers.basic import Dense, Dropout, Embedding, Flatten
from flatgrad.layers.containers import Chain, Parallel, SkipConnection
from flatgrad.layers.convolution import Conv, ConvTranspose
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
from flatgrad.layers.modes import testmode, trainmode
from flatgrad.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from flatgrad.layers.pooling import GlobalMaxPool, GlobalMeanPool, MaxPool, MeanPool
from flatgrad.layers.positions import rotary
from flatgrad.layers.recurrent import GRUCell, LSTMCell, Recurrence, RNNCell
from flatgrad.layers.reparametrizing import SpectralNorm, WeightNorm
from flatgrad.layers.resizing import Upsample

__all__ = [
    "BatchNorm",
    "Chain",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "GroupNorm",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "MeanPool",
    "MultiHeadAttention",
    "Parallel",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "Recurrence",
    "SkipConnection",
    "SpectralNorm",
    "Upsample",
    "WeightNorm",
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
    "log_softmax",
    "mish",
    "normal",
    "one_hot",
    "ones",
    "orthogonal",
    "parameter_count",
    "relu",
    "rotary",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "testmode",
    "trainmode",
    "uniform",
    "variance_scaling",
    "with_cache",
    "zeros",
]

exports.publish(__name__)
