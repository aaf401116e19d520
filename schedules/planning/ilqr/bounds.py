"""Every bound of a stage, laid end to end: the entries of each `Constraint`, then the limits.

Arrays of bounds are (..., 2, entries), upper bounds first. Their leading axes are `Stage.axes`, so
a bound holds on each branch from one mode to the next.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import loop
from factorgraph.engine.tree import Array
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages import mixture
from factorgraph.messages.barrier import NO_BOUND
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import Gaussian, total
from factorgraph.results.beliefs import Axis
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.families import constraint_names
from factorgraph.schedules.planning.bellman.rules import (
    DECISION,
    Bounded,
    Limits,
    ModeProbabilities,
)
from factorgraph.schedules.planning.formulation.stage import Stage

#: A branch that is less likely than this is not held to its bounds.
UNLIKELY = 1e-6
#: The share of a chance constraint's risk that may go to branches that are too unlikely to hold.
SPARED_RISK = 0.1
#: How many times dearer it is to break a constraint on the inputs alone, and a limit.
INPUTS_FIRST, LIMITS_FIRST = 1e3, 1e6
#: An input this near to a limit, as a share of their sizes, is put on it.
TOUCHING = 1e-7
#: The sign with which a quantity enters its excess over the upper and the lower bound.
SIDES = np.array([[1.0], [-1.0]])


class Excess(NamedTuple):
    """How far each quantity lies beyond each bound, and the quantities' slopes by the decision.

    `weights` are the branches' probabilities, and `held` marks the bounds that apply on them.
    """

    amount: Array
    slope: Array
    weights: Array
    held: Array


class Bounds:
    """The layout of a stage's bounds, and the rules that depend on it."""

    def __init__(self, stage: Stage, limited: bool) -> None:
        self.stage, self.limited = stage, limited
        factors: list[Any] = [each.instance.factor for each in stage.constraints]
        sizes = [factor.size for factor in factors] + [stage.m] * limited
        #: Where the entries of each constraint lie, and then those of any limits.
        self.parts = list(linalg.spans(dict(enumerate(sizes))).values())
        read = {slot for each in stage.constraints for slot in each.slots}
        self.lead = tuple(
            1 if x in stage.averaged and x not in read else x.size for x in stage.axes
        )
        self.size = sum(sizes)
        self.shape = (*self.lead, 2, self.size)

        def by_entry(values: Sequence[Any], for_limits: Any) -> np.ndarray:
            return np.repeat([*values, *[for_limits] * limited], sizes)

        alone = [
            all(x.name in stage.decided for x in each.instance.reals) for each in stage.constraints
        ]
        self._on_inputs = [
            at for at, x, own in zip(self.parts, factors, alone, strict=False) if own and x.linear
        ]
        self.is_limit = by_entry([False] * len(factors), True)
        self.priority = by_entry([INPUTS_FIRST if own else 1.0 for own in alone], LIMITS_FIRST)
        #: The curvature that a limit adds stays among the inputs, where it does no harm.
        self.firmness = by_entry([1.0] * len(factors), LIMITS_FIRST)
        chances = [factor.probability for factor in factors]
        normal, branches = statistics.NormalDist(), math.prod(self.lead)
        #: How many standard deviations each entry must keep from its bounds.
        self.quantiles = by_entry([normal.inv_cdf(p or 0.5) for p in chances], 0.0)
        spared = [SPARED_RISK * (1 - p) / branches if p else UNLIKELY for p in chances]
        self._unlikely = by_entry(spared, -1.0)

    @property
    def axis(self) -> Axis:
        """The axis of the entries."""
        return Axis("constraint", constraint_names(self.stage, self.limited))

    def amounts(self, found: Sequence[Bounded], inputs: Array, limits: Limits | None) -> Array:
        """Return the excess over each bound; far below zero where there is none."""
        parts = [(each.quantity.mean, each.lower, each.upper) for each in found]
        if limits is not None:
            parts.append((align(inputs, self.stage.modes, self.stage.axes), *limits))
        sides = [
            linalg.join([(x - upper)[..., None, :], (lower - x)[..., None, :]], -2, 2)
            for x, lower, upper in parts
        ]
        amount = linalg.join(sides, -1, 2)
        return np.broadcast_to(np.where(np.isnan(amount), np.inf, amount), self.shape)

    def weights(self, probs: Array, choice: Array, chances: Sequence[ModeProbabilities]) -> Array:
        """Return the probability of each branch. With None for `choice`, given each choice."""
        stage = self.stage
        found = align(probs, stage.modes, stage.axes)
        if choice is not None and stage.choices:
            own = (*stage.modes, *stage.choices)
            found = align(rules.taken(stage, probs, choice), own, stage.axes)
        if not any(size > 1 for size in self.lead):
            return np.ones(self.lead)
        found = functools.reduce(np.multiply, [each.probs for each in chances], found)
        merged = tuple(i for i, size in enumerate(self.lead) if size == 1)
        return np.broadcast_to(found, shape(stage.axes)).sum(merged, keepdims=True)

    def excess(
        self, found: Sequence[Bounded], inputs: Array, limits: Limits | None, weights: Array
    ) -> Excess:
        """Return the bounds to first order."""
        n, m, amount = self.stage.n, self.stage.m, self.amounts(found, inputs, limits)
        slopes = [self.slope(each.quantity) for each in found]
        slopes += [np.eye(n + m, m, -n)] * self.limited
        applies = [np.broadcast_to(each.applies, each.quantity.size) for each in found]
        applies += [np.ones(m, bool)] * self.limited
        likely = np.concatenate(applies) & (weights[..., None] > self._unlikely)
        held = likely[..., None, :] & (amount > -0.1 * NO_BOUND)
        return Excess(amount, linalg.join(slopes, -1, 2), weights, held)

    def slope(self, vector: Gaussian) -> Array:
        """Return the derivative (..., n + m, size) of a vector by the decision."""
        return vector.roots.get(DECISION, np.zeros((self.stage.n + self.stage.m, vector.size)))

    def margins(self, found: Sequence[Bounded]) -> Array:
        """Return the distance (..., entries) that each quantity's spread asks for."""
        spreads = [
            total([(root * root).sum(-2) for root in x.roots.values()], np.zeros(x.size))
            for x in (each.quantity for each in found)
        ]
        spreads += [np.zeros(self.stage.m)] * self.limited
        return np.where(self.quantiles > 0, self.quantiles * np.sqrt(linalg.join(spreads, -1)), 0.0)

    def weighed(self, excess: Array) -> Array:
        """Return the total violation that attempts are compared by. None may break a limit."""
        over = np.maximum(excess, 0.0)
        return np.where(self.is_limit, 1e200 * (over > 1e-9) + over, self.priority * over).sum()

    def mixed(self, weights: Array, states: Array) -> Array:
        """Return the mean of the branches' next states, for each next mode."""
        stage = self.stage
        summed = tuple(i for i, axis in enumerate(stage.axes) if axis not in stage.next_modes)
        rest = tuple(axis for axis in stage.axes if axis in stage.next_modes)
        if not any(size > 1 for size in self.lead):
            return states.reshape(*shape(stage.modes), stage.n)
        mean = (mixture.shares(weights, summed)[..., None] * states).sum(summed)
        return align(mean, rest, stage.next_modes)

    def correction(self, excess: Excess) -> Array:
        """Return the change (m,) that brings the inputs within the affine bounds on them alone."""
        n, lead = self.stage.n, tuple(range(len(self.lead)))
        if not (self._on_inputs and self.stage.m):
            return np.zeros(self.stage.m)
        amount = np.where(excess.held, excess.amount, -np.inf).max(lead)
        slope = np.broadcast_to(excess.slope, self.lead + excess.slope.shape[-2:]).mean(lead)[n:]

        def project(_: Array, change: Array) -> Array:
            for at in self._on_inputs:
                over = np.maximum(amount[:, at] + SIDES * (change @ slope[:, at]), 0.0)
                length = np.maximum((slope[:, at] ** 2).sum(0), 1e-300)
                change = change - slope[:, at] @ ((over[0] - over[1]) / length)
            return change

        return loop(8, project, np.zeros(self.stage.m))


def snapped(inputs: Array, limits: Limits, tol: float) -> Array:
    """Return inputs within their limits, and on any that an interior point has all but reached."""
    sizes = [np.where(abs(bound) < np.inf, abs(bound), 0.0) for bound in limits]
    near = max(TOUCHING, min(tol, 1e-4)) * np.minimum(
        sizes[0] + sizes[1], limits.upper - limits.lower
    )
    inputs = np.where(inputs >= limits.upper - near, limits.upper, inputs)
    return np.where(inputs <= limits.lower + near, limits.lower, inputs)
