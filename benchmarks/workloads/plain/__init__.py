"""Programs in plain Python, as a scientist writes them, each beside its fastest form in other libraries.

A module's docstring is its line in the table. It has

- ``data(**sizes)``: the arguments, of which the first is differentiated;
- ``program``: the NumPy function, or ``make_program(*arguments)`` if that closes over a set-up;
- ``for_<peer>(library, ...)``: the peer's function. CasADi, Dr.Jit, SciPy and Warp get the arguments too, and give the
  whole call;
- ``derive(library, f)``, if the result is not a value and its gradient;
- ``vary(*arguments)``, if they must change between calls.
"""

import functools
import importlib
import sys

import numpy as np


def load(program):
    return importlib.import_module(f"{__name__}.{program}")


def leaves(tree):
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, list | tuple) else [tree]


def _mapped(f, tree):
    return type(tree)(_mapped(f, branch) for branch in tree) if isinstance(tree, list | tuple) else f(tree)


def as_written(module, args):
    return module.make_program(*args) if hasattr(module, "make_program") else module.program


def derived(module, lib, f):
    return module.derive(lib, f) if hasattr(module, "derive") else lib.value_and_grad(f)


def _compiled(module, lib, f):
    return lib.jit(derived(module, lib, f))


def with_flatgrad(program, gpu=False, **sizes):
    import flatgrad as fg

    module = load(program)
    args = module.data(**sizes)
    f, vary = _compiled(module, fg, as_written(module, args)), getattr(module, "vary", lambda *_: None)
    args = fg.to_gpu(args) if gpu else args

    def call():
        vary(*args)
        results = leaves(f(*args))
        if gpu:
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return results

    return call


def _through_jax(form, program, gpu=False, **sizes):
    import jax

    module = load(program)
    args = module.data(**sizes)
    jax.config.update("jax_enable_x64", leaves(args)[0].dtype == np.float64)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    f, args = _compiled(module, jax, getattr(module, f"for_{form}")(jax, jax.numpy)), jax.device_put(args)
    if gpu:
        return lambda: leaves(jax.block_until_ready(f(*args)))
    return lambda: [np.asarray(leaf) for leaf in leaves(f(*args))]


def with_torch(program, compiled=False, **sizes):
    import torch

    module = load(program)
    f, args = module.for_torch(torch), _mapped(torch.from_numpy, module.data(**sizes))
    f, wanted = torch.compile(f) if compiled else f, [leaf.requires_grad_() for leaf in leaves(args[0])]

    def call():
        value = f(*args)
        return [a.numpy() for a in (value.detach(), *torch.autograd.grad(value, wanted))]

    return call


def _whole_call(peer, program, **sizes):
    module = load(program)
    return getattr(module, f"for_{peer}")(importlib.import_module(peer), *module.data(**sizes))


with_jax = functools.partial(_through_jax, "jax")
with_enzyme = functools.partial(_through_jax, "enzyme")
with_inductor = functools.partial(with_torch, compiled=True)
with_casadi = functools.partial(_whole_call, "casadi")
with_drjit = functools.partial(_whole_call, "drjit")
with_scipy = functools.partial(_whole_call, "scipy")
with_warp = functools.partial(_whole_call, "warp")
