"""Objects to pickle and save, written so that every release can run this file.

Each folder beside it was written by the commit or version of its name, and must never be written by another:
``python -c "from released import samples; samples.write('FOLDER')"``, with tests/ and that commit on the path.
"""

import dataclasses
import gzip
import importlib
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import scipy.sparse

import flatgrad as fg
from flatgrad import layers, ode, optim, sparse

X = np.linspace(-1, 1, 48).reshape(2, 6, 4)
V = X[0, 0]


def public_names():
    """Each public class and function, by ``module:name``."""
    names = ["flatgrad", *(f"flatgrad.{name}" for name in fg._MODULES if name not in ("numpy", "scipy"))]
    modules = map(importlib.import_module, names)
    return {f"{module.__name__}:{key}": getattr(module, key) for module in modules for key in module.__all__}


def parameters(thing):
    """Each parameter with its default, and a ``*`` before the keyword-only ones. An exception has none."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []

    def text(p):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.default is p.empty:
            return str(p.replace(annotation=p.empty))
        if dataclasses.is_dataclass(p.default):
            return f"{p.name}={type(p.default).__name__}()"
        is_object = callable(p.default) or hasattr(p.default, "init")
        return f"{p.name}={getattr(p.default, '__name__', '...') if is_object else repr(p.default)}"

    own = inspect.signature(thing).parameters.values()
    keywords = [text(p) for p in own if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return [*(text(p) for p in own if text(p) not in keywords), "*", *keywords]


def network():
    return layers.Chain(
        layers.Conv(4, 4, 3, layers.gelu, padding="same", weight_init=layers.he_normal()),
        layers.ConvTranspose(4, 4, 2, bias_init=layers.constant(0.5), weight_init=layers.normal(0.3)),
        layers.Parallel(np.add, layers.MaxPool(2, padding=1), layers.MeanPool(2, padding=1)),
        layers.SkipConnection(layers.Chain(layers.BatchNorm(4), layers.Dropout(0.25), np.sin)),
        layers.MultiHeadAttention(4, 2, causal=True),
        layers.Chain(layers.GroupNorm(4, 2), layers.LayerNorm(4), layers.RMSNorm(4)),
        layers.Recurrence(layers.LSTMCell(4, 3), return_sequence=True),
        layers.Recurrence(layers.GRUCell(3, 3), return_sequence=True, reverse=True),
        layers.Recurrence(layers.RNNCell(3, 3, weight_init=layers.uniform(0.5)), return_sequence=True),
        layers.Parallel(np.add, layers.GlobalMaxPool(), layers.GlobalMeanPool()),
        head=layers.Chain(layers.Flatten(), layers.Dense(3, 2, layers.relu)),
    )


def flat_vector():
    tied = np.array([1.0, 2.0])
    return fg.ComponentArray(a=tied, part={"b": tied, "w": np.ones((2, 2)), "n": np.arange(2)}, rate=0.5, name="text")


def optimizer():
    groups = {"x": optim.adamw(optim.cosine_decay_schedule(0.1, 9)), "y": optim.sgd(0.1, 0.9), "z": optim.lion(0.1)}
    labels = {"a": "x", "b": "y", "c": "z"}
    return optim.apply_if_finite(optim.MultiSteps(optim.partition(groups, labels), 2), 3)


def descend(steps, start=None):
    opt, params = optimizer(), fg.ComponentArray(a=np.ones(2), b=np.ones(3), c=1.0)
    params, opt_state = start or (params, opt.init(params))
    for _ in range(steps):
        updates, opt_state = opt.update(np.sin(params), opt_state, params)
        params = optim.apply_updates(params, updates)
    return params, opt_state


def decay(t, u, p):
    return -u


def jump(t, u, p):
    return u + 1


def solved(**options):
    solution = ode.solve(decay, np.ones(2), (0, 1), saveat=[0.5, 1], rtol=1e-8, atol=1e-10, **options)
    return solution.t, solution.u


def called(layer, x=X):
    return layer(x, *layer.init(0, np.float64))[0]


def looped(policy):
    return fg.grad(lambda x: fg.fori_loop(0, 5, lambda i, y: np.sin(y), x, checkpoint=policy))(1.0)


def fitted():
    params = fg.ComponentArray(w=np.array([1.0, -2.0]))
    return fg.fit(lambda p, *_: np.sum(p.w**2), params, optim.adam(0.1), epochs=3, progress=False)


class Blocks(layers.Layer):
    """A user's layer, with a list of layers."""

    def __init__(self):
        self.gain = layers.Parameter(4, layers.ones)
        self.blocks = [layers.Dense(4, 4), layers.Dense(4, 4, weight_init=layers.orthogonal())]

    def forward(self, x, params, state):
        return self.apply(("blocks", 1), x * params["gain"], params, state)


