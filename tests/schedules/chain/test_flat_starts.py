"""Flat starts with gaps, against generalised least squares on the first state."""

import least_squares
import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import random_data, random_model
from scipy.stats import multivariate_normal

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import Gamma, Normal, NormalPrecision

seeds = st.integers(0, 2**32 - 1)


def seasonal(rng):
    order = int(rng.integers(2, 4))
    A, C = least_squares.seasonal(int(rng.integers(10, 18)), order)
    return A, C, 10 ** rng.uniform(-5, -1, len(A)) * (np.arange(len(A)) <= order)


def harmonic(rng):
    A, C = least_squares.harmonic(rng.choice([7, 12, 24]), int(rng.integers(1, 4)))
    return A, C, 10 ** rng.uniform(-5, -1, len(A))


def integrated(rng):
    seasonal_difference = np.r_[1, np.zeros(rng.integers(6, 12)), -1]
    A, C = least_squares.companion([1, -1], seasonal_difference, [1, rng.uniform(0.5, 0.9)])
    return (A, A.T)[rng.integers(2)], C, 0.1 * C[0]


def gappy_series(rng, A, C, q, length):
    x, y = rng.normal(size=len(A)), np.empty((length, 1))
    for t in range(length):
        y[t], x = C @ x + 0.3 * rng.normal(), A @ x + np.sqrt(q) * rng.normal(size=len(A))
    y[rng.choice(len(A) + 2, rng.integers(2, 5), replace=False)] = np.nan
    return y


def holds(post, right, tolerance=1e-6):
    mean, var, evidence = right
    assert post.log_evidence == pytest.approx(evidence, abs=tolerance)
    assert_allclose((post["x"].values - mean) / np.sqrt(var), 0, atol=tolerance)
    assert_allclose(post["x"].var, var, rtol=tolerance)


@pytest.mark.parametrize("kind", [seasonal, harmonic, integrated])
@settings(max_examples=5)
@given(seeds)
def test_early_gaps_leave_the_answer_exact(kind, seed):
    rng = np.random.default_rng(seed)
    A, C, q = kind(rng)
    system, y = (A, np.diag(q), C, 0.09 * np.eye(1)), gappy_series(rng, A, C, q, 3 * len(A) + 10)
    assume(right := least_squares.solved(*system, y))
    g = models.linear_gaussian(*system)
    holds(fg.infer(g, {"y": y}, compiled=False), right)
    filtered = fg.infer(g, {"y": y}, schedules.Filter(), compiled=False)
    assert filtered.log_evidence == pytest.approx(right[2], abs=1e-6)


def test_a_long_season_is_exact_too():
    rng = np.random.default_rng(2)
    A, C = least_squares.seasonal(24)
    q = np.r_[0.05, 1e-6, 1e-4, np.zeros(len(A) - 3)]
    system, y = (A, np.diag(q), C, 0.09 * np.eye(1)), gappy_series(rng, A, C, q, 52)
    post = fg.infer(models.linear_gaussian(*system), {"y": y}, compiled=False)
    holds(post, least_squares.solved(*system, y), 1e-8)


def test_a_compiled_batch_and_a_stream_agree_with_least_squares():
    rng = np.random.default_rng(1)
    A, C = least_squares.seasonal(6)
    q = np.r_[0.05, 1e-4, 1e-3, np.zeros(4)]
    system = A, np.diag(q), C, 0.09 * np.eye(1)
    g, series = models.linear_gaussian(*system), [gappy_series(rng, A, C, q, 36) for _ in range(12)]
    right = [least_squares.solved(*system, y) for y in series]
    post = fg.infer(g, {"y": xr.DataArray(series, dims=("run", "time", "y"))}, compiled=True)
    assert_allclose(post.log_evidence, [each[2] for each in right], atol=1e-7)
    assert_allclose(post["x"].mean, [each[0] for each in right], atol=1e-7)
    live = fg.stream(g, compiled=False)
    for reading in series[0]:
        last = live.update({"y": reading})
    assert last.log_evidence == pytest.approx(right[0][2], abs=1e-7)


def test_slow_sines_go_to_a_tree_and_a_filter_refuses_them():
    rng = np.random.default_rng(0)
    A, C = least_squares.harmonic(150, 6)
    q = np.full(len(A), 1e-5)
    system, y = (A, np.diag(q), C, 0.09 * np.eye(1)), gappy_series(rng, A, C, q, 170)
    g = models.linear_gaussian(*system)
    holds(fg.infer(g, {"y": y}, compiled=False), least_squares.solved(*system, y))
    with pytest.raises(fg.ImproperError, match="Give the first step a prior"):
        fg.infer(g, {"y": y}, schedules.Filter(), compiled=False)


