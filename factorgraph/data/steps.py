"""Which step of time each row of the data stands at, under a graph's `step`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data.series import MISSING, Series
from factorgraph.errors import DataError
from factorgraph.factor import Factor
from factorgraph.indexes.axes import require_sound
from factorgraph.template import Template
from factorgraph.variables import TIME

#: With no step declared, how far a forecast's data may lie from its steps, as a share of one:
#: after times that follow their calendar exactly, and after times with jitter.
AFTER_EXACT, AFTER_JITTER = 0.02, 0.4


def spread(
    template: Template, given: Mapping[str, Series], arrays: Mapping[str, Any]
) -> tuple[dict[str, Series], Any]:
    """Return data with a row for every step of a declared period, and the times of those steps.

    `arrays` has the time labels of coefficients, which must leave no step out. The times are None
    if nothing has any.
    """
    labels = {repr(name): each.coords.get(TIME) for name, each in given.items()} | dict(arrays)
    dated = {owner: x for owner, x in labels.items() if not only_count(x, template.step)}
    if not dated:
        return dict(given), None
    from factorgraph.indexes.calendars import Calendar

    every = {owner: times_of(each, owner, template.step) for owner, each in dated.items()}
    calendar, found = Calendar.declared(template.step, every)
    places, length = dict(zip(every, found, strict=True)), int(calendar.steps[-1]) + 1
    widths = (x.array.nbytes // max(_rows(x), 1) for x in given.values() if TIME in x.dims)
    memory.require(length * sum(widths), f"The {length:,} steps of the data", "Lengthen the step.")
    first: Any = next(iter(dated.values()))
    times = first if len(first) == length else calendar.filled()
    for owner in arrays.keys() & places.keys():
        if len(absent := np.setdiff1d(np.arange(length), places[owner])):
            raise DataError(
                f"{owner} has no entry for {times[absent[0]]}, which is a step of the data. Give "
                "it one for every step, as with .reindex(time=..., method='ffill')."
            )
    whole = dict(given)
    for name, each in given.items():
        if TIME in each.dims:
            rows = calendar.steps if _rows(each) == len(calendar.steps) else np.arange(length)
            rows = places.get(repr(name), rows)
            if len(rows) != _rows(each):
                raise DataError(
                    f"{name!r} has {_rows(each)} entries along 'time' and no dates, but the dated "
                    f"data have {len(calendar.steps)} rows over {length} steps. Give it dates too."
                )
            whole[name] = scattered(each, rows, length, times, name in template.held)
    return whole, times


def scattered(
    series: Series, rows: np.ndarray, length: int, times: Any, held: bool = False
) -> Series:
    """Return data whose rows stand at some of `length` steps, and are missing or `held` between."""
    array, axis = series.array, series.dims.index(TIME)
    if len(rows) < length:
        shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
        array = np.full(shape, np.nan if array.dtype == float else MISSING)
        given = np.moveaxis(series.array, axis, 0)
        if held:
            np.moveaxis(array, axis, 0)[rows[0] :] = given.repeat(np.diff(rows, append=length), 0)
        else:
            np.moveaxis(array, axis, 0)[rows] = given
    coords = {dim: labels for dim, labels in series.coords.items() if dim != TIME}
    return Series(array, series.dims, coords if times is None else {**coords, TIME: times})


def uneven(labels: Any) -> str:
    """Return where times are uneven, for a message; nothing if they are regular, or only names."""
    if labels.dtype.kind in "mM" and getattr(labels, "freq", None) is not None:
        return ""
    from factorgraph.indexes import calendars

    every = calendars.spellings(labels)
    if not every or any(calendars.even(x) or calendars.Calendar.found(x) for x in every):
        return ""
    odd, usual, _ = calendars.unevenness(every[0])
    return (
        f"{labels[odd]} is followed by {labels[odd + 1]}, but {labels[usual]} by "
        f"{labels[usual + 1]}"
    )


def require_regular(template: Template, labels: Any, values: Mapping[str, np.ndarray]) -> None:
    """Raise if times have gaps whose meaning a graph without a `step` leaves open."""
    if template.continuous and all(f.ports.get("dt") in f.varying for f in template.continuous):
        return
    if not template.dynamics or not (where := uneven(labels)):
        return
    from factorgraph.indexes import calendars

    times = calendars.spellings(labels)[0]
    gaps = calendars.gaps(times)
    if not all(_varies(factor, values, gaps) for factor in template.dynamics):
        example = calendars.unevenness(times)[2]
        raise DataError(
            f"The times are uneven: {where}. Say what one step is. With fg.Graph(step={example}) "
            "or another period, absent rows are missing readings; with fg.Graph(step='row'), each "
            "row is a step. A graph's .step can also be set later."
        )


def on_coming_steps(
    template: Template, future: Mapping[str, Series], past: Any, length: int, steps: int
) -> tuple[dict[str, Series], Any]:
    """Return data for the next steps with their rows in place, and the times of the whole series.

    `past` labels the `length` steps so far, or is None.
    """
    timed = {name: each for name, each in future.items() if TIME in each.dims}
    labels = {repr(name): each.coords.get(TIME) for name, each in timed.items()}
    times, rows = following(template, past, length, steps, labels)
    placed = {
        name: scattered(
            each, rows.get(repr(name), np.arange(steps)), steps, None, name in template.held
        )
        for name, each in timed.items()
    }
    return {**future, **placed}, times


def following(
    template: Template, past: Any, length: int, count: int, future: Mapping[str, Any]
) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the times of a series with `count` more steps, and the rows of its dated `future`.

    `past` labels the `length` steps so far, or is None. So are the times, if they cannot go on.
    """
    dated = {owner: x for owner, x in future.items() if not only_count(x, None)}
    if past is None and not dated:
        return None, {}
    from factorgraph.indexes.calendars import JITTER, Calendar, as_times

    for owner, labels in dated.items():
        require_sound(TIME, labels, owner)
    if past is None:
        return None, _undated(template, dated, length, count)
    times, period = as_times(past), template.period
    if times is None:
        return _appended(past, dated, count)
    if period is None or only_count(times, period):
        calendar = Calendar.found(times)
    else:
        calendar = Calendar.declared(period, {"the past": times})[0]
    every = {owner: times_of(labels, owner, None) for owner, labels in dated.items()}
    if calendar is None:
        return _appended(times, every, count)
    reach = JITTER if period else AFTER_EXACT if calendar.exact else AFTER_JITTER
    try:
        rows = {owner: _rows_ahead(calendar, x, count, reach, owner) for owner, x in every.items()}
    except DataError:
        # Rows may be steps whatever their times; and five weekdays do not yet tell their calendar.
        if period or any(len(each) != count for each in every.values()):
            raise
        whole, rows = _appended(times, every, count)
        free = template.step is not None or all(map(_varies, template.dynamics))
        if not (free or getattr(Calendar.found(whole), "exact", False)):
            raise
        return whole, rows
    coming = calendar.at(np.arange(length, length + count))
    zone = getattr(times, "tz", None)
    parts = [x.tz_convert(zone) if zone else x for x in every.values()]
    chosen = np.unique(np.concatenate([*rows.values(), np.arange(count)]), return_index=True)[1]
    coming = parts[0].append([*parts[1:], coming])[chosen] if parts else coming
    return times.append(coming), rows


