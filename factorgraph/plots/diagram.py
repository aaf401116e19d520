"""A graph as shapes and links in the plane: its template, or unrolled along some dimensions."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from factorgraph.engine.program import Send
from factorgraph.errors import GraphError, TooLargeError, UnknownNameError
from factorgraph.factor import Factor
from factorgraph.plots.layout import arrange
from factorgraph.plots.shapes import Glyph, Wire
from factorgraph.variables import TIME, Ref, Variable, mention_pattern

#: The most variables and factors in one picture.
MOST_SHAPES = 5000


class Drawable(Protocol):
    """What a picture needs of a graph's `Template`."""

    @property
    def dims(self) -> Collection[str]:
        """The dimensions that variables are over."""

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables, by name."""

    @property
    def all_factors(self) -> Collection[Factor]:
        """The factors, with priors and costs."""


class Diagram:
    """The shapes and links of a graph, laid out.

    Parameters
    ----------
    template
        The graph.
    unroll
        How many members of time or of some plates to write out. A number stands for time.
    """

    def __init__(self, template: Drawable, unroll: int | Mapping[str, int] | None = None) -> None:
        self.sizes = dict(unroll) if isinstance(unroll, Mapping) else {}
        if unroll is not None and not isinstance(unroll, Mapping):
            self.sizes[TIME] = unroll
        for dim, size in self.sizes.items():
            if dim not in template.dims:
                raise UnknownNameError("dimension", dim, template.dims, " to unroll")
            if not isinstance(size, int | np.integer) or size < 1:
                raise GraphError(f"Unroll {dim!r} by a positive whole number, not {size!r}.")
        count = count_shapes(template, self.sizes)
        if count > MOST_SHAPES:
            raise TooLargeError(
                f"The picture would have {count:,} variables and factors, and the limit is "
                f"{MOST_SHAPES:,}. Unroll fewer steps or members, or draw the template."
            )
        self._variables: dict[tuple[Any, ...], Glyph] = {}
        for name, variable in template.variables.items():
            for place in _places({d: self.sizes[d] for d in variable.over if d in self.sizes}):
                rolled = ", ".join(dim for dim in variable.over if dim not in place)
                label = f"{name}{list(place.values()) or ''}"
                shape = Glyph(variable, place, variable.kind, label, rolled)
                self._variables[name, *place.values()] = shape
        self.variables = list(self._variables.values())
        self.factors: list[Glyph] = []
        self.links: list[Wire] = []
        for factor in template.all_factors:
            for place in _places(_extent(factor, self.sizes)):
                self._add(factor, place)
        self.floor = arrange(self.variables, self.links)
        self._mention = mention_pattern(template.variables)

    def site(self, send: Send, position: Mapping[str, int]) -> tuple[list[Glyph], list[Wire]]:
        """Return the shapes that a message concerns, and the links that it travels along.

        Its variables are those in the name of its edge: after an arrow, or else in brackets.
        Failing that, they are those of the edges that it reads.
        """
        name = send.writes[0].edge.name
        subject = name.rpartition(" -> ")[2] if " -> " in name else name.partition("(")[2] or name
        names = {*self._mention.findall(subject)}
        if isinstance(send.source, Ref):
            names.add(send.source.variable.name)
        if not names and send.source is None:
            names = {x for each in send.reads for x in self._mention.findall(each.edge.name)}

        def here(shape: Glyph) -> bool:
            return all(position.get(dim, i) == i for dim, i in shape.place.items())

        senders = [f for f in self.factors if f.subject.as_added is send.source and here(f)]
        variables = [v for v in self.variables if v.subject.name in names and here(v)]
        links = [link for link in self.links if link.factor in senders]
        towards = [link for link in links if link.variable in variables]
        if len(towards) > 1:
            towards = [link for link in towards if not link.note] or towards
        return [*senders, *variables], towards or links

    def _add(self, factor: Factor, place: dict[str, int]) -> None:
        shape, links = Glyph(factor, place, "factor", type(factor).__name__), dict[Any, Wire]()
        for ref in factor.refs:
            name = ref.variable.name
            dims = [dim for dim in ref.variable.over if dim in self.sizes]
            options = [self._members(factor, ref, dim, place) for dim in dims]
            found = [self._variables.get((name, *at)) for at in itertools.product(*options)]
            if None in found:  # the factor reaches outside the picture
                return
            note = "" if TIME in self.sizes else str(Ref(ref.variable, ref.delay, ref.step))
            for variable in filter(None, found):
                link = Wire(shape, variable, note[len(name) + 1 :], ref is factor.defines)
                links.setdefault((variable, link.note), link)
        if TIME in self.sizes and TIME not in place:
            steps = [link.variable.place.get(TIME, 0) for link in links.values()]
            shape.place = {**place, TIME: max(steps)}
        self.factors.append(shape)
        self.links += links.values()

    def _members(self, factor: Factor, ref: Ref, dim: str, place: Mapping[str, int]) -> list[int]:
        at, size = ref.step if dim == TIME else ref.picks.get(dim), self.sizes[dim]
        if at is None:
            return [place[dim] - (ref.delay if dim == TIME else 0)]
        if isinstance(at, Ref):
            return list(range(size))
        if not isinstance(at, int):
            members, entry = np.asarray(at), place[factor.index_dim(at)]
            at = int(members[entry]) if entry < len(members) else size
        return [at + size * (at < 0)]


def count_shapes(template: Drawable, sizes: Mapping[str, int]) -> int:
    """Return how many variables and factors a graph has, with some dimensions written out."""
    variables = (math.prod(sizes.get(d, 1) for d in x.over) for x in template.variables.values())
    return sum(variables) + sum(math.prod(_extent(f, sizes).values()) for f in template.all_factors)


def _extent(factor: Factor, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the dimensions along which a factor is written out."""
    picked = [
        factor.index_dim(at)
        for ref in factor.refs
        for dim, at in ref.picks.items()
        if dim in sizes and not isinstance(at, int | Ref)
    ]
    own = {dim: sizes[dim] for dim in factor.dims if dim in sizes}
    return {dim: factor.entries[dim] for dim in picked} | own


def _places(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    for index in np.ndindex(*sizes.values()):
        yield dict(zip(sizes, index, strict=True))
