"""Data-parallel training, by hand and with fit. Run it alone, or as: mpiexec -n 2 python data_parallel.py

Every rank takes its share of one full batch, so the losses do not depend on the number of ranks, rounding aside.
"""

import numpy as np

import flatgrad as fg
from flatgrad import layers, mpi, optim

comm = mpi.world()

x = np.random.default_rng(0).uniform(-2, 2, (1001, 2))
data = mpi.shard((x, np.sin(x[:, :1]) * np.cos(x[:, 1:])), comm)

model = layers.Chain(layers.Dense(2, 32, np.tanh), layers.Dense(32, 1))
start, state = model.init(0, np.float64)  # the same seed gives every rank the same start
start = fg.ComponentArray(start)
opt = optim.adam(1e-2)


def loss(params, state, batch):
    return fg.losses.mse(model(batch[0], params, state)[0], batch[1])


@fg.jit
def step(params, opt_state, batch):
    value, grads = mpi.mean(fg.value_and_grad(loss)(params, state, batch), comm, weight=len(batch[0]))
    updates, opt_state = opt.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), opt_state, value


params, opt_state = start, opt.init(start)
for _ in range(300):
    params, opt_state, value = step(params, opt_state, data)

run = fg.fit(loss, start, opt, data, epochs=300, state=state, comm=comm)

if comm.rank == 0:
    print(f"ranks: {comm.size}; loss by hand: {value:.6e}; with fit: {run.history['loss'][-1]:.6e}")
