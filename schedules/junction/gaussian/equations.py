"""Linear-Gaussian factors and readings as `Rows`, with the known cells moved to the right."""

import functools
from typing import Any

import numpy as np

from factorgraph.engine.linalg import diagonal, join, upper_inverse
from factorgraph.errors import MissingRuleError
from factorgraph.expressions import Affine
from factorgraph.layout.flat import Group, Sites
from factorgraph.layout.flat.linear import Residual, residual
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import cleared
from factorgraph.messages.reflection import triangularise
from factorgraph.messages.rows import Rows
from factorgraph.schedules.junction.evidence import Evidence, Pattern


def whitened(found: Residual) -> Rows:
    """Turn each row's noise into one standard normal, or into none. It can be traced."""
    slopes, offset, root = found
    T = triangularise(root, abs(root), root.shape[-1])[0]
    pivots, whitener = diagonal(T), upper_inverse(T).mT
    plain = join([slopes, -offset[..., None]], -1, 2)
    values, extent = whitener @ plain, abs(whitener) @ abs(plain)
    values = join([cleared(values[..., :-1], extent[..., :-1]), values[..., -1:]], -1, 2)
    noisy = pivots != 0
    log_scale = -np.log(np.where(noisy, abs(pivots), 1.0)) - HALF_LOG_TWO_PI * noisy
    return Rows(values, extent, ~noisy, log_scale.sum(-1, keepdims=True))


class GroupEquations:
    """The equations of a group of linear-Gaussian factors, whose columns are known or hidden alike.

    Attributes
    ----------
    sites, reals, modes
        (instances, columns): every site that each instance reads, the real ones, and the hidden
        discrete ones.
    cells
        (instances, columns): the cell that each column of its rows stands for.
    height
        The number of rows of each.
    varies
        Whether the matrices depend on the data.
    """

    def __init__(self, group: Group, pattern: Pattern) -> None:
        factor, layout, discrete = group.factor, group.layout, np.array(group.discrete)
        self._require_rule(group)
        known = pattern.known[group.sites[0]]
        self.group, self._selectors = group, np.flatnonzero(discrete & known).tolist()
        self._selectors += [column for column in group.scheduling if known[column]]
        self.sites, self.reals = group.sites, group.sites[:, ~discrete]
        self.modes = group.sites[:, discrete & ~known]
        self.cells = np.concatenate([layout.cells_at(column) for column in self.reals.T], 1)
        self._read_cells = pattern.known_cells
        self._known = pattern.known_cells[self.cells]
        self.varies = bool(self._selectors)
        self._latest: tuple[list[np.ndarray], Rows] | None = None
        ports = factor.ports.values()
        self.height = max(port.size or 1 for port in ports if isinstance(port, Affine))

    def rows(self, evidence: Evidence, shared: bool) -> Rows:
        """Return rows whose arrays start with (batch, instances, modes).

        If the batch has `shared` matrices, its members are right-hand sides of one system.
        """
        rows = self._about_zero(evidence)
        readings = np.where(self._known, evidence.readings[:, self.cells], 0.0)
        readings = np.expand_dims(readings, tuple(range(2, 2 + self.modes.shape[1])))
        matrix, sizes = rows.values[..., :-1], rows.extent[..., :-1]
        right = rows.values[..., -1] - np.matvec(matrix, readings)
        right_size = rows.extent[..., -1] + np.matvec(sizes, abs(readings))
        sides = [
            np.moveaxis(x, 0, -1)[None] if shared else x[..., None] for x in (right, right_size)
        ]
        values, extent = join([matrix, sides[0]], -1, 2), join([sizes, sides[1]], -1, 2)
        return Rows(values, extent, rows.exact, rows.log_scale)

    def _require_rule(self, group: Group) -> None:
        if not group.linear:
            raise MissingRuleError(
                f"{group.origin(0)} is not linear-Gaussian, so it has no exact rule for a hidden "
                "real variable. Give data for what it reads, or use an approximate schedule."
            )

    def _about_zero(self, evidence: Evidence) -> Rows:
        """Return the rows in all the cells, known or not."""
        numbers, known = evidence.given(self.group, self._selectors)
        if known:
            return self._whitened(residual(self.group, numbers, known))
        latest = self._latest
        if latest is None or not all(
            x is y or np.array_equal(x, y) for x, y in zip(numbers, latest[0], strict=True)
        ):
            latest = self._latest = numbers, self._whitened(residual(self.group, numbers))
        return latest[1]

    def _whitened(self, found: Residual) -> Rows:
        count = self.group.count

        def by_member(array: np.ndarray) -> np.ndarray:
            if len(array) == 1:
                return np.broadcast_to(array, (1, count, *array.shape[1:]))
            return array.reshape(-1, count, *array.shape[1:])

        with np.errstate(all="ignore"):
            rows = Rows(*map(by_member, whitened(found)))
        if not rows.exact.any():
            return rows
        order = self._order.reshape(count, *[1] * (rows.exact.ndim - 3), -1)
        return rows._replace(exact=rows.exact * order)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """Return each row's place among the exact ones. Those that define a hidden real lead."""
        layout, child = self.group.layout, self.group.child
        if child is None:
            return _order_of_reading(layout, self.cells[:, -1:], self.sites)
        cells = layout.cells_at(self.sites[:, child])
        return np.where(self._read_cells[cells], _order_of_reading(layout, cells, self.sites), 1)


class ReadingEquations:
    """One exact row for each cell that only some of a batch have read, as in `GroupEquations`."""

    height, varies = 1, True

    def __init__(self, cells: np.ndarray, layout: Sites) -> None:
        self.cells, self.modes = cells[:, None], np.zeros((len(cells), 0), int)
        self.sites = self.reals = layout.sites_at(self.cells)
        self._order = _order_of_reading(layout, self.cells, self.sites)

    def rows(self, evidence: Evidence, shared: Any) -> Rows:
        """Return ``x = reading``, or ``0 = 0`` where there is none."""
        readings = evidence.readings[:, self.cells]
        seen = ~np.isnan(readings)
        if evidence.point is not None:
            readings = readings - evidence.point[:, self.cells]
        values = np.stack([seen, np.where(seen, readings, 0.0)], -1)
        return Rows(values, abs(values), seen * self._order, np.zeros(seen.shape))


def _order_of_reading(layout: Sites, cells: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return numbers above 1 that rise with the last step of some `sites`, then with `cells`."""
    return 2 + layout.steps[sites].max(1, keepdims=True) * layout.cells + cells
