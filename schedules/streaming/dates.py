"""The dates of a stream's rows, which tell how long a step is and where a row belongs."""

import bisect
import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.data import clocks, steps
from factorgraph.errors import DataError
from factorgraph.indexes.matching import is_a
from factorgraph.template import ROW, Template
from factorgraph.variables import TIME

#: How many of the latest dates are kept, to tell their calendar by.
KEPT = 32
#: The most absent steps that one update may stand for.
MOST_ABSENT = 10**6
#: A date within this share of a step from the next one is taken for it, with no look at a calendar.
NEARLY = 0.05


@dataclass(frozen=True)
class Dates:
    """The dates of some consecutive steps, the last of which is step `end`."""

    recent: tuple[Any, ...] = ()
    end: int = -1

    def _until(self, t: int) -> tuple[Any, ...]:
        """Return those up to step `t`, where a stream stands that may have been rewound."""
        return self.recent[: max(len(self.recent) - max(self.end - t, 0), 0)]

    def index(self, t: int) -> Any:
        """Return the dates that lead up to step `t`; None if that step has none."""
        recent = self._until(t)
        if not recent or self.end < t:
            return None
        import pandas as pd

        return pd.Index(recent)

    def then(self, template: Template, t: int, date: Any, lag: int = 0) -> "Dates":
        """Return the dates with one more, which follows step `t`; its own step is `end`."""
        recent, end = self._until(t), min(self.end, t)
        try:
            if not recent or (template.period is None and end < t):
                return Dates((date,), _first(template, t + 1, date))
            if not date > recent[-1]:
                raise DataError(f"It is no later than {recent[-1]}. Add to a step with observe().")
            ahead = 1 if _follows(template, recent, date) else _steps_to(template, recent, date)
        except (DataError, TypeError) as error:
            raise DataError(f"The row dated {date} does not continue the stream. {error}") from None
        if not t < end + ahead <= t + MOST_ABSENT:
            raise DataError(
                f"The row dated {date} belongs at time {end + ahead:,}, but the stream is at time "
                f"{t}. Check its date, or pass plain values."
            )
        kept = recent[1 - max(KEPT, lag + 2) :] if ahead == 1 else ()
        return Dates((*kept, date), end + ahead)

    def gap(self, template: Template, t: int, later: "Dates") -> float:
        """Return the length of each step from `t` to the end of some `later` dates."""
        recent, end = self._until(t), min(self.end, t)
        if later.end > t and recent and (end == t or template.period is not None):
            return between(recent[-1], later.recent[-1]) / (later.end - end)
        if gap := clocks.fixed_gap(template) or (later.end > t < 0):
            return float(gap)  # that of a first step is not read
        raise DataError(
            "An SDE without dt= takes its steps from the times, so each update needs one. Pass "
            "update(data, time=...) or a dated row, or set graph.step to a fixed period."
        )

    def counts_steps(self, template: Template, time: Any) -> bool:
        """Tell whether a time is the number of a step: a whole one, unless the stamps are too."""
        stamped = template.clocked and self.recent and isinstance(self.recent[-1], int)
        return isinstance(time, int | np.integer) and not (
            stamped or isinstance(time, np.timedelta64)
        )

    def place(self, template: Template, t: int, date: Any) -> tuple[int, bool]:
        """Return the last step up to `t` that is not after a date, and whether it is at that."""
        recent, end = self._until(t), min(self.end, t)
        try:
            if not recent or (template.period is None and end < t):
                raise DataError("The latest updates had no dates. Give the number of a step.")
            if template.period is not None:
                early, late = sorted([date, recent[-1]])
                apart = 0 if early == late else _steps_to(template, (early,), late)
                return end + (apart if late == date else -apart), True
            k = bisect.bisect_right(recent, date)
        except (DataError, TypeError) as error:
            raise DataError(f"The row dated {date} has no place in the stream. {error}") from None
        return end - len(recent) + k, bool(k and recent[k - 1] == date)

    def at(self, step: int) -> Any:
        """Return the date of a recent step."""
        return self.recent[step - self.end - 1]

    def inserted(self, step: int, date: Any) -> "Dates":
        """Return the dates with a new one at a recent step, which moves the later ones on."""
        k = step - self.end - 1
        return Dates((*self.recent[:k], date, *self.recent[k:]), self.end + 1)


def between(earlier: Any, later: Any) -> float:
    """Return the time from one stamp to another: in seconds, if they are dates."""
    if isinstance(later, int | float):
        return float(later - earlier)
    if is_a(later, "pandas", "Timestamp") and 1700 < earlier.year <= later.year < 2200:
        return float((later.value - earlier.value) / 10**9)  # ten times as quick as a Timedelta
    if is_a(later, "pandas", "Period"):
        earlier, later = earlier.start_time, later.start_time
    return clocks.seconds(later - earlier)


