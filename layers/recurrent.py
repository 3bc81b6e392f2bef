"""Recurrent cells, with PyTorch's equations and order of gates, and the scan that runs one over a sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad import scan
from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.types import Array, ArrayLike, Tree
from flatgrad.ad.python import as_written
from flatgrad.layers.activations import Activation, checked_activation, sigmoid
from flatgrad.layers.base import Layer, LayerError, Named, Parameter, as_array, is_layer, positive, within
from flatgrad.layers.basic import product
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer, orthogonal, zeros

_DEFAULT_RECURRENT = orthogonal()


def _with_carry(layer: Layer, x: Tree) -> tuple[Tree, Tree]:
    """Split an input into ``(x, carry)``. The carry is None if the input is ``x`` alone."""
    if isinstance(x, tuple) and len(x) != 2:
        raise LayerError(f"{layer.label} expected x or the pair (x, carry), found a tuple of {len(x)}")
    return x if isinstance(x, tuple) else (x, None)


class _Cell(Layer):
    """The base of the built-in cells. ``project`` reads only the input, so it can run on a whole sequence."""

    gates = 1

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        use_bias: bool = True,
        weight_init: Initializer = DEFAULT_WEIGHTS,
        recurrent_init: Initializer = _DEFAULT_RECURRENT,
        bias_init: Initializer = zeros,
    ) -> None:
        self.n_in, self.n_hidden = positive("n_in", n_in), positive("n_hidden", n_hidden)
        self.weight_ih = Parameter((n_in, self.gates * n_hidden), weight_init)
        self.weight_hh = Parameter((n_hidden, self.gates * n_hidden), recurrent_init)
        self.bias_ih = Parameter(self.gates * n_hidden, bias_init) if use_bias else None
        self.bias_hh = Parameter(self.gates * n_hidden, bias_init) if use_bias else None

    def forward(self, x: Tree, params: Named, state: Named) -> tuple[tuple[Array, Tree], Named]:
        x, carry = _with_carry(self, x)
        projected = self.project(self.checked_input(x, "...", self.n_in), params)
        return self.advance(projected, self.checked_carry(carry, projected), params), state

    def advance(self, projected: Array, carry: Tree, params: Named) -> tuple[Array, Tree]:
        """Run ``step``. Half precision is computed in float32, and only the results are rounded."""
        dtypes = {x.dtype for x in tree.leaves((projected, carry, params["weight_hh"]))}
        if len(dtypes) > 1 or not is_half(projected.dtype):
            return self.step(projected, carry, params)
        results = self.step(*tree.map(widened, (projected, carry, params)))
        return tree.map(lambda x: x.astype(projected.dtype), results)

    def project(self, x: Array, params: Named) -> Array:
        y = product(x, params["weight_ih"])
        return y + params["bias_ih"] if self.bias_ih else y

    def recur(self, h: Array, params: Named) -> Array:
        y = product(h, params["weight_hh"])
        return y + params["bias_hh"] if self.bias_hh else y

    def split(self, gates: Array) -> list[Array]:
        return [gates[..., i * self.n_hidden : (i + 1) * self.n_hidden] for i in range(self.gates)]

    def checked_carry(self, carry: Tree, projected: Array) -> Any:
        """Check the carry's shape and cast it to the dtype that a step returns. None means zeros."""
        shape = (*projected.shape[:-1], self.n_hidden)
        h = np.zeros_like(projected, shape=shape) if carry is None else as_array(carry)
        if h.shape != shape:
            raise LayerError(f"{self.label} expected a carry of shape {shape}, found {h.shape}")
        return h.astype(np.result_type(h.dtype, projected.dtype))

    def step(self, projected: Array, carry: Any, params: Named) -> tuple[Array, Tree]:
        raise NotImplementedError


