"""jit."""

from typing import Any

from flatgrad.ad.boundary import Flat, is_numeric
from flatgrad.ad.graph import stage


def jit(fun: Any, static_argnums: Any = (), static_argnames: Any = (), donate_argnums: Any = ()) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        static = {
            i: a
            for i, a in enumerate(args)
            if i in ([static_argnums] if isinstance(static_argnums, int) else static_argnums)
        }
        named = {k: kwargs.pop(k) for k in list(kwargs) if k in static_argnames}
        inputs = Flat(
            (tuple(None if i in static else a for i, a in enumerate(args)), kwargs),
            lambda x: is_numeric(x) and type(x) is not bool,
        )
        outputs = []

        def flat(*values: Any) -> Any:
            a, k = inputs.arguments(values)
            outputs.append(Flat(fun(*[static.get(i, x) for i, x in enumerate(a)], **k, **named)))
            return outputs[0].values

        values = stage(flat, inputs.types, "jit")(*inputs.values)
        return outputs[0].rebuild(values)

    return call
