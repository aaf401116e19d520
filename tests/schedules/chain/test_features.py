"""Plates, batches, single variables, pinned steps, inputs, sampling and forecasts on a chain."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import Solution, random_data, random_model

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import Categorical, Normal, Probit, Table

rng = np.random.default_rng(0)
CHAIN = schedules.ForwardBackward()


def regression(H, y, variances):
    """The posterior of z under a flat prior, where y = H z + noise."""
    cov = np.linalg.inv(H.T @ (H / np.c_[variances]))
    return cov @ H.T @ (y / variances), cov


def test_a_plate_of_sensors_with_single_biases():
    length, noise = 7, np.array([0.5, 1.0, 2.0])
    g = fg.Graph()
    x, bias = g.real("x", 1, over="time"), g.real("bias", 1, over="sensor")
    y = g.real("y", 1, over=("time", "sensor"))
    R = xr.DataArray(noise, coords={"sensor": ["a", "b", "c"]})
    g.add(Normal(x, x.prev, 0.3), Normal(bias, 0, 4.0), Normal(y, x + bias, R))
    readings = pd.DataFrame(rng.normal(size=(length, 3)), columns=["a", "b", "c"])
    eye = np.eye(length + 3)
    rows = [eye[t] + eye[length + k] for t in range(length) for k in range(3)]
    H = np.vstack([*rows, np.diff(eye[:length], axis=0), eye[length:]])
    targets = np.r_[readings.values.ravel(), np.zeros(length + 2)]
    mean, cov = regression(
        H, targets, np.r_[np.tile(noise, length), [0.3] * (length - 1), [4.0] * 3]
    )
    data = {"y": readings[["c", "a", "b"]]}
    post = fg.infer(g, data)
    assert_allclose(post["x"].mean[:, 0], mean[:length])
    for belief in (post["bias"], fg.infer(g, data, schedules.Filter())["bias"]):
        assert_allclose(belief.mean.sel(sensor=["a", "b", "c"])[:, 0], mean[length:])
        assert_allclose(belief.var.sel(sensor=["a", "b", "c"])[:, 0], np.diag(cov)[length:])


@pytest.mark.parametrize("length", [9, 10, 40])
def test_first_last_and_pinned_steps(length):
    g = fg.Graph()
    x = g.real("x", 1, over="time")
    g.add(
        Normal(x, x.prev + 1, 1.0),
        Normal(x.at(time=3), 2, 0.5),
        Normal(x.last - x.first, 0, 0.1),
        Normal(x.at(time=-3), 5, 2.0),
    )
    eye = np.eye(length)
    H = np.vstack([np.diff(eye, axis=0), eye[3], eye[-1] - eye[0], eye[-3]])
    mean, cov = regression(
        H, np.r_[np.ones(length - 1), 2, 0, 5], np.r_[np.ones(length - 1), 0.5, 0.1, 2]
    )
    post = fg.infer(g, sizes={"time": length})
    assert_allclose(post["x"].mean[:, 0], mean)
    assert_allclose(post["x"].var[:, 0], np.diag(cov))
    assert post.joint(x.first, x.last).cov[0, 1] == pytest.approx(cov[0, -1])


def test_a_ring_of_discrete_steps():
    g, T = fg.Graph(), rng.random((3, 3))
    s = g.discrete("s", 3, over="time")
    g.add(Table([s.prev, s], T), Table([s.last, s.first], T))
    around = np.linalg.matrix_power(T, 25)
    post = fg.infer(g, sizes={"time": 25})
    assert post.log_evidence == pytest.approx(np.log(np.trace(around)))
    assert_allclose(post["s"].probs, np.tile(np.diag(around) / np.trace(around), (25, 1)))


def test_a_long_plate_with_group_means_is_scanned():
    group, y = rng.integers(3, size=60), rng.normal(size=60)
    g = fg.Graph()
    mu = g.real("mu", 1, over="group")
    g.add(Normal(mu, 0, 1), Normal(g.real("y", 1, over="case"), mu.at(group), 2.0))
    post = fg.infer(g, {"y": y}, CHAIN)
    precision = 1 + np.bincount(group) / 2
    assert_allclose(post["mu"].mean[:, 0], np.bincount(group, y) / 2 / precision)
    assert_allclose(post["mu"].var[:, 0], 1 / precision)


def test_select_picks_among_expressions_and_plate_members():
    def build(mean):
        g = fg.Graph()
        s, mu = g.discrete("s", 2, over="time"), g.real("mu", 1, over="k")
        return g.add(
            Categorical(s, [0.4, 0.6]),
            Normal(mu, 0, 4),
            Normal(g.real("y", 1, over="time"), mean(mu, s), 1),
        )

    forms = (
        lambda mu, s: fg.select(mu, s),
        lambda mu, s: fg.select([mu.at(0), mu.at(1)], s),
        lambda mu, s: fg.select([1, 0], s) * mu.at(0) + mu.at(1) * fg.select([0, 1], s),
    )
    for form in forms:
        post = fg.infer(build(form), {"y": [1.0, 3.0, 5.0], "s": [0, 1, 1]})
        assert_allclose(post["mu"].mean[:, 0], [1 / 1.25, 8 / 2.25])
    evidences = [
        fg.infer(build(form), {"y": [1.0, 3.0, 5.0]}, schedules.Exact()).log_evidence
        for form in forms
    ]
    assert_allclose(evidences, evidences[2])


@pytest.mark.parametrize("gaps", ["none", "shared", "any"])
def test_a_batch_equals_its_members(gaps):
    g = models.linear_gaussian([[0.9, 0.2], [0, 0.8]], 0.2, np.eye(2), 0.5, B=[[0], [1]])
    y, u = rng.normal(size=(3, 11, 40, 2)), rng.normal(size=40)
    y[
        {"none": np.s_[:0], "shared": np.s_[..., 20:23, 0], "any": rng.random(y.shape) < 0.1}[gaps]
    ] = np.nan
    labelled = xr.DataArray(y, dims=("site", "trial", "time", "y")).transpose(
        "y", "site", "time", "trial"
    )
    post = fg.infer(g, {"y": labelled, "u": u}, compiled=True)
    assert post["x"].cov.dims == ("site", "trial", "time", "x", "x_")
    for member in [(0, 0), (2, 10)]:
        alone = fg.infer(g, {"y": y[member], "u": u}, compiled=False)
        assert_allclose(post["x"].mean[member], alone["x"].mean, atol=1e-10)
        assert_allclose(post["x"].cov[member], alone["x"].cov, atol=1e-10)
        assert post.log_evidence[member] == pytest.approx(alone.log_evidence)


def test_a_plate_that_everything_is_over_runs_as_a_batch():
    g = fg.Graph()
    s, y = g.discrete("s", 2, over=("unit", "time")), g.real("y", 1, over=("unit", "time"))
    P = [[0.9, 0.1], [0.3, 0.7]]
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(P, s.prev)),
        Normal(y, fg.select([0, 2], s), 1),
    )
    readings, one = (
        rng.normal(size=(3, 9)),
        models.hidden_markov([0.5, 0.5], P, means=[0, 2], covs=[1, 1]),
    )
    post, alone = fg.infer(g, {"y": readings}), [fg.infer(one, {"y": row}) for row in readings]
    assert_allclose(post["s"].probs, [each["s"].probs for each in alone])
    assert post.log_evidence == pytest.approx(sum(each.log_evidence for each in alone))
    assert_allclose(
        fg.most_probable(g, {"y": readings})["s"][1], fg.most_probable(one, {"y": readings[1]})["s"]
    )


def test_settled_covariances_change_no_answer():
    A, Q = np.array([[1.0, 1], [0, 1]]), np.diag([1e-3, 1e-5])
    y = rng.normal(size=1500).cumsum()
    y[900:905] = np.nan
    post = fg.infer(models.linear_gaussian(A, Q, [[1, 0]], 1.0, cov=10), {"y": y}, compiled=True)
    means, covs, m, V = [], [], np.zeros(2), 10 * np.eye(2)
    for reading in y:  # Kalman's filter and Rauch's smoother, with every covariance worked out
        if not np.isnan(reading):
            gain = V[0] / (V[0, 0] + 1)
            m, V = m + gain * (reading - m[0]), V - np.outer(gain, gain) * (V[0, 0] + 1)
        means.append(m)
        covs.append(V)
        m, V = A @ m, A @ V @ A.T + Q
    for t in reversed(range(len(y) - 1)):
        ahead = A @ covs[t] @ A.T + Q
        J = np.linalg.solve(ahead, A @ covs[t]).T
        means[t] = means[t] + J @ (means[t + 1] - A @ means[t])
        covs[t] = covs[t] + J @ (covs[t + 1] - ahead) @ J.T
    assert_allclose(post["x"].mean, means, rtol=0, atol=1e-10)
    assert_allclose(post["x"].cov, covs, rtol=0, atol=1e-12)


def test_parameters_apply_to_one_call_and_results_never_change():
    A = np.array([[0.5]])
    g, y = models.linear_gaussian(A, fg.Parameter("Q", 1.0), 1, 1, cov=1), np.array([1.0, 2.0, 3.0])
    A[:] = 9
    first = fg.infer(g, {"y": y})
    other = fg.infer(g, {"y": y}, parameters={"Q": 7.0})
    assert (
        other.log_evidence
        == fg.infer(models.linear_gaussian(0.5, 7.0, 1, 1, cov=1), {"y": y}).log_evidence
    )
    again = fg.infer(g, {"y": y.copy()}).joint("x", g["x"].prev).mean
    y[:] = 0
    g.add(Normal(g["x"], 5, 1))
    assert_allclose(first.joint("x", g["x"].prev).mean, again)


def test_threads_may_share_a_graph():
    g, series = models.linear_gaussian(0.9, 1, 1, 1), rng.normal(size=(4, 3000))
    found = {}
    threads = [
        threading.Thread(
            target=lambda i=i: found.update({i: fg.infer(g, {"y": series[i, : 3000 - i]})})
        )
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(4):
        assert_allclose(found[i]["x"].mean, fg.infer(g, {"y": series[i, : 3000 - i]})["x"].mean)


@pytest.mark.parametrize("conditioned", [False, True])
def test_samples_have_the_moments_of_the_oracle(conditioned):
    local = np.random.default_rng(3)
    model = random_model(local, reals=1, discretes=1)
    if not conditioned:
        model.factors.pop()  # the one undirected factor
    data = random_data(local, model, 3) if conditioned else {}
    truth, n = Solution(model, data, 3), 20_000
    draws = fg.sample(model.template(), data, n, sizes={"time": 3}, seed=1)
    pairs = np.bincount(2 * draws["s"].values[:, 0] + draws["s"].values[:, 2], minlength=4) / n
    assert_allclose(pairs, truth.probs(("s", 0), ("s", 2)).ravel(), atol=0.015)
    mean, cov = truth.moments(("x", 0), ("x", 2))
    standard = (draws["x"].values[:, [0, 2]].reshape(n, -1) - mean) @ np.linalg.inv(
        np.linalg.cholesky(cov)
    ).T
    assert_allclose(standard.mean(0), 0, atol=0.035)
    assert_allclose(np.cov(standard.T), np.eye(len(mean)), atol=0.07)


def test_samples_are_seeded_named_and_usable_as_data():
    g = models.hidden_markov(
        [1, 0], [[0.5, 0.5], [0, 1]], means=[0, 9], covs=[1, 1], states=["new", "worn"]
    )
    one, other = (fg.sample(g, sizes={"time": 20}, seed=4) for _ in range(2))
    assert one["y"].equals(other["y"])
    assert list(one["s"].values[[0, -1]]) == ["new", "worn"]
    assert fg.infer(g, {"y": one["y"]}).sample(seed=0)["s"].equals(one["s"])


def test_a_forecast_continues_the_dates_and_takes_future_inputs():
    g = models.linear_gaussian(0.5, 1.0, 1, 2.0, B=1, cov=1)
    days = pd.date_range("2020-01-01", periods=4, tz="Europe/Paris")
    post = fg.infer(g, {"y": pd.Series([1.0, 2, 3, 4], days), "u": [0, 0, 0, 1.0]})
    ahead = post.forecast(2, {"u": [10.0, None]})["y"]
    mean, var = post["x"].mean[-1].item(), post["x"].var[-1].item()
    assert_allclose(ahead.mean[:, 0], [mean / 2 + 1, mean / 4 + 10.5])
    assert_allclose(ahead.var[:, 0], [var / 4 + 3, var / 16 + 3.25])
    assert ahead.mean.indexes["time"][-1] == pd.Timestamp("2020-01-06", tz="Europe/Paris")
    with pytest.raises(fg.DataError, match="'u' is missing"):
        post.forecast(2)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_wide_plate_of_readings_equals_one_long_reading(gaps, compiled):
    count, y = 9, rng.normal(size=(12, 9, 2))
    C, R = rng.normal(size=(count, 2, 3)), rng.uniform(1, 2, (count, 2))
    y[rng.random(y.shape) < 0.2 * gaps] = np.nan
    posts = []
    for plate in (True, False):
        g = fg.Graph()
        s, x = g.discrete("s", 2, over="time"), g.real("x", 3, over="time")
        g.add(Categorical(s, [0.3, 0.7]), Normal(x.first, 0, 1), Normal(x, 0.8 * x.prev, 1))
        votes = g.discrete("votes", 2, over=("time", "k"))
        g.add(Categorical(votes, fg.select([[0.6, 0.4], [0.3, 0.7]], s)))
        if plate:
            out, gain = (
                g.real("y", 2, over=("time", "k")),
                fg.array(xr.DataArray(C, dims=("k", "y", "x"))),
            )
            g.add(Normal(out, gain @ x, fg.select(xr.DataArray(R, dims=("k", "s")), s)))
        else:
            g.add(
                Normal(
                    g.real("y", 2 * count, over="time"),
                    C.reshape(-1, 3) @ x,
                    fg.select(R.repeat(2, 0).T, s),
                )
            )
        data = {"y": y if plate else y.reshape(12, -1), "votes": (y[..., 0] > 0).astype(int)}
        posts.append(fg.infer(g, data, schedules.Filter(), compiled=compiled and plate))
    assert_allclose(*(post["x"].mean for post in posts), atol=1e-10)
    assert_allclose(*(post.log_evidence for post in posts))
    if not compiled:
        assert_allclose(*(post["y"].values.ravel() for post in posts), atol=1e-10)


def test_a_wide_plate_of_potentials_multiplies():
    g, y = fg.Graph(), rng.normal(size=(4, 8))
    s = g.discrete("s", 2, over="time")
    g.add(
        Categorical(s, [0.3, 0.7]),
        Normal(g.real("y", 1, over=("time", "k")), fg.select([0, 1], s), 1),
    )
    odds = 7 / 3 * np.exp((y - 0.5).sum(1))
    assert_allclose(fg.infer(g, {"y": y})["s"].probs[:, 1], odds / (1 + odds))


def test_a_component_may_be_moved_in_time_after_it_is_picked():
    g = fg.Graph()
    x = g.real("x", ["pos", "vel"], over="time")
    pos, vel = x["pos"], x["vel"]
    g.add(
        Normal(pos, (pos + vel).prev, 0),
        Normal(vel, vel.prev, 0),
        Normal(pos.first, 1, 0),
        Normal(pos.last, 9, 0),
    )
    assert_allclose(fg.infer(g, sizes={"time": 5})["x"].mean, [[1 + 2 * t, 2] for t in range(5)])
    with pytest.raises(fg.GraphError, match="one by one"):
        _ = (fg.select([1, 2], g.discrete("s", 2, over="time")) * pos).prev


def test_samples_keep_their_spread_under_a_factor_that_matches_moments():
    g = models.linear_gaussian(0.9, 0.5, 1, 1, cov=2)
    g.add(Probit(g.discrete("sign", 2, over="time"), 2 * g["x"]))
    post = fg.infer(g, {"sign": [1, 1, 0, 1]})
    draws = post.sample(3000, seed=0)["x"]
    assert_allclose(draws.std("sample"), post["x"].std, rtol=0.15)
    assert_allclose(draws.mean("sample"), post["x"].mean, atol=0.2)


def test_a_posterior_crosses_to_another_process_whole():
    g = models.linear_gaussian(0.9, fg.Parameter("Q", 1.0), 1, 1)
    # Each copy finds the gap's belief when asked, and only one executor gives the same bits.
    post = fg.infer(g, {"y": [1.0, None, 3.0]}, parameters={"Q": 2.0}, compiled=False)
    assert pickle.loads(pickle.dumps(post)).to_dataset().identical(post.to_dataset())


def test_a_forecast_takes_a_dated_frame_or_a_batch_of_scenarios_and_draws_futures():
    g = models.linear_gaussian(1, 0.0, 1, 0.0, B=1, cov=1, step="row")
    days = pd.to_datetime(["2020-01-01", "2020-01-03", "2020-01-09", "2020-02-01"])
    post = fg.infer(g, {"y": pd.Series([1.0, 3], days[:2]), "u": [2.0, 4]}, compiled=False)
    ahead = post.forecast(2, pd.DataFrame({"u": [1.0, 0]}, days[2:]))
    assert ahead["y"].mean.indexes["time"].equals(days[2:])
    assert_allclose(ahead.sample(seed=0)["y"][:, 0], [7, 8])
    scenarios = xr.DataArray([[1.0, 5], [0, 0]], dims=("time", "plan"))
    assert_allclose(post.forecast(2, {"u": scenarios})["y"].mean[..., 0], [[7, 8], [7, 12]])


def test_a_plate_that_shares_only_an_input_runs_as_a_batch():
    g, one = fg.Graph(), models.linear_gaussian(0.9, 1, 1, 1, B=1, cov=1)
    x, y = (g.real(name, 1, over=("unit", "time")) for name in "xy")
    u = g.input("u", 1, over="time")
    g.add(Normal(x.first, 0, 1), Normal(x, 0.9 * x.prev + u.prev, 1), Normal(y, x, 1))
    data = {"y": rng.normal(size=(5, 6)), "u": rng.normal(size=6)}
    alone = [fg.infer(one, {**data, "y": row}, compiled=False) for row in data["y"]]
    post = fg.infer(g, data, compiled=False)
    assert_allclose(post["x"].mean, [each["x"].mean for each in alone])
    assert post.log_evidence == pytest.approx(sum(each.log_evidence for each in alone))
    assert "map unit" in str(fg.bind(g, data))


def test_numbers_that_vary_or_are_selected_scale_a_matrix():
    A, V, gaps = np.array([[1, 2], [0, 1.0]]), np.array([[2, 1], [1, 2.0]]), [9, 0.5]
    g = fg.Graph()
    s, x = g.discrete("s", 2, over="time"), g.real("x", 2, over="time")
    g.add(
        Normal(x.first, 1, fg.select([0, 3], s.first) * V),
        Normal(
            x, (fg.Parameter("a", 2) * A) @ x.prev, V * fg.array(xr.DataArray(gaps, dims="time"))
        ),
    )
    found = fg.infer(g, {"s": [1, 0]}, compiled=False)["x"]
    assert_allclose(found.mean[1], [6, 2])
    assert_allclose(found.cov[1], 12 * A @ V @ A.T + 0.5 * V)


def test_many_hidden_members_are_solved_without_writing_each_into_a_loop():
    g = fg.Graph()
    level, y = (g.real(name, 1, over=("time", "k")) for name in ("level", "y"))
    shock = g.real("shock", 1, over="time")
    g.add(Normal(shock, 0, 1), Normal(level, shock, 1), Normal(y, level, 1))
    few, many = (len(fg.bind(g, {"y": np.ones((9, k))}).program.sends) for k in (4, 40))
    assert many < 2 * few


@pytest.mark.parametrize(
    ("schedule", "atol"),
    [
        (schedules.JunctionTree(), 1e-10),
        (schedules.Loopy(tol=1e-12, damping=0), 1e-8),
        (schedules.Particles(4000, seed=0), 0.1),
    ],
)
def test_every_schedule_forecasts_a_random_walk(schedule, atol, tmp_path):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0, 1), Normal(x, x.prev, 0.25), Normal(y, x, 1))
    post = fg.infer(g, {"y": [2.0, None]}, schedule, compiled=False)
    fg.save(post, tmp_path / "post.nc")
    for each in (post, fg.load(tmp_path / "post.nc")):
        ahead = each.forecast(2)["x"]
        assert_allclose(ahead.mean[:, 0], [1, 1], atol=atol)
        assert_allclose(ahead.var[:, 0], [1, 1.25], atol=atol)


def test_a_tree_gives_the_evidence_by_step():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0, 1), Normal(x, x.prev, 0.5), Normal(y, x, 1))
    post = fg.infer(g, {"y": [2.0, 1.0]}, schedules.JunctionTree())
    assert_allclose(post.log_evidence_by_step, -0.5 * np.log(4 * np.pi) - np.array([1, 0]))


@pytest.mark.parametrize("count", [1, 20])
def test_sampling_names_a_bad_seed(count):
    g = fg.Graph()
    g.add(*(Normal(g.real(f"x{i}"), 0, 1) for i in range(count)))
    with pytest.raises(fg.ScheduleError, match="seed="):
        fg.sample(g, seed="one")


@pytest.mark.parametrize("over", [("time", "p"), ("p",)], ids=["independent", "scanned"])
def test_a_belief_about_one_member_of_a_looped_plate_is_that_members(over):
    g = fg.Graph()
    x, y = g.real("x", 1, over=over), g.real("y", 1, over=over)
    readings = np.array([[1.0], [2.0], [4.0]])
    if timed := "time" in over:
        g.add(Normal(x.first, 0.0, cov=2.0), Normal(x, x.prev, cov=1.0))
    else:
        centre = g.real("centre", 1)
        g.add(Normal(centre, 0.0, cov=1.0), Normal(x, centre, cov=1.0))
    g.add(Normal(y, x, cov=1.0))
    prior = np.eye(3) + (np.eye(3) if timed else 1.0)
    expected = prior @ np.linalg.solve(prior + np.eye(3), readings)

    results = [fg.infer(g, {"y": readings[None] if timed else readings}, CHAIN, compiled=False)]
    if timed:
        results.append(fg.stream(g, sizes={"p": 3}, compiled=False).update({"y": readings}))
    for post in results:
        for k in (1, -1):
            assert "p" not in post[x.at(k)].dims
            assert_allclose(post[x.at(k)].values.ravel(), expected[k])
        with pytest.raises(fg.GraphError, match="one at a time"):
            post.joint(x.at(0), x.at(2))
        with pytest.raises(fg.GraphError):
            post[x.at(3)]