class RNNCell(_Cell):
    """An Elman cell: ``h = activation(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh)``.

    A cell maps ``(x, carry)`` to ``(h, carry)``; given ``x`` alone, it starts from a carry of zeros. Here the carry is
    ``h``. ``x`` has shape ``(..., n_in)`` and ``h`` has shape ``(..., n_hidden)``. `Recurrence` runs a cell over a
    sequence.

    Args:
        n_in: The number of input features.
        n_hidden: The size of the hidden state ``h``.
        activation: The elementwise nonlinearity. None is the identity.
        **options: ``use_bias``, ``weight_init``, ``recurrent_init`` and ``bias_init``, as for `GRUCell`.

    Examples:
        >>> cell = fg.layers.RNNCell(3, 8)
        >>> (h, carry), _ = cell(np.ones((10, 3)), *cell.init(0))
        >>> h.shape
        (10, 8)
    """

    def __init__(self, n_in: int, n_hidden: int, activation: Activation | None = np.tanh, **options: Any) -> None:
        super().__init__(n_in, n_hidden, **options)
        self.activation = checked_activation(activation)

    def step(self, projected: Array, carry: Array, params: Named) -> tuple[Array, Tree]:
        h = as_written(self.activation)(projected + self.recur(carry, params))
        return h, h


class GRUCell(_Cell):
    """A gated recurrent unit with PyTorch's equations. It is called like `RNNCell`, and its carry is ``h``.

    ``x @ weight_ih + bias_ih`` is split into the reset, update and new parts ``xr, xz, xn``, and
    ``h @ weight_hh + bias_hh`` into ``hr, hz, hn``. With ``z = sigmoid(xz + hz)`` and
    ``n = tanh(xn + sigmoid(xr + hr) * hn)``, the new ``h`` is ``(1 - z) * n + z * h``.

    Args:
        n_in: The number of input features.
        n_hidden: The size of the hidden state ``h``.
        use_bias: Whether to learn ``bias_ih`` and ``bias_hh``.
        weight_init: The initialiser of ``weight_ih``.
        recurrent_init: The initialiser of ``weight_hh``.
        bias_init: The initialiser of the biases.

    Examples:
        >>> fg.layers.GRUCell(3, 8).init(0)[0]["weight_hh"].shape
        (8, 24)
    """

    gates = 3

    def step(self, projected: Array, carry: Array, params: Named) -> tuple[Array, Tree]:
        (xr, xz, xn), (hr, hz, hn) = self.split(projected), self.split(self.recur(carry, params))
        new = np.tanh(xn + sigmoid(xr + hr) * hn)
        h = new + sigmoid(xz + hz) * (carry - new)
        return h, h


class LSTMCell(_Cell):
    """A long short-term memory cell. It is called like `RNNCell`, and its carry is the pair ``(h, c)``.

    ``x @ weight_ih + bias_ih + h @ weight_hh + bias_hh`` is split into the input, forget, cell and output gates
    ``i, f, g, o``. Then ``c = sigmoid(f) * c + sigmoid(i) * tanh(g)`` and ``h = sigmoid(o) * tanh(c)``.

    Args:
        n_in: The number of input features.
        n_hidden: The size of the hidden state ``h``.
        use_bias: Whether to learn ``bias_ih`` and ``bias_hh``.
        weight_init: The initialiser of ``weight_ih``.
        recurrent_init: The initialiser of ``weight_hh``.
        bias_init: The initialiser of the biases.

    Examples:
        >>> cell = fg.layers.LSTMCell(3, 8)
        >>> (y, (h, c)), _ = cell(np.ones((10, 3)), *cell.init(0))
        >>> c.shape
        (10, 8)
    """

    gates = 4

    def checked_carry(self, carry: Tree, projected: Array) -> tuple[Array, Array]:
        if carry is not None and not (isinstance(carry, tuple | list) and len(carry) == 2):
            raise LayerError(f"{self.label} expected the pair (h, c) as its carry, found {type(carry).__name__}")
        h, c = carry or (None, None)
        h, c = super().checked_carry(h, projected), super().checked_carry(c, projected)
        dtype = np.result_type(h.dtype, c.dtype)
        return h.astype(dtype), c.astype(dtype)

    def step(self, projected: Array, carry: tuple[Array, Array], params: Named) -> tuple[Array, Tree]:
        h, c = carry
        i, f, g, o = self.split(projected + self.recur(h, params))
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        return h, (h, c)


