import itertools
import pickle

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from scipy.special import digamma, logsumexp

import factorgraph as fg
from factorgraph import nodes
from factorgraph.messages.conjugate_regression import RegressionBelief
from factorgraph.messages.conjugate_responses import ByResponse
from factorgraph.messages.conjugate_weights import DirichletWeights
from factorgraph.nodes import Categorical, Dirichlet, Normal, NormalPrecision, Regression
from factorgraph.schedules import Exact, Variational


def assert_never_rises(post):
    energy = post.free_energy.values
    assert np.isfinite(energy).all() and len(energy) > 2
    assert (np.diff(energy) < 1e-9 * abs(energy[0])).all()
    assert energy[-1] < energy[0]


def hidden_markov(over="time"):
    g = fg.Graph()
    s, y = g.discrete("s", 2, over), g.real("y", 1, over)
    rows, level = g.random("rows", over="from"), g.random("level", over="state")
    return g.add(
        Dirichlet(rows, [[2, 1], [1, 2]]),
        nodes.NormalGamma(level, mean=0, precision=0.1, shape=1, rate=0.5),
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(rows, s.prev)),
        Regression(y, fg.select(level, s)),
    )


def test_a_hidden_chain_stays_a_chain():
    y = np.array([0.1, -0.3, 1.5, 2.2, 1.0, 0.2])
    g = hidden_markov()
    post = fg.infer(g, {"y": y}, Variational(4, 0), compiled=False)
    counts, level = post["rows"].concentration.values, post["level"]
    moves = digamma(counts) - digamma(counts.sum(1, keepdims=True))
    a, b = level.dof.values / 2, level.scatter.values.ravel() / 2
    misfit = a / b * (y[:, None] - level.mean.values.T) ** 2 + 1 / level.precision.values
    emits = (digamma(a) - np.log(b) - misfit) / 2
    paths = np.array(list(itertools.product((0, 1), repeat=6)))
    logs = moves[paths[:, :-1], paths[:, 1:]].sum(1) + emits[np.arange(6), paths].sum(1)
    weights, ones = np.exp(logs - logsumexp(logs)), np.eye(2)[paths]
    pairs = np.einsum("p,pti,ptj->tij", weights, ones[:, :-1], ones[:, 1:])
    np.testing.assert_allclose(post.joint(g["s"].prev, g["s"]).probs, pairs, atol=1e-12)
    assert_never_rises(post)


def test_sequences_with_gaps_share_their_transitions():
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.uniform(size=(4, 300)) < 0.1, 1) % 2
    y = 4.0 * states + rng.normal(size=states.shape)
    y[rng.uniform(size=y.shape) < 0.1] = np.nan
    post = fg.infer(hidden_markov(("sequence", "time")), {"y": y})
    assert_never_rises(post)
    np.testing.assert_allclose(post["rows"].mean, [[0.9, 0.1], [0.1, 0.9]], atol=0.03)
    np.testing.assert_allclose(np.sort(post["level"].mean[:, 0]), [0, 4], atol=0.15)


def test_a_local_level_learns_both_noises_as_dense_mean_field_does():
    rng = np.random.default_rng(0)
    y = np.cumsum(rng.normal(size=40)) + 2 * rng.normal(size=40)
    g = fg.Graph()
    x, seen, q, r = g.real("x", 1, "time"), g.real("y", 1, "time"), g.random("q"), g.random("r")
    g.add(
        nodes.Gamma(q, 1, 1),
        nodes.Gamma(r, 1, 2),
        NormalPrecision(x, x.prev, q),
        NormalPrecision(seen, x, r),
    )
    post = fg.infer(g, {"y": y}, Variational(30, tol=0))
    D, drift, sensor = np.diff(np.eye(40), axis=0), 1.0, 0.5
    for _ in range(30):
        cov = np.linalg.inv(drift * D.T @ D + sensor * np.eye(40))
        mean = cov @ (sensor * y)
        drift = (1 + 39 / 2) / (1 + (((D @ mean) ** 2).sum() + np.trace(D @ cov @ D.T)) / 2)
        sensor = (1 + 40 / 2) / (2 + (((y - mean) ** 2).sum() + np.trace(cov)) / 2)
    assert (post["q"].mean.item(), post["r"].mean.item()) == pytest.approx((drift, sensor))
    expected = np.linalg.solve(drift * D.T @ D + sensor * np.eye(40), sensor * y)
    np.testing.assert_allclose(post["x"].mean[:, 0], expected)
    assert_never_rises(post)


