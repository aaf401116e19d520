"""A forecast starts from the last message, and is what the whole longer series would give."""

import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal

LENGTH, P = 14, [[0.8, 0.2], [0.3, 0.7]]


def trend(g, x, y):
    g.add(Normal(x, [[1, 1], [0, 1]] @ x.prev, 0.1), Normal(y, x[0], 1.0))


def autoregression(g, x, y):
    g.add(Normal(x, 0.0, 1.0), Normal(y, 0.5 * y.prev - 0.3 * y.lag(2) + 0.1 * y.first + x[0], 1.0))
    g.add(Normal(y.first, 0.0, 1.0), Normal(y.at(time=1), 0.0, 1.0))


def driven(g, x, y):
    u, bias = g.input("u", 1, "time"), g.real("bias")
    g.add(Normal(x.first, 0.0, 1.0), Normal(x, 0.9 * x.prev + [[1], [2]] @ u.prev, 0.1))
    g.add(Normal(bias, 0.0, 1.0), Normal(y, x[0] + bias, 1.0))


def switching(g, x, y):
    s = g.discrete("s", 2, "time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(P, s.prev)))
    g.add(Normal(x.first, 0.0, 1.0), Normal(x, fg.select([0.9, -0.5], s) * x.prev, 0.3))
    g.add(Normal(y, x[0] + x[1], 0.2))


def regimes(g, x, y):
    s = g.discrete("s", 2, "time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(P, s.prev)))
    g.add(Normal(x, 0.0, 1.0), Normal(y.first, 0.0, 1.0))
    g.add(Normal(y, fg.select([0.9, -0.5], s) * y.prev, 0.3))


def graph(draw):
    g = fg.Graph()
    draw(g, g.real("x", 2, "time"), g.real("y", 1, "time"))
    return g


@pytest.mark.parametrize("draw", [trend, autoregression, driven, switching, regimes])
@settings(max_examples=4)
@given(
    steps=st.integers(1, 4),
    batch=st.booleans(),
    gaps=st.booleans(),
    read=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_forecast_is_the_end_of_the_longer_series(draw, steps, batch, gaps, read, seed):
    g, rng = graph(draw), np.random.default_rng(seed)
    y = xr.DataArray(rng.normal(size=(2, LENGTH + steps)), dims=("run", "time"))
    y[0, LENGTH - 2] = np.nan if gaps else 0.0
    y[:, LENGTH : LENGTH + steps - read] = np.nan
    data = {"y": y if batch else y[0]}
    if "u" in g:
        data["u"] = xr.DataArray(rng.normal(size=LENGTH + steps), dims="time")
    past, future = (
        {name: each.isel(time=part) for name, each in data.items()}
        for part in (slice(LENGTH), slice(LENGTH, None))
    )
    post = fg.infer(g, past, compiled=False)
    found = post.forecast(steps, {k: x for k, x in future.items() if read or k == "u"})
    assert found.problem.axes.sizes["time"] < LENGTH  # so the series was not run again
    how = schedules.ForwardBackward() if read and steps > 1 else schedules.Filter()
    whole = fg.infer(g, data, how, compiled=False)
    for name in ("x", "y", "bias")[: 2 + ("bias" in g)]:
        wanted = whole[name] if name == "bias" else whole[name].part("time", slice(LENGTH, None))
        assert_allclose(found[name].mean, wanted.mean, atol=1e-9)
        assert_allclose(found[name].cov, wanted.cov, atol=1e-9)
    assert found["y"].mean.time.values.tolist() == [*range(LENGTH, LENGTH + steps)]
    assert_allclose(found.log_evidence, whole.log_evidence - post.log_evidence, atol=1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_forecast_answers_for_lags_and_for_steps_of_the_past_and_can_be_pickled(compiled):
    g, y = graph(trend), np.random.default_rng(0).normal(size=LENGTH)
    found, x = fg.infer(g, {"y": y}, compiled=compiled).forecast(3), g["x"]
    whole = fg.infer(g, {"y": [*y, None, None, None]}, schedules.Filter(), compiled=False)
    tail = slice(-3, None)
    for refs in [("y",)] if compiled else [(x, x.prev), (x, x.lag(6)), (x, x.at(time=9))]:
        assert_allclose(
            found.joint(*refs).cov, whole.joint(*refs).part("time", tail).cov, atol=1e-9
        )
    assert_allclose(pickle.loads(pickle.dumps(found))["x"].mean, whole["x"].part("time", tail).mean)


@pytest.mark.parametrize("draw", [driven, regimes])
def test_futures_are_drawn_without_the_past_and_have_the_moments_of_the_longer_series(draw):
    g, n = graph(draw), 20_000
    y = xr.DataArray(np.random.default_rng(0).normal(size=(2, 8)), dims=("run", "time"))
    y[:, 6:] = np.nan
    data = {"y": y} | ({"u": np.arange(8.0)} if "u" in g else {})
    past = {name: x[..., :6] for name, x in data.items()}
    found = fg.infer(g, past).forecast(2, {"u": [6.0, 7.0]} if "u" in g else None)
    draws = found.sample(n, seed=0)["y"]
    assert "_whole" not in vars(found) and draws.time.values.tolist() == [6, 7]
    whole = fg.infer(g, data, schedules.Filter("all"), compiled=False).joint(g["y"].prev, g["y"])
    for run in range(2):
        mean, cov, own = whole.mean[run, -1].values, whole.cov[run, -1].values, draws[:, run, :, 0]
        assert_allclose(own.mean("sample"), mean, atol=4 * np.sqrt(cov.max() / n))
        assert_allclose(np.cov(own.T), cov, atol=8 * cov.max() / np.sqrt(n))
