"""Online learning as a recurrence: the parameters' beliefs and statistics are its state."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph.data.problem import Problem, missing, partly_missing
from factorgraph.engine import tree
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import (
    DataError,
    FactorGraphError,
    GraphError,
    ImpossibleEvidenceError,
    ScheduleError,
)
from factorgraph.families import scalar
from factorgraph.labels import dataset
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import Forward, Joint
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.messages.conjugate_responses import ByResponse
from factorgraph.results.beliefs import Axis, labelled
from factorgraph.schedules.chain.checkpoints import Checkpoint, leaving, widened
from factorgraph.schedules.recurrence import readings, sliced
from factorgraph.schedules.recurrence.base import Recurrence
from factorgraph.schedules.recurrence.program import FOREVER, Phase
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.schedules.variational.online.hypotheses import BranchingUpdates
from factorgraph.schedules.variational.online.series import is_exact, require_kept
from factorgraph.schedules.variational.online.soft import SoftUpdates
from factorgraph.schedules.variational.online.updates import Updates, deciders, formed
from factorgraph.template import Template
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.variational.online.schedules import Online

#: A reading beyond this would overflow once squared, perhaps only at a later step.
LARGEST = 1e150


class OnlineStep(sliced.SlicedProgram):
    """The `Updates` of an online schedule, with the running sum of their evidence."""

    def __init__(self, recurrence: "OnlineRecurrence", updates: Updates, problem: Problem) -> None:
        self.updates, grounding, template = updates, updates.grounding, problem.template
        total = Edge("total log evidence", Spec(), view=scalar("log_evidence"))
        tally = wire("add", np.add, [total, updates.evidence], total, bookkeeping=True)
        data, finite = set(), list[Any]([updates.evidence])
        unready = set(recurrence.how.divisible(problem)) - problem.partial
        for name in problem.observed:
            for slot in filter(grounding.is_real, grounding.slots(template.variables[name])):
                data.add((reading := updates.port_inputs.data(slot)).edge)
                finite.append(Derived(functools.partial(_refusal, name in unready), reading))
        phases, stops = [], [*(start for start, _ in updates.bodies[1:]), FOREVER]
        for (start, body), stop in zip(updates.bodies, stops, strict=True):
            decided = [write for send in body for write in send.writes if write.edge in data]
            phases.append(Phase(range(start, stop), [*body, tally], finite=[*finite, *decided]))
        refs = [
            *(r for f in template.all_factors for r in f.refs),
            *itertools.chain(*updates.asked),
        ]
        super().__init__(
            problem,
            phases,
            updates.port_inputs,
            updates.answers,
            recurrence.varying,
            total=total,
            evidence=updates.evidence,
            depth=2 + max([recurrence.lag, *(ref.delay for ref in refs)]),
            window=2,
            constants=updates.constants(problem, recurrence.how),
            needs_inputs=False,  # a step may decide its own, or pass over the factor that reads one
        )
        for name, _ in self.fixed:
            raise GraphError(
                f"Online learning reads each step's data once, so it cannot keep {name!r} for "
                "all of them. Make it a fg.Parameter, or declare it over='time'."
            )


class OnlineSnapshot(Snapshot[OnlineStep]):
    """The beliefs after a step of online learning. Those about parameters are the newest."""

    @property
    def exact(self) -> bool:  # type: ignore[override]
        """False if anything is approximated or forgotten."""
        recurrence: Any = self.stepper.recurrence
        return is_exact(self.stepper.program.updates, recurrence.how, self._copy_of)

    @property
    def hypotheses(self) -> "xr.Dataset":
        """Under `Hypotheses`, a Dataset of each one's log weight, state, opened states and age."""
        updates, problem = self.stepper.program.updates, self.problem
        if not isinstance(updates, BranchingUpdates):
            raise ScheduleError("Online() keeps one hypothesis. Use schedules.Hypotheses().")
        axis, paths = Axis("hypothesis", range(updates.how.keep.k)), self._copy_of(updates.paths)
        return dataset(
            {
                k: labelled(x, problem.batch, problem.axes, [axis])
                for k, x in paths._asdict().items()
            }
        )

    def joint_at(self, refs: Sequence[Ref], t: int) -> tuple[tuple[str, ...], Joint]:
        """Return the dimensions and plain arrays of a joint belief about hidden variables."""
        updates = self.stepper.program.updates
        for ref in refs:
            if (name := ref.variable.name) in updates.memories:
                raise ScheduleError(
                    f"Online learning keeps one belief about {name!r}, apart from all others. Read "
                    "it whole, from the beliefs that update() returned."
                )
            if len(refs) > 1 or not self._data(ref.variable, t - ref.delay):
                require_kept(updates.kept, name)
        return super().joint_at(refs, t)

    def _believes(self, variable: Variable) -> bool:
        return variable.name in self.stepper.program.updates.kept

    def _belief(self, refs: Sequence[Ref]) -> Any:
        updates, problem = self.stepper.program.updates, self.problem
        memory = updates.memories.get(refs[0].variable.name)
        if memory is None or len(refs) > 1 or refs[0] is not refs[0].variable:
            return super()._belief(refs)
        belief = updates.best(self._copy_of(memory.belief), len(problem.batch))
        return memory.parameter.belief(belief, problem.batch, problem.axes)

    def _copy_of(self, edge: Edge) -> Tree:
        return self.stepper.read(self.buffer.copy(), edge, self.newest)


