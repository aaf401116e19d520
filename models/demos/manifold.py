"""Learning the chaotic map from noisy outputs, and holding it at its unstable fixed point."""

import time
from pathlib import Path

import numpy as np

from factorgraph.models.demos import write
from factorgraph.models.manifold import pictures
from factorgraph.models.manifold.controller import PathIntegralController
from factorgraph.models.manifold.learning import learn_manifold
from factorgraph.models.plants.chaotic import ChaoticMap

#: The step at which control begins, and how many more it is given to settle.
START, SETTLING = 100, 20


def run(folder: Path) -> None:
    """Collect, learn and control, and write ``manifold-tracking.png`` and ``-control.png``."""
    began, plant = time.perf_counter(), ChaoticMap(seed=0)

    def say(text: str) -> None:
        print(f"  [{time.perf_counter() - began:4.1f} s] {text}", flush=True)

    print("Path-integral control of a chaotic map, on a learned manifold", flush=True)
    episodes = [(y, u) for y, u, _ in plant.record(600)]
    say(f"collected 600 samples of 3 noisy outputs in {len(episodes)} episodes; learning")
    model = learn_manifold(episodes, state_dim=2, seed=0)
    say(f"learned {model.modes} local linear models on 2 states; testing on fresh data")
    fresh = plant.record(600)
    misses = np.vstack([(model.predict(y, u) - y)[1:] for y, u, _ in fresh])
    say(f"one-step error {np.sqrt(np.mean(misses**2)):.3f}, with sensor noise of 0.1; controlling")
    pilot = PathIntegralController(model, goal=0.0, output_cost=40.0, input_cost=1.0, horizon=3)
    path = plant.trial(pilot, free=START)
    free, held = (np.sqrt((x**2).sum(1).mean()) for x in (path[:START], path[START + SETTLING :]))
    say(f"RMS distance from the goal: {free:.2f} left alone, {held:.2f} under control; drawing")
    longest = max(fresh, key=lambda episode: len(episode[0]))
    write(pictures.tracking(model, *longest), folder / "manifold-tracking.png")
    write(pictures.control(path, START), folder / "manifold-control.png")
