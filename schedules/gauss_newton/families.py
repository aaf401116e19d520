"""How the debugger shows a factor's tangent, and the estimate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.workspace import Workspace
from factorgraph.families import Family, Link, Route, listed
from factorgraph.families.base import Parts
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis, dataset, labelled
from factorgraph.layout.flat import names
from factorgraph.messages.rows import Rows
from factorgraph.schedules.gauss_newton.plan import TangentPlan
from factorgraph.schedules.gauss_newton.search import SearchState
from factorgraph.schedules.gauss_newton.tangents import Tangents

if TYPE_CHECKING:
    import xarray as xr

#: A message's route lists the edges of up to so many factors.
MOST_ROUTED = 2000


class Tangent(NamedTuple):
    """A group's rows, for the `members` of a batch that are still searching."""

    rows: Rows
    members: np.ndarray


class _OverBatch(Family):
    """Messages whose arrays have one first axis for the whole batch."""

    def __init__(self, problem: Problem) -> None:
        self._batch, self._shape, self._axes = problem.batch, problem.batch_shape, problem.axes

    def in_run(self, axes: Axes, workspace: Workspace, place: Mapping[str, Any]) -> Family:
        """Return the family with the labels of a run's own data."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _axes=axes)
        return other

    def _array(self, values: np.ndarray, dims: tuple[str, ...] = (), *own: Axis) -> "xr.DataArray":
        shape = (
            *self._shape,
            *(self._axes.sizes[dim] for dim in dims),
            *(len(x.labels) for x in own),
        )
        return labelled(np.array(values).reshape(shape), (*self._batch, *dims), self._axes, own)


class TangentFamily(_OverBatch):
    """``slope @ step = residual``, in standard deviations of each factor's noise."""

    def __init__(self, source: Tangents, problem: Problem) -> None:
        super().__init__(problem)
        self._source, layout = source, source.group.layout
        owners = np.unique(layout.owner[source.group.sites[:, source.hidden]])
        self.receivers = listed(layout.variables[owner].name for owner in owners)

    def label(self, message: Tangent) -> "xr.Dataset":
        """Return the rows; NaN for a member of the batch that has finished."""
        values = np.full((int(np.prod(self._shape)), *message.rows.values.shape[1:]), np.nan)
        values[message.members] = message.rows.values
        sizes = zip(("factor", "row", "column"), values[..., :-1].shape[1:], strict=True)
        along = [Axis(name, range(n)) for name, n in sizes]
        residual = self._array(values[..., -1], (), *along[:2])
        return dataset({"residual": residual, "slope": self._array(values[..., :-1], (), *along)})

    def route(self, message: Tangent) -> Route:
        """Return the edges from each factor to its unknown variables."""
        group, hidden = self._source.group, self._source.hidden
        sites = enumerate(group.sites[:MOST_ROUTED, hidden].tolist())
        return Route([names.link(group, i, site) for i, row in sites for site in row])


class EstimateFamily(_OverBatch):
    """The accepted value of each unknown variable, its `cost`, and the step that is tried next."""

    def __init__(self, plan: TangentPlan, problem: Problem) -> None:
        super().__init__(problem)
        self._layout = plan.layout
        reals = [v for v in plan.layout.variables if v.kind == "real"]
        self._shown = {f"{v.name}_mean": v for v in reals if not problem.settled(v.name)}

    def label(self, message: SearchState) -> "xr.Dataset":
        """Return the values as ``x_mean`` and so on, with the state of the search."""
        found = {
            name: self._array(
                message.point[:, self._layout.cells_of(v.name)], v.over, Axis(v.name, v.labels)
            )
            for name, v in self._shown.items()
        }
        parts = {"cost": message.costs[:, 0], "change": message.length}
        parts |= {"share": message.share, "damping": message.damping}
        return dataset(found | {name: self._array(x) for name, x in parts.items()})

    def edit(self, message: SearchState, changes: Parts) -> SearchState:
        """Return the estimate from which the search starts afresh, at other values."""
        point = message.point.copy()
        for name in changes.keys() & self._shown.keys():
            point[:, self._layout.cells_of(self._shown[name].name)] = changes[name].reshape(
                len(point), -1
            )
        return SearchState.at(point)._replace(iterations=message.iterations)

    def change(self, message: SearchState) -> Any:
        """Return the length of the next step, in standard deviations."""
        return np.max(message.length)

    def route(self, message: SearchState) -> Route:
        """Return a link to each unknown variable."""
        shown = [v.name for v in self._shown.values()]
        return Route([Link(None, {}, name, {}) for name in shown], ["the tangents"], shown)
