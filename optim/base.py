"""The optimiser protocol, the optimiser's state, and chaining.

A *piece* is one built-in transformation, such as ``scale_by_adam``. Chained pieces share a single State.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeGuard, cast

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.device import is_cupy, to_gpu
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Array, Scalar, Tree, TreeT
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.handle import is_handle
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.derivatives import weak
from flatgrad.optim.walks import dtype_of, require_untied

P = ParamSpec("P")
Schedule: TypeAlias = Callable[..., Scalar]  # of the step
Setting: TypeAlias = Scalar | Schedule
MomentInit: TypeAlias = Callable[[Tree], Tree]  # from the parameters to a moment's initial value

_FRACTION, _POSITIVE = (0.0, math.nextafter(1.0, 0.0), "in [0, 1)"), (0.0, math.inf, "zero or more")
_RANGES = {"b1": _FRACTION, "b2": _FRACTION, "decay": _FRACTION, "momentum": (0.0, 1.0, "in [0, 1]")}
_RANGES |= dict.fromkeys(["eps", "eps_root", "max_norm", "max_delta", "threshold"], _POSITIVE)


class GradientTransformation(NamedTuple):
    """An optimiser, or one stage of it: a pair of pure functions, as in Optax.

    Args:
        init: ``init(params)`` returns the initial state.
        update: ``update(grads, state, params=None)`` returns ``(updates, new_state)``. The updates are to be added to
            the parameters, with `apply_updates`.

    Examples:
        >>> halve = fg.optim.GradientTransformation(lambda params: (), lambda g, state, params=None: (g / 2, state))
        >>> opt = fg.optim.chain(halve, fg.optim.sgd(0.1))
        >>> opt.update(np.array([1.0, 4.0]), opt.init(np.zeros(2)))[0]
        array([-0.05, -0.2 ])
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Any, Any]]


def update_with(
    optimizer: GradientTransformation, updates: Tree, state: Tree, params: Tree, extras: Mapping[str, object]
) -> tuple[Any, Any]:
    """Call ``optimizer.update`` with only those keywords of ``extras`` that it accepts, which may be none."""
    if extras:
        takes = signature_of(optimizer.update).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
            extras = {name: value for name, value in extras.items() if name in takes}
    return as_written(optimizer.update)(updates, state, params, **extras)


class Names(NamedTuple):
    """The layout of a State, by which an optimiser recognises its own. ``rules`` names the pieces.

    States that version 0.1 saved may have no ``rules``, and then match any.
    """

    settings: tuple[str, ...]
    scheduled: tuple[bool, ...]
    moments: tuple[str, ...]
    rules: tuple[str, ...] | None = None

    def suits(self, other: "Names") -> bool:
        same_rules = self.rules is None or other.rules is None or self.rules == other.rules
        return same_rules and (self.settings, self.moments) == (other.settings, other.moments)

    def __str__(self) -> str:
        rules = "" if self.rules is None else f"rules={list(self.rules)}, "
        return f"{rules}settings={list(self.settings)}, moments={list(self.moments)}"


class State:
    """The state of a chain of pieces. It has few leaves, because each adds to the cost of a compiled call.

    ``count`` is the number of updates so far. ``settings`` has shape ``(2, hyperparameters)``: row 0 holds the latest
    values, and row 1 is 1 where ``adjust`` has overridden one. ``state["mu"]`` is a moment, a tree like the parameters.
    """

    __slots__ = ("count", "moments", "names", "settings")

    def __init__(self, names: Names, children: Sequence[Any]) -> None:
        self.names = names
        self.count, self.settings, *self.moments = children

    def __getitem__(self, name: str) -> Any:
        return dict(zip(self.names.moments, self.moments, strict=True))[name]

    def __repr__(self) -> str:
        return f"State(count={self.count}, {self.names})"


tree.register(
    State,
    lambda state: ((state.count, state.settings, *state.moments), state.names),
    State,
    lambda names: ("count", "settings", *names.moments),
)


class Piece(NamedTuple):
    """One built-in transformation: its update rule, its moments and its hyperparameters.

    ``apply(t, updates, params, *moments, **settings)`` returns ``(updates, *moments)``, and ``t`` counts from 1. ``t``
    and the settings are weakly typed, like Python numbers. So a coefficient made from them with Python's operators is
    computed once, in float64, and then takes the dtype of each leaf.
    """

    apply: Callable[..., Sequence[Tree]]
    moments: Mapping[str, MomentInit]
    settings: Mapping[str, Setting]
    call: "functools.partial[GradientTransformation] | None" = None  # the call that made it; see from_piece

    def __reduce__(self) -> tuple[Callable[..., "Piece"], tuple[object]]:
        return _remade, (self.call,)


