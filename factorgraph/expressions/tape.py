"""A computation on one flat vector: its values, and gradients pulled back through it.

The vector starts with the free numbers. Constants and the result of each step follow. An array is
only a set of places in it, so indexing, stacking and broadcasting take no step at all.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.cases import over_cases
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER
from factorgraph.engine.tree import Array
from factorgraph.engine.user_code.auditing import Function
from factorgraph.engine.user_code.pinning import Session
from factorgraph.errors import GraphError

#: Given a user's function, returns it as it was when the graph's template was made.
Current = Callable[[Any], Any]


def unchanged(function: Any) -> Any:
    """Return a function as it is now."""
    return function


class Casewise:
    """A function of whole arrays, applied to each case along their leading axes.

    Parameters
    ----------
    function
        The user's, or NumPy's.
    bind
        Takes that function and the arrays of one case, and calls it with any fixed arguments too.
    ranks
        How many axes one case of each array has.
    key
        Equal for calls that compute the same.
    """

    def __init__(
        self, function: Any, bind: Callable[..., Any], ranks: Sequence[int], key: Hashable
    ) -> None:
        self.function, self.bind, self.ranks, self.key = function, bind, ranks, key
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.shape: tuple[int, ...] | None = None
        self._recordings: dict[Hashable, Any] = {}

    def __call__(self, *arrays: Array, current: Current = unchanged, owner: Any = None) -> Array:
        """Return the values. With an `owner`, it is an error if one is not finite."""
        one = self._one(current, owner)
        sound = None if owner is None else lambda found: np.isfinite(found).all()
        return over_cases(lambda case: one([*case.values()], None, sound), self._cases(arrays))

    def pull(self, weights: Array, *arrays: Array, current: Current) -> Sequence[Array]:
        """Return the gradient of ``sum(weights * values)`` by each array, for every case."""
        from factorgraph.engine import derivatives

        one = self._one(current, None)
        pulled = derivatives.vjp(lambda case: one(case), self._recordings)

        def case_by_case(case: dict[str, Array]) -> Sequence[Array]:
            own = case.pop("weights")
            return pulled([*case.values()], own)[1]

        cases = {**self._cases(arrays), "weights": (weights, len(self.shape or ()))}
        return over_cases(case_by_case, cases)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recordings": {}}

    def _cases(self, arrays: Sequence[Array]) -> dict[str, tuple[Array, int]]:
        return {str(i): pair for i, pair in enumerate(zip(arrays, self.ranks, strict=True))}

    def _one(self, current: Current, owner: Any) -> Function:
        def plain(*arrays: Array) -> Array:
            if RECORDER.get() is not None:
                return lift(self.bind(current(self.function), *arrays)).astype(float)
            try:
                found = self.bind(current(self.function), *arrays)
                if found is None or np.iscomplexobj(found):
                    raise TypeError(f"it returns {found}, where real numbers are needed")
                found = np.array(found, float)
            except (ArithmeticError, IndexError, TypeError, ValueError) as error:
                given = ", ".join(map(str, arrays))
                raise GraphError(f"{self.__name__} fails on ({given}): {error}") from error
            if self.shape is None:
                self.shape = found.shape
            if found.shape != self.shape:
                raise GraphError(f"{self.__name__} returns {self.shape}, and then {found.shape}.")
            return found

        return Function(plain, f"function {self.__name__}", owner)


class TapeStep(NamedTuple):
    """``vector[out] = function(*(vector[at] for at in arguments))``.

    The function takes leading axes. It is a `Casewise`, a ufunc, `where`, or has its own ``pull``.
    `moving` tells which of the arguments are not constant.
    """

    function: Any
    arguments: tuple[np.ndarray, ...]
    out: slice
    shape: tuple[int, ...]
    moving: tuple[bool, ...]


class Tape:
    """The steps that extend a vector of free numbers.

    Attributes
    ----------
    values
        The whole vector, at the free numbers that it was made with.
    fixed
        Which of its entries are constants.
    """

    def __init__(self, free: np.ndarray, current: Current = unchanged) -> None:
        self.free, self.current, self.steps = len(free), current, list[TapeStep]()
        self.values, self.fixed = np.append(free, 0.0), np.arange(len(free) + 1) == len(free)

    @property
    def size(self) -> int:
        """The length of the whole vector."""
        return len(self.values)

    @property
    def zero(self) -> int:
        """A place that holds zero."""
        return self.free

    @property
    def key(self) -> Hashable:
        """Equal for tapes that compute the same."""
        steps = tuple(
            (getattr(function, "key", function), *((at.shape, at.tobytes()) for at in arguments))
            for function, arguments, *_ in self.steps
        )
        return steps, self.fixed.tobytes(), self.values[self.fixed].tobytes()

    def constant(self, array: np.ndarray, fixed: bool = True) -> np.ndarray:
        """Append an array, and return its places."""
        places = np.arange(self.size, self.size + array.size).reshape(array.shape)
        self.values = np.concatenate([self.values, array.ravel()])
        self.fixed = np.concatenate([self.fixed, np.full(array.size, fixed)])
        return places

    @np.errstate(all="ignore")
    def step(self, function: Any, *arguments: np.ndarray) -> np.ndarray:
        """Append a function of the arrays at some places, and return the places of its result."""
        found = np.asarray(self._call(function, [self.values[at] for at in arguments]), float)
        moving = tuple(bool(np.count_nonzero(self.fixed[at]) < at.size) for at in arguments)
        if not (any(moving) or isinstance(function, Casewise)):
            return self.constant(found)
        out = slice(self.size, self.size + found.size)
        self.steps.append(TapeStep(function, arguments, out, found.shape, moving))
        return self.constant(found, fixed=False)

    @np.errstate(all="ignore")
    def forward(self, free: np.ndarray, current: Current | None = None) -> np.ndarray:
        """Return the whole vector at other free numbers, or one for each row of them."""
        lead = free.shape[:-1]
        vector = np.empty(lead + self.values.shape)
        vector[...] = self.values
        vector[..., : self.free] = free
        for function, arguments, out, _, _ in self.steps:
            found = self._call(function, [vector.take(at, -1) for at in arguments], current)
            vector[..., out] = found.reshape(*lead, -1)
        return vector

    def spread(self, free: Array, current: Current, owner: Any) -> Array:
        """As `forward`, without writing in place, so that it can be traced."""
        vector = free
        for function, arguments, out, shape, _ in self.steps:
            vector = linalg.join([vector, self.values[vector.shape[-1] : out.start]], -1)
            options = {"current": current, "owner": owner} if isinstance(function, Casewise) else {}
            found = 1.0 * function(*(vector[..., at] for at in arguments), **options)
            lead = found.shape[: found.ndim - len(shape)]
            vector = linalg.join([vector, np.reshape(found, (*lead, math.prod(shape)))], -1)
        return linalg.join([vector, self.values[vector.shape[-1] :]], -1)

    @np.errstate(all="ignore")
    def backward(self, vector: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the gradient by the free numbers, given one by each entry of the whole vector."""
        total = np.array(gradient, float)
        for step in reversed(self.steps):
            weights = total[step.out].reshape(step.shape)
            if np.count_nonzero(weights):
                parts = self._pull(step, weights, vector)
                for at, part, moving in zip(step.arguments, parts, step.moving, strict=True):
                    if moving and part is not None:
                        shape = np.shape(part)
                        np.add.at(
                            total, at if at.shape == shape else np.broadcast_to(at, shape), part
                        )
        return total[: self.free]

    def _call(self, function: Any, arrays: list[Array], current: Current | None = None) -> Array:
        if not isinstance(function, Casewise):
            return function(*arrays)
        with Session.current():
            return function(*arrays, current=current or self.current)

    def _pull(self, step: TapeStep, weights: np.ndarray, vector: np.ndarray) -> Sequence[Array]:
        """Return the gradient by each argument of a step. That by a constant may be None."""
        function, arrays = step.function, [vector[at] for at in step.arguments]
        if function is np.matmul:
            return weights @ arrays[1].mT, arrays[0].mT @ weights
        if isinstance(function, Casewise):
            return function.pull(weights, *arrays, current=self.current)
        value = vector[step.out].reshape(step.shape)
        if hasattr(function, "pull"):
            return function.pull(weights, value, *arrays)
        return _elementwise_pull(function)(weights, value, arrays, step.moving)


def where(test: Array, one: Array, other: Array) -> Array:
    """``np.where``, for a test that is held as a number."""
    return np.where(test != 0, one, other)


@functools.cache
def _elementwise_pull(function: Any) -> Callable[..., Any]:
    """Return what takes weights, a value and its arguments to the gradient by each argument."""
    from factorgraph.engine import derivatives
    from factorgraph.engine.derivatives.slopes import SLOPES

    name = "float_power" if function is np.power else function.__name__
    if name not in SLOPES or getattr(np, function.__name__, None) is not function:
        pulled = derivatives.vjp(lambda arrays: 1.0 * function(*arrays))
        return lambda weights, _, arrays, moving: pulled(arrays, weights)[1]

    def pull(weights: Array, value: Array, arrays: list[Array], moving: Sequence[bool]) -> Any:
        slopes = zip(SLOPES[name], moving, strict=True)
        parts = (weights * slope(value, *arrays) if slope and it else None for slope, it in slopes)
        return [x if x is None else np.where(np.isfinite(x), x, 0.0) for x in parts]

    return pull
