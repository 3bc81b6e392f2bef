"""Layers made of layers. A plain function of one array may stand wherever a member does."""

from collections.abc import Callable
from typing import Any

from flatgrad.ad.tree import Tree
from flatgrad.layers.base import Layer, is_layer, name_of


class Function(Layer):
    """A plain function as a layer with no parameters."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    @property
    def label(self) -> str:
        return name_of(self.function)

    def forward(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return self.function(x), state


def as_layer(member: Any, name: str) -> Any:
    if isinstance(member, type):
        raise TypeError(f"{name} is the class {member.__name__}; make a layer of it with {member.__name__}(...)")
    if not callable(member):
        hint = "; unpack it with *" if isinstance(member, list | tuple) else ""
        raise TypeError(f"{name} must be a layer or a function, not {type(member).__name__}{hint}")
    return member if is_layer(member) else Function(member)


class Container(Layer):
    """Members named ``layer_1``, ``layer_2``, ... or by keyword."""

    def __init__(self, /, *layers: Any, **named: Any) -> None:
        numbered = {f"layer_{i}": member for i, member in enumerate(layers, 1)}
        if twice := [name for name in named if name in numbered]:
            raise ValueError(f"the name {twice[0]} belongs to a member that is given by position")
        self.parts = {name: as_layer(member, name) for name, member in (numbered | named).items()}

    @property
    def label(self) -> str:
        return f"{type(self).__name__}()"

    def __getitem__(self, key: int | str) -> Any:
        """A member, by name or position."""
        return self.parts[key] if isinstance(key, str) else list(self.parts.values())[key]


class Chain(Container):
    """Layers and plain functions, one after another. They are named ``layer_1``, ``layer_2``, ... or by keyword.

    >>> import numpy as np
    >>> from flatgrad.layers import Dense
    >>> Chain(Dense(4, 16), np.tanh, head=Dense(16, 2))
    Chain(
        layer_1=Dense(4, 16),  # 80 parameters
        layer_2=tanh,
        head=Dense(16, 2),     # 34 parameters
    )                          # 114 parameters
    """

    def forward(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        for name in self.parts:
            x, state = self.apply(name, x, params, state)
        return x, state
