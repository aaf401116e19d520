"""The E step from any schedule's posterior: one joint belief for each factor, summed in NumPy."""

import functools
from typing import Any

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.learning.cells import identity
from factorgraph.learning.learners import Learner, learners
from factorgraph.learning.statistics import Statistics, Sums, rooted
from factorgraph.messages.discrete import align
from factorgraph.results.posterior import Posterior
from factorgraph.variables import TIME, Ref


def statistics(posterior: Posterior) -> Statistics:
    """Return the statistics of a posterior's problem.

    A posterior has no joint belief for members that arrays or variables pick, so those factors are
    left out, and the fit differentiates the evidence for them.
    """
    template, sums = posterior.problem.template, {}
    log_evidence = float(np.sum(posterior.log_evidence))
    for i, learner in learners(template).items():
        factor = template.factors[i]
        if all(isinstance(at, int) for ref in factor.refs for at in ref.picks.values()):
            sums[i] = _Occurrences(posterior, factor).sums(learner)
    return Statistics(log_evidence, sums, posterior.exact)


class _Occurrences:
    """All of a factor's occurrences, along the batch, its dimensions and its hidden states."""

    def __init__(self, posterior: Posterior, factor: Factor) -> None:
        self._problem = posterior.problem
        problem, sizes = self._problem, self._problem.axes.sizes
        refs = {identity(ref): ref for ref in factor.refs}
        hidden = {key: ref for key, ref in refs.items() if not problem.complete(ref.variable.name)}
        modes = {key: ref for key, ref in hidden.items() if ref.variable.kind == "discrete"}
        reals = {key: ref.variable.size for key, ref in hidden.items() if key not in modes}
        fixed = [ref.step % sizes[TIME] for ref in refs.values() if ref.step is not None]
        start = max([*fixed, *(ref.delay for ref in refs.values())])
        spans: dict[Any, Any] = {
            dim: np.arange(sizes[dim]) for dim in (*problem.batch, *factor.dims)
        }
        spans |= {key: np.arange(ref.variable.size) for key, ref in modes.items()}
        if TIME in spans:
            spans[TIME] = spans[TIME][start:]
        self._index: dict[Any, Any] = dict(zip(spans, np.ix_(*spans.values()), strict=True))
        self._values: dict[Any, Any] = {key: self._index[key] for key in modes}
        self._values |= {key: self._data(ref) for key, ref in refs.items() if key not in hidden}
        self._index.setdefault(TIME, start)
        self._weight = np.ones([len(span) for span in spans.values()])
        if not hidden or not self._weight.size:
            self._values |= {key: np.zeros(size) for key, size in reals.items()}
            return
        belief = posterior.joint(*hidden.values())

        def laid_out(array: Any) -> np.ndarray:
            found = align(np.asarray(array), (*belief.dims, *modes), tuple(spans))
            latest = [slice(-len(span), None) for span in spans.values()]
            return found[tuple(latest)]

        if modes:
            self._weight = self._weight * laid_out(belief.probs)
        if reals:
            whole = rooted(laid_out(belief.mean), laid_out(belief.cov))
            self._values |= {key: whole[at] for key, at in linalg.spans(reals).items()}

    def sums(self, learner: Learner) -> Sums:
        """Return the statistics, summed into cells."""
        grid, blank = learner.grid, learner.blank
        with np.errstate(all="ignore"):
            each = learner.occurrence(self._weight, [*map(self._atom, learner.atoms)])
        places = [self._index[dim] for dim in grid.dims] + [self._values[k] for k in grid.discretes]
        cell = np.broadcast_to(
            np.ravel_multi_index(places, grid.shape) if places else 0, self._weight.shape
        )
        return tree.apply(functools.partial(_summed, grid.shape, cell), blank, each)

    def _data(self, ref: Ref) -> np.ndarray:
        name, at = ref.variable.name, {**self._index, **ref.picks}
        if TIME in ref.variable.over:
            at[TIME] = at[TIME] - ref.delay if ref.step is None else ref.step
        dims = (*self._problem.observed[name].batch, *ref.variable.over)
        return self._problem.values[name][(*(at[dim] for dim in dims), ...)]

    def _atom(self, atom: Any) -> Any:
        if not isinstance(atom, Coefficient):
            return self._values[identity(atom)]
        index = [*(self._index[dim] for dim in atom.values.dims), *map(self._atom, atom.selectors)]
        return self._problem.number(atom)[(*index, ...)]


def _summed(shape: tuple[int, ...], cell: np.ndarray, like: np.ndarray, values: Any) -> np.ndarray:
    found = np.zeros((int(np.prod(shape)), *like.shape))
    np.add.at(found, cell, values)
    return found.reshape(shape + like.shape)
