"""Stand-ins for the functions that act on each element alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions.registry import (
    doubt,
    implements,
    lift,
    real,
    strict,
    widest,
)
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import FUNCTIONS, Traced, node_of
from factorgraph.engine.tree import Array

ARITHMETIC = ("add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum")
DIVISIONS = ("floor_divide", "remainder")
REAL = (
    *("divide", "sqrt", "log", "rint", "float_power", "expm1", "log1p"),
    *("sin", "cos", "tan", "tanh", "sinh", "cosh", "arcsin", "arccos", "arctan", "arctan2"),
    *("arcsinh", "arctanh", "hypot", "cbrt", "erf", "erfc", "log2", "log10"),
)
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")


def _ufunc(name: str, least: type, result: type | None, *args: Any) -> Traced:
    nodes = [node_of(arg) for arg in args]
    common = bool if name in LOGIC else widest(nodes, least)
    if common is bool and name in ("add", "maximum", "multiply", "minimum"):
        name = "logical_or" if name in ("add", "maximum") else "logical_and"
    if common is bool and name == "absolute":
        return Traced(nodes[0])
    if name == "multiply" and common is float and strict():
        name = "rounded_product"
    nodes = [trace.cast(node, common) for node in nodes]
    return Traced(trace.elementwise(name, nodes, result or common))


def _bitwise(name: str, *args: Any) -> Traced:
    if widest([node_of(arg) for arg in args]) is not bool:
        raise TraceError("bit operations on integers cannot be compiled")
    return _ufunc(name, bool, bool, *args)


@implements
def _where(condition: Any, yes: Any, no: Any) -> Traced:
    arms = [node_of(yes), node_of(no)]
    common = widest(arms)
    nodes = [trace.cast(node_of(condition), bool), *(trace.cast(arm, common) for arm in arms)]
    return Traced(trace.elementwise("where", nodes, common))


@implements
def _power(base: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        base = base.astype(float) if isinstance(exponent, float) else base
        return functools.reduce(np.multiply, [base] * int(exponent))
    result = np.float_power(base, exponent)
    whole = widest([node_of(base), node_of(exponent)]) is not float
    if whole and strict():
        doubt((lift(exponent) < 0) | (abs(result) > 2.0**53))
    return np.rint(result).astype(int) if whole else result


@implements
def _clip(a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Array:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TraceError("np.clip cannot be compiled with these arguments")
    a = lift(a) if low is None else np.maximum(lift(a), low)
    return a if high is None else np.minimum(a, high)


@implements
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    for test, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        default = _where(test, choice, default)
    return default


@implements
def _piecewise(x: Any, condlist: Sequence[Any], funclist: Sequence[Any]) -> Array:
    x = lift(x)
    pieces = [lift(f(x) if callable(f) else f).astype(x.dtype) for f in funclist]
    default = pieces.pop() if len(pieces) > len(condlist) else False
    return _select(condlist[::-1], pieces[::-1], default)


@implements
def _choose(a: Any, choices: Sequence[Any]) -> Array:
    a = lift(a)
    doubt((a < 0) | (a >= len(choices)))
    return _select([a == i for i in range(len(choices))], choices, False)


@implements
def _gamma(x: Array) -> Array:
    doubt(x <= 0)
    return np.exp(_gammaln(x))


@implements
def _log_ndtr(x: Array) -> Array:
    """Far below zero, where the normal distribution function underflows, its asymptotic series."""
    tail = FUNCTIONS["ndtr"](x)
    r, series = 1 / (x * x), 1.0
    for odd in (11, 9, 7, 5, 3, 1):
        series = 1 - odd * r * series
    far = np.log(series / -x) - 0.5 * (x * x + math.log(2 * math.pi))
    return _select([x < -30, x < 0], [far, np.log(tail)], np.log1p(-FUNCTIONS["ndtr"](-x)))


@implements
def _logaddexp(a: Any, b: Any) -> Array:
    high, low = np.where(a > b, a, b), np.where(a > b, b, a)
    return high + np.log1p(np.exp(np.where(np.isinf(high) & (low == low), -np.inf, low - high)))


@implements
def _psi(x: Array) -> Array:
    """The digamma function. Below zero it is reflected, and has no value at the whole numbers."""
    if not strict():
        return _positive_psi(x)
    x = x.astype(float)
    part, mirrored = x - np.rint(x), _positive_psi(np.where(x < 0, 1 - x, x))
    pole = np.where(part == 0, np.nan, math.pi / np.tan(math.pi * part))
    return np.where(x < 0, mirrored - pole, np.where(x == 0, -1 / x, mirrored))


def _positive_psi(x: Array) -> Array:
    """Ten steps of the digamma function's recurrence, then its asymptotic series."""
    far = x + 10.0
    series: Array = 0.0
    for term in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + term) / (far * far)
    return np.log(far) - 0.5 / far - series - sum(1.0 / (x + step) for step in range(10))


@implements
def _exp(x: Array) -> Array:
    """The machine's own is zero where the result would be subnormal."""
    if not strict():
        return _ufunc("exp", float, None, x)
    low = lift(x) < -700.0
    half = _ufunc("exp", float, None, np.where(low, 0.5 * lift(x), x))
    return np.where(low, half * half, half)


