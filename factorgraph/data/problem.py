"""A graph together with its data and parameter values: what a schedule is asked to solve."""

import copy
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from factorgraph.coefficients import Values
from factorgraph.data import clocks, occurrences, series, steps, varying
from factorgraph.data.unread import unread
from factorgraph.errors import DataError, UnknownNameError
from factorgraph.expressions import Coefficient
from factorgraph.graph import Graph, require_graph
from factorgraph.indexes.axes import Axes
from factorgraph.indexes.matching import Along, is_a
from factorgraph.template import Template
from factorgraph.variables import GAP, TIME, Variable


class Observed(NamedTuple):
    """What a schedule needs to know of a variable's data, short of the values.

    `gaps` tells whether entries are missing: none, the same ones across the batch, or any.
    """

    batch: tuple[str, ...]
    gaps: Literal["none", "shared", "any"]


@dataclass(frozen=True)
class Problem:
    """Checked, private copies of everything that one call was given.

    Attributes
    ----------
    template
        The graph at the time of the call.
    values
        Data by variable, as (its batch dimensions, its own, components if it is real). Missing
        entries are NaN, or -1 among state codes.
    observed
        The form of each of `values`.
    axes
        Sizes and labels of time, the plates and the batch.
    batch
        The dimensions along which the data hold independent problems.
    numbers
        The arrays of coefficients that differ, for this call, from the graph's own.
    given, parameters
        The data and parameter values as they came, from which a longer problem can be made.
    partial
        Set by a schedule that learns: the variables whose rows may lack only some components.
    compiled
        The executor that the call asked for, which every later question about its result uses too.
    """

    template: Template
    values: Mapping[str, np.ndarray]
    observed: Mapping[str, Observed]
    axes: Axes
    batch: tuple[str, ...]
    numbers: Mapping[Coefficient, np.ndarray]
    given: Mapping[str, series.Series]
    parameters: Mapping[str, Any]
    partial: frozenset[str] = field(default=frozenset(), kw_only=True)
    compiled: bool | None = field(default=None, kw_only=True)

    @classmethod
    def read(
        cls,
        graph: Graph | Template,
        data: Any = None,
        sizes: Mapping[str, int] | None = None,
        parameters: Mapping[str, Any] | None = None,
        order: Mapping[str, Along] | None = None,
        compiled: bool | None = None,
    ) -> "Problem":
        """Check a call's arguments against a graph; see `factorgraph.infer`.

        `order` has, for some dimensions, the labels of another problem that this one must match.
        """
        template = graph if isinstance(graph, Template) else require_graph(graph).template
        axes = Axes()
        given, overrides = read_series(template, data), template.overrides(parameters)
        axes.expected, times = {**template.picked, **order} if order else template.picked, None
        if template.continuous:
            given, times = clocks.on_one_clock(template, given, _timed(template, overrides))
        elif template.period is not None:
            given, times = steps.spread(template, given, _timed(template, overrides))
        for owner, dim, labels in template.indices:
            places = np.arange(len(labels))
            if axes.admit(places, [dim], {dim: labels}, owner) is not places:
                raise DataError(f"{owner} lists {dim!r} in an order of its own. Reindex it.")
        every = (dim for each in given.values() for dim in each.dims)
        batch = tuple(dict.fromkeys(dim for dim in every if dim not in template.dims))
        values, observed = {}, {}
        for name, each in given.items():
            variable, own = template.variables[name], tuple(d for d in batch if d in each.dims)
            array = axes.admit(each.array, each.dims, each.coords, repr(name))
            if len(own) > 1:
                array = np.moveaxis(array, [each.dims.index(dim) for dim in own], range(len(own)))
            if variable.kind == "input":
                array = _complete(template, variable, array, len(own), axes)
            values[name], observed[name] = array, Observed(own, _gaps(array, len(own)))
        if template.read_together:
            require_read_together(template, values)
        if not (sizes is None or isinstance(sizes, Mapping)):
            raise DataError(f"sizes= maps names to lengths, as {{'time': 9}}; not {sizes!r}.")
        for dim, size in (sizes or {}).items():
            if dim not in template.dims:
                raise UnknownNameError("dimension", dim, template.dims, " in the graph")
            if not isinstance(size, int | np.integer):
                raise DataError(f"sizes[{dim!r}] must be a whole number, not {size!r}.")
            axes.fix(dim, int(size), "sizes=")
        if times is not None:
            axes.admit(np.empty(len(times)), [TIME], {TIME: times}, "the graph's arrays")
        numbers = _numbers(template, axes, overrides, times is not None)
        _check_sizes(template, axes)
        if template.clocked and GAP not in given and (gap := clocks.fixed_gap(template)):
            given[GAP] = series.Series(np.full((axes.sizes[TIME], 1), gap), (TIME,))
            values[GAP], observed[GAP] = given[GAP].array, Observed((), "none")
        for name in template.split - values.keys():
            variable = template.variables[name]
            shape = (*axes.shape(variable.over), variable.size)
            values[name] = np.full(shape, np.nan)
            observed[name] = Observed((), _gaps(values[name], 0))
        if template.step is None and TIME in axes.coords:
            steps.require_regular(template, axes.coords[TIME], values)
        problem = cls(
            template,
            values,
            observed,
            axes,
            batch,
            numbers,
            given,
            copy.deepcopy(dict(parameters)) if parameters else {},
            compiled=compiled,
        )
        if template.counting:
            occurrences.require_enough_trials(problem)
        for factor in template.varying:
            varying.require_valid(problem, factor)
        return problem

    @property
    def sizes(self) -> dict[str, int]:
        """The lengths of time and the plates."""
        return {dim: self.axes.sizes[dim] for dim in self.template.dims}

    @property
    def plates(self) -> dict[str, int]:
        """The lengths of the plates."""
        return {dim: self.axes.sizes[dim] for dim in self.template.dims if dim != TIME}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The lengths of the batch's dimensions."""
        return self.axes.shape(self.batch)

    @property
    def needs_moment_matching(self) -> bool:
        """Whether an unknown real is read by a factor that is not linear and has `tilted`."""
        return not all(map(self.settled, self.template.curved))

    def number(self, coefficient: Coefficient) -> np.ndarray:
        """Return a coefficient's array for this call."""
        return self.numbers.get(coefficient, coefficient.values.array)

    def dims_of(self, name: str) -> tuple[str, ...]:
        """Return the dimensions of a variable's `values`, less any axis of components."""
        return (*self.observed[name].batch, *self.template.variables[name].over)

    def lacking_axes(self, name: str) -> list[int]:
        """Return the axes of the batch that a variable's `values` lack."""
        return [i for i, dim in enumerate(self.batch) if dim not in self.observed[name].batch]

    def present(self, name: str) -> np.ndarray:
        """Return where along those dimensions a variable has any data."""
        gaps = missing(self.values[name])
        discrete = self.template.variables[name].kind == "discrete"
        return ~np.asarray(gaps if discrete else gaps.all(-1))

    def require_inputs(self) -> None:
        """Raise unless every input that a factor reads has data."""
        for name, variable in self.template.variables.items():
            if variable.kind == "input" and name not in self.values and self.template.refs[name]:
                if name == GAP:
                    raise clocks.no_times()
                raise DataError(f"The input {name!r} is read by a factor. Give it in the data.")

    def with_values(self, values: Mapping[str, np.ndarray], batch: tuple[str, ...]) -> "Problem":
        """Return the problem with other data for some variables, led by the dimensions `batch`."""
        forms = {name: Observed(batch, _gaps(array, len(batch))) for name, array in values.items()}
        return replace(self, values={**self.values, **values}, observed={**self.observed, **forms})

    def replaced(self, **fields: Any) -> Self:
        """Return a copy with other fields, at a fraction of the cost of `dataclasses.replace`."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), **fields)
        return clone

    def uncertain(self, names: Iterable[str]) -> "Problem":
        """Return the problem with complete data treated as if they had gaps, so as variables."""
        full = [name for name in names if self.complete(name)]
        changed = {name: self.observed[name]._replace(gaps="shared") for name in full}
        return replace(self, observed={**self.observed, **changed})

    def complete(self, name: str) -> bool:
        """Tell whether a variable is known everywhere."""
        return name in self.observed and self.observed[name].gaps == "none"

    def settled(self, name: str) -> bool:
        """Tell whether a variable needs no belief: it is complete, or its one factor skips gaps."""
        if name not in self.observed or self.complete(name):
            return name in self.observed
        return name in self.template.skippable

    @property
    def unknown(self) -> list[Variable]:
        """The variables, other than inputs, that are not `settled`."""
        variables = self.template.variables.items()
        return [v for name, v in variables if v.kind != "input" and not self.settled(name)]

    @property
    def form(self) -> tuple[Any, ...]:
        """What a bound schedule depends on, apart from the graph and the sizes."""
        return self.batch, frozenset(self.observed.items()), self.partial


@dataclass(frozen=True)
class Chunk(Problem):
    """A part of a batch. `offsets` has the position of its first member along each dimension."""

    offsets: Mapping[str, int]


def missing(array: np.ndarray) -> np.ndarray:
    """Return where the entries of `Problem.values` are missing."""
    return np.isnan(array) if array.dtype == float else array == series.MISSING


def partly_missing(array: np.ndarray) -> bool:
    """Tell whether any row of a variable's data lacks some of its components, but not all."""
    if array.dtype != float:
        return False
    absent = np.isnan(array)
    return bool((absent.any(-1) > absent.all(-1)).any())


