"""Finding the work in a short loop that can be done one iteration early.

An exponential takes long to finish, and a processor looks only so far ahead. One that is started an
iteration before it is needed runs beside the recursion, and not in front of it.
"""

import math
from typing import NamedTuple

from factorgraph.engine.memoising import POINTING, needs
from factorgraph.engine.tracing.trace import Scope, TraceNode

#: Arrays up to this size are in registers, where waiting is what takes the time.
SMALL = 16
_PURE = ("map", "reduce", "matmul", "copy", "cond", "result", "window", "view")


class Early(NamedTuple):
    """The operations to run early, the others, and the early values that those read."""

    nodes: list[TraceNode]
    late: list[TraceNode]
    kept: list[TraceNode]


def early(body: Scope) -> Early:
    """Return the exponentials of a loop that follow from its index alone, and what they need."""
    if body.results or any(node.op == "loop" for node in body.nodes):
        return Early([], body.nodes, [])
    own = {body, *(b for node in body.nodes if node.op == "unless_settled" for b in node.blocks)}
    free: dict[TraceNode, list[TraceNode]] = {}
    for node in body.nodes:
        inner = [arg for arg in needs(node) if arg.scope in own and arg not in body.arguments]
        pure = node.op in _PURE and math.prod(node.shape) <= SMALL
        if pure and all(arg in free for arg in inner):
            free[node] = inner
    chosen = {node for node in free if node.op == "map" and node.attrs == "exp"}
    for node in reversed(free):
        if node in chosen:
            chosen.update(free[node])
    chosen.update(n for n in body.nodes if n.op == "result" and n.args[0] in chosen)
    late = [node for node in body.nodes if node not in chosen or node.op in POINTING]
    read = {arg for node in late for arg in needs(node)}
    nodes = [node for node in body.nodes if node in chosen]
    return Early(nodes, late, [n for n in nodes if n in read and n.op not in POINTING])
