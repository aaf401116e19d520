"""The gradient of a posterior's log evidence by every parameter."""

import contextlib
from dataclasses import replace

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import inner_iterations
from factorgraph.learning.statistics import Statistics
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.fitting import expectation
from factorgraph.schedules.fitting.differences import Differences
from factorgraph.schedules.fitting.likelihood import REFUSALS
from factorgraph.schedules.fitting.result import ByParameter
from factorgraph.schedules.fitting.terms import Gatherer, claimed
from factorgraph.schedules.fitting.vector import Vector


@np.errstate(all="ignore")
def gradient(posterior: Posterior) -> ByParameter:
    """Return `Posterior.gradient`."""
    problem, schedule = posterior.problem, posterior.schedule
    vector, value = Vector(problem), float(np.sum(posterior.log_evidence))
    if not len(vector.start):
        return ByParameter({})
    if problem.template.random:
        statistics = Statistics(value, {}, False)
    else:
        statistics = expectation.statistics(problem, schedule)
    w = vector.extended(vector.start)
    terms = Gatherer(vector)(statistics, vector.numbers(w))
    found = vector.pulled(w, terms.gradient(w))
    pinned = vector.behind(claimed(vector.size, [*terms.pinned, *terms.singular()]))
    if pinned.any():
        slopes = _differenced(vector, problem, schedule, value, pinned)
        found = np.where(pinned, slopes, found)
    return ByParameter(vector.values(found))


def _differenced(
    vector: Vector, problem: Problem, schedule: Schedule, value: float, chosen: np.ndarray
) -> np.ndarray:
    """Return differences of the evidence, with matrices kept symmetric and rows at their sums."""
    constrained = list(vector.constrained(vector.start, np.zeros(len(chosen), bool)))

    def log_evidence(theta: np.ndarray) -> float:
        for kind, at in constrained:
            own = theta[at]
            theta[at] = (own + own.mT) / 2 if kind == "symmetric" else own / own.sum(-1)[..., None]
        with contextlib.suppress(*REFUSALS), inner_iterations():
            numbers = vector.numbers(vector.extended(vector.clipped(theta)))
            moved = replace(problem, numbers=numbers, parameters=vector.values(theta))
            return float(np.sum(schedule.infer(moved).log_evidence))
        return -np.inf

    return Differences(log_evidence, schedule.stochastic)(vector.start, value, chosen)[0]
