"""`subspace_id` with no options, against the best ARX model, on public records of real plants.

Each learns on one part of a record and runs free through the other, and then the other way round.
The ARX model's order is the one that does best in that run, which favours it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from factorgraph import models

ARX_ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 20)


def records(folder):
    """Yield each record's name, its two parts as (y, u), and how many outputs start a run."""
    for name, m in (("dryer", 1), ("CD_player_arm", 2), ("robot_arm", 1), ("exchanger", 1)):
        halves = np.array_split(np.loadtxt(folder / f"daisy_{name}.dat")[:, -2 * m :], 2)
        yield name, [(half[:, m:], half[:, :m]) for half in halves], 20
    tanks = pd.read_csv(folder / "cascaded_tanks.csv")
    yield "tanks", [(tanks[[f"y{x}"]].values, tanks[[f"u{x}"]].values) for x in ("Est", "Val")], 50
    box = pd.read_csv(folder / "silverbox.csv.gz").to_numpy()
    yield "silverbox", [(x[:, 1:2], x[:, :1]) for x in (box[40650:105712], box[105712:127400])], 50


def arx_run(training, test, known, order):
    def regressors(y, u, t):
        return np.r_[y[t - order : t].ravel(), u[t - order : t + 1].ravel(), 1.0]

    rows = [regressors(*training, t) for t in range(order, len(training[0]))]
    slope, run = np.linalg.lstsq(rows, training[0][order:])[0], test[0].copy()
    for t in range(known, len(run)):
        run[t] = regressors(run, test[1], t) @ slope
    return run


def error(run, y, known):
    return np.sqrt(np.mean((run - y)[known:] ** 2)) / y.std(0).mean()


def best_arx(training, test, known):
    with np.errstate(all="ignore"):
        runs = (arx_run(training, test, known, order) for order in ARX_ORDERS)
        return np.nanmin([error(run, test[0], known) for run in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("../shared/data/plants"))
    for name, parts, known in records(parser.parse_args().data):
        for way, (training, (y, u)) in (("forward", parts), ("reversed", parts[::-1])):
            began = time.perf_counter()
            model = models.subspace_id(*training)
            seconds = time.perf_counter() - began
            ours = error(model.simulate(u, y[:known]), y, known)
            arx = best_arx(training, (y, u), known)
            print(f"{name}, {way}: {ours:.3f}, ARX {arx:.3f}; {model}; {seconds:.1f} s")
