"""Extended Kalman smoothers, on plants that are written as plain functions."""

import functools

import numpy as np
from contest import Contest, Row
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.nodes import Nonlinear, Normal
from rows.chains import jax64

DT = 0.01


def double_pendulum(np):
    """Two damped links and two drifting gyro biases, seen by a camera and the gyros."""

    def move(x):
        a, b, da, db = x[:4]
        s, c = np.sin(a - b), np.cos(a - b)
        first, second = -(db**2) * s - 19.62 * np.sin(a), da**2 * s - 9.81 * np.sin(b)
        dda, ddb = (first - c * second) / (2 - c**2), (2 * second - c * first) / (2 - c**2)
        return x + DT * np.array([da, db, dda - 2 * da, ddb - 2 * db, -x[4], -x[5]])

    def sense(x):
        tip = np.array([np.sin(x[0]) + np.sin(x[1]), -np.cos(x[0]) - np.cos(x[1])])
        return np.concatenate([tip, x[2:4] + x[4:]])

    return move, sense, 6, 4


def quadrotor(np):
    """A rigid body under a hover controller, with ranges to three beacons and three gyros."""
    inertia, beacons = np.array([0.8, 1.0, 1.5]), 3.0 * np.eye(3) + 1.0

    def move(x):
        position, velocity, angles, rates = x[:3], x[3:6], x[6:9], x[9:]
        (sr, sp, sy), (cr, cp, cy) = np.sin(angles), np.cos(angles)
        up = np.array([cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr])
        turning = np.array(
            [[1.0, sr * sp / cp, cr * sp / cp], [0.0, cr, -sr], [0.0, sr / cp, cr / cp]]
        )
        drag = 0.3 * velocity * np.linalg.norm(velocity)
        push = 9.81 * (up - np.array([0.0, 0.0, 1.0])) - drag - 2 * position - 2 * velocity
        torque = -8 * angles - 4 * rates - np.cross(rates, inertia * rates)
        return x + DT * np.concatenate([velocity, push, turning @ rates, torque / inertia])

    def sense(x):
        return np.concatenate([np.linalg.norm(beacons - x[:3], axis=1), x[9:]])

    return move, sense, 12, 6


def graph(plant, method="linearise"):
    move, sense, n, p = plant(np)
    g = fg.Graph()
    x, y = g.real("x", n, "time"), g.real("y", p, "time")
    return g.add(
        Normal(x.first, 0.1, cov=0.01),
        Nonlinear(x, move, x.prev, cov=1e-3, method=method),
        Nonlinear(y, sense, x, cov=0.01, method=method),
    )


def extended(plant, length):
    jax = jax64()
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_smoother

    g, (move, sense, n, p) = graph(plant), plant(jax.numpy)
    y = fg.sample(g, sizes={"time": length}, seed=0)["y"].values
    start = np.full(n, 0.1), 0.01 * np.eye(n)
    params = ParamsNLGSSM(*start, move, 1e-3 * np.eye(n), sense, 0.01 * np.eye(p))

    @jax.jit
    def smoother(readings):
        found = extended_kalman_smoother(params, readings)
        return found.smoothed_means, found.smoothed_covariances

    def ours():
        post = fg.infer(g, {"y": y})
        return post["x"].mean, post["x"].cov

    def agree(ours, theirs):  # dynamax adds 1e-9 to each matrix that it solves with
        for a, b in zip(ours, theirs, strict=True):
            assert_allclose(a, b, atol=1e-5)

    held = jax.numpy.asarray(y)
    return Contest(ours, {"dynamax": lambda: jax.block_until_ready(smoother(held))}, agree)


ROWS = [
    Row(
        f"Extended Kalman smoother, {n} states, T=5,000",
        3,
        functools.partial(extended, plant, 5000),
    )
    for n, plant in ((6, double_pendulum), (12, quadrotor))
]
