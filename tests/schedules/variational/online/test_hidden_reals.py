import itertools

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import factorgraph as fg
from factorgraph import nodes
from factorgraph.nodes import Categorical, Normal, NormalPrecision, Regression, Sticky
from factorgraph.schedules import Hypotheses, Prune

SLOPES, SENSORS = np.array([0.9, -0.5]), np.array([0.1, 9.0])
READINGS = np.array([[0.3, 0.5], [np.nan, 2.0], [-0.4, 0.1]])


def switching():
    """A known switching system, with outliers, whose dynamics are written as an equation."""
    g = fg.Graph()
    s, wild = g.discrete("s", 2, "time"), g.discrete("wild", 2, "time")
    x, y, unused = g.real("x", 1, "time"), g.real("y", 2, "time"), g.real("z", 1, "time")
    noise = g.random("noise")
    return g.add(
        nodes.Gamma(noise, 1.0, 1.0),
        NormalPrecision(unused, 0.0, noise),
        Categorical(s.first, [0.6, 0.4]),
        Categorical(s, fg.select([[0.8, 0.2], [0.3, 0.7]], s.prev)),
        Categorical(wild, [0.9, 0.1]),
        Normal(x.first, 0.0, 1.0),
        Normal(2 * x, fg.select(2 * SLOPES, s) * x.prev, 4 * 0.2),
        Normal(y, np.ones((2, 1)) @ x, fg.select(SENSORS, wild)),
    )


def enumerated():
    """Return each path, its log weight, and the mean and covariance of all three x."""
    seen = ~np.isnan(READINGS.ravel())
    H, y = np.kron(np.eye(3), np.ones((2, 1)))[seen], READINGS.ravel()[seen]
    for path in itertools.product([0, 1], repeat=6):
        s, wild = np.array(path[:3]), np.array(path[3:])
        L = np.linalg.inv(np.eye(3) - np.diag(SLOPES[s[1:]], -1))
        P = L @ np.diag([1, 0.2, 0.2]) @ L.T
        S = H @ P @ H.T + np.diag(np.repeat(SENSORS[wild], 2)[seen])
        moves = np.array([[0.8, 0.2], [0.3, 0.7]])[s[:-1], s[1:]]
        prior = [0.6, 0.4][s[0]] * moves.prod() * np.array([0.9, 0.1])[wild].prod() / 2**2
        K = P @ H.T @ np.linalg.inv(S)
        yield path, np.log(prior) + stats.multivariate_normal.logpdf(y, cov=S), K @ y, P - K @ H @ P


@pytest.mark.parametrize("lag", [0, 2])
def test_with_room_for_every_path_the_filter_is_exact(lag):
    paths, logs, means, covs = map(np.array, zip(*enumerated(), strict=True))
    shares, t = np.exp(logs - logsumexp(logs)), 2 - lag
    live = fg.stream(switching(), schedule=Hypotheses(keep=Prune(64)), lag=lag, compiled=False)
    for y in READINGS:
        beliefs = live.update({"y": y, "z": None})
    mean = shares @ means[:, t]
    assert_allclose(beliefs["x"].mean.item(), mean)
    assert_allclose(beliefs["x"].cov.item(), shares @ (covs[:, t, t] + (means[:, t] - mean) ** 2))
    assert_allclose(beliefs["s"].probs[1], shares @ paths[:, t])
    assert_allclose(beliefs["wild"].probs[1], shares @ paths[:, 3 + t])
    assert_allclose(beliefs.log_evidence, logsumexp(logs))


def autoregression(size=1, states=1, sensor=None):
    """With no `sensor`, x itself has the data. A sensor is a variance, or "learned"."""
    g = fg.Graph()
    s, x, line = g.discrete("s", states, "time"), g.real("x", size, "time"), g.random("line", "k")
    g.add(
        nodes.MatrixNormalWishart(line, 0.0, 0.1, size + 1.0, 0.3),
        Categorical(s.first, np.full(states, 1 / states)),
        Sticky(s, 0.02),
        Normal(x.first, 0.0, 4.0),
        Regression(x, fg.select(line, s), on=[x.prev, 1.0]),
    )
    if sensor == "learned":
        noise = g.random("noise")
        return g.add(
            nodes.Gamma(noise, 0.5, 0.05), NormalPrecision(g.real("y", size, "time"), x, noise)
        )
    return g if sensor is None else g.add(Normal(g.real("y", size, "time"), x, sensor))


