"""Running the recording of one function in NumPy, so that its derivative is traced only once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import control, tree
from factorgraph.engine.derivatives import traversal
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import RECORDER, Recorder, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree

#: A view of up to this many elements is quicker to copy than to make.
COPIED = 512

#: Where a value goes, the function that computes it, and where its arguments are.
Step = tuple[int, Callable[..., Any], list[int]]


class Recorded:
    """A function of some arrays, recorded for their shapes and types, and then run on others.

    What it reads besides its arguments is fixed when it is recorded.
    """

    def __init__(self, function: Callable[..., Tree], like: Sequence[np.ndarray]) -> None:
        recorder = Recorder()
        root, token = recorder.scopes[0], RECORDER.set(recorder)
        inputs = [TraceNode(root, "argument", (), x.shape, tree.kind(x.dtype)) for x in like]
        try:
            with np.errstate(all="ignore"):
                result = function(*map(Traced, inputs))
            outputs = [node_of(leaf) for leaf in tree.leaves(result)]
        finally:
            RECORDER.reset(token)
        self._like = tree.apply(lambda _: 0, result)
        numbers = np.frombuffer(b"".join(recorder.numbers))
        self._run = _Block(inputs, outputs, numbers)

    def __call__(self, *arrays: np.ndarray) -> Tree:
        """Return the function's value, in arrays of its own."""
        with np.errstate(all="ignore"):
            return tree.rebuild(self._like, [np.array(x)[()] for x in self._run(*arrays)])


class _Block:
    """The steps from some nodes to others. Those that read only constants are taken at once."""

    def __init__(
        self, inputs: Sequence[TraceNode], outputs: Sequence[TraceNode], numbers: np.ndarray
    ) -> None:
        at = {node: i for i, node in enumerate(inputs)}
        self._values: list[Any] = [None] * len(inputs)
        self._steps: list[Step] = []
        for node, needs in traversal.ancestry(outputs, set(inputs)).items():
            if traversal.passed_on(node):
                at[node] = at[needs[0]]
                continue
            function, args = _function(node, numbers), [at[source] for source in needs]
            at[node], known = len(self._values), [self._values[i] for i in args]
            if any(value is None for value in known):
                self._steps.append((at[node], function, args))
                self._values.append(None)
            else:
                with np.errstate(all="ignore"):
                    self._values.append(function(*known))
        self._outputs = [at[node] for node in outputs]

    def __call__(self, *arrays: Array) -> list[Array]:
        values = [*arrays, *self._values[len(arrays) :]]
        for place, function, args in self._steps:
            values[place] = function(*[values[i] for i in args])
        return [values[i] for i in self._outputs]


def _function(node: TraceNode, numbers: np.ndarray) -> Callable[..., Any]:
    """Return the NumPy function that gives a node's value from those of its `sources`."""
    shape, attrs = node.shape, node.attrs
    match node.op:
        case "constant":
            return lambda: np.frombuffer(attrs, node.kind).reshape(shape)
        case "given":
            return lambda: traversal.window(
                numbers, shape, attrs[1], trace.contiguous_strides(shape)
            )
        case "view" if np.prod(shape) > COPIED:
            return lambda base: traversal.window(base, shape, *attrs)
        case "view":
            places = traversal.places(shape, *attrs)
            return lambda base: base.take(places)
        case "gather":
            places = traversal.places(shape, *attrs)
            return lambda base, offsets: base.take(places + offsets)
        case "map":
            return (lambda x: x.astype(node.kind)) if attrs == "cast" else _ufunc(attrs)
        case "concatenate":
            return lambda *parts: np.concatenate(parts, attrs)
        case "reduce":
            return functools.partial(_ufunc(attrs[0]).reduce, axis=attrs[1], keepdims=True)
        case "matmul":
            return np.matmul
        case "result":
            return lambda results: results[attrs]
        case "cond":
            outside = control.captured(node.blocks)
            usual, rare = (_Block(outside, block.results, numbers) for block in node.blocks)
            return lambda test, *arrays: (usual if test else rare)(*arrays)
        case "scan":
            return _scan(node, numbers)
    raise traversal.OpaqueError(node.op)


def _ufunc(name: str) -> Any:
    name = "multiply" if name == "rounded_product" else name
    if not hasattr(np, name):
        from scipy import special

        return getattr(special, name)
    return getattr(np, name)


def _scan(node: TraceNode, numbers: np.ndarray) -> Callable[..., list[Array]]:
    (block,), (length, stops), n = node.blocks, node.attrs, len(node.args)
    body = _Block([*block.arguments, *control.captured(node.blocks)], block.results, numbers)
    rows = block.results[n : len(block.results) - stops]

    def run(*arrays: Array) -> list[Array]:
        carry, outside = arrays[:n], arrays[n:]
        stacks = [np.zeros((length, *row.shape), row.kind) for row in rows]
        for i in np.arange(length):
            found = body(i, *carry, *outside)
            carry = tuple(found[:n])
            for stack, row in zip(stacks, found[n:], strict=False):
                stack[i] = row
            if stops and found[-1]:
                break
        return [*carry, *stacks]

    return run
