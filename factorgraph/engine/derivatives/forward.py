"""Forward mode: how each array of a recording moves with some directions of change in its inputs.

A *tangent* has its array's shape and then an axis of directions, along which compiled code is
vectorised. An array that cannot move has none, and constant tangents are worked out in NumPy.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import control
from factorgraph.engine.derivatives import traversal
from factorgraph.engine.derivatives.slopes import finite, slopes, times
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import Scope, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array


def tangents(
    seeds: Mapping[TraceNode, Array], results: Sequence[TraceNode], count: int
) -> list[Array]:
    """Record the tangents of `results`, given those of some inputs, in `count` directions."""
    sweep = _ForwardSweep(seeds, count)
    for node in traversal.between(seeds, results):
        sweep.visit(node)
    return [*map(sweep.of, results)]


class _ForwardSweep:
    def __init__(self, seeds: Mapping[TraceNode, Array], count: int) -> None:
        self.seeds, self.count = seeds, count
        self.found: dict[TraceNode, Any] = dict(seeds)

    def of(self, node: TraceNode) -> Array:
        return self.found[node] if node in self.found else np.zeros((*node.shape, self.count))

    def visit(self, node: TraceNode) -> None:
        if self.found.keys().isdisjoint(traversal.sources(node)):
            return
        if same := traversal.passed_on(node):
            tangent = self.found[same]
        elif rule := getattr(self, "_" + node.op, None):
            tangent = rule(node, *node.args)
        else:
            raise traversal.OpaqueError(node.op)
        if tangent is not None and not (type(tangent) is np.ndarray and not tangent.any()):
            self.found[node] = tangent

    def _result(self, node: TraceNode, whole: TraceNode) -> Array:
        return self.found[whole][node.attrs]

    def _view(self, node: TraceNode, base: TraceNode) -> Array:
        tangent, shape, k = self.found[base], (*node.shape, self.count), self.count
        offset, strides = node.attrs[0] * k, (*(step * k for step in node.attrs[1]), 1)
        if isinstance(tangent, np.ndarray):
            return traversal.window(tangent, shape, offset, strides)
        held, start = traversal.flat(tangent.node)
        return Traced(trace.view(held, shape, start + offset, strides))

    def _gather(self, node: TraceNode, base: TraceNode, offsets: TraceNode) -> Array:
        shape, k = (*node.shape, self.count), self.count
        held, start = traversal.flat(node_of(self.found[base]))
        places = trace.broadcast((traversal.compact(offsets) * k)[..., None].node, shape)
        attrs = (start + node.attrs[0] * k, (*(step * k for step in node.attrs[1]), 1))
        return Traced(trace.record("gather", (held, places), shape, float, attrs))

    def _concatenate(self, node: TraceNode, *parts: TraceNode) -> Array:
        return np.concatenate([*map(self.of, parts)], node.attrs)

    def _map(self, node: TraceNode, *_: TraceNode) -> Array:
        terms = [
            times(slope if isinstance(slope, float) else slope[..., None], self.found[arg])
            for arg, slope in slopes(node, self.found, self.seeds)
        ]
        return functools.reduce(np.add, terms) if terms else None

    def _reduce(self, node: TraceNode, source: TraceNode) -> Array:
        return self._map(node).sum(node.attrs[1], keepdims=True)

    def _matmul(self, node: TraceNode, left: TraceNode, right: TraceNode) -> Array:
        terms = []
        if left in self.found:
            terms.append(_product(finite(Traced(right)).mT[..., None, :, :], self.found[left]))
        if right in self.found:
            wide = self.found[right].reshape(*right.shape[:-1], -1)
            terms.append(_product(finite(Traced(left)), wide).reshape(*node.shape, -1))
        return functools.reduce(np.add, terms)

    def _outside(self, node: TraceNode) -> dict[TraceNode, Array]:
        return {x: self.found[x] for x in traversal.read_by(node, self.found)}

    def _reals(self, seeds: Mapping[TraceNode, Array], results: Sequence[TraceNode]) -> list[Array]:
        """Return the tangents of some results, with None for those that are not real."""
        pairs = zip(results, tangents(seeds, results, self.count), strict=True)
        return [tangent if x.kind is float else None for x, tangent in pairs]

    def _cond(self, node: TraceNode, test: TraceNode) -> list[Array]:
        seeds = self._outside(node)

        def branch(block: Scope) -> list[Array]:
            return self._reals(seeds, traversal.replay(block, {}))

        usual, rare = (functools.partial(branch, block) for block in node.blocks)
        return control.cond(Traced(test), usual, rare)

    def _scan(self, node: TraceNode, *starts: TraceNode) -> list[Array]:
        loop, outside = traversal.RecordedScan(node), self._outside(node)

        def body(i: Array, held: Any) -> tuple[Any, list[Array]]:
            (values, changes), _ = held
            nodes = [x.node for x in values]
            ends, rows, stop = loop.step(i, nodes, {})
            own = {
                x: change for x, change in zip(nodes, changes, strict=True) if change is not None
            }
            found = self._reals(outside | own, [*ends, *rows])
            return (([*map(Traced, ends)], found[: len(ends)]), stop), found[len(ends) :]

        first = [self.of(x) if x.kind is float else None for x in starts]
        ((_, last), _), rows = loop.run(body, ([*map(Traced, starts)], first))
        return [*last, *rows]


def _product(matrix: Array, tangent: Array) -> Array:
    """Return ``matrix @ tangent``. An input's own tangent is the identity, and needs no product."""
    n = tangent.shape[-1]
    square = isinstance(tangent, np.ndarray) and tangent.size == n * n and tangent.shape[-2] == n
    return matrix if square and (tangent == np.eye(n)).all() else matrix @ tangent