def test_hidden_regressors_find_the_principal_direction():
    rng = np.random.default_rng(0)
    direction = np.array([3.0, -2.0, 1.0])
    y = 100 * (rng.normal(size=(200, 1)) * direction + 0.3 * rng.normal(size=(200, 3)))
    g = fg.Graph()
    x, seen, theta = g.real("x", 1, "point"), g.real("y", 3, "point"), g.random("theta")
    g.add(Normal(x, 0, 1), nodes.NormalGamma(theta, 0, 1e-3, 1, 1), Regression(seen, theta, on=[x]))
    post = fg.infer(g, {"y": y}, Variational(3000))
    assert_never_rises(post)
    np.testing.assert_allclose(
        abs(np.asarray(post["theta"])[:, 0]), 100 * abs(direction), rtol=0.12
    )
    assert post["theta"].noise_cov[0, 0] ** 0.5 == pytest.approx(30, rel=0.1)


def switching_walk(noises=(0.1, 4.0)):
    g = fg.Graph()
    s, x, y = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.real("y", 1, "time")
    return g.add(
        Categorical(s.first, [3 / 7, 4 / 7]),
        Categorical(s, fg.select([[0.9, 0.1], [0.2, 0.8]], s.prev)),
        Normal(x.first, 0, 1),
        Normal(x, x.prev, cov=fg.select(noises, s)),
        Normal(y, x, 0.5),
    )


def test_a_switching_system_reaches_the_fixed_point_of_two_chains():
    y, noises, moves = (
        np.array([0, 0.2, 3, 3.1]),
        np.array([0.1, 4]),
        np.array([[0.9, 0.1], [0.2, 0.8]]),
    )
    post = fg.infer(switching_walk(), {"y": y}, Variational(tol=1e-13), compiled=False)
    D, r = np.diff(np.eye(4), axis=0), np.asarray(post["s"])
    cov = np.linalg.inv(np.diag([3.0, 2, 2, 2]) + D.T @ np.diag(r[1:] @ (1 / noises)) @ D)
    mean = cov @ (2 * y)
    np.testing.assert_allclose(post["x"].mean[:, 0], mean, atol=1e-6)
    squares = (D @ mean) ** 2 + np.diag(D @ cov @ D.T)
    logs = -(squares[:, None] / noises + np.log(2 * np.pi * noises)) / 2
    paths = np.array(list(itertools.product((0, 1), repeat=4)))
    prior = np.log([3 / 7, 4 / 7])[paths[:, 0]] + np.log(moves)[paths[:, :-1], paths[:, 1:]].sum(1)
    bound = logsumexp(prior + logs[np.arange(3), paths[:, 1:]].sum(1))
    bound += (
        stats.norm.logpdf(mean[0]) - cov[0, 0] / 2 + stats.multivariate_normal(mean, cov).entropy()
    )
    bound += stats.norm.logpdf(y, mean, 0.5**0.5).sum() - np.trace(cov)
    assert post.log_evidence == pytest.approx(bound)
    assert post.log_evidence < fg.infer(switching_walk(), {"y": y}, Exact()).log_evidence
    assert_never_rises(post)
    with pytest.raises(fg.ScheduleError, match="independent"):
        post.joint("s", "x")
    with pytest.raises(fg.ScheduleError, match="full rank"):
        fg.infer(switching_walk((0.0, 4.0)), {"y": y}, Variational(2, 0), compiled=False)


