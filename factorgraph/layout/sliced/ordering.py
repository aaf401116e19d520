"""An order in which to sum the discrete slots out of a slice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from factorgraph import memory
from factorgraph.errors import abridged
from factorgraph.layout.elimination_order import CURE, search
from factorgraph.messages.discrete import Axes, union


class Sum(NamedTuple):
    """Tables to multiply, by number, and the axes that their sum keeps."""

    inputs: tuple[int, ...]
    keep: Axes


def sums(scopes: Sequence[Axes], keep: Axes) -> tuple[list[Sum], list[int]]:
    """Sum out all but `keep`, in a searched order. Return the sums and the tables that remain.

    The result of each sum takes the next number after `scopes`.
    """
    scopes, found = list(scopes), []
    holders: dict[Any, set[int]] = {}
    for i, scope in enumerate(scopes):
        for axis in scope:
            holders.setdefault(axis, set()).add(i)

    listed = list(holders)
    number = {axis: i for i, axis in enumerate(listed)}
    numbered = [[number[axis] for axis in scope] for scope in scopes]
    order = search(
        numbered, [axis.size for axis in listed], [number[a] for a in keep if a in number]
    )
    require_room(tuple(listed[i] for i in order.largest))
    for axis in (listed[i] for i in order.variables):
        if not (inputs := holders[axis]):  # it went with an earlier sum
            continue
        axes = union(*(scopes[i] for i in sorted(inputs)))
        kept = tuple(each for each in axes if each in keep or holders[each] - inputs)
        found.append(Sum(tuple(sorted(inputs)), kept))
        scopes.append(kept)
        for each in axes:
            holders[each] = holders[each] - inputs | ({len(scopes) - 1} if each in kept else set())
    used = {i for each in found for i in each.inputs}
    return found, [i for i in range(len(scopes)) if i not in used]


def require_room(axes: Axes) -> None:
    """Refuse a table over `axes` that, with its working copies, would not fit."""
    memory.require(
        64 * math.prod(axis.size for axis in axes),
        f"A joint table over {abridged(axes, 8)}",
        CURE,
    )
