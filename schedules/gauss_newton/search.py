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
from factorgraph.factor import Factor
from factorgraph.messages.rows import Rows
from factorgraph.schedules.gauss_newton import trust_region
from factorgraph.schedules.gauss_newton.plan import MET, TangentPlan
from factorgraph.schedules.gauss_newton.tangents import Tangents
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.template import Template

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


class NoisyRows(NamedTuple):
    """All the rows with noise end to end, (batch, rows), and what they say of their point.

    `cost` is minus the log density, which round-off may move by `slack`. `floor` is the length of
    a step that round-off alone would cause.
    """

    values: np.ndarray
    cost: np.ndarray
    slack: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(cls, plan: TangentPlan, evidence: Evidence, tangents: Sequence[Rows]) -> "NoisyRows":
        """Sum over the rows. A missing reading just follows its prediction, and so has no cost."""
        logs, rights = [x.log_scale for x in tangents], [x.values[..., -1] for x in tangents]
        for i, source in enumerate(plan.tangents):
            if (cells := _reading(source, evidence.problem.template)) is not None:
                read = ~np.isnan(evidence.readings[:, cells]).all(-1, keepdims=True)
                logs[i], rights[i] = logs[i] * read, rights[i] * read
        log, right = _joined(logs), _noisy(tangents, rights)
        size = _noisy(tangents, [x.extent[..., -1] for x in tangents])
        slack = 10 * ROUND_OFF * (abs(log).sum(1) + np.vecdot(abs(right), size))
        return cls(right, -log.sum(1), slack, ROUND_OFF * np.sqrt(np.vecdot(size, size)))


def advanced(
    plan: TangentPlan, tol: float, evidence: Evidence, old: SearchState, tangents: Sequence[Rows]
) -> SearchState:
    """Return the next state of some members, given their rows at the trial point."""
    here, share = NoisyRows.of(plan, evidence, tangents), old.share
    violation = _violation(plan, tangents, old.step)
    slope = -np.vecdot(here.values, _changes(plan, tangents, old.step))
    feasible = (violation == 0) & (old.violations[:, 0] == 0)
    short = feasible & (share * old.length < 1)
    # Noise that depends on the point moves the cost in ways that no step foresees.
    steady = all(x.group.linear or x.group.factor.additive for x in plan.tangents)
    slack = np.where(short & (not steady), np.inf, here.slack)
    worse = (here.cost - slack)[:, None] > old.costs
    worse &= violation[:, None] >= (1 - 1e-4 * share[:, None]) * old.violations
    # Near the mode the cost has too few digits to tell a good step from a bad one. Slopes do.
    least = share * old.slope / (old.slope - slope)
    overshot = short & (old.slope < 0) & (slope > -0.5 * old.slope)
    finite = np.isfinite(here.cost + violation + slope)
    promised = np.maximum(-old.slope * share * (1 - share / 2), 0.0)
    gain = old.costs[:, 0] - here.cost - SUFFICIENT * promised
    poor = ~short & np.where(feasible, gain < -slack, gain <= slack)
    poor &= violation >= (1 - SUFFICIENT * np.minimum(share, 1.0)) * old.violations[:, 0]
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
    changes = _changes(plan, tangents, step)
    length, violation = np.sqrt(np.vecdot(changes, changes)), violation[chosen]
    done = (length <= tol + here.floor[chosen]) & (violation == 0) & (damping == 0)
    found = SearchState(
        old.trial[chosen] + done[:, None] * step,
        ~done[:, None] * step,
        share,
        length,
        -np.vecdot(here.values[chosen], changes),
        damping,
        *region,
        abs(changes).max(1) < NEAR,
        np.concatenate([here.cost[chosen, None], old.costs[chosen, :-1]], 1),
        np.concatenate([violation[:, None], old.violations[chosen, :-1]], 1),
        np.where(done, CONVERGED, SEARCHING),
        new.iterations[chosen],
    )
    for into, values in zip(new, found, strict=True):
        into[chosen] = values
    return new


def _changes(plan: TangentPlan, tangents: Sequence[Rows], step: np.ndarray) -> np.ndarray:
    """Return what a step would take from each of the `NoisyRows`."""
    changes = [
        np.einsum("...ij,...j", rows.values[..., :-1], step.take(source.cells, 1))
        for source, rows in zip(plan.tangents, tangents, strict=True)
    ]
    return _noisy(tangents, changes)


def _violation(plan: TangentPlan, tangents: Sequence[Rows], step: np.ndarray) -> np.ndarray:
    """Return by how much the rows without noise miss, past the round-off of the step to them."""
    total = np.zeros(len(step))
    for source, (values, extent, exact, _) in zip(plan.tangents, tangents, strict=True):
        if np.count_nonzero(exact):
            size = extent[..., -1] + np.matvec(extent[..., :-1], abs(step.take(source.cells, 1)))
            miss = np.maximum(abs(values[..., -1]) - MET * size, 0.0)
            total += np.where(exact, miss, 0.0).sum((1, 2))
    return total


def _reading(source: Tangents, template: Template) -> np.ndarray | None:
    """Return each instance's cells of a hidden child, if no other factor reads that."""

    def alone(factor: Factor) -> bool:
        return (ref := factor.defines) is not None and len(template.refs[ref.variable.name]) == 1

    group = source.group
    if source.child is None or not (alone(group.origin(0)) and all(map(alone, group.origins))):
        return None
    return group.layout.cells_at(group.sites[:, source.child])


def _noisy(tangents: Sequence[Rows], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Join some arrays with an entry for each row, with zero for the rows without noise."""
    return np.where(_joined([rows.exact for rows in tangents]), 0.0, _joined(arrays))


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.reshape(len(x), -1) for x in arrays], 1)
