"""All the factors' terms at one vector, and the gradient of the log evidence that they give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.learning import Cells, Counts, Disturbance, Pinned, Quadratic, Scatter
from factorgraph.learning.learners import learners
from factorgraph.learning.residuals import precision
from factorgraph.learning.statistics import Statistics
from factorgraph.learning.surrogates import CONSTANT
from factorgraph.schedules.fitting.vector import Numbers, Vector

TINY = 1e-300
_ZERO = np.zeros((1, 1))


def pooled(size: int, entries: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the sum of the values at each entry of a vector."""
    if entries.shape != values.shape:  # adding zeros is quicker than `np.broadcast_arrays`
        zeros = np.zeros(np.broadcast(entries, values).shape, int)
        entries, values = entries + zeros, values + zeros
    return np.bincount(entries.ravel() - CONSTANT, values.ravel(), size + 1)[1:]


def claimed(size: int, terms: Sequence[Any]) -> np.ndarray:
    """Return which entries some terms mention."""
    found = np.zeros(size + 1, bool)
    for term in terms:
        found[term.entries] = True
    return found[:-1]


class PooledTerms(NamedTuple):
    """The terms by kind. A covariance that is zero off its diagonal comes as its variances."""

    quadratics: list[Quadratic]
    covariances: list[Scatter | Disturbance]
    counts: list[Counts]
    pinned: list[Pinned]

    def gradient(self, w: np.ndarray) -> np.ndarray:
        """Return the gradient by each entry of the extended vector `w`."""
        found = np.zeros(len(w))
        for term in self.quadratics:
            found += pooled(len(w), term.entries, term.gradient)
        for each in self.covariances:
            found += pooled(len(w), each.entries, covariance_gradient(each))
        for entries, counts, normalised in self.counts:
            weights, total = w[entries], counts.sum(-1, keepdims=True) if normalised else 0.0
            found += pooled(len(w), entries, np.where(weights > 0, counts / weights - total, 0.0))
        return found

    def singular(self) -> list[Pinned]:
        """Return the covariances whose scatter has no gradient, since they have no inverse."""
        scatters = (term for term in self.covariances if isinstance(term, Scatter))
        masks = ((term, _precision(term)[1].any(-1, keepdims=True)[..., None]) for term in scatters)
        return [Pinned(np.where(mask, x.entries, CONSTANT)) for x, mask in masks if mask.any()]


def covariance_gradient(term: Scatter | Disturbance) -> np.ndarray:
    """Return the gradient of a term by each entry of its covariance."""
    if isinstance(term, Disturbance):
        return (term.squares - term.information) / 2
    P = _precision(term)[0]
    return P @ (term.scatter - term.count[..., None, None] * term.value) @ P / 2


def scoring(term: Scatter | Disturbance | Counts, w: np.ndarray) -> Quadratic:
    """Return the curvature of a term in its entries, for where there is no closed form.

    A variance that falls short by a factor k is given the curvature that moves its log by log k.
    """
    if isinstance(term, Counts):
        weights = w[term.entries]
        counts = np.maximum(term.counts, term.normalised * weights * term.counts.sum(-1)[..., None])
        bend = np.where(weights > 0, counts / weights**2, 0.0)[..., None, None]
        return Quadratic(term.entries[..., None, None], _ZERO, bend, _ZERO + 1, 0.0)
    count = np.maximum(term.count, TINY)[..., None, None]
    if isinstance(term, Disturbance):
        left = right = term.information
        wanted, ideal = (_trace(x, term.value) for x in (term.squares, left))
        # With little noise the errors of neighbouring steps go together, which adds curvature.
        right = right / np.minimum(np.maximum(ideal, 1.0), count) ** 0.5 / count**0.5
    else:
        right = _precision(term)[0]
        left = count * right
        wanted, ideal = (_trace(x, right) for x in (term.scatter, count * term.value))
    k = np.maximum(wanted / np.maximum(ideal, TINY), 1.001)
    return Quadratic(term.entries, _ZERO, left / 2, right * (k - 1) / np.log(k), 0.0)


class Gatherer:
    """Turns statistics into `PooledTerms`, keeping what does not change within a fit."""

    def __init__(self, vector: Vector) -> None:
        self._vector, self._learners = vector, learners(vector.template)
        self._kept: dict[int, dict[Any, Any]] = {i: {} for i in self._learners}
        #: The entries that each factor with parameters reads.
        self._read = {
            i: [Pinned(vector.positions[which]) for which in own]
            for i, factor in enumerate(vector.template.factors)
            if (own := [which for which in factor.coefficients if which.parameters])
        }

    def __call__(
        self,
        statistics: Statistics,
        numbers: Numbers,
        earlier: Numbers | None = None,
        plain: bool = False,
    ) -> PooledTerms:
        """Return the terms; `Cells` has the options. A factor without statistics is pinned."""
        found = PooledTerms([], [], [], [])
        every = [*statistics.sums.items(), *statistics.adjoints.items()]
        for i, read in self._read.items():
            if i not in statistics.sums and i not in statistics.adjoints:
                found.pinned.extend(read)
                if i in self._learners:  # its terms still tell which entries are of what kind
                    every.append((i, self._learners[i].empty()))
        for i, (count, total) in every:
            learner, kept = self._learners[i], self._kept[i]
            cells = Cells(learner.grid, count, numbers, self._vector.positions, None, plain, kept)
            if earlier is not None:
                cells = replace(cells, earlier=replace(cells, numbers=earlier))
            for term in learner.surrogates(total, cells):
                kind: list[Any] = found[_KINDS[type(term)]]
                kind.append(_variances(term) if kind is found.covariances else term)
        return found


_KINDS = {Quadratic: 0, Scatter: 1, Disturbance: 1, Counts: 2, Pinned: 3}


def _trace(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Return the traces (..., 1, 1) of the products of symmetric matrices."""
    return np.add.reduce(A * B, (-2, -1), keepdims=True)


def _precision(term: Scatter) -> tuple[Any, Any]:
    V, n = term.value, term.value.shape[-1]
    return precision(V, 2, n) if n > 1 else (np.where(V > 0, 1.0 / V, 0.0), V[..., 0] == 0)


def _variances(term: Any) -> Any:
    """Return a covariance's term as a stack of variances, if it is zero off its diagonal."""
    if (n := term.entries.shape[-1]) == 1 or term.entries.flat[1] != CONSTANT:
        return term
    off = ~np.eye(n, dtype=bool)
    if (term.entries[..., off] != CONSTANT).any() or term.value[..., off].any():
        return term
    matrices = (linalg.diagonal(x)[..., None, None] for x in term[:-2])
    return type(term)(*matrices, term.count[..., None], np.expand_dims(term.floor, -1))
