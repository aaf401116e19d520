"""A schedule written from nothing, as sends and loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Loop, Program, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, ScheduleError
from factorgraph.results.beliefs import Axis, DiscreteBelief, GaussianBelief
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.custom.convergence import converged, watched
from factorgraph.schedules.custom.edited import rewrite
from factorgraph.schedules.custom.kit import Kit, SendList, refuse_belief
from factorgraph.schedules.custom.recurrence import WrittenRecurrence
from factorgraph.schedules.custom.soundness import (
    DryRun,
    checked,
    iterations,
    program_of,
    shortened,
)
from factorgraph.variables import TIME, Ref, Variable

#: The length of time that a stream is checked for: longer than any dry run.
LONG = 10**6
#: A length at which to see whether a schedule writes the graph out.
SHORT = 64


@dataclass(frozen=True)
class Written(Schedule):
    """A schedule whose steps come from a function of a `Kit`.

    Parameters
    ----------
    write
        Takes the kit and returns a list of sends and loops. It is called once for each form of
        data, whatever its length; one that uses `Kit.send`, twice for each length.
    exact
        Whether the beliefs that it finds are exact. Those from `Kit.send` tell for themselves.
    """

    write: Callable[[Kit], Sequence[Step]]
    exact: bool = False

    def bind(self, problem: Problem) -> "WrittenBinding":
        """Return the program, or refuse one that reads a message before it exists."""
        bound, pin = problem.template.bound, problem.template.pinned(self.write)
        binding = bound((self, pin, problem.form), lambda: WrittenBinding(self, problem))
        if (order := binding.kit.order) and (key := order.key(problem)) != binding.key:
            binding = bound((self, pin, key), lambda: WrittenBinding(self, problem))
        sizes = shortened(binding.sizes | problem.axes.sizes, binding.program)
        bound((binding, *sizes.items()), lambda: binding.check(sizes))
        return binding

    def recurrence(self) -> WrittenRecurrence:
        """Return the same sends a step at a time. They must read only the past."""
        return WrittenRecurrence(self._written, self.exact)

    def _written(self, problem: Problem) -> tuple[Kit, Sequence[Step], dict[str, int]]:
        if self.bind(replace(problem, axes=problem.axes.replaced(TIME, SHORT))).kit.order:
            raise ScheduleError(
                "kit.send writes the whole graph out, so it does not run online. Write the sends "
                "in a Scan over time, or use schedules.Filter()."
            )
        binding = self.bind(replace(problem, axes=problem.axes.replaced(TIME, LONG)))
        return binding.kit, binding.steps, binding.iterations


class WrittenBinding(Binding):
    """The program of a `Written` schedule."""

    def __init__(self, schedule: Written, problem: Problem) -> None:
        self.exact, self.kit = schedule.exact, Kit(problem)
        given = schedule.write(self.kit)
        if order := self.kit.order:
            order.rehearsed()
            self.kit, self.key = Kit(problem, order), order.key(problem)
            given = _unpacked(schedule.write(self.kit))
        written = program_of(given, "The schedule's function")
        self.iterations = iterations(written)
        self.sizes, steps = self.iterations | (order.edges.sizes if order else {}), [*written.steps]
        if order:
            sizes = self.sizes | problem.axes.sizes
            shortened(sizes, written)  # which refuses a loop of no known length
            steps = order.completed(steps, sizes)
        self.steps = rewrite(steps, checked)
        steps, self.watched = watched(scanned(problem.batch, self.steps))
        self.runner = (order.running if order else Runner)(Program(steps))

    def check(self, sizes: dict[str, int]) -> None:
        """Raise unless each message is sent before it is read, and each belief is sent."""
        order = self.kit.order
        dry = DryRun(
            self.program, sizes, {*self.kit.loaders, *(order.edges.inputs if order else ())}
        )
        dry.require_sound()
        for edge in self.kit.beliefs.values():
            dry.require_sent(edge, list(np.ndindex(*(sizes[dim] for dim in edge.dims))))

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds a problem's data and parameters."""
        given = {edge: loader(problem) for edge, loader in self.kit.loaders.items()}
        for edge in given.keys() & self.program.written:
            given[edge] = np.array(given[edge])
        sizes, order = self.iterations | problem.axes.sizes, self.kit.order
        return order.load(problem, sizes, given) if order else self.runner.workspace(sizes, given)

    def result(self, problem: Problem, workspace: Workspace) -> Posterior:
        """Return the beliefs that the schedule wrote, or else those that its messages give."""
        if not self._by_messages:
            return WrittenPosterior(problem, self, workspace)
        found: Posterior = self.kit.order.result(problem, workspace)
        if not converged(self.watched, workspace):
            found.exact = found.converged = False
        return found

    def belief_so_far(self, *arguments: Any) -> Any:
        """Return the product of the messages from `Kit.send` so far, if the result is that."""
        return self.kit.order.belief_so_far(*arguments) if self._by_messages else None

    def message_between(self, *arguments: Any) -> Any:
        """Return a message from `Kit.send`."""
        order = self.kit.order
        return order.message_between(*arguments) if order else super().message_between(*arguments)

    @property
    def _by_messages(self) -> bool:
        return bool(self.kit.order) and not self.kit.beliefs


class WrittenPosterior(Posterior):
    """The beliefs that a `Written` schedule sent."""

    def __init__(self, problem: Problem, binding: WrittenBinding, workspace: Workspace) -> None:
        super().__init__(problem, binding.exact)
        kit, arrays = binding.kit, workspace.arrays
        self._found = {name: arrays[edge] for name, edge in kit.beliefs.items()}
        self._evidence = arrays[kit.evidence][0] if kit.evidence in arrays else None
        for name, parts in self._found.items():
            if not all(np.isfinite(part).all() for part in parts):
                raise DataError(
                    f"The schedule gave NaN or infinity for {name!r}. A gap in the data reaches a "
                    "rule as NaN; step through with fg.start to find where it enters."
                )
        if not converged(binding.watched, workspace):
            self.exact = self.converged = False

    @property
    def log_evidence(self) -> Any:
        """The sum of what the schedule added to ``kit.evidence``."""
        if self._evidence is None:
            raise ScheduleError("The schedule finds no evidence. Add its terms to kit.evidence.")
        return self._over_batch(self._evidence, "log_evidence")

    def __iter__(self) -> Any:
        return (n for n in super().__iter__() if n in self._found or self.problem.complete(n))

    def _belief(self, refs: Sequence[Ref]) -> Any:
        own, *others = refs
        if others or not isinstance(own, Variable) or own.name not in self._found:
            refuse_belief(refs, self._found)
        dims, axis = (*self.problem.batch, *own.over), Axis(own.name, own.labels)
        if own.kind == "discrete":
            return DiscreteBelief(dims, self.problem.axes, [axis], *self._found[own.name])
        return GaussianBelief(dims, self.problem.axes, axis, *self._found[own.name])


def _unpacked(steps: Any) -> Any:
    """Return steps with the sends of each `SendList` in its place. Anything else stays as it is."""
    if isinstance(steps, Loop):
        return replace(steps, body=_unpacked(steps.body))
    if not isinstance(steps, list | tuple):
        return steps
    return [
        x for step in steps for x in (step if isinstance(step, SendList) else [_unpacked(step)])
    ]
