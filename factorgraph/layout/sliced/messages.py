"""The joint messages that cross from slice to slice."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from factorgraph.engine.tree import Array, Tree
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.messages import mixture
from factorgraph.messages.discrete import (
    Axes,
    Potential,
    Weights,
    align,
    others,
    probabilities,
    squeezed,
)
from factorgraph.messages.gaussian import Moments, Root, Rooted, anchored

if TYPE_CHECKING:
    from factorgraph.messages.votes import Votes

#: The number of axes of each field of a `Root` or `Moments` that are not modes.
_CORE = {"mean": 1, "flat": 1, "root": 2, "cov": 2, "free": 2}


class Forward(NamedTuple):
    """The belief about a frontier given the data so far. Any part may be None.

    A filter keeps `votes` where readings have heavy tails.
    """

    weights: Potential | None
    state: Root | None
    votes: "Votes | None" = None


class Backward(NamedTuple):
    """What all the data say of a frontier: its probabilities, and the posterior of its source.

    The source is that of the forward message's `Root`, under which it is standard normal; the ratio
    of the two is the likelihood of the later data. It is `Rooted` unless there are modes.
    """

    weights: Weights | None
    source: Moments | Rooted | None


def backward_message(
    frontier: Frontier, weights: Weights | None, source: Moments | Rooted | None
) -> Backward:
    """Return a backward message in the form that a frontier's edge holds."""
    if source is not None:
        free = None
        if frontier.flat:
            source = anchored(source)
            free = source.free
        if frontier.modes:
            source = Moments(source.mean, source.cov, free)
        else:
            root = source.root if isinstance(source, Rooted) else Rooted.of(source).root
            source = Rooted(source.mean, root, free)
    return Backward(weights and Weights(frontier.discretes, weights.values), source)


def nothing_more(frontier: Frontier, message: Forward, noise: Array = None) -> Backward:
    """Return the backward message at the end of the data, or with `noise` a draw of its reals."""
    weights, state, _ = message
    source = state and state.prior()
    if source and noise is not None:
        source = Moments(noise, 0.0 * source.cov, source.free)
    return backward_message(frontier, probabilities(weights) if weights else None, source)


class Joint(NamedTuple):
    """The answer to a query: probabilities of its discrete slots, and moments for each state."""

    weights: Weights | None
    moments: Moments | None


def realigned(parts: Tree, axes: Axes, onto: Axes) -> Tree:
    """Return a `Root` or `Moments` with its mode axes as in `onto`; any others have length one."""

    def one(name: str, array: Array) -> Array:
        if array is None:
            return None
        array = np.reshape(array, (1,) * (len(axes) + _CORE[name] - array.ndim) + array.shape)
        common = tuple(axis for axis in axes if axis in onto)
        return align(squeezed(array, axes, common), common, onto)

    if isinstance(parts, Rooted):  # it has no modes, and broadcasts against any
        return parts
    return type(parts)(*map(one, parts._fields, parts))


def at_states(parts: Moments, modes: Axes, states: Mapping[Slot, Array]) -> Moments:
    """Return the one component of a mixture over `modes` that some states pick."""

    def one(array: Array) -> Array:
        if array is None:
            return None
        picks = (states[mode] if n > 1 else 0 for mode, n in zip(modes, array.shape, strict=False))
        return array[tuple(picks)]

    return Moments(*map(one, realigned(parts, modes, modes)))


def settling(parts: Tree, modes: Axes) -> Tree:
    """Return a `Root` or `Rooted` marked as able to settle, unless a mixture's data move it."""
    return parts if modes or parts is None else parts.settling()


def averaged(parts: Moments, modes: Axes, weights: Weights | None, keep: Axes) -> Moments:
    """Return a mixture's moments for each state of `keep`. `weights` covers that and `modes`."""
    if weights is None or set(modes) <= set(keep):
        return realigned(parts, modes, keep)
    summed = others(weights.axes, keep)
    matched = mixture.match(
        mixture.shares(weights.values, summed), realigned(parts, modes, weights.axes), summed
    )
    return realigned(matched, weights.axes, keep)


def shape(axes: Axes) -> tuple[int, ...]:
    """Return the shape of a table over slots."""
    return tuple(slot.size for slot in axes)
