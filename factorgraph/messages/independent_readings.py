"""Many readings with independent noise, applied to the few sources that they share.

With each reading in units of its own noise, ``residual = -e + z @ H + noise``, and::

    the sources' posterior precision    I + H H'
    their posterior mean                inv(I + H H') H e

This is the information form of the Kalman update. Its cost is linear in the number of readings.
"""

import itertools
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Gaussian

#: The information form repays once readings outnumber their shared sources by so many.
SURPLUS = 8
#: The name of the shared sources, end to end, once they are conditioned.
_READ = "read"


def shared_sources(residual: Gaussian, used: Collection[Hashable]) -> list[Hashable]:
    """Return the sources besides the readings' own noise; none, unless the readings are many more.

    Their own are the last sources, with an entry for each reading, and are not `used` elsewhere.
    """
    sources, p = list(residual.roots), residual.size
    before = [0, *itertools.accumulate(root.shape[-2] for root in residual.roots.values())]
    if (k := before[-1] - p) not in before or p < k + SURPLUS:
        return []
    shared = sources[: before.index(k)]
    return [] if any(x in used or x in residual.flat for x in sources[len(shared) :]) else shared


class IndependentReadings:
    """The posterior of the `shared` sources of a residual, given its components that are `seen`.

    Attributes
    ----------
    accurate
        Whether the noise is indeed independent, and no pivot kept under `share` of its terms.
    half_log_det
        That of the readings' covariance.
    """

    def __init__(
        self, residual: Gaussian, shared: list[Hashable], seen: Array, share: float
    ) -> None:
        self._sizes = {source: residual.roots[source].shape[-2] for source in shared}
        own = linalg.join([x for s, x in residual.roots.items() if s not in shared], -2, 2)
        variance, k = (own * own).sum(-2), sum(self._sizes.values())
        self._weights, logs = 1 / np.sqrt(variance), 0.5 * np.log(variance)
        if seen is not None:
            self._weights, logs = (np.where(seen, x, 0.0) for x in (self._weights, logs))
        self._H = H = self._rows(residual) * self._weights[..., None, :]
        T = linalg.cholesky(linalg.join([np.eye(k) + H @ H.mT, np.eye(k)], -1, 2), share=share)
        self._root, pivots = T[..., k:], linalg.diagonal(T)
        self.accurate = ((own != 0).sum(-1) <= 1).all() & (variance > 0).all() & (pivots > 0).all()
        self.half_log_det = logs.sum(-1) + np.log(pivots).sum(-1)

    def narrowed(self, vector: Gaussian) -> Gaussian:
        """Return a vector with the spread that the readings leave it, and its mean as it was."""
        rest = {s: root for s, root in vector.roots.items() if s not in self._sizes}
        roots = {_READ: self._root @ self._rows(vector), **rest}
        extent = vector.extent._replace(roots=roots)  # only its spread will be read
        return replace(vector, roots=roots, extent=extent)

    def gain(self, vector: Gaussian) -> Array:
        """Return how a vector's mean moves with the innovations e, (..., p, n)."""
        return self._H.mT @ (self._root.mT @ (self._root @ self._rows(vector)))

    def innovations(self, miss: Array) -> tuple[Array, Array, Array]:
        """Return e, each miss in its own predicted standard deviations, and their joint square."""
        H, e = self._H, miss * self._weights
        mean = np.vecmat(np.matvec(self._root, np.matvec(H, e)), self._root)
        left = e - np.vecmat(mean, H)
        return e, e / np.sqrt(1 + (H * H).sum(-2)), np.vecdot(left, left) + np.vecdot(mean, mean)

    def _rows(self, vector: Gaussian) -> Array:
        rows = [vector.roots.get(s, np.zeros((k, vector.size))) for s, k in self._sizes.items()]
        return linalg.join(rows, -2, 2)