def test_a_mixture_with_separate_means_and_precisions_is_mean_field():
    rng = np.random.default_rng(0)
    y = np.where(np.arange(100) % 2, 5 + 0.5 * rng.normal(size=100), rng.normal(size=100) - 5)
    g = fg.Graph()
    z, seen, centre = g.discrete("z", 2, "point"), g.real("y", 1, "point"), g.real("centre", 1, "k")
    tau = g.random("tau", over="k")
    g.add(
        Normal(centre, 0, 100),
        nodes.Gamma(tau, 1, 0.1),
        Categorical(z, [0.5, 0.5]),
        NormalPrecision(seen, fg.select(centre, z), fg.select(tau, z)),
    )
    post = fg.infer(g, {"y": y})
    assert_never_rises(post)
    order = np.argsort(np.asarray(post["centre"])[:, 0])
    np.testing.assert_allclose(
        np.asarray(post["centre"])[order, 0], [y[::2].mean(), y[1::2].mean()], atol=0.01
    )
    np.testing.assert_allclose(
        np.asarray(post["tau"])[order].ravel() ** -0.5, [y[::2].std(), y[1::2].std()], rtol=0.03
    )


def test_variables_held_apart_meet_the_mean_field_equations():
    g, weights = fg.Graph(), np.array([[3.0, 1, 2], [0.5, 4, 1]])
    g.add(nodes.Table([g.discrete("a", 2), g.discrete("b", 3)], weights))
    post = fg.infer(g, None, Variational(tol=1e-14, apart=["a"]), compiled=False)
    a, b = np.asarray(post["a"]), np.asarray(post["b"])
    pulled = np.exp(np.log(weights) @ b)
    np.testing.assert_allclose(a, pulled / pulled.sum(), atol=1e-6)
    bound = a @ np.log(weights) @ b + stats.entropy(a) + stats.entropy(b)
    assert post.log_evidence == pytest.approx(bound)
    assert not post.exact


def test_a_wide_plate_of_sensors_learns_as_separate_sensors_do():
    y = np.random.default_rng(0).normal(size=(3, 6))
    plated, apart = fg.Graph(), fg.Graph()
    for g, names, over in (plated, "y", ("time", "sensor")), (apart, "abcdef", "time"):
        x, tau = g.real("x", 1, "time"), g.random("tau")
        g.add(Normal(x.first, 0, 1), Normal(x, x.prev, 1), nodes.Gamma(tau, 1, 1))
        g.add(*(NormalPrecision(g.real(name, 1, over), x, tau) for name in names))
    found, expected = (
        fg.infer(g, data, Variational(2, 0), compiled=False)
        for g, data in [(plated, {"y": y}), (apart, dict(zip("abcdef", y.T, strict=True)))]
    )
    np.testing.assert_allclose(found.free_energy, expected.free_energy)


def test_a_pickled_posterior_forecasts_by_its_expected_transitions():
    y = [0.1, -0.3, 1.5, 2.2]
    post = fg.infer(hidden_markov(), {"y": y}, Variational(3, 0), compiled=False)
    twin = pickle.loads(pickle.dumps(post))
    np.testing.assert_array_equal(twin["s"].probs, post["s"].probs)
    ahead, rows = np.asarray(twin.forecast(2)["s"]), post["rows"]
    np.testing.assert_allclose(ahead[1], ahead[0] @ rows.values)
    np.testing.assert_array_equal(rows.part("from", slice(1, None)).mean, rows.mean[1:])


