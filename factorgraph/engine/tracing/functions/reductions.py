"""Stand-ins for the functions that fold or run along an axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.engine import control
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions.registry import (
    Axes,
    axes_of,
    checked,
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


def _reduction(
    name: str,
    least: type,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    initial: Any = None,
) -> Array:
    if dtype is not None:
        a = lift(a).astype(dtype)
    if where is not None or initial is not None:
        a, step = lift(a), getattr(np, name)
        blank = lift(initial if step.identity is None else step.identity).astype(a.dtype)
        found = _reduction(
            name, least, a if where is None else np.where(where, a, blank), axis, keepdims=keepdims
        )
        return found if initial is None else step(found, lift(initial).astype(found.dtype))
    node = given = node_of(a)
    node = trace.cast(node, bool if least is bool else widest([node], least))
    axes = axes_of(axis, len(node.shape))
    result: Array = Traced(trace.reduce(name, node, axes))
    if name in ("maximum", "minimum") and strict():
        if node.kind is float:
            result = np.where(np.isnan(Traced(node)).any(axes, keepdims=True), np.nan, result)
        result = result.astype(given.kind)
    return result if keepdims else np.squeeze(result, axes)


def _accumulated(step: np.ufunc, a: Any, axis: int | None = None) -> Array:
    rows = lift(a).reshape(-1) if axis is None else np.moveaxis(lift(a), axis, 0)
    start = np.full(rows.shape[1:], step.identity, widest([rows.node], int))
    _, totals = control.scan(len(rows), lambda i, total: (step(total, rows[i]),) * 2, start)
    return np.moveaxis(totals, 0, axis or 0)


def _count(a: Traced, axis: Axes) -> int:
    return math.prod(a.shape[i] for i in axes_of(axis, a.ndim))


@implements
def _mean(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    a = lift(a)
    return a.sum(axis, keepdims=keepdims) / _count(a, axis)


@implements
def _var(a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    gaps = lift(a) - _mean(a, axis, keepdims=True)
    return (gaps * gaps).sum(axis, keepdims=keepdims) / max(_count(gaps, axis) - ddof, 0)


@implements
def _average(a: Any, axis: int | None = None, weights: Any = None) -> Array:
    if weights is None:
        return _mean(a, axis)
    a, weights = real(a), real(weights)
    if weights.shape != a.shape and axis is not None:
        a, axis = np.moveaxis(a, axis, -1), -1
    total = weights.sum(axis)
    doubt(total == 0)
    return (a * weights).sum(axis) / total


@implements
def _logsumexp(a: Any, axis: Axes = None, b: Any = None, keepdims: bool = False) -> Array:
    a = real(a) if b is None else np.where(lift(b) == 0, -np.inf, real(a))
    top = a.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0.0)
    terms = np.exp(a - top) if b is None else lift(b) * np.exp(a - top)
    total = np.log(terms.sum(axis, keepdims=True)) + top
    return total if keepdims else np.squeeze(total, axes_of(axis, a.ndim))


@implements
def _softmax(x: Any, axis: Axes = None) -> Array:
    weights = np.exp(real(x) - real(x).max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@implements
def _log_softmax(x: Any, axis: Axes = None) -> Array:
    top = real(x).max(axis, keepdims=True)
    shifted = real(x) - np.where(np.isfinite(top), top, 0.0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@implements
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    rows = np.moveaxis(lift(a), axis, 0)
    parts = [
        np.moveaxis(x, axis, 0) if x.ndim else np.broadcast_to(x, (1, *rows.shape[1:]))
        for x in (lift(part) for part in (prepend, a, append) if part is not None)
    ]
    rows = np.concatenate(parts) if n else rows
    for _ in range(n):
        rows = rows[1:] != rows[:-1] if rows.dtype == bool else rows[1:] - rows[:-1]
    return np.moveaxis(rows, 0, axis)


@implements
def _gradient(f: Any, spacing: float = 1.0, *, axis: int | None = None) -> Array:
    f = real(f)
    if lift(spacing).ndim or (axis is None and f.ndim > 1):
        raise TraceError("np.gradient compiles only along one axis, with even spacing")
    f = np.moveaxis(f, axis or 0, 0)
    steps = [f[1:2] - f[:1], (f[2:] - f[:-2]) / 2, f[-1:] - f[-2:-1]]
    return np.moveaxis(np.concatenate(steps) / spacing, 0, axis or 0)


@implements
def _cov(m: Any, *, rowvar: bool = True, ddof: int = 1) -> Array:
    rows = np.atleast_2d(real(m) if rowvar else real(m).T)
    gaps = rows - rows.mean(1, keepdims=True)
    return np.squeeze(gaps @ gaps.T / max(rows.shape[1] - ddof, 0))


@implements
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = np.moveaxis(lift(y), axis, -1)
    if x is not None:
        dx = _diff(x if lift(x).ndim == 1 else np.moveaxis(lift(x), axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@implements
def _unwrap(p: Any, *, axis: int = -1, period: float = 2 * math.pi) -> Array:
    p = np.moveaxis(real(p), axis, -1)
    steps, half = _diff(p), period / 2
    short = (steps + half) % period - half
    short = np.where((short == -half) & (steps > 0), half, short)
    turns = np.cumsum(np.where(abs(steps) < half, 0.0, short - steps), -1)
    return np.moveaxis(np.concatenate([p[..., :1], p[..., 1:] + turns], -1), -1, axis)


@implements
def _linalg_norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    x = real(x)
    axes = axes_of(axis, x.ndim)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return np.sqrt((x * x).sum(axes, keepdims=keepdims))
    if len(axes) == 2:
        if abs(ord) not in (1, np.inf):
            raise TraceError(f"a matrix's norm of order {ord} cannot be compiled")
        sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)
    if abs(ord) == np.inf:
        return (np.max if ord > 0 else np.min)(abs(x), axes, keepdims=keepdims)
    if ord == 0:
        return real(x != 0).sum(axes, keepdims=keepdims)
    return (abs(x) ** ord).sum(axes, keepdims=keepdims) ** (1 / ord)


def _along_first(fold: Callable[..., Array], a: Any, axis: Axes = 0, **options: Any) -> Array:
    return fold(a, axis, **options)


for _name, _ufunc, _least in (
    *(("sum", "add", int), ("prod", "multiply", int)),
    *(("max", "maximum", int), ("min", "minimum", int)),
    *(("any", "logical_or", bool), ("all", "logical_and", bool)),
):
    FUNCTIONS[_name] = functools.partial(_reduction, _ufunc, _least)
    FUNCTIONS[f"{_ufunc}_reduce"] = functools.partial(_along_first, FUNCTIONS[_name])

FUNCTIONS.update(
    amax=FUNCTIONS["max"],
    amin=FUNCTIONS["min"],
    cumsum=functools.partial(_accumulated, np.add),
    cumprod=functools.partial(_accumulated, np.multiply),
    std=lambda *args, **options: np.sqrt(_var(*args, **options)),
    ptp=lambda a, axis=None: lift(a).max(axis) - lift(a).min(axis),
    nansum=lambda a, axis=None: np.where(np.isnan(lift(a)), 0, lift(a)).sum(axis),
    nanmean=lambda a, axis=None: FUNCTIONS["nansum"](a, axis) / (lift(a) == lift(a)).sum(axis),
    logaddexp_reduce=functools.partial(_along_first, _logsumexp),
    count_nonzero=lambda a, axis=None: (lift(a) != 0).sum(axis),
    scipy_norm=lambda a, *args, **options: _linalg_norm(checked(a), *args, **options),
    linalg_vector_norm=lambda x, axis=None, ord=2: _linalg_norm(
        lift(x).reshape(-1) if axis is None else x, ord, axis
    ),
)
