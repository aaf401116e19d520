"""The tables that a tree starts from: each factor's log weights, cut down by the evidence."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.errors import DataError
from factorgraph.layout.flat import Group, Sites
from factorgraph.layout.flat.groups import alike
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.refusal import require_table
from factorgraph.schedules.junction.tree import Scope

#: A factor's whole table is kept, and only cut at each call, up to this size or that of its arrays.
KEPT_ENTRIES = 4096
Loader = Callable[[Evidence], np.ndarray]


class Leaves:
    """Tables over the hidden discrete sites, end to end. `factors` must be called first.

    Attributes
    ----------
    scopes
        The sites of each table. That of a factor whose sites are all known is empty.
    """

    def __init__(self, layout: Sites, known: np.ndarray) -> None:
        self.layout, self.known = layout, known
        self.scopes: list[Scope] = []
        self._sizes: list[int] = []
        self._blocks: list[tuple[int, np.ndarray, Any]] = []
        self._loaders: list[Loader] = []
        self._whole: list[Group] = []
        self._cuts: list[tuple[int, np.ndarray, np.ndarray]] = []
        self._cut_count = 0

    def factors(self, groups: Sequence[Group]) -> None:
        """Add factors whose real sites are all known."""
        afresh = []
        for group in groups:
            whole = math.prod(group.sizes)
            arrays = [math.prod(each.values.shape) for each in group.coefficients]
            if all(group.discrete) and whole <= max([KEPT_ENTRIES, *arrays]):
                for rows in alike(self.known[group.sites]):
                    part = group.take(rows)
                    self._cuts.append((len(self._whole), rows, part.sites))
                    self._add(part.sites, part)
                self._whole.append(group)
            else:
                afresh += group.split(self.known)
        self._cut_count = len(self.scopes)
        for part in afresh:
            self._add(part.sites, part)
            self._loaders.append(functools.partial(self._evaluated, part))

    def indicators(self, sites: np.ndarray) -> None:
        """Add, for each of some sites, a table that allows only its observed state, if any."""
        for size in np.unique(self.layout.size[sites]).tolist():
            same = sites[self.layout.size[sites] == size]
            self._add(same[:, None], "the data")
            self._loaders.append(functools.partial(_indicators, same, size))

    def blank(self, scope: Scope, mentions: Sequence[int] = ()) -> int:
        """Add a table of ones, for a question or for a caller to fill, and return its number."""
        self._blocks.append((len(self.scopes), np.array([[*scope, *mentions]], int), "the reals"))
        self.scopes.append(scope)
        self._sizes.append(require_table(self.layout, scope))
        return len(self.scopes) - 1

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The entries of each table."""
        return np.array(self._sizes, int)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each table starts, and then where the last ends."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def mentions(self, leaf: int) -> list[int]:
        """Return every site, known or not, that a table was made from."""
        first, sites, _ = self._block(leaf)
        return sites[leaf - first].tolist()

    def origin(self, leaf: int) -> Any:
        """Return what a table was made from: a factor, or a few words."""
        first, _, source = self._block(leaf)
        return source.origin(leaf - first) if isinstance(source, Group) else source

    def instance(self, leaf: int) -> tuple[Group, int] | None:
        """Return the instance of a factor that a table was made from, if it was."""
        first, _, source = self._block(leaf)
        return (source, leaf - first) if isinstance(source, Group) else None

    def load(self, evidence: Evidence) -> np.ndarray:
        """Return the log weights, (batch, entries)."""
        logs = np.zeros((len(evidence.states), self.starts[-1]))
        end = self.starts[self._cut_count]
        if self._whole:
            whole, (places, sites, strides) = self._whole_tables(evidence), self._cutting
            shifts = np.vecdot(evidence.states[:, sites], strides)
            logs[:, :end] = whole[places + shifts.repeat(self.sizes[: self._cut_count], 1)]
        for loader in self._loaders:
            block = loader(evidence)
            logs[:, end : end + block.shape[1]] = block
            end += block.shape[1]
        return logs

    def centre(self, logs: np.ndarray) -> np.ndarray:
        """Bring each table's largest log weight to zero, in place. Return their sum, (batch,)."""
        if not self.scopes:
            return np.zeros(len(logs))
        tops = np.maximum.reduceat(logs, self.starts[:-1], 1)
        total = tops.sum(1)
        if not np.isfinite(total).all():
            if len(wrong := np.argwhere(~(tops < np.inf))):
                raise DataError(
                    f"The weights from {self.origin(int(wrong[0, 1]))} are NaN or infinite. "
                    "Rescale the data, or check the factor's log_density."
                )
            tops[tops == -np.inf] = 0.0
        logs -= tops.repeat(self.sizes, 1)
        return total

    def _block(self, leaf: int) -> tuple[int, np.ndarray, Any]:
        return self._blocks[bisect.bisect(self._blocks, leaf, key=lambda block: block[0]) - 1]

    def _add(self, sites: np.ndarray, source: Any) -> None:
        hidden = sites[:, ~self.known[sites[0]]].tolist()
        self._blocks.append((len(self.scopes), sites, source))
        self.scopes += map(tuple, hidden)
        self._sizes += [require_table(self.layout, hidden[0])] * len(sites)

    def _evaluated(self, part: Group, evidence: Evidence) -> np.ndarray:
        columns = np.flatnonzero(self.known[part.sites[0]]).tolist()
        logs, batch = part.log_table(*evidence.given(part, columns)), len(evidence.states)
        rows = batch if columns else 1
        return np.broadcast_to(logs, (rows * part.count, *logs.shape[1:])).reshape(rows, -1)

    def _whole_tables(self, evidence: Evidence) -> np.ndarray:
        """Return every kept table end to end, with other values for the call's parameters."""
        problem = evidence.problem
        if not problem.numbers:
            return self._own_tables
        tables = self._own_tables.copy()
        for group, start in zip(self._whole, self._whole_starts, strict=False):
            if group.overridden(problem):
                numbers = group.numbers(problem)
                logs = group.log_table(numbers).ravel()
                tables[start : start + len(logs)] = logs
        return tables

    @functools.cached_property
    def _own_tables(self) -> np.ndarray:
        return np.concatenate([group.own_log_table.ravel() for group in self._whole])

    @functools.cached_property
    def _whole_starts(self) -> list[int]:
        return np.cumsum([0, *(group.own_log_table.size for group in self._whole)]).tolist()

    @functools.cached_property
    def _cutting(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How to slice the kept tables at the evidence.

        That is each remaining entry's place if all known states were 0, and for each table its
        known sites and their strides.
        """
        places, end = [], 0
        width = max(int(self.known[sites[0]].sum()) for _, _, sites in self._cuts)
        sites, strides = np.zeros((2, self._cut_count, width), int)
        for number, rows, own in self._cuts:
            logs, known = self._whole[number].own_log_table, self.known[own[0]]
            grid = np.arange(logs[0].size).reshape(logs.shape[1:])
            firsts = self._whole_starts[number] + rows * (grid.size if len(logs) > 1 else 0)
            cut = grid[tuple(0 if each else slice(None) for each in known.tolist())]
            places.append((firsts[:, None] + cut.ravel()).ravel())
            if count := known.sum():
                sites[end : end + len(own), :count] = own[:, known]
                strides[end : end + len(own), :count] = (
                    np.array(grid.strides)[known] // grid.itemsize
                )
            end += len(own)
        return np.concatenate(places), sites, strides


def _indicators(sites: np.ndarray, size: int, evidence: Evidence) -> np.ndarray:
    states = evidence.states[:, sites, None]
    return np.where((states < 0) | (states == np.arange(size)), 0.0, -np.inf).reshape(
        len(states), -1
    )
