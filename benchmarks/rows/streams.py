"""One update of a Kalman filter with its mean read, beside the libraries that run one online."""

import functools

import numpy as np
from contest import Contest, Row
from numpy.testing import assert_allclose

import factorgraph as fg
from rows.chains import jax64, linear_graph, random_system

UPDATES = 1000


def updates(n, p, read, gaps):
    import gtsam
    from dynamax.linear_gaussian_ssm.inference import _condition_on, _predict
    from filterpy.kalman import KalmanFilter

    jax, rng = jax64(), np.random.default_rng(1)
    A, Q, C, R = random_system(rng, n, p)
    # Each filter runs on from call to call. It forgets its start long before a call's last mean.
    readings = [None if rng.random() < gaps else y for y in rng.normal(size=(UPDATES, p))]
    live = fg.stream(linear_graph(A, Q, C, R))

    def ours():
        for y in readings:
            mean = read(live.update({"y": y})["x"])
        return mean

    kalman = KalmanFilter(n, p)
    kalman.x, kalman.F, kalman.Q, kalman.H, kalman.R = np.zeros(n), A, Q, C, R

    def with_filterpy():
        for y in readings:
            kalman.predict()
            kalman.update(y)
            mean = kalman.x
        return mean

    graph, B, u = gtsam.KalmanFilter(n), np.zeros((n, 1)), np.zeros(1)

    def with_gtsam():
        state = graph.init(np.zeros(n), np.eye(n))
        for y in readings:
            state = graph.predictQ(state, A, B, u, Q)
            state = state if y is None else graph.updateQ(state, C, y, R)
            mean = state.mean()
        return mean

    @jax.jit
    def step(mean, cov, y):
        mean, cov = _predict(mean, cov, A, B, np.zeros(n), Q, u)
        if y is None:
            return mean, cov
        return _condition_on(mean, cov, C, np.zeros((p, 1)), np.zeros(p), R, u, y)

    def with_dynamax():
        state = np.zeros(n), np.eye(n)
        for y in readings:
            state = step(*state, y)
            mean = np.asarray(state[0])
        return mean

    peers = {"filterpy": with_filterpy, "gtsam": with_gtsam, "dynamax": with_dynamax}
    return Contest(ours, peers, functools.partial(assert_allclose, rtol=1e-6, atol=1e-6))


def labelled(belief):
    return belief.mean


ROWS = [
    Row(
        f"Streaming update ({n}, {p}), {name}",
        target,
        functools.partial(updates, n, p, read, gaps),
        UPDATES,
    )
    for n, p, name, read, gaps, target in [
        (4, 2, "labelled mean", labelled, 0, 4),
        (4, 2, "plain mean", np.asarray, 0, 4),
        (16, 8, "labelled mean", labelled, 0, 2),
        (64, 32, "labelled mean", labelled, 0, 2),
        (64, 32, "a tenth of the readings missing", labelled, 0.1, 2),
    ]
]
