"""The moments of a density that is known only by its log, from points that go looking for it.

Points run along the last axis. The search suits one hump of any width; `peaks` adds the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.cases import entry
from factorgraph.engine.control import cond, loop
from factorgraph.engine.tree import Array
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import Moments
from factorgraph.messages.nonlinear import quadrature

#: Maps points (n, count) to logs (count,).
LogDensity = Callable[[Array], Array]

#: By dimension: the points along each axis; the reach, in standard deviations, as its arcsinh; and
#: how many offset copies of the grid there are, for a density that one does not resolve.
GRIDS = {1: (97, 4.4, 55), 2: (37, 3.2, 21), 3: (19, 2.6, 5), 4: (13, 2.4, 1)}
#: Copies are added until the estimated relative error is below this.
TOLERANCE = 3e-3
#: At a step, the moments jump by up to this many standard deviations as the points move.
RESOLUTION = 0.03
#: Up to this dimension, so many quasi-random points take the place of a grid.
MOST_COMPONENTS, SCATTERED = 12, 4096
#: The most times that the points are moved. Each can change their scale severalfold.
MOST_MOVES = 60


class Estimate(NamedTuple):
    """The log of the total weight of some points, and their moments."""

    log_total: Array
    mean: Array
    cov: Array

    @classmethod
    def of(cls, points: Array, logs: Array) -> "Estimate":
        """Return the estimate from points (n, count) with log weights."""
        log_total, weights = _normalised(logs)
        mean = (points * weights).sum(-1)
        gaps = points - mean[:, None]
        return cls(log_total, mean, ((gaps * weights)[:, None] * gaps).sum(-1))

    @classmethod
    def nothing(cls, n: int) -> "Estimate":
        """Return the estimate from no points."""
        return cls(np.float64(-np.inf), np.zeros(n), np.eye(n))

    def plus(self, other: "Estimate") -> "Estimate":
        """Return the estimate from the points of both."""
        log_total, shares = _normalised(np.stack([self.log_total, other.log_total]))
        share, step = shares[1], other.mean - self.mean
        cov = (1 - share) * (self.cov + share * linalg.outer(step, step)) + share * other.cov
        return Estimate(log_total, self.mean + share * step, cov)

    def through(self, root: Array, centre: Array) -> "Estimate":
        """Return the estimate for ``centre + points @ root``, with a triangular root."""
        mean, cov, _ = Moments(self.mean, self.cov).through(root, centre)
        return Estimate(self.log_total + np.log(linalg.diagonal(root)).sum(), mean, cov)

    @property
    def narrowest(self) -> Array:
        """The least standard deviation of a component, given the earlier ones."""
        return linalg.diagonal(linalg.cholesky(self.cov + 1e-9 * np.eye(len(self.mean)))).min()

    def next_root(self, root: Array, least: float) -> Array:
        """Stay wide along the way travelled, or a far peak would be crawled towards."""
        wider = self.cov + linalg.outer(self.mean, self.mean) + least**2 * np.eye(len(self.mean))
        return np.where(self.log_total > -np.inf, linalg.cholesky(wider) @ root, 8 * root)


class QuadratureGrid(NamedTuple):
    """Offset copies of some `points` (copies, n, count), with their `log_volumes`.

    `signs` (n, count) alternate along each axis, and `gap` is the spacing at the centre.
    """

    points: np.ndarray
    log_volumes: np.ndarray
    signs: np.ndarray
    gap: float

    def visit(self, turn: Array, logs_at: LogDensity) -> tuple[Estimate, Array, Array]:
        """Return one copy's estimate, how far its odd and even points disagree, and the logs."""
        points, log_volumes = (entry(x, turn % len(x)) for x in self[:2])
        logs = logs_at(points) + log_volumes
        signed = self.signs * _normalised(logs)[1]
        # The halves of a symmetric density may have equal mass, but then not equal means.
        error = np.maximum(abs(signed.sum(-1)), abs((signed * points).sum(-1)) / 2).max()
        return Estimate.of(points, logs), error, logs


def moments(log_density: LogDensity, n: int, first: Array = None, least: int = 1) -> Estimate:
    """Return the log mass and the moments of a density over n components.

    The points start about the origin at unit scale, and move to each estimate in turn. `first` is
    the log density at the first copy of `grid`, if that is known already. At `least` so many
    copies are used, where there are as many.
    """
    found = _on_grid(log_density, n, first, least) if n in GRIDS else _by_tempering(log_density, n)
    return found._replace(cov=np.where(found.log_total > -np.inf, found.cov, np.eye(n)))


def tilted(
    mean: Array, cov: Array, log_factor: LogDensity, least: int = 1
) -> tuple[Array, Array, Array]:
    """Return the log mass, mean and covariance of a Gaussian times a factor with one hump."""
    root = linalg.root(cov)
    log_mass, *source = moments(
        lambda z: log_factor(placed(mean, root, z)) + log_normal(z), len(mean), least=least
    )
    return log_mass, *Moments(*source).through(root, mean)[:2]


