"""How an interior point lowers its barrier between passes, limits its steps, and ends.

A price is a Lagrange multiplier. A bound gives way, at a large penalty, where it cannot be held.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.schedules.planning.bellman.rules import either

#: The bounds are ignored; or their slacks and prices are about to be set; or those are moving.
FREE, STARTING, RUNNING = 0.0, 1.0, 2.0
#: The first barrier, as a share of the cost for each bound: from nothing, and from earlier prices.
COLD, WARM = 1e-1, 3e-3
#: A bound gives way once holding it costs this many times the whole cost, for a typical distance.
PENALTY = 1e6
#: The penalty is set again if the cost ends this many times larger than it was thought to be.
OUTGROWN = 30.0
#: The reciprocal of the most curvature that a bound may add, in the same units.
SOFTNESS = 1e-9
#: An excess of this share of a quantity's typical distance from its bounds is no violation.
FEASIBLE = 1e-8


class BarrierState(NamedTuple):
    """The barrier, the mean complementarity, and the shares of the step to take.

    `primal` is the most that keeps every slack positive, and `taken` what the line search took.
    The search is `yielding` once it has started again in the belief that some bound must give way.
    """

    phase: Array = FREE
    barrier: Array = 1.0
    gap: Array = 1.0
    primal: Array = 1.0
    dual: Array = 0.0
    taken: Array = 0.0
    size: Array = 1.0
    saving: Array = 0.0
    yielding: Array = 0.0


class Magnitudes(NamedTuple):
    """Typical sizes, which make the search independent of units. The last two are by entry."""

    cost: Array
    penalty: Array
    reach: Array
    stiffness: Array


class PassTotals(NamedTuple):
    """What a forward pass finds: sums up to `violation`, and the largest of everything after it.

    The first four are `Interior.products`, and the last four are by entry.
    """

    product: Array
    by_primal: Array
    by_dual: Array
    by_both: Array
    held: Array
    live: Array
    giving: Array
    cost: Array
    violation: Array
    primal: Array
    dual: Array
    crossing: Array
    dearest: Array
    worst: Array
    residual: Array
    reach: Array
    steepest: Array

    @classmethod
    def empty(cls, entries: int) -> "PassTotals":
        """Return the totals of no steps."""
        return cls._make(np.zeros((entries,) * (i >= 13)) for i in range(len(cls._fields)))

    def plus(self, other: "PassTotals") -> "PassTotals":
        """Return the totals of two runs of steps."""
        pairs = enumerate(zip(self, other, strict=True))
        return PassTotals._make(a + b if i < 9 else np.maximum(a, b) for i, (a, b) in pairs)


def measured(totals: PassTotals, cost: Array, bend: Array) -> Magnitudes:
    """Return the scales of a path, whose `cost` has at most the curvature `bend`."""
    known = (totals.reach > 0) & (totals.reach < np.inf)
    logs = np.log(np.where(known, totals.reach, 1.0))
    typical = np.exp(logs.sum() / np.maximum(np.where(known, 1.0, 0.0).sum(), 1.0))
    reach = np.where(known, totals.reach, typical)
    # A path that costs nothing yet must still be moved to within its bounds.
    distance = np.where(totals.steepest > 0, totals.worst**2 / totals.steepest, 0.0).max()
    cost = cost + bend * distance
    cost = np.where(cost > 0, cost, 1.0)
    stiffness = cost / (np.maximum(totals.held, 1.0) * reach * reach)
    return Magnitudes(cost, PENALTY * cost / typical, reach, stiffness)


def lowered(
    now: BarrierState, totals: PassTotals, tol: float, convex: bool, steady: bool
) -> BarrierState:
    """Return the barrier for the next pass. It falls fast after full steps, or else is `steady`."""
    a, b, count = now.taken, np.where(now.taken > 0, now.dual, 0.0), np.maximum(totals.live, 1.0)
    gap = totals.product + a * totals.by_primal + b * totals.by_dual + a * b * totals.by_both
    gap = np.maximum(gap, 0.0) / (2 * count)
    share = np.clip(np.sqrt(gap * count / now.size), 1e-4, 0.1)
    barrier = gap * (0.2 if steady else np.maximum(share, (1 - np.minimum(a, b)) ** 2))
    if not (convex or steady):  # a path that is still moving needs room to
        barrier = np.maximum(barrier, np.minimum(gap, 0.01 * now.saving / count))
    barrier = np.maximum(barrier, 0.1 * _closed(now, tol) * now.size / count)
    running = now.phase == RUNNING
    return now._replace(barrier=np.where(running, barrier, now.barrier), gap=gap, dual=b)


def aimed(
    now: BarrierState, totals: PassTotals, scales: Magnitudes, engage: Array, warm: Array
) -> BarrierState:
    """Return the next phase, and how much of the step that a pass has found may be tried."""
    free, count = now.phase == FREE, np.maximum(totals.held, 1.0)
    most = 1 - np.minimum(0.005, np.sqrt(now.barrier * count / now.size))
    primal, dual = (most / np.maximum(x, most) for x in (totals.primal, totals.dual))
    return now._replace(
        phase=np.where(free, np.where(engage, STARTING, FREE), RUNNING),
        barrier=np.where(free, np.where(warm, WARM, COLD) * scales.cost / count, now.barrier),
        primal=np.where(free, np.where(engage, 0.0, 1.0), primal),
        dual=dual,
    )


def yielded(
    now: BarrierState, totals: PassTotals, scales: Magnitudes, cost: Array, ended: Array
) -> tuple[BarrierState, Magnitudes]:
    """Start again if a price has neared the penalty, with a barrier that weighs as much as that.

    Under the barrier that suited the cost alone, steps would jam against one bound after another.
    If the search has `ended` with a violation, at a cost far above what set the penalty, the bounds
    may be just dear to hold. It then starts again with a greater penalty.
    """
    dear = (now.phase == RUNNING) & (now.yielding == 0) & (totals.dearest > 0.5) & ~ended
    ratio = abs(cost) / scales.cost
    outgrown = ended & (now.yielding > 0) & (ratio > OUTGROWN) & (violation(totals, scales) > 0)
    ratio = np.where(outgrown, ratio, 1.0)
    barrier = np.maximum(COLD * ratio * scales.penalty * totals.worst.max(), now.barrier)
    stiffness = barrier / (COLD * scales.reach**2)
    fresh = now._replace(phase=STARTING, barrier=barrier, primal=0.0, yielding=1.0)
    larger = Magnitudes(ratio * scales.cost, ratio * scales.penalty, scales.reach, stiffness)
    return either(dear | outgrown, (fresh, larger), (now, scales))


def size(cost: Array, totals: PassTotals, scales: Magnitudes) -> Array:
    """Return what a saving is a share of: the cost, and part of any penalty."""
    return abs(cost) + 1e-3 * totals.giving + 1e-6 * np.minimum(scales.cost, 1.0)


def settled(now: BarrierState, totals: PassTotals, scales: Magnitudes, tol: Array) -> Array:
    """Tell whether the barrier is gone, and every bound has the slack that the search believes."""
    within = np.where(now.yielding > 0, FEASIBLE, np.clip(1e-3 * tol, 1e-11, 0.3 * FEASIBLE))
    met = (totals.residual <= within * _yardstick(totals, scales)).all()
    closed = now.gap * totals.live <= _closed(now, tol) * now.size
    return (now.phase == RUNNING) & closed & met


def resolution(now: BarrierState) -> Array:
    """Return the least share of the cost that can be told apart. A penalty takes up digits."""
    return np.where(now.yielding > 0, 1e-7, 1e-13)


def violation(totals: PassTotals, scales: Magnitudes) -> Array:
    """Return the summed violation, or zero if all of it is within the tolerance."""
    within = (totals.worst <= FEASIBLE * _yardstick(totals, scales)).all()
    return np.where(within, 0.0, totals.violation)


def _yardstick(totals: PassTotals, scales: Magnitudes) -> Array:
    return totals.reach + np.minimum(scales.reach, 1.0)


def _closed(now: BarrierState, tol: Array) -> Array:
    """Return the share of the cost that the barrier may be left to add."""
    return np.maximum(tol**1.5, resolution(now))
