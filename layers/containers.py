"""Layers made of other layers. A plain function of one array may be used in place of any sublayer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core.types import Tree
from flatgrad.ad.python import as_written
from flatgrad.layers.base import Function, Layer, LayerError, Named, is_layer, name_of


def as_layer(sublayer: object, name: str) -> Layer:
    if isinstance(sublayer, type):
        raise TypeError(f"{name} is the class {sublayer.__name__}; make a layer of it with {sublayer.__name__}(...)")
    if not callable(sublayer):
        hint = "; unpack it with *" if isinstance(sublayer, list | tuple) else ""
        raise TypeError(f"{name} must be a layer or a function, not {type(sublayer).__name__}{hint}")
    return sublayer if is_layer(sublayer) else Function(sublayer)


class Container(Layer):
    """Holds sublayers. Positional ones are named ``layer_1``, ``layer_2``, ..., and the others by their keyword."""

    def __init__(self, /, *layers: Callable[..., Tree], **named: Callable[..., Tree]) -> None:
        numbered = {f"layer_{i}": sublayer for i, sublayer in enumerate(layers, 1)}
        if twice := [name for name in named if name in numbered]:
            raise ValueError(f"the name {twice[0]} belongs to a sublayer that is given by position")
        self.parts = {name: as_layer(sublayer, name) for name, sublayer in (numbered | named).items()}

    @property
    def label(self) -> str:
        return f"{type(self).__name__}()"

    def __getitem__(self, key: int | str) -> Any:
        """A sublayer, by name or position."""
        return self.parts[key] if isinstance(key, str) else list(self.parts.values())[key]


class Chain(Container):
    """Applies layers and plain functions one after another.

    The parameters and the state are dicts with an entry for each sublayer. ``chain[key]`` returns a sublayer by name or
    position.

    Args:
        *layers: Layers, or functions of one array. They are named ``layer_1``, ``layer_2``, and so on.
        **named: Further sublayers, named by their keyword. They run after the positional ones.

    Examples:
        >>> fg.layers.Chain(fg.layers.Dense(4, 16), np.tanh, head=fg.layers.Dense(16, 2))
        Chain(
            layer_1=Dense(4, 16),  # 80 parameters
            layer_2=tanh,
            head=Dense(16, 2),     # 34 parameters
        )                          # 114 parameters
    """

    def forward(self, x: Tree, params: Named, state: Named) -> tuple[Any, Named]:
        for name in self.parts:
            x, state = self.apply(name, x, params, state)
        return x, state


def _checked_connection(connection: object) -> Callable[..., Tree]:
    if not callable(connection) or is_layer(connection):
        raise TypeError(f"connection must be a function of the outputs, such as np.add, not {connection!r}")
    return connection


def _connect(connection: Callable[..., Tree] | None, outputs: list[Tree]) -> Tree:
    if isinstance(connection, np.ufunc) and connection.nin == 2:  # a ufunc would read a third operand as out=
        return functools.reduce(connection, outputs)
    return tuple(outputs) if connection is None else as_written(connection)(*outputs)


class Parallel(Container):
    """Applies several layers to the input and combines their outputs: ``connection(layer_1(x), layer_2(x), ...)``.

    If the input is a tuple, each sublayer gets the corresponding item.

    Args:
        connection: A function of all the outputs, or None to return them as a tuple. A binary ufunc such as ``np.add``
            is reduced over any number of outputs.
        *layers: Layers, or functions of one array. They are named ``layer_1``, ``layer_2``, and so on.
        **named: Further sublayers, named by their keyword.

    Examples:
        >>> fg.layers.Parallel(np.add, np.square, np.negative, np.abs)(np.array([3.0]), {}, {})[0]
        array([9.])
    """

    def __init__(
        self, connection: Callable[..., Tree] | None, /, *layers: Callable[..., Tree], **named: Callable[..., Tree]
    ) -> None:
        super().__init__(*layers, **named)
        self.connection = None if connection is None else _checked_connection(connection)
        if not self.parts:
            raise ValueError("Parallel needs at least one sublayer after its connection")

    @property
    def label(self) -> str:
        return f"{type(self).__name__}({name_of(self.connection)})"

    def forward(self, x: Tree, params: Named, state: Named) -> tuple[Any, Named]:
        inputs = x if isinstance(x, tuple) else (x,) * len(self.parts)
        if len(inputs) != len(self.parts):
            raise LayerError(f"{self.label} has {len(self.parts)} sublayers, but got a tuple of {len(inputs)} inputs")
        outputs = []
        for name, own in zip(self.parts, inputs, strict=True):
            y, state = self.apply(name, own, params, state)
            outputs.append(y)
        return _connect(self.connection, outputs), state


class SkipConnection(Layer):
    """Combines a layer's output with its input: ``connection(layer(x), x)``.

    Args:
        layer: A layer, or a function of one array. Its parameters and state are under the name ``"layer"``.
        connection: A function of the output and the input. The default, their sum, makes a residual block.

    Examples:
        >>> fg.layers.SkipConnection(np.square)(np.array([3.0]), {}, {})[0]
        array([12.])
    """

    def __init__(self, layer: Callable[..., Tree], connection: Callable[..., Tree] = np.add) -> None:
        self.layer = as_layer(layer, "layer")
        self.connection = _checked_connection(connection)

    @property
    def label(self) -> str:
        return f"{type(self).__name__}({'' if self.connection is np.add else f'connection={name_of(self.connection)}'})"

    def forward(self, x: Tree, params: Named, state: Named) -> tuple[Any, Named]:
        y, state = self.apply("layer", x, params, state)
        return as_written(self.connection)(y, x), state
