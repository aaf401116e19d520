"""The E step: the expected statistics of one problem, from the best query that a schedule answers.

A schedule that sums `statistics` itself is quickest. One that smooths and has `joints` is asked for
one joint belief a factor, or if it is stochastic and those would not do, for draws. Any other gives
only its evidence, which the fit then differences.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import inner_iterations
from factorgraph.learning.learners import learners
from factorgraph.learning.statistics import Statistics
from factorgraph.results.posterior import Posterior
from factorgraph.schedules import routing
from factorgraph.schedules.base import Schedule, binds_skeletons
from factorgraph.schedules.fitting import joints
from factorgraph.schedules.routing.exact import retried
from factorgraph.skeleton import shared

#: How many draws stand for a posterior that is not Gaussian.
DRAWS = 500


def statistics(problem: Problem, schedule: Schedule | None = None) -> Statistics:
    """Return the expected statistics of one problem, at its parameters, summed over its batch."""
    return e_step(problem, schedule)(problem)


def e_step(
    form: Problem, schedule: Schedule | None, keep: bool = False
) -> Callable[[Problem], Statistics]:
    """Return the function that gives the `statistics` of problems of the same form as `form`.

    With `keep` they may differ from it only in their parameters, and it may hold on to memory.
    """
    form.require_inputs()
    form.template.require_fixed_parameters("fg.fit")
    # Routing may bind other schedules, which would try users' functions on a skeleton's NaN.
    how = routing.for_statistics(form if form.template.pin else shared(form), schedule).seeded()
    twin: Any = shared if binds_skeletons(how) else lambda problem: problem
    summing = how.bind_statistics(twin(form)) if how.answers("statistics") else None
    if summing is not None:
        summing.runner.expect_many_runs()
        run = summing.rerunner() if keep else summing.run

    def solve(problem: Problem) -> Statistics:
        if summing is not None:
            return summing.result(problem, run(twin(problem), problem.compiled))
        posterior = how.bind(problem).solve(problem, problem.compiled)
        if how.smooths and how.stochastic and how.answers("samples") and _is_curved(problem):
            return _from_draws(posterior)
        if how.smooths and how.answers("joints"):
            return joints.statistics(posterior)
        return Statistics(float(np.sum(posterior.log_evidence)), {}, posterior.exact)

    def step(problem: Problem) -> Statistics:
        with inner_iterations() as unconverged:  # the fit warns, and only about its last step
            found = retried(how, problem, lambda: solve(problem), joints.statistics)
        if unconverged or how.stochastic:
            return replace(found, converged=not unconverged, noisy=how.stochastic)
        return found

    return step


def _is_curved(problem: Problem) -> bool:
    """Tell whether some statistics may need more than two moments of the unknown reals."""
    learning = (problem.template.factors[i] for i in learners(problem.template))
    reals = (ref.variable for f in learning if not f.linear for ref in f.refs)
    return any(v.kind == "real" and not problem.settled(v.name) for v in reals)


def _from_draws(posterior: Posterior) -> Statistics:
    """Return the mean statistics of some draws, each taken as complete data."""
    problem = posterior.problem
    draws = posterior.sample(DRAWS, 0)
    data = {**problem.given, **{k: x for k, x in draws.items() if not problem.settled(k)}}
    order = problem.axes.orders(problem.template.dims)
    whole = Problem.read(
        problem.template, data, problem.sizes, problem.parameters, order, problem.compiled
    )
    found = statistics(whole.replaced(numbers=problem.numbers))
    sums, adjoints = tree.apply(lambda x: x / DRAWS, (found.sums, found.adjoints))
    return Statistics(float(np.sum(posterior.log_evidence)), sums, False, adjoints=adjoints)
