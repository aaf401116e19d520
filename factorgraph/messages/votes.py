"""Letting later readings outvote the outliers that a filter has settled on.

A belief that rests on n readings with heavy tails has heavy tails itself: calling them all outliers
costs n times what rejecting one more does. A Gaussian forgets that, so the filter counts. Once the
rejected readings have caught up, and if the prior allows what they say, the belief is widened to
hold both accounts, and the next readings decide.

The state may also have drifted there. A Gaussian belief weighs that against one reading, but a
whole run of like readings speaks for it. Crossing a distance d, with a variance q added at each
step and c nats lost on each reading meanwhile, costs ``d sqrt(2 c / q)`` at the best speed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Gaussian, Root, stack
from factorgraph.messages.sources import Reweighted, marginals

#: A residual of this many standard deviations counts half as rejected.
REJECTED = 5.0
#: The variance of a flat belief, and the squared correlation that counts as none.
FLAT, UNRELATED = 1e200, 1e-12


class Votes(NamedTuple):
    """For each output: by how many readings the belief `leads`, less the one that it began with.

    `rejected` is the last residual that was rejected, and `widest` the widest prior of any reading.
    `run` is the nats lost on a run of like rejected readings, `drift` the least that one of its
    steps added to the output's variance, and `variance` what that now is.
    """

    leads: Array
    rejected: Array
    widest: Array
    run: Array
    drift: Array
    variance: Array


class Misfits(NamedTuple):
    """Residuals, the nats that each `costs`, and their noise's `width`: zero without a reading.

    `passing` is a reading's typical cost while the state crosses to where the residual is zero.
    """

    residual: Gaussian
    costs: Array
    width: Array
    passing: Array


def counted(
    old: Votes | None,
    priors: Sequence[Gaussian],
    misfits: Sequence[Misfits],
    jumps: Sequence[Gaussian],
    kept: Sequence[Gaussian],
) -> tuple[Gaussian, Reweighted, Votes]:
    """Count one step's readings. Return a vector, the new belief about its sources, and the votes.

    `priors` are the residuals before the readings, and `kept` is what later steps will read.
    `jumps` are any noises of the state that have heavy tails too.
    """
    whole, p = stack([*(x.residual for x in misfits), *jumps, *kept]), sum(x.size for x in priors)
    costs, width, passing = (linalg.join([x[i] for x in misfits], -1) for i in (1, 2, 3))
    leads, last, widest, run, drift, before = old or Votes(*np.zeros((len(Votes._fields), p)))
    roots, _, flat = whole.rows()
    roots = np.where(flat[..., None], 0.0, roots)
    spread = (roots * roots).sum(-2) + 1e-200
    units, mean, seen = roots / np.sqrt(spread)[..., None, :], whole.mean[..., :p], width > 0
    own, variance = units[..., :p], spread[..., :p]
    squares = np.where(seen, mean * mean / (width * width + variance), 0.0)
    rejected = 1 - 1 / (1 + np.minimum(squares / REJECTED**2, 1e9) ** 4)

    def most(x: Array) -> Array:  # the modes share one count
        return x.reshape(-1, p).max(0)

    prior = most(np.where(seen, linalg.join([*map(_variance, priors)], -1), 0.0))
    widest, accepted = np.maximum(widest, prior), np.where(seen, 1 - rejected, 0.0)
    # A reading speaks for every output, by their squared correlation.
    support = most((own * (((own * accepted[..., None, :]) @ own.mT) @ own)).sum(-2))
    against, miss = -most(-rejected), most(mean)
    unlike = np.minimum(abs(miss - last) / (abs(miss) + 1e-200), 0.5)
    leads = leads + support - np.where(2 * prior > widest, np.minimum(support, 1.0), 0.0)
    if jumps:  # a jump explains any run of readings, at about the cost of rejecting one
        tied = (own.mT @ units[..., p : p + sum(x.size for x in jumps)]) ** 2 > UNRELATED
        free = most(1.0 * tied.any(-1)) > 0
        leads, widest = np.where(free, np.minimum(leads, 1.0), leads), np.where(free, FLAT, widest)
        last = np.where(free & (most(accepted) > 0.5), 0.0, last)
    leads = np.maximum(leads - against * np.where(last == 0, 0.0, 1 - unlike), -1.0)
    goes_on = ~(most(1.0 * seen) > 0) | ((against > 0.5) & (unlike < 0.5))
    run, growth = np.where(goes_on, run, 0.0), np.maximum(most(variance) - before, 1e-200)
    drift = np.where(run != 0, np.minimum(drift, growth), growth)
    toll = np.sqrt(2 * passing / drift)  # nats for each unit crossed, since the run began
    moved = np.where((run != 0) & (against > 0.5), most(toll) * (abs(last) - abs(miss)), 0.0)
    run = run + most(rejected * costs) - moved
    outvoted = -leads * costs - mean * mean / (2 * widest + 1e-200)
    drifted = run - abs(mean) * toll
    odds = rejected * np.exp(np.minimum(np.maximum(outvoted, drifted), 0.0))
    chosen = 1.0 * (np.arange(p) == np.argmax(odds, -1)[..., None])
    odds, distance = (np.vecdot(chosen, x) for x in (odds, mean / np.sqrt(variance)))
    share, along = odds / (1 + odds), np.matvec(own, chosen)
    # Which of the earlier readings misled is not known, so all that they bear on is widened.
    related = np.vecmat(along, units) ** 2 > UNRELATED
    touched = (np.where(related[..., None, :], units * units, 0.0) > UNRELATED).any(-1)
    wider = np.sqrt(1 + share * (1 - share) * distance * distance)[..., None]
    root = np.where(touched, wider, 1.0)[..., None] * np.eye(flat.shape[-1])
    belief = Root(-(share * distance)[..., None] * along, root, flat if whole.flat else None)
    leads = leads * (1 - most(2 * share[..., None] * related[..., :p]))
    votes = Votes(leads, np.where(against > 0.5, miss, last), widest, run, drift, most(variance))
    return whole, Reweighted(np.log1p(odds), belief, 0), votes


def _variance(x: Gaussian) -> Array:
    found = marginals(x)[1]
    for source, flat in x.flat.items():
        found = np.where((flat[..., None] & (x.roots[source] != 0)).any(-2), FLAT, found)
    return found
