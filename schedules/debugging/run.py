"""A schedule in progress: the object that `fg.start` returns."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError, ScheduleError, UnknownNameError
from factorgraph.factor import Factor
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Result, Schedule
from factorgraph.schedules.debugging import (
    beliefs,
    dependence,
    diagnosis,
    editing,
    influence,
    recomputed,
    titles,
    traces,
)
from factorgraph.schedules.debugging.conditions import (
    Condition,
    RisingFreeEnergy,
    Surprising,
    surprise_for,
)
from factorgraph.schedules.debugging.page import Page
from factorgraph.schedules.debugging.page.readings import RunData
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.stepping.fast_forward import Watch
from factorgraph.stepping.sites import AFTER, Address, just_before
from factorgraph.variables import Ref

if TYPE_CHECKING:
    import xarray as xr

UNITS = ("message", "slice", "sweep")


class Run(Generic[Result]):
    """A schedule that can be stopped, read, edited and rewound. Iterating sends its messages.

    A position is given by keywords, such as ``time=3``: an index, negative from the end, or a
    label that is not an integer. An edge is named as in the printed schedule, or by the part of
    its name before the brackets.

    Attributes
    ----------
    bookkeeping
        Whether the run also stops at steps that only count, copy, check or repeat. It always stops
        at one whose edge is named.
    """

    def __init__(
        self,
        binding: Binding[Result],
        problem: Problem,
        compiled: bool | None = None,
        schedule: Schedule | None = None,
        bookkeeping: bool = False,
    ) -> None:
        self.bookkeeping = bookkeeping
        #: The address of a step that was asked for, and so counts even if it is bookkeeping.
        self._asked: Address | None = None
        self.binding, self.problem, self.schedule = binding, problem, schedule
        self._cursor = Cursor(binding, problem, compiled)
        self._sites = self._cursor.sites

    @property
    def last(self) -> Step | None:
        """The latest message sent; None at the start."""
        return self._step(self._shown())

    @property
    def position(self) -> dict[str, int]:
        """The index of each loop around the latest message."""
        return last.position if (last := self.last) else {}

    @property
    def done(self) -> bool:
        """Whether every message has been sent."""
        return self._upcoming() is None

    @property
    def edges(self) -> list[str]:
        """The names of the edges that messages are sent on."""
        return list(dict.fromkeys(edge.name for edge in self._sites.writers))

    def step(self, by: str | int = "message") -> Step | None:
        """Send a ``"message"``, a number of them, or the rest of a ``"slice"`` or ``"sweep"``.

        Return the last one sent, or None if there were no more.
        """
        cursor, count = self._cursor, _count(by)
        sent = self._send()
        if sent is None:
            return None
        if count is None:
            cursor.advance(self._extent(sent.address, str(by))[1])
        for _ in range((count or 1) - 1):
            if self._send() is None:
                break
        return self.last

    def back(self, by: str | int = "message", **position: Any) -> Step | None:
        """Take back what `step` would send, or return to the latest earlier visit of a position.

        Return the step that is now the latest, or None at the start. A replacement that is taken
        back is forgotten.
        """
        cursor, count = self._cursor, _count(by)
        if position:
            wanted, latest = self._indices(position), self._shown()
            bound = just_before(latest.address) if latest else ()
            found = self._nearest(None, wanted, bound, later=False)
            if found is None:
                raise ScheduleError(f"The run has not been at {_written(position)} yet.")
            cursor.rewind(self._nearest(None, wanted, self._visit(found, wanted), True) or found)
            return self.last
        for _ in range(count or 1):
            if (latest := self._shown()) is None:
                break
            low = latest.address if count else self._extent(latest.address, str(by))[0]
            cursor.rewind(just_before(low))
            self._asked = None
        return self.last

    def until(
        self,
        condition: Callable[[Step], Any] | None = None,
        *,
        edge: str | None = None,
        **position: Any,
    ) -> Step | None:
        """Run on, at compiled speed where that pays, and stop just after a message.

        Parameters
        ----------
        condition
            A function of a `Step`, or one of `Improper`, `Surprising`, `CostlyCollapse` and
            `RisingFreeEnergy`. If it is never true, the run ends and None is returned.
        edge
            The edge that the message is on.
        position
            Where it is. Alone, this is the first message of the position's next visit.
        """
        cursor, wanted = self._cursor, self._indices(position)
        if condition is None and edge is None and not wanted:
            raise ScheduleError("Give until() a position, an edge or a condition, or use finish().")
        if isinstance(condition, str | int) or not callable(condition or callable):
            raise ScheduleError(f"{condition!r} is no condition. Write edge=... or time=... .")
        if isinstance(condition, type):
            condition = condition()
        if isinstance(condition, Condition) and edge is None and not wanted:
            met = cursor.advance((AFTER,), self._watch(condition))
            self._asked = met and met.address
            return self._step(met)
        if isinstance(condition, RisingFreeEnergy):
            edge = edge or condition.edge
        bound = cursor.at
        latest = self._shown() if condition is None and edge is None else None
        if latest and wanted.items() <= latest.position.items():
            bound = (*self._visit(latest.address, wanted), AFTER)
        if condition is None and self._nearest(edge, wanted, bound, later=True) is None:
            what = " ".join(filter(None, [edge, f"at {_written(position)}" * bool(wanted)]))
            raise ScheduleError(f"The run has no message {what} still to send. Use run.back().")
        steps = self._matching(edge, wanted, bound)
        return next((step for step in steps if condition is None or condition(step)), None)

    def goto(self, place: Any) -> Step:
        """Move, either way, to just after a `Step` of this run or a finding of `diagnose`."""
        step, cursor = getattr(place, "step", place), self._cursor
        if not isinstance(step, Step) or step.sent.site not in self._sites.all:
            raise ScheduleError("goto() takes a step of this run, or one of its findings.")
        cursor.rewind(step.sent.address)
        cursor.advance(step.sent.address)
        if cursor.at != step.sent.address:
            raise ScheduleError(f"With its replacements, the run no longer sends {step.title}.")
        self._asked = cursor.at
        return Step(self._latest(), cursor)

    def finish(self) -> Result:
        """Send the remaining messages and return the result, as `fg.infer` would."""
        found: Result = editing.result(self._cursor)
        if isinstance(found, Posterior) and not self._cursor.edits:
            found.schedule = self.schedule
        return found

    def message(
        self, edge: str | Factor | Ref, receiver: str | Factor | Ref | None = None, **position: Any
    ) -> "xr.Dataset":
        """Return the message that an edge holds now, by default the latest sent on it.

        Name an edge of the printed schedule, or give the two ends of one of the graph's:
        ``message(factor, x)`` or ``message(x, factor)``. Of a factor that is repeated, the position
        picks the instance, and ``x`` or ``x.prev`` the port. ``x.at(2)`` picks a member.
        """
        if receiver is not None:
            cursor, place = self._cursor, self._indices(position)
            return self.binding.message_between(cursor, edge, receiver, place)
        if not isinstance(edge, str):
            raise ScheduleError(f"Give both ends, as message(factor, x). {edge} is only one.")
        cursor, edges, place = self._cursor, self._sites.edges(edge), self._indices(position)
        found = self._sites.last_write(edges, place, cursor.at)
        own = found[1].edge if found else edges[0]
        if found and not place.keys() >= {*own.dims} | {*self._sites[found[0]].dims} & {"time"}:
            latest = self._recalled(*found).place
            place = {dim: i for dim, i in latest.items() if not np.ndim(i)} | place
        whole = not own.local and not own.ring and own.dims and place.keys() >= set(own.dims)
        added = found and self._sites[found[0]].send.add and not own.local
        if found and not (whole or added):
            return self._recalled(*found).dataset()
        if not found and (own.local or (own in self.binding.program.written and own.fill is None)):
            where = f" at {_written(position)}" if position else ""
            raise ScheduleError(
                f"No message has been sent on {edge}{where} yet. Go on with until()."
            )
        if lacking := [dim for dim in own.dims if dim not in place]:
            raise ScheduleError(f"{edge} has a message for each {lacking[0]}. Say which.")
        access = own.at(place)
        return cursor.message(access, cursor.read(access), place).dataset()

    def belief(self, variable: str | Ref, **position: Any) -> Any:
        """Return the belief about a variable that the messages so far imply.

        On a chain this is at one step, by default the current one: given the data up to and
        including it, or all the data once the backward pass has reached it. Elsewhere it is the
        belief that the run would end with, were the current sweep its last.
        """
        own = self.problem.template.variable(variable)
        if self.schedule is None:
            raise ScheduleError("A stream's beliefs come with finish(). Read run.message for now.")
        return beliefs.current(self._cursor, own, self._indices(position))

    def replace(self, message: "xr.Dataset | None" = None, **parts: Any) -> Step:
        """Replace the latest message, and return its step. The run carries on from the new one.

        Give an edited copy of ``step.message``, or new values by name: ``replace(cov=4.0)``.
        """
        if message is not None and not isinstance(message, Mapping):
            known = ", ".join(f"{name}=" for name in self._latest().writes[0].dataset())
            raise DataError(f"Give replace a whole message, or new values by name: {known}.")
        given: dict[Any, Any] = {**({} if message is None else message), **parts}
        return Step(editing.replace(self._cursor, self._latest(), given), self._cursor)

    def depends_on(self) -> "xr.Dataset":
        """Return, for each observed variable, which of its entries reach the latest message."""
        if self.schedule is None:
            raise ScheduleError("A stream does not keep its readings. Use run.influence().")
        return dependence.depends_on(self._cursor, self._latest())

    def influence(
        self, about: str | Ref | None = None, most: int = 30, **position: Any
    ) -> "xr.DataArray":
        """Return how far each observation moved the latest message, the farthest first.

        Each of the `most` observations nearest to it is left out in turn. The distance is in
        standard deviations for a Gaussian, and in total variation for probabilities. With `about`,
        the subject is that variable's final belief, at a position or wherever it moves most.
        In a stream's update, the observations are those within its lag.
        """
        cursor, schedule = self._cursor, self.schedule
        if about is None:
            return influence.on_message(cursor, self._latest(), schedule, most)
        own = self.problem.template.variable(about)
        return influence.on_belief(cursor, own, self._indices(position), schedule, most)

    def diagnose(self, most: int = 10) -> diagnosis.Diagnosis:
        """Return the places that most deserve a look, ranked. `goto` moves to any of them.

        They are flat beliefs, edges that have not settled, surprising readings and costly
        collapses: up to `most` of each. The whole run is made again for this, with its
        replacements, and compiled where that pays. This one does not move.
        """
        return diagnosis.diagnose(self._cursor, most, self.schedule)

    def trace(self, edge: str | None = None, limit: int | None = None) -> "xr.Dataset":
        """Send the remaining messages, and return them along the dimension ``step``.

        With `edge`, only its messages are kept. The run stops after `limit` have been.
        """
        steps = self._matching(edge, {}, self._cursor.at)
        return traces.record(steps, limit, single=edge is not None)

    def page(self, path: str | Path | None = None, limit: int = 2000) -> Page:
        """Return the run as an HTML page, saved to `path` if that is given. The run does not move.

        The page has an overview of the whole run, `limit` of its messages in a row, and those
        around each finding. The row begins at the start, or here if the run is far from that.
        """
        from factorgraph.plots import web
        from factorgraph.schedules.debugging.page.content import content

        latest = None if self.done else self.last
        shown = content(self._cursor, self.schedule, latest, self._stops_at, self.diagnose, limit)
        page = Page(web.document(shown))
        if path is not None:
            page.save(path)
        return page

    def draw(self, unroll: Any = None, ax: Any = None) -> Any:
        """Draw the graph with the schedule's order on it; see `factorgraph.plots.draw`."""
        from factorgraph.plots import draw

        template = self.problem.template
        return draw(template, unroll, self.binding, observed=RunData.of(self.problem).has, ax=ax)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.step, None)

    def __repr__(self) -> str:
        last, lines = self.last, str(self.binding).splitlines()
        if last is not None:
            head = f"{last.number:>3}  "
            lines = [("> " if line.startswith(head) else "  ") + line for line in lines]
        state = f"after {last.title}" if last else "at its start"
        return "\n".join([f"Run {'finished, ' * self.done}{state}", *lines])

    def _step(self, sent: Sent | None) -> Step | None:
        return sent and Step(sent, self._cursor)

    def _stops_at(self, sent: Sent) -> bool:
        return self.bookkeeping or not titles.is_bookkeeping(sent, self._sites)

    def _send(self) -> Sent | None:
        """Send messages up to the next that the run stops at."""
        self._asked = None
        return next(filter(self._stops_at, iter(self._cursor.send, None)), None)

    def _upcoming(self) -> Sent | None:
        with self._cursor.trial():
            return next(filter(self._stops_at, iter(self._cursor.send, None)), None)

    def _shown(self) -> Sent | None:
        """Return the latest message that the run stops at, or that was asked for."""
        sent = self._cursor.latest()
        while sent and sent.address != self._asked and not self._stops_at(sent):
            found = self._nearest(None, {}, just_before(sent.address), later=False)
            sent = self._cursor.recall(found) if found else None
        return sent

    def _latest(self) -> Sent:
        if (sent := self._shown()) is None:
            raise ScheduleError("No message has been sent yet. Go on with step() or until().")
        return sent

    def _recalled(self, address: Address, access: Any) -> Any:
        sent = self._cursor.recall(address)
        while sent and not any(each.edge is access.edge for each in sent.writes):
            # The send was in a turn that an early end left out.
            found = self._sites.last_write([access.edge], {}, sent.address)
            sent = found and self._cursor.recall(found[0])
        assert sent is not None
        return next(each for each in sent.writes if each.edge is access.edge)

    def _extent(self, address: Address, by: str) -> tuple[Address, Address]:
        return self._sites.extent(address, by, [*self.problem.axes.sizes, "time"])

    def _visit(self, address: Address, position: Mapping[str, int]) -> Address:
        """Return the turn, of the innermost loop that a position names, that an address is in."""
        dims = self._sites[address].dims
        return address[: 2 * max(dims.index(dim) for dim in position) + 2]

    def _nearest(
        self, edge: str | None, position: Mapping[str, int], bound: Address, later: bool
    ) -> Address | None:
        sites = self._sites
        passed = () if self.bookkeeping or edge is not None else titles.hidden(sites)
        among = (site for site in sites.writing(edge) if site not in passed)
        found = filter(None, (sites.nearest(site, position, bound, later) for site in among))
        return (min if later else max)(found, default=None)

    def _matching(
        self, edge: str | None, position: Mapping[str, int], bound: Address
    ) -> Iterator[Step]:
        """Send the messages after `bound`, and yield those on an edge at a position."""
        cursor = self._cursor
        if edge is None and not position:
            yield from self
        while goal := self._nearest(edge, position, bound, later=True):
            cursor.advance(goal)
            if cursor.at == goal and (edge or self._shown() is cursor.latest()):
                self._asked = goal
                yield Step(self._latest(), cursor, self._sites.edges(edge) if edge else ())
            upcoming = cursor.next_address()
            if upcoming is None:
                return
            bound = max(goal, just_before(upcoming))
        cursor.advance((AFTER,))

    def _watch(self, condition: Condition) -> Watch:
        if type(condition) is Surprising:
            condition = surprise_for(self.problem)(condition.level)
        return Watch(condition.score, condition.level, self._repeats)

    @functools.cached_property
    def _repeats(self) -> set[Any]:
        return {site.send for site in recomputed.repeating(self._sites)}

    def _indices(self, position: Mapping[str, Any]) -> dict[str, int]:
        ends: dict[str, int] = {}
        for loop, span in self._sites.spans.items():
            ends[loop.dim] = max(ends.get(loop.dim, 0), span.stop)
        for dim, size in (self.problem.axes.sizes | self._cursor.workspace.sizes).items():
            ends.setdefault(dim, size)
        found = {}
        for dim, at in position.items():
            if dim not in ends:
                raise UnknownNameError("dimension", dim, ends, " in this schedule")
            if not isinstance(at, int | np.integer):
                labels = self.problem.axes.coords.get(dim, ())
                at = labels.get_loc(at) if at in labels else None
            if not isinstance(at, int | np.integer) or not -ends[dim] <= at < ends[dim]:
                raise DataError(
                    f"There is no {dim}={position[dim]!r}. Give an index below {ends[dim]:,}, or "
                    "one of the data's labels that is not an integer."
                )
            found[dim] = int(at) % ends[dim]
        return found


def _count(by: str | int) -> int | None:
    if isinstance(by, int | np.integer) and by > 0:
        return int(by)
    if by not in UNITS:
        raise UnknownNameError("unit", by, UNITS, " to step by, other than a positive count")
    return 1 if by == "message" else None


def _written(position: Mapping[str, Any]) -> str:
    return ", ".join(f"{dim}={at!r}" for dim, at in position.items())
