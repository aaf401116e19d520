"""The autocorrelation of residuals with gaps, for their tests and their plot."""

from typing import TYPE_CHECKING

import numpy as np

from factorgraph.variables import TIME

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

#: The fewest residuals that a test is run on.
FEWEST = 4


def by_series(residuals: "xr.DataArray") -> "tuple[pd.Index, np.ndarray]":
    """Return a name for each series of residuals, and their values as (series, time)."""
    import pandas as pd

    others = [dim for dim in residuals.dims if dim != TIME]
    levels = [residuals.get_index(dim).to_flat_index() for dim in others]
    index = pd.MultiIndex.from_product(levels, names=others) if others[1:] else levels[0]
    return index, residuals.transpose(*others, TIME).to_numpy().reshape(len(index), -1)


def usual_lags(count: int) -> int:
    """Return how many lags to look at in a series with so many values."""
    return max(1, min(count // 5, round(10 * np.log10(max(count, 1)))))


def autocorrelation(series: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelations from lag one, and how many pairs without a gap each has."""
    seen = ~np.isnan(series)
    centred = np.where(seen, series - series[seen].mean(), 0.0)
    sums = np.array([centred[k:] @ centred[:-k] for k in range(1, lags + 1)])
    pairs = np.array([(seen[k:] & seen[:-k]).sum() for k in range(1, lags + 1)])
    return sums / (centred @ centred or np.nan), pairs
