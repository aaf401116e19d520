"""Constrained plans against OSQP and IPOPT, and in the loop: ``python benchmarks/constraints.py``.

Name parts to run only those: linear, nonlinear, chance, latency.
"""

import sys
import time

import casadi
import numpy as np
import osqp
from rows.constrained import Car, Masses
from scipy import sparse
from scipy.optimize import linprog

import factorgraph as fg
from factorgraph.nodes import Constraint, Cost, Nonlinear, Normal


def linear_graph(n, m, rows):
    g = fg.Graph()
    x, u = g.real("x", n, "time"), g.input("u", m, "time")
    shapes = {"A": (n, n), "B": (n, m), "C": (rows, n), "top": rows, "rate": m, "q": n, "r": m}
    A, B, C, top, rate, q, r = (fg.Parameter(k, np.ones(shape)) for k, shape in shapes.items())
    g.add(Normal(x, A @ x.prev + B @ u.prev, cov=0.01), Cost(x, q), Cost(u, r))
    return g.add(Constraint(C @ x, -top, top), Constraint(u - u.prev, -rate, rate))


def linear(trials=300):
    """Random plants with bounds on mixed states, inputs and rates. Some have no solution."""
    graphs = {shape: linear_graph(*shape) for shape in [(2, 1, 1), (4, 2, 3), (8, 3, 4)]}
    gaps, actions, violations, wrong, infeasible, seed = [], [], [], 0, 0, 0
    while len(gaps) < trials:
        rng, seed = np.random.default_rng(seed), seed + 1
        (n, m, rows), T = list(graphs)[seed % 3], int(rng.integers(5, 40))
        A, B, C = rng.normal(size=(n, n)), rng.normal(size=(n, m)), rng.normal(size=(rows, n))
        A *= rng.uniform(0.6, 1.15) / abs(np.linalg.eigvals(A)).max()
        start, limit = 2 * rng.normal(size=n), rng.uniform(0.5, 3)
        top = rng.uniform(0.3, 1.2, rows) * abs(C @ A @ start).max()
        rate, q, r = (
            rng.uniform(0.3, 2, m),
            10 ** rng.uniform(-1, 2, n),
            10 ** rng.uniform(-2, 1, m),
        )
        given = {"A": A, "B": B, "C": C, "top": top, "rate": rate, "q": q, "r": r}
        begin = {"x": start, "u.prev": np.zeros(m)}
        policy = fg.plan(graphs[n, m, rows], "u", T, begin, limits=limit, parameters=given)

        eye, back = sparse.eye(T), sparse.eye(T, k=-1)
        moves = sparse.hstack([sparse.kron(back, A) - sparse.eye(T * n), sparse.kron(back, B)])
        parts = (
            sparse.kron(eye.tocsr()[1:], C),
            sparse.kron(sparse.vstack([eye, eye - back]), np.eye(m)),
        )
        bounded = sparse.block_diag(parts)
        fixed = np.r_[-start, np.zeros((T - 1) * n)]
        most = np.r_[np.tile(top, T - 1), np.full(T * m, limit), np.tile(rate, T)]
        both = sparse.vstack([bounded, -bounded])
        room = linprog(np.zeros(T * (n + m)), both, np.r_[most, most], moves, fixed, (None, None))
        wrong += policy.feasible != room.success
        if not room.success:
            infeasible += 1
            wrong += abs(policy.path["u"]).max().item() > limit
            continue
        peer, weights = osqp.OSQP(), sparse.diags(np.r_[np.tile(q, T), np.tile(r, T)], format="csc")
        peer.setup(
            weights, np.zeros(T * (n + m)), sparse.vstack([moves, bounded], "csc"),
            np.r_[fixed, -most], np.r_[fixed, most],
            eps_abs=1e-10, eps_rel=1e-10, max_iter=10**6, polishing=True, verbose=False,
        )  # fmt: skip
        best = peer.solve(raise_error=True)
        gaps.append(abs(policy.nominal_cost / best.info.obj_val - 1))
        actions.append(abs(policy.action - best.x[T * n :][:m]).max())
        violations.append(policy.violation)
    print(
        f"linear: {trials} against OSQP: cost within {max(gaps):.1e}, action within "
        f"{max(actions):.1e}, violation {max(violations):.1e}; {infeasible} more had no solution; "
        f"{wrong} verdicts differ from a linear program's"
    )


