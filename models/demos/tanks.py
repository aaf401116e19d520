"""Two tanks that hold their level limits through a stuck gauge and a leak."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.expressions import select
from factorgraph.graph import Graph
from factorgraph.models.demos import write
from factorgraph.nodes import Categorical, Constraint, Cost, Normal
from factorgraph.schedules.control.controller import Controller
from factorgraph.schedules.control.simulation import simulate

if TYPE_CHECKING:
    import xarray as xr

STEPS, STICKS, LEAKS = 150, 40, 90
#: The least level of the supply tank and the most of the header tank, in metres.
FLOOR, BRIM = 1.0, 0.9


def tanks(faults: bool = True) -> Graph:
    """Return a pump that fills a header tank, which feeds a supply tank that must not run low.

    A fine gauge and a coarse outflow meter read the supply tank. With `faults`, the gauge may stick
    and that tank may leak.
    """
    g = Graph()
    level, pump = g.real("level", ["header", "supply"], "time"), g.input("pump", 1, "time")
    gauge, meter = g.real("gauge", 1, "time"), g.real("meter", 1, "time")
    flow: Any = np.array([[0.8, 0.0], [0.2, 0.9]])
    shown: Any = level["supply"]
    noise: Any = 0.01**2
    if faults:
        tank = g.discrete("tank", ["sound", "leaking"], "time")
        needle = g.discrete("needle", ["free", "stuck"], "time")
        for mode in (tank, needle):
            g.add(Categorical(mode.first, [1.0, 0.0]))
            g.add(Categorical(mode, select([[0.995, 0.005], [0.001, 0.999]], mode.prev)))
        flow = select([flow, flow - np.diag([0.0, 0.03])], tank)
        shown, noise = select([shown, gauge.prev], needle), select([noise, 1e-4**2], needle)
        g.add(Normal(gauge.first, level.first["supply"], cov=0.01**2))
    return g.add(
        Normal(level.first, [0.65, 1.3], cov=0.02**2),
        Normal(level, flow @ level.prev + [[1.0], [0.0]] @ pump.prev, cov=0.004**2),
        Normal(gauge, shown, cov=noise),
        Normal(meter, 0.1 * level["supply"], cov=0.002**2),
        Cost(pump),
        Cost(level["supply"], weight=0.02),
        Constraint(level["supply"], lower=FLOOR, probability=0.999),
        Constraint(level["header"], upper=BRIM, probability=0.999),
        Constraint(pump - pump.prev, -0.1, 0.1),
    )


def trial(faults: bool, seed: int = 0) -> "xr.Dataset":
    """Run a controller that knows of `faults`, or does not, against a plant that has both."""
    steps = np.arange(STEPS)
    timetable = {
        "needle": np.where(steps < STICKS, "free", "stuck"),
        "tank": np.where(steps < LEAKS, "sound", "leaking"),
    }
    pilot = Controller(tanks(faults), "pump", 12, measured=["gauge", "meter"], limits=(0.0, 0.4))
    return simulate(pilot, tanks(), STEPS, data=timetable, seed=seed)


def run(folder: Path) -> None:
    """Run both controllers, print how they did and write ``tanks.png``."""
    print(f"Two tanks: the gauge sticks at step {STICKS}, and a leak starts at step {LEAKS}")
    runs = {"fault-tolerant": trial(True), "unaware of faults": trial(False)}
    for name, each in runs.items():
        header, supply = each["level"].values.T
        outside = ((supply < FLOOR) | (header > BRIM)).sum()
        print(
            f"  {name}: outside its limits at {outside} of {STEPS} steps; lowest supply level "
            f"{supply.min():.2f} m, against a floor of {FLOOR:.2f}"
        )
    _draw(runs, folder / "tanks.png")


def _draw(runs: "dict[str, xr.Dataset]", path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7.5), layout="constrained")
    supply, header, pump, faults = figure.subplots(4, sharex=True, height_ratios=[2.4, 1, 1, 1])
    aware = runs["fault-tolerant"]
    for (name, each), colour in zip(runs.items(), ("C0", "C1"), strict=True):
        supply.plot(each["level"].values[:, 1], color=colour, label=name)
        header.plot(each["level"].values[:, 0], color=colour)
        pump.plot(each["pump"].values, color=colour, drawstyle="steps-post")
    supply.plot(aware["gauge"].values, ".", color="0.5", ms=3, label="its gauge")
    for panel, limit in ((supply, FLOOR), (header, BRIM), (pump, 0.0), (pump, 0.4)):
        panel.axhline(limit, color="C3", ls="--", lw=1)
    for name, label, colour in (("needle", "gauge stuck", "C2"), ("tank", "leak", "C4")):
        faults.plot(aware[f"{name}_probs"].values[:, 1], color=colour, label=label)
    for panel in figure.axes:
        for step in (STICKS, LEAKS):
            panel.axvline(step, color="0.8", lw=0.8, zorder=0)
    supply.set(
        ylabel="supply level, m", title="Holding level limits through a stuck gauge and a leak"
    )
    supply.legend(loc="lower left", frameon=False)
    header.set_ylabel("header level, m")
    pump.set_ylabel("pump, m a step")
    faults.set(ylabel="probability", xlabel="step", xlim=(0, STEPS - 1))
    faults.legend(loc="center left", frameon=False)
    write(figure, path)
