"""Hidden Markov models whose transitions are mostly zeros, against the recursions in logs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import norm

import factorgraph as fg
from factorgraph.nodes import Categorical, Normal

N, STEPS = 50, 40
MEANS = np.linspace(-60.0, 60.0, N)


def transitions(kind):
    rng, eye = np.random.default_rng(0), np.eye(N)
    allowed = {
        "left to right": eye + np.eye(N, k=1) + np.eye(N, k=3),
        "ring": sum(np.roll(eye, k, 1) for k in range(-4, 5)),
        "scattered": eye + (rng.random((N, N)) < 0.05) * (np.arange(N) != 7),
        "with a reset": eye + np.eye(N, k=1) + eye[0],
    }[kind]
    weights = allowed * rng.uniform(0.2, 1.0, (N, N))
    return weights / weights.sum(1, keepdims=True)


def recursions(P, y):
    """Return the evidence, the states' probabilities, the expected moves and the best score."""
    with np.errstate(divide="ignore"):
        moves, start = np.log(P), np.log(np.eye(N)[2])
    reads = norm.logpdf(y, MEANS)
    forth, best, back = [start + reads[0]], start + reads[0], [np.zeros(N)]
    for now, later in zip(reads[1:], reads[:0:-1], strict=True):
        forth.append(logsumexp(forth[-1][:, None] + moves, 0) + now)
        best = (best[:, None] + moves).max(0) + now
        back.insert(0, logsumexp(moves + later + back[0], 1))
    forth, back, total = np.array(forth), np.array(back), logsumexp(forth[-1])
    pairs = forth[:-1, :, None] + moves + (reads + back)[1:, None] - total
    return total, np.exp(forth + back - total), np.exp(pairs).sum(0), best.max()


@pytest.mark.parametrize("kind", ["left to right", "ring", "scattered", "with a reset"])
def test_states_that_fall_thousands_of_nats_behind_keep_their_weight(kind):
    P, g = transitions(kind), fg.Graph()
    s, z = g.discrete("s", N, over="time"), g.real("y", 1, over="time")
    g.add(
        Categorical(s.first, np.eye(N)[2]),
        Categorical(s, fg.select(fg.Parameter("P", P), s.prev)),
        Normal(z, fg.select(MEANS, s), 1.0),
    )
    y = np.linspace(-50, 20, STEPS)[:, None] + np.random.default_rng(1).normal(size=(STEPS, 1))
    y[15:18] = 55.0
    evidence, probs, moves, best = recursions(P, y)
    post = fg.infer(g, {"y": y}, compiled=True)
    assert post.log_evidence == pytest.approx(evidence, rel=1e-12)
    assert_allclose(post["s"].probs, probs, rtol=1e-8, atol=1e-200)
    assert_allclose(post.joint(s.prev, s).probs.sum("time"), moves, rtol=1e-8, atol=1e-200)
    path = fg.most_probable(g, {"y": y}, compiled=True)["s"].values
    score = np.log(P[path[:-1], path[1:]]).sum() + norm.logpdf(y[:, 0], MEANS[path]).sum()
    assert score == pytest.approx(best, rel=1e-12)
    visited = moves.sum(1) > 1e-3
    fitted = np.asarray(fg.fit(g, {"y": y}, iterations=1, tol=0, compiled=True)["P"])
    assert_allclose(fitted[visited], moves[visited] / moves[visited].sum(1)[:, None], atol=1e-8)
