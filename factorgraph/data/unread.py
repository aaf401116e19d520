"""The entries of a variable that no factor reads. Their gaps count for nothing in the evidence."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable


def unread(template: Template, variable: Variable, sizes: Mapping[str, int]) -> np.ndarray:
    """Return which entries (its dimensions, components) of a real variable no factor reads."""
    shape = [sizes[dim] for dim in variable.over]
    found = np.ones((*shape, variable.size), bool)
    for factor in template.factors:
        start = max(max(ref.delay, ref.step or 0) for ref in factor.refs)
        for ref, components in _mentions(factor, variable):
            places = [
                _places(ref, dim, size, start)
                for dim, size in zip(variable.over, shape, strict=True)
            ]
            found[np.ix_(*places, components)] = False
    return found


def _mentions(factor: Factor, variable: Variable) -> Iterator[tuple[Ref, Any]]:
    """Yield each of a factor's references to a variable, with the components that it takes."""
    for port in factor.ports.values():
        for operations, source in port.terms if isinstance(port, Affine) else ():
            if isinstance(source, Ref) and source.variable.name == variable.name:
                indexed = operations and operations[0].kind == "[]"
                yield source, operations[0].by if indexed else range(variable.size)
    for operand in (operand for each in factor.varying for operand in each.operands):
        if isinstance(operand, Ref) and operand.variable.name == variable.name:
            yield operand, range(variable.size)


def _places(ref: Ref, dim: str, size: int, start: int) -> np.ndarray:
    """Return the positions that a reference takes along a dimension, in a factor from `start`."""
    at = ref.step if dim == TIME else ref.picks.get(dim)
    if at is None:
        return np.arange(start, size) - ref.delay if dim == TIME else np.arange(size)
    return np.arange(at.variable.size) if isinstance(at, Ref) else np.unique(at) % size
