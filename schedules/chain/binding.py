"""A chain bound to a form of problem: its slices in loops, and the checks on a finished run."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.data.unread import unread
from factorgraph.engine.program import Edge, Program, Send, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import (
    DataError,
    FactorGraphError,
    ImproperError,
    ScheduleError,
    impossible,
)
from factorgraph.families import scalar
from factorgraph.layout.flat.linear import true_evidence
from factorgraph.layout.sliced.answers import Answer, Arrangement
from factorgraph.layout.sliced.cliques import SliceClique
from factorgraph.layout.sliced.grounding import Grounding
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.sliced.slices import COMPONENT, Query, Slice, Slicer
from factorgraph.layout.sliced.store import Store
from factorgraph.layout.sliced.timeline import Timeline, needed
from factorgraph.messages.point_masses import OUTWEIGHED
from factorgraph.schedules.base import Binding
from factorgraph.schedules.chain.rerun import Rerunner
from factorgraph.schedules.chain.sends import backward, plates
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.chain.sends.work import Context, part
from factorgraph.schedules.collapse import Collapse
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    from factorgraph.schedules.chain.refinement import Refinement


class RoundOffError(ImproperError):
    """A reading sees a flat direction too faintly for a pass that goes step by step."""


class ChainBinding(Binding):
    """What every pass along a chain starts from. Subclasses call `plan`, then `assemble`."""

    #: The further passes of a smoother over counts or heavy tails, if any.
    refinement: "Refinement | None" = None
    #: Whether the pass takes up a series at the timeline's pivot; see `continuation`.
    resumes = False

    def __init__(self, problem: Problem, timeline: Timeline, in_step: bool = True) -> None:
        self.timeline = timeline
        #: The sizes of the program's own dimensions.
        self.sizes: dict[str, int] = {}
        self.grounding = grounding = Grounding(problem, timeline.shape, timeline.length)
        self.port_inputs = PortInputs(grounding)
        self.shared = grounding.batch if in_step and _shares_covariances(grounding) else ()
        self.arrangement = Arrangement(grounding, self.shared)
        self.evidence = Edge(
            "log evidence", Spec(), self.arrangement.dims(True), view=scalar("log_evidence")
        )
        self.unresolved = Edge(
            "flat directions",
            Spec((), int),
            self.arrangement.dims(False),
            fill=0,
            view=scalar("count"),
        )

    def plan(
        self, collapse: Collapse, queries: Sequence[Query], history: int | None, **options: Any
    ) -> None:
        """Cut the series into phases. See `Store` for `history`, `Context` for `options`."""
        self.phases = Slicer(self.grounding, collapse, queries).phases()
        self.timeline.require_steady([phase.steps for phase in self.phases])
        store = Store(self.grounding, self.phases, self.shared, history)
        self.context = Context(self.port_inputs, store, collapse, **options)
        store.by_max = self.context.by_max
        self.cliques = [clique for phase in self.phases for clique in phase.cliques]
        self.flat = any(clique.flat for clique in self.cliques)
        self.exact = all(i.exact for i in self.cliques) and not any(p.merged for p in self.phases)

    def mark_flat(self, answers: Iterable[Answer]) -> None:
        """Note which of some answers can be flat, in any slice of the planned chain."""
        flat = {slot.name for clique in self.cliques if clique.flat for slot in clique.slots}
        for answer in answers:
            answer.flat = any(ref.variable.name in flat for ref in answer.refs)

    def count_votes(self) -> None:
        """Let the planned filter's later readings outvote its outliers; see `messages.votes`."""
        last = self.phases[-1]
        if (
            self.resumes
            or last.carried is None
            or not last.after.reals
            or self.grounding.along != TIME
        ):
            return
        found = plates.moves(last.carried, last.after.reals)
        voters = [plates.members(x) for kind, x in found if kind == "tilt" and x.factor.has.misfit]
        if voters:
            from factorgraph.messages.votes import Votes

            n = sum(len(x) * x[0].factor.ports[x[0].factor.child or ""].size for x in voters)
            self.context.voters = voters
            self.context.store.votes = Votes(*[Spec((n,))] * len(Votes._fields))

    def forward(self, phase: Slice, answering: bool = False) -> ForwardWork:
        """Return a slice's forward pass, which counts the flat directions that it leaves.

        `answering` says that it answers the queries too, as a filter does.
        """
        work = ForwardWork(self.context, phase)
        if answering:
            backward.add_scopes(work)
            work.finish(self.evidence.at(), queried=functools.partial(backward.queried, phase))
        else:
            work.finish(self.evidence.at())
        for clique, update in work.updates.items():
            if clique.flat:
                rule = functools.partial(_unresolved, clique.flats)
                counts = [part(update, "resolved"), *work.resolved[clique]]
                work.sends.append(
                    wire("count", rule, counts, self.unresolved, add=True, bookkeeping=True)
                )
        if answering:
            backward.filtered(work)
        return work

    def forward_passes(
        self, work: Callable[[Slice], ForwardWork], smoother: backward.Smoother | None
    ) -> list[Step]:
        """Return the forward pass, and any further ones by which a smoother refines it."""
        carried = self.phases[-1].carried
        if smoother is None or (carried and not refines(carried, self.context.collapse)):
            self.count_votes()
        reweighs = any(factor.has.reweighted for factor in self.grounding.template.factors)
        if smoother and reweighs and not self.context.voters:
            from factorgraph.schedules.chain.refinement import Refinement

            self.refinement = Refinement(self) or None
        if smoother and self.refinement:
            return self.refinement.passes(work, smoother)
        return self.sweep(lambda phase: work(phase).sends)

    def sweep(self, sends: Callable[[Slice], Sequence[Send]], reverse: bool = False) -> list[Step]:
        """Return a loop for each phase, in order of time or against it."""
        bodies = [(phase, needed(sends(phase))) for phase in self.phases[:: -1 if reverse else 1]]
        return [
            self.timeline.scan(phase.steps, body, reverse, self.shared)
            for phase, body in bodies
            if body
        ]

    def smoothing(self, smoother: backward.Smoother) -> list[Step]:
        """Return the backward pass, which starts from whatever crosses the last step."""
        sends = functools.partial(backward.smoothed, self.context, smoother=smoother)
        return self.turn(self.context) + self.sweep(sends, reverse=True)

    def turn(self, context: Context) -> list[Step]:
        """Return any step that it takes to turn around at the end of the series."""
        last = self.phases[-1]
        return [self.at_end(backward.start(context, last))] if last.after.slots else []

    def at_end(self, send: Send) -> Step:
        """Return a loop that makes one send at the last step."""
        length = self.timeline.length
        return self.timeline.scan(range(length - 1, length), [send], shared=self.shared)

    def assemble(self, steps: Sequence[Step], threaded: bool = False) -> None:
        """Make the program, running the members of a batch in turn unless they move in step.

        `threaded` says that the members may be shared out among threads; see `Runner`.
        """
        batch = self.grounding.batch
        program = Program(steps if self.shared else scanned(batch, steps))
        self.runner = Runner(program, batch[0] if batch and threaded else None)

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds a problem's data and numbers."""
        sizes = {self.grounding.along: 1, **self.sizes, **problem.axes.sizes}
        return self.runner.workspace(sizes, self.port_inputs.load(problem))

    def rerunner(self) -> Callable[[Problem, bool | None], Workspace]:
        """Return a `run` that keeps a small workspace, as it takes longer to make than to fill."""
        return Rerunner(self, self.port_inputs)

    def step_evidence(self, problem: Problem, workspace: Workspace) -> tuple[Array, Array]:
        """Return the log evidence by (batch, step) and in total, or raise if there is none."""
        along, batch = self.grounding.along, self.grounding.batch
        steps = self.arrangement.arranged(
            workspace.arrays[self.evidence], self.evidence.dims, (), (*batch, along)
        )
        summed = tuple(range(len(problem.batch), steps.ndim))
        total = np.add.reduce(steps, summed)
        if (abs(total).max() if problem.batch else abs(total)) < OUTWEIGHED / 2:
            return steps, total
        if not np.isfinite(total).all():
            self._refuse(problem, steps)
        steps = true_evidence(problem, steps)
        return steps, np.add.reduce(steps, summed)

    def improper(self, problem: Problem, workspace: Workspace) -> bool:
        """Tell whether a run left a flat direction that makes the evidence infinite."""
        left = workspace[self.unresolved].sum() if self.flat else 0
        return bool(left) and left > sum(
            _count_unread_gaps(problem, variable)
            for variable in self.grounding.hidden
            if variable.kind == "real" and problem.template.refs[variable.name]
        )

    def refusal(self, evidence: Array, where: str, data: Mapping[str, Array]) -> FactorGraphError:
        """Return the error for a step that did not come out finite, given its evidence and data."""
        if (evidence == -np.inf).any():
            seen = _shown(self.grounding.template, data)
            cause = f"{seen} has probability zero given what came before"
            return impossible(f"The evidence{where}", cause)
        names = ", ".join([v.name for v in self.grounding.hidden if v.kind == "real"][:8])
        if (evidence == np.inf).any():
            return RoundOffError(
                f"The flat prior on {names} cannot be carried on{where}: round-off hides whether "
                "a reading sees one of its directions. Give the first step a prior."
            )
        return DataError(
            f"The beliefs about {names} overflow{where}. An unstable direction that no reading "
            "corrects grows without bound: observe it, shorten the series or rescale the data."
        )

    def _refuse(self, problem: Problem, steps: Array) -> None:
        bad = np.argwhere(~np.isfinite(steps))
        index = bad[0] if len(bad) else np.unravel_index(np.argmin(steps), steps.shape)
        place = dict(
            zip((*self.grounding.batch, self.grounding.along), map(int, index), strict=True)
        )
        labels = [
            problem.axes.label(dim, i) for dim, i in place.items() if dim in problem.axes.sizes
        ]
        where = f" at {', '.join(labels)}" if labels else ""
        data = {}
        for name, values in problem.values.items():
            dims = problem.dims_of(name)
            data[name] = np.asarray(values[tuple(place.get(dim, slice(None)) for dim in dims)])
        raise self.refusal(steps[tuple(index)], where, data)


