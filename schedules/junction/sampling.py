"""Joint draws from a junction tree: the discrete sites from the roots down, then the reals."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.errors import ImproperError
from factorgraph.layout.flat.answers import by_variable
from factorgraph.options import generator
from factorgraph.results.draws import labelled_draws, with_draws
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.gaussian import passes
from factorgraph.schedules.junction.plan import PART_BYTES, Loaded, TreePlan
from factorgraph.schedules.junction.refusal import listed

if TYPE_CHECKING:
    import xarray as xr


def samples(
    plan: TreePlan, problem: Problem, n: int | None, seed: Any
) -> "dict[str, xr.DataArray]":
    """Return draws of every variable that the data leave unknown."""
    layout, many, tables = plan.layout, with_draws(problem, n), plan.tables
    evidence, rng, count = Evidence.of(layout, problem), generator(seed), n or 1
    nbytes = 8 * count * (evidence.states.size + evidence.readings.size)
    memory.require(2 * nbytes, f"{count:,} samples", "Draw fewer at a time.")
    states, reals = (np.repeat(x[None], count, 0) for x in (evidence.states, evidence.readings))
    for loaded in plan.loads(evidence, keeping=True):
        members = slice(loaded.evidence.first, loaded.evidence.first + len(loaded.logs))
        inward = tables.inward(loaded.logs, False, problem.compiled)
        plan.require_possible(loaded, tables.total(inward))
        if flat := plan.flat_sites(loaded, every=True):
            raise ImproperError(
                f"Nothing pins down {listed(layout, set(flat))} along some direction of its flat "
                "prior, so it has no samples. Give it a prior or more data."
            )
        tables.choose(inward, states[:, members], rng)
        if plan.forest:
            answers = tables.normalised(tables.posteriors(loaded.logs, problem.compiled)[1])
            draw = _by_conditionals if plan.stable(loaded, answers) else _by_perturbation
            draw(plan, loaded, states[:, members], reals[:, members], rng)
            reals[:, members] += loaded.evidence.origin(layout, plan.pattern)
    values = by_variable(layout, many, states.reshape(-1, layout.count))
    for variable in layout.variables:
        if variable.kind == "real" and not problem.complete(variable.name):
            shape = (*many.batch_shape, *layout.shape(variable), -1)
            values[variable.name] = reals[..., layout.cells_of(variable.name)].reshape(shape)
    return labelled_draws(many, values, n, rng)


def _by_conditionals(
    plan: TreePlan, loaded: Loaded, states: np.ndarray, reals: np.ndarray, rng: np.random.Generator
) -> None:
    """Fill the hidden cells of `reals` (draws, batch, cells), given the modes in `states`."""
    members = np.arange(states.shape[1])
    for clique, (offset, gain, _, root, *_) in reversed(loaded.conditionals.items()):
        if clique.modes:
            at = (members, *(states[..., mode] for mode in clique.modes))
            offset, gain, root = offset[at], gain[at], root[at]
        noise = np.vecmat(rng.standard_normal((*states.shape[:2], clique.count)), root)
        rest = np.vecmat(reals[..., clique.cells[clique.count :]], gain)
        reals[..., clique.cells[: clique.count]] = offset + rest + noise


def _by_perturbation(
    plan: TreePlan, loaded: Loaded, states: np.ndarray, reals: np.ndarray, rng: np.random.Generator
) -> None:
    """Do the same through the means of problems with noise added (Papandreou and Yuille 2010)."""
    forest = plan.two_way.forest
    assert forest is not None
    repeated = loaded.evidence.take(np.tile(np.arange(states.shape[1]), len(states)))
    for part in repeated.parts(max(PART_BYTES // forest.nbytes, 1)):
        rows = np.arange(len(part.states))
        draws, members = np.divmod(part.first + rows, states.shape[1])
        inward, unused = (
            passes.Inward.of(forest, part, rng),
            dict.fromkeys(forest.roots, np.ones(1)),
        )
        for clique, _, moments in passes.both_ways(forest, inward, unused):
            mean = moments.mean[(rows, *(states[draws, members, mode] for mode in clique.modes))]
            own = clique.cells[: clique.count]
            reals[draws[:, None], members[:, None], own] = mean[:, : clique.count]
