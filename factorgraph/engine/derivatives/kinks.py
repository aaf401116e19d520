"""Telling whether a recorded function is exactly at one of its kinks or jumps."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import control
from factorgraph.engine.derivatives import traversal
from factorgraph.engine.tracing.trace import Scope, TraceNode
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array

#: Functions that are not smooth where their two arguments are equal, or where their value is zero.
AT_A_TIE = ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal")
AT_ZERO = ("absolute", "sqrt", "cbrt", "hypot", "float_power")


def on_kink(inputs: Collection[TraceNode], results: Sequence[TraceNode]) -> Array:
    """Record whether `results` may be at a kink in `inputs`. A smooth function gives False."""
    moving, flags = set(inputs), []
    for node, needs in traversal.ancestry(results, inputs).items():
        if moving.isdisjoint(needs):
            continue
        moving.add(node)
        if node.blocks and _may_kink(node):
            within = _in_branch if node.op == "cond" else _in_loop
            flags.append(within(node, traversal.read_by(node, moving)))
        elif _may_kink(node):
            a, b = node.args if node.attrs in AT_A_TIE else (node, None)
            flags.append((Traced(a) == (0.0 if b is None else Traced(b))).any())
    return functools.reduce(np.logical_or, flags) if flags else False


def _may_kink(node: TraceNode) -> bool:
    if node.op == "map":
        return node.attrs in (*AT_A_TIE, *AT_ZERO) and node.args[0].kind is float
    return any(_may_kink(inner) for block in node.blocks for inner in block.nodes)


def _in_branch(node: TraceNode, outside: list[TraceNode]) -> Array:
    def branch(block: Scope) -> Array:
        return on_kink(outside, traversal.replay(block, {}))

    usual, rare = (functools.partial(branch, block) for block in node.blocks)
    return control.cond(Traced(node.args[0]), usual, rare)


def _in_loop(node: TraceNode, outside: list[TraceNode]) -> Array:
    loop = traversal.RecordedScan(node)

    def body(i: Array, held: Any) -> tuple[Any, None]:
        (values, found), _ = held
        nodes = [x.node for x in values]
        ends, rows, stop = loop.step(i, nodes, {})
        return (
            ([*map(Traced, ends)], found | on_kink([*outside, *nodes], ends + rows)),
            stop,
        ), None

    ((_, found), _), _ = loop.run(body, ([*map(Traced, node.args)], False))
    return found