@pytest.mark.parametrize("size", [1, 2])
def test_behind_a_perfect_sensor_learning_is_conjugate(size):
    data = np.random.default_rng(size).normal(size=(6, size))
    schedule = Hypotheses(keep=Prune(3))
    seen = fg.infer(autoregression(size, 2), {"x": data}, schedule, compiled=False)
    hidden = fg.infer(autoregression(size, 2, 0.0), {"y": data}, schedule, compiled=False)
    assert_allclose(hidden["x"].mean, data)
    assert_allclose(hidden["s"].probs, seen["s"].probs, atol=1e-9)
    assert_allclose(hidden.log_evidence, seen.log_evidence)
    xr.testing.assert_allclose(hidden["line"].to_dataset(), seen["line"].to_dataset())


def test_a_noisy_sensor_does_not_bias_the_weights_and_both_noises_are_learned():
    rng, x = np.random.default_rng(0), np.zeros(4000)
    for t in range(1, len(x)):
        x[t] = 0.9 * x[t - 1] + 0.5 * rng.normal()
    y = x + rng.normal(size=len(x))
    assert np.polyfit(y[:-1], y[1:], 1)[0] < 0.6
    schedule = Hypotheses(0.998, keep=1)
    post = fg.infer(autoregression(sensor="learned"), {"y": y}, schedule, compiled=True)
    assert np.asarray(post["line"])[0, 0, 0] == pytest.approx(0.9, abs=0.05)
    assert post["line"].noise_cov.item() == pytest.approx(0.25, rel=0.35)
    assert post["noise"].noise_cov.item() == pytest.approx(1.0, rel=0.2)


def test_a_batch_is_its_members_and_the_debugger_shows_every_message():
    data = xr.DataArray(np.random.default_rng(0).normal(size=(2, 4)), dims=["run", "time"])
    g, schedule = autoregression(1, 2, "learned"), Hypotheses(keep=2, merge=2, retire=2)
    both = fg.infer(g, {"y": data}, schedule, compiled=False)
    run = fg.start(g, {"y": data[1].values}, schedule)
    assert all(step.message is not None for step in run)
    assert_allclose(both["x"].mean[1], run.finish()["x"].mean)


def test_what_cannot_be_filtered_is_refused():
    g = autoregression()
    g.add(nodes.Poisson(g.real("y", 1, "time"), g["x"]))
    with pytest.raises(fg.ScheduleError, match="Gaussian noise"):
        fg.stream(g, schedule=Hypotheses()).update({"y": 1.0})
    g = autoregression()
    g.add(Normal(g.real("y", 1, "time"), g["x"] + g.real("bias", 1), 1.0))
    with pytest.raises(fg.ScheduleError, match="bias"):
        fg.stream(g, schedule=Hypotheses()).update({"y": 1.0})
    with pytest.raises(fg.ScheduleError, match="open on demand"):
        fg.infer(autoregression(1, 2), {"x": [1.0]}, Hypotheses(on_demand=False, merge=5))
    with pytest.raises(fg.ScheduleError, match="retire"):
        Hypotheses(retire=0)


def levels():
    g = fg.Graph()
    s, y, level = g.discrete("s", 4, "time"), g.real("y", 1, "time"), g.random("level", "k")
    return g.add(
        nodes.NormalGamma(level, 0.0, 0.01, 1.0, 0.5),
        Categorical(s.first, np.full(4, 0.25)),
        Sticky(s, 0.02),
        Regression(y, fg.select(level, s)),
    )


@pytest.mark.parametrize("shift", [0.0, 8.0])
def test_states_merge_only_if_they_are_alike(shift):
    y = np.random.default_rng(0).normal(size=40) + shift * (np.arange(40) >= 20)
    labels = [0] * 20 + [1] * 3 + [None] * 17
    post = fg.infer(levels(), {"y": y, "s": labels}, Hypotheses(keep=1, merge=8), compiled=False)
    parts = [y[:20], y[20:]] if shift else [y, y[:0]]
    assert_allclose(post["level"].dof[:2], [2 + len(x) for x in parts])
    assert_allclose(post["level"].mean[:2, 0], [x.sum() / (len(x) + 0.01) for x in parts])


def test_a_spurious_state_retires_and_its_place_is_used_again():
    y = 0.3 * np.random.default_rng(0).normal(size=70)
    y[10], y[14:] = 30.0, y[14:] + np.repeat([-10.0, 10.0], [36, 20])
    for retire, last in [(None, 3), (5, 1)]:
        post = fg.infer(levels(), {"y": y}, Hypotheses(keep=2, retire=retire), compiled=False)
        assert post["s"].probs.values.argmax(-1)[[9, 10, 40, 69]].tolist() == [0, 1, 2, last]
    assert post["level"].mean[1].item() == pytest.approx(10, abs=0.3)
