"""Streams against the batch passes on each prefix of the data, and against the dense oracle."""

import copy
import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Solution, random_data, random_model
from streams import close, follow

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal, Table

KINDS = {
    "gaussian": {},
    "flat and singular": {"flat": True, "singular": True},
    "discrete": {"reals": 0, "discretes": 2},
    "switching": {"reals": 2, "discretes": 1},
    "two modes": {"reals": 1, "discretes": 2},
}
POLICIES = ["gpb1", "imm", schedules.KeepLast(2), schedules.Prune(3), schedules.Merge(2), "all"]


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=1)
@given(st.integers(0, 2**32 - 1))
def test_a_stream_equals_the_batch_pass_over_the_data_so_far(kind, lag, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, **KINDS[kind])
    follow(model.template(), random_data(rng, model, 8), lag, every=3)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("collapse", POLICIES, ids=str)
def test_every_collapse_policy_streams(collapse, lag):
    rng = np.random.default_rng(3)
    model = random_model(rng, reals=1, discretes=1)
    schedule = (schedules.ForwardBackward if lag else schedules.Filter)(collapse)
    follow(model.template(), random_data(rng, model, 7), lag, schedule, every=4)


@pytest.mark.parametrize(("kind", "lag"), [("discrete", 2), ("switching", 0)])
def test_compiled_streams_equal_the_batch_pass(kind, lag):
    rng = np.random.default_rng(5)
    model = random_model(rng, reals=int(kind == "switching"), discretes=1)
    follow(model.template(), random_data(rng, model, 20), lag, compiled=True, every=9)


def test_an_exact_switching_stream_matches_enumeration():
    rng = np.random.default_rng(1)
    model = random_model(rng, reals=1, discretes=1, flat=True)
    data = random_data(rng, model, 5, gaps=False)
    live, truth = fg.stream(model.template(), 2, schedules.Exact()), Solution(model, data, 5)
    for t in range(5):
        beliefs = live.update({name: values[t] for name, values in data.items()})
    assert beliefs.exact
    assert (beliefs.time, beliefs.newest) == (2, 4)
    close(live.log_evidence, truth.log_evidence)
    for t in (2, 3, 4):
        close(beliefs.window["x"].mean.sel(time=t), truth.moments(("x", t))[0])
        close(beliefs.window["s"].probs.sel(time=t), truth.probs(("s", t)))


def switching_autoregression():
    g = fg.Graph()
    s, r = g.discrete("s", 2, over="time"), g.discrete("r", 2, over="time")
    x, y = g.real("x", 1, over="time"), g.real("y", 2, over="time")
    P = [[0.8, 0.2], [0.3, 0.7]]
    return g.add(
        Categorical(s, fg.select(P, s.prev)),
        Categorical(r, fg.select(P, r.prev)),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, fg.select([0.9, -0.4], s) * x.prev, cov=fg.select([0.1, 2.0], r)),
        Normal(y, 0.5 * y.lag(2) + 0.1 * y.first + np.ones((2, 1)) @ x, cov=0.3),
    )


@pytest.mark.parametrize(
    ("collapse", "gap", "lag"), [("gpb2", 6, 0), ("all", 2, 2), (schedules.Prune(64), 3, 2)]
)
def test_variables_that_were_always_given_can_go_missing(collapse, gap, lag):
    rng = np.random.default_rng(0)
    n = gap + 2
    data = {"y": rng.normal(size=(n, 2)), "r": rng.integers(2, size=n).astype(float)}
    data["y"][gap, 0] = data["r"][gap + 1] = np.nan
    follow(switching_autoregression(), data, lag, schedules.ForwardBackward(collapse), every=n)


@pytest.mark.parametrize("lag", [0, 2])
def test_plates_static_variables_and_fixed_inputs(lag):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over=("time", "sensor"))
    bias, kind = g.real("bias", 1, over="sensor"), g.discrete("kind", ["calm", "wild"])
    drift, u = g.input("drift", 1), g.input("u", 1, over="time")
    g.add(
        Categorical(kind, [0.4, 0.6]),
        Normal(bias, 0.0, cov=0.5),
        Normal(x.first, 0.0, cov=2.0),
        Normal(x, x.prev + drift + u.lag(2) - 0.3 * u.first, cov=fg.select([0.1, 3.0], kind)),
        Normal(x.at(time=1), 0.0, cov=2.0),
        Normal(y, x + bias + u, cov=0.2),
    )
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=(9, 3)), "u": rng.normal(size=9)}
    data["y"][4, 1] = np.nan
    follow(g, data, lag, every=3, fixed={"drift": 0.3})


@pytest.mark.parametrize(("lag", "compiled"), [(0, True), (1, False)])
def test_a_batch_and_independent_plates_run_side_by_side(lag, compiled):
    g = fg.Graph()
    x, y = g.real("x", 2, over=("time", "cart")), g.real("y", 1, over=("time", "cart"))
    noise = xr.DataArray([0.1, 1.0, 5.0], dims="cart", coords={"cart": list("abc")})
    g.add(Normal(x, [[1, 1], [0, 1]] @ x.prev, cov=0.1), Normal(y, x[0] + 0.2 * y.prev, cov=noise))
    values = np.random.default_rng(0).normal(size=(9, 2, 3))
    values[6, 1, 2] = np.nan
    readings = xr.DataArray(values, dims=("time", "trial", "cart"), coords={"cart": list("abc")})
    live = follow(g, {"y": readings}, lag, compiled=compiled, every=4)
    twin = copy.copy(live)
    shuffled = readings[0].transpose().isel(cart=[2, 0, 1])
    xr.testing.assert_identical(
        live.update({"y": shuffled})["x"].mean, twin.update({"y": readings[0]})["x"].mean
    )


