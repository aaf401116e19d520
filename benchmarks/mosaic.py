"""MOSAIC on the switching plants, over many seeds: ``python benchmarks/mosaic.py [seeds] [first]``.

The default seeds, from 1000 on, played no part in choosing any constant.
"""

import sys
import time
from dataclasses import replace

import numpy as np

from factorgraph.models.mosaic import BAYES, MAP, Beam, Mosaic, track
from factorgraph.models.plants.switching import (
    FIRST_ORDER,
    STIFF_MASSES,
    TWO_AXES,
    SwitchingPlant,
)

CHANGES = {
    "noise x3": {"noise": 3.0},
    "1 ms step": {"dt": 0.001},
    "second set of plants": {"regimes": STIFF_MASSES},
    "constant 10 N load": {"load": 10.0},
    "two axes": {"regimes": TWO_AXES},
    "first order": {"regimes": FIRST_ORDER},
}
#: Rough sensors, and the most that the error may be over the late oracle's. The oracle has the
#: same noise, but its readings are whole and never wild.
ROUGH = {
    "sensor noise x10": ({"sensor_noise": 10.0}, 1.6),
    "all noise x10": ({"noise": 10.0}, 1.6),
    "1% of velocities wild": ({"outliers": 0.01}, 1.2),
    "positions alone": ({"velocities": False}, 2.5),
}


class LateOracle:
    """Knows the true model of the step before, and solves it for the same wanted change."""

    def __init__(self, plant, bandwidth=20.0):
        self.plant, self.bandwidth, self.known = plant, bandwidth, plant.regime

    def act(self, x):
        plant, n = self.plant, self.plant.axes
        now, ahead = plant.target[plant.time : plant.time + 2]
        step, error = self.bandwidth * plant.dt, now - x
        pull = (
            step * error[-n:] * plant.order + (plant.order - 1) * step * self.bandwidth * error[:n]
        )
        A, B = plant.steps[self.known]
        self.responsibility, self.known = np.eye(len(plant.steps))[self.known], plant.regime
        return np.linalg.solve(B[-n:], (ahead - now + x - A @ x)[-n:] + pull) - plant.load


def controller(plant, system, seed):
    if system == "oracle":
        return LateOracle(plant)
    # A stream of its own, so that the dither shares nothing with the plant's noise.
    return Mosaic(plant.target, plant.dt, plant.u_max, [seed, 1], order=plant.order, system=system)


def study(title, system, seeds, **changes):
    plants = (SwitchingPlant(seed=seed, **changes) for seed in seeds)
    trials = [track(controller(p, system, seed), p) for p, seed in zip(plants, seeds, strict=True)]
    found = {
        "three": np.mean([t.used == 3 for t in trials]),
        "accuracy": np.mean([t.accuracy for t in trials]),
        "latency": 1e3 * np.median([t.latency for t in trials]),
        "rmse": 1e3 * np.median([t.rmse for t in trials]),
    }
    row = "| {} | {three:.0%} | {accuracy:.1%} | {latency:.0f} | {rmse:.2f} |"
    print(row.format(title, **found), flush=True)
    return found


def act_microseconds(**changes):
    plant = SwitchingPlant(seed=0, **changes)
    mosaic, seconds = controller(plant, "beam", 0), []
    for _ in plant.target:
        reading, began = plant.measure(), time.perf_counter()
        u = mosaic.act(reading)
        seconds.append(time.perf_counter() - began)
        plant.step(u)
    return 1e6 * np.median(seconds)


def main(count=100, first=1000):
    seeds = range(first, first + count)
    print(
        "| Controller | Exactly 3 modules | Accuracy | Latency (ms) | RMSE (mm) |\n"
        + "|---" * 5
        + "|"
    )
    beam = study("The default", "beam", seeds)
    oracle = study("Oracle, told one step late", "oracle", seeds)
    singles = [
        study(
            f"One adaptive module, {1e3 * memory:.0f} ms memory",
            Beam(modules=1, memory=memory),
            seeds,
        )
        for memory in (0.02, 0.03, 0.05, 0.1)
    ]
    bayes = study("The paper's Bayes", BAYES, seeds)
    same = study("MAP, on Bayes's constants", replace(BAYES, estimate="map"), seeds)
    study("MAP, on its own constants", MAP, seeds)
    changed = {k: study(f"The default: {k}", "beam", seeds, **v) for k, v in CHANGES.items()}
    rough = []
    for k, (changes, most) in ROUGH.items():
        own = study(f"The default: {k}", "beam", seeds, **changes)
        noise = {name: x for name, x in changes.items() if "noise" in name}
        best = study(f"Oracle: {k}", "oracle", seeds, **noise) if noise else oracle
        rough += [
            (f"{k}: exactly 3", own["three"], ">=", 0.9),
            (f"{k}: accuracy", own["accuracy"], ">=", 0.93),
            (f"{k}: error over the late oracle's", own["rmse"] / best["rmse"], "<=", most),
        ]
    checks = [
        ("exactly 3 modules", beam["three"], ">=", 0.97),
        ("accuracy", beam["accuracy"], ">=", 0.98),
        ("latency, ms", beam["latency"], "<=", 30),
        ("error over the late oracle's", beam["rmse"] / oracle["rmse"], "<=", 1.15),
        (
            "error over the best single module's",
            beam["rmse"] / min(s["rmse"] for s in singles),
            "<=",
            0.6,
        ),
        *((f"{k}: exactly 3", v["three"], ">=", 0.9) for k, v in changed.items()),
        *((f"{k}: accuracy", v["accuracy"], ">=", 0.95) for k, v in changed.items()),
        *rough,
        ("Bayes: exactly 3", bayes["three"], ">=", 0.8),
        ("Bayes less MAP: exactly 3", bayes["three"] - same["three"], ">=", 0.15),
        ("act, microseconds", act_microseconds(), "<=", 50),
        ("act on two axes, microseconds", act_microseconds(regimes=TWO_AXES), "<=", 100),
    ]
    print("\n| Figure | Measured | Target |\n|---|---|---|")
    for name, value, relation, target in checks:
        met = value >= target - 1e-9 if relation == ">=" else value <= target
        print(f"| {name} | {value:.3g} | {relation} {target}{'' if met else ', missed'} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
