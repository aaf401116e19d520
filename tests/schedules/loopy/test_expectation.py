import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import Discrete, Gauss, Model, Solution, random_cov
from scipy import stats

import factorgraph as fg
from factorgraph.nodes import Categorical, GreaterThan, Node, Nonlinear, Normal, Probit
from factorgraph.schedules import ExpectationPropagation, Loopy

EP = ExpectationPropagation()


@pytest.mark.parametrize("how", ["performances", "difference", "probit"])
def test_skill_rating_is_the_default_for_a_static_graph(how):
    g, data = fg.Graph(), {}
    a, b = g.real("a"), g.real("b")
    g.add(Normal(a, 0, 1), Normal(b, 0, 1))
    if how == "probit":
        g.add(Probit(g.discrete("won", ["no", "yes"]), (a - b) / np.sqrt(2)))
        data = {"won": "yes"}
    else:
        p, q = g.real("p"), g.real("q")
        g.add(Normal(p, a, 1), Normal(q, b, 1))
        d = g.real("d")
        g.add(
            *([Normal(d, p - q, 0), GreaterThan(d)] if how == "difference" else [GreaterThan(p, q)])
        )
    post = fg.infer(g, data, compiled=False)
    assert post.converged and not post.exact
    assert_allclose([post["a"], post["b"]], [[0.398942], [-0.398942]], atol=1e-6)
    assert_allclose([post["a"].var, post["b"].var], 0.840845, atol=1e-6)
    assert_allclose(post.log_evidence, np.log(0.5))


def test_the_common_level_of_skills_settles_for_each_member_of_a_batch_as_if_alone():
    rng, g, level = np.random.default_rng(0), fg.Graph(), 1500.0
    a = rng.integers(12, size=600)
    b, truth = (a + rng.integers(1, 12, size=600)) % 12, rng.normal(size=12)
    skill, won = g.real("skill", over="player"), g.discrete("won", 2, over="game")
    g.add(Normal(skill, level, cov=25.0), Probit(won, skill.at(a) - skill.at(b)))
    wins = 1.0 * (truth[a] - truth[b] + rng.normal(size=(3, 600)) > 0)
    wins[1, 30:] = wins[2, 1:] = np.nan
    post = fg.infer(g, {"won": xr.DataArray(wins, dims=["season", "game"])}, compiled=True)
    assert post.converged and post.iterations < 150  # plain iterations take over 10,000
    # Matches tell only differences, so at the fixed point the prior alone sets the level.
    assert_allclose(post["skill"].mean.mean("player"), level, rtol=0, atol=1e-5)
    for season in range(3):
        one = xr.DataArray(wins[season, None], dims=["season", "game"])
        alone = fg.infer(g, {"won": one}, compiled=True)["skill"]
        assert_allclose(alone.mean[0], post["skill"].mean[season], rtol=0, atol=1e-6)


@pytest.mark.parametrize("through_a_copy", [False, True])
def test_a_mixture_may_send_a_negative_precision(through_a_copy):
    g = fg.Graph()
    x, y, s = g.real("x"), g.real("y"), g.discrete("s", 2)
    g.add(Normal(x, 0, 1), Categorical(s, [0.5, 0.5]))
    read = g.real("copy") if through_a_copy else x
    g.add(Normal(y, fg.select([read, 0.0], s), cov=fg.select([0.1, 10.0], s)))
    if through_a_copy:
        g.add(Normal(read, x, 0.0))
    post = fg.infer(g, {"y": 3.0}, EP, compiled=False)
    assert_allclose([post["x"].mean, post["x"].var], [[0.199872], [1.438532]], atol=1e-6)
    assert_allclose(post.log_evidence, -3.137268, atol=1e-6)
    assert_allclose(post.given(s)[read].mean, [[3 / 1.1], [0]], atol=1e-7)
    assert post.converged and not post.exact


def test_negative_precisions_are_given_up_once_they_keep_a_factor_from_sending():
    g, readings = fg.Graph(), np.array([0, -4, -2, 1, 1, 4, 2, 0])
    x, y, s = g.real("x"), g.real("y", over="case"), g.discrete("s", 2, over="case")
    g.add(Normal(x, 0, 100), Categorical(s, [0.5, 0.5]))
    g.add(Normal(y, fg.select([x, 0.0], s), cov=fg.select([1.0, 10.0], s)))
    with pytest.warns(fg.ConvergenceWarning, match="several humps"):
        post = fg.infer(g, {"y": readings}, ExpectationPropagation(tol=1e-3), compiled=False)
    grid = np.linspace(-60, 60, 6001)
    each = stats.norm.pdf(readings, grid[:, None]) + stats.norm.pdf(readings, 0, 10**0.5)
    weights = 0.02 * stats.norm.pdf(grid, 0, 10) * (each / 2).prod(1)
    assert post.restricted and not post.converged
    assert_allclose(post["x"].mean, weights @ grid / weights.sum(), atol=0.2)
    assert_allclose(post.log_evidence, np.log(weights.sum()), atol=0.2)


