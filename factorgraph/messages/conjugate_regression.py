"""The belief about a linear regression: ``y ~ N(W z, inv(L))`` with W and L unknown.

``L ~ Wishart(dof, inv(scatter))`` and ``W | L ~ MatrixNormal(mean, inv(L), inv(precision))``. With
a constant for z this is the Normal-Wishart, and with no z the Wishart. Where L is diagonal or a
multiple of the identity, each of its values is ``Gamma(dof / 2, rate scatter / 2)``.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.linalg import diagonal, join, outer
from factorgraph.engine.tree import Array
from factorgraph.messages.conjugate import Conjugate, Drawn, scaled
from factorgraph.messages.gaussian import OWN, Gaussian, gaussian, stack

Noise = Literal["full", "diagonal", "shared"]
LOG_TWO_PI = math.log(2 * math.pi)


class Pair(NamedTuple):
    """An outcome: regressors z (..., p) and a response y (..., n), as arrays or Gaussians.

    `seen` (..., n) tells which components of a Gaussian response were read; all by default.
    """

    regressors: Any
    response: Any
    seen: Any = None


class RegressionScatter(NamedTuple):
    """Statistics: the total weight, and the weighted sum of ``v v'`` for ``v = (z, y - mean z)``.

    Taking residuals first keeps the digits that a large offset in y would cancel.
    """

    count: Array
    gram: Array


class Predictive(NamedTuple):
    """A predictive: degrees of freedom (...), location (..., n) and squared scale (..., n, n)."""

    dof: Array
    location: Array
    scale: Array


@dataclass(frozen=True)
class RegressionBelief(Conjugate):
    """The four hyperparameters, and what every density needs of them. Make one with `of`.

    ``inv(precision) = spread.mT @ spread`` and ``inv(scatter) = whitener.mT @ whitener``. The two
    volumes are halves of the log determinants of `precision` and `scatter`.
    """

    noise: Noise
    mean: Array
    precision: Array
    dof: Array
    scatter: Array
    spread: Array
    whitener: Array
    precision_volume: Array
    scatter_volume: Array
    arrays = (
        *("mean", "precision", "dof", "scatter"),
        *("spread", "whitener", "precision_volume", "scatter_volume"),
    )

    @classmethod
    def of(cls, noise: Noise, mean: Array, precision: Array, dof: Array, scatter: Array) -> Self:
        """Return the belief, given mean (..., n, p), precision (..., p, p), scatter (..., n, n)."""
        (spread, one), (whitener, other) = linalg.whitener(precision), linalg.whitener(scatter)
        return cls(noise, mean, precision, dof, scatter, spread, whitener, one, other)

    @property
    def size(self) -> int:
        """The number of responses, n."""
        return self.mean.shape[-2]

    @property
    def predictive_dof(self) -> Array:
        """The degrees of freedom of the Student-t predictive."""
        return self.dof - (self._block - 1)

    def statistics(self, outcome: Pair) -> RegressionScatter:
        """Return the moments of the regressors and the residual."""
        gram = moments(outcome.regressors, self._residual(outcome))
        return RegressionScatter(np.ones(gram.shape[:-2]), gram)

    def no_statistics(self) -> RegressionScatter:
        """Return the statistics of no outcomes."""
        return RegressionScatter(
            np.zeros(self.dof.shape), np.zeros(self.dof.shape + (sum(self.mean.shape[-2:]),) * 2)
        )

    def updated(self, statistics: RegressionScatter, about: Self) -> Self:
        """Solve the normal equations, in which the prior stands as so much more data."""
        (count, gram), (n, p) = statistics, self.mean.shape[-2:]
        centre, gap = about.mean, self.mean - about.mean
        pull = self.precision @ gap.mT
        cross, scatter = gram[..., :p, p:] + pull, gram[..., p:, p:] + gap @ pull
        precision = self.precision + gram[..., :p, :p]
        spread, volume = linalg.whitener(precision)
        explained = spread @ cross
        scatter = _rounded_up(scatter) - explained.mT @ explained
        if self.noise != "full":
            own = diagonal(scatter)
            own = own.sum(-1, keepdims=True) if self.noise == "shared" else own
            scatter = own[..., None] * np.eye(n)
        mean, dof = centre + explained.mT @ spread, self.dof + self._repeats * count
        scatter = self.scatter + scatter
        whitener, other = linalg.whitener(scatter)
        return type(self)(
            self.noise, mean, precision, dof, scatter, spread, whitener, volume, other
        )

    def recentred(self, statistics: RegressionScatter, about: Self) -> RegressionScatter:
        """Move the residuals from another mean to this one."""
        return RegressionScatter(statistics.count, shifted(statistics.gram, self.mean - about.mean))

    def expected_log_density(self, outcome: Pair) -> Array:
        """``(E log|L| - n log 2 pi - dof e' inv(scatter) e - n z' inv(precision) z) / 2``."""
        misfit = squares(times(self.whitener, self._residual(outcome))).sum(-1)
        constant = self._expected_log_determinant() - self.size * LOG_TWO_PI
        return 0.5 * (constant - self.dof * misfit - self.size * self._leverage(outcome.regressors))

    def log_predictive(self, outcome: Pair) -> Array:
        """The Student-t density: one a response if the noise is diagonal, else a joint one."""
        from scipy.special import gammaln

        misfit = squares(times(self.whitener, self._residual(outcome)))
        if self.noise != "diagonal":
            misfit = misfit.sum(-1, keepdims=True)
        parts, dof = misfit.shape[-1], self.predictive_dof
        power, widened = (dof + self.size // parts) / 2, 1 + self._leverage(outcome.regressors)
        constant = parts * (gammaln(power) - gammaln(dof / 2)) - self.scatter_volume
        tails = np.log1p(misfit / widened[..., None]).sum(-1)
        return constant - self.size / 2 * np.log(math.pi * widened) - power * tails

    def plug_in_log_density(self, outcome: Pair) -> Array:
        """The density at the joint mode of W and L; at the mean of L while that mode is zero."""
        scale = self.dof + self._repeats * self.mean.shape[-1] - self._block - 1
        scale = np.where(scale > 0, scale, self.dof)
        misfit = squares(times(self.whitener, self._residual(outcome))).sum(-1)
        constant = self.size * (np.log(scale) - LOG_TWO_PI)
        return 0.5 * (constant - scale * misfit) - self.scatter_volume

    def predictive(self, regressors: Array) -> Predictive:
        """Return the distribution of the response to regressors (..., p)."""
        dof = self.predictive_dof
        widened = (1 + self._leverage(regressors)) / dof
        location = times(self.mean, regressors)
        return Predictive(dof, location, self.scatter * widened[..., None, None])

    def response(self, regressors: Any, predictive: bool = False) -> Gaussian:
        """Return ``mean z + noise``: with `penalty` and `log_scale`, the variational message.

        The noise has the expected precision. A `predictive` one has the Student-t's covariance
        instead, or its squared scale where that has no covariance.
        """
        share = 1.0 / self.dof
        if predictive:
            dof = self.predictive_dof
            share = (1 + self._leverage(regressors)) / np.where(dof > 2, dof - 2, dof)
        root = linalg.cholesky(self.scatter) * np.sqrt(share)[..., None, None]
        return times(self.mean, regressors) + Gaussian.of(np.zeros(self.size), {OWN: root})

    def penalty(self, regressors: Any) -> Any:
        """Return the vector whose half square is what doubt about W takes off the log density."""
        return times(math.sqrt(self.size) * self.spread, regressors)

    def log_scale(self) -> Array:
        """``(E log|L| - log|E L|) / 2``: what doubt about L takes off the log density."""
        at_mean = self.size * np.log(self.dof) - 2 * self.scatter_volume
        return 0.5 * (self._expected_log_determinant() - at_mean)

    def divergence(self, prior: Self) -> Array:
        """Return the KL divergence from the prior, in nats."""
        (n, p), repeats = self.mean.shape[-2:], self._repeats
        gap = self.whitener @ (self.mean - prior.mean)
        of_weights = (
            n / 2 * (_quadratic(self.spread, prior.precision) - p)
            + n * (self.precision_volume - prior.precision_volume)
            + self.dof / 2 * _quadratic(gap, prior.precision)
        )
        gain = (self.dof - prior.dof) * self._expected_log_determinant()
        gain = gain - self.dof * (n - _quadratic(self.whitener, prior.scatter))
        return of_weights + gain / (2 * repeats) + prior._log_mass() - self._log_mass()

    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """The mean of W (or of L, where there is no W), the noise, and the hyperparameters."""
        dof, square = self.dof[..., None, None], ("response", "response_")
        found = {
            "mean": (square, dof * self.whitener.mT @ self.whitener),
            "noise_cov": (square, self.scatter / dof),
            "dof": ((), self.dof),
            "scatter": (square, self.scatter),
        }
        if self.mean.shape[-1]:
            found["mean"] = (("response", "regressor"), self.mean)
            found["precision"] = (("regressor", "regressor_"), self.precision)
        return found

    def draw(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Drawn:
        """Draw the noise, and then the weights given that."""
        return drawn(self, self.dof[..., None], self.spread[..., None, :, :], rng, lead)

    def coordinates(self) -> tuple[Array, ...]:
        """The mean, the roots of the inverses of `precision` and of the noise, and the log dof."""
        noise = self.whitener * np.sqrt(self.dof)[..., None, None]
        return self.mean, _log_root(self.spread), _log_root(noise), np.log(self.dof)

    def moved(self, step: tuple[Array, ...]) -> Self:
        """Step in each of those."""
        dof = scaled(self.dof, step[3])
        spread = _moved_root(self.spread, step[1])
        whitener = _moved_root(self.whitener, step[2]) * np.sqrt(self.dof / dof)[..., None, None]
        roots = [np.linalg.inv(x) for x in (spread, whitener)]
        precision, scatter = (x @ x.mT for x in roots)
        volumes = (np.log(diagonal(x)).sum(-1) for x in roots)
        arrays = self.mean + step[0], precision, dof, scatter, spread, whitener, *volumes
        return type(self)(self.noise, *arrays)

    def information(self, step: tuple[Array, ...]) -> tuple[Array, ...]:
        """The information has a block for each; that of the dof is its limit for many readings."""
        dof, whitener = self.dof[..., None, None], self.whitener
        return (
            dof * whitener.mT @ (whitener @ step[0]) @ self.precision,
            self.size * _root_information(self.spread, self.precision, step[1]),
            dof / self._repeats * _root_information(whitener, self.scatter, step[2]),
            self.size * (self._block + 1) / (4 * self._repeats) * step[3],
        )

    @property
    def _block(self) -> int:
        """The size of each independent Wishart on the diagonal of L."""
        return self.size if self.noise == "full" else 1

    @property
    def _repeats(self) -> int:
        """How many times each of those is repeated along the diagonal."""
        return self.size if self.noise == "shared" else 1

    def _halves(self) -> Array:
        return (self.dof[..., None] - np.arange(self._block)) / 2

    def _expected_log_determinant(self) -> Array:
        from scipy.special import psi

        own = self.size // self._block * psi(self._halves()).sum(-1)
        return own + self.size * math.log(2) - 2 * self.scatter_volume

    def _log_mass(self) -> Array:
        """The log normaliser of L's distribution, less a constant."""
        from scipy.special import gammaln

        own = self.size // self._block * gammaln(self._halves()).sum(-1)
        volume = self.size / 2 * math.log(2) - self.scatter_volume
        return (own + self.dof * volume) / self._repeats

    def _residual(self, outcome: Pair) -> Any:
        return outcome.response - times(self.mean, outcome.regressors)

    def _leverage(self, regressors: Any) -> Array:
        return squares(times(self.spread, regressors)).sum(-1)


