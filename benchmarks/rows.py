"""What is compared with what, and the speed-up that flatgrad aims for."""

from typing import NamedTuple


class Row(NamedTuple):
    """``workload`` is a module of benchmarks/workloads. Its ``with_<contestant>(**options)`` gives the call to time."""

    name: str
    workload: str
    options: dict
    others: tuple = ("jax", "torch")
    goal: float | None = None
    peer: str | None = None  # whom the goal refers to; by default the fastest of the others
    rtol: float = 1e-4  # of each result, relative to its largest element
    cache: str | None = None  # "cold" or "warm": time a new process up to its first result

    @property
    def contestants(self):
        return ("flatgrad", *self.others)


SMALL, LARGE = {"sizes": [4, 32, 32, 2], "batch": 32}, {"sizes": [784, 512, 512, 10], "batch": 256}
# Adaptive solvers choose different steps, so their gradients agree only to a few times the tolerance.
NODE = Row("node", "node", {}, ("diffrax", "torchdiffeq"), goal=12, peer="diffrax", rtol=2e-2)
LORENZ = Row("lorenz_1000", "lorenz", {"members": 1000}, NODE.others, goal=1, rtol=2e-3)

ROWS = [
    Row("mlp_small", "mlp", SMALL, goal=5, peer="jax"),
    NODE,
    Row("loop", "loop", {}, ("jax", "torch", "c"), goal=0.7, peer="c", rtol=1e-9),
    Row("pinn", "pinn", {}, goal=2, peer="jax"),
    Row("mlp_large", "mlp", LARGE, goal=1),
    Row("adamw", "adamw", {}, goal=0.9, rtol=1e-5),
    Row("eager", "eager", SMALL, ("autograd", "jax", "torch"), goal=2, peer="autograd"),
    Row("cnn", "cnn", {}, goal=1),
    Row("lstm", "lstm", {}, goal=1),
    LORENZ,
    Row("gmm", "gmm", {}, goal=1, rtol=1e-9),
    Row("sparse_1e5", "sparse", {"n": 100_000}, ("scipy_argument", "jax", "torch"), goal=1, peer="jax"),
    Row("sparse_1e6", "sparse", {"n": 1_000_000}, ("scipy_argument", "jax", "torch"), goal=1, peer="jax"),
    Row("first_step_cold", "mlp", SMALL, goal=2, peer="jax", cache="cold"),
    Row("first_step_warm", "mlp", SMALL, goal=5, peer="jax", cache="warm"),
    NODE._replace(name="first_node_cold", goal=2, cache="cold"),
    NODE._replace(name="first_node_warm", goal=5, cache="warm"),
]

# "cpu" is flatgrad on the host, which checks the device's values where no peer is installed.
GPU_ROWS = [
    row._replace(others=("cpu", *row.others), goal=None, peer=None)
    for row in [*ROWS, LORENZ._replace(name="lorenz_10000", options={"members": 10_000})]
    if row.name in ("mlp_small", "mlp_large", "adamw", "node", "lorenz_10000")
]

EPOCH = Row("epoch", "epoch", {**SMALL, "steps": 256}, ("python_loop", "jax"), peer="jax", rtol=1e-3)
WIDTHS = [Row(f"width_{2**k}", "mlp", {"sizes": [4, 2**k, 2**k, 2], "batch": 32}) for k in range(3, 11)]
