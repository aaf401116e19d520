"""The default smoother and draws of approximate chains, against the filter and the exact sum."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.engine.linalg import positive_part
from factorgraph.nodes import Categorical, Nonlinear, Normal, Probit

seeds = st.integers(0, 2**32 - 1)
TREND = [[1.0, 1.0], [0.0, 1.0]]
STICKY = [[0.9, 0.1], [0.1, 0.9]]


def cluttered():
    """A point that circles one way or the other, read by a sensor that is sometimes wild."""
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 1, over="time")
    way, wild = g.discrete("way", 2, over="time"), g.discrete("wild", 2, over="time")
    return g.add(
        Categorical(way.first, [0.5, 0.5]),
        Categorical(way, fg.select(STICKY, way.prev)),
        Categorical(wild, [0.85, 0.15]),
        Normal(x.first, 0, cov=100.0),
        Normal(x, fg.select(fg.Parameter("A", np.ones((2, 2, 2))), way) @ x.prev, cov=[1e-4, 1e-2]),
        Normal(y, x[0], cov=fg.select(fg.Parameter("R", [1.0, 1.0]), wild)),
    )


CLUTTERED = cluttered()


@settings(max_examples=3)
@given(seeds, st.floats(0.1, 0.5), st.floats(2, 6))
def test_among_outliers_the_smoother_beats_the_filter(seed, turn, digits):
    cos, sin = np.cos(turn), np.sin(turn)
    values = {"A": [[[cos, sin], [-sin, cos]], [[cos, -sin], [sin, cos]]], "R": [1, 10**digits]}
    drawn = fg.sample(CLUTTERED, n=100, sizes={"time": 50}, parameters=values, seed=seed)
    filtered, smoothed = (
        fg.infer(CLUTTERED, {"y": drawn["y"]}, each, parameters=values)["x"].mean - drawn["x"]
        for each in (schedules.Filter(), None)
    )
    assert np.square(smoothed[..., 0]).mean() < 0.5 * np.square(filtered[..., 0]).mean()


DRAWN = models.switching(
    [0.5, 0.5], STICKY, TREND, np.multiply.outer([1e-4, 2.0], np.diag([0, 1])), [[1, 0]], 1, cov=1
)


@settings(max_examples=2)
@given(seeds)
def test_draws_of_modes_follow_the_posterior(seed):
    rng = np.random.default_rng(seed)
    y = 0.5 * rng.normal(size=12) + 2 * np.maximum(np.arange(12) - rng.integers(3, 8), 0)
    truth = fg.infer(DRAWN, {"y": y}, schedules.JunctionTree())
    draws = fg.infer(DRAWN, {"y": y}).sample(3000, seed=rng)
    assert_allclose(draws["s"].mean("sample"), truth["s"].probs[:, 1], atol=0.04)
    assert_allclose((draws["x"].mean("sample") - truth["x"].mean) / truth["x"].std, 0, atol=0.1)


@settings(max_examples=2)
@given(seeds, st.booleans())
def test_draws_through_nonlinear_factors_have_the_smoother_s_moments(seed, voted):
    g = fg.Graph()
    x, v = g.real("x", 1, over="time"), g.real("v", 1, over="time")
    g.add(
        Normal(x.first, 1.0, cov=0.3),
        Nonlinear(x, lambda x: x + 0.3 * np.sin(2 * x), x.prev, cov=0.05),
    )
    g.add(Normal(v, 2 * x, cov=0.1))
    if voted:
        g.add(Probit(g.discrete("y", 2, over="time"), 3 * v - 6))
    else:
        g.add(Nonlinear(g.real("y", 1, over="time"), np.square, x, cov=0.1))
    post = fg.infer(g, {"y": fg.sample(g, sizes={"time": 6}, seed=seed)["y"]})
    for name, draws in post.sample(4000, seed=seed).items():
        assert_allclose((draws.mean("sample") - post[name].mean) / post[name].std, 0, atol=0.07)
        assert_allclose(draws.std("sample"), post[name].std, rtol=0.05)


@settings(max_examples=3)
@given(seeds)
def test_the_search_finds_a_turn_that_only_later_readings_show(seed):
    rng = np.random.default_rng(seed)
    y = 0.5 * rng.normal(size=15) + np.maximum(np.arange(15) - rng.integers(3, 8), 0)
    best = fg.most_probable(DRAWN, {"y": y}, schedules.Exact(), compiled=False)
    found = fg.most_probable(DRAWN, {"y": y}, compiled=False)
    assert_allclose(found.log_weight, best.log_weight)


@settings(max_examples=20)
@given(seeds, st.integers(1, 8))
def test_the_positive_part_drops_the_negative_eigenvalues(seed, n):
    rng = np.random.default_rng(seed)
    U, values = np.linalg.qr(rng.normal(size=(n, n)))[0], 10 ** rng.uniform(-4, 0, n)
    values *= rng.choice([-1, 0, 1], n)
    right = U * np.maximum(values, 0) @ U.T
    assert_allclose(positive_part(U * values @ U.T), right, atol=1e-12)


def test_a_mode_that_cannot_occur_sends_no_function_out_of_its_domain():
    g = fg.Graph()
    x, y, s = (
        g.real("x", 1, over="time"),
        g.real("y", 1, over="time"),
        g.discrete("s", 2, over="time"),
    )
    g.add(Categorical(s, [1, 0]), Normal(x.first, 5.0, cov=0.01), Nonlinear(y, np.log, x, cov=1.0))
    g.add(Normal(x, x.prev, cov=fg.select([0.01, 0.02], s)))
    for collapse in ("imm", "gpb2"):
        post = fg.infer(g, {"y": np.log([5.0] * 4)}, schedules.Filter(collapse), compiled=False)
        assert_allclose(post["x"].mean, 5, atol=0.01)
