"""Many readings with independent noise, against the dense posterior of all the states."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.engine import linalg
from factorgraph.nodes import Categorical, Normal

N, P = 2, 13
A = np.array([[0.9, 0.2], [-0.1, 0.8]])


def sensors(seed, steps=6, p=P):
    rng = np.random.default_rng(seed)
    y = np.where(rng.random((steps, p)) < 0.3, np.nan, rng.normal(size=(steps, p)))
    y[2] = np.nan
    return rng.normal(size=(p, N)), rng.uniform(0.1, 2.0, p), y


def drawn(C, R, prior=1.0):
    g = fg.Graph()
    x, y = g.real("x", N, over="time"), g.real("y", len(C), over="time")
    g.add(Normal(x, A @ x.prev, 0.5), Normal(y, C @ x, R))
    return g.add(Normal(x.first, 0.0, prior)) if prior else g


def holds(post, C, variances, y, prior=1.0):
    steps, seen = len(y), ~np.isnan(y.ravel())
    D = np.eye(steps * N) - np.kron(np.eye(steps, k=-1), A)
    noise = np.r_[[prior or np.inf] * N, [0.5] * (N * steps - N), np.tile(variances, steps)[seen]]
    rows = np.vstack([D, np.kron(np.eye(steps), C)[seen]]) / np.sqrt(noise)[:, None]
    right = np.r_[np.zeros(steps * N), y.ravel()[seen]] / np.sqrt(noise)
    mean, (square,), *_ = np.linalg.lstsq(rows, right)
    U = np.linalg.qr(rows, "r")
    cov = scipy.linalg.cho_solve((U, False), np.eye(len(U))).reshape(steps, N, steps, N)
    logs = np.log(2 * np.pi * noise[noise < np.inf]).sum() - len(U) * np.log(2 * np.pi)
    assert_allclose(post["x"].mean, mean.reshape(steps, N), atol=1e-8)
    assert_allclose(post["x"].cov, np.einsum("titj->tij", cov), atol=1e-9)
    assert_allclose(post.log_evidence, -(square + logs) / 2 - np.log(abs(U.diagonal())).sum())


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([None, 1.0, 1e9]), st.booleans(), st.booleans())
def test_any_prior_and_any_precision(seed, prior, as_matrix, precise):
    C, variances, y = sensors(seed)
    variances[0] *= 1e-10 if precise else 1.0
    g = drawn(C, np.diag(variances) if as_matrix else variances, prior)
    holds(fg.infer(g, {"y": y}, compiled=False), C, variances, y, prior)


def test_compiled_from_a_flat_start():
    C, variances, y = sensors(0)
    holds(fg.infer(drawn(C, variances, None), {"y": y}, compiled=True), C, variances, y, None)


def test_separate_sensors_and_the_gaps_in_one():
    C, variances, y = sensors(1)
    g = fg.Graph()
    x = g.real("x", N, over="time")
    g.add(Normal(x.first, 0.0, 1.0), Normal(x, A @ x.prev, 0.5))
    g.add(*(Normal(g.real(f"y{i}", 1, "time"), C[[i]] @ x, variances[i]) for i in range(P)))
    post = fg.infer(g, {f"y{i}": y[:, i] for i in range(P)}, compiled=False)
    holds(post, C, variances, y)
    assert_allclose(post["y0"].mean[2], C[0] @ post["x"].mean[2].values)


@pytest.mark.parametrize("least", [0.0, 1.0])
def test_modes_and_an_exact_sensor_answer_as_with_a_full_covariance(least):
    C, variances, y = sensors(2)
    variances[0] = least

    def answer(*noises):
        g = fg.Graph()
        s, x, z = g.discrete("s", 2, "time"), g.real("x", N, "time"), g.real("y", P, "time")
        R = fg.Parameter("R", np.stack(noises))
        g.add(Categorical(s, [0.4, 0.6]), Normal(x.first, 0.0, 1.0), Normal(x, A @ x.prev, 0.5))
        post = fg.infer(g.add(Normal(z, C @ x, fg.select(R, s))), {"y": y}, compiled=False)
        return np.r_[post["x"].mean.values.ravel(), post["s"].probs[:, 0], post.log_evidence]

    full = answer(np.diag(variances), np.diag(3 * variances))
    assert_allclose(answer(variances, 3 * variances), full, atol=1e-9)


def test_no_step_factors_the_covariance_of_all_the_readings(monkeypatch):
    sizes, factor = [], linalg.cholesky

    def noted(matrix, *args, **options):
        sizes.append(matrix.shape[-2])
        return factor(matrix, *args, **options)

    monkeypatch.setattr(linalg, "cholesky", noted)
    C, variances, y = sensors(3)
    fg.infer(drawn(C, np.diag(variances)), {"y": y}, compiled=False)
    assert max(sizes) == 2 * N
