"""The base class of layers: initialisation, shape checks that name the offending leaf, and printing."""

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeGuard

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.core import tree, untraced
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Key, Shape, Tree, UserArray
from flatgrad.ad.numpy.boundary import Flat, is_array, to_value
from flatgrad.ad.numpy.handle import is_handle
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.python import as_written
from flatgrad.layers import changes
from flatgrad.layers.edits import CACHE, until_edited
from flatgrad.layers.initializers import Initializer, kept_complex

Named: TypeAlias = Mapping[str, Any]  # the parameters or the state of a layer: arrays, and those of its sublayers
Seed: TypeAlias = int | np.random.Generator | Key
Path: TypeAlias = str | tuple[str | int, ...]  # an attribute's name, then indices or keys if it is a list or a dict


class LayerError(ValueError):
    """A layer got the wrong input, parameters or state. Each enclosing layer adds a name to ``path``."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path

    def __str__(self) -> str:
        path = ".".join(self.path).replace(".[", "[")
        return f"{path}: {self.args[0]}" if path else self.args[0]


@contextlib.contextmanager
def within(name: str) -> Iterator[None]:
    """Prefix a sublayer's name to the path of any LayerError raised in the block."""
    try:
        yield
    except LayerError as error:
        error.path = (name, *error.path)
        raise


class Parameter:
    """Declares a trainable array of a layer. Assign it to an attribute in the layer's ``__init__``.

    Args:
        shape: The array's shape, or its length.
        init: An initialiser ``init(rng, shape, dtype)``, such as `zeros` or ``he_normal()``.

    Examples:
        >>> layer = fg.layers.Layer()
        >>> layer.gain = fg.layers.Parameter((2, 3), fg.layers.ones)
        >>> layer.init(0)[0]["gain"].shape
        (2, 3)
    """

    _is_fixed = True  # immutable, so jit puts no guard on its attributes

    def __init__(self, shape: int | Sequence[int], init: Initializer) -> None:
        self.shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        self.initializer = init
        try:
            signature_of(init).bind("rng", "shape", "dtype")
        except TypeError:
            raise TypeError(
                f"an initialiser is a function of (rng, shape, dtype), such as zeros, constant(0.1) or he_normal() "
                f"with its parentheses, not {name_of(init)}"
            ) from None


