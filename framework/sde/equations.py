"""The user's drift and diffusion as functions of the solvers' real state vector."""

from typing import Literal, TypeAlias, get_args

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.extension import Array, RecordedField, record_field
from flatgrad.ode.problem import Problem, UserFunction
from flatgrad.ode.system import Field

Noise: TypeAlias = Literal["diagonal", "scalar", "general"]


class StochasticSystem:
    """du = f dt + g dW. ``size`` is the number of Brownian motions."""

    def __init__(self, problem: Problem, diffusion: UserFunction, noise: Noise) -> None:
        if noise not in get_args(Noise):
            raise ValueError(f'noise: expected "diagonal", "scalar" or "general", found {noise!r}')
        self.problem, self._diffusion, self.noise = problem, diffusion, noise
        self.f: Field = self._f
        self.g: Field = self._g
        self.size = {"diagonal": problem.u0.size, "scalar": 1}.get(noise) or self.g(problem.t0, problem.u0).shape[1]

    def record(self) -> RecordedField | Exception:
        """Record the drift and the diffusion, and use those recordings from now on. Returns both as one function, for
        the jump search, or the reason why they cannot be recorded."""
        start = self.problem.t0, self.problem.u0
        f, g = record_field(self.f, *start), record_field(self.g, *start)
        if isinstance(f, Exception) or isinstance(g, Exception):
            return f if isinstance(f, Exception) else g
        self.f, self.g = f, g
        return record_field(lambda t, u: np.concatenate([self.f(t, u), self.g(t, u).reshape(-1)]), *start)

    def _f(self, t: Array, u: Array) -> Array:
        layout = self.problem.layout
        result = self.problem.call(self.problem.f, "drift(t, u, p)", t, layout.restore(u), self.problem.p)
        return layout.flatten(result, "the result of drift")

    def _g(self, t: Array, u: Array) -> Array:
        """A vector like ``u`` or, for general noise, a matrix with a column for each Brownian motion."""
        layout, name = self.problem.layout, "the result of diffusion"
        result = self.problem.call(self._diffusion, "diffusion(t, u, p)", t, layout.restore(u), self.problem.p)
        return layout.columns(result, name) if self.noise == "general" else layout.flatten(result, name, True)

    def times(self, g: Array, dw: Array) -> Array:
        """g dW. A complex element has one real Brownian motion, as a real one does."""
        if self.noise == "general":
            return g @ dw
        is_shared = self.noise == "diagonal" and self.problem.layout.is_complex
        return g * (asarray(dw)[self.problem.layout.owners()] if is_shared else dw)
