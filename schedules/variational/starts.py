"""Where the sweeps start. Members with one prior stay alike unless something parts them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import DataError
from factorgraph.factor import Factor, random_port
from factorgraph.indexes.matching import Labelled, MismatchError
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.conjugate_regression import RegressionBelief
from factorgraph.messages.conjugate_responses import ByResponse
from factorgraph.messages.discrete import align
from factorgraph.options import generator
from factorgraph.schedules.variational.parameters import RandomParameter
from factorgraph.variables import Ref, Variable

#: The most rows that k-means looks at to place its centres, and how often it moves them.
SAMPLE, MOVES = 4000, 10
#: A start's weights are at least this, so that data and exact zeros in the graph overrule it.
FLOOR = 1e-300


def selectors(problem: Problem) -> list[str]:
    """Return the discrete variables that pick a member of a random parameter."""
    refs = (ref for name in problem.template.random for ref in problem.template.refs[name])
    picks = (at for ref in refs for at in ref.picks.values() if isinstance(at, Ref))
    return list(dict.fromkeys(at.variable.name for at in picks))


def given(problem: Problem, variable: Variable, start: Any) -> np.ndarray:
    """Return the log of starting responsibilities (over..., states), or of hard state codes."""
    lead = problem.axes.shape(variable.over)
    roles = [*map(problem.axes.along, variable.over), problem.template.along(variable.name)]
    try:
        found = Labelled.of(start, roles)
        weights = found.arranged(roles[: found.array.ndim]).array
    except MismatchError as error:
        raise DataError(f"The entries of the start for {variable.name!r} {error}") from None
    if weights.shape == lead and weights.dtype.kind in "iu":
        weights = weights[..., None] == np.arange(variable.size)
    fits = weights.shape == (*lead, variable.size) and weights.dtype.kind in "fiub"
    if not fits or not (
        np.isfinite(weights).all() and weights.min() >= 0 and weights.any(-1).all()
    ):
        raise DataError(
            f"The start for {variable.name!r} must be non-negative weights of shape "
            f"{(*lead, variable.size)} with no row of zeros, or state numbers of shape {lead}."
        )
    return np.log(np.maximum(weights / weights.sum(-1, keepdims=True), FLOOR))


def drawn(
    problem: Problem,
    variables: Sequence[Variable],
    parameters: Mapping[str, RandomParameter],
    priors: Mapping[str, Conjugate],
    seed: Any,
) -> tuple[dict[str, np.ndarray], dict[str, Conjugate]]:
    """Return some selectors' log responsibilities, and the parameters' first beliefs.

    Each member of a batch starts as it would alone, and so as it would in any chunk.
    """
    for v in variables:
        count = v.size * math.prod(problem.axes.shape((*problem.batch, *v.over)))
        memory.require(24 * count, f"The start for {v.name!r}", "Use less data, or fewer states.")

    def start(at: tuple[int, ...]) -> Any:
        one, rng = _member(problem, at), generator(seed)
        logs = [seeded(one, variable, priors, rng) for variable in variables]
        return logs, [first_belief(one, each, priors[k], rng) for k, each in parameters.items()]

    shape = problem.batch_shape
    if shape and (
        not all(_nudged(problem, variable, priors) for variable in variables)
        or any(_hidden_regressors(problem, each) for each in parameters.values())
    ):
        members = map(start, np.ndindex(*shape))
        logs, first = tree.apply(lambda *x: np.reshape(x, (*shape, *np.shape(x[0]))), *members)
    else:  # the data have no say, so one start serves every member
        logs, first = start((0,) * len(shape))
    names = [variable.name for variable in variables]
    return dict(zip(names, logs, strict=True)), dict(zip(parameters, first, strict=True))


def seeded(
    problem: Problem, variable: Variable, priors: Mapping[str, Conjugate], rng: np.random.Generator
) -> np.ndarray:
    """Return log responsibilities (over..., states): k-means if the states are all alike.

    States that their priors or some labels already tell apart get only a nudge, since clusters
    would come in an order of their own.
    """
    dims, lead = variable.over, problem.axes.shape(variable.over)
    if _nudged(problem, variable, priors):
        return np.log(rng.uniform(0.9, 1.1, (*lead, variable.size)))
    columns = []
    for other in _near(problem, _selected(problem, variable)):
        if set(other.over) <= set(dims):
            values = align(problem.values[other.name], other.over, dims)
            columns.append(np.broadcast_to(values, (*lead, other.size)))
    if not columns:
        return np.log(np.maximum(rng.dirichlet(np.full(variable.size, 0.1), lead), FLOOR))
    features = np.concatenate(columns, -1)
    labels = kmeans(features.reshape(-1, features.shape[-1]), variable.size, rng).reshape(lead)
    return np.where(labels[..., None] == np.arange(variable.size), 0.0, np.log(FLOOR))


def _nudged(problem: Problem, variable: Variable, priors: Mapping[str, Conjugate]) -> bool:
    return variable.name in problem.values or not alike(problem, variable, priors)


def _member(problem: Problem, at: tuple[int, ...]) -> Problem:
    """Return one member of a batch as a problem of its own."""
    if not at:
        return problem
    place = dict(zip(problem.batch, at, strict=True))
    values = {
        name: problem.values[name][tuple(place[dim] for dim in each.batch)]
        for name, each in problem.observed.items()
    }
    observed = {name: each._replace(batch=()) for name, each in problem.observed.items()}
    return replace(problem, values=values, observed=observed, batch=())


def _hidden_regressors(problem: Problem, parameter: RandomParameter) -> list[Factor]:
    """Return the readers of a parameter that regress on a real without data."""
    return [
        reader
        for reader in parameter.readers
        for port in reader.regressors
        for atom in reader.ports[port].atoms()
        if isinstance(atom, Ref) and atom.variable.kind == "real"
        if atom.variable.name not in problem.values
    ]


def first_belief(
    problem: Problem, parameter: RandomParameter, prior: Conjugate, rng: np.random.Generator
) -> Conjugate:
    """Return the belief of the first sweep: the prior, unless its regressors are hidden.

    Zero weights would say nothing of those, and vague ones would hold them at zero. So the weights
    start as a firm draw near their prior mean, with noise at the scale of the data.
    """
    unseen = _hidden_regressors(problem, parameter)
    if unseen and isinstance(prior, ByResponse):
        return ByResponse.of(first_belief(problem, parameter, prior.pooled(), rng))  # type: ignore[arg-type]
    if not unseen or not isinstance(prior, RegressionBelief):
        return prior
    child, p = unseen[0].defines, prior.mean.shape[-1]
    scatter, step = prior.scatter / prior.dof[:, None, None], 0.1
    if child is not None and child.variable.name in problem.values:
        rows = problem.values[child.variable.name].reshape(-1, prior.size)
        variance = _filled(rows).var(0) + np.diagonal(scatter, 0, -2, -1)
        scatter = variance[..., None] * np.eye(prior.size)
        step = np.sqrt(variance / p)[..., None]
    mean, dof = prior.mean + step * rng.standard_normal(prior.mean.shape), prior.dof + 100
    return prior.of(prior.noise, mean, 1e12 * prior.precision, dof, scatter * dof[:, None, None])


def alike(problem: Problem, selector: Variable, priors: Mapping[str, Conjugate]) -> bool:
    """Tell whether nothing in the factors that a selector picks among tells its states apart."""
    return all(_alike(factor, priors) for factor in _selected(problem, selector))


def _selected(problem: Problem, selector: Variable) -> list[Factor]:
    return [
        factor
        for factor in problem.template.factors
        if any(ref.variable is selector for ref in factor.refs)
        and (factor.defines is None or factor.defines.variable is not selector)
    ]


def _alike(factor: Factor, priors: Mapping[str, Conjugate]) -> bool:
    port = random_port(factor)
    if any(which.selectors for which in factor.coefficients):
        return False
    if port is None:
        return True
    return all((x == x[:1]).all() for x in tree.leaves(priors[factor.ports[port].variable.name]))


def _near(problem: Problem, factors: list[Factor]) -> list[Variable]:
    """Return the real variables with data that some factors read."""
    read = dict.fromkeys(ref.variable for factor in factors for ref in factor.refs)
    return [v for v in read if v.kind != "discrete" and v.name in problem.values]


def _filled(rows: np.ndarray) -> np.ndarray:
    """Return centred rows, with zeros in the gaps."""
    seen = ~np.isnan(rows)
    mean = np.where(seen, rows, 0.0).sum(0) / np.maximum(seen.sum(0), 1)
    return np.where(seen, rows - mean, 0.0)


def kmeans(rows: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return a cluster for each row, in any units. SciPy's fails on fewer than k distinct rows."""
    rows = _filled(rows)
    rows = rows / np.maximum(abs(rows).max(0), FLOOR)  # so that no square overflows
    spread = rows.std(0)
    rows = rows / np.where(spread > 0, spread, 1.0)
    sample = rows if len(rows) <= SAMPLE else rows[rng.choice(len(rows), SAMPLE, replace=False)]
    centres, gaps = np.empty((k, rows.shape[1])), np.full(len(sample), np.inf)
    for i in range(k):  # k-means++ (Arthur and Vassilvitskii 2007), the best of a few tries each
        odds = gaps / gaps.sum() if 0 < gaps.sum() < np.inf else None
        tries = sample[rng.choice(len(sample), 4, p=odds)]
        left = np.minimum(gaps, ((sample - tries[:, None]) ** 2).sum(-1))
        best = left.sum(1).argmin()
        centres[i], gaps = tries[best], left[best]

    def nearest(points: np.ndarray) -> np.ndarray:
        return ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)

    for _ in range(MOVES):
        members = (nearest(sample) == np.arange(k)[:, None]).astype(float)
        counts = members.sum(1, keepdims=True)
        centres = np.where(counts > 0, members @ sample / np.maximum(counts, 1), centres)
    return nearest(rows)