@implements
def _gammaln(x: Array) -> Array:
    found = _ufunc("gammaln", float, None, x)
    return np.where(x == -np.inf, x, found) if strict() else found


def _rounded(name: str, x: Traced) -> Array:
    return x if x.dtype != float and strict() else _ufunc(name, float, None, x)


@implements
def _round(a: Any, decimals: int = 0) -> Array:
    a, scale = lift(a), 10.0 ** abs(decimals)
    if a.dtype != float and decimals >= 0:
        return a
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


@implements
def _trunc(x: Any) -> Array:
    return np.where(lift(x) < 0, np.ceil(lift(x)), np.floor(lift(x)))


def _negative_sign(x: Array) -> Array:
    """The sign bit, which -0.0 has too. That of a NaN depends on the processor."""
    doubt(x != x)
    return (x < 0) | (1.0 / real(x) < 0)


@implements
def _fmod(a: Any, b: Any) -> Array:
    rest = abs(lift(a)) % abs(lift(b))
    return np.where((a < 0) | (1.0 / real(a) < 0), -rest, rest)


@implements
def _sinc(x: Any) -> Array:
    y = math.pi * real(x)
    small = abs(y) < 1e-3
    series = 1 - y * y / 6 * (1 - y * y / 20)
    return np.where(small, series, np.sin(y) / np.where(small, 1.0, y))


@implements
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Array:
    a, b = real(a), real(b)
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@implements
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    x, most = lift(x), np.finfo(float).max
    ends = [most if posinf is None else posinf, -most if neginf is None else neginf]
    return _select([x != x, x == np.inf, x == -np.inf], [nan, *ends], x)


@implements
def _xlogy(x: Any, y: Any) -> Array:
    log = np.log(lift(y))
    vanishes = (x == 0) & (y == y) & ~np.isfinite(log) if strict() else x == 0
    return np.where(vanishes, 0.0, x * log)


@implements
def _sign(a: Array) -> Array:
    signs = np.where(a > 0, 1, np.where(a < 0, -1, 0))
    return np.where(a != a, np.nan, signs) if a.dtype == float else signs


for _names, _least, _result in (
    (ARITHMETIC, bool, None),
    (DIVISIONS, int, None),
    (REAL, float, None),
    (COMPARISONS, int, bool),
    (LOGIC, bool, bool),
):
    FUNCTIONS.update({name: functools.partial(_ufunc, name, _least, _result) for name in _names})

FUNCTIONS.update(
    floor=functools.partial(_rounded, "floor"),
    ceil=functools.partial(_rounded, "ceil"),
    fix=_trunc,
    around=_round,
    bitwise_and=functools.partial(_bitwise, "logical_and"),
    bitwise_or=functools.partial(_bitwise, "logical_or"),
    bitwise_xor=functools.partial(_bitwise, "logical_xor"),
    invert=functools.partial(_bitwise, "logical_not"),
    positive=lift,
    conjugate=lift,
    real=lift,
    square=lambda a: a * a,
    reciprocal=lambda a: 1.0 / a,
    fabs=lambda a: abs(a.astype(float)),
    fmax=lambda a, b: _select([a != a, b != b], [b, a], np.maximum(a, b)),
    fmin=lambda a, b: _select([a != a, b != b], [b, a], np.minimum(a, b)),
    signbit=_negative_sign,
    copysign=lambda a, b: _where(_negative_sign(b), -abs(a), abs(a)),
    heaviside=lambda x, at_zero: _select([x > 0, x < 0, x == 0], [1.0, 0.0, at_zero], np.nan),
    isnan=lambda a: a != a,
    isfinite=lambda a: abs(a) < np.inf,
    isinf=lambda a: abs(a) == np.inf,
    isposinf=lambda a: lift(a) == np.inf,
    isneginf=lambda a: lift(a) == -np.inf,
    divmod=lambda a, b: (a // b, a % b),
    huber=lambda d, r: _select([d < 0, abs(r) <= d], [np.inf, 0.5 * r * r], d * (abs(r) - 0.5 * d)),
    xlog1py=lambda x, y: np.where(
        (x == 0) & (abs(y + 1) == np.inf) | (x == 0) & (y <= -1), 0.0, x * np.log1p(y)
    ),
    allclose=lambda *args, **options: _isclose(*args, **options).all(),
    **dict.fromkeys(["deg2rad", "radians"], lambda a: a * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda a: a * (180 / math.pi)),
    exp2=lambda a: np.float_power(2.0, a),
    arccosh=lambda a: 2 * np.arcsinh(np.sqrt((a - 1) / 2)),
    expit=lambda a: 1.0 / (1.0 + np.exp(-a)),
    log_expit=lambda a: -_logaddexp(0.0, -a),
    logit=lambda p: np.where(abs(p - 0.5) < 0.2, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p))),
    ndtr=lambda a: 0.5 * FUNCTIONS["erfc"](-a / math.sqrt(2)),
)
