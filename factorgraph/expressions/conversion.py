"""Turning what a user writes into a port: a coefficient, a formula or an affine sum."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.coefficients import private
from factorgraph.errors import GraphError, MissingRuleError
from factorgraph.expressions.arrays import Coefficient, Parameter
from factorgraph.expressions.base import Affine, Expression, Term
from factorgraph.expressions.formulas import Formula
from factorgraph.expressions.operations import JOINING, MOVING, is_named
from factorgraph.expressions.tape import where
from factorgraph.expressions.varying import Varying
from factorgraph.indexes.matching import is_a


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
    if not is_known(found):
        raise MissingRuleError(
            f"There is no rule for {found} as {what}. That takes an array, a fg.Parameter, "
            "fg.select of either by discrete variables, or arithmetic on those and on inputs. For "
            "an unknown variance, use NormalPrecision with a Gamma or Wishart prior."
        )
    found = folded(found)
    return found if found.is_array else applied(np.positive, found)


def argument(value: Any) -> Any:
    """Return the port for an argument of a function: discrete, an array, or else affine."""
    found = expression(value)
    if found.is_array or (is_constant(found) and not any(map(rank_of, found.operands()))):
        return folded(found)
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


def applied(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Return a function of known numbers, as a `Varying` if it reads inputs."""

    def operand(value: Any) -> Any:
        found = expression(value)
        if not is_known(found):
            affine(found)
            name = getattr(function, "__name__", "a function")
            raise not_affine(f"{'a power' if function is np.power else name} of {found}")
        if type(found) is Coefficient:  # the user may change an array afterwards
            parts = [x if isinstance(x, Parameter | Formula) else private(x) for x in found.parts]
            return found.like(found.joined(parts))
        return folded(found)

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


def is_constant(value: Expression) -> bool:
    """Tell whether an expression is made only of arrays."""
    return all(term.source.is_array for term in value.terms)


def is_known(value: Expression) -> bool:
    """Tell whether an expression is made only of arrays and inputs."""
    return all(t.source.is_array or t.source.variable.kind == "input" for t in value.terms)


def rank_of(value: Any) -> int:
    """Return the most axes that an array can have; one for a vector of terms."""
    try:
        return value.rank if value.is_array else 1
    except GraphError:  # `Graph.add` raises it again, and can name the factor
        return 0


def folded(value: Any) -> Any:
    """Return a sum of known terms as one array or input."""
    if not isinstance(value, Affine):
        return value

    def product(term: Term) -> Any:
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

    found = [*map(product, value.terms)]
    while len(found) > 1:  # in pairs, so that a long sum is not deep
        pairs = zip(found[::2], found[1::2], strict=False)
        found = [*(applied(np.add, *pair) for pair in pairs), *found[len(found) // 2 * 2 :]]
    return found[0]


def not_affine(what: str) -> MissingRuleError:
    """Return the error for something that is done to a variable."""
    return MissingRuleError(
        f"There is no rule for {what}: it is not affine. Variables can be added, and multiplied by "
        "an array, a fg.Parameter or fg.select of either. For anything else, use Nonlinear."
    )
