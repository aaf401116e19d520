"""The graph of a page: its picture, its readings, and where on it each message travels.

A `GraphMember` stands for all the steps of one variable or factor, so that a long chain needs
only a window of time, which slides.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import missing
from factorgraph.errors import TooLargeError
from factorgraph.families import Link, listed
from factorgraph.layout.wrapper import layers
from factorgraph.plots import drawing
from factorgraph.plots.diagram import MOST_SHAPES, Diagram, count_shapes
from factorgraph.schedules.debugging.page.readings import RunData, text_of
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor
from factorgraph.stepping.sites import Site, stem
from factorgraph.variables import TIME, Ref

#: The most shapes for which all of time is written out, and for which plates are.
WHOLE_TIME, WHOLE_PLATES = 300, 2500
#: How many steps a window holds, the most factors that are named, and readings beside a message.
WINDOW, MOST_CAPTIONS, MOST_READINGS = 5, 30, 8


class GraphMember(NamedTuple):
    """A variable or a factor at one place along the plates that are written out."""

    subject: Any
    at: dict[str, int]
    name: str


class End(NamedTuple):
    """An edge that a message takes, by the numbers of its two members and their times."""

    factor: int | None
    factor_time: int | None
    variable: int
    time: int | None
    to_variable: bool

    def since(self, time: int) -> "End":
        """Return the edge with its times counted from another, so that each slice's are equal."""
        sent, own = (None if x is None else x - time for x in (self.factor_time, self.time))
        return self._replace(factor_time=sent, time=own)


class _Tie(NamedTuple):
    """A factor of a variable: `shift` steps later, and perhaps `only` at one of its times."""

    factor: int
    shift: int | None
    only: int | None


