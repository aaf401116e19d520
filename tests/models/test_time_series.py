"""The ready-made time-series models, against statsmodels on real series."""

import numpy as np
import pandas as pd
import pytest

import factorgraph as fg
from factorgraph import models

sm = pytest.importorskip("statsmodels.api")
HALF_LOG_TWO_PI = 0.5 * np.log(2 * np.pi)


@pytest.fixture(scope="module")
def macro():
    frame = sm.datasets.macrodata.load_pandas().data
    return frame.set_index(pd.date_range("1959", periods=len(frame), freq="QS")).iloc[:48]


def assert_agrees(g, data, values, theirs, flat=0, ahead=None):
    """Compare with a filter of statsmodels, whose flat start has the density of a unit Gaussian."""
    post = fg.infer(g, data, parameters=values, compiled=False)
    assert post.log_evidence - flat * HALF_LOG_TWO_PI == pytest.approx(theirs.llf, abs=1e-6)
    # Where statsmodels has no residual, for a gap or a flat prediction, it gives some number.
    residuals = post.residuals("y").values
    absent = np.isnan(theirs.model.endog) | (np.arange(len(residuals)) < flat)[:, None]
    wanted = np.where(absent, np.nan, theirs.standardized_forecasts_error.T)
    np.testing.assert_allclose(residuals, wanted, atol=1e-6)
    found = post.forecast(3, None if ahead is None else {"u": ahead})["y"]
    wanted = theirs.get_forecast(3, exog=ahead)
    np.testing.assert_allclose(found.mean.squeeze(), wanted.predicted_mean, rtol=1e-7)
    np.testing.assert_allclose(found.cov.squeeze(), wanted.var_pred_mean, rtol=1e-6)
    return post


@pytest.mark.parametrize(
    ("order", "seasonal"),
    [((2, 0, 1), None), ((0, 1, 0), None), ((1, 1, 2), (1, 1, 1, 4)), ((0, 0, 0), (2, 0, 0, 2))],
)
def test_arima_is_statsmodels_sarimax(macro, order, seasonal):
    y, u = macro.unemp.where(np.arange(48) != 20), macro[["infl", "tbilrate"]]
    g, rng = (
        models.arima(order, seasonal, mean=False, regressors=u.columns),
        np.random.default_rng(0),
    )
    names = [
        x
        for x in ("beta", "ar", "ma", "seasonal_ar", "seasonal_ma", "shock_var")
        if x in g.parameters
    ]
    values = {name: rng.uniform(0.1, 0.4, g.parameters[name].value.shape) for name in names}
    theirs = sm.tsa.SARIMAX(y, u, order, seasonal or (0, 0, 0, 0), use_exact_diffuse=True)
    flat = order[1] + (seasonal[1] * seasonal[3] if seasonal else 0)
    filtered = theirs.filter(np.hstack([*values.values()]))
    assert_agrees(g, {"y": y, "u": u}, values, filtered, flat, np.ones((3, 2)))


@pytest.mark.parametrize(
    ("ours", "theirs", "flat"),
    [
        ({"trend": "linear", "season": 4}, {"level": "lltrend", "seasonal": 4}, 5),
        ({"trend": "drift", "autoregressive": 2}, {"level": "lldtrend", "autoregressive": 2}, 2),
        (
            {"trend": "smooth", "season": 6.5, "harmonics": 2},
            {"level": "strend", "freq_seasonal": [{"period": 6.5, "harmonics": 2}]},
            6,
        ),
    ],
)
def test_structural_is_statsmodels_unobserved_components(macro, ours, theirs, flat):
    g, y = models.structural(**ours), macro.unemp
    order = ["irregular", "level", "slope", "season", "autoregressive"]
    values = {f"{x}_var": 0.1 * k + 0.1 for k, x in enumerate(order) if f"{x}_var" in g.parameters}
    values |= {"ar": [0.6, -0.3]} if "ar" in g.parameters else {}
    model = sm.tsa.UnobservedComponents(y, **theirs, use_exact_diffuse=True)
    smoothed = model.smooth(np.hstack([*values.values()]))
    post = assert_agrees(g, {"y": y}, values, smoothed, flat)
    np.testing.assert_allclose(post["level"].mean[:, 0], smoothed.level.smoothed, rtol=1e-6)


def test_a_cycle_is_damped_and_starts_stationary(macro):
    g, y = models.structural(None, cycle=12), macro.unemp - 5
    model = sm.tsa.UnobservedComponents(
        y, irregular=True, cycle=True, stochastic_cycle=True, damped_cycle=True
    )
    model.ssm.initialize_stationary()
    model.loglikelihood_burn = 0
    values = {"irregular_var": 0.1, "cycle_var": 0.3, "period": 20.0, "damping": 0.8}
    assert_agrees(g, {"y": y}, values, model.filter([0.1, 0.3, 2 * np.pi / 20, 0.8]))


@pytest.mark.parametrize("error_order", [0, 1])
def test_dynamic_factor_is_statsmodels(macro, error_order):
    y = 100 * np.log(macro[["realgdp", "realcons", "realinv"]]).diff().iloc[1:]
    g = models.dynamic_factor(y.columns, 2, 2, error_order=error_order)
    ar = np.array([[[0.5, 0.1], [-0.2, 0.3]], [[0.1, 0.0], [0.2, -0.1]]])
    values = {
        "loadings": np.tril([[1, 0], [0.5, 0.7], [2, -1]]),
        "error_var": [0.3, 0.4, 5],
        "ar": ar,
    }
    values |= {"error_ar": [[0.2, -0.3, 0.1]]} if error_order else {}
    theirs = sm.tsa.DynamicFactor(y, 2, 2, error_order=error_order)
    vector = np.hstack([np.ravel(x) for x in (values | {"ar": np.hstack(ar)}).values()])
    assert_agrees(g, {"y": y[y.columns[::-1]]}, values, theirs.filter(vector))


def test_an_overdifferenced_fit_reaches_the_top_and_stays_invertible():
    y = np.random.default_rng(0).normal(size=100)
    fit = fg.fit(models.arima((0, 2, 2)), {"y": y})
    theirs = sm.tsa.SARIMAX(np.diff(y, 2), order=(0, 0, 2), enforce_invertibility=False)
    assert fit.log_evidence > theirs.fit([-1.5, 0.6, 1.0], disp=0, maxiter=200).llf - 1e-3
    assert abs(np.roots([1, *fit["ma"]])).max() < 1


MISTAKES = {
    "no trend 'levl'.*'level'": lambda: models.structural("levl"),
    "season= must be a whole number": lambda: models.structural(season=12.5),
    "harmonics= .* to 2": lambda: models.structural(season=4, harmonics=3),
    r"order= takes \(p, d, q\)": lambda: models.arima((1, 1)),
    "s= must be a whole number of at least 2": lambda: models.arima((1, 0, 0), (1, 0, 0, 1)),
    "lags= .* to 2,000": lambda: models.arima((0, 0, 0), (2, 0, 0, 1500)),
    "2 series cannot identify 3": lambda: models.dynamic_factor(2, 3),
    "not invertible": lambda: fg.infer(
        models.arima((0, 0, 2)), {"y": np.ones(5)}, parameters={"ma": [1.5, 0.4]}
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(fg.FactorGraphError, match=message):
        MISTAKES[message]()