def rank_one_ep(X, signs, sweeps=30):
    """Rasmussen and Williams, section 3.6, on the scores. Return the weights and the evidence."""
    tau, nu = np.zeros((2, len(X)))
    for _ in range(sweeps):
        log_z = 0.0
        for i, (row, sign) in enumerate(zip(X, signs, strict=True)):
            cov = np.linalg.inv(np.eye(X.shape[1]) + X.T * tau @ X)
            mean, spread = cov @ X.T @ nu, row @ cov @ row
            v = 1 / (1 / spread - tau[i])
            m = v * (row @ mean / spread - nu[i])
            z = sign * m / np.sqrt(1 + v)
            ratio = stats.norm.pdf(z) / stats.norm.cdf(z)
            m1, v1 = (
                m + sign * v * ratio / np.sqrt(1 + v),
                v - v * v * ratio * (z + ratio) / (1 + v),
            )
            tau[i], nu[i] = 1 / v1 - 1 / v, m1 / v1 - m / v
            log_z += stats.norm.logcdf(z) + (np.log(v / v1) + m * m / v - m1 * m1 / v1) / 2
    return mean, cov, log_z + (np.linalg.slogdet(cov)[1] + mean @ X.T @ nu) / 2


@pytest.mark.parametrize(("size", "schedule"), [(5, None), (2, Loopy(order="flooding"))])
def test_probit_regression_matches_the_textbook_and_predicts_what_is_missing(size, schedule):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(31, size))
    labels = (X.sum(1) + rng.normal(size=31) > 0).astype(float)
    g = fg.Graph()
    w, y = g.real("w", size), g.discrete("y", 2, over="case")
    g.add(Normal(w, 0, 1), Probit(y, fg.array(xr.DataArray(X, dims=["case", "f"])) @ w))
    post = fg.infer(g, {"y": [*labels[:-1], None]}, schedule, compiled=True)
    mean, cov, log_evidence = rank_one_ep(X[:-1], 2 * labels[:-1] - 1)
    assert post.converged
    assert_allclose(post["w"].mean, mean, atol=1e-7)
    assert_allclose(post["w"].cov, cov, atol=1e-7)
    assert_allclose(post.log_evidence, log_evidence, atol=1e-7)
    z = X[-1] @ mean / np.sqrt(1 + X[-1] @ cov @ X[-1])
    assert_allclose(post["y"].probs[-1, 1], stats.norm.cdf(z), atol=1e-7)


def test_a_users_tilted_rule_serves_a_static_graph():
    class Exponential(fg.Factor):
        """exp(-x), which shifts a Gaussian by its variance."""

        def tilted(self, x):
            variance = x.cov[..., 0]
            return (variance / 2 - x.mean)[..., 0], x.mean - variance, x.cov

    g = fg.Graph()
    x, z = g.real("x"), g.real("z")
    post = fg.infer(g.add(Normal(z, 1, 1), Normal(x, z, 1), Exponential(x=x + 0)), compiled=False)
    assert_allclose([post["x"].mean, post["x"].var, post["z"].mean], [[-1], [2], [0]], atol=1e-8)
    assert_allclose(post.log_evidence, 0, atol=1e-8)


def test_matching_moments_without_a_prior_is_refused():
    g = fg.Graph()
    with pytest.raises(fg.ScheduleError, match="that of x is still flat"):
        fg.infer(g.add(GreaterThan(g.real("x"))))


def test_a_factor_that_leaves_no_weight_makes_the_evidence_impossible():
    class Never(Node):
        def log_density(self, y, x):
            return -np.inf + 0 * x

    g = fg.Graph()
    x = g.real("x")
    with pytest.raises(fg.ImpossibleEvidenceError, match="no weight"):
        fg.infer(g.add(Normal(x, 0, 1), Never(g.real("y"), x)), {"y": 1.0}, compiled=False)


def test_most_probable_integrates_the_reals_out():
    g = fg.Graph()
    x, won = g.real("x"), g.discrete("won", ["no", "yes"])
    best = fg.most_probable(g.add(Normal(x, 1, 3), Probit(won, x)), compiled=False)
    assert best["won"] == "yes" and not best.exact and best["x"] > 1
    assert_allclose(best.log_weight, stats.norm.logcdf(0.5))


def switching(rng, n=2):
    model = Model({"x": n, "y": 1}, {"s": 2})
    dynamics = [("x", 1, 0.7 * rng.normal(size=(2, n, n)))]
    model.factors = [
        Discrete([("s", 0)], rng.dirichlet([3, 3]), only=0),
        Discrete([("s", 1), ("s", 0)], rng.dirichlet([2, 2], 2)),
        Gauss("x", [], [], np.zeros(n), np.eye(n), only=0),
        Gauss("x", dynamics, [("s", 0)], rng.normal(size=(2, n)), random_cov(rng, (2,), n)),
        Gauss(
            "y",
            [("x", 0, rng.normal(size=(2, 1, n)))],
            [("s", 0)],
            np.zeros((2, 1)),
            np.ones((2, 1, 1)),
        ),
    ]
    return model


