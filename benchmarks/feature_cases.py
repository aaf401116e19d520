"""The models that `features.py` times, each with data of any size.

A case takes a random generator and a size, and returns a function that builds the graph, and the
data. The data are made by NumPy alone, so that making them compiles nothing.
"""

import math

import numpy as np
import pandas as pd
import xarray as xr
from rows.chains import random_system, with_gaps

import factorgraph as fg
from factorgraph import models, nodes
from factorgraph.nodes import Categorical, Cost, Normal


def states(rng, A, length, scale=1.0):
    x = scale * rng.normal(size=(length, len(A)))
    for t in range(1, length):
        x[t] += A @ x[t - 1]
    return x


def sticky(modes):
    return np.full(modes, 1 / modes), 0.9 * np.eye(modes) + 0.1 / modes


def linear(rng, length, n=5, modes=1, flat=False, fitted=False):
    """A random system of n states, with half as many outputs and a tenth of them missing."""
    p = n // 2
    A, Q, C, R = random_system(rng, n, p, (modes,) * (modes > 1))

    def build():
        noises = (fg.Parameter("Q", Q), fg.Parameter("R", R)) if fitted else (Q, R)
        system = {"A": A, "Q": noises[0], "C": C, "R": noises[1], "cov": None if flat else 1.0}
        if modes > 1:
            return models.switching(*sticky(modes), **system)
        return models.linear_gaussian(**system)

    return build, {"y": with_gaps(rng, rng.normal(0, 3, (length, p)), 0.1)}


def batch(rng, count):
    build, _ = linear(rng, 1)
    y = with_gaps(rng, rng.normal(size=(count, 200, 2)), 0.1)
    return build, {"y": xr.DataArray(y, dims=("series", "time", "y"))}


def sensors(rng, length, count=24):
    rows = rng.normal(size=(count, 1, 4))

    def build():
        g = fg.Graph()
        x = g.real("x", 4, over="time")
        g.add(Normal(x.first, 0.0, 1.0), Normal(x, 0.9 * x.prev, 1.0))
        return g.add(*(Normal(g.real(f"y{i}", 1, "time"), C @ x, 1.0) for i, C in enumerate(rows)))

    return build, {f"y{i}": with_gaps(rng, rng.normal(size=length), 0.1) for i in range(count)}


def seasonal(rng, days):
    """Daily readings with a weekly pattern, of which a twentieth of the rows are absent."""
    level, week = rng.normal(0, 0.3, days).cumsum(), rng.normal(0, 2, 7)
    y = level + week[np.arange(days) % 7] + rng.normal(size=days)
    y = pd.Series(y, pd.date_range("1900", periods=days))[rng.random(days) > 0.05]
    return lambda: models.structural("level", 7, step="1D"), {"y": y}


def arima(rng, length):
    x = states(rng, np.array([[0.9, -0.4], [1, 0]]), length, [1, 0])
    return lambda: models.arima((2, 1, 1)), {"y": (x @ [1, 0.5]).cumsum()}


def factors(rng, length):
    y = states(rng, np.array([[0.8]]), length) * np.linspace(0.5, 1.5, 6)
    return lambda: models.dynamic_factor(6, 1, 1), {"y": y + rng.normal(size=y.shape)}


def regimes(rng, length):
    def build():
        start, moves = sticky(3)
        means, covs = fg.Parameter("means", [-1.0, 0.5, 2.0]), fg.Parameter("covs", np.ones(3))
        return models.hidden_markov(start, fg.Parameter("P", moves), means=means, covs=covs)

    s = (rng.integers(3, size=length) * (rng.random(length) < 0.1)).cumsum() % 3
    return build, {"y": rng.normal(3.0 * s - 3)}


def readings(node, draw):
    """Return the case of an autoregression that is read through `node`, and simulated by `draw`."""

    def case(rng, length):
        def build():
            g = fg.Graph()
            x, y = g.real("x", over="time"), g.real("y", 3, over="time")
            move = Normal(x, fg.Parameter("a", 0.5) * x.prev, fg.Parameter("q", 0.3))
            return g.add(Normal(x.first, 0.0, 1.0), move, node(y, x + fg.Parameter("b", 0.0)))

        mean = 1 + states(rng, np.array([[0.9]]), length, 0.3) * np.ones(3)
        return build, {"y": with_gaps(rng, draw(rng, mean), 0.05)}

    return case


