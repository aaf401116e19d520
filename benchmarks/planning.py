"""How well plans and nonlinear filters do, over many seeds: ``python benchmarks/planning.py``."""

import numpy as np
from scipy.optimize import lsq_linear
from tqdm import trange

import factorgraph as fg
from factorgraph import schedules
from factorgraph.models.plants.pendulum import Pendulum
from factorgraph.nodes import Cost, Nonlinear, Normal


def limited_plans(trials=300, n=3, m=2, horizon=15):
    g = fg.Graph()
    x, u = g.real("x", n, "time"), g.input("u", m, "time")
    move = fg.Parameter("A", np.eye(n)) @ x.prev + fg.Parameter("B", np.ones((n, m))) @ u.prev
    g.add(Normal(x, move, cov=0.1), Cost(x), Cost(u, 0.01))
    excess = []
    for seed in trange(trials, desc="limits", leave=False):
        rng = np.random.default_rng(1000 + seed)
        A, B, start = rng.normal(size=(n, n)), rng.normal(size=(n, m)), 5 * rng.normal(size=n)
        A *= rng.uniform(0.7, 1.3) / abs(np.linalg.eigvals(A)).max()
        rows, free = [np.zeros((n, horizon * m))], [start]
        for t in range(horizon - 1):
            rows.append(A @ rows[-1] + B @ np.eye(m, horizon * m, t * m))
            free.append(A @ free[-1])
        matrix = np.vstack([*rows, 0.1 * np.eye(horizon * m)])
        best = lsq_linear(
            matrix, -np.hstack([*free, np.zeros(horizon * m)]), (-1, 1), "bvls", 1e-14
        )
        policy = fg.plan(g, u, horizon, start, limits=1.0, parameters={"A": A, "B": B})
        excess.append(policy.nominal_cost / best.cost - 1)
    print(f"limits: worst excess cost over bounded least squares {max(excess):.1e} in {trials}")


def swing_ups(trials=40):
    g = fg.Graph()
    x, u, y = g.real("x", 2, "time"), g.input("u", 1, "time"), g.real("y", 3, "time")
    g.add(
        Normal(x.first, 0.0, cov=0.1),
        Nonlinear(x, Pendulum.dynamics, x.prev, u.prev, cov=1e-4),
        Nonlinear(y, Pendulum.output, x, cov=0.02**2),
        Cost(y - Pendulum.UPRIGHT, [300.0, 300.0, 3.0]),
        Cost(u),
    )
    planners = {
        "default": (20, None),
        "no restarts": (20, schedules.Iterated(15, restarts=0, tol=1e-4)),
        "3 steps": (3, None),
    }
    for name, (ahead, schedule) in planners.items():
        up = 0
        for seed in trange(trials, desc=name, leave=False):
            pilot = fg.Controller(g, u, ahead + 1, schedule=schedule, limits=3.0, seed=seed)
            up += (np.cos(Pendulum(seed=seed).trial(pilot)[-20:, 0]) < -np.cos(0.3)).all()
        print(f"pendulum, {name}: upright in {up} of {trials}")


def bearings(trials=100, length=60):
    """A target that drifts past a sensor of coarse range and fine bearing."""
    F, noise = np.eye(4) + np.eye(4, k=2), [0.0, 0.0, 0.01, 0.01]

    def polar(position):
        return [np.hypot(position[0], position[1]), np.arctan2(position[1], position[0])]

    def graph(**options):
        g = fg.Graph()
        x, y = g.real("x", 4, "time"), g.real("y", ["range", "bearing"], "time")
        return g.add(
            Normal(x.first, [-20.0, 5.0, 0.7, 0.0], cov=[25.0, 25.0, 0.04, 0.04]),
            Normal(x, F @ x.prev, cov=noise),
            Nonlinear(y, polar, x[:2], cov=[9.0, 0.03**2], angles="bearing", **options),
        )

    drawn = fg.sample(graph(), n=trials, sizes={"time": length}, seed=0)
    filters = {
        "linearise": (graph(method="linearise"), schedules.Filter()),
        "linearise, 5 iterations": (graph(method="linearise", iterations=5), schedules.Filter()),
        "sigma": (graph(), schedules.Filter()),
        "sigma, 5 iterations": (graph(iterations=5), schedules.Filter()),
        "5000 particles": (graph(), schedules.Particles(5000)),
    }
    for name, (g, schedule) in filters.items():
        miss = fg.infer(g, {"y": drawn["y"]}, schedule)["x"].mean - drawn["x"]
        errors = np.sqrt((miss[..., :2] ** 2).sum("x").mean("time"))
        print(f"tracking, {name}: median {np.median(errors):.2f}, worst {errors.values.max():.2f}")


if __name__ == "__main__":
    limited_plans()
    swing_ups()
    bearings()
