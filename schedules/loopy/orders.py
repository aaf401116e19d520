"""The orders in which factors send: all at once, one after another, or the most urgent first."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from factorgraph.engine.program import Edge, Index, Program, Repeat, Scan, Send, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.families import Arrays, Route
from factorgraph.layout.flat import Flat
from factorgraph.schedules.loopy.blocks import ITERATION, Blocks, SharedEdges
from factorgraph.schedules.loopy.factor_groups import SiteData
from factorgraph.schedules.loopy.network import Network

#: After each run of so many iterations in which a factor could not send, a further share of every
#: negative precision is left out.
PATIENCE, RESTRICTION = 10, 0.25


class Order:
    """A network's program. Subclasses give the steps of one iteration.

    Attributes
    ----------
    sizes, given
        The lengths of its dimensions, and the arrays of its edges, that no problem changes.
    """

    together: ClassVar[bool] = False
    spare: ClassVar[bool] = False
    #: The iterations between extrapolations: a sweep each way, or several that are quick.
    stride: ClassVar[int] = 2

    def __init__(self, network: Network, data: SiteData, batch: tuple[str, ...]) -> None:
        shared = SharedEdges(batch, Flat.of(data.problem).names)
        self.network, self.shared = network, shared
        names = [f"block_{i + 1}" for i in range(len(network.changing))]
        self.blocks = [
            Blocks(rule_group, name, shared, rule_group.numbers(data), self.together, self.spare)
            for rule_group, name in zip(network.changing, names, strict=True)
        ]
        self.sizes = {blocks.dim: blocks.count for blocks in self.blocks}
        self.given: dict[Edge, Array] = {}
        begin = Send(
            "begin an iteration",
            _begin,
            [Index(ITERATION), shared.skipped, shared.stalled, shared.restricted],
            (shared.change, shared.skipped, shared.iterations, shared.stalled, shared.restricted),
            bookkeeping=True,
        )
        body = [begin, *self.iteration()] if self.blocks else []
        self.loop = Repeat(ITERATION, body, until=shared.settled)
        #: The rule groups that are too slow in NumPy to leave their part of the evidence for later.
        self.weighed = [b for b in self.blocks if b.rule_group.groups[0].factor.effort > 1]
        last = [Scan(blocks.dim, [blocks.weigh()]) for blocks in self.weighed]
        steps: Sequence[Step] = [self.loop, *last] if self.blocks else []
        self.runner = Runner(Program(scanned(batch, steps)))

    def iteration(self) -> list[Step]:
        """Return the steps of an iteration. One of them must be `judge`."""
        raise NotImplementedError

    def judge(self) -> Send:
        """Return the send that decides whether this iteration is the last."""
        shared = self.shared
        reads = [shared.change, shared.tol, shared.skipped, shared.restricted]
        largest = Edge("largest change", view=_LargestChange())
        return Send("compare with tol", _settled, reads, (largest, shared.settled))


class Flooding(Order):
    """Every factor sends, from the beliefs of the iteration before."""

    together, stride = True, 4

    def iteration(self) -> list[Step]:
        """Propose all messages, then absorb them."""
        return [
            *(Scan(blocks.dim, blocks.propose()) for blocks in self.blocks),
            *(Scan(blocks.dim, blocks.absorb(self.shared.damping)) for blocks in self.blocks),
            self.judge(),
        ]


class Sequential(Order):
    """A rule group's factors send one after another: in the order added, then in reverse."""

    def iteration(self) -> list[Step]:
        """Sweep each rule group in this iteration's direction."""
        backward, damping = Edge("backward"), Edge("damping")
        reads = [Index(ITERATION), self.shared.damping]
        steps: list[Step] = [
            Send("turn round", _turn, reads, (backward, damping), bookkeeping=True)
        ]
        self.sizes["direction"] = 2
        for blocks in self.blocks:
            sweeps = Edge("sweeps", Spec((), int), ("direction", blocks.dim))
            self.given[sweeps] = np.stack([places := np.arange(blocks.count), places[::-1]])
            block = sweeps.at(direction=backward.at())
            steps.append(Scan(blocks.dim, [*blocks.propose(block), *blocks.absorb(damping, block)]))
        return [*steps, self.judge()]


class _LargestChange(Arrays):
    """The largest change that an iteration has proposed for any message."""

    def __init__(self) -> None:
        super().__init__(lambda change: {"change": np.asarray(change)})

    def route(self, message: Array) -> Route:
        """Return no link, since the number is about them all."""
        return Route((), ["every message"], ["largest change"])


def _begin(iteration: Array, skipped: Array, stalled: Array, restricted: Array) -> Tree:
    stalled, due = stalled | ((skipped > 0) & (iteration >= PATIENCE)), iteration % PATIENCE == 0
    restricted = np.where(stalled & due, np.minimum(restricted + RESTRICTION, 1.0), restricted)
    return 0.0, 0, iteration + 1, stalled & ~due, restricted


def _settled(change: Array, tol: Array, skipped: Array, restricted: Array) -> Tree:
    return change, (change < tol) & ((skipped == 0) | (restricted == 1))


def _turn(iteration: Array, damping: Array) -> Tree:
    # Until a sweep has gone each way there is nothing worth keeping in the old messages.
    return iteration % 2, np.where(iteration < 2, 0.0, damping)
