"""The stream that runs any schedule's `Recurrence`."""

import copy
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem, missing, require_read_together
from factorgraph.data.series import Series
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, FactorGraphError, GraphError, ScheduleError
from factorgraph.options import require_count
from factorgraph.results.forecast import asked
from factorgraph.results.posterior import PerProblem
from factorgraph.schedules.base import Binding
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.recurrence.snapshot import Snapshot, Steps
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.schedules.streaming.base import Opening, Stream
from factorgraph.schedules.streaming.dates import Dates, between, stamped
from factorgraph.schedules.streaming.fast_path import FastPath
from factorgraph.schedules.streaming.replay import StreamUpdate, Window
from factorgraph.schedules.streaming.varying import CheckedPath, require_valid_step
from factorgraph.variables import GAP, TIME, Ref

if TYPE_CHECKING:
    import xarray as xr

#: Roughly what the beliefs about one step take, besides their arrays.
SNAPSHOT_BYTES = 1000


class RecurrentStream(Stream):
    """What `factorgraph.stream` returns. It can be copied, pickled and saved.

    Attributes
    ----------
    beliefs
        What the last `update` or `observe` returned; None before the first.
    """

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._recurrence = replace(opening.schedule.recurrence(), lag=opening.lag)
        template = opening.template
        if TIME not in template.dims:
            raise GraphError("A stream needs a graph over time. Declare variables over='time'.")
        if late := [r for refs in template.refs.values() for r in refs if (r.step or 0) < 0]:
            raise GraphError(
                f"A stream has no end, so {late[0]} means nothing in it. Count from the start, "
                "with .at(time=k)."
            )
        self.beliefs: Snapshot[Any] | None = None
        self._dates, self._clocked = Dates(), template.clocked
        #: Set only while its stepper's buffer is that of `beliefs`.
        self._fast: FastPath | None = None
        self._steppers = weakref.WeakSet[Stepper[Any]]()
        self._gaps: tuple[str, ...] = ()

    @property
    def time(self) -> int:
        """The newest step; -1 before the first update."""
        return self.beliefs.newest if self.beliefs else -1

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of all the data so far: a float, or a DataArray over a batch."""
        return self.beliefs.log_evidence if self.beliefs else 0.0

    def update(
        self, data: Any = None, parameters: Mapping[str, Any] | None = None, time: Any = None
    ) -> Snapshot[Any]:
        """Open the next slice of time, and return the beliefs about the step `lag` before it.

        Parameters
        ----------
        data
            This step's readings and inputs by name, as for `infer` but without an axis of time.
            Whatever is left out, NaN or None is missing. Data for variables that are not over time
            go in the first update.
        parameters
            Other values for named `Parameter` objects, for this step alone.
        time
            The step's time stamp, a date or a number, unless the data carry it.
        """
        fast = self._fast
        if fast is None or time is not None or parameters is not None or self._clocked:
            return self._dated(data, parameters, time)
        self._fast = None  # so that an interrupt cannot leave a spoilt buffer in use
        beliefs, self._fast = fast.run(self.beliefs, data), fast
        if beliefs is None:
            return self._dated(data, None, None)
        self.beliefs = beliefs
        return beliefs

    def observe(self, data: Any, time: Any = None) -> Snapshot[Any]:
        """Add data to the newest slice, such as the input chosen from its beliefs.

        A value that the slice holds already is replaced; NaN and None replace nothing. With `time`,
        the number of a step or a time stamp, the data are late ones for a slice within the lag.
        Under an `SDE` that follows the stamps, one between two slices opens another there.
        """
        if self.beliefs is None:
            raise DataError("There is no slice to add to yet. Open one with update().")
        if (fast := self._fast) and time is None:
            self._fast = None
            beliefs, self._fast = fast.observe(self.beliefs, data), fast
            if beliefs is not None:
                self.beliefs, beliefs.dates = beliefs, self._dates
                return beliefs
        template, now, dates = self.opening.template, self.time, self._dates
        counted, stated = dates.counts_steps(template, time), time is not None
        data, time = stamped(template, data, time)
        if time is None or not (stated or dates.end >= now):
            return self._advance(now, data)
        step, there = (time, True) if counted else dates.place(template, now, time)
        first = max(now - self.opening.lag, 0)
        if not first <= step <= now - (not there):
            cure = "A longer lag keeps more." if step < first else "Open that step with update()."
            raise DataError(
                f"The stream takes readings for its steps {first} to {now}, and time {time} is "
                f"{'too old' if step < first else 'still to come'}. {cure}"
            )
        if there:
            return self._advance(now, data, at=step)
        if not self._clocked:
            raise DataError(f"No step of the stream is dated {time}. Give the number of a step.")
        data = self._with_gap(data, between(dates.at(step), time), step)
        beliefs = self._advance(now + 1, data, at=step + 1)
        self._dates = beliefs.dates = dates.inserted(step + 1, time)
        return beliefs

    def predict(self, steps: Any = 1, data: Any = None) -> Steps:
        """Return the beliefs about each of the next `steps` slices, changing nothing.

        `data` holds the inputs for those slices and anything else that is known about them, with
        an axis of time as for `infer`. An input that is left out keeps its latest value, as does
        one that the newest slice still lacks. Under an `SDE` that follows the time stamps, `steps`
        may be a list of later times.
        """
        template, last, now = self.opening.template, self.beliefs, self.time
        steps, given = asked(template, steps, data)
        if steps is not None or GAP not in given:
            require_count(steps, "steps", error=DataError)
            _require_room(steps, last.buffer.nbytes if last else 0)
        future, times = readings.split(template, given, steps, now, self._dates.index(now))
        twin = RecurrentStream(self.opening)
        if last is None:
            twin._recurrence = self._recurrence.ahead(None)[0]
            return Steps([(twin.update(row), twin.time) for row in future], ahead=True)
        recurrence, problem = last.stepper.recurrence.ahead(last.problem)
        assert problem is not None
        key, stepper = last.stepper.borrow(recurrence, problem, now)
        _require_room(len(future), stepper.buffer.nbytes)
        recurrence.take_over(stepper, last, redo=False)
        stepper.hold_inputs(now, future)
        twin._commit(stepper.snapshot(now), ran=False)
        found = [(twin.update(row), twin.time) for row in future]
        last.stepper.idle[key] = stepper
        return Steps(found, True, times)

    def stage(self, data: Any = None) -> tuple[Binding, Problem]:
        """Return the next update as a binding and its problem, to run a message at a time."""
        data, dates, gap = self._timed(data, None)
        if dates.end > self.time + 1 and dates is not self._dates:
            raise DataError(
                f"Steps before {dates.recent[-1]} are absent. Call update() for each of them first."
            )
        staged = _Staged(self, self._with_gap(data, gap, self.time), dates)
        return staged, staged.problem

    def influence(self, about: str | Ref, most: int = 30, **position: Any) -> "xr.DataArray":
        """Return how far each reading within the lag moved a belief, the farthest first.

        The belief is the one that the last update returned, or with ``time=`` another within the
        lag. Each of the `most` readings nearest to it is left out in turn, which changes nothing in
        the stream. The distance is as in `Run.influence`.
        """
        variable = self.opening.template.variable(about)
        if self.beliefs is None:
            raise DataError("There are no readings yet. Give some to update().")
        return Window(self.beliefs).influence(variable, position, most)

    def rewind(self, beliefs: Snapshot[Any] | None) -> None:
        """Go back to where the stream stood when it returned `beliefs`; None is its start."""
        if beliefs is None:
            self.beliefs = self._fast = None
        elif isinstance(beliefs, Snapshot) and beliefs.stepper in self._steppers:
            beliefs.stepper.buffer[:], self._dates = beliefs.buffer, beliefs.dates or self._dates
            self._commit(beliefs, ran=False)
        else:
            raise ScheduleError("rewind() takes what this stream's update() or observe() returned.")

    def expect(self, gaps: Collection[str] = (), parameters: Collection[str] = ()) -> None:
        """Name the variables that may have gaps, and the parameters that may take other values."""
        self._gaps = tuple(gaps)
        self._recurrence = replace(self._recurrence, varying=frozenset(parameters))

    def hurry(self) -> None:
        """Compile at the next update, and at the first of each question, where that can be done."""
        if self.beliefs is not None:
            self.beliefs.stepper.hurry()

    def to_saved(self) -> dict[str, Any]:
        """Return all that the future depends on, for `factorgraph.save`."""
        saved, last = {"opening": self.opening, "dates": self._dates}, self.beliefs
        saved |= {name: getattr(self._recurrence, name) for name in self._recurrence.stored}
        return saved | ({"past": last.stepper.recurrence.saved(last)} if last else {})

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        """Return a stream that goes on exactly as the one that gave `saved`."""
        opening = saved["opening"]
        if "seed" in saved:  # format 1 kept it apart from the schedule
            opening = replace(opening, schedule=replace(opening.schedule, seed=int(saved["seed"])))
        live = cls(opening)
        live._dates = saved.get("dates", live._dates)
        options = {name: saved[name] for name in live._recurrence.stored}
        live._recurrence = replace(live._recurrence, **options)
        how = opening.template, opening.parameters, opening.compiled
        if beliefs := live._recurrence.resumed(*how, saved):
            live._commit(beliefs)
        return live

    def __copy__(self) -> Self:
        """Return a stream that goes on from here by itself."""
        twin, last = type(self)(self.opening), self.beliefs
        twin._dates, twin._recurrence = self._dates, self._recurrence
        if last is not None:
            own = last.stepper
            stepper = Stepper(own.recurrence, own.problem, self.time, own.compiled)
            stepper.patience, stepper.buffer[:] = own.patience, last.buffer
            twin._commit(stepper.snapshot(self.time, last.before))
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)

    def __reduce__(self) -> Any:
        return self.from_saved, (self.to_saved(),)

    def __repr__(self) -> str:
        opening = self.opening
        heading = f"Stream at time {self.time}, with lag {opening.lag}, under {opening.schedule}"
        return f"{heading}\n{self.beliefs.stepper.program}" if self.beliefs else heading

    def _timed(self, data: Any, time: Any) -> tuple[Any, Dates, float | None]:
        """Return the next slice's data, the dates with its own, and any length of step to tell."""
        template, dates, now = self.opening.template, self._dates, self.time
        data, date = stamped(template, data, time)
        later = dates if date is None else dates.then(template, now, date, self.opening.lag)
        stated = type(data) is dict and GAP in data
        if stated or not self._clocked:
            return data, later, None
        return data, later, dates.gap(template, now, Dates() if date is None else later)

    def _dated(self, data: Any, parameters: Mapping[str, Any] | None, time: Any) -> Snapshot[Any]:
        """Take an empty update for each step that is absent before a slice, and then its own."""
        last, (data, dates, gap) = self.beliefs, self._timed(data, time)
        try:
            while dates is not self._dates and self.time + 1 < dates.end:
                self._next(None, None, gap)
            beliefs = self._next(data, parameters, gap)
        except BaseException:
            if self.beliefs is not last:
                self.rewind(last)
            raise
        self._dates = beliefs.dates = dates
        return beliefs

    def _next(
        self, data: Any, parameters: Mapping[str, Any] | None, gap: float | None
    ) -> Snapshot[Any]:
        """Run the next step, whose date is dealt with: by the fast path, if that takes the data."""
        data = data if gap is None else self._with_gap(data, gap, self.time)
        if (fast := self._fast) and parameters is None:
            self._fast = None
            beliefs, self._fast = fast.run(self.beliefs, fast.unlabelled(data)), fast
            if beliefs is not None:
                self.beliefs = beliefs
                return beliefs
        return self._advance(self.time + 1, data, parameters)

    def _with_gap(self, data: Any, gap: float | None, after: int) -> Any:
        """Return the data of the slice `after` a step, with its length and the inputs it holds."""
        template, last = self.opening.template, self.beliefs
        if gap is None or not (data is None or hasattr(data, "items")):
            return data if gap is None else readings.read(template, data)  # which refuses them
        found = {GAP: gap} if data is None else {**data, GAP: gap}
        for name in template.held:
            variable = template.variables[name]
            absent = found.get(name) is None and variable not in found
            if absent and last and (row := last.row(variable, after)):
                found[name] = Series(row[1].copy(), row[0]) if row[0] else row[1]
        return found

    def _advance(
        self, t: int, data: Any, parameters: Mapping[str, Any] | None = None, at: int | None = None
    ) -> Snapshot[Any]:
        """Run step `t` with every check. It starts from `beliefs`, so a failure undoes nothing."""
        last, self._fast = self.beliefs, None
        stepper, values = self._loaded(t, data, parameters, at=at)
        again = last is not None and (last.stepper, last.newest) == (stepper, t) and at in (None, t)
        if (
            last
            and again
            and t >= stepper.program.settled
            and values.keys() <= stepper.program.deferred
        ):
            stepper.buffer[stepper.carried] = last.buffer[stepper.carried]
            return self._commit(stepper.snapshot(t, last.before))
        before = stepper.buffer.copy()
        stepper.run()
        return self._commit(_warned(stepper.snapshot(t, before)))

    def _commit(self, beliefs: Snapshot[Any], ran: bool = True) -> Snapshot[Any]:
        """Stand at some beliefs, whose stepper holds their buffer, and perhaps just `ran` to it."""
        stepper, template = beliefs.stepper, self.opening.template
        self._steppers.add(stepper)
        self.beliefs, self._fast, beliefs.dates = beliefs, None, self._dates
        if stepper.fixed and not ran:  # the kernel may recall its work on other data of that kind
            return beliefs
        if (
            stepper.call
            and beliefs.newest >= stepper.program.settled
            and not template.read_together
        ):
            fast = stepper.fast_path or (CheckedPath if template.varying else FastPath)(stepper)
            fast.skip_first_phases()
            self._fast = stepper.fast_path = fast
        return beliefs

    def _loaded(
        self,
        t: int,
        data: Any,
        parameters: Mapping[str, Any] | None,
        private: bool = False,
        at: int | None = None,
    ) -> tuple[Stepper[Any], dict[Any, np.ndarray]]:
        """Return a stepper that is ready to run step `t`, and the checked data that it was given.

        A `private` stepper is one that the stream has not used. Late data are `at` an earlier step;
        if step `t` is a new one, they open a slice there, and the later ones move on.
        """
        at = t if at is None else at
        opening, template = self.opening, self.opening.template
        last, fresh = self.beliefs, t > self.time
        recurrence, named = last.stepper.recurrence if last else self._recurrence, None
        try:
            given = readings.read(template, data)
            if last is None:
                problem = readings.first_problem(template, given, opening.sizes, opening.parameters)
                named = [
                    template.variable(key).name for key in (() if data is None else data.keys())
                ]
                named += [name for name in self._gaps if name not in named]
            else:
                problem = last.problem
            values: dict[Any, np.ndarray] = dict(readings.aligned(problem, given))
            require_read_together(template, values)
            problem = recurrence.admitting(problem, values, named, fresh)
            if last is None and self._gaps:
                problem = readings.with_gaps(problem, self._gaps, self._gaps)
            changed = readings.overridden(problem, parameters) if parameters else None
        except FactorGraphError as error:
            raise readings.at_time(error, at) from None
        values = {name: array for name, array in values.items() if not missing(array).all()}
        if t and (late := [name for name in values if TIME not in template.variables[name].over]):
            raise DataError(f"{late[0]!r} is not over time, so its data go in the first update.")
        if parameters and not recurrence.varying.issuperset(parameters):
            recurrence = replace(recurrence, varying=recurrence.varying.union(parameters))
        same = last and problem is last.problem and recurrence is last.stepper.recurrence
        if last and same and t < last.stepper.program.horizon and not private:
            stepper, first = last.stepper, t
            stepper.buffer[:] = last.buffer
            if at < t:
                first = recurrence.take_over(stepper, last, redo=not fresh)
            elif not fresh:
                stepper.buffer[stepper.carried] = last.before[stepper.carried]
        else:
            stepper = Stepper(recurrence, problem, t, opening.compiled)
            first = recurrence.take_over(stepper, last, redo=not fresh) if last else 0
        if at < first and not recurrence.rereads:
            raise ScheduleError(
                f"A stream under {opening.schedule} cannot run its earlier steps again, so it "
                "takes no late readings. The default schedule does."
            )
        if t >= stepper.limit:
            raise DataError(
                f"The graph's arrays have {stepper.limit} entries along 'time', so no entry for "
                f"time {t}. Make them longer, or give a fg.Parameter its value at each update."
            )
        if changed is not None:
            values |= stepper.varied(changed)
        if fresh and at < t:
            _make_room(stepper, at, t, values[GAP])
        stepper.write(at, values, fresh)
        stepper.require_inputs(t)
        for step in range(at, min(at + 1, t) + 1) if template.varying else ():
            try:
                require_valid_step(stepper, step, changed)
            except DataError as error:
                raise readings.at_time(error, step) from None
        stepper.aim(first, t)
        return stepper, values


