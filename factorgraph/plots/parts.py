"""A labelled message as plain arrays, in the terms that its tables and pictures show."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.labels import Axis

if TYPE_CHECKING:
    import xarray as xr

#: The axis along which a block holds separate messages or beliefs, one to a row.
ROWS = "edge"
#: Log weights of up to this size are shown as weights too.
LARGEST_LOG = 30.0


class Part(NamedTuple):
    """An array whose axes have texts for labels.

    With `shares`, each of its rows along the last axis is a distribution.
    """

    axes: tuple[Axis, ...]
    values: np.ndarray
    shares: bool = False


def parts_of(message: "xr.Dataset") -> dict[str, Part]:
    """Return a message's parts, with an ``sd`` beside any mean and each table as it was written.

    A message's ``probs`` sum to one over all its axes, which turns the 0.98 of a conditional table
    into 0.49. Such a table becomes ``P(child | parents)``, and other factors keep their ``weight``.
    """
    variables, found = message.variables, {}
    axes = {dim: _axis(message, dim, size) for dim, size in message.sizes.items()}
    for name in message.data_vars:
        own = variables[name]
        rows = name == "probs" and own.ndim > 1 and is_block(message, own.dims[0])
        found[str(name)] = Part(tuple(axes[dim] for dim in own.dims), own.values, rows)
    if "mean" in found and (variance := _variance(found)) is not None:
        sd = found["mean"]._replace(values=np.sqrt(np.maximum(variance, 0.0)))
        found = _after(
            found, "mean", {"sd": sd} | {x: found[x] for x in found if x == "innovation"}
        )
    if "probs" in found and "log_weight" in found and not found["probs"].shares:
        found = _as_written(found, str(message.attrs.get("edge", "")))
    return found


def is_block(message: "xr.Dataset", dim: Any = ROWS) -> bool:
    """Tell whether a dimension runs over separate messages or beliefs."""
    return (
        dim == ROWS
        and "variable" in message.coords
        and message.variables["variable"].dims == (dim,)
    )


def cases(axes: Sequence[Axis], chosen: Any = None) -> list[str]:
    """Return the labels of each position along some axes, or of some flat positions, as texts."""
    if chosen is None or not axes:
        return [", ".join(each) for each in itertools.product(*(axis.labels for axis in axes))]
    indices = np.unravel_index(chosen, [len(axis.labels) for axis in axes])
    columns = [[axis.labels[i] for i in own] for axis, own in zip(axes, indices, strict=True)]
    return [", ".join(each) for each in zip(*columns, strict=True)]


def component(axis: Axis, k: int) -> str:
    """Return the name of one entry of a vector: ``x[vel]``, or ``x`` if it has no other name."""
    if axis.name in ("joint", "reading"):
        return str(axis.labels[k]).removesuffix("[0]" * (len(axis.labels) == 1))
    return axis.name if tuple(axis.labels) == ("0",) else f"{axis.name}[{axis.labels[k]}]"


def diagonal(matrix: Part, vector: Part) -> np.ndarray:
    """Return the diagonals of some matrices, in the shape of the vectors that they go with."""
    return np.broadcast_to(np.diagonal(matrix.values, 0, -2, -1), vector.values.shape)


def weights_of(parts: Mapping[str, Part], modes: Sequence[Axis]) -> np.ndarray | None:
    """Return the probability of each state of some modes, if a message holds it."""
    if not modes:
        return np.ones(())
    probs = parts.get("probs")
    if probs is None or probs.shares or not set(modes) <= set(probs.axes):
        return None
    kept = [probs.axes.index(mode) for mode in modes]
    return np.einsum(probs.values, range(len(probs.axes)), kept)


def heaviest(weights: np.ndarray, most: int) -> np.ndarray:
    """Return the flat positions of the largest few weights, in their own order."""
    return np.sort(np.argsort(-np.nan_to_num(weights.ravel()), kind="stable")[:most])


def _axis(message: "xr.Dataset", dim: Any, size: int) -> Axis:
    variables, first = message.variables, str(dim).removesuffix("_")
    if dim not in variables and first != dim and message.sizes.get(first) == size:
        return _axis(message, first, size).twin
    names = [name for name in message.coords if variables[name].dims == (dim,)]
    columns = [message.indexes[dim]] if dim in names else [variables[x].values for x in names]
    labels = zip(*(columns or [range(size)]), strict=True)
    return Axis(str(dim), tuple(" \N{EN DASH} ".join(map(str, each)) for each in labels))


def _variance(parts: dict[str, Part]) -> np.ndarray | None:
    mean = parts["mean"]
    if "var" in parts and parts["var"].axes == mean.axes:
        return parts["var"].values
    if "cov" not in parts or not mean.axes or parts["cov"].axes[-2:-1] != mean.axes[-1:]:
        return None
    flat = "free" in parts and diagonal(parts["free"], mean) > 0
    return np.where(flat, np.inf, diagonal(parts["cov"], mean))


def _after(parts: dict[str, Part], name: str, more: dict[str, Part]) -> dict[str, Part]:
    earlier = list(parts)[: list(parts).index(name) + 1]
    return {key: parts[key] for key in earlier} | more | parts


def _as_written(parts: dict[str, Part], edge: str) -> dict[str, Part]:
    axes, logs, _ = parts["log_weight"]
    if "mean" in parts or not abs(logs.max()) < LARGEST_LOG:
        return parts
    weights = np.exp(logs)
    if abs(weights.sum() - 1) < 1e-6:
        return parts
    rest = {name: part for name, part in parts.items() if name != "probs"}
    # Published tables are rounded. Of two axes that fit, the child is the one named first.
    children = [k for k in range(len(axes)) if (abs(weights.sum(k) - 1) < 1e-3).all()]
    if children and len(axes) > 1:
        k = min(children, key=lambda k: edge.partition("(")[2].find(axes[k].name) % (len(edge) + 1))
        parents = axes[:k] + axes[k + 1 :]
        name = f"P({axes[k].name} | {', '.join(axis.name for axis in parents)})"
        order = (*parents, axes[k])
        rest["log_weight"] = Part(order, np.moveaxis(logs, k, -1))
        return {name: Part(order, np.moveaxis(weights, k, -1), True), **rest}
    weight = {"weight": Part(axes, weights)}
    if len(axes) > 1 and not edge.startswith("belief"):
        return weight | rest
    return _after(parts, "probs", weight)
