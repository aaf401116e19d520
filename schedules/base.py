"""The queries that a schedule can answer, and the binding that each one runs as.

A schedule declares a query by defining its method. The others are refused, with the reason.

==============  ==================  ===============================================================
Query           Method              Result
==============  ==================  ===============================================================
``marginals``   `bind`              A `Posterior`: a belief about each variable, and the evidence
``joints``      `bind_joint`        A `Posterior` that has the joint belief about some references
``best``        `bind_best`         An `Explanation`: the most probable states
``samples``     `sample`            Draws of every unknown variable
``statistics``  `bind_statistics`   The `Statistics` of an E step, summed within the pass itself
``step``        `recurrence`        A `Recurrence`: the first state, step and read-out of a stream
==============  ==================  ===============================================================

Drivers use a schedule only through these, `Schedule.answers` and the flags of `Schedule`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Program
from factorgraph.engine.runner import Runner
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, UnknownNameError
from factorgraph.results.beliefs import Belief
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.skeleton import Skeleton, shared
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.learning.statistics import Statistics
    from factorgraph.schedules.recurrence.base import Recurrence
    from factorgraph.stepping.cursor import Cursor

QueryName = Literal["marginals", "joints", "best", "samples", "statistics", "step"]
#: The method of `Schedule` that answers each query.
QUERIES: dict[QueryName, str] = {
    "marginals": "bind",
    "joints": "bind_joint",
    "best": "bind_best",
    "samples": "sample",
    "statistics": "bind_statistics",
    "step": "recurrence",
}
Result = TypeVar("Result", covariant=True)

#: Runs another binding on a problem, with the edits made to one run, and gives its workspace.
Rerun = Callable[["Binding", Problem], Workspace]


class Binding(ABC, Generic[Result]):
    """A schedule bound to one form of problem: every rule is picked and every shape is known.

    It holds no data, so a graph keeps it for later calls. It prints as a numbered table.
    """

    runner: Runner

    @property
    def program(self) -> Program:
        """The messages to send, in order."""
        return self.runner.program

    @abstractmethod
    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds a problem's data and numbers, ready to run."""

    @abstractmethod
    def result(self, problem: Problem, workspace: Workspace) -> Result:
        """Return the labelled result of a finished run, or raise if the run shows there is none."""

    def run(self, problem: Problem, compiled: bool | None = None) -> Workspace:
        """Return the workspace in which every message has been sent."""
        workspace = self.load(problem)
        if isinstance(problem.template, Skeleton):
            self.runner.serve(problem.template.graphs)
        self.runner.run(workspace, compiled)
        return workspace

    def rerunner(self) -> Callable[[Problem, bool | None], Workspace]:
        """Return a `run` for one caller's problems, which differ only in their parameters.

        It may give the same workspace each time, so a result must not point into that.
        """
        return self.run

    def solve(self, problem: Problem, compiled: bool | None = None) -> Result:
        """Load, run and label."""
        return self.result(problem, self.run(problem, compiled))

    def reseed(self, entropy: int) -> None:
        """Mix a number into the seed of later runs, if the schedule is `stochastic`."""

    def belief_so_far(
        self, cursor: "Cursor", variable: Variable, position: Mapping[str, int], rerun: Rerun
    ) -> Belief | None:
        """Return the belief that a run stopped at `cursor` implies, for the debugger.

        With None, the debugger takes the result that the current sweep would end with.
        """
        return None

    def message_between(
        self, cursor: "Cursor", sender: Any, receiver: Any, position: Mapping[str, int]
    ) -> "xr.Dataset":
        """Return the message between a factor and a variable, in a run stopped at `cursor`."""
        raise ScheduleError(
            "This schedule sends no messages on single edges of the graph. Name one of run.edges, "
            "or start the run with schedules.SumProduct(), Loopy() or ExpectationPropagation()."
        )

    def edited_alike(self, other: "Binding", problem: Problem) -> "Binding":
        """Return another binding, with any edits that were made to this one's program."""
        return other

    def __repr__(self) -> str:
        return str(self.program)


class Schedule(ABC):
    """A recipe for which message to send when. Subclasses are frozen dataclasses of options.

    Only `bind` is required. Defining `bind_joint`, `bind_best`, `sample`, `bind_statistics` or
    `recurrence` declares that query, and `answers` tells which are declared.

    Attributes
    ----------
    bayesian
        Whether the schedule has rules for random parameters.
    smooths
        Whether each belief is given all the data, and not only those up to its step.
    stochastic
        Whether its answers are estimates from random draws.
    shares_bindings
        Whether one binding serves all graphs of equal structure, since it reads their numbers only
        as it loads a problem; see `factorgraph.skeleton`. A subclass must say so again.
    """

    bayesian = False
    smooths = False
    stochastic = False
    shares_bindings = False

    def answers(self, query: QueryName) -> bool:
        """Tell whether the schedule answers a query, such as ``"joints"``, on some graphs."""
        if query not in QUERIES:
            raise UnknownNameError("query", query, QUERIES)
        return getattr(type(self), QUERIES[query]) is not getattr(Schedule, QUERIES[query])

    def infer(self, problem: Problem, compiled: bool | None = None) -> Posterior:
        """Bind and solve. The posterior remembers the schedule, for questions that take a rerun."""
        schedule = self.seeded()
        compiled = problem.compiled if compiled is None else compiled
        found = self._solved(schedule.bind, problem, compiled)
        if isinstance(found, Posterior):
            found.schedule = schedule
        return found

    def most_probable(self, problem: Problem, compiled: bool | None = None) -> Explanation:
        """Bind and solve for the most probable states."""
        return self._solved(self.bind_best, problem, compiled)

    def _solved(
        self, bind: Callable[[Problem], Binding[Result]], problem: Problem, compiled: bool | None
    ) -> Result:
        if not binds_skeletons(self):
            return bind(problem).solve(problem, compiled)
        binding = bind(twin := shared(problem))
        return binding.result(problem, binding.run(twin, compiled))

    def seeded(self) -> "Schedule":
        """Return the schedule with any seed fixed, so that each run and each chunk draws alike."""
        return self

    @abstractmethod
    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the binding that finds each variable's belief; `Template.bound` keeps it."""

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return a binding whose posterior has ``joint(*refs)``, and finds others on request."""
        raise ScheduleError(
            f"{self} finds no joint beliefs. Use schedules.ForwardBackward() or schedules.Exact()."
        )

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the binding that finds the most probable states."""
        raise ScheduleError(f"{self} does not find most probable states. Use schedules.Exact().")

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw every variable that the data leave unknown; see `factorgraph.sample`."""
        raise ScheduleError(f"{self} holds no joint distribution to draw from. Use fg.sample.")

    def bind_statistics(self, problem: Problem) -> "Binding[Statistics]":
        """Return the binding that sums each factor's expected statistics, for a fit."""
        raise ScheduleError(f"{self} sums no statistics. fg.fit uses its joints or its evidence.")

    def recurrence(self) -> "Recurrence[Any]":
        """Return the first state, the step and the read-out that `factorgraph.stream` runs."""
        raise ScheduleError(f"{self} does not run online. Use schedules.Filter().")

    def bind_stream(self, opening: Any) -> Any:
        """Return a `Stream` of the schedule's own for an `Opening`; None to run `recurrence`."""
        return None


def binds_skeletons(schedule: Schedule) -> bool:
    """Tell whether a schedule's own class, and not only a base, says that it `shares_bindings`."""
    return bool(vars(type(schedule)).get("shares_bindings"))
