"""What is compared with what, and the speed-up that flatgrad aims for."""

import math
from typing import NamedTuple


class Row(NamedTuple):
    """``workload`` is a module of benchmarks/workloads. Its ``with_<contestant>(**options)`` gives the call to time."""

    name: str
    workload: str
    options: dict
    others: tuple = ("jax", "torch")
    goal: float | None = None
    peer: str | None = None  # whom the goal refers to; by default the fastest of the others
    rtol: float | tuple = 1e-4  # of each result, relative to its norm; one for all, or one for each
    cache: str | None = None  # "cold" or "warm": time a new process up to its first result
    blind: bool = False  # written without a look at how flatgrad compiles
    norm: float = math.inf  # its order

    @property
    def contestants(self):
        return ("flatgrad", *self.others)


SMALL, LARGE = {"sizes": [4, 32, 32, 2], "batch": 32}, {"sizes": [784, 512, 512, 10], "batch": 256}
DEEP = {"sizes": [16 + 7 * i % 50 for i in range(41)], "batch": 32}
# The peers size their steps for the state alone, which leaves their gradients 6% and 33% off. So only the losses are
# compared; tests/framework/ode holds flatgrad's gradient to that of a tight solve, for many networks.
NODE = Row("node", "node", {}, ("diffrax", "torchdiffeq"), goal=5, peer="diffrax", rtol=(2e-2, math.inf))
# The posterior means agree up to sampling error.
REGRESSION = Row("nuts_regression", "posteriors", {"model": "regression"}, ("numpyro",), goal=3, rtol=3e-2)
LYNX_HARE = REGRESSION._replace(name="nuts_ode", options={"model": "lynx_hare"})


def _model(name, on_cpu, on_gpu, goals, rtol=1e-3):
    """Its row on the CPU and on the GPU."""
    options = [{"program": name, **sizes} for sizes in (on_cpu, on_gpu)]
    return [Row(name, "models", o, ("jax",), goal, rtol=rtol) for o, goal in zip(options, goals, strict=True)]


def _ensemble(name, members, goals):
    rows = zip(members, goals, strict=True)
    return [Row(name, "lorenz", {"members": n}, ("diffrax",), goal, rtol=2e-3) for n, goal in rows]


MODELS, GPU_MODELS = zip(
    _model("reduce", {"n": 4 * 10**6}, {"n": 10**8}, (6, 2)),
    _model("softmax_rows", {"n": 1024}, {"n": 8192}, (2, 1.2)),
    _model("mlp_mid", {"n": 128, "batch": 256}, {"n": 1024, "batch": 4096}, (2, 1)),
    _model(
        "transformer",
        {"batch": 8, "tokens": 64, "width": 64, "heads": 4},
        {"batch": 16, "tokens": 512, "width": 512, "heads": 8},
        (2, 1),
        rtol=5e-3,  # rounding puts a few of ReLU's inputs on the other side of zero
    ),
    _model("convnet", {"batch": 16, "channels": 32}, {"batch": 128, "channels": 64}, (2, 0.9)),
    _model("recurrent", {"steps": 100, "batch": 32, "width": 64}, {"steps": 200, "batch": 64, "width": 256}, (3, 1.2)),
    _model("wave", {"n": 192}, {"n": 1024}, (3.5, 1.5)),
    _model("heat_slices", {"n": 192}, {"n": 1024}, (3.5, 1.5)),
    _model("spectral", {"n": 64}, {"n": 512}, (1.5, 1)),
    _model("pairs", {"n": 1000}, {"n": 8192}, (5, 1.5)),
    _model("gaussian_process", {"n": 500}, {"n": 4096}, (2, 1), rtol=1e-8),
    _model("embedding", {"rows": 10**4, "pairs": 3 * 10**4}, {"rows": 10**5, "pairs": 10**6}, (2.5, 1)),
    _model("node_batch", {"batch": 64, "n": 32}, {"batch": 1024, "n": 128}, (4, 1.5)),
    _model("node_members", {"members": 256}, {"members": 4096}, (12, 5)),
    _ensemble("lorenz", (1000, 10_000), (12, 22)),
    _ensemble("lorenz_many", (10_000, 500_000), (12, 15)),
    _model("paths", {"n": 10**4}, {"n": 10**6}, (6, 2), rtol=5e-2),  # sampling error
    strict=True,
)

