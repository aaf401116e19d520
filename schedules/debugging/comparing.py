"""Two schedules on one problem: how far their beliefs differ, and where their messages first do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.families import distances
from factorgraph.graph import Graph
from factorgraph.results.beliefs import DiscreteBelief, GaussianBelief, labelled
from factorgraph.schedules import routing
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.debugging import editing
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor

if TYPE_CHECKING:
    import xarray as xr

#: How many messages are sent in the search for the first that differs.
MOST_COMPARED = 20_000


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Gaps are as in `Run.influence`.

    Attributes
    ----------
    gaps
        For each variable, the gap between the two final beliefs at each step and member.
    first
        The first two corresponding steps whose messages differ, or None if none do.
    position
        Where that is; failing that, where the final beliefs first differ; or None if they agree.
    posteriors
        The two results.
    first_gap
        The gap between the `first` two messages.
    """

    gaps: "xr.Dataset"
    first: tuple[Step, Step] | None
    position: dict[str, int] | None
    posteriors: tuple[Any, Any]
    first_gap: float | None = None

    @property
    def agree(self) -> bool:
        """Whether every final belief is the same, within the tolerance."""
        return self.position is None

    def __repr__(self) -> str:
        if self.position is None:
            return "The two schedules agree."
        lines = ["The two schedules have no message in common that differs."]
        if self.first is not None:
            gap, title = self.first_gap, self.first[0].title
            lines = [f"The two schedules first part, by {gap:.3g}, at {title}."]
        for name, gaps in list(self.gaps.items())[:20]:
            index = np.unravel_index(np.argmax(gaps.values), gaps.shape)
            where = "".join(f", {dim} {i}" for dim, i in zip(gaps.dims, index, strict=True))
            lines.append(
                f"  largest gap in the belief about {name}: {gaps.values.max():.3g}{where}"
            )
        return "\n".join(lines)


def compare(
    graph: Graph,
    data: Any = None,
    schedule: Schedule | None = None,
    other: Schedule | None = None,
    *,
    tolerance: float = 1e-6,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
) -> Comparison:
    """Run a schedule and an `other`, by default `Exact`, and find where they first part.

    Gaps up to `tolerance` count as agreement. The remaining arguments are as for `infer`.
    """
    import xarray as xr

    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    both = (routing.for_marginals(problem, schedule), routing.for_reference(problem, other))
    bindings = [each.bind(problem) for each in both]
    mine, its = (binding.solve(problem, compiled) for binding in bindings)
    hidden = [name for name in mine if name in its and not problem.complete(name)]
    found = {name: _gaps(mine[name], its[name]) for name in hidden}
    gaps = xr.Dataset({name: gap for name, gap in found.items() if gap is not None})
    apart = [
        dict(zip(map(str, gap.dims), map(int, places[0]), strict=True))
        for gap in gaps.values()
        if len(places := np.argwhere(gap.values > tolerance))
    ]
    if not apart:
        return Comparison(gaps, None, None, (mine, its))
    cursors = Cursor(bindings[0], problem, None), Cursor(bindings[1], problem, None)
    first, gap = _parting(*cursors, tolerance) or (None, None)
    position = first[0].position if first else min(apart, key=lambda at: at.get("time", 0))
    return Comparison(gaps, first, position, (mine, its), gap)


def _gaps(one: Any, other: Any) -> "xr.DataArray | None":
    if isinstance(one, DiscreteBelief) and isinstance(other, DiscreteBelief):
        gap = distances.between_states(one.values, other.values)
    elif isinstance(one, GaussianBelief) and isinstance(other, GaussianBelief):
        pairs = ((each.mean_where_proper.values, each.std.values) for each in (one, other))
        gap = distances.between_reals(*pairs).max(-1)
    else:
        return None
    return labelled(gap, one.dims, one.axes)


def _parting(
    one: Cursor, other: Cursor, tolerance: float
) -> tuple[tuple[Step, Step], float] | None:
    """Follow the stored messages, which stand for the same thing whatever led up to them."""
    for _ in range(MOST_COMPARED):
        sent = one.send()
        if sent is None:
            break
        twin = None if sent.site.edge.local else editing.counterpart(other, sent, False)
        if twin and (gap := sent.writes[0].distance(twin.writes[0]) or 0.0) > tolerance:
            return (Step(sent, one), Step(twin, other)), gap
    return None