def _rows_ahead(calendar: Any, times: Any, count: int, reach: float, owner: str) -> np.ndarray:
    try:
        steps = calendar.ahead(times, count)
    except DataError as error:
        raise DataError(f"The times of {owner} do not continue the data's. {error}") from None
    rows = np.rint(steps)
    fits = (abs(steps - rows) < reach) & (rows >= 1) & (rows <= count)
    fits[1:] &= np.diff(rows) > 0
    if not fits.all():
        first, last = calendar.at(calendar.steps[-1] + np.array([1, count]))
        raise DataError(
            f"{owner} is dated {times[np.argmin(fits)]}, which is none of the forecast's {count} "
            f"steps, from {first} to {last}. Give data for those, or a plain array."
        )
    return rows.astype(int) - 1


def _appended(past: Any, dated: Mapping[str, Any], count: int) -> tuple[Any, dict[str, np.ndarray]]:
    """Go on from labels that follow no calendar: only with others, one for each step."""
    if not dated:
        return None, {}
    (owner, first), *others = dated.items()
    for other, labels in others:
        if not labels.equals(first):
            raise DataError(f"{other} and {owner} have different times. Reindex them alike.")
    if len(first) != count:
        raise DataError(f"{owner} has {len(first)} entries along 'time', but needs {count}.")
    zone = getattr(first, "tz", None) and getattr(past, "tz", None)
    whole = past.append(first.tz_convert(zone) if zone else first)
    try:
        require_sound(TIME, whole, owner)
    except DataError:
        raise DataError(
            f"{owner} starts at {first[0]}, which does not follow {past[-1]}, where the data end. "
            "Give data for the steps after that, or a plain array."
        ) from None
    return whole, dict.fromkeys(dated, np.arange(count))


