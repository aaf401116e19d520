"""Filtering, fixed-lag smoothing and prediction along a chain, one step at a time."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.data.unread import unread
from factorgraph.engine import tree
from factorgraph.engine.tree import Array
from factorgraph.errors import FactorGraphError, GraphError, ImproperError
from factorgraph.indexes.axes import untimed
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.schedules.chain.checkpoints import Checkpoint, leaving, widened
from factorgraph.schedules.chain.sends.backward import Smoother
from factorgraph.schedules.chain.step import ChainStep
from factorgraph.schedules.collapse import Collapse
from factorgraph.schedules.recurrence import readings, sliced
from factorgraph.schedules.recurrence.base import Recurrence
from factorgraph.schedules.recurrence.snapshot import Snapshot, belief_of
from factorgraph.schedules.recurrence.stepper import RecentData, Stepper
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable

#: A discrete sensor with up to this many states is ready for gaps from the start.
FEW_STATES = 64


class ChainSnapshot(Snapshot[ChainStep]):
    """A chain's beliefs, whose evidence is infinite while a flat direction is left."""

    @property
    def converged(self) -> bool:  # type: ignore[override]
        """False if the further passes over a window of counts ended before they settled."""
        passes = self.stepper.program.refinement
        return not passes or bool(self.stepper.read(self.buffer, passes.settled, 0).all())

    @property
    def log_evidence(self) -> Any:
        """The log probability of all the data so far: a float, or a DataArray over a batch."""
        stepper, chain, t = self.stepper, self.stepper.program.chain, self.newest
        left = chain.flat and stepper.read(self.buffer, chain.unresolved, t).sum()
        if left and left > self._count_gaps_not_yet_read():
            variables, axes = self.problem.template.variables, self.problem.axes
            asked = {name: [variables[name]] for name in stepper.program.readouts}
            names = [
                k for k, x in asked.items() if belief_of(x, *self.joint_at(x, t), axes).improper
            ]
            raise ImproperError(
                f"The evidence is infinite: nothing pins down {', '.join(names) or 'a variable'} "
                "yet along some direction of its flat prior. Give it a prior or more data."
            )
        return super().log_evidence

    def _count_gaps_not_yet_read(self) -> int:
        """Return how many missing entries only the factors of later steps will read."""
        grounding, problem, count = self.stepper.program.chain.grounding, self.problem, 0
        length = min(self.newest + 1, 2 * grounding.length)  # by then, all steps are alike
        members = math.prod(problem.batch_shape)
        for variable in (v for v in grounding.hidden if v.kind == "real"):
            now, later = (
                unread(problem.template, variable, {**problem.axes.sizes, TIME: n})
                for n in (length, length + grounding.length)
            )
            if TIME in variable.over:
                now, later = (np.moveaxis(x, variable.over.index(TIME), 0) for x in (now, later))
            else:
                now, later = now[None], later[None]
            for age, waiting in enumerate((now & ~later[: len(now)])[::-1]):
                if (components := waiting.reshape(-1, variable.size).all(0)).any():
                    row = self.row(variable, self.newest - age)
                    gaps = components if row is None else components & missing(row[1])
                    count += int(gaps.sum()) * members * waiting.size // gaps.size
        return count


