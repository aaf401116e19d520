"""Planning under doubt: bounds on partially observed problems, and costs against closed loops.

python benchmarks/beliefs.py [bounds] [costs] [adaptive] [latency]
"""

import sys
import time
import warnings

import numpy as np

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Cost, MatrixNormalWishart, Normal, Regression


def process(moves, readings, costs):
    """Return the graph of moves (s, a, s'), readings (s', a, o) and costs (s, a)."""
    g, (states, actions) = fg.Graph(), np.shape(costs)
    s, a = g.discrete("s", states, "time"), g.discrete("a", actions, "time")
    o = g.discrete("o", readings.shape[-1], "time")
    return g.add(
        Categorical(s.first, np.full(states, 1 / states)),
        Categorical(s, fg.select(moves, s.prev, a.prev)),
        Categorical(o, fg.select(readings, s, a.prev)),
        Cost([s, a], costs),
    )


def tiger():
    moves, readings = np.full((2, 2, 3, 2), 0.5)
    moves[:, 0], readings[:, 0] = np.eye(2), [[0.85, 0.15], [0.15, 0.85]]
    return process(moves, readings, [[1, 100, -10], [1, -10, 100]])


def random_process(seed, readings, concentration):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.full(50, concentration), (50, 4))
    sensor = rng.dirichlet(np.full(readings, max(concentration, 0.3)), (50, 4))
    return process(moves, sensor, rng.random((50, 4)))


def solved(graph, horizon):
    began = time.process_time()
    with warnings.catch_warnings(action="ignore", category=fg.ConvergenceWarning):
        lower, upper = fg.plan(graph, "a", horizon, discount=0.95, compiled=False).bounds
    return upper, (upper - lower) / abs(upper), time.process_time() - began


def bounds():
    print(
        "tiger, optimum -19.3714: cost {:.4f}, gap {:.3%}, {:.2f} s".format(*solved(tiger(), 400))
    )
    for readings, concentration in (5, 1.0), (10, 1.0), (5, 0.1), (5, 0.03):
        found = [solved(random_process(seed, readings, concentration), 200) for seed in range(3)]
        _, gap, seconds = np.max(found, 0)
        print(
            f"50 states, 4 actions, {readings} readings, Dirichlet({concentration}) moves: "
            f"worst gap of 3 {gap:.2%}, in {seconds:.1f} s"
        )


def cart(gains, moves):
    g = fg.Graph()
    s, x = g.discrete("s", len(gains), "time"), g.real("x", 2, "time")
    u, y = g.input("u", 1, "time"), g.real("y", 1, "time")
    B = np.multiply.outer(gains, [[0.0], [0.5]])
    return g.add(
        Categorical(s.first, np.full(len(gains), 1 / len(gains))),
        Categorical(s, fg.select(moves, s.prev)),
        Normal(x.first, [3.0, 0.0], cov=0.0),
        Normal(x, [[1.0, 0.5], [0.0, 1.0]] @ x.prev + fg.select(B, s) @ u.prev, cov=0.01),
        Normal(y, x[0], cov=0.04),
        Cost(x),
        Cost(u, 0.1),
    )


def costs(runs=100, steps=30):
    """Compare a plan's promise with what a controller pays, which replans at every step."""
    for name, graph, options in [
        ("one mode", cart([1.0], [[1.0]]), {}),
        ("one mode, limited input", cart([1.0], [[1.0]]), {"limits": 1.0}),
        ("grip or slip", cart([1.0, 0.3], [[0.9, 0.1], [0.2, 0.8]]), {}),
        ("unknown sign", cart([1.0, -1.0], np.eye(2)), {}),
        (
            "unknown sign, no probing",
            cart([1.0, -1.0], np.eye(2)),
            {"schedule": schedules.DynamicProgramming()},
        ),
    ]:
        policy = fg.plan(graph, "u", steps, **options)
        pilot = fg.Controller(graph, "u", steps, **options)
        paid = [fg.simulate(pilot, graph, steps, seed=i).cost.sum().item() for i in range(runs)]
        print(
            f"{name}: nominal {policy.nominal_cost:.2f}, cost {policy.cost:.2f}, "
            f"paid {np.mean(paid):.2f} +- {np.std(paid) / runs**0.5:.2f}"
        )


def latency(steps=2000):
    """Time each act on a cart whose actuator now and then reverses, so that it often probes."""
    graph = cart([1.0, -1.0], [[0.97, 0.03], [0.03, 0.97]])
    readings = fg.simulate(fg.Controller(graph, "u", 20), graph, steps, seed=0)["y"].values
    pilot, seconds = fg.Controller(graph, "u", 20), []
    for reading in readings:
        began = time.thread_time()
        pilot.act(reading)
        seconds.append(time.thread_time() - began)
    found = 1e3 * np.quantile(seconds[1:], [0.1, 0.5, 0.9, 0.999])
    print(
        "an act's 10%, 50%, 90% and 99.9% points: {:.2f}, {:.2f}, {:.2f}, {:.2f} ms".format(*found)
    )


def adaptive(plants=20, steps=150):
    """Compare a controller that starts from a prior of zero with one that knows the plant."""
    ratios = []
    for seed in range(plants):
        rng = np.random.default_rng(seed)
        A, B = rng.normal(size=(3, 3)), rng.normal(size=(3, 2))
        A *= 1.05 / abs(np.linalg.eigvals(A)).max()
        graphs = fg.Graph(), fg.Graph()
        for g, known in zip(graphs, (False, True), strict=True):
            x, u = g.real("x", 3, "time"), g.input("u", 2, "time")
            g.add(Normal(x.first, 0.0, cov=1.0), Cost(x), Cost(u, 0.1))
            if known:
                g.add(Normal(x, A @ x.prev + B @ u.prev, cov=0.01))
            else:
                theta = g.random("theta")
                g.add(MatrixNormalWishart(theta, 0.0, 0.01, dof=5, scatter=0.05))
                g.add(Regression(x, theta, on=[x.prev, u.prev]))
        runs = [fg.simulate(fg.Controller(g, "u", 20), graphs[1], steps, seed=seed) for g in graphs]
        ratios.append(np.divide(*(run.cost[50:].mean().item() for run in runs)))
    median, worst = np.median(ratios), max(ratios)
    print(f"cost after 50 steps, to that with the plant known: {median=:.3f}, {worst=:.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bounds, costs, adaptive, latency)}
    for name in sys.argv[1:] or parts:
        parts[name]()