def drawn(
    belief: Any, dof: Array, spread: Array, rng: np.random.Generator, lead: tuple[int, ...]
) -> Drawn:
    """Draw from a belief whose `dof` and `spread` have an axis of responses (Bartlett)."""
    (n, p), full = belief.mean.shape[-2:], belief.noise == "full"
    squares = np.maximum(rng.chisquare(dof - full * np.arange(n), (*lead, n)), 1e-300)
    squares = squares[..., :1] if belief.noise == "shared" else squares
    lower = np.tril(rng.standard_normal((*lead, n, n)), -1) * full
    whitener = lower + np.sqrt(squares)[..., None] * np.eye(n)
    root = np.linalg.solve(whitener, np.linalg.cholesky(belief.scatter, upper=True))
    errors = root.mT @ rng.standard_normal((*lead, n, p))
    return Drawn(belief.mean + np.vecmat(errors, spread), root)


def moments(z: Any, residual: Any) -> Array:
    """Return the expectation of ``v v'``, for ``v = (z, residual)``."""
    if isinstance(residual, Gaussian):
        both = stack([gaussian(z), residual]) if gaussian(z).size else residual
        return outer(both.mean, both.mean) + both.cov
    # With the modes along the last axis, compiled code fills its vectors with them.
    v = np.moveaxis(join([z, residual], -1), -1, 0) + 0.0
    return np.moveaxis(v[:, None] * v, (0, 1), (-2, -1))


