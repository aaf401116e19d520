"""Data for dynamics in continuous time: merging series by their times, and the gaps between."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from factorgraph.data import steps
from factorgraph.data.series import Series
from factorgraph.errors import DataError
from factorgraph.indexes.axes import require_sound
from factorgraph.template import Template
from factorgraph.variables import GAP, TIME, Variable

#: Two series' numeric times are one if they differ by less than this share of the shortest gap.
SAME = 1e-8


def no_times() -> DataError:
    """Return the error for an `SDE` whose step nothing gives."""
    return DataError(
        "An SDE without dt= takes its steps from the times, and none are given. Label the data "
        "with their times, add {'time': times} to them, or set graph.step to a fixed period."
    )


def stamps(times: Any) -> Series:
    """Return the data that stand for ``{"time": times}``: gaps that are yet to be worked out."""
    import pandas as pd

    if np.ndim(times) != 1:
        raise DataError(f"The times must be a list of dates or of numbers, not {times!r}.")
    labels = steps.times_of(pd.Index(times).rename(None), repr(TIME), None)
    return Series(np.full((len(labels), 1), np.nan), (TIME,), {TIME: labels})


def seconds(span: Any) -> float:
    """Return a difference of two times as a number: in seconds, if they are dates."""
    return float(span / np.timedelta64(1, "s") if hasattr(span, "total_seconds") else span)


def gaps(labels: Any) -> np.ndarray:
    """Return the time since the label before, (steps, 1). The first, which is unread, repeats."""
    times = steps.times_of(labels, "the data", None)
    times = times.to_timestamp() if hasattr(times, "to_timestamp") else times
    spans = (times[1:] - times[:-1]).to_numpy()
    spans = spans / np.timedelta64(1, "s") if spans.dtype.kind == "m" else spans.astype(float)
    if not np.isfinite(spans).all():
        raise DataError("One of the times is infinite. Drop its row.")
    return np.concatenate([spans[:1] if len(spans) else [1.0], spans])[:, None]


def fixed_gap(template: Template) -> float | None:
    """Return the length of a graph's declared step; None if it has none that is always the same."""
    if template.period is None or isinstance(template.period, int | float):
        return template.period and float(template.period)
    from factorgraph.indexes.calendars import fixed_period

    period = fixed_period(template.period)
    return period and seconds(period)


def on_one_clock(
    template: Template, given: Mapping[str, Series], arrays: Mapping[str, Any]
) -> tuple[dict[str, Series], Any]:
    """Return data with the same times, and with the gaps between those if they are read.

    The rest is as for `steps.spread`, which places them if a step is declared.
    """
    given, times = _named(given), None
    if template.period is None:
        given = merged(given, template.held)
    else:
        given, times = steps.spread(template, given, arrays)
    if template.clocked and (GAP not in given or np.isnan(given[GAP].array).all()):
        every = (times, *(each.coords.get(TIME) for each in given.values()), *arrays.values())
        labels = next((x for x in every if x is not None), None)
        if labels is not None and (template.period is None or times is not None):
            given[GAP] = Series(gaps(labels), (TIME,), {TIME: labels})
        else:
            given.pop(GAP, None)
    return given, times


def merged(given: Mapping[str, Series], held: Collection[str]) -> dict[str, Series]:
    """Return data with a row for every time that any has. Rows that one lacks are gaps, or held."""
    dated = {name: x.coords[TIME] for name, x in given.items() if TIME in x.coords}
    first: Any = next(iter(dated.values()), None)
    if all(labels is first or labels.equals(first) for labels in dated.values()):
        if dated:
            require_sound(TIME, first, repr(next(iter(dated)).replace(GAP, TIME)))
        return dict(given)
    from factorgraph.indexes.calendars import comparable

    every = comparable({repr(k): steps.times_of(x, repr(k), None) for k, x in dated.items()})
    together = every[0].append(every[1:])
    order = together.argsort(kind="stable")
    ordered = together[order]
    apart = np.asarray(ordered[1:] != ordered[:-1])
    if ordered.dtype.kind == "f":  # 3 * 0.1 is 0.3
        shortest = min((np.diff(x).min() for x in every if len(x) > 1), default=np.inf)
        size = np.maximum(abs(ordered[1:]), abs(ordered[:-1]))
        slack = np.maximum(SAME * np.minimum(shortest, size), 4 * np.spacing(size))
        apart = np.diff(ordered) > np.minimum(slack, shortest / 4)
    times, places = ordered[np.append(True, apart)], np.empty(len(order), int)
    places[order] = np.append(0, np.cumsum(apart))
    found = dict(given)
    for name, rows in zip(dated, np.split(places, np.cumsum([*map(len, every)])), strict=False):
        found[name] = steps.scattered(given[name], rows, len(times), times, name in held)
    return found


