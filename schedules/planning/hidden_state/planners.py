"""The planners that count on what the sensors will tell, and pay to learn where that is worth it.

Each runs an ordinary plan for a known state, which gives the law, then chooses the first action.
"""

import functools
import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, warn_unconverged
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.quadratic import Quadratic
from factorgraph.options import require_size
from factorgraph.schedules.base import Binding
from factorgraph.schedules.planning.base import PlanBinding, Planner, Replanner
from factorgraph.schedules.planning.bellman.rules import Decision
from factorgraph.schedules.planning.bellman.stage_model import StageModel
from factorgraph.schedules.planning.dynamic_programming import BellmanBinding, DynamicProgramming
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors
from factorgraph.schedules.planning.hidden_state import point_based
from factorgraph.schedules.planning.hidden_state.probing import Prober
from factorgraph.schedules.planning.ilqr.iterated import Iterated, IteratedBinding
from factorgraph.schedules.planning.policy import Policy

#: The most entries in the table of a partially observed step: actions, readings, and states twice.
MOST_MOVES = 10**7


@dataclass(frozen=True)
class PointBased(Planner):
    """Plans over beliefs, for discrete states and actions that are seen through sensors.

    Parameters
    ----------
    tol
        Beliefs are added until `Policy.bounds` differ by less than this share of the cost. Zero
        takes every round, with no `ConvergenceWarning`.
    """

    tol: float = 0.01
    finite_only = ""

    def __post_init__(self) -> None:
        require_size(self.tol, "tol")

    @staticmethod
    def obstacle(task: Task) -> str | None:
        """Return why a task is no partially observed decision process, if it is not."""
        if task.stage.n or task.stage.m or not task.stage.choices:
            return "its state or its inputs are real"
        sensors = Sensors.of(task)
        stage = sensors.stage
        if why := sensors.refusal or task.beyond_riccati:
            return why
        if stage.n or stage.nonlinear:
            return "its sensors depend on a hidden real"
        real = [x for x in stage.dynamics if x.child not in stage.drawn]
        if odd := [each.instance for each in real if not each.instance.factor.linear]:
            return f"{odd[0]} is neither discrete nor Gaussian"
        symbols = tuple(x for x in sensors.readings if x in stage.drawn)
        size = math.prod(shape((*stage.modes, *stage.modes, *stage.choices, *symbols)))
        if size * (point_based.CELLS if real else 1) > MOST_MOVES:
            return f"its table of moves and readings would pass {MOST_MOVES:,} entries"
        if task.endless and task.discount == 1:
            return "an infinite horizon needs a discount"
        return None

    def bind_task(self, task: Task) -> Binding:
        """Return the backward pass for a known state, which the backups over beliefs follow."""
        if why := self.obstacle(task):
            raise ScheduleError(f"{self} cannot plan here: {why}. Leave schedule= out.")
        return PointBasedBinding(task, self)


@dataclass(frozen=True)
class DualControl(Planner):
    """Adds a probe to the first input where learning a hidden mode is worth its cost.

    Parameters
    ----------
    planner
        Gives the law and the certainty-equivalent input. By default `DynamicProgramming`, or
        `Iterated` where there are limits.
    """

    planner: Planner | None = None
    local, finite_only = False, ""

    def __post_init__(self) -> None:
        if not isinstance(self.planner, DynamicProgramming | Iterated | None):
            raise ScheduleError(f"DualControl takes DynamicProgramming or Iterated, not {self}.")

    @staticmethod
    def obstacle(task: Task) -> str | None:
        """Return why probing is not considered for a task, if it is not."""
        stage = task.stage
        if not (stage.m and stage.modes) or stage.choices or stage.nonlinear:
            return "it needs real inputs, modes, linear dynamics and quadratic costs"
        for each in stage.constraints:
            if any(slot.name not in stage.decided for slot in each.slots):
                return f"a probe might break {each.instance}"
        sensors = Sensors.of(task)
        hidden = sensors.readings and set(sensors.hidden) & set(stage.modes)
        if sensors.stage.nonlinear:
            return "its sensors are not linear"
        return sensors.refusal or (None if hidden else "it has no hidden mode for sensors to learn")

    def bind_task(self, task: Task) -> Binding:
        """Return the planner's passes, which the choice of a probe follows."""
        how = self.planner or (Iterated if task.beyond_riccati else DynamicProgramming)()
        exact = isinstance(how, DynamicProgramming)
        if why := self.obstacle(task) or (exact and task.beyond_riccati):
            raise ScheduleError(f"{self} cannot plan here: {why}. Leave schedule= out.")
        found = ProbingIterated(task, how) if isinstance(how, Iterated) else ProbingBellman(task)
        found.planner = self
        found.riccati = found if isinstance(found, BellmanBinding) else BellmanBinding(task)
        return found


