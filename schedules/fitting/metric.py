"""The curvature that the statistics at one point suggest, and the step to their maximum.

With all variables known it is the true curvature, or near it. The more is hidden, the more it
overstates, which is why EM steps are short. No other metric enters a fit, so units do not matter.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.learning import Disturbance, Pinned
from factorgraph.learning.surrogates import CONSTANT
from factorgraph.schedules.fitting.covariances import CovarianceSteps
from factorgraph.schedules.fitting.least_squares import LeastSquares
from factorgraph.schedules.fitting.probabilities import ProbabilitySteps
from factorgraph.schedules.fitting.terms import PooledTerms, claimed, pooled, scoring

if TYPE_CHECKING:
    from factorgraph.schedules.fitting.likelihood import Likelihood, Point


class Metric:
    """What the terms at a point say about where to go. `plain` asks for the textbook EM step.

    `centring` holds the slopes on hidden states still, if the step is a rough one and there are
    offsets to move. Otherwise each slope would try to account for the data's mean by itself.

    Attributes
    ----------
    proposal
        The vector after the step, which is `safe` if it is sure not to lower an exact objective.
    centring
        Whether slopes are held for that reason.
    floor
        The least variance at each pivot of a covariance.
    counts
        The occurrences behind each entry of one.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, likelihood: "Likelihood", point: "Point", plain: bool = False, centring: bool = False
    ) -> None:
        chart, vector, theta, p = likelihood.chart, likelihood.vector, point.theta, len(point.theta)
        terms = point.terms
        if plain and point.statistics.adjoints:
            terms = likelihood.gather(point.statistics, point.numbers, plain=True)
        owned = likelihood.closed_form
        own, rest = _split(terms, owned)
        scored = [scoring(term, point.w) for term in (*rest.covariances, *rest.counts)]
        quadratics = [*terms.quadratics, *scored]
        movable = chart.linear & ~point.held & (point.bends == 0)
        slopes = vector.slopes(point.w, quadratics)
        rough = bool(len(slopes.computed)) or not all(term.bound for term in quadratics)
        self.centring = centring and rough and bool(point.statistics.adjoints)
        if self.centring:
            held = claimed(vector.size, [*map(Pinned, vector.slopes_on_hidden())])
            offsets = movable & ~slopes.behind(held)
            self.centring = bool(0 < np.count_nonzero(offsets) < np.count_nonzero(movable))
            movable = offsets if self.centring else movable
        self._means = LeastSquares(quadratics, slopes, movable, likelihood.ridge)
        change, other = np.zeros((2, p))
        self._means.add_step(point.gradient, change)
        # A closed form has the last word only on entries that nothing else reads.
        shared = owned[:p] & (self._means.curvature > 0)
        if np.count_nonzero(shared):
            other = shared * slopes.pulled(rest.gradient(point.w))
        self.proposal = vector.bounded(theta + change)
        self.safe = not (
            rough
            or point.expected is not None
            or any(isinstance(term, Disturbance) for term in own.covariances)
            or np.count_nonzero(shared | (point.bends != 0) | (self.proposal != theta + change))
        )
        scatters = own.covariances
        remeasured = scatters and (plain or point.statistics.sums) and not vector.computes
        if remeasured and np.count_nonzero(change):
            moved = vector.arrays(vector.extended(self.proposal))
            after = likelihood.gather(point.statistics, moved, point.numbers, plain)
            scatters = _split(after, owned)[0].covariances
        extra = other, self._means.curvature
        steps = CovarianceSteps(
            chart.covariances, scatters, point.position, *extra, likelihood.least
        )
        steps.maximum(self.proposal)
        self._matrices, self._scales = steps if chart.covariances.matrices else None, steps.scales
        if len(chart.probabilities.at):
            counts = sum((pooled(p, *x[:2]) for x in own.counts), likelihood.pseudocounts)
            weights = ProbabilitySteps(chart.probabilities, theta, counts, point.expected, *extra)
            weights.maximum(self.proposal)
            self._scales[chart.probabilities.at] = weights.scales
        differenced, self._free = point.bends > 0, ~point.held
        self._scales = np.where(differenced, 1 / point.bends, self._scales) * self._free
        self._free &= ~differenced
        self.floor, self.counts = steps.floor, steps.counts
        self.proposal = vector.bounded(self.proposal)

    @property
    def spread(self) -> np.ndarray:
        """How far a restart should move each entry that is its own coordinate."""
        return self._means.spread

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        """Return the change in the chart that a gradient there calls for."""
        found = self._scales * gradient
        self._means.add_step(gradient, found)
        if self._matrices is not None:
            found += self._matrices.step(gradient * self._free) * self._free
        return found


def _split(terms: PooledTerms, owned: np.ndarray) -> tuple[PooledTerms, PooledTerms]:
    """Return the terms with only the entries that have closed forms, and with only the others."""
    side: Any
    own, rest = PooledTerms([], [], [], []), PooledTerms(terms.quadratics, [], [], [])
    for kind in (1, 2):
        for term in terms[kind]:
            closed = owned[term.entries]
            for side, chosen in ((own, closed), (rest, ~closed & (term.entries != CONSTANT))):
                if (count := np.count_nonzero(chosen)) == chosen.size:
                    side[kind].append(term)
                elif count:
                    side[kind].append(term._replace(entries=np.where(chosen, term[0], CONSTANT)))
    return own, rest
