"""What operators and NumPy's functions make of expressions.

Sums and products of vectors stay `Affine`, whose terms a fit can solve for in closed form. Anything
else of known numbers becomes a `Formula`. Anything else of a variable is refused.
"""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from factorgraph.coefficients import numbers, private
from factorgraph.errors import GraphError, MissingRuleError
from factorgraph.expressions.arrays import Choices, Coefficient, Parameter
from factorgraph.expressions.base import Affine, Expression, Operation, Term
from factorgraph.expressions.formulas import Formula
from factorgraph.expressions.operations import JOINING, MOVING, first_axis, is_named
from factorgraph.expressions.tape import where
from factorgraph.expressions.varying import Varying
from factorgraph.indexes.matching import Labelled, is_a

#: The most terms that a product is spread over, and the depth at which a sum of formulas stops
#: growing deeper.
MOST_TERMS = DEEP = 16


def expression(value: Any) -> Any:
    """Return an expression as it is, and anything else as a coefficient."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.ndarray) and value.dtype == object and _holds(value.tolist()):
        return expression(value.tolist())
    if is_a(value, "xarray", "DataArray") and _holds([value.data, *value.values.flat[:1]]):
        raise GraphError("A DataArray cannot hold expressions. Wrap it first: fg.array(dt) * sd.")
    return applied(np.array, value) if _holds(value) else Coefficient(value)


def affine(value: Any) -> Affine:
    """Return a real variable, an expression or an array as an `Affine`."""
    result = Affine(expression(value).terms)
    for source in (term.source for term in result.parts if not term.source.is_array):
        if source.variable.kind == "discrete":
            raise GraphError(
                f"{source} is discrete, so it cannot be added or multiplied. "
                f"Use fg.select(values, {source}) to give each state a value."
            )
        if source.variable.kind == "random":
            raise MissingRuleError(
                f"There is no rule for the random parameter {source} in an expression. Pass "
                "it whole to Regression, NormalPrecision or Categorical."
            )
    return result


def coefficient(value: Any, what: str) -> Any:
    """Return anything that is made of arrays, parameters and inputs as one array."""
    found = expression(value)
    if not _known(found):
        raise MissingRuleError(
            f"There is no rule for {found} as {what}. That takes an array, a fg.Parameter, "
            "fg.select of either by discrete variables, or arithmetic on those and on inputs. For "
            "an unknown variance, use NormalPrecision with a Gamma or Wishart prior."
        )
    found = _folded(found)
    return found if found.is_array else applied(np.positive, found)


def argument(value: Any) -> Any:
    """Return the port for an argument of a function: discrete, an array, or else affine."""
    found = expression(value)
    if found.is_array or (_constant(found) and not any(map(_rank, found.operands()))):
        return _folded(found)
    discrete = getattr(getattr(found, "variable", None), "kind", None) == "discrete"
    return found if discrete else affine(found)


def array(values: Any) -> Any:
    """Wrap an array so that it can start an expression: ``fg.array(A) @ x.prev``.

    A DataArray or DataFrame needs this because its operators do not defer. Its axes named ``time``
    or after a plate run along those, and the labels of the rest are matched by name. Nested lists
    may hold parameters and inputs.
    """
    return coefficient(values, "the argument of fg.array")


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return ``function(*arguments)`` as a coefficient, which follows its parameters and inputs.

    Parameters
    ----------
    function
        Plain NumPy or SciPy. It takes one value of each argument, at one step and in one state of
        any selectors, and returns a real array.
    arguments
        Parameters, inputs, arrays, selections, or arithmetic on them. Each arrives as a plain array
        in its own shape, and an input of one component as a scalar. Integers and text arrive as
        they are.

    Examples
    --------
    >>> from scipy.linalg import expm
    >>> tau = Parameter("tau", 3.0, bounds=(0, None))
    >>> computed(lambda tau: expm(np.array([[0, 1], [0, -1 / tau]])), tau).shape
    (2, 2)
    """
    if not callable(function) or not arguments:
        raise GraphError(f"fg.computed takes a function and then its arguments, not {function!r}.")
    return applied(function, *arguments)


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
    if isinstance(found, Affine) and _known(found):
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
    if _whole(left, right) and not (long and max(_rank(left), _rank(right)) < 2):
        return applied(np.add, left, right)
    found = Affine(terms)
    if _known(found) and not _constant(found) and not _fits(found):  # a scalar input is spread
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
    if _constant(left) and _constant(right):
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
    if not _known(right):
        affine(right)
        raise _not_affine(f"dividing by {right}")
    if _fixed(right) and not (right.selectors or right.has_choices or right.is_computed):
        divisor = numbers(right.source, f"The divisor of {left}")
        if not divisor.array.all():
            raise GraphError(f"{left} is divided by zero.")
        if not _whole(left, right):
            return multiply(replace(divisor, array=1.0 / divisor.array), left)
    if _constant(left) or _whole(left, right):
        return applied(np.divide, left, right)
    return multiply(applied(np.divide, 1.0, right), left)


def matmul(left: Any, right: Any) -> Any:
    """``left @ right``."""
    left, right = expression(left), expression(right)
    linear = left.is_array and _plain(left) and _plain(right) and _rank(right) < 2
    if _constant(left) and _constant(right) and not linear:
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


