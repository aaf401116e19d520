"""One-step predictions, against a filter that is run afresh on the data before each step."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import factorgraph as fg
from factorgraph import models, nodes, schedules
from factorgraph.nodes import Categorical, Normal

T = 5
RNG = np.random.default_rng(0)
REAL, STATES = RNG.normal(size=(T, 2)), np.array([0, 1, 1, 0, 1])
GAPPY = np.where([[0, 0], [1, 0], [0, 0], [1, 1], [0, 0]], np.nan, REAL)
COUNTS = np.array([[2.0, 0], [np.nan, 1], [4, 3], [0, 1], [1, 1]])


def chain(flat=False):
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 2, over="time")
    g.add(Normal(x, [[0.9, 0.3], [0, 0.8]] @ x.prev, 0.3))
    return g if flat else g.add(Normal(x.first, 0.2, 1.0)), x, y


def modes(g):
    s = g.discrete("s", 2, over="time")
    g.add(Categorical(s.first, [0.6, 0.4]))
    g.add(Categorical(s, fg.select([[0.8, 0.2], [0.3, 0.7]], s.prev)))
    return s


def read_by(node, readings, flat=False, **others):
    def case():
        g, x, y = chain(flat)
        return g.add(node(g, x, y)), {"y": readings, **others}

    return case


def autoregressive_modes():
    g = fg.Graph()
    s, y = modes(g), g.real("y", over="time")
    g.add(
        Normal(y.first, 0, 1), Normal(y, fg.select([0.9, -0.5], s) * y.prev, fg.select([1, 2], s))
    )
    return g, {"y": REAL[:, 0]}


def votes():
    g = fg.Graph()
    y = g.discrete("y", 2, over="time")
    return g.add(Categorical(y, fg.select([[0.9, 0.1], [0.4, 0.6]], modes(g)))), {"y": STATES}


def two_sensors():
    g, x, y = chain()
    z = g.real("z", over=["time", "unit"])
    g.add(Normal(z, x[0], 0.1), Normal(y, x + z.at(1) * [1, 1], 0.5))
    return g, {"y": REAL, "z": REAL[::-1]}


def probit():
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.discrete("y", 2, over="time")
    return g.add(Normal(x.first, 0.3, 1), Normal(x, x.prev, 0.5), nodes.Probit(y, x)), {"y": STATES}


CASES = {
    "gaps": read_by(lambda g, x, y: Normal(y, x, 0.5), GAPPY),
    "flat start": read_by(lambda g, x, y: Normal(y, x[[0, 0]], 0.5), REAL, flat=True),
    "residual form": read_by(lambda g, x, y: Normal(y - x, 0, 0.5), REAL),
    "switching": read_by(lambda g, x, y: Normal(y, fg.select([1, -1], modes(g)) * x, 0.5), GAPPY),
    "known modes": read_by(
        lambda g, x, y: Normal(y, x, fg.select([1, 3], modes(g))), REAL, s=STATES
    ),
    "nonlinear": read_by(lambda g, x, y: nodes.Nonlinear(y, np.sin, x, cov=0.2), REAL),
    "counts": read_by(lambda g, x, y: nodes.Poisson(y, x), COUNTS),
    "autoregressive modes": autoregressive_modes,
    "votes": votes,
    "two sensors": two_sensors,
    "probit": probit,
}


@pytest.mark.parametrize("name", CASES)
def test_a_prediction_is_the_belief_given_only_earlier_readings(name):
    g, data = CASES[name]()
    found = fg.infer(g, data, schedules.ForwardBackward(), compiled=False).predictions("y")
    for t in range(T):
        earlier = {
            key: [*values[:t], np.full(values.shape[1:], np.nan) if values.dtype == float else None]
            for key, values in data.items()
        }
        wanted = fg.infer(g, earlier, schedules.Filter(), compiled=False)["y"].to_dataset()
        for part, values in found.to_dataset().items():
            np.testing.assert_allclose(values[t], wanted[part][t], atol=1e-9)


@pytest.mark.parametrize("name", ["gaps", "known modes"])
def test_a_batch_has_each_members_own_residuals(name):
    g, data = CASES[name]()
    runs = xr.DataArray([data["y"], 3 * data["y"]], dims=["run", "time", "y"])
    found = fg.infer(g, data | {"y": runs}, compiled=name == "gaps").residuals("y")
    wanted = fg.infer(g, data | {"y": 3 * data["y"]}, schedules.Exact(), compiled=False)
    np.testing.assert_allclose(found[1], wanted.residuals("y"), atol=1e-9)
    assert found.dims == ("run", "time", "y")
    assert (np.isnan(found[0]) == np.isnan(data["y"])).all()


def test_a_chunked_batch_has_them_too():
    pytest.importorskip("dask")
    g, _ = CASES["gaps"]()
    runs = xr.DataArray([REAL, GAPPY], dims=["run", "time", "y"])
    lazy, whole = (fg.infer(g, {"y": y}, compiled=False) for y in (runs.chunk(run=1), runs))
    xr.testing.assert_allclose(lazy.residuals("y").compute(), whole.residuals("y"))
    xr.testing.assert_allclose(lazy.predictions("y").cov.compute(), whole.predictions("y").cov)


def test_discrete_residuals_are_pearsons_and_angles_go_the_short_way_round():
    post = fg.infer(*votes())
    p = post.predictions("y").probs.values[:, 1]
    np.testing.assert_allclose(post.residuals("y")[:, 1], (STATES - p) / np.sqrt(p * (1 - p)))
    g = fg.Graph()
    g.add(nodes.Angular(g.real("y", over="time"), 359.0, 4.0, period=360.0))
    np.testing.assert_allclose(fg.infer(g, {"y": [1.0, 355]}).residuals("y")[:, 0], [1, -2])


@pytest.fixture(scope="module")
def nile():
    sm = pytest.importorskip("statsmodels.api")
    flow = sm.datasets.nile.load_pandas().data.volume
    flow.index = pd.date_range("1871", periods=100, freq="YS")
    theirs = sm.tsa.UnobservedComponents(flow, "llevel", use_exact_diffuse=True).filter(
        [15e3, 1500]
    )
    values = {"irregular_var": 15e3, "level_var": 1500}
    return fg.infer(models.structural(), {"y": flow}, parameters=values), theirs


def test_the_tests_are_statsmodels(nile):
    post, theirs = nile
    found = post.residual_tests("y", lags=9).iloc[0]
    assert found["count"] == 99
    assert found["p white"] == pytest.approx(
        theirs.test_serial_correlation("ljungbox", lags=9)[0, 1, -1]
    )
    assert found["p normal"] == pytest.approx(theirs.test_normality("jarquebera")[0, 1])
    assert min(found["p consistent"], found["p unbiased"]) > 0.1


@pytest.mark.parametrize(
    ("irregular", "level", "failed"),
    [(15e3, 0.0, "p unbiased"), (0.0, 28e3, "p white"), (7e3, 700, "p consistent")],
)
def test_the_tests_reject_a_wrong_model(nile, irregular, level, failed):
    values = {"irregular_var": irregular, "level_var": level}
    post = fg.infer(models.structural(), {"y": nile[1].data.orig_endog}, parameters=values)
    assert post.residual_tests("y", lags=5)[failed].item() < 0.01


def test_the_plot_shows_residuals_autocorrelation_and_quantiles(nile):
    plt, acf = (
        pytest.importorskip("matplotlib.pyplot"),
        pytest.importorskip("statsmodels.tsa.stattools").acf,
    )
    residuals = nile[0].residuals("y").values[1:, 0]
    series, lags, quantiles = nile[0].plot_residuals("y", lags=6)
    np.testing.assert_allclose(series.lines[0].get_ydata()[1:], residuals)
    np.testing.assert_allclose(lags.lines[0].get_ydata(), acf(residuals, nlags=6)[1:])
    np.testing.assert_allclose(quantiles.lines[0].get_ydata(), np.sort(residuals))
    plt.close(series.figure)


def test_what_cannot_be_predicted_is_refused():
    class Laplace(nodes.Node):
        def log_density(self, y, x):
            return -abs(y - x)

    g, x, y = chain()
    post = fg.infer(g.add(Laplace(y, x)), {"y": REAL[:2]}, compiled=False)
    with pytest.raises(fg.ScheduleError, match="only weighs the readings of y"):
        post.predictions("y")
    with pytest.raises(fg.DataError, match="'x' has no data"):
        post.residuals("x")
    with pytest.raises(fg.GraphError, match="whole variable over time"):
        post.predictions(x.prev)
