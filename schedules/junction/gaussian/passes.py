"""The passes over the Gaussian cliques: inward, and back by conditionals or by messages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from factorgraph.engine.linalg import diagonal
from factorgraph.messages import rows
from factorgraph.messages.gaussian import Moments
from factorgraph.messages.rows import Conditional, Embedding, Rows
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.gaussian.forest import GaussianClique, GaussianForest

#: Conditionals serve while round-off in a variance stays within this many times its last digit.
MOST_GROWTH = 1e6
#: Each clique, with the probabilities of its modes and its moments given them.
Beliefs = Iterator[tuple[GaussianClique, np.ndarray, Moments]]
#: The probabilities of the modes of each root.
RootProbabilities = Mapping[GaussianClique, np.ndarray]


class UnstableError(Exception):
    """Exact relations multiply round-off from one conditional to the next: use `both_ways`."""


class Inward:
    """One inward pass: each clique's `conditionals`, and each root's log `weights` (batch, modes).

    Where the pass back sends messages too, it has the cliques' `own` rows and their `messages`.
    """

    def __init__(self) -> None:
        self.conditionals: dict[GaussianClique, Conditional] = {}
        self.messages: dict[GaussianClique, Rows] = {}
        self.own: dict[GaussianClique, Rows] = {}
        self.weights: list[np.ndarray] = []

    @classmethod
    def of(
        cls, forest: GaussianForest, evidence: Evidence, rng: np.random.Generator | None = None
    ) -> "Inward":
        """Eliminate a graph's rows.

        `rng` shifts each row by a draw of its own noise, which makes the posterior mean a sample.
        """
        return cls.by_rows(forest, forest.own_rows(evidence, forest.shared), rng)

    @classmethod
    def by_rows(
        cls, forest: GaussianForest, every: Iterable[Rows], rng: np.random.Generator | None = None
    ) -> "Inward":
        """Eliminate some rows for each clique."""
        self = cls()
        for clique, own in zip(forest.ordered, every, strict=True):
            if rng is not None:
                sides = own.values[..., len(clique.cells) :]
                sides += rng.standard_normal(sides.shape) * (own.exact[..., None] == 0)
            take = self.messages.__getitem__ if forest.two_way else self.messages.pop
            with np.errstate(all="ignore"):
                found = rows.eliminate(clique.count, clique.links, own, *map(take, clique.children))
            self.messages[clique], self.conditionals[clique] = found
            if forest.two_way:
                self.own[clique] = own
        weights = [np.moveaxis(self.messages[root].log_scale, -1, 0) for root in forest.roots]
        self.weights = [each.reshape(len(each) * each.shape[1], -1) for each in weights]
        return self


def outward(
    forest: GaussianForest,
    conditionals: dict[GaussianClique, Conditional],
    probs: RootProbabilities,
) -> Beliefs:
    """Spread beliefs from the roots, whose modes have `probs`. Raises `UnstableError`."""
    arriving: dict[GaussianClique, Any] = {root: (p, None, None) for root, p in probs.items()}
    for clique in reversed(forest.ordered):
        (weights, rest, error), given = arriving.pop(clique), conditionals[clique]
        with np.errstate(all="ignore"):
            moments = rows.spread(given, rest)
            # A mean loses half as many digits as a variance does, so it counts for less.
            means = moments.mean**2 / MOST_GROWTH
            sizes = abs(diagonal(moments.cov)) + (means.max(0) if forest.shared else means)
            error = rows.round_off(given, sizes, error)
            sound = (diagonal(error) / MOST_GROWTH <= sizes)[..., : clique.count]
        if not (sound.all(-1) | (weights == 0)).all():
            raise UnstableError
        yield clique, weights, moments
        errors = Moments(np.zeros(error.shape[:-1]), error)
        for child, link in zip(clique.children, clique.links, strict=True):
            narrowed = rows.narrowed(link, weights, moments)
            arriving[child] = *narrowed, rows.narrowed(link, weights, errors)[1].cov


def both_ways(forest: GaussianForest, inward: Inward, probs: RootProbabilities) -> Beliefs:
    """Send messages outward too, and solve each clique afresh, so that no error is handed on."""
    arriving: dict[GaussianClique, Any] = {root: (p, []) for root, p in probs.items()}
    for clique in reversed(forest.ordered):
        (weights, above), own, n = arriving.pop(clique), inward.own[clique], len(clique.cells)
        links = [*clique.links, *[Embedding(np.arange(clique.count, n), clique.shape)] * len(above)]
        messages = [*(inward.messages[child] for child in clique.children), *above]
        with np.errstate(all="ignore"):
            moments = rows.spread(rows.eliminate(n, links, own, *messages)[1])
            for i, child in enumerate(clique.children):
                others, theirs = links[:i] + links[i + 1 :], messages[:i] + messages[i + 1 :]
                arriving[child] = weights, [rows.toward(links[i], others, own, *theirs)]
        yield clique, weights, moments
