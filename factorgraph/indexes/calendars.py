"""The rules that times follow from step to step: a fixed period, or a calendar's.

A rule gives the time at any number of steps from its origin. Real times may stray from it a little,
which is their jitter.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.api import guess_datetime_format

from factorgraph import memory
from factorgraph.errors import DataError

#: How far from its step a time may lie, as a share of a step.
JITTER = 0.25
#: A clock may drift any distance, so long as each gap is this near a whole number of steps.
DRIFT = 0.1
#: With no step declared, the shortest and the longest gap that count as the usual one.
SHORTEST, LONGEST = 0.6, 1.5
#: A pattern of weekdays counts as a rule once it has lasted this many days.
PATTERN_DAYS = 21
_DAY = pd.Timedelta(days=1)


@dataclass(frozen=True)
class Fixed:
    """A fixed period. With `local`, it is counted on the wall clock."""

    origin: Any
    period: Any
    local: bool = False

    def at(self, steps: np.ndarray) -> pd.Index:
        """Return the times at some numbers of steps."""
        return pd.Index(self.origin + pd.Index(steps) * self.period)

    def steps(self, times: pd.Index) -> np.ndarray:
        """Return how many steps each time lies from the origin, with fractions."""
        return np.asarray((times - self.origin) / self.period, float)


@dataclass(frozen=True)
class Offsets:
    """One of pandas's calendar rules, such as business days."""

    origin: pd.Timestamp
    offset: Any
    local = True

    def at(self, steps: np.ndarray) -> pd.Index:
        """Return the times at some numbers of steps."""
        whole = np.maximum(steps, 0).astype(int)
        grid = pd.date_range(self.origin, periods=whole.max() + 2, freq=self.offset)
        return grid[whole] + (grid[whole + 1] - grid[whole]) * (steps - whole)

    def steps(self, times: pd.Index) -> np.ndarray:
        """Return how many steps each time lies from the origin, with fractions."""
        grid = pd.date_range(self.origin, times.max() + 2 * self.offset, freq=self.offset)
        days = Fixed(self.origin, _DAY)
        return np.interp(days.steps(times), days.steps(grid), np.arange(len(grid)))


@dataclass(frozen=True)
class Months:
    """The same `day` of every so many months, or the last day of a month that is shorter."""

    origin: pd.Timestamp
    months: int
    day: int
    local = True

    def at(self, steps: np.ndarray) -> pd.Index:
        """Return the times at some whole numbers of steps."""
        months = np.datetime64(self.origin.to_datetime64(), "M") + self.months * steps
        days = np.minimum(months.astype("M8[D]") + (self.day - 1), (months + 1).astype("M8[D]") - 1)
        return pd.DatetimeIndex(days) + (self.origin - self.origin.normalize())