class Recurrence(Layer):
    """Runs a cell along the time axis of ``(batch, time, n_in)``, in one `scan`.

    The input is ``x``, or ``(x, carry)`` to start from a carry other than zeros. For sequences of unequal length, call
    the layer with a boolean ``mask`` of shape ``(batch, time)``. A step whose entry is false is skipped, and its output
    in the sequence is zero.

    Args:
        cell: A built-in cell, or any layer that maps both ``(x, carry)`` and ``x`` alone to ``(y, carry)``. The call
            with ``x`` alone is used only to find the shapes of the carry.
        return_sequence: Whether to return the output of every step, ``(batch, time, n_hidden)``, instead of the last
            step's, ``(batch, n_hidden)``.
        return_carry: Whether to return the pair of that output and the final carry.
        reverse: Whether to run from the end of the sequence to its start.

    Examples:
        >>> layer = fg.layers.Recurrence(fg.layers.LSTMCell(3, 8), return_sequence=True)
        >>> layer(np.ones((10, 5, 3)), *layer.init(0))[0].shape
        (10, 5, 8)
    """

    def __init__(
        self, cell: Layer, *, return_sequence: bool = False, return_carry: bool = False, reverse: bool = False
    ) -> None:
        if not is_layer(cell):
            raise TypeError(f"cell must be a layer, such as LSTMCell(n_in, n_hidden), not {cell!r}")
        self.cell, self.reverse = cell, reverse
        self.return_sequence, self.return_carry = return_sequence, return_carry

    def forward(self, x: Tree, params: Named, state: Named, mask: ArrayLike | None = None) -> tuple[Any, Named]:
        x, carry = _with_carry(self, x)
        x = self.checked_input(x, "batch", "time", self.cell.n_in if isinstance(self.cell, _Cell) else "features")
        if not x.shape[1]:
            raise LayerError(f"{self.label} needs at least one step, but the input's shape is {x.shape}")
        if mask is not None:
            mask = self.checked_mask(mask, x.shape[:2]).T
            x = _where(mask.T, x, 0)  # a NaN in the padding would reach the weights' gradient
        rows, step, y, carry = self._prepare(np.swapaxes(x, 0, 1), carry, params, state)

        def iteration(
            loop: tuple[tuple[Array, Tree], Named], row: tuple[Array, Array | None]
        ) -> tuple[tuple[tuple[Array, Tree], Named], Array | None]:
            (old, own_state), (x, keep) = loop, row
            new, own_state = step(x, old[1], own_state)
            y = new[0] if keep is None else _where(keep, new[0], 0)
            new = new if keep is None else tree.map(lambda a, b: _where(keep, a, b), new, old)
            return (new, own_state), y if self.return_sequence else None

        ((y, carry), state), ys = scan(iteration, ((y, carry), state), (rows, mask), reverse=self.reverse)
        y = np.swapaxes(ys, 0, 1) if self.return_sequence else y
        return ((y, carry) if self.return_carry else y), state

    def _prepare(
        self, rows: Array, carry: Tree, params: Named, state: Named
    ) -> tuple[Array, Callable[..., Any], Array, Tree]:
        """Return the rows to scan, the function ``step(row, carry, state)``, and the initial output and carry."""
        cell = self.cell
        if isinstance(cell, _Cell):
            with within("cell"):
                own = cell.checked(params["cell"])
                rows = cell.project(rows, own)
                dtype = np.result_type(rows.dtype, *(own[name].dtype for name in own if name.endswith("_hh")))
                carry = cell.checked_carry(carry, rows[0].astype(dtype, copy=False))
            return rows, lambda x, c, s: (cell.advance(x, c, own), s), np.zeros_like(tree.leaves(carry)[0]), carry
        # One extra step gives the shapes. Its values are unused, so it is dead code under jit.
        sample, _ = self.apply("cell", rows[0] if carry is None else (rows[0], carry), params, state)
        if not isinstance(sample, tuple) or len(sample) != 2:
            raise LayerError("a cell must give the pair (y, carry) as its output", "cell")
        y, blank = tree.map(np.zeros_like, sample)
        return rows, lambda x, c, s: self.apply("cell", (x, c), params, s), y, blank if carry is None else carry


def _where(keep: Array, new: Array, old: Array | int) -> Array:
    """``np.where`` with the condition on the leading axes."""
    return np.where(keep.reshape(keep.shape + (1,) * (new.ndim - keep.ndim)), new, old)
