"""What operators, `select` and NumPy's functions make of expressions.

Sums and products of vectors stay `Affine`, whose terms a fit can solve for in closed form. Anything
else of known numbers becomes a `Formula`. Anything else of a variable is refused.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from factorgraph.coefficients import numbers
from factorgraph.errors import GraphError
from factorgraph.expressions.arrays import Choices, Coefficient
from factorgraph.expressions.base import Affine, Expression, Operation, Term
from factorgraph.expressions.conversion import (
    affine,
    applied,
    coefficient,
    expression,
    folded,
    is_constant,
    is_known,
    not_affine,
    rank_of,
)
from factorgraph.expressions.formulas import Formula
from factorgraph.expressions.operations import first_axis
from factorgraph.expressions.tape import where
from factorgraph.expressions.varying import Varying
from factorgraph.indexes.matching import Labelled

#: The most terms that a product is spread over, and the depth at which a sum of formulas stops
#: growing deeper.
MOST_TERMS = DEEP = 16


def select(options: Any, *by: Expression) -> Any:
    """Pick among options by discrete variables: ``select(P, a, b)`` means ``P[a, b]``.

    Parameters
    ----------
    options
        An array or `Parameter` with a leading axis for each selector; a list with an array,
        parameter or expression for each state; or a variable over a plate, with a member for each.
    by
        Discrete variables, perhaps lagged.
    """
    for selector in by or [None]:
        if getattr(getattr(selector, "variable", None), "kind", None) != "discrete":
            raise GraphError(f"fg.select picks by discrete variables, not by {selector!r}.")
    if isinstance(options, list | tuple) and any(isinstance(each, Expression) for each in options):
        return _among([expression(each) for each in options], by)
    found: Any = expression(options)
    if isinstance(found, Affine) and is_known(found):
        found = coefficient(found, "the options")
    if isinstance(found, Coefficient):
        return Coefficient(found.source, (*found.selectors, *by))
    if isinstance(found, Varying):
        return functools.reduce(lambda x, ref: applied(first_axis, x, _indicator(ref)), by, found)
    if isinstance(found, Affine):
        raise GraphError(f"fg.select cannot index {found}. Give it a list with one option a state.")
    return options.at(*by)


def add(left: Any, right: Any) -> Any:
    """``left + right``."""
    left, right = expression(left), expression(right)
    terms = left.terms + right.terms
    source = getattr(left, "source", None)
    long = isinstance(left, Affine) or (isinstance(source, Formula) and source.depth > DEEP)
    if _whole(left, right) and not (long and max(rank_of(left), rank_of(right)) < 2):
        return applied(np.add, left, right)
    found = Affine(terms)
    if is_known(found) and not is_constant(found) and not _fits(found):  # a scalar input is spread
        return applied(np.add, left, right)
    return found


def subtract(left: Any, right: Any) -> Any:
    """``left - right``."""
    left, right = expression(left), expression(right)
    if _whole(left, right) and not _fixed(right):
        return applied(np.subtract, left, right)
    return add(left, multiply(-1.0, right))


def multiply(left: Any, right: Any) -> Any:
    """``left * right``."""
    left, right = expression(left), expression(right)
    if is_constant(left) and is_constant(right):
        fixed = _fixed(left) and _fixed(right)
        few, many = sorted([len(left.terms), len(right.terms)])
        if fixed or _whole(left, right) or few > 1 or many > MOST_TERMS:
            return applied(np.multiply, left, right)
        if left.is_array and right.is_array and left.rank > right.rank:
            left, right = right, left
    elif _whole(left, right):
        return applied(np.multiply, left, right)
    return _product("*", left, right)


def divide(left: Any, right: Any) -> Any:
    """``left / right``."""
    left, right = expression(left), expression(right)
    if not is_known(right):
        affine(right)
        raise not_affine(f"dividing by {right}")
    if _fixed(right) and not (right.selectors or right.has_choices or right.is_computed):
        divisor = numbers(right.source, f"The divisor of {left}")
        if not divisor.array.all():
            raise GraphError(f"{left} is divided by zero.")
        if not _whole(left, right):
            return multiply(replace(divisor, array=1.0 / divisor.array), left)
    if is_constant(left) or _whole(left, right):
        return applied(np.divide, left, right)
    return multiply(applied(np.divide, 1.0, right), left)


def matmul(left: Any, right: Any) -> Any:
    """``left @ right``."""
    left, right = expression(left), expression(right)
    linear = left.is_array and _plain(left) and _plain(right) and rank_of(right) < 2
    if is_constant(left) and is_constant(right) and not linear:
        return applied(np.matmul, left, right)
    return _product("@", left, right)


_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: add,
    np.subtract: subtract,
    np.multiply: multiply,
    np.divide: divide,
    np.matmul: matmul,
    np.negative: operator.neg,
    np.positive: operator.pos,
}


def numpys(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Return what one of NumPy's functions makes of arguments, some of which are expressions."""
    if function in _OPERATORS:
        return _OPERATORS[function](*arguments)
    if function in (np.array_equal, np.ndim, np.shape, np.size):
        given = [np.empty(x.shape) if getattr(x, "is_array", False) else x for x in arguments]
        return function.__wrapped__(*given, **options)
    return applied(where if function is np.where else function, *arguments, **options)


