"""The line that fits a function under a Gaussian, and the covariance of what the line misses.

Up to three inputs the function is regressed on a grid. Beyond, second differences along the axes
and between pairs of them give its Hessians H, and the line misses ``tr(H_a V H_b V) / 2``. That is
exact for quadratics, and never negative, as a rule of degree five with negative weights can be.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond, each
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.nonlinear import quadrature

#: Maps points (..., n, count) to values (..., m, count).
Function = Callable[[Array], Array]

#: The points of the grid, which serves up to three inputs.
GRID = 27
#: With so many inputs, finding out which interact costs less than trying every pair.
SEVERAL = 6
#: Pairs of axes are tried up to this many inputs. Beyond, the 2n cubature points serve alone.
MOST_INPUTS = 16
#: An input that keeps less of its variance, given the others, cannot be moved on its own.
TIED = 1e-6
#: An interaction below this share of the function's changes is none.
NEGLIGIBLE = 1e-9
#: Pairs of axes are evaluated, or passed over, this many at a time.
CHUNK = 4


class Linearisation(NamedTuple):
    """``value + slope @ (x - about)``, and the covariance of what a function departs from it by."""

    about: Array
    value: Array
    slope: Array
    error: Array

    def along(self, x: Gaussian) -> Gaussian:
        """Return the line's value at x."""
        return (x - self.about).times(self.slope) + self.value


class AlongAxes(NamedTuple):
    """A function along the rows of a `root` of `cov`, which is zero between groups of inputs.

    `paired` (..., n, n) tells which rows are of one group. `ahead` and `behind` (..., m, n) are the
    function's changes at `reach` (..., n) times each row.
    """

    cov: Array
    root: Array
    paired: Array
    reach: Array
    ahead: Array
    behind: Array


def fit(function: Function, mean: Array, cov: Array, most: int | None = None) -> Linearisation:
    """Return the line by the default rule, or by `quadrature.points` with a budget of `most`."""
    n = mean.shape[-1]
    if most is None and 3**n > GRID and n <= MOST_INPUTS:
        return _by_differences(function, mean, cov)
    rule = quadrature.points(n, most or GRID)
    return regression(rule, mean, cov, function(rule.placed(mean, linalg.root(cov))))


def regression(rule: quadrature.Points, mean: Array, cov: Array, values: Array) -> Linearisation:
    """Return the line through the `values` (..., m, count) at a rule's points."""
    value = (values * rule.weights).sum(-1)
    gaps = values - value[..., None]
    by_source = gaps @ (rule.nodes * rule.weights).T
    left = gaps - by_source @ rule.nodes
    slope = linalg.solve(cov, (by_source @ linalg.root(cov)).mT).mT
    return Linearisation(mean, value, slope, (left * rule.weights) @ left.mT)


def _by_differences(function: Function, mean: Array, cov: Array) -> Linearisation:
    n = mean.shape[-1]

    def change(moves: Array) -> Array:
        return function(mean[..., None] + moves) - centre

    if n < SEVERAL:
        centre = function(mean[..., None])
        axes = _along_axes(change, cov, np.ones((n, n)))
    else:
        factored = linalg.cholesky(linalg.join([cov, np.eye(n)], -1, 2))
        centre, axes = _in_groups(function, mean, cov, factored[..., n:])
    squares = (axes.reach * axes.reach)[..., None, :]
    bends = (axes.ahead + axes.behind) / squares
    by_source = (axes.ahead - axes.behind) / (2 * axes.reach[..., None, :])
    to_source = linalg.solve(axes.cov, axes.root.mT)

    def no_pairs() -> Array:
        correlation = to_source.mT @ cov @ to_source
        return bends @ (correlation * correlation) @ bends.mT / 2

    def any_pairs() -> Array:
        hessians = _hessians(change, axes, bends)
        overlap = np.where(apart, factored[..., :n] @ to_source, np.eye(n))[..., None, :, :]
        return _half_traces(
            cond(apart.any(), lambda: overlap @ hessians @ overlap.mT, lambda: hessians)
        )

    if n < SEVERAL:
        error = _half_traces(_hessians(change, axes, bends))
    else:
        # The rows of different groups are correlated.
        apart = (axes.cov != cov).any((-2, -1), keepdims=True)
        error = cond((axes.paired.sum(-1) > 1).any(), any_pairs, no_pairs)
    return Linearisation(mean, centre[..., 0] + bends.sum(-1) / 2, by_source @ to_source.mT, error)


def _half_traces(hessians: Array) -> Array:
    flat = hessians.reshape(*hessians.shape[:-2], -1)
    return flat @ flat.mT / 2


def _along_axes(change: Function, cov: Array, together: Array) -> AlongAxes:
    """Evaluate each group of inputs at its own cubature points, or Gauss-Hermite's if further."""
    n, cov = cov.shape[-1], cov * together
    root = linalg.root(cov)
    moves = np.where(root != 0, 1.0, 0.0)
    paired = np.where(moves @ together @ moves.mT > 0, 1.0, 0.0)
    reach = np.sqrt(np.maximum(paired.sum(-1), 3.0))
    steps = root.mT * reach[..., None, :]
    found = change(np.concatenate([steps, -steps], -1))
    return AlongAxes(cov, root, paired, reach, found[..., :n], found[..., n:])


