"""Control on a learned manifold, over many seeds, beside controllers that know the plant.

    python benchmarks/manifold.py [study ...] [--first SEED] [--most SEEDS] [--data FOLDER]

The studies on real plants need their files in the data folder, and SIPPY.
"""

import argparse
import functools
import time
from pathlib import Path

import numpy as np

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.models.plants import ChaoticMap, Pendulum
from factorgraph.nodes import Cost, Nonlinear, Normal


class TrueModel:
    """An extended Kalman filter on the true map, and the input that cancels its next step."""

    def __init__(self, plant, goal):
        self.plant, self.goal, self.u = plant, goal, None
        self.x, self.P = np.zeros(2), 0.01 * np.eye(2)

    def act(self, y, applied=None):
        plant, x, P = self.plant, self.x, self.P
        if self.u is not None:
            F = np.array([[1.9 - 3 * x[0] ** 2, 1], [0.5, 0]])
            x = plant.dynamics(x, self.u if applied is None else applied)
            P = F @ P @ F.T + plant.process_sd**2 * np.eye(2)
        H = np.array([plant.output(x + h) - plant.output(x - h) for h in 1e-5 * np.eye(2)]).T / 2e-5
        self.P = np.linalg.inv(np.linalg.inv(P) + H.T @ H / plant.sensor_sd**2)
        self.x = x + self.P @ H.T @ (y - plant.output(x)) / plant.sensor_sd**2
        self.u = self.goal[:1] - plant.dynamics(self.x, [0.0])[0]
        return self.u


class Timed:
    """A controller that notes how long each act takes."""

    def __init__(self, controller):
        self.controller, self.times = controller, []

    def act(self, y, applied=None):
        began = time.perf_counter()
        u = self.controller.act(y, applied)
        self.times.append(time.perf_counter() - began)
        return u


def embedded(kind, seed):
    """Return a plant with 100 outputs, each a function of a random direction of the state."""
    rng = np.random.default_rng([seed, 1])
    W, phase = rng.normal(size=(100, 2)), rng.uniform(0, 2 * np.pi, 100)
    sensors = {
        "linear": W,
        "tanh": lambda x: np.tanh(W @ x),
        "sine": lambda x: np.sin(W @ x + phase),
    }
    return ChaoticMap(sensors[kind], seed=seed)


def chaotic(make, count, args, point=0, schedule=None, **options):
    rows, times, count = [], [], min(count, args.most)
    for seed in range(args.first, args.first + count):
        plant, goal = make(seed=seed), ChaoticMap.FIXED_POINTS[point]
        model = models.learn_manifold([e[:2] for e in plant.record()], 2, seed=seed, **options)
        misses = np.vstack([(model.predict(y, u) - y)[1:] for y, u, _ in plant.record()])
        settings = model, plant.output(goal), 40.0, 1.0, 3
        pilot = Timed(models.PathIntegralController(*settings, schedule=schedule))
        rows.append([np.sqrt(np.mean(misses**2))])
        for controller in (TrueModel(plant, goal), pilot):
            plant.rng = np.random.default_rng([seed, 2])
            path = plant.trial(controller) - goal
            rms = np.sqrt((path[121:] ** 2).sum(1).mean()) if len(path) == 401 else np.inf
            rows[-1].append(rms)
        times += pilot.times
    error, true, learned = np.array(rows).T
    return (
        f"stabilised {(learned < 0.5).sum()}/{count}, median RMS {np.median(learned):.3f}; true "
        f"model {(true < 0.5).sum()}/{count}, {np.median(true):.3f}; ratio "
        f"{np.median(learned) / np.median(true):.2f}; one-step error {np.median(error):.3f}; "
        f"act {1e6 * np.median(times):.0f} us"
    )


def pendulum(args):
    g, costs = fg.Graph(), np.array([300.0, 300.0, 3.0])
    x, y, u = g.real("x", 2, "time"), g.real("y", 3, "time"), g.input("u", 1, "time")
    g.add(
        Normal(x.first, 0.0, cov=0.01),
        Nonlinear(x, Pendulum.dynamics, x.prev, u.prev, cov=1e-6),
        Nonlinear(y, Pendulum.output, x, cov=0.02**2),
        Cost(y - Pendulum.UPRIGHT, weight=costs),
        Cost(u, weight=1.0),
    )
    upright, count = [], min(30, args.most)
    for seed in range(args.first, args.first + count):
        plant = Pendulum(seed=seed)
        model = models.learn_manifold([e[:2] for e in plant.record()], 3, modes=20, seed=seed)
        both = (
            models.PathIntegralController(model, plant.UPRIGHT, costs, 1.0, 20, plant.U_MAX),
            fg.Controller(g, u, 21, measured="y", limits=plant.U_MAX, seed=seed),
        )
        angles = [plant.trial(each)[-20:, 0] % (2 * np.pi) for each in both]
        upright.append([abs(each - np.pi).max() < 0.3 for each in angles])
    return "swung up {0}/{2}; true model {1}/{2}".format(*np.sum(upright, 0), count)


