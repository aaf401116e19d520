"""Counts: of events at a rate, and of successes in some trials."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from factorgraph.engine.cases import entry
from factorgraph.engine.control import cond, loop
from factorgraph.engine.linalg import outer
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError, ScheduleError
from factorgraph.expressions import Coefficient, affine
from factorgraph.learning import Cells, Design, Surrogate
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.sources import marginals
from factorgraph.nodes.independent import Independent, OutputTerms, Slopes
from factorgraph.nodes.quadrature import scalar
from factorgraph.variables import Ref

#: A belief about a log rate or a logit is nearly Gaussian below this standard deviation.
SMOOTH = 0.35
#: A flat belief is integrated out to where nothing is left. But a count of none, or of all, leaves
#: it improper, so the first such count meets a Gaussian of this standard deviation.
WINDOW, ONE_SIDED = 1e6, 3.0
#: Up to this variance a draw sums probabilities. Beyond it a series errs by under 1e-6 in them.
SUMMED = 400.0
_LOG_FACTORIALS = np.log(np.arange(1024).clip(1)).cumsum()


class Events(NamedTuple):
    """The likelihood of a log rate x: ``exp(count * x - exp(x))``."""

    count: Array

    def log(self, x: Array) -> Array:
        """Return the log, less a constant. A rate of zero explains a count of zero."""
        return self.count * np.where(self.count > 0, x, 0.0) - np.exp(x)

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Return the log's derivative, and minus the second."""
        rate = np.exp(np.minimum(x, 300.0))
        return self.count - rate, rate

    def landmarks(self) -> tuple[Array, Array, Array, Array]:
        """Return the peak, width, smooth and window."""
        more, window = self.count + 0.5, np.where(self.count > 0, WINDOW, ONE_SIDED)
        return np.log(more), 1 / np.sqrt(more + 0.5), SMOOTH, window


class Successes(NamedTuple):
    """The likelihood of a logit x: ``expit(x) ** count * expit(-x) ** failures``."""

    count: Array
    failures: Array

    def log(self, x: Array) -> Array:
        """Return the log, less a constant."""
        against: Array = np.where(x > 0, self.failures, self.count)
        tail = (self.count + self.failures) * np.log1p(np.exp(-abs(x)))
        return -against * np.where(against > 0, abs(x), 0.0) - tail

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Return the log's derivative, and minus the second."""
        p, q = _chances(x)
        return self.count * q - self.failures * p, (self.count + self.failures) * p * q

    def landmarks(self) -> tuple[Array, Array, Array, Array]:
        """Return the peak, width, smooth and window."""
        yes, no = self.count + 0.5, self.failures + 0.5
        window = np.where(self.count * self.failures > 0, WINDOW, ONE_SIDED)
        return np.log(yes / no), np.sqrt(1 / (yes + 0.5) + 1 / (no + 0.5)), SMOOTH, window


class _Counts(Independent):
    """A node whose child is a real variable that holds whole numbers."""

    counts = True
    #: The port that the terms are a function of.
    _predictor: ClassVar[str]

    def check(self) -> None:
        """Require the counts to be a variable or some of its components."""
        if self.part is None:
            out = self.ports["out"]
            raise GraphError(f"the counts must be a variable or its components, not {out}.")
        super().check()

    def statistics(self, regressors: Gaussian, **ports: Any) -> Slopes:
        """The expected derivatives of the terms."""
        return Slopes.of(self.terms(**ports), regressors)[0]

    def surrogates(self, total: Slopes, cells: Cells) -> list[Surrogate]:
        """A step of Newton's method."""
        design = Design(self.ports[self._predictor], cells, self.size)
        return total.newton(design, self._damped(total))

    def _damped(self, total: Slopes) -> np.ndarray:
        """Return the curvatures with which a step in a log rate alone ends at its maximum.

        That is the logarithmic mean of the counts that were seen and those that were expected.
        """
        expected = np.maximum(total.curvature, 1e-300)
        excess = np.maximum(total.gradient[..., -1] / expected, -1 + 1e-4)
        excess = np.where(abs(excess) < 1e-9, 1e-9, excess)
        return expected * excess / np.log1p(excess)

    def _terms(self, out: Gaussian | Array) -> tuple[Array, Array, Array]:
        """Return the counts with zero for what is none, where they are sound, and where seen."""
        if isinstance(out, Gaussian):
            raise ScheduleError(
                f"{self} has gaps in counts that another factor reads too, which this schedule "
                "cannot hold. Use schedules.ForwardBackward(), or fill those gaps."
            )
        sound = (out >= 0) & (out == np.floor(out)) & (out < np.inf)
        return np.where(sound, out, 0.0), sound, ~np.isnan(out)