@dataclass(frozen=True)
class OnlineRecurrence(Recurrence[OnlineStep]):
    """The recurrence of `Online` or `Hypotheses`.

    The real variables that the first update names, if only as None, are the ones with data. A
    node such as `Aim` fills in its input at each update, after that step's learning. A lag smooths
    the hidden variables, each step's factors counting as they did when the step was new.
    """

    how: "Online"

    snapshot = OnlineSnapshot

    def program(self, problem: Problem, t: int) -> OnlineStep:
        """Return the step, which schedules that differ only in their forgetting share."""
        template, usual = problem.template, formed(problem, self.how, problem.observed, ())
        variables = (v for v in template.variables.values() if v.kind != "random")
        hidden = [v for v in variables if not usual.complete(v.name)]
        asked = (*sliced.lagged(template, hidden, self.lag), *(self.about or ()))
        for node in {*template.all_factors} - {*template.factors} | _priors(template):
            read = {each.name for which in node.coefficients for each in which.parameters}
            for name in read & self.varying:
                raise ScheduleError(
                    f"{node} reads {name!r} once, so it takes no value for one step. Give it to "
                    "fg.stream, as parameters=."
                )
        updates = self.how.updates(problem, "prediction" if self.predicting else "stream", asked)
        key = (OnlineStep, updates, self.lag, self.varying)
        return template.bound(key, lambda: OnlineStep(self, updates, problem))

    def numbers(self, program: OnlineStep, problem: Problem) -> dict[Edge, Tree]:
        """Return the coefficients, the priors and the forgetting."""
        return program.load(problem) | program.updates.constants(problem, self.how)

    def first_state(
        self, program: OnlineStep, problem: Problem, numbers: Mapping[Edge, Tree]
    ) -> dict[Edge, Tree]:
        """Start from the priors."""
        return program.updates.initial(problem, numbers)

    def admitting(
        self,
        problem: Problem,
        values: Mapping[str, np.ndarray],
        named: Collection[str] | None,
        fresh: bool,
    ) -> Problem:
        """Keep the first step's form, but for partial readings: most streams never see one."""
        if named is not None:
            problem = self._formed(problem, named, ())
        if late := [name for name in values if name not in problem.observed]:
            raise DataError(
                f"{late[0]!r} is hidden in this stream. To give it data, name it in the first "
                "update, if only as None."
            )
        unready = (name for name in self.how.divisible(problem) if name not in problem.partial)
        new = [name for name in unready if name in values and partly_missing(values[name])]
        return replace(problem, partial=problem.partial.union(new)) if new else problem

    def ahead(self, problem: Problem | None) -> tuple[Self, Problem | None]:
        """Predict under the parameters' beliefs as they stand, with any leaves hidden."""
        found = replace(self, predicting=True)
        return found, problem and found._formed(problem, problem.observed, problem.partial)

    def take_over(
        self, stepper: Stepper[OnlineStep], last: Snapshot[OnlineStep], redo: bool
    ) -> int:
        """Also split beliefs by response, and widen the frontier, as the new form needs."""
        first = super().take_over(stepper, last, redo)
        old, new = last.stepper.program.updates, stepper.program.updates
        if self.about and old.carries(first - 1) != new.carries(first - 1):
            raise GraphError(
                f"The stream has not kept all of {list(self.about[0])}, which no factor reads. "
                "Open it with a longer lag."
            )
        theirs = functools.partial(last.stepper.read, last.before if redo else last.buffer)
        for a, b in zip(old.memories.values(), new.memories.values(), strict=True):
            if a.parameter.by_response != b.parameter.by_response:
                belief = ByResponse.of(theirs(a.belief, 0))
                places = [stepper.read(stepper.buffer, x, 0) for x in (b.belief, b.statistics)]
                tree.apply(np.copyto, places, [belief, belief.split(theirs(a.statistics, 0))])
        if first and isinstance(old, SoftUpdates) and isinstance(new, SoftUpdates):
            edges = leaving(old.chain, first - 1), leaving(new.chain, first - 1)
            _take_frontier(stepper, last, *edges, first - 1)
        return first

    def fault(self, stepper: Stepper[OnlineStep], t: int) -> FactorGraphError:
        """Tell data that are too large from impossible ones, and from those that lack a value."""
        return readings.at_time(_fault(stepper, t), t)

    def resumed(
        self,
        template: Template,
        parameters: Mapping[str, Any],
        compiled: bool | None,
        saved: Mapping[str, Any],
    ) -> Snapshot[OnlineStep] | None:
        """Also read format 1, which described the form by the names in the first update."""
        if "states" not in saved:
            return super().resumed(template, parameters, compiled, saved)
        problem = readings.first_problem(template, {}, saved["sizes"], parameters)
        problem.axes.coords.update(saved["coords"])
        problem.axes.expected = saved.get("expected", problem.axes.expected)
        problem = self._formed(problem, saved["named"], saved.get("partial", ()))
        stepper = Stepper(self, problem, saved["time"], compiled)
        return stepper.snapshot(saved["time"], self.restore(stepper, saved))

    def _formed(
        self, problem: Problem, given: Collection[str], partial: Collection[str]
    ) -> Problem:
        form = formed(
            problem, self.how, given, partial, self.predicting and self.how.predicts_leaves
        )
        observed = {name: x._replace(batch=problem.batch) for name, x in form.observed.items()}
        return replace(form, observed=observed)


