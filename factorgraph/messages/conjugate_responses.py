"""The belief about a regression whose responses are not all read at the same times.

Each response has its own sum of ``z z'`` and its own count, from the readings that have it. That is
the exact posterior under Gamma noise. Under Wishart noise, no family is conjugate to partial
readings: each response then learns as if alone, and the correlations from the residuals, in which a
gap stands at its expectation. With whole readings both are the `RegressionBelief`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.linalg import diagonal, outer
from factorgraph.engine.tree import Array
from factorgraph.messages.conjugate import Conjugate, Drawn
from factorgraph.messages.conjugate_regression import (
    LOG_TWO_PI,
    Noise,
    Pair,
    Predictive,
    RegressionBelief,
    RegressionScatter,
    drawn,
    moments,
    shifted,
    squares,
    times,
)
from factorgraph.messages.gaussian import OWN, Gaussian


class Scatters(NamedTuple):
    """Statistics: a `RegressionScatter` for each response, (..., n) and (..., n, p + 1, p + 1).

    Under Wishart noise, `whole` is the gram of the whole readings, and `partial` the sum of
    ``e e'`` over the errors of prediction of the others. Otherwise both are None.
    """

    count: Array
    gram: Array
    whole: Array = None
    partial: Array = None


@dataclass(frozen=True)
class ByResponse(Conjugate):
    """As `RegressionBelief`, with an axis of responses in `precision`, `spread` and `dof`."""

    noise: Noise
    mean: Array
    precision: Array
    spread: Array
    dof: Array
    scatter: Array
    arrays = ("mean", "precision", "spread", "dof", "scatter")

    @classmethod
    def of(cls, belief: RegressionBelief) -> Self:
        """Return a belief in this form."""
        each = np.ones(belief.size)
        precision, spread = (
            x[..., None, :, :] * each[:, None, None] for x in (belief.precision, belief.spread)
        )
        dof = belief.dof[..., None] * each
        return cls(belief.noise, belief.mean, precision, spread, dof, belief.scatter)

    def pooled(self) -> RegressionBelief:
        """Return the belief with the same mean and noise, and the responses' average counts."""
        dof = self.dof.sum(-1) / self.size
        scatter = self._divided(self.dof) * dof[..., None, None]
        precision = self.precision.sum(-3) / self.size
        return RegressionBelief.of(self.noise, self.mean, precision, dof, scatter)

    @property
    def size(self) -> int:
        """The number of responses, n."""
        return self.mean.shape[-2]

    def statistics(self, outcome: Pair) -> Scatters:
        """Return the moments of the regressors and of each residual that is seen."""
        residual, seen = self._residual(outcome)
        gram, full = moments(outcome.regressors, residual), self.noise == "full"
        own = self.split(RegressionScatter(np.ones(gram.shape[:-2]), gram))
        weights = np.where(seen, 1.0, 0.0)
        found = Scatters(own.count * weights, own.gram * weights[..., None, None])
        if not full:
            return found
        whole, p = weights.min(-1)[..., None, None], self.mean.shape[-1]
        scale = 1 / np.sqrt(1 + self._leverage(outcome.regressors))
        errors = gram[..., p:, p:] * outer(scale, scale)
        if not isinstance(outcome.response, Gaussian):
            cov = self._divided(self.dof)
            W, _ = linalg.whitener(_among(cov, seen))
            gain = W @ (cov * weights[..., None])
            filled = np.vecmat(np.matvec(W, residual * scale), gain)
            errors = outer(filled, filled) + cov - gain.mT @ gain
        return found._replace(whole=whole * gram, partial=(1 - whole) * errors)

    def draw(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Drawn:
        """Draw the noise, and then each response's weights given that."""
        if self.noise == "full":
            return self.pooled().draw(rng, lead)
        return drawn(self, self.dof, self.spread, rng, lead)

    def split(self, statistics: RegressionScatter) -> Scatters:
        """Return the statistics of whole readings in this family's form."""
        (count, gram), (n, p) = statistics, self.mean.shape[-2:]
        places = np.array([[*range(p), p + i] for i in range(n)])
        picks = np.eye(p + n)[places]
        own = Scatters(count[..., None] * np.ones(n), picks @ gram[..., None, :, :] @ picks.mT)
        if self.noise != "full":
            return own
        return own._replace(whole=gram, partial=0.0 * gram[..., p:, p:])

    def no_statistics(self) -> Scatters:
        """Return the statistics of no outcomes."""
        lead, terms = self.dof.shape[:-1], sum(self.mean.shape[-2:])
        return self.split(RegressionScatter(np.zeros(lead), np.zeros((*lead, terms, terms))))

    def updated(self, statistics: Scatters, about: Self) -> Self:
        """Solve each response's normal equations."""
        none = np.zeros(self.dof.shape)
        own = self._alone(none, none).updated(RegressionScatter(*statistics[:2]), about._alone())
        mean, dof, gain = own.mean[..., 0, :], own.dof, own.scatter[..., 0, 0]
        if self.noise == "shared":
            dof, gain = (x.sum(-1, keepdims=True) for x in (dof, gain))
        sums, correlation = diagonal(self.scatter) + gain, np.eye(self.size)
        if self.noise == "full":
            p, gap = mean.shape[-1], mean - self.mean
            both = shifted(statistics.whole, mean - about.mean)[..., p:, p:] + statistics.partial
            both = both + self.scatter + gap @ self.precision[..., 0, :, :] @ gap.mT
            correlation = both / np.sqrt(outer(diagonal(both), diagonal(both)))
        scatter = correlation * outer(np.sqrt(sums), np.sqrt(sums))
        return type(self)(self.noise, mean, own.precision, own.spread, self.dof + dof, scatter)

    def recentred(self, statistics: Scatters, about: Self) -> Scatters:
        """Move the residuals from another mean to this one."""
        shift = self.mean - about.mean
        whole = None if statistics.whole is None else shifted(statistics.whole, shift)
        return statistics._replace(gram=shifted(statistics.gram, shift[..., None, :]), whole=whole)

    def expected_log_density(self, outcome: Pair) -> Array:
        """The density under the expected precision, less what doubt takes off it."""
        residual, seen = self._residual(outcome)
        doubt = np.where(seen, self._leverage(outcome.regressors), 0.0).sum(-1)
        return _normal(residual, self._divided(self.dof), seen) + self.log_scale(seen) - doubt / 2

    def log_predictive(self, outcome: Pair) -> Array:
        """The Student-t density of the responses that are seen."""
        residual, seen = self._residual(outcome)
        each, _, scale = self.predictive(outcome.regressors)
        if self.noise == "diagonal":
            variance = diagonal(scale)
            own = _student(each, 1.0, residual**2 / variance, np.log(variance) / 2)
            return np.where(seen, own, 0.0).sum(-1)
        weights = np.where(seen, 1.0, 0.0)
        W, volume = linalg.whitener(_among(scale, seen))
        count = weights.sum(-1)
        dof = np.where(count > 0, (each * weights).sum(-1) / np.maximum(count, 1.0), 1.0)
        return _student(dof, count, squares(np.matvec(W, residual)).sum(-1), volume)

    def plug_in_log_density(self, outcome: Pair) -> Array:
        """The density at the joint mode of W and L; at the mean of L while that mode is zero."""
        n, p = self.mean.shape[-2:]
        scale = self.dof + (n if self.noise == "shared" else 1) * p - self._block - 1
        residual, seen = self._residual(outcome)
        return _normal(residual, self._divided(np.where(scale > 0, scale, self.dof)), seen)

    def predictive(self, regressors: Array) -> Predictive:
        """Return the distribution of the response, with degrees of freedom (..., n)."""
        dof = self.dof - (self._block - 1)
        scale = self._divided(dof / (1 + self._leverage(regressors)))
        return Predictive(dof, times(self.mean, regressors), scale)

    def response(self, regressors: Gaussian | Array, predictive: bool = False) -> Gaussian:
        """As for `RegressionBelief`."""
        divisor = self.dof
        if predictive:
            dof = self.dof - (self._block - 1)
            divisor = np.where(dof > 2, dof - 2, dof) / (1 + self._leverage(regressors))
        root = linalg.cholesky(self._divided(divisor))
        return times(self.mean, regressors) + Gaussian.of(np.zeros(self.size), {OWN: root})

    def penalty(self, regressors: Gaussian | Array, seen: Array = None) -> Gaussian | Array:
        """As for `RegressionBelief`, for the responses that are `seen`."""
        rows = self.spread if seen is None else np.where(seen[..., None, None], self.spread, 0.0)
        n, p = self.mean.shape[-2:]
        return times(rows.reshape(*rows.shape[:-3], n * p, p), regressors)

    def log_scale(self, seen: Array = None) -> Array:
        """As for `RegressionBelief`, for the responses that are `seen`."""
        from scipy.special import psi

        halves = (self.dof[..., None] - np.arange(self._block)) / 2
        each = (psi(halves).sum(-1) / self._block - np.log(self.dof / 2)) / 2
        return (each if seen is None else np.where(seen, each, 0.0)).sum(-1)

    def divergence(self, prior: Self) -> Array:
        """Return the KL divergence from the prior, in nats, under Gamma noise."""
        total = self._alone().divergence(prior._alone()).sum(-1)
        if self.noise != "shared":
            return total
        ours, theirs = (
            RegressionBelief.of(
                "shared", x.mean[..., :0], x.precision[..., 0, :0, :0], x.dof[..., 0], x.scatter
            )
            for x in (self, prior)
        )
        return total - (self.size - 1) * ours.divergence(theirs)  # the one noise counts once

    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """As for `RegressionBelief`, with a `dof` and a `precision` for each response."""
        found = self.pooled().summary()
        found["dof"] = (("response",), self.dof)
        found["scatter"] = (found["scatter"][0], self.scatter)
        if "precision" in found:
            found["precision"] = (("response", *found["precision"][0]), self.precision)
        return found

    def coordinates(self) -> tuple[Array, ...]:
        """Those of each response's own regression, under Gamma noise."""
        return self._alone().coordinates()

    def moved(self, step: tuple[Array, ...]) -> Self:
        """Move each response's regression."""
        own = self._alone().moved(step)
        mean, scatter = own.mean[..., 0, :], own.scatter[..., 0] * np.eye(self.size)
        return type(self)(self.noise, mean, own.precision, own.spread, own.dof, scatter)

    def information(self, step: tuple[Array, ...]) -> tuple[Array, ...]:
        """That of each response's regression, in which a shared noise counts once."""
        mean, precision, *noise = self._alone().information(step)
        return mean, precision, *(x / (self.size if self.noise == "shared" else 1) for x in noise)

    @property
    def _block(self) -> int:
        return self.size if self.noise == "full" else 1

    def _alone(self, dof: Array = None, sums: Array = None) -> RegressionBelief:
        """Return each response as a regression of its own, along one more leading axis."""
        dof, sums = (self.dof, diagonal(self.scatter)) if dof is None else (dof, sums)
        mean, scatter = self.mean[..., None, :], sums[..., None, None]
        return RegressionBelief.of("diagonal", mean, self.precision, dof, scatter)

    def _divided(self, by: Array) -> Array:
        """Return the scatter, with each response's own sum of squares divided by something."""
        return self.scatter / outer(np.sqrt(by), np.sqrt(by))

    def _residual(self, outcome: Pair) -> tuple[Array, Array]:
        """Return the residual, with zeros in its gaps, and which components are seen."""
        response, predicted = outcome.response, times(self.mean, outcome.regressors)
        if isinstance(response, Gaussian) or isinstance(predicted, Gaussian):
            seen = np.ones(self.size, bool) if outcome.seen is None else outcome.seen
            return response - predicted, seen
        seen = ~np.isnan(response)
        return np.where(seen, response - predicted, 0.0), seen

    def _leverage(self, regressors: Gaussian | Array) -> Array:
        each = squares(self.penalty(regressors))
        return each.reshape(*each.shape[:-1], *self.mean.shape[-2:]).sum(-1)


def _among(cov: Array, seen: Array) -> Array:
    """Return a covariance in which the components that are not seen are standard, and apart."""
    return np.where(seen[..., None] & seen[..., None, :], cov, np.eye(cov.shape[-1]))


def _normal(residual: Array, cov: Array, seen: Array) -> Array:
    W, volume = linalg.whitener(_among(cov, seen))
    terms = squares(np.matvec(W, residual)) + np.where(seen, LOG_TWO_PI, 0.0)
    return -terms.sum(-1) / 2 - volume


def _student(dof: Array, size: Array, distance: Array, volume: Array) -> Array:
    """The log density of a Student-t, at a squared `distance`; see `linalg.whitener`."""
    from scipy.special import gammaln

    power = (dof + size) / 2
    constant = gammaln(power) - gammaln(dof / 2) - size / 2 * np.log(math.pi * dof) - volume
    return constant - power * np.log1p(distance / dof)
