"""A stream's update as a binding, and the same update with one of its recent readings left out."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.engine import tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, FactorGraphError, ScheduleError, UnknownNameError
from factorgraph.families.distances import distance
from factorgraph.results import influence
from factorgraph.results.beliefs import pointwise
from factorgraph.schedules.base import Binding
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.recurrence.snapshot import Snapshot, belief_of
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    import xarray as xr


class StreamUpdate(Binding):
    """The run up to step `t` of a stepper that is aimed there, and that no stream is using."""

    def __init__(self, stepper: Stepper[Any], t: int) -> None:
        self.stepper, self.t, self._start = stepper, t, stepper.buffer.copy()
        self.runner, self.problem = stepper.program.runner, stepper.problem
        self._spans = dict(stepper.workspace.spans)

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace of its own, as it stands before the update's first message."""
        stepper = self.stepper
        buffer = self._start.copy()
        given = {edge: stepper.workspace[edge] for edge in stepper.workspace.arrays}
        given |= {edge: stepper.packing.arrays(buffer, edge) for edge in stepper.packing.places}
        workspace = self.runner.workspace(stepper.workspace.sizes, given)
        workspace.spans.update(self._spans)
        return workspace

    def result(self, problem: Problem, workspace: Workspace) -> Snapshot[Any]:
        """Return the beliefs."""
        return self.preview(workspace)

    def preview(self, workspace: Workspace) -> Snapshot[Any]:
        """Return the beliefs of a finished run, and move no stream on."""
        stepper = self.stepper
        stepper.buffer[:] = self._start
        for edge in self.program.written & stepper.workspace.arrays.keys():
            tree.apply(np.copyto, stepper.workspace.arrays[edge], workspace.arrays[edge])
        return stepper.snapshot(self.t, self._start)


class Window:
    """The readings that a stream can still take back: those of the steps that it can run again."""

    def __init__(self, beliefs: Snapshot[Any]) -> None:
        self.beliefs, self._template = beliefs, beliefs.problem.template

    def readings(self) -> Iterator[influence.Candidates]:
        """Yield where each variable has data."""
        stepper, newest = self.beliefs.stepper, self.beliefs.newest
        first = self._taken_over([])[1]
        for name, rows in stepper.data(self.beliefs.buffer, newest).rows.items():
            variable = self._template.variables.get(name)
            if variable is not None and variable.kind != "input":
                gaps = missing(rows[first - newest - 1 :])
                places = np.argwhere(~(gaps if variable.kind == "discrete" else gaps.all(-1)))
                places[:, 0] += first
                yield influence.Candidates(name, stepper.program.rows[name].dims, places)

    def without(self, name: str, place: Mapping[str, int]) -> StreamUpdate:
        """Return the update that would have been made without one reading."""
        try:
            stepper, first = self._taken_over([name])
        except FactorGraphError as error:
            raise ScheduleError(f"An entry of {name!r} cannot be left out. {error}") from error
        step, *member = place.values()
        for rows in (
            stepper.slots[step % len(stepper.slots)][name],
            stepper.fixed.get((name, step)),
        ):
            if rows is not None:
                rows[tuple(member)] = stepper.blanks[name]
        stepper.aim(first, self.beliefs.newest)
        return StreamUpdate(stepper, self.beliefs.newest)

    def influence(
        self,
        about: Variable,
        position: Mapping[str, Any],
        most: int,
        finish: Callable[[StreamUpdate], Snapshot[Any]] | None = None,
        seen: Snapshot[Any] | None = None,
    ) -> "xr.DataArray":
        """Return how far each reading moved a belief.

        `finish` runs an update, where that takes more than solving it, and `seen` is then what it
        gives with every reading.
        """
        beliefs, axes = self.beliefs, self.beliefs.problem.axes
        step = position.get(TIME, beliefs.time)
        if not isinstance(step, int | np.integer) or not beliefs.time <= step <= beliefs.newest:
            raise DataError(
                f"The stream has beliefs about times {beliefs.time} to {beliefs.newest}, not "
                f"{step!r}. A longer lag keeps more."
            )
        place = {dim: at for dim, at in position.items() if dim != TIME}
        for dim in place.keys() - axes.sizes.keys():
            raise UnknownNameError("dimension", dim, axes.sizes, " in this stream")
        place = {
            d: at if isinstance(at, int | np.integer) else axes.coords[d].get_loc(at)
            for d, at in place.items()
        }

        def shown(own: Snapshot[Any]) -> "xr.Dataset":
            belief = belief_of([about], *own.joint_at([about], int(step)), axes)
            return pointwise(belief, place).to_dataset()

        whole = shown(seen or beliefs)

        def gap(name: str, at: Mapping[str, int]) -> float:
            other = (finish or self._solved)(self.without(name, at))
            return distance(whole, shown(other)) or 0.0

        return influence.ranked(self.readings(), {**place, TIME: step}, most, gap, beliefs.problem)

    def _solved(self, update: StreamUpdate) -> Snapshot[Any]:
        found: Snapshot[Any] = update.solve(update.problem, self.beliefs.stepper.compiled)
        return found

    def _taken_over(self, gappy: list[str]) -> tuple[Stepper[Any], int]:
        own = self.beliefs.stepper
        problem = readings.with_gaps(own.problem, gappy)
        stepper = Stepper(own.recurrence, problem, self.beliefs.newest, own.compiled)
        return stepper, own.recurrence.take_over(stepper, self.beliefs, redo=True)
