"""One set of coordinates for outputs that lie on a folded surface, with a flat chart for each part.

No plane sees such a surface without overlap, but distances along it still order its points
(Isomap; Tenenbaum, de Silva and Langford 2000). Output matrices that are fitted to those
coordinates, chart by chart, are aligned from the start.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from factorgraph.engine import linalg
from factorgraph.models.identification import local
from factorgraph.models.identification.projection import Projection
from factorgraph.models.identification.regression import Sample, principal
from factorgraph.schedules.variational.starts import kmeans

#: Too few neighbours bend the surface around its holes, and too many cut across its folds.
NEIGHBOURS = (8, 12, 18, 27, 40)
LANDMARKS, MOST_POINTS = 150, 3000
#: Outputs count as folded if charts miss under this share of what one plane does, beyond the noise.
FOLDED = 0.5


@dataclass(frozen=True, eq=False)
class Atlas:
    """Reads outputs as a point z on their surface: in chart r, `linear` gives ``C[r] @ z + d[r]``.

    Attributes
    ----------
    linear
        The projection that comes first.
    C, d, R
        For each chart, and the variances of what they leave.
    means, covs
        Where each chart's points lie.
    gate, bias
        ``softmax(gate @ z + bias)`` is each chart's share of a point.
    """

    linear: Projection
    C: np.ndarray
    d: np.ndarray
    R: np.ndarray
    means: np.ndarray
    covs: np.ndarray
    gate: np.ndarray
    bias: np.ndarray

    reduces = True

    @classmethod
    def of(
        cls, y: np.ndarray, n: int, count: int | None, rng: np.random.Generator
    ) -> "Atlas | None":
        """Return `count` charts of n dimensions for standardised outputs.

        Without a count there is an atlas only if the outputs show that they fold.
        """
        linear = Projection.of(y, n, span(n))
        rows = linear.readings(y)
        rows = rng.permutation(rows[~np.isnan(rows).any(1)])[:MOST_POINTS]
        if rows.shape[1] <= (n if count else 2 * n) or len(rows) < 2 * NEIGHBOURS[-1]:
            return None
        size = count or int(np.clip(len(rows) // (8 * (n + 1)), 2, 12 * n))
        tried = [cls._fitted(linear, rows, isomap(rows, n, k), size, rng) for k in NEIGHBOURS]
        best = min(tried, key=lambda atlas: atlas.R.sum())
        beyond = principal(Sample.of([rows]).cov)[0][n:]
        noise = beyond[-1] * len(beyond)
        return best if count or best.R.sum() - noise < FOLDED * (beyond.sum() - noise) else None

    @classmethod
    def _fitted(
        cls,
        linear: Projection,
        rows: np.ndarray,
        z: np.ndarray,
        size: int,
        rng: np.random.Generator,
    ) -> "Atlas":
        n, members = z.shape[1], np.eye(size)[kmeans(z, size, rng)]
        gate, bias = local.discriminant(z, members[:, members.any(0)])
        # Charts that overlap agree along their seams.
        shares = softmax((z @ gate.T + bias) / 2, -1)
        C, _, d, noise = local.lines(rows, z, z[:, :0], shares)
        means, covs, _ = map(np.array, zip(*(Sample.of([z], w) for w in shares.T), strict=True))
        R = np.maximum(np.diag(noise), 1e-6 * np.trace(noise) + 1e-300)
        return cls(linear, C, d, R, means, 2 * covs + 0.01 * np.eye(n), gate, bias)

    @property
    def offset(self) -> np.ndarray:
        """The mean of the outputs."""
        return self.linear.offset

    def rescaled(self, offset: np.ndarray, scale: np.ndarray) -> "Atlas":
        """Return the atlas for outputs in other units; see `Projection.rescaled`."""
        return replace(self, linear=self.linear.rescaled(offset, scale))

    def readings(self, y: np.ndarray) -> np.ndarray:
        """Return the expected point on the surface for outputs (..., outputs)."""
        centres, W, half_log_det, gain = self._likelihood
        surprise = np.matvec(W, self.linear.readings(y)[..., None, :] - centres)
        shares = softmax(-half_log_det - (surprise**2).sum(-1) / 2, -1)
        return np.vecmat(shares, self.means + np.matvec(gain, surprise))

    def outputs(self, readings: np.ndarray) -> np.ndarray:
        """Return the expected outputs at points (..., n)."""
        shares = softmax(readings @ self.gate.T + self.bias, -1)
        charted = np.matvec(self.C, readings[..., None, :]) + self.d
        return self.linear.outputs(np.vecmat(shares, charted))

    def tangent(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope and intercept of `outputs`, about the point nearest y."""
        z = self.readings(y)
        if np.isnan(z).any():  # too few channels to fix a point, so take the nearest chart
            misses = (self.outputs(self.means) - y) / self.linear.scale
            z = self.means[np.nansum(misses**2, -1).argmin()]
            y = self.outputs(z)
        slope = self.linear.lift @ np.tensordot(softmax(self.gate @ z + self.bias), self.C, 1)
        return slope, np.where(np.isnan(y), self.outputs(z), y) - slope @ z

    @functools.cached_property
    def _likelihood(self) -> tuple[np.ndarray, ...]:
        W, half_log_det = linalg.whitener(self.C @ self.covs @ self.C.mT + np.diag(self.R))
        return np.matvec(self.C, self.means) + self.d, W, half_log_det, self.covs @ (W @ self.C).mT


def span(n: int) -> int:
    """Return how many linear dimensions a folded surface of n is taken to fill, at most."""
    return 8 * n + 8


def isomap(rows: np.ndarray, n: int, neighbours: int) -> np.ndarray:
    """Return n coordinates of unit variance that keep the distances along the rows' surface.

    The first rows are the landmarks, so shuffle them first.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components, dijkstra
    from scipy.spatial import KDTree

    count, tree = len(rows), KDTree(rows)
    while True:
        distances, nearest = tree.query(rows, min(neighbours + 1, count))
        ends = (np.repeat(np.arange(count), nearest.shape[1]), nearest.ravel())
        links = csr_array((distances.ravel() + 1e-12, ends), (count, count))
        if connected_components(links, directed=False)[0] == 1:
            break
        neighbours *= 2
    marks = np.arange(min(LANDMARKS, count))
    squares = dijkstra(links, directed=False, indices=marks) ** 2
    centred = squares - squares[:, marks].mean(1, keepdims=True)
    _, axes = principal(-(centred - centred.mean(0))[:, marks])
    found = -(axes[:n] @ centred).T
    return (found - found.mean(0)) / np.maximum(found.std(0), 1e-300)
