"""Beliefs and draws for the gaps that a factor skips, from those of its parents."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from factorgraph import memory
from factorgraph.data.occurrences import Occurrences
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.errors import DataError
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import GaussianBelief
from factorgraph.results.occurrences import Believed, believed
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.results.posterior import Posterior


def with_predicted_gaps(posterior: "Posterior", data: GaussianBelief, name: str) -> GaussianBelief:
    """Return the belief about a reading, given one that holds its `data` and is flat elsewhere.

    That may cover only the last steps. A gap stays flat where the factor's parents are.
    """
    problem = posterior.problem
    factors, gaps = problem.template.outputs[name], data._free
    if gaps is None:
        return data
    since = problem.axes.sizes.get(TIME, 0) - data.axes.sizes.get(TIME, 0)
    memory.require(10 * gaps.nbytes, f"The belief about {name!r}", "Ask about a shorter series.")
    shape = data.axes.shape(data.dims)
    mean, cov = np.zeros(shape + gaps.shape[-1:]), np.zeros(shape + gaps.shape[-2:])
    flat = np.ones(mean.shape, bool)
    for each in believed(posterior, factors, since):
        if each is None or each.factor.part is None:
            continue
        ref, own = each.factor.part
        states = (0,) * (len(each.shape) - sum(isinstance(dim, str) for dim in each.spans))
        place = each.place(ref)
        if ref.step is not None and (step := ref.step % problem.axes.sizes[TIME]) < since:
            continue
        place[TIME] = (place[TIME] if ref.step is None else step) - since
        at = [np.broadcast_to(place[dim], each.shape)[(..., *states, None)] for dim in data.dims]
        with np.errstate(all="ignore"):
            found = _predicted(each)
        mean[(*at, own)], flat[(*at, own)] = found.mean, np.expand_dims(found.free, -1)
        cov[(*(x[..., None] for x in at), own[:, None], own)] = found.cov
    missing = linalg.diagonal(gaps) > 0
    filled = missing & ~flat
    return GaussianBelief(
        data.dims,
        data.axes,
        data.components,
        np.where(filled, mean, data._mean),
        np.where(linalg.outer(filled, filled), cov, 0.0),
        free=gaps * flat[..., None] if (missing & flat).any() else None,
    )


def with_drawn_gaps(
    many: Problem, values: Mapping[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return some draws with the graph's `outputs` drawn afresh wherever they have no data."""
    found, variables = dict(values), many.template.variables
    for name, factors in many.template.outputs.items():
        if many.complete(name):
            continue
        others = {key: array for key, array in found.items() if key != name}
        given, variable = many.with_values(others, many.batch), variables[name]
        dims = (*many.batch, *variable.over)
        whole = np.full((*many.axes.shape(dims), variable.size), np.nan)
        for factor in factors:
            assert factor.part is not None
            each, (ref, components) = Occurrences(given, factor), factor.part
            with np.errstate(all="ignore"):
                noise = rng.standard_normal((*each.shape, len(components)))
                drawn = factor.rules.draw(noise, **each.parents())
            if not np.isfinite(drawn).all():
                raise DataError(
                    f"The draws of {name!r} overflow. Shorten the series, or add readings."
                )
            place = each.place(ref)
            whole[(*(np.expand_dims(place[dim], -1) for dim in dims), components)] = drawn
        if name in many.values:
            data = np.expand_dims(many.values[name], many.lacking_axes(name))
            whole = np.where(np.isnan(data), whole, data)
        found[name] = whole
    return found


def _predicted(each: Believed) -> Moments:
    """Return the child's moments at each occurrence, and whether it is flat there."""
    found = each.factor.rules.forward(**each.parents())
    dims = [dim for dim in each.spans if isinstance(dim, str)]
    states, share = tuple(range(len(dims), len(each.shape))), each.weight[..., None]
    mean = np.where(share > 0, share * found.mean, 0.0).sum(states, keepdims=True)
    spread = found.cov + linalg.outer(found.mean - mean, found.mean - mean)
    cov = np.where(share[..., None] > 0, share[..., None] * spread, 0.0).sum(states)
    return Moments(mean.squeeze(states), cov, each.flat.any(states))
