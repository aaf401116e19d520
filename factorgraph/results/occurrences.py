"""The belief about a factor's unknown variables, at each of its occurrences."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.occurrences import Occurrences
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.factor import Factor
from factorgraph.learning.statistics import rooted
from factorgraph.messages.discrete import align
from factorgraph.variables import Ref

if TYPE_CHECKING:
    from factorgraph.results.posterior import Posterior


class Believed(Occurrences):
    """Occurrences whose `hidden` references have a joint belief, as `Posterior.within` gives it.

    Attributes
    ----------
    weight
        The probability of the modes' states, in the shape of the occurrences.
    flat
        Where the belief is flat along some direction.
    """

    def __init__(
        self, problem: Problem, factor: Factor, hidden: Sequence[Ref], belief: Any, since: int = 0
    ) -> None:
        modes = [ref for ref in hidden if ref.variable.kind == "discrete"]
        reals = {ref: ref.variable.size for ref in hidden if ref.variable.kind != "discrete"}
        super().__init__(problem, factor, modes, since)
        self.weight, self.flat = np.ones(self.shape), np.zeros(self.shape, bool)
        if belief is None:
            self.unknown += [(ref, np.zeros(size)) for ref, size in reals.items()]
            return

        def laid_out(array: np.ndarray) -> np.ndarray:
            found = align(array, (*belief.dims, *modes), tuple(self.spans))
            return found[tuple(slice(-n, None) for n in self.shape)]

        if modes:
            self.weight = np.broadcast_to(laid_out(belief._probs), self.shape)
        if reals:
            whole = rooted(laid_out(belief._mean), laid_out(belief._cov))
            self.unknown += [(ref, whole[at]) for ref, at in linalg.spans(reals).items()]
            if belief._free is not None:
                self.flat = self.flat | laid_out(belief._free).any((-2, -1))


def believed(
    posterior: "Posterior", factors: Sequence[Factor], since: int = 0
) -> list[Believed | None]:
    """Return each factor's occurrences from step `since`; None if a posterior has no such belief.

    A reading whose gaps its factor skips counts as known.
    """
    problem, asked, hidden = posterior.problem, {}, {}
    for factor in factors:
        refs = [ref for ref in factor.refs if not problem.settled(ref.variable.name)]
        hidden[factor] = [ref for i, ref in enumerate(refs) if not any(map(ref.same, refs[:i]))]
        if refs and all(Occurrences(problem, factor).shape):
            asked[factor] = hidden[factor]
    beliefs = posterior.within(asked)
    with np.errstate(all="ignore"):
        return [
            Believed(problem, factor, hidden[factor], beliefs.get(factor), since)
            if factor in beliefs or factor not in asked
            else None
            for factor in factors
        ]
