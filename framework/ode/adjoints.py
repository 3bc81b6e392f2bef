"""The two ways to take the gradient of a solve."""

from dataclasses import dataclass

from flatgrad.ad import Periodic
from flatgrad.ad.extension import Policy

_CHECKPOINT_INTERVAL = 32  # steps between the checkpoints of the interpolating adjoint


@dataclass(frozen=True)
class DiscreteAdjoint:
    """Gradients by reverse mode through the accepted steps, with the step sizes held constant.

    This is the default adjoint, and the faster one.

    Args:
        checkpoint: A checkpoint policy, ``Periodic(every)`` or ``Binomial(states)``, for the steps between two events.
            None stores the residuals of every step.
        check: Whether to control the error of the derivative. The steps of a differentiated solve are then sized for a
            perturbation of the state too, and every jump of f is an event or an error. Without it the steps are
            cheaper, and the derivative can be wrong by any factor.

    Examples:
        >>> adjoint = fg.ode.DiscreteAdjoint(checkpoint=fg.Periodic(50))
        >>> def end(u0):
        ...     return fg.ode.solve(lambda t, u, p: -u, u0, (0, 1), adjoint=adjoint).u_end
        >>> round(float(fg.grad(end)(1.0)), 3)
        0.368
    """

    checkpoint: Policy | None = None
    check: bool = True

    def __post_init__(self) -> None:
        if self.checkpoint is not None and not isinstance(self.checkpoint, Policy):
            raise TypeError(f"checkpoint must be None, Periodic(every) or Binomial(states), not {self.checkpoint!r}")


@dataclass(frozen=True)
class InterpolatingAdjoint:
    """Gradients by solving the adjoint equation dλ/dt = -(∂f/∂u)ᵀ λ backwards in time.

    The backward solve has its own error control, and reads the state from the dense output of the forward solve.
    Forward mode still differentiates the steps themselves. It cannot be combined with ``dense=True``.

    Args:
        checkpointing: Whether to store only the start of every 32nd step, and recompute the others in the backward
            pass. Otherwise the dense output of every step is stored.
        check: Whether to control the error of the derivative, as for ``DiscreteAdjoint``.

    Examples:
        >>> def end(u0):
        ...     return fg.ode.solve(lambda t, u, p: -u, u0, (0, 1), adjoint=fg.ode.InterpolatingAdjoint()).u_end
        >>> round(float(fg.grad(end)(1.0)), 3)
        0.368
    """

    checkpointing: bool = True
    check: bool = True

    @property
    def checkpoint(self) -> Policy | None:
        return Periodic(_CHECKPOINT_INTERVAL) if self.checkpointing else None
