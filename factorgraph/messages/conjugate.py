"""Beliefs about random parameters: what every conjugate family provides.

A likelihood sends its parameter *statistics*, which add. The belief is the prior updated with
their sum, and scores an *outcome*: a state, or a regression's regressors and response. Leading axes
run over the members of a plate, or over modes, and broadcast.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tree import Array, Record, Tree
from factorgraph.errors import MissingRuleError


class Drawn(NamedTuple):
    """Values of a parameter: probabilities, or a regression's weights and its noise's `root`."""

    mean: np.ndarray
    root: Any = None

    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return the arrays under the names that a belief gives their expectations."""
        if self.root is None:
            return {"mean": (("state",), self.mean)}
        square = ("response", "response_")
        if not self.mean.shape[-1]:
            whitener = np.linalg.inv(self.root)
            return {"mean": (square, whitener @ whitener.mT)}
        weights = ("response", "regressor"), self.mean
        return {"mean": weights, "noise_cov": (square, self.root.mT @ self.root)}


class Conjugate(Record, ABC):
    """A belief about a random parameter, in a family that its likelihood keeps it in."""

    @abstractmethod
    def statistics(self, outcome: Any) -> Tree:
        """Return the sufficient statistics of one outcome, taken about this belief."""

    @abstractmethod
    def no_statistics(self) -> Tree:
        """Return the statistics of no outcomes."""

    @abstractmethod
    def updated(self, statistics: Tree, about: Self) -> Self:
        """Return this prior's posterior, given statistics that were taken `about` some belief."""

    @abstractmethod
    def expected_log_density(self, outcome: Any) -> Array:
        """``E log p(outcome | parameter)``: the variational message."""

    @abstractmethod
    def log_predictive(self, outcome: Any) -> Array:
        """``log E p(outcome | parameter)``."""

    @abstractmethod
    def plug_in_log_density(self, outcome: Any) -> Array:
        """``log p(outcome | estimate)``, for one estimate of the parameter."""

    @abstractmethod
    def divergence(self, prior: Self) -> Array:
        """Return the KL divergence from the prior, in nats."""

    @abstractmethod
    def summary(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return the arrays that describe the belief, each with the roles of its own axes."""

    def draw(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Drawn:
        """Return values of the parameter, with leading axes that the belief's broadcast to."""
        raise MissingRuleError(f"{type(self).__name__} has no rule draw(rng, lead). Define it.")

    def recentred(self, statistics: Tree, about: Self) -> Tree:
        """Return statistics that were taken `about` another belief, as if taken about this one."""
        return statistics

    def absorbed(self, statistics: Tree, about: Self) -> tuple[Self, Tree]:
        """Return this prior's posterior as `updated` does, and the statistics taken about that."""
        belief = self.updated(statistics, about)
        return belief, belief.recentred(statistics, about)

    def coordinates(self) -> tuple[Array, ...]:
        """Return the belief as numbers that any step leaves valid, such as logs of positive ones.

        With `moved` and `information`, they let slow sweeps be extrapolated. By default there are
        none, and the belief takes only its plain updates.
        """
        return ()

    def moved(self, step: tuple[Array, ...]) -> Self:
        """Return the belief after a step in its coordinates, with positive ones `scaled`."""
        return self

    def information(self, step: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return the Fisher information of the coordinates, times a step in them."""
        return ()

    def __getitem__(self, members: Any) -> Self:
        """Return the belief about some members."""
        return tree.apply(lambda array: array[members], self)


def weighted(statistics: Tree, weights: Array) -> Tree:
    """Return statistics times weights, which have as many axes as lead the statistics."""
    rank = len(weights.shape)
    return tree.apply(lambda x: weights[(..., *(None,) * (len(x.shape) - rank))] * x, statistics)


def scaled(values: Array, logs: Array) -> Array:
    """Return ``values * exp(logs)``, within limits: far out, round-off can pass for a gain."""
    return values * np.exp(np.clip(logs, -2.0, 2.0))


def added(first: Tree, *others: Tree) -> Tree:
    """Return the sum of statistics."""
    return tree.apply(lambda x, *more: sum(more, x), first, *others)
