"""What the compiler makes of a function, at each of its levels."""

import numpy as np

import flatgrad as fg
from flatgrad.ad.compiler.graph.preparing import prepared
from flatgrad.ad.compiler.ir.printer import printed
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.compiler.target import Target
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import stage
from flatgrad.ad.numpy.boundary import Flat, to_user
from flatgrad.ad.python import as_written


def recorded(f, *args):
    def flat(*values):
        return Flat(as_written(f)(*map(to_user, values))).values

    return stage(flat, [type_of(np.asarray(a)) for a in args], "jit")


def graph_of(f, *args):
    return prepared(recorded(f, *args), Target(64)).graph


def on_numpy(f, *args):
    """The results of the graph that would be lowered."""
    with np.errstate(all="ignore"):
        return prepared(recorded(f, *args), Target(64))(*args)


def ir_of(f, *args):
    """The printed IR, once the compiled function has given NumPy's result."""
    found, expected = (fg.tree.leaves(g(*map(np.copy, args))) for g in (fg.jit(f), f))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)
    return printed(Compiled(recorded(f, *args), [False] * len(args), {}).code.main)


def maps(graph):
    return [node.params["size"] for node in graph.walk() if node.primitive.name == "map"]
