"""Exact derivatives of array functions, in a rule or on plain arrays.

Each of `jacobian`, `gradient`, `vjp` and `hessian` turns a function into one that also returns its
derivative in the first argument. While a rule is traced, that is recorded with the rest. On plain
arrays it is recorded once for each form of the arguments, and run in NumPy. A function that cannot
be recorded is differenced. `slopes` says what is taken where there is no derivative.

>>> value, slope = jacobian(lambda x, k: k * np.sin(x))(np.zeros(2), 3.0)
>>> slope
array([[3., 0.],
       [0., 3.]])
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond, each
from factorgraph.engine.derivatives import differences, forward, kinks, reverse, traversal
from factorgraph.engine.derivatives.evaluation import Recorded
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import excused, guarded
from factorgraph.engine.user_code.pinning import Session

#: The recordings of one function, by the form of its arguments; None where there can be none.
Recordings = dict[Hashable, Recorded | None]
#: A recording is believed while its value is within this share of the plain function's.
AGREEMENT = 1e-8
#: The most recordings that are kept of one function.
MOST_KEPT = 32


def jacobian(
    function: Callable[..., Array], kept: Recordings | None = None, two_sided: bool = False
) -> Callable[..., Any]:
    """Return the function ``(x, *others) -> (value, Jacobian)``, by forward mode.

    Parameters
    ----------
    function
        Takes a real array x and any other trees of arrays, and returns one array. The Jacobian has
        the axes of that, and then those of x. Whatever else it reads must not change while its
        recordings are in use.
    kept
        Where to keep the recordings, if they are to outlive the function that is returned.
    two_sided
        Whether, exactly at a kink or a jump, to take the mean of the derivatives just either side.
        A search that starts there then sees what a move would do, however the kink is written.
        Across a jump the slope is a steep difference quotient.

    Notes
    -----
    The keywords `spread` and `gap` of a call go to `differences.jacobian`, if it comes to that.
    """
    return _Derivative(function, _jacobian, _differenced_jacobian, kept, two_sided)


def vjp(function: Callable[..., Tree], kept: Recordings | None = None) -> Callable[..., Any]:
    """Return the function ``(x, *others, weights) -> (value, gradient)``, by reverse mode.

    The gradient is that of ``sum(weights * value)``, and has the form of x. Both x and the value
    may be trees of real arrays. See `jacobian` for the rest.
    """
    function = guarded(function, "function")
    return _Derivative(lambda *args: function(*args[:-1]), _vjp, _differenced_vjp, kept)


def gradient(function: Callable[..., Array], kept: Recordings | None = None) -> Callable[..., Any]:
    """Return ``(x, *others) -> (value, gradient)`` for a function of one value; see `vjp`."""
    weighted = vjp(function, kept)
    return lambda *args: weighted(*args, 1.0)


def hessian(
    function: Callable[..., Array], kept: Recordings | None = None, two_sided: bool = False
) -> Callable[..., Any]:
    """Return ``(x, *others) -> (value, gradient, Hessian)`` for a function of one value.

    x is one array, and the Hessian has its axes twice. See `jacobian` for the rest.
    """
    return _Derivative(function, _hessian, _differenced_hessian, kept, two_sided)


class _Derivative:
    """A function with two ways to its value and derivatives: `exact`, or else `differenced`."""

    def __init__(
        self,
        function: Callable[..., Tree],
        exact: Callable[..., tuple[Tree, ...]],
        differenced: Callable[..., tuple[Tree, ...]],
        kept: Recordings | None,
        two_sided: bool = False,
    ) -> None:
        self.function = guarded(function, "function")
        self.exact = functools.partial(_two_sided, exact) if two_sided else exact
        self.differenced, self.kind = differenced, (exact, two_sided)
        self.kept = {} if kept is None else kept

    def __call__(self, x: Tree, *others: Tree, **options: Any) -> tuple[Tree, ...]:
        if RECORDER.get() is not None:
            with _own_code():
                x = tree.apply(lambda leaf: lift(leaf).astype(float), x)
                with contextlib.suppress(traversal.OpaqueError):
                    return self.exact(self.function, x, *others)
                return self.differenced(
                    self.function, self.function(x, *others), x, *others, **options
                )
        args = (tree.apply(_real, x), *others)
        with Session.current(), np.errstate(all="ignore"):
            value = self.function(*args)
            value = _real(value) if self.exact is not _vjp else tree.apply(_real, value)
            found = self._recorded(args, value)
            return found or self.differenced(self.function, value, *args, **options)

    def _recorded(self, args: tuple[Tree, ...], value: Tree) -> tuple[Tree, ...] | None:
        """Return what a recording gives, if there is one that bears out the plain `value`."""
        leaves = list(tree.named(args))
        arrays = [np.asarray(leaf) for _, leaf in leaves if _varies(leaf)]
        arrays = [array.astype(tree.kind(array.dtype), copy=False) for array in arrays]
        fixed = tuple((path, None if _varies(leaf) else repr(leaf)) for path, leaf in leaves)
        key = (self.kind, fixed, *((array.shape, array.dtype) for array in arrays))
        recorded = self.kept.get(key, ...)
        for attempt in range(recorded is ..., 2):
            if attempt:
                recorded = self._record(args, arrays)
            if not isinstance(recorded, Recorded):
                break
            found = recorded(*arrays)
            if _agree(value, found[0], arrays):
                self._keep(key, recorded)
                return value, *found[1:]
        self._keep(key, None)
        return None

    def _record(self, args: tuple[Tree, ...], arrays: list[np.ndarray]) -> Recorded | None:
        def traced(*inputs: Traced) -> Tree:
            supply = iter(inputs)
            given = tree.apply(lambda leaf: next(supply) if _varies(leaf) else leaf, args)
            with _own_code():
                return self.exact(self.function, *given)

        try:
            return Recorded(traced, arrays)
        except Exception:
            return None  # the plain call went well, so it is the stand-ins that were refused

    def _keep(self, key: Hashable, recorded: Recorded | None) -> None:
        if key not in self.kept and len(self.kept) >= MOST_KEPT:
            self.kept.clear()
        self.kept[key] = recorded


@contextlib.contextmanager
def _own_code() -> Iterator[None]:
    """Record as for the toolkit's own rules, even where a user's function is the caller."""
    current = trace.recorder()
    before = current.strict, current.direct, current.differentiating
    current.strict, current.direct, current.differentiating = False, False, True
    try:
        yield
    finally:
        current.strict, current.direct, current.differentiating = before


def _real(array: Any) -> Array:
    return np.asarray(array, float)[()] if RECORDER.get() is None else lift(array).astype(float)


def _varies(leaf: Any) -> bool:
    """Tell whether an argument is data. A Python integer may be a count, and is held fixed."""
    numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fiub"
    return numeric or isinstance(leaf, float)


def _agree(plain: Tree, recorded: Tree, arrays: list[np.ndarray]) -> bool:
    for a, b in zip(tree.leaves(plain), tree.leaves(recorded), strict=True):
        if not (a == b).all():
            own, *given = (np.max(np.abs(x), initial=0, where=np.isfinite(x)) for x in (a, *arrays))
            slack = AGREEMENT * own + 1e-13 * max(given)
            if not np.allclose(a, b, 0.0, slack, equal_nan=True):
                return False
    return True


def _identity(shape: tuple[int, ...]) -> np.ndarray:
    return np.eye(math.prod(shape)).reshape(*shape, math.prod(shape))


def _jacobian(function: Callable[..., Array], x: Array, *others: Tree) -> tuple[Array, Array]:
    point = traversal.fresh(x)
    value = _real(function(Traced(point), *others))
    (slope,) = forward.tangents({point: _identity(x.shape)}, [value.node], x.size)
    return value, lift(slope).reshape(value.shape + x.shape)


def _vjp(function: Callable[..., Tree], x: Tree, *others: Tree) -> tuple[Tree, Tree]:
    points = [traversal.fresh(leaf) for leaf in tree.leaves(x)]
    value = tree.apply(_real, function(tree.rebuild(x, map(Traced, points)), *others))
    seeds = zip(map(node_of, tree.leaves(value)), tree.leaves(others[-1], value), strict=True)
    return value, tree.rebuild(x, map(lift, reverse.cotangents(points, seeds)))


def _hessian(function: Callable[..., Array], x: Array, *others: Tree) -> tuple[Array, ...]:
    point = traversal.fresh(x)
    value = _real(function(Traced(point), *others))
    slope = lift(reverse.cotangents([point], [(value.node, 1.0)])[0])
    (bend,) = forward.tangents({point: _identity(x.shape)}, [slope.node], x.size)
    return value, slope, lift(bend).reshape(x.shape * 2)


def _two_sided(
    exact: Callable[..., tuple[Array, ...]], function: Callable[..., Array], x: Array, *others: Tree
) -> tuple[Array, ...]:
    def watched(point: Traced, *rest: Tree) -> Array:
        value = _real(function(point, *rest))
        flags.append(kinks.on_kink([point.node], [value.node]))
        return value

    def beside() -> list[Array]:
        # No two components move alike, so that a tie between them is broken too.
        uneven = 1 / np.sqrt(1 + np.arange(x.size) / x.size).reshape(x.shape)
        step = differences.STEP * uneven * np.where(x == 0, 1.0, abs(x))
        with excused(np.True_):
            sides = each(2, lambda i: exact(function, x + (2 * i - 1) * step, *others)[1:])
            found = [side.mean(0) for side in sides]
            return [over_jumps(found[0], step)] if exact is _jacobian else found

    def over_jumps(slope: Array, step: Array) -> Array:
        # No derivative sees a jump, so a difference stands in wherever it is far the greater.
        def rise(i: Array) -> Array:
            along = np.where(np.arange(x.size).reshape(x.shape) == i, step, 0.0)
            ends = each(2, lambda k: _real(function(x + (2 * k - 1) * along, *others)))
            return ends[1] - ends[0]

        rises = np.moveaxis(each(x.size, rise), 0, -1).reshape(slope.shape)
        least = 1e-8 * abs(value).reshape(value.shape + (1,) * x.ndim)
        jumps = (abs(rises) > 1e3 * abs(slope * step) + least) & np.isfinite(rises)
        return np.where(jumps, rises / (2 * step), slope)

    flags: list[Array] = []
    value, *found = exact(watched, x, *others)
    return value, *cond(np.logical_not(flags[0]), lambda: found, beside)


def _flat(values: Tree) -> Array:
    return np.concatenate([_real(leaf).reshape(-1) for leaf in tree.leaves(values)])


def _shaped(vector: Array, like: Tree) -> Tree:
    leaves = tree.leaves(like)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = (
        vector[end - x.size : end].reshape(x.shape)[()] for x, end in zip(leaves, ends, strict=True)
    )
    return tree.rebuild(like, parts)


def _of_vector(function: Callable[..., Tree], x: Tree, others: Tree, vector: Array) -> Array:
    return _flat(function(_shaped(vector, x), *others))


def _differenced_jacobian(
    function: Callable[..., Array], value: Array, x: Array, *others: Tree, **options: Any
) -> tuple[Array, Array]:
    flat = functools.partial(_of_vector, function, x, others)
    value, (slope, _) = _real(value), differences.jacobian(flat, _flat(x), **options)
    return value, slope.reshape(value.shape + x.shape)


def _differenced_vjp(
    function: Callable[..., Tree], value: Tree, x: Tree, *others: Tree
) -> tuple[Tree, Tree]:
    slope, _ = differences.jacobian(functools.partial(_of_vector, function, x, others), _flat(x))
    weights = tree.apply(lambda y, weight: np.broadcast_to(weight, np.shape(y)), value, others[-1])
    return value, _shaped(_flat(weights) @ slope, x)


def _differenced_hessian(
    function: Callable[..., Array], value: Array, x: Array, *others: Tree
) -> tuple[Array, ...]:
    flat, at = functools.partial(_of_vector, function, x, others), _flat(x)
    slope, steps = differences.jacobian(flat, at)
    bend = differences.hessian(flat, at, steps[0])
    return _real(value), slope.reshape(x.shape), bend.reshape(x.shape * 2)
