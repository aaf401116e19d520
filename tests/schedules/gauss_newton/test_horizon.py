"""The iterated smoother, and moving-horizon estimation."""

import copy
import functools

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Nonlinear, Normal, StudentT

NEWTON = schedules.GaussNewton()
STEPS = 12


def swing(x, u):
    return np.array([x[0] + 0.2 * x[1], x[1] - 0.2 * np.sin(x[0]) + u[0]])


@functools.cache
def pendulum(noise=(0.01, 0.04), prior=True):
    g = fg.Graph()
    x, y, u = g.real("x", 2, over="time"), g.real("y", 1, over="time"), g.input("u", 1, over="time")
    g.add(
        Nonlinear(x, swing, x.prev, u.prev, cov=noise),
        Nonlinear(y, np.sinh, x[0], cov=fg.Parameter("r", 0.04)),
    )
    return g.add(Normal(x.first, [1.0, 0.0], cov=1.0)) if prior else g


def record():
    rng = np.random.default_rng(0)
    y = np.sinh(1.2 * np.cos(0.2 * np.arange(STEPS))) + 0.2 * rng.normal(size=STEPS)
    y[4] = np.nan
    return {"y": y, "u": 0.05 * rng.normal(size=STEPS)}


def rows(data):
    return [{name: values[t] for name, values in data.items()} for t in range(STEPS)]


@pytest.mark.parametrize("prior", [True, False])
@pytest.mark.parametrize("noise", [(0.01, 0.04), (0.0, 0.04)])
def test_the_smoother_finds_the_most_probable_path(noise, prior):
    data = record()

    def path(z):
        x = [z[:2]]
        for t, shock in enumerate(z[2:].reshape(-1, 2)):
            x.append(swing(x[-1], data["u"][t:]) + np.sqrt(noise) * shock)
        return np.array(x)

    def residuals(z):
        misses = np.nan_to_num(np.sinh(path(z)[:, 0]) - data["y"]) / 0.2
        return np.r_[prior * (z[:2] - [1, 0]), z[2:], misses]

    found = optimize.least_squares(
        residuals, np.zeros(2 * STEPS), xtol=1e-14, ftol=1e-14, gtol=1e-14
    )
    post = fg.infer(pendulum(noise, prior), data, NEWTON if prior else None, compiled=False)
    assert_allclose(post["x"].mean, path(found.x), atol=1e-6)
    slopes = optimize.approx_fprime(found.x, lambda z: path(z)[-1])
    assert_allclose(
        post["x"].cov[-1], slopes @ np.linalg.solve(found.jac.T @ found.jac, slopes.T), atol=1e-6
    )
    ahead = post.forecast(2, {"u": [0.0, 0.0]})["x"].mean
    assert_allclose(ahead[0], swing(path(found.x)[-1], data["u"][-1:]), atol=1e-6)


def linear_graph():
    """Two lags, a flat start, singular noise, a plate, a static bias and a pinned step."""
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 1, over=("sensor", "time"))
    bias, u = g.real("bias", 1, over="sensor"), g.input("u", 1, over="time")
    gain = xr.DataArray(np.linspace(1, 2, 20)[:, None], dims=("time", "y"))
    mean = np.array([[1, 0.5], [0, 0.8]]) @ x.prev + [0.0, -0.1] * x.lag(2) + [0.0, 1.0] * u.prev
    g.add(Normal(x, mean, cov=[0.0, 0.3]), Normal(x.at(time=1), x.first, cov=2.0))
    g.add(Normal(y, x[0] * gain + bias, cov=0.5), Normal(bias, 0.0, cov=1.0))
    return g.add(Normal(x.at(time=6)[1], 0.5, cov=1.0))


