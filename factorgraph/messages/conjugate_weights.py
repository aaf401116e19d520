"""Beliefs about the probabilities of a discrete variable. The statistics are counts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from factorgraph.engine.linalg import pick
from factorgraph.engine.tree import Array
from factorgraph.messages.conjugate import Conjugate, Drawn, scaled


class WeightsBelief(Conjugate):
    """What the families share. `mean` is (..., states)."""

    mean: Array

    def statistics(self, outcome: Array) -> Array:
        """One count, at the state."""
        return np.where(outcome[..., None] == np.arange(self.mean.shape[-1]), 1.0, 0.0)

    def no_statistics(self) -> Array:
        """No counts."""
        return np.zeros(self.mean.shape)

    def log_predictive(self, outcome: Array) -> Array:
        """``log mean[outcome]``."""
        return _entry(np.log(self.mean), outcome)

    def plug_in_log_density(self, outcome: Array) -> Array:
        """The estimate is the mean, since the mode has zeros wherever a count is below one."""
        return self.log_predictive(outcome)


@dataclass(frozen=True)
class DirichletWeights(WeightsBelief):
    """A Dirichlet distribution. A state of zero `concentration` is impossible, and stays so."""

    concentration: Array
    arrays = ("concentration",)

    @property
    def mean(self) -> Array:
        """The expected probabilities."""
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    def updated(self, statistics: Array, about: Self) -> Self:
        """Add the counts."""
        return replace(self, concentration=self.concentration + statistics)

    def expected_log_density(self, outcome: Array) -> Array:
        """``digamma(concentration[outcome]) - digamma(total)``."""
        return _entry(np.where(self.concentration > 0, self._expected_logs(), -np.inf), outcome)

    def divergence(self, prior: Self) -> Array:
        """Return the KL divergence from the prior, in nats."""
        gain = (self.concentration - prior.concentration) * self._expected_logs()
        return gain.sum(-1) - self._log_beta() + prior._log_beta()

    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """The mean and the concentration."""
        return {"mean": (("state",), self.mean), "concentration": (("state",), self.concentration)}

    def draw(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Drawn:
        """Normalise Gamma variates. They are made as logs, since small ones would underflow."""
        from scipy.special import softmax

        shape, each = (*lead, self.concentration.shape[-1]), self._possible
        logs = np.log(rng.gamma(each + 1, size=shape)) - rng.exponential(size=shape) / each
        return Drawn(softmax(np.where(self.concentration > 0, logs, -np.inf), -1))

    def coordinates(self) -> tuple[Array, ...]:
        """The log of the concentration."""
        return (np.log(self._possible),)

    def moved(self, step: tuple[Array, ...]) -> Self:
        """Scale the concentration."""
        return replace(self, concentration=scaled(self.concentration, *step))

    def information(self, step: tuple[Array, ...]) -> tuple[Array, ...]:
        """``diag(trigamma(concentration)) - trigamma(total)``, in those coordinates."""
        from scipy.special import zeta

        counts = self.concentration
        change, total = counts * step[0], counts.sum(-1, keepdims=True)
        shared = zeta(2, total) * change.sum(-1, keepdims=True)
        return (counts * (zeta(2, self._possible) * change - shared),)

    @property
    def _possible(self) -> Array:
        return np.where(self.concentration > 0, self.concentration, 1.0)

    def _expected_logs(self) -> Array:
        from scipy.special import psi

        return psi(self._possible) - psi(self.concentration.sum(-1, keepdims=True))

    def _log_beta(self) -> Array:
        from scipy.special import gammaln

        return gammaln(self._possible).sum(-1) - gammaln(self.concentration.sum(-1))


@dataclass(frozen=True)
class EstimatedWeights(WeightsBelief):
    """A point estimate: shares of the counts, without states whose count is `least` or less."""

    mean: Array
    least: Array
    arrays = ("mean", "least")

    def updated(self, statistics: Array, about: Self) -> Self:
        """Maximise the likelihood. The most frequent state is never pruned."""
        most = statistics.max(-1, keepdims=True)
        kept = (statistics > self.least[..., None]) | (statistics == most)
        counts = np.where(kept, statistics, 0.0)
        counts = np.where(counts.sum(-1, keepdims=True) > 0, counts, self.mean)
        return replace(self, mean=counts / counts.sum(-1, keepdims=True))

    def expected_log_density(self, outcome: Array) -> Array:
        """``log mean[outcome]``."""
        return self.log_predictive(outcome)

    def divergence(self, prior: Self) -> Array:
        """An estimate has no prior to pay for."""
        return np.zeros(self.least.shape)

    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """The estimate."""
        return {"mean": (("state",), self.mean)}

    def draw(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Drawn:
        """The estimate, every time."""
        return Drawn(self.mean + np.zeros((*lead, 1)))


def _entry(table: Array, state: Array) -> Array:
    lead = np.broadcast_shapes(table.shape[:-1], np.shape(state))
    return pick(np.broadcast_to(table, (*lead, table.shape[-1])), np.broadcast_to(state, lead), -1)
