"""Reverse mode: the gradient of a weighted sum of a recording's results, in one backward sweep.

A *cotangent* has its array's shape, and is the gradient of that sum in the array.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import control
from factorgraph.engine.derivatives import traversal
from factorgraph.engine.derivatives.slopes import finite, slopes, times
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import Scope, TraceNode
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array


def cotangents(
    inputs: Sequence[TraceNode], seeds: Iterable[tuple[TraceNode, Array]]
) -> list[Array]:
    """Record the cotangents of `inputs`, given those of some results. None stands for zero."""
    seeds = [(node, weight) for node, weight in seeds if weight is not None]
    path = traversal.between(set(inputs), [node for node, _ in seeds])
    sweep = _ReverseSweep(set(inputs), path)
    for node, weight in seeds:
        sweep.add(node, weight)
    for node in reversed(path):
        sweep.visit(node)
    found = map(sweep.total, inputs)
    return [np.zeros(x.shape) if g is None else g for x, g in zip(inputs, found, strict=True)]


class _ReverseSweep:
    def __init__(self, inputs: Collection[TraceNode], path: Sequence[TraceNode]) -> None:
        self.inputs, self.moving = inputs, {*inputs, *path}
        #: The terms of each cotangent: whole ones, and vectors that belong at some flat places.
        self.terms: dict[TraceNode, list[Array]] = defaultdict(list)
        self.pieces: dict[TraceNode, list[tuple[np.ndarray, Array]]] = defaultdict(list)
        #: The cotangents of the results of each `cond` and `scan`, by position.
        self.results: dict[TraceNode, dict[int, Array]] = defaultdict(dict)

    def add(self, node: TraceNode, term: Array) -> None:
        if node in self.moving:
            self.terms[node].append(np.broadcast_to(term, node.shape))

    def total(self, node: TraceNode) -> Array:
        scattered = _scattered(self.pieces[node], math.prod(node.shape))
        terms = [*self.terms[node], *(term.reshape(node.shape) for term in scattered)]
        return functools.reduce(np.add, terms) if terms else None

    def visit(self, node: TraceNode) -> None:
        weight = self.results.get(node) or self.total(node)
        if weight is None:
            return
        if same := traversal.passed_on(node):
            self.add(same, weight)
        elif rule := getattr(self, "_" + node.op, None):
            rule(node, weight, *node.args)
        else:
            raise traversal.OpaqueError(node.op)

    def _result(self, node: TraceNode, weight: Array, whole: TraceNode) -> None:
        self.results[whole][node.attrs] = weight

    def _view(self, node: TraceNode, weight: Array, base: TraceNode) -> None:
        offset, strides = node.attrs
        weight = weight.sum(tuple(i for i, step in enumerate(strides) if not step), keepdims=True)
        order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        places = traversal.places(weight.shape, offset, strides).transpose(order)
        if places.size:
            self.pieces[base].append((places.ravel(), weight.transpose(order).reshape(-1)))

    def _gather(self, node: TraceNode, weight: Array, base: TraceNode, offsets: TraceNode) -> None:
        places = traversal.places(node.shape, *node.attrs)
        table, start, strides = trace.layout(offsets)
        if table.op == "constant":
            numbers = np.frombuffer(table.attrs, int)
            places = places + traversal.window(numbers, node.shape, start, strides)
            self.pieces[base] += [(places.ravel(), weight.reshape(-1))] * bool(places.size)
            return
        hits = (traversal.compact(offsets) + places).reshape(-1, 1) == np.arange(
            math.prod(base.shape)
        )
        self.add(base, np.where(hits, weight.reshape(-1, 1), 0.0).sum(0).reshape(base.shape))

    def _concatenate(self, node: TraceNode, weight: Array, *parts: TraceNode) -> None:
        start, before = 0, (slice(None),) * node.attrs
        for part in parts:
            stop = start + part.shape[node.attrs]
            self.add(part, weight[*before, start:stop])
            start = stop

    def _map(self, node: TraceNode, weight: Array, *_: TraceNode) -> None:
        for arg, slope in slopes(node, self.moving, self.inputs):
            self.add(arg, times(slope, weight))

    _reduce = _map

    def _matmul(self, node: TraceNode, weight: Array, left: TraceNode, right: TraceNode) -> None:
        if left in self.moving:
            self.add(left, weight @ finite(Traced(right)).mT)
        if right in self.moving:
            self.add(right, finite(Traced(left)).mT @ weight)

    def _cond(self, node: TraceNode, weights: dict[int, Array], test: TraceNode) -> None:
        outside = traversal.read_by(node, self.moving)

        def branch(block: Scope) -> list[Array]:
            results = traversal.replay(block, {})
            return cotangents(outside, [(results[i], weight) for i, weight in weights.items()])

        usual, rare = (functools.partial(branch, block) for block in node.blocks)
        for x, term in zip(outside, control.cond(Traced(test), usual, rare), strict=True):
            self.add(x, term)

    def _scan(self, node: TraceNode, weights: dict[int, Array], *starts: TraceNode) -> None:
        """Run the loop again and keep each carry, then go back through the iterations."""
        loop, outside = traversal.RecordedScan(node), traversal.read_by(node, self.moving)
        reals = [i for i, x in enumerate(starts) if x.kind is float]

        def onward(i: Array, held: Any) -> tuple[Any, list[Array]]:
            (values, _), _ = held
            ends, _, stop = loop.step(i, [x.node for x in values], {})
            return (([*map(Traced, ends)], i), stop), values

        ((_, last), _), history = loop.run(onward, ([*map(Traced, starts)], 0))

        def back(turn: Array, held: Any) -> tuple[list[Array], list[Array], Array]:
            i, (carried, sums, _) = last - turn, held
            values = [traversal.fresh(each[i]) for each in history]
            ends, rows, _ = loop.step(i, values, {})
            seeds = [(ends[k], weight) for k, weight in zip(reals, carried, strict=True)]
            seeds += [
                (x, lift(weights[k])[i]) for k, x in enumerate(rows, len(ends)) if k in weights
            ]
            found = cotangents([*(values[k] for k in reals), *outside], seeds)
            return found[: len(reals)], [*map(np.add, sums, found[len(reals) :])], i

        final = [weights.get(k, np.zeros(starts[k].shape)) for k in reals]
        first = (final, [np.zeros(x.shape) for x in outside], 0)
        carried, sums, _ = control.loop(loop.length, back, first, lambda held: held[2] == 0)
        for x, term in zip([*(starts[k] for k in reals), *outside], [*carried, *sums], strict=True):
            self.add(x, term)


def _scattered(pieces: Sequence[tuple[np.ndarray, Array]], size: int) -> list[Array]:
    """Return vectors of a `size` whose sum has each piece at its places.

    Pieces that lie side by side, as the entries of a state do, share one concatenation.
    """
    terms, layers = [], list[tuple[int, list[Array]]]()
    for places, values in sorted(pieces, key=lambda piece: piece[0][0]):
        start = int(places[0])
        if (np.diff(places) != 1).any():
            terms.append(np.concatenate([values, np.zeros(1)])[_inverse(places, size)].sum(0))
            continue
        free = next((i for i, (end, _) in enumerate(layers) if end <= start), None)
        end, parts = (0, []) if free is None else layers.pop(free)
        layers.append((start + len(places), [*parts, np.zeros(start - end), values]))
    return terms + [np.concatenate([*parts, np.zeros(size - end)]) for end, parts in layers]


def _inverse(places: np.ndarray, size: int) -> np.ndarray:
    """Return, in a column for each place, where it is listed; ``len(places)`` fills the rest."""
    order = np.argsort(places, kind="stable")
    repeat = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    table = np.full((repeat.max() + 1, size), len(places))
    table[repeat, places[order]] = order
    return table
