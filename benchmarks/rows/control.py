"""Planning and receding-horizon control, against the same recursions written in NumPy."""

import functools
import itertools
import math

import numpy as np
from contest import Contest, Row
from scipy import sparse

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Cost, Nonlinear, Normal, SoftmaxGate

STEPS = 200


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def riccati(modes, n, m, horizon):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(modes, n, n)) / n**0.5, rng.normal(size=(modes, n, m))
    P = rng.dirichlet(np.ones(modes), modes)
    g = fg.Graph()
    s, x, u = g.discrete("s", modes, "time"), g.real("x", n, "time"), g.input("u", m, "time")
    g.add(
        Categorical(s, fg.select(P, s.prev)),
        Normal(x, fg.select(A, s) @ x.prev + fg.select(B, s) @ u.prev, cov=0.1),
        Cost(x),
        Cost(u),
    )
    G = np.concatenate([A, B], -1)

    def by_hand():
        V, gains = np.eye(n), [np.zeros((modes, m, n))]
        for _ in range(horizon - 1):
            Q = np.eye(n + m) + (P @ (G.mT @ V @ G).reshape(modes, -1)).reshape(modes, n + m, -1)
            gains.append(-np.linalg.solve(Q[:, n:, n:], Q[:, n:, :n]))
            V = Q[:, :n, :n] + Q[:, :n, n:] @ gains[-1]
            V = (V + V.mT) / 2
        return np.array(gains[::-1])

    return Contest(lambda: fg.plan(g, u, horizon).gain.values, {"numpy": by_hand}, close)


def random_moves(states, actions):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions))


def drifting_moves(states, actions):
    """Each action pushes along a line, through noise with heavy tails: dense, and slow to mix."""
    at = np.arange(states)
    P = 1 / (1 + (at - at[:, None, None] - np.linspace(-3, 3, actions)[:, None]) ** 2) ** 2
    return P / P.sum(-1, keepdims=True), random_moves(states, actions)[1]


def grid_moves(states, actions):
    """A square grid, on which one move in five slips sideways. Its goal leads to any cell."""
    side, P = math.isqrt(states), np.zeros((states, actions, states))
    ways, cells = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]]), np.arange(states)
    for a, (turn, chance) in itertools.product(range(actions), [(0, 0.8), (1, 0.1), (-1, 0.1)]):
        to = np.clip(np.transpose(np.divmod(cells, side)) + ways[(a + turn) % 4], 0, side - 1)
        P[cells, a, to @ [side, 1]] += chance
    P[-1] = 1 / states
    return P, np.repeat(cells[:, None] < states - 1, actions, 1) * 1.0


def value_iteration(moves, states, actions, horizon):
    P, costs = moves(states, actions)
    g = fg.Graph()
    s, a = g.discrete("s", states, "time"), g.discrete("a", actions, "time")
    g.add(Categorical(s, fg.select(P, s.prev, a.prev)), Cost([s, a], costs))
    rows, paid = P.swapaxes(0, 1).reshape(-1, states), costs.T.copy()

    def by_hand(rows):
        values = [np.zeros(states)]
        for _ in range(horizon):
            values.append((paid + (rows @ values[-1]).reshape(paid.shape)).min(0))
        return np.array(values[:0:-1])

    peers = {"numpy": functools.partial(by_hand, rows)}
    if not P.all():
        peers["scipy.sparse"] = functools.partial(by_hand, sparse.csr_array(rows))
    return Contest(lambda: fg.plan(g, a, horizon).value.values, peers, close)


def chaotic_map(modes):
    """The map ``1.9 x - x^3``, as tangents that a gate blends."""
    knots, g = np.linspace(-1.8, 1.8, modes), fg.Graph()
    A = np.array([[[1.9 - 3 * k**2, 1.0], [0.5, 0.0]] for k in knots])
    C, sharp = np.array([[0.2, 0.3], [0.6, -0.5], [-0.1, 1.2]]), 0.3 * modes**2
    s, x = g.discrete("s", modes, "time"), g.real("x", 2, "time")
    u, y = g.input("u", 1, "time"), g.real("y", 3, "time")
    move = fg.select(A, s) @ x.prev + [[1.0], [0.0]] @ u.prev
    g.add(
        Categorical(s.first, np.full(modes, 1 / modes)),
        SoftmaxGate(s, x.prev, np.outer(sharp * knots, [1, 0]), -sharp * knots**2 / 2),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, move + fg.select(np.outer(2 * knots**3, [1, 0]), s), cov=0.05**2),
        Normal(y, C @ x, cov=0.1**2),
        Cost(y, 40.0),
        Cost(u),
    )
    return g, C


def true_step(x, u):
    return np.array([1.9 * x[0] - x[0] ** 3 + x[1] + u, 0.5 * x[0]])