counts = readings(lambda *ports: nodes.Poisson(*ports), lambda rng, x: rng.poisson(np.exp(x)))
heavy_tails = readings(
    lambda *ports: nodes.StudentT(*ports, scale=0.5, dof=3),
    lambda rng, x: x + 0.5 * rng.standard_t(3, x.shape),
)


def pendulum(x, k):
    return np.array([x[1], -k * np.sin(x[0]) - 0.5 * x[1]])


def sde(rng, length, nonlinear=False):
    """A damped spring or pendulum, shaken by noise and read at uneven times."""

    def build():
        k, q = fg.Parameter("k", 2.0), fg.Parameter("q", 0.3)
        g = fg.Graph()
        x, y = g.real("x", 2, over="time"), g.real("y", over="time")
        drift = (pendulum, x.prev, k) if nonlinear else (fg.array([[0, 1], [-k, -0.5]]) @ x.prev,)
        move = nodes.SDE(x, *drift, diffusion=[0, q])
        return g.add(Normal(x.first, 0.0, 0.1), move, Normal(y, x[0], 0.01))

    ticks = rng.integers(2, 20, length).cumsum()
    fine = states(rng, np.array([[1, 0.02], [-0.06, 0.9888]]), ticks[-1] + 1, [0, 0.05])
    return build, {"y": pd.Series(rng.normal(fine[ticks, 0], 0.1), 0.02 * ticks)}