def placed(centre: Array, root: Array, points: Array) -> Array:
    """Return standard points (n, count) at a centre, with the covariance ``root.T @ root``."""
    return centre[:, None] + root.T @ points


def log_normal(points: Array) -> Array:
    """Return the standard normal log density at some points (n, count)."""
    return -0.5 * (points * points).sum(0) - len(points) * HALF_LOG_TWO_PI


@functools.cache
def grid(n: int) -> QuadratureGrid:
    """Return the points that integrate a density of about unit scale."""
    return thinning(n, *GRIDS[n]) if n in GRIDS else scattered(n, SCATTERED)


def thinning(n: int, count: int, reach: float, copies: int) -> QuadratureGrid:
    """Return a grid that thins out into the tails; the arguments are as in `GRIDS`."""
    places = np.indices((count,) * n).reshape(n, -1)
    # The offsets form a Fibonacci lattice, so that any run of them is evenly spread.
    strides = [round(0.618 * copies), 1, 2, 3][:n]
    offsets = (np.outer(np.arange(copies), strides) / copies + 0.5) % 1 - 0.5
    gap = 2 * reach / (count - 1)
    even = gap * (places + offsets[..., None]) - reach
    return QuadratureGrid(np.sinh(even), np.log(gap * np.cosh(even)).sum(1), (-1.0) ** places, gap)


def scattered(n: int, count: int) -> QuadratureGrid:
    """Return quasi-random points, from a Gaussian a little wider than the standard one."""
    wide, standard = 1.1, quadrature.scattered(n, count).nodes
    log_volumes = n * np.log(wide) - log_normal(standard) - np.log(count)
    return QuadratureGrid(wide * standard[None], log_volumes[None], np.zeros((1, count)), 0.5)


def _on_grid(log_density: LogDensity, n: int, first: Array, least: int) -> Estimate:
    """Move a grid until the estimate is neither far from its centre nor narrow beside its gaps.

    There, if its odd and even points disagree, as at a step or a spike, copies fill in the gaps.
    """
    gap, most = grid(n).gap, len(grid(n).points)
    nothing, zero = Estimate.nothing(n), np.float64(0)

    def visit(turn: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        centre, root, earlier, copies, error = state[0]

        def logs_at(points: Array) -> Array:
            fresh = lambda: log_density(placed(centre, root, points))  # noqa: E731
            return fresh() if first is None else cond(turn > 0, fresh, lambda: first)

        seen, mismatch, logs = grid(n).visit(turn, logs_at)
        pooled, copies, error = earlier.plus(seen), copies + 1, np.maximum(error, mismatch)
        fits = (
            (pooled.log_total > -np.inf)
            & (pooled.narrowest > min(7 * gap, 0.75))
            & ((pooled.mean**2).sum() < 1)
            & (np.trace(pooled.cov) < 4 * n)
        )
        settled = ((error < TOLERANCE * copies) & (copies >= least)) | (copies >= most)
        stay = fits | ((pooled.log_total == -np.inf) & (copies < min(most, 8)))
        if n == 1:  # closing in on one of several narrow peaks would lose the others
            stay |= ~settled & (((logs[1:-1] > logs[:-2]) & (logs[1:-1] > logs[2:])).sum() > 1)
        found = pooled._replace(log_total=pooled.log_total - np.log(copies)).through(root, centre)
        here = centre, root, pooled, copies, error
        there = found.mean, pooled.next_root(root, gap), nothing, zero, zero
        return tree.apply(functools.partial(np.where, stay), here, there), found, fits & settled

    start = (np.zeros(n), np.eye(n), nothing, zero, zero), nothing, np.False_
    return loop(MOST_MOVES + 2 * most, visit, start, until=lambda state: state[2])[1]


def _by_tempering(log_density: LogDensity, n: int) -> Estimate:
    """Move Gaussian points until they match their own estimate; NaN if they never get near.

    Where few would share the weight, a move follows a power of the weights that spreads it enough.
    """
    (points,), (log_volumes,), *_ = grid(n)

    def visit(_: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        centre, root = state[:2]
        logs = log_density(placed(centre, root, points)) + log_volumes

        def spread(power: Array) -> Array:
            return (_normalised(power * logs)[1] ** 2).sum() <= 32 / SCATTERED

        power = loop(48, lambda _, power: power / 2, np.float64(2), until=spread)
        seen = Estimate.of(points, power * logs)
        found = seen.through(root, centre)
        done = (power == 1) & (seen.narrowest > 0.8) & ((seen.mean**2).sum() < 0.1)
        found = found._replace(log_total=np.where(power == 1, found.log_total, np.nan))
        return found.mean, seen.next_root(root, 0.1), found, done

    start = np.zeros(n), np.eye(n), Estimate.nothing(n), np.False_
    return loop(MOST_MOVES, visit, start, until=lambda state: state[3])[2]


def _normalised(logs: Array) -> tuple[Array, Array]:
    """Return the log of the total weight and each one's share, which is zero if all are."""
    top = linalg.peak(logs, 0)
    weights = np.exp(logs - top)
    total = weights.sum()
    return np.log(total) + top[0], weights / np.maximum(total, 1e-300)