class InnerPass(ChainBinding):
    """A chain pass whose sends become part of a larger program."""

    def result(self, problem: Problem, workspace: Workspace) -> Any:
        """Refuse: the pass means something only within that program."""
        raise ScheduleError("This pass is run by the schedule or the stream that it is part of.")


def refines(clique: SliceClique, collapse: Collapse) -> bool:
    """Tell whether a clique's modes mean the same in every pass, so that it can be refined."""
    return not any(collapse.early or mode.name == COMPONENT for mode in clique.modes)


def _unresolved(introduced: int, *resolved: Array) -> Array:
    return introduced - np.max(sum(resolved))


def _count_unread_gaps(problem: Problem, variable: Variable) -> int:
    """Return how many entries that no factor reads have no data, over the whole batch."""
    sizes, name = problem.axes.sizes, variable.name
    gaps, own = unread(problem.template, variable, sizes), tuple[str, ...]()
    if name in problem.values:
        gaps, own = gaps & missing(problem.values[name]), problem.observed[name].batch
    return int(gaps.sum()) * math.prod(sizes[dim] for dim in problem.batch if dim not in own)


def _shown(template: Template, data: Mapping[str, Array]) -> str:
    found = []
    for name, value in data.items():
        variable = template.variables[name]
        if variable.kind != "input" and not missing(value).all():
            shown = (
                variable.labels[int(value)]
                if variable.kind == "discrete" and not value.ndim
                else value.tolist()
            )
            found.append(f"{name} = {shown!r}" if value.size <= 8 else name)
    return ", ".join(found[:12]) or "every state of the graph"


def _shares_covariances(grounding: Grounding) -> bool:
    """Tell whether every member of the batch has the same covariances, whatever its data."""
    template, batch = grounding.template, set(grounding.batch)

    def varies(name: str) -> bool:
        own = grounding.observed[name].batch if name in grounding.observed else ()
        return bool(batch & {*own, *template.variables[name].over})

    for name, variable in template.variables.items():
        gaps = grounding.observed[name].gaps if name in grounding.observed else "none"
        if variable.kind == "discrete" and (name not in grounding.known or varies(name)):
            return False
        if gaps == "any" or (gaps == "shared" and batch & set(variable.over)):
            return False
    uniform = not any(batch & set(which.values.dims) for _, which in template.labelled)
    factors = {each.factor for each in grounding.instances if each.reals}
    scheduling = {ref.variable.name for factor in factors for ref in factor.scheduling}
    own_gains = any(map(varies, scheduling & set(grounding.observed)))
    return uniform and not own_gains and all(factor.linear for factor in factors)