def _in_groups(function: Function, mean: Array, cov: Array, W: Array) -> tuple[Array, AlongAxes]:
    """Split the inputs into groups whose effects add, or leave them as one.

    The value at the mean comes back too, and W whitens `cov`. The first probes stay well within
    the belief, since the function may not exist outside it. Every place that calls the function
    compiles a copy of it, so they are few.
    """
    n, variances = mean.shape[-1], linalg.diagonal(cov)
    precision = (W * W).sum(-2)
    alone = (linalg.diagonal(W) > 0) & (precision * variances < 1 / TIED)
    steps = np.where(alone, _uneven(n) / np.sqrt(n * precision), 0.0)

    def change(moves: Array) -> Array:
        return function(mean[..., None] + moves) - centre

    def moved(masks: np.ndarray) -> Array:
        """Return moves of the inputs in each mask, then of those outside each, then of all."""
        return steps[..., None] * np.hstack([masks, 1 - masks, np.ones((n, 1))])

    def missed(changes: Array) -> Array:
        """Return how far from additive the effect of each mask is."""
        return abs(changes[..., :n] + changes[..., n:-1] - changes[..., -1:])

    found = function(mean[..., None] + linalg.join([np.zeros((n, 1)), moved(np.eye(n))], -1, 2))
    centre, changes = found[..., :1], found[..., 1:] - found[..., :1]
    single = changes[..., :n]
    terms = abs(single) * np.where(alone, abs(mean / steps), 0.0)[..., None, :]
    round_off = linalg.ROUND_OFF * (abs(centre) + terms.sum(-1, keepdims=True))
    slack = round_off + NEGLIGIBLE * abs(single).sum(-1, keepdims=True)
    interacts = np.where(missed(changes) <= slack, 0.0, 1.0)
    few = interacts.sum(-1) < SEVERAL

    def between_cuts() -> Array:
        """Within one output, inputs on the two sides of a place where it adds up stay apart."""
        earlier = np.triu(np.ones((n, n)), 1)
        cut = np.where(missed(change(moved(earlier))) <= slack, 1.0, 0.0)
        part = cut @ (earlier + np.eye(n))
        same = (part[..., :, None] == part[..., None, :]) | few[..., None, None]
        return np.where(same, linalg.outer(interacts, interacts), 0.0).sum(-3)

    links = cond(few.all(), lambda: interacts.mT @ interacts, between_cuts) + np.eye(n)
    for _ in range((n - 1).bit_length()):
        links = np.minimum(links @ links, 1.0)
    tied = (~alone & (variances > 0)).any(-1)[..., None, None]
    axes = _along_axes(change, cov, np.where(tied, 1.0, links))
    holds = _adds_up(change, axes, round_off)[..., None, None]
    return centre, cond(
        holds.all(),
        lambda: axes,
        lambda: _along_axes(change, cov, np.where(holds & ~tied, links, 1.0)),
    )


def _adds_up(change: Function, axes: AlongAxes, round_off: Array) -> Array:
    """Tell whether the groups' effects still add at full reach, as past a kink they may not."""
    n = axes.reach.shape[-1]
    rank, size = (axes.paired * np.tri(n, k=-1)).sum(-1), np.maximum(axes.paired.sum(-1), 1.0)
    signs = np.stack([np.ones(n), -np.ones(n), np.sign(_uneven(n)), -np.sign(_uneven(n))], -1)
    signs = np.where(rank[..., None] == np.arange(4.0) % size[..., None], signs, 0.0)
    expected = axes.ahead @ np.maximum(signs, 0.0) + axes.behind @ np.maximum(-signs, 0.0)
    found = change(axes.root.mT @ (signs * axes.reach[..., None]))
    slack = round_off + NEGLIGIBLE * (abs(axes.ahead) + abs(axes.behind)).sum(-1, keepdims=True)
    return (abs(found - expected) <= slack).all((-2, -1))


def _hessians(change: Function, axes: AlongAxes, bends: Array) -> Array:
    """Return (..., m, n, n) along the rows, from points midway between two on their sphere."""
    n = bends.shape[-1]
    first, second = np.triu_indices(n, 1)
    needed = axes.paired[..., first, second] > 0
    steps = axes.root.mT * axes.reach[..., None, :] / np.sqrt(2)

    def both_ways(i: Array, j: Array) -> Array:
        moves = steps[..., i] + steps[..., j]
        found = change(np.concatenate([moves, -moves], -1))
        return found[..., : len(i)] + found[..., len(i) :]

    if n < SEVERAL:
        sums = both_ways(first, second)
    else:
        sums = _where_needed(both_ways, needed.reshape(-1, len(first)).any(0), n, bends.shape[:-1])
    squares = (axes.reach * axes.reach)[..., None, first]
    twists = sums / squares - (bends[..., first] + bends[..., second]) / 2
    places = np.diag(np.arange(n))
    places[first, second] = places[second, first] = n + np.arange(len(first))
    return linalg.join([bends, np.where(needed[..., None, :], twists, 0.0)], -1)[..., places]


def _where_needed(
    evaluate: Callable[[Array, Array], Array], needed: Array, n: int, shape: tuple[int, ...]
) -> Array:
    """Return ``evaluate(i, j)``, (*shape, pairs), which means nothing for the pairs not needed."""
    first, second = (x if RECORDER.get() is None else lift(x) for x in np.triu_indices(n, 1))
    count, chunks = np.cumsum(np.where(needed, 1, 0)), -(-len(needed) // CHUNK)

    def chunk(k: Array) -> Array:
        def values() -> Array:
            pairs = np.searchsorted(
                count, np.minimum(k * CHUNK + np.arange(1, CHUNK + 1), count[-1])
            )
            return evaluate(first[pairs], second[pairs])

        return cond(k * CHUNK < count[-1], values, lambda: np.zeros((*shape, CHUNK)))

    packed = np.moveaxis(each(chunks, chunk), 0, -2).reshape(*shape, chunks * CHUNK)
    return packed[..., np.maximum(count - 1, 0)]


@functools.cache
def _uneven(n: int) -> np.ndarray:
    """Return numbers of size a half to one, with no pattern for interactions to cancel in."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 1.0, n) * rng.permutation((-1.0) ** np.arange(n))
