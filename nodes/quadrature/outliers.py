"""Telling outliers from inliers before any moments are matched.

Under heavy tails a vague belief settles on whichever reading it meets first. Reweighted least
squares has no such order: it starts by trusting every reading, and the majority prevails.
"""

from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond, loop
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.sources import Ahead, marginals, one_at_a_time
from factorgraph.nodes.quadrature import scalar
from factorgraph.nodes.quadrature.scalar import ScalarLikelihood

#: A residual of this many widths is an outlier's, and a belief as wide may settle on one.
FAR = 4.0
#: Weights are found again until none changes by this share, at most so many times.
SETTLED, MOST_ROUNDS = 0.2, 20


def match(
    likelihood: ScalarLikelihood,
    mean: Array,
    variance: Array,
    flat: Array,
    ahead: Ahead | None,
    retained: float = scalar.RETAINED,
) -> tuple[Array, Array, Array]:
    """As `scalar.match`, but by least squares while a smoother is still finding the weights."""
    if ahead is None:
        return scalar.match(likelihood, mean, variance, flat, ahead)
    weighed = _bounded((likelihood, ahead.at**2 + ahead.spread), mean, variance, flat, None)

    def matched() -> Tree:
        found = scalar.match(likelihood, mean, variance, flat, ahead, retained)
        return tree.apply(lambda a, b: np.where(ahead.matching > 0, a, b), found, weighed)

    return cond((ahead.matching > 0).any(), matched, lambda: weighed)


def inliers(x: Gaussian, likelihood: ScalarLikelihood, seen: Array, ahead: Ahead | None) -> Array:
    """Tell which of several residuals are near zero, once they have all had their say."""
    width, (mean, variance) = likelihood.landmarks()[1], marginals(x)
    far = (FAR * width) ** 2
    if ahead is not None:
        return ahead.at**2 < far + ahead.spread

    def reweigh(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        found = one_at_a_time(x, _bounded, (likelihood, state[0]), seen, sweeps=1)
        mean, variance = marginals(found.moved(x, x, "weighted"))
        square = np.where(seen, mean * mean + variance, 0.0)
        change = abs(np.log((square + width**2) / (state[0] + width**2)))
        return square, mean * mean < far + variance, change.max()

    zero = np.zeros(np.shape(mean + variance + far + seen))
    start, vague = (zero, zero == 0, np.ones(())), (variance > far).any()
    for source, flat in x.flat.items():
        vague = vague | (flat[..., None] & (x.roots[source] != 0)).any()
    return cond(
        ~vague,
        lambda: zero == 0,
        lambda: loop(MOST_ROUNDS, reweigh, start, until=lambda state: state[2] < SETTLED)[1],
    )


def _bounded(numbers: Tree, mean: Array, variance: Array, flat: Array, _: Any) -> Tree:
    """Multiply by the Gaussian that lies under a likelihood, and touches it at some square."""
    likelihood, square = numbers
    weight = likelihood.slopes(np.sqrt(square))[1]
    own = np.where(flat, 0.0, 1 / variance)
    left = 1 / (own + weight)
    volume = 0.5 * np.log(left / np.where(flat, 1.0, variance)) + np.where(flat, HALF_LOG_TWO_PI, 0)
    height = likelihood.log(np.sqrt(square)) + 0.5 * weight * (square - own * left * mean * mean)
    return height + volume, -weight * left * mean, left
