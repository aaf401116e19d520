"""Prior and posterior draws of Bayesian graphs, against the textbook distributions."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import factorgraph as fg
from factorgraph.nodes import (
    Categorical,
    Dirichlet,
    Gamma,
    Normal,
    NormalGamma,
    NormalPrecision,
    NormalWishart,
    Regression,
)

N = 1000


def follows(draws, distribution):
    return stats.kstest(np.ravel(draws), distribution.cdf).pvalue > 1e-3


def test_a_regression_draws_its_prior_its_posterior_and_replicated_data():
    g = fg.Graph()
    x, y, line = g.input("x", 1, over="case"), g.real("y", over="case"), g.random("line")
    g.add(NormalGamma(line, 1.0, 0.5, 3.0, 2.0), Regression(y, line, on=[x]))
    xs, ys = np.array([1.0, 2, 3]), np.array([2.1, 3.7, 6.4])
    prior = fg.sample(g, {"x": xs}, N, seed=0)
    assert follows(1 / prior["line_noise_cov"], stats.gamma(3, scale=1 / 2))
    assert follows(prior["y"][:, 1], stats.t(6, 2, np.sqrt(2 / 3 * (1 + 4 / 0.5))))
    assert np.corrcoef(prior["line"].values.ravel(), prior["y"][:, 2, 0])[0, 1] > 0.9

    precision = 0.5 + xs @ xs
    slope = (0.5 + xs @ ys) / precision
    rate = 2 + (ys @ ys + 0.5 - precision * slope**2) / 2
    post = fg.infer(g, {"x": xs, "y": ys})
    draws = post.sample(N, seed=0)
    assert set(draws) == {"line", "line_noise_cov"}
    assert follows(draws["line"], stats.t(9, slope, np.sqrt(rate / 4.5 / precision)))
    again = post.predict({"x": [4.0]}).sample(N, seed=1)["y"]
    assert follows(again, stats.t(9, 4 * slope, np.sqrt(rate / 4.5 * (1 + 16 / precision))))
    assert fg.sample(g, {"x": xs, "y": ys}, N, seed=0)["line"].equals(draws["line"])


def test_a_mixture_draws_each_point_from_the_component_that_was_drawn():
    g, scatter = fg.Graph(), np.array([[2.0, 1], [1, 3]])
    z, y = g.discrete("z", 2, over="point"), g.real("y", 2, over="point")
    weights, cluster = g.random("weights"), g.random("cluster", over="component")
    g.add(Dirichlet(weights, [0.5, 2]), NormalWishart(cluster, 0.0, 0.01, 5, scatter))
    g.add(Categorical(z, weights), Regression(y, fg.select(cluster, z)))
    draws = fg.sample(g, n=N, sizes={"point": 2}, seed=0)
    assert follows(draws["weights"][:, 0], stats.beta(0.5, 2))
    assert abs(draws["z"].mean() - 0.8) < 0.04
    assert follows(draws["cluster_noise_cov"][..., 1, 1], stats.invgamma(2, scale=1.5))
    own = np.arange(N), draws["z"].values[:, 0]
    miss = draws["y"].values[:, 0] - draws["cluster"].values[own]
    squares = np.vecdot(
        miss, np.linalg.solve(draws["cluster_noise_cov"].values[own], miss[..., None])[..., 0]
    )
    assert follows(squares, stats.chi2(2))
    assert fg.sample(g, sizes={"point": 2}, seed=0)["weights"].dims == ("z",)


def test_hidden_states_are_drawn_given_each_draw_of_the_noise_in_a_batch():
    g = fg.Graph()
    x, y, tau = g.real("x", over="time"), g.real("y", over="time"), g.random("tau")
    g.add(Normal(x, 0.0, cov=1.0), Gamma(tau, 2, 2), NormalPrecision(y, x, tau))
    data = xr.DataArray([[0.5, np.nan], [6.0, -5]], dims=("run", "time"))
    post = fg.infer(g, {"y": data})
    draws = post.sample(N, seed=0)
    precision = draws["tau"].values.reshape(N, 2)
    assert np.allclose(precision.mean(0), post["tau"].values.ravel(), rtol=0.08)
    mean = precision * data.values[:, 0] / (1 + precision)
    assert follows((draws["x"].values[..., 0, 0] - mean) * np.sqrt(1 + precision), stats.norm)
    assert np.allclose(draws["y"][:, 1, 0], 6) and draws["y"][:, 0, 1].std() > 1
    assert post.forecast(3).sample(5, seed=0)["y"].shape == (5, 2, 3, 1)


@pytest.mark.parametrize("rate", [1.0, [1.0, 2.0]])
def test_partial_readings_give_draws_with_the_posteriors_means(rate):
    g = fg.Graph()
    y, centre = g.real("y", 2, over="case"), g.random("centre")
    g.add(NormalGamma(centre, 0.0, 1.0, 3.0, rate), Regression(y, centre))
    post = fg.infer(g, {"y": [[1, np.nan], [2, np.nan], [3, 5]]})
    draws = post.sample(N, seed=0)
    assert np.allclose(draws["centre"].mean("sample"), [1.5, 2.5], atol=0.12)
    precision = 1 / np.diagonal(draws["centre_noise_cov"].values, 0, -2, -1)
    assert np.allclose(precision.mean(0), 1 / np.diag(post["centre"].noise_cov), rtol=0.06)
