"""Random programs on fields of several components, in time loops. The oracles are NumPy and plain grad."""

import os
import random

import numpy as np
import pytest
from as_written import loaded

import flatgrad as fg

PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 200))


def program(seed):
    """The source of ``f(F, g)``, and the shape of ``F``. ``g`` has that of a component."""
    r = random.Random(seed)
    k, nx, ny = shape = r.choice([2, 3, 5, 9]), r.choice([33, 40, 64]), r.choice([32, 35, 47])

    def shift():
        return f"({r.randint(-2, 2)}, {r.randint(-2, 2)})"

    def component(depth=2):
        if not depth:
            return r.choice(["g", "u", f"F[{r.randrange(k)}]", f"G[{r.randrange(k)}]"])
        a, b = component(depth - 1), component(r.randrange(depth))
        return r.choice(
            [
                f"np.roll({a}, {shift()}, axis=(0, 1))",
                f"np.roll({a}, {r.randint(-1, 1)}, axis={r.randrange(2)})",
                f"np.pad({a}[1:, :-1], ((0, 1), (1, 0)), constant_values={r.choice([0, 0.5])})",
                f"np.pad({a}, 1, mode='{r.choice(['edge', 'wrap', 'constant'])}')[2:, 1:-1]",
                f"np.concatenate([{a}[:-2], {b}[:2]])",
                f"(0.4 * {a} - 0.3 * {b})",
                f"np.sin({a} * {b})",
                f"np.where({a} > 0.1, {b}, -0.5 * {a})",
                f"(F.sum(axis=0) * {a} / {k + 1})",
                "np.mean(G * w[:, None, None], axis=0)",
                f"({a} * g[{r.randrange(nx)}])",
                f"({a} * u[:, {r.randrange(ny)}, None])",
            ]
        )

    def statement():
        order, target = [r.randrange(k) for _ in range(k)], r.choice("FG")
        source = r.choice("FG")
        return r.choice(
            [
                [f"u = np.tanh({component()})"],
                [f"{target}[{r.randrange(k)}] = {component()}"],
                [f"{target}[{r.randrange(k)}, 1:-1, 1:] -= 0.5 * ({component(1)}[2:, 1:] - {component(1)}[:-2, :-1])"],
                [f"u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] + {component(1)}[1:-1, :-2])"],
                [f"{target} = 0.5 * F + 0.4 * np.sin(g) * G[{order}]"],
                [f"{target} = np.stack([{', '.join(component(1) for _ in range(k))}])"],
                [f"for i in range({k}):", f"    {target}[i] = np.roll({source}[i], (c[i, 0], c[i, 1]), axis=(0, 1))"],
                [f"for i in range({k}):", f"    {target}[i] = w[i] * np.cos(c[i, 0] * u + {source}[i - 1])"],
                [f"total += np.mean({component()} ** 2)"],
                ["history[t] = u[3] * G[0, 1]"],
                [f"u = u + 0.1 * forcing[t] * {component(1)}"],
            ]
        )

    steps, c = r.choice([1, 3, 30]), [[r.randint(-1, 1), r.randint(-1, 1)] for _ in range(k)]
    lines = [
        f"c, w = np.array({c}), np.linspace(-0.5, 1, {k})",
        "F, G, u, total = F.copy(), np.cos(F), g * g, 0.0",
        f"history, forcing = np.zeros(({steps}, {ny})), np.sin(np.outer(np.arange({steps}), g[0]))",
        f"for t in range({steps}):",
        *("    " + line for _ in range(r.randint(3, 6)) for line in statement()),
        "    F, G = np.clip(F, -1.5, 1.5), G * 0.9",
        "return total + np.mean(np.sin(F) * G) + np.mean(u**2) + np.sum(history**2)",
    ]
    return "import numpy as np\n\ndef f(F, g):\n" + "".join(f"    {line}\n" for line in lines), shape


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, PROGRAMS))])
def test_random_fields(seed, tmp_path):
    source, shape = program(seed)
    f, rng = loaded(source, tmp_path / f"fields_{seed}.py").f, np.random.default_rng(seed)
    args, both = (rng.uniform(-1, 1, shape), rng.uniform(-1, 1, shape[1:])), fg.value_and_grad(f, (0, 1))
    np.testing.assert_allclose(fg.jit(f, strict=True)(*args), f(*args), rtol=1e-9, err_msg=source)
    for found, expected in zip(*map(fg.tree.leaves, (fg.jit(both, strict=True)(*args), both(*args))), strict=True):
        np.testing.assert_allclose(found, expected, 1e-7, 1e-9 * np.max(np.abs(expected)), err_msg=source)
