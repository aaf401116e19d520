"""The Duffing equation, fitted to the Silverbox record and then run free on its two tests.

    python benchmarks/silverbox.py path/to/silverbox.csv.gz [rows]

The record (Wigren and Schoukens 2013) has the input u and the output y of an electronic oscillator,
in volts. The fit reads the first `rows` of the training part, and has no process noise, so it
minimises the error of a free run. A test is run from its input alone, starting at rest.
"""

import sys
import time

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

import factorgraph as fg
from factorgraph.nodes import SDE, Normal

#: In milliseconds.
STEP = 1000 / 610.35
TRAINING = slice(40650, 105712)
TESTS = {"multisine": slice(105712, 127400), "arrow": slice(100, 40575)}
#: A test is scored after this many rows, by which its unknown start has died away.
SETTLING = 200


def duffing(x, u, stiffness, damping, cubic, gain, offset):
    push = gain * u[0] + offset
    return np.array([x[1], push - damping * x[1] - stiffness * x[0] - cubic * x[0] ** 3])


def model():
    g = fg.Graph()
    x, y, u = g.real("x", 2, over="time"), g.real("y", over="time"), g.input("u", over="time")
    guesses = {"stiffness": 0.1, "damping": 0.1, "cubic": 0.0, "gain": 0.1, "offset": 0.0}
    constants = [fg.Parameter(name, guess) for name, guess in guesses.items()]
    return g.add(
        Normal(x.first, 0.0, cov=1e-3),
        SDE(x, duffing, x.prev, u.prev, *constants, dt=STEP),
        Normal(y, x[0], cov=fg.Parameter("noise", 1e-2)),
    )


def main(path, rows=4000):
    record = pd.read_csv(path)
    began = time.perf_counter(), time.process_time()
    # The real input is smooth, so the value to hold over a step is that at its middle.
    record["u"] = CubicSpline(record.index, record.u)(record.index + 0.5)
    fit = fg.fit(model(), record[TRAINING][: int(rows)])
    print(fit.summary()[["estimate", "stderr"]])
    for name, part in TESTS.items():
        run = fg.infer(fit.graph, record[part][["u"]], fg.schedules.Filter())["y"].mean
        errors = (run.values[:, 0] - record.y[part])[SETTLING:]
        print(f"{name}: {1000 * np.sqrt(np.mean(errors**2)):.2f} mV")
    wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    print(f"{wall:.1f} s in all, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