class Poisson(_Counts):
    """Each component of ``out`` counts events whose expected number is ``exp(log_rate)``.

    Parameters
    ----------
    out
        A real variable. Its data are whole numbers, none negative, with NaN in any gaps.
    log_rate
        An array, or an affine expression of real variables and inputs, for each component or for
        all. Add the log of any exposure to it.
    """

    port_axes: ClassVar = {"log_rate": ("out",)}
    _predictor = "log_rate"

    def __init__(self, out: Any, log_rate: Any) -> None:
        super().__init__(out=affine(out), log_rate=affine(log_rate))

    def terms(self, out: Array, log_rate: Gaussian | Array) -> OutputTerms:  # type: ignore[override]
        """``out * log_rate - exp(log_rate) - log(out!)``."""
        count, sound, seen = self._terms(out)
        return OutputTerms(
            log_rate, Events(count), np.where(sound, -log_factorial(count), -np.inf), seen
        )

    def forward(self, log_rate: Gaussian | Array) -> Gaussian:
        """The counts' mean and covariance, and their regression on the log rate."""
        mean, variance = marginals(log_rate)
        rate = np.exp(mean + variance / 2) + np.zeros(self.size)
        if not isinstance(log_rate, Gaussian):
            return rate + self._noise(rate)
        curved = outer(rate, rate) * (np.expm1(log_rate.cov) - log_rate.cov)
        return rate + (log_rate - mean).scaled(rate) + self._noise(rate, curved)

    def draw(self, noise: Array, log_rate: Array) -> Array:
        """Invert the cumulative probabilities."""
        rate = np.exp(log_rate)

        def log_chance(k: Array) -> Array:
            return Events(k).log(log_rate) - log_factorial(k)

        return _quantile(noise, rate, rate, 1.0, 1.0, log_chance, lambda k: rate / (k + 1))


