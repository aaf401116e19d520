"""Stand-ins for the functions that sort and search."""

from typing import Any

import numpy as np

from factorgraph.engine.tracing.functions.registry import (
    doubt,
    implements,
    lift,
    real,
    strict,
)
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tree import Array


@implements
def _argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    a = lift(a)
    if axis is None:
        index = _argmax(a.reshape(-1), 0)
        return index.reshape((1,) * a.ndim) if keepdims else index
    n = a.shape[axis]
    places = np.arange(n).reshape(n, *(1,) * (a.ndim - 1 - axis % a.ndim))
    best = a == a.max(axis, keepdims=True)
    best = best | np.isnan(a) if strict() else best
    return np.where(best, places, n - 1).min(axis, keepdims=keepdims)


@implements
def _argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    a = lift(a)
    return _argmax(-a if a.dtype == float else -1 - a, axis, keepdims=keepdims)


def _before(a: Array, b: Array) -> Array:
    """Tell whether `a` sorts before `b`. NaN comes last."""
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


def _order(a: Array, axis: int, ties_matter: bool) -> Array:
    """A stable sort by counting, quadratic in the length: meant for tens of entries."""
    a = np.moveaxis(a, axis, -1)
    places = np.arange(a.shape[-1])
    one, other = a[..., None, :], a[..., :, None]
    less, tied, earlier = other < one, other == one, places[:, None] < places
    if strict():
        less = _before(other, one)
        tied = ~(less | less.mT)
        if ties_matter:
            doubt(tied & earlier)  # NumPy's order depends on the processor
    rank = (less | (tied & earlier)).sum(-2)
    order = np.where(rank[..., :, None] == places, places[:, None], 0).sum(-2)
    return np.moveaxis(order, -1, axis)


@implements
def _argsort(a: Any, axis: int = -1, kind: str | None = None, *, stable: bool = False) -> Array:
    return _order(lift(a), axis, not stable and kind not in ("stable", "mergesort"))


@implements
def _sort(a: Any, axis: int | None = -1, kind: str | None = None) -> Array:
    a, axis = (lift(a).reshape(-1), 0) if axis is None else (lift(a), axis)
    return np.take_along_axis(a, _order(a, axis, False), axis)


@implements
def _median(a: Any, axis: int | None = None) -> Array:
    rows = np.moveaxis(_sort(real(a), axis), axis or 0, 0)
    middle = rows[(len(rows) - 1) // 2 : len(rows) // 2 + 1].mean(0)
    return np.where(np.isnan(rows[-1]), np.nan, middle)


@implements
def _searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    plain = a if isinstance(a, np.ndarray) and a.dtype != object else lift(a)
    disordered = lift(_before(plain[1:], plain[:-1]).any()) if strict() else None
    a, v = lift(a), lift(v)
    count: Array = np.zeros(v.shape, int)
    doubt(disordered)
    for bit in reversed(range(len(a).bit_length())):
        trial = count + 2**bit
        if strict():
            edge = a[np.minimum(trial, len(a)) - 1]
            passed = _before(edge, v) if side == "left" else ~_before(v, edge)
        else:
            passed = a[trial - 1] < v if side == "left" else a[trial - 1] <= v
        count = np.where(passed & (trial <= len(a)), trial, count)
    return count


@implements
def _digitize(x: Any, bins: Any, right: bool = False) -> Array:
    return _searchsorted(bins, x, "left" if right else "right")


@implements
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    if period is not None:
        x, xp, fp = real(x) % abs(period), real(xp) % abs(period), real(fp)
        order = _argsort(xp)
        xp, fp = xp[order], fp[order]
        around = np.concatenate([xp[-1:] - abs(period), xp, xp[:1] + abs(period)])
        return _interp(x, around, np.concatenate([fp[-1:], fp, fp[:1]]))
    after = _searchsorted(xp, x, "right")
    x, xp, fp = real(x), real(xp), real(fp)
    if len(xp) < 2:
        raise TraceError("np.interp with one point cannot be compiled")
    i = np.clip(after - 1, 0, len(xp) - 2)
    inside = (np.diff(fp) / np.diff(xp))[i] * (x - xp[i]) + fp[i]
    below = np.where(x < xp[0], fp[0] if left is None else left, inside)
    found = np.where(x > xp[-1], fp[-1] if right is None else right, below)
    doubt(~np.isfinite(found) & (x == x) | np.isnan(xp[-1]))
    return found
