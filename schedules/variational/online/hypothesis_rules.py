"""The arithmetic of a step of `Hypotheses`: branching, pruning, summing and learning."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.tree import Array, Tree
from factorgraph.layout.sliced.messages import Joint, shape
from factorgraph.messages import mixture
from factorgraph.messages.conjugate import Conjugate, added, weighted
from factorgraph.messages.discrete import Axes, Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.schedules.collapse import Prune
from factorgraph.schedules.variational.expected_factors import ExpectedFactor
from factorgraph.schedules.variational.online import merging
from factorgraph.schedules.variational.online.dual_filter import Correction


class HypothesisStates(NamedTuple):
    """For each hypothesis: its state, how many states it has opened, and the steps since a switch.

    The heaviest comes first. An unused place has a log weight of -inf.
    """

    log_weight: Array
    state: Array
    opened: Array
    age: Array


@dataclass(frozen=True)
class Distinct(Prune):
    """Prune, after keeping only the heaviest of any hypotheses that are nearly the same.

    Those are in one state, have opened as many, and switched about as long ago: within a factor of
    two, or both at least `horizon` steps. They also agree on any other discrete variables at
    this step. Otherwise variations on one story crowd out all others.
    """

    horizon: int = 16

    def thinned(self, paths: HypothesisStates, choices: int = 1) -> Array:
        """Return the log weights, with -inf for each hypothesis that a better one stands for.

        The hypotheses come in runs, of one for each of the other variables' `choices`.
        """
        doublings = 2 ** np.arange(int(self.horizon).bit_length())
        state, opened, age = (x.reshape(-1, choices)[:, 0] for x in paths[1:])
        era = (age[:, None] >= doublings).sum(-1)
        places, weights = np.arange(len(era)), paths.log_weight.reshape(-1, choices).T
        key = (state * (len(era) + 1) + opened) * (len(doublings) + 1) + era
        own, other = weights[:, None], weights[..., None]
        better = (other > own) | ((other == own) & (places[:, None] < places))
        return np.where(((key[:, None] == key) & better).any(1), -np.inf, weights).T.reshape(-1)


class Parents(NamedTuple):
    """For each hypothesis: the one that it continues, that one's state, and its other choices."""

    parent: Array
    state: Array
    others: Array


class Lesson(NamedTuple):
    """The member that each hypothesis picks, and whether a reader has anything to teach it.

    `statistics` takes the member's prior, its belief, and its statistics so far.
    """

    member: Array
    whole: Array
    statistics: Callable[[Any, Any, Tree], Tree]


def observed_lesson(factor: ExpectedFactor, ports: dict[str, Any], member: Array) -> Lesson:
    """Return what a reader with known ports teaches."""

    def statistics(prior: Conjugate, belief: Conjugate, so_far: Tree) -> Tree:
        return factor.parameter_message(**ports, **{factor.port: belief})

    return Lesson(member, ports["whole"], statistics)


def filtered_lesson(name: str, found: Mapping[str, Any], member: Array) -> Lesson:
    """Return what a reader of hidden reals teaches, given the filter's corrections."""
    correction: Correction = found["corrections"][name]
    return Lesson(member, found["read"], correction.statistics)


def open_count(paths: HypothesisStates, label: Array) -> Array:
    """Return how many states each hypothesis has open. Data that name a state open it."""
    return np.maximum(paths.opened, label + 1)