def latent_system(length=150):
    """Return a linear system whose dynamics and outputs are both unknown, and its readings."""
    rng, states = np.random.default_rng(0), np.zeros((length, 2))
    for t in range(1, length):
        states[t] = [[0.9, -0.3], [0.3, 0.9]] @ states[t - 1] + rng.normal(size=2)
    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", 3, "time")
    A, C = g.random("A"), g.random("C")
    g.add(
        nodes.MatrixNormalWishart(A, 0, 0.01, 3, 1),
        nodes.NormalGamma(C, 0, 0.01, 1, np.ones(3)),
        Normal(x.first, 0, 1),
        Regression(x, A, on=[x.prev]),
        Regression(y, C, on=[x]),
    )
    return g, states @ rng.normal(size=(2, 3)) + 0.5 * rng.normal(size=(length, 3))


def test_unknown_outputs_converge_by_default_to_where_plain_sweeps_only_crawl():
    g, y = latent_system()
    post = fg.infer(g, {"y": y})
    assert post.converged and len(post.free_energy) < 200
    assert_never_rises(post)
    plain = fg.infer(g, {"y": y}, Variational(3000, tol=0)).free_energy.values
    assert plain[-1] - 1 < -post.log_evidence < plain[-1] - 0.01
    tight = fg.infer(g, {"y": y}, Variational(tol=1e-12))
    assert post.log_evidence == pytest.approx(tight.log_evidence, abs=1e-3)
    np.testing.assert_allclose(post["C"].dof, 2 + len(y))
    with pytest.warns(fg.ConvergenceWarning):
        assert len(fg.infer(g, {"y": y}, Variational(35)).free_energy) == 35


def test_each_member_of_a_batch_is_extrapolated_as_it_would_be_alone():
    g = fg.Graph()
    x, y = g.real("x", 1, "point"), g.real("y", 3, "point")
    C = g.random("C")
    g.add(nodes.NormalGamma(C, 0, 0.01, 1, 0.1), Normal(x, 0, 1), Regression(y, C, on=[x]))
    rng, noises = np.random.default_rng(0), np.array([0.1, 1.0, 0.2])[:, None, None]
    data = rng.normal(size=(3, 100, 1)) * [1, -1, 1] + noises * rng.normal(size=(3, 100, 3))
    data[:, ::7, 0] = np.nan
    post = fg.infer(g, {"y": xr.DataArray(data, dims=["run", "point", "y"])}, compiled=True)
    alone = [fg.infer(g, {"y": each}) for each in data]
    counts = [len(each.free_energy) for each in alone]
    assert post.converged and counts[1] < 30 < counts[0] < 100
    assert list(post.free_energy.count("sweep")) == counts
    np.testing.assert_allclose(post["C"].mean, [each["C"].mean for each in alone], rtol=1e-7)


@pytest.mark.parametrize("noise", ["full", "diagonal", "shared", "by response", "weights"])
def test_the_information_of_a_family_is_the_curvature_of_its_divergence(noise):
    rng = np.random.default_rng(0)
    half, other = rng.normal(size=(1, 2, 4)), rng.normal(size=(1, 3, 5))
    scatter = other @ other.mT
    scatter = {"full": scatter, "diagonal": scatter * np.eye(3)}.get(noise, 2 * np.eye(3)[None])
    parts = rng.normal(size=(1, 3, 2)), half @ half.mT, np.array([500.0]), scatter
    belief, target = (
        RegressionBelief.of(noise.replace("by response", "shared"), *(x * k for x in parts))
        for k in (1, 1.001)
    )
    if noise == "full":
        target = target.moved([1e-4 * rng.normal(size=x.shape) for x in target.coordinates()])
    elif noise == "by response":
        belief, target = ByResponse.of(belief), ByResponse.of(target)
    elif noise == "weights":
        belief, target = (DirichletWeights(np.array([[0.3, 0, 9 + k]])) for k in (0, 0.01))
    step = [b - a for a, b in zip(belief.coordinates(), target.coordinates(), strict=True)]
    assert belief.moved(step).divergence(target) == pytest.approx(0, abs=1e-10)
    square = sum((a * b).sum() for a, b in zip(step, belief.information(step), strict=True))
    assert square / 2 == pytest.approx(target.divergence(belief).item(), rel=0.01)
