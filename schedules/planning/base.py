"""What every planner shares: its base class, the backward pass, and replanning at each step."""

import typing
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Scan, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
from factorgraph.engine.user_code.auditing import finite
from factorgraph.engine.user_code.call_sites import DisagreementError
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, ScheduleError
from factorgraph.layout.sliced.messages import shape
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.base import Binding, QueryName, Schedule
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.families import StageNaming
from factorgraph.schedules.planning.bellman.rules import Decision, Law, Situation
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.policy import Policy
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Plan = TypeVar("Plan", default=Policy)
else:
    Plan = typing.TypeVar("Plan")  # a default needs Python 3.13


class Planner(Schedule, Generic[Plan]):
    """Base of the schedules that `factorgraph.plan` takes, by the type of their result."""

    #: Whether the schedule works from a start, and not for every state at once.
    local = True
    #: Why it needs a finite horizon, if it does.
    finite_only = "this planner follows a path"

    def answers(self, query: QueryName) -> bool:
        """Tell that a planner answers no query about beliefs."""
        return False

    def bind(self, problem: Problem) -> Any:
        """Return the binding for tasks of this form."""
        if not isinstance(problem, Task):
            raise ScheduleError(f"{self} chooses inputs. Pass it to fg.plan or fg.start_plan.")
        if problem.endless and (why := problem.beyond_riccati or self.finite_only):
            raise ScheduleError(f"The horizon cannot be infinite, since {why}. Give a number.")
        key = (self, problem.stage, problem.limits is None, problem.endless, problem.measured)
        return problem.template.bound(key, lambda: self.bind_task(problem))

    @abstractmethod
    def bind_task(self, task: Task) -> Binding[Plan]:
        """Return a new binding."""


class PlanBinding(Binding):
    """The edges that every backward pass shares. Time runs one step past the horizon."""

    def __init__(self, task: Task) -> None:
        self.stage = stage = task.stage
        self.port_inputs, self.labels = PortInputs(stage.grounding), StageNaming(stage)
        labels, lead, n, m = self.labels, shape(stage.modes), stage.n, stage.m
        self._timed = [*stage.costs, *stage.constraints]
        #: How many steps before the first decision the data are read.
        self.past = max(
            max(ref.delay - each.ahead, 0) if ref.variable.name in stage.grounding.known else 0
            for each in (*stage.dynamics, *self._timed)
            for ref in each.instance.factor.refs
        )
        self.active = Edge("weights of the costs", Spec((len(self._timed),)), (TIME,), fill=0.0)
        self.start = Edge("start", Situation(Spec(lead), Spec((*lead, n)), Spec((*lead, n, n))))
        self.value = Edge(
            "cost to go",
            _quadratic(lead, n),
            (TIME,),
            fill=0.0,
            view=labels.quadratic(stage.modes, labels.state),
        )
        self.law = Edge(
            "law",
            Law(Spec((*lead, m)), Spec((*lead, m, n)), Spec(lead, int)),
            (TIME,),
            fill=0,
            view=labels.fields(
                stage.modes, step=(labels.inputs,), gain=(labels.inputs, labels.state), choice=()
            ),
        )
        self.first = Edge(
            "cost of the first decision",
            _quadratic((*lead, *shape(stage.choices)), n + m),
            view=labels.quadratic((*stage.modes, *stage.choices), labels.both),
        )
        self.decision = Edge(
            "decision",
            Decision(Spec((m,)), Spec((), int), Spec()),
            view=labels.fields((), inputs=(labels.inputs,), choice=(), cost=()),
        )

    def along(self, body: Sequence[Step], reverse: bool = False) -> Scan:
        """Return the loop over the horizon."""
        return Scan(TIME, body, start=self.past, stop=-1, reverse=reverse)

    def minimised(self, work: Transition, cost: Edge, *options: Any) -> list[Step]:
        """Return the backward pass whose sends up to the `cost` of deciding are in `work`.

        `options` are those of `rules.minimise`.
        """
        stage = self.stage

        def minimise(cost: Quadratic, *options: Any) -> tuple[Quadratic, Law, Quadratic]:
            return *rules.minimise(stage, cost, *options), cost

        label = f"minimise over {', '.join(stage.decided)}"
        last = wire(label, minimise, [cost, *options], (self.value, self.law, self.first))
        # What is the same at every step is sent once, before the loop.
        once: list[Step] = []
        settled: set[Edge] = set()
        for send in work.sends:
            edges = [access.edge for access in send.reads]
            if all(edge in settled if edge.local else TIME not in edge.dims for edge in edges):
                once.append(send)
                settled.add(send.writes[0].edge)
        rest = [send for send in work.sends if send not in once]
        return [*once, self.along([*rest, last], reverse=True)]

    def sizes(self, task: Task) -> dict[str, int]:
        """Return the length of each dimension that the program loops over."""
        return {**task.axes.sizes, TIME: self.past + task.horizon + 1}

    def load(self, problem: Any) -> Workspace:
        """Return a workspace that holds a task's numbers and its start."""
        return self.filled(problem)

    def filled(self, problem: Task) -> Workspace:
        """Return a workspace in which only what `begin` writes depends on the start."""
        workspace = self.runner.workspace(self.sizes(problem), self._windows(problem))
        workspace.faults = []  # a trial path may leave the domain of a function
        self.rows(workspace, self.active)[...] = problem.multipliers(self._timed)
        self.begin(workspace, problem)
        return workspace

    def refill(self, workspace: Workspace, task: Task) -> None:
        """Give a workspace from `filled` the numbers of another task of the same form."""
        for edge, array in self._windows(task).items():
            if edge in workspace.arrays:
                workspace[edge][...] = array
        if not self.stage.timeless:
            self.rows(workspace, self.active)[...] = task.multipliers(self._timed)

    def begin(self, workspace: Workspace, task: Task) -> None:
        """Write what changes between the runs of a controller whose graph does not."""
        if workspace.faults:
            workspace.faults.clear()
        belief = task.start.belief if task.start else (0.0,) * 3
        for array, part in zip(workspace.arrays.get(self.start, ()), belief, strict=False):
            array[...] = part

    def replanner(self) -> "Replanner":
        """Return what a controller calls at each step."""
        return Replanner(self)

    def shifted(self, workspace: Workspace) -> Any:
        """Return what a finished run suggests as the next step's guess."""
        return None

    @property
    def restarted(self) -> Runner:
        """What must run again on a finished workspace once only its start has changed."""
        return self.runner

    def rows(self, workspace: Workspace, edge: Edge) -> Any:
        """Return an edge's messages over the horizon."""
        return tree.apply(lambda array: array[self.past : -1], workspace[edge])

    def law_found(self, workspace: Workspace) -> Any:
        """Return the law that a finished run has settled on, over the horizon."""
        return self.rows(workspace, self.law)

    def decided(self, workspace: Workspace) -> Decision:
        """Return the decision of a finished run, or raise if there is none."""
        decision = Decision(*workspace.arrays[self.decision])
        if workspace.faults and not finite((decision, self.law_found(workspace))):
            raise workspace.faults[0]
        if not np.isfinite(decision.cost + decision.inputs.sum()):
            raise self.overflow()
        return decision

    def overflow(self) -> DataError:
        """Return the error for a plan whose cost is not finite."""
        return DataError(
            f"The cost of every plan for {', '.join(self.stage.decided)} overflows or is "
            "undefined. Shorten the horizon, if the inputs cannot hold an unstable state, or check "
            "that the graph's functions are finite along the way."
        )

    def _windows(self, task: Task) -> dict[Edge, np.ndarray]:
        return {
            edge: task.window(array, edge.dims.index(TIME), self.past)
            if TIME in edge.dims
            else array
            for edge, array in self.port_inputs.load(task).items()
        }


