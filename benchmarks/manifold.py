"""Control on a learned manifold, over many seeds, beside controllers that know the plant.

    python benchmarks/manifold.py [study ...] [--first SEED] [--most SEEDS] [--data FOLDER]

The studies on real plants need their files in the data folder, and two of them need SIPPY.
"""

import argparse
import functools
import time
from pathlib import Path

import numpy as np
from identification import best_arx, error, records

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


@functools.cache
def learned_map(make, seed, **options):
    """Return a model of a chaotic map, and its error one step ahead on fresh data."""
    plant = make(seed=seed)
    model = models.learn_manifold([e[:2] for e in plant.record()], 2, seed=seed, **options)
    misses = np.vstack([(model.predict(y, u) - y)[1:] for y, u, _ in plant.record()])
    return model, np.sqrt(np.mean(misses**2))


def chaotic(make, count, args, point=0, schedule=None, **options):
    rows, times, count = [], [], min(count, args.most)
    for seed in range(args.first, args.first + count):
        plant, goal = make(seed=seed), ChaoticMap.FIXED_POINTS[point]
        model, one_step = learned_map(make, seed, **options)
        settings = model, plant.output(goal), 40.0, 1.0, 3
        pilot = Timed(models.PathIntegralController(*settings, schedule=schedule))
        rows.append([one_step])
        for controller in (TrueModel(plant, goal), pilot):
            plant.rng = np.random.default_rng([seed, 2])
            path = plant.trial(controller) - goal
            rms = np.sqrt((path[121:] ** 2).sum(1).mean()) if len(path) == 401 else np.inf
            rows[-1].append(rms)
        times += pilot.times
    one_step, true, learned = np.array(rows).T
    return (
        f"stabilised {(learned < 0.5).sum()}/{count}, median RMS {np.median(learned):.3f}; true "
        f"model {(true < 0.5).sum()}/{count}, {np.median(true):.3f}; ratio "
        f"{np.median(learned) / np.median(true):.2f}; one-step error {np.median(one_step):.3f}; "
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


def real_plant(name, state_dim, args):
    """Learn on one part of a record and run free through the other, and then the other way round.

    Errors are over the output's spread, which is printed too.
    """
    parts, known = next(x[1:] for x in records(args.data) if x[0] == name)
    found = []
    for training, (y, u) in (parts, parts[::-1]):
        linear = models.subspace_id(*training, state_dim).simulate(u, y[:known])
        errors, seconds = [], []
        for seed in range(args.first, args.first + min(3, args.most)):
            began = time.process_time()
            model = models.learn_manifold([training], state_dim, seed=seed)
            seconds.append(time.process_time() - began)
            errors.append(error(model.simulate(u, y[:known]), y, known))
        found.append(
            f"{min(errors):.3f} to {max(errors):.3f} of {y.std(0).mean():.3g}, {model.modes} "
            f"modes, {np.median(seconds):.1f} s (linear {error(linear, y, known):.3f}, "
            f"ARX {best_arx(training, (y, u), known):.3f})"
        )
    return "; reversed ".join(found)


def silverbox(state_dim, args):
    u, y = np.loadtxt(args.data / "silverbox.csv.gz", delimiter=",", skiprows=1).T
    training, *tests = ((y[at], u[at]) for at in np.s_[40650:105712, 105712:127400, 100:40575])
    began = time.process_time()
    model = models.learn_manifold([training], state_dim, seed=args.first)
    learned = time.process_time()
    misses = [(model.simulate(u, y[:50])[:, 0] - y)[50:] for y, u in tests]
    return (
        " and ".join(f"{1e3 * np.sqrt(np.mean(x**2)):.2f}" for x in misses)
        + f" mV, {model.modes} modes; {learned - began:.1f} s to learn and "
        f"{time.process_time() - learned:.1f} s to simulate"
    )


def route(inference):
    """Return the repaired path integral, with its path distribution found by some schedule."""
    return schedules.PathIntegral(inference, noise=0.01, weights="prior")


def n4sid(name, m, args):
    """Train on the first half, and run free from rest through the second, less 50 samples."""
    from sippy_unipi import system_identification

    table = np.loadtxt(args.data / name)
    half = len(table) // 2
    u, y = np.split(table - table[:half].mean(0), [m], 1)

    def rms(model):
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
        found.append(f"order {n}: {rms(ours):.4f} (SIPPY {rms(theirs):.4f})")
    return "; ".join(found)


#: The number of states for each.
REAL_PLANTS = {"tanks": 2, "exchanger": 2, "dryer": 4, "CD_player_arm": 4, "robot_arm": 6}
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
            "iterated": schedules.Iterated(iterations=40, tol=1e-4),
            "gpb1": route(schedules.ForwardBackward("gpb1")),
            "gpb2": route(schedules.ForwardBackward("gpb2")),
            "particles": route(schedules.Particles(256)),
            "equation-11": schedules.PathIntegral(passive=True),
        }.items()
    },
    **{
        name: functools.partial(real_plant, name, state_dim)
        for name, state_dim in REAL_PLANTS.items()
    },
    "silverbox": functools.partial(silverbox, 2),
    "silverbox-3": functools.partial(silverbox, 3),
    "n4sid-dryer": functools.partial(n4sid, "daisy_dryer.dat", 1),
    "n4sid-cd-arm": functools.partial(n4sid, "daisy_CD_player_arm.dat", 2),
    "pendulum": pendulum,
    "per-component": functools.partial(chaotic, ChaoticMap, 10, route="per-component"),
    "markov": functools.partial(chaotic, ChaoticMap, 5, switching="markov"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"by default all of {', '.join(STUDIES)}")
    parser.add_argument("--first", type=int, default=2000, help="the first seed")
    parser.add_argument("--most", type=int, default=100, help="the most seeds for a study")
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).parents[2] / "shared/data/plants"
    )
    args = parser.parse_args()
    for name in args.studies or STUDIES:
        print(f"{name}: {STUDIES[name](args)}", flush=True)