def _priors(template: Template) -> set[Any]:
    return {f for f in template.factors if f.defines and f.defines.variable.kind == "random"}


def _refusal(must_be_whole: bool, reading: Array) -> Array:
    """Return infinity for a reading that is too large, or partial in a form that is not ready."""
    bad = (abs(reading) > LARGEST).any()
    if must_be_whole:
        bad = bad | (np.isnan(reading).any() & ~np.isnan(reading).all())
    return np.where(bad, np.inf, 0.0)


def _take_frontier(
    stepper: Stepper[OnlineStep],
    last: Snapshot[OnlineStep],
    theirs: tuple[Frontier, Edge],
    ours: tuple[Frontier, Edge],
    t: int,
) -> None:
    """Go on from a snapshot's step `t`. Readings that are now hidden become certain beliefs."""
    (old, source), (new, target), problem = theirs, ours, last.problem
    batch = problem.batch_shape

    def value(slot: Slot) -> np.ndarray:
        step = t - (slot.lag or 0)
        row = last.stepper.packing.at(last.buffer, last.stepper.program.rows[slot.name], step)
        reading = row[(*[slice(None)] * len(batch), *slot.member)]
        if step < 0:  # nothing will read this slot
            return np.zeros_like(reading)
        if missing(reading).any():
            raise DataError(
                f"A prediction needs {slot.name!r} at time {step}, which is missing. Online "
                "learning keeps no belief about such a gap."
            )
        return reading

    if new != Frontier():
        message = (
            Forward(None, None) if old == Frontier() else last.stepper.read(last.buffer, source, t)
        )
        message = widened(Checkpoint(t, old, message, np.zeros(batch), 0), new, len(batch), value)
        tree.apply(np.copyto, stepper.read(stepper.buffer, target, t), message)


def _fault(stepper: Stepper[OnlineStep], t: int) -> DataError:
    problem, template, slots = stepper.problem, stepper.problem.template, stepper.slots
    for name, row in slots[t % len(slots)].items():
        if (abs(row) > LARGEST).any():
            return DataError(
                f"The data for {name!r} are infinite or beyond {LARGEST:g}. Rescale them."
            )
    if (stepper.read(stepper.buffer, stepper.program.updates.evidence, t) == -np.inf).any():
        return ImpossibleEvidenceError("The data have probability zero given what came before.")
    deciding = deciders(template)
    for factor in (*template.factors, *deciding):
        for ref in factor.refs if all(r.delay <= t for r in factor.refs) else ():
            name = ref.variable.name
            needed = factor in deciding or ref.variable.kind == "input"
            chosen = any(ref.variable is node.defines for node in deciding) and not ref.delay
            known = needed and not chosen and problem.complete(name)
            if known and missing(slots[(t - ref.delay) % len(slots)][name]).any():
                return DataError(
                    f"{factor} needs a value for {ref}. Give it in update() or observe()."
                )
    return DataError(
        "The step cannot be weighed: its data overflow, or lack a value that it needs."
    )
