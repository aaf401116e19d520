"""Checking the data of one slice of time, and the form of problem that admits them."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data import clocks, series
from factorgraph.data.problem import Observed, Problem, read_series
from factorgraph.data.steps import on_coming_steps
from factorgraph.errors import DataError, FactorGraphError, GraphError
from factorgraph.expressions import Coefficient
from factorgraph.indexes.axes import untimed
from factorgraph.indexes.matching import Along, is_a
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable


def read(template: Template, data: Any) -> dict[str, series.Series]:
    """Return private copies of one slice's data: as for `infer`, without the axis of time."""
    if is_a(data, "pandas", "Series"):
        data = data.to_dict()
    instants = template.bound("one slice", lambda: _one_slice(template))
    return read_series(instants, data)


def split(
    template: Template, data: Any, steps: Any, now: int = -1, past: Any = None
) -> tuple[list[dict[str, Any]], Any]:
    """Return data that have an axis of time as the data of each of `steps` slices.

    They follow step `now`. `past` has the dates of the latest slices, if they had any. The slices'
    own times come back too, where an `SDE` reads them.
    """
    given, length = read_series(template, data), now + 1 if past is None else len(past)
    if template.clocked:
        given, times, steps = clocks.coming(template, given, past, length, steps)
    else:
        given, times = on_coming_steps(template, given, past, length, steps)[0], None
    rows: list[dict[str, Any]] = [{} for _ in range(steps)]
    for name, each in given.items():
        if TIME not in each.dims:
            rows[0][name] = each
            continue
        array = np.moveaxis(each.array, each.dims.index(TIME), 0)
        if len(array) != steps:
            raise DataError(f"The data for {name!r} have {len(array)} steps, not {steps}.")
        dims = untimed(each.dims)
        plain = not dims and array.dtype == float
        for t, row in enumerate(rows):
            if name not in template.held or not np.isnan(array[t]).all():
                row[name] = array[t] if plain else series.Series(array[t, ...], dims, each.coords)
    return rows, None if times is None else times[-steps:]


def blank(variable: Variable) -> float:
    """Return what stands for a missing entry of a variable's data."""
    return series.MISSING if variable.kind == "discrete" else np.nan


def ends(template: Template) -> bool:
    """Tell whether the graph's own arrays have an axis of time, and so run out."""
    return template.timed_arrays or any(TIME in factor.entries for factor in template.factors)


def first_problem(
    template: Template,
    given: Mapping[str, series.Series],
    sizes: Mapping[str, int],
    parameters: Mapping[str, Any],
    order: Mapping[str, Along] | None = None,
) -> Problem:
    """Return a problem without data, whose plates and batch are those of the first slice."""
    found = {
        dim: n
        for each in given.values()
        for dim, n in zip(each.dims, each.array.shape, strict=False)
    }
    plates = {dim: n for dim, n in found.items() if dim in template.dims} | dict(sizes)
    plates.pop(TIME, None)
    if TIME in template.dims and not ends(template):
        plates[TIME] = template.reach.get(TIME, (1,))[0]
    problem = Problem.read(template, None, plates, parameters, order)
    for name, each in given.items():
        problem.axes.admit(each.array, each.dims, each.coords, repr(name))
    batch = tuple(dim for dim in found if dim not in template.dims)
    return replace(problem, batch=batch, values={}, observed={}, given={})


def aligned(problem: Problem, given: Mapping[str, series.Series]) -> dict[str, np.ndarray]:
    """Return a slice's arrays as (batch, plates, components), in the problem's order of labels."""
    found = {}
    for name, each in given.items():
        if not each.dims and not problem.batch:
            found[name] = each.array
            continue
        if new := [dim for dim in each.dims if dim not in problem.axes.sizes]:
            raise DataError(
                f"The data for {name!r} have a dimension {new[0]!r} that the stream's first data "
                "lacked. A batch must be there from the first update."
            )
        axes = problem.axes
        array = axes.ordered(each.array, each.dims, each.coords, repr(name))
        # Labels that come after the first update label no result, but later ones must match them.
        for dim in each.coords.keys() - axes.coords.keys():
            labels = each.coords[dim]
            order = axes.expected.get(dim, Along()).order(labels)
            axes.expected = {**axes.expected, dim: Along(dim, (tuple(labels[order]),), True)}
        own = [dim for dim in problem.batch if dim in each.dims]
        array = np.moveaxis(array, [each.dims.index(dim) for dim in own], range(len(own)))
        found[name] = np.expand_dims(
            array, [i for i, d in enumerate(problem.batch) if d not in own]
        )
    return found


def overridden(problem: Problem, parameters: Mapping[str, Any]) -> Problem:
    """Return a problem without data in which some parameters have other values, for one step."""
    template = problem.template
    if not isinstance(parameters, Mapping):
        template.overrides(parameters)  # which refuses them
    for _, which in template.labelled:
        names = [each.name for each in which.parameters if each.name in parameters]
        if names and TIME in which.values.dims:
            raise GraphError(
                f"Parameter {names[0]!r} has an axis of time, so it takes no value for one step. "
                "Declare it without that axis."
            )
    merged, order = {**problem.parameters, **parameters}, problem.axes.orders(template.dims)
    return Problem.read(template, None, problem.sizes, merged, order)


def coefficients(template: Template) -> list[Coefficient]:
    """Return the coefficients that are made of parameters, in a fixed order."""
    return [which for f in template.factors for which in f.coefficients if which.parameters]


def with_known(problem: Problem, names: Collection[str]) -> Problem:
    """Return a problem whose data are the inputs and some other variables, all without gaps."""
    variables = problem.template.variables.items()
    known = [name for name, variable in variables if variable.kind == "input" or name in names]
    return replace(problem, observed=dict.fromkeys(known, Observed(problem.batch, "none")))


def with_gaps(problem: Problem, names: Iterable[str], given: Collection[str] = ()) -> Problem:
    """Return a problem that admits gaps in those of `names` that have data, or are `given` some."""
    variables, gappy = problem.template.variables, Observed(problem.batch, "any")
    changed = {
        name: gappy
        for name in names
        if variables[name].kind != "input" and (name in given or name in problem.observed)
    }
    return replace(problem, observed={**problem.observed, **changed}) if changed else problem


def at_time(error: FactorGraphError, t: int) -> FactorGraphError:
    """Return an error about a slice's data, saying which slice."""
    error.args = (f"At time {t}: {error.args[0]}", *error.args[1:])
    return error


def _one_slice(template: Template) -> Template:
    variables = {name: copy.copy(variable) for name, variable in template.variables.items()}
    for variable in variables.values():
        variable.over = untimed(variable.over)
    sliced = Template(variables, (), {}, implied=template.implied)
    sliced.dims = template.dims  # so that data with an axis of time are refused, not batched
    sliced.counting = template.counting
    return sliced