def applied(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Return a function of known numbers, as a `Varying` if it reads inputs."""

    def operand(value: Any) -> Any:
        found = expression(value)
        if not _known(found):
            affine(found)
            name = getattr(function, "__name__", "a function")
            raise _not_affine(f"{'a power' if function is np.power else name} of {found}")
        if type(found) is Coefficient:  # the user may change an array afterwards
            parts = [x if isinstance(x, Parameter | Formula) else private(x) for x in found.parts]
            return found.like(found.joined(parts))
        return _folded(found)

    def listed(value: Any) -> Any:
        several = isinstance(value, list | tuple) and (function is np.block or _holds(value))
        return [*map(listed, value)] if several else operand(value)

    def fixed(value: Any) -> bool:
        whole = isinstance(value, np.ndarray) and value.dtype.kind in "iub"
        other = isinstance(value, int | np.integer | str | tuple | None) or callable(value)
        return (whole or other) and not _holds(value)

    first, *rest = arguments
    if is_named(function) and function in JOINING | MOVING:
        deep = function in (np.array, np.block)
        joined = function in JOINING and not isinstance(first, Expression)
        given = [[*map(listed if deep else operand, first)] if joined else operand(first)]
        given += map(_fixed_option, rest)
    elif isinstance(function, np.ufunc) or function is where or hasattr(function, "pull"):
        given = [*map(operand, arguments)]
    else:
        whole = not any(map(_holds, arguments))
        given = [_fixed_option(x) if fixed(x) and not whole else operand(x) for x in arguments]
    formula = Formula(function, given, {name: _fixed_option(x) for name, x in options.items()})
    if all(isinstance(each, Coefficient) for each in formula.operands):
        return Coefficient(formula, formula.selectors)
    return Varying(formula)


def _fixed_option(value: Any) -> Any:
    if _holds(value):
        raise GraphError(
            f"{value} cannot be an index or an option. To pick by a discrete variable, use "
            "fg.select; for anything else, fg.computed."
        )
    return value if callable(value) else copy.deepcopy(value)


def _holds(value: Any) -> bool:
    """Tell whether a value is an expression, or lists one at any depth."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Expression)
    return not {*map(type, value)} <= {float, int} and any(map(_holds, value))


def _constant(value: Expression) -> bool:
    return all(term.source.is_array for term in value.terms)


def _known(value: Expression) -> bool:
    """Tell whether an expression is made only of arrays and inputs."""
    return all(t.source.is_array or t.source.variable.kind == "input" for t in value.terms)


def _fixed(value: Expression) -> bool:
    return isinstance(value, Coefficient) and not value.parameters


def _plain(value: Any) -> bool:
    """Tell whether an expression is a sum, or an array in which nothing is computed."""
    if isinstance(value, Coefficient):
        return not (value.is_computed and value.parameters)
    return not value.is_array


def _rank(value: Any) -> int:
    try:
        return value.rank if value.is_array else 1
    except GraphError:  # `Graph.add` raises it again, and can name the factor
        return 0


def _fits(value: Affine) -> bool:
    """Tell whether the terms of a sum are of one size, or may be once their plates are known."""
    try:
        return any(atom.names for atom in value.atoms() if atom.is_array) or value.size != 0
    except GraphError:
        return False


def _whole(left: Expression, right: Expression) -> bool:
    """Tell whether an elementwise operation is better as a formula than as a sum of terms."""
    if not (_known(left) and _known(right)):
        return False
    if _constant(left) and _constant(right) and not (_plain(left) and _plain(right)):
        return True
    return _rank(left) > 1 or _rank(right) > 1


def _folded(value: Any) -> Any:
    """Return a sum of known terms as one array or input."""
    if not isinstance(value, Affine):
        return value

    def folded(term: Term) -> Any:
        found = term.source
        for kind, by in term.operations:
            if kind == "[]" and (found.is_array or found.variable.size > 1):
                found = applied(operator.getitem, found, list(by) if len(by) > 1 else by[0])
            elif kind == "[]":
                found = applied(np.array, [found] * len(by)) if len(by) > 1 else found
            elif kind == "right @":
                found = applied(np.matmul, applied(np.transpose, by), found)
            else:
                found = applied(np.multiply if kind == "*" else np.matmul, by, found)
        return found

    found = [*map(folded, value.terms)]
    while len(found) > 1:  # in pairs, so that a long sum is not deep
        pairs = zip(found[::2], found[1::2], strict=False)
        found = [*(applied(np.add, *pair) for pair in pairs), *found[len(found) // 2 * 2 :]]
    return found[0]


def _not_affine(what: str) -> MissingRuleError:
    return MissingRuleError(
        f"There is no rule for {what}: it is not affine. Variables can be added, and multiplied by "
        "an array, a fg.Parameter or fg.select of either. For anything else, use Nonlinear."
    )


def _product(kind: Literal["@", "*"], left: Expression, right: Expression) -> Affine:
    """Return a product as terms. One side must be known, and is applied to the other."""

    def claim(side: Any) -> tuple[Any, ...]:
        """Of two inputs, a scalar of the present step is the likelier to scale the other."""
        if _constant(side) or not _known(side):
            return _constant(side), False
        refs = [term.source for term in side.terms if not term.source.is_array]
        scalar = all(ref.variable.size == 1 for ref in refs)
        return False, True, kind == "*" and scalar, kind == "*" and not any(x.delay for x in refs)

    how: Any = kind
    if claim(right) > claim(left):
        left, right, how = right, left, "*" if kind == "*" else "right @"
    if not _known(left):
        affine(left), affine(right)
        raise _not_affine(f"the product of {left} and {right}")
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
    if isinstance(by, Affine) and how == "*" and scales and _constant(by):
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
    options = [_folded(each) if _constant(each) else each for each in options]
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