@pytest.mark.parametrize("lag", [0, 2])
def test_on_a_linear_graph_a_moving_horizon_is_the_fixed_lag_smoother(lag):
    g, rng = linear_graph(), np.random.default_rng(1)
    ours, theirs = fg.stream(g, lag, NEWTON), fg.stream(g, lag, compiled=False)
    x = g.variables["x"]
    for t in range(10):
        y = rng.normal(size=(2, 2))
        y[0, t % 2] = np.nan if t % 3 == 2 else y[0, t % 2]
        data = {"y": xr.DataArray(y, dims=("run", "sensor")), "u": rng.normal()}
        found, right = ours.update(data), theirs.update(data)
        if t in (3, 6, 9):
            assert found.exact and found.converged
            for name in ("x", "bias", "y"):
                xr.testing.assert_allclose(
                    found[name].to_dataset(), right[name].to_dataset(), atol=1e-9
                )
            assert_allclose(found.log_evidence, right.log_evidence)
    assert_allclose(found.step_log_evidence, right.step_log_evidence)
    assert_allclose(found.joint(x, x.prev).cov, right.joint(x, x.prev).cov, atol=1e-9)
    assert_allclose(found.window["x"].mean, right.window["x"].mean)
    assert_allclose(ours.predict(2)["x"].cov, theirs.predict(2)["x"].cov)


def test_a_longer_horizon_comes_closer_to_the_whole_series():
    g, data, errors = pendulum(), record(), []
    whole = fg.infer(g, data, schedules.GaussNewton({"x": [1.0, 0.0]}))
    for lag in (0, 4, STEPS):
        live = fg.stream(g, lag, NEWTON)
        last = [live.update(row) for row in rows(data)][-1]
        errors.append(float(abs(last.window["x"].mean[-1] - whole["x"].mean[-1]).max()))
    assert errors[2] < 1e-6 < errors[1] < errors[0] < 0.05
    assert_allclose(last.window["x"].cov, whole["x"].cov, atol=1e-7)
    assert_allclose(last.log_evidence, whole.log_evidence, atol=1e-6)


def test_a_horizon_is_saved_copied_stepped_and_left_alone_by_a_failure(tmp_path):
    live, every = fg.stream(pendulum(), 1, NEWTON, compiled=False), rows(record())
    for row in every[:5]:
        live.update({"y": row["y"]})
        with pytest.raises(fg.DataError, match="input 'u'"):
            live.update()
        live.observe({"u": row["u"]})
    fg.save(live, tmp_path / "live.nc", own=[swing])
    loaded, twin = fg.load(tmp_path / "live.nc", own=[swing]), copy.copy(live)
    straight = fg.stream(pendulum(), 1, NEWTON, compiled=False)
    right = [straight.update(row) for row in every[:6]][-1]
    for found in (
        loaded.update(every[5]),
        twin.update(every[5]),
        fg.start(live, every[5]).finish(),
    ):
        assert_allclose(found["x"].mean, right["x"].mean, atol=1e-7)


def test_a_horizon_passes_over_outliers_and_follows_its_guess():
    g = fg.Graph()
    x, size, y = (g.real(name, 1, over="time") for name in ("x", "size", "y"))
    g.add(
        Normal(x, x.prev, cov=0.01),
        Nonlinear(size, np.square, x, cov=1e-4),
        StudentT(y, size, 0.1, 3),
    )
    for guess in (-1.0, np.full(8, -1.0)):
        live = fg.stream(g, 2, schedules.GaussNewton({"x": guess}), compiled=False)
        for reading in (4.0, 4.1, 3.9, 50.0, np.nan, 4.0):
            beliefs = live.update({"y": reading})
        assert_allclose(beliefs.window["x"].mean, -2, atol=0.03)
        assert_allclose(beliefs.window["y"].mean[1], 4, atol=0.1)


def test_a_late_reading_joins_the_window_and_an_absurd_lag_is_refused():
    every = rows(record())[:4]
    prompt, late = (fg.stream(pendulum(), 2, NEWTON) for _ in range(2))
    for t, row in enumerate(every):
        right = prompt.update(row)
        late.update({"u": row["u"]} if t == 2 else row)
    assert_allclose(
        late.observe({"y": every[2]["y"]}, time=2)["x"].mean, right["x"].mean, atol=1e-6
    )
    with pytest.raises(fg.TooLargeError, match="shorter lag"):
        fg.stream(pendulum(), 10**9, NEWTON).update(every[0])


def test_a_fit_raises_laplaces_evidence():
    g, data = pendulum(), record()
    fit = fg.fit(g, data, schedule=(how := schedules.GaussNewton({"x": [1.0, 0.0]})))
    for scale in (0.8, 1.25):
        other = fg.infer(g, data, how, parameters={"r": scale * fit["r"]})
        assert other.log_evidence < fit.log_evidence
