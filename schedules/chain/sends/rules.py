"""The rules of a chain that belong to no one factor: joining, collapsing and splitting messages."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.factor import Factor
from factorgraph.layout.sliced.messages import Forward, realigned, shape
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.messages import discrete, mixture, sources
from factorgraph.messages.discrete import Axes, Potential, Weights, align, others
from factorgraph.messages.elimination import Conditioning, Update, solved
from factorgraph.messages.gaussian import PAST, Gaussian, Moments, Root, Rooted, retilted, stack
from factorgraph.ports import log_weights
from factorgraph.schedules.collapse import Capacity


class Reading(NamedTuple):
    """The data within a residual, if they are at hand, and the components `seen`; None for all."""

    value: Array = None
    seen: Array = None


class Tilt(NamedTuple):
    """A factor's mass, and then the vector that it is `about` and every Gaussian of the clique.

    `resolved` counts the flat entries that it has fixed.
    """

    log_mass: Array
    about: Gaussian
    vectors: dict[Hashable, Gaussian]
    resolved: Array = None


class Collapsed(NamedTuple):
    """A mixture after a collapse, and what was lost."""

    state: Root
    loss: mixture.Loss


def table(axes: Axes, log_weights: Array) -> Potential:
    """Return log weights that broadcast over `axes` as a potential."""
    return Potential(axes, np.broadcast_to(log_weights, shape(axes)))


def evidence(axes: Axes, code: Array) -> Potential:
    """Return the potential of a discrete reading; all ones where it is missing."""
    return Potential(axes, np.where((code < 0) | (np.arange(axes[0].size) == code), 0.0, -np.inf))


def flat(source: Hashable, n: int) -> Gaussian:
    """Return a vector about which nothing is known."""
    return Gaussian.of(np.zeros(n), {source: np.eye(n)}, {source: np.ones(n, bool)})


def read(vector: Gaussian, reading: Array, seen: Array) -> Gaussian:
    """Return a vector with exactly its reading, and no round-off, in the components seen."""
    return vector.scaled(np.where(seen, 0.0, 1.0)) + np.where(seen, reading, 0.0)


def source_of(state: Root) -> Gaussian:
    """Return the source of the arriving frontier as a vector in its own right."""
    n = state.mean.shape[-1]
    return Root(np.zeros(n), np.eye(n), state.flat).on(PAST)


def tilt(
    rule: Callable[..., Any],
    source: Hashable,
    ports: Mapping[str, Any],
    vectors: Mapping[Hashable, Gaussian],
) -> Tilt:
    """Apply a `tilted` rule, and move everything that is correlated with its ports."""
    log_mass, mean, cov = rule(**ports)
    about = stack([port for port in ports.values() if isinstance(port, Gaussian)])
    moments = Moments(mean, cov)
    moved = {key: retilted(vector, about, moments, source) for key, vector in vectors.items()}
    return Tilt(log_mass, Gaussian.of(mean, {source: linalg.root(cov)}), moved)


def reweigh(
    rule: Callable[..., tuple[Gaussian, sources.Reweighted]],
    source: Hashable,
    ports: Mapping[str, Any],
    vectors: Mapping[Hashable, Gaussian],
) -> Tilt:
    """Apply a rule that gives a new belief about some sources, and move all that they reach."""
    about, found = rule(**ports)
    moved = {key: found.moved(vector, about, source) for key, vector in vectors.items()}
    return Tilt(found.log_mass, found.moved(about, about, source), moved, found.resolved)


def vote(
    factors: Sequence[Factor],
    kept: Sequence[Hashable],
    votes: Any,
    ports: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]],
    jumps: Sequence[Gaussian],
    vectors: Mapping[Hashable, Gaussian],
) -> tuple[Tilt, Any]:
    """Count some factors' readings, given their ports before and after, and widen what has lost."""
    from factorgraph.messages.votes import counted

    pairs = [(factor.rules, *each) for factor, each in zip(factors, ports, strict=True)]
    about, found, votes = counted(
        votes,
        [own.argument(**before) for own, before, _ in pairs],
        [own.misfit(**after) for own, _, after in pairs],
        jumps,
        [vectors[slot] for slot in kept if slot in vectors],
    )
    return reweigh(lambda: (about, found), "votes", {}, vectors), votes


def read_early(
    readings: Sequence[tuple[Gaussian, Reading]], rivals: int
) -> tuple[Gaussian, sources.Reweighted]:
    """Condition on some residuals, as a rule for `reweigh`."""
    residual = stack([vector for vector, _ in readings])
    found = update(readings, [sources.sources_of(residual)], [], rivals)
    return residual, sources.Reweighted(found.log_likelihood, found.kept, found.resolved)


def update(*args: Any) -> Update:
    """Condition a clique on its residuals; see `conditioning`."""
    return solved(conditioning(*args))[0]