def free_runs(training, tests, head, units, args):
    """Learn two states, and run free through each test record after its first samples."""
    rows = []
    for seed in range(args.first, args.first + min(20, args.most)):
        began = time.process_time()
        model = models.learn_manifold([training], 2, seed=seed)
        learned = time.process_time()
        misses = [(model.simulate(u, y[:head])[:, 0] - y)[head:] for y, u in tests]
        rows.append([np.sqrt(np.mean(x**2)) / units for x in misses])
        rows[-1] += [model.modes, learned - began, time.process_time() - learned]
    names = [*["error"] * len(tests), "modes", "seconds to learn", "to simulate"]
    return "; ".join(
        f"{name} {np.median(x):.3g} ({x.min():.3g} to {x.max():.3g})"
        for name, x in zip(names, np.transpose(rows), strict=True)
    )


def tanks(args):
    table = np.genfromtxt(args.data / "cascaded_tanks.csv", delimiter=",", names=True)
    training, test = ((table["y" + part], table["u" + part]) for part in ("Est", "Val"))
    return free_runs(training, [test], 50, 1.0, args)


def exchanger(args):
    u, y = np.loadtxt(args.data / "daisy_exchanger.dat").T
    training, test = zip(np.split(y, 2), np.split(u, 2), strict=True)
    return free_runs(training, [test], 20, test[0].std(), args)


def silverbox(args):
    u, y = np.loadtxt(args.data / "silverbox.csv.gz", delimiter=",", skiprows=1).T
    training, *tests = (
        (y[part], u[part]) for part in np.s_[40650:105712, 105712:127400, 100:40575]
    )
    return free_runs(training, tests, 50, 1e-3, args)


def route(inference):
    """Return the repaired path integral, with its path distribution found by some schedule."""
    return schedules.PathIntegral(inference, noise=0.01, weights="prior")


def daisy(name, m, args):
    """Train on the first half, and run free from rest through the second, less 50 samples."""
    from sippy_unipi import system_identification

    table = np.loadtxt(args.data / name)
    half = len(table) // 2
    u, y = np.split(table - table[:half].mean(0), [m], 1)

    def error(model):
        x, run = np.zeros(len(model.A)), []
        for push in u[half:]:
            run.append(model.C @ x + model.D @ push)
            x = model.A @ x + model.B @ push
        return np.sqrt(np.mean((run - y[half:])[50:] ** 2))

    found = []
    for n in (2, 3, 4, 6):
        ours = models.subspace_id(y[:half], u[:half], n, window=10)
        options = {"SS_fixed_order": n, "SS_f": 10, "SS_p": 10}
        theirs = system_identification(y[:half].T, u[:half].T, "N4SID", **options)
        found.append(f"order {n}: {error(ours):.4f} (SIPPY {error(theirs):.4f})")
    return "; ".join(found)


STUDIES = {
    "map": functools.partial(chaotic, ChaoticMap, 40),
    **{
        kind: functools.partial(chaotic, functools.partial(embedded, kind), 10)
        for kind in ("linear", "tanh", "sine")
    },
    "other-point": functools.partial(
        chaotic, functools.partial(ChaoticMap, sensor_sd=0.05), 100, point=1
    ),
    **{
        name: functools.partial(chaotic, ChaoticMap, 10, schedule=schedule)
        for name, schedule in {
            "iterated": schedules.Iterated(iterations=40, tol=0),
            "gpb1": route(schedules.ForwardBackward("gpb1")),
            "gpb2": route(schedules.ForwardBackward("gpb2")),
            "particles": route(schedules.Particles(256)),
            "equation-11": schedules.PathIntegral(passive=True),
        }.items()
    },
    "tanks": tanks,
    "exchanger": exchanger,
    "silverbox": silverbox,
    "dryer": functools.partial(daisy, "daisy_dryer.dat", 1),
    "cd-arm": functools.partial(daisy, "daisy_CD_player_arm.dat", 2),
    "pendulum": pendulum,
    "per-component": functools.partial(chaotic, ChaoticMap, 10, route="per-component"),
    "markov": functools.partial(chaotic, ChaoticMap, 5, switching="markov"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"by default all of {', '.join(STUDIES)}")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--most", type=int, default=100, help="the most seeds for a study")
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).parents[2] / "shared/data/plants"
    )
    args = parser.parse_args()
    for name in args.studies or STUDIES:
        print(f"{name}: {STUDIES[name](args)}", flush=True)
