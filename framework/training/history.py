"""The record of a training run: averages over an epoch, and a row of them per epoch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.types import Scalar


class Averages(NamedTuple):
    """Weighted means of named values, summed in float64 on the host."""

    totals: Mapping[str, Scalar]
    weight: int

    def adding(self, values: Mapping[str, Scalar], weight: int) -> "Averages":
        if self.weight and values.keys() != self.totals.keys():
            raise ValueError(f"the loss gave {list(values)} for one batch, but {list(self.totals)} for another")
        if not weight:
            return self
        totals = {name: self.totals.get(name, 0) + np.float64(weight) * to_cpu(x) for name, x in values.items()}
        return Averages(totals, self.weight + weight)

    def means(self) -> dict[str, Scalar]:
        return {name: total / self.weight for name, total in self.totals.items()}


class History:
    """The history's columns. Their capacity doubles, so appending a row and viewing all rows take amortised constant
    time."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = dict(columns)
        self._rows = len(columns["epoch"])

    def append(self, row: Mapping[str, Scalar]) -> None:
        """Add a row. A column is NaN in the rows that lack it."""
        for name in [name for name in row if name not in self._columns]:
            self._columns[name] = np.full((self._rows, *np.shape(row[name])), np.nan, np.result_type(row[name], float))
        for name, column in self._columns.items():
            if len(column) == self._rows:
                column = self._columns[name] = np.resize(column, (2 * self._rows + 16, *column.shape[1:]))
            column[self._rows] = row.get(name, np.nan)
        self._rows += 1

    def view(self) -> dict[str, np.ndarray]:
        return {name: column[: self._rows] for name, column in self._columns.items()}
