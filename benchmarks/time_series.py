"""Fits of the classic time-series models from their default starts, against statsmodels'.

    python benchmarks/time_series.py [word ...]

statsmodels is given an exact flat start, its Hessian for the errors, and a tight tolerance.
"""

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from statsmodels.tsa.statespace.initialization import Initialization

import factorgraph as fg
from factorgraph import models
from factorgraph.nodes import Categorical, Normal, Stationary

MACRO = sm.datasets.macrodata.load_pandas().data
MACRO.index = pd.date_range("1959", periods=len(MACRO), freq="QS")
GROWTH = 100 * np.log(MACRO[["realgdp", "realcons", "realinv", "realdpi"]]).diff().iloc[1:]
CO2 = sm.datasets.co2.load_pandas().data.co2.resample("MS").mean()
STEPS = 8


class Case(NamedTuple):
    """Two models, and our parameters in the order of theirs. `flat` states start diffuse."""

    graph: fg.Graph
    data: dict
    theirs: Any
    names: str
    flat: int = 0


def nile():
    flow = sm.datasets.nile.load_pandas().data.volume.to_numpy()
    theirs = sm.tsa.UnobservedComponents(flow, "llevel", use_exact_diffuse=True)
    return Case(models.structural(), {"y": flow}, theirs, "irregular_var level_var", 1)


def co2_trend_and_season():
    theirs = sm.tsa.UnobservedComponents(CO2, "lltrend", seasonal=12, use_exact_diffuse=True)
    names = "irregular_var level_var slope_var season_var"
    return Case(models.structural("linear", 12), {"y": CO2}, theirs, names, 13)


def unemployment_cycle():
    y, cycle = MACRO.unemp, dict.fromkeys(["cycle", "stochastic_cycle", "damped_cycle"], True)
    theirs = sm.tsa.UnobservedComponents(
        y, True, **cycle, cycle_period_bounds=(2, 400), use_exact_diffuse=True
    )
    theirs.ssm.initialization = start = Initialization(3)
    start.set(0, "diffuse")
    start.set((1, 3), "stationary")
    g = models.structural("constant", cycle=24, irregular=False)
    return Case(g, {"y": y}, theirs, "cycle_var period damping", 1)


def sunspots_arma():
    y = sm.datasets.sunspots.load_pandas().data.SUNACTIVITY.to_numpy()
    theirs = sm.tsa.SARIMAX(y, np.ones(len(y)), (2, 0, 1))
    return Case(models.arima((2, 0, 1)), {"y": y}, theirs, "mean ar ma shock_var")


def co2_airline():
    theirs = sm.tsa.SARIMAX(CO2, None, (0, 1, 1), (0, 1, 1, 12), use_exact_diffuse=True)
    g = models.arima((0, 1, 1), (0, 1, 1, 12))
    return Case(g, {"y": CO2}, theirs, "ma seasonal_ma shock_var", 13)


def inflation_arima():
    theirs = sm.tsa.SARIMAX(MACRO.infl, None, (2, 1, 1), use_exact_diffuse=True)
    return Case(models.arima((2, 1, 1)), {"y": MACRO.infl}, theirs, "ar ma shock_var", 1)


def friedman_armax():
    from statsmodels.tsa.statespace.tests.results.results_sarimax import friedman2_data

    y, u = (np.array(friedman2_data[name], float) for name in ("consump", "m2"))
    theirs = sm.tsa.SARIMAX(y, np.c_[u, np.ones(len(y))], (1, 0, 1))
    g = models.arima((1, 0, 1), regressors=1)
    return Case(g, {"y": y, "u": u}, theirs, "beta mean ar ma shock_var")


def growth_factor():
    y = GROWTH.drop(columns="realgdp").assign(unemp=MACRO.unemp.diff())
    y -= y.mean()
    g = models.dynamic_factor(y.columns, order=2)
    return Case(g, {"y": y}, sm.tsa.DynamicFactor(y, 1, 2), "loadings error_var ar")