class Binomial(_Counts):
    """Each component of ``out`` counts successes in `trials`, each of chance ``expit(logit)``.

    Parameters
    ----------
    out
        A real variable. Its data are whole numbers from zero to `trials`, with NaN in any gaps.
    logit
        An array, or an affine expression of real variables and inputs, for each component or for
        all.
    trials
        Whole numbers, likewise: an array or an input.
    """

    port_axes: ClassVar = {"logit": ("out",), "trials": ("out",)}
    most = "trials"
    _predictor = "logit"

    def __init__(self, out: Any, logit: Any, trials: Any = 1) -> None:
        super().__init__(out=affine(out), logit=affine(logit), trials=affine(trials))

    def check(self) -> None:
        """Require the trials to be known."""
        super().check()
        for atom in self.ports["trials"].atoms():
            if isinstance(atom, Coefficient) and len(self.ports["trials"].terms) == 1:
                values = atom.values.array
                if (
                    not self.ports["trials"].terms[0].operations
                    and ((values < 0) | (values % 1 != 0)).any()
                ):
                    raise GraphError("the trials must be whole numbers, none of them negative.")
            elif isinstance(atom, Ref) and atom.variable.kind != "input":
                raise GraphError(f"the trials must be known. Declare {atom} with g.input.")

    def terms(  # type: ignore[override]
        self, out: Array, logit: Gaussian | Array, trials: Array
    ) -> OutputTerms:
        """``out * log p + (trials - out) * log(1 - p) + log(trials choose out)``."""
        count, sound, seen = self._terms(out)
        failures, possible, _ = self._terms(trials - count)
        ways = log_factorial(count + failures) - log_factorial(count) - log_factorial(failures)
        sound = sound & possible
        seen = seen & ~(sound & (trials == 0))
        return OutputTerms(logit, Successes(count, failures), np.where(sound, ways, -np.inf), seen)

    def forward(self, logit: Gaussian | Array, trials: Array) -> Gaussian:
        """As for `Poisson`. Covariances between outputs are to second order in the logits'."""
        trials = trials + np.zeros(self.size)
        mean, variance = marginals(logit)
        if not isinstance(logit, Gaussian):
            p, q = _chances(mean)
            return trials * p + self._noise(trials * p * q)
        # The chances of some short runs of outcomes are the moments of p and of its derivatives.
        cases = Successes(*np.array([[1.0, 0, 1, 2], [0, 1, 1, 1]]))
        found = scalar.tilted(cases, mean[..., None], variance[..., None] + 1e-200)[0]
        p, q, pq, ppq = np.moveaxis(np.exp(found), -1, 0)
        slope, bend = trials * pq, trials * (pq - 2 * ppq)
        rest = trials**2 * (p * q - pq) - slope * slope * variance - (bend * variance) ** 2 / 2
        noise = self._noise(slope + np.maximum(rest, 0.0), outer(bend, bend) * logit.cov**2 / 2)
        return trials * p + (logit - mean).scaled(slope) + noise

    def draw(self, noise: Array, logit: Array, trials: Array) -> Array:
        """Invert the cumulative probabilities of the rarer outcome."""
        rare, sign = -abs(logit), np.where(logit > 0, -1.0, 1.0)
        p, q = _chances(rare)

        def log_chance(k: Array) -> Array:
            found = self.terms(k, rare, trials)
            return found.likelihood.log(rare) + found.constant

        def ratio(k: Array) -> Array:
            return (trials - k) * p / (q * (k + 1))

        cumulants = trials * p, trials * p * q, q - p, 1 - 6 * p * q
        count = np.minimum(_quantile(sign * noise, *cumulants, log_chance, ratio), trials)
        sound = (trials >= 0) & (trials == np.floor(trials))
        return np.where(sound, np.where(logit > 0, trials - count, count), np.nan)

    def _damped(self, total: Slopes) -> np.ndarray:
        """As for a log rate, of whichever outcome was seen more often than expected."""
        return super()._damped(total._replace(gradient=abs(total.gradient)))


def log_factorial(k: Array) -> Array:
    """Return ``log(k!)`` for whole numbers. Most counts are small enough to look it up."""
    from scipy.special import gammaln

    small = (k < len(_LOG_FACTORIALS)).all()
    return cond(small, lambda: entry(_LOG_FACTORIALS, k.astype(int)), lambda: gammaln(k + 1))


def _chances(logit: Array) -> tuple[Array, Array]:
    """Return the chances of success and of failure, each with all its digits."""
    odds = np.exp(-abs(logit))
    more, less = 1 / (1 + odds), odds / (1 + odds)
    return np.where(logit > 0, more, less), np.where(logit > 0, less, more)


def _quantile(
    z: Array,
    mean: Array,
    variance: Array,
    third: Array,
    fourth: Array,
    log_chance: Callable[[Array], Array],
    ratio: Callable[[Array], Array],
) -> Array:
    """Return the count whose cumulative probability first reaches that of a standard normal z.

    `third` and `fourth` are cumulants over the variance, for the Cornish-Fisher series. `ratio`
    takes the probability of a count to that of the next.
    """
    from scipy.special import ndtr

    std, summed = np.sqrt(variance), variance <= SUMMED
    second = fourth * (z**3 - 3 * z) / 24 - third * third * (2 * z**3 - 5 * z) / 36 - z / 24
    series = np.rint(mean + std * z + third * (z * z - 1) / 6 + second / std)
    first = np.where(summed, np.maximum(np.floor(mean - 7 * std), 0.0), 0.0) + np.zeros(z.shape)
    chance = np.exp(log_chance(first))
    left = np.where(summed, ndtr(z) - chance, 0.0)

    def climb(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, chance, left, going = state
        chance = chance * ratio(k)
        spent = (k > mean) & (chance < 1e-18)  # round-off may leave the sum short of one
        return k + going, chance, left - chance, going & (left > chance) & ~spent

    start = first, chance, left, left > 0
    count = loop(int(SUMMED), climb, start, until=lambda state: ~state[3].any())[0]
    return np.where(summed, count, series)
