"""Finding the regimes of the US economy in its quarterly output."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from factorgraph.expressions import select
from factorgraph.graph import Graph
from factorgraph.models.demos import write
from factorgraph.nodes import Categorical, Normal
from factorgraph.schedules.inference import infer


def economy() -> Graph:
    """Return growth as a persistent part, pulled by a phase, plus noise set by an era.

    The numbers are round guesses in percent a quarter, not a fit.
    """
    g = Graph()
    phase = g.discrete("phase", ["expansion", "recession"], over="time")
    era = g.discrete("era", ["volatile", "calm"], over="time")
    trend, growth = g.real("trend", 1, over="time"), g.real("growth", 1, over="time")
    return g.add(
        Categorical(phase.first, [0.8, 0.2]),
        Categorical(phase, select([[0.95, 0.05], [0.25, 0.75]], phase.prev)),
        Categorical(era.first, [0.5, 0.5]),
        Categorical(era, select([[0.99, 0.01], [0.01, 0.99]], era.prev)),
        Normal(trend.first, 0.8, cov=1.0),
        Normal(trend, 0.3 * trend.prev + select([0.7, -0.35], phase), cov=0.08),
        Normal(growth, trend, cov=select([0.7, 0.1], era)),
    )


def run(folder: Path) -> None:
    """Smooth US real GDP growth, print the regimes and write ``regimes.png``."""
    import pandas as pd
    from statsmodels.datasets import macrodata

    output = macrodata.load_pandas().data["realgdp"]
    output.index = pd.period_range("1959Q1", periods=len(output), freq="Q")
    g, data = economy(), {"growth": 100 * np.log(output).diff().dropna()}
    print(
        "US real GDP, 1959 to 2009 (Federal Reserve Bank of St. Louis, as shipped by statsmodels)"
    )
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        post = infer(g, data, compiled=True)
        seconds.append(time.perf_counter() - began)
    for name, state in (("phase", "recession"), ("era", "calm")):
        print(f"  {state}: {', '.join(_spells(post[name].probs.sel({name: state}).to_series()))}")
    print(
        f"  log evidence {post.log_evidence:.1f}; {len(data['growth'])} quarters smoothed in "
        f"{1e3 * seconds[1]:.1f} ms ({seconds[0]:.1f} s for the first, compiling call)"
    )
    _draw(post, data["growth"], folder / "regimes.png")


def _spells(probability: Any) -> list[str]:
    likely = probability > 0.5
    runs = probability[likely].groupby((likely != likely.shift()).cumsum()[likely])
    return [f"{run.index[0]} to {run.index[-1]}" for _, run in runs]


def _draw(post: Any, growth: Any, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2.2, 1])
    years = growth.index.year + (growth.index.quarter - 0.5) / 4
    mean, band = np.asarray(post["trend"])[:, 0], 2 * post["trend"].std.values[:, 0]
    recession, calm = np.asarray(post["phase"])[:, 1], np.asarray(post["era"])[:, 1]
    for year in years[recession > 0.5]:
        top.axvspan(year - 0.125, year + 0.125, color="C3", alpha=0.15, lw=0)
    top.fill_between(years, mean - band, mean + band, color="C0", alpha=0.2, lw=0)
    top.plot(years, growth, ".", color="0.35", ms=4, label="reported")
    top.plot(years, mean, color="C0", label="underlying, with two standard deviations")
    top.axhline(0, color="0.6", lw=0.6)
    top.set(
        ylabel="growth, % a quarter",
        title="Regimes in US real GDP, from a switching state-space graph",
    )
    top.legend(loc="upper right", frameon=False)
    bottom.fill_between(years, recession, color="C3", alpha=0.6, lw=0, label="recession")
    bottom.plot(years, calm, color="C2", lw=2, label="calm era")
    bottom.set(ylabel="probability", ylim=(0, 1.03), xlim=(years[0], years[-1]))
    figure.legend(
        *bottom.get_legend_handles_labels(), ncols=2, loc="outside lower center", frameon=False
    )
    write(figure, path)
