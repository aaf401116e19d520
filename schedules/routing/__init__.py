"""Which schedule runs when none is named. Every default is chosen in this package.

A schedule other than the chain is imported when a problem first needs it, which keeps a first
answer quick.
"""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError, TooLargeError
from factorgraph.results.beliefs import Belief
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.chain import paths, sampling
from factorgraph.schedules.chain.schedules import Filter, ForwardBackward
from factorgraph.schedules.collapse import KeepAll, KeepLast, policy
from factorgraph.schedules.routing.exact import EXACT_CHAIN, Exact, chain_or_tree, retried
from factorgraph.schedules.routing.outline import Outline, few_paths
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.loopy.sum_product import WrittenOrder
    from factorgraph.schedules.planning.base import Planner
    from factorgraph.schedules.planning.formulation.problem import Task

#: An exact fit loops over cases or time while a slice has this many factors, so compiles quickly.
NARROW_FIT = 40


def for_marginals(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that was asked for, if it can take the problem, or else the default."""
    template = problem.template
    _require_feasible(problem)
    if schedule is not None:
        if not _checked(schedule).bayesian:
            template.require_fixed_parameters(schedule)
        return schedule
    if not (template.dims or template.nonlinear or template.random):
        return Exact()  # a network is asked with many patterns of evidence, too many to keep
    plates = [problem.axes.sizes[dim] for dim in template.dims if dim != TIME]
    return template.bound(("default", problem.form, *plates), lambda: _default(problem))


def _default(problem: Problem) -> Schedule:
    if problem.template.random:
        from factorgraph.schedules.variational.schedule import Variational

        return Variational()
    if problem.template.nonlinear:
        from factorgraph.schedules.routing import nonlinear

        if nonlinear.needs_a_search(problem):
            from factorgraph.schedules.gauss_newton.schedule import GaussNewton

            return GaussNewton()
        if _static_and_nonlinear(problem):
            return nonlinear.approximation(problem)
    if TIME in problem.template.dims:
        outline = Outline.of(problem)
        if outline.mixed or not outline.wide:
            return ForwardBackward()
    return Exact()


def for_best(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule for the most probable states: by default exact, if paths are few."""
    linear = not (problem.needs_moment_matching or _static_and_nonlinear(problem))
    exact = schedule is None and linear and few_paths(problem)
    how = for_marginals(problem, Exact() if exact else schedule)
    if schedule is None and isinstance(how, ForwardBackward):
        return ForwardBackward(paths.for_best(problem))
    return how


def for_statistics(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule of a fit's E step. An exact one runs as a chain if slices are narrow."""
    how = for_marginals(problem, schedule)
    if isinstance(how, Exact) and Outline.of(problem).factors <= NARROW_FIT:
        with contextlib.suppress(ScheduleError, TooLargeError):  # a tree may still serve
            EXACT_CHAIN.bind_statistics(problem)
            return EXACT_CHAIN
    return how


def for_reference(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that `factorgraph.compare` holds another against."""
    return for_marginals(problem, schedule or Exact())


def for_written_order(problem: Problem) -> "WrittenOrder":
    """Return what makes the sends of `Kit.send`: those of the sum-product algorithm."""
    from factorgraph.schedules.loopy.sum_product import WrittenOrder

    return WrittenOrder(problem)


def for_stream(template: Template, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that was asked for, or else the default for a stream."""
    if schedule is not None:
        return _checked(schedule)
    if template.random:
        from factorgraph.schedules.variational.online.schedules import Online

        return Online()
    return ForwardBackward()


def for_plan(
    task: "Task", schedule: "Planner[Any] | None" = None, repeated: bool = False
) -> "Planner[Any]":
    """Return the planner that was asked for, or the exact one if it serves, or else `Iterated`.

    Hidden modes call for one that plans over beliefs.
    A plan that is `repeated` at every step, as a controller's is, takes only a few passes.
    """
    from factorgraph.schedules.planning.base import Planner
    from factorgraph.schedules.planning.dynamic_programming import DynamicProgramming
    from factorgraph.schedules.planning.formulation.sensors import Sensors
    from factorgraph.schedules.planning.ilqr.iterated import IN_THE_LOOP, Iterated

    if not isinstance(schedule, Planner | None):
        raise ScheduleError(f"{schedule!r} does not plan. Pass one such as schedules.Iterated().")
    if schedule is not None:
        return schedule
    found: Planner[Any] = DynamicProgramming()
    if task.beyond_riccati:
        found = IN_THE_LOOP if repeated else Iterated()
    if not task.stage.modes or Sensors.of(task).complete:
        return found
    from factorgraph.schedules.planning.hidden_state.planners import DualControl, PointBased

    if not PointBased.obstacle(task):
        return PointBased()
    return found if DualControl.obstacle(task) else DualControl(found)


def for_paths() -> Schedule:
    """Return the default inference of `PathIntegral`."""
    return ForwardBackward()


def posterior(problem: Problem, schedule: Schedule | None = None) -> Posterior:
    """Return a problem's posterior, under the schedule that was asked for or else the default."""
    how = for_marginals(problem, schedule)
    found = retried(how, problem, lambda: how.infer(problem), lambda found: found)
    found.predictor = functools.partial(_predictions, how)
    return found


def _predictions(how: Schedule, problem: Problem, variable: Variable) -> Belief:
    """Return one-step predictions, by the schedule's own filter or else by the default one."""
    from factorgraph.schedules.chain.predictions import predictions

    if not isinstance(how, Filter | ForwardBackward):
        how = Filter(KeepAll() if few_paths(problem) else KeepLast())
    return predictions(policy(how.collapse), problem, variable)


def samples(problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
    """Draw every variable that has no data: parents first wherever that gives true samples."""
    _require_feasible(problem)
    variables = problem.template.variables
    if (
        _static_and_nonlinear(problem)
        and all(problem.complete(name) for name, v in variables.items() if v.kind == "discrete")
        and not sampling.is_ancestral(problem, n)
    ):
        return posterior(problem).sample(n, seed)
    chain = ForwardBackward(KeepAll() if few_paths(problem) else KeepLast())
    ancestral = all(variables[name].kind == "input" for name in problem.values)
    return retried(
        chain,
        problem,
        lambda: chain_or_tree(problem, lambda how: how.sample(problem, n, seed), chain, ancestral),
        lambda found: found.sample(n, seed),
    )


def _static_and_nonlinear(problem: Problem) -> bool:
    """Tell whether a graph without time has an unknown real in a factor that is not linear."""
    template = problem.template
    return TIME not in template.dims and not all(map(problem.settled, template.nonlinear))


def _checked(schedule: Schedule) -> Schedule:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"{schedule!r} is not a schedule. Pass one such as schedules.Filter().")
    return schedule


def _require_feasible(problem: Problem) -> None:
    if problem.template.constrained:
        from factorgraph.layout.flat.constraints import require_feasible

        require_feasible(problem)
