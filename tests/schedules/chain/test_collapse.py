"""Switching filters and smoothers against their textbook recursions, and the collapse policies."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import random_cov, random_model
from scipy.stats import multivariate_normal

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import Categorical, Normal
from factorgraph.schedules import Filter, ForwardBackward, KeepLast, Merge, Prune

K, N = 2, 2


class System:
    def __init__(self, seed, length):
        rng = np.random.default_rng(seed)
        self.start, self.P = rng.dirichlet(np.ones(K) * 3), rng.dirichlet(np.ones(K) * 2, K)
        self.A, self.C = 0.7 * rng.normal(size=(K, N, N)), rng.normal(size=(K, 1, N))
        self.Q, self.R = 0.3 * random_cov(rng, [K], N), 0.3 * random_cov(rng, [K], 1)
        self.graph = models.switching(self.start, self.P, self.A, self.Q, self.C, self.R, cov=1)
        self.y = fg.sample(self.graph, sizes={"time": length}, seed=rng)["y"].values

    def infer(self, schedule, **options):
        return fg.infer(self.graph, {"y": self.y}, schedule, **options)

    def predict(self, j, mean, cov):
        return self.A[j] @ mean, self.A[j] @ cov @ self.A[j].T + self.Q[j]

    def update(self, j, y, mean, cov):
        C = self.C[j]
        S = C @ cov @ C.T + self.R[j]
        gain = cov @ C.T @ np.linalg.inv(S)
        return (
            multivariate_normal(C @ mean, S).pdf(y),
            mean + gain @ (y - C @ mean),
            cov - gain @ S @ gain.T,
        )

    def filter(self, kind):
        """Return, for each step, the modes' probabilities and (mean, cov), and the evidence."""
        found, log_evidence = [], 0.0
        for t, y in enumerate(self.y):
            if t == 0:
                sources = [[(self.start[j], np.zeros(N), np.eye(N))] for j in range(K)]
            else:
                w, parts = found[-1]
                sources = []
                for j in range(K):
                    before = [(w[i] * self.P[i, j], *parts[i]) for i in range(K)]
                    if kind == "gpb1":
                        before = [
                            (w @ self.P[:, j], *merged([(w[i], *parts[i]) for i in range(K)])[1:])
                        ]
                    before = [merged(before)] if kind == "imm" else before
                    sources.append([(p, *self.predict(j, m, V)) for p, m, V in before])
            modes = []
            for j in range(K):
                updated = [(p, self.update(j, y, m, V)) for p, m, V in sources[j]]
                modes.append(merged([(p * density, m, V) for p, (density, m, V) in updated]))
            w = np.array([mode[0] for mode in modes])
            log_evidence += np.log(w.sum())
            found.append((w / w.sum(), [mode[1:] for mode in modes]))
        return found, log_evidence

    def smooth(self, kind):
        filtered, _ = self.filter("gpb2")
        found = [filtered[-1]]
        for t in reversed(range(len(self.y) - 1)):
            (w, parts), (later, ahead) = filtered[t], found[0]
            joint, pairs = np.zeros((K, K)), {}
            for i, j in np.ndindex(K, K):
                (m, V), (g, G) = parts[i], ahead[j]
                mean, cov = self.predict(j, m, V)
                J = V @ self.A[j].T @ np.linalg.inv(cov)
                pairs[i, j] = m + J @ (g - mean), V + J @ (G - cov) @ J.T
                joint[i, j] = (
                    w[i]
                    * self.P[i, j]
                    * (multivariate_normal(mean, cov).pdf(g) if kind == "ec" else 1)
                )
            joint *= later / joint.sum(0)
            found.insert(
                0,
                (
                    joint.sum(1),
                    [merged([(joint[i, j], *pairs[i, j]) for j in range(K)])[1:] for i in range(K)],
                ),
            )
        return found


def merged(parts):
    total = sum(p for p, _, _ in parts)
    mean = sum(p * m for p, m, _ in parts) / total
    return total, mean, sum(p * (V + np.outer(m - mean, m - mean)) for p, m, V in parts) / total


