"""Shape-only stand-ins for arrays, and the record of what rules do with them.

Every operation lands in the outermost scope where its arguments exist, which hoists whatever does
not depend on a loop. Equal operations are recorded once.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from factorgraph.engine.tree import kind

#: Products of matrices larger than this look for zeros to skip.
SPARSE = 16
#: `np.broadcast_shapes`, which takes longer than most operations on small arrays, remembered.
common_shape = functools.lru_cache(4096)(np.broadcast_shapes)


class TraceError(TypeError):
    """A rule does something that a stand-in cannot follow, such as branching on a value."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if current := RECORDER.get():  # a function that catches it goes where NumPy would not
            current.refusal = current.refusal or self


@dataclass(eq=False, repr=False)
class Scope:
    """A list of operations that run together: the program, a loop's body or a branch.

    Nothing is hoisted out of a `sealed` scope, because it may never run. A `rare` one seldom does.
    """

    depth: int
    sealed: bool
    rare: bool = False
    nodes: list["TraceNode"] = field(default_factory=list)
    known: dict[Hashable, "TraceNode"] = field(default_factory=dict)
    #: Values that change with each iteration: the index, then any carried arrays.
    arguments: list["TraceNode"] = field(default_factory=list)
    results: list["TraceNode"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class TraceNode:
    """One recorded operation, and the array that it gives."""

    scope: Scope
    op: str
    args: tuple["TraceNode", ...] = ()
    shape: tuple[int, ...] = ()
    kind: type = int
    attrs: Any = None
    #: The scopes inside it: a loop's body, or the branches of a `cond`.
    blocks: tuple[Scope, ...] = ()


class Recorder:
    """The scopes that are open while a program is traced.

    Attributes
    ----------
    strict
        Whether a user's code is running. Operations then follow NumPy in every corner, where the
        toolkit's own rules, which keep clear of those, get the quickest code.
    direct
        Whether that code itself is running, and not the stand-in for a function that it called.
    differentiating
        Whether what is recorded may be differentiated, so that only elementary operations will do.
    slots
        What the kernel is told at run time, each with its place in the kernel's table.
    numbers
        The constants of users' code, by their bytes, each with its offset among them. They are data
        of the kernel, so that other values need no other code.
    sites
        The calls of users' functions; see `auditing`.
    """

    def __init__(self) -> None:
        self.scopes = [Scope(0, sealed=True)]
        self.strict = self.direct = self.differentiating = False
        self.refusal: TraceError | None = None
        self.slots: dict[tuple[Any, ...], int] = {}
        self.numbers: dict[bytes, int] = {}
        self.sites: list[Any] = []
        self._doubts: tuple[Scope, list[Any]] = (self.scopes[0], [])

    def slot(self, *what: Hashable) -> int:
        """Return the place of something in the kernel's table."""
        return self.slots.setdefault(what, len(self.slots))

    def log(self, site: Any) -> int:
        """Add a site, and return where its log starts."""
        self.sites.append(site)
        return 1 + sum(each.size for each in self.sites[:-1])

    def doubt(self, flags: Any) -> None:
        """Note traced flags that are true where NumPy would raise, or may answer otherwise."""
        scope, doubts = self._doubts
        if scope is self.scopes[-1]:
            doubts.append(flags.any())

    @contextmanager
    def users_code(self) -> Iterator[list[Any]]:
        """Trace a user's function, and collect the doubts about it."""
        before = self.strict, self.direct, self._doubts
        self.strict, self.direct, self._doubts = True, True, (self.scopes[-1], [])
        try:
            yield self._doubts[1]
        finally:
            self.strict, self.direct, self._doubts = before
        if self.refusal is not None:
            raise self.refusal

    @contextmanager
    def inside(self, sealed: bool, rare: bool = False) -> Iterator[Scope]:
        """Open a nested scope."""
        self.scopes.append(Scope(len(self.scopes), sealed, rare or self.scopes[-1].rare))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def outermost(self, args: Sequence[TraceNode]) -> Scope:
        """Return the outermost scope in which an operation on `args` may run."""
        for found in reversed(self.scopes):
            if found.sealed:
                break
        for arg in args:
            if arg.scope.depth > found.depth:
                found = arg.scope
        return found


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def recorder() -> Recorder:
    """Return the recorder of the trace in progress."""
    current = RECORDER.get()
    if current is None:
        raise TraceError("a traced array was kept after its rule returned")
    return current


def place(
    scope: Scope,
    op: str,
    args: Sequence[TraceNode] = (),
    shape: tuple[int, ...] = (),
    of: type = int,
    attrs: Any = None,
) -> TraceNode:
    """Append an operation to a given scope."""
    scope.nodes.append(TraceNode(scope, op, tuple(args), shape, of, attrs))
    return scope.nodes[-1]


def record(
    op: str, args: Sequence[TraceNode], shape: tuple[int, ...], of: type, attrs: Hashable = None
) -> TraceNode:
    """Record a pure operation, or return the equal one already recorded."""
    current = recorder()
    key = (op, tuple(args), shape, of, attrs)
    for scope in current.scopes:
        if node := scope.known.get(key):
            return node
    scope = current.outermost(args) if args else current.scopes[0]
    node = scope.known[key] = place(scope, op, args, shape, of, attrs)
    return node


def constant(value: Any) -> TraceNode:
    """Record an array that is part of the rule itself."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TraceError(f"arrays of {array.dtype} cannot be compiled")
    of = kind(array.dtype)
    if array.size > 1 and (array == array.flat[0]).all():
        return broadcast(constant(array.flat[0]), array.shape)
    current, content = recorder(), array.astype(of).tobytes()
    if current.strict and of is float and array.any():
        offset = current.numbers.setdefault(content, sum(map(len, current.numbers)) // 8)
        return record("given", (), array.shape, of, (current.slot("numbers"), offset))
    return record("constant", (), array.shape, of, content)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, of a row-major array; zero on axes of length one."""
    return _strides(*shape)


@functools.lru_cache(4096)
def _strides(*shape: int) -> tuple[int, ...]:
    return tuple(int(math.prod(shape[axis + 1 :]) * (n > 1)) for axis, n in enumerate(shape))


def layout(node: TraceNode) -> tuple[TraceNode, int, tuple[int, ...]]:
    """Return the array that holds a node's elements, with the node's offset and strides in it."""
    if node.op == "view":
        return node.args[0], node.attrs[0], node.attrs[1]
    return node, 0, contiguous_strides(node.shape)


def view(base: TraceNode, shape: Sequence[int], offset: int, strides: Sequence[int]) -> TraceNode:
    """Record a strided window on a contiguous array."""
    shape = tuple(shape)
    strides = tuple(step * (n > 1) for step, n in zip(strides, shape, strict=True))
    if (shape, offset, strides) == (base.shape, 0, contiguous_strides(shape)):
        return base
    return record("view", (base,), shape, base.kind, (offset, strides))


def broadcast(node: TraceNode, shape: Sequence[int]) -> TraceNode:
    """Record `np.broadcast_to`."""
    if node.shape == shape:
        return node
    if common_shape(node.shape, tuple(shape)) != tuple(shape):
        raise ValueError(f"cannot broadcast shape {node.shape} to {tuple(shape)}")
    base, offset, strides = layout(node)
    return view(base, shape, offset, (0,) * (len(shape) - len(strides)) + strides)


def transpose(node: TraceNode, axes: Sequence[int]) -> TraceNode:
    """Record `np.transpose`."""
    base, offset, strides = layout(node)
    return view(base, [node.shape[a] for a in axes], offset, [strides[a] for a in axes])


def reshape(node: TraceNode, shape: tuple[int, ...]) -> TraceNode:
    """Record `np.reshape`, copying only where a view cannot serve."""
    base, offset, strides = layout(node)
    if [n for n in shape if n != 1] == [n for n in node.shape if n != 1]:
        steps = iter(step for step, n in zip(strides, node.shape, strict=True) if n != 1)
        return view(base, shape, offset, [next(steps) if n != 1 else 0 for n in shape])
    if strides != contiguous_strides(node.shape):
        base, offset = packed(node), 0
    return view(base, shape, offset, contiguous_strides(shape))


def packed(node: TraceNode) -> TraceNode:
    """Record a contiguous copy."""
    return record("copy", (node,), node.shape, node.kind)


def cast(node: TraceNode, of: type) -> TraceNode:
    """Record a change of type."""
    if node.op == "constant" and (node.kind, of) == (int, float) and recorder().strict:
        return constant(np.frombuffer(node.attrs, int).reshape(node.shape).astype(float))
    return node if node.kind is of else record("map", (node,), node.shape, of, "cast")


def elementwise(name: str, args: Sequence[TraceNode], of: type) -> TraceNode:
    """Record a function of broadcast arrays, by its name in `native.lanes`."""
    shape = common_shape(*(arg.shape for arg in args))
    return record("map", [broadcast(arg, shape) for arg in args], shape, of, name)


def reduce(name: str, node: TraceNode, axes: Sequence[int]) -> TraceNode:
    """Record folding `axes` with an elementwise function. They stay, with length one."""
    axes = tuple(sorted(axis for axis in axes if node.shape[axis] != 1))
    if not axes:
        return node
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    if any(node.shape[axis] == 0 for axis in axes):
        return constant(np.full(shape, getattr(np, name).reduce([]), node.kind))
    return record("reduce", (node,), shape, node.kind, (name, axes))


def matmul(left: TraceNode, right: TraceNode, upper: bool = False) -> TraceNode:
    """Record a product of stacks of matrices. If `upper`, what is below its diagonal is unset."""
    (*_, rows, inner), (*_, depth, columns) = left.shape, right.shape
    if inner != depth:
        raise ValueError(f"cannot multiply shapes {left.shape} and {right.shape}")
    stack = common_shape(left.shape[:-2], right.shape[:-2])
    if inner == 0:
        return constant(np.zeros((*stack, rows, columns)))
    if inner == columns > 8 and _is_identity(right):
        return broadcast(left, (*stack, rows, columns))
    if inner == 1:
        return elementwise("multiply", [left, right], float)
    if columns == 1 and rows > 1:
        return swap(matmul(swap(right), swap(left)))
    if rows == 1 and layout(right)[2][-2] == 1 and right.scope.depth >= left.scope.depth:
        # Dot products along contiguous rows, where a transposed copy could not be hoisted.
        products = elementwise("multiply", [left, swap(right)], float)
        return swap(reduce("add", products, [len(stack) + 1]))
    if layout(right)[2][-1] > 1:
        right = packed(right)
    args = broadcast(left, (*stack, rows, inner)), broadcast(right, (*stack, inner, columns))
    # In users' code, zero times infinity must stay NaN.
    sparse = inner > SPARSE and rows * columns > SPARSE**2 and not recorder().strict
    return record("matmul", args, (*stack, rows, columns), float, (sparse, upper))


def cholesky(matrix: TraceNode, floor: TraceNode, share: float) -> TraceNode:
    """Record `linalg.cholesky`. The result has zeros added, so that its rows are whole vectors."""
    *_, n, m = matrix.shape
    stack = common_shape(matrix.shape[:-2], floor.shape[:-1])
    joined = matrix.op == "concatenate" and matrix.attrs == len(matrix.shape) - 1
    parts = [*(matrix.args if joined else [matrix]), *[constant(np.zeros(-m % 8))] * (m % 8 > 0)]
    args = [broadcast(part, (*stack, n, part.shape[-1])) for part in parts]
    return record(
        "cholesky", [broadcast(floor, (*stack, n)), *args], (*stack, n, m + -m % 8), float, share
    )


def swap(node: TraceNode) -> TraceNode:
    """Record exchanging the last two axes."""
    rank = len(node.shape)
    return transpose(node, [*range(rank - 2), rank - 1, rank - 2])


def _is_identity(node: TraceNode) -> bool:
    square = node.op == "constant" and len(node.shape) == 2
    return square and node.attrs == np.eye(node.shape[0]).tobytes()
