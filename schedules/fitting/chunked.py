"""A fit's statistics, summed across chunks by Dask."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from factorgraph.graph import Graph
from factorgraph.learning.statistics import Statistics
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.distributed.chunks import Chunks, Job, chunked
from factorgraph.schedules.fitting import expectation
from factorgraph.schedules.fitting.sources import Sequences, Source, count_observations
from factorgraph.schedules.fitting.vector import Numbers

#: How many chunks' statistics one task adds up. The order of the sum is fixed, and so its result.
FAN_IN = 16


def source_of(graph: Graph, data: Any, *options: Any) -> Source:
    """Return the source for the arguments of `Sequences`: one in chunks, if any of the data are."""
    parts = data if isinstance(data, list | tuple) else [data]
    if any(chunked(graph, part) for part in parts):
        return ChunkedSequences(graph, parts, *options)
    return Sequences(graph, data, *options)


class ChunkedSequences(Source):
    """Sequences that workers read again for each step of a fit. Those in memory stay here."""

    def __init__(
        self, graph: Graph, parts: Sequence[Any], schedule: Schedule | None, *options: Any
    ) -> None:
        local = [part for part in parts if not chunked(graph, part)]
        self._local = Sequences(graph, local, schedule, *options) if local else None
        self._chunks = [Chunks(graph, p, schedule, *options) for p in parts if chunked(graph, p)]
        firsts = [
            each.job.problem(each.map(_blocks).to_delayed().flat[0].compute()).given
            for each in self._chunks
        ]
        # A chunk of each sequence is enough to check that they go together.
        self.problem = Sequences(graph, [*firsts, *local[:1]], schedule, *options).problem

    def statistics(
        self, parameters: Callable[[], Mapping[str, Any]], numbers: Numbers
    ) -> Statistics:
        """Return the sum of every chunk's statistics."""
        import dask

        values = parameters()
        arrays = [each.map(_statistics, values) for each in self._chunks]
        sums = [task for array in arrays for task in array.to_delayed().flat]
        while len(sums) > 1:
            starts = range(0, len(sums), FAN_IN)
            sums = [dask.delayed(_total)(*sums[i : i + FAN_IN]) for i in starts]
        found = sums[0].compute()
        return found + self._local.statistics(parameters, numbers) if self._local else found

    def extents(self) -> list[tuple[Mapping[str, int], int]]:
        """Return each sequence's sizes, with the number of problems in its batch."""
        found = [(chunks.problem.sizes, chunks.count) for chunks in self._chunks]
        return [*found, *(self._local.extents() if self._local else ())]

    def observations(self) -> int:
        """Return the number of steps or cases with a reading, which takes a pass over the data."""
        import dask

        tasks = [task for each in self._chunks for task in each.map(_count).to_delayed().flat]
        return sum(dask.compute(*tasks)) + (self._local.observations() if self._local else 0)


def _count(job: Job, blocks: Sequence[Any]) -> int:
    return count_observations(job.problem(blocks))


def _blocks(job: Job, blocks: Sequence[Any]) -> Sequence[Any]:
    return blocks


def _statistics(job: Job, blocks: Sequence[Any], parameters: Mapping[str, Any]) -> Statistics:
    return expectation.statistics(job.problem(blocks, parameters), job.schedule)


def _total(*parts: Statistics) -> Statistics:
    return functools.reduce(operator.add, parts)
