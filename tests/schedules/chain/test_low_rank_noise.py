"""Chains whose noise has low rank and whose readings are exact, against dense conditioning."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.nodes import Normal


def innovations_model(rng, n, p, sparse):
    """A stable system with as many sources of noise as exact readings."""
    A = 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0]
    B, C = rng.normal(size=(n, p)), rng.normal(size=(p, n))
    if sparse:
        A, B = np.eye(n, k=-1), np.eye(n, p)
        A[0], C[:, 3:] = 0.8 * rng.dirichlet(np.ones(n)), 0.0
    return A, B @ B.T, C


def drawn(A, Q, C):
    g = fg.Graph()
    x, y = g.real("x", len(A), over="time"), g.real("y", len(C), over="time")
    return g.add(Normal(x.first, 0.0, 1.0), Normal(x, A @ x.prev, Q), Normal(y, C @ x, 0.0))


def dense(A, Q, C, y):
    """Return the mean and covariance of all states together, and the log evidence."""
    steps, n = len(y), len(A)
    spread = np.linalg.inv(np.eye(steps * n) - np.kron(np.eye(steps, k=-1), A))
    V = spread @ scipy.linalg.block_diag(np.eye(n), *[Q] * (steps - 1)) @ spread.T
    seen = ~np.isnan(y.ravel())
    H, read = np.kron(np.eye(steps), C)[seen], y.ravel()[seen]
    gain = np.linalg.solve(H @ V @ H.T, H @ V).T
    evidence = scipy.stats.multivariate_normal.logpdf(read, cov=H @ V @ H.T)
    return (gain @ read).reshape(steps, n), (V - gain @ H @ V).reshape(steps, n, steps, n), evidence


def readings(rng, steps, p):
    y = np.where(rng.random((steps, p)) < 0.3, np.nan, rng.normal(size=(steps, p)))
    y[0] = 1.0
    return y


def holds(A, Q, C, y, compiled):
    post = fg.infer(drawn(A, Q, C), {"y": y}, compiled=compiled)
    mean, cov, evidence = dense(A, Q, C, y)
    assert_allclose(post["x"].mean, mean, atol=1e-6 * (1 + abs(mean).max()))
    assert_allclose(post["x"].cov, np.einsum("titj->tij", cov), atol=1e-6)
    assert_allclose(post.log_evidence, evidence, rtol=1e-6)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([(1, 1), (3, 1), (6, 2)]), st.booleans())
def test_exact_readings_with_gaps(seed, sizes, sparse):
    rng = np.random.default_rng(seed)
    holds(*innovations_model(rng, *sizes, sparse), readings(rng, 12, sizes[1]), compiled=False)


@pytest.mark.parametrize("sparse", [False, True])
def test_compiled_exact_readings_with_gaps(sparse):
    rng = np.random.default_rng(1)
    holds(*innovations_model(rng, 13, 1, sparse), readings(rng, 50, 1), compiled=True)


@pytest.mark.parametrize("fitted", [False, True])
def test_a_root_that_shrinks_for_ever_comes_to_rest_and_rises_again_in_a_gap(fitted):
    A, Q, C = np.array([[1.2, -0.5], [1.0, 0.0]]), np.diag([1.0, 0.0]), np.array([[1.0, 0.1]])
    y = np.random.default_rng(6).normal(size=(60, 1))
    y[40:43] = np.nan
    g = drawn(A, fg.Parameter("Q", Q) if fitted else Q, C)
    filtered = fg.infer(g, {"y": y}, fg.schedules.Filter(), compiled=False)["x"].cov.values
    assert filtered[5].all()
    assert not filtered[30:40].any()
    post, (mean, cov, evidence) = fg.infer(g, {"y": y}, compiled=False), dense(A, Q, C, y)
    assert_allclose(post["x"].mean, mean, atol=1e-10)
    assert_allclose(post["x"].cov, np.einsum("titj->tij", cov), atol=1e-10)
    assert_allclose(post.log_evidence, evidence, rtol=1e-12)


def test_equal_entries_do_not_part_the_two_passes():
    A, C = 0.5 * np.eye(4), np.full((1, 4), 0.1)
    holds(A, np.full((4, 4), 0.09), C, readings(np.random.default_rng(2), 9, 1), compiled=False)


def test_graphs_that_differ_only_in_the_rank_of_their_noise_share_no_answer():
    rng = np.random.default_rng(3)
    A, Q, C = innovations_model(rng, 3, 1, sparse=False)
    y = readings(rng, 8, 1)
    for noise in (Q, Q + np.diag([0.0, 1.0, 0.0]), Q + np.eye(3), Q):
        holds(A, noise, C, y, compiled=False)


def test_a_parameter_may_start_singular_and_gain_rank():
    rng = np.random.default_rng(4)
    A, Q, C = innovations_model(rng, 3, 1, sparse=True)
    y, g = readings(rng, 8, 1), drawn(A, fg.Parameter("Q", Q), C)
    post = fg.infer(g, {"y": y}, parameters={"Q": np.eye(3)})
    assert_allclose(post.log_evidence, dense(A, np.eye(3), C, y)[2])


def test_posterior_draws_have_the_posterior_spread():
    rng = np.random.default_rng(5)
    A, Q, C = innovations_model(rng, 3, 1, sparse=True)
    y = readings(rng, 6, 1)
    draws = fg.infer(drawn(A, Q, C), {"y": y}).sample(4000, seed=0)["x"].values
    mean, cov, _ = dense(A, Q, C, y)
    assert_allclose(draws.mean(0), mean, atol=0.1)
    assert_allclose(np.cov(draws.reshape(4000, -1).T), cov.reshape(18, 18), atol=0.06 * cov.max())
