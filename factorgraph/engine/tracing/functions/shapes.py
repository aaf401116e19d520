"""Stand-ins for the functions that make, join and rearrange arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from factorgraph.engine import tree
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions.indexing import rearranged
from factorgraph.engine.tracing.functions.registry import (
    Axes,
    axes_of,
    implements,
    lift,
    real,
    widest,
)
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import FUNCTIONS, Traced, node_of
from factorgraph.engine.tree import Array, Tree


def _shape_after(function: Callable[..., Array], a: Traced, *args: Any) -> tuple[int, ...]:
    return function(np.broadcast_to(0, a.shape), *args).shape


def _reshaped(function: Callable[..., Array], a: Any, *args: Any) -> Traced:
    a = lift(a)
    return Traced(trace.reshape(a.node, _shape_after(function, a, *args)))


@implements
def _reshape(a: Any, shape: Any, order: str = "C") -> Array:
    if order == "F":
        return _reshaped(np.reshape, lift(a).T, np.atleast_1d(shape)[::-1]).T
    if order != "C":
        raise TraceError(f"a reshape in the order {order} cannot be compiled")
    return _reshaped(np.reshape, a, shape)


@implements
def _transpose(a: Any, axes: Axes = None) -> Traced:
    a = lift(a)
    order = range(a.ndim)[::-1] if axes is None else axes_of(axes, a.ndim)
    return Traced(trace.transpose(a.node, order))


@implements
def _moveaxis(a: Traced, source: Any, destination: Any) -> Array:
    order = np.moveaxis(np.broadcast_to(0, range(a.ndim)), source, destination).shape
    return _transpose(a, order)


@implements
def _swapaxes(a: Traced, first: int, second: int) -> Array:
    return _transpose(a, np.swapaxes(np.broadcast_to(0, range(a.ndim)), first, second).shape)


@implements
def _diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    moved = _moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    base, start, strides = trace.layout(moved.node)
    shape = (*moved.shape[:-2], min(moved.shape[-2:]))
    return Traced(trace.view(base, shape, start, (*strides[:-2], sum(strides[-2:]))))


@implements
def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    nodes = [node_of(lift(array).reshape(-1) if axis is None else array) for array in arrays]
    axis = normalize_axis_index(axis or 0, len(nodes[0].shape))
    rest = {node.shape[:axis] + node.shape[axis + 1 :] for node in nodes}
    if len(rest) > 1:
        raise ValueError(f"cannot concatenate shapes {[node.shape for node in nodes]}")
    common, shape = widest(nodes), list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    parts = [trace.cast(node, common) for node in nodes if node.shape[axis]] or nodes[:1]
    if len(parts) == 1:
        return Traced(parts[0])
    return Traced(trace.record("concatenate", parts, tuple(shape), common, axis))


@implements
def _stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    return _concatenate([_reshaped(np.expand_dims, array, axis) for array in arrays], axis)


@implements
def _array(a: Any, dtype: Any = None, *, copy: bool = True, ndmin: int = 0) -> Array:
    if not copy:
        raise TraceError("np.array with copy= cannot be compiled")
    a = lift(a)
    return a.astype(dtype or a.dtype).reshape((1,) * (ndmin - a.ndim) + a.shape)


@implements
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    return np.broadcast_to(_array(fill_value, dtype), shape)


@implements
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Array:
    a = lift(a)
    return _full(a.shape, fill_value, dtype or a.dtype)


@implements
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Array:
    start, stop = real(start), real(stop)
    steps = np.arange(float(num)).reshape(-1, *[1] * max(start.ndim, stop.ndim))
    line = steps * ((stop - start) / max(num - endpoint, 1)) + start
    return np.where(steps == num - 1, stop, line) if endpoint and num > 1 else line


def _moved(function: Callable[..., Tree], data: Tree) -> Tree:
    """Apply a function that only moves elements or adds zeros, by applying it to their numbers."""
    arrays = [lift(False)]

    def numbered(leaf: Any) -> np.ndarray:
        first = sum(x.size for x in arrays)
        arrays.append(lift(leaf))
        return first + np.arange(arrays[-1].size).reshape(arrays[-1].shape)

    places = function(tree.apply(numbered, data))
    return tree.apply(lambda each: rearranged(arrays, np.asarray(each)), places)


def _moving(function: Callable[..., Tree], data: Tree, *args: Any, **options: Any) -> Tree:
    if any(isinstance(leaf, Traced) for leaf in tree.leaves((args, options))):
        raise TraceError(f"{function.__name__} cannot be compiled with a traced count or place")
    return _moved(lambda places: function(places, *args, **options), data)


@implements
def _append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return _moved(lambda places: np.append(places[0], places[1], axis), (arr, values))


@implements
def _meshgrid(*vectors: Any, indexing: Any = "xy") -> Array:
    return _moved(lambda places: np.meshgrid(*places, indexing=indexing), tuple(map(lift, vectors)))


@implements
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    both = (arr, lift(values).astype(lift(arr).dtype))
    return _moving(lambda places, at: np.insert(places[0], at, places[1], axis), both, obj)


@implements
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Array:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise TraceError(f"np.pad cannot be compiled in the mode {mode}")
    if constant_values is None:
        return _moving(np.pad, array, pad_width, mode)
    both = (array, lift(constant_values).astype(lift(array).dtype))
    return _moving(lambda x, width: np.pad(x[0], width, constant_values=x[1]), both, pad_width)


def _built_by_scipy(name: str, *arrays: Any) -> Array:
    import scipy.linalg

    return _moved(lambda places: getattr(scipy.linalg, name)(*places), arrays)


@implements
def _diag(v: Any, k: int = 0) -> Array:
    v = lift(v)
    if v.ndim == 2:
        return _diagonal(v, k)
    return _moving(np.diag, v, k) if k else np.where(np.eye(len(v), dtype=bool), v, False)


for _name in (
    *("hstack", "vstack", "dstack", "column_stack", "block", "tile", "repeat", "roll", "delete"),
    *("split", "array_split", "hsplit", "vsplit", "flip", "flipud", "fliplr", "rot90"),
    *("triu", "tril", "diagflat"),
):
    FUNCTIONS[_name] = functools.partial(_moving, getattr(np, _name))
for _name in ("block_diag", "toeplitz", "circulant", "hankel"):
    FUNCTIONS[f"scipy_{_name}"] = functools.partial(_built_by_scipy, _name)

FUNCTIONS.update(
    dict.fromkeys(["asarray", "asanyarray", "copy"], _array),
    shape=lambda a: lift(a).shape,
    ndim=lambda a: lift(a).ndim,
    size=lambda a: lift(a).size,
    ravel=lambda a, order="C": _reshape(a, -1, order),
    squeeze=lambda a, axis=None: _reshaped(np.squeeze, a, axis),
    expand_dims=lambda a, axis: _reshaped(np.expand_dims, a, axis),
    atleast_1d=lambda a: _reshaped(np.atleast_1d, a),
    atleast_2d=lambda a: _reshaped(np.atleast_2d, a),
    broadcast_to=lambda a, shape: Traced(trace.broadcast(node_of(a), np.broadcast_shapes(shape))),
    **dict.fromkeys(
        ["matrix_transpose", "linalg_matrix_transpose"], lambda a: Traced(trace.swap(node_of(a)))
    ),
    **dict.fromkeys(["zeros_like", "empty_like"], lambda a, dtype=None: _full_like(a, 0, dtype)),
    ones_like=lambda a, dtype=None: _full_like(a, 1, dtype),
)