def against_ipopt(name, move, cost, bounded, bounds, sizes, limits, starts):
    """Each function takes the library (NumPy or CasADi) first."""
    (n, m, T), g = sizes, fg.Graph()
    x, u = g.real("x", n, "time"), g.input("u", m, "time")
    g.add(
        Nonlinear(x, lambda x, u: move(np, x, u), x.prev, u.prev, cov=0.0),
        Cost([x, u], function=lambda x, u: cost(np, x, u)),
        Constraint([x], *bounds, function=lambda x: bounded(np, x)),
    )
    peer = casadi.Opti()
    X, U, first = peer.variable(n, T), peer.variable(m, T), peer.parameter(n)
    peer.minimize(sum(cost(casadi, X[:, t], U[:, t]) for t in range(T)))
    peer.subject_to(X[:, 0] == first)
    for t in range(T):
        peer.subject_to(peer.bounded(-np.array(limits), U[:, t], np.array(limits)))
        if t:
            peer.subject_to(X[:, t] == casadi.vertcat(*move(casadi, X[:, t - 1], U[:, t - 1])))
            values = casadi.vertcat(*bounded(casadi, X[:, t]))
            peer.subject_to(peer.bounded(np.array(bounds[0]), values, np.array(bounds[1])))
    quiet = {"print_level": 0, "sb": "yes", "tol": 1e-9, "bound_relax_factor": 0.0}
    peer.solver("ipopt", {"print_time": False, "expand": True}, quiet)
    excess, violations, unconverged = [], [], 0
    for start in starts:
        path = [start]
        for _ in range(T - 1):
            path.append(np.array(move(np, path[-1], np.zeros(m))))
        peer.set_value(first, start)
        peer.set_initial(X, np.transpose(path))
        try:
            best = peer.solve().value(peer.f)
        except RuntimeError:
            continue
        policy = fg.plan(g, u, T, start, limits=np.array(limits))
        excess.append(policy.nominal_cost / best - 1)
        violations.append(policy.violation)
        unconverged += not policy.converged
    excess = np.array(excess)
    print(
        f"{name}: {len(excess)} against IPOPT: {(excess < -1e-6).sum()} cheaper, "
        f"{(excess > 1e-6).sum()} dearer (at most by {excess.max():.1e}), violation "
        f"{max(violations):.1e}, {unconverged} unconverged"
    )


