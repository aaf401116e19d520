"""Backward simulation, against enumeration, the Kalman smoother and a fine grid."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Nonlinear, Normal, StudentT

GRID = np.linspace(-8, 8, 401)
READINGS = np.array([0.3, 1.9, np.nan, 2.4, 0.1, 0.9])


def smoother(n, seed=0):
    return schedules.Particles(n, seed=seed, smooth=True)


def test_one_particle_on_a_linear_graph_is_the_kalman_smoother():
    g = fg.Graph()
    x, y, bias = g.real("x", 2, over="time"), g.real("y", 1, over="time"), g.real("bias", 1)
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, [[1, 1], [0, 0.9]] @ x.prev, cov=[0.0, 0.2]))
    g.add(Normal(y, x[0] + bias, cov=0.5), Normal(bias, 0.0, cov=1.0))
    post, right = (fg.infer(g, {"y": READINGS}, how, compiled=False) for how in (smoother(1), None))
    xr.testing.assert_allclose(post.to_dataset(), right.to_dataset())
    assert_allclose(post.joint(x, x.prev).cov, right.joint(x, x.prev).cov, atol=1e-12)
    draws = post.sample(4000, seed=0)
    assert_allclose(draws["x"].std("sample"), right["x"].std, rtol=0.05)
    assert_allclose(draws["y"].mean("sample"), right["y"].mean, atol=0.05)
    assert_allclose(np.diff(draws["x"][..., 0]), draws["x"][:, :-1, 1], atol=1e-7)


@pytest.mark.parametrize(("noise", "compiled"), [([0.05, 1.0], True), ([0.0, 1.0], False)])
def test_a_switching_chain_converges_on_enumeration(noise, compiled):
    g = fg.Graph()
    x, y, s = (
        g.real("x", 1, over="time"),
        g.real("y", 1, over="time"),
        g.discrete("s", 2, over="time"),
    )
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select([[0.8, 0.2], [0.3, 0.7]], s.prev)),
    )
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(y, x, cov=0.2))
    g.add(Normal(x, 0.9 * x.prev + fg.select([0.0, 0.5], s), cov=fg.select(noise, s)))
    post = fg.infer(g, {"y": READINGS}, smoother(20_000), compiled=compiled)
    right = fg.infer(g, {"y": READINGS}, schedules.Exact(), compiled=False)
    assert_allclose(post["s"].probs, right["s"].probs, atol=0.015)
    assert_allclose(post["x"].mean, right["x"].mean, atol=0.015)
    assert_allclose(post["x"].var, right["x"].var, rtol=0.04)


def bend(x, gain):
    return 0.5 * x + gain * np.sin(x)


def on_a_grid(moves, reading):
    """Return the smoothed weights (time, grid) and the log evidence, from a standard start."""
    seen = np.where(np.isnan(READINGS)[:, None], 1.0, reading(READINGS[:, None]))
    forward, backward = [stats.norm.pdf(GRID) * seen[0]], [np.ones(len(GRID))]
    for now, later in zip(seen[1:], seen[:0:-1], strict=True):
        forward.append(forward[-1] @ moves * now)
        backward.insert(0, moves @ (later * backward[0]))
    weights = np.array(forward) * backward
    evidence = np.log(forward[-1].sum()) + len(seen) * np.log(GRID[1] - GRID[0])
    return weights / weights.sum(1, keepdims=True), evidence


def curved(gain=1.5):
    moves = stats.norm.pdf(GRID, bend(GRID, gain)[:, None], 0.7)
    return on_a_grid(moves, lambda y: stats.norm.pdf(y, (GRID - 0.3) ** 2 / 2, 0.5))


def test_a_nonlinear_model_with_two_humps_converges_on_a_fine_grid_and_is_fitted():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(
        Normal(x.first, 0.0, cov=1.0),
        Nonlinear(x, bend, x.prev, fg.Parameter("gain", 1.5), cov=0.49),
    )
    g.add(Nonlinear(y, lambda x: (x - 0.3) ** 2 / 2, x, cov=0.25))
    post, (weights, evidence) = fg.infer(g, {"y": READINGS}, smoother(60_000)), curved()
    assert_allclose(post["x"].mean[:, 0], weights @ GRID, atol=0.07)  # three standard errors
    assert_allclose(post["x"].var[:, 0], weights @ GRID**2 - (weights @ GRID) ** 2, rtol=0.08)
    assert_allclose(post.log_evidence, evidence, atol=0.05)
    fit = fg.fit(g, {"y": READINGS}, schedule=smoother(1000))
    best = optimize.minimize_scalar(lambda gain: -curved(gain)[1], bounds=(0, 2))
    assert curved(float(fit["gain"]))[1] > -best.fun - 0.02 > evidence + 0.2


def test_heavy_tailed_steps_in_a_batch():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0.0, cov=1.0), StudentT(x, x.prev, 0.4, 3), Normal(y, x, cov=0.5))
    data = {"y": xr.DataArray([READINGS, -READINGS], dims=("run", "time"))}
    post = fg.infer(g, data, smoother(10_000), compiled=False)
    moves = stats.t.pdf(GRID, 3, GRID[:, None], 0.4)
    mean = on_a_grid(moves, lambda y: stats.norm.pdf(y, GRID, np.sqrt(0.5)))[0] @ GRID
    assert_allclose(post["x"].mean[..., 0], [mean, -mean], atol=0.04)


def test_paths_do_not_collapse_onto_a_few_ancestors():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, 0.5 * x.prev, cov=1.0), StudentT(y, x, 0.5, 4))
    data = {"y": np.random.default_rng(0).normal(size=30)}
    draws = fg.infer(g, data, smoother(200), compiled=False).sample(200, seed=0)["x"]
    assert len(np.unique(draws[:, 0].round(8))) > 50  # tracing ancestors leaves a few
