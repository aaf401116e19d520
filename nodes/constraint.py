"""Constraints: bounds that a plan must keep. Inference passes over them."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError, MissingRuleError
from factorgraph.expressions import Affine, Coefficient, affine, coefficient
from factorgraph.expressions.base import Expression
from factorgraph.factor import Factor
from factorgraph.messages.barrier import NO_BOUND
from factorgraph.messages.gaussian import Gaussian, gaussian, stack
from factorgraph.messages.nonlinear.functions import Applied, argument_ports
from factorgraph.messages.quadratic import Quadratic
from factorgraph.variables import Ref


class Constraint(Factor):
    """``lower <= quantity <= upper``, entry by entry, in every plan that `factorgraph.plan` makes.

    It applies at the steps that its variables do, so ``Constraint(x.last, ...)`` is terminal.

    Parameters
    ----------
    of
        An affine expression, such as ``x["level"]`` or ``u - u.prev``; or the arguments of
        `function`.
    lower, upper
        A number, or one for each entry. Either may be a `Parameter`, vary with time, be picked by
        `fg.select` or be an input that has data. Infinity is no bound, and equal bounds fix the
        quantity.
    function
        A plain NumPy function of one value of each argument, which returns a number or a vector.
    probability
        The chance with which each bound must hold at each step, under the spread that the closed
        loop is predicted to have. Without it the bounds are on the mean.

    Examples
    --------
    >>> import factorgraph as fg
    >>> from factorgraph.nodes import Cost, Normal
    >>> g = fg.Graph()
    >>> x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    >>> _ = g.add(Normal(x, x.prev + u.prev, cov=0.0), Cost(x - 5.0), Constraint(x, upper=2.0))
    >>> fg.plan(g, u, horizon=2, start=0.5, compiled=False).action.round(6)
    array([1.5])
    """

    planning_only = bounding = True

    def __new__(cls, *_: Any, **options: Any) -> "Constraint":
        """Choose the form from the arguments."""
        if cls is not Constraint:
            return super().__new__(cls)
        plain = options.get("function") is None
        return super().__new__(AffineConstraint if plain else FunctionConstraint)

    def __init__(
        self,
        of: Any,
        lower: Any = None,
        upper: Any = None,
        *,
        function: Callable[..., Any] | None = None,
        probability: float | None = None,
    ) -> None:
        if lower is None and upper is None:
            raise GraphError(f"The Constraint on {of} needs lower=, upper= or both.")
        if probability is not None:
            if not (isinstance(probability, numbers.Real) and 0.5 <= float(probability) < 1):
                raise GraphError(
                    f"probability= must be at least 0.5 and below 1, not {probability!r}. Leave it "
                    "out to bound the mean."
                )
            self.probability = float(probability)
        if function is not None:
            if not callable(function):
                raise GraphError(f"function= takes a function of {of}, not {function!r}.")
            self.function, ports = function, argument_ports(of)
        elif isinstance(of, list | tuple):
            raise GraphError("A Constraint takes one expression, or a list with function=.")
        else:
            ports = {"quantity": affine(of)}
        super().__init__(**ports, lower=_bound(lower, -1, of), upper=_bound(upper, 1, of))

    def check(self) -> None:
        """Require bounds that fit the quantity, and that leave room for it."""
        bounds = self.ports["lower"], self.ports["upper"]
        self.size = self._size(max(max(each.shape, default=1) for each in bounds))
        for each in bounds:
            if each.shape not in ((), (1,), (self.size,)):
                raise GraphError(
                    f"a bound has shape {each.shape}. Give one number, or {self.size}: one for "
                    "each entry."
                )
        if all(isinstance(x, Coefficient) and not (x.selectors or x.values.dims) for x in bounds):
            lower, upper = (each.values.array for each in bounds)
            if np.any((lower > upper) | (lower >= NO_BOUND) | (upper <= -NO_BOUND)):
                raise GraphError("nothing lies between its lower and its upper bound.")

    def _size(self, given: int) -> int:
        """Return the number of entries, where the bounds have `given` many."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "Constraint(" + super().__repr__().partition("(")[2]


class AffineConstraint(Constraint):
    """Bounds on an affine expression."""

    linear = True
    port_axes: ClassVar = {"lower": ("quantity",), "upper": ("quantity",)}

    def tangent(self, quantity: Gaussian | Array) -> Gaussian:
        """The expression itself."""
        return gaussian(quantity)

    def _size(self, given: int) -> int:
        return self.ports["quantity"].size or 1


class FunctionConstraint(Constraint):
    """Bounds on ``function(*arguments)``. Discrete arguments arrive as the numbers of states."""

    runs_users_code = True

    def tangent(self, **arguments: Any) -> Gaussian:
        """The function to first order about the arguments' means."""
        applied, x = self._applied(arguments)
        if not x.roots:
            return gaussian(applied.value(x.mean))
        value, slope = applied.jacobian(x.mean, None, lambda gaps: gaps)
        return (x - x.mean).times(slope) + value

    def expansion(self, prices: Array, **arguments: Any) -> Quadratic:
        """The upward curvature of ``prices @ function``, in the unknown arguments end to end."""
        applied, x = self._applied(arguments)
        root = linalg.root(applied.hessian(x.mean, prices)[2])
        return Quadratic(np.zeros(()), np.zeros(x.size), root.mT @ root)

    def _applied(self, arguments: dict[str, Any]) -> tuple[Applied, Gaussian]:
        moving = {name: x for name, x in arguments.items() if isinstance(x, Gaussian)}
        return Applied(self, self.size, arguments, list(moving)), stack(list(moving.values()))

    def _size(self, given: int) -> int:
        """Call the function once to see. If it fails there, the bounds must tell."""
        ports = [port for name, port in self.ports.items() if name not in ("lower", "upper")]
        try:
            with np.errstate(all="ignore"):
                return int(np.size(self.function(*map(_example, ports))))
        except Exception:  # a fault that is not just this point's shows when it is planned with
            return given


def _example(port: Any) -> Any:
    if isinstance(port, Affine):
        return np.linspace(0.4, 0.6, port.size or 1)
    return 0 if isinstance(port, Ref) else np.full(port.shape, 0.5)[()]


def _bound(given: Any, side: int, of: Any) -> Any:
    """Return a bound as a coefficient, in which a vast number stands for infinity."""

    def finite(part: Any) -> Any:
        if isinstance(part, Expression):
            return part
        if isinstance(part, list | tuple):
            return type(part)(map(finite, part))
        if isinstance(part, numbers.Real) or np.asarray(part).dtype == float:
            return np.maximum(np.minimum(part, NO_BOUND), -NO_BOUND)
        return part

    if type(given) is Coefficient:
        given = given.like(given.joined([*map(finite, given.parts)]))
    try:
        return coefficient(side * NO_BOUND if given is None else finite(given), "a bound")
    except MissingRuleError:
        raise GraphError(
            f"A bound must be known in advance, and {given} is not. Bound the difference, as in "
            f"Constraint({of} - {given}, ...)."
        ) from None
