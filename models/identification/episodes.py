"""Recordings of a plant's outputs and inputs, and the windows that lie within them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.data import series, steps
from factorgraph.errors import DataError
from factorgraph.indexes.axes import require_sound
from factorgraph.indexes.matching import Along, Labelled, MismatchError, counts
from factorgraph.models.identification.regression import Sample
from factorgraph.variables import TIME, Variable

#: A direction with under this share of the largest variance is not excited.
SILENT = 1e-11


class Channels(NamedTuple):
    """The names of the outputs and of the inputs, where the recordings had any."""

    y: tuple[Any, ...] = ()
    u: tuple[Any, ...] = ()


def signal(
    value: Any, name: str, channels: int | None = None, names: Sequence[Any] = ()
) -> np.ndarray:
    """Return a private copy of a signal as (time, channels), with NaN for what is missing.

    Labelled channels are put in the order of their `names`.
    """
    found = in_order(value, name, names)
    array = found.array
    if array.ndim and (times := found.labels[0]) is not None:
        require_sound(TIME, times, name)
        if where := steps.uneven(times):
            raise DataError(
                f"The times of {name} are uneven: {where}. Give it a row for every step, as with "
                ".asfreq(step), or pass a plain array for each row to be one."
            )
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(f"{name} has shape {array.shape}, but must be (time, channels) or (time,).")
    width = (*array.shape, 1)[1]
    if channels not in (None, width):
        raise DataError(f"{name} has shape {array.shape}, but must be (time, {channels}).")
    return series.read(Variable(name, "real", width, TIME), array).array


def require_same_times(y: Any, u: Any, where: str = "") -> None:
    """Raise if outputs and inputs both have times, and those differ."""
    ours: Any = (*in_order(y, "y").labels, None)[0]
    theirs: Any = (*in_order(u, "u").labels, None)[0]
    if not (counts(ours) or counts(theirs) or ours[: len(theirs)].equals(theirs[: len(ours)])):
        raise DataError(f"y and u{where} have different times. Reindex them alike.")


def in_order(value: Any, name: str, names: Sequence[Any] = (), timed: bool = True) -> Labelled:
    """Return a signal with time first, or one row of it, with its channels as `names` has them."""
    roles = [*[Along(TIME)] * timed, Along("the model", (names,) * bool(names), True)]
    try:
        return Labelled.of(value, roles).arranged(roles)
    except MismatchError as error:
        raise DataError(f"The entries of {name} {error}") from None


def paired(y: np.ndarray, u: np.ndarray, where: str = "") -> np.ndarray:
    """Return inputs with a row for each output. The last acts on nothing seen, so it may lack."""
    if len(u) not in (len(y), len(y) - 1):
        raise DataError(
            f"There are {len(y)} rows of outputs but {len(u)} of inputs{where}. Both are (time, "
            "channels), and u[t] acts after y[t]."
        )
    return np.vstack([u, np.full((len(y) - len(u), u.shape[1]), np.nan)])


@dataclass(frozen=True)
class Episodes:
    """Recordings end to end: outputs `y` (time, p), inputs `u` (time, m), and their `ends`."""

    y: np.ndarray
    u: np.ndarray
    ends: np.ndarray
    channels: Channels = Channels()  # noqa: RUF009

    @classmethod
    def read(cls, pairs: Any) -> "Episodes":
        """Check a list of ``(y, u)`` pairs. Without inputs, u is None."""
        listed = list(pairs) if np.iterable(pairs) and not isinstance(pairs, np.ndarray) else []
        if not listed or not all(isinstance(x, tuple | list) and len(x) == 2 for x in listed):
            raise DataError("Give the episodes as a list of pairs, [(y1, u1), (y2, u2), ...].")
        ys, us = list[np.ndarray](), list[np.ndarray]()
        names = Channels(
            next(filter(None, (in_order(y, "y").columns for y, _ in listed)), ()),
            next(filter(None, (in_order(u, "u").columns for _, u in listed)), ()),
        )
        for i, (y, u) in enumerate(listed):
            where = f" of episode {i}" if len(listed) > 1 else ""
            require_same_times(y, u, where)
            ys.append(signal(y, "y" + where, ys[0].shape[1] if i else None, names.y))
            if u is None and not (i and us[0].shape[1]):
                us.append(np.zeros((len(ys[-1]), 0)))
            else:
                u = signal(u, "u" + where, us[0].shape[1] if i else None, names.u)
                us.append(paired(ys[-1], u, where))
        return cls(np.vstack(ys), np.vstack(us), np.cumsum([len(y) for y in ys]), names)

    def part(self, chosen: np.ndarray) -> "Episodes":
        """Return the samples of a mask. An episode ends wherever some are left out."""
        times = np.flatnonzero(chosen)
        last = (np.diff(times, append=-1) != 1) | np.isin(times + 1, self.ends)
        return Episodes(self.y[times], self.u[times], np.flatnonzero(last) + 1, self.channels)

    def thinned(self, samples: int, length: int = 500) -> "Episodes":
        """Return about so many samples, in pieces of some `length` from all over the data."""
        if len(self.y) <= samples:
            return self
        return self.part(np.arange(len(self.y)) % (length * len(self.y) // samples) < length)

    @property
    def ages(self) -> np.ndarray:
        """For each sample, how many come before it in its episode."""
        lengths = np.diff(self.ends, prepend=0)
        return np.arange(len(self.y)) - np.repeat(self.ends - lengths, lengths)

    def windows(
        self, parts: Sequence[tuple[np.ndarray, range]]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the times t whose windows lie in one episode and have no gap, and those windows.

        Each part is a signal with its offsets from t, and gives (times, offsets * channels).
        """
        offsets = [0, *(k for _, span in parts if span for k in (span[0], span[-1]))]
        first, last = min(offsets), max(offsets)
        episode = np.searchsorted(self.ends, np.arange(len(self.y)), side="right")
        times = np.arange(-first, len(self.y) - last)
        times = times[episode[times + first] == episode[times + last]]
        for rows, span in parts:
            if span and (absent := np.isnan(rows)).any():
                gaps = np.append(0, absent.any(1).cumsum())
                times = times[gaps[times + span.stop] == gaps[times + span.start]]
        widths = [len(span) * rows.shape[1] for rows, span in parts]
        memory.require(
            24 * sum(widths) * (len(times) + sum(widths)) if len(times) else 0,
            f"{len(times):,} windows of {sum(widths):,} numbers",
            "Use a shorter window.",
        )
        if not len(times):  # a window may be far longer than the data
            return times, [np.zeros((0, width)) for width in widths]
        return times, [
            rows.take(times[:, None] + np.array(span, int), 0).reshape(len(times), width)
            for (rows, span), width in zip(parts, widths, strict=True)
        ]


