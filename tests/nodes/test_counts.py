"""Poisson, Binomial and StudentT, against fine grids, SciPy and other libraries."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Binomial, Categorical, Normal, Poisson, StudentT

#: For each node: how to make it, its log likelihood, and where that peaks.
KINDS = {
    "poisson": (
        Poisson,
        lambda y, x: y * x - np.exp(np.minimum(x, 600)) - special.gammaln(y + 1),
        lambda y: np.log(y + 0.5),
    ),
    "binomial": (
        lambda y, x: Binomial(y, x, 1e6),
        lambda y, x: (
            stats.binom.logpmf(y, 1e6, 0.5)
            + 1e6 * np.log(2)
            + y * special.log_expit(x)
            + (1e6 - y) * special.log_expit(-x)
        ),
        lambda y: special.logit((y + 0.5) / (1e6 + 1)),
    ),
    "student": (
        lambda y, x: StudentT(y, x, 0.5, 3),
        lambda y, x: stats.t.logpdf(y, 3, x, 0.5),
        lambda y: y,
    ),
}


def level(node, prior=1.0, size=1, noise=0.1):
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.real("y", size, over="time")
    g.add(Normal(x, x.prev, cov=noise), node(y, x))
    return g if prior is None else g.add(Normal(x.first, 0.0, cov=prior))


def on_a_grid(xs, prior, step, logs):
    """Return the smoothed means and deviations of a random walk, and the log evidence."""
    gap, likelihoods = xs[1] - xs[0], np.exp(np.nan_to_num(logs, neginf=-np.inf))
    kernel, forward, evidence = step(xs - xs[:, None]) * gap, [], 0.0
    for each in likelihoods:
        belief = (forward[-1] @ kernel if forward else prior * gap) * each
        evidence += np.log(belief.sum())
        forward.append(belief / belief.sum())
    later = np.ones(len(xs))
    for t in reversed(range(len(logs))):
        forward[t] = forward[t] * later / (forward[t] @ later)
        later = kernel @ (later * likelihoods[t])
    mean = np.array(forward) @ xs
    return mean, np.sqrt(np.array(forward) @ xs**2 - mean**2), evidence


def assert_near(post, expected, within, nats=None):
    mean, std, evidence = expected
    assert (abs(post["x"].values[:, 0] - mean) < within * std).all()
    assert (abs(post["x"].std.values[:, 0] / std - 1) < within).all()
    assert abs(post.log_evidence - evidence) < (nats or within)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from([0, 1, 7, 400, 1e6]),
    st.floats(-30, 30),
    st.floats(-2, 5),
)
@example("poisson", 0, 1000.0, 2.0)
def test_one_reading_gives_the_moments_of_a_fine_grid(kind, y, mean, log_std):
    (node, log_likelihood, peak), std = KINDS[kind], 10**log_std
    g = level(node, None)
    post = fg.infer(g.add(Normal(g["x"].first, mean, cov=std**2)), {"y": [y]}, compiled=False)
    found, width = post["x"].values.item(), post["x"].std.item()
    spread = np.sinh(np.linspace(-16, 16, 8001))
    edges = np.unique([mean + std * spread, peak(y) + 1e-3 * spread, found + width * spread])
    xs = (edges[1:] + edges[:-1]) / 2
    logs = log_likelihood(y, xs) + stats.norm.logpdf(xs, mean, std) + np.log(np.diff(edges))
    weights = special.softmax(logs)
    centre = weights @ xs
    expected = centre, np.sqrt(weights @ (xs - centre) ** 2), special.logsumexp(logs)
    assert_near(post, expected, 1e-3)


@pytest.mark.parametrize("y", [1, 5, 1e6])
def test_a_flat_log_rate_gets_the_log_gamma_posterior(y):
    post = fg.infer(level(Poisson, None), {"y": [y]})
    assert_near(post, (special.psi(y), np.sqrt(special.polygamma(1, y)), -np.log(y)), 1e-4)


@pytest.mark.parametrize("prior", [1.0, 100.0, None])
@pytest.mark.parametrize("y", [[3, 5, 2, np.nan, 0, 4, 7, 1], [0, 0, 0, 0, 3, 1, 0, 2]])
def test_a_series_of_counts_agrees_with_a_grid(prior, y):
    xs, y = np.linspace(-12, 6, 300), np.array(y)
    first = stats.norm.pdf(xs, 0, prior**0.5) if prior else np.ones(len(xs))
    expected = on_a_grid(
        xs, first, stats.norm(0, 0.1**0.5).pdf, KINDS["poisson"][1](y[:, None], xs)
    )
    g = level(Poisson, prior)
    assert_near(fg.infer(g, {"y": y}, compiled=False), expected, 0.04, 0.03)
    if prior is None:
        how = schedules.ExpectationPropagation(damping=0.2, tol=1e-4)
        assert_near(fg.infer(g, {"y": y}, how, compiled=False), expected, 0.03)


def test_a_wild_outlier_is_ignored():
    xs, y = np.linspace(-5, 6, 300), np.array([0.1, 0.3, 1e6, 0.2, -0.4, 0.6, 0.5, np.nan, 1])
    logs, step = KINDS["student"][1](y[:, None], xs), stats.norm(0, 0.1**0.5).pdf
    post = fg.infer(level(KINDS["student"][0], 1.0), {"y": y})
    assert_near(post, on_a_grid(xs, stats.norm.pdf(xs), step, logs), 0.01, 0.1)


def test_heavy_tailed_process_noise_follows_a_jump():
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.real("y", over="time")
    g.add(StudentT(x, x.prev, 0.1, 3), Normal(y, x, cov=0.09))
    xs, data = np.linspace(-3, 11, 500), np.array([0.1, 0.3, 0, 0.2, 8, 8.3, 7.9, np.nan, 8])
    logs = stats.norm.logpdf(data[:, None], xs, 0.3)
    expected = on_a_grid(xs, np.ones(len(xs)), stats.t(3, 0, 0.1).pdf, logs)
    assert_near(fg.infer(g, {"y": data}), expected, 0.05, 0.1)


def test_many_outputs_give_the_posterior_of_a_grid_in_any_order_and_layout():
    rng = np.random.default_rng(0)
    C = rng.normal(0, 0.5, (40, 2))
    y = rng.poisson(np.exp(C @ [1.0, -0.5])).astype(float)
    y[::7] = np.nan
    points = np.stack(np.meshgrid(*[np.linspace(-3, 3, 121)] * 2), -1).reshape(-1, 2)
    logs = np.nansum(stats.poisson.logpmf(y, np.exp(points @ C.T)), 1)
    weights = special.softmax(logs)
    for order, plate in ((np.arange(40), False), (np.argsort(y), True)):
        g = fg.Graph()
        x = g.real("x", 2, over="time")
        if plate:
            rows = fg.array(xr.DataArray(C[order], dims=("cell", "x")))
            g.add(Poisson(g.real("y", over=("time", "cell")), rows @ x))
        else:
            g.add(Poisson(g.real("y", 40, over="time"), C @ x))
        post = fg.infer(g, {"y": y[None, order]}, compiled=False)
        assert np.allclose(post["x"].values, weights @ points, atol=2e-3)
        assert np.allclose(post["x"].cov, np.cov(points.T, aweights=weights, bias=True), atol=1e-3)
        assert np.isclose(post.log_evidence, special.logsumexp(logs) + 2 * np.log(0.05), atol=0.02)


def test_a_regression_with_flat_priors_is_near_the_maximum_likelihood():
    glm = pytest.importorskip("statsmodels.genmod.generalized_linear_model")
    rng = np.random.default_rng(1)
    X = np.c_[np.ones(60), rng.normal(size=60)]
    counts = rng.binomial(30, special.expit(X @ [0.5, 1.0]))
    peer = glm.GLM(np.c_[counts, 30 - counts], X, glm.families.Binomial()).fit()
    g = fg.Graph()
    rows = fg.array(xr.DataArray(X, dims=("case", "b")))
    g.add(Binomial(g.real("y", over="case"), rows @ g.real("b", 2), trials=30))
    how = schedules.ExpectationPropagation(damping=0.0, tol=1e-4)
    post = fg.infer(g, {"y": counts}, how, compiled=False)
    assert np.allclose(post["b"].values, peer.params, atol=0.1 * peer.bse.min())
    assert np.allclose(post["b"].std, peer.bse, rtol=0.01)


def test_modes_gaps_batches_streams_and_executors_agree():
    g = fg.Graph()
    s, x = g.discrete("s", 2, over="time"), g.real("x", over="time")
    g.add(Categorical(s, [0.7, 0.3]), Normal(x.first, 0, cov=4.0), Normal(x, x.prev, cov=0.1))
    g.add(
        Poisson(g.real("y", 2, over="time"), np.ones((2, 1)) @ x + fg.select([[0.0, 1], [2, 0]], s))
    )
    y = np.array([[[1, 3], [9, np.nan], [np.nan] * 2, [0, 2]], [[0, 0], [1, 1], [2, 30], [4, 4]]])
    batch = {"y": xr.DataArray(y, dims=("run", "time", "y"))}
    whole = fg.infer(g, batch, schedules.Filter(), compiled=True)
    live = fg.stream(g, compiled=False)
    last = [live.update({"y": row}) for row in y[0]][-1]
    assert np.allclose(last["x"].values, whole["x"].values[0, -1])
    assert np.isclose(last.log_evidence, whole.log_evidence[0])
    ahead = fg.infer(g, {"y": y[0]}).forecast(2)["y"]
    assert np.allclose(live.predict(2)["y"].mean, ahead.mean, rtol=0.02)


def test_a_smoother_of_a_batch_can_be_stepped_and_compiled():
    g, y = (
        level(Poisson, None),
        xr.DataArray([[0, 0, 3, np.nan], [1e6, 1e6, 0, 0]], dims=("run", "time")),
    )
    whole = fg.infer(g, {"y": y}, compiled=True)
    run = fg.start(g, {"y": y[0].values}, compiled=False)
    run.until(time=2)
    so_far = fg.infer(g, {"y": y[0].values}, schedules.Filter())["x"].values[1]
    assert np.allclose(run.belief("x", time=1).mean, so_far)
    assert np.allclose(run.finish()["x"].values, whole["x"].values[0])


def test_forecasts_and_gaps_have_the_moments_of_a_lognormal_rate_and_draw_whole_numbers():
    post = fg.infer(level(Poisson), {"y": [3, np.nan, 5]})
    future = post.forecast(2)
    for beliefs, t in ((post, 1), (future, 1)):
        m, v = beliefs["x"].values[t, 0], beliefs["x"].var.values[t, 0]
        rate = stats.lognorm(np.sqrt(v), scale=np.exp(m))
        assert np.isclose(beliefs["y"].values[t, 0], rate.mean())
        assert np.isclose(beliefs["y"].var[t, 0], rate.mean() + rate.var())
        draws = beliefs.sample(2000, seed=0)["y"].values[:, t, 0]
        assert (draws % 1 == 0).all() and np.isclose(draws.mean(), rate.mean(), rtol=0.06)
    assert (post["y"].values[::2, 0] == [3, 5]).all() and not post["y"].var[::2].any()


def test_a_binomial_forecast_has_the_moments_of_a_grid():
    future = fg.infer(level(lambda y, x: Binomial(y, x, 20), noise=9.0), {"y": [15]}).forecast(1)
    z = np.linspace(-8, 8, 2001)
    p = special.expit(future["x"].values.item() + future["x"].std.item() * z)
    weights = special.softmax(-z * z / 2)
    assert np.isclose(future["y"].values.item(), 20 * weights @ p)
    assert np.isclose(
        future["y"].var.item(), weights @ (20 * p + 380 * p * p) - (20 * weights @ p) ** 2
    )


@pytest.mark.parametrize(
    ("make", "peer"),
    [
        *[
            (lambda y, r=r: Poisson(y, np.log(r)), stats.poisson(r))
            for r in (0.01, 6, 49, 399, 401, 1e6)
        ],
        (lambda y: Binomial(y, 1.0), stats.binom(1, special.expit(1))),
        (lambda y: Binomial(y, 3.0, 50), stats.binom(50, special.expit(3))),
        (lambda y: Binomial(y, -1.0, 1e5), stats.binom(10**5, special.expit(-1))),
    ],
)
def test_draws_of_counts_are_the_quantiles_of_their_noise(make, peer):
    node = make(fg.Graph().real("y")).resolved()
    z = np.linspace(-5, 5, 301)[:, None] + 1e-3
    parents = {
        k: x.terms[0].source.values.array.reshape(1) for k, x in node.ports.items() if k != "out"
    }
    with np.errstate(all="ignore"):
        assert (node.draw(z, **parents) == peer.ppf(stats.norm.cdf(z))).all()


@pytest.mark.parametrize("dof", [0.7, 4.0])
def test_draws_of_heavy_tailed_noise_follow_it(dof):
    g = fg.Graph()
    draws = fg.sample(
        g.add(StudentT(g.real("y", over="case"), 2, 3, dof)),
        sizes={"case": 3000},
        seed=0,
        compiled=True,
    )
    assert stats.kstest(draws["y"].values[:, 0], stats.t(dof, 2, 3).cdf).pvalue > 0.01


@pytest.mark.parametrize("wrong", [-1, 2.5])
def test_what_is_no_count_is_refused_by_position(wrong):
    g, days = level(Poisson, size=["a", "b"]), pd.date_range("2020-01-01", periods=3)
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0, 1, wrong]}, days)
    with pytest.raises(fg.DataError, match=rf"{wrong} at index 2 \(2020-01-03.*component 'b'"):
        fg.infer(g, {"y": frame})
    live = fg.stream(level(Poisson), compiled=True)
    before = [live.update({"y": 1.0}) for _ in range(4)][-1]
    with pytest.raises(fg.DataError, match=r"time 4.*whole numbers"):
        live.update({"y": wrong})
    assert live.beliefs is before


def test_more_successes_than_trials_are_refused_by_position():
    g = fg.Graph()
    x, n = g.real("x"), g.input("n", 1, over="time")
    g.add(Normal(x, 0, cov=1.0), Binomial(g.real("y", over="time"), x, n))
    with pytest.raises(fg.DataError, match=r"hold 4 at index 1, .* 3 trials"):
        fg.infer(g, {"y": [0, 4], "n": [0, 3]})
    with pytest.raises(fg.DataError, match="time 0"):
        fg.stream(g).update({"y": 4, "n": 3})
    with pytest.raises(fg.GraphError, match="whole numbers"):
        g.add(Binomial(g.real("z"), x, 2.5))


def test_a_poisson_hidden_markov_model_equals_hmmlearns():
    hmm = pytest.importorskip("hmmlearn.hmm")
    rates, P = np.array([[1.0, 8], [5, 2]]), np.array([[0.9, 0.1], [0.2, 0.8]])
    peer = hmm.PoissonHMM(2, n_iter=500, tol=1e-10, params="tl", init_params="", random_state=0)
    peer.startprob_, peer.transmat_, peer.lambdas_ = np.full(2, 0.5), P, rates
    y = peer.sample(200)[0]
    g = fg.Graph()
    s, log_rates = g.discrete("s", 2, over="time"), fg.Parameter("log_rates", np.log(rates))
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(fg.Parameter("P", P), s.prev)))
    g.add(Poisson(g.real("y", 2, over="time"), fg.select(log_rates, s)))
    post = fg.infer(g, {"y": y})
    assert post.exact and np.isclose(post.log_evidence, peer.score(y), rtol=1e-12)
    assert np.allclose(post["s"].probs, peer.predict_proba(y), atol=1e-12)
    fit = fg.fit(g, {"y": y})
    peer.fit(y)
    assert np.allclose(np.exp(fit["log_rates"]), peer.lambdas_, rtol=1e-4)
    assert np.isclose(fit.log_evidence, peer.score(y))


def test_heavy_tailed_noise_fits_as_scipy_does_with_gaps():
    y = 50 + [3, 0.1] * np.random.default_rng(0).standard_t(2.5, (300, 2))
    y[::9, 0] = np.nan
    g = fg.Graph()
    starts = {"mean": [0.0, 0], "scale": [1.0, 1], "dof": [5.0, 5]}
    g.add(StudentT(g.real("y", 2, over="case"), *map(fg.Parameter, starts, starts.values())))
    fit = fg.fit(g, {"y": y}, schedules.JunctionTree())
    for i, column in enumerate(y.T):
        found = [fit[name][i] for name in ("dof", "mean", "scale")]
        assert np.allclose(found, stats.t.fit(column[~np.isnan(column)], 3, loc=50), rtol=1e-3)


@pytest.mark.parametrize("kind", ["poisson", "student"])
def test_the_gradient_behind_a_hidden_state_is_that_of_quadrature(kind):
    def node(y, x):
        argument = fg.Parameter("gain", 0.8) * x + fg.Parameter("offset", 0.3)
        if kind == "poisson":
            return Poisson(y, argument)
        return StudentT(y, argument, fg.Parameter("scale", 0.5), fg.Parameter("dof", 3.0))

    def evidence(gain, offset, scale=None, dof=None):
        xs = np.linspace(-8, 8, 2001)
        peer = stats.t(dof, gain * xs + offset, scale) if dof else None
        each = peer.pdf(2) if peer else stats.poisson.pmf(2, np.exp(gain * xs + offset))
        return np.log(each @ stats.norm.pdf(xs))

    g = level(node)
    found = fg.infer(g, {"y": [2]}, compiled=False).gradient
    at = {name: float(each.value) for name, each in g.parameters.items()}
    for name, value in at.items():
        ends = [evidence(**at | {name: value + step}) for step in (1e-4, -1e-4)]
        assert np.isclose(found[name], (ends[0] - ends[1]) / 2e-4, atol=0.02)


def test_group_effects_leave_a_shared_intercept_as_unsure_as_it_is():
    g, group = fg.Graph(), np.arange(6) % 3
    effect, y = g.real("effect", over="group"), g.real("y", over="case")
    g.add(Normal(effect, 0.0, cov=1.0), Poisson(y, g.real("shared") + effect.at(group)))
    post = fg.infer(g, {"y": np.array([1e4, 2e4, 4e4])[group]}, compiled=False)
    assert np.allclose(
        [post["shared"].mean, post["shared"].var], [[np.log(2e4)], [1 / 3]], atol=1e-3
    )


@pytest.mark.parametrize("prior", [1e4, None])
def test_outliers_that_come_first_are_outvoted(prior, tmp_path):
    xs, y = np.linspace(-6, 36, 700), np.array([30, 30.2, 0.1, -0.3, 0.4, 0.2, 0, -0.2, 0.3])
    first = stats.norm.pdf(xs, 0, prior**0.5) if prior else np.ones(len(xs))
    logs, g = KINDS["student"][1](y[:, None], xs), level(KINDS["student"][0], prior)
    expected = on_a_grid(xs, first, stats.norm(0, 0.1**0.5).pdf, logs)
    assert_near(fg.infer(g, {"y": y}, compiled=False), expected, 0.06, 0.05)
    filtered = fg.infer(g, {"y": y}, schedules.Filter(), compiled=False)["x"]
    assert filtered.std[3] > 10, "two readings against two"
    assert abs(filtered.values[-1, 0] - expected[0][-1]) < 0.2 * expected[1][-1]
    live = fg.stream(g, compiled=False)
    for reading in y[:3]:
        live.update({"y": reading})
    fg.save(live, tmp_path / "live.nc")
    live = fg.load(tmp_path / "live.nc")
    assert np.allclose([live.update({"y": x})["x"].values for x in y[3:]], filtered.values[3:])


def test_a_filter_finds_a_trend_behind_a_wild_first_reading():
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", over="time")
    g.add(Normal(x, np.array([[1.0, 1], [0, 1]]) @ x.prev, cov=1e-4), StudentT(y, x[0], 0.1, 4))
    found = fg.infer(g, {"y": [1e5, *range(1, 8)]}, schedules.Filter(), compiled=False)
    assert np.allclose(found["x"].mean_where_proper[-1], [7, 1], atol=0.02)


def test_heavy_tails_on_both_sides_tell_a_jump_from_an_outlier():
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.real("y", over="time")
    g.add(StudentT(x, x.prev, 0.1, 3), StudentT(y, x, 0.3, 3))
    xs, data = np.linspace(-3, 13, 400), np.array([0, 0.2, 0, 9, 0.1, -0.1, 0, 9, 9.2, 9, 8.9, 9])
    logs = stats.t.logpdf(data[:, None], 3, xs, 0.3)
    mean, std, _ = on_a_grid(xs, np.ones(len(xs)), stats.t(3, 0, 0.1).pdf, logs)
    assert (abs(fg.infer(g, {"y": data}, compiled=False)["x"].values[:, 0] - mean) < std / 3).all()
    filtered = fg.infer(g, {"y": data}, schedules.Filter(), compiled=False)["x"].values[:, 0]
    assert abs(filtered[3]) < 0.5 and abs(filtered[9] - 9) < 0.5


def test_a_filter_follows_a_lasting_jump_when_the_exact_filter_does():
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.real("y", over="time")
    g.add(Normal(x.first, 0.0, 1.0), Normal(x, x.prev, 0.01), StudentT(y, x, 0.3, 4))
    xs = np.arange(-2, 10, 0.05)
    data = 0.3 * np.random.default_rng(0).normal(size=52) + 8 * (np.arange(52) >= 26)
    kernel, belief, exact = stats.norm(0, 0.1).pdf(xs - xs[:, None]), stats.norm.pdf(xs), []
    for reading in data:
        belief = belief * stats.t.pdf(reading, 4, xs, 0.3)
        exact.append(belief @ xs / belief.sum())
        belief = belief @ kernel / belief.sum()
    found = fg.infer(g, {"y": data}, schedules.Filter(), compiled=False)["x"].values[:, 0]
    assert exact[-1] > 7 and abs(np.argmax(found > 4) - np.argmax(np.array(exact) > 4)) <= 1


def test_sound_sensors_outvote_one_that_is_stuck():
    y = np.zeros((8, 3))
    y[0, 0], y[2:, 1] = -1e4, 50.0
    g = level(KINDS["student"][0], None, size=3)
    found = fg.infer(g, {"y": y}, schedules.Filter(), compiled=False)["x"]
    assert abs(found.values).max() < 0.1 and found.std.max() < 0.7


def test_a_robust_regression_does_not_depend_on_which_reading_is_wild():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(30), rng.normal(size=30)]
    y = X @ [1, 2] + 0.3 * rng.standard_t(3, 30)
    y[:3] = 1e6, -300, np.nan
    points = np.stack(np.meshgrid(*np.linspace([0.5, 1.5], [1.5, 2.5], 51).T), -1).reshape(-1, 2)
    logs = np.nansum(stats.t.logpdf(y, 3, points @ X.T, 0.3), 1)
    g = fg.Graph()
    post = fg.infer(g.add(StudentT(g.real("y", 30), X @ g.real("b", 2), 0.3, 3)), {"y": y})
    assert np.allclose(post["b"].values, special.softmax(logs) @ points, atol=2e-3)
    assert np.isclose(post.log_evidence, special.logsumexp(logs) + 2 * np.log(0.02), atol=0.02)


@pytest.mark.parametrize("node", [Poisson, Binomial])
def test_fifty_group_effects_agree_with_quadrature_alone_and_in_a_batch(node):
    rng, group = np.random.default_rng(0), np.arange(300) % 50
    peer = {Poisson: lambda x: stats.poisson(np.exp(x))}.get(
        node, lambda x: stats.bernoulli(special.expit(x))
    )
    y = 1.0 * peer(rng.normal(size=50)[group]).rvs((2, 300), random_state=rng)
    y[0, ::17] = np.nan
    g = fg.Graph()
    effect, shared = g.real("effect", over="group"), g.real("shared")
    g.add(Normal(effect, 0.0, cov=1.0), node(g.real("y", over="case"), shared + effect.at(group)))
    xs, levels = np.arange(-7, 7, 0.05), np.arange(-1.5, 1.5, 0.02)
    each = np.exp(np.nansum(peer(xs).logpmf(y[0, :, None]).reshape(6, 50, -1), 0))
    logs = np.log(each @ stats.norm.pdf(xs[:, None], levels) * 0.05).sum(0)
    weights, post = special.softmax(logs), fg.infer(g, {"y": y[0]})
    std = np.sqrt(weights @ (levels - weights @ levels) ** 2)
    assert post.converged and np.isclose(post["shared"].std.item(), std, rtol=0.02)
    assert abs(post["shared"].values.item() - weights @ levels) < 0.02 * std
    assert np.isclose(post.log_evidence, special.logsumexp(logs) + np.log(0.02), atol=0.01 * 50)
    both = fg.infer(g, {"y": xr.DataArray(y, dims=("run", "case"))})
    assert np.allclose(both["effect"].values[0], post["effect"].values, atol=1e-4)


def test_a_saved_regression_keeps_its_predictions_and_has_an_explanation(tmp_path):
    g, data = fg.Graph(), {"y": [3, np.nan, 5]}
    g.add(Poisson(g.real("y", over="case"), g.real("b")))
    fg.save(post := fg.infer(g, data), tmp_path / "post.nc")
    assert np.isclose(fg.load(tmp_path / "post.nc")["y"].values[1, 0], 4, rtol=0.01)
    assert np.allclose(fg.most_probable(g, data)["b"], post["b"].values)


def test_one_heavy_tailed_reading_can_widen_a_static_belief():
    g, xs = fg.Graph(), np.linspace(-9, 9, 901)
    x = g.real("x")
    post = fg.infer(g.add(Normal(x, 0, cov=1.0), StudentT(g.real("y"), x, 1.0, 3)), {"y": 4.0})
    weights = special.softmax(stats.t.logpdf(xs, 3, 4) - xs**2 / 2)
    assert np.isclose(post["x"].var.item(), weights @ xs**2 - (weights @ xs) ** 2, rtol=1e-3)


def test_a_count_that_is_read_later_keeps_its_likelihood_beside_a_gap():
    g, y = level(lambda y, x: Poisson(y, x - 0.1 * y.prev)), [1, 0, 0, 9, 0]
    whole, gappy = (fg.infer(g, {"y": x}, compiled=False) for x in (y, [*y, np.nan]))
    assert np.allclose(gappy["x"].values[:-1], whole["x"].values)
    assert np.isclose(gappy.log_evidence, whole.log_evidence)
    future = whole.forecast(2)
    rate = np.exp(whole["x"].values[-1, 0] + (whole["x"].var.values[-1, 0] + 0.1) / 2)
    draws = future.sample(3, seed=0)["y"].values[..., 0]
    assert np.isclose(future["y"].values[0, 0], rate) and (draws % 1 == 0).all()


def test_counts_that_are_split_among_factors_act_as_separate_variables():
    y = np.array([[1, 2], [np.nan, 3], [4, np.nan]])
    one, two = level(lambda y, x: Poisson(y[0], x), size=2), level(Poisson)
    one.add(Binomial(one["y"][1], one["x"], 5))
    two.add(Binomial(two.real("z", over="time"), two["x"], 5))
    found = fg.infer(one, {"y": y}, compiled=False)
    expected = fg.infer(two, {"y": y[:, 0], "z": y[:, 1]}, compiled=False)
    for a, b in ((found, expected), (found.forecast(1), expected.forecast(1))):
        assert np.allclose(a["y"].var, np.c_[b["y"].var, b["z"].var])
    assert (fg.sample(one, sizes={"time": 3}, seed=0, compiled=False)["y"] % 1 == 0).all()


def test_a_smoother_refines_counts_under_hidden_modes():
    g = fg.Graph()
    s, x = g.discrete("s", 2, over="time"), g.real("x", over="time")
    g.add(Categorical(s, [0.7, 0.3]), Normal(x.first, 0, cov=100.0), Normal(x, x.prev, cov=0.1))
    g.add(Poisson(g.real("y", over="time"), x + fg.select([0.0, 0.7], s)))
    xs, y = np.linspace(-12, 6, 300), np.array([0, 0, 0, 0, 3, 1, 0, 2])
    each = [stats.poisson.pmf(y[:, None], np.exp(xs + offset)) for offset in (0.0, 0.7)]
    logs = np.log(0.7 * each[0] + 0.3 * each[1] + 1e-300)
    expected = on_a_grid(xs, stats.norm.pdf(xs, 0, 10), stats.norm(0, 0.1**0.5).pdf, logs)
    assert_near(fg.infer(g, {"y": y}, compiled=False), expected, 0.05, 0.1)


def test_a_lagged_stream_matches_leading_zeros_again_as_the_smoother_does():
    g, y = (
        level(Poisson, prior=100.0, noise=0.01),
        [0.0, 0, 0, 0, 0, 3, 5, 2, 6, 4, 3, 5, 7, 2, 4, 4],
    )
    live = fg.stream(g, lag=1, compiled=True)
    for count in y:
        beliefs = live.update({"y": count})
    whole = fg.infer(g, {"y": y}, compiled=False)
    assert beliefs.converged
    assert (
        abs(beliefs.window["x"].values - whole["x"].values[-2:]) < 0.01 * whole["x"].std[-1].item()
    ).all()
    assert np.isclose(beliefs.log_evidence, whole.log_evidence, atol=0.01)
    twins = live, pickle.loads(pickle.dumps(live))
    assert len({each.update({"y": 0.0})["x"].values.item() for each in twins}) == 1


def test_a_lagged_stream_warns_of_passes_that_do_not_settle(monkeypatch):
    monkeypatch.setattr("factorgraph.schedules.chain.refinement.MOST_PASSES", 1)
    live = fg.stream(level(Poisson, prior=100.0, noise=0.01), lag=1, compiled=True)
    for count in [5.0] * 20 + [None] * 20:  # one pass is enough while the rate is nearly known
        last = live.update({"y": count})
    assert last.converged
    with warnings.catch_warnings(action="error"), pytest.raises(fg.ConvergenceWarning):
        live.update()
    assert live.beliefs is last
    with pytest.warns(fg.ConvergenceWarning, match="two humps"):
        assert not live.update().converged