def growth_regimes():
    """A regression on the last value, whose intercept, slope and variance switch."""
    y, lagged = GROWTH.realgdp.iloc[1:], GROWTH.realgdp.shift().iloc[1:]
    g = fg.Graph()
    s, u, out = g.discrete("s", 2, "time"), g.input("u", 1, "time"), g.real("y", 1, "time")
    low = fg.Parameter("to_first", [0.9, 0.1], bounds=(0, 1))
    c, slope = fg.Parameter("c", [0.3, 0.8]), fg.Parameter("slope", [0.2, 0.2])
    var = fg.Parameter("var", [1.0, 0.3], bounds=(0, None))
    g.add(Stationary(s), Categorical(s, fg.select(np.stack([low, 1 - low], 1), s.prev)))
    g.add(Normal(out, fg.select(c, s) + fg.select(slope, s) * u, fg.select(var, s)))
    theirs = sm.tsa.MarkovRegression(y, 2, exog=lagged, switching_variance=True)
    return Case(g, {"y": y, "u": lagged}, theirs, "to_first c slope var")


def their_fit(model, ours):
    """Return the better of their own optimum and the one that they reach from ours."""
    switching = isinstance(model, sm.tsa.MarkovRegression)
    found = []
    for start in (model.fit(disp=0).params, ours):
        options = {"disp": 0, "maxiter": 500, "return_params": True, "method": "bfgs", "gtol": 1e-8}
        found.append(model.fit(start, **options | ({"em_iter": 0} if switching else {})))
    own, near = map(model.loglike, found)
    best = found[bool(near > own - 1e-6)]  # which also settles signs and the order of regimes
    return model.smooth(best, cov_type="approx"), own


def their_checks(found, case):
    """Return standardised residuals (time, series) and the mean of the forecast."""
    if not isinstance(case.theirs, sm.tsa.MarkovRegression):
        exog = None if case.theirs.exog is None else np.ones((STEPS, case.theirs.exog.shape[1]))
        return found.standardized_forecasts_error.T, found.get_forecast(
            STEPS, exog=exog
        ).predicted_mean
    # statsmodels gives neither for regimes, so both are made from its probabilities.
    c, slope, var = np.reshape(found.params, (4, 2))[1:]
    probs, means = (
        found.predicted_marginal_probabilities.to_numpy(),
        c + slope * case.theirs.exog[:, 1:],
    )
    mean = (probs * means).sum(1, keepdims=True)
    spread = (probs * (var + (means - mean) ** 2)).sum(1, keepdims=True)
    last, P = found.filtered_marginal_probabilities.to_numpy()[-1], found.regime_transition[..., 0]
    future = [(c + slope) @ np.linalg.matrix_power(P, k + 1) @ last for k in range(STEPS)]
    return (case.theirs.endog[:, None] - mean) / np.sqrt(spread), future


def compared(case):
    fit, names = fg.fit(case.graph, case.data), case.names.split()
    values, errors = (np.hstack([np.ravel(x[name]) for name in names]) for x in (fit, fit.stderr))
    if "period" in names:  # they fit the frequency
        i = names.index("period")
        values[i], errors[i] = 2 * np.pi / values[i], 2 * np.pi * errors[i] / values[i] ** 2
    with warnings.catch_warnings(action="ignore"):
        theirs, unaided = their_fit(case.theirs, values)
        residuals, future = their_checks(theirs, case)
    post = fg.infer(case.graph, case.data, parameters=fit)
    ahead = post.forecast(STEPS, {"u": np.ones(STEPS)} if "u" in case.data else None)["y"]
    evidence = fit.log_evidence - case.flat * np.log(2 * np.pi) / 2
    return {
        "converged": fit.converged,
        "evidence less theirs": evidence - unaided,
        "estimates (in errors)": np.nanmax(abs(values - theirs.params) / errors),
        "errors (relative)": np.nanmax(abs(theirs.bse / errors - 1)),
        "residuals": np.nanmax(abs(post.residuals("y").to_numpy() - residuals)),
        "forecasts (in sd)": abs((ahead.mean - np.reshape(future, (STEPS, -1))) / ahead.std)
        .max()
        .item(),
    }


CASES = [
    nile,
    co2_trend_and_season,
    unemployment_cycle,
    sunspots_arma,
    co2_airline,
    inflation_arima,
    friedman_armax,
    growth_factor,
    growth_regimes,
]

if __name__ == "__main__":
    chosen = [each for each in CASES if any(word in each.__name__ for word in sys.argv[1:] or [""])]
    table = pd.DataFrame({each.__name__: compared(each()) for each in chosen}).T
    print("The largest differences from statsmodels:")
    print(table.infer_objects().to_string(float_format="{:.1e}".format))