def _fixed(value: Expression) -> bool:
    return isinstance(value, Coefficient) and not value.parameters


def _plain(value: Any) -> bool:
    """Tell whether an expression is a sum, or an array in which nothing is computed."""
    if isinstance(value, Coefficient):
        return not (value.is_computed and value.parameters)
    return not value.is_array


def _fits(value: Affine) -> bool:
    """Tell whether the terms of a sum are of one size, or may be once their plates are known."""
    try:
        return any(atom.names for atom in value.atoms() if atom.is_array) or value.size != 0
    except GraphError:
        return False


def _whole(left: Expression, right: Expression) -> bool:
    """Tell whether an elementwise operation is better as a formula than as a sum of terms."""
    if not (is_known(left) and is_known(right)):
        return False
    if is_constant(left) and is_constant(right) and not (_plain(left) and _plain(right)):
        return True
    return rank_of(left) > 1 or rank_of(right) > 1


def _product(kind: Literal["@", "*"], left: Expression, right: Expression) -> Affine:
    """Return a product as terms. One side must be known, and is applied to the other."""

    def claim(side: Any) -> tuple[Any, ...]:
        """Of two inputs, a scalar of the present step is the likelier to scale the other."""
        if is_constant(side) or not is_known(side):
            return is_constant(side), False
        refs = [term.source for term in side.terms if not term.source.is_array]
        scalar = all(ref.variable.size == 1 for ref in refs)
        return False, True, kind == "*" and scalar, kind == "*" and not any(x.delay for x in refs)

    how: Any = kind
    if claim(right) > claim(left):
        left, right, how = right, left, "*" if kind == "*" else "right @"
    if not is_known(left):
        affine(left), affine(right)
        raise not_affine(f"the product of {left} and {right}")
    terms = affine(right).terms
    return Affine(
        tuple(
            Term((*term.operations, *operations), term.source)
            for operations in _maps(left, how)
            for term in terms
        )
    )


def _maps(by: Any, how: Any) -> list[tuple[Operation, ...]]:
    """Return maps whose results add up to that of an array, each with as few arrays as can be."""
    scales = all(operation.kind == "*" for term in by.terms for operation in term.operations)
    if isinstance(by, Affine) and how == "*" and scales and is_constant(by):
        return [(Operation(how, term.source), *term.operations) for term in by.terms]
    by = coefficient(by, "a factor")
    formula = by.source if isinstance(by, Coefficient) and by.parameters else None
    if isinstance(formula, Formula) and len(by.selectors) == len(formula.selectors):
        return _expanded(formula, how) or [(Operation(how, by),)]
    return [(Operation(how, by),)]


def _expanded(formula: Formula, how: Any, depth: int = 2) -> list[tuple[Operation, ...]]:
    """Return the maps of a matrix that is linear in one parameter, such as ``I + dt * A``."""
    if how != "@" or len(formula.parameters) > 1 or formula.function not in _LINEAR:
        return []
    sides: list[list[tuple[Operation, ...]]] = []
    for side in formula.operands:
        if _plain(side):
            sides.append([(Operation(how, side),)])
        elif depth and isinstance(side.source, Formula) and side.rank == 2:
            whole = len(side.selectors) == len(side.source.selectors)
            sides.append(_expanded(side.source, how, depth - 1) if whole else [])
    if len(sides) < 2 or not all(sides) or all(x.parameters for x in formula.operands):
        return []
    shapes = [x.shape for x in formula.operands]
    if formula.function is np.multiply and sorted(map(len, shapes)) == [0, 2]:
        scalar = shapes.index(())
        return [(*x, Operation("*", formula.operands[scalar])) for x in sides[1 - scalar]]
    if [*map(len, shapes)] != [2, 2] or formula.function is np.multiply:
        return []
    if formula.function is np.matmul:
        return [(*first, *then) for then in sides[0] for first in sides[1]]
    sign = (Operation("*", Coefficient(-1.0)),) * (formula.function is np.subtract)
    return [*sides[0], *((*x, *sign) for x in sides[1])] if shapes[0] == shapes[1] else []


_LINEAR = (np.add, np.subtract, np.multiply, np.matmul)


def _among(options: Sequence[Any], by: Sequence[Expression]) -> Any:
    options = [folded(each) if is_constant(each) else each for each in options]
    if all(isinstance(x, Coefficient) and not (x.selectors or x.has_choices) for x in options):
        return Coefficient(Choices(each.source for each in options), by)
    first, *rest = by
    chosen = [select(each, *rest) if rest else each for each in options]
    indicators = [Coefficient(row, [first]) for row in np.eye(len(options))]
    return functools.reduce(add, map(multiply, indicators, chosen))


def _indicator(ref: Any) -> Coefficient:
    """Return the vector that is one at a discrete variable's state."""
    variable, labels = ref.variable, None
    if variable.named:
        import pandas as pd

        labels = pd.Index(variable.labels, tupleize_cols=False)
    return Coefficient(Labelled(np.eye(variable.size), (None, None), (None, labels)), [ref])
