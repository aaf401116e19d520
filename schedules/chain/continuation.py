"""Taking up a chain where a run ended, for a forecast.

The pass runs on a short series that stands for the long one: its first steps, which factors may be
pinned to, its last few, which lags may read, and the steps to come. Only those last are visited.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send, Step
from factorgraph.engine.tree import Array
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.grounding import Shape, Slot
from factorgraph.layout.sliced.messages import Forward
from factorgraph.layout.sliced.slices import COMPONENT, Slice
from factorgraph.layout.sliced.timeline import CannotStretchError, Timeline
from factorgraph.messages.discrete import align
from factorgraph.results.forecast import Window, reads_ahead
from factorgraph.results.posterior import PerProblem, Posterior
from factorgraph.schedules.chain.beliefs import BeliefBinding, ChainPosterior, Pass
from factorgraph.schedules.chain.checkpoints import Checkpoint, leaving, widened
from factorgraph.schedules.chain.ending import LastMessage
from factorgraph.skeleton import Skeleton, shared
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr

About = Sequence[Sequence[Ref]] | None


def continued(past: Problem, how: Pass, last: LastMessage, window: Window) -> Posterior | None:
    """Return a posterior whose last steps follow a run's; None if the series is too short."""
    head, _ = timeline.ends([ref for refs in past.template.refs.values() for ref in refs])
    length, pivot = past.axes.sizes[TIME], 2 * head + how.collapse.settling + 1
    if length < pivot:
        return None
    problem = window(np.array([*range(head), *range(length - pivot + head, length)]))
    how = how if reads_ahead(problem, pivot) else Pass(how.collapse, None)
    return _Resumption(past, last, how, head, pivot).solve(problem, None)


class _Resumption(NamedTuple):
    """The end of a run, and the pass that takes it up at step `pivot`. Lags reach `head` back."""

    past: Problem
    last: LastMessage
    how: Pass
    head: int
    pivot: int

    def solve(self, problem: Problem, about: About) -> Posterior:
        past, last, how, head, pivot = self
        if any(ref.step is not None or ref.delay > head for refs in about or () for ref in refs):
            raise ScheduleError("The belief reaches back into the series.")
        problem.require_inputs()
        twin = shared(problem)
        line = Timeline(Shape.of(twin), pivot + 2, pivot)
        key = (Continuation, how, str(about), problem.form, line, last.shared)
        binding = twin.template.bound(key, lambda: _bound(twin, how, about, line, last.shared))
        if binding is None:
            raise ScheduleError("The slices never settle.")
        workspace = binding.started(twin, binding.message(past, last, problem))
        if last.compiled:
            binding.runner.expect_many_runs()
        if isinstance(twin.template, Skeleton):
            binding.runner.serve(twin.template.graphs)
        binding.runner.run(workspace, problem.compiled)
        return ContinuedPosterior(problem, binding, workspace, self)


def _bound(problem: Problem, how: Pass, about: About, line: Timeline, in_step: bool) -> Any:
    try:
        return Continuation(problem, how, about, False, False, line, in_step)
    except CannotStretchError:
        return None


class Continuation(BeliefBinding):
    """The passes over the steps from the pivot on, given the message that arrives there."""

    resumes = True

    def sweep(self, sends: Callable[[Slice], Sequence[Send]], reverse: bool = False) -> list[Step]:
        """Return the loops from the pivot on, after one that puts the arriving message in place."""
        line, pivot, loops = self.timeline, self.timeline.pivot or 0, list[Step]()
        for phase in self.phases[:: -1 if reverse else 1]:
            if (steps := range(max(phase.steps.start, pivot), phase.steps.stop)) and (
                body := timeline.needed(sends(phase))
            ):
                loops.append(line.scan(steps, body, reverse, self.shared))
        if reverse:
            return loops
        self.frontier, edge = leaving(self, pivot - 1)
        self.start = Edge("start", edge.like, self.grounding.batch)
        send = Send("take up", lambda x: x, [self.start], edge, bookkeeping=True)
        return [line.scan(range(pivot - 1, pivot), [send], shared=self.shared), *loops]

    def message(self, past: Problem, last: LastMessage, problem: Problem) -> Forward:
        """Return the message that left a run on `past`, over this pass's frontier and batch."""
        old, new, batch = last.frontier, self.frontier, self.grounding.batch
        pairs = zip(
            (old.discretes, old.reals, old.modes),
            (new.discretes, new.reals, new.modes),
            strict=True,
        )
        if (
            old.flat > new.flat
            or any(set(a) - set(b) for a, b in pairs)
            or set(last.batch) - set(batch)
        ):
            raise ScheduleError("The last message does not fit the steps to come.")
        message = tree.rebuild(last.like, [align(x, last.batch, batch) for x in last.arrays])
        if old == new:
            return message
        zeros = np.zeros(problem.axes.shape(batch))
        value = functools.partial(self._known, past)
        return widened(Checkpoint(0, old, message, zeros, zeros), new, len(batch), value)

    def started(self, problem: Problem, message: Forward) -> Workspace:
        """Return a workspace that is ready to run from a message."""
        workspace = self.load(problem)
        for edge in (self.evidence, *(e for x in self.answers.values() for e in x.edges.values())):
            for array in workspace.arrays[edge]:
                array.fill(0)  # for the steps that are not visited
        found = tree.leaves(message, self.start.like)
        for array, given in zip(workspace.arrays.get(self.start, ()), found, strict=True):
            # Of a covariance that the batch shares, one copy is taken.
            array[...] = given[tuple(map(slice, array.shape))] if np.ndim(given) else given
        return workspace

    def _known(self, past: Problem, slot: Slot) -> Array:
        """Return the data of a slot that the past's message lacks, with the batch leading."""
        if slot.name == COMPONENT or not past.complete(slot.name):
            raise ScheduleError(f"The last message lacks {slot}.")
        variable = past.template.variables[slot.name]
        at = dict(zip(self.grounding.spelled(variable), slot.member, strict=True))
        at[TIME] = -1 - (slot.lag or 0) if slot.pin is None else slot.pin
        dims = past.dims_of(slot.name)
        array = np.asarray(past.values[slot.name][tuple(at.get(d, slice(None)) for d in dims)])
        return align(array, tuple(d for d in dims if d not in at), self.grounding.batch)


class ContinuedPosterior(ChainPosterior):
    """The beliefs from a `Continuation`. Those about the steps before its pivot mean nothing."""

    def __init__(
        self,
        problem: Problem,
        binding: Continuation,
        workspace: Workspace,
        start: _Resumption,
    ) -> None:
        super().__init__(problem, binding, workspace)
        self._start = start
        self._balanced = not (binding.flat and workspace[binding.unresolved].any())

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of the data from the pivot on, given the earlier."""
        if not self._balanced:
            raise ScheduleError("Flat directions are counted over the whole series.")
        return super().log_evidence

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw the steps from the pivot on, or raise if that takes the whole series."""
        from factorgraph.schedules.chain.futures import futures

        if self._start.last.frontier.modes:
            raise ScheduleError("The last message is a mixture.")
        return futures(self, self._start.pivot, n, seed)

    def _recording(self, problem: Problem, refs: Sequence[Ref]) -> Posterior:
        return self._start.solve(problem, [refs])
