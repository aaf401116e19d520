"""Receding-horizon control under constraints, against Fatrop and OSQP. Times are for one step.

Each side drives its own copy of a plant through the same noise. Ours filters its readings too.
"""

import numpy as np
import scipy.linalg
from contest import Contest, Row
from scipy import sparse

import factorgraph as fg
from factorgraph.nodes import Constraint, Cost, Nonlinear, Normal

STEPS = 200


class Plant:
    """A plant whose whole state is read, with a little noise."""

    def __init__(self):
        self.rng, self.state = np.random.default_rng(0), np.array(self.START)
        self.paid, self.steps = 0.0, 0

    def reading(self):
        return self.state + 1e-4 * self.rng.normal(size=len(self.state))

    def graph(self, m):
        g, n = fg.Graph(), len(self.state)
        x, y = g.real("x", n, "time"), g.real("y", n, "time")
        g.add(Normal(x.first, 0.0, cov=100.0), Normal(y, x, cov=1e-8))
        return g, x, g.input("u", m, "time")


class Car(Plant):
    """It laps a circle as fast as it may, past an obstacle on the track."""

    START, LIMITS, HORIZON = (-4.0, 0.0, -np.pi / 2, 1.0), np.array([2.0, 1.0]), 25
    NOISE, TOP_SPEED = np.array([1e-3, 1e-3, 1e-3, 1e-2]), 2.0

    @staticmethod
    def drive(x, u, lib=np):
        step = 0.1 * x[3]
        ahead = x[0] + step * lib.cos(x[2]), x[1] + step * lib.sin(x[2])
        return [*ahead, x[2] + step * u[1], x[3] + 0.1 * u[0]]

    @staticmethod
    def cost(x, u, lib=np):
        off = lib.sqrt(x[0] ** 2 + x[1] ** 2) - 4
        return off**2 + (x[3] - 2.5) ** 2 + 0.1 * u[0] ** 2 + 0.5 * u[1] ** 2

    @staticmethod
    def clearance(x):
        return (x[0] - 4.3) ** 2 + x[1] ** 2 - 0.8**2

    def move(self, u):
        self.paid += self.cost(self.state, u)
        self.state = self.drive(self.state, u) + self.NOISE * self.rng.normal(size=4)

    def controller(self):
        g, x, u = self.graph(2)
        g.add(
            Nonlinear(x, self.drive, x.prev, u.prev, cov=self.NOISE**2),
            Cost([x, u], function=self.cost),
            Constraint([x], function=self.clearance, lower=0.0),
            Constraint(x[3], upper=self.TOP_SPEED),
        )
        return fg.Controller(g, u, self.HORIZON, limits=self.LIMITS)

    def peer(self):
        import casadi

        T, start = self.HORIZON, casadi.SX.sym("start", 4)
        stages = [casadi.SX.sym(f"z{t}", 6) for t in range(T)]
        rows, bounds = [], []
        for t, z in enumerate(stages):
            if t < T - 1:
                rows.append(stages[t + 1][:4] - casadi.vertcat(*self.drive(z, z[4:], casadi)))
                bounds += [(0.0, 0.0)] * 4
            if t == 0:
                rows.append(z[:4] - start)
                bounds += [(0.0, 0.0)] * 4
            else:
                rows.append(z[3])
                bounds.append((-np.inf, self.TOP_SPEED))
            if t > 1:  # no input moves the next position
                rows.append(self.clearance(z))
                bounds.append((0.0, np.inf))
        lower, upper = np.transpose(bounds)
        cost = sum(self.cost(z, z[4:], casadi) for z in stages)
        problem = {"x": casadi.vertcat(*stages), "p": start, "f": cost, "g": casadi.vertcat(*rows)}
        options = {"structure_detection": "auto", "equality": (lower == upper).tolist()}
        options |= {"fatrop": {"mu_init": 1e-2, "tol": 1e-6, "print_level": 0}, "print_time": False}
        solver = casadi.nlpsol("car", "fatrop", problem, options)
        most = np.tile(np.r_[np.full(4, np.inf), self.LIMITS], T)
        fixed = {"lbx": -most, "ubx": most, "lbg": lower, "ubg": upper}
        fixed, guess = {k: casadi.DM(x) for k, x in fixed.items()}, np.tile([*self.START, 0, 0], T)

        def act(state):
            plan = solver(x0=guess, p=state, **fixed)["x"].full().ravel()
            guess[:-6], guess[-6:] = plan[6:], plan[-6:]
            return plan[4:6]

        return {"Fatrop": act}


