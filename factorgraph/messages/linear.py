"""The value of an affine expression, on arrays or Gaussians alike."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.expressions import Affine, Operation, Varying
from factorgraph.messages.gaussian import Gaussian


def evaluate(
    expression: Affine | Varying, atoms: Sequence[Any], owner: Any = None
) -> Gaussian | Array:
    """Return the value of an expression in the factor `owner`, given one for each of its atoms."""
    values, terms = iter(atoms), []

    def taken(operand: Any) -> Any:
        if isinstance(operand, Varying):
            return operand.evaluate([next(values) for _ in operand.operands], owner)
        return next(values)

    if isinstance(expression, Varying):
        return taken(expression)
    for operations, source in expression.terms:
        value = taken(source)
        if source.is_array and not source.shape:
            value = value[..., None]
        for operation in operations:
            value = _apply(
                operation, None if operation.kind == "[]" else taken(operation.by), value
            )
        terms.append(value)
    return functools.reduce(operator.add, terms)


def _apply(operation: Operation, by: Array, value: Any) -> Any:
    kind, what = operation
    if kind == "[]":
        run = range(what[0], what[0] + len(what))
        chosen = slice(run.start, run.stop) if what == tuple(run) else list(what)
        return value[chosen] if isinstance(value, Gaussian) else value[..., chosen]
    if kind == "*" or not what.shape:
        by = by if what.shape else by[..., None]
        return value.scaled(by) if isinstance(value, Gaussian) else by * value
    A = by[..., None, :] if len(what.shape) == 1 else by.mT if kind == "right @" else by
    if isinstance(value, Gaussian):
        return value.times(A)
    return np.matvec(A, np.broadcast_to(value, (*value.shape[:-1], A.shape[-1])))
