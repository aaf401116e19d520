"""Covariances that are parameters: their chart, and their steps.

The chart of ``V = U' U`` is the upper triangular U, stored in V's places. A variance of zero is an
ordinary point of it, so a maximum there is reached as quickly as any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.learning.surrogates import Disturbance, Scatter
from factorgraph.schedules.fitting.terms import TINY, pooled

#: A component has collapsed onto the others once they explain all but this share of its variance.
COLLINEAR = 1e-10
#: A way to move: the number of its own entry, some places, and the rates at which those change.
Direction = tuple[int, list[int] | np.ndarray, float | np.ndarray]


class Stack(NamedTuple):
    """Matrices of one size: their entries, which of those move, and which pivots are not zero."""

    at: np.ndarray
    loose: np.ndarray
    live: np.ndarray

    @property
    def pivots(self) -> np.ndarray:
        """Which pivots move."""
        return linalg.diagonal(self.loose) & self.live

    @property
    def upper(self) -> np.ndarray:
        """Which entries of the roots move."""
        return np.triu(self.loose) & self.live[..., None]


def root(V: np.ndarray) -> np.ndarray:
    """Return the upper triangular roots of a stack of covariances of any rank."""
    if V.shape[-1] == 1:
        return np.sqrt(np.maximum(V, 0.0))
    return linalg.cholesky(V, linalg.ROUND_OFF * abs(linalg.diagonal(V)))


class Covariances:
    """The chart of some stacks of matrices, each of whose blocks is wholly free or wholly fixed.

    Attributes
    ----------
    entries, free, pivots
        Which entries lie in the stacks, which of those move, and the pivots among those.
    variances, matrices
        The places of the free variances that stand alone, and the stacks of larger matrices.
    """

    def __init__(self, stacks: Sequence[Stack], size: int) -> None:
        self.stacks = stacks
        self.entries, self.free, self.pivots, alone = np.zeros((4, size), bool)
        for stack in stacks:
            self.entries[stack.at], self.free[stack.at] = True, stack.loose
            self.pivots[linalg.diagonal(stack.at)] = stack.pivots
            alone[stack.at] = stack.at.shape[-1] == 1
        self.variances = (alone & self.free).nonzero()[0]
        self.matrices = [stack for stack in stacks if stack.at.shape[-1] > 1]
        self._upper = [stack.upper for stack in self.matrices]

    def to_chart(self, theta: np.ndarray, out: np.ndarray) -> None:
        """Write the coordinates of the covariances, keeping the signs of the pivots in `out`."""
        out[self.variances] = np.copysign(np.sqrt(theta[self.variances]), out[self.variances])
        for at, *_ in self.matrices:
            signs = np.where(out[linalg.diagonal(at)] < 0, -1.0, 1.0)
            out[at] = signs[..., None] * root(theta[at])

    def from_chart(self, position: np.ndarray, start: np.ndarray, out: np.ndarray) -> None:
        """Write the covariances at a position."""
        out[self.variances] = position[self.variances] ** 2
        for at, loose, _ in self.matrices:
            U = position[at]
            out[at] = np.where(loose, U.mT @ U, start[at])

    def pull(self, position: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
        """Write the gradient in the chart, given that by the entries."""
        out[self.variances] = 2 * (position * gradient)[self.variances]
        for (at, *_), upper in zip(self.matrices, self._upper, strict=True):
            G = gradient[at]
            out[at] = upper * (position[at] @ (G + G.mT))

    def directions(self, position: np.ndarray) -> list[Direction]:
        """Return the independent ways to move.

        A singular matrix keeps its range, so each row of its root moves along the later rows.
        """
        found: list[Direction] = [(i, [i], 1.0) for i in self.variances.tolist()]
        for (at, _, live), upper in zip(self.matrices, self._upper, strict=True):
            for m, i, j in np.argwhere(upper & live[:, None]).tolist():
                row = np.eye(len(live[m]))[j] if live[m].all() else position[at[m, j]]
                found.append((int(at[m, i, j]), at[m, i], row / abs(row).max()))
        return found


class CovarianceSteps:
    """The steps that some terms give the covariances of a chart.

    For a `Scatter` that is the sample covariance. For a `Disturbance` it is the same with the count
    of occurrences cut to the share of them that the data resolve (Wood and Fasiolo 2017).

    Parameters
    ----------
    chart, terms, position
        The terms hold only entries of the chart, and are taken at that position.
    gradient, curvature
        By the entries, from whatever else reads them.
    least
        The least variances, where the terms give none that is more; a negative one is binding.

    Attributes
    ----------
    floor
        The least value of each pivot's square.
    counts
        The occurrences behind each entry.
    scales
        For lone variances, the change in the chart that a unit of gradient calls for. Larger
        matrices need `step`.
    """

    def __init__(
        self,
        chart: Covariances,
        terms: Sequence[Scatter | Disturbance],
        position: np.ndarray,
        gradient: np.ndarray,
        curvature: np.ndarray,
        least: np.ndarray,
    ) -> None:
        self._chart, size = chart, len(position)
        # The count and the scatter, and then the count, the squares and the information.
        sums, floor = np.zeros((5, size)), np.zeros(size + 1)
        for term in terms:
            parts = (term.scatter,) if isinstance(term, Scatter) else term[2:4]
            zeros = np.zeros(parts[0].shape, int)
            at, counts = term.entries + zeros, term.count[..., None, None] + zeros
            for row, values in enumerate((counts, *parts), 2 * isinstance(term, Disturbance)):
                sums[row] += pooled(size, at, values)
            np.maximum.at(floor, at.diagonal(0, -2, -1), term.floor + zeros[..., 0])
        self.floor = np.where(np.signbit(least), -least, np.maximum(least, floor[:-1]))
        self.counts, self.scales = sums[0] + sums[2], np.zeros(size)

        # As for matrices below, where each is a number.
        at = chart.variances
        (count, scatter, _, squares, information), V = sums[:, at], position[at] ** 2
        M, E = V * information, 2 * V * gradient[at]
        spare = 2 * np.maximum(np.maximum(-E, curvature[at] * V * V), 0.0)
        count = count + abs(M) + spare
        best = (V > 0) * scatter + V * (V * squares + abs(M) - M + spare + E)
        self._seen = seen = count > TINY
        self._variances, self.scales[at[seen]] = (best / count)[seen], (V / count / 2)[seen]

        self._matrices = []
        for at, loose, live in chart.matrices:
            count, scatter, _, squares, information = sums[:, at] * loose
            U, eye = position[at], np.eye(at.shape[-1])
            W = linalg.upper_inverse(U).mT * live[..., None]
            # In the coordinates where V is the identity. Each `spare` keeps the new one positive.
            M, E = U @ information @ U.mT, U @ (2 * loose * gradient[at]) @ U.mT
            E, V = (E + E.mT) / 2, U.mT @ U
            spare = 2 * (abs(E).sum(-1) - 2 * np.maximum(linalg.diagonal(E), 0.0))
            spare = np.maximum(spare, 2 * linalg.diagonal(curvature[at] * V * V))
            spare, resolved = np.maximum(spare, 0.0), abs(M).sum(-1)
            Z = W @ scatter @ W.mT + U @ squares @ U.mT
            Z = Z + (resolved[..., None] * eye - M) + (spare[..., None] * eye + E)
            count = linalg.diagonal(count) + resolved + spare
            self._matrices.append((U, Z, np.where(count > TINY, count**-0.5, 0.0)))

    def step(self, gradient: np.ndarray) -> np.ndarray:
        """Return the change in the chart that a gradient there calls for, in larger matrices."""
        found = np.zeros(len(gradient))
        for (at, loose, _), (U, _, scale) in zip(self._chart.matrices, self._matrices, strict=True):
            X, n = (gradient[at] @ U.mT) * linalg.outer(scale, scale), at.shape[-1]
            found[at] = loose * ((X * (np.tri(n).T - np.eye(n) / 2)) @ U)
        return found

    def maximum(self, theta: np.ndarray) -> None:
        """Write the best covariances that the floors allow."""
        at = self._chart.variances[self._seen]
        theta[at] = np.maximum(self._variances, self.floor[at])
        for stack, (U, Z, scale) in zip(self._chart.matrices, self._matrices, strict=True):
            at, seen = stack.at, stack.loose & linalg.outer(scale > 0, scale > 0)
            V = U.mT @ (Z * linalg.outer(scale, scale)) @ U
            V, own = np.where(seen, (V + V.mT) / 2, theta[at]), linalg.diagonal(at)
            self.floor[own] = np.maximum(self.floor[own], COLLINEAR * linalg.diagonal(V))
            theta[at] = np.where(seen, raised(V, stack, self.floor[own]), V)


def raised(V: np.ndarray, stack: Stack, floor: np.ndarray) -> np.ndarray:
    """Return matrices in which each free variance, given the earlier ones, is at least a floor."""
    U = root(V)
    pivots = linalg.diagonal(U)
    low = stack.pivots & (pivots**2 < floor)
    L = np.triu(U, 1) / np.where(pivots > 0, pivots, 1.0)[..., None] + np.eye(V.shape[-1])
    mended = L.mT @ ((stack.live * np.where(low, floor, pivots**2))[..., None] * L)
    return np.where((low | ~stack.live).any(-1)[:, None, None] & stack.loose, mended, V)