class Masses(Plant):
    """Six masses on springs, with three actuators, shaken and drawn towards a wall."""

    START, HORIZON, LIMIT, WALL = (0.0,) * 12, 30, 0.2, 0.35
    GOAL = np.r_[0.5, 0.5, 0.0, 0.0, -0.5, -0.5, np.zeros(6)]
    MOST = np.r_[np.full(6, WALL), np.full(6, 1.0)]

    def __init__(self):
        super().__init__()
        springs = np.eye(6, k=1) + np.eye(6, k=-1) - 2 * np.eye(6)
        flow = np.zeros((15, 15))
        flow[:6, 6:12], flow[6:12, :6], flow[6:12, 6:12] = np.eye(6), springs, 0.1 * springs
        flow[[7, 8, 10], [12, 13, 14]] = 1.0
        step = scipy.linalg.expm(0.5 * flow)
        self.A, self.B = step[:12, :12], step[:12, 12:]

    def move(self, u):
        self.paid += ((self.state - self.GOAL) ** 2).sum() / 2 + 0.05 * u @ u
        self.state = self.A @ self.state + self.B @ u
        self.state[6:] += 0.02 * self.rng.normal(size=6)

    def controller(self):
        g, x, u = self.graph(3)
        g.add(
            Normal(x, self.A @ x.prev + self.B @ u.prev, cov=np.repeat([1e-8, 4e-4], 6)),
            Cost(x - self.GOAL),
            Cost(u, 0.1),
            Constraint(x, -self.MOST, self.MOST),
        )
        return fg.Controller(g, u, self.HORIZON, limits=self.LIMIT)

    def peer(self):
        import osqp

        T, back = self.HORIZON, sparse.eye(self.HORIZON, k=-1)
        moves = [sparse.kron(back, self.A) - sparse.eye(12 * T), sparse.kron(back, self.B)]
        rows = sparse.vstack([sparse.hstack(moves), sparse.eye(15 * T).tocsr()[12:]], "csc")
        upper = np.r_[np.zeros(12 * T), np.tile(self.MOST, T - 1), np.full(3 * T, self.LIMIT)]
        lower, solver = -upper, osqp.OSQP()
        weights = sparse.diags(np.r_[np.ones(12 * T), np.full(3 * T, 0.1)], format="csc")
        slope = np.r_[-np.tile(self.GOAL, T), np.zeros(3 * T)]
        solver.setup(weights, slope, rows, lower, upper, eps_abs=1e-6, eps_rel=1e-6, verbose=False)

        def act(state):
            lower[:12] = upper[:12] = -state
            solver.update(l=lower, u=upper)
            return solver.solve(raise_error=False).x[12 * T :][:3]

        return {"OSQP": act}


def closed_loop(kind):
    def loop(act):
        plant = kind()

        def run():
            for _ in range(STEPS):
                plant.move(act(plant.reading()))
            plant.steps += STEPS
            return plant.paid / plant.steps

        return run

    def equal_cost(ours, theirs):
        assert ours < 1.01 * theirs, (ours, theirs)

    peers = {name: loop(act) for name, act in kind().peer().items()}
    return Contest(loop(kind().controller().act), peers, equal_cost)


ROWS = [
    Row("act, car (4, 2) past an obstacle, 25 steps", 2, lambda: closed_loop(Car), STEPS),
    Row("act, chain of masses (12, 3), 30 steps", 3, lambda: closed_loop(Masses), STEPS),
]