def shifted(gram: Array, shift: Array) -> Array:
    """Return those moments for the residuals of weights that are larger by `shift` (..., n, p)."""
    p = shift.shape[-1]
    pull, cross = gram[..., :p, :p] @ shift.mT, gram[..., :p, p:]
    mixed = shift @ cross
    rest = gram[..., p:, p:] + _rounded_up(shift @ pull) - mixed - mixed.mT
    rows = [[gram[..., :p, :p], cross - pull], [(cross - pull).mT, rest]]
    return join([join(row, -1, 2) for row in rows], -2, 2)


def _rounded_up(sums: Array) -> Array:
    """Return sums of squares with their round-off added, so that no difference turns negative."""
    return sums * (1 + 4 * linalg.ROUND_OFF * np.eye(sums.shape[-1]))


def times(A: Array, vector: Any) -> Any:
    """``A @ vector``, for an array or a Gaussian."""
    return vector.times(A) if isinstance(vector, Gaussian) else np.matvec(A, vector)


def squares(vector: Any) -> Array:
    """Return the expected square of each component."""
    if isinstance(vector, Gaussian):
        return vector.mean**2 + diagonal(vector.cov)
    return vector * vector


def _log_root(whitener: Array) -> Array:
    """Return a triangular root with each row over its pivot, and the pivots' logs in place."""
    pivots = diagonal(whitener)[..., None]
    return np.where(np.eye(whitener.shape[-1]), np.log(pivots), whitener / pivots)


def _moved_root(whitener: Array, step: Array) -> Array:
    """Return a root after a step in its `_log_root`; NaN where it was singular."""
    pivots = diagonal(whitener)
    unit = whitener / pivots[..., None] + np.tril(step, -1)
    return unit * scaled(pivots, diagonal(step))[..., None]


def _root_information(whitener: Array, square: Array, step: Array) -> Array:
    """Return the information that one Gaussian vector has about a `_log_root`, times a step."""
    below = diagonal(whitener)[..., None] ** 2 * np.tril(step, -1) @ square
    return np.tril(below, -1) + 2 * step * np.eye(step.shape[-1])


def _quadratic(rows: Array, matrix: Array) -> Array:
    """``trace(rows @ matrix @ rows.mT)``."""
    return ((rows @ matrix) * rows).sum((-2, -1))