def _remade(call: Callable[[], GradientTransformation]) -> Piece:
    (remade,) = _pieces_of(call()) or ()
    return remade


def _checked(name: str, value: Scalar) -> Array:
    if not is_numeric(value) or np.shape(value) or dtype_of(value).kind not in "fiu":
        raise TypeError(f"{name} must be a real number, not {value!r}")
    low, high, allowed = _RANGES.get(name, (-math.inf, math.inf, "a number"))
    if not is_handle(value) and not low <= value <= high:
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return np.multiply(value, 1, dtype=np.float64)


def _numbered(names: Sequence[str]) -> tuple[str, ...]:
    """Make the names unique: the second ``trace`` becomes ``trace_2``."""
    counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return tuple(name if count == 1 else f"{name}_{count}" for name, count in zip(names, counts, strict=True))


class _Pieces:
    """Pieces that run one after the other, and share one State."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        settings = [item for piece in pieces for item in piece.settings.items()]
        self.settings = [(name, value if callable(value) else _checked(name, value)) for name, value in settings]
        moments = [name for piece in pieces for name in piece.moments]
        rules = [piece.call.func.__name__ for piece in pieces if piece.call]
        self.names = Names(
            tuple(name for name, _ in settings),
            tuple(callable(value) for _, value in settings),
            _numbered(moments),
            tuple(rule for rule in rules if rule != "zero_nans"),  # a resumed run may add zero_nans
        )

    def init(self, params: Tree) -> State:
        require_untied(params)
        values = [_checked(name, as_written(value)(0)) if callable(value) else value for name, value in self.settings]
        settings = np.stack([np.stack(values), np.zeros(len(values))]) if values else None
        settings = to_gpu(settings) if any(map(is_cupy, tree.leaves(params))) else settings
        moments = [start(params) for piece in self.pieces for start in piece.moments.values()]
        return State(self.names, [np.int64(0), settings, *moments])

    def update(self, updates: Tree, state: State, params: Tree = None, **extras: object) -> tuple[Tree, State]:
        if type(state) is not State or not state.names.suits(self.names):
            found = state if type(state) is State else type(state).__name__
            raise ValueError(
                f"expected the state of an optimiser with {self.names}, found {found}; "
                "call update(grads, opt_state, params) with the state from this optimiser's init"
            )
        count, stored = weak(state.count), state.settings
        values = [
            _checked(name, as_written(own)(count)) if callable(own) else np.where(stored[1, i] != 0, stored[0, i], own)
            for i, (name, own) in enumerate(self.settings)
        ]
        coefficients, old, moments = map(weak, values), iter(state.moments), []
        for piece in self.pieces:
            settings = {name: next(coefficients) for name in piece.settings}
            updates, *new = piece.apply(count + 1, updates, params, *[next(old) for _ in piece.moments], **settings)
            moments += new
        if values:
            stored = np.stack([np.stack([np.asarray(value, like=stored) for value in values]), stored[1]])
        names = self.names._replace(rules=state.names.rules)  # a loop's carry must keep its tree structure
        return updates, State(names, [state.count + 1, stored, *moments])


def _joined(pieces: Sequence[Piece]) -> GradientTransformation:
    own = _Pieces(pieces)
    return GradientTransformation(own.init, own.update)


def _pieces_of(transformation: GradientTransformation) -> Sequence[Piece] | None:
    owner = getattr(transformation.update, "__self__", None)
    return owner.pieces if isinstance(owner, _Pieces) and owner.init == transformation.init else None


def piece(
    apply: Callable[..., Sequence[Tree]], moments: Mapping[str, MomentInit] | None = None, **settings: Setting
) -> Piece:
    return Piece(apply, moments or {}, settings)


def from_piece(function: Callable[P, Piece]) -> Callable[P, GradientTransformation]:
    """Decorate a function that returns a Piece, so that it returns a GradientTransformation.

    The result pickles as the call that made it. Its state records the function's name, and so saved files hold that
    name: do not rename the function.
    """

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
        call = functools.partial(cast(Callable[..., GradientTransformation], make), *args, **kwargs)
        return _joined([function(*args, **kwargs)._replace(call=call)])

    return make


class _InTurn:
    """Transformations that run one after the other, each with a state of its own."""

    def __init__(self, transformations: Sequence[GradientTransformation]) -> None:
        self.transformations = transformations

    def init(self, params: Tree) -> tuple[Tree, ...]:
        return tuple(as_written(own.init)(params) for own in self.transformations)

    def update(self, updates: Tree, state: Sequence[Tree], params: Tree = None, **extras: object) -> tuple[Tree, Tree]:
        states = []
        for transformation, old in zip(self.transformations, state, strict=True):
            updates, new = update_with(transformation, updates, old, params, extras)
            states.append(new)
        return updates, tuple(states)


def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Compose transformations, so that each receives the updates of the one before.

    Args:
        *transformations: The optimisers or transformations, in the order in which they apply.

    Returns:
        A `GradientTransformation`.

    Examples:
        >>> opt = fg.optim.chain(fg.optim.clip(1.0), fg.optim.sgd(0.1))
        >>> opt.update(np.array([0.5, 30.0]), opt.init(np.zeros(2)))[0]
        array([-0.05, -0.1 ])
    """
    for transformation in transformations:
        if not hasattr(transformation, "init") or not hasattr(transformation, "update"):
            raise TypeError(f"chain takes optimisers such as optim.adam(1e-3), not {transformation!r}")
    groups = [_pieces_of(transformation) for transformation in transformations]
    if all(group is not None for group in groups):
        return _joined([piece for group in groups for piece in group or ()])
    series = _InTurn(transformations)
    return GradientTransformation(series.init, series.update)


