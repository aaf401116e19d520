"""What a graph's own prior says of a plan's first steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.data.series import Series
from factorgraph.errors import ImproperError, ScheduleError
from factorgraph.layout.flat.constraints import require_feasible
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding
from factorgraph.schedules.chain.schedules import Filter
from factorgraph.schedules.planning.formulation import initial_state
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.variables import TIME, Ref


def started(task: Task) -> Task:
    """Return the task that starts from the prior's first step, with every decided input at zero."""
    stage = task.stage
    return replace(
        task, start=initial_state.assemble(stage, about(task, (*stage.modes, *stage.reals)))
    )


def about(task: Task, slots: Sequence[Slot]) -> list[initial_state.PartialBelief]:
    """Return what the prior says of some slots at the first step."""
    data, stage = dict(task.given), task.stage
    for name in stage.decided:
        variable = task.template.variables[name]
        sizes = task.axes.shape(variable.over)
        real = variable.kind != "discrete"
        zeros = np.zeros((*sizes, variable.size)) if real else np.zeros(sizes, int)
        data[name] = Series(zeros, variable.over, {})
    template, lengths = task.template, dict(task.sizes)
    if not (template.timed_arrays or template.clocked or template.constrained):
        # A filter's first step is the same in any series that keeps its two ends apart.
        lengths[TIME] = steps = min(lengths[TIME], template.reach.get(TIME, (1,))[0] + 1)
        data = {name: each.rows(np.arange(steps)) for name, each in data.items()}
    problem = Problem.read(task.graph, data, lengths, task.parameters, compiled=task.compiled)
    try:
        if template.constrained:
            require_feasible(problem)
        prior = Filter().infer(problem)
        return initial_state.from_posterior(prior, slots, step=0)
    except (ImproperError, ScheduleError) as error:
        raise ScheduleError(
            f"The plan needs to know where {list(slots)} start. Pass start=. "
            f"The graph's own prior does not say: {error}"
        ) from None


def bind_modes(problem: Problem, modes: Sequence[Ref]) -> Binding[Posterior]:
    """Return the pass for the joint belief about some modes, given nothing that comes later."""
    return Filter().bind_joint(problem, modes)