def components(
    template: Template, variable: Variable, given: dict[str, Series]
) -> dict[str, Series]:
    """Return a variable's components, each of which may have times of its own, `merged`."""
    return merged(given, given if variable.name in template.held else ())


def coming(
    template: Template, future: Mapping[str, Series], past: Any, length: int, count: int | None
) -> tuple[dict[str, Series], Any, int]:
    """Return the data of the next steps with their gaps, the whole series' times, and the count.

    `past` labels the `length` steps so far, or is None. The steps lie at the times that the
    `future` has, unless those are fewer than `count`, and so only some of the past's calendar.
    """
    future = _named(future)
    stated = GAP in future and np.isnan(future[GAP].array).all()
    own = {k: x for k, x in future.items() if stated or not steps.only_count(x.coords.get(TIME))}
    own = merged(own, template.held) if stated or template.period is None else {}
    labels = next((x.coords[TIME] for x in own.values() if TIME in x.coords), None)
    if labels is not None and past is not None and (stated or len(labels) == count):
        if count not in (None, len(labels)):
            raise DataError(f"The data have {len(labels)} times, but {count} steps are asked for.")
        times, count, future = _after(past, labels), len(labels), future | own
        future = {k: _undated(x) for k, x in future.items()}
    elif stated or count is None:
        raise DataError("The data so far have no times for these to follow. Ask for a count.")
    else:
        future, times = steps.on_coming_steps(template, future, past, length, count)
    if stated or GAP not in future:
        if times is None and fixed_gap(template) is None:
            raise DataError(
                "An SDE without dt= takes its steps from the times, and those so far follow no "
                "calendar. Give the times to look at, in place of their count."
            )
        spans = fixed_gap(template) if times is None else gaps(times[-count - 1 :])[-count:]
        future[GAP] = Series(np.full((count, 1), spans), (TIME,))
    return future, times, count


def held_on(series: Series, start: int) -> Series:
    """Return an input whose gaps after step `start` hold the value before them."""
    array = np.moveaxis(series.array, axis := series.dims.index(TIME), -1)
    places = np.arange(array.shape[-1])
    latest = np.maximum.accumulate(np.where(np.isnan(array) & (places > start), 0, places), -1)
    return Series(
        np.moveaxis(np.take_along_axis(array, latest, -1), -1, axis), series.dims, series.coords
    )


def _named(given: Mapping[str, Series]) -> dict[str, Series]:
    """Give any stated times to the data that have as many rows, and only numbers for them."""
    if GAP not in given or (labels := given[GAP].coords.get(TIME)) is None:
        return dict(given)
    return {
        name: Series(x.array, x.dims, {**x.coords, TIME: labels})
        if TIME in x.dims
        and x.array.shape[x.dims.index(TIME)] == len(labels)
        and steps.only_count(x.coords.get(TIME))
        else x
        for name, x in given.items()
    }


def _undated(series: Series) -> Series:
    coords = {dim: labels for dim, labels in series.coords.items() if dim != TIME}
    return Series(series.array, series.dims, coords)


def _after(past: Any, labels: Any) -> Any:
    """Return some times with later ones appended."""
    from factorgraph.indexes.calendars import comparable

    every = {"the past": past, "the steps to come": labels}
    past, labels = comparable({k: steps.times_of(x, k, None) for k, x in every.items()})
    if not labels[0] > past[-1]:
        raise DataError(
            f"The time {labels[0]} does not follow {past[-1]}, where the data end. Give later ones."
        )
    return past.append(labels)
