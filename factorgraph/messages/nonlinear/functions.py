"""A user's plain NumPy function inside a rule: its values at many points, and its derivatives."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from factorgraph.engine import derivatives, linalg
from factorgraph.engine.cases import over_cases
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import Function
from factorgraph.engine.user_code.callbacks import Bare
from factorgraph.errors import GraphError
from factorgraph.expressions import Affine, Coefficient, argument
from factorgraph.messages.gaussian import Gaussian, end_to_end
from factorgraph.variables import Ref

_RECORDINGS: WeakKeyDictionary[Any, dict[Any, derivatives.Recordings]] = WeakKeyDictionary()


def recordings(factor: Any, key: Hashable) -> derivatives.Recordings:
    """Return where to keep a derivative of a factor's code, for as long as that code is fixed."""
    if factor._pin is None and factor.runs_users_code:
        return {}
    kept = _RECORDINGS.setdefault(factor._pin or factor, {})
    return kept.setdefault((factor._pin_index, type(factor), key), {})


def argument_ports(arguments: Any) -> dict[str, Ref | Affine | Coefficient]:
    """Return a port for each argument of a function: discrete, an array, or else affine."""
    every = arguments if isinstance(arguments, list | tuple) else [arguments]
    return {f"arg{i}": argument(given) for i, given in enumerate(every)}


def port_rank(port: Ref | Affine | Coefficient) -> int:
    """Return how many axes one value of a port has."""
    return int(isinstance(port, Affine)) if isinstance(port, Ref | Affine) else len(port.shape)


class Applied:
    """A function of single points, as a function of some of its real arguments end to end.

    Parameters
    ----------
    factor
        Its `function` takes one value for each port and returns `size` numbers.
    values
        The arguments, as the factor's rule is given them.
    moving
        The names of the arguments that vary. The others stay at their `values`.
    """

    def __init__(
        self, factor: Any, size: int, values: Mapping[str, Any], moving: Sequence[str] = ()
    ) -> None:
        self.size, ports = size, factor.ports
        bare = Bare(lambda: factor.as_called().function, size)
        plain = functools.partial(_checked, factor, size)
        self._function = Function(plain, "function", factor, bare)
        self.values = {name: values[name] for name in ports if name in values}
        self.parts = linalg.spans({name: _mean(values[name]).shape[-1] for name in moving})
        self._fixed = {
            k: (x, port_rank(ports[k])) for k, x in self.values.items() if k not in moving
        }
        self._recordings = recordings(factor, tuple((k, at.stop) for k, at in self.parts.items()))

    @property
    def centre(self) -> Array:
        """The moving arguments' own values, or means, end to end: (..., n)."""
        return end_to_end([_mean(self.values[name]) for name in self.parts])

    def __call__(self, at: Array) -> Array:
        """Return the values (..., size, count) at some points (..., n, count)."""
        fixed = {name: np.expand_dims(x, -1 - rank) for name, (x, rank) in self._fixed.items()}
        return self._over(self._at, [at.mT], fixed).mT

    def value(self, at: Array) -> Array:
        """Return the value (..., size) at one point (..., n)."""
        return self._over(self._at, [at])

    def jacobian(
        self, at: Array, spread: Array, gap: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Return the value and the Jacobian (..., size, n) at one point (..., n).

        `spread` (..., n) and `gap` serve a function that is differenced; see `differences`. With
        None for `spread` the point is one of a search, and a kink there is seen from both sides.
        """
        exact = derivatives.jacobian(self._at, self._recordings, two_sided=spread is None)
        spread = np.zeros(at.shape[-1]) if spread is None else spread
        return self._over(
            lambda x, spread, fixed: exact(x, fixed, spread=spread, gap=gap), [at, spread]
        )

    def hessian(self, at: Array, weights: Array = None) -> tuple[Array, Array, Array]:
        """Return a single value (...), its gradient and its Hessian at one point (..., n).

        With `weights` (..., size), that value is the weighted sum of the function's.
        """

        def single(point: Array, *rest: Any) -> Array:
            values = self._at(point, rest[-1])
            return values[0] if weights is None else (rest[0] * values).sum()

        rule = derivatives.hessian(single, self._recordings, two_sided=True)
        return self._over(rule, [at] if weights is None else [at, weights])

    def _at(self, point: Array, fixed: Mapping[str, Array]) -> Array:
        """Return the value at one point. It is an error if that is not finite."""
        arguments = [point[self.parts[k]] if k in self.parts else fixed[k] for k in self.values]
        return self._function(arguments, None, lambda y: np.isfinite(y).all())

    def _over(self, rule: Callable[..., Tree], vectors: list[Array], fixed: Tree = None) -> Tree:
        """Return ``rule(*vectors, fixed arguments)`` for each case along the leading axes."""
        arrays = {str(i): (x, 1) for i, x in enumerate(vectors)}
        arrays |= {k: (fixed[k] if fixed else x, rank) for k, (x, rank) in self._fixed.items()}
        if RECORDER.get() is not None:
            arrays = {name: (lift(x), rank) for name, (x, rank) in arrays.items()}
        return over_cases(
            lambda case: rule(*(case.pop(str(i)) for i in range(len(vectors))), case), arrays
        )


def _checked(factor: Any, size: int, *arguments: Array) -> Array:
    """Return the value (size,) of a factor's function at one point."""
    function = factor.as_called().function
    if RECORDER.get() is not None:
        return lift(function(*arguments)).astype(float).reshape(size)
    name = getattr(function, "__name__", function)
    try:
        values = np.array(function(*arguments), float)  # a copy, since it may reuse its array
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise GraphError(
            f"In {factor}: the function {name} fails on ({', '.join(map(str, arguments))}): "
            f"{error}. It is given one value of each argument; a real one is a vector, even of one "
            "component."
        ) from error
    if values.size != size:
        raise GraphError(
            f"In {factor}: the function {name} returns shape {values.shape} for one point, where "
            f"{size} number(s) are needed."
        )
    return values.reshape(size)


def _mean(value: Any) -> Array:
    return value.mean if isinstance(value, Gaussian) else value