class Sampler:
    """The usual path-integral controller: an extended Kalman filter, and 256 sampled paths."""

    def __init__(self, C, ahead):
        self.C, self.rng, self.inputs = C, np.random.default_rng(0), np.zeros(ahead)
        self.mean, self.cov = np.zeros(2), np.eye(2)

    def act(self, y):
        C, m, V = self.C, self.mean, self.cov
        gain = np.linalg.solve(C @ V @ C.T + 0.01 * np.eye(3), C @ V).T
        m, V = m + gain @ (y - C @ m), V - gain @ C @ V
        tries = self.inputs[:, None] + self.rng.normal(0, 0.5, (len(self.inputs), 256))
        x, cost = np.repeat(m[:, None], 256, 1), 0.0
        for u in tries:
            x = np.clip(true_step(x, u), -3, 3)
            cost = cost + 20 * ((C @ x) ** 2).sum(0) + u**2 / 2
        weights = np.exp(cost.min() - cost)
        u, *rest = tries @ weights / weights.sum()
        F = np.array([[1.9 - 3 * m[0] ** 2, 1.0], [0.5, 0.0]])
        self.inputs, self.mean = np.array([*rest, 0.0]), true_step(m, u)
        self.cov = F @ V @ F.T + 0.05**2 * np.eye(2)
        return np.array([u])


def acting(modes, ahead):
    g, C = chaotic_map(modes)
    noise = np.random.default_rng(0).normal(size=(STEPS, 5)) * [0.05, 0.05, 0.1, 0.1, 0.1]

    def loop(pilot, x):
        squares = 0.0
        for row in noise:
            x[:] = true_step(x, pilot.act(C @ x + row[2:])[0]) + row[:2]
            squares += x @ x
        return (squares / STEPS) ** 0.5

    def both_hold(*errors):
        assert max(errors) < 0.5, errors

    # Open-loop samples lose a chaotic plant over 20 steps, so the yardstick always looks 3 ahead.
    pilots = fg.Controller(g, "u", ahead + 1), Sampler(C, 3)
    ours, theirs = (functools.partial(loop, pilot, np.array([0.3, 0.0])) for pilot in pilots)
    return Contest(ours, {"numpy sampling, 3 ahead": theirs}, both_hold)


def growth(x):
    return 0.5 * x + 25 * x / (1 + x * x)


def particles(count, length):
    g = fg.Graph()
    x, y = g.real("x", 1, "time"), g.real("y", 1, "time")
    g.add(
        Normal(x.first, 0.0, cov=1.0),
        Nonlinear(x, growth, x.prev, cov=10.0),
        Nonlinear(y, lambda x: x * x / 20, x, cov=1.0),
    )
    readings = fg.sample(g, sizes={"time": length}, seed=0)["y"].values[:, 0]

    def bootstrap():
        rng, evidence = np.random.default_rng(0), -length * np.log(2 * np.pi) / 2
        cloud, moments = rng.standard_normal(count), []
        for reading in readings:
            weights = np.exp(-((reading - cloud * cloud / 20) ** 2) / 2)
            evidence, weights = evidence + np.log(weights.mean()), weights / weights.sum()
            moments.append((weights @ cloud, weights @ (cloud * cloud)))
            chosen = np.searchsorted(
                weights.cumsum()[:-1], (np.arange(count) + rng.random()) / count
            )
            cloud = growth(cloud[chosen]) + rng.normal(0, 10**0.5, count)
        return evidence

    return Contest(
        lambda: fg.infer(g, {"y": readings}, schedules.Particles(count)).log_evidence,
        {"numpy": bootstrap},
        functools.partial(np.testing.assert_allclose, rtol=0.02),
    )


ROWS = [
    Row("plan, Riccati (4, 2), horizon 50", None, functools.partial(riccati, 1, 4, 2, 50)),
    Row("plan, Riccati (64, 16), horizon 200", None, functools.partial(riccati, 1, 64, 16, 200)),
    Row("plan, 8 modes (8, 2), horizon 1000", None, functools.partial(riccati, 8, 8, 2, 1000)),
    Row(
        "plan, 20 states, 4 actions, horizon 100",
        None,
        functools.partial(value_iteration, random_moves, 20, 4, 100),
    ),
    Row(
        "plan, 1000 states, 4 actions, horizon 50",
        1.5,
        functools.partial(value_iteration, random_moves, 1000, 4, 50),
    ),
    Row(
        "plan, 1000 states that mix slowly, 4 actions, horizon 50",
        1.5,
        functools.partial(value_iteration, drifting_moves, 1000, 4, 50),
    ),
    Row(
        "plan, sparse grid of 1024 states, 4 actions, horizon 100",
        1.5,
        functools.partial(value_iteration, grid_moves, 1024, 4, 100),
    ),
    # The yardstick knows the true plant and has no modes. The aim is a 1 kHz loop, not to beat it.
    Row("act, 10 gated modes, 3 steps ahead", None, functools.partial(acting, 10, 3), STEPS),
    Row("act, 20 gated modes, 20 steps ahead", None, functools.partial(acting, 20, 20), STEPS),
    Row("particle filter, 1000 particles, T=500", None, functools.partial(particles, 1000, 500)),
]
