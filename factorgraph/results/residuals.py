"""Standardised one-step errors, and tests of whether they are white noise of unit variance."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.autocorrelation import FEWEST, autocorrelation, by_series, usual_lags
from factorgraph.engine import linalg
from factorgraph.errors import DataError
from factorgraph.messages.nonlinear.angles import wrapped
from factorgraph.options import require_count
from factorgraph.results.beliefs import DiscreteBelief

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def standardised(predicted: Any, read: Any, periods: np.ndarray | None) -> "xr.DataArray":
    """Return the errors of predictions in units of their spread, given the data as a belief."""
    with np.errstate(all="ignore"):
        if isinstance(predicted, DiscreteBelief):
            probs, chosen = predicted.values, read.values
            # Summing the others keeps the digits of a state that is all but certain.
            others = probs @ (1 - np.eye(probs.shape[-1]))
            errors = np.where(chosen > 0, others, -probs) / np.sqrt(probs * others)
            errors = np.where(chosen.any(-1, keepdims=True), errors, np.nan)
            return predicted._label(errors, "residual")
        seen = np.broadcast_to(~(read._flat | predicted._flat), predicted._mean.shape)
        errors = np.where(seen, read._mean - predicted._mean, 0.0)
        errors = errors if periods is None else wrapped(errors, periods)
        cov = np.where(seen[..., None] & seen[..., None, :], predicted._cov, 0.0)
        factored = linalg.cholesky(np.concatenate([cov, errors[..., None]], -1))
    errors = np.where(linalg.diagonal(factored) > 0, factored[..., -1], np.nan)
    return predicted._label(errors, "residual", predicted.components)


def tests(residuals: "xr.DataArray", lags: int | None, fitted: int) -> "pd.DataFrame":
    """Return the table of `Posterior.residual_tests`."""
    import pandas as pd
    from scipy import stats

    index, rows = by_series(residuals)
    require_count(fitted, "fitted", least=0, error=DataError)
    if lags is not None:
        require_count(lags, "lags", fitted + 1, max(rows.shape[1] - 1, 1), DataError)

    def row(series: np.ndarray) -> dict[str, float]:
        values = series[~np.isnan(series)]
        if (n := len(values)) < FEWEST:
            return {"count": n}
        correlations, pairs = autocorrelation(series, lags or usual_lags(n) + fitted)
        ljung_box = n * (n + 2) * (correlations[pairs > 0] ** 2 / pairs[pairs > 0]).sum()
        squares, used = stats.chi2(n), np.count_nonzero(pairs)
        return {
            "count": n,
            "mean": values.mean(),
            "mean square": values @ values / n,
            "p unbiased": 2 * stats.norm.sf(abs(values.sum()) / np.sqrt(n)),
            "p consistent": 2 * min(squares.cdf(values @ values), squares.sf(values @ values)),
            "p white": stats.chi2.sf(ljung_box, used - fitted),
            "p normal": stats.jarque_bera(values).pvalue if np.ptp(values) else np.nan,
        }

    columns = ["count", "mean", "mean square", "p unbiased", "p consistent", "p white", "p normal"]
    return pd.DataFrame([*map(row, rows)], index, columns)
