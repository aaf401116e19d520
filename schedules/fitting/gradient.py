"""The gradient of a posterior's log evidence by every parameter."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import inner_iterations
from factorgraph.graph import Graph
from factorgraph.learning.statistics import Statistics
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.fitting import expectation
from factorgraph.schedules.fitting.chunked import source_of
from factorgraph.schedules.fitting.differences import Differences
from factorgraph.schedules.fitting.likelihood import REFUSALS
from factorgraph.schedules.fitting.result import ByParameter
from factorgraph.schedules.fitting.terms import Gatherer, claimed
from factorgraph.schedules.fitting.vector import Numbers, Vector

#: A pass over the data, given the parameters by name on request, and as `Problem.numbers`.
Expect = Callable[[Callable[[], Mapping[str, Any]], Numbers], Statistics]


def gradient(posterior: Posterior) -> ByParameter:
    """Return `Posterior.gradient` for data in memory."""
    problem, schedule = posterior.problem, posterior.schedule

    def expect(values: Callable[[], Mapping[str, Any]], numbers: Numbers) -> Statistics:
        named = problem.parameters if schedule.answers("statistics") else values()
        moved = replace(problem, numbers=numbers, parameters=named)
        if not problem.template.random:
            return expectation.statistics(moved, schedule)
        with inner_iterations():
            return Statistics(float(np.sum(schedule.infer(moved).log_evidence)), {}, False)

    return _gradient(problem, expect)


def chunked_gradient(posterior: Posterior, data: Any, *options: Any) -> ByParameter:
    """Return `Posterior.gradient` for data in chunks, given the arguments of `source_of`."""
    source = source_of(Graph.of(posterior.problem.template), data, *options)
    return _gradient(source.problem, source.statistics)


@np.errstate(all="ignore")
def _gradient(problem: Problem, expect: Expect) -> ByParameter:
    vector = Vector(problem)
    if not len(start := vector.start):
        return ByParameter({})
    numbers = vector.numbers(w := vector.extended(start))
    statistics = expect(lambda: vector.values(start), numbers)
    terms = Gatherer(vector)(statistics, numbers)
    found = vector.pulled(w, terms.gradient(w))
    if pinned := [*terms.pinned, *terms.singular()]:
        chosen = vector.behind(claimed(vector.size, pinned))
        differences = Differences(_log_evidence(vector, expect), statistics.noisy, start > 0)
        found = np.where(chosen, differences(start, statistics.log_evidence, chosen)[0], found)
    return ByParameter(vector.values(found))


def _log_evidence(vector: Vector, expect: Expect) -> Callable[[np.ndarray], float]:
    """Return the evidence at a vector, with matrices made symmetric and rows put to their sums."""
    constrained = list(vector.constrained(vector.start, np.zeros(len(vector.start), bool)))

    def log_evidence(theta: np.ndarray) -> float:
        for kind, at in constrained:
            own = theta[at]
            theta[at] = own / own.sum(-1)[..., None] if kind == "shares" else (own + own.mT) / 2
        with contextlib.suppress(*REFUSALS):
            theta = vector.clipped(theta)
            numbers = vector.numbers(vector.extended(theta))
            return expect(lambda: vector.values(theta), numbers).log_evidence
        return -np.inf

    return log_evidence
