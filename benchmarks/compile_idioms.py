"""How many of a hundred everyday functions compile, and agree with NumPy.

    python benchmarks/compile_idioms.py [names]

Each is the function of a `Nonlinear`, and is compared at every one of 200 random points. Its exact
Jacobian is compared with central differences at one.
"""

import sys
import warnings

import numpy as np
from idioms import processes, robotics

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine import derivatives
from factorgraph.nodes import Nonlinear

FUNCTIONS = {
    name: function
    for module in (robotics, processes)
    for name, function in vars(module).items()
    if name[0] != "_" and getattr(function, "__module__", None) == module.__name__
}


def fault(function):
    """Return why a function is called back, or None. Raise if an answer is wrong."""
    rng = np.random.default_rng(0)
    xs, us = rng.standard_normal((200, 6)), rng.standard_normal((200, 2))

    def plain(x, u):
        return np.ravel(function(x.copy(), u.copy()))

    wanted = np.array([*map(plain, xs, us)])
    g = fg.Graph()
    x, u = g.input("x", 6, over="time"), g.input("u", 2, over="time")
    g.add(Nonlinear(g.real("y", wanted.shape[1], over="time"), function, x, u, cov=1.0))
    with warnings.catch_warnings(record=True, action="always") as said:
        post = fg.infer(g, {"x": xs, "u": us}, schedules.Filter(), compiled=True)
    np.testing.assert_allclose(post["y"].mean, wanted, rtol=1e-9, atol=1e-11)
    slope = derivatives.jacobian(plain)(xs[0], us[0])[1]
    moves = [plain(xs[0] + step, us[0]) - plain(xs[0] - step, us[0]) for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(slope, np.transpose(moves) / 2e-6, rtol=1e-5, atol=1e-6)
    return next((str(x.message) for x in said if x.category is fg.PerformanceWarning), None)


def main(names):
    faults = {name: fault(FUNCTIONS[name]) for name in names}
    for name in filter(faults.get, names):
        print(f"{name}: {faults[name]}")
    compiled = sum(why is None for why in faults.values())
    print(f"{compiled} of {len(names)} compile. All agree with NumPy.")
    return compiled < 0.95 * len(names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FUNCTIONS)))
