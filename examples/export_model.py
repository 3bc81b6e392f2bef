"""Train a neural ODE on a damped pendulum, export it as C, and run it from export_main.c, which needs no Python.

The C files and the program are left in the folder exported/.
"""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

import flatgrad as fg
from flatgrad import layers, ode, optim

TIMES = np.linspace(0, 2, 5)


def pendulum(t, u, p):
    return np.stack([u[..., 1], -np.sin(u[..., 0]) - 0.2 * u[..., 1]], axis=-1)


starts = np.random.default_rng(0).uniform(-1.5, 1.5, (32, 2))
paths = ode.solve(pendulum, starts, (0, 2), saveat=TIMES, rtol=1e-8).u

network = layers.Chain(layers.Dense(2, 16, np.tanh), layers.Dense(16, 2))
model = ode.NeuralODE(network, (0, 2), saveat=TIMES, rtol=1e-6)
params, state = model.init(0, np.float64)


def loss(params, state, batch):
    return fg.losses.mse(model(starts, params, state)[0], paths)


run = fg.fit(loss, fg.ComponentArray(params), optim.lbfgs(), epochs=200, state=state, progress=False)
print(f"mean squared error after training: {run.best_loss:.1e}")


@fg.jit
def predict(start):
    return model(start, run.best_params, state)[0]


start = np.array([1.0, 0.0])
predict.export("exported", start, name="pendulum")
print(Path("exported/pendulum.h").read_text())

main = Path(__file__).with_name("export_main.c")
compiler = shlex.split(os.environ.get("CC", "cc"))
subprocess.run([*compiler, "-O2", "-Iexported", main, "exported/pendulum.c", "-lm", "-o", "exported/main"], check=True)
printed = subprocess.run(["exported/main", *map(str, start)], capture_output=True, text=True, check=True).stdout

print("from Python:", *(f"{angle:20.16f} {speed:20.16f}" for angle, speed in predict(start)), sep="\n")
print("from C:", printed, sep="\n")
print(f"largest difference: {np.abs(np.loadtxt(printed.splitlines()) - predict(start)).max():.1e}")
