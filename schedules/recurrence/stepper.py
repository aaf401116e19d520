"""A recurrence with its arrays: writing a step's data, and running it."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.data.series import Series
from factorgraph.engine import tree
from factorgraph.engine.interpreter import Interpreter
from factorgraph.engine.program import Edge, Shift
from factorgraph.engine.runner import LONGEST_COMPILED, MANY_SENDS
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tree import Tree
from factorgraph.errors import DataError
from factorgraph.indexes.axes import untimed
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.recurrence.packing import Packing
from factorgraph.schedules.recurrence.program import FOREVER, P, Repeated
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.engine.native.kernel import Call
    from factorgraph.schedules.recurrence.base import Recurrence
    from factorgraph.schedules.recurrence.snapshot import Snapshot

#: How many updates run in NumPy before a stream is taken to be long enough to compile.
INTERPRETED_UPDATES = 32


class RecentData(NamedTuple):
    """The data of the last few steps up to `time`, oldest first. Keys are as in `StepProgram`."""

    time: int
    rows: Mapping[Any, np.ndarray]
    fixed: Mapping[Any, np.ndarray]


class Stepper(Generic[P]):
    """Runs a recurrence on problems of one form, from step `t`. All that changes lies in `buffer`.

    Attributes
    ----------
    carried
        The part of the buffer that a step overwrites, and so needs back to be run again.
    patience
        How many more runs go to NumPy; negative if all do.
    call
        The compiled program, once there is one.
    slots
        For each place in the ring of data: views of its rows, by key.
    blanks
        What a row holds when a step gives it no value.
    limit
        The step at which the graph's own arrays run out.
    """

    def __init__(
        self, recurrence: "Recurrence[P]", problem: Problem, t: int, compiled: bool | None
    ) -> None:
        self.recurrence, self.problem, self.compiled = recurrence, problem, compiled
        self.program = program = recurrence.program(problem, t)
        constants, runner = recurrence.numbers(program, problem), program.runner
        first = recurrence.first_state(program, problem, constants)
        variables, sizes = problem.template.variables, {**program.sizes, **problem.axes.sizes}
        self.blanks: dict[Any, Any] = {n: readings.blank(variables[n]) for n in problem.observed}
        self.blanks |= {i: constants.pop(edge) for edge, i in program.varying.items()}
        inputs = [*program.rows.values(), *program.fixed.values()]
        changing = [edge for edge in runner.layout.specs if edge not in constants]
        carried = [x for x in changing if TIME not in x.dims and x not in (program.faults, *inputs)]
        self.packing = Packing([program.faults, *carried, *changing, *inputs], sizes)
        shapes = (shape for edge in carried for _, shape, _ in self.packing.places[edge])
        self.carried = slice(1, 1 + sum(map(math.prod, shapes)))
        self.buffer = self.packing.buffer()
        views = {edge: self.packing.arrays(self.buffer, edge) for edge in self.packing.places}
        first = {program.rings[edge]: message for edge, message in first.items()}
        for edge, view in views.items():
            if edge in first:
                tree.apply(np.copyto, view, first[edge])
            elif edge.fill:
                for array in tree.leaves(view):
                    array[...] = edge.fill
        self.workspace = runner.workspace(sizes, {**constants, **views})
        self.slots = [
            {key: views[edge][i, ...] for key, edge in program.rows.items()}
            for i in range(program.depth)
        ]
        self.fixed = {key: views[edge] for key, edge in program.fixed.items()}
        self._ended = [(x, views[program.rings[x.until]]) for x in program.repeated]
        self.put_data(RecentData(-1, {}, {}))
        self.limit = sizes[TIME] if readings.ends(problem.template) else FOREVER
        self.call: Call | None = None
        effort = max((factor.effort for factor in problem.template.factors), default=1)
        updates = min(INTERPRETED_UPDATES, MANY_SENDS // effort)
        self.patience = 0 if compiled else max(updates - program.interpreted, 0)
        unwieldy = program.horizon < FOREVER or len(runner.program.sends) > LONGEST_COMPILED
        if compiled is False or (compiled is None and unwieldy):
            self.patience = -1
        self._hurried = False
        #: Steppers that answer other questions about this one's states, while they are idle.
        self.idle: dict[Any, Stepper[P]] = {}
        #: How to read the belief about each variable quickly, once it has been asked for.
        self.readers: dict[str, Any] = {}
        #: The driver's short way through an update, once it has made one.
        self.fast_path: Any = None

    def hurry(self) -> None:
        """Spend no more runs in NumPy waiting to see whether compiling repays itself."""
        self._hurried, self.patience = True, min(self.patience, 0)

    def write(self, t: int, values: Mapping[Any, np.ndarray], fresh: bool) -> None:
        """Put data into step `t`. Unless the step is `fresh`, gaps leave what it holds already."""
        rows = self.slots[t % len(self.slots)]
        if fresh:
            for key, row in rows.items():
                row[...] = self.blanks[key]
        for key, array in values.items():
            row = rows[key] if key in rows else self.fixed[key, None]
            np.copyto(row, array, where=fresh or ~missing(array))
        for (name, step), held in self.fixed.items():
            if step == t:
                held[...] = rows[name]

    def varied(self, problem: Problem) -> dict[int, np.ndarray]:
        """Return what to `write` so that one step has another problem's parameters."""
        numbers = self.program.load(problem)
        return {i: numbers[edge] for edge, i in self.program.varying.items()}

    def aim(self, first: int, t: int) -> None:
        """Make the next run go forward through steps `first` to `t`, and back over the window."""
        for loop, phase in self.program.loops.items():
            start = first if phase.reach is None else t - phase.reach
            start, stop = max(start, phase.steps.start), min(t + 1, phase.steps.stop)
            self.workspace.spans[loop] = range(start, max(start, stop))
        self.buffer[0] = 0.0
        self.recurrence.draw(self, t)

    def run(self) -> None:
        """Run the steps aimed at, compiling first if the time for that has come."""
        while self.call is not None or self.patience == 0:
            start = self.buffer.copy()
            try:
                return self._run_compiled()
            except TraceError as error:
                self.buffer[:], self.call, self.fast_path = start, None, None
                self.patience = 0 if self.program.runner.recover(error, self.compiled) else -1
        Interpreter(self.program.runner.program, self.workspace).run()
        self.patience -= self.patience > 0
        self.program.interpreted += 1
        runner = self.program.runner
        if self.patience > 0 and runner.at_hand(
            self.program.interpreted * len(runner.program.sends)
        ):
            self.patience = 0

    def _run_compiled(self) -> None:
        if self.call is None:
            self.program.interpreted = max(self.program.interpreted, INTERPRETED_UPDATES)
            self.call = self.program.runner.kernel().prepare(self.workspace)
        for loop, span in self.workspace.spans.items():
            start, stop = self.call.bounds(loop)
            self.call.table[start], self.call.table[stop] = span.start, span.stop
        if self.fixed:  # these count as constants, but `write` may have changed them
            self.call.recall(False)
        self.call.run()
        self.call.recall(True)

    def snapshot(self, t: int, before: np.ndarray | None = None) -> "Snapshot[P]":
        """Return the beliefs after a run to step `t` from the buffer `before`, unless it failed."""
        if self.buffer[0]:
            raise self.recurrence.fault(self, t)
        buffer = self.buffer.copy()
        return self.recurrence.snapshot(self, t, buffer, buffer if before is None else before)

    def unsettled(self) -> list[Repeated]:
        """Return the repeated phases that ran out of passes in the last run."""
        return [phases for phases, done in self._ended if not done.all()]

    def read(self, buffer: np.ndarray, edge: Edge, t: int) -> Tree:
        """Return views of an edge's message at a recent step, in `buffer` or a copy of it."""
        return self.packing.at(buffer, self.program.rings[edge], t)

    def require_inputs(self, t: int) -> None:
        """Raise unless every input that step `t` needs has been given."""
        phases = self.program.inputs.items()
        for name, access in (each for steps, needed in phases if t in steps for each in needed):
            at = dict(zip(access.edge.dims, access.positions, strict=True))
            step: Any = at.pop(TIME, None)
            if isinstance(step, Shift):
                step = t + step.by
                array = self.slots[step % len(self.slots)][name]
            else:
                array = self.fixed[name, step]
            member = tuple(i if isinstance(i, int) else slice(None) for i in at.values())
            if np.isnan(array[member]).any():
                when = "" if step is None else f" at time {step}"
                early = step is not None and step < t
                cure = f", or to observe() before the update of time {step + 1}" if early else ""
                raise DataError(
                    f"Time {t} reads the input {name!r}{when}, which is missing. An input has no "
                    f"distribution: give it to update(){cure}."
                )

    def data(self, buffer: np.ndarray, t: int) -> RecentData:
        """Return the data in a copy of `buffer` whose newest step is `t`."""
        program = self.program
        order = np.arange(max(t + 2 - program.depth, 0), t + 1) % program.depth
        rows = {key: self.packing.arrays(buffer, e)[order] for key, e in program.rows.items()}
        fixed = {key: self.packing.arrays(buffer, edge) for key, edge in program.fixed.items()}
        return RecentData(t, rows, fixed)

    def put_data(self, data: RecentData) -> None:
        """Hold these data and no others. They may come from a stepper of another form."""
        for key, edge in self.program.rows.items():
            ring = self.packing.arrays(self.buffer, edge)
            ring[...] = self.blanks[key]
            if key in data.rows:
                count = min(len(data.rows[key]), len(ring))
                steps = np.arange(data.time + 1 - count, data.time + 1)
                ring[steps % len(ring)] = data.rows[key][len(data.rows[key]) - count :]
        for key, held in self.fixed.items():
            held[...] = data.fixed.get(key, self.blanks[key[0]])

    def hold_inputs(self, t: int, future: list[dict[str, Any]]) -> None:
        """Carry each input's latest value through its gaps up to step `t`, and into `future`."""
        problem, depth = self.problem, self.program.depth
        for name, variable in problem.template.variables.items():
            if variable.kind == "input" and name in self.program.rows:
                recent = [self.slots[k % depth][name] for k in range(max(t + 2 - depth, 0), t + 1)]
                for earlier, later in itertools.pairwise(recent):
                    np.copyto(later, earlier, where=np.isnan(later))
                dims = (*problem.batch, *untimed(variable.over))
                latest = recent[-1].copy()
                for row in future:
                    row.setdefault(name, Series(latest, dims) if dims else latest)

    def named(self, buffer: np.ndarray) -> dict[str, list[np.ndarray]]:
        """Return views of all that a buffer holds, by the names of its edges."""
        seen, found = Counter[str](), {}
        for edge in self.packing.places:
            seen[edge.name] += 1
            arrays = tree.leaves(self.packing.arrays(buffer, edge))
            found[f"{edge.name} #{seen[edge.name]}"] = arrays
        return found

    def filled(self, named: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
        """Return a copy of the buffer, with the `named` arrays of a stepper of this form in it."""
        buffer = self.buffer.copy()
        for name, arrays in self.named(buffer).items():
            # A read-out that was saved in another form is no part of the state.
            if not name.startswith("result(") or len(named.get(name, ())) == len(arrays):
                for own, other in zip(arrays, named.get(name, arrays), strict=True):
                    own[...] = other
        return buffer

    def borrow(
        self, recurrence: "Recurrence[P]", problem: Problem, t: int
    ) -> "tuple[Any, Stepper[P]]":
        """Return a stepper for other requests, with the key to put it back under in `idle`."""
        key = recurrence.key(problem)
        found = self.idle.pop(key, None)
        if found is None or t >= found.program.horizon:
            found = Stepper(recurrence, problem, t, self.compiled)
        if self._hurried:
            found.hurry()
        return key, found
