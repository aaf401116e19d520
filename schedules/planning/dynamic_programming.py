"""One backward pass of costs: Riccati's recursion, its coupled form, and value iteration."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.engine.program import Edge, Program, Shift
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.base import Binding
from factorgraph.schedules.planning import value_iteration
from factorgraph.schedules.planning.base import PlanBinding, Planner
from factorgraph.schedules.planning.bellman import infinite_horizon, rules
from factorgraph.schedules.planning.bellman.stage_model import StageModel
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors
from factorgraph.schedules.planning.policy import Policy


@dataclass(frozen=True)
class DynamicProgramming(Planner):
    """The risk-neutral optimum for every known state, in one backward pass.

    It serves linear dynamics with quadratic costs and any Markov modes, and discrete states with
    discrete actions. Under a belief it is the certainty-equivalent rule, which never probes.
    """

    local, finite_only = False, ""

    def bind_task(self, task: Task) -> Binding:
        """Return the backward pass."""
        if why := task.beyond_riccati:
            raise ScheduleError(f"{self} cannot plan here: {why}. Use schedules.Iterated().")
        return BellmanBinding(task)


class BellmanBinding(PlanBinding):
    """One backward pass, with every cost expanded about one state.

    Any state would give the same policy, but one near the start loses the fewest digits.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        stage, ones = self.stage, (1,) * len(self.stage.modes)
        self.centre = Edge("centre", Spec((*ones, stage.n)), fill=0.0)
        inputs = np.zeros((*ones, stage.m))
        point = Derived(functools.partial(rules.point, stage), self.centre, inputs)
        about = Derived(lambda state: np.concatenate([state, inputs], -1), self.centre)
        decide = functools.partial(rules.decide, stage)
        last = wire("decide", decide, [self.first, about, self.start], self.decision)
        if table := value_iteration.large_table(stage):
            steps = value_iteration.backward_pass(self, *table)
        else:
            work = Transition(stage, self.port_inputs, point, stage.n + stage.m, self.active, True)
            steps = self.minimised(work, work.backward(self.value.at(time=Shift(1)), self.centre))
        self.runner = Runner(Program([*steps, last]))

    @functools.cached_property
    def restarted(self) -> Runner:
        """Only the decision depends on the start."""
        return Runner(Program(self.program.steps[-1:]))

    @functools.cached_property
    def undecided(self) -> "BellmanBinding":
        """The same pass without the decision, which means nothing where there is no start."""
        other = copy.copy(self)
        other.runner = Runner(Program(self.program.steps[:-1]))
        return other

    def filled(self, problem: Task) -> Workspace:
        """Return a workspace in which only what `begin` writes depends on the start."""
        workspace = super().filled(problem)
        self._close(workspace, problem)
        return workspace

    def refill(self, workspace: Workspace, task: Task) -> None:
        """Give a workspace from `filled` the numbers of another task of the same form."""
        super().refill(workspace, task)
        self._close(workspace, task)

    def _close(self, workspace: Workspace, task: Task) -> None:
        """Follow the one step of an endless task by the cost of all the rest."""
        if task.endless:
            rest = infinite_horizon.solve(StageModel(task)).cost_to_go.scaled(task.discount)
            for array, part in zip(workspace[self.value], rest, strict=True):
                array[-1] = part.reshape(array.shape[1:])

    def load(self, problem: Any) -> Workspace:
        """Return a workspace that holds a task's numbers, centred on its start."""
        workspace = self.filled(problem)
        if problem.start and not problem.endless:
            workspace[self.centre][...] = problem.start.belief.overall_mean
        return workspace

    def result(self, problem: Any, workspace: Workspace) -> Policy:
        """Return the policy."""
        law, value = self.rows(workspace, self.law), self.rows(workspace, self.value)
        if not all(np.isfinite(part[0]).all() for part in (*law, *value)):
            raise self.overflow()
        decision = problem.start and self.decided(workspace)
        if (centre := workspace[self.centre]).any():
            law = law._replace(step=law.step - law.gain @ centre.ravel())
            value = value.moved(-centre)
        first = None if problem.start else workspace[self.first]
        exact = Sensors.of(problem).optimal(problem)
        return Policy(problem, law, value, decision, None, exact, True, first=first)

    def decide(self, task: Task, first: Quadratic) -> rules.Decision:
        """Return the decision from a task's start, given the `Policy.first` of a finished pass."""
        assert task.start is not None
        stage = self.stage
        origin = np.zeros((*(1 for _ in stage.modes), stage.n + stage.m))
        with np.errstate(all="ignore"):
            decision = rules.decide(stage, first, origin, task.start.belief)
        if not np.isfinite(decision.cost + decision.inputs.sum()):
            raise self.overflow()
        return decision