def stamped(template: Template, data: Any, time: Any = None) -> tuple[Any, Any]:
    """Return a slice's data, and its time: the one stated, here or among the data, or their own."""
    if template.clocked and hasattr(data, "keys") and TIME in data:
        time = data[TIME] if time is None else time
        data = {key: value for key, value in data.items() if key != TIME}
    if time is None:
        time = date_of(template, data)
    elif is_a(time, "xarray", "DataArray") and not time.ndim:
        time = time.variable.set_dims(TIME).to_index()[0]
    if time is None or type(time) is int or (isinstance(time, float) and math.isfinite(time)):
        return data, time
    if isinstance(time, np.integer) and not isinstance(time, np.timedelta64):
        return data, int(time)
    if not is_a(time, "pandas", "Timestamp"):
        import pandas as pd

        from factorgraph.indexes.calendars import as_times

        if type(time) in (datetime.datetime, np.datetime64) and time == time:
            return data, pd.Timestamp(time)
        times = None if np.ndim(time) else as_times(pd.Index([time]))
        if times is None or times.hasnans or time in (np.inf, -np.inf):
            raise DataError(f"A time must be one date or one finite number, not {time!r}.")
        time = times[0]
    return data, time


def date_of(template: Template, data: Any) -> Any:
    """Return the time that a slice's data carry, as a row of a frame or a DataArray does."""
    parts = data.values() if isinstance(data, Mapping) else [data]
    if template.clocked and template.period is None:
        found = {time for time in map(_time, parts) if _counts(time, 1) or _counts(time, None)}
        if len(found) > 1:
            raise DataError(f"The data are dated {sorted(found)}. Give each time its own update.")
        return found.pop() if found else None
    if template.step == ROW or (template.step is None and not template.dynamics):
        return None
    found = {time for time in map(_time, parts) if _counts(time, template.step)}
    return min(found) if found else None


def _time(value: Any) -> Any:
    if is_a(value, "pandas", "Series"):
        return value.name
    if is_a(value, "xarray", "DataArray") and TIME in value.coords and TIME not in value.dims:
        return value[TIME].variable.set_dims(TIME).to_index()[0]
    return None


def _counts(time: Any, step: Any) -> bool:
    """Tell whether a label is a time. A whole number may be only the number of a row."""
    if isinstance(step, int | float):
        whole = isinstance(step, int) and isinstance(time, int | np.integer)
        return whole or isinstance(time, float)
    return isinstance(time, datetime.date | datetime.timedelta) or is_a(time, "pandas", "Period")


def _first(template: Template, t: int, date: Any) -> int:
    """Return the step of a first date: the next, `t`, unless the graph's own arrays have dates."""
    for _, which in template.labelled:
        labels = which.values.coords.get(TIME)
        if labels is not None and date in labels and (own := labels.get_loc(date)) != t:
            if own < t or template.period is None:
                raise DataError(f"The graph's arrays have that date at time {own}, not {t}.")
            return int(own)
    return t


def _follows(template: Template, recent: tuple[Any, ...], date: Any) -> bool:
    """Tell whether a date is plainly one step after the last. If not, its calendar must say."""
    if template.period is None:
        if template.clocked or len(recent) < 2:
            return template.clocked
        step = between(recent[0], recent[-1]) / (len(recent) - 1)
    else:
        step = template.bound("one step", lambda: _one_step(template.period))
        if isinstance(date, int | float) != isinstance(template.period, int | float):
            return False
        if not isinstance(step, int | float):
            return is_a(date, "pandas", "Timestamp") and recent[-1] + step == date
    return abs(between(recent[-1], date) - step) < NEARLY * step


def _one_step(period: Any) -> Any:
    """Return a declared step as a number, in seconds for dates, or else as pandas's offset."""
    if isinstance(period, int | float):
        return period
    from factorgraph.indexes.calendars import fixed_period, offset

    return clocks.seconds(fixed) if (fixed := fixed_period(period)) else offset(period)


def _steps_to(template: Template, recent: tuple[Any, ...], date: Any) -> int:
    import pandas as pd

    from factorgraph.indexes.calendars import Calendar, as_times

    if template.period is None:
        steps.require_regular(template, pd.Index([*recent, date]), {})
        return 1
    times: Any = as_times(pd.Index([recent[-1], date]))
    return int(Calendar.declared(template.period, {"the stream": times})[0].steps[-1])