def _undated(
    template: Template, dated: Mapping[str, Any], length: int, count: int
) -> dict[str, np.ndarray]:
    """Return the rows of dated data after a past without dates: the first is the next step.

    That past was labelled by position, so whole numbers within reach are positions too.
    """
    if all(x.dtype.kind in "iu" and len(x) and x[0] < length + count for x in dated.values()):
        for owner, labels in dated.items():
            if labels[0] < length or labels[-1] >= length + count:
                raise DataError(
                    f"{owner} is labelled from {labels[0]} to {labels[-1]}, but the next steps are "
                    f"{length} to {length + count - 1}. Give data for those, or a plain array."
                )
        return {owner: labels.to_numpy(int) - length for owner, labels in dated.items()}
    if template.period is None:
        first = next(iter(dated.values()))
        if template.step is None:
            require_regular(template, first, {})
        return _appended(first[:0], dated, count)[1]
    from factorgraph.indexes.calendars import Calendar

    every = {owner: times_of(labels, owner, template.step) for owner, labels in dated.items()}
    calendar, rows = Calendar.declared(template.step, every)
    if calendar.steps[-1] + 1 != count:
        raise DataError(f"The data span {calendar.steps[-1] + 1} steps of 'time', not {count}.")
    return dict(zip(every, rows, strict=True))


def _varies(factor: Factor, values: Any = (), gaps: Any = None) -> bool:
    """Tell whether a factor has an array over time, or reads an input that holds the `gaps`."""
    if any(TIME in which.values.dims for which in factor.coefficients):
        return True
    for variable in (ref.variable for ref in factor.refs if ref.variable.name in values):
        if variable.kind == "input" and TIME in variable.over:
            axis = variable.over.index(TIME) - len(variable.over) - 1
            rows = np.moveaxis(values[variable.name], axis, 0).reshape(len(gaps) + 1, -1)
            for rates in (rows[1:] / gaps[:, None], rows[:-1] / gaps[:, None]):
                if (np.ptp(rates, axis=0) < 1e-3 * rates.min(0)).any():
                    return True
    return False


def only_count(labels: Any, step: Any = None) -> bool:
    """Tell whether time labels are absent, or merely number the rows."""
    if labels is None or isinstance(labels, range):
        return True
    import pandas as pd

    if isinstance(step, int | float) or step is None:
        return (
            step != 1
            and isinstance(labels, pd.RangeIndex)
            and (labels.start, labels.step) == (0, 1)
        )
    return labels.dtype.kind in "iu" and bool((np.diff(labels) == 1).all())


def times_of(labels: Any, owner: str, step: Any) -> Any:
    """Return labels as times that increase, or raise."""
    from factorgraph.indexes.calendars import as_times

    if not len(labels):
        raise DataError(f"{owner} has no entries along 'time'. Give at least one.")
    require_sound(TIME, labels, owner)
    if (times := as_times(labels)) is None:
        cure = "give the graph step='row'" if step else "pass a plain array"
        odd = next(
            (x for i, x in enumerate(labels[:1000]) if as_times(labels[i : i + 1]) is None),
            labels[-1],
        )
        raise DataError(
            f"The times of {owner}, such as {odd!r}, are neither dates nor numbers. Convert "
            f"them with pd.to_datetime, or {cure}."
        )
    return times


def _rows(series: Series) -> int:
    return series.array.shape[series.dims.index(TIME)]
