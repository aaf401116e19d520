"""The statistics of a Gaussian residual, for any node of the form ``out = mean + noise``."""

from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.expressions import Affine, Coefficient
from factorgraph.learning.adjoints import unshifted
from factorgraph.learning.cells import Cells
from factorgraph.learning.design import Design, second_moment
from factorgraph.learning.surrogates import Disturbance, Pinned, Scatter, Surrogate
from factorgraph.messages.gaussian import Gaussian, gaussian
from factorgraph.messages.quadratic import square

#: A noise variance has collapsed at this share of its variable's variance, ...
OF_VARIANCE = 1e-16
#: ... or of its mean square, where round-off in the values themselves begins to show.
OF_SQUARE = 1e-26


class Residuals(NamedTuple):
    """Moments of ``e = out - mean``, of the regressors z, and of `out` for its scale.

    Taking e at the current parameters keeps the digits that ``E[out out']`` would lose. `ee` is
    only the diagonal unless the covariance is a matrix.
    """

    ee: Array
    ez: Array
    zz: Array
    level: Array
    square: Array

    @classmethod
    def of(
        cls, out: Gaussian | Array, mean: Gaussian | Array, regressors: Gaussian, cov: Coefficient
    ) -> "Residuals":
        """Return the statistics of one occurrence."""
        e, level = gaussian(out - mean), gaussian(out).mean
        ee = second_moment(e, e) if len(cov.shape) == 2 else _squares(e)
        ez, zz = second_moment(e, regressors), second_moment(regressors, regressors)
        return cls(ee, ez, zz, level, _squares(gaussian(out)))

    def surrogates(
        self, out: Affine, mean: Affine, cov: Coefficient, cells: Cells
    ) -> list[Surrogate]:
        """Return weighted least squares for the mean, and the scatter about it for `cov`."""
        ee, ez, n = self.ee, self.ez, self.ez.shape[-2]
        design = Design.of(mean, cells, n, out)
        if design.learns and cells.earlier is not None:
            now, before = (Design(mean, x, n, minus=out).matrix for x in (cells, cells.earlier))
            moved = now - before
            ez = ez - moved @ self.zz
            if len(cov.shape) == 2:
                ee = ee - moved @ self.ez.mT - ez @ moved.mT
            else:
                ee = ee - (moved * (self.ez + ez)).sum(-1)
        found = scatter(cov, cells, ee, self.level, self.square)
        if design.learns and cells.earlier is None:
            P, exact = precision(cells.value(cov), len(cov.shape), n)
            found += design.quadratic(P @ ez, P, self.zz, bound=True)
            # A matrix that loses rank only during a fit is collapsing, and still has some noise.
            singular = cells.kept.setdefault("singular", exact.any() or len(cov.shape) < 2)
            if singular and exact.any():
                V = square(cells.value(cov), len(cov.shape), n)
                noiseless = np.where(exact[..., None], np.eye(n) - V @ P, 0.0)
                found.append(Pinned(design.reached(noiseless)))
        return found


class Disturbances(NamedTuple):
    """As `Residuals`, with ``inv(cov) @ e`` in place of e; `adjoints` has r and N.

    `rr` and `information` are only diagonals where nothing needs more.
    """

    rr: Array
    information: Array
    rz: Array
    zz: Array
    square: Array

    @classmethod
    def of(
        cls, r: Gaussian, N: Array, level: Array, regressors: Gaussian, whole: bool
    ) -> "Disturbances":
        """Return the statistics of one occurrence, whose predicted mean was `level`."""
        rr, N = (linalg.outer(r.mean, r.mean), N) if whole else (r.mean**2, linalg.diagonal(N))
        z = unshifted(regressors)
        return cls(rr, N, second_moment(r, regressors), second_moment(z, z), level * level)

    def noise(self, cov: Coefficient, cells: Cells) -> list[Surrogate]:
        """Return the term for the covariance."""
        if "floor" not in cells.kept:
            cells.kept["floor"] = OF_SQUARE * cells.pooled(self.square) if cov.parameters else None
        if (floor := cells.kept["floor"]) is None:
            return []
        rr, N, rank = self.rr, self.information, len(cov.shape)
        if rank < 2 and rr.ndim > self.square.ndim:
            rr, N = rr.diagonal(0, -2, -1), N.diagonal(0, -2, -1)
        return [Disturbance(*_stacks(cov, rank, cells, floor, rr, N))]

    def surrogates(
        self, out: Affine, mean: Affine, cov: Coefficient, cells: Cells
    ) -> list[Surrogate]:
        """Return the terms for the mean and for `cov`.

        A plain EM step weighs the mean by the noise's precision. The mean of N, which is less, also
        allows for what the data leave unknown of the states.
        """
        n = self.rz.shape[-2]
        if cells.plain and not precision(cells.value(cov), len(cov.shape), n)[1].any():
            return self._residuals(cov, cells.earlier or cells).surrogates(out, mean, cov, cells)
        found, design = self.noise(cov, cells), Design.of(mean, cells, n, out)
        if design.learns and cells.earlier is None:
            N = self.information / np.maximum(cells.count, 1.0)[..., None, None]
            found += design.quadratic(self.rz, N, self.zz)
        return found

    def _residuals(self, cov: Coefficient, cells: Cells) -> Residuals:
        n, rank, excess = self.rz.shape[-2], len(cov.shape), self.rr - self.information
        V = square(cells.value(cov), rank, n)
        excess = square(excess, 1 + (self.rr.ndim > self.square.ndim), n)
        ee = cells.count[..., None, None] * V + V @ excess @ V
        level = np.sqrt(self.square * cells.count[..., None])  # so that no variance sets a floor
        ee = ee if rank == 2 else linalg.diagonal(ee)
        return Residuals(ee, V @ self.rz, self.zz, level, self.square)


def precision(cov: Array, rank: int, n: int) -> tuple[Array, Array]:
    """Return the inverse (..., n, n) of a covariance's independent part, and what is exact."""
    if rank == 2:
        W, _ = linalg.whitener(cov)
        return W.mT @ W, ~(W != 0).any(-1)
    P = square(np.where(cov > 0, 1.0 / cov, 0.0), rank, n)
    return P, linalg.diagonal(P) == 0


def scatter(
    cov: Coefficient, cells: Cells, ee: Array, level: Array, squares: Array
) -> list[Surrogate]:
    """Return the term for a covariance, from the sums of those names in `Residuals`."""
    if not cov.parameters:
        return []
    squares = cells.pooled(squares)
    floor = OF_VARIANCE * abs(squares - cells.pooled(level) ** 2) + OF_SQUARE * squares
    return [Scatter(*_stacks(cov, len(cov.shape), cells, floor, ee))]


def _stacks(cov: Coefficient, rank: int, cells: Cells, floor: Array, *sums: Array) -> list[Any]:
    """Return the fields of a covariance's term. Variances alone are a stack of 1 by 1 matrices."""
    entries, V = cells.entries(cov), cells.value(cov)
    if rank == 2:
        return [entries, V, *sums, cells.count, floor]
    own = (entries, V) if rank else (entries[..., None], V[..., None])
    return [x[..., None, None] for x in own + sums] + [cells.count[..., None], floor[:, None]]


def _squares(vector: Gaussian) -> Array:
    return sum(((root * root).sum(-2) for root in vector.roots.values()), vector.mean**2)
