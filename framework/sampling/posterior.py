"""What ``sample`` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import is_differentiable
from flatgrad.parameters.packing import named_tree
from flatgrad.sampling.diagnostics import r_hat_and_ess

MAX_R_HAT = 1.05  # the greatest R-hat that passes without a warning
_SHOWN = 12  # the most rows of one array that repr prints


def _by_name(whole: Tree) -> dict[str, Any]:
    leaves, structure = tree.flatten(named_tree(whole))
    names = [path if path[:1] not in "[" else f"params{path}" for path in structure.paths()]
    return {name: leaf for name, leaf in zip(names, leaves, strict=True) if is_differentiable(leaf)}


def _label(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def _moments(draws: np.ndarray) -> list[str]:
    """The mean, the standard deviation and three quantiles, rounded at the third significant digit of the deviation."""
    with np.errstate(all="ignore"):
        numbers = np.array([np.mean(draws), np.std(draws), *np.quantile(draws, [0.05, 0.5, 0.95])])
        sizes = np.floor(np.log10([numbers[1], np.max(np.abs(numbers))]))
    if not np.isfinite(sizes).all():
        return [f"{x:.4g}" for x in numbers]
    if -5 <= sizes[0] <= 6:
        return [f"{x:.{max(2 - int(sizes[0]), 0)}f}" for x in numbers]
    return [f"{x:.{2 if k == 1 else min(2 + int(sizes[1] - sizes[0]), 16)}e}" for k, x in enumerate(numbers)]


def diagnosed(draws: np.ndarray) -> np.ndarray:
    """R-hat and the effective sample size, stacked, for each element of draws of shape ``(chains, draws, ...)``. A
    complex element gets the worse values of its two parts."""
    if draws.dtype.kind == "c":
        real, imaginary = diagnosed(draws.real), diagnosed(draws.imag)
        return np.stack([np.fmax(real[0], imaginary[0]), np.fmin(real[1], imaginary[1])])
    if not draws.size:
        return np.zeros((2, *draws.shape[2:]))
    return r_hat_and_ess(draws.reshape(*draws.shape[:2], -1).astype(float, copy=False)).reshape(2, *draws.shape[2:])


@dataclasses.dataclass(frozen=True, repr=False)
class Posterior:
    """The result of ``sample``: the draws and their convergence diagnostics. It prints as a table.

    Attributes:
        draws: A tree like the parameters, whose arrays have the shape ``(chains, draws, ...)``.
        r_hat: A tree like the parameters, with the rank-normalised split R-hat of each element (Vehtari et al., 2021).
            A value above 1.05 means that the chains have not mixed.
        ess: A tree like the parameters, with the bulk effective sample size of each element.
        divergences: The number of draws whose trajectory diverged.
        stats: A dict of arrays of shape ``(chains, draws)``: ``acceptance_rate``, ``diverging``, ``energy``, ``lp``,
            ``n_steps``, ``step_size`` and ``tree_depth``.

    Examples:
        >>> draws, stats = {"x": np.array([[1.0, 3.0]])}, {"lp": np.zeros((1, 2))}
        >>> fg.Posterior(draws, {"x": np.array(1.0)}, {"x": np.array(2.0)}, 0, stats)
           mean    sd    5%   50%   95%  ess  r_hat
        x  2.00  1.00  1.10  2.00  2.90    2  1.000
        chains: 1, draws in each: 2, divergences: 0
    """

    draws: Any
    r_hat: Any
    ess: Any
    divergences: int
    stats: dict[str, Array]

    def _rows(self, most: int | None) -> Iterator[list[str]]:
        yield ["", "mean", "sd", "5%", "50%", "95%", "ess", "r_hat"]
        r_hats, sizes = _by_name(self.r_hat), _by_name(self.ess)
        for name, draws in _by_name(self.draws).items():
            indices = list(np.ndindex(draws.shape[2:]))
            for index in indices[:most]:
                whole, diagnostics = draws[..., *index], [f"{sizes[name][index]:.0f}", f"{r_hats[name][index]:.3f}"]
                parts = {".real": whole.real, ".imag": whole.imag} if whole.dtype.kind == "c" else {"": whole}
                for end, part in parts.items():
                    yield [_label(name, index) + end, *_moments(part.astype(float)), *diagnostics]
            if most is not None and len(indices) > most:
                yield [f"({len(indices) - most} more)", *[""] * 7]

    def summary(self, rows: int | None = None) -> str:
        """Tabulate the mean, standard deviation, quantiles, ``ess`` and ``r_hat`` of each element.

        Args:
            rows: The most elements to show of each array. None shows all.

        Returns:
            The table, as text.
        """
        table = list(self._rows(rows))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
        chains, draws = self.stats["lp"].shape
        return "\n".join([*lines, f"chains: {chains}, draws in each: {draws}, divergences: {self.divergences}"])

    def __repr__(self) -> str:
        is_one = type(self.stats["lp"]) is np.ndarray and self.stats["lp"].ndim == 2
        return self.summary(_SHOWN) if is_one else f"Posterior(draws={self.draws!r}, ...)"

    def to_arviz(self) -> Any:
        """Convert the draws and ``stats`` for ArviZ, which must be installed.

        Returns:
            The result of ``arviz.from_dict``, with the groups ``posterior`` and ``sample_stats``. A variable's name is
            its dotted path in the tree.
        """
        try:
            import arviz
        except ModuleNotFoundError as error:
            error.add_note("to_arviz needs ArviZ: pip install arviz")
            raise
        groups = {"posterior": _by_name(self.draws), "sample_stats": self.stats}
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)


def convergence_warnings(posterior: Posterior) -> Iterator[str]:
    """A message for each reason to distrust the draws."""
    if lost := [name for name, draws in _by_name(posterior.draws).items() if not np.isfinite(draws).all()]:
        yield f"the draws of {lost[0]} have overflowed, so the density may not be normalisable. Give it a proper prior"
    r_hats = {name: np.nan_to_num(r, nan=0, posinf=np.inf) for name, r in _by_name(posterior.r_hat).items() if r.size}
    name = max(r_hats, key=lambda name: np.max(r_hats[name]))
    if (worst := np.max(r_hats[name])) > MAX_R_HAT:
        index = tuple(map(int, np.unravel_index(np.argmax(r_hats[name]), np.shape(r_hats[name]))))
        yield (
            f"the chains have not mixed: r_hat of {_label(name, index)} is {worst:.3g}. Give them more warmup and "
            "draws, and look for several modes or a parameter that is not identified"
        )
    if posterior.divergences:
        yield (
            f"{posterior.divergences} of {posterior.stats['lp'].size} draws ended in a divergence or at a point "
            "without a density, so they may miss a part of the posterior. Declare limits with support=, write "
            "hierarchical parameters in non-centred form, or raise target_accept"
        )
