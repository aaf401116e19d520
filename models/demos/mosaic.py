"""MOSAIC learns three plants from nothing, while it controls them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from factorgraph.models.demos import write
from factorgraph.models.mosaic import BAYES, Mosaic, plot_trials, track
from factorgraph.models.plants.switching import SwitchingPlant

SYSTEMS: dict[str, Any] = {
    "The paper's Bayes": BAYES,
    "MAP, on the same constants": replace(BAYES, estimate="map"),
    "The default": "beam",
}
#: A run that ends as most do. The paper's Bayes merges two regimes in about one run in ten.
SEED = 1


def run(folder: Path) -> None:
    """Track one target under each system, print the scores and write ``mosaic.png``."""
    print("MOSAIC: a mass jumps between 1, 5 and 8 kg every 2 s, unannounced. One typical run:")
    trials = {}
    for title, system in SYSTEMS.items():
        plant = SwitchingPlant(seed=SEED)
        mosaic = Mosaic(plant.target, plant.dt, plant.u_max, seed=SEED, system=system)
        trial = trials[title] = track(mosaic, plant)
        print(
            f"  {title}: {trial.used} modules, the right one {trial.accuracy:.1%} of the time, "
            f"{1e3 * trial.latency:.0f} ms after a switch; error {1e3 * trial.rmse:.2f} mm"
        )
    write(plot_trials(trials), folder / "mosaic.png")
