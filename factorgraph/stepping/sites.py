"""Addresses: where a message stands in the order of a run, found without running anything.

An address alternates a step's place in its list with the turn of the loop that it is in, and ends
with the send's place. Turns of a reversed loop are negated, so addresses sort in the order of the
run, and a prefix sorts before all that it begins.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from factorgraph.engine.program import Access, Edge, Loop, Program, Repeat, Send, Shift, Step
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import UnknownNameError
from factorgraph.families import family_of

Address: TypeAlias = tuple[float, ...]
#: Ends an address that lies after everything with the same beginning.
AFTER = math.inf


def turn(loop: Loop, index: float) -> float:
    """Return the turn of a loop's index; also the index of a turn."""
    return -index if loop.reverse else index


def just_before(address: Address) -> Address:
    """Return a bound that takes in every message before an address, and none that it begins."""
    return (*address[:-1], address[-1] - 1, AFTER)


def unnumbered(name: str) -> str:
    """Return an edge's name without the ``#2`` that tells it from another."""
    return re.sub(r"(?<=\)) #\d+$", "", name)


def stem(name: str) -> str:
    """Return an edge's name without its brackets: ``forward`` for ``forward(s, x)``."""
    return name.partition("(")[0].strip() if unnumbered(name).endswith(")") else name


@dataclass(frozen=True, eq=False)
class Site:
    """A send as written: its number in the printed table, its loops and its places in them."""

    send: Send
    number: int
    loops: tuple[Loop, ...]
    places: tuple[int, ...]

    @property
    def edge(self) -> Edge:
        """The edge of the message that a step shows."""
        return self.send.writes[0].edge

    @property
    def dims(self) -> tuple[str, ...]:
        """The dimensions of the loops around the send."""
        return tuple(loop.dim for loop in self.loops)

    @property
    def backward(self) -> bool:
        """Whether any of its loops runs in reverse."""
        return any(loop.reverse for loop in self.loops)

    def address(self, position: Mapping[str, int]) -> Address:
        """Return the address of its message at an index of each loop."""
        pairs = zip(self.places, self.loops, strict=False)
        turns = [x for place, loop in pairs for x in (place, turn(loop, position[loop.dim]))]
        return (*turns, self.places[-1])


