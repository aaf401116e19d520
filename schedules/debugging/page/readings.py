"""The data of a run, by variable and place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.data.series import MISSING
from factorgraph.plots.tables import written
from factorgraph.stepping.cursor import Cursor
from factorgraph.variables import TIME, Variable

#: A reading's text lists this many components.
MOST_LISTED = 4


class Data(NamedTuple):
    """One variable's `values`, along `dims` and then, if it is real, its components."""

    dims: tuple[str, ...]
    values: np.ndarray


class RunData(dict[str, Data]):
    """The data by variable name. Their time begins at `start`."""

    start = 0

    @classmethod
    def of(cls, problem: Problem) -> "RunData":
        """Return a problem's."""
        return cls((name, Data(problem.dims_of(name), x)) for name, x in problem.values.items())

    @classmethod
    def of_stream(cls, cursor: Cursor) -> "RunData":
        """Return those that a stream's update reads, since a stream keeps no series."""
        twin, found, variables = cursor.restarted(), cls(), cursor.problem.template.variables
        sends = list(iter(twin.send, None))
        times = [sent.position[TIME] for sent in sends if TIME in sent.position] or [0]
        found.start = min(times)
        sizes = {**twin.workspace.sizes, TIME: max(times) + 1 - found.start}
        for read in (read for sent in sends for read in sent.reads):
            name, dims = read.edge.name.removeprefix("data "), read.edge.dims
            if name == read.edge.name or name not in variables:
                continue
            index = [read.place[dim] - found.start * (dim == TIME) for dim in dims]
            if name not in found:
                shape = (*(sizes[dim] for dim in dims), *np.shape(read.value))
                blank = MISSING if variables[name].kind == "discrete" else np.nan
                found[name] = Data(dims, np.full(shape, blank))
            if all(np.min(i) >= 0 for i in index):
                found[name].values[tuple(index)] = read.value
        return found

    def is_inferred(self, problem: Problem, name: str) -> bool:
        """Tell whether a variable's gaps are unknowns of interest, and no mere missing readings."""
        dims, values = self[name]
        shared = TIME not in dims or len(problem.template.refs[name]) > 1
        return shared and bool(missing(values).any())

    def has(self, name: str, place: Mapping[str, int]) -> bool:
        """Tell whether anything was read of a variable at a place."""
        values = self.at(name, place)
        return values is not None and not missing(values).all()

    def at(self, name: str, place: Mapping[str, int]) -> np.ndarray | None:
        """Return a variable's data at a place, whole along any other dimension; None if unknown."""
        if name not in self:
            return None
        dims, values = self[name]
        index: list[Any] = [slice(None)] * len(dims)
        for k, dim in enumerate(dims):
            if dim in place:
                index[k] = place[dim] - self.start * (dim == TIME)
                if not 0 <= index[k] < values.shape[k]:
                    return None
        return np.asarray(values[tuple(index)])


def text_of(variable: Variable, values: np.ndarray) -> str | None:
    """Return a reading in a few words, or None if it is missing."""
    absent, discrete = missing(values), variable.kind == "discrete"
    if absent.all():
        return None
    if values.ndim > (not discrete):  # a whole plate
        rows = absent if discrete else absent.all(-1)
        return f"{rows.size - rows.sum():,} of {rows.size:,} read"
    if discrete:
        return str(variable.labels[int(values)])
    texts = ["missing" if np.isnan(x) else written(x, 6) for x in values[:MOST_LISTED]]
    return texts[0] if len(values) == 1 else f"({', '.join(texts)}{', ...' * (len(values) > 4)})"
