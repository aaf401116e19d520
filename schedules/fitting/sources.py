"""Where a fit's statistics come from: sequences in memory, and the graph without any data."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import DataError, GraphError
from factorgraph.graph import Graph
from factorgraph.learning.statistics import Statistics
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.fitting import expectation
from factorgraph.schedules.fitting.vector import Numbers
from factorgraph.variables import TIME

#: Up to this many sequences may each keep their memory from one pass to the next.
FEW_SEQUENCES = 16


class Source(ABC):
    """Independent parts of the data, wherever they are kept.

    Attributes
    ----------
    problem
        One of the parts, at the starting values of the parameters.
    """

    problem: Problem

    @abstractmethod
    def statistics(
        self, parameters: Callable[[], Mapping[str, Any]], numbers: Numbers
    ) -> Statistics:
        """Return the sum of the parts' `expectation.statistics`.

        The parameters come in two forms: by name, on request, and as `Problem.numbers`.
        """

    @abstractmethod
    def extents(self) -> list[tuple[Mapping[str, int], int]]:
        """Return each part's `Problem.sizes`, with the number of problems in its batch."""

    @abstractmethod
    def observations(self) -> int:
        """Return the sum of the parts' `count_observations`."""


class Sequences(Source):
    """Parts in memory: one mapping of data, or a list of them, of any lengths."""

    def __init__(
        self,
        graph: Graph,
        data: Any,
        schedule: Schedule | None,
        sizes: Mapping[str, int] | None,
        parameters: Mapping[str, Any] | None,
        compiled: bool | None,
    ) -> None:
        several = isinstance(data, list | tuple)
        if data is None or (several and not data):
            raise DataError("A fit needs data: a mapping by variable name, or a list of them.")
        self._problems = []
        self._labels = [f"In sequence {i}: " for i in range(len(data))] if several else [""]
        for label, part in zip(self._labels, data if several else [data], strict=True):
            try:
                self._problems.append(
                    Problem.read(graph, part, sizes, parameters, compiled=compiled)
                )
            except DataError as error:
                raise type(error)(f"{label}{error}") from None
        self.problem = self._problems[0]
        self._require_one_order()
        few = len(self._problems) <= FEW_SEQUENCES
        self._steps = [expectation.e_step(each, schedule, few) for each in self._problems]
        #: Whether the schedule may read the parameters by name, as a user's can.
        self._by_name = schedule is not None and not schedule.answers("statistics")

    def statistics(
        self, parameters: Callable[[], Mapping[str, Any]], numbers: Numbers
    ) -> Statistics:
        """Return the sum of the sequences' statistics."""
        found, values = [], parameters() if self._by_name else self.problem.parameters
        for label, problem, step in zip(self._labels, self._problems, self._steps, strict=True):
            try:
                found.append(step(problem.replaced(numbers=numbers, parameters=values)))
            except DataError as error:
                raise type(error)(f"{label}{error}") from None
        return functools.reduce(operator.add, found)

    def extents(self) -> list[tuple[Mapping[str, int], int]]:
        """Return each sequence's sizes, with the number of problems in its batch."""
        return [(problem.sizes, math.prod(problem.batch_shape)) for problem in self._problems]

    def observations(self) -> int:
        """Return the number of steps or cases with a reading."""
        return sum(map(count_observations, self._problems))

    def _require_one_order(self) -> None:
        """Statistics add by position, so the axes that arrays run along must agree."""
        first = self.problem.axes.coords
        for _, which in self.problem.template.labelled:
            for dim in which.values.coords:
                for i, problem in enumerate(self._problems):
                    if dim in first and not first[dim].equals(problem.axes.coords[dim]):
                        raise DataError(
                            f"Sequences 0 and {i} order their labels along {dim!r} differently, "
                            f"and {which} runs along it. Reindex them to one order."
                        )


def count_observations(problem: Problem) -> int:
    """Return how many steps or cases have a reading, other than the first that only lags read.

    Where readings run along different dimensions, it is the count of the most numerous.
    """
    template, sizes, seen = problem.template, problem.axes.sizes, dict[Any, np.ndarray]()
    for name in problem.values:
        variable = template.variables[name]
        if variable.kind == "input" or not template.refs[name]:
            continue
        rows = np.expand_dims(problem.present(name), problem.lacking_axes(name))
        defining = (f for f in template.factors if f.defines and f.defines.variable is variable)
        start = min((max(ref.delay for ref in f.refs) for f in defining), default=0)
        if start and TIME in variable.over:
            later = len(variable.over) - 1 - variable.over.index(TIME)
            rows = rows & (np.arange(sizes[TIME]) >= start).reshape(-1, *(1,) * later)
        seen[variable.over] = seen.get(variable.over, False) | rows
    shapes = {over: (*problem.batch_shape, *(sizes[dim] for dim in over)) for over in seen}
    return max((int(np.broadcast_to(seen[k], shapes[k]).sum()) for k in seen), default=0)


class Normaliser:
    """The statistics of the discrete factors without data, for graphs with fitted potentials.

    Their evidence is the partition function, which the data's must be divided by.
    """

    def __init__(self, source: Source) -> None:
        template = source.problem.template
        discrete = {name: v for name, v in template.variables.items() if v.kind == "discrete"}
        self._places = []
        for i, factor in enumerate(template.factors):
            if all(ref.variable.name in discrete for ref in factor.refs):
                self._places.append(i)
            elif factor.defines is not None and factor.defines.variable.name in discrete:
                raise GraphError(
                    f"A Table cannot be fitted beside {factor}, which makes the graph's normaliser "
                    "depend on real variables. Write the Table as a Categorical, or fix it."
                )
        factors = tuple(template.factors[i] for i in self._places)
        graph = Graph.of(replace(template, variables=discrete, all_factors=factors))
        copies = Counter[tuple[int, ...]]()
        for sizes, count in source.extents():
            copies[tuple(sizes[dim] for dim in graph.template.dims)] += count
        #: One problem for each set of sizes, and how many of the data's problems have those.
        self._problems: list[tuple[Problem, int]] = []
        for lengths, count in copies.items():
            sizes = dict(zip(graph.template.dims, lengths, strict=True))
            problem = Problem.read(graph, None, sizes, compiled=source.problem.compiled)
            self._problems.append((problem, count))

    def __call__(self, numbers: Numbers) -> Statistics:
        """Return the statistics, summed as if for each sequence and member of a batch."""
        found = []
        for problem, copies in self._problems:
            one = expectation.statistics(replace(problem, numbers=numbers))
            sums = {self._places[i]: each for i, each in one.sums.items()}
            sums = tree.apply(functools.partial(np.multiply, copies), sums)
            found.append(Statistics(copies * one.log_evidence, sums, one.exact))
        return functools.reduce(operator.add, found)