def used(thing, use):
    """A maker of the thing after its first use, when its caches are full."""

    def make():
        made = thing()
        use(made)
        return made

    return make, use


def square(x):
    return np.sum(x**2)


@fg.jit
def decorated(x):
    return np.cos(x)


def sine(x):
    return np.sin(x)


def sine_forward(x):
    return np.sin(x), x


def sine_backward(x, g):
    return (2 * g * np.cos(x),)


def sine_jvp(primals, tangents):
    return np.sin(primals[0]), 3 * tangents[0]


def with_vjp():
    f = fg.custom_vjp(sine)
    f.defvjp(sine_forward, sine_backward)
    return f


def with_jvp():
    f = fg.custom_jvp(sine)
    f.defjvp(sine_jvp)
    return f


def below_half(t, u, p):
    return u[0] - 0.5


def stepped(opt, opt_state=None):
    params = {"a": V, "b": 2 * V}
    extras = {"value": square(V), "grad": params, "value_fn": lambda p: square(p["a"]) + square(p["b"])}
    extras = extras if "search" in str(opt.init(params)) else {}
    return opt.update(params, opt.init(params) if opt_state is None else opt_state, params, **extras)


def optimizers():
    """Each public optimiser and transformation, by name."""
    sgd, mask = optim.sgd(0.1, 0.9), {"a": True, "b": False}
    required = {"max_linesearch_steps": 3, "every_k_schedule": 2, "max_consecutive_errors": 2, "mask": mask}
    required |= {"inner": sgd, "opt": sgd, "optimizer": sgd, "freeze_mask": mask, "step_size_fn": np.cos}
    required |= {"transforms": {True: sgd, False: optim.adam(0.1)}, "param_labels": mask}
    found = {"chain": optim.chain(optim.masked(sgd, mask), sgd)}
    for name in sorted({*optim.__all__} - {*NOT_OPTIMIZERS, *SCHEDULES, "chain"}):
        own = inspect.signature(getattr(optim, name)).parameters.values()
        found[name] = getattr(optim, name)(**{p.name: required.get(p.name, 0.5) for p in own if p.default is p.empty})
    return found


NOT_OPTIMIZERS = ["GradientTransformation", "adjust", "apply_updates", "global_norm", "hyperparameters", "loss_scale"]
NOT_OPTIMIZERS += ["skip_large_updates", "skip_not_finite", "value_and_grad_from_state"]
SCHEDULES = dict.fromkeys(["sin", "sin_decay2", "triangle", "triangle_decay2", "cosine_restarts"], (0.1, 1.0, 5))
SCHEDULES |= {
    "sin_exp": (0.1, 1.0, 5, 0.9),
    "triangle_exp": (0.1, 1.0, 5, 0.9),
    "constant_schedule": (0.1,),
    "polynomial_schedule": (1.0, 0.1, 2, 5),
    "linear_schedule": (1.0, 0.1, 5),
    "exponential_decay": (1.0, 5, 0.5),
    "cosine_decay_schedule": (1.0, 5),
    "join_schedules": ([np.sin, np.cos], [2]),
    "warmup_cosine_decay_schedule": (0.0, 1.0, 2, 5),
    "piecewise_constant_schedule": (1.0, {2: 0.5}),
    "piecewise_interpolate_schedule": ("cosine", 1.0, {2: 0.5}),
    "cosine_onecycle_schedule": (10, 1.0),
    "linear_onecycle_schedule": (10, 1.0),
}


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


def diffused(solver=None):
    options = {} if solver is None else {"solver": solver}
    return fg.sde.solve(decay, decay, np.ones(2), (0, 1), key=fg.random.key(0), dt=0.25, **options)


def mirrored(package):
    return importlib.import_module(f"flatgrad.scipy.{package}")


def complex_vector():
    return fg.ComponentArray(real=np.ones(2), wave=np.array([1j]), pair=(np.ones(1), [np.zeros(2), None]))


def matrix():
    return scipy.sparse.csr_array(np.triu(X[0, :4]))