def test_an_observed_variable_links_slices():
    g = fg.Graph()
    a, b = g.discrete("a", 2, over="time"), g.discrete("b", 2, over="time")
    later = np.array([[0.1, 0.4], [0.6, 0.95]])
    g.add(
        Categorical(a.first, [0.7, 0.3]),
        Table([a.first, b.first], [[0.8, 0.2], [0.1, 0.9]]),
        Categorical(a, fg.select([[0.9, 0.1], [0.2, 0.8]], a.prev)),
        Categorical(b, fg.select(np.stack([1 - later, later], -1), a, b.prev)),
    )
    live = fg.stream(g)
    assert live.update({"b": 1})["a"].probs[1] == pytest.approx(0.658537, abs=1e-6)
    beliefs = live.update()
    assert beliefs["a"].probs[1] == pytest.approx(0.560976, abs=1e-6)
    assert beliefs["b"].probs[1] == pytest.approx(0.708537, abs=1e-6)


def test_noise_that_varies_with_time_by_array_or_by_update():
    def walk(Q):
        g = fg.Graph()
        x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
        return g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, x.prev, cov=Q), Normal(y, x, cov=1.0))

    timed = fg.stream(walk(xr.DataArray([7.0, 1.0, 100.0], dims="time")), lag=2)
    told = fg.stream(walk(fg.Parameter("Q", 5.0)), lag=2, parameters={"Q": 1.0})
    for reading, parameters in [(0.0, {"Q": 9.0}), (0.0, None), (10.0, {"Q": 100.0})]:
        found = timed.update({"y": reading}), told.update({"y": reading}, parameters)
    for beliefs in found:
        means = np.asarray(beliefs.window["x"])[:, 0]
        assert means == pytest.approx([0.019685, 0.059055, 9.901575], abs=1e-6)
        assert beliefs.log_evidence == pytest.approx(-6.364182, abs=1e-6)
    with pytest.raises(fg.DataError, match="3 entries along 'time'"):
        timed.update({"y": 0.0})


@pytest.mark.parametrize("lag", [0, 2])
def test_joint_and_per_mode_beliefs(lag):
    rng = np.random.default_rng(2)
    model = random_model(rng, reals=1, discretes=1)
    g, data = model.template(), random_data(rng, model, 5)
    live, whole = fg.stream(g, lag, schedules.Exact()), fg.infer(g, data, schedules.Exact())
    for t in range(5):
        beliefs = live.update({name: values[t] for name, values in data.items()})
    x, at = g["x"], {"time": 4 - lag}
    close(beliefs.joint(x, x.prev).cov, whole.joint(x, x.prev).cov.sel(at))
    close(beliefs.given("s")["x"].mean, whole.given("s")["x"].mean.sel(at))
    live = fg.stream(g)
    for _ in range(7):
        live.update()
    with pytest.raises(fg.GraphError, match="has not kept x"):
        live.beliefs.joint(x, x.lag(5))


def test_a_settled_covariance_is_kept_and_changes_no_answer():
    rng, n = np.random.default_rng(0), 5
    A, C = 0.6 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(2, n))
    g = fg.Graph()
    x, y = g.real("x", n, over="time"), g.real("y", 2, over="time")
    g.add(Normal(x.first, 0, 1), Normal(x, A @ x.prev, 1), Normal(y, C @ x, fg.Parameter("R", 1)))
    data = rng.normal(size=(120, 2))
    data[60, 0] = data[61] = np.nan
    live, other = (fg.stream(g, parameters={"R": R}, compiled=True) for R in (1, 9))
    seen, mean, cov = [], np.zeros(n), np.eye(n)
    for t, row in enumerate(data):
        seen.append(live.update({"y": row}))
        other.update({"y": row})  # it shares the kernel, and must share nothing else
        mean, cov = (A @ mean, A @ cov @ A.T + np.eye(n)) if t else (mean, cov)
        H = C[~np.isnan(row)]
        gain = cov @ H.T @ np.linalg.inv(H @ cov @ H.T + np.eye(len(H)))
        mean, cov = mean + gain @ (row[~np.isnan(row)] - H @ mean), cov - gain @ H @ cov
        np.testing.assert_allclose(seen[-1]["x"].values, mean, atol=1e-12)
        np.testing.assert_allclose(seen[-1]["x"].cov, cov, atol=1e-12)
    assert all((each["x"].cov == seen[59]["x"].cov).all() for each in seen[50:59])
    for t in (59, 3, *range(14, 40, 2), 70, 110):  # before, while and after it settles
        live.rewind(seen[t])
        for each in (pickle.loads(pickle.dumps(live)), live):
            for row in data[t + 1 : t + 9]:
                again = each.update({"y": row})
            assert (again["x"].values == seen[t + 8]["x"].values).all()
            assert (again["x"].cov.values == seen[t + 8]["x"].cov.values).all()
