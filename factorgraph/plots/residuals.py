"""The diagnostic plot of a fitted series: its residuals, their autocorrelation and quantiles."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.autocorrelation import FEWEST, autocorrelation, by_series, usual_lags
from factorgraph.errors import DataError
from factorgraph.options import require_count
from factorgraph.plots.beliefs import MOST_SERIES
from factorgraph.plots.canvas import canvas, drawn, literal
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

#: Standard normal values lie within this far of zero 95% of the time.
BAND = 1.96


def plot_residuals(residuals: "xr.DataArray", ax: Any = None, lags: int | None = None) -> Any:
    """Plot standardised residuals over time, their autocorrelation, and their normal quantiles.

    Parameters
    ----------
    residuals
        As from `Posterior.residuals`, or a selection of that. The first ten series are drawn.
    ax
        Three axes to draw on.
    lags
        How many autocorrelations to show.
    """
    from scipy.special import ndtri

    names, rows = by_series(residuals)
    counts = (~np.isnan(rows)).sum(1)
    if not len(shown := np.flatnonzero(counts >= FEWEST)[:MOST_SERIES]):
        raise DataError(f"There are fewer than {FEWEST} residuals to plot. Give more readings.")
    fewest = int(counts[shown].min())
    if lags is not None:
        require_count(lags, "lags", most=rows.shape[1] - 1, error=DataError)
    axes, lags = canvas(_panels() if ax is None else ax, 3), lags or usual_lags(fewest)
    times = residuals.get_index(TIME)
    times = times.to_timestamp() if hasattr(times, "to_timestamp") else times
    for k, i in enumerate(shown):
        values, colour = np.sort(rows[i][~np.isnan(rows[i])]), f"C{k}"
        axes[0].plot(times, rows[i], ".-", color=colour, lw=0.6, ms=3, label=literal(names[i]))
        at, found = np.arange(1, lags + 1) + 0.6 * k / len(shown), autocorrelation(rows[i], lags)[0]
        axes[1].vlines(at, 0, found, color=colour)
        axes[1].plot(at, found, ".", color=colour)
        axes[2].plot(ndtri((np.arange(counts[i]) + 0.5) / counts[i]), values, ".", color=colour)
    for each, band in ((axes[0], BAND), (axes[1], BAND / np.sqrt(fewest))):
        each.axhspan(-band, band, color="0.92", zorder=0)
        each.axhline(0, color="0.5", lw=0.6)
    axes[2].axline((0, 0), slope=1, color="0.5", lw=0.6)
    axes[0].set(xlabel=TIME, ylabel="standardised residual")
    axes[1].set(xlabel="lag", ylabel="autocorrelation")
    axes[1].locator_params("x", integer=True)
    axes[2].set(xlabel="normal quantile", ylabel="residual quantile")
    if len(shown) > 1:
        axes[0].legend(fontsize="small", ncols=min(len(shown), 5))
    return drawn(axes)


def _panels() -> list[Any]:
    import matplotlib.pyplot as plt

    _, panels = plt.subplot_mosaic("aa;bc", figsize=(8, 5), layout="constrained")
    return list(panels.values())
