"""Data whose batch lies in chunks, and the problem that each chunk stands for."""

import copy
import functools
import math
import pickle
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data import series
from factorgraph.data.problem import Chunk, Problem, read_series
from factorgraph.engine import sharing
from factorgraph.errors import ConvergenceWarning, DataError, users_line
from factorgraph.graph import Graph
from factorgraph.indexes.axes import Axes
from factorgraph.indexes.matching import is_a
from factorgraph.schedules.base import Schedule
from factorgraph.variables import TIME

_WARNING = threading.Lock()


def chunked(graph: Graph, data: Any) -> bool:
    """Tell whether some data hold a batch in a Dask array."""
    if "dask.array" not in sys.modules or not isinstance(graph, Graph):
        return False
    return isinstance(data, Mapping) and any(
        value.chunks is not None for value, _ in _batched(graph, data).values()
    )


@dataclass(frozen=True)
class Job:
    """All that the chunks of one call have in common.

    `layouts` has the dimensions and labels of each variable that comes in blocks, and `whole` the
    data of the others. `labels` has the batch's dimensions in order, with their labels or None.
    `line` is the file and line of the user's call.
    """

    graph: Graph
    schedule: Schedule | None
    sizes: Mapping[str, int] | None
    parameters: Mapping[str, Any] | None
    compiled: bool | None
    whole: Mapping[str, series.Series]
    layouts: Mapping[str, tuple[tuple[str, ...], dict[str, Any]]]
    labels: Mapping[str, Any]
    line: tuple[str, int]
    warned: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        """Raise a chunk's `ConvergenceWarning`, unless another chunk in this process has."""
        with _WARNING:
            if self.warned:
                return
            if sharing.in_dask_worker():
                sys.modules["distributed"].warn(message, ConvergenceWarning)  # tells the client
            else:
                warnings.warn_explicit(message, ConvergenceWarning, *self.line)
            self.warned.append(message)

    def problem(
        self, blocks: Sequence[Any], parameters: Mapping[str, Any] | None = None
    ) -> Problem:
        """Return a chunk's problem, given its positions along the batch and then its data."""
        import xarray as xr

        rank = len(self.labels)
        members = {
            dim: at if labels is None else labels[at]
            for (dim, labels), at in zip(self.labels.items(), blocks[:rank], strict=True)
        }
        data = {
            name: xr.DataArray(block, coords | {d: members[d] for d in dims if d in members}, dims)
            for (name, (dims, coords)), block in zip(
                self.layouts.items(), blocks[rank:], strict=True
            )
        }
        chosen = {**(self.parameters or {}), **(parameters or {})}
        problem = Problem.read(
            self.graph, {**data, **self.whole}, self.sizes, chosen, compiled=self.compiled
        )
        starts = zip(self.labels, blocks[:rank], strict=True)
        return Chunk(**vars(problem), offsets={dim: int(at[0]) for dim, at in starts})

    def __reduce__(self) -> tuple[Callable[[bytes], "Job"], tuple[bytes]]:
        import cloudpickle

        graph = self.graph.copy()
        graph.factors = [factor.as_called() for factor in graph.factors]
        return _unpacked, (cloudpickle.dumps({**vars(self), "graph": graph}),)


@functools.lru_cache(4)
def _unpacked(packed: bytes) -> Job:
    """Return a job that Dask sent. A worker keeps the last few, and so their bound schedules."""
    return Job(**pickle.loads(packed))