class _Staged(StreamUpdate):
    """One update of a stream, which happens once its result is taken."""

    def __init__(self, stream: RecurrentStream, data: Any, dates: Dates) -> None:
        t, self._dates = stream.time + 1, dates
        super().__init__(stream._loaded(t, data, None, private=True)[0], t)
        self._stream, self._before, self._result = stream, stream.beliefs, stream.beliefs

    def result(self, problem: Problem, workspace: Workspace) -> Snapshot[Any]:
        """Move the stream on, and return the beliefs."""
        if self._stream.beliefs not in (self._before, self._result):
            raise ScheduleError("The stream has moved on since this update began. Start it again.")
        beliefs, self._stream._dates = _warned(self.preview(workspace)), self._dates
        self._result = self._stream._commit(beliefs)
        return self._result


def _warned(beliefs: Snapshot[Any]) -> Snapshot[Any]:
    """Return the beliefs that a stepper has just found, with a warning if they did not settle."""
    for phases in beliefs.stepper.unsettled():
        phases.warn()
    return beliefs


def _make_room(stepper: Stepper[Any], at: int, t: int, gap: np.ndarray) -> None:
    """Move the data from step `at` on by one, for a new step that takes `gap` from the next."""
    for step in range(t, at, -1):
        rows = dict(stepper.slots[(step - 1) % len(stepper.slots)])
        if step == at + 1:
            rows[GAP] = np.maximum(rows[GAP] - gap, np.spacing(gap))
        stepper.write(step, rows, True)


def _require_room(steps: int, nbytes: int) -> None:
    """Refuse a prediction whose beliefs would not fit, if each step's arrays take `nbytes`."""
    memory.require(
        int(steps) * (SNAPSHOT_BYTES + nbytes),
        f"A prediction of {steps:,} steps",
        "Look less far ahead, or call update() with no data on a copy of the stream.",
    )
