"""Stand-ins for reading and writing parts of an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions.registry import (
    doubt,
    implements,
    lift,
    strict,
    widest,
)
from factorgraph.engine.tracing.trace import TraceError, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array

#: A rearrangement into more runs of elements than this is one gather, and not a concatenation.
MOST_RUNS = 24


@implements
def _getitem(array: Any, key: Any) -> Traced:
    array, key = lift(array), key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, np.ndarray) and item.dtype == bool and item.ndim != 1 for item in key):
        return rearranged([array], np.arange(array.size).reshape(array.shape)[key])
    return Traced(_index(array.node, key))


@implements
def _setitem(array: Traced, key: Any, value: Any) -> Array:
    """Return what an array holds after ``array[key] = value``."""
    value = lift(value).astype(array.dtype)
    if isinstance(key, Traced) and key.dtype == bool:
        if key.shape != array.shape[: key.ndim] or value.size != 1 or value.ndim > 1:
            raise TraceError("this assignment through a mask cannot be compiled")
        mask = key.reshape(key.shape + (1,) * (array.ndim - key.ndim))
        return np.where(mask, value.reshape(()), array)
    cells = np.arange(array.size).reshape(array.shape)
    moving = any(isinstance(item, Traced) for item in tree.leaves(key))
    targets = _getitem(cells, key) if moving else cells[key]
    while value.ndim > targets.ndim > 0 and len(value) == 1:
        value = value[0]
    if not moving:
        cells[key] = array.size + np.arange(value.size).reshape(value.shape)
        return rearranged([array, value], cells)
    turns = np.arange(targets.size)  # of several writes to one element, the last stands
    last = np.where(cells[..., None] == targets.reshape(-1), turns, -1).max(-1)
    return np.where(last < 0, array, np.broadcast_to(value, targets.shape).reshape(-1)[last])


def rearranged(arrays: Sequence[Traced], places: np.ndarray) -> Array:
    """Return the elements at some `places` among those of several arrays, laid end to end."""
    of, flat = widest([x.node for x in arrays]), places.ravel()
    if not flat.size:
        return lift(np.zeros(places.shape, of))
    rows = [x.astype(of).reshape(-1) for x in arrays]
    starts = np.cumsum([0, *map(len, rows)])
    sources = np.searchsorted(starts, flat, "right") - 1
    runs: list[list[int]] = []  # an array, the first place in it, a step and a count
    for source, at in zip(sources.tolist(), (flat - starts[sources]).tolist(), strict=True):
        run = runs[-1] if runs and runs[-1][0] == source else None
        if run and run[3] == 1 and at >= run[1]:
            run[2:] = at - run[1], 2
        elif run and at == run[1] + run[2] * run[3]:
            run[3] += 1
        elif len(runs) < MOST_RUNS:
            runs.append([source, at, 0, 1])
        else:
            return np.concatenate(rows)[places]
    parts = [rows[source][at + step * np.arange(count)] for source, at, step, count in runs]
    return np.concatenate(parts).reshape(places.shape)


@implements
def _take_along_axis(a: Any, indices: Any, axis: int = -1) -> Array:
    a = lift(a)
    grid: list[Any] = list(np.indices(a.shape, sparse=True))
    grid[axis] = indices
    return a[tuple(grid)]


@implements
def _take(a: Any, indices: Any, axis: int | None = None) -> Array:
    a = lift(a)
    if axis is None:
        return a.reshape(-1)[indices]
    return a[(slice(None),) * (axis % a.ndim) + (indices,)]


def _index(node: TraceNode, key: tuple[Any, ...]) -> TraceNode:
    """Apply NumPy's basic indexing as a view, and any index arrays as one gather."""
    base, offset, strides = trace.layout(node)
    spare = len(node.shape) - sum(item is not None and item is not Ellipsis for item in key)
    if spare < 0:
        raise IndexError(f"too many indices for shape {node.shape}")
    if not any(item is Ellipsis for item in key):
        key = (*key, ...)
    axes = iter(zip(node.shape, strides, strict=True))
    kept: list[tuple[int, int]] = []
    lookups: list[Array] = []
    fancy: list[tuple[int, int]] = []
    for place, item in enumerate(key):
        if item is None:
            kept.append((1, 0))
        elif item is Ellipsis:
            kept.extend(next(axes) for _ in range(spare))
        elif isinstance(item, slice):
            n, step = next(axes)
            chosen = range(n)[item]
            offset += step * chosen.start if chosen else 0
            kept.append((len(chosen), step * chosen.step))
        else:
            n, step = next(axes)
            fancy.append((place, len(kept)))
            if isinstance(item, int | np.integer):
                offset += step * range(n)[item]
            else:
                lookups.append(_within(item, n) * step)
    shape, steps = [n for n, _ in kept], [step for _, step in kept]
    if not lookups:
        return trace.view(base, shape, offset, steps)
    offsets: Array = sum(lookups[1:], lookups[0])
    # As in NumPy, the index arrays' axes come first unless the indices stand side by side.
    at = fancy[0][1] if fancy[-1][0] - fancy[0][0] == len(fancy) - 1 else 0
    full = (*shape[:at], *offsets.shape, *shape[at:])
    if isinstance(offsets, np.ndarray) and (even := _strides_of(offsets)) is not None:
        return trace.view(
            base, full, offset + int(offsets.flat[0]), (*steps[:at], *even, *steps[at:])
        )
    spread = trace.reshape(node_of(offsets), offsets.shape + (1,) * (len(shape) - at))
    window = (*steps[:at], *(0,) * offsets.ndim, *steps[at:])
    args = (base, trace.broadcast(spread, full))
    return trace.record("gather", args, full, node.kind, (offset, window))


def _strides_of(offsets: np.ndarray) -> list[int] | None:
    """Return the steps of constant offsets that rise evenly along each axis: a view can serve."""
    strides = []
    for axis in range(offsets.ndim):
        steps = np.diff(offsets, axis=axis)
        if steps.size and not 0 <= steps.min() == steps.max():
            return None
        strides.append(int(steps.flat[0]) if steps.size else 0)
    return strides if offsets.size else None


def _within(index: Any, n: int) -> Array:
    """Wrap negative indices, and clamp traced ones so that no read leaves its array."""
    if (
        not any(isinstance(x, Traced) for x in tree.leaves(index))
        and np.asarray(index).dtype != object
    ):
        return np.arange(n)[index]
    index = lift(index)
    if index.node.kind is not int:
        raise TraceError("it indexes by a mask, so a shape depends on values; use np.where")
    if strict():
        doubt((index < -n) | (index >= n))
    return np.clip(np.where(index < 0, index + n, index), 0, n - 1)