@dataclass(frozen=True)
class Calendar:
    """Some times, the step of each, and the rule that they follow: `exact`, or with jitter."""

    times: pd.Index
    steps: np.ndarray
    rule: Any
    exact: bool

    @classmethod
    def found(cls, times: pd.Index) -> "Calendar | None":
        """Return the calendar by which some times are consecutive steps, if there is one."""
        steps, plain = np.arange(len(times)), _plain(times)
        for rule in _guesses(times):
            if _fits(rule, plain, steps):
                return cls(times, steps, rule, True)
        if len(times) < 3:
            return None
        if even(times):
            usual = (plain[-1] - plain[0]) / steps[-1]
            slope = np.polyfit(steps, Fixed(plain[0], usual).steps(plain), 1)[0]
            return cls(times, steps, Fixed(plain[0], usual * slope), False)
        if isinstance(plain, pd.DatetimeIndex):
            (rule,) = _declared("B", plain)
            whole = _whole(rule.steps(_on(rule, plain)))
            if whole is not None and (whole == steps).all():
                return cls(times, steps, rule, False)
        return None

    @classmethod
    def declared(cls, step: Any, every: dict[str, pd.Index]) -> "tuple[Calendar, list[np.ndarray]]":
        """Return the calendar of several owners' times under a step, and each owner's steps."""
        alike = comparable(every)
        plains, failures = [*map(_plain, alike)], []
        rules = _declared(step, min(plains, key=lambda times: times[0]))
        for rule in rules:
            try:
                places = _placed(rule, dict(zip(every, plains, strict=True)), step)
            except DataError as error:
                failures.append(error)
                continue
            steps, chosen = np.unique(np.concatenate(places), return_index=True)
            times = alike[0].append(alike[1:])[chosen]
            exact = [x for x in (*rules, *_monthly(rule, times)) if _fits(x, _plain(times), steps)]
            return cls(times, steps, (*exact, rule)[0], bool(exact)), places
        raise failures[0]

    def at(self, steps: np.ndarray) -> pd.Index:
        """Return the times of some steps, in the form of the known ones."""
        known, rule = _plain(self.times), self.rule
        if self.exact:
            found = rule.at(steps)
        else:
            strays = rule.steps(_on(rule, known)) - self.steps
            steady = np.ptp(strays) < 2 * JITTER
            strays = np.median(strays) if steady else np.interp(steps, self.steps, strays)
            found = _rounded(rule.at(steps + strays), known)
        if rule.local and getattr(known, "tz", None):
            found = found.tz_localize(known.tz, np.ones(len(found), bool), "shift_forward")
        if isinstance(self.times, pd.PeriodIndex):
            return found.to_period(self.times.freq)
        if found.dtype.kind in "mM" and (coarse := found.as_unit(known.unit)).equals(found):
            return coarse
        return found

    def filled(self) -> pd.Index:
        """Return the time of every step, from the first known one to the last."""
        absent = np.setdiff1d(np.arange(self.steps[-1]), self.steps)
        if not len(absent):
            return self.times
        whole = self.times.append(self.at(absent)).sort_values()
        if not whole.is_unique:
            raise DataError(
                "The step is shorter than the periods that label the data. Lengthen it."
            )
        return whole

    def ahead(self, times: pd.Index, count: int) -> np.ndarray:
        """Return how many steps some times lie past the last known one; NaN beyond `count`."""
        if _kind(times) != _kind(self.times):
            raise DataError(f"They are {_kind(times)}, but the past ones are {_kind(self.times)}.")
        grid = _plain(self.at(self.steps[-1] + np.arange(count + 2)))
        scale = Fixed(grid[0], grid[1] - grid[0])
        ticks = np.arange(len(grid))
        return np.interp(scale.steps(_plain(times)), scale.steps(grid), ticks, 0.0, np.nan)


def as_times(labels: Any) -> pd.Index | None:
    """Return labels as dates, periods, durations or numbers; None if they are only names."""
    labels = pd.Index(labels) if isinstance(labels, range) else labels
    if isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex | pd.RangeIndex):
        return labels
    kind = labels.inferred_type
    if kind in ("integer", "floating", "mixed-integer-float"):
        return pd.Index(labels.to_numpy(np.int64 if kind == "integer" else float))
    if kind == "timedelta":
        return pd.to_timedelta(labels)
    if kind in ("string", "date", "datetime", "datetime64"):
        for utc in (False, True):  # offsets that change with the season need UTC
            with contextlib.suppress(ValueError, TypeError):
                return pd.to_datetime(labels, format="ISO8601", utc=utc)
    return None


def comparable(every: dict[str, pd.Index]) -> list[pd.Index]:
    """Return several owners' times in the first one's zone, once they are all of one kind."""
    first = next(iter(every.values()))
    for owner, times in every.items():
        if _kind(times) != _kind(first):
            raise DataError(
                f"The times of {owner} are {_kind(times)}, but those of {next(iter(every))} "
                f"are {_kind(first)}. Convert one to the other."
            )
    zone = getattr(first, "tz", None)
    return [times.tz_convert(zone) if zone else times for times in every.values()]


def spellings(labels: Any) -> list[pd.Index]:
    """Return the times that labels are or may spell. 01/02/2024 can be read in two ways."""
    if (times := as_times(labels)) is not None or labels.inferred_type != "string":
        return [] if times is None else [times]
    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(labels[0], dayfirst) for dayfirst in (False, True)}
    every = (
        pd.to_datetime(labels, format=x, errors="coerce", utc=True) for x in sorted(forms - {None})
    )
    return [x for x in every if not x.hasnans and x.is_monotonic_increasing and x.is_unique]


