"""Covariances that are parameters: their chart, and their steps.

The chart of ``V = U' U`` is the upper triangular U, stored in V's places. A variance of zero is an
ordinary point of it, so a maximum there is reached as quickly as any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.learning.surrogates import CONSTANT, Disturbance, Scatter
from factorgraph.schedules.fitting.terms import TINY, pooled

#: A component has collapsed onto the others once they explain all but this share of its variance.
COLLINEAR = 1e-10


class Stack(NamedTuple):
    """Matrices of one size: their entries, which of those move, and which pivots are not zero."""

    at: np.ndarray
    loose: np.ndarray
    live: np.ndarray

    @property
    def pivots(self) -> np.ndarray:
        """Which pivots move."""
        return linalg.diagonal(self.loose) & self.live


def root(V: np.ndarray) -> np.ndarray:
    """Return the upper triangular roots of a stack of covariances of any rank."""
    if V.shape[-1] == 1:
        return np.sqrt(np.maximum(V, 0.0))
    return linalg.cholesky(V, linalg.ROUND_OFF * abs(linalg.diagonal(V)))


class Covariances:
    """The chart of some stacks of matrices, each of whose blocks is wholly free or wholly fixed."""

    def __init__(self, stacks: Sequence[Stack], size: int) -> None:
        self.stacks = stacks
        #: The entries of the stacks, those that move, and the pivots among those.
        self.entries, self.free, self.pivots = np.zeros((3, size), bool)
        for stack in stacks:
            self.entries[stack.at], self.free[stack.at] = True, stack.loose
            self.pivots[linalg.diagonal(stack.at)] = stack.pivots
        self._upper = [np.triu(each.loose) & each.live[..., None] for each in stacks]
        lone = (each.at[each.loose] for each in stacks if each.at.shape[-1] == 1)
        #: The free variances that stand alone, which need no matrices, and the other stacks.
        self._lone = np.concatenate([np.zeros(0, int), *lone])
        self._larger = [x for x in zip(stacks, self._upper, strict=True) if x[1].shape[-1] > 1]

    def to_chart(self, theta: np.ndarray, out: np.ndarray) -> None:
        """Write the coordinates of the covariances, keeping the signs of the pivots in `out`."""
        for at, *_ in self.stacks:
            signs = np.where(out[linalg.diagonal(at)] < 0, -1.0, 1.0)
            out[at] = signs[..., None] * root(theta[at])

    def from_chart(self, position: np.ndarray, start: np.ndarray, out: np.ndarray) -> None:
        """Write the covariances at a position."""
        np.copyto(out, start, where=self.entries)
        out[self._lone] = position[self._lone] ** 2
        for (at, loose, _), _ in self._larger:
            U = position[at]
            out[at] = np.where(loose, U.mT @ U, start[at])

    def pull(self, position: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
        """Write the gradient in the chart, given that by the entries."""
        out[self._lone] = 2 * position[self._lone] * gradient[self._lone]
        for (at, *_), upper in self._larger:
            G = gradient[at]
            out[at] = upper * (position[at] @ (G + G.mT))

    def directions(self, position: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Return the independent ways to move: an entry's number, some places, and their rates.

        A singular matrix keeps its range, so each row of its root moves along the later rows.
        """
        found = []
        for (at, _, live), upper in zip(self.stacks, self._upper, strict=True):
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
    scales, coupled
        For lone variances, the change in the chart that a unit of gradient calls for; and whether
        there are larger matrices, which need `step`.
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
        sums, floor = np.zeros((5, size)), np.maximum(least, 0.0)
        for term in terms:
            parts = (term.scatter,) if isinstance(term, Scatter) else term[2:4]
            counts = np.broadcast_to(term.count[..., None, None], parts[0].shape)
            for row, values in enumerate((counts, *parts), 2 * isinstance(term, Disturbance)):
                sums[row] += pooled(size, term.entries, values)
            at, own = np.broadcast_arrays(linalg.diagonal(term.entries), term.floor)
            np.maximum.at(floor, at[at != CONSTANT], own[at != CONSTANT])
        self.floor, self.counts = np.where(np.signbit(least), -least, floor), sums[0] + sums[2]
        self._stacks, self.scales = list[tuple[np.ndarray, ...]](), np.zeros(size)
        self.coupled = any(stack.at.shape[-1] > 1 for stack in chart.stacks)
        for at, loose, live in chart.stacks:
            count, scatter, _, squares, information = sums[:, at] * loose
            U, eye = position[at], np.eye(at.shape[-1])
            W = linalg.upper_inverse(U).mT * live[..., None] if len(eye) > 1 else _inverse(U)
            # In the coordinates where V is the identity. Each `spare` keeps the new one positive.
            M, E = U @ information @ U.mT, U @ (2 * loose * gradient[at]) @ U.mT
            E, V = (E + E.mT) / 2, U.mT @ U
            spare = 2 * (abs(E).sum(-1) - 2 * np.maximum(linalg.diagonal(E), 0.0))
            spare = np.maximum(spare, 2 * linalg.diagonal(curvature[at] * V * V))
            spare, resolved = np.maximum(spare, 0.0), abs(M).sum(-1)
            Z = W @ scatter @ W.mT + U @ squares @ U.mT
            Z = Z + (resolved[..., None] * eye - M) + (spare[..., None] * eye + E)
            count = linalg.diagonal(count) + resolved + spare
            self._stacks.append((U, Z, np.where(count > TINY, count**-0.5, 0.0)))
            if len(eye) == 1:
                self.scales[at] = loose * (U * self._stacks[-1][2][..., None]) ** 2 / 2

    def step(self, gradient: np.ndarray) -> np.ndarray:
        """Return the change in the chart that a gradient there calls for, in larger matrices."""
        found = np.zeros(len(gradient))
        for (at, loose, _), (U, _, scale) in zip(self._chart.stacks, self._stacks, strict=True):
            if (n := at.shape[-1]) > 1:
                X = (gradient[at] @ U.mT) * linalg.outer(scale, scale)
                found[at] = loose * ((X * (np.tri(n).T - np.eye(n) / 2)) @ U)
        return found

    def maximum(self, theta: np.ndarray) -> None:
        """Write the best covariances that the floors allow."""
        for stack, (U, Z, scale) in zip(self._chart.stacks, self._stacks, strict=True):
            at, seen = stack.at, stack.loose & linalg.outer(scale > 0, scale > 0)
            V = U.mT @ (Z * linalg.outer(scale, scale)) @ U
            V, own = np.where(seen, (V + V.mT) / 2, theta[at]), linalg.diagonal(at)
            if at.shape[-1] > 1:
                self.floor[own] = np.maximum(self.floor[own], COLLINEAR * linalg.diagonal(V))
            theta[at] = np.where(seen, raised(V, stack, self.floor[own]), V)


def raised(V: np.ndarray, stack: Stack, floor: np.ndarray) -> np.ndarray:
    """Return matrices in which each free variance, given the earlier ones, is at least a floor."""
    if V.shape[-1] == 1:
        return np.where(stack.loose, np.maximum(V, floor[..., None]), V)
    U = root(V)
    pivots = linalg.diagonal(U)
    low = stack.pivots & (pivots**2 < floor)
    L = np.triu(U, 1) / np.where(pivots > 0, pivots, 1.0)[..., None] + np.eye(V.shape[-1])
    mended = L.mT @ ((stack.live * np.where(low, floor, pivots**2))[..., None] * L)
    return np.where((low | ~stack.live).any(-1)[:, None, None] & stack.loose, mended, V)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.where(values != 0, 1.0 / values, 0.0)
