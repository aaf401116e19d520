"""`post.gradient`, against differences of the evidence and against closed forms."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import gammaln

import factorgraph as fg
from factorgraph import Parameter, schedules
from factorgraph.nodes import Categorical, Dirichlet, Node, Nonlinear, Normal
from factorgraph.schedules.fitting.differences import Differences

RNG = np.random.default_rng(0)
Y = RNG.normal(size=(7, 2))
GAPPY = np.where([[1, 0], [0, 0], [1, 1], [0, 0], [0, 1], [0, 0], [1, 1]], np.nan, Y)


@pytest.fixture
def _undifferenced(monkeypatch):
    monkeypatch.setattr(Differences, "__call__", None)


def assert_gradient(g, data, schedule=None, symmetric="", rows="", compiled=False, rtol=2e-5):
    """Compare along one direction for each parameter, which only ever raises a variance."""
    found = fg.infer(g, data, schedule, compiled=compiled).gradient
    for name, parameter in g.parameters.items():
        value, way = parameter.value, np.random.default_rng(1).normal(size=parameter.value.shape)
        if name in symmetric:
            way = way @ way.mT if way.ndim > 1 else abs(way)
        if name in rows:
            way -= way.mean(-1, keepdims=True)
        moved = ({name: value + k * 1e-5 * way} for k in range(3))
        posts = (fg.infer(g, data, schedule, parameters=x, compiled=False) for x in moved)
        slope = np.dot([-1.5, 2, -0.5], [float(np.sum(x.log_evidence)) for x in posts]) / 1e-5
        assert np.sum(found[name] * way) == pytest.approx(slope, rel=rtol, abs=1e-6), name


def linear(Q, R, first):
    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", 2, "time")
    A, C = Parameter("A", [[0.9, 0.3], [-0.2, 0.7]]), Parameter("C", [[1, 0.5], [0.2, -1]])
    if first is not None:
        g.add(Normal(x.first, Parameter("m", [0.3, 0.1]), cov=Parameter("V", first)))
    return g.add(
        Normal(x, A @ x.prev + Parameter("b", [0.1, -0.2]), cov=Parameter("Q", Q)),
        Normal(y, C @ x, cov=Parameter("R", R)),
    )


FULL, LINE, ZERO = [[1, 0.3], [0.3, 0.5]], [[1, 2], [2, 4.0]], np.zeros((2, 2))


@pytest.mark.usefixtures("_undifferenced")
@pytest.mark.parametrize("readings", [Y, GAPPY], ids=["whole", "gaps"])
@pytest.mark.parametrize(
    ("Q", "R", "first"),
    [(FULL, FULL, FULL), (ZERO, FULL, None), (FULL, ZERO, None), (LINE, [0, 0.5], FULL), (1, 1, 0)],
)
def test_holds_with_zero_and_singular_noise_flat_starts_and_gaps(Q, R, first, readings):
    assert_gradient(linear(Q, R, first), {"y": readings}, symmetric="QRV")


@pytest.mark.usefixtures("_undifferenced")
def test_a_batch_sums_and_compiled_code_agrees():
    g, y = linear([0.0, 0.4], 0.3, None), RNG.normal(size=(2, 40, 2))
    whole = fg.infer(g, {"y": xr.DataArray(y, dims=("run", "time", "y"))}, compiled=True).gradient
    parts = [fg.infer(g, {"y": each}, compiled=False).gradient for each in y]
    for name in whole:
        np.testing.assert_allclose(whole[name], parts[0][name] + parts[1][name], rtol=1e-8)


def arma():
    g = fg.Graph()
    e, y = g.real("e", 1, "time"), g.real("y", 1, "time")
    mean = Parameter("ar", 0.5) * y.prev + e + Parameter("ma", 0.4) * e.prev
    return g.add(
        Normal(e, 0.0, cov=Parameter("sd", 1.5) ** 2),
        Normal(y.first, 0.0, cov=1.0),
        Normal(y, mean, cov=0.0),
    )


ARMA = arma()


@settings(max_examples=10)
@given(st.floats(-0.9, 0.9), st.floats(-0.9, 0.9), st.floats(0.3, 3), st.integers(1, 5))
def test_an_arma_model_equals_its_dense_gaussian(ar, ma, sd, gap):
    y = np.where(np.arange(7) == gap, np.nan, Y[:, 0])

    def dense(ar, ma, sd):
        noise = np.column_stack([np.eye(7)[0], sd * (np.eye(7) + ma * np.eye(7, k=-1))])
        noise[0, 1:] = 0
        root = np.linalg.solve(np.eye(7) - ar * np.eye(7, k=-1), noise)[~np.isnan(y)]
        return stats.multivariate_normal(cov=root @ root.T).logpdf(y[~np.isnan(y)])

    at, values = np.array([ar, ma, sd]), {"ar": ar, "ma": ma, "sd": sd}
    slopes = [(dense(*at + h) - dense(*at - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    found = fg.infer(ARMA, {"y": y}, parameters=values, compiled=False).gradient
    np.testing.assert_allclose([found[name] for name in values], slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("_undifferenced")
def test_coefficients_computed_from_inputs_and_a_plate_of_readings():
    g, tau, sd = fg.Graph(), Parameter("tau", 3.0), Parameter("sd", 0.7)
    x, dt = g.real("x", 1, "time"), g.input("dt", 1, "time")
    gain = Parameter("gain", xr.DataArray(np.linspace(1, 2, 6), dims="site"))
    g.add(
        Normal(x, np.exp(-dt / tau) * x.prev, cov=sd**2 * dt),
        Normal(g.real("y", 1, ("time", "site")), gain * x, cov=Parameter("R", 0.5)),
    )
    y = RNG.normal(size=(5, 6))
    for readings in (y, np.where(y > 1, np.nan, y)):
        assert_gradient(g, {"y": readings, "dt": [1, 0.5, 0.0, 2, 1]})


class Counts(Node):
    def log_density(self, y, rate):
        return y * np.log(rate) - rate - gammaln(y + 1)


@pytest.mark.usefixtures("_undifferenced")
@pytest.mark.parametrize("schedule", [None, schedules.Filter(), schedules.JunctionTree()])
def test_a_users_density_and_probabilities_take_one_pass(schedule):
    g = fg.Graph()
    s, y = g.discrete("s", 2, "time"), g.real("y", 2, "time")
    g.add(
        Categorical(s.first, Parameter("p", [0.3, 0.7])),
        Categorical(s, fg.select(Parameter("P", [[0.8, 0.2], [0.4, 0.6]]), s.prev)),
        Counts(y, fg.select(Parameter("rate", [[1, 2], [4, 0.5]]), s)),
    )
    assert_gradient(g, {"y": np.rint(3 * abs(Y))}, schedule, rows="pP")


@pytest.mark.usefixtures("_undifferenced")
@pytest.mark.parametrize("method", ["sigma", "linearise"])
def test_a_differential_equation_without_noise(method):
    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", 2, "time")

    def swing(x, k):
        return x + 0.3 * np.stack([x[1], -k * np.sin(x[0])])

    g.add(
        Normal(x.first, Parameter("start", [1.0, 0.0]), cov=0.0),
        Nonlinear(x, swing, x.prev, Parameter("k", 2.0), cov=0.0, method=method),
        Normal(y, x, cov=Parameter("R", 0.5)),
    )
    assert_gradient(g, {"y": GAPPY})


@pytest.mark.parametrize(
    "schedule", [schedules.Edited(schedules.Filter(), list), schedules.JunctionTree()]
)
def test_where_no_statistics_give_it_the_evidence_is_differenced(schedule):
    assert_gradient(linear([0, 0.5], FULL, FULL), {"y": Y[:3]}, schedule, "QRV", rtol=1e-3)


def test_it_is_labelled_as_the_parameter_is_and_empty_without_one():
    g, start = fg.Graph(), pd.Series({"b": 1.0, "a": 0.0})
    g.add(Normal(g.real("y", ["a", "b"]), Parameter("m", start), cov=2.0))
    post = fg.infer(g, {"y": [4.0, 7.0]}, parameters={"m": pd.Series({"a": 2.0, "b": 1.0})})
    pd.testing.assert_series_equal(post.gradient["m"], pd.Series({"b": 3.0, "a": 1.0}))
    g = fg.Graph()
    assert not fg.infer(g.add(Normal(g.real("y", 1), 0.0, cov=1.0))).gradient


def test_chunks_add_up():
    pytest.importorskip("dask")
    y = xr.DataArray(Y.T, dims=("run", "time"))
    found, whole = (fg.infer(ARMA, {"y": x}, compiled=False).gradient for x in (y.chunk(run=1), y))
    np.testing.assert_allclose([*found.values()], [*whole.values()])


def test_a_hyperparameter_of_a_bayesian_graph():
    g = fg.Graph()
    p = g.random("p")
    g.add(Dirichlet(p, Parameter("alpha", [2.0, 3.0])), Categorical(g.discrete("s", 2, "n"), p))
    found = fg.infer(g, {"s": [0, 0, 1]}, compiled=False).gradient["alpha"]
    expected = np.array([1 / 2 + 1 / 3, 1 / 3]) - (1 / 5 + 1 / 6 + 1 / 7)
    np.testing.assert_allclose(found, expected, 1e-4)
