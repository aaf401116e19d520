"""How far each observation moved a message or a belief, found by leaving it out."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.data.series import MISSING
from factorgraph.errors import FactorGraphError, ScheduleError
from factorgraph.families.distances import distance
from factorgraph.results.beliefs import pointwise
from factorgraph.results.influence import Candidates, ranked
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.debugging import editing
from factorgraph.schedules.debugging.dependence import depends_on
from factorgraph.schedules.streaming.replay import StreamUpdate, Window
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.variables import Variable

if TYPE_CHECKING:
    import xarray as xr


def on_message(cursor: Cursor, sent: Sent, schedule: Schedule | None, most: int) -> "xr.DataArray":
    """Return the distance from a message to what it would be without each of some observations."""
    problem = cursor.problem
    if schedule is None:
        window = _window(cursor)
        candidates = window.readings()
    else:
        flags = {str(name): each.values for name, each in depends_on(cursor, sent).items()}
        candidates = readings(problem, flags)

    def gap(name: str, place: Mapping[str, int]) -> float:
        if schedule is None:
            update = window.without(name, place)
            other = Cursor(update, update.problem, None)
        else:
            other = _without(problem, schedule, name, place)
        editing.repeat(other, [edit for edit in cursor.edits if edit.sent.address < sent.address])
        twin = editing.counterpart(other, sent)
        if twin is None or (found := sent.writes[0].distance(twin.writes[0])) is None:
            raise ScheduleError(
                f"With an entry of {name!r} left out, the schedule sends no message like this one. "
                "Ask about a variable's belief, with about=."
            )
        return found

    return ranked(candidates, sent.writes[0].place, most, gap, problem)


def on_belief(
    cursor: Cursor, about: Variable, place: Mapping[str, int], schedule: Schedule | None, most: int
) -> "xr.DataArray":
    """Return the same for the belief about a variable that the run would end with."""
    problem = cursor.problem

    def previewed(update: StreamUpdate) -> Any:
        other = Cursor(update, update.problem, None)
        editing.repeat(other, cursor.edits)
        other.finish()
        return update.preview(other.workspace)

    if schedule is None:
        return _window(cursor).influence(about, place, most, previewed, previewed(cursor.binding))

    def final(other: Cursor) -> "xr.Dataset":
        editing.repeat(other, cursor.edits)
        return pointwise(editing.result(other)[about.name], place).to_dataset()

    def gap(name: str, at: Mapping[str, int]) -> float:
        return distance(seen, final(_without(problem, schedule, name, at))) or 0.0

    seen = final(Cursor(cursor.binding, problem, None))
    return ranked(readings(problem), place, most, gap, problem)


def _window(cursor: Cursor) -> Window:
    """Return the readings that a stream will hold after the update that a cursor is in."""
    if not isinstance(update := cursor.binding, StreamUpdate):
        raise ScheduleError("This run has no readings to leave out.")
    return Window(update.preview(update.run(update.problem)))


def readings(
    problem: Problem, flags: Mapping[str, np.ndarray] | None = None
) -> Iterator[Candidates]:
    """Yield the flagged places of each variable that is not an input; by default, all with data."""
    for name in problem.values if flags is None else flags:
        if problem.template.variables[name].kind != "input":
            own = problem.present(name) if flags is None else flags[name]
            yield Candidates(name, problem.dims_of(name), np.argwhere(own))


def without(problem: Problem, name: str, place: Mapping[str, int]) -> Problem:
    """Return a problem with a gap at one place in a variable's data."""
    values = problem.values[name].copy()
    values[tuple(place.values())] = np.nan if values.dtype == float else MISSING
    return problem.with_values({name: values}, problem.observed[name].batch)


def _without(problem: Problem, schedule: Schedule, name: str, place: Mapping[str, int]) -> Cursor:
    problem = without(problem, name, place)
    try:
        return Cursor(schedule.bind(problem), problem, None)
    except FactorGraphError as error:
        raise ScheduleError(f"An entry of {name!r} cannot be left out. {error}") from error
