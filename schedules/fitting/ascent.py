"""Climbing the likelihood: a few EM steps, and then L-BFGS with EM's curvature as its first guess.

The EM step is the gradient times an inverse curvature (Jamshidian and Jennrich 1997). Working that
out costs more than a gradient, so it is renewed only while the steps still gain much.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factorgraph.schedules.fitting.likelihood import Likelihood, Point
from factorgraph.schedules.fitting.metric import Metric

#: Up to this many steps come first without extrapolation. They find the scale and pick the basin.
PLAIN_STEPS = 4
#: How many of the latest steps the extrapolation learns from.
MEMORY = 24
#: Plain steps on a Gaussian chain end once one gains under this many nats.
SLOW = 3.0
#: The metric is renewed after this gain for each occurrence of a factor, this relative change in a
#: root of a variance, or this many steps.
RENEWING_GAIN, RENEWING_CHANGE, RENEWING_STEPS = 0.3, 0.5, 20
#: An approximate climb has stalled after this many steps without progress.
PATIENCE = 15
#: It has converged if by then it has been where it expected to gain under this many nats.
SETTLED = 0.01
#: A stochastic climb ends once it has turned back so often. Its steps are up to so many of EM's.
TURNS, LONGEST_STRIDE = 6, 8.0
#: Differences below this share of the objective are round-off.
ROUND_OFF = 1e-13
#: A climb that round-off or a kink stops this few nats short of the top has converged.
NEGLIGIBLE = 1e-4


class Outcome(NamedTuple):
    """Where a climb ended. `point` is at `theta` if `evaluated`, and otherwise one step earlier."""

    theta: np.ndarray
    point: Point
    evaluated: bool
    converged: bool
    history: list[float]
    metric: Metric


class Secants:
    """The latest moves, and the falls in the gradient over them, in L-BFGS's compact form."""

    def __init__(self, size: int) -> None:
        self._moves, self._falls = np.zeros((2, MEMORY, size))
        #: The inverse of the upper triangle of ``moves @ falls.T``.
        self._inverse = np.zeros((MEMORY, MEMORY))
        self._bends, self.count = np.zeros(MEMORY), 0

    def add(self, move: np.ndarray, fall: np.ndarray, bend: float) -> None:
        """Add a pair whose product `bend` is positive, forgetting the oldest if need be."""
        if self.count == MEMORY:
            for array in (self._moves, self._falls, self._bends):
                array[:-1] = array[1:]
            self._inverse[:-1, :-1] = self._inverse[1:, 1:]
            self.count -= 1
        k = self.count
        self._moves[k], self._falls[k], self._bends[k] = move, fall, bend
        self._inverse[:k, k] = self._inverse[:k, :k].dot(self._moves[:k].dot(fall)) / -bend
        self._inverse[k, :k], self._inverse[k, k], self.count = 0.0, 1 / bend, k + 1

    def direction(self, gradient: np.ndarray, guess: Callable[..., np.ndarray]) -> np.ndarray:
        """Return the quasi-Newton step, given a first guess at the inverse curvature."""
        k = self.count
        moves, falls, inverse = self._moves[:k], self._falls[:k], self._inverse[:k, :k]
        shares = inverse.dot(moves.dot(gradient))
        step = guess(gradient - shares.dot(falls))
        return step + (self._bends[:k] * shares - falls.dot(step)).dot(inverse).dot(moves)


