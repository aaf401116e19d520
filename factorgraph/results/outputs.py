"""Beliefs and draws for the gaps that a factor skips, from those of its parents."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph import memory
from factorgraph.data.occurrences import Occurrences, distinct
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.errors import DataError
from factorgraph.factor import Factor
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import Gaussian, Moments
from factorgraph.results.beliefs import GaussianBelief
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.results.posterior import Posterior


def with_predicted_gaps(posterior: "Posterior", data: GaussianBelief, name: str) -> GaussianBelief:
    """Return the belief about a reading, given one that holds its `data` and is flat elsewhere.

    That may cover only the last steps. A gap stays flat where the factor's parents are.
    """
    problem = posterior.problem
    factor, gaps = problem.template.outputs[name], data._free
    if gaps is None or any(not isinstance(x, int) for r in factor.refs for x in r.picks.values()):
        return data
    since = problem.axes.sizes.get(TIME, 0) - data.axes.sizes.get(TIME, 0)
    memory.require(10 * gaps.nbytes, f"The belief about {name!r}", "Ask about a shorter series.")
    with np.errstate(all="ignore"):
        dims, (mean, cov, flat) = _predicted(posterior, factor, since)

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


def _predicted(posterior: "Posterior", factor: Factor, since: int) -> tuple[list[Any], Moments]:
    """Return some dimensions, and along them the child's moments and whether it is flat."""
    problem, child = posterior.problem, factor.defines
    unknown = [r for r in factor.refs if r is not child and not problem.complete(r.variable.name)]
    hidden = distinct(unknown)
    modes = [ref for ref in hidden if ref.variable.kind == "discrete"]
    reals = {ref: ref.variable.size for ref in hidden if ref.variable.kind != "discrete"}
    each = Occurrences(problem, factor, modes, since)
    weight, flat = np.ones(each.shape), np.zeros(each.shape, bool)
    if hidden:
        belief: Any = posterior.joint(*hidden)

        def laid_out(array: np.ndarray) -> np.ndarray:
            found = align(array, (*belief.dims, *modes), tuple(each.spans))
            return found[tuple(slice(-n, None) for n in each.shape)]

        if modes:
            weight = weight * laid_out(belief._probs)
        if reals:
            root = linalg.cholesky(laid_out(belief._cov))
            whole = Gaussian.of(laid_out(belief._mean), {"posterior": root})
            each.unknown += [(ref, whole[at]) for ref, at in linalg.spans(reals).items()]
            if belief._free is not None:
                flat = flat | laid_out(belief._free).any((-2, -1))
    found = factor.rules.forward(**each.parents())
    states = tuple(range(len(each.shape) - len(modes), len(each.shape)))
    share = weight[..., None]
    mean = np.where(share > 0, share * found.mean, 0.0).sum(states, keepdims=True)
    spread = found.cov + linalg.outer(found.mean - mean, found.mean - mean)
    cov = np.where(share[..., None] > 0, share[..., None] * spread, 0.0).sum(states)
    dims = [dim for dim in each.spans if isinstance(dim, str)]
    return dims, Moments(mean.squeeze(states), cov, flat.any(states))