def test_the_switching_smoother_is_exact_for_two_steps():
    rng = np.random.default_rng(0)
    model, data = switching(rng), {"y": rng.normal(size=(2, 1))}
    g, truth = model.template(), Solution(model, data, 2)
    post = fg.infer(g, data, EP, compiled=False)
    assert_allclose(post.log_evidence, truth.log_evidence)
    assert_allclose(post.joint(g["s"].prev, g["s"]).probs[0], truth.probs(("s", 0), ("s", 1)))
    for t in range(2):
        assert_allclose(post["x"].cov[t], truth.moments(("x", t))[1])
        assert_allclose(
            post.given("s")["x"].mean[t, 1], truth.moments(("x", t), given=(("s", t), 1))[0]
        )


def test_the_switching_smoother_is_closer_to_enumeration_than_expectation_correction():
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model, data = switching(rng), {"y": 2 * rng.normal(size=(5, 1))}
        g, truth = model.template(), Solution(model, data, 5)
        found = fg.infer(g, data, EP, compiled=True), fg.infer(g, data, compiled=False)
        assert found[0].converged and not found[0].exact
        probs = [truth.probs(("s", t)) for t in range(5)]
        errors.append([abs(np.asarray(post["s"]) - probs).max() for post in found])
    ours, theirs = np.mean(errors, 0)
    assert ours < min(theirs, 0.01)


def test_a_belief_that_only_several_factors_pin_down_can_start():
    g = fg.Graph()
    s, x = g.discrete("s", 2), g.real("x", 2)
    g.add(Categorical(s, [0.3, 0.7]), Normal(x[0], fg.select([0.0, 1.0], s), 1.0))
    post = fg.infer(g.add(Normal(x[1], fg.select([2.0, 2.0], s), 4.0)), None, EP, compiled=False)
    assert_allclose(post["x"].mean, [0.7, 2])
    assert_allclose(post["x"].cov, [[1.21, 0], [0, 4]], atol=1e-8)


def test_the_switching_smoother_does_not_depend_on_the_origin():
    def smoothed(level):
        g = fg.Graph()
        s, x, y = (
            g.discrete("s", 2, over="time"),
            g.real("x", over="time"),
            g.real("y", over="time"),
        )
        g.add(
            Categorical(s, fg.select([[0.9, 0.1], [0.2, 0.8]], s.prev)), Normal(x.first, level, 1)
        )
        g.add(Normal(x, x.prev, fg.select([0.1, 4.0], s)), Normal(y, x, 0.5))
        return fg.infer(g, {"y": level + np.array([0, 0.2, np.nan, 3, 3.1])}, EP, compiled=True)

    near, far = smoothed(0.0), smoothed(1e9)
    assert far.converged
    assert_allclose(far["s"], near["s"], atol=1e-6)
    assert_allclose(far.log_evidence, near.log_evidence, atol=1e-5)
    for name in "xy":
        assert_allclose(np.asarray(far[name]) - 1e9, near[name], atol=1e-5)


def test_a_nonlinear_factor_with_a_linear_function_is_as_the_linear_one():
    g = fg.Graph()
    a, b, y = g.real("a"), g.real("b"), g.real("y")
    g.add(Normal(a, 0, 1), Nonlinear(b, lambda a: a, a, cov=3), Nonlinear(y, lambda b: b, b, cov=1))
    post = fg.infer(g, {"y": 5.0}, Loopy(), compiled=False)
    assert post.converged and not post.exact
    assert_allclose([post["b"].mean, post["b"].var, post["a"].mean], [[4], [0.8], [1]], atol=1e-7)
    assert_allclose(post.log_evidence, stats.norm.logpdf(5, 0, np.sqrt(5)))


class Laplace(Node):
    child = "y"

    def log_density(self, y, x):
        return -abs(y - x) - np.log(2)


def test_a_users_density_skips_gaps_and_predicts_a_leaf():
    g = fg.Graph()
    x, y, leaf = g.real("x"), g.real("y", over="case"), g.real("leaf")
    g.add(Normal(x, 0, 1), Laplace(y=y, x=x), Laplace(y=leaf, x=x))
    post = fg.infer(g, {"y": [np.nan, 2.0]}, ExpectationPropagation(2, tol=0), compiled=False)
    grid = np.linspace(-9, 9, 20001)
    weights = stats.norm.pdf(grid) * stats.laplace.pdf(2 - grid)
    mean = weights @ grid / weights.sum()
    assert_allclose([post["x"].mean, post["leaf"].mean], mean, atol=0.01)
    assert post["leaf"].var > post["x"].var + 1.5