class Layer:
    """The base class of layers. A layer holds only configuration; its parameters and state are passed to each call.

    ``layer.init(rng, dtype)`` returns ``(params, state)``, and ``layer(x, params, state)`` returns ``(y, state)``. A
    subclass defines ``forward``, and sets attributes that are a `Parameter`, a sublayer, or a list, tuple or dict of
    those.

    Examples:
        >>> class Scale(fg.layers.Layer):
        ...     def __init__(self, features):
        ...         self.gain = fg.layers.Parameter(features, fg.layers.ones)
        ...     def forward(self, x, params, state):
        ...         return x * params["gain"], state
        >>> Scale(2).init(0)
        ({'gain': array([1., 1.], dtype=float32)}, {})
    """

    _arguments: tuple[tuple[object, ...], dict[str, object]]
    _only_for_show = ("_arguments", CACHE)  # jit puts no guard on these attributes

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        layer = super().__new__(cls)
        layer._arguments = (args, kwargs)  # so that repr can show the constructor call
        return layer

    def __init_subclass__(cls, **options: object) -> None:
        """Wrap a subclass's own ``__call__``, so that it too reports its state changes to ``fit``."""
        super().__init_subclass__(**options)
        if inspect.isfunction(own := vars(cls).get("__call__")):

            @functools.wraps(own)
            def call(self: Layer, /, *args: object, **kwargs: object) -> Any:
                result = as_written(own)(self, *args, **kwargs)
                if len(args) > 2 or "state" in kwargs:
                    changes.note(lambda: self.label, kwargs["state"] if "state" in kwargs else args[2], result)
                return result

            cls.__call__ = call  # type: ignore[method-assign, assignment]

    def __init__(self) -> None:
        """Reject arguments for a subclass that defines no constructor; ``object`` would ignore them."""

    @until_edited
    def parts(self) -> dict[str, Any]:
        """The declared parameters and the sublayers, by name."""
        attributes = {name: value for name, value in vars(self).items() if name not in Layer._only_for_show}
        found = {name: value for name, value in attributes.items() if _holds_parts(value)}
        return {name: _as_part(value, f"{type(self).__name__}.{name}") for name, value in found.items()}

    def init(self, rng: Seed, dtype: DTypeLike = np.float32) -> tuple[Any, Any]:
        """Create the parameters and the state.

        An initialiser that returns complex numbers gives a parameter of the complex dtype of the same precision.

        Args:
            rng: An integer seed, a NumPy generator, or a key from ``flatgrad.random``. A seed or a key may be traced,
                so ``vmap(layer.init)`` makes an ensemble.
            dtype: The floating-point or complex dtype of the parameters.

        Returns:
            ``(params, state)``, two nested dicts.
        """
        if is_handle(rng):
            return self._init_on_host(rng, dtype)
        rng, dtype = np.random.default_rng(rng), np.dtype(dtype)
        if dtype_kind(dtype) not in "fc":
            raise TypeError(f"parameters need a floating-point or complex dtype, not {dtype}")
        params, state = {}, self.initial_state(rng, dtype)
        for name, part in self.parts.items():
            if isinstance(part, Parameter):
                drawn = part.initializer(rng, part.shape, dtype)
                params[name] = np.array(drawn, kept_complex(dtype, drawn), order="C")
                expect_shape(params[name], part.shape, f"the initialiser of {type(self).__name__}", name)
            else:
                params[name], state[name] = part.init(rng, dtype)
        return params, state

    def _init_on_host(self, seed: UserArray, dtype: DTypeLike) -> tuple[Named, Named]:
        """``init`` for a traced seed. Initialisers need a NumPy generator, so they run in a host callback."""

        def drawn(own: Array) -> Flat:
            with untraced():
                return Flat(Layer.init(self, np.random.default_rng(own[()]), dtype), is_array)

        if seed.dtype.kind not in "iu":
            raise TypeError(f"init takes an integer seed or a key, not {seed.dtype}")
        sample = drawn(np.zeros(1, int))
        values = host_call(to_value(seed), function=lambda own: drawn(own).values, types=tuple(sample.types))
        return sample.rebuild(values)

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        """Create the layer's own state, without that of its sublayers. Override it in a stateful layer.

        Args:
            rng: The generator to draw from.
            dtype: The dtype that was passed to ``init``.

        Returns:
            A dict of state entries, empty by default.
        """
        return {}

    def forward(self, x: Any, params: Named, state: Named) -> tuple[Any, Named]:
        """Compute the output. Every subclass overrides this, and users call the layer itself.

        Args:
            x: The input.
            params: A dict with an entry for each parameter and sublayer. Its names and shapes have been checked.
            state: The state, which must not be modified in place.

        Returns:
            ``(y, new_state)``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, params, state)")

    def __call__(self, x: Tree, params: Any, state: Any, **options: object) -> tuple[Any, Named]:
        result = as_written(self.forward)(x, self.checked(params), state, **options)
        changes.note(lambda: self.label, state, result)
        return result

    def apply(self, name: Path, x: Tree, params: Named, state: Named, **options: Tree) -> tuple[Any, Named]:
        """Run a sublayer from within ``forward``.

        Args:
            name: The sublayer's attribute name, or a path: ``("blocks", 2)`` means ``self.blocks[2]``.
            x: The sublayer's input.
            params: The parameters of this layer, not of the sublayer.
            state: The state of this layer, not of the sublayer.
            **options: Passed to the sublayer, such as ``mask``.

        Returns:
            The sublayer's output, and this layer's new state.
        """
        first, *rest = _steps(name)
        old = state.get(first, {}) if state else {}
        part = self.parts[first]
        with within(first):
            run = functools.partial(part.apply, tuple(rest)) if rest else as_written(part)
            y, new = run(x, params[first], old, **options)
        if not isinstance(part, Layer):
            changes.note(lambda: type(part).__name__, old, (y, new))
        return y, state if new is old else {**(state or {}), first: new}

    def checked(self, params: Any) -> dict[str, Any]:
        """Check the names and shapes of ``params``, and return a dict with an entry for each part.

        A sublayer that has no parameters may be missing from ``params``.
        """
        if params is not None and not hasattr(params, "keys"):
            raise LayerError(
                f"{self.label} expected its parameters as a dict or ComponentArray, found {type(params).__name__}; "
                "call it as layer(x, params, state)"
            )
        names, parts = [] if params is None else list(params.keys()), self.parts
        if any(name not in parts for name in names):
            raise LayerError(f"{self.label} expected the parameters {list(self.parts)}, found {names}")
        own: dict[str, Any] = {name: params[name] if name in names else {} for name in parts}
        for name, part in parts.items():
            if isinstance(part, Parameter):
                if name not in names:
                    raise LayerError(f"missing from the parameters of {self.label}", name)
                own[name] = as_array(own[name])
                expect_shape(own[name], part.shape, name)
            elif isinstance(part, _Collection):
                with within(name):
                    own[name] = part.checked(own[name])
        return own

    def checked_input(self, x: Tree, *axes: int | str) -> Array:
        """Convert an input to an array and check its shape.

        Args:
            x: The input.
            *axes: One entry for each axis: a length, a name such as ``"batch"`` for any length, or ``"..."`` for any
                number of axes.

        Returns:
            ``x`` as an array.

        Raises:
            ValueError: If the shape does not match. The message names the layer and both shapes.
        """
        x = as_array(x)
        wanted = list(axes)
        if "..." in axes:
            at = axes.index("...")
            wanted[at : at + 1] = ["any"] * (x.ndim - len(axes) + 1)
        if len(wanted) != x.ndim or not all(isinstance(n, str) or n == m for n, m in zip(wanted, x.shape, strict=True)):
            raise LayerError(f"{self.label} expected an input of shape ({', '.join(map(str, axes))}), found {x.shape}")
        return x

    def checked_state(self, state: Named, *names: str) -> list[Any]:
        """Return the named entries of the state, or raise an error that names the missing one."""
        for name in names:
            if not state or name not in state:
                raise LayerError(f"missing from the state of {self.label}; pass the state that init gave", name)
        return [state[name] for name in names]

    def checked_mask(self, mask: ArrayLike, shape: Shape) -> Array:
        """Check that ``mask`` is boolean, and broadcast it to ``shape``."""
        mask = as_array(mask)
        fits = mask.ndim <= len(shape) and all(n in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False))
        if mask.dtype != bool or not fits:
            raise LayerError(
                f"{self.label} expected a boolean mask that broadcasts to {shape}, "
                f"found {mask.dtype} of shape {mask.shape}"
            )
        return np.broadcast_to(mask, shape)

    @property
    def label(self) -> str:
        """The constructor call without its sublayers, for printing and for error messages."""
        args, kwargs = self._arguments
        shown = [name_of(a) for a in args if not _holds_parts(a)]
        shown += [f"{key}={name_of(a)}" for key, a in kwargs.items() if not _holds_parts(a)]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __repr__(self) -> str:
        lines = list(_lines(self, "", "", ""))
        width = max(len(text) for text, _ in lines)
        return "\n".join(
            f"{text:<{width}}  # {count:,} parameter{'s' * (count != 1)}" if count else text for text, count in lines
        )


class Function(Layer):
    """A plain function as a layer with no parameters."""

    def __init__(self, function: Callable[..., Tree]) -> None:
        self.function = function

    @property
    def label(self) -> str:
        return name_of(self.function)

    def forward(self, x: Tree, params: Named, state: Named) -> tuple[Tree, Named]:
        return as_written(self.function)(x), state


class _Collection(Layer):
    """Wraps a list, tuple or dict attribute of a layer. Its parameters and state are a list or a dict too."""

    def __init__(self, items: Sequence[Tree] | Mapping[str, Tree], name: str) -> None:
        self.keyed = isinstance(items, Mapping)
        named = dict(items) if isinstance(items, Mapping) else {f"[{i}]": item for i, item in enumerate(items)}
        self.name = name
        self.parts = {key: _as_part(item, f"{name}.{key}".replace(".[", "[")) for key, item in named.items()}

    @property
    def label(self) -> str:
        return "dict()" if self.keyed else "list()"

    def named(self, items: Any) -> Named:
        """Convert parameters or a state to a dict by part name. ``listed`` is the inverse."""
        if items is None or (type(items) is dict and not items):
            return {}
        if self.keyed:
            return items
        if not isinstance(items, list | tuple) or len(items) != len(self.parts):
            found = len(items) if isinstance(items, list | tuple) else type(items).__name__
            raise LayerError(f"expected a list of {len(self.parts)}, found {found}")
        return dict(zip(self.parts, items, strict=True))

    def listed(self, named: Named) -> Named | list[Tree]:
        return named if self.keyed else [named.get(name, {}) for name in self.parts]

    def init(self, rng: Seed, dtype: DTypeLike = np.float32) -> tuple[Any, Any]:
        params, state = super().init(rng, dtype)
        return self.listed(params), self.listed(state)

    def checked(self, params: Any) -> Any:
        return self.listed(super().checked(self.named(params)))

    def __call__(self, x: Tree, params: Tree, state: Tree, /, **options: object) -> tuple[Tree, Named]:  # type: ignore[override]
        raise LayerError(f"{self.name} holds several sublayers; run one with apply((name, index), x, params, state)")

    def apply(self, name: Path, x: Tree, params: Tree, state: Tree, **options: object) -> tuple[Tree, Any]:
        key, *rest = _steps(name)
        if not self.keyed:
            key = list(self.parts)[key]
        old = self.named(state)
        y, new = super().apply((key, *rest), x, self.named(params), old, **options)
        return y, state if new is old else self.listed(new)


def map_sublayer_states(layer: Layer, state: Any, change: Callable[[Layer, Any], Tree]) -> Any:
    """Return a layer's state with each sublayer's entry replaced by ``change(sublayer, entry)``."""
    named = layer.named(state) if isinstance(layer, _Collection) else state or {}
    members = {name: part for name, part in layer.parts.items() if isinstance(part, Layer)}
    new = {**named, **{name: change(part, named.get(name, {})) for name, part in members.items()}}
    return layer.listed(new) if isinstance(layer, _Collection) else new


def is_layer(x: object) -> TypeGuard[Layer]:
    """Whether ``x`` follows the layer protocol: it is callable and has ``init``. It need not subclass Layer."""
    return callable(x) and hasattr(x, "init") and not isinstance(x, type)


def _is_part(x: object) -> bool:
    return isinstance(x, Parameter) or is_layer(x)


def _steps(path: Path) -> tuple[Any, ...]:
    return path if isinstance(path, tuple) else (path,)


def _holds_parts(x: Tree) -> bool:
    return any(map(_is_part, tree.leaves(x, _is_part)))


def _as_part(value: Tree, name: str) -> Layer | Parameter:
    if isinstance(value, Parameter) or is_layer(value):
        return value
    if isinstance(value, list | tuple | dict):
        return _Collection(value, name)
    if callable(value) and not _holds_parts(value):
        return Function(value)
    advice = "keep layers and parameters in lists, tuples and dicts that hold nothing else but functions"
    raise TypeError(f"{name} is a {type(value).__name__}; {advice}")


def as_array(x: Any) -> Array:
    """Convert ``x`` to an array. An array is returned unchanged, so that it stays on its device."""
    return x if is_array(x) and x.dtype != object else asarray(x)


def expect_shape(array: Array, shape: tuple[int, ...], *path: str) -> None:
    if array.shape != shape:
        raise LayerError(f"expected shape {shape}, found {array.shape}", *path)


def positive(name: str, n: object) -> int:
    """Check that a constructor argument is a positive integer."""
    if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
        raise ValueError(f"{name} must be a positive integer, not {n!r}")
    return int(n)


def probability(name: str, p: float) -> float:
    """Check that a constructor argument is in [0, 1]. A Python float is returned, so it promotes no array."""
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {p!r}")
    return float(p)


def parameter_count(layer: Layer | Parameter) -> int:
    """Count the elements of all the parameters that ``layer.init`` creates.

    Args:
        layer: A layer or a `Parameter`.

    Returns:
        The number of elements. The state is not counted.

    Examples:
        >>> fg.layers.parameter_count(fg.layers.Dense(4, 16))
        80
    """
    if isinstance(layer, Parameter):
        return math.prod(layer.shape)
    if type(layer).init in (Layer.init, _Collection.init):
        return sum(map(parameter_count, layer.parts.values()))
    return sum(np.size(leaf) for leaf in tree.leaves(layer.init(np.random.default_rng(0), np.float32)[0]))


def name_of(argument: object) -> str:
    return argument.__name__ if hasattr(argument, "__name__") else repr(argument)


def _lines(layer: Layer, indent: str, before: str, after: str) -> Iterator[tuple[str, int]]:
    """Each line of a printed layer, with the number of parameters to show beside it."""
    label, parts = (layer.label, layer.parts) if isinstance(layer, Layer) else (f"{type(layer).__name__}()", {})
    members = {name: part for name, part in parts.items() if is_layer(part)}
    if members:
        yield indent + before + label[:-1] + "," * (not label.endswith("()")), 0
        for name, member in members.items():
            yield from _lines(member, indent + "    ", "" if name.startswith("[") else f"{name}=", ",")
    yield indent + (")" if members else before + label) + after, parameter_count(layer)