def matches(post, found):
    overall = [merged([(w[j], *parts[j]) for j in range(K)]) for w, parts in found]
    assert_allclose(post["s"].probs, [w for w, _ in found], atol=1e-9)
    assert_allclose(post["x"].mean, [each[1] for each in overall], atol=1e-9)
    assert_allclose(post["x"].cov, [each[2] for each in overall], atol=1e-9)
    assert_allclose(
        post.given("s")["x"].mean, [[m for m, _ in parts] for _, parts in found], atol=1e-9
    )


@pytest.mark.parametrize("kind", ["gpb1", "imm", "gpb2"])
def test_filters_follow_their_recursions(kind):
    system = System(1, 12)
    found, log_evidence = system.filter(kind)
    post = system.infer(Filter(kind))
    matches(post, found)
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-9)
    assert not post.exact
    assert post.collapse.merged.sum() > 0


@pytest.mark.parametrize("kind", ["kim", "ec"])
def test_smoothers_follow_their_recursions(kind):
    system = System(2, 12)
    matches(system.infer(ForwardBackward(smoother=kind)), system.smooth(kind))


def test_keeping_more_comes_closer_to_exact():
    policies = ["gpb1", "gpb2", KeepLast(3), Merge(2), Merge(6), Prune(2), Prune(24)]
    errors = np.zeros(len(policies))
    for seed in range(3):
        system = System(seed, 8)
        truth = system.infer(schedules.Exact())["s"].values
        errors += [
            abs(system.infer(ForwardBackward(p))["s"].values - truth).max() for p in policies
        ]
    gpb1, gpb2, last3, merge2, merge6, prune2, prune24 = errors
    assert gpb1 > gpb2 > last3
    assert gpb2 > merge2 > merge6
    assert prune2 > prune24


@pytest.mark.parametrize("policy", [Prune(32), Merge(32), KeepLast(6)])
def test_a_policy_with_room_for_everything_is_exact(policy):
    system = System(3, 6)
    post, truth = system.infer(ForwardBackward(policy)), system.infer(schedules.Exact())
    assert post.exact
    assert_allclose(post["x"].mean, truth["x"].mean, atol=1e-10)


def test_pruning_reports_the_weight_that_it_drops():
    system = System(4, 2)
    g = system.graph
    pairs = system.infer(schedules.Exact()).joint(g["s"].prev, g["s"]).values[0]
    post = system.infer(Filter(Prune(1)))
    assert_allclose(post.collapse.dropped, [0, pairs.min(0).sum()], atol=1e-12)
    assert_allclose(post["s"].probs[1], pairs.max(0) / pairs.max(0).sum())


@pytest.mark.parametrize("policy", ["imm", Prune(2, below=1e-3), Merge(2)], ids=str)
def test_compiled_policies_equal_stepped(policy):
    system = System(5, 14)
    stepped, compiled = (system.infer(Filter(policy), compiled=each) for each in (False, True))
    assert_allclose(stepped["x"].mean, compiled["x"].mean, atol=1e-10)
    assert_allclose(stepped["s"].probs, compiled["s"].probs, atol=1e-10)


def test_a_long_exact_chain_is_refused_at_once_with_an_alternative():
    with pytest.raises(fg.TooLargeError, match=r"mixture of [\d,]+ Gaussians over x.*GB.*gpb2"):
        fg.infer(System(0, 3).graph, {"y": np.zeros(500)}, schedules.Exact())


def test_the_best_path_of_a_long_switching_chain_is_marked_approximate():
    Q = np.reshape([1e-4, 25.0], (2, 1, 1))
    g = models.switching(
        [0.9, 0.1], [[0.9, 0.1], [0.9, 0.1]], [[1]], Q, [[1]], 0.01, cov=1, states=["still", "jump"]
    )
    best = fg.most_probable(g, {"y": np.repeat([0.0, 5.0, -3.0], 10)})
    assert list(np.flatnonzero(best["s"] == "jump")) == [10, 20]
    assert not best.exact


