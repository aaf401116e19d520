"""Checks on the signals that the learned models take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.errors import DataError
from factorgraph.models.identification.episodes import (
    Channels,
    Episodes,
    paired,
    require_same_times,
    signal,
)


def inputs(u: Any, channels: int, names: Sequence[Any], length: int | None = None) -> np.ndarray:
    """Return inputs as (time, channels). A model without any takes None, or a number of steps."""
    if channels and u is not None:
        return signal(u, "u", channels, names)
    steps = u if isinstance(u, int | np.integer) else length
    if channels or steps is None or not (u is None or steps is u):
        wanted = "a row for each step" if channels else "None, or the number of steps to simulate"
        raise DataError(f"The model has {channels} inputs, so u must be {wanted}.")
    return np.zeros((steps, 0))


def recording(y: Any, u: Any, p: int, m: int, names: Channels) -> tuple[np.ndarray, np.ndarray]:
    """Return outputs (time, p) and inputs (time, m), with their channels in a model's order."""
    require_same_times(y, u)
    y = signal(y, "y", p, names.y)
    u = paired(y, inputs(u, m, names.u, len(y)))
    # The last input may lack. It is seen only by feedthrough, and is then taken to be held.
    u[-1:] = np.where(np.isnan(u[-1:]), np.nan_to_num(u[-2:][:1]), u[-1:])
    return y, u


def named(u: np.ndarray) -> dict[str, np.ndarray]:
    """Return inputs as data for a graph, which lacks the variable if there are none."""
    return {"u": u} if u.shape[-1] else {}


def end_to_end(data: Episodes) -> dict[str, np.ndarray]:
    """Return episodes as data for `graphs.recordings`. A missing input ends one too."""
    fresh = np.zeros(len(data.y), int)
    fresh[data.ends[data.ends < len(fresh)]] = 1
    fresh[1:] |= np.isnan(data.u[:-1]).any(1)
    return {"y": data.y, "fresh": fresh, **named(np.nan_to_num(data.u))}


def first_outputs(y_start: Any, channels: int, names: Sequence[Any], most: int) -> np.ndarray:
    """Return the outputs that start a free run: at least one row, if only of NaN."""
    if y_start is None or not np.size(y_start):
        y_start = np.full((1, channels), np.nan)
    single = np.ndim(y_start) == (channels > 1)
    start = signal([y_start] if single else y_start, "y_start", channels, names)
    if len(start) > most:
        raise DataError(
            f"y_start has {len(start)} rows, but u only {most}. Both begin at the same step, and "
            "the free run is as long as u."
        )
    return start
