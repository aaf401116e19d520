"""Stand-ins for products and contractions."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions.registry import (
    axes_of,
    doubt,
    implements,
    lift,
    strict,
    widest,
)
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import FUNCTIONS, Traced
from factorgraph.engine.tree import Array


@implements
def _matmul(a: Any, b: Any) -> Array:
    a, b = lift(a), lift(b)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if widest([a.node, b.node]) is int and strict():  # floats would lose the digits of large ones
        product = (left[..., None] * right[..., None, :, :]).sum(-2)
    else:
        product = Traced(trace.matmul(left.astype(float).node, right.astype(float).node))
    flat = [axis for axis, vector in ((-2, a), (-1, b)) if vector.ndim == 1]
    return np.squeeze(product, tuple(flat)).astype(widest([a.node, b.node]))


@implements
def _dot(a: Any, b: Any) -> Array:
    a, b = lift(a), lift(b)
    if b.ndim > 2:
        raise TraceError("np.dot with a stack of matrices cannot be compiled; use @")
    if a.ndim and b.ndim:
        return a @ b
    if strict():  # BLAS may take zero times infinity for zero
        doubt(np.isnan(a * b))
    return a * b


@implements
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Array:
    """Take the operands in turn, and sum over each index once nothing later has it."""
    arrays = [lift(x) for x in operands]
    terms, output = _indices(subscripts, [x.ndim for x in arrays])
    of = widest([x.node for x in arrays])
    letters = list(dict.fromkeys(output + "".join(terms)))
    total: Array = None
    for i, (term, array) in enumerate(zip(terms, arrays, strict=True)):
        base, offset, strides = trace.layout(array.astype(of).node)
        own = [[k for k, each in enumerate(term) if each == letter] for letter in letters]
        shape = [array.shape[axes[0]] if axes else 1 for axes in own]
        spread = Traced(trace.view(base, shape, offset, [sum(strides[k] for k in x) for x in own]))
        total = spread if total is None else total * spread
        done = set(letters) - set(output + "".join(terms[i + 1 :]))
        total = total.sum(tuple(map(letters.index, sorted(done))), keepdims=True).astype(of)
    if len(arrays) > 2 or any(len(set(term) - set(output)) for term in terms):
        doubt(np.isinf(total))  # sums in another order may meet zero times infinity
    return total.reshape(total.shape[: len(output)])


def _indices(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return a letter for each axis of each operand of `einsum`, and of its result."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    counts = [rank - len(term) + 3 for term, rank in zip(given.split(","), ranks, strict=True)]
    spare, terms, most = [x for x in string.ascii_letters if x not in subscripts], [], 0
    for term, count in zip(given.split(","), counts, strict=True):
        most = max(most, count * ("..." in term))
        terms.append(term.replace("...", "".join(spare[:count][::-1])))
    if not arrow:
        output = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    return terms, output.replace("...", "".join(spare[:most][::-1]))


@implements
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = lift(a), lift(b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    ours, theirs = axes_of(ours, a.ndim), axes_of(theirs, b.ndim)
    k, inner = len(ours), math.prod(a.shape[i] for i in ours)
    a, b = np.moveaxis(a, ours, range(-k, 0)), np.moveaxis(b, theirs, range(k))
    product = a.reshape(-1, inner) @ b.reshape(inner, -1)
    return product.reshape(a.shape[: a.ndim - k] + b.shape[k:])


@implements
def _inner(a: Any, b: Any) -> Array:
    return _tensordot(a, b, (-1, -1)) if lift(a).ndim and lift(b).ndim else _dot(a, b)


@implements
def _kron(a: Any, b: Any) -> Array:
    a, b = lift(a), lift(b)
    rank = max(a.ndim, b.ndim)
    ours, theirs = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    left = a.reshape([n for size in ours for n in (size, 1)])
    right = b.reshape([n for size in theirs for n in (1, size)])
    return (left * right).reshape([m * n for m, n in zip(ours, theirs, strict=True)])


@implements
def _cross(a: Any, b: Any, *, axis: int = -1) -> Array:
    a, b = np.moveaxis(lift(a), axis, 0), np.moveaxis(lift(b), axis, 0)
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    return np.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements
def _convolve(a: Any, v: Any, mode: str = "full") -> Array:
    long, short = sorted((np.atleast_1d(lift(x)) for x in (a, v)), key=len, reverse=True)
    m, n = len(long), len(short)
    start, count = {"full": (0, m + n - 1), "same": ((n - 1) // 2, m), "valid": (n - 1, m - n + 1)}[
        mode
    ]
    at = np.arange(start, start + count)[:, None] - np.arange(n)
    terms = np.where((at >= 0) & (at < m), long[at.clip(0, m - 1)] * short, False)
    return terms.sum(-1).astype(terms.dtype)


@implements
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    x = lift(x)
    powers = [np.ones_like(x)]
    while len(powers) < (len(x) if N is None else N):
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], -1)


@implements
def _polyval(p: Any, x: Any) -> Array:
    x = lift(x)
    total = np.zeros_like(x)
    for coefficient in lift(p):
        total = total * x + coefficient
    return total


def _each_pair(ufunc: np.ufunc, a: Any, b: Any) -> Array:
    a, b = lift(a), lift(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


for _ufunc in (np.add, np.subtract, np.multiply):
    FUNCTIONS[f"{_ufunc.__name__}_outer"] = functools.partial(_each_pair, _ufunc)

FUNCTIONS.update(
    matvec=lambda a, x: (x[..., None, :] @ a.mT)[..., 0, :],
    vecmat=lambda x, a: (x[..., None, :] @ a)[..., 0, :],
    vecdot=lambda a, b: (lift(a) * lift(b)).sum(-1),
    correlate=lambda a, v: _convolve(a, lift(v)[::-1], "valid"),
    vdot=lambda a, b: lift(a).ravel() @ lift(b).ravel(),
    outer=lambda a, b: lift(a).ravel()[:, None] * lift(b).ravel(),
    trace=lambda a, offset=0, axis1=0, axis2=1: np.diagonal(lift(a), offset, axis1, axis2).sum(-1),
    linalg_multi_dot=lambda arrays: functools.reduce(_matmul, arrays),
)
for _name in ("matmul", "outer", "vecdot", "cross", "tensordot"):
    FUNCTIONS[f"linalg_{_name}"] = FUNCTIONS[_name]