def nonlinear(trials=20):
    rng = np.random.default_rng(0)

    def drive(lib, x, u):
        turned = x[2] + 0.1 * x[3] * u[1]
        ahead = x[0] + 0.1 * x[3] * lib.cos(x[2]), x[1] + 0.1 * x[3] * lib.sin(x[2])
        return [*ahead, turned, x[3] + 0.1 * u[0]]

    def swing(lib, x, u):
        rate = x[1] + 0.1 * (u[0] - 9.81 * lib.sin(x[0]) - 0.1 * x[1])
        return [x[0] + 0.1 * rate, rate]

    def cart(lib, x, u):
        sin, cos = lib.sin(x[1]), lib.cos(x[1])
        push = (u[0] + 0.2 * sin * (0.5 * x[3] ** 2 - 9.81 * cos)) / (1 + 0.2 * sin**2)
        speed, rate = x[2] + 0.05 * push, x[3] + 0.1 * (9.81 * sin - push * cos)
        return [x[0] + 0.05 * speed, x[1] + 0.05 * rate, speed, rate]

    def oscillate(lib, x, u):
        return [x[0] + 0.1 * x[1], x[1] + 0.1 * ((1 - x[0] ** 2) * x[1] - x[0] + u[0])]

    against_ipopt(
        "car", drive,
        lambda lib, x, u: (x[0] - 5) ** 2 + x[1] ** 2 + 0.1 * (x[3] ** 2 + u[0] ** 2 + u[1] ** 2),
        lambda lib, x: [(x[0] - 2.5) ** 2 + x[1] ** 2, x[3]], ([1.0, -2.0], [np.inf, 2.0]),
        (4, 2, 40), [2.0, 1.0], rng.uniform([-1, -1, -0.5, 0], [0.5, 1, 0.5, 1.5], (trials, 4)),
    )  # fmt: skip
    against_ipopt(
        "pendulum", swing,
        lambda lib, x, u: 30 * (1 + lib.cos(x[0])) + 0.1 * x[1] ** 2 + 0.5 * u[0] ** 2,
        lambda lib, x: [x[1]], ([-5.0], [5.0]),
        (2, 1, 40), [5.0], rng.uniform(-1, 1, (trials, 2)),
    )  # fmt: skip
    against_ipopt(
        "cart-pole", cart,
        lambda lib, x, u: (x[0] - 1) ** 2 + 10 * x[1] ** 2 + 0.1 * x[3] ** 2 + 0.01 * u[0] ** 2,
        lambda lib, x: [x[0] + lib.sin(x[1]), x[2]], ([-0.8, -1.0], [0.8, 1.0]),
        (4, 1, 40), [10.0], rng.uniform(-0.15, 0.15, (trials, 4)),
    )  # fmt: skip
    against_ipopt(
        "Van der Pol", oscillate,
        lambda lib, x, u: x[0] ** 2 + x[1] ** 2 + u[0] ** 2,
        lambda lib, x: [x[1], x[0] ** 2 + x[1] ** 2], ([-0.25, -np.inf], [np.inf, 1.7]),
        (2, 1, 50), [1.0], rng.uniform([0.3, 0], [1, 0.6], (trials, 2)),
    )  # fmt: skip


def chance(steps=10_000):
    """Plants that are pressed against a 99% bound, and are seen only through noise."""
    plants = {
        "tank": ([[0.95]], [[0.5]]),
        "two tanks": ([[0.9, 0.2], [0.0, 0.7]], [[0.0], [1.0]]),
        "cart": ([[1.0, 0.2], [0.0, 1.0]], [[0.02], [0.2]]),
    }
    for name, (A, B) in plants.items():
        n, rng, g = len(A), np.random.default_rng(0), fg.Graph()
        x, u, y = g.real("x", n, "time"), g.input("u", 1, "time"), g.real("y", 1, "time")
        g.add(
            Normal(x.first, 0.0, cov=0.01),
            Normal(x, A @ x.prev + B @ u.prev, cov=0.05**2),
            Normal(y, x[0], cov=0.1**2),
            Cost(x[0] - 3.0),
            Cost(u, 0.01),
            Constraint(x[0], upper=1.0, probability=0.99),
        )
        pilot, state, broken = fg.Controller(g, u, 15), np.zeros(n), []
        for _ in range(steps):
            reading = np.nan if rng.random() < 0.1 else state[0] + 0.1 * rng.normal()
            state = A @ state + B @ pilot.act(reading) + 0.05 * rng.normal(size=n)
            broken.append(state[0] > 1.0)
        print(
            f"chance, {name}: a 99% bound is broken at {np.mean(broken[50:]):.2%} of {steps} steps"
        )


def latency(steps=10_000):
    """Every act but the first, by this thread's clock. A tenth of the readings are lost."""

    def report(name, pilot, reading, move):
        rng, times = np.random.default_rng(0), []
        for _ in range(steps + 1):
            seen = np.array(reading())
            seen[rng.random(seen.shape) < 0.05] = np.nan
            seen[:] = np.nan if rng.random() < 0.05 else seen
            began = time.thread_time()
            push = pilot.act(seen)
            times.append(time.thread_time() - began)
            move(push)
        middle, tail, worst = 1e3 * np.quantile(times[1:], [0.5, 0.999, 1.0])
        print(
            f"latency, {name}: median {middle:.3f} ms, 99.9th percentile {tail / middle:.1f} times "
            f"that, slowest {worst:.1f} ms"
        )

    for plant in (Car(), Masses()):
        report(type(plant).__name__.lower(), plant.controller(), plant.reading, plant.move)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["linear", "nonlinear", "chance", "latency"]:
        globals()[part]()
