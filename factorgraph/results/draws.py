"""Draws of a graph's variables: the batch dimension that they lie along, and their labels."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.engine.tree import Array
from factorgraph.errors import DataError
from factorgraph.labels import unused
from factorgraph.options import require_count
from factorgraph.results.explanation import labelled_values

if TYPE_CHECKING:
    import xarray as xr

#: The dimension along which draws lie. It is labelled "sample", which may be the user's too.
SAMPLE = "each sample"
#: Arrays the size of the draws that are alive at once: the noise, the draws and their labels.
COPIES = 3


def with_draws(problem: Problem, n: int | None) -> Problem:
    """Return the problem with a first batch dimension for n draws."""
    if n is not None:
        require_count(n, "n", error=DataError)
    sizes, variables = problem.axes.sizes, problem.template.variables.values()
    numbers = sum(
        math.prod(sizes[dim] for dim in (*problem.batch, *v.over)) * (v.kind != "real" or v.size)
        for v in variables
        if not problem.complete(v.name)
    )
    nbytes = 8 * COPIES * numbers * int(n or 1)
    memory.require(nbytes, f"Drawing {n or 1:,} x {numbers:,} values", "Draw fewer at a time.")
    return replace(
        problem, axes=problem.axes.replaced(SAMPLE, n or 1), batch=(SAMPLE, *problem.batch)
    )


def labelled_draws(
    problem: Problem, values: Mapping[str, Array], n: int | None, rng: Any = None
) -> "dict[str, xr.DataArray]":
    """Label draws, by variable, in the form that `factorgraph.infer` takes as data.

    With `rng`, the graph's `outputs` are drawn given those first.
    """
    if rng is not None and problem.template.outputs:
        from factorgraph.results.outputs import with_drawn_gaps

        values = with_drawn_gaps(problem, values, rng)
    found, dim = {}, unused("sample", {*problem.axes.sizes, *problem.template.variables})
    batch, axes = (dim, *problem.batch[1:]), problem.axes.replaced(dim, n or 1)
    for name, variable in problem.template.variables.items():
        if name in values:
            array = labelled_values(variable, values[name], batch, axes)
            found[name] = array if n else array.isel({dim: 0}, drop=True)
    return found