class Chunks:
    """The arguments of `infer`, checked as far as they can be without reading any chunk.

    Attributes
    ----------
    problem
        The sizes and labels of the whole batch. Its data are one member's worth of gaps.
    """

    def __init__(
        self,
        graph: Graph,
        data: Any,
        schedule: Schedule | None,
        sizes: Mapping[str, int] | None,
        parameters: Mapping[str, Any] | None,
        compiled: bool | None,
    ) -> None:
        import dask
        import dask.array as da

        template, axes, batched = graph.template, Axes(), _batched(graph, data)
        arrays = {}
        for name, (value, dims) in batched.items():
            arrays[name] = _ordered(value, dims, axes, repr(name))
        batch = tuple(axes.sizes)
        rest = {key: x for key, x in data.items() if getattr(key, "name", key) not in arrays}
        layouts = {
            name: (value.dims, {d: index for d, index in value.indexes.items() if d not in batch})
            for name, value in arrays.items()
        }
        labels = {dim: axes.coords.get(dim) for dim in batch}
        whole, private = read_series(template, rest), copy.deepcopy((sizes, parameters))
        schedule = schedule.seeded() if isinstance(schedule, Schedule) else schedule
        line = users_line()[:2]
        job = Job(Graph.of(template), schedule, *private, compiled, whole, layouts, labels, line)
        gaps = []
        for name, value in arrays.items():
            shape = [1 if dim in batch else n for dim, n in value.sizes.items()]
            cure = "Only a batch can be split. Cut it into shorter series, or use fg.stream."
            memory.require(16 * math.prod(shape), f"One member of {name!r}", cure)
            gaps.append(np.full(shape, 0.0 if template.variables[name].kind == "input" else np.nan))
        first = job.problem([*(np.zeros(1, int) for _ in batch), *gaps])
        first.require_inputs()
        for dim in batch:
            first = replace(first, axes=first.axes.replaced(dim, axes.sizes[dim], labels[dim]))
        self.problem, self.job = first, job
        self._job = dask.delayed(job, name=f"factorgraph-job-{uuid.uuid4().hex}", traverse=False)
        pairs: list[Any] = []
        for name, value in arrays.items():
            # A problem cannot be split along anything but the batch.
            value = value.chunk({dim: -1 for dim in value.dims if dim not in batch})
            array = value.chunk(
                {d: tuple(filter(None, n)) for d, n in value.chunksizes.items()}
            ).data
            pairs += [array, tuple(dim if dim in batch else f"{name} {dim}" for dim in value.dims)]
        splits, unified = da.unify_chunks(*pairs)
        self._splits = [splits[dim] for dim in batch]
        self._blocks = [(da.arange(axes.sizes[d], chunks=(splits[d],)), (d,)) for d in batch]
        self._blocks += zip(unified, pairs[1::2], strict=True)

    @property
    def count(self) -> int:
        """The number of problems in the batch."""
        return math.prod(map(sum, self._splits))

    def map(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Return a Dask array over the batch, with blocks ``work(job, blocks, *arguments)``."""
        import dask.array as da

        return da.blockwise(
            functools.partial(_call, work, arguments),
            self.problem.batch,
            self._job,
            None,
            *(each for pair in self._blocks for each in pair),
            concatenate=True,
            name=f"factorgraph-{work.__name__.strip('_')}-{uuid.uuid4().hex}",
            meta=np.empty((0,) * len(self._splits), object),
        )


def _call(work: Callable[..., Any], arguments: Sequence[Any], job: Job, *blocks: Any) -> Any:
    with sharing.alone():
        return work(job, blocks, *arguments)


def _batched(graph: Graph, data: Mapping[Any, Any]) -> dict[str, tuple[Any, list[str]]]:
    """Return the DataArrays that have a batch, with its dimensions; components get their name."""
    found = {}
    for key, value in data.items():
        if is_a(value, "xarray", "DataArray") and key != TIME:
            variable = graph.template.variable(key)
            if unknown := [dim for dim, size in value.sizes.items() if math.isnan(size)]:
                raise DataError(
                    f"The length of {variable.name!r} along {unknown[0]!r} is unknown. Call "
                    ".compute_chunk_sizes() on its Dask array first."
                )
            value, own, batch = series.roles(variable, value)
            if batch:
                renamed = {dim: variable.name for dim in own if dim != variable.name}
                found[variable.name] = value.reset_coords(drop=True).rename(renamed), batch
    return found


def _ordered(value: Any, dims: Sequence[str], axes: Axes, owner: str) -> Any:
    """Return a private DataArray with its batch in the order of the labels seen first."""
    for dim in dims:
        positions = np.arange(value.sizes[dim])
        order = axes.admit(positions, [dim], value.indexes, owner)
        if order is not positions:
            value = value.isel({dim: order})
    return value.copy() if value.chunks is None else value