def require_read_together(template: Template, values: Mapping[str, np.ndarray]) -> None:
    """Raise where a gap in one variable would take a factor out along with another's reading."""
    for factor, one, other in template.read_together:
        if one.name in values and other.name in values and one.over == other.over:
            gone, there = (np.isnan(values[v.name]).all(-1) for v in (one, other))
            if gone.shape == there.shape and (gone & ~there).any():
                raise DataError(
                    f"{factor} is left out where {one.name!r} is missing, which would drop the "
                    f"reading of {other.name!r} there. Give each reading a factor of its own, or "
                    f"if {other.name!r} is no reading, declare it with g.input."
                )


def _gaps(array: np.ndarray, batch_rank: int) -> Literal["none", "shared", "any"]:
    absent = missing(array)
    if not np.count_nonzero(absent):
        return "none"
    return "shared" if not batch_rank or (absent == absent[(0,) * batch_rank]).all() else "any"


def read_series(template: Template, data: Any) -> dict[str, series.Series]:
    """Return private copies of a call's data, by variable name."""
    if data is None:
        return {}
    if not isinstance(data, Mapping) and not is_a(data, "pandas", "DataFrame"):
        raise DataError(
            f"Data must map variable names to values, as in {{'y': readings}}, not be a "
            f"{type(data).__name__}. The variables are {list(template.variables)[:12]}."
        )
    found, items, merge = {}, data.items(), None
    if template.continuous or template.period is not None:
        merge = functools.partial(clocks.components, template)
    if not isinstance(data, Mapping):
        from factorgraph.data import cases

        items = cases.columns(template, data) if cases.holds_cases(template, data) else items
    for key, value in items:
        if template.clocked and isinstance(key, str) and key == TIME:
            found[GAP] = clocks.stamps(value)
            continue
        variable = template.variable(key)
        if variable.name in found or getattr(key, "variable", key) is not key:
            raise DataError(f"Give the data for {variable.name!r} once, under its plain name.")
        if variable.kind == "random":
            raise DataError(f"The random parameter {variable.name!r} takes a prior, not data.")
        if value is not None:
            found[variable.name] = each = series.read(
                variable, value, template.implied.get(variable.name, ()), merge
            )
            for dim in each.dims[: len(each.dims) - len(variable.over)]:
                if dim in template.dims or dim in template.variables:
                    raise DataError(
                        f"The data for {variable.name!r} have a dimension {dim!r}, which it is not "
                        "over. Declare it so, or give a batch dimension a name of its own."
                    )
    if template.counting:
        occurrences.require_counts(template, found)
    return found