class Replanner:
    """Runs a binding on one task after another, on the same arrays.

    Attributes
    ----------
    check
        Warns of a plan that has not converged, and is dropped once it has done so.
    revise
        Changes the decision, for a planner that counts on what the sensors will tell.
    """

    def __init__(self, binding: PlanBinding) -> None:
        self.binding = binding
        self.check: Callable[[Workspace], bool] | None = None
        self.revise: Callable[[Task, Decision], Decision] | None = None
        self._kept: tuple[Task, Workspace, Any] | None = None

    def prepare(self, task: Task) -> None:
        """Compile all that later calls can need."""
        self.binding.runner.hurry()
        self.binding.restarted.hurry()

    def __call__(self, task: Task) -> tuple[Decision, Any]:
        """Return the decision, and a guess for the next step."""
        binding, workspace = self.binding, self._rerun(task)
        if workspace is None:
            workspace = binding.filled(task)
            for edge in binding.port_inputs.load(task).keys() & workspace.arrays.keys():
                workspace.arrays[edge] = [workspace[edge].copy()]  # since `refill` writes to it
            if binding.runner.run(workspace, task.compiled):
                runners = binding.runner, binding.restarted
                self._kept = task, workspace, [x.kernel().prepare(workspace) for x in runners]
        decision = binding.decided(workspace)
        if self.check and not self.check(workspace):
            self.check = None
        return self.revise(task, decision) if self.revise else decision, binding.shifted(workspace)

    def _rerun(self, task: Task) -> Workspace | None:
        """Return the last workspace, finished for another task; None if it cannot be."""
        if self._kept is None:
            return None
        binding, (last, workspace, calls), self._kept = self.binding, self._kept, None
        same = task.repeats(last)
        if not same:
            binding.refill(workspace, task)
        binding.begin(workspace, task)
        try:
            calls[same].run()
        except DisagreementError as error:
            binding.runner.recover(error, task.compiled)
            return None
        self._kept = task, workspace, calls
        return workspace


def _quadratic(lead: tuple[int, ...], n: int) -> Quadratic:
    return Quadratic(Spec(lead), Spec((*lead, n)), Spec((*lead, n, n)))