class SiteIndex:
    """The sites of a program, and searches among the messages that they send on one workspace."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self.program = program
        self.spans = {loop: workspace.span(loop) for loop in program.loops}
        found = enumerate(_written(program.steps, (), ()), 1)
        self.all = [Site(send, number, loops, places) for number, (send, loops, places) in found]
        self._by_places = {site.places: site for site in self.all}
        self.writers: dict[Edge, list[tuple[Site, Access]]] = {}
        for site in self.all:
            for access in site.send.writes:
                self.writers.setdefault(access.edge, []).append((site, access))
        #: What others have worked out about these sites, by name.
        self.notes: dict[str, Any] = {}
        self._by_view = {edge.view: edge for edge in program.edges if edge.view is not None}

    def __getitem__(self, address: Address) -> Site:
        return self._by_places[address[::2]]  # type: ignore[index]

    def edges(self, name: str | Edge) -> list[Edge]:
        """Return the edges with a name, or else those whose `stem` or sender it is."""
        edges = self.program.edges
        found = [edge for edge in edges if name in (edge, edge.name)]
        found = found or [
            edge for edge in edges if name in (stem(edge.name), edge.name.rpartition(" -> ")[0])
        ]
        if not found:
            known = dict.fromkeys(edge.name for edge in (*self.writers, *edges))
            raise UnknownNameError("edge", name, known, " in this schedule")
        return found

    def writing(self, name: str | Edge | None) -> list[Site]:
        """Return the sites that write some named edges; all sites for None."""
        if name is None:
            return self.all
        return [site for edge in self.edges(name) for site, _ in self.writers.get(edge, ())]

    def against(self, edge: Edge) -> Edge | None:
        """Return the edge that an edge's messages are relative to; see `Family.against`."""
        other = family_of(edge).against
        return other and self._by_view[other.view]  # a stream runs on copies of a chain's edges

    def only_position(self, edge: Edge) -> dict[str, int]:
        """Return the position of a stored edge along the loops in which it is written just once."""
        writers = self.writers.get(self.against(edge) or edge, ())
        if edge.local or len(writers) != 1:
            return {}
        spans = {loop.dim: self.spans[loop] for loop in writers[0][0].loops}
        return {dim: s[0] for dim, s in spans.items() if len(s) == 1 and dim not in edge.dims}

    def nearest(
        self, site: Site, position: Mapping[str, int], bound: Address, later: bool
    ) -> Address | None:
        """Return a site's first address after `bound`, or its last up to it, at a position."""
        if not set(position) <= set(site.dims):
            return None
        options: list[range] = []
        for place, loop in zip(site.places, (*site.loops, None), strict=True):
            options.append(range(place, place + 1))
            if loop is not None:
                span = self.spans[loop]
                if loop.dim in position:
                    at = position[loop.dim]
                    span = range(at, at + (at in span))
                options.append(range(1 - span.stop, 1 - span.start) if loop.reverse else span)
        return _nearest(options, bound, later) if all(options) else None

    def last_write(
        self, edges: Sequence[Edge], place: Mapping[str, int], bound: Address
    ) -> tuple[Address, Access] | None:
        """Return the latest send up to `bound` that may have written a message at a place."""
        found = []
        for edge in edges:
            fixed = self.only_position(edge)
            for site, access in self.writers.get(edge, ()):
                position = _sending(access, place, fixed)
                if position is not None:
                    address = self.nearest(site, position, bound, later=False)
                    found += [(address, access)] if address else []
        return max(found, key=lambda pair: pair[0], default=None)

    def extent(self, address: Address, by: str, along: Sequence[str]) -> tuple[Address, Address]:
        """Return the bounds of the slice or sweep around a message.

        `along` lists the dimensions of the data; a loop over any other is one of iterations.
        """
        site = self[address]
        depths = range(len(site.loops))
        rounds = [d for d in depths if _iterates(site.loops[d], along)]
        scans = [d for d in depths if d not in rounds]
        timed = [d for d in scans if site.dims[d] == "time"] or scans[-1:]
        if chosen := (timed or rounds[-1:] if by == "slice" else rounds[:1]):
            prefix = address[: 2 * chosen[0] + 2]
            return prefix, (*prefix, AFTER)
        if by == "slice":
            return address, address
        depth = timed[0] if timed else 0
        siblings = site.loops[depth - 1].body if depth else self.program.steps
        first = last = site.places[depth]
        while first and self._continues(siblings[first - 1], siblings[first]):
            first -= 1
        while last + 1 < len(siblings) and self._continues(siblings[last], siblings[last + 1]):
            last += 1
        return (*address[: 2 * depth], first), (*address[: 2 * depth], last, AFTER)

    def _continues(self, one: Step, other: Step) -> bool:
        """Tell whether two steps in a row belong to one sweep."""
        if not isinstance(one, Loop) or not isinstance(other, Loop):
            return not isinstance(one, Loop) and not isinstance(other, Loop)
        first, second = self.spans[one], self.spans[other]
        if not first or not second:
            return one.reverse == other.reverse
        if one.dim != other.dim:
            return False
        if one.reverse == other.reverse:
            return second.stop == first.start if one.reverse else first.stop == second.start
        return other.reverse and len(one.body) == len(first) == 1  # it only turns around


def _iterates(loop: Loop, along: Sequence[str]) -> bool:
    return isinstance(loop, Repeat) or loop.dim not in along


def _written(
    steps: Sequence[Step], loops: tuple[Loop, ...], places: tuple[int, ...]
) -> Iterator[tuple[Send, tuple[Loop, ...], tuple[int, ...]]]:
    for place, step in enumerate(steps):
        if isinstance(step, Loop):
            yield from _written(step.body, (*loops, step), (*places, place))
        else:
            yield step, loops, (*places, place)


def _sending(
    access: Access, place: Mapping[str, int], fixed: Mapping[str, int]
) -> dict[str, int] | None:
    """Return the loop indices at which an access reaches a place, or None if it never does."""
    own, found = dict(zip(access.edge.dims, access.positions, strict=True)), {}
    for dim, index in place.items():
        at = own.get(dim, fixed.get(dim, Shift()))
        if isinstance(at, Shift):
            found[at.of or dim] = index - at.by
        elif isinstance(at, int) and at >= 0 and at != index:
            return None
    return found


def _nearest(options: Sequence[range], bound: Address, later: bool) -> Address | None:
    """Search the product of some ranges, in lexicographic order, from a bound."""
    end = 0 if later else -1
    if not options:
        return None if later else ()
    if not bound:
        return tuple(each[end] for each in options) if later else None
    first, *rest = options
    if abs(bound[0]) != AFTER and int(bound[0]) in first:
        tail = _nearest(rest, bound[1:], later)
        if tail is not None:
            return (bound[0], *tail)
    head = max(first[0], bound[0] + 1) if later else min(first[-1], bound[0] - 1)
    return (head, *(each[end] for each in rest)) if first[0] <= head <= first[-1] else None
