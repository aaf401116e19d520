"""One number for each member of each variable, and the data in that numbering."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.data.series import MISSING
from factorgraph.data.unread import unread
from factorgraph.indexes.axes import Axes
from factorgraph.results.beliefs import Axis
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable, written


class Span(NamedTuple):
    """The positions at which some references all exist: `shape` along `dims`, from step `start`."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        """The number of positions."""
        return math.prod(self.shape)

    def along(self, dim: str) -> Any:
        """Return the position along one dimension, as an array that broadcasts to `shape`."""
        first = self.start if dim == TIME else 0
        if dim not in self.dims:
            return first
        axis = self.dims.index(dim)
        return (first + np.arange(self.shape[axis])).reshape(-1, *[1] * (len(self.dims) - axis - 1))


_ONCE = Span((), (), 0)


class Sites:
    """A *site* is one member of a variable at one step; a *cell*, one of its states or components.

    A variable's sites are consecutive, in the order of its `over`, and so are a site's cells.
    Arrays of data and results have one leading axis, for all the batch's dimensions together.

    Attributes
    ----------
    count, cells
        How many sites and cells there are.
    first
        Each variable's first site, by name.
    owner, size, discrete
        For each site: its variable's position in `variables`, its cells, and whether it has states.
    start
        Each site's first cell, and then the number of cells.
    single, any_real
        The discrete sites that have only one state, and whether any site is not discrete.
    """

    def __init__(self, template: Template, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self.variables = list(template.variables.values())
        members = [math.prod(self.shape(variable)) for variable in self.variables]
        self.count = sum(members)
        self.cells = sum(n * v.size for n, v in zip(members, self.variables, strict=True))
        memory.require(
            32 * self.count + 8 * self.cells,
            f"Writing the graph out as {self.count:,} variables",
            "Split the data into parts.",
        )
        firsts = np.cumsum([0, *members]).tolist()
        self.first = dict(zip(template.variables, firsts, strict=False))
        self._last = dict(zip(template.variables, firsts[1:], strict=True))
        self.owner = np.repeat(np.arange(len(members)), members)
        self.size = np.array([v.size for v in self.variables], int)[self.owner]
        self.discrete = np.array([v.kind == "discrete" for v in self.variables], bool)[self.owner]
        self.start = np.concatenate([[0], np.cumsum(self.size)])
        self.single = np.flatnonzero(self.discrete & (self.size == 1))
        self.any_real = not self.discrete.all()

    @functools.cached_property
    def tables(self) -> dict[Any, tuple[slice, tuple[Axis]]]:
        """For each single discrete variable, by name: its cells and the axis that labels them."""
        starts = self.start.tolist()
        return {
            v.name: (
                slice(at := starts[self.first[v.name]], at + v.size),
                (Axis(v.name, v.labels),),
            )
            for v in self.variables
            if v.kind == "discrete" and not v.over
        }

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The step of each site; zero for one that is not over time."""
        found = np.zeros(self.count, int)
        for v in self.variables:
            if TIME in v.over:
                found[self.of(v.name)] = np.indices(self.shape(v))[v.over.index(TIME)].ravel()
        return found

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the lengths of a variable's dimensions."""
        return tuple(map(self.sizes.__getitem__, variable.over))

    def of(self, name: str) -> slice:
        """Return the sites of a variable."""
        return slice(self.first[name], self._last[name])

    def cells_of(self, name: str) -> slice:
        """Return the cells of a variable."""
        return slice(self.start[self.first[name]], self.start[self._last[name]])

    def cells_at(self, sites: Any) -> np.ndarray:
        """Return the cells (..., size) of some sites (...) of one size."""
        return self.start[sites][..., None] + np.arange(self.size[np.ravel(sites)[0]])

    def sites_at(self, cells: Any) -> np.ndarray:
        """Return the site that each of some cells belongs to."""
        return np.searchsorted(self.start, cells, "right") - 1

    def mask(self, names: Any) -> np.ndarray:
        """Return which sites belong to the named variables."""
        return np.array([v.name in names for v in self.variables], bool)[self.owner]

    def unread(self, template: Template) -> np.ndarray:
        """Return which cells of the real variables no factor reads."""
        found = np.zeros(self.cells, bool)
        for variable in self.variables:
            if variable.kind == "real":
                found[self.cells_of(variable.name)] = unread(template, variable, self.sizes).ravel()
        return found

    def variable(self, site: int) -> Variable:
        """Return the variable that a site belongs to."""
        return self.variables[self.owner[site]]

    def place(self, site: int) -> dict[str, int]:
        """Return a site's position along each of its variable's dimensions."""
        variable = self.variable(site)
        place = np.unravel_index(site - self.first[variable.name], self.shape(variable))
        return dict(zip(variable.over, map(int, place), strict=True))

    def name(self, site: int, axes: Axes | None = None) -> str:
        """Return a site as a user would write it, with any labels that its plates have."""
        at, labels = self.place(site), axes.coords if axes else {}
        step = at.pop(TIME, None)
        members = [
            labels[d][i] if d in labels and labels[d].is_unique else i for d, i in at.items()
        ]
        return written(self.variable(site).name, members, 0, step)

    def span(self, refs: Sequence[Ref], dims: Sequence[str], entries: Mapping[str, int]) -> Span:
        """Return where, along `dims`, all of some references exist."""
        if not dims and TIME not in self.sizes:
            return _ONCE
        fixed = [ref.step for ref in refs if ref.step is not None]
        if TIME in dims:
            start = max([0, *(ref.delay for ref in refs), *fixed])
        else:
            start = max([0, *(step % self.sizes[TIME] for step in fixed)])
        lengths = [(entries.get(dim) or self.sizes[dim]) - start * (dim == TIME) for dim in dims]
        return Span(tuple(dims), tuple(max(n, 0) for n in lengths), start)

    def locate(self, ref: Ref, span: Span, index_dim: Callable[[Any], str] | None) -> list[Any]:
        """Return the site of a reference at each position, as an array that broadcasts.

        There is one such array, or one for each joint state of the variables that pick the member.
        """
        site: Any = self.first[ref.variable.name]
        stride, choices = 1, [0]
        for dim in reversed(ref.variable.over):
            at, n = ref.picks.get(dim), self.sizes[dim]
            if dim == TIME:
                place = span.along(dim) - ref.delay if ref.step is None else ref.step % n
            elif at is None:
                place = span.along(dim)
            elif isinstance(at, int):
                place = at % n
            elif isinstance(at, Ref):
                place = 0
                choices = [k * stride + x for k in range(at.variable.size) for x in choices]
            else:
                assert index_dim is not None
                place = np.asarray(at, int)[span.along(index_dim(at))] % n
            site, stride = site + place * stride, stride * n
        return [site] if len(choices) == 1 else [site + x for x in choices]

    def states(self, problem: Problem) -> np.ndarray:
        """Return the observed state codes, (batch, sites); -1 where there is none."""
        return self._gathered(problem, True, np.full((*problem.batch_shape, self.count), MISSING))

    def readings(self, problem: Problem) -> np.ndarray:
        """Return the data of real variables and inputs, (batch, cells); NaN where there is none."""
        return self._gathered(problem, False, np.full((*problem.batch_shape, self.cells), np.nan))

    def _gathered(self, problem: Problem, discrete: bool, into: np.ndarray) -> np.ndarray:
        variables, batch = problem.template.variables, problem.batch
        for name, values in problem.values.items():
            if (variables[name].kind == "discrete") == discrete:
                own = problem.observed[name].batch
                lead = [problem.axes.sizes[dim] if dim in own else 1 for dim in batch]
                place = self.of(name) if discrete else self.cells_of(name)
                into[..., place] = values.reshape(*lead, -1)
        return into.reshape(math.prod(into.shape[:-1]), into.shape[-1])


def batch_place(problem: Problem, member: int) -> str:
    """Return where a member stands in the batch, for a message; nothing if there is no batch."""
    place = zip(problem.batch, np.unravel_index(member, problem.batch_shape), strict=True)
    return " at " * bool(problem.batch) + ", ".join(problem.axes.label(d, int(i)) for d, i in place)
