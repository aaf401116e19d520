"""What all stand-ins share: their registration, and NumPy's rules for types and axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.traced import FUNCTIONS, Traced, node_of
from factorgraph.engine.tree import Array

Axes = int | Sequence[int] | None


def implements(function: Callable[..., Array]) -> Callable[..., Array]:
    """Register a stand-in under its own name, less the leading underscore."""
    FUNCTIONS[function.__name__.lstrip("_")] = function
    return function


def lift(value: Any) -> Array:
    """Return any array as a traced one."""
    return Traced(node_of(value))


def real(value: Any) -> Array:
    """Return any array as a traced one of floats."""
    return lift(value).astype(float)


def strict() -> bool:
    """Tell whether a user's code is being traced, so that NumPy is followed in every corner."""
    return trace.recorder().strict


def doubt(flags: Array) -> None:
    """Note where NumPy would raise in a user's code, or may answer otherwise."""
    if strict():
        trace.recorder().doubt(lift(flags))


def widest(nodes: Sequence[trace.TraceNode], least: type = bool) -> type:
    """Return the type that holds the values of all of some arrays."""
    return max([least, *(node.kind for node in nodes)], key=[bool, int, float].index)


def axes_of(axis: Axes, rank: int) -> tuple[int, ...]:
    """Return the axes that an `axis` argument names."""
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def checked(value: Any, check: bool = True) -> Array:
    """Return an argument of SciPy's as floats. It raises for one that is not finite."""
    array = real(value)
    if check:
        doubt(~(abs(array) < math.inf))
    return array