def branch(
    lead: tuple[int, ...],
    learning: bool,
    moving: bool,
    paths: HypothesisStates,
    moves: Sequence[Array],
    scores: Sequence[Array],
    label: Array,
    usage: Mapping[str, Array] | None,
) -> tuple[HypothesisStates, Array]:
    """Return every hypothesis continued into every state, and the log evidence of the step."""
    rest = (None,) * (len(lead) - 2)
    state, opened = np.arange(lead[1])[(..., *rest)], open_count(paths, label)[:, None, *rest]
    before = tree.apply(lambda x: x[:, None, *rest], paths)
    prior = sum(moves, np.zeros(lead[:2] + (1,) * len(rest)))
    # The vacant states are all alike, so the first stands for them all.
    vacant, first = state >= opened, opened
    if usage is not None:
        vacant = vacant | ((usage["steps"][(..., *rest)] == 0) & (label < 0))
        first = np.where(vacant, state, lead[1]).min(1, keepdims=True)
    fresh = linalg.logsumexp(np.where(vacant, prior, -np.inf), 1, keepdims=True)
    prior = np.where(vacant, np.where(state == first, fresh, -np.inf), prior)
    weights = sum(scores, before.log_weight + prior)
    weights = np.where((label < 0) | (state == label), weights, -np.inf)
    stays = (state == before.state) | (not moving)
    found = HypothesisStates(
        weights,
        state,
        np.maximum(opened, state + 1) if learning else opened,
        np.where(stays, before.age + int(moving), 1),
    )
    flat = tree.apply(lambda x: np.broadcast_to(x, lead).reshape(-1), found)
    return flat, linalg.logsumexp(flat.log_weight, 0)


def prune(
    policy: Prune, choices: int, branches: HypothesisStates, before: HypothesisStates
) -> tuple[HypothesisStates, Parents]:
    """Keep the best branches. Each state has one for each of the other variables' `choices`."""
    others = np.arange(len(branches.state)) % choices
    weights = (
        policy.thinned(branches, choices) if isinstance(policy, Distinct) else branches.log_weight
    )
    kept = policy.groups(weights, None) == np.arange(policy.k)[:, None]  # type: ignore[arg-type]
    chosen = np.where(kept, np.arange(len(weights)), 0).sum(-1)
    weights = np.where(kept, weights, -np.inf).max(-1)
    paths = tree.apply(lambda x: np.where(kept, x, 0).sum(-1), branches)
    parent = chosen // (len(branches.state) // policy.k)
    paths = paths._replace(log_weight=weights - linalg.logsumexp(weights, 0))
    return paths, Parents(parent, before.state[parent], np.where(kept, others, 0).sum(-1))


def marginal(
    slots: Axes, paths: HypothesisStates, states: Sequence[Array], reals: Moments | None
) -> Joint:
    """Return the joint belief about some discrete slots and reals, given each hypothesis's."""
    joint, lead = np.zeros(len(paths.state), int), shape(slots)
    for slot, state in zip(slots, states, strict=True):
        joint = joint * slot.size + state
    here = joint[:, None] == np.arange(math.prod(lead))
    shares = np.where(here, np.exp(paths.log_weight)[:, None], 0.0)
    weights = Weights(slots, shares.sum(0).reshape(lead)) if slots else None
    if reals is None:
        return Joint(weights, None)
    parts = Moments(reals.mean[:, None], reals.cov[:, None])
    mean, cov, _ = mixture.match(mixture.shares(shares, (0,)), parts, (0,))
    return Joint(weights, Moments(mean.reshape(*lead, -1), cov.reshape(lead + cov.shape[-2:])))


def learn(
    all_forget: bool,
    prior: Conjugate,
    belief: Conjugate,
    statistics: Tree,
    kept: Array,
    parents: Parents,
    lessons: Sequence[Lesson],
) -> tuple[Conjugate, Tree]:
    """Return each hypothesis's belief and statistics: its parent's, with the lessons added."""
    count, members = tree.leaves(statistics)[0].shape[:2]
    belief, statistics = tree.apply(lambda x: x[parents.parent], (belief, statistics))
    if all_forget:
        statistics = weighted(statistics, kept)
    for member, whole, taught in lessons:
        index = member.astype(int)
        about, own = tree.apply(lambda x, i=index: x[np.arange(count), i], (belief, statistics))
        if not all_forget:
            own = weighted(own, np.where(whole, kept, 1.0))
        own = added(own, taught(prior[index], about, own))
        put = functools.partial(merging.put, index[:, None] == np.arange(members))
        belief, statistics = tree.apply(
            put, (belief, statistics), prior[index].absorbed(own, about)
        )
    return prior[None].absorbed(statistics, belief) if all_forget else (belief, statistics)
