"""Expectations under a Gaussian by weighted points, at a cost polynomial in the dimension.

Points run along the last axis of every array, where compiled loops are vectorised.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Moments

#: The most points along one axis of a grid. Further ones would carry no weight to speak of.
LONGEST_AXIS = 48


class Points(NamedTuple):
    """`nodes` (n, count) and positive `weights` (count,) with zero mean and unit covariance."""

    nodes: np.ndarray
    weights: np.ndarray

    def placed(self, mean: Array, root: Array) -> Array:
        """Return the points (..., n, count) for a Gaussian of covariance ``root.mT @ root``."""
        return mean[..., None] + root.mT @ self.nodes


@functools.cache
def cubature(n: int) -> Points:
    """Return the 2n sigma points ``+-sqrt(n) e_i``, which are exact for cubics."""
    return Points(math.sqrt(n) * np.hstack([np.eye(n), -np.eye(n)]), np.full(2 * n, 0.5 / n))


@functools.cache
def gauss_hermite(n: int, order: int) -> Points:
    """Return the grid of ``order**n`` points, exact to degree ``2 order - 1`` in each component."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(range(order), repeat=n))).T
    return Points(nodes[grid], (weights / weights.sum())[grid].prod(0))


@functools.cache
def trapezoid(n: int, order: int, reach: float) -> Points:
    """Return an even grid, which resolves a sharper function than Gauss-Hermite's of its size."""
    nodes = np.linspace(-reach, reach, order)[np.indices((order,) * n).reshape(n, -1)]
    weights = np.exp(-0.5 * (nodes * nodes).sum(0))
    return Points(nodes, weights / weights.sum())


@functools.cache
def scattered(n: int, count: int) -> Points:
    """Return fixed quasi-random points in opposite pairs, rescaled to be exact for cubics."""
    from scipy.stats import qmc

    half = qmc.MultivariateNormalQMC(np.zeros(n), rng=0).random(2 ** int(math.log2(count / 2))).T
    nodes = np.hstack([half, -half])
    nodes = np.linalg.solve(np.linalg.cholesky(np.cov(nodes, bias=True).reshape(n, n)), nodes)
    return Points(nodes, np.full(nodes.shape[1], 1.0 / nodes.shape[1]))


def points(n: int, most: int | None = None) -> Points:
    """Return the finest rule in n dimensions with at `most` so many points, and at least 2n.

    By default that is 64 or 16n points, whichever is more.
    """
    most = max(64, 16 * n) if most is None else most
    order = min(int(most ** (1 / n) + 1e-9), LONGEST_AXIS)
    if order >= 3:
        return gauss_hermite(n, order)
    return scattered(n, most) if most >= 8 * n else cubature(n)


def reweighted(rule: Points, log_factor: Array) -> tuple[Array, Moments]:
    """Multiply a standard normal by a factor, given its log (..., count) at the rule's nodes.

    Return the log of the product's mass, and its moments.
    """
    logs = log_factor + np.log(rule.weights)
    top = linalg.peak(logs, -1)
    weights = np.exp(logs - top)
    mass = weights.sum(-1, keepdims=True)
    unit = np.where(mass > 0, 1 / mass, 0.0)
    mean = unit * (weights[..., None, :] * rule.nodes).sum(-1)
    squares = (weights[..., None, None, :] * (rule.nodes[:, None] * rule.nodes)).sum(-1)
    # Once one point has all the weight the rule sees no spread. That happens in the factor's
    # tail, where it shifts a Gaussian without narrowing it, so lean on the spread there was.
    crowding = np.where(mass > 0, unit * unit * (weights * weights).sum(-1, keepdims=True), 1.0)
    squares, blind = unit[..., None] * squares, (crowding**4)[..., None]
    cov = (1 - blind) * (squares - linalg.outer(mean, mean)) + blind * np.eye(len(rule.nodes))
    return (np.log(mass) + top)[..., 0], Moments(mean, cov)


def tilted(
    mean: Array, cov: Array, log_factor: Callable[[Array], Array], rule: Points | None = None
) -> tuple[Array, Array, Array]:
    """Return the log mass, mean and covariance of a Gaussian times a factor.

    `log_factor` maps points (..., n, count) to (..., count). The default rule is `points`.
    """
    rule, root = rule or points(mean.shape[-1]), linalg.root(cov)
    log_mass, source = reweighted(rule, log_factor(rule.placed(mean, root)))
    moved = source.through(root, mean)
    return log_mass, moved.mean, moved.cov
