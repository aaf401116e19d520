"""The E step from any schedule's posterior: one joint belief for each factor, summed in NumPy."""

from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.learning.learners import FactorLearner, learners
from factorgraph.learning.statistics import Statistics, Sums
from factorgraph.results.occurrences import Believed, believed
from factorgraph.results.posterior import Posterior


def statistics(posterior: Posterior) -> Statistics:
    """Return the statistics of a posterior's problem.

    A factor that it has no joint belief for is left out, and the fit differentiates the evidence.
    """
    template = posterior.problem.template
    learning = learners(template)
    found = believed(posterior, [template.factors[i] for i in learning])
    sums = {i: _sums(x, learning[i]) for i, x in zip(learning, found, strict=True) if x}
    return Statistics(float(np.sum(posterior.log_evidence)), sums, posterior.exact)


def _sums(occurrences: Believed, learner: FactorLearner) -> Sums:
    """Return a factor's statistics, summed into cells."""
    grid, shape = learner.grid, occurrences.shape
    with np.errstate(all="ignore"):
        each = learner.occurrence(occurrences.weight, [*map(occurrences.atom, learner.atoms)])
    places: list[Any] = [
        *map(occurrences.index.get, grid.dims),
        *map(occurrences.atom, grid.discretes.values()),
    ]
    cell = np.asarray(np.ravel_multi_index(places, grid.shape) if places else 0)
    cell = cell.reshape((1,) * (len(shape) - cell.ndim) + cell.shape)
    alike = tuple(axis for axis, n in enumerate(cell.shape) if n == 1)

    def summed(like: np.ndarray, values: Any) -> np.ndarray:
        found = np.zeros((int(np.prod(grid.shape)), *like.shape))
        np.add.at(
            found, cell, np.broadcast_to(values, shape + like.shape).sum(alike, keepdims=True)
        )
        return found.reshape(grid.shape + like.shape)

    return tree.apply(summed, learner.blank, each)