@dataclass(frozen=True)
class ChainRecurrence(Recurrence[ChainStep]):
    """The state is a `Checkpoint` from before the window, and the data since."""

    collapse: Collapse
    smoother: Smoother

    snapshot = ChainSnapshot
    stored = ("collapse", "smoother")

    def program(self, problem: Problem, t: int) -> ChainStep:
        """Return the forward pass and, with a lag, the backward pass over the window."""
        about, template = self.about, problem.template
        if about is None and self.predicting:
            unknown = (v for n, v in template.variables.items() if not problem.complete(n))
            predicted = template.outputs.keys() - problem.observed
            about = tuple((v,) for v in unknown if v.name not in template.skippable - predicted)
        options = self.collapse, self.smoother, self.lag, self.varying, about
        bind = functools.partial(ChainStep, problem, *options)
        return sliced.bound(
            problem, self.key(problem), about or (), self.collapse.settling, t, bind
        )

    def admitting(
        self,
        problem: Problem,
        values: Mapping[str, np.ndarray],
        named: Collection[str] | None,
        fresh: bool,
    ) -> Problem:
        """Count what the first step gives whole as known, until a fresh step leaves a gap in it."""
        template, variables = problem.template, problem.template.variables
        given = [name for name, array in values.items() if not missing(array).all()]
        if named is not None:
            whole = [name for name in given if not missing(values[name]).any()]
            known = [name for name in whole if not _sensor(template, variables[name], whole)]
            problem = readings.with_known(problem, known)
        given += template.split - problem.observed.keys()
        gaps = [name for name in given if name not in problem.observed]
        for name in problem.observed if fresh else ():
            moving = problem.complete(name) and TIME in variables[name].over
            if moving and (name not in values or missing(values[name]).any()):
                gaps.append(name)
        return readings.with_gaps(problem, gaps, given)

    def ahead(self, problem: Problem | None) -> tuple[Self, Problem | None]:
        """Predict with no window, and with a belief about every variable that has had data."""
        gappy = problem and readings.with_gaps(problem, problem.observed)
        if gappy is not None:  # a factor that skips gaps predicts only what has no data at all
            predicted = gappy.template.outputs.keys() - gappy.template.split
            kept = {k: x for k, x in gappy.observed.items() if k not in predicted}
            gappy = replace(gappy, observed=kept)
        return replace(self, lag=0, predicting=True), gappy

    def take_over(self, stepper: Stepper[ChainStep], last: Snapshot[ChainStep], redo: bool) -> int:
        """Start from the checkpoint before the window, whose steps are then run again."""
        checkpoint = _checkpoint(last, last.newest - stepper.program.reach - redo)
        return _start(stepper, checkpoint, last.stepper.data(last.buffer, last.newest))

    def fault(self, stepper: Stepper[ChainStep], t: int) -> FactorGraphError:
        """Tell impossible evidence from a flat prior lost to round-off, and from overflow."""
        chain, rows = stepper.program.chain, stepper.slots[t % len(stepper.slots)]
        data = {name: rows[name] for name in stepper.problem.observed if name in rows}
        return chain.refusal(stepper.read(stepper.buffer, chain.evidence, t), f" at time {t}", data)

    def state(self, last: Snapshot[ChainStep]) -> dict[str, Any]:
        """Return the data and the forward beliefs of the window, and the belief before it."""
        t, data = last.newest, last.stepper.data(last.buffer, last.newest)
        first = t - last.stepper.program.reach
        return {
            "recent data": dict(data.rows),
            "fixed data": dict(data.fixed),
            "before the window": _checkpoint(last, first - 1),
            "window": [_checkpoint(last, step) for step in range(max(first, 0), t + 1)],
        }

    def restore(self, stepper: Stepper[ChainStep], past: Mapping[str, Any]) -> np.ndarray:
        """Run the window again, by the executor that ran it."""
        data = RecentData(past["time"], past["recent data"], past["fixed data"])
        stepper.aim(_start(stepper, past["before the window"], data), data.time)
        stepper.patience = 0 if past["compiled"] else -1
        stepper.run()
        for checkpoint in past["window"]:  # these may differ from the new ones by round-off
            _place(stepper, checkpoint, data)
        return stepper.buffer.copy()


