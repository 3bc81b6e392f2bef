"""The two ways to take the gradient of a solve."""

from dataclasses import dataclass

from flatgrad.ad import Periodic
from flatgrad.ad.extension import Policy

_CHECKPOINT_INTERVAL = 32  # steps between the checkpoints of the interpolating adjoint


@dataclass(frozen=True)
class DiscreteAdjoint:
    """Reverse mode through the accepted steps, with their sizes held constant. It is the default, and the faster.

    ``checkpoint`` is a loop policy, ``Periodic(every)`` or ``Binomial(states)``, for the steps between two events.
    With ``check``, the steps of a differentiated solve are sized for a perturbation of the state too, and every jump
    of f is an event or an error. Without it they are cheaper, and their derivative can be wrong by any factor.

    >>> DiscreteAdjoint(checkpoint=Periodic(50))
    DiscreteAdjoint(checkpoint=Periodic(every=50), check=True)
    """

    checkpoint: Policy | None = None
    check: bool = True

    def __post_init__(self) -> None:
        if self.checkpoint is not None and not isinstance(self.checkpoint, Policy):
            raise TypeError(f"checkpoint must be None, Periodic(every) or Binomial(states), not {self.checkpoint!r}")


@dataclass(frozen=True)
class InterpolatingAdjoint:
    """Solves the adjoint equation backwards, with its own error control, along the forward solution's dense output.

    With ``checkpointing`` only the start of every 32nd step is kept, and the others are taken again on the way
    back. Forward mode differentiates the steps themselves. ``check`` is as for DiscreteAdjoint.

    >>> from flatgrad import grad, ode
    >>> end = lambda u0: ode.solve(lambda t, u, p: -u, u0, (0, 10), adjoint=ode.InterpolatingAdjoint()).u_end
    >>> f"{grad(end)(0.0):.2e}"
    '4.54e-05'
    """

    checkpointing: bool = True
    check: bool = True

    @property
    def checkpoint(self) -> Policy | None:
        return Periodic(_CHECKPOINT_INTERVAL) if self.checkpointing else None
