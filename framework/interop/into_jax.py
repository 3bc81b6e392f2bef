"""The bridge to JAX: one JAX primitive, whose parameter is the BridgedOperation to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, is_inexact
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.types import Tree
from flatgrad.interop.operations import Bridge, BridgedCall, BridgedOperation, JvpStep, VjpStep, VmapStep, merged


def to_jax(f: Callable[..., Tree]) -> Callable[..., Any]:
    """Wrap a function of NumPy arrays as a JAX function with flatgrad's derivatives.

    The result works under ``jax.jit``, ``vmap``, ``grad`` and ``jvp``, nested in any order. It holds the compiled code,
    so make it once.

    Args:
        f: A function from trees to a tree of numbers. JAX's arrays reach it as NumPy arrays, and other leaves
            unchanged. It is compiled and runs on the CPU, and runs again for each derivative, so it must be
            deterministic.

    Returns:
        A function with the arguments of ``f``, which takes and returns JAX's arrays.

    Examples:
        >>> import jax  # doctest: +SKIP
        >>> cubes = fg.interop.to_jax(lambda x: np.sum(x**3))  # doctest: +SKIP
        >>> jax.jit(jax.grad(cubes))(jax.numpy.array([1.0, 2.0]))  # doctest: +SKIP
        Array([ 3., 12.], dtype=float32)
    """
    import jax

    bridge = Bridge(f, "to_jax")

    @functools.wraps(f, updated=())
    def in_jax(*args: object, **kwargs: object) -> Any:
        is_narrow = jax.dtypes.canonicalize_dtype(np.float64) != np.float64
        call = BridgedCall(bridge, (args, kwargs), lambda leaf: isinstance(leaf, jax.Array), is_narrow)
        return call.result(_bind(BridgedOperation(call), call.arrays_in((args, kwargs))))

    return in_jax


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    primitive = Primitive("flatgrad")
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(_infer)
    mlir.register_lowering(primitive, mlir.lower_fun(_call_back, multiple_results=True))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = _jvp, _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive


def _bind(operation: BridgedOperation, arrays: Sequence[Any]) -> list[Any]:
    return _primitive().bind(*arrays, operation=operation)


def _on_numpy(operation: BridgedOperation, *arrays: Any) -> list[np.ndarray]:
    return operation.run(list(map(np.asarray, arrays)))


def _evaluate(*arrays: Any, operation: BridgedOperation) -> list[Any]:
    import jax

    return jax.device_put(_on_numpy(operation, *arrays))


def _infer(*arrays: Any, operation: BridgedOperation) -> list[Any]:
    import jax

    types = operation.types([ArrayType(x.shape, x.dtype) for x in arrays])
    return [jax.core.ShapedArray(own.shape, own.dtype) for own in types]


def _call_back(*arrays: Any, operation: BridgedOperation) -> list[Any]:
    import jax

    return jax.pure_callback(functools.partial(_on_numpy, operation), _infer(*arrays, operation=operation), *arrays)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, operation: BridgedOperation) -> tuple[Any, Any]:
    import jax.numpy as jnp

    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    results = _bind(operation.then(VmapStep(tuple(axis is not None for axis in axes))), moved)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: BridgedOperation) -> tuple[Any, Any]:
    """The tangents come from a separate operation, so that reverse mode can transpose it without running it."""
    import jax
    from jax.interpreters import ad

    results = _bind(operation, primals)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    active = tuple(is_inexact(x.dtype) and type(dot) is not ad.Zero for x, dot in zip(primals, tangents, strict=True))
    floats = tuple(is_inexact(y.dtype) for y in results)
    if not (any(active) and any(floats)):
        return results, zeros
    return results, merged(floats, _bind(operation.then(JvpStep(active)), [*primals, *select(tangents, active)]), zeros)


def _transpose(cotangents: Sequence[Any], *arrays: Any, operation: BridgedOperation) -> list[Any]:
    """The transpose of a linear map is its pullback at any point. JAX's cotangents are the conjugates of ours."""
    import jax.numpy as jnp
    from jax.interpreters import ad

    linear, last = tuple(map(ad.is_undefined_primal, arrays)), operation.steps[-1] if operation.steps else None
    if type(last) is JvpStep and linear == (False,) * len(last.active) + (True,) * sum(last.active):
        pullback, point = operation.inner().then(VjpStep(last.active)), list(arrays[: len(last.active)])
    else:
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in select(arrays, linear)]
        pullback, point = operation.then(VjpStep(linear)), merged(linear, zeros, arrays)
    given = [jnp.conj(y) for y in map(ad.instantiate_zeros, cotangents) if is_inexact(y.dtype)]
    return merged(linear, list(map(jnp.conj, _bind(pullback, [*point, *given]))), [None] * len(arrays))
