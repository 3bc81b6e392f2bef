"""Training mode and test mode, which are flags in a layer's state."""

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Tree, TreeT
from flatgrad.layers.base import as_array, is_layer


def _with_mode(state: TreeT, training: bool) -> TreeT:
    def flag(old: object) -> Tree:
        """The state of an ensemble holds an array of flags, one for each model."""
        return np.full_like(as_array(old), training) if getattr(old, "shape", ()) else training

    def switch(node: Tree) -> Tree:
        if not isinstance(node, dict):
            return node
        return {
            key: flag(value) if key == "training" and not isinstance(value, dict) else _with_mode(value, training)
            for key, value in node.items()
        }

    if is_layer(state):
        raise TypeError("the mode is part of the state: pass the state from layer.init, not the layer")
    return tree.map(switch, state, is_leaf=lambda node: isinstance(node, dict))


def testmode(state: TreeT) -> TreeT:
    """Switch a state to test mode: dropout is off, and batch normalisation uses its running statistics.

    Args:
        state: A layer's state, or any tree that holds states.

    Returns:
        A new state in which every ``"training"`` entry is False.

    Examples:
        >>> fg.layers.testmode({"layer_1": {}, "layer_2": {"training": True}})
        {'layer_1': {}, 'layer_2': {'training': False}}
    """
    return _with_mode(state, False)


def trainmode(state: TreeT) -> TreeT:
    """Switch a state back to training mode, which is the mode after ``init``.

    Args:
        state: A layer's state, or any tree that holds states.

    Returns:
        A new state in which every ``"training"`` entry is True.

    Examples:
        >>> fg.layers.trainmode({"training": False})
        {'training': True}
    """
    return _with_mode(state, True)


testmode.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from a module that imports it
