"""Merging states that turn out alike, and retiring those that turn out spurious."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.conjugate import Conjugate, added

#: The steps between reviews. Each compares a hypothesis's current state with one other, in turn.
REVIEW = 4
#: A state that was used only briefly retires once it has been idle this many times as long.
PATIENCE = 10


class Members(NamedTuple):
    """One parameter's beliefs and statistics, with leading axes (hypothesis, state)."""

    belief: Any
    statistics: Tree


def reviewed(
    merge: Array,
    retire: Array,
    usage: Array,
    paths: Any,
    priors: Sequence[Conjugate],
    learned: Sequence[Members],
) -> tuple[Any, Array, Sequence[Members]]:
    """Return the hypotheses, their use of each state and their members, after any review.

    A state whose `usage` is zero is vacant: its members are back at the prior.
    """
    states = np.arange(usage.shape[1])
    here = states == paths.state[:, None]
    fading = ~here & (usage < retire)
    usage = np.where(fading & (usage > 0), np.maximum(usage - 1 / PATIENCE, 1e-9), usage + here)

    def review() -> tuple[Any, Array, Sequence[Members]]:
        left = np.where(usage < 1e-6, 0.0, usage)
        state, left, found = _merged(merge, paths, left, priors, learned)
        vacated = (left == 0) & (usage > 0)
        found = [
            tree.where(vacated, Members(prior, prior.no_statistics()), members)
            for prior, members in zip(priors, found, strict=True)
        ]
        opened = np.where(left > 0, states + 1, 0).max(-1)
        opened = np.where(vacated.any(-1), opened, paths.opened)
        return paths._replace(state=state, opened=opened), left, found

    return cond(paths.age[0] % REVIEW != REVIEW - 1, lambda: (paths, usage, learned), review)


def put(here: Array, old: Array, new: Array) -> Array:
    """Replace one member of each hypothesis. Its axes are made one, to fill whole vectors."""
    rows = np.broadcast_to(new, (len(old), *old.shape[2:])).reshape(len(old), 1, -1)
    return np.where(here[..., None], rows, old.reshape(*old.shape[:2], -1)).reshape(old.shape)


def _merged(
    least: Array, paths: Any, usage: Array, priors: Sequence[Conjugate], learned: Sequence[Members]
) -> tuple[Array, Array, Sequence[Members]]:
    """Pool the current state with another, if one set of parameters explains both better.

    The log Bayes factor is ``KL(both, prior) - KL(both, one) - KL(both, other)``.
    """
    rows, states = np.arange(len(usage)), np.arange(usage.shape[1])
    own, other = paths.state, paths.age[0] // REVIEW % np.maximum(paths.opened, 1)
    odds, pooled = np.zeros(len(usage)), []
    for prior, members in zip(priors, learned, strict=True):
        a, b = (tree.apply(lambda x, i=i: x[rows, i], members) for i in (own, other))
        both = added(a.statistics, a.belief.recentred(b.statistics, b.belief))
        pooled.append(Members(*prior[own].absorbed(both, a.belief)))
        gain, *losses = map(pooled[-1].belief.divergence, (prior[own], a.belief, b.belief))
        odds = odds + gain - sum(losses)
    mine, its = usage[rows, own], usage[rows, other]
    alike = (odds > 0) & (own != other) & (its > 0) & (paths.age >= least)
    state = np.where(alike & (its > mine), other, own)
    kept = alike[:, None] & (states == state[:, None])
    pair = alike[:, None] & ((states == own[:, None]) | (states == other[:, None]))
    usage = np.where(kept, (mine + its)[:, None], np.where(pair, 0.0, usage))
    return state, usage, tree.apply(lambda old, new: put(kept, old, new), list(learned), pooled)
