"""The coordinates that a fit moves in: within their bounds, any values of them are allowed.

Covariances and probabilities have charts of their own. Any other entry is its own coordinate.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from factorgraph.engine import linalg
from factorgraph.learning.surrogates import CONSTANT
from factorgraph.schedules.fitting.covariances import Covariances, Direction, Stack, root
from factorgraph.schedules.fitting.probabilities import Probabilities
from factorgraph.schedules.fitting.terms import PooledTerms, claimed
from factorgraph.schedules.fitting.vector import Vector


class Chart:
    """The coordinates of the `free` entries about a `start`, whose kinds some terms show.

    Attributes
    ----------
    free, linear
        The entries that move, and those of them that are their own coordinates.
    mirror
        For each linear entry, the one that it must equal as part of a symmetric matrix, or itself.
    """

    def __init__(
        self, vector: Vector, terms: PooledTerms, start: np.ndarray, free: np.ndarray
    ) -> None:
        self.start, p, free = start, len(start), free & (vector.lower < vector.upper)
        matrices = [term.entries for term in terms.covariances]
        rows = [term.entries for term in terms.counts if term.normalised]
        known = claimed(vector.size, [*terms.covariances, *terms.counts])[:p]
        self.mirror, stacks = np.arange(p), []
        for kind, at in vector.constrained(start, known):
            if kind == "symmetric":
                self.mirror[at] = at.mT
                free = free & free[self.mirror]
            else:
                (matrices if kind == "covariance" else rows).append(at)
        for at, whole in _distinct(matrices, 2, p):
            own = (at >= 0) & (at < p)
            self.mirror[at[own & own.mT]] = at.mT[own & own.mT]
            silent = np.zeros(p + 1, bool)
            silent[np.where(own, at, CONSTANT)] = _silent(at, own, start)
            free = free & free[self.mirror] & ~silent[:p]
            stacks += _closed(at[whole], vector, start, free)
        self.covariances = Covariances(stacks, p)
        weights = claimed(vector.size, [term for term in terms.counts if not term.normalised])[:p]
        rows = [at[whole] for at, whole in _distinct(rows, 1, p)]
        for at in rows:
            weights[at] = True
        weights &= ~self.covariances.entries
        self.probabilities = Probabilities(rows, start, free & weights & (start > 0))
        self.linear = free & ~weights & ~self.covariances.entries
        self.free = self.linear | self.covariances.free | self.probabilities.free
        self.mirror = np.where(self.linear, self.mirror, np.arange(p))
        self._tied = bool(np.count_nonzero(self.mirror - np.arange(p)))
        self._rooted = self.covariances.free | self.probabilities.free

    def position(self, theta: np.ndarray, near: np.ndarray | None = None) -> np.ndarray:
        """Return the coordinates of a vector, with roots of the signs that they have `near` it."""
        found = theta.copy() if near is None else np.where(self._rooted, near, theta)
        self.covariances.to_chart(theta, found)
        if len(self.probabilities.at):
            self.probabilities.to_chart(theta, found)
        return found

    def theta(self, position: np.ndarray) -> np.ndarray:
        """Return the vector at some coordinates."""
        found = (position + position[self.mirror]) / 2 if self._tied else position.copy()
        self.covariances.from_chart(position, self.start, found)
        if len(self.probabilities.at):
            self.probabilities.from_chart(position, found)
        return found

    def pull(self, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the gradient by the coordinates, given that by the entries."""
        found = (gradient + gradient[self.mirror]) / 2 if self._tied else gradient
        found = np.where(self.linear, found, 0.0)
        self.covariances.pull(position, gradient, found)
        if len(self.probabilities.at):
            self.probabilities.pull(position, gradient, found)
        return found

    def directions(self, position: np.ndarray) -> list[Direction]:
        """Return one way to move for each free number."""
        own = self.probabilities.free | (self.linear & (self.mirror >= np.arange(len(position))))
        if len(self.probabilities.at):
            own[self.probabilities.dependent(abs(position))] = False
        found = [(i, [i, self.mirror[i]], 1.0) for i in own.nonzero()[0].tolist()]
        return sorted(found + self.covariances.directions(position), key=lambda way: way[0])

    def widened(self, entries: np.ndarray) -> np.ndarray:
        """Return the coordinates that move any of some entries."""
        found, weights = entries | entries[self.mirror], self.probabilities
        for stack in self.covariances.matrices:
            found[stack.at] = found[stack.at].any((-2, -1), keepdims=True) & stack.upper
        touched = (weights.group > 0) & (weights.totals(found[weights.at] * 1.0) > 0)
        found[weights.at] |= touched
        return found & self.free


def _distinct(
    entries: Sequence[np.ndarray], rank: int, size: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the distinct rows or matrices that hold parameters, as a stack for each size.

    With each stack comes which of it are whole: all parameters, none of which lies in another.
    """
    by_size = defaultdict(list)
    for each in entries:
        by_size[each.shape[-1]].append(each.reshape(-1, each.shape[-1] ** rank))
    stacks = []
    for n, parts in by_size.items():
        every = np.concatenate(parts)
        distinct = dict.fromkeys(map(tuple, np.where(every < size, every, CONSTANT).tolist()))
        distinct.pop((CONSTANT,) * n**rank, None)
        if distinct:
            stacks.append(np.array([*distinct]).reshape(-1, *(n,) * rank))
    uses = np.zeros(size + 1, int)
    for at in stacks:
        np.add.at(uses, at, 1)
    uses[CONSTANT] = 0
    return [(at, (uses[at] == 1).reshape(len(at), -1).all(1)) for at in stacks]


def _silent(at: np.ndarray, own: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the entries of the components whose variance starts at zero."""
    noisy = linalg.diagonal(~own | (start[at] > 0))
    return ~linalg.outer(noisy, noisy)


def _closed(at: np.ndarray, vector: Vector, start: np.ndarray, free: np.ndarray) -> list[Stack]:
    """Return the matrices whose fixed entries and bounds leave them a chart of their own."""
    V, loose, eye = start[at], free[at], np.eye(at.shape[-1], dtype=bool)
    if len(eye) > 1:
        mixed = (loose @ (loose | (V != 0))) & ~loose
        bounded = loose & (
            np.isfinite(vector.upper[at]) | (vector.lower[at] > np.where(eye, 0, -np.inf))
        )
        closed = ~(mixed | bounded).any((-2, -1))
        at, V, loose = at[closed], V[closed], loose[closed]
    return [Stack(at, loose, linalg.diagonal(root(V)) > 0)] if len(at) else []
