"""Other places to start from, and the signs that a climb has ended somewhere degenerate."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.expressions import Coefficient
from factorgraph.learning.cells import identity
from factorgraph.learning.learners import learners
from factorgraph.options import generator
from factorgraph.schedules.fitting.ascent import Ascent, Outcome
from factorgraph.schedules.fitting.likelihood import Likelihood, Point
from factorgraph.schedules.fitting.metric import Metric

#: With no restarts asked for, a degenerate result gets some until so many have not collapsed.
RESCUES, MOST_RESCUES = 6, 16
#: A restart must gain this many nats to displace an earlier result.
MARGIN = 1e-4
#: A covariance rests on too few occurrences if they are under this many times what it takes to
#: fit them exactly.
FEW = 2.0
#: Its noise has shrunk if a variance is under this share of the widest of any state.
NARROW = 1e-2


def best_start(
    likelihood: Likelihood,
    climb: Callable[[Point], Outcome],
    restarts: int | None,
    seed: Any,
    iterations: int,
) -> tuple[Outcome, list[float]]:
    """Return the best climb, and if there were several, the log evidence that each reached."""
    found, starts = [first := climb(likelihood.first)], perturbed(likelihood, seed)
    ended = first.converged or len(first.history) < iterations
    if restarts is not None:
        found += map(climb, filter(None, itertools.islice(starts, restarts)))
    elif ended and (collapsed(likelihood, first) or degenerate(likelihood, first)):
        sound = 0
        for start in filter(None, itertools.islice(starts, MOST_RESCUES)):
            found.append(climb(start))
            if (sound := sound + (not collapsed(likelihood, found[-1]))) == RESCUES:
                break
    if len(found) == 1:
        return first, []
    reached = [
        x.point.log_evidence if x.evaluated else likelihood.log_evidence(x.theta) for x in found
    ]

    def rank(i: int) -> tuple[bool, float]:
        objective = reached[i] + likelihood.log_prior(found[i].theta)
        return not collapsed(likelihood, found[i]), objective - MARGIN * (i > 0)

    return found[max(range(len(found)), key=rank)], reached


def neutral(likelihood: Likelihood) -> Point:
    """Return a point at the scale of the data, in which every state has a share of them.

    It is one EM step from the start with each state's arrays averaged, so that all are alike.
    """
    first, chart = likelihood.first, likelihood.chart
    theta = first.theta.copy()
    movable = _extended(likelihood, chart.free & ~chart.probabilities.free)
    for which, at in likelihood.vector.positions.items():
        states = tuple(range(len(which.values.dims), at.ndim - len(which.shape)))
        if states and movable[at].all():
            theta[at] = first.theta[at].mean(states, keepdims=True)
    alike = likelihood.at(chart.position(theta), theta) or first
    metric = Metric(likelihood, alike, plain=True)
    if not metric.safe:  # one step may be far from enough
        return Ascent(likelihood, alike, 1.0, True).run(30, lambda _: None).point
    return likelihood.at(chart.position(metric.proposal), metric.proposal) or alike


def perturbed(likelihood: Likelihood, seed: Any) -> Iterator[Point | None]:
    """Yield random points about a `neutral` one, as far as one datum leaves each uncertain."""
    chart, centre, rng = likelihood.chart, neutral(likelihood), generator(seed)
    spread, roots = Metric(likelihood, centre).spread, likelihood.roots | chart.probabilities.free
    while True:
        noise, found = rng.standard_normal(len(spread)), None
        for share in (1.0, 0.3, 0.1):
            scaled = centre.position * np.expm1(share * noise / 2)
            change = np.where(roots, scaled, share * spread * noise)
            if found := likelihood.at(likelihood.within(centre.position + change)):
                break
        yield found


def floored(likelihood: Likelihood, outcome: Outcome) -> np.ndarray:
    """Return which variances a climb has left at a floor."""
    floor, pivots = outcome.metric.floor, likelihood.chart.position(outcome.theta)
    return likelihood.roots & (pivots**2 <= 1.001 * floor) & (floor > likelihood.vector.lower)


def collapsed(likelihood: Likelihood, outcome: Outcome) -> bool:
    """Tell whether a hidden state's noise has shrunk onto a few points that its mean can fit.

    Such a spike has any evidence that its floor allows, or that chance does.
    """
    vector, roots = likelihood.vector, _extended(likelihood, likelihood.roots)
    theta, counts = outcome.theta, outcome.metric.counts
    complete = likelihood.source.problem.complete
    for i, learner in learners(likelihood.template).items():
        cov = learner.factor.ports.get(learner.factor.cov_port or "")
        if i not in outcome.point.statistics.sums or not isinstance(cov, Coefficient):
            continue
        at = vector.positions[cov]
        at = linalg.diagonal(at) if len(cov.shape) == 2 else at
        pivots = at[roots[at]]
        if pivots.size and not all(complete(ref.variable.name) for ref in cov.selectors):
            slopes = sum(ref.variable.size for ref in learner.grid.regressors.values()) + 1
            few = counts[pivots] < FEW * (slopes + (cov.shape[-1] if len(cov.shape) == 2 else 1))
            variances = likelihood.chart.position(theta)[pivots] ** 2
            small = floored(likelihood, outcome)[pivots] | (variances < NARROW * variances.max())
            if (few & small).any():
                return True
    return False


def degenerate(likelihood: Likelihood, outcome: Outcome) -> bool:
    """Tell whether a climb has ended where EM cannot leave, though it need be no maximum."""
    problem, point = likelihood.source.problem, outcome.point
    variables = problem.template.variables.items()
    hidden = {name for name, v in variables if v.kind == "discrete" and not problem.complete(name)}
    lost = bool(hidden) and _lost_state(likelihood, outcome, hidden)
    return lost or _lost_component(likelihood, point)


def _extended(likelihood: Likelihood, chosen: np.ndarray) -> np.ndarray:
    """Return a mask of the parameters' entries as one that any position can index."""
    return np.concatenate([chosen, np.zeros(likelihood.vector.size + 1 - len(chosen), bool)])