def _complete(
    template: Template, variable: Variable, array: np.ndarray, lead: int, axes: Axes
) -> np.ndarray:
    """Return an input with zeros in the gaps that no factor reads, refusing any other gap."""
    absent = np.isnan(array)
    if not absent.any():
        return array
    sizes = dict(zip(variable.over, array.shape[lead:], strict=False))
    read = ~unread(template, variable, sizes)
    if (absent & read).any():
        index = np.argwhere(absent & read)[0][:-1]
        where = series.place(index)
        if TIME in variable.over and TIME in axes.coords:
            where += f" ({axes.coords[TIME][index[lead + variable.over.index(TIME)]]})"
        raise DataError(
            f"The input {variable.name!r} is missing at {where}. An input has no "
            "distribution: fill the gap, or declare it with g.real and give it a factor."
        )
    return np.where(absent, 0.0, array)


def _timed(template: Template, overrides: Mapping[Coefficient, Values]) -> dict[str, Any]:
    """Return the time labels of the coefficients that have any, by owner."""
    every = ((f, which, overrides.get(which, which.values)) for f, which in template.labelled)
    found: dict[str, Any] = {}
    for factor, which, values in every:
        if TIME in values.coords:
            owner = f"{which} in {factor}"
            owner += f" (number {len(found) + 1})" if owner in found else ""
            found[owner] = values.coords[TIME]
    return found


def _numbers(
    template: Template, axes: Axes, overrides: Mapping[Coefficient, Values], placed: bool
) -> dict[Coefficient, np.ndarray]:
    """Return the coefficients that differ from the graph's; `placed` ones are on their steps."""
    numbers = {which: values.array for which, values in overrides.items()}
    for factor, which in template.labelled:
        values = overrides.get(which, which.values)
        shared = [dim for dim in values.dims if dim in template.dims]
        lead = [values.dims.index(dim) for dim in shared]
        front = np.moveaxis(values.array, lead, range(len(lead)))
        coords = {dim: x for dim, x in values.coords.items() if not (placed and dim == TIME)}
        ordered = axes.admit(front, shared, coords, f"{which} in {factor}")
        if ordered is not front:
            numbers[which] = np.moveaxis(ordered, range(len(lead)), lead)
    return numbers


def _check_sizes(template: Template, axes: Axes) -> None:
    for factor in template.bound("indexed", lambda: [f for f in template.factors if f.entries]):
        for dim, size in factor.entries.items():
            if dim in template.dims and any(dim in ref.free for ref in factor.refs):
                axes.fix(dim, size, f"the index in {factor}")
    for dim in template.dims:
        least, ref = template.reach.get(dim, (None, None))
        if dim not in axes.sizes:
            if least is None or dim == TIME:
                raise DataError(f"Nothing gives the length of {dim!r}. Pass sizes={{{dim!r}: n}}.")
            axes.fix(dim, least, str(ref))
        if least is not None and least > axes.sizes[dim]:
            raise DataError(
                f"{ref} needs {least} entries along {dim!r}, but there are {axes.sizes[dim]}."
            )