def nonlinear(rng, length, n=2):
    A, Q, C, R = random_system(rng, n, n // 2)

    def build():
        g = fg.Graph()
        x, y = g.real("x", n, over="time"), g.real("y", n // 2, over="time")
        move = nodes.Nonlinear(x, lambda x: A @ (0.7 * x + 0.3 * np.tanh(x)), x.prev, cov=Q)
        return g.add(Normal(x.first, 0.0, 1.0), move, Normal(y, C @ x, R))

    return build, {"y": states(rng, 0.8 * A, length) @ C.T}


def called_back(rng, length):
    """Dynamics that use the `math` module, which cannot be traced."""

    def build():
        g = fg.Graph()
        x, y = g.real("x", 2, over="time"), g.real("y", over="time")
        move = nodes.Nonlinear(x, lambda x: [x[1], 0.9 * math.sin(x[0])], x.prev, cov=0.1)
        return g.add(Normal(x.first, 0.0, 1.0), move, Normal(y, x[0], 1.0))

    return build, {"y": rng.normal(size=length)}


def mixture(rng, count):
    """Points from three clusters, and priors over the parameters of four."""

    def build():
        g = fg.Graph()
        z, y = g.discrete("z", 4, over="point"), g.real("y", 2, over="point")
        weights, cluster = g.random("weights"), g.random("cluster", over="component")
        return g.add(
            nodes.Dirichlet(weights, 0.01),
            nodes.NormalWishart(cluster, mean=0.0, precision=0.01, dof=3, scatter=10.0),
            Categorical(z, weights),
            nodes.Regression(y, fg.select(cluster, z)),
        )

    return build, {"y": rng.normal(6 * np.eye(3, 2)[rng.integers(3, size=count)])}


def between(p, q):
    c, s, d = np.cos(p[2]), np.sin(p[2]), q - p
    return np.array([c * d[0] + s * d[1], c * d[1] - s * d[0], d[2]])


def poses(rng, count):
    """Laps of 50 poses, in which every fifth is also measured from the lap before."""
    turn = np.arange(count) * 2 * np.pi / 50
    truth = np.column_stack([10 * np.sin(turn), 10 - 10 * np.cos(turn), turn])
    a, b = np.r_[: count - 1, : count - 50 : 5], np.r_[1:count, 50:count:5]
    sd = np.array([0.05, 0.05, 0.005])

    def build():
        g = fg.Graph()
        x, y = g.real("x", 3, over="node"), g.real("y", 3, over="edge")
        moves = nodes.Nonlinear(y, between, x.at(a), x.at(b), cov=sd**2, angles=2)
        return g.add(moves, Normal(x.at(0), 0.0, cov=0.0))

    return build, {"y": rng.normal(between(truth[a].T, truth[b].T).T, sd)}


def network(rng, rows, count=12):
    """Variables of three states with two parents each, and cases with a tenth left empty."""
    names = ["x", *(f"v{i}" for i in range(1, count))]
    parents = [sorted({max(i - 2, 0), max(i - 1, 0)} - {i}) for i in range(count)]
    tables = [rng.dirichlet([1] * 3, (3,) * len(each)) for each in parents]
    drawn = np.zeros((count, rows), int)
    for i, (each, table) in enumerate(zip(parents, tables, strict=True)):
        drawn[i] = (rng.random((rows, 1)) > table[tuple(drawn[each])].cumsum(-1)).sum(-1)

    def build():
        g = fg.Graph()
        v = [g.discrete(name, 3) for name in names]
        for child, each, table in zip(v, parents, tables, strict=True):
            g.add(Categorical(child, fg.select(table, *(v[i] for i in each)) if each else table))
        return g

    return build, pd.DataFrame(with_gaps(rng, drawn.T, 0.1), columns=names)


def large_network(rng, count):
    return network(rng, 1, count)[0], {f"v{count - 1}": 0}


def plant(rng, n, modes=1, limit=None):
    """A random system with two inputs and quadratic costs, and perhaps a limit on its state."""
    A, Q, C, R = random_system(rng, n, n // 2, (modes,))
    B = rng.normal(size=(n, 2))

    def build():
        g = fg.Graph()
        x, u, y = g.real("x", n, "time"), g.input("u", 2, "time"), g.real("y", n // 2, "time")
        dynamics, noise = A[0], 0.01 * Q[0]
        if modes > 1:
            s, (start, moves) = g.discrete("s", modes, "time"), sticky(modes)
            g.add(Categorical(s.first, start), Categorical(s, fg.select(moves, s.prev)))
            dynamics, noise = fg.select(A, s), fg.select(0.01 * Q, s)
        g.add(Normal(x.first, 0.0, 0.1), Normal(x, dynamics @ x.prev + B @ u.prev, noise))
        g.add(Normal(y, C[0] @ x, 0.01 * R[0]), Cost(x - 2.0), Cost(u))
        return g if limit is None else g.add(nodes.Constraint(x[0], -limit, limit))

    return build


def hidden_process(rng, count):
    """A decision process with four actions, whose state is read through five symbols."""
    moves, sensor = rng.dirichlet([1] * count, (count, 4)), rng.dirichlet([1] * 5, count)
    costs = rng.random((count, 4))

    def build():
        g = fg.Graph()
        s, y, u = (g.discrete(*each, "time") for each in (("s", count), ("y", 5), ("u", 4)))
        return g.add(
            Categorical(s.first, np.full(count, 1 / count)),
            Categorical(s, fg.select(moves, s.prev, u.prev)),
            Categorical(y, fg.select(sensor, s)),
            Cost([s, u], costs),
        )

    return build


def unknown_plant():
    g = fg.Graph()
    x, u, theta = g.real("x", over="time"), g.input("u", over="time"), g.random("theta")
    prior = nodes.NormalGamma(theta, mean=0.0, precision=0.01, shape=2, rate=0.02)
    return g.add(prior, nodes.Regression(x, theta, on=[x.prev, u.prev]), Cost(x), Cost(u))


def record(rng, length):
    """The outputs and the input of a third-order plant, under a random input."""
    A, _, C, _ = random_system(rng, 3, 2)
    B, u, x = rng.normal(size=3), rng.normal(size=length), np.zeros((length, 3))
    for t in range(1, length):
        x[t] = 0.9 * A @ x[t - 1] + B * u[t - 1] + rng.normal(0, 0.05, 3)
    return rng.normal(x @ C.T, 0.1), u[:, None]
