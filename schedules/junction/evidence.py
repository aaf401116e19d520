"""The data in flat arrays, and which sites they remove from the graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import abridged
from factorgraph.layout.flat import Group, Sites
from factorgraph.messages.nonlinear.angles import wrapped

P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Centred(Problem):
    """A problem whose unknowns are deviations from a `point` (batch, cells), which has the data."""

    point: np.ndarray


def recast(kind: type[P], problem: Problem, **more: Any) -> P:
    """Return a problem as another kind, with the fields that this adds."""
    return kind(**{f.name: getattr(problem, f.name) for f in fields(Problem)}, **more)


class Evidence(NamedTuple):
    """A problem's `states` (batch, sites) and `readings` (batch, cells), from member `first` on.

    `point` is that of a `Centred` problem.
    """

    problem: Problem
    states: np.ndarray
    readings: np.ndarray
    first: int = 0
    point: np.ndarray | None = None

    @classmethod
    def of(cls, layout: Sites, problem: Problem) -> "Evidence":
        """Gather a problem's data."""
        states = layout.states(problem)
        states[:, layout.single] = 0
        readings = layout.readings(problem) if layout.any_real else np.empty((len(states), 0))
        return cls(
            problem, states, readings, 0, problem.point if isinstance(problem, Centred) else None
        )

    def parts(self, members: int) -> Iterator["Evidence"]:
        """Yield the batch, so many members at a time."""
        for first in range(0, len(self.states), members):
            yield self.take(slice(first, first + members))._replace(first=first)

    def take(self, members: slice | np.ndarray) -> "Evidence":
        """Return some members of the batch."""
        point = None if self.point is None else self.point[members]
        return Evidence(self.problem, self.states[members], self.readings[members], 0, point)

    def origin(self, layout: Sites, pattern: "Pattern") -> np.ndarray:
        """Return what takes the unknown cells from deviations to values: (batch or 1, cells)."""
        if self.point is None:
            return np.zeros((1, layout.cells))
        found = np.where(pattern.known_cells, 0.0, self.point)
        for name, periods in self.problem.template.periods.items():
            own = found[:, layout.cells_of(name)]
            own[...] = wrapped(own, np.resize(periods, own.shape[1]))
        return found

    def given(
        self, group: Group, columns: Sequence[int]
    ) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        """Return a group's numbers and some columns' data, with an instance for each member."""
        batch, known = len(self.states) if columns else 1, {}
        for column in columns:
            sites = group.sites[:, column]
            if group.discrete[column]:
                known[column] = self.states[:, sites].ravel()
            else:
                known[column] = np.concatenate(self.readings[:, group.layout.cells_at(sites)])
        numbers = group.numbers(self.problem)
        return [np.concatenate([x] * batch) if len(x) > 1 < batch else x for x in numbers], known

    def described(self, layout: Sites, member: int, sites: Sequence[int]) -> str:
        """Return what one member has seen of some sites, for a message."""
        found = []
        for site in dict.fromkeys(sites):
            variable = layout.variable(site)
            if variable.kind == "discrete":
                state = self.states[member, site]
                if state >= 0 and variable.name in self.problem.values:
                    found.append(f"{layout.name(site)} = {variable.labels[state]!r}")
            elif not np.isnan(values := self.readings[member, layout.cells_at(site)]).all():
                found.append(layout.name(site) + f" = {values.tolist()}" * (len(values) <= 4))
            if len(found) > 12:
                break
        return abridged(found, 12)


class Pattern(NamedTuple):
    """Which sites and real cells every member of a batch knows, and which only some may know.

    What all know is cut out of the graph. The rest stays in it, with a factor for its data.
    An output counts as known, since its factor skips the gaps.
    """

    known: np.ndarray
    maybe: np.ndarray
    known_cells: np.ndarray
    maybe_cells: np.ndarray

    @classmethod
    def of(cls, layout: Sites, problem: Problem) -> "Pattern":
        """Read the pattern off a problem's data."""
        evidence = Evidence.of(layout, problem)
        seen, read = evidence.states >= 0, ~np.isnan(evidence.readings)
        known, cells = np.asarray(seen.all(0)), np.asarray(read.all(0))
        if layout.any_real:
            unread = [v.name for v in layout.variables if v.kind == "input"]
            unread += problem.template.outputs.keys() & problem.values.keys()
            cells |= layout.mask(set(unread)).repeat(layout.size)
            known |= np.logical_and.reduceat(cells, layout.start[:-1])
        return cls(known, seen.any(0) & ~known, cells, read.any(0) & ~cells)
