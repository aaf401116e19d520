"""Time the first answer to each job, from an empty kernel cache and then from the filled one.

    python benchmarks/first_answers.py [words in a job's name ...]

Each figure is from a new process, and runs from the built graph to the answer. The jobs are long
enough to be compiled. Processor time is summed over the cores, and moves less on a busy machine.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from rows.chains import random_system, with_gaps

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import Categorical, Cost, Nonlinear, Normal

LENGTH = 2000
rng = np.random.default_rng(0)


def chain(n, modes=1, flat=False, fitted=False):
    p, lead = max(n // 2, 1), (modes,) * (modes > 1)
    A, Q, C, R = random_system(rng, n, p, lead)
    if fitted:
        Q, R = fg.Parameter("Q", Q), fg.Parameter("R", R)
    make = models.linear_gaussian
    if lead:
        P = 0.8 * np.eye(modes) + 0.2 / modes
        make = functools.partial(models.switching, np.full(modes, 1 / modes), P)
    readings = with_gaps(rng, rng.normal(size=(LENGTH, p)), 0.1)
    return make(A, Q, C, R, cov=None if flat else 1.0), {"y": readings}


def smooth(*sizes, **options):
    g, data = chain(*sizes, **options)
    return lambda: fg.infer(g, data)["x"].mean


def forecast(*sizes, **options):
    g, data = chain(*sizes, **options)
    return lambda: fg.infer(g, data).forecast(12)["y"].mean


def stream(*sizes, **options):
    g, data = chain(*sizes, **options)

    def job():
        live = fg.stream(g, compiled=True)
        return [live.update({"y": row})["x"].mean for row in data["y"][:100]]

    return job


def fit(*sizes, **options):
    g, data = chain(*sizes, fitted=True, **options)
    return lambda: fg.fit(g, {"y": data["y"][:200]}, iterations=5, tol=0)


def draw(n, modes):
    g, data = chain(n, modes)
    how = schedules.ForwardBackward(schedules.Merge(8))
    return lambda: fg.infer(g, {"y": data["y"][:500]}, how).sample(10, seed=0)


def sensors(count):
    g = fg.Graph()
    x = g.real("x", 4, over="time")
    g.add(Normal(x.first, 0.0, 1.0), Normal(x, 0.9 * x.prev, 1.0))
    for i in range(count):
        g.add(Normal(g.real(f"y{i}", 1, over="time"), rng.normal(size=(1, 4)) @ x, 1.0))
    data = {f"y{i}": with_gaps(rng, rng.normal(size=LENGTH), 0.1) for i in range(count)}
    return lambda: fg.infer(g, data)["x"].mean


def lagged(n):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, sum(0.5 / n * x.lag(k + 1) for k in range(n)), 1.0), Normal(y, x, 1.0))
    return lambda: fg.infer(g, {"y": rng.normal(size=LENGTH)})["x"].mean


def scalars(n):
    g = fg.Graph()
    xs = [g.real(f"x{i}", 1, over="time") for i in range(n)]
    g.add(*(Normal(x, 0.8 * x.prev + 0.1 * xs[i - 1].prev, 1.0) for i, x in enumerate(xs)))
    g.add(*(Normal(x.first, 0.0, 1.0) for x in xs), Normal(g.real("y", 1, "time"), sum(xs), 1.0))
    return lambda: fg.infer(g, {"y": rng.normal(size=LENGTH)})["x0"].mean


def nonlinear(n):
    A, Q, C, R = random_system(rng, n, n // 2)
    g = fg.Graph()
    x, y = g.real("x", n, over="time"), g.real("y", n // 2, over="time")
    move = Nonlinear(x, lambda x: A @ np.tanh(x), x.prev, cov=Q)
    g.add(Normal(x.first, 0.0, 1.0), move, Normal(y, C @ x, R))
    return lambda: fg.infer(g, {"y": rng.normal(size=(LENGTH, n // 2))})["x"].mean


def best(*sizes):
    g, data = chain(*sizes)
    return lambda: fg.most_probable(g, data)["s"]


def plant(n, modes):
    A, Q, C, R = random_system(rng, n, n // 2, (modes,))
    g = fg.Graph()
    s, x, u = g.discrete("s", modes, "time"), g.real("x", n, "time"), g.input("u", 2, "time")
    drift = fg.select(A, s) @ x.prev + rng.normal(size=(n, 2)) @ u.prev
    return g.add(
        Categorical(s.first, np.full(modes, 1 / modes)),
        Categorical(s, fg.select(0.8 * np.eye(modes) + 0.2 / modes, s.prev)),
        Normal(x.first, 0.0, 1.0),
        Normal(x, drift, fg.select(Q, s)),
        Normal(g.real("y", n // 2, "time"), C[0] @ x, R[0]),
        Cost(x),
        Cost(u),
    )


def plan(n, modes):
    g = plant(n, modes)
    return lambda: fg.plan(g, "u", LENGTH).gain


def control(n, modes):
    g = plant(n, modes)

    def job():
        pilot = fg.Controller(g, "u", 20, compiled=True)
        return [pilot.act(row) for row in rng.normal(size=(50, n // 2))]

    return job


def job(name, make, *sizes, **options):
    states, modes = (*sizes, 1)[:2]
    name += f", {states} states" + f", {modes} modes" * (modes > 1)
    return name + ", flat prior" * bool(options), functools.partial(make, *sizes, **options)


JOBS = dict(
    [
        *(job("Smoother", smooth, n) for n in (4, 7, 16, 64)),
        *(job("Smoother", smooth, n, flat=True) for n in (7, 16)),
        *(job("Smoother", smooth, n, 4) for n in (4, 7, 16)),
        job("Smoother", smooth, 16, 4, flat=True),
        job("Smoother and forecast", forecast, 16),
        *(job("Stream", stream, 16, modes) for modes in (1, 4)),
        *(job("Fit", fit, 16, modes) for modes in (1, 4)),
        job("Plan", plan, 16, 4),
        job("Controller", control, 16, 4),
        job("Draws under Merge(8)", draw, 4, 3),
        ("Smoother, 4 states, 24 separate sensors", functools.partial(sensors, 24)),
        job("Smoother over lags", lagged, 16),
        job("Smoother over scalar variables", scalars, 16),
        job("Nonlinear smoother", nonlinear, 16),
        job("Most probable modes", best, 16, 4),
    ]
)


def in_new_process(name, cache):
    env = {**os.environ, "FACTORGRAPH_CACHE": cache}
    output = subprocess.check_output([sys.executable, __file__, "--one", name], env=env)
    return [f"{float(seconds):.2f} s" for seconds in output.split()]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        import xarray  # noqa: F401  (its import is no part of the wait for a kernel)

        call = JOBS[sys.argv[2]]()
        began, used = time.perf_counter(), time.process_time()
        call()
        print(time.perf_counter() - began, time.process_time() - used)
    else:
        print("| Job | Empty cache | Processor time | Filled cache | Processor time |")
        print("|---" * 5 + "|")
        for name in (name for name in JOBS if all(word in name for word in sys.argv[1:])):
            with tempfile.TemporaryDirectory() as cache:
                empty, filled = (in_new_process(name, cache) for _ in range(2))
            print("|", " | ".join([name, *empty, *filled]), "|", flush=True)
