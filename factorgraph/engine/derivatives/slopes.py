"""The partial derivatives of elementwise functions and of reductions.

A slope that is not finite counts as zero. So a branch that is not taken, a norm at zero and an
overflow that a later step absorbs all leave finite derivatives. At a tie, `maximum` and `minimum`
give half to each side, and `absolute` has slope zero.
"""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from factorgraph.engine.derivatives.traversal import OpaqueError, compact
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import TraceNode
from factorgraph.engine.tracing.traced import FUNCTIONS, Traced
from factorgraph.engine.tree import Array


def _share(a: Array, b: Array) -> Array:
    return np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0))


def _digamma(x: Array) -> Array:
    with trace.recorder().users_code():  # for negative arguments too
        trace.recorder().direct = False
        return FUNCTIONS["psi"](x)


def _angle(a: Array, b: Array) -> Array:
    return a / (a * a + b * b)


#: For each function, its slope in each argument, given its value and then its arguments. A slope
#: that is true or false selects, and None is zero.
SLOPES: dict[str, tuple[Callable[..., Array] | None, ...]] = {
    "add": (lambda y, a, b: 1.0, lambda y, a, b: 1.0),
    "subtract": (lambda y, a, b: 1.0, lambda y, a, b: -1.0),
    "negative": (lambda y, x: -1.0,),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1.0 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1.0, lambda y, a, b: -(a // b)),
    "float_power": (lambda y, a, b: b * np.float_power(a, b - 1.0), lambda y, a, b: y * np.log(a)),
    "where": (None, lambda y, test, a, b: test, lambda y, test, a, b: ~test),
    "maximum": (lambda y, a, b: _share(a, b), lambda y, a, b: _share(b, a)),
    "minimum": (lambda y, a, b: _share(b, a), lambda y, a, b: _share(a, b)),
    "absolute": (lambda y, x: np.where(x > 0.0, 1.0, np.where(x < 0.0, -1.0, 0.0)),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "cbrt": (lambda y, x: 1.0 / (3.0 * y * y),),
    "hypot": (lambda y, a, b: a / y, lambda y, a, b: b / y),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: np.exp(x),),
    "log": (lambda y, x: 1.0 / x,),
    "log1p": (lambda y, x: 1.0 / (1.0 + x),),
    "log2": (lambda y, x: 1.0 / (math.log(2) * x),),
    "log10": (lambda y, x: 1.0 / (math.log(10) * x),),
    "sin": (lambda y, x: np.cos(x),),
    "cos": (lambda y, x: -np.sin(x),),
    "tan": (lambda y, x: 1.0 + y * y,),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "tanh": (lambda y, x: (1.0 - y) * (1.0 + y),),
    "arcsin": (lambda y, x: 1.0 / np.sqrt((1.0 - x) * (1.0 + x)),),
    "arccos": (lambda y, x: -1.0 / np.sqrt((1.0 - x) * (1.0 + x)),),
    "arctan": (lambda y, x: 1.0 / (1.0 + x * x),),
    "arctan2": (lambda y, a, b: _angle(b, a), lambda y, a, b: -_angle(a, b)),
    "arcsinh": (lambda y, x: 1.0 / np.hypot(x, 1.0),),
    "arctanh": (lambda y, x: 1.0 / ((1.0 - x) * (1.0 + x)),),
    "erf": (lambda y, x: 2 / math.sqrt(math.pi) * np.exp(-x * x),),
    "erfc": (lambda y, x: -2 / math.sqrt(math.pi) * np.exp(-x * x),),
    "gammaln": (lambda y, x: _digamma(x),),
    **dict.fromkeys(("floor", "ceil", "rint", "cast"), (None,)),
    "floor_divide": (None, None),
}
SLOPES["rounded_product"] = SLOPES["multiply"]

#: Slopes whose size is bounded, whatever the arguments.
_BOUNDED = ("where", "maximum", "minimum", "absolute")


def slopes(
    node: TraceNode, moving: Collection[TraceNode], inputs: Collection[TraceNode]
) -> Iterator[tuple[TraceNode, Array]]:
    """Yield each `moving` array that a ``map`` or a ``reduce`` reads, with the slope in it.

    What lies behind the `inputs` is not looked at.
    """
    if node.op == "reduce":
        yield node.args[0], _of_reduction(node)
        return
    if node.attrs not in SLOPES:
        raise OpaqueError(node.attrs)
    name, root = node.attrs, node.args[0]
    squared = SLOPES[name] is SLOPES["multiply"] and root is node.args[1]
    if squared and root.op == "map" and root not in inputs:
        # The square of a norm is smooth at zero, where the norm is not.
        if root.attrs == "sqrt":
            yield root.args[0], 1.0
            return
        if root.attrs in ("absolute", "hypot"):
            yield from ((x, finite(2.0 * compact(x))) for x in root.args if x in moving)
            return
    if squared:
        yield root, finite(2.0 * compact(root))
        return
    values = [*map(compact, node.args)]
    for arg, rule in zip(node.args, SLOPES[name], strict=True):
        if rule is not None and arg in moving:
            slope = rule(Traced(node), *values)
            yield arg, slope if name in _BOUNDED else finite(slope)


def _of_reduction(node: TraceNode) -> Array:
    name, axes = node.attrs
    x: Array = Traced(node.args[0])
    if name == "add":
        return 1.0
    if name in ("maximum", "minimum"):
        ties = (x == Traced(node)).astype(float)
        return ties / np.maximum(ties.sum(axes, keepdims=True), 1.0)
    # The product of the others, with no division, since some may be zero.
    last = tuple(range(-len(axes), 0))
    moved = np.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: -len(axes)], 1, -1)
    others = np.where(np.eye(rows.shape[-1], dtype=bool), 1.0, rows).prod(-1)
    return finite(np.moveaxis(others.reshape(moved.shape), last, axes))


def finite(slope: Array) -> Array:
    """Return a slope with zeros where it is not finite. Constants are taken to be finite."""
    if not isinstance(slope, Traced) or trace.layout(slope.node)[0].op in ("constant", "given"):
        return slope
    return np.where(abs(slope) < np.inf, slope, 0.0)


def times(slope: Array, change: Array) -> Array:
    """Return the product of a slope and a change."""
    if isinstance(slope, float):
        return change if slope == 1.0 else slope * change
    return np.where(slope, change, 0.0) if slope.dtype == bool else slope * change
