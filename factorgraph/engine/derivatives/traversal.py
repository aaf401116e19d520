"""Walking a recording from its results back to its arguments, and recording a part of it again."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import control
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import Scope, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array


class OpaqueError(Exception):
    """A recording holds an operation that it cannot see into: a function that is called back."""


def passed_on(node: TraceNode) -> TraceNode | None:
    """Return the array that a node merely repeats, if it does."""
    if node.op == "result" and (audit := node.args[0]).op == "audit":
        return audit.args[node.attrs - audit.attrs[3]]
    return node.args[0] if node.op in ("copy", "steady") else None


def sources(node: TraceNode) -> Sequence[TraceNode]:
    """Return the nodes that a node's value is computed from."""
    if same := passed_on(node):
        return [same]
    return [*node.args, *control.captured(node.blocks)] if node.blocks else node.args


def ancestry(
    results: Iterable[TraceNode], known: Collection[TraceNode]
) -> dict[TraceNode, Sequence[TraceNode]]:
    """Return what `results` need besides the `known` nodes, in order, each with its `sources`."""
    found: dict[TraceNode, Sequence[TraceNode]] = {}
    pending: list[tuple[TraceNode, Any]] = [(node, None) for node in results]
    while pending:
        node, needs = pending.pop()
        if needs is not None:
            found[node] = needs
        elif node not in found and node not in known:
            needs = sources(node)
            pending += [(node, needs), *((source, None) for source in reversed(needs))]
    return found


def between(inputs: Collection[TraceNode], results: Iterable[TraceNode]) -> list[TraceNode]:
    """Return, in order, the nodes through which real `inputs` can move `results`."""
    moving, path = set(inputs), []
    for node, needs in ancestry(results, inputs).items():
        # A node with several results has no type of its own.
        real = node.kind is float or node.op not in _SINGLE
        if real and not moving.isdisjoint(needs):
            moving.add(node)
            path.append(node)
    return path


_SINGLE = ("view", "copy", "steady", "map", "gather", "concatenate", "reduce", "result")


def read_by(node: TraceNode, moving: Collection[TraceNode]) -> list[TraceNode]:
    """Return the `moving` arrays that a node's scopes read from outside, whole or through views."""
    wholes = (trace.layout(x)[0] for x in control.captured(node.blocks) if x in moving)
    return list(dict.fromkeys(wholes))


def fresh(array: Array) -> TraceNode:
    """Record a copy that is no other node, so that what is computed from it can be told apart."""
    node = node_of(array)
    return trace.place(trace.recorder().outermost([node]), "copy", [node], node.shape, node.kind)


def flat(node: TraceNode) -> tuple[TraceNode, int]:
    """Return an array that holds a node's elements end to end, and where they start in it."""
    base, offset, strides = trace.layout(node)
    return (
        (base, offset)
        if strides == trace.contiguous_strides(node.shape)
        else (trace.packed(node), 0)
    )


def window(array: Array, shape: Sequence[int], offset: int, strides: Sequence[int]) -> np.ndarray:
    """Return what a ``view`` shows of a plain array."""
    held = np.ascontiguousarray(array)
    if 0 in shape:
        return np.empty(shape, held.dtype)
    size = held.itemsize
    return np.ndarray(shape, held.dtype, held, offset * size, [step * size for step in strides])


def places(shape: Sequence[int], offset: int, strides: Sequence[int]) -> np.ndarray:
    """Return where each element of a ``view`` lies in its array."""
    steps = (
        index * step for index, step in zip(np.indices(shape, sparse=True), strides, strict=True)
    )
    return np.asarray(sum(steps, offset))


def compact(node: TraceNode) -> Array:
    """Return a node's array with length one along the axes that only repeat it."""
    base, offset, strides = trace.layout(node)
    shape = [n if step else min(n, 1) for n, step in zip(node.shape, strides, strict=True)]
    return Traced(
        base if not base.shape and 0 not in shape else trace.view(base, shape, offset, strides)
    )


def replay(block: Scope, given: Mapping[TraceNode, TraceNode]) -> list[TraceNode]:
    """Record a branch or a loop's body again, here, and return its results.

    `given` has stand-ins for its arguments, and for any of the arrays that it reads from outside.
    """
    new: dict[TraceNode, Any] = {**{node: node for node in control.captured([block])}, **given}
    for node, needs in ancestry(block.results, set(new)).items():
        args = [new[source] for source in needs]
        if passed_on(node):
            new[node] = args[0]
        elif node.op == "result":
            new[node] = args[0][node.attrs]
        elif node.blocks:
            new[node] = _again(node, dict(zip(needs, args, strict=True)))
        else:
            new[node] = _copy(node, args)
    return [new[node] for node in block.results]


def _copy(node: TraceNode, args: list[TraceNode]) -> TraceNode:
    if node.op in ("view", "gather"):
        (base, start), (offset, strides) = flat(args[0]), node.attrs
        if node.op == "view":
            return trace.view(base, node.shape, start + offset, strides)
        attrs = (start + offset, strides)
        return trace.record("gather", (base, args[1]), node.shape, node.kind, attrs)
    if node.op == "matmul":
        return trace.matmul(args[0], args[1])
    if node.op not in ("map", "concatenate", "reduce"):
        raise OpaqueError(node.op)
    return trace.record(node.op, args, node.shape, node.kind, node.attrs)


def _again(node: TraceNode, given: Mapping[TraceNode, TraceNode]) -> list[TraceNode]:
    starts = [Traced(given[arg]) for arg in node.args]
    if node.op == "cond":
        usual, rare = (lambda b=b: [*map(Traced, replay(b, given))] for b in node.blocks)
        return [x.node for x in control.cond(starts[0], usual, rare)]
    loop = RecordedScan(node)

    def body(i: Array, held: tuple[list[Array], Array]) -> tuple[Any, list[Array]]:
        ends, rows, stop = loop.step(i, [x.node for x in held[0]], given)
        return ([*map(Traced, ends)], stop), [*map(Traced, rows)]

    (ends, _), rows = loop.run(body, starts)
    return [x.node for x in (*ends, *rows)]


class RecordedScan:
    """The parts of a recorded `scan`, from which to build another."""

    def __init__(self, node: TraceNode) -> None:
        (self.block,), (self.length, self.stops) = node.blocks, node.attrs
        self.index, *self.carried = self.block.arguments

    def step(
        self, i: Array, held: Sequence[TraceNode], given: Mapping[TraceNode, TraceNode]
    ) -> tuple[list[TraceNode], list[TraceNode], Array]:
        """Record one iteration, and return the next carry, the outputs, and whether to stop."""
        own = {self.index: node_of(i), **dict(zip(self.carried, held, strict=True))}
        found = replay(self.block, {**given, **own})
        stop = Traced(trace.cast(found.pop(), bool)) if self.stops else None
        return found[: len(held)], found[len(held) :], stop

    def run(self, body: Any, carry: Any) -> tuple[Any, Any]:
        """Record a scan that ends as this one does. It carries a pair: `carry`, and the stop."""
        if not self.stops:
            return control.scan(self.length, body, (carry, None))
        return control.scan(self.length, body, (carry, False), lambda held: held[1])
