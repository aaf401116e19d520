"""Costs: what a plan minimises, in expectation. Inference passes over all but their likelihood."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import Affine, affine, coefficient, select
from factorgraph.factor import Factor
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import Gaussian, gaussian
from factorgraph.messages.nonlinear.functions import Applied, argument_ports
from factorgraph.messages.quadratic import Quadratic, square, weighed
from factorgraph.nodes.normal import covariance, require_square
from factorgraph.variables import Ref, require_discrete


class Cost(Factor):
    """A term of the total cost that `factorgraph.plan` minimises. It takes one of three forms.

    ``Cost(x - goal, weight=W)``
        ``e' W e / 2`` for any affine expression e. W is a matrix of any rank, a diagonal or a
        scalar; it may be a `Parameter`, vary with time or be picked by `fg.select`.
    ``Cost([s, a], table)``
        ``table[s, a]``, for discrete variables.
    ``Cost([x, u], function=f)``
        ``weight * f(x, u)``, for a plain NumPy function of one value of each argument.

    It applies at the steps that its variables do, so ``Cost(x.last)`` is a terminal cost.

    A subclass defines ``value(**ports) -> (...)`` and ``expansion(**ports) -> Quadratic``, a convex
    model in the affine ports end to end. `quadratic` says that this model is the cost itself.
    """

    planning_only = True

    def __new__(cls, of: Any = None, weight: Any = None, *_: Any, **options: Any) -> "Cost":
        """Choose the form from the arguments."""
        if cls is not Cost:
            return super().__new__(cls)
        if options.get("function") is not None or callable(weight):
            return super().__new__(FunctionCost)
        first = of[0] if isinstance(of, list | tuple) and of else of
        discrete = isinstance(first, Ref) and first.variable.kind == "discrete"
        return super().__new__(TableCost if discrete else QuadraticCost)


class Weighted(Factor):
    """A factor of an `error` and its `weight`."""

    port_axes: ClassVar = {"weight": ("error", "error")}

    def __init__(self, of: Any, weight: Any = 1.0) -> None:
        if isinstance(of, list | tuple):
            raise GraphError(
                "A quadratic Cost takes one expression. For cross terms, add the variables "
                "through matrices, as in Cost(C @ x + D @ u); or pass function=."
            )
        super().__init__(error=affine(of), weight=coefficient(weight, "the weight of a Cost"))

    def check(self) -> None:
        """Require a weight that fits the expression."""
        self.size = self.ports["error"].size or 1
        require_square(self.ports["weight"].shape, self.size, "weight", "entries")

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require a symmetric, positive semidefinite weight."""
        return covariance(values, len(self.ports[port].shape), "weight")


class QuadraticCost(Weighted, Cost):
    """``error' weight error / 2``."""

    quadratic = True

    def value(self, error: Array, weight: Array) -> Array:
        """``error' weight error / 2``."""
        return self.expansion(error, weight).value

    def expansion(self, error: Array, weight: Array) -> Quadratic:
        """The cost about `error`."""
        weight = square(weight, len(self.ports["weight"].shape), self.size)
        gradient = np.matvec(weight, error)
        return Quadratic(0.5 * np.vecdot(error, gradient), gradient, weight)


class CostLikelihood(Weighted):
    """``exp(-e' weight e / 2)``: a quadratic `Cost` as evidence, for any schedule of inference.

    With it, and a Gaussian in place of the inputs' cost, a graph's posterior is the optimal path
    distribution. It acts as a reading of zero with standard noise, and so also takes
    ``log(2 pi) / 2`` off the log evidence for each entry of e.

    Parameters
    ----------
    of
        The error e: any affine expression.
    weight
        As for `Cost`: a matrix of any rank, a diagonal or a scalar. Divide it by any temperature.
    """

    child, linear = "zero", True

    def __init__(self, of: Any, weight: Any = 1.0) -> None:
        super().__init__(of, weight)
        self.ports["zero"] = affine(0.0)

    def forward(self, error: Gaussian | Array, weight: Array) -> Gaussian:
        """The error in units of the weight, plus standard noise."""
        return weighed(gaussian(error), square(weight, len(self.ports["weight"].shape), self.size))

    def log_density(self, zero: Array, error: Array, weight: Array) -> Array:
        """``-error' weight error / 2``, less the constant."""
        return condition(self.forward(error, weight) - zero).log_likelihood


class TableCost(Cost):
    """``table[a, b, ...]``. A reward is a negative cost."""

    quadratic = True

    def __init__(self, of: Any, weight: Any = None, *, table: Any = None) -> None:
        scope = [of] if isinstance(of, Ref) else list(of)
        for variable in scope:
            require_discrete(variable, "A Cost with a table")
        if (weight is None) == (table is None):
            raise GraphError(
                f"The Cost of {scope} needs one table, with an axis for each variable."
            )
        given = coefficient(weight if table is None else table, "the table of a Cost")
        super().__init__(table=select(given, *scope))

    def check(self) -> None:
        """Require one axis for each variable."""
        table = self.ports["table"]
        self.spread_over_entries(table, 0)
        if table.shape:
            shape = getattr(table, "values", table).shape
            raise GraphError(f"the table has shape {shape}. Give one axis for each variable.")

    def value(self, table: Array) -> Array:
        """The table's entry."""
        return table

    def expansion(self, table: Array) -> Quadratic:
        """The table's entry, as a function of no reals."""
        return Quadratic(table, np.zeros(0), np.zeros((0, 0)))


class FunctionCost(Cost):
    """``weight * function(*arguments)``. Discrete arguments arrive as the numbers of states."""

    runs_users_code = True

    def __init__(
        self, of: Any, weight: Any = 1.0, *, function: Callable[..., Any] | None = None
    ) -> None:
        function, weight = (weight, 1.0) if function is None else (function, weight)
        if not callable(function):
            raise GraphError(f"function= takes a function of {of}, not {function!r}.")
        self.function = function
        super().__init__(weight=coefficient(weight, "the weight of a Cost"), **argument_ports(of))

    def check(self) -> None:
        """Require a scalar weight."""
        if shape := self.ports["weight"].shape:
            raise GraphError(f"the weight of a function must be a scalar, not of shape {shape}.")

    def value(self, weight: Array, **arguments: Array) -> Array:
        """``weight * function(*arguments)``."""
        applied = self._applied(arguments)
        return weight * applied.value(applied.centre)[..., 0]

    def expansion(self, weight: Array, **arguments: Array) -> Quadratic:
        """The value and two derivatives, less any downward curvature."""
        applied = self._applied(arguments)
        if not applied.parts:
            return Quadratic(self.value(weight, **arguments), np.zeros(0), np.zeros((0, 0)))
        value, gradient, hessian = Quadratic(*applied.hessian(applied.centre)).scaled(weight)
        root = linalg.root(hessian)
        return Quadratic(value, gradient, root.mT @ root)

    def _applied(self, arguments: dict[str, Array]) -> Applied:
        reals = [name for name in arguments if isinstance(self.ports[name], Affine)]
        return Applied(self, 1, arguments, reals)
