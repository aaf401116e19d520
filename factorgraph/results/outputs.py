"""Beliefs and draws for the gaps that a factor skips, from those of its parents."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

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
    factor, gaps = problem.template.outputs[name], data._free
    if gaps is None:
        return data
    since = problem.axes.sizes.get(TIME, 0) - data.axes.sizes.get(TIME, 0)
    memory.require(10 * gaps.nbytes, f"The belief about {name!r}", "Ask about a shorter series.")
    if (each := believed(posterior, [factor], since)[0]) is None:
        return data
    with np.errstate(all="ignore"):
        dims, (mean, cov, flat) = _predicted(each)

    def placed(array: np.ndarray, core: int, blank: float) -> np.ndarray:
        array = np.moveaxis(array, [dims.index(dim) for dim in data.dims], range(len(dims)))
        own = array.shape[: array.ndim - core]
        early = [(n - k, 0) for n, k in zip(gaps.shape, own, strict=False)]
        return np.pad(array, early + [(0, 0)] * core, constant_values=blank)

    missing, flat = linalg.diagonal(gaps) > 0, placed(flat, 0, True)[..., None]
    filled = missing & ~flat
    return GaussianBelief(
        data.dims,
        data.axes,
        data.components,
        np.where(filled, placed(mean, 1, 0.0), data._mean),
        np.where(linalg.outer(filled, filled), placed(cov, 2, 0.0), 0.0),
        free=gaps * flat[..., None] if (missing & flat).any() else None,
    )


def with_drawn_gaps(
    many: Problem, values: Mapping[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return some draws with the graph's `outputs` drawn afresh wherever they have no data."""
    found, variables = dict(values), many.template.variables
    for name, factor in many.template.outputs.items():
        if many.complete(name):
            continue
        others = {key: array for key, array in found.items() if key != name}
        each, variable = Occurrences(many.with_values(others, many.batch), factor), variables[name]
        dims = (*many.batch, *variable.over)
        whole = np.full((*(many.axes.sizes[dim] for dim in dims), variable.size), np.nan)
        with np.errstate(all="ignore"):
            noise = rng.standard_normal((*each.shape, variable.size))
            drawn = factor.rules.draw(noise, **each.parents())
        if not np.isfinite(drawn).all():
            raise DataError(f"The draws of {name!r} overflow. Shorten the series, or add readings.")
        whole[tuple(each.index[dim] for dim in dims)] = drawn
        if name in many.values:
            own = many.observed[name].batch
            data = np.expand_dims(
                many.values[name], [i for i, d in enumerate(many.batch) if d not in own]
            )
            whole = np.where(np.isnan(data), whole, data)
        found[name] = whole
    return found


def _predicted(each: Believed) -> tuple[list[Any], Moments]:
    """Return some dimensions, and along them the child's moments and whether it is flat."""
    found = each.factor.rules.forward(**each.parents())
    dims = [dim for dim in each.spans if isinstance(dim, str)]
    states, share = tuple(range(len(dims), len(each.shape))), each.weight[..., None]
    mean = np.where(share > 0, share * found.mean, 0.0).sum(states, keepdims=True)
    spread = found.cov + linalg.outer(found.mean - mean, found.mean - mean)
    cov = np.where(share[..., None] > 0, share[..., None] * spread, 0.0).sum(states)
    return dims, Moments(mean.squeeze(states), cov, each.flat.any(states))
