"""Probabilities and weights that are parameters: their chart, and their steps.

The chart is the square root, with each row of probabilities scaled back to its sum. Zero is an
ordinary point of it, and a weight that starts there stays.
"""

from collections.abc import Sequence

import numpy as np

from factorgraph.schedules.fitting.terms import TINY


class Probabilities:
    """The chart of the `free` weights. `rows` are stacks of those that must keep their sums."""

    def __init__(self, rows: Sequence[np.ndarray], start: np.ndarray, free: np.ndarray) -> None:
        self.free, self.at = free, np.flatnonzero(free)
        group = np.zeros(len(start), int)
        for at in rows:
            group[at] = group.max() + 1 + np.arange(len(at))[:, None]
        #: For each free weight: the number of its row, or zero if it is in none.
        self.group = group[self.at]
        self._mass = self.totals(start[self.at])
        #: Whether some free weights are normalised only by the graph as a whole.
        self.undirected = not self.group.all()

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Return for each free weight the sum of some values over its row."""
        return np.bincount(self.group, values, 1)[self.group]

    def normalised(self, weights: np.ndarray) -> np.ndarray:
        """Return free weights with each row scaled to its sum."""
        shares = weights / np.maximum(self.totals(weights), TINY) * self._mass
        return np.where(self.group > 0, shares, weights) if self.undirected else shares

    def to_chart(self, theta: np.ndarray, out: np.ndarray) -> None:
        """Write the coordinates of the weights, keeping the signs in `out`."""
        out[self.at] = np.copysign(np.sqrt(theta[self.at]), out[self.at])

    def from_chart(self, position: np.ndarray, out: np.ndarray) -> None:
        """Write the weights at a position."""
        out[self.at] = self.normalised(position[self.at] ** 2)

    def pull(self, position: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
        """Write the gradient in the chart, given that by the entries."""
        x, g = position[self.at], gradient[self.at]
        total = np.maximum(self.totals(x * x), TINY)
        within = (g - self.totals(g * x * x) / total) * self._mass / total
        out[self.at] = 2 * x * np.where(self.group > 0, within, g)

    def dependent(self, theta: np.ndarray) -> np.ndarray:
        """Return the largest entry of each row, which follows from the others."""
        order = np.lexsort((-theta[self.at], self.group))
        rows, first = np.unique(self.group[order], return_index=True)
        return self.at[order[first[rows > 0]]]


class ProbabilitySteps:
    """The steps that counts give the weights of a chart.

    Parameters
    ----------
    chart, theta
        The weights, and their values.
    counts, expected
        The expected count of each entry; and that in the graph without data, if it is normalised
        as a whole. The step is then one of iterative proportional fitting.
    gradient, curvature
        By the entries, from whatever else reads them. They count as so many more cases.

    Attributes
    ----------
    scales
        For each free weight, the change in the chart that a unit of gradient calls for.
    """

    def __init__(
        self,
        chart: Probabilities,
        theta: np.ndarray,
        counts: np.ndarray,
        expected: np.ndarray | None,
        gradient: np.ndarray,
        curvature: np.ndarray,
    ) -> None:
        self._chart, at = chart, chart.at
        p, g, counts = theta[at], gradient[at], counts[at]
        mass = np.where(chart.group > 0, np.maximum(chart.totals(p), TINY), 1.0)
        g = g - (chart.group > 0) * chart.totals(p * g) / mass
        spare = np.zeros(chart.group.max(initial=0) + 1)
        np.maximum.at(spare, chart.group, -2 * g * (counts + p * g < 0))
        spare = np.maximum(spare[chart.group], chart.totals(p * p * curvature[at]) / mass)
        counts = counts + p * (g + spare)
        if expected is None:
            total = chart.totals(counts)
            self._weights = np.where(total > TINY, counts, p)
            self.scales = np.where(total > TINY, mass / total / 4, 0.0)
        else:
            usual = expected[at] + p * spare
            self._weights = np.where(usual > TINY, p * counts / usual, p)
            self.scales = np.where(usual > TINY, p / np.maximum(usual, counts) / 4, 0.0)

    def maximum(self, theta: np.ndarray) -> None:
        """Write the best weights."""
        theta[self._chart.at] = self._chart.normalised(self._weights)
