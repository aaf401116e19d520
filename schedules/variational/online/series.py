"""Online learning over a recorded series: what a stream would have believed at each step."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem, partly_missing
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Program, Scan, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, GraphError
from factorgraph.results.posterior import Posterior
from factorgraph.results.stepwise import StepwisePosterior
from factorgraph.schedules.base import Binding
from factorgraph.schedules.recurrence.readings import blank
from factorgraph.schedules.variational.online.updates import Updates, formed
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    from factorgraph.schedules.variational.online.schedules import Online


class SeriesBinding(Binding):
    """The steps of an online schedule, in a loop over time."""

    def __init__(self, how: "Online", problem: Problem) -> None:
        problem.require_inputs()
        divisible = how.divisible(formed(problem, how, problem.values, ()))
        gappy = (
            name for name in problem.values if name in divisible and not problem.complete(name)
        )
        partial = [name for name in gappy if partly_missing(problem.values[name])]
        form = formed(problem, how, problem.values, partial)
        self.how, self.updates = how, how.updates(form, "series")
        self.runner = problem.template.bound(self.updates, functools.partial(self._runner, problem))

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds the data, and the state before any."""
        updates, blanks = self.updates, {}
        for name in updates.grounding.observed.keys() - problem.values.keys():
            variable = problem.template.variables[name]
            own = (variable.size,) * (variable.kind != "discrete")
            blanks[name] = np.full(problem.axes.shape(variable.over) + own, blank(variable))
        whole = problem.with_values(blanks, ())
        constants = updates.constants(problem, self.how)
        workspace = self.runner.workspace(
            problem.axes.sizes, updates.port_inputs.load(whole) | constants
        )
        initial = updates.initial(problem, constants)
        for edge in self.program.written & workspace.arrays.keys():
            for array in workspace.arrays[edge] if TIME not in edge.dims else ():
                array[...] = 0
            if edge in initial:
                tree.apply(np.copyto, workspace[edge], initial[edge])
        return workspace

    def result(self, problem: Problem, workspace: Workspace) -> "SeriesPosterior":
        """Return the posterior, or raise if some step has none."""
        if len(bad := np.argwhere(~np.isfinite(workspace[self.updates.evidence]))):
            raise DataError(
                f"The data at {problem.axes.label(TIME, int(bad[0][-1]))} cannot be weighed: they "
                "are impossible, overflow, or lack a value that a hidden variable depends on."
            )
        return SeriesPosterior(problem, self.updates, self.how, workspace)

    def _runner(self, problem: Problem) -> Runner:
        starts = [start for start, _ in self.updates.bodies]
        steps: list[Step] = [
            Scan(TIME, body, start=start, stop=stop, rare=stop is not None)
            for (start, body), stop in zip(self.updates.bodies, [*starts[1:], None], strict=True)
        ]
        return Runner(Program(scanned(problem.batch, steps)))


class SeriesPosterior(StepwisePosterior):
    """Each hidden variable given the data up to its step, and the parameters given all of them."""

    def __init__(
        self, problem: Problem, updates: Updates, how: "Online", workspace: Workspace
    ) -> None:
        steps, batch = workspace[updates.evidence], problem.batch
        found = {k: each.belief(problem, workspace) for k, each in updates.answers.items()}
        for name, memory in updates.memories.items():
            belief = updates.best(workspace[memory.belief], len(batch))
            found[name] = memory.parameter.belief(belief, batch, problem.axes)
        exact = is_exact(updates, how, workspace.__getitem__)
        super().__init__(problem, exact, found, (*batch, TIME), (steps, steps.sum(-1)))

    def __iter__(self) -> Any:
        return (n for n in super().__iter__() if n in self._found or self.problem.complete(n))

    def _recording(self, problem: Problem, refs: Sequence[Ref]) -> Posterior:
        if len(refs) == 1 and refs[0] is refs[0].variable:
            require_kept(self._found, refs[0].variable.name)
        raise GraphError(
            f"Over a series, online learning keeps no joint belief about {list(refs)}. Read each "
            "whole, or use fg.stream."
        )


def is_exact(updates: Updates, how: "Online", read: Callable[[Edge], Any]) -> bool:
    """Tell whether the beliefs are the posterior, with nothing approximated or forgotten."""
    whole = updates.lost is not None and not read(updates.lost).any()
    return whole and all(how.kept(name) == 1 for name in updates.memories)


def require_kept(kept: Collection[str], name: str) -> None:
    """Raise unless there is a belief about a variable where it has no data."""
    if name not in kept:
        raise GraphError(
            f"{name!r} lacks data here, and online learning passes over such gaps. For a "
            "prediction, use a parameter's predictive(), or predict() in a stream under Online."
        )