class _StallDetector:
    """Detects a stall in an approximate climb, whose gradient need not vanish anywhere.

    `flattest` is the point, near the highest evidence, at which the `least` gain was predicted.
    """

    def __init__(self, first: Point) -> None:
        self._first = self._top = first.objective
        self.flattest, self.least, self._idle = first, math.inf, 0

    def stalled(self, point: Point, predicted: float, best: Point) -> bool:
        """Note a step from a point, and tell whether the climb has ceased to make progress."""
        self._idle += 1
        if best.objective > self._top + SETTLED:
            self._top, self.least, self._idle = best.objective, math.inf, 0
        near = best.objective - point.objective < 3 + (best.objective - self._first) / 100
        if near and predicted < self.least:
            self._idle *= predicted > 0.8 * self.least
            self.flattest, self.least = point, predicted
        return self._idle >= (PATIENCE // 2 if self.least < SETTLED else PATIENCE)


class Ascent:
    """One climb from a starting point; the options are those of `factorgraph.fit`."""

    def __init__(self, likelihood: Likelihood, start: Point, tol: float, accelerate: bool) -> None:
        self._likelihood, self._point, self._accelerate = likelihood, start, accelerate
        # The evidence of particles is good only to a fraction of a nat.
        rough = start.statistics.noisy and tol > 0
        self._tol = max(tol, 0.1 * np.count_nonzero(start.bends)) if rough else tol
        self._secants, self._stride, self._damping = Secants(len(start.theta)), 1.0, 1.0
        #: Whether the latest step met a point that is ruled out.
        self._refused, self._age = False, 0
        every = (*start.statistics.sums.values(), *start.statistics.adjoints.values())
        self._renewing_gain = max([SLOW, *(RENEWING_GAIN * sums.count.sum() for sums in every)])
        self._renew(plain=True, centring=accelerate and tol > 0)

    @np.errstate(all="ignore")
    def run(self, iterations: int, report: Callable[[float], None]) -> Outcome:
        """Climb for at most so many iterations, reporting the log evidence after each."""
        if self._point.statistics.noisy and not self._point.bends.any():
            return self._stochastic(iterations, report)
        best, watch = self._point, _StallDetector(self._point)
        history, calm, flat, gain = list[float](), 0, 0, math.inf
        for done in range(iterations):
            point, exact = self._point, self._point.statistics.exact
            textbook = not self._accelerate or (done < PLAIN_STEPS and not self._tol)
            early = done < PLAIN_STEPS and (gain > SLOW or not point.statistics.adjoints)
            plain, self._age = textbook or early, self._age + 1
            if done and (plain or self._stale()):
                self._renew(textbook)
            direction = self._secants.direction(point.gradient, self._guess)
            predicted = point.gradient.dot(direction)
            calm = calm + 1 if predicted < self._tol and self._calm() else 0
            if calm == 2 or (calm and predicted < 1e-3 * self._tol):
                return self._outcome(point, True, history)
            history.append(point.log_evidence)
            self._refused = False
            if done == iterations - 1 and plain and exact and self._metric.safe:
                report(point.log_evidence)
                return Outcome(self._metric.proposal, point, False, False, history, self._metric)
            found = (None if plain else self._extrapolated(direction)) or self._plain()
            flat = flat + 1 if found and abs(found.objective - point.objective) < self._noise else 0
            if found is None or (flat > 2 * PATIENCE and self._tol):
                enough = max(NEGLIGIBLE, 1e3 * self._noise) if exact else SETTLED
                # At a kink the gradient predicts a large gain, but no step along it gains.
                kinked = exact and not self._refused and self._likelihood.may_kink
                hidden = predicted < enough or kinked
                return self._outcome(point if hidden else best, hidden, history[:-1])
            gain = found.objective - point.objective
            self._advance(found)
            report(found.log_evidence)
            best = found if exact or found.objective > best.objective else best
            if not exact and self._tol > 0 and watch.stalled(point, predicted, best):
                settled = watch.least < SETTLED
                return self._outcome(watch.flattest if settled else best, settled, history)
        return self._outcome(best, False, history)

    def _stochastic(self, iterations: int, report: Callable[[float], None]) -> Outcome:
        """Follow a gradient from draws, whose evidence is too rough to judge a step by.

        The steps are EM's. They lengthen while the gradient keeps its direction, and shorten each
        time that it turns back (Kesten 1958), which averages its noise out.
        """
        history, turns, stride, likelihood = list[float](), 0, 1.0, self._likelihood
        for _ in range(iterations):
            point, found = self._point, None
            self._renew()
            target = likelihood.chart.position(self._metric.proposal, point.position)
            change = target - point.position
            if self._tol and (turns >= TURNS or point.gradient @ change < 1e-3 * NEGLIGIBLE):
                return self._outcome(point, True, history)
            for share in stride * 0.3 ** np.arange(8):
                position = likelihood.within(point.position + share * change)
                found = likelihood.at(likelihood.vector.mirrored(position))
                move = found.position - point.position if found else change
                if found and found.gradient @ move > -3 * max(point.gradient @ move, 1.0):
                    break
            if found is None:
                break
            history.append(point.log_evidence)
            report(found.log_evidence)
            self._point, kept = found, (found.gradient @ move) / (point.gradient @ move)
            turns += kept < 0 and share * (point.gradient @ change) < 3 * len(change)
            stride = share * (0.6 if kept < 0 else 1.6 if kept > 0.5 and self._accelerate else 1.0)
            stride = min(stride, LONGEST_STRIDE / (1 + turns))
        return self._outcome(self._point, False, history)

    @property
    def _noise(self) -> float:
        return ROUND_OFF * (1.0 + abs(self._point.objective))

    def _outcome(self, point: Point, converged: bool, history: list[float]) -> Outcome:
        return Outcome(point.theta, point, True, bool(converged), history, self._metric)

    def _renew(self, plain: bool = False, centring: bool = False) -> None:
        self._metric = Metric(self._likelihood, self._point, plain, centring)
        self._renewed, self._age = self._point, 0
        self._likelihood.restrict(self._metric.floor)
        sizes = RENEWING_CHANGE * abs(self._point.position)
        self._reach = np.where(self._likelihood.roots, sizes, np.inf)

    def _stale(self) -> bool:
        point, then = self._point, self._renewed
        moved = self._age > 2 and abs(point.position - then.position) > self._reach
        return bool(
            abs(point.objective - then.objective) > self._renewing_gain
            or self._metric.centring
            or self._age > RENEWING_STEPS
            or point.held.tobytes() != then.held.tobytes()
            or np.count_nonzero(moved) + np.count_nonzero(point.bends)
        )

    def _guess(self, gradient: np.ndarray) -> np.ndarray:
        return self._metric(gradient) * self._damping

    def _calm(self) -> bool:
        """Tell whether the plain step is predicted to gain nothing either.

        A variance that rises from near zero gains little as yet, but will gain more.
        """
        point, roots = self._point, self._likelihood.roots
        step = self._guess(point.gradient)
        growing = (step[roots] / point.position[roots] > 1e-2).any()
        return bool(point.gradient @ step < self._tol and not (growing or self._metric.centring))

    def _extrapolated(self, direction: np.ndarray) -> Point | None:
        found = self._search(direction * self._stride, 2 if self._point.statistics.noisy else 8)
        if found is None:
            self._secants.count, self._stride = 0, 1.0
        return found

    def _plain(self) -> Point | None:
        """Return the step to the metric's proposal, shortened until it gains."""
        point, likelihood = self._point, self._likelihood
        if self._renewed is not point:
            self._renew()
        metric = self._metric
        theta: np.ndarray | None = metric.proposal
        position = likelihood.chart.position(metric.proposal, point.position)
        if point.bends.any():
            newton = point.position + metric(point.gradient)
            position, theta = np.where(point.bends > 0, newton, position), None
        if metric.safe and not point.statistics.exact:
            return likelihood.at(position, theta)
        if point.statistics.noisy:  # a shorter step would be lost in the noise
            return self._search(position - point.position, 3)
        found = self._search(position - point.position, 30, theta)
        return found or self._search(metric(point.gradient), 30)

    def _search(self, change: np.ndarray, tries: int, theta: Any = None) -> Point | None:
        """Return the first point along a change that gains. `theta` may be that of its end."""
        point, likelihood, share, short = self._point, self._likelihood, 1.0, False
        for _ in range(tries):
            position, edge = point.position + share * change, None
            if not likelihood.clear(position):
                position = likelihood.within(position)
                edge = (position == likelihood.lower) | (position == likelihood.upper)
                edge &= position != point.position
                if short:  # of bounds at which there is no likelihood, or no gradient
                    position = position + 0.05 * edge * (point.position - position)
            if (inside := likelihood.vector.mirrored(position)) is not position:
                position, theta = inside, None
            predicted = point.gradient.dot(position - point.position)
            if (
                not predicted > -self._noise
            ):  # a bound has cut off the part of the change that gains
                share, theta = share / 4, None
                continue
            found, theta = likelihood.at(position, theta), None
            if found is None and likelihood.learn_bounds(position):
                continue
            if edge is not None and not short:
                trapped = edge & ~found.held & (found.gradient == 0) if found else edge
                if short := bool(trapped.any()):
                    continue
            gain = -math.inf if found is None else self._gain(found, predicted)
            if gain >= min(1e-4 * predicted, 1.0) - self._noise:
                return found
            self._refused, self._stride = self._refused or found is None, 1.0
            if predicted < self._noise:
                break
            top = predicted / (2 * (predicted - gain)) if gain < 0 else 0.5  # of a parabola
            share *= max(top, 0.1) if found else 0.3
        return None

    def _gain(self, found: Point, predicted: float) -> float:
        """Return the rise in the objective; for approximate beliefs, what its gradient implies."""
        point = self._point
        gain = found.objective - point.objective
        if (
            point.statistics.exact
            or point.statistics.noisy
            or abs(gain) > min(1 + predicted / 10, 5)
        ):
            return gain
        return (predicted + found.gradient @ (found.position - point.position)) / 2

    def _advance(self, found: Point) -> None:
        point, self._point = self._point, found
        if found.held.tobytes() != point.held.tobytes():
            self._secants.count = 0
            return
        move, fall = found.position - point.position, point.gradient - found.gradient
        bend, slope = move.dot(fall), move.dot(point.gradient)
        if bend > 1e-3 * abs(slope):
            self._secants.add(move, fall, bend)
            if not self._metric.safe:
                self._damping = min(1.0, bend / fall.dot(self._metric(fall)))
            self._stride = 1.0
        else:  # the slope does not ease, as on leaving a saddle, so the steps are too short
            self._stride = min(3 * self._stride, 1e6)
