"""Which arrays need no memory of their own: those computed in passing, or over an old value."""

import math
from collections.abc import Mapping, Sequence

from factorgraph.engine.memoising import needs
from factorgraph.engine.tracing.trace import Scope, TraceNode

Users = Mapping[TraceNode, Sequence[TraceNode | None]]

#: Operations that read each element of an argument once, so that it need not be stored.
FUSING = {"map", "reduce", "concatenate", "cholesky", "copy", "store", "watch"}
#: An array of more elements than this is worth not copying.
LARGE = 256


def consumer(node: TraceNode, users: Users) -> TraceNode | None:
    """Return the one operation that can compute an array in passing; None if it must be stored.

    There may be a `map` between the two besides, as in ``np.where(abs(x) < least, 0, x)``.
    """
    readers = [*dict.fromkeys(users[node])]
    if any(user is None or user.scope is not node.scope for user in readers):
        return None
    found = [user for user in readers if user is not None]
    if len(found) == 2:
        found = [last for last, other in (found, found[::-1]) if _leads_to(other, last, users)]
    if len(found) != 1 or found[0].op not in FUSING:
        return None
    (user,) = found
    if user.op != "map" and len(users[node]) > 1:
        return None
    return None if user.op == "watch" and user.args[0] is node else user


def added_as_made(store: TraceNode, users: Users) -> list[TraceNode]:
    """Return the large arrays that a store in a loop may add to its message as they are made.

    They are its value, if that is the one result of a `cond` or a `scatter`, and likewise the
    results of that cond's branches.
    """

    def made(node: TraceNode, scope: Scope) -> list[TraceNode]:
        if node.scope is not scope or len(users[node]) > 1:
            return []
        if node.op == "result" and node.args[0].op == "cond" and len(users[node.args[0]]) == 1:
            return [node, *(x for arm in node.args[0].blocks for x in made(arm.results[0], arm))]
        return [node] * (node.op == "scatter")

    address, row, value = store.args
    fixed = store.attrs == "add" and row.op == "constant" and not row.shape and store.scope.depth
    unread = all(user is not None and user.op == "store" for user in users[address])
    return made(value, store.scope) if fixed and unread and math.prod(value.shape) > LARGE else []


def _leads_to(node: TraceNode | None, goal: TraceNode, users: Users) -> bool:
    """Tell whether a `map` is read only by `goal`, or by a line of others that ends there."""
    while node is not None and node is not goal and node.op == "map" and len(users[node]) == 1:
        (node,) = users[node]
    return node is goal


def overwriter(body: Scope, old: TraceNode, new: TraceNode, users: Users) -> TraceNode | None:
    """Return the operation that may write a loop's `new` value straight over the `old`, if any.

    It must read each old element only for the new one in its place, and be the last to read any.
    """
    if new.op != "copy" or new.scope is not body:
        return None
    (source,) = new.args
    stored = source.op == "map" and source.scope is body and consumer(source, users) is None
    writer = source if stored else new
    # For whatever may read the old memory when it is itself read: whether element by element.
    reading, written = {old: True}, False
    for node in body.nodes:
        aligned = [reading[arg] for arg in needs(node) if arg in reading]
        if node is writer:
            written = all(aligned)
        elif aligned and written:
            return None
        elif aligned and (
            node.op == "view" or (node.op in ("map", "gather") and consumer(node, users))
        ):
            reading[node] = node.op == "map" and all(aligned)
    return writer if written and not any(result in reading for result in body.results) else None
