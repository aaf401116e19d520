"""Where a search starts: the user's guess, a smoother's means, and outward from those."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Chunk, Problem, read_series
from factorgraph.errors import DataError, FactorGraphError, inner_iterations
from factorgraph.layout.flat import Sites
from factorgraph.schedules.chain.schedules import ForwardBackward
from factorgraph.schedules.gauss_newton.plan import TangentPlan
from factorgraph.schedules.gauss_newton.tangents import Tangents
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.variables import TIME

#: A smoother gives the start where a step has up to so many hidden sites, and so few are pinned.
NARROW_STEP, FEW_PINS = 24, 3
#: The most evaluations that go into placing one site, and the change in its cost that ends them.
LOCAL_STEPS, LOCAL_GAIN = 12, 1e-2
#: A start of the schedule's own is this many standard deviations off, so that it is no saddle.
NUDGE = 1e-2


def guessed(layout: Sites, problem: Problem, guess: Mapping[str, Any]) -> np.ndarray:
    """Return a guess as (batch, cells), with NaN where it says nothing."""
    found, axes = np.full((*problem.batch_shape, layout.cells), np.nan), problem.axes
    for name, value in guess.items():
        variable = problem.template.variable(name)
        if variable.kind != "real":
            raise DataError(f"A guess is for real variables, and {name!r} is not one.")
        if isinstance(value, float | int) or (
            isinstance(value, np.ndarray) and value.shape == (variable.size,)
        ):
            value = np.broadcast_to(value, (*layout.shape(variable), variable.size))
        try:
            series = read_series(problem.template, {name: value})[name]
        except DataError as error:
            raise DataError(f"In the guess, which is read as data are: {error}") from None
        array, dims, coords = series.array, series.dims, dict(series.coords)
        if extra := [dim for dim in dims if dim not in axes.sizes]:
            raise DataError(
                f"The guess for {name!r} has a dimension {extra[0]!r}, and the data do not."
            )
        for dim, first in problem.offsets.items() if isinstance(problem, Chunk) else ():
            if dim in dims:
                own = np.arange(first, first + axes.sizes[dim])
                if (labels := coords.pop(dim, None)) is not None and dim in axes.coords:
                    own = np.array([labels.get_loc(label) for label in axes.coords[dim]])
                array = array.take(own, dims.index(dim))
        array = axes.ordered(array, dims, coords, f"The guess for {name!r}")
        batch = [dim for dim in problem.batch if dim in dims]
        array = np.moveaxis(array, [dims.index(dim) for dim in batch], range(len(batch)))
        lead = [axes.sizes[dim] if dim in batch else 1 for dim in problem.batch]
        found[..., layout.cells_of(name)] = array.reshape(*lead, -1)
    return found.reshape(-1, layout.cells)


def smoothed(layout: Sites, problem: Problem, values: np.ndarray) -> np.ndarray:
    """Fill in some values (batch, cells) from a smoother, if they leave whole series unknown."""
    template = problem.template
    hidden = [v for v in layout.variables if v.kind == "real" and not problem.settled(v.name)]
    series = [v for v in hidden if TIME in v.over and v.name not in problem.observed]
    pins = {ref.step for refs in template.refs.values() for ref in refs} - {None}
    width = sum(math.prod(layout.sizes[dim] for dim in v.over if dim != TIME) for v in hidden)
    unknown = any(np.isnan(values[:, layout.cells_of(v.name)]).all() for v in series)
    if not unknown or width > NARROW_STEP or len(pins) > FEW_PINS:
        return values
    found = values.copy()
    with contextlib.suppress(FactorGraphError), inner_iterations():  # it needs proper priors
        posterior = ForwardBackward().infer(problem)
        for variable in hidden:
            belief: Any = posterior[variable.name]
            mean = belief.mean.transpose(*problem.batch, *variable.over, ...).values.copy()
            periods = template.periods.get(variable.name, ()) if TIME in variable.over else ()
            for i in np.flatnonzero(periods):
                axis = len(problem.batch) + variable.over.index(TIME)
                mean[..., i] = np.unwrap(mean[..., i], axis=axis, period=periods[i])
            spread = belief.std.transpose(*problem.batch, *variable.over, ...).values
            mean, spread = (x.reshape(len(found), -1) for x in (mean, spread))
            found[:, layout.cells_of(variable.name)] = mean + NUDGE * spread * _uneven(
                mean.shape[1]
            )
    return np.where(np.isnan(values), found, values)


class _Reading(NamedTuple):
    """Some instances that each read one site still to be placed, in the same hidden column."""

    source: Tangents
    column: int
    instances: np.ndarray

    @property
    def sites(self) -> np.ndarray:
        return self.source.group.sites[self.instances, self.column]

    def where(self, chosen: np.ndarray) -> "_Reading":
        return self._replace(instances=self.instances[chosen])


def completed(plan: TangentPlan, evidence: Evidence, values: np.ndarray) -> np.ndarray:
    """Return a point that has some `values` (batch, cells), and fills their gaps.

    Sites are placed in waves, each by the factors whose other sites have been. In a pose graph that
    is dead reckoning. A site that one factor settles goes before one that needs several, and a
    wave that has nowhere to start does so from the tightest priors. Values start near one, since
    products, logarithms and lengths have no useful tangent at zero.
    """
    layout = plan.layout
    absent = np.isnan(values) & ~plan.pattern.known_cells & ~layout.discrete.repeat(layout.size)
    point = np.where(absent, _uneven(layout.cells), values)
    waiting = np.logical_or.reduceat(absent.any(0), layout.start[:-1])
    read = np.zeros(layout.count, bool)
    for source in plan.tangents:
        read[source.sites] = True
    waiting &= read
    if not waiting.any():
        return point
    evidence = evidence._replace(point=point)
    priors = [x for x in _ready(plan, waiting) if len(x.source.hidden) == 1]
    # The last site, as in a curve fit, is left to the search itself, whose steps are safer.
    priors = [x for x in priors if x.source.group.linear or waiting.sum() > 1]
    tightness = np.zeros(layout.count)
    for sites, weight in _place(layout, evidence, absent, priors):
        tightness[sites] = weight
    while waiting.any():
        ready, due = _ready(plan, waiting), np.zeros(layout.count, bool)
        links = [x for x in ready if len(x.source.hidden) > 1]
        for each in links:
            due[each.sites] |= each.source.height >= layout.size[each.sites]
        if not due.any():
            due = waiting & (tightness > 0.01 * tightness[waiting].max())
        if not due.any():
            for each in links:
                due[each.sites] = True
        if not due.any():
            due[waiting.argmax()] = True
        waiting &= ~due
        links = _of(links, due)
        for each in _of(links, tightness == 0):
            _beside(layout, point, absent, each)
        if angular := [x for x in links if np.any(x.source.group.factor.periods)]:
            # Readings of an angle may pull opposite ways round the circle, so one goes first.
            single = [x.where(np.unique(x.sites, return_index=True)[1]) for x in angular]
            if sum(len(x.instances) for x in angular) > due.sum():
                for each in single:
                    _place(layout, evidence, absent, [each])
        if angular or (links and (waiting.any() or due.sum() > 1)):
            _place(layout, evidence, absent, _of(ready, due))
    return point


def _ready(plan: TangentPlan, waiting: np.ndarray) -> list[_Reading]:
    found = []
    for source in plan.tangents:
        open_ = [waiting[source.group.sites[:, column]] for column in source.hidden]
        single = sum(open_) == 1
        for column, own in zip(source.hidden, open_, strict=True):
            found.append(_Reading(source, column, np.flatnonzero(own & single)))
    return [each for each in found if len(each.instances)]


def _of(readings: Sequence[_Reading], chosen: np.ndarray) -> list[_Reading]:
    found = (each.where(chosen[each.sites]) for each in readings)
    return [each for each in found if len(each.instances)]


def _beside(layout: Sites, point: np.ndarray, absent: np.ndarray, reading: _Reading) -> None:
    """Put sites next to another of their size that the same factor reads."""
    group, cells = reading.source.group, layout.cells_at(reading.sites)
    for column in reading.source.hidden:
        if column != reading.column and group.sizes[column] == cells.shape[1]:
            other = group.sites[reading.instances, column]
            if (layout.owner[other] == layout.owner[reading.sites]).all():
                near = point[:, layout.cells_at(other)] + 1e-3 * _uneven(cells.shape[1])
                point[:, cells] = np.where(absent[:, cells], near, point[:, cells])


def _place(
    layout: Sites, evidence: Evidence, absent: np.ndarray, readings: Sequence[_Reading]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Move the absent cells of some sites, each to fit its own rows. Return their precisions."""
    found, point = [], evidence.point
    assert point is not None
    for size in sorted({x.source.group.sizes[x.column] for x in readings}):
        own = [x for x in readings if x.source.group.sizes[x.column] == size]
        sites = np.unique(np.concatenate([x.sites for x in own]))
        cells = layout.cells_at(sites)
        best, step = point[:, cells], np.zeros((len(point), *cells.shape))
        least, spread = np.full(step.shape[:2], np.inf), step.copy()
        precision, active = np.zeros(least.shape), np.ones(least.shape, bool)
        for _ in range(LOCAL_STEPS):
            cost, normal = _local(evidence, own, sites, absent[:, cells])
            better = active & (cost < least) & np.isfinite(normal).all((-2, -1))
            best[better], least[better] = point[:, cells][better], cost[better]
            matrix, right = normal[better][..., :-1], normal[better][..., -1]
            scale = np.sqrt(np.diagonal(matrix, 0, 1, 2))
            precision[better] = (scale * scale).max(-1)
            spread[better] = unit = (scale > 0) / (scale + (scale == 0))
            matrix = matrix * unit[:, None] * unit[..., None] + 1e-9 * np.eye(size)
            step *= 0.3
            step[better] = unit * np.linalg.solve(matrix, (unit * right)[..., None])[..., 0]
            active[better] = np.vecdot(step[better], right) > LOCAL_GAIN
            point[:, cells] = best + step
            if not active.any():
                break
        point[:, cells] = best + ~active[..., None] * step + NUDGE * spread * _uneven(size)
        found.append((sites, precision.max(0)))
    return found


def _local(
    evidence: Evidence, readings: Sequence[_Reading], sites: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each site's cost and its ``[A' A, A' b]``, as if all others were known."""
    size, far = free.shape[-1], np.zeros(len(free), bool)
    cost, normal = np.zeros(free.shape[:2]), np.zeros((*free.shape, size + 1))
    for reading in readings:
        source, at = reading.source, np.searchsorted(sites, reading.sites)
        rows = source.about(evidence, far, reading.instances, [])
        first = sum(source.group.sizes[c] for c in source.hidden if c < reading.column)
        values = rows.values[..., [*range(first, first + size), -1]]
        values[..., :-1] *= free[:, at, None]
        # A row without noise counts as one with very little.
        values *= np.where(rows.exact, 1e4, 1.0)[..., None]
        missed = np.where(rows.exact, values[..., -1], 0.0)
        places: Any = slice(None), at
        np.add.at(cost, places, np.vecdot(missed, missed) / 2 - rows.log_scale[..., 0])
        np.add.at(normal, places, values[..., :-1].mT @ values)
    return cost, normal


def _uneven(n: int) -> np.ndarray:
    return 0.5 + (0.618 * np.arange(1, n + 1)) % 0.5
