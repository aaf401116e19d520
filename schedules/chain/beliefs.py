"""Filtering and smoothing: the passes that give beliefs, and the posterior that they return."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError
from factorgraph.factor import Factor
from factorgraph.labels import dataset
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.answers import MANY_REALS, Answer
from factorgraph.layout.sliced.slices import Slice
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.messages.mixture import Loss
from factorgraph.results.beliefs import Belief, GaussianBelief
from factorgraph.results.posterior import PerProblem, Posterior, companions, infinite_evidence
from factorgraph.results.stepwise import StepwisePosterior
from factorgraph.schedules.base import Rerun
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.ending import Ending
from factorgraph.schedules.chain.sends import backward
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.chain.sends.lines import KeptLines
from factorgraph.schedules.chain.sends.work import part
from factorgraph.schedules.collapse import Collapse
from factorgraph.skeleton import Skeleton, shared
from factorgraph.variables import TIME, Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.results.forecast import Window
    from factorgraph.stepping.cursor import Cursor


@dataclass(frozen=True)
class Pass:
    """How to compute beliefs. Without a `smoother` the pass only filters."""

    collapse: Collapse
    smoother: backward.Smoother | None

    def bind(
        self,
        problem: Problem,
        about: Sequence[Sequence[Ref]] | None = None,
        losses: bool = False,
        drawing: bool = False,
    ) -> "BeliefBinding":
        """Bind the pass, to find the joint beliefs `about` some references.

        By default those are the variables without data. `losses` records each collapse's loss, and
        with `drawing` the means are draws, made from the binding's edges of `noise`.
        """
        problem.require_inputs()
        refs = [ref for group in about or () for ref in group]
        key = (self, str(about), losses, drawing)
        bind = functools.partial(BeliefBinding, problem, self, about, losses, drawing)
        return timeline.bound(problem, key, self.collapse.settling, refs, bind)


class BeliefBinding(ChainBinding):
    """A forward pass and, for a smoother, a backward one."""

    def __init__(
        self,
        problem: Problem,
        how: Pass,
        about: Sequence[Sequence[Ref]] | None,
        losses: bool,
        drawing: bool,
        line: Timeline,
        in_step: bool = True,
    ) -> None:
        super().__init__(problem, line, in_step)
        grounding, self.how = self.grounding, how
        # A plate has no order, so a belief given only "earlier" members would mean nothing.
        smoother = how.smoother or (None if grounding.along == TIME or line.length == 1 else "ep")
        if about is None:
            about = [[v] for v in grounding.hidden if v.name not in problem.observed]
        self.answers = {
            ", ".join(map(str, refs)): Answer(self.arrangement, refs, self.resumes or not smoother)
            for refs in about
        }
        self.noise: dict[Hashable, Edge] = {}
        queries = [query for answer in self.answers.values() for query in answer.queries]
        self.plan(how.collapse, queries, None if smoother else 2)
        self.context.lines = KeptLines(grounding.along) if smoother else None
        # Shifting the factors keeps exact relations to round-off, but would move a fitted line.
        if drawing and self.exact:
            self.context.noise = lambda each: self._noise(each, _child_size(each.factor))
        elif drawing:
            self.context.draws = lambda size: self._noise(len(self.noise), size)
        self.mark_flat(self.answers.values())
        self.losses = None
        if losses:
            self.losses = Edge(
                "losses", Loss(Spec(), Spec()), self.arrangement.dims(True), fill=0.0
            )
        steps = self.forward_passes(
            functools.partial(self._forward, answering=not smoother), smoother
        )
        timed, last = grounding.along == TIME and not drawing, self.phases[-1].after
        whole = [(query.reals, query.discretes) for query in queries] == [(last.reals, ())]
        plain = timed and whole and not (grounding.batch or last.discretes)
        self._in_place = bool(smoother and plain and last.size >= MANY_REALS)
        self.ending = Ending(self, self._in_place) if timed else None
        steps += self.ending.steps if self.ending else []
        if smoother:
            steps += self.smoothing(smoother)
        self.assemble(steps, threaded=True)

    def run(self, problem: Problem, compiled: bool | None = None) -> Workspace:
        """Return the finished workspace. Where it can, each covariance takes the place of a root.

        That halves the memory. A step's root is last read for the belief about that step.
        """
        workspace = self.load(problem)
        if self._in_place:
            (answer,) = self.answers.values()
            beliefs = workspace.arrays[answer.edges[answer.queries[0]]]
            roots = workspace.arrays[self.context.store.forward(self.phases[-1].after).edge][1]
            beliefs[1] = roots if roots.shape == beliefs[1].shape else beliefs[1]
            beliefs[2:] = [np.zeros(free.shape) for free in beliefs[2:]]
        if isinstance(problem.template, Skeleton):
            self.runner.serve(problem.template.graphs)
        self.runner.run(workspace, compiled)
        return workspace

    def result(self, problem: Problem, workspace: Workspace) -> "ChainPosterior":
        """Return the posterior."""
        return ChainPosterior(problem, self, workspace)

    def belief_so_far(
        self, cursor: "Cursor", variable: Variable, position: Mapping[str, int], rerun: Rerun
    ) -> Belief | None:
        """Return the belief at one step, given the data whose messages have reached it."""
        from factorgraph.schedules.chain.stepping import belief_so_far

        if cursor.problem.settled(variable.name):
            return None
        return belief_so_far(self, cursor, variable, position, rerun)

    def _forward(self, phase: Slice, answering: bool) -> ForwardWork:
        work = self.forward(phase, answering)
        if self.losses and work.collapsed:
            args = [part(work.collapsed, "loss")]
            work.sends.append(wire("record", lambda x: x, args, self.losses, bookkeeping=True))
        return work

    def _noise(self, owner: Hashable, size: int) -> Edge:
        edge = Edge(f"noise of {owner}", Spec((size,)), self.arrangement.dims(True))
        return self.noise.setdefault(owner, edge)


def _child_size(factor: Factor) -> int:
    return factor.ports[factor.child or ""].size or 1


class ChainPosterior(StepwisePosterior):
    """The beliefs from `Filter` or `ForwardBackward`.

    Variables without data are found in the run itself. Anything else, such as a joint belief, is
    found on first access by running the chain again.
    """

    def __init__(self, problem: Problem, binding: BeliefBinding, workspace: Workspace) -> None:
        evidence, along = binding.step_evidence(problem, workspace), binding.grounding.along
        found = {name: each.belief(problem, workspace) for name, each in binding.answers.items()}
        super().__init__(problem, binding.exact, found, (*binding.grounding.batch, along), evidence)
        self._how, self._improper = binding.how, binding.improper(problem, workspace)
        self._refined = bool(binding.refinement)
        if binding.refinement:
            self.converged = binding.refinement.converged(workspace)
        self._last = binding.ending.read(problem, workspace) if binding.ending else None
        self._flat = [name for name, x in found.items() if x.improper] if binding.flat else []
        for name, belief in found.items():
            if self._flat:
                belief.companions = companions(self._flat)
            if isinstance(belief, GaussianBelief) and belief.overflows(along):
                raise DataError(
                    f"The belief about {name!r} overflows. An unstable direction that no reading "
                    "corrects grows without bound: observe it, shorten the series or rescale."
                )

    def rerun(self, binding: BeliefBinding, problem: Problem) -> "ChainPosterior":
        """Run the chain for another question, with any edits."""
        again = binding.result(problem, self._run(binding, problem))
        again.edits, again.exact = self.edits, again.exact and self.edits is None
        return again

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of the data: a float, or a DataArray over a batch."""
        if self._improper:
            raise infinite_evidence(self._flat)
        return self._over_batch(self._total, "log_evidence")

    @functools.cached_property
    def collapse(self) -> "xr.Dataset":
        """What each step's collapse gave up: the probability `dropped`, and the nats `merged` away.

        See `factorgraph.messages.mixture.Loss`. Both are zero where nothing collapses.
        """
        binding = self._how.bind(self.problem, [], losses=True)
        edge, dims = binding.losses, self._dims
        found: Mapping[str, Array] = dict.fromkeys(Loss._fields, np.zeros_like(self._steps))
        if edge in binding.program.written:
            workspace = self._run(binding, self.problem)
            arranged = binding.arrangement.arranged
            found = {
                k: arranged([v], edge.dims, (), dims) for k, v in workspace[edge]._asdict().items()
            }
        return dataset({name: self._by_step(values, name) for name, values in found.items()})

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw whole paths given all the data; see `factorgraph.sample`."""
        from factorgraph.schedules.chain.sampling import posterior_samples

        self.require_unedited("Sampling")
        return posterior_samples(self.problem, self._how.collapse, n, seed)

    def forecast(
        self, steps: int, data: Any = None, parameters: Mapping[str, Any] | None = None
    ) -> Posterior:
        """Return the beliefs about the next steps, from the last message; see `Posterior`."""
        from factorgraph.results.forecast import forecast

        return forecast(self, self._extended, steps, data, parameters, self._continued)

    def _extended(self, longer: Problem) -> Posterior:
        from factorgraph.results.forecast import reads_ahead

        repeatable = self.schedule is not None and self.edits is None
        if repeatable and reads_ahead(longer, self.problem.axes.sizes[TIME]):
            return super()._extended(longer)
        how = self._how if self._refined else Pass(self._how.collapse, None)
        return self.rerun(how.bind(longer), longer)

    def _continued(self, window: "Window") -> Posterior | None:
        from factorgraph.schedules.chain.continuation import continued

        if self._last is None or self.edits is not None or self._improper:
            return None
        return continued(self.problem, self._how, self._last, window)

    def _recording(self, problem: Problem, refs: Sequence[Ref]) -> Posterior:
        if self.edits is not None:
            return self.rerun(self._how.bind(problem, [refs]), problem)
        binding = self._how.bind(twin := shared(problem), [refs])
        return binding.result(problem, binding.run(twin, problem.compiled))

    def _run(self, binding: BeliefBinding, problem: Problem) -> Workspace:
        if self.edits is not None:
            return self.edits(binding, problem)
        return binding.run(problem, problem.compiled)