def _is_state(node: object) -> TypeGuard[State]:
    return type(node) is State


def hyperparameters(opt_state: Tree) -> dict[str, float]:
    """Read the hyperparameters from an optimiser's state.

    Args:
        opt_state: The state of an optimiser.

    Returns:
        A dict of the values that the last update used, or that `adjust` has set since. If several transformations have
        a hyperparameter of the same name, it holds the first.

    Examples:
        >>> fg.optim.hyperparameters(fg.optim.sgd(0.1, momentum=0.9).init(np.zeros(2)))
        {'momentum': 0.9, 'learning_rate': 0.1}
    """
    found: dict[str, float] = {}
    for state in filter(_is_state, tree.leaves(opt_state, _is_state)):
        for i, name in enumerate(state.names.settings):
            found.setdefault(name, weak(state.settings[0, i]))
    return found


def adjust(opt_state: TreeT, **settings: Scalar) -> TreeT:
    """Change hyperparameters in an optimiser's state. The moments are kept, and a jitted step is not recompiled.

    Args:
        opt_state: The state of an optimiser.
        **settings: New values by name, such as ``learning_rate=0.01``. Every hyperparameter of that name is set.

    Returns:
        A new state.

    Raises:
        ValueError: If a name is unknown, or its hyperparameter follows a schedule.

    Examples:
        >>> opt = fg.optim.sgd(0.1)
        >>> opt.update(1.0, fg.optim.adjust(opt.init(0.0), learning_rate=0.5))[0]
        -0.5
    """
    states = list(filter(_is_state, tree.leaves(opt_state, _is_state)))
    known = [pair for state in states for pair in zip(state.names.settings, state.names.scheduled, strict=True)]
    for name in settings:
        if (name, True) in known:
            raise ValueError(f"{name} follows a schedule, so it cannot be adjusted; give the optimiser a number")
        if (name, False) not in known:
            raise ValueError(f"the optimiser has no hyperparameter {name!r}; it has {list(dict(known))}")
    values = {name: _checked(name, value) for name, value in settings.items()}

    def adjusted(state: Tree) -> Tree:
        if not _is_state(state) or values.keys().isdisjoint(state.names.settings):
            return state
        old = state.settings
        columns = [
            np.stack([values[name], np.float64(1)]) if name in values else old[:, i]
            for i, name in enumerate(state.names.settings)
        ]
        new = np.stack([np.asarray(c, like=old) if isinstance(c, np.ndarray) else c for c in columns], axis=1)
        return State(state.names, [state.count, new, *state.moments])

    return tree.map(adjusted, opt_state, is_leaf=_is_state)
