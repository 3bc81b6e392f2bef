"""Train a neural ODE on a year of daily records of four crop pools, which a harvest empties on day 274.
With --gpu, the parameters and the data live on the GPU."""

import sys

import numpy as np

import flatgrad as fg
from flatgrad import layers, ode, optim

DAYS = np.arange(366.0)
u0 = np.array([0, 8, 0, 12], np.float32)


def harvest(t, u, p):
    u[:4] = 0


def simulate(f, u0, p):
    options = {
        "callbacks": [ode.PresetTimeCallback([274], harvest)],
        "adjoint": ode.InterpolatingAdjoint(checkpointing=True),
    }
    return ode.solve(f, u0, (0, 365), p, solver=ode.Tsit5(), saveat=DAYS, **options).u


# The records are made up: each pool settles towards a level of its own.
records = simulate(lambda t, u, p: np.array([0.02, 0.03, 0.04, 0.02]) * ([6, 3, 2, 5] - u), u0, None)

model = layers.Chain(layers.Dense(4, 16, np.tanh), layers.Dense(16, 16, np.tanh), layers.Dense(16, 4))
params, state = model.init(0)
params = fg.ComponentArray(params)
params.layer_3.weight *= 0.01  # slow dynamics to start with, since a whole year amplifies them


def predict(params, u0):
    return simulate(lambda t, u, p: model(u, p, state)[0], u0, params)


def loss(params, _, data):
    return fg.losses.mse(predict(params, data["records"][0]), data["records"])


schedule = optim.sin_exp(1e-5, 1e-3, period=20, decay=0.975)


def set_rate(run):
    run.opt_state = optim.adjust(run.opt_state, learning_rate=schedule(run.epoch))


data = {"records": records}
if "--gpu" in sys.argv:
    params, data = fg.to_gpu((params, data))
optimizer = optim.adamw(1e-3, 0.9, 0.999, weight_decay=1e-6)
run = fg.fit(loss, params, optimizer, data, epochs=200, callback=set_rate)

print(f"{params.size} parameters\n{'epoch':>5} {'loss':>9} {'rate':>9} {'duration':>9}")
columns = [run.history[name][::15] for name in ("epoch", "loss", "learning_rate", "duration")]
for row in zip(*columns, strict=True):
    print("{:5d} {:9.4f} {:9.2e} {:8.4f}s".format(*row))
print(f"best loss {run.best_loss:.4f}, in epoch {run.best_epoch}")
best = fg.jit(predict)(run.best_params, data["records"][0])
print(f"{len(best)} rows; day 274, before the harvest: {best[274].round(2)}; day 275: {best[275].round(2)}")