ROWS = [
    Row("mlp_small", "mlp", SMALL, goal=8, peer="jax"),
    NODE,
    Row("loop", "loop", {}, ("jax", "torch", "c"), goal=0.7, peer="c", rtol=1e-9),
    Row("pinn", "pinn", {}, goal=4, peer="jax"),
    Row("mlp_large", "mlp", LARGE, goal=1.1, peer="jax"),
    Row("adamw", "adamw", {}, goal=0.9, rtol=1e-5),
    Row("eager", "eager", SMALL, ("autograd", "jax", "torch"), goal=1),
    Row("cnn", "cnn", {}, goal=1),
    Row("lstm", "lstm", {}, goal=1),
    Row("gmm", "gmm", {}, goal=1, rtol=1e-9),
    Row("sparse_1e5", "sparse", {"n": 100_000}, ("scipy_argument", "jax", "torch"), goal=1, peer="jax"),
    Row("sparse_1e6", "sparse", {"n": 1_000_000}, ("scipy_argument", "jax", "torch"), goal=1, peer="jax"),
    Row("roots", "roots", {"n": 10_000}, ("optimistix",), goal=3, rtol=1e-8),
    Row("curve", "curve", {}, ("optimistix",), goal=3, rtol=1e-6),
    Row("curve_fit", "curve", {}, ("scipy",), goal=10, rtol=1e-6),
    Row("sparse_hessian", "sparse_hessian", {"n": 50_000}, ("ten_gradients",), goal=1, rtol=1e-12),
    Row("stiff_2048", "brusselator", {}, ("scipy",), goal=1),
    Row("stiff_gradient", "brusselator", {"gradient": True}, ("solve",), goal=0.2),
    Row("sde_paths", "sde", {"paths": 10_000}, ("diffrax",), goal=3, rtol=5e-2),  # sampling error
    Row("gillespie", "gillespie", {}, ("numba",), goal=1, rtol=1e-9),
    REGRESSION,
    REGRESSION._replace(name="nuts_nutpie", others=("nutpie",), goal=1),
    LYNX_HARE,
    Row("first_step_cold", "mlp", SMALL, goal=2, peer="jax", cache="cold"),
    Row("first_step_warm", "mlp", SMALL, goal=5, peer="jax", cache="warm"),
    NODE._replace(name="first_node_cold", goal=2, cache="cold"),
    NODE._replace(name="first_node_warm", goal=5, cache="warm"),
    Row("first_deep", "mlp", DEEP, ("jax",), goal=1, rtol=1e-3, cache="cold"),
    Row("first_leaves", "leaves", {"count": 300}, ("jax",), goal=1, cache="cold"),
    REGRESSION._replace(name="first_nuts", others=("numpyro", "nutpie"), goal=1, cache="cold"),
    LYNX_HARE._replace(name="first_nuts_ode", goal=1, cache="cold"),
]


def _program(name, peers, goal, rtol=1e-7, blind=False):
    return Row(name, "plain", {"program": name}, ("jax", *peers), goal, rtol=rtol, blind=blind)


PROGRAMS = [
    _program("rays", ["drjit"], 1),
    _program("det_lu", ["enzyme"], 1.2),
    _program("dtw", [], 1.5),
    _program("hmm", [], 2),
    _program("ba", ["casadi"], 2.5),
    _program("runoff", ["enzyme"], 1.1),
    _program("md", ["warp"], 3),
    _program("fdtd", [], 4),
    _program("lbm", [], 6),
    _program("topopt", [], 2)._replace(others=("scipy",)),
    # In float32, rounding puts a few of ReLU's inputs on the other side of zero, each of which moves one channel.
    _program("resnet", ["torch", "inductor"], 1, rtol=2e-3)._replace(norm=2),
    _program("gnn", ["torch"], 4, rtol=2e-3),
    _program("gpt", ["torch"], 1.7, rtol=2e-3),
    *(_program(name, ["enzyme"], 1, blind=True) for name in ("mortgages", "garch", "eikonal", "levinson", "plasma")),
]

GPU_PROGRAMS = [row._replace(others=("jax",), goal=None) for row in PROGRAMS if row.name in ("rays", "ba", "md")]

# "cpu" is flatgrad on the host, which checks the device's values where no peer is installed.
GPU_ROWS = [
    row._replace(others=("cpu", *row.others), goal=None, peer=None)
    for row in ROWS
    if row.name in ("mlp_small", "mlp_large", "adamw", "node")
]

EPOCH = Row("epoch", "epoch", {**SMALL, "steps": 256}, ("python_loop", "jax"), peer="jax", rtol=1e-3)
WIDTHS = [Row(f"width_{2**k}", "mlp", {"sizes": [4, 2**k, 2**k, 2], "batch": 32}) for k in range(3, 11)]
