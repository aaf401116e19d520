"""Sum- and max-product for factors of discrete variables."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine.control import cond
from factorgraph.engine.linalg import logsumexp, peak
from factorgraph.engine.tree import Array, Tree
from factorgraph.factor import Factor
from factorgraph.messages.discrete import SAFE
from factorgraph.schedules.loopy.rules.base import (
    Port,
    Proposal,
    Rule,
    TiltedJoint,
    centred,
    leave_one_out,
    moved,
)


class Tables(NamedTuple):
    """Factors' tables, (states of each port, lanes): `logs`, and `weights` with a largest of one.

    `depth` is the log of the smallest weight that is not zero.
    """

    logs: Array
    weights: Array
    depth: Array

    @classmethod
    def of(cls, logs: np.ndarray, rank: int, plain: bool) -> "Tables":
        """Prepare tables with `rank` axes of states. Only `plain` sums need the weights."""
        axes = tuple(range(rank))
        below = logs - peak(logs, axes)
        return cls(logs, np.exp(below) if plain else None, _depth(below, axes))


class Discrete(Rule):
    """Base of the rules on log weights. Ports of one size are worked on together, as a *run*."""

    def __init__(self, states: Sequence[int], by_max: bool) -> None:
        super().__init__([Port(n) for n in states])
        self.states, self.by_max = tuple(states), by_max
        self.label = "max-product" if by_max else "sum-product"
        self._runs = [(len(list(run)), n) for n, run in itertools.groupby(states)]

    @abstractmethod
    def sums(self, incoming: list[Array], numbers: Tree) -> list[Array]:
        """Return the messages for each run (ports, states, lanes), each up to a constant."""

    def runs(self, messages: Array) -> list[Array]:
        """Return each run's messages."""
        ends = [0, *itertools.accumulate(count * n for count, n in self._runs)]
        return [
            messages[start:stop].reshape(*run, messages.shape[-1])
            for run, (start, stop) in zip(self._runs, itertools.pairwise(ends), strict=True)
        ]

    def propose(self, cavities: Array, held: Array, numbers: Tree) -> Proposal:
        """Return the messages, each with a largest log weight of zero."""
        incoming = [centred(run) for run in self.runs(cavities)]
        # States that are ruled out already must not set the scale of the others.
        outgoing = [
            centred(np.where(run == -np.inf, run, total))
            for run, total in zip(incoming, self.sums(incoming, numbers), strict=True)
        ]
        return Proposal(
            np.concatenate([run.reshape(-1, run.shape[-1]) for run in outgoing]),
            np.concatenate(list(map(moved, outgoing, self.runs(held), incoming))),
        )

    def total(self, logs: Array, axis: int | tuple[int, ...]) -> Array:
        """Sum log weights, or take the largest."""
        return logs.max(axis) if self.by_max else logsumexp(logs, axis)


class Tabulated(Discrete):
    """A factor given by its table. Its numbers are `Tables`."""

    @property
    def work(self) -> int:
        """The size of the table."""
        return math.prod(self.states)

    def sums(self, incoming: list[Array], numbers: Tables) -> list[Array]:
        """Work on plain weights, unless one of them could underflow."""

        def in_logs() -> list[Array]:
            return self._contract(numbers.logs, incoming, lambda a, b, k: self.total(a + b, k))

        if numbers.weights is None:
            return in_logs()
        weights = [np.exp(run) for run in incoming]
        totals = self._contract(numbers.weights, weights, lambda a, b, k: (a * b).sum(k))
        large = np.concatenate([run.min((0, 1))[None] for run in totals]).min(0) > SAFE
        shallow = sum((_depth(run, 1).sum(0) for run in incoming), numbers.depth) > math.log(SAFE)
        return cond((large | shallow).all(), lambda: [np.log(run) for run in totals], in_logs)

    def log_mass(self, cavities: Array, held: Array, numbers: Tables) -> Array:
        """Sum the table times the cavities."""
        logs = self.joint(cavities, held, numbers).log_mass
        return self.total(logs, tuple(range(1, logs.ndim)))

    def joint(self, cavities: Array, held: Array, numbers: Tables) -> TiltedJoint:
        """Multiply the table by the cavities."""
        rank = len(self.ports)
        spread = (_along(part, axis, rank) for axis, part in enumerate(self.parts(cavities)))
        return TiltedJoint(np.moveaxis(sum(spread, numbers.logs), -1, 0))

    def _contract(
        self, table: Array, runs: list[Array], fold: Callable[[Array, Array, int], Array]
    ) -> list[Array]:
        each = [port for run in runs for port in run]

        def absorb(table: Array, gone: range, kept: range) -> Array:
            for port in reversed(gone):
                axis = port - min(gone.start, kept.start)
                table = fold(table, _along(each[port], axis, table.ndim - 1), axis)
            return table

        found = iter(leave_one_out(table, range(len(each)), absorb))
        return [np.stack([next(found) for _ in range(len(run))]) for run in runs]


class Structured(Discrete):
    """A factor with an `outgoing` rule of its own. Its numbers are its coefficients, by port."""

    def __init__(self, factor: Factor, count: int, states: int, by_max: bool) -> None:
        super().__init__([states] * count, by_max)
        self._outgoing = factor.rules.outgoing

    def sums(self, incoming: list[Array], numbers: dict[str, Array]) -> list[Array]:
        """Call the factor's `outgoing` rule."""
        combine = np.maximum if self.by_max else _log_add
        return [self._outgoing(incoming[0], combine, **numbers)]

    def log_mass(self, cavities: Array, held: Array, numbers: dict[str, Array]) -> Array:
        """Sum the first port's message times its cavity."""
        incoming = self.runs(cavities)
        return self.total(self.sums(incoming, numbers)[0][0] + incoming[0][0], 0)

    def joint(self, cavities: Array, held: Array, numbers: Tree) -> TiltedJoint:
        """Refuse: the joint belief would be as large as the table that the rule avoids."""
        raise NotImplementedError


def _along(weights: Array, axis: int, rank: int) -> Array:
    """Put weights (states, lanes) on one of `rank` axes of states."""
    states, lanes = weights.shape
    return weights.reshape(*[1] * axis, states, *[1] * (rank - axis - 1), lanes)


def _depth(logs: Array, axis: int | tuple[int, ...]) -> Array:
    return np.where(logs == -np.inf, 0.0, logs).min(axis)


def _log_add(a: Array, b: Array) -> Array:
    """`np.logaddexp`, from functions that run in vector lanes."""
    return np.maximum(a, b) + np.log(1.0 + np.exp(np.where(a == b, 0.0, -abs(a - b))))