def _checkpoint(last: Snapshot[ChainStep], t: int) -> Checkpoint | None:
    """Return the belief that leaves a recent step; None if that is before the first."""
    if t < 0:
        return None
    chain, read = last.stepper.program.chain, functools.partial(last.stepper.read, last.buffer)
    (frontier, edge), total = leaving(chain, t), read(chain.total, t)
    flats = read(chain.unresolved, t) if chain.flat else 0
    waiting = read(chain.waiting, t) if chain.waiting else 0.0
    return Checkpoint(
        t, frontier, read(edge, t), total, np.broadcast_to(flats, total.shape), waiting
    )


def _start(stepper: Stepper[ChainStep], checkpoint: Checkpoint | None, data: RecentData) -> int:
    """Put in some data and any checkpoint, and return the first step to run."""
    stepper.put_data(data)
    if checkpoint is None:
        return 0
    _place(stepper, checkpoint, data)
    return checkpoint.time + 1


def _place(stepper: Stepper[ChainStep], checkpoint: Checkpoint, data: RecentData) -> None:
    """Put in a checkpoint, with any slots that it lacks taken from the data."""
    chain, t = stepper.program.chain, checkpoint.time
    (frontier, edge), read = leaving(chain, t), functools.partial(stepper.read, stepper.buffer)
    value = functools.partial(_value, stepper, data, t)
    message = widened(checkpoint, frontier, len(chain.grounding.batch), value)
    into = read(edge, t)
    if into.votes and tree.spec_of(message.votes) != tree.spec_of(into.votes):  # other voters
        message = message._replace(votes=tree.apply(np.zeros_like, into.votes))
    tree.apply(np.copyto, into, message)
    read(chain.total, t)[...] = checkpoint.log_evidence
    if chain.flat:
        read(chain.unresolved, t)[...] = checkpoint.unresolved
    if chain.waiting:
        read(chain.waiting, t)[...] = checkpoint.waiting


def _value(stepper: Stepper[ChainStep], data: RecentData, step: int, slot: Slot) -> Array:
    """Return the data for a slot that a checkpoint lacks, with the batch leading."""
    grounding, problem = stepper.program.chain.grounding, stepper.problem
    variable, lag = grounding.template.variables[slot.name], slot.lag or 0

    if slot.lag is None:
        array = data.fixed.get((slot.name, slot.pin))
    else:
        rows, age = data.rows.get(slot.name, ()), data.time - step + lag
        array = rows[-1 - age] if age < len(rows) else None
    if array is not None:
        member = dict(zip(grounding.spelled(variable), slot.member, strict=True))
        dims = [*problem.batch, *untimed(variable.over)]
        array = np.asarray(array[tuple(member.get(dim, slice(None)) for dim in dims)])
        dims = [dim for dim in dims if dim not in member]
        if not missing(array).any():
            return np.moveaxis(array, [dims.index(d) for d in grounding.batch], range(len(dims)))
    refs = sliced.mentions(grounding.template, stepper.recurrence.about)
    delays = [r.delay for r in refs if r.variable is variable]
    if slot.lag is None or lag < min(max([0, *delays]), step + 1):
        raise GraphError(
            f"The stream has not kept {slot.older()}, which no factor reads. Use fg.infer on "
            "the whole series for that belief."
        )
    # Nothing will read this slot, so any value serves.
    batch = [problem.axes.sizes[dim] for dim in grounding.batch]
    return np.zeros(batch + [slot.size] * grounding.is_real(slot))


def _sensor(template: Template, variable: Variable, whole: Collection[str]) -> bool:
    """Tell whether a variable is a leaf that loses nothing by being ready for gaps.

    A dropout then costs no new binding, and so no pause to compile.
    """
    factor = next((f for f in template.factors if f.defines is variable), None)
    if factor is None or len(template.refs[variable.name]) > 1:
        return False
    if variable.kind == "discrete":
        plain = all(ref.variable.kind == "discrete" for ref in factor.refs)
        return plain and variable.size <= FEW_STATES
    hidden = any(r.variable.kind == "real" and r.variable.name not in whole for r in factor.refs)
    return factor.has.forward and (factor.linear or hidden)