class ProbingReplanner(Replanner):
    """Weighs a probe after each plan."""

    def __init__(self, plain: Replanner, prober: Prober) -> None:
        super().__init__(plain.binding)
        self.check, self.revise, self._prober = plain.check, prober, prober

    def prepare(self, task: Task) -> None:
        """Compile all that later calls can need."""
        super().prepare(task)
        self._prober.prepare(task)


class ProbingBinding(PlanBinding):
    """Gives a binding's plans a probe. `riccati` is their pass without limits."""

    planner: DualControl
    riccati: BellmanBinding

    def result(self, problem: Any, workspace: Workspace) -> Policy:
        """Return the policy, whose first decision may probe."""
        found = super().result(problem, workspace)  # type: ignore[safe-super]
        decision = found.decision and Prober(self.riccati)(problem, found.decision)
        return replace(found, decision=decision, planner=self.planner)

    def replanner(self) -> Replanner:
        """Return what a controller calls at each step."""
        return ProbingReplanner(super().replanner(), Prober(self.riccati))


class ProbingBellman(ProbingBinding, BellmanBinding):
    """Riccati's recursion, and a probe."""

    def decide(self, task: Task, first: Quadratic) -> Decision:
        """Return the decision, which may probe."""
        return Prober(self)(task, super().decide(task, first))


class ProbingIterated(ProbingBinding, IteratedBinding):
    """A plan within limits, and a probe."""


class PointBasedBinding(BellmanBinding):
    """Value iteration for a known state, and backups over beliefs for the first action."""

    def __init__(self, task: Task, how: PointBased) -> None:
        super().__init__(task)
        self.how = how
        self._solved: dict[bytes, point_based.Solution] = {}

    def result(self, problem: Any, workspace: Workspace) -> Policy:
        """Return the policy, with its bounds."""
        found, sensors = super().result(problem, workspace), Sensors.of(problem)
        if sensors.settled(problem):
            return found
        process, belief = StageModel(problem, sensors), sensors.start(problem).belief.probs.ravel()
        steps = point_based.stretches(process)
        solution = point_based.solve(steps, problem.discount, belief, self.how.tol, reported=True)
        decision = _best(solution, belief)
        upper, lower = float(decision.cost), float(solution.lower)
        least = 1e-9 * max(np.ptp(each.costs) for each in steps)
        converged = upper - lower <= self.how.tol * abs(upper) + least
        if self.how.tol and not converged:
            warn_unconverged(
                "The plan",
                f"It costs {upper:.6g}, and the optimum is only known to be above {lower:.6g}. "
                "Accept that with a larger tol= for schedules.PointBased.",
            )
        if process.p:  # sorting readings into cells loses a little, which the bound must not
            lower = min(found.nominal_cost, upper)
        exact = upper - lower <= 1e-7 * abs(upper) + least
        return replace(found, decision=decision, exact=exact, converged=converged, lower=lower)

    def replanner(self) -> Replanner:
        """Return what a controller calls at each step."""
        found = super().replanner()
        found.revise = functools.partial(self._revise, [])
        return found

    def _revise(self, kept: list[Any], task: Task, decision: Decision) -> Decision:
        """Look one step ahead, at plans that are found once for as long as the tables stay."""
        sensors = Sensors.of(task)
        start: Any = sensors.start(task) if sensors.wider else task.start
        belief = start.belief.probs.ravel()
        if not (kept and task.repeats(kept[0])):
            steps = point_based.stretches(StageModel(task, sensors))
            if task.timeless:  # from no belief in particular, so that a copy acts alike
                parts = [np.append(x.costs, x.steps) for x in steps]
                key = hashlib.sha256(
                    np.hstack([task.discount, steps[0].moves.ravel(), *parts]).tobytes()
                ).digest()
                even, tol = np.full(len(belief), 1 / len(belief)), self.how.tol
                solution = self._solved.get(key) or point_based.solve(
                    steps, task.discount, even, tol
                )
                self._solved = {key: solution}
            else:
                solution = point_based.solve(steps, task.discount, belief, None)
            kept[:] = task, solution
        return _best(kept[1], belief)


def _best(solution: point_based.Solution, belief: np.ndarray) -> Decision:
    options = solution.options(belief)
    return Decision(np.zeros(0), options.argmin(), options.min())