def conditioning(
    readings: Sequence[tuple[Gaussian, Reading]],
    kept: Sequence[Gaussian],
    queried: Sequence[Gaussian],
    rivals: int,
    later: Moments | Rooted | None = None,
    past: int = 0,
    independent: bool = False,
) -> Conditioning:
    """Return a clique's readings and vectors end to end, as one task."""
    seen = values = None
    if any(each.seen is not None for _, each in readings):
        masks = [np.ones(x.size, bool) if each.seen is None else each.seen for x, each in readings]
        seen = linalg.join(masks, -1)
    if any(each.value is not None for _, each in readings):
        parts = [np.zeros(x.size) if each.value is None else each.value for x, each in readings]
        values = linalg.join(parts, -1)
    residual = stack([vector for vector, _ in readings])
    vectors = residual, stack(kept), stack(queried)
    return Conditioning(*vectors, seen, rivals, later, past, values, independent)


def log_table(factor: Factor, axes: Axes, members: int, ports: dict[str, Any]) -> Potential:
    """Return the potential over `axes` of a factor whose real ports are all known.

    If `members` is not zero, the ports have a first axis of that many instances, which multiply.
    """
    logs = log_weights(factor, ports, len(axes))
    return table(axes, np.broadcast_to(logs, (members, *shape(axes))).sum(0) if members else logs)


def drawn(moments: Moments, noise: Array) -> Moments:
    """Return a draw from a Gaussian, as a belief with no spread."""
    mean = moments.mean + np.vecmat(noise, linalg.root(moments.cov))
    return Moments(mean, np.zeros(moments.cov.shape), moments.free)


def groups(policy: Capacity, modes: Axes, kept: Axes, weights: Potential, parts: Root) -> Array:
    """Return the new component that each old one joins: an integer for each state of `modes`."""
    order = (*kept, *(mode for mode in modes if mode not in kept))
    rows = (*shape(kept), math.prod(shape(order[len(kept) :])))
    mean, cov, _ = realigned(parts.moments(), modes, order)
    n = mean.shape[-1]
    mean = np.broadcast_to(mean, (*shape(order), n)).reshape(*rows, n)
    cov = np.broadcast_to(cov, (*shape(order), n, n)).reshape(*rows, n, n)
    log_weights = _onto(weights, order, False).values.reshape(rows)
    return align(policy.groups(log_weights, Moments(mean, cov)).reshape(shape(order)), order, modes)


def membership(axes: Axes, group: Array) -> Potential:
    """Return the potential that ties the new component, the first of `axes`, to the old ones."""
    component = align(np.arange(axes[0].size), axes[:1], axes)
    return Potential(axes, np.where(component == group, 0.0, -np.inf))


def collapse(
    modes: Axes,
    kept: Axes,
    by_max: bool,
    weights: Potential,
    assigned: Potential | None,
    parts: Root,
) -> Collapsed:
    """Merge a mixture over `modes` into one over `kept`; `by_max` keeps only the best."""
    whole, dropped = weights, 0.0
    if assigned is not None:
        weights = discrete.product([assigned, weights])
        lost = np.where((assigned.values == 0).any(0), 0.0, 1.0)
        old = assigned.axes[1:]
        dropped = (discrete.probabilities(whole).marginal(old).values * lost).sum()
    weights, summed = _onto(weights, modes, by_max), others(modes, kept)
    # A mode that cannot occur still gets a belief that later rules can be evaluated at.
    share = mixture.shares(discrete.conditional(weights, kept).values, summed)
    probs = discrete.probabilities(weights).values
    if by_max:
        share = mixture.best(share, summed)
    elif parts.flat is not None:
        alike = mixture.mergeable(share, parts, summed)
        share = np.where(alike, share, 0.0)
        share = share / np.maximum(share.sum(summed, keepdims=True), 1e-300)
        dropped = dropped + np.where(alike, 0.0, probs).sum() * (1.0 - dropped)
    state, divergence = mixture.merge(share, parts, summed)
    merged = np.where(probs > 0, probs * divergence, 0.0).sum()
    return Collapsed(realigned(state, modes, kept), mixture.Loss(dropped, merged))


def close(
    frontier: Frontier, by_max: bool, tables: Sequence[Potential], state: Root | None
) -> tuple[Forward, Array]:
    """Return the normalised message that leaves a slice, and the slice's log evidence."""
    if not tables:
        return Forward(None, state), 0.0
    axes = frontier.discretes
    if by_max or not axes or any(axis not in axes for table in tables for axis in table.axes):
        tables = [_onto(discrete.product(tables), axes, by_max)]
    if not axes:
        return Forward(None, state), tables[0].values + tables[0].scale
    weights, log_evidence = (
        discrete.normalise_by_max(tables[0]) if by_max else discrete.normalise(tables, axes)
    )
    return Forward(weights, state), log_evidence


def reopen(axes: Axes, tables: Sequence[Potential], later: Weights | None) -> Weights:
    """Return the posterior of `axes`, given that of the ones that left the slice."""
    share = discrete.conditional(discrete.product(tables, axes), later.axes if later else ())
    return Weights(axes, share.values * later.on(axes)) if later else share


def _onto(weights: Potential, keep: Axes, by_max: bool) -> Potential:
    if set(weights.axes) == set(keep):
        return Potential(keep, weights.on(keep), weights.scale)
    if by_max:
        return discrete.max_out([weights], keep)
    total = linalg.logsumexp(weights.values, others(weights.axes, keep), keepdims=True)
    return Potential(keep, discrete.squeezed(total, weights.axes, keep), weights.scale)