class PageGraph:
    """The members of a run's graph, in `variables` and `factors`, and their picture."""

    def __init__(self, cursor: Cursor, readings: RunData) -> None:
        self.problem, self.readings = cursor.problem, readings
        template, spans = self.problem.template, cursor.sites.spans
        stops = [span.stop for loop, span in spans.items() if loop.dim == TIME and span]
        self.length = max([self.problem.axes.sizes.get(TIME, 1), *stops])
        self.diagram, self.note = None, ""
        sizes = self._unrolled()
        self.window = sizes.get(TIME, 1)
        with contextlib.suppress(TooLargeError):
            self.diagram = Diagram(template, sizes)
        if self.diagram is None:
            self.note = (
                f"The graph is not drawn: it has over {MOST_SHAPES:,} variables and factors."
            )
        self.variables: list[GraphMember] = []
        self.factors: list[GraphMember] = []
        self._numbers: dict[Any, int] = {}
        self.members: dict[Any, list[int]] = defaultdict(list)
        self._ties: dict[int, dict[_Tie, None]] = defaultdict(dict)
        self._near: dict[int, list[int]] = {}
        self._known: dict[int, dict[str, str | None]] = defaultdict(dict)
        self._visited: set[tuple[int, str]] = set()
        self.beliefs: dict[int, dict[str, Any] | None] = {}
        # Where most of a variable is unknown, its gaps are no missing readings.
        self.sparse = {
            name
            for name, (dims, values) in readings.items()
            if dims and readings.is_inferred(self.problem, name) and missing(values).mean() > 0.5
        }
        self._survey()
        self._sources = self._trace(cursor.sites.all)

    def ends(self, step: Step, link: Link, time: int) -> list[End]:
        """Return the edges of the picture that a link stands for, in a step at about a time."""
        found = []
        for number in self._matching(link.variable, link.at):
            timed = TIME in self.variables[number].subject.over
            ahead = step.receiver.endswith(".next")
            when = link.at.get(TIME, time) + ahead if timed else None
            ties = [tie for tie in self._ties[number] if tie.only in (None, when)]
            if link.factor is None:
                ties, inward = self._feeding(step, ties, when)
            else:
                ties, inward = self._of_factor(link, ties), link.to_variable
            for factor, shift, _ in ties:
                sent = None if shift is None else (time if when is None else when) + shift
                found.append(End(factor, sent, number, when, inward))
            found += [End(None, None, number, when, inward)] * (not ties)
        return found

    def beside(self, ends: Sequence[End], time: int, place: Mapping[str, int]) -> list[str]:
        """Return the readings that share a factor with some variables, and note those in sight."""
        self._note_readings(time, {dim: place[dim] for dim in self.problem.batch})
        found = {}
        for number, when in dict.fromkeys((end.variable, end.time) for end in ends):
            for other in self._near[number]:
                member, at = self.variables[other], time if when is None else when
                values = self.readings.at(member.subject.name, {**place, **member.at, TIME: at})
                text = None if values is None else text_of(member.subject, values)
                name = member.name + f"[{at}]" * (
                    TIME in member.subject.over and at != place.get(TIME)
                )
                if text is not None or (
                    values is not None and member.subject.name not in self.sparse
                ):
                    found[name] = f"{name} is missing" if text is None else f"{name} = {text}"
        texts = list(found.values())
        more = len(texts) - MOST_READINGS
        return texts[:MOST_READINGS] + [f"and {more:,} more"] * (more > 0)

    def evidence(self) -> list[tuple[str, int]]:
        """Return the readings of the variables that no chart shows, each with its member."""
        self._note_readings(0, {})
        return [
            (f"{member.name} = {text}", number)
            for number, member in enumerate(self.variables)
            if len(member.at) == len(member.subject.over)
            and (text := self._known[number].get("/")) is not None
        ]

    def content(self, opening: int) -> dict[str, Any]:
        """Return the graph as the page's script reads it; the overview shows the time `opening`."""
        self._note_readings(opening, {})
        shapes = [*self.diagram.variables, *self.diagram.factors] if self.diagram else []
        order = {shape: i for i, shape in enumerate(shapes)}
        captions = len(self.factors) <= MOST_CAPTIONS
        return {
            "variables": [
                {"name": x.name, "variable": x.subject.name, "kind": x.subject.kind, "at": x.at}
                | {"readings": self._known[i], "belief": self.beliefs.get(i)}
                | {"sparse": x.subject.name in self.sparse}
                for i, x in enumerate(self.variables)
            ],
            "factors": [{"name": x.name, "kind": type(x.subject).__name__} for x in self.factors],
            "shapes": [self._shape(shape, captions) for shape in shapes],
            "links": [
                {"points": x.controls.round(3).tolist()}
                | {"factor": order[x.factor], "variable": order[x.variable]}
                for x in (self.diagram.links if self.diagram else ())
            ],
            **{"window": self.window, "length": self.length, "opening": opening},
            **{"fills": drawing.FILLS | {"observed": "#d5d9df"}, "note": self.note},
        }

    def _unrolled(self) -> dict[str, int]:
        """Write out the plates whose members are tied by index, and as much time as stays small."""
        template, known = self.problem.template, self.problem.axes.sizes
        refs = [(factor, ref) for factor in template.all_factors for ref in factor.refs]
        picked = [
            (f, d, at) for f, x in refs for d, at in x.picks.items() if not isinstance(at, Ref)
        ]
        dims = [dim for _, dim, _ in picked]
        dims += [factor.index_dim(at) for factor, _, at in picked if not isinstance(at, int)]
        plates = {dim: known[dim] for dim in dims if dim in template.dims and dim != TIME}
        least = max((ref.delay for _, ref in refs), default=0) + 2
        held = self.length - self.readings.start
        options = [(held, plates, WHOLE_TIME), (WINDOW, plates, WHOLE_PLATES), (least, {}, np.inf)]
        for window, sizes, most in options:
            if TIME in template.dims:
                sizes = {**sizes, TIME: min(max(window, least), self.length)}
            if count_shapes(template, sizes) <= most:
                break
        return sizes

    def _survey(self) -> None:
        """Number the members, and find the factors and the nearby readings of each variable."""
        if self.diagram is None:
            for each in self.problem.template.variables.values():
                self._number(each, {})
        for shape in (*self.diagram.variables, *self.diagram.factors) if self.diagram else ():
            self._number(shape.subject, shape.place)
        read, joined = defaultdict[int, list[int]](list), defaultdict[int, dict[str, None]](dict)
        for link in self.diagram.links if self.diagram else ():
            factor, variable = (
                self._number(x.subject, x.place) for x in (link.factor, link.variable)
            )
            sent, time = link.factor.place.get(TIME), link.variable.place.get(TIME)
            shift = None if sent is None else sent - (sent if time is None else time)
            steps = [ref.step for ref in link.factor.subject.refs if isinstance(ref.step, int)]
            only = None
            if steps and time is not None and TIME not in link.factor.subject.dims:
                only = time if steps[0] >= 0 else time + self.length - self.window
            self._ties[variable][_Tie(factor, shift, only)] = None
            joined[factor][self.variables[variable].name] = None
            if self._is_read(variable) and not shift:
                read[factor].append(variable)
        for number, (subject, at, _) in enumerate(self.factors):
            if at:
                name = f"{type(subject).__name__}({listed(joined[number])})"
                self.factors[number] = GraphMember(subject, at, name)
        for number in range(len(self.variables)):
            others = (x for tie in self._ties[number] if not tie.shift for x in read[tie.factor])
            self._near[number] = [number] if self._is_read(number) else [*dict.fromkeys(others)]

    def _number(self, subject: Any, place: Mapping[str, int]) -> int:
        variable, at = isinstance(subject, Ref), {d: i for d, i in place.items() if d != TIME}
        key = subject.name if variable else id(subject.as_added)
        if (key, *sorted(at.items())) not in self._numbers:
            members = self.variables if variable else self.factors
            where = ", ".join(str(self.problem.axes.name(dim, i)) for dim, i in at.items())
            self._numbers[key, *sorted(at.items())] = len(members)
            self.members[key].append(len(members))
            members.append(GraphMember(subject, at, f"{subject}[{where}]" if at else str(subject)))
        return self._numbers[key, *sorted(at.items())]

    def _matching(self, name: str, place: Mapping[str, int]) -> list[int]:
        numbers = self.members[name]
        own = sorted(self.variables[numbers[0]].at) if numbers else []
        exact = self._numbers.get((name, *((dim, place.get(dim)) for dim in own)))
        if exact is not None:
            return [exact]
        return [number for number in numbers if _agree(self.variables[number].at, place)]

    def _of_factor(self, link: Link, ties: Sequence[_Tie]) -> list[_Tie]:
        *_, factor = layers(link.factor)
        own = [
            tie
            for tie in ties
            if self.factors[tie.factor].subject.as_added is factor.as_added
            and _agree(self.factors[tie.factor].at, link.factor_at)
        ]
        shift = link.factor_at.get(TIME, 0) - link.at.get(TIME, 0)
        return [tie for tie in own if tie.shift == shift] or own

    def _feeding(
        self, step: Step, ties: Sequence[_Tie], time: int | None
    ) -> tuple[list[_Tie], bool]:
        """Return the factors that a joint message comes from or goes to, and whether it comes."""
        kind, site = stem(step.edge), step.sent.site
        later = [x for x in ties if x.shift and time is not None and time + x.shift < self.length]
        if kind in ("forward", "backward") and later:
            return later, kind == "backward"
        sources = self._sources[site]
        fed = [x for x in ties if str(self.factors[x.factor].subject) in sources]
        if not fed and not site.loops:  # it takes its factors' numbers unnamed, all at once
            return list(ties), True
        fed = fed or later * site.backward
        now, later = [x for x in fed if not x.shift], [x for x in fed if x in later]
        if not site.backward or kind == "belief":
            return now + later * site.backward, True
        return later + [x for x in now if all(x.factor != y.factor for y in later)], True

    def _trace(self, sites: Iterable[Site]) -> dict[Site, set[str]]:
        """Return the names of the factors that have gone into each send's message."""
        names, held, found = {str(x.subject) for x in self.factors}, dict[Any, set[str]](), {}
        for site in sites:
            sources = {str(site.send.source)} & names
            for access in site.send.reads:
                sources |= held.get(access.edge) or {access.edge.name} & names
            found[site] = sources
            held |= dict.fromkeys((access.edge for access in site.send.writes), sources)
        return found

    def _note_readings(self, time: int, batch: Mapping[str, int]) -> None:
        """Keep the text of each reading in the window about a time, under ``time/batch``."""
        member = ",".join(map(str, batch.values()))
        first = max(0, min(time - self.window // 2, self.length - self.window))
        place = {**dict.fromkeys(self.problem.batch, 0), **batch}
        for when in range(first, first + self.window):
            if (when, member) in self._visited:
                continue
            self._visited.add((when, member))
            for name in self.readings:
                for number in self.members[name]:
                    variable, at, _ = self.variables[number]
                    values = self.readings.at(name, {**place, **at, TIME: when})
                    if values is not None:
                        key = f"{when if TIME in variable.over else ''}/{member}"
                        self._known[number][key] = text_of(variable, values)

    def _is_read(self, number: int) -> bool:
        variable = self.variables[number].subject
        return variable.name in self.readings and variable.kind != "input"

    def _shape(self, shape: Any, captions: bool) -> dict[str, Any]:
        factor = shape.kind == "factor"
        found = {"factor": factor, "index": self._number(shape.subject, shape.place)}
        found |= {"time": shape.place.get(TIME), "xy": shape.xy.round(3).tolist()}
        if not factor:
            return found | {"note": shape.note and f"each {shape.note}"}
        ends = {ref.step >= 0 for ref in shape.subject.refs if isinstance(ref.step, int)}
        return found | {"ends": list(ends), "caption": captions and shape.caption.round(3).tolist()}


def _agree(one: Mapping[str, int], other: Mapping[str, int]) -> bool:
    return all(other.get(dim, i) == i for dim, i in one.items())
