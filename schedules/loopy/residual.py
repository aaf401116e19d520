"""Residual propagation: update the variable whose messages have moved most.

The queue is a square of urgencies with the largest of each row beside it, so that finding the most
urgent cluster reads two rows.
"""

import functools
from collections.abc import Callable

import numpy as np

from factorgraph.engine.program import Edge, Index, Position, Repeat, Scan, Send, Step
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.families import scalar
from factorgraph.schedules.loopy.blocks import Blocks
from factorgraph.schedules.loopy.families import Messages
from factorgraph.schedules.loopy.orders import Order

CLUSTER, ROW, TURN = "cluster", "row", "turn"
_queueing = functools.partial(Send, bookkeeping=True)


class ResidualOrder(Order):
    """An iteration measures every message's residual, then makes as many updates as it measured."""

    spare = True

    def iteration(self) -> list[Step]:
        """Measure, then let the factors around the most urgent cluster send, again and again."""
        count, batch = self.network.layout.count, self.shared.batch
        self._side = side = 4 ** max(2, -(-count.bit_length() // 4))
        self.sizes |= {CLUSTER: side * side, ROW: side, TURN: sum(self.sizes.values())}
        self._urgency = Edge("urgency", Spec(), (*batch, CLUSTER), fill=0.0)
        self._tops = Edge("most urgent in each row", Spec(), (*batch, ROW), fill=0.0)
        self._spent, budget = Edge("updates", Spec((), int)), Edge("budget", Spec((), int))
        self._chosen = Edge("cluster", view=scalar("cluster", np.asarray))
        rows = Edge("rows", Spec((side,), int))
        row, members, done = Edge("row"), Edge("members"), Edge("done")
        self.given |= {rows: np.arange(side), budget: np.array(self.sizes[TURN])}
        tops, urgency = self._tops.at({ROW: rows.at()}), self._urgency.at({CLUSTER: members.at()})
        raised = {blocks: self._raiser(blocks) for blocks in self.blocks}
        turn = [
            _queueing("find the most urgent row", _most_urgent_row, [tops], (row, members)),
            _queueing(
                "take its most urgent cluster",
                _most_urgent,
                [urgency, members],
                (self._chosen, urgency, self._tops.at({ROW: row.at()})),
            ),
            *(self._neighbours(blocks, raised[blocks]) for blocks in self.blocks),
            _queueing(
                "look for more to do", _done, [tops, self.shared.tol, self._spent, budget], done
            ),
        ]
        return [
            *(Scan(b.dim, [*b.propose(trial=True), raised[b](None)]) for b in self.blocks),
            self.judge(),
            _queueing("count the updates", lambda: 0, [], self._spent),
            Repeat(TURN, turn, until=done),
        ]

    def _raiser(self, blocks: Blocks) -> Callable[[Position | None], Send]:
        """Return a function of a block, which gives the send that queues how far it has moved."""
        clusters = blocks.rule_group.clusters
        clusters = np.maximum(np.concatenate([clusters, clusters[-1:]]), 0)
        like = Spec(clusters.shape[1:], int)
        own, rows = Edge("clusters", like, (blocks.dim,)), Edge("their rows", like, (blocks.dim,))
        # A port that only pads stands for the first, so that its silence overwrites nothing.
        clusters[:-1] = np.where(blocks.rule_group.clusters < 0, clusters[:-1, :1], clusters[:-1])
        self.given |= {own: clusters, rows: clusters // self._side}

        def raised(block: Position | None) -> Send:
            at = {} if block is None else {blocks.dim: block}
            queue = (self._urgency.at({CLUSTER: own.at(at)}), self._tops.at({ROW: rows.at(at)}))
            reads = [blocks.change, own.at(at), rows.at(at), *queue]
            return _queueing("note the changes", _raised, reads, queue)

        return raised

    def _neighbours(self, blocks: Blocks, raised: Callable[[Position | None], Send]) -> Step:
        """Return the loop over one rule group's factors around the chosen cluster."""
        clusters, count = blocks.rule_group.clusters, self.sizes[CLUSTER]
        factors, ports = np.nonzero(clusters >= 0)
        lonely = np.setdiff1d(np.arange(count), clusters)
        owners = np.concatenate([clusters[factors, ports], lonely])
        order = np.argsort(owners, stable=True)
        listed = np.concatenate([factors, np.full(len(lonely), blocks.count - 1)])[order]
        starts = np.searchsorted(owners[order], np.arange(count + 1))
        dim, link = f"neighbour_in_{blocks.dim}", f"link_in_{blocks.dim}"
        self.sizes |= {dim: int(np.diff(starts).max()), link: len(listed)}
        spans = Edge("spans", Spec((2,), int), (CLUSTER,))
        links = Edge("links", Spec((), int), (link,))
        self.given |= {spans: np.stack([starts[:-1], starts[1:]], 1), links: listed}
        place, last = Edge("link", view=scalar("link", np.asarray)), Edge("the last")
        block = links.at({link: place.at()})
        body = [
            _queueing(
                "go to the next factor",
                lambda span, i, spent: (span[0] + i, span[0] + i + 1 >= span[1], spent + 1),
                [spans.at({CLUSTER: self._chosen.at()}), Index(dim), self._spent],
                (place, last, self._spent),
            ),
            *blocks.propose(block),
            *blocks.absorb(self.shared.damping, block),
            raised(block),
        ]
        return Repeat(dim, body, until=last)


def _most_urgent_row(tops: Array) -> Tree:
    row = np.argmax(tops)
    return row, row * len(tops) + np.arange(len(tops))


def _most_urgent(urgency: Array, members: Array) -> Tree:
    best = np.argmax(urgency)
    rest = np.where(np.arange(len(urgency)) == best, 0.0, urgency)
    return members[best], rest, rest.max()


def _raised(change: Messages, clusters: Array, rows: Array, urgency: Array, tops: Array) -> Tree:
    def largest(places: Array) -> Array:
        return np.where(places[:, None] == places, change.values, 0.0).max(0)

    return np.maximum(urgency, largest(clusters)), np.maximum(tops, largest(rows))


def _done(tops: Array, tol: Array, spent: Array, budget: Array) -> Array:
    return (tops.max() <= tol) | (spent >= budget)