def saved_tree():
    tied = np.arange(3.0)
    leaves = [np.float16([1, 2]), np.array([1j]), np.int8(3), 0.5, 2j, "text", None, True, (tied, tied)]
    return {"descent": descend(3), "vector": flat_vector(), "leaves": leaves, "layers": network().init(0)}


def trained(path, epochs, resume=False):
    params, loss = fg.ComponentArray(w=np.array([1.0, -2.0])), lambda p, *_: np.sum(p.w**2)
    return fg.fit(loss, params, optim.adam(0.1), epochs=epochs, path=path, resume=resume, progress=False)


# How to make each thing, and the numbers that it gives when it is used.
THINGS = {
    "layers": (network, called),
    "embedding": (lambda: layers.Embedding(5, 2), lambda layer: called(layer, [4, 0])),
    "flat vector": (flat_vector, lambda p: (p.data, p.part.b, p.part.n, p.axes is flat_vector().axes)),
    "optimiser's state": (lambda: descend(3), lambda start: descend(3, start)[0]),
    "identity": (optim.identity, lambda opt: optim.chain(opt, optim.sgd(0.5)).init(1.0).settings),
    "run": (fitted, lambda run: (run.params, run.opt_state, run.history["loss"], run.best_loss, run.epoch)),
    "minimum": (lambda: fg.minimize(lambda p: (p["x"] - 3) ** 2, {"x": 0.0}, jit=False), lambda found: found.params),
    "jit": (lambda: fg.jit(np.sin), lambda f: f(X)),
    "policies": (lambda: [fg.Periodic(2), fg.Binomial(2)], lambda policies: [looped(own) for own in policies]),
    "sparse": (lambda: sparse.csr_array(np.triu(X[0, :4])), lambda matrix: matrix @ X[1, 0]),
    "solution": (
        lambda: ode.solve(decay, np.ones(2), (0, 1), saveat=[0.5, 1], rtol=1e-8, atol=1e-10),
        lambda solution: (solution.t, solution.u, solution.u_end, solution.ok),
    ),
    "solvers": (lambda: [ode.Tsit5(), ode.Rodas4()], lambda solvers: [solved(solver=own) for own in solvers]),
    "fixed steps": (ode.RK4, lambda solver: ode.solve(decay, 1.0, (0, 1), solver=solver, dt0=0.25).u_end),
    "adjoints": (
        lambda: [ode.DiscreteAdjoint(fg.Periodic(2)), ode.InterpolatingAdjoint()],
        lambda adjoints: [solved(adjoint=own) for own in adjoints],
    ),
    "callback": (lambda: ode.PresetTimeCallback([0.25], jump), lambda callback: solved(callbacks=[callback])),
    "neural ODE": (lambda: ode.NeuralODE(layers.Dense(4, 4), (0, 0.1), rtol=1e-8), lambda layer: called(layer, X[0])),
    "errors": (lambda: [fg.TraceError("a"), ode.SolveError("b")], lambda errors: [str(e) in "ab" for e in errors]),
    "used layers": used(network, called),
    "user's layer": used(Blocks, called),
    "weight norms": used(lambda: layers.WeightNorm(layers.Dense(4, 2)), called),
    "spectral norm": used(lambda: layers.SpectralNorm(layers.Dense(4, 2)), called),
    "upsample": used(lambda: layers.Upsample(2), called),
    "layer's state": (lambda: network().init(0), lambda both: network()(X, *both)[0]),
    "layer's method": (lambda: layers.Dense(2, 2).init, lambda init: init(0)),
    "axes": (lambda: flat_vector().axes, lambda axes: axes is flat_vector().axes),
    "tied component": (lambda: flat_vector().part, lambda p: (p.b, p.w)),
    "complex vector": (complex_vector, lambda p: p.data),
    "restructure": (lambda: fg.destructure(X[0])[1], lambda restructure: restructure(X[1].ravel())),
    "structure": (lambda: fg.tree.flatten(1.0)[1], lambda structure: structure.unflatten([2.0])),
    "batches": (lambda: fg.batches({"x": np.arange(5)}, 2), lambda batches: list(batches(1))),
    "batches of lists": (lambda: fg.batches((V[:3], ["a", "b", "c"]), 2), lambda b: [str(x) for x in b(1)]),
    "optimisers": (optimizers, lambda opts: {name: stepped(opts[name])[0] for name in ("lbfgs", *opts)}),
    "optimisers' states": (
        lambda: {name: stepped(opt)[1] for name, opt in optimizers().items()},
        lambda states: {name: stepped(opt, states[name])[0] for name, opt in optimizers().items() if name in states},
    ),
    "scheduled optimiser": (optimizer, lambda opt: fg.tree.leaves(opt.init({"a": V, "b": V + 1, "c": V + 2}))),
    "schedules": (
        lambda: [getattr(optim, name)(*args) for name, args in SCHEDULES.items()],
        lambda schedules: [schedule(np.arange(7)) for schedule in schedules],
    ),
    "least squares": (lambda: fg.least_squares(lambda x: x - V, 0.0), tuple),
    "decorated": (lambda: decorated, lambda f: f is decorated),
    "jit of grad": (lambda: fg.jit(fg.grad(square)), lambda f: f(V)),
    "transforms": (
        lambda: [t(square) for t in (fg.grad, fg.value_and_grad, fg.jacobian, fg.hessian, fg.vmap, fg.checkpoint)],
        lambda functions: [f(V) for f in functions],
    ),
    "custom rules": (lambda: [with_vjp(), with_jvp()], lambda functions: [fg.grad(f)(1.0) for f in functions]),
    "used custom rules": used(lambda: [with_vjp(), with_jvp()], lambda functions: [fg.grad(f)(1.0) for f in functions]),
    "sparse gradient": (lambda: fg.grad(lambda a: square(a @ V))(matrix()), lambda a: a @ V),
    "sparse batch": (lambda: fg.vmap(lambda s: matrix() * s)(V), lambda stacked: stacked.data),
    "sparse Jacobian": (lambda: fg.jacobian(sine, sparse=True)(V), lambda a: a @ V),
    "dense solution": (lambda: ode.solve(decay, V, (0, 1), dense=True, rtol=1e-9, atol=1e-11), lambda own: own(0.3)),
    "dense tree": (
        lambda: ode.solve(lambda t, u, p: {"u": -u["u"]}, {"u": V}, (0, 1), dense=True, rtol=1e-9, atol=1e-11),
        lambda own: own(0.3),
    ),
    "Dop853": (lambda: ode.Dop853(), lambda solver: solved(solver=solver)),
    "crossing": (lambda: ode.ContinuousCallback(below_half, jump), lambda callback: solved(callbacks=[callback])),
    "SDE solution": (diffused, lambda solution: (solution.t, solution.u, solution.ok)),
    "SDE solvers": (
        lambda: [fg.sde.EulerMaruyama(), fg.sde.Milstein(), fg.sde.Heun()],
        lambda solvers: [diffused(solver).u for solver in solvers],
    ),
    "neural SDE": used(
        lambda: fg.sde.NeuralSDE(layers.Dense(4, 4), layers.Dense(4, 4), (0, 0.1), dt=0.05),
        lambda own: called(own, X[0]),
    ),
    "SciPy": (
        lambda: [mirrored("special").logsumexp, mirrored("interpolate").CubicSpline, mirrored("linalg").expm],
        lambda own: (fg.grad(own[0])(V), own[1](V, V**2)(-0.9), own[2](X[0, :4])),
    ),
    "layer's error": (lambda: raised(called, layers.Chain(layers.Dense(3, 3))), str),
    "forward-mode error": (lambda: raised(fg.jvp, with_vjp(), (1.0,), (1.0,)), lambda e: isinstance(e, fg.TraceError)),
    "convergence error": (lambda: fg.ConvergenceError("a"), repr),
}


def write(folder):
    """A thing that this release cannot make or pickle is left out."""
    folder, names, pickles = Path(folder), public_names(), {}
    folder.mkdir()
    lines = [f"{json.dumps(path)}: {json.dumps(parameters(thing))}" for path, thing in names.items()]
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, make in ({name: make for name, (make, _) in THINGS.items()} | {"names": public_names}).items():
        try:
            pickles[name] = pickle.dumps(make())
            pickle.loads(pickles[name])
        except Exception as error:
            pickles.pop(name, None)
            print(f"{name}: {error!r}")
    (folder / "pickles.pickle.gz").write_bytes(gzip.compress(pickle.dumps(pickles)))
    fg.save(folder / "saved.safetensors", saved_tree() | {"output": called(network())})
    trained(folder / "run.safetensors", 2)
