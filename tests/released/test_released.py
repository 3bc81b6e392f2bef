"""What release 0.1.0 offered, pickled and saved still works. Never write the files in 0.1.0/ again.

That release made them, by running this file as a script.
"""

import functools
import importlib
import io
import json
import operator
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy
from oracles import assert_same
from public import MODULES, public_names, signature

import flatgrad as fg
from flatgrad import layers, ode, optim, sparse

KEPT = Path(__file__).with_name("0.1.0")
X = np.linspace(-1, 1, 48).reshape(2, 6, 4)


def public(path):
    module, name = path.split(":")
    return operator.attrgetter(name)(importlib.import_module(module))


def parameters(thing):
    """Each parameter as the reference writes it. A constructor of an exception has none."""
    text = signature(thing)[1:-1]
    return text.split(", ") if text else []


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
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return globals()[name] if module == "__main__" else super().find_class(module, name)


@functools.cache
def kept_pickles():
    return pickle.loads((KEPT / "pickles.pickle").read_bytes())


def unpickled(name):
    return Unpickler(io.BytesIO(kept_pickles()[name])).load()


def test_every_name_imports_and_takes_the_same_arguments():
    for path, old in json.loads((KEPT / "names.json").read_text()).items():
        new = parameters(public(path))
        positional = old[: old.index("*")] if "*" in old else [p for p in old if not p.startswith("**")]
        assert [p.partition("=")[0] for p in new[: len(positional)]] == [p.partition("=")[0] for p in positional], path
        for parameter in old:  # a required one may gain a default
            assert any(parameter in (own, own.partition("=")[0]) for own in new), f"{path}: {parameter}"


def test_a_pickled_name_is_the_same_thing():
    for path, thing in unpickled("names").items():
        assert thing is public(path), path


@pytest.mark.parametrize("name", THINGS)
def test_a_pickle_works_as_a_new_one_does(name):
    if name == "minimum" and np.lib.NumpyVersion(scipy.__version__) >= "1.18.0":
        pytest.skip("it holds a LinearOperator, and SciPy 1.18 cannot read those of earlier versions")
    make, use = THINGS[name]
    assert_same(use(unpickled(name)), use(make()), rtol=1e-7)


def test_a_seed_gives_the_same_network():
    assert_same(called(network()), fg.load(KEPT / "saved.safetensors")["output"])


def test_a_saved_optimiser_continues():
    saved = fg.load(KEPT / "saved.safetensors", like={"descent": descend(0), "output": called(network())})
    assert_same(descend(3, saved["descent"])[0], descend(6)[0])


if __name__ == "__main__":
    names = {f"{module}:{key}": thing for module in MODULES for key, thing in public_names(module).items()}
    lines = [f"{json.dumps(path)}: {json.dumps(parameters(thing))}" for path, thing in names.items()]
    (KEPT / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    things = {name: make() for name, (make, _) in THINGS.items()} | {"names": names}
    (KEPT / "pickles.pickle").write_bytes(pickle.dumps({name: pickle.dumps(thing) for name, thing in things.items()}))
    fg.save(KEPT / "saved.safetensors", {"descent": descend(3), "output": called(network())})
