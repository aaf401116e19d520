"""The log likelihood as a function of the parameters: its value and its gradient."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.errors import DataError, GraphError, ImproperError
from factorgraph.learning.learners import Differentiated, learners
from factorgraph.learning.statistics import Statistics
from factorgraph.schedules.fitting.chart import Chart
from factorgraph.schedules.fitting.covariances import raised
from factorgraph.schedules.fitting.differences import Differences
from factorgraph.schedules.fitting.sources import Normaliser, Source
from factorgraph.schedules.fitting.terms import Gatherer, PooledTerms, claimed, pooled
from factorgraph.schedules.fitting.vector import Numbers, Vector

#: What values of the parameters that the graph or the data rule out can raise.
REFUSALS = (GraphError, DataError, ImproperError)
#: A coordinate is on its bound within this share of where it began, if under so many nats are left.
TOUCHING, LEFT = 1e-6, 1e-10


class Constraints(NamedTuple):
    """The options of `factorgraph.fit` that go by parameter."""

    fixed: Any = None
    diagonal: Any = None
    floor: Mapping[str, Any] | None = None
    ridge: Mapping[str, Any] | None = None
    pseudocounts: Any = None


class Point(NamedTuple):
    """A vector of parameters, and all that one pass over the data tells of it.

    Attributes
    ----------
    w, numbers
        The vector extended by all that is computed from it, and each coefficient's array.
    objective
        The log evidence, plus the log of any prior.
    position, gradient
        In the chart. The gradient is zero where the point is `held` by a bound that it pushes on.
    expected
        The count of each entry in the graph without data, if that must normalise it.
    bends
        The curvature along the coordinates whose gradient comes from differences; otherwise zero.
    """

    theta: np.ndarray
    w: np.ndarray
    numbers: Numbers
    statistics: Statistics
    terms: PooledTerms
    log_evidence: float
    objective: float
    position: np.ndarray
    gradient: np.ndarray
    held: np.ndarray
    expected: np.ndarray | None
    bends: np.ndarray


class Likelihood:
    """What a fit climbs. Making it takes the first pass, and so raises for bad data.

    Attributes
    ----------
    first
        The starting point.
    ridge, pseudocounts, least
        For each entry. `least` is as `CovarianceSteps` takes it.
    lower, upper
        The bounds of each coordinate, or of its size if it is a root.
    closed_form
        Which entries of the extended vector have a step of their own, as covariances do.
    """

    @np.errstate(all="ignore")
    def __init__(self, source: Source, constraints: Constraints) -> None:
        self.source, self.template = source, source.problem.template
        self.vector = vector = Vector(source.problem)
        self.gather, off = Gatherer(vector), vector.off_diagonal(constraints.diagonal)
        start = np.where(off, 0.0, vector.start)
        floor = vector.option(constraints.floor, "floor", np.nan)
        self.ridge = vector.option(constraints.ridge, "ridge")
        _, numbers, statistics = first = self._expect(start)
        terms = self.gather(statistics, numbers)
        free = ~off & (vector.option(constraints.fixed, "fixed") == 0)
        self.chart = chart = Chart(vector, terms, start, free)
        self.pseudocounts = self._pseudocounts(constraints.pseudocounts, terms)
        if constraints.floor or constraints.ridge:
            self._check(floor, terms)
        self._priors = bool(np.count_nonzero(self.ridge + self.pseudocounts))
        self.least = np.where(np.isnan(floor), np.maximum(1e-100 * start, vector.lower), -floor)
        self.roots = chart.covariances.pivots
        self.lower = np.where(chart.linear, vector.lower, -np.inf)
        self.upper = np.where(chart.linear, vector.upper, np.inf)
        self.upper[self.roots] = np.sqrt(vector.upper[self.roots])
        self._note_bounds()
        self.restrict(abs(self.least))
        self.closed_form = np.zeros(vector.size + 1, bool)
        self.closed_form[: len(start)] = chart.covariances.entries | chart.probabilities.free
        self.normaliser = Normaliser(source) if self._undirected() else None
        roots = self.roots | chart.probabilities.free
        self._differences = Differences(self.objective, statistics.noisy, roots)
        self._differenced = np.zeros(len(start), bool)
        self._tried, lifted = set[tuple[str, float]](), start.copy()
        for stack in chart.covariances.stacks if constraints.floor else ():
            least = np.nan_to_num(floor[linalg.diagonal(stack.at)])
            lifted[stack.at] = raised(start[stack.at], stack, least)
        if constraints.floor and (lifted != start).any():
            first = self._expect(lifted)
        self.first = self._point(chart.position(lifted), lifted, *first)

    @property
    def may_kink(self) -> bool:
        """Whether some density is not known to be smooth in its parameters."""
        return any(type(each) is Differentiated for each in learners(self.template).values())

    def restrict(self, floor: np.ndarray) -> None:
        """Set the least variance at each pivot of a covariance."""
        least = np.sqrt(np.maximum(floor, self.vector.lower)[self.roots])
        self.lower[self.roots], self._inner[0][self.roots] = least, least * (1 + 2 * TOUCHING)

    @np.errstate(invalid="ignore")
    def _note_bounds(self) -> None:
        """Find the limits within which no coordinate is near a bound."""
        sides = np.array([self.lower, self.upper])
        margin = np.where(self.roots, 2 * sides, abs(self.chart.start - sides)) * TOUCHING
        self._inner = [*np.where(np.isfinite(sides), sides + margin * [[1], [-1]], sides)]

    def clear(self, position: np.ndarray) -> bool:
        """Tell whether a position is within all the bounds, and near none."""
        size = np.where(self.roots, abs(position), position)
        return np.count_nonzero((size > self._inner[0]) & (size < self._inner[1])) == len(size)

    def learn_bounds(self, refused: np.ndarray) -> bool:
        """Add any bounds of 0 or 1 that lie on the way to a refused position. Tell if there are.

        They are those that the factors imply, as on a rate or a computed variance.
        """
        start, found = self.first.position, False
        for name, at in self.vector.places.items():
            for edge, side, inward in ((0.0, self.lower, 1), (1.0, self.upper, -1)):
                own = at[self.chart.linear[at] & ((start[at] - edge) * inward > 0)]
                own = own[(side[own] - edge) * inward < 0]
                if (name, edge) in self._tried or not ((refused[own] - edge) * inward < 0).any():
                    continue
                self._tried.add((name, edge))
                inside, outside = start.copy(), start.copy()
                inside[own], outside[own] = (edge + k * (start[own] - edge) for k in (1e-3, -1e-3))
                if self.objective(outside) == -np.inf and self.objective(inside) > -np.inf:
                    side[own], found = edge, True
                    self._note_bounds()
        return found

    def within(self, position: np.ndarray) -> np.ndarray:
        """Return the nearest position that the bounds allow."""
        signs = np.where(self.roots & (position < 0), -1.0, 1.0)
        return signs * np.minimum(np.maximum(signs * position, self.lower), self.upper)

    @np.errstate(all="ignore")
    def at(self, position: np.ndarray, theta: np.ndarray | None = None) -> Point | None:
        """Return the point at a position, whose vector may be known; None if it is ruled out."""
        try:
            theta = self.vector.clipped(self.chart.theta(position) if theta is None else theta)
            return self._point(position, theta, *self._expect(theta))
        except REFUSALS:
            return None

    @np.errstate(all="ignore")
    def log_evidence(self, theta: np.ndarray) -> float:
        """Return the log probability of the data at a vector."""
        _, numbers, statistics = self._expect(theta)
        alone = self.normaliser(numbers).log_evidence if self.normaliser else 0.0
        return statistics.log_evidence - alone

    def objective(self, position: np.ndarray) -> float:
        """Return the objective alone; minus infinity where the position is ruled out."""
        try:
            theta = self.vector.clipped(self.chart.theta(position))
            return max(-np.inf, self.log_evidence(theta) + self.log_prior(theta))  # never NaN
        except REFUSALS:
            return -np.inf

    def log_prior(self, theta: np.ndarray) -> float:
        """Return what the ridge and the pseudocounts add to the log evidence."""
        if not self._priors:
            return 0.0
        counted = self.pseudocounts > 0
        logs = np.log(np.maximum(theta[counted], 1e-300))
        return float(self.pseudocounts[counted] @ logs - self.ridge * theta @ theta / 2)

    def _expect(self, theta: np.ndarray) -> tuple[np.ndarray, Numbers, Statistics]:
        w = self.vector.extended(theta)
        numbers = self.vector.numbers(w)
        return w, numbers, self.source.statistics(lambda: self.vector.values(theta), numbers)

    def _point(
        self,
        position: np.ndarray,
        theta: np.ndarray,
        w: np.ndarray,
        numbers: Numbers,
        statistics: Statistics,
    ) -> Point:
        terms = self.gather(statistics, numbers)
        log_evidence, by_entry, expected = statistics.log_evidence, terms.gradient(w), None
        if self.normaliser is not None:
            alone = self.normaliser(numbers)
            alone.sums = {i: each for i, each in alone.sums.items() if i in statistics.sums}
            others = self.gather(alone, numbers)
            log_evidence -= alone.log_evidence
            by_entry -= others.gradient(w)
            counts = (pooled(len(w), *term[:2]) for term in others.counts)
            expected = sum(counts, np.zeros(len(w)))[: len(theta)]
        by_entry, objective = self.vector.pulled(w, by_entry), log_evidence + self.log_prior(theta)
        if self._priors:
            by_entry += np.where(self.pseudocounts > 0, self.pseudocounts / theta, 0.0)
            by_entry -= self.ridge * theta
        gradient, bends = self.chart.pull(position, by_entry), np.zeros(len(theta))
        if self._pin(terms):
            slopes, bends = self._differences(position, objective, self._differenced)
            gradient = np.where(self._differenced, slopes, gradient)
        if not math.isfinite(gradient.dot(gradient)) and not np.isfinite(gradient).all():
            name = self.vector.name(int(np.argmin(np.isfinite(gradient))))
            raise DataError(
                f"The statistics for {name} overflow. Start it nearer the data's scale."
            )
        held = np.zeros(len(position), bool)
        if not self.clear(position):
            gradient[held := self._held(position, gradient)] = 0.0
        parts = log_evidence, objective, position, gradient, held, expected, bends
        return Point(theta, w, numbers, statistics, terms, *parts)

    def _held(self, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return which coordinates push on a bound. One that is open is never quite reached."""
        signs = np.where(self.roots & (position < 0), -1.0, 1.0)
        size, push = signs * position, signs * gradient
        bound = np.where(push > 0, self.upper, self.lower)
        room = (bound - size) * np.sign(push)
        near = room <= TOUCHING * np.where(self.roots, size, abs(self.chart.start - bound))
        return near & (push != 0) & ((room * abs(push) < LEFT) | self.roots)

    def _pin(self, terms: PooledTerms) -> bool:
        """Tell whether any coordinate is differenced. One that has been stays so."""
        vector = self.vector
        pinned = [*terms.pinned, *(terms.singular() if vector.computes else ())]
        if pinned:
            mask = claimed(vector.size, pinned)
            mask[: len(vector.start)] &= claimed(vector.size, terms.pinned)[: len(vector.start)]
            self._differenced |= self.chart.widened(vector.behind(mask))
        return bool(np.count_nonzero(self._differenced))

    def _undirected(self) -> bool:
        """Tell whether some free entries are in potentials, which nothing normalises."""
        vector = self.vector
        for factor in (factor for factor in self.template.factors if factor.child is None):
            if all(ref.variable.kind == "discrete" for ref in factor.refs):
                read = np.zeros(vector.size + 1, bool)
                for which in factor.coefficients:
                    read[vector.positions[which]] = True
                if (vector.behind(read[:-1]) & self.chart.free).any():
                    return True
        return False

    def _pseudocounts(self, given: Any, terms: PooledTerms) -> np.ndarray:
        vector = self.vector
        if given is None:
            return np.zeros(len(vector.start))
        named = given if isinstance(given, Mapping) else dict.fromkeys(vector.places, given)
        found = vector.option(named, "pseudocounts")
        stray = (found > 0) & ~claimed(vector.size, terms.counts)[: len(found)]
        if isinstance(given, Mapping) and stray.any():
            name = vector.name(int(np.argmax(stray)))
            raise GraphError(f"pseudocounts= applies to probabilities, and {name} is none.")
        return found * (self.chart.probabilities.free)

    def _check(self, floor: np.ndarray, terms: PooledTerms) -> None:
        vector, chart, p = self.vector, self.chart, len(floor)
        noise, weights = (claimed(vector.size, x)[:p] for x in (terms.covariances, terms.counts))
        misplaced = {
            "floor= applies to covariances": ~np.isnan(floor)
            & ~(noise | chart.covariances.entries),
            "ridge= applies to matrices and offsets": (self.ridge > 0) & (noise | weights),
        }
        for rule, wrong in misplaced.items():
            if wrong.any():
                raise GraphError(f"{rule}, and {vector.name(int(np.argmax(wrong)))} is none.")
        for name, at in vector.places.items():
            if (chart.free & (floor > 0))[at].any() and not chart.covariances.pivots[at].any():
                raise GraphError(
                    f"floor= cannot hold {name!r}, since its fixed entries or other uses leave no "
                    "closed form. Fix whole blocks of it, or leave the floor out."
                )
