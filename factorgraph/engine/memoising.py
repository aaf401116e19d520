"""Finding the work in a loop that need not be redone once the values behind it have settled."""

from collections.abc import Collection, Sequence
from typing import Any

from factorgraph.engine.tracing.trace import Scope, TraceNode

#: Operations with an effect, or whose value can change while their arguments do not.
_VOLATILE = ("load", "store", "loop", "window")
#: Operations that compute nothing.
POINTING = ("slot", "constant", "given", "window", "view")


def memoise(scope: Scope, constants: Collection[TraceNode] = (), looped: bool = False) -> None:
    """Move what depends only on `steady` values into ``unless_settled`` blocks, in every loop.

    A marker that will be watched becomes a ``watch`` operation. Each block follows the last watch
    that it depends on, and takes all of those as its arguments. Where a loop's blocks read nothing
    else but the `constants` of a recurring program, their work lasts from run to run. Their markers
    then become ``compare`` operations, which allow no slack.
    """
    behind: dict[TraceNode, tuple[TraceNode, ...]] = {}
    blocks: dict[TraceNode, TraceNode] = {}
    kept = []
    for node in scope.nodes:
        if node.op == "loop":
            memoise(node.blocks[0], constants, not node.attrs[1])  # a rare one ends too soon
        if not looped:
            continue
        inner = [arg for arg in needs(node) if arg.scope is scope or arg in behind]
        settles = inner and node.op not in _VOLATILE and all(arg in behind for arg in inner)
        if settles:
            watches = {watch for arg in inner for watch in behind[arg]}
            behind[node] = tuple(watch for watch in blocks if watch in watches)
            block = blocks[behind[node][-1]]
            block.args = tuple(w for w in blocks if w in watches or w in block.args)
            node.scope = block.blocks[0]
            node.scope.nodes.append(node)
        elif node.op == "steady":
            node.op, behind[node] = "watch", (node,)
            body = Scope(scope.depth, sealed=True)
            blocks[node] = TraceNode(scope, "unless_settled", (node,), blocks=(body,))
            kept += [node, blocks[node]]
        else:
            kept.append(node)
    if looped:
        scope.nodes = kept
        read = {arg for node in kept for arg in needs(node) if arg.scope not in node.blocks}
        for block in blocks.values():
            block.blocks[0].results = [node for node in block.blocks[0].nodes if node in read]
        outside = (
            x for each in blocks.values() for x in needs(each) if x.scope.depth < scope.depth
        )
        if constants and all(x in constants for x in outside):
            for watch, block in blocks.items():
                watch.op, block.attrs = "compare", True


def set_up_once(root: Scope, slots: Sequence[tuple[Any, ...]], flag: int) -> Collection[TraceNode]:
    """Move the work on a program's constants into a ``once`` block, which slot `flag` can skip.

    The block's results are what the rest reads. Whatever only points at numbers is done in both.
    Return all the operations whose values are constant.
    """
    constant: dict[TraceNode, None] = {}
    for node in root.nodes:
        varies = node.op in ("load", "store", "loop") or (
            node.op == "slot" and slots[node.attrs][0] not in ("array", "size")
        )
        if not varies and all(arg in constant for arg in needs(node) if arg.scope is root):
            constant[node] = None
    rest = [node for node in root.nodes if node not in constant]
    read = {arg for node in rest for arg in needs(node)}
    block = Scope(root.depth, sealed=True, nodes=list(constant))
    for node in reversed(constant):
        if node in read and node.op in POINTING:
            rest.insert(0, node)
            read.update(node.args)
        elif node in read:
            block.results.append(node)
    root.nodes = [TraceNode(root, "once", attrs=flag, blocks=(block,)), *rest]
    return constant


def needs(node: TraceNode) -> list[TraceNode]:
    """Return a node's arguments, and whatever the scopes inside it read."""
    found = list(node.args)
    for block in node.blocks:
        found += block.results
        for each in block.nodes:
            found += needs(each)
    return found
