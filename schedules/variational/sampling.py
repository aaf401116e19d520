"""Draws from a Bayesian graph: the random parameters first, and then all else given each draw."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from factorgraph import memory
from factorgraph.coefficients import Values
from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import DataError
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor, random_port
from factorgraph.labels import unused
from factorgraph.layout.known_parameters import MEAN, ROOT, with_known_parameter
from factorgraph.messages.conjugate import Conjugate, Drawn
from factorgraph.options import generator, require_count
from factorgraph.schedules.chain import sampling
from factorgraph.schedules.collapse import KeepLast
from factorgraph.schedules.variational.parameters import RandomParameter

if TYPE_CHECKING:
    import xarray as xr


def samples(
    problem: Problem,
    parameters: Mapping[str, RandomParameter],
    beliefs: Mapping[str, Conjugate],
    n: int | None,
    seed: Any,
) -> "dict[str, xr.DataArray]":
    """Draw the parameters from their `beliefs`, and each variable that the data leave unknown.

    The draws run as a batch, in which each member has coefficients of its own.
    """
    if n is not None:
        require_count(n, "n", error=DataError)
    template, rng = problem.template, generator(seed)
    for factor in (f for f in template.all_factors if f.has.decide):
        if factor.defines and factor.defines.variable.name not in problem.values:
            raise DataError(f"{factor} chooses its input only in a stream. Give it in the data.")
    dim = unused("sample", {*problem.axes.sizes, *template.variables})
    many = replace(problem, axes=problem.axes.replaced(dim, n or 1), batch=(dim, *problem.batch))
    found, replaced = {}, dict[Factor, Factor]()
    for name, each in parameters.items():
        nbytes = 4 * sum(x.nbytes for x in tree.leaves(each.example)) * math.prod(many.batch_shape)
        memory.require(nbytes, f"Drawing {name!r} {n or 1:,} times", "Draw fewer at a time.")
        drawn = beliefs[name].draw(rng, (*many.batch_shape, each.members))
        replaced |= {factor: _given(factor, each, drawn, many.batch) for factor in each.readers}
        labelled = each.belief(drawn, many.batch, many.axes)  # type: ignore[arg-type]
        found[name] = labelled.mean.rename(name)
        if drawn.root is not None and drawn.mean.shape[-1]:
            key = unused(f"{name}_noise_cov", template.variables)
            found[key] = labelled.noise_cov.rename(key)
    variables = {name: v for name, v in template.variables.items() if v.kind != "random"}
    factors = tuple(replaced.get(f, f) for f in template.factors if not f.has.prior)
    many = replace(many, template=replace(template, variables=variables, all_factors=factors))
    if any(v.kind != "input" and not many.complete(name) for name, v in variables.items()):
        found |= sampling.samples(many, KeepLast(), None, rng)
    return found if n else {name: x.isel({dim: 0}, drop=True) for name, x in found.items()}


def _given(
    factor: Factor, parameter: RandomParameter, drawn: Drawn, batch: tuple[str, ...]
) -> Factor:
    """Return a reader with the draws of the member that it reads in place of the parameter."""
    index, values = parameter.index(factor, random_port(factor) or ""), {}
    for port, array in ((MEAN, drawn.mean), (ROOT, drawn.root)):
        if array is not None and array.shape[-1]:
            nbytes = array.nbytes // parameter.members * index.values.array.size
            memory.require(2 * nbytes, f"The draws for {factor}", "Draw fewer at a time.")
            chosen = array.take(index.values.array.astype(int), len(batch))
            values[port] = which = Coefficient(chosen, index.selectors)
            which.values = Values(chosen, (*batch, *index.values.dims))
    return with_known_parameter(factor, values)