def scales(rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and standard deviation; the latter is zero if it is constant."""
    rows = np.asfortranarray(rows)  # sums down a few long columns are far quicker so
    seen = ~np.isnan(rows)
    if (count := seen.sum(0)).min(initial=2) < 2:
        raise DataError(
            f"There is too little data: {name}[:, {count.argmin()}] has {count.min()} values."
        )
    mean = np.where(seen, rows, 0.0).sum(0) / count
    spread = np.sqrt((np.where(seen, rows - mean, 0.0) ** 2).sum(0) / count)
    return mean, np.where(spread > 1e-13 * abs(mean), spread, 0.0)


def standardised(episodes: Episodes) -> tuple[Episodes, tuple[np.ndarray, ...]]:
    """Return the episodes in standard units, with the mean and scale of y and then of u."""
    (y_mean, y_scale), (u_mean, u_scale) = scales(episodes.y, "y"), scales(episodes.u, "u")
    if not u_scale.all():
        raise DataError(
            f"The inputs do not excite the plant: channel {u_scale.argmin()} of u is constant, so "
            "its effect cannot be learned. Record with an input that varies, such as noise."
        )
    if not y_scale.any():
        raise DataError("The outputs never change, so there are no dynamics to learn from them.")
    y_scale = np.where(y_scale > 0, y_scale, np.where(y_mean != 0, abs(y_mean), 1.0))
    y, u = (episodes.y - y_mean) / y_scale, (episodes.u - u_mean) / u_scale
    return Episodes(y, u, episodes.ends), (y_mean, y_scale, u_mean, u_scale)


def require_excitation(episodes: Episodes, order: int) -> None:
    """Raise unless standardised inputs can tell `order` successive responses apart."""
    u, m = episodes.u, episodes.u.shape[1]
    _, (recent,) = episodes.windows([(u, range(order))])
    if m and len(recent) > 2 * m * order and _rank(recent) < m * order:
        raise DataError(
            f"The inputs do not excite the plant: {order} successive rows of u span only "
            f"{_rank(recent)} of {m * order} directions, as with one sinusoid or channels that "
            "move together. Record with richer inputs, such as independent noise."
        )


def require_dither(episodes: Episodes) -> None:
    """Raise if some standardised input is a linear function of the outputs that it follows."""
    _, (u, y) = episodes.windows([(episodes.u, range(1)), (episodes.y, range(1))])
    both = np.hstack([u, y])
    if len(both) > 2 * both.shape[1] and _rank(both) < u.shape[1] + _rank(y):
        raise DataError(
            "The inputs do not excite the plant: u is a fixed function of y, so its effect cannot "
            "be told from the plant's own dynamics. Add noise to the feedback while recording."
        )


def _rank(rows: np.ndarray) -> int:
    variances = np.linalg.eigvalsh(Sample.of([rows]).cov)
    return int((variances > SILENT * variances[-1]).sum())
