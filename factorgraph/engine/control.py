"""Branches and loops inside a rule. They run in NumPy as they read, and can be traced."""

from collections.abc import Callable, Sequence

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import RECORDER, Scope, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree


def cond(test: Array, usual: Callable[[], Tree], rare: Callable[[], Tree]) -> Tree:
    """Return ``usual() if test else rare()``, running only that branch.

    Both give trees of the same form, whose shapes broadcast. `usual` is compiled for speed and
    `rare` for size. Nothing is hoisted out of a branch, so compute loop constants before it.
    """
    if not isinstance(test, Traced):
        return usual() if test else rare()
    current = trace.recorder()
    with current.inside(sealed=True) as first:
        like = usual()
        first.results = [node_of(leaf) for leaf in tree.leaves(like)]
    with current.inside(sealed=True, rare=True) as second:
        second.results = [node_of(leaf) for leaf in tree.leaves(rare(), like)]
    types = [
        (np.broadcast_shapes(a.shape, b.shape), tree.kind(np.result_type(a.kind, b.kind)))
        for a, b in zip(first.results, second.results, strict=True)
    ]
    for scope in (first, second):
        current.scopes.append(scope)
        scope.results = [_as(node, *to) for node, to in zip(scope.results, types, strict=True)]
        current.scopes.pop()
    switch = trace.cast(trace.reshape(test.node, ()), bool)
    return tree.rebuild(like, _close("cond", [switch], (first, second), types))


def seldom() -> bool:
    """Tell whether the code being traced seldom runs, so that short code is worth more than quick.

    The answer must not change a rule's result beyond round-off.
    """
    current = RECORDER.get()
    return current is not None and current.scopes[-1].rare and not current.strict


def steady(value: Array, slack: Callable[[], Array] | None = None) -> Array:
    """Return `value`, noting that it may settle as the enclosing loop of the program goes on.

    Compiled code then skips the work that depends only on such values, for as long as each stays
    within ``slack()`` (by default zero) of what it was when that work was last done. A recurring
    program keeps that work from run to run, while the values stay exactly as they were.
    """
    if not isinstance(value, Traced) or trace.recorder().strict:
        return value
    bound = _as(node_of(0 if slack is None else slack()), value.shape, value.node.kind)
    return Traced(trace.record("steady", (value.node, bound), value.shape, value.node.kind))


def scan(
    n: int,
    body: Callable[[Array, Tree], tuple[Tree, Tree]],
    carry: Tree,
    until: Callable[[Tree], Array] | None = None,
) -> tuple[Tree, Tree]:
    """Run ``carry, output = body(i, carry)`` for i in ``range(n)``, with n at least one.

    Return the last carry and the stacked outputs. The carry keeps its shapes and types. `until`
    ends the loop after the first iteration whose carry passes it; later outputs mean nothing.
    """
    if RECORDER.get() is None:
        outputs = []
        for i in range(n):
            carry, output = body(np.int64(i), carry)
            outputs.append(output)
            if until is not None and until(carry):
                outputs += [output] * (n - 1 - i)
                break
        return carry, tree.apply(lambda *rows: np.stack(rows), *outputs)
    start = [node_of(leaf) for leaf in tree.leaves(carry)]
    with trace.recorder().inside(sealed=True) as scope:
        scope.arguments = [TraceNode(scope, "argument")]
        scope.arguments += [TraceNode(scope, "argument", (), x.shape, x.kind) for x in start]
        index, *held = map(Traced, scope.arguments)
        after, output = body(index, tree.rebuild(carry, held))
        ends = [node_of(leaf) for leaf in tree.leaves(after, carry)]
        if any(end.kind is not x.kind for end, x in zip(ends, start, strict=True)):
            raise trace.TraceError("a loop changes the type of what it carries")
        # Copies, so that no new value is a window on an old one while they are swapped in.
        ends = [
            trace.packed(trace.broadcast(end, x.shape)) for end, x in zip(ends, start, strict=True)
        ]
        rows = [node_of(leaf) for leaf in tree.leaves(output)]
        stop = [] if until is None else [trace.reshape(node_of(until(after)), ())]
        scope.results = [*ends, *rows, *stop]
    types = [(x.shape, x.kind) for x in start] + [((n, *row.shape), row.kind) for row in rows]
    found = _close("scan", start, (scope,), types, (n, until is not None))
    return tree.rebuild(carry, found[: len(start)]), tree.rebuild(output, found[len(start) :])


def loop(
    n: int,
    body: Callable[[Array, Tree], Tree],
    carry: Tree,
    until: Callable[[Tree], Array] | None = None,
) -> Tree:
    """Run ``carry = body(i, carry)`` up to n times; see `scan`."""
    if n and RECORDER.get() is not None:
        return scan(n, lambda i, held: (body(i, held), None), carry, until)[0]
    for i in range(n):
        carry = body(np.int64(i), carry)
        if until is not None and until(carry):
            break
    return carry


def each(n: int, body: Callable[[Array], Tree]) -> Tree:
    """Return ``body(i)`` for i in ``range(n)``, stacked on a new first axis."""
    return scan(n, lambda i, _: (None, body(i)), None)[1]


def _as(node: TraceNode, shape: tuple[int, ...], of: type) -> TraceNode:
    return trace.broadcast(trace.cast(node, of), shape)


def _close(
    op: str,
    args: Sequence[TraceNode],
    blocks: tuple[Scope, ...],
    types: Sequence[tuple[tuple[int, ...], type]],
    attrs: object = None,
) -> list[Traced]:
    """Record an operation with nested scopes as far out as what they use allows."""
    scope = trace.recorder().outermost([*args, *captured(blocks)])
    whole = trace.place(scope, op, args, attrs=attrs)
    whole.blocks = blocks
    return [
        Traced(trace.place(scope, "result", [whole], shape, of, i))
        for i, (shape, of) in enumerate(types)
    ]


def captured(blocks: Sequence[Scope]) -> list[TraceNode]:
    """Return the arrays from outside some scopes that their results depend on."""
    pending, seen, outside = [node for scope in blocks for node in scope.results], set(), []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.scope.depth < blocks[0].depth:
                outside.append(node)
            else:
                pending += [*node.args, *(x for scope in node.blocks for x in scope.results)]
    return outside
