"""The cells into which a factor's statistics are summed: within one, its arrays are constant."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from factorgraph.expressions import Affine, Coefficient, Term
from factorgraph.factor import Factor
from factorgraph.variables import Ref


def identity(ref: Ref) -> Hashable:
    """Return what two references have in common if they stand for the same value."""
    picks = [
        (dim, identity(at) if isinstance(at, Ref) else np.asarray(at).tobytes())
        for dim, at in ref.picks.items()
    ]
    return ref.variable.name, ref.delay, ref.step, *picks


def has_parameters(term: Term) -> bool:
    """Tell whether any array in a term of an affine expression is a parameter."""
    return any(isinstance(x, Coefficient) and x.parameters for x in Affine((term,)).atoms())


class Grid:
    """The axes of a factor's cells: its arrays' named axes, and then its discrete variables.

    Attributes
    ----------
    dims, discretes
        Those axes, of lengths `shape`.
    regressors
        The real variables that its parameters multiply.
    """

    def __init__(self, factor: Factor) -> None:
        sizes = {
            dim: n
            for each in factor.coefficients
            for dim, n in zip(each.values.dims, each.values.array.shape, strict=False)
        }
        self.dims = tuple(sizes)
        self.discretes = {identity(r): r for r in factor.refs if r.variable.kind == "discrete"}
        self.shape = (*sizes.values(), *(ref.variable.size for ref in self.discretes.values()))
        affines = [port for port in factor.ports.values() if isinstance(port, Affine)]
        sources = [term.source for port in affines for term in port.terms if has_parameters(term)]
        self.regressors = {identity(ref): ref for ref in sources if isinstance(ref, Ref)}
        keys = (*self.dims, *self.discretes)
        self._indices = dict(zip(keys, np.indices(self.shape, sparse=True), strict=True))

    def axis(self, ref: Ref) -> int:
        """Return the position of a discrete variable's axis."""
        return list(self._indices).index(identity(ref))

    def states(self, ref: Ref) -> np.ndarray:
        """Return the state of a discrete variable in each cell."""
        return self._indices[identity(ref)]

    def spread(self, which: Coefficient, array: np.ndarray) -> np.ndarray:
        """Return an array that is laid out as a coefficient's, as (cells, `which.shape`)."""
        if not self.shape:
            return array
        index = [self._indices[dim] for dim in which.values.dims]
        index += [self.states(ref) for ref in which.selectors]
        return array[tuple(index)] if index else array.reshape((1,) * len(self.shape) + array.shape)


@dataclass
class Cells:
    """A factor's arrays in each cell. The cells' axes lead, with length one where nothing varies.

    Attributes
    ----------
    grid
        The cells' axes.
    count
        The expected number of occurrences in each cell.
    earlier
        The cells as they were when the statistics were taken, if the parameters have moved since:
        a fit moves means first, and then asks again for the `Scatter` about them.
    plain
        Whether the terms must be those of a plain EM step, and not of any that goes further.
    kept
        Room for what does not change within one fit.
    """

    grid: Grid
    count: np.ndarray
    numbers: Mapping[Coefficient, np.ndarray]
    positions: Mapping[Coefficient, np.ndarray]
    earlier: "Cells | None" = None
    plain: bool = False
    kept: dict[Any, Any] = field(default_factory=dict)

    def value(self, which: Coefficient) -> np.ndarray:
        """Return a coefficient's numbers, (cells, its shape)."""
        return self.grid.spread(which, self.numbers.get(which, which.values.array))

    def entries(self, which: Coefficient) -> np.ndarray:
        """Return which entry of the parameters each of those numbers is, or `CONSTANT`."""
        if which not in self.kept:
            self.kept[which] = self.grid.spread(which, self.positions[which])
        return self.kept[which]

    def pooled(self, total: np.ndarray) -> np.ndarray:
        """Return the mean of a statistic over every occurrence in every cell."""
        return total.sum(tuple(range(self.count.ndim))) / max(self.count.sum(), 1e-300)
