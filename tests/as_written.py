"""Checks of plain Python under every transform, against CPython itself."""

import importlib.util
import sys

import numpy as np
from oracles import assert_same, check_batched, check_derivatives, copied

import flatgrad as fg
from flatgrad.ad.core.graph import stage
from flatgrad.ad.numpy.boundary import Flat
from flatgrad.ad.python import as_written

X = np.array([0.3, 0.8, 0.55, 0.12])


def loaded(source, path):
    """The module with this source, from a file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def graph_of(f, *args):
    """What jit would compile, and its inputs and outputs."""
    inputs, outputs = Flat(args), []

    def flat(*values):
        outputs.append(Flat(as_written(f)(*inputs.arguments(values))))
        return outputs[0].values

    return stage(flat, inputs.types, "jit"), inputs, outputs[0]


def size_of(f, *args):
    return sum(1 for _ in graph_of(f, *args)[0].graph.walk())


def recorded(f):
    """As jit, but with the graph run on NumPy, which spares the C compiler."""

    def call(*args):
        closure, inputs, outputs = graph_of(f, *args)
        with np.errstate(all="ignore"):
            return outputs.rebuild(closure(*inputs.values))

    return call


def check(f, *args, batched=True, order=1):
    """The value is CPython's and the derivatives are those of finite differences: plain, recorded and batched."""
    args = args or (X,)
    expected = f(*copied(args))
    assert_same(recorded(f)(*args), expected, rtol=1e-11, atol=1e-12)
    check_derivatives(f, args)

    def staged(*own):
        return fg.checkpoint(f)(*own)

    check_derivatives(staged, args, order)
    if batched:
        check_batched(f, args)


def compiles_once(f, *args):
    """The graph is no larger for many more iterations. ``f`` takes their number last."""
    args = args or (X,)
    few, many = (size_of(lambda *own, n=n: f(*own, n), *args) for n in (300, 3000))
    assert many <= few + 2
    check(lambda *own: f(*own, 70), *args, batched=False)
    assert_same(fg.jit(lambda *own: f(*own, 300))(*args), f(*copied(args), 300), rtol=1e-9, atol=1e-11)
