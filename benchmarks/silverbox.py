"""The Duffing equation, fitted to the Silverbox record and then run free on its two tests.

    python benchmarks/silverbox.py path/to/silverbox.csv.gz [rows] [method]

The record (Wigren and Schoukens 2013) has the input u and the output y of an electronic oscillator,
in volts. The fit reads the first `rows` of the training part. A free run is given only the input.
"""

import sys
import time

import numpy as np
import pandas as pd

import factorgraph as fg
from factorgraph.nodes import SDE, Normal

#: In milliseconds.
STEP = 1000 / 610.35
TRAINING, TESTS = (
    slice(40650, 105712),
    {"multisine": slice(105712, 127400), "arrow": slice(100, 40575)},
)
#: The rows at the start of a test whose outputs give the state that the run starts from.
SETTLING = 50


def duffing(x, u, stiffness, damping, cubic, gain, offset):
    push = gain * u[0] + offset
    return np.array([x[1], push - damping * x[1] - stiffness * x[0] - cubic * x[0] ** 3])


def model(method):
    g = fg.Graph()
    x, y, u = g.real("x", 2, over="time"), g.real("y", over="time"), g.input("u", over="time")
    guesses = {"stiffness": 0.1, "damping": 0.1, "cubic": 0.0, "gain": 0.1, "offset": 0.0}
    constants = [fg.Parameter(name, guess) for name, guess in guesses.items()]
    q, r = fg.Parameter("q", 1e-2), fg.Parameter("r", 1e-2)
    # The input varies smoothly, so the value to hold is its mean over the step.
    push = (u.prev + u) / 2
    return g.add(
        Normal(x.first, 0.0, cov=1e-2),
        SDE(x, duffing, x.prev, push, *constants, dt=STEP, diffusion=[0, q], method=method),
        Normal(y, x[0], cov=r),
    )


def main(path, rows=4000, method="linearise"):
    record = pd.read_csv(path)
    began = time.perf_counter(), time.process_time()
    fit = fg.fit(model(method), record[TRAINING][: int(rows)])
    print(fit.summary(), fit.iterations, fit.converged, time.process_time() - began[1])
    for name, part in TESTS.items():
        test = record[part]
        data = {"u": test.u, "y": test.y.where(np.arange(len(test)) < SETTLING)}
        run = fg.infer(fit.graph, data, fg.schedules.Filter())["x"].mean.values[:, 0]
        print(f"{name}: {1000 * np.sqrt(np.mean((run - test.y)[SETTLING:] ** 2)):.3f} mV")
    wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    print(f"{wall:.1f} s in all, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
