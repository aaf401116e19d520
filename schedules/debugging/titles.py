"""Who sends each message, to whom, in which pass and where, in the user's words.

A message's `Family` may know its route. Otherwise the route is read from the program: an edge is
named ``sender -> receiver`` or ``kind(variables)``, and a send without a source passes on what it
reads.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Loop, Repeat
from factorgraph.factor import Factor
from factorgraph.families import Link, Route, listed
from factorgraph.schedules.debugging import recomputed
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.stepping.sites import Site, SiteIndex, stem, unnumbered
from factorgraph.variables import TIME, Ref, mention_pattern


class Heading(NamedTuple):
    """What `Step` says of one message; see its attributes."""

    sender: str
    receiver: str
    pass_name: str
    where: str
    title: str
    links: tuple[Link, ...]


class Titles:
    """The headings of the messages of one run."""

    def __init__(self, sites: SiteIndex, problem: Problem) -> None:
        self._sites, self._problem = sites, problem
        self._known: dict[Site, tuple[str, str]] = {}
        self._mention = mention_pattern(problem.template.variables)
        self._data_dims = {*problem.axes.sizes, TIME}

    @classmethod
    def of(cls, cursor: Cursor) -> "Titles":
        """Return those of a cursor's run, which its copies share."""
        return _kept(cursor.sites, "titles", lambda: cls(cursor.sites, cursor.problem))

    def heading(self, sent: Sent) -> Heading:
        """Return the heading of a message. No two of a run have the same title."""
        site, message = sent.site, sent.writes[0]
        route = message.family.route(message.value) or Route(self._links(sent))
        sender, receiver = self._ends(site)
        rank = None if route.loops else self._ranks.get(site)
        sender = sender if route.senders is None else listed(route.senders) or "no factor"
        receiver = receiver if route.receivers is None else listed(route.receivers) or "no variable"
        passes, places = [], []
        for loop in site.loops:
            index = sent.position[loop.dim]
            if loop.dim in route.loops:
                continue
            if isinstance(loop, Repeat):
                passes.append(f"{loop.dim} {index}")
            elif loop.dim in self._data_dims or len(self._sites.spans[loop]) > 1:
                places.append(self._place(loop, index))
        pass_name = ", ".join(filter(None, [*passes, _direction(site)]))
        where = ", ".join(places)
        when = ", ".join(filter(None, [pass_name, where]))
        title = f"{sender} -> {receiver}: {site.send.label}"
        title += (f" #{rank}" if rank else "") + (f" ({when})" if when else "")
        return Heading(sender, receiver, pass_name, where, title, tuple(route.links))

    def position(self, sent: Sent) -> dict[str, int]:
        """Return a message's position, with any one loop over a whole batch spelled out."""
        each = (self._spelled(loop, sent.position[loop.dim]) for loop in sent.site.loops)
        return {dim: i for at in each for dim, i in at.items()}

    def _spelled(self, loop: Loop, index: int) -> dict[str, int]:
        batch, shape = self._problem.batch, self._problem.batch_shape
        own = batch and loop.dim not in self._data_dims and loop in self._sites.program.steps
        if own and len(self._sites.spans[loop]) == np.prod(shape):
            return dict(zip(batch, map(int, np.unravel_index(index, shape)), strict=True))
        return {loop.dim: index}

    def _place(self, loop: Loop, index: int) -> str:
        axes = self._problem.axes
        return ", ".join(
            f"{dim} {i}" + (f" ({name})" if (name := axes.name(dim, i)) != i else "")
            for dim, i in self._spelled(loop, index).items()
        )

    def _ends(self, site: Site) -> tuple[str, str]:
        if site not in self._known:
            self._known[site] = self._read_ends(site)
        return self._known[site]

    def _read_ends(self, site: Site) -> tuple[str, str]:
        name, source = site.edge.name, site.send.source
        sender, arrow, receiver = name.rpartition(" -> ")
        if arrow:
            return sender, receiver
        if isinstance(source, Factor) and stem(name) == stem(str(source)):
            return name, listed(map(str, self._addressed(source))) or "the evidence"
        about = name
        if stem(name) != name:
            about = unnumbered(name).partition("(")[2][:-1].strip() or "the evidence"
        senders = [self._origin(access.edge, site) for access in site.send.reads]
        if about == name and TIME in site.dims:  # such as a collapse: of what it reads
            joint = (x for x in filter(None, senders) if stem(x) in ("forward", "update"))
            if variables := listed(v for x in joint for v in self._mention.findall(x)):
                about = f"{name}({variables})"
        sender = listed(filter(None, senders)) or str(source or "the schedule")
        if TIME in site.dims and about != "the evidence":
            if stem(name) == "forward":
                return about, f"{about} at the next step"
            if stem(name) == "backward" and site.backward:
                return about, f"{about} at the step before"
        return sender, about

    def _origin(self, edge: Edge, reader: Site) -> str | None:
        """Return the name of where an input comes from; None for a coefficient or the like."""
        writers = self._sites.writers.get(edge)
        if writers is None:
            named = edge.name.startswith("data ") or stem(edge.name) != edge.name
            return edge.name if named and edge.view is not None else None
        if edge is reader.edge and not edge.dims:
            return None
        return edge.name.rpartition(" -> ")[0] or edge.name

    def _addressed(self, factor: Factor) -> list[Ref]:
        """Return whom a factor's table is for: its child, or else its variables without data."""
        problem = self._problem
        hidden = [ref for ref in factor.refs if ref.variable.name not in problem.observed]
        child = [ref for ref in hidden if ref is factor.defines]
        return child or hidden or factor.refs

    @functools.cached_property
    def _ranks(self) -> dict[Site, int]:
        """Number the sends that would have one title at some position, from the second on."""
        alike, found = defaultdict[tuple[str, ...], list[Site]](list), dict[Site, int]()
        for site in self._sites.all:
            others = alike[(*self._ends(site), site.send.label, _direction(site))]
            ranks = [found.get(other, 1) for other in others if self._overlap(site, other)]
            if ranks:
                found[site] = max(ranks) + 1
            others.append(site)
        return found

    def _overlap(self, one: Site, other: Site) -> bool:
        spans = self._sites.spans
        return all(
            max(spans[a].start, spans[b].start) < min(spans[a].stop, spans[b].stop)
            for a in one.loops
            for b in other.loops
            if a.dim == b.dim and a.dim in self._data_dims
        )

    def _links(self, sent: Sent) -> Sequence[Link]:
        source, variables = sent.site.send.source, self._problem.template.variables
        named = self._mention.findall(self._ends(sent.site)[1])
        if not isinstance(source, Factor):
            place = sent.writes[0].place  # a backward message is about the step before its sender's
            return [
                Link(None, {}, name, _within(place, variables[name].over))
                for name in dict.fromkeys(named)
            ]
        refs = [ref for ref in source.refs if ref.variable.name in named]
        child = [ref for ref in refs if ref is source.defines]
        here = _within(sent.position, (*source.dims, TIME))
        return [
            Link(source, here, ref.variable.name, self._member(ref, sent.position))
            for ref in child or refs or source.refs
            if ref.variable.name in variables  # a schedule may bring some of its own
        ]

    def _member(self, ref: Ref, position: Mapping[str, int]) -> dict[str, int]:
        at, sizes = _within(position, ref.free), self._problem.axes.sizes
        if TIME in at:
            at[TIME] -= ref.delay
        fixed = {**ref.picks, TIME: ref.step}.items()
        return at | {d: i + sizes[d] if i < 0 else i for d, i in fixed if isinstance(i, int)}


def is_bookkeeping(sent: Sent, sites: SiteIndex) -> bool:
    """Tell whether a message is the engine's own business, or joins no members at all."""
    if sent.site in hidden(sites):
        return True
    message = sent.writes[0]
    return message.family.members(message.value) == ()


def hidden(sites: SiteIndex) -> set[Site]:
    """Return the sends that are marked as bookkeeping, and those that only repeat others."""

    def found() -> set[Site]:
        return recomputed.repeating(sites) | {site for site in sites.all if site.send.bookkeeping}

    return _kept(sites, "hidden", found)


def _kept(sites: SiteIndex, name: str, make: Callable[[], Any]) -> Any:
    if name not in sites.notes:
        sites.notes[name] = make()
    return sites.notes[name]


def _direction(site: Site) -> str:
    if site.send.pass_name or TIME not in site.dims:
        return site.send.pass_name
    return "backward" if site.backward or stem(site.edge.name) == "backward" else "forward"


def _within(position: Mapping[str, int], dims: Sequence[str]) -> dict[str, int]:
    return {dim: int(position[dim]) for dim in dims if dim in position}
