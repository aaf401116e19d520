"""A function that is called back from the compiled loop, against the same one compiled."""

import math
import warnings

import numpy as np
from contest import Contest, Row
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.nodes import Nonlinear, Normal


def pendulum(sin):
    def swing(x):
        return np.array([x[0] + 0.01 * x[1], x[1] - 0.0981 * sin(x[0])])

    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", 1, "time")
    return g.add(
        Normal(x.first, [1.0, 0.0], cov=0.1),
        Nonlinear(x, swing, x.prev, cov=1e-4),
        Normal(y, x[0], cov=0.01),
    )


def called_back():
    warnings.simplefilter("ignore", fg.PerformanceWarning)
    slow, quick = pendulum(math.sin), pendulum(np.sin)
    data = {"y": fg.sample(quick, sizes={"time": 10_000}, seed=0)["y"].values}
    return Contest(
        lambda: fg.infer(slow, data)["x"].mean,
        {"np.sin, compiled": lambda: fg.infer(quick, data)["x"].mean},
        lambda ours, theirs: assert_allclose(ours, theirs, atol=1e-9),
    )


ROWS = [Row("Smoother that calls math.sin back, 2 states, T=10,000", 0.01, called_back)]
