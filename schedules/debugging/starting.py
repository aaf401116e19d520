"""The calls that start a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError
from factorgraph.graph import Graph
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules import routing
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.debugging.run import Run
from factorgraph.schedules.streaming.base import Stream


@dataclass(frozen=True)
class _Best(Schedule):
    """A schedule's search for the most probable states, in the place of its beliefs."""

    base: Schedule

    def bind(self, problem: Problem) -> Binding[Any]:
        return self.base.bind_best(problem)


def start(
    graph: Graph | Stream,
    data: Any = None,
    schedule: Schedule | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
    bookkeeping: bool = False,
) -> Run[Posterior]:
    """Return a run that has not sent any message yet; arguments as for `infer`.

    Given a stream in place of a graph, the run is its next update, which `Run.finish` commits.
    With `bookkeeping`, the run also stops at steps that only count, copy, check or repeat.
    """
    if isinstance(graph, Stream):
        if (schedule, sizes, parameters) != (None, None, None):
            raise ScheduleError("A stream has its own schedule and sizes. Give it only the data.")
        compiled = graph.opening.compiled if compiled is None else compiled
        return Run(*graph.stage(data), compiled, None, bookkeeping)
    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    schedule = routing.for_marginals(problem, schedule)
    return Run(schedule.bind(problem), problem, compiled, schedule, bookkeeping)


def start_most_probable(
    graph: Graph,
    data: Any = None,
    schedule: Schedule | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
    bookkeeping: bool = False,
) -> Run[Explanation]:
    """Return the run of `most_probable`, such as max-product; arguments as for `start`."""
    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    problem.template.require_fixed_parameters("fg.most_probable")
    search = _Best(routing.for_best(problem, schedule))
    return Run(search.bind(problem), problem, compiled, search, bookkeeping)