def even(times: pd.Index) -> bool:
    """Tell whether times have a fixed period, but for jitter."""
    if len(times) < 3 or isinstance(times, pd.RangeIndex):
        return True
    spans = gaps(times)
    if spans.max() < 1.04 * spans.min():
        return True
    usual = np.sort(spans)[(len(spans) - 1) // 2]
    # Jitter may add up, but only a change of rate strays this far from a line.
    strays = abs(np.cumsum(spans / spans.mean() - 1)).max()
    steady = strays < 0.5 + 0.02 * len(spans)
    return bool(steady and SHORTEST * usual <= spans.min() and spans.max() < LONGEST * usual)


def gaps(times: pd.Index) -> np.ndarray:
    """Return the gaps between times, in any one unit."""
    return np.diff(times.to_numpy() if times.dtype.kind in "if" else times.asi8).astype(float)


def unevenness(times: pd.Index) -> tuple[int, int, str]:
    """Return where the oddest gap is, where a usual one is, and a step that might be meant."""
    plain = _plain(times)
    spans = gaps(plain)
    usual = int(np.argsort(spans, kind="stable")[(len(spans) - 1) // 2])
    step = f"{spans[usual]:g}"
    if plain.dtype.kind in "mM":
        period = plain[usual + 1] - plain[usual]
        months, days = round(period / _DAY / 30.44), round(period / _DAY)
        step = repr(f"{days}D" if period > 0.9 * _DAY else offset(period).freqstr)
        if plain.dtype.kind == "M" and days >= 28:
            step = repr(f"{months}MS")
        elif plain.dtype.kind == "M" and days == 1 and plain.day_of_week.max() < 5 < len(plain):
            spans, step = np.diff(_declared("B", plain)[0].steps(_wall(plain))), "'B'"
    return int(np.argmax(abs(np.log(np.maximum(spans / spans[usual], 1e-9))))), usual, step


def offset(step: Any) -> Any:
    """Return a step as one of pandas's offsets. The names of periods, such as "M", serve too."""
    try:
        return pd.tseries.frequencies.to_offset(step)
    except ValueError:
        return pd.Period("2000", step).freq


def fixed_period(step: Any) -> pd.Timedelta | None:
    """Return the length of a step; None if that varies, as a month's does."""
    rule = offset(step)
    if isinstance(rule, offsets.Day | offsets.Week):
        return rule.n * _DAY * (7 if isinstance(rule, offsets.Week) else 1)
    return pd.Timedelta(rule) if isinstance(rule, offsets.Tick) else None


def _kind(times: pd.Index) -> str:
    if isinstance(times, pd.PeriodIndex):
        return f"periods of {times.freqstr!r}"
    if isinstance(times, pd.DatetimeIndex):
        return "dates with a time zone" if times.tz else "dates"
    return "durations" if isinstance(times, pd.TimedeltaIndex) else "numbers"


def _plain(times: pd.Index) -> pd.Index:
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


def _wall(times: pd.Index) -> pd.Index:
    return times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times


def _on(rule: Any, times: pd.Index) -> pd.Index:
    """Return times on the clock that a rule counts by."""
    return _wall(times) if rule.local else times


def _fits(rule: Any, times: pd.Index, steps: np.ndarray) -> bool:
    # A few steps rule out most guesses, and a calendar's rule is slow to unroll.
    for part in (slice(8), slice(None)):
        found, own = rule.at(steps[part]), _on(rule, times[part])
        rounded = own.dtype.kind == "f" and abs(found - own).max() < 1e-6 * rule.period
        if not (rounded or (found == own).all()):
            return False
    return True


def _periodic(times: pd.Index, period: Any) -> list[Any]:
    """Return the rules for a period. Days follow the wall clock first, and hours the true one."""
    if not getattr(times, "tz", None):
        return [Fixed(times[0], period)]
    rules = [Fixed(times[0], period), Fixed(_wall(times)[0], period, local=True)]
    return rules if period % _DAY else rules[::-1]


def _declared(step: Any, times: pd.Index) -> list[Any]:
    """Return the rules that a step can mean, for times that start as these do."""
    numeric, kind = isinstance(step, int | float), _kind(times)
    if numeric and kind == "numbers":
        return [Fixed(times[0], step)]
    if not numeric and kind != "numbers":
        if period := fixed_period(step):
            return _periodic(times, period)
        if kind != "durations":
            rule = offset(step)
            return [Offsets(rule.rollback(_wall(times)[0]), rule)]
    wanted = "a number" if kind == "numbers" else "a period such as '1D'"
    raise DataError(
        f"The graph has step={step!r}, but the times are {kind}. Convert them, or give {wanted} "
        "or 'row' as the step."
    )


def _months(times: pd.Index, months: int) -> list[Months]:
    wall = _wall(_plain(times))
    day = 31 if (wall.day == wall.days_in_month).all() else wall.day.max()
    return [Months(wall[0], months, day)] if months > 0 else []


def _months_apart(one: pd.Timestamp, other: pd.Timestamp) -> int:
    return 12 * (other.year - one.year) + other.month - one.month


def _monthly(rule: Any, times: pd.Index) -> list[Months]:
    """Return the rule that keeps the times' own day, where a declared step is some months."""
    if not isinstance(rule, Offsets):
        return []
    first, second = rule.at(np.arange(2))
    return _months(times, _months_apart(first, second)) if second - first >= 25 * _DAY else []


def _guesses(times: pd.Index) -> Iterator[Any]:
    """Yield the rules that consecutive times may follow, the likeliest first."""
    plain, freq = _plain(times), getattr(times, "freq", None)
    if freq is not None and (len(times) == 1 or times is plain):
        for rule in _declared(freq, plain):
            yield from (rule, *_monthly(rule, times))
    if isinstance(times, pd.RangeIndex):
        yield Fixed(times.start, times.step)
    if len(times) < 2:
        return
    if not isinstance(plain, pd.DatetimeIndex):
        mean = (plain[-1] - plain[0]) / (len(plain) - 1)
        yield Fixed(plain[0], mean if plain.dtype.kind == "f" else plain[1] - plain[0])
        return
    wall = _wall(plain)
    yield from _months(times, _months_apart(wall[0], wall[1]))
    for period in dict.fromkeys([wall[1] - wall[0], plain[1] - plain[0]]):
        yield from _periodic(plain, period) if period > 0 * _DAY else ()
    first, months = wall[0], _months_apart(wall[0], wall[1])
    rules = [offset(name) for name in ("B", "bh", "SMS", "SME")]
    if months > 0:
        rules += [offsets.BMonthBegin(months), offsets.BMonthEnd(months)]
        rules += [offsets.WeekOfMonth(months, False, min(first.day - 1, 27) // 7, first.weekday())]
        rules += [offsets.LastWeekOfMonth(months, False, first.weekday())]
    if wall[-1] - first >= (PATTERN_DAYS - 3) * _DAY:
        weekdays = np.isin(range(7), wall.day_of_week)
        rules += [offsets.CustomBusinessDay(weekmask=weekdays.tolist())]
    yield from (Offsets(first, rule) for rule in rules)


def _whole(steps: np.ndarray) -> np.ndarray | None:
    """Return the whole steps from the first, for fractional ones; None if they stray too far."""
    jumps = np.rint(np.diff(steps))
    whole = np.concatenate([[0.0], np.cumsum(jumps)])
    strays = steps - whole
    near = abs(strays - np.median(strays)).max() < JITTER or abs(np.diff(strays)).max() < DRIFT
    return whole if near and (jumps > 0).all() else None


def _placed(rule: Any, every: dict[str, pd.Index], step: Any) -> list[np.ndarray]:
    """Return the step of each time of each owner, counted from the earliest."""
    places, phase = [], None
    for owner, times in every.items():
        steps = rule.steps(_on(rule, times))
        memory.require(
            64 * int(steps[-1]),
            f"The {steps[-1]:,.0f} steps that {owner} spans",
            "Lengthen the step.",
        )
        whole, bad = _whole(steps), 0
        if whole is not None:
            own = np.median(steps - whole)
            phase = own if phase is None else phase
            shift = np.rint(own - phase)
        else:
            jumps = np.diff(steps)
            bad = 1 + int(np.argmax(abs(jumps - np.maximum(np.rint(jumps), 1))))
        if whole is None or abs(own - phase - shift) >= JITTER:
            before = times[bad - 1] if bad else next(iter(every.values()))[0]
            raise DataError(
                f"The time {times[bad]} of {owner} is not a whole number of steps of {step!r} from "
                f"{before}. Resample the data, or give the graph a shorter step, or step='row'."
            )
        places.append((whole + shift).astype(int))
    first = min(each[0] for each in places)
    return [each - first for each in places]


def _rounded(times: pd.Index, known: pd.Index) -> pd.Index:
    """Return times that are no finer than the known ones: whole days, say."""
    if known.dtype.kind == "i":
        return pd.Index(np.rint(times.to_numpy()).astype(np.int64))
    if known.dtype.kind == "f":
        return times
    days = isinstance(known, pd.DatetimeIndex) and _wall(known).is_normalized
    if days and getattr(times, "tz", None):
        return (times + _DAY / 2).normalize()
    return times.round("D") if days else times.as_unit(known.unit)
