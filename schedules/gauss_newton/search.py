"""The rules of the search: whether to accept a trial point, and where to try next.

Each iteration linearises at one trial point. If that is accepted, its rows give the next step, and
otherwise the last step is shortened, or if it was wild, found again within a trust region. Every
array starts with the batch, whose members go their own ways. Rows without noise are constraints: a
point is accepted unless a recent one had both a lower cost and a smaller violation, as in the
filter of Fletcher and Leyffer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.messages.rows import Rows
from factorgraph.schedules.gauss_newton import trust_region
from factorgraph.schedules.gauss_newton.plan import MET, TangentPlan
from factorgraph.schedules.junction.evidence import Evidence

SEARCHING, CONVERGED, STALLED = range(3)
#: How many accepted points a trial is held against.
REMEMBERED = 8
#: The round-off in a residual, as a share of its terms.
ROUND_OFF = 4e-16
#: A long step must gain the first share of what the tangents promise. The second widens the region.
SUFFICIENT, AMPLE = 0.25, 0.75
#: A rejected step is wild if it would change some value by this many times its magnitude.
WILD = 3.0
#: A search stalls where this share of a step is still too much.
SHORTEST = 1e-10
#: Once a step moves no residual by more standard deviations, robust terms get their curvature.
NEAR = 0.3


class SearchState(NamedTuple):
    """The latest accepted `point`, from which ``point + share * step`` is to be tried.

    `length` is that of the step in standard deviations, and `slope` the cost's along it. `costs`
    and `violations` are those of the latest accepted points, newest first. The trust region has a
    `radius`, in units of each cell's largest magnitude so far, its `scale`.
    """

    point: np.ndarray
    step: np.ndarray
    share: np.ndarray
    length: np.ndarray
    slope: np.ndarray
    damping: np.ndarray
    radius: np.ndarray
    scale: np.ndarray
    near: np.ndarray
    costs: np.ndarray
    violations: np.ndarray
    status: np.ndarray
    iterations: np.ndarray

    @classmethod
    def at(cls, point: np.ndarray) -> "SearchState":
        """Return the state before any iteration."""
        n = len(point)
        share, length, slope, damping, radius = np.outer([1, np.inf, 0, 0, np.inf], np.ones(n))
        costs, violations = np.full((2, n, REMEMBERED), np.inf)
        (status, iterations), (step, scale) = np.zeros((2, n), int), np.zeros((2, *point.shape))
        search = share, length, slope, damping, radius, scale, np.zeros(n, bool)
        return cls(point, step, *search, costs, violations, status, iterations)

    @property
    def trial(self) -> np.ndarray:
        """The point to linearise at next."""
        return self.point + self.share[:, None] * self.step


class Measures(NamedTuple):
    """What some rows say of their point, and of a step from it.

    `cost` is minus the log density, which round-off may move by `slack`. `floor` is the length of
    a step that round-off alone would cause, and `largest` the step's largest change to a residual.
    """

    cost: np.ndarray
    slack: np.ndarray
    violation: np.ndarray
    slope: np.ndarray
    length: np.ndarray
    floor: np.ndarray
    largest: np.ndarray


def measures(
    plan: TangentPlan, evidence: Evidence, tangents: Sequence[Rows], step: np.ndarray
) -> Measures:
    """Sum over the rows. A missing reading just follows its prediction, and so has no cost."""
    sums, largest = np.zeros((6, len(step))), np.zeros(len(step))
    for source, (values, extent, exact, log_scale) in zip(plan.tangents, tangents, strict=True):
        along, right, size = np.take(step, source.cells, 1), values[..., -1], extent[..., -1]
        moved, cost = np.einsum("...ij,...j", values[..., :-1], along), -log_scale[..., 0]
        if exact.any():
            allowed = MET * (size + np.matvec(extent[..., :-1], abs(along)))
            sums[2] += np.where(exact, np.maximum(abs(right) - allowed, 0.0), 0.0).sum((1, 2))
            right, size, moved = (np.where(exact, 0.0, x) for x in (right, size, moved))
        sums[4:] += _dot(moved, moved), _dot(size, size) * ROUND_OFF**2
        largest = np.maximum(largest, abs(moved).max((1, 2)))
        group, refs = source.group, evidence.problem.template.refs
        child, defined = group.child, (factor.defines for factor in group.origins)
        if child in source.hidden and all(x and len(refs[x.variable.name]) == 1 for x in defined):
            cells = group.layout.cells_at(group.sites[:, child])
            read = ~np.isnan(evidence.readings[:, cells]).all(-1)
            cost, right = cost * read, right * read[..., None]
        sums[0] += cost.sum(1)
        sums[1] += 10 * ROUND_OFF * (abs(cost).sum(1) + _dot(abs(right), size))
        sums[3] -= _dot(right, moved)
    return Measures._make([*sums[:4], *np.sqrt(sums[4:]), largest])


def advanced(
    plan: TangentPlan, tol: float, evidence: Evidence, old: SearchState, tangents: Sequence[Rows]
) -> SearchState:
    """Return the next state of some members, given their rows at the trial point."""
    here, share = measures(plan, evidence, tangents, old.step), old.share
    feasible = (here.violation == 0) & (old.violations[:, 0] == 0)
    short = feasible & (share * old.length < 1)
    # Noise that depends on the point moves the cost in ways that no step foresees.
    steady = all(x.group.linear or x.group.factor.additive for x in plan.tangents)
    slack = np.where(short & (not steady), np.inf, here.slack)
    worse = (here.cost - slack)[:, None] > old.costs
    worse &= here.violation[:, None] >= (1 - 1e-4 * share[:, None]) * old.violations
    # Near the mode the cost has too few digits to tell a good step from a bad one. Slopes do.
    least = share * old.slope / (old.slope - here.slope)
    overshot = short & (old.slope < 0) & (here.slope > -0.5 * old.slope)
    finite = np.isfinite(here.cost + here.violation + here.slope)
    promised = np.maximum(-old.slope * share * (1 - share / 2), 0.0)
    gain = old.costs[:, 0] - here.cost - SUFFICIENT * promised
    poor = ~short & np.where(feasible, gain < -slack, gain <= slack)
    poor &= here.violation >= (1 - SUFFICIENT * np.minimum(share, 1.0)) * old.violations[:, 0]
    accepted = finite & ~worse.any(1) & ~overshot & ~poor | (share == 0)
    reached = share * trust_region.reach(old.step, old.scale)
    # After a wild step the search tries a share of zero, for the rows that it started from.
    wild = (share * old.length >= 1) & (reached > WILD) & np.isinf(old.radius)
    shorter = np.where(overshot, np.maximum(least, 0.1 * share), 0.3 * share)
    new = tree.apply(np.copy, old)._replace(share=shorter * ~wild, iterations=old.iterations + 1)
    new.status[~accepted & (shorter < SHORTEST)] = STALLED
    if not accepted.any():
        return new
    foreseen = -share * old.slope - (share * old.length) ** 2 / 2
    ample = ~feasible | (old.costs[:, 0] - here.cost + slack >= AMPLE * foreseen)
    radius = np.where(ample & (share >= 1), np.maximum(old.radius, 2 * reached), old.radius)
    radius = np.where(share < np.where(old.damping > 0, 1.0, 0.25), 2 * reached, radius)
    radius[old.length <= tol + here.floor] = np.inf  # only an undamped step can end the search
    radius[share == 0] = 1.0
    damping = np.where(old.damping > 0, old.damping * old.radius / radius, 0.0)
    scale = old.scale
    if not short.all():  # a short step leaves the magnitudes much as they were
        scale = np.maximum(scale, ~short[:, None] * trust_region.magnitudes(plan, old.trial))
    # Where a step fell well short of the least cost along it, so will the next.
    slow = short & (least > 1.5) & (old.damping == 0)
    chosen = slice(None) if accepted.all() else np.flatnonzero(accepted)
    evidence, region = evidence.take(chosen), (radius[chosen], scale[chosen])
    tangents = [Rows(*(x[chosen] for x in rows)) for rows in tangents]
    step, damping = trust_region.bounded_step(plan, evidence, tangents, *region, damping[chosen])
    share = np.where(slow[chosen] & (damping == 0), np.minimum(least[chosen], 4.0), 1.0)
    there = measures(plan, evidence, tangents, step)
    violation = here.violation[chosen]
    done = (there.length <= tol + there.floor) & (violation == 0) & (damping == 0)
    found = SearchState(
        old.trial[chosen] + done[:, None] * step,
        ~done[:, None] * step,
        share,
        there.length,
        there.slope,
        damping,
        *region,
        there.largest < NEAR,
        np.column_stack([there.cost, old.costs[chosen, :-1]]),
        np.column_stack([violation, old.violations[chosen, :-1]]),
        np.where(done, CONVERGED, SEARCHING),
        new.iterations[chosen],
    )
    for into, values in zip(new, found, strict=True):
        into[chosen] = values
    return new


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("bij,bij->b", a, b)