@settings(max_examples=4)
@given(seeds, st.integers(1, 3))
def test_gaps_that_no_factor_reads_count_for_nothing(seed, lag):
    """Readings before the longest lag, a spare component and the last input are never read."""
    rng, length = np.random.default_rng(seed), 7
    g = fg.Graph()
    f, u = g.real("f", 1, over="time"), g.real("u", 1, over="time")
    y = g.real("y", ["read", "spare"], over="time")
    g.add(Normal(f, 0, cov=1.0), Normal(y["read"], f + 0.5 * f.lag(lag) + u.prev, cov=2.0))
    data = {"y": rng.normal(size=(length, 2)), "u": rng.normal(size=length)}
    data["y"][:lag, 0] = data["y"][rng.random(length) < 0.5, 1] = np.nan
    n = length - lag
    cov = 3.25 * np.eye(n) + 0.5 * (np.eye(n, k=lag) + np.eye(n, k=-lag))
    right = multivariate_normal(data["u"][lag - 1 : -1], cov).logpdf(data["y"][lag:, 0])
    data["u"][-1] = np.nan
    live = fg.stream(g, compiled=False)
    for t in range(length):
        last = live.update({name: values[t] for name, values in data.items()})
    assert last.log_evidence == pytest.approx(right)
    for schedule in (schedules.Filter(), schedules.ForwardBackward(), schedules.JunctionTree()):
        assert fg.infer(g, data, schedule, compiled=False).log_evidence == pytest.approx(right)
        with pytest.raises(fg.ImproperError):  # this gap is read, and nothing else pins it down
            gaps = {"y": np.full((length, 2), np.nan), "u": np.full(length, np.nan)}
            _ = fg.infer(g, gaps, schedule, compiled=False).log_evidence


@settings(max_examples=25)
@given(seeds, st.integers(2, 5), st.booleans())
def test_a_chain_and_a_tree_agree_on_what_is_flat(seed, length, singular):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 2, singular=singular, flat=True)
    model.factors[-1].parents[0] = ("x", 1, model.factors[-1].parents[0][2])  # y.first is unread
    data = random_data(rng, model, length)
    data["y"][rng.random(length) < 0.4] = np.nan
    chain, tree = (
        fg.infer(model.template(), data, each, compiled=False)
        for each in (schedules.ForwardBackward(), schedules.JunctionTree())
    )
    for name in model.reals:
        assert_allclose(chain[name].mean_where_proper, tree[name].mean_where_proper, 1e-6, 1e-7)


@pytest.mark.parametrize("compiled", [False, True])
def test_particles_pass_over_an_unread_gap_and_no_other(compiled):
    def graph(earlier):
        g = fg.Graph()
        x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
        g.add(Normal(x, 0, cov=1.0), Normal(y, x + g[earlier].prev, cov=1.0))
        return g

    y, how = [np.nan, 1, 0.5, -0.3], schedules.Particles(50, seed=0)
    right = multivariate_normal(cov=3 * np.eye(3) + np.eye(3, k=1) + np.eye(3, k=-1)).logpdf(y[1:])
    post = fg.infer(graph("x"), {"y": y}, how, compiled=compiled)
    live = fg.stream(graph("x"), schedule=how, compiled=compiled)
    first, *_, last = (live.update({"y": each}) for each in y)
    assert [post.log_evidence, last.log_evidence] == pytest.approx([right, right])
    for result in post, first:
        with pytest.raises(fg.DataError, match="a gap that no factor describes"):
            result["y"]
    with pytest.raises(fg.DataError, match="a gap in the data"):
        _ = fg.infer(graph("y"), {"y": y}, how, compiled=compiled).log_evidence


def test_an_unread_gap_leaves_the_free_energy_as_it_is():
    g = fg.Graph()
    x, y, tau = g.real("x", 1, over="time"), g.real("y", 1, over="time"), g.random("tau")
    g.add(Gamma(tau, 2.0, 2.0), Normal(x, 0, cov=1.0), NormalPrecision(y, x + x.prev, tau))
    read, unread = (fg.infer(g, {"y": [first, 1, 0.5, -0.3]}) for first in (7.0, np.nan))
    assert unread.log_evidence == pytest.approx(read.log_evidence, abs=1e-5)
