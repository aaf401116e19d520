"""Moving a program's steps onto edges that keep only the latest steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Repeat, Send, Step
from factorgraph.indexes.axes import untimed
from factorgraph.variables import TIME


class Rings:
    """Gives each edge of a program the edge that replaces it in a stream. No rule changes.

    Parameters
    ----------
    rows
        The input edges that are written at each step, with the name of each.
    constants
        The input edges that stay as they are.
    batch
        The dimensions of independent problems. Between updates each must keep its own messages.
    depth, window
        How many steps to keep of `rows`, and of the edges that sends write.
    """

    def __init__(
        self,
        rows: Mapping[Edge, Any],
        constants: Collection[Edge],
        batch: Sequence[str],
        depth: int,
        window: int,
    ) -> None:
        self._names, self._constants, self._batch, self._window = rows, constants, batch, window
        self._edges = {
            edge: replace(edge, dims=(TIME, *untimed(edge.dims)), ring={TIME: depth})
            for edge in rows
        }
        #: Data that are read at one fixed step, and so outlive their ring, by name and step.
        self.pinned: dict[tuple[str, int], Edge] = {}

    def __getitem__(self, edge: Edge) -> Edge:
        if edge.local or edge in self._constants:
            return edge
        if edge not in self._edges:
            timed = (TIME,) * (TIME in edge.dims)
            ring = {**dict.fromkeys(timed, self._window), **edge.ring}
            dims = tuple(dict.fromkeys((*timed, *self._batch, *edge.dims)))
            self._edges[edge] = replace(edge, dims=dims, ring=ring)
        return self._edges[edge]

    def moved(self, step: Step) -> Step:
        """Return a send or a loop that reads and writes the edges of the stream."""
        if isinstance(step, Send):
            inputs, output = tree.apply(self._access, (step.inputs, step.output))
            return replace(step, inputs=inputs, output=output)
        if isinstance(step, Repeat) and step.until is not None:
            step = replace(step, until=self[step.until])
        return replace(step, body=[*map(self.moved, step.body)])

    def _access(self, access: Any) -> Any:
        if not isinstance(access, Access):
            return access
        edge = access.edge
        at = dict(zip(edge.dims, map(self._access, access.positions), strict=True))
        if edge in self._names and isinstance(step := at.get(TIME), int):
            held = replace(edge, name=f"{edge.name} at time {step}", dims=untimed(edge.dims))
            return self.pinned.setdefault((self._names[edge], step), held).at(at)
        return self[edge].at(at)