def _lost_component(likelihood: Likelihood, point: Point) -> bool:
    """Tell whether the free slopes on a hidden real ignore a component, or treat two alike."""
    movable = _extended(likelihood, likelihood.chart.free)
    for at in likelihood.vector.slopes_on_hidden():
        if movable[at].all():
            columns = point.theta[at].reshape(-1, at.shape[-1]).T
            if not columns.any(-1).all() or _alike_pairs(columns).any():
                return True
    return False


def _lost_state(likelihood: Likelihood, outcome: Outcome, hidden: set[str]) -> bool:
    """Tell whether a hidden discrete state is without data, or two have ended up alike."""
    alike: dict[str, np.ndarray] = {}
    for i, (count, _) in outcome.point.statistics.sums.items():
        learner = learners(likelihood.template)[i]
        for ref in learner.grid.discretes.values():
            if ref.variable.name in hidden and learner.factor.defines is not ref and not ref.delay:
                cases = np.moveaxis(count, learner.grid.axis(ref), 0).reshape(ref.variable.size, -1)
                if cases.sum(-1).min() < min(1.5, 1e-2 * cases.sum() / len(cases)):
                    return True
    for factor in likelihood.template.factors:
        child = factor.defines.variable.name if factor.defines is not None else None
        for which in factor.coefficients:
            values = outcome.point.numbers.get(which, which.values.array)
            selectors = {identity(ref): (i, ref.variable) for i, ref in enumerate(which.selectors)}
            for i, variable in selectors.values():
                if variable.name in hidden and variable.name != child:
                    rows = np.moveaxis(values, len(which.values.dims) + i, 0)
                    alike[variable.name] = alike.get(variable.name, True) & _alike_pairs(rows)
    if not alike:
        return False
    stacks, counts = likelihood.chart.covariances.stacks, outcome.metric.counts
    starved = (loose & (counts[at] < at.shape[-1] + 1) for at, loose, _ in stacks)
    return any(each.any() for each in (*alike.values(), *starved))


def _alike_pairs(rows: np.ndarray) -> np.ndarray:
    pairs = itertools.combinations(rows, 2)
    return np.array([(abs(a - b) <= 1e-4 * abs(b)).all() for a, b in pairs], bool)