def test_a_flat_start_that_the_modes_share_is_merged():
    trend, Q = np.array([[1.0, 1], [0, 1]]), np.array([0.01 * np.eye(2), np.eye(2)])
    data = {"y": [0.0, None, None, 3.2, 3.9, 7.0, 8.1]}
    flat, vague = (
        fg.infer(
            models.switching(
                [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], trend, Q, [[1, 0]], 0.1, cov=cov
            ),
            data,
        )
        for cov in (None, 1e8)
    )
    assert_allclose(flat["x"].mean, vague["x"].mean, atol=1e-4)
    assert_allclose(flat["x"].cov, vague["x"].cov, atol=1e-4)


def test_histories_that_leave_other_directions_flat_than_the_heaviest_are_dropped():
    trend, P = np.array([[1.0, 1], [0, 1]]), np.array([[0.95, 0.05], [0.05, 0.95]])
    g = models.switching([0.5, 0.5], P, [trend, trend.T / 2 + 0.5], 0.01, [[1, 0]], 0.1)
    data = {"y": [0.0, None, None, 3.2, 3.9, 5.1, 6.0, 6.9]}
    post, truth = (fg.infer(g, data, each, compiled=False) for each in (None, schedules.Exact()))
    assert not post.exact
    assert post.collapse.dropped[2] > 0.01
    assert not post.collapse.dropped[3:].any()
    assert (abs(post["x"].mean - truth["x"].mean) < 0.5 * truth["x"].std).all()
    assert_allclose(post["s"].probs[3:], truth["s"].probs[3:], atol=0.05)


@pytest.mark.parametrize("smoother", ["ec", "kim"])
def test_a_switching_autoregression_with_one_gap_stays_near_exact(smoother):
    rng, g = np.random.default_rng(0), fg.Graph()
    s, x, y = (
        g.discrete("s", 2, over="time"),
        g.real("x", 1, over="time"),
        g.real("y", 2, over="time"),
    )
    A, B = 0.4 * rng.normal(size=(2, 2, 2, 2))
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select([[0.8, 0.2], [0.3, 0.7]], s.prev)),
        Normal(x.first, 0, 1),
        Normal(x, 0.7 * x.prev, fg.select([0.2, 1.0], s)),
        Normal(y, fg.select(A, s) @ y.prev + fg.select(B, s) @ y.lag(2) + np.ones((2, 1)) @ x, 0.5),
    )
    readings = rng.normal(size=(8, 2))
    readings[6, 0] = np.nan
    post, truth = (
        fg.infer(g, {"y": readings}, each)
        for each in (ForwardBackward(smoother=smoother), schedules.Exact())
    )
    assert_allclose(post["x"].mean, truth["x"].mean, atol=0.1)


@functools.cache
def singular(seed):
    """Return a switching graph with singular noise, its data and the exact posterior."""
    g = random_model(np.random.default_rng(seed), 1 + seed % 2, 1, singular=True).template()
    drawn = fg.sample(g, sizes={"time": 8}, seed=seed, compiled=False)
    data = {name: drawn[name] for name in "yo"}
    return g, data, fg.infer(g, data, schedules.Exact(), compiled=False)


@pytest.mark.parametrize("seed", [3, 5, 30, 46])
@pytest.mark.parametrize(
    ("smoother", "sds", "probability"), [("ep", 0.4, 0.05), ("ec", 1, 0.3), ("kim", 2, 0.5)]
)
def test_smoothers_stay_near_exact_under_singular_noise(seed, smoother, sds, probability):
    g, data, truth = singular(seed)
    post = fg.infer(g, data, ForwardBackward(smoother=smoother), compiled=False)
    spread = truth["x"].std + 1e-3
    assert (abs(post["x"].mean - truth["x"].mean) < sds * spread).all()
    assert (post["x"].std < 3 * spread).all()
    assert_allclose(post["s"].probs, truth["s"].probs, atol=probability)
