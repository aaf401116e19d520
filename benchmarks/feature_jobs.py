"""The jobs that `features.py` times: a case from `feature_cases.py`, through one interface."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import feature_cases as cases
import numpy as np

import factorgraph as fg
from factorgraph import models, schedules


@dataclass
class Job:
    """`make(rng, size)` prepares the inputs, and returns the call to time."""

    name: str
    size: int
    make: Callable
    grows: bool = True
    in_process: bool = True

    def prepare(self, size, seed):
        return self.make(np.random.default_rng(seed), size)


def through(interface, case, **options):
    def make(rng, size):
        build, data = case(rng, size, **options)
        return lambda: interface(build(), data)

    return make


def infer(g, data, schedule=None):
    return np.asarray(fg.infer(g, data, schedule and schedule())["x"])


def covariances(g, data):
    return fg.infer(g, data)["x"].cov


def gauss_newton(g, data):
    return infer(g, data, schedules.GaussNewton)


def particles(g, data):
    return infer(g, data, lambda: schedules.Particles(200, seed=0, smooth=True))


def sum_product(g, data):
    return infer(g, data, schedules.SumProduct)


def infer_quietly(g, data):
    with warnings.catch_warnings(action="ignore", category=fg.PerformanceWarning):
        return infer(g, data)


def most_probable(g, data):
    return fg.most_probable(g, data)["s"]


def stream(g, data, **options):
    live, y = fg.stream(g, **options), data["y"]
    stamps = getattr(y, "index", [None] * len(y))
    for stamp, reading in zip(stamps, np.asarray(y), strict=True):
        np.asarray(live.update({"y": reading}, time=stamp)["x"])


def moving_horizon(g, data):
    stream(g, data, lag=5, schedule=schedules.GaussNewton())


def late_readings(g, data):
    live = fg.stream(g, lag=4)
    for time, reading in enumerate(data["y"]):
        live.update()
        np.asarray(live.observe({"y": reading}, time=max(time - 2, 0))["x"])


def fit(g, data):
    return fg.fit(g, data).summary()


def five_steps_of_a_fit(g, data):
    return fg.fit(g, data, iterations=5, tol=0)


def learn_tables(g, data):
    return fg.fit(g, data, free="all", pseudocounts=1).graph


def gradient(g, data):
    return dict(fg.infer(g, data).gradient)


def forecast(g, data):
    return fg.infer(g, data).forecast(12)["y"].std


def residual_tests(g, data):
    return fg.infer(g, data).residual_tests("y")


def sample(g, data):
    return fg.sample(g, sizes={"time": len(data["y"])}, seed=0)


def posterior_draws(g, data, schedule=None):
    return fg.infer(g, data, schedule and schedule()).sample(10, seed=0)


def merged_draws(g, data):
    return posterior_draws(g, data, lambda: schedules.ForwardBackward(schedules.Merge(8)))


def diagnose(g, data):
    return list(fg.start(g, data).diagnose())


def step(g, data):
    run = fg.start(g, data)
    run.until(time=len(data["y"]) // 2)
    return [run.step().message for _ in range(20)]


def page(g, data):
    fg.start(g, data).page("run.html")


def save_and_load(g, data):
    fg.save(fg.infer(g, data), "posterior.nc")
    return fg.load("posterior.nc")["x"].mean


def write_and_read(g, data):
    fg.write(g, "network.bif")
    return fg.read("network.bif")


def command(rng, count):
    path = f"network{count}.bif"
    fg.write(cases.large_network(rng, count)[0](), path)
    line = [sys.executable, "-m", "factorgraph", "infer", path, "-e", f"v{count - 1}=0"]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def plan(rng, horizon, n, **options):
    build = cases.plant(rng, n, **options)
    limits = 1.0 if "limit" in options else None
    return lambda: fg.plan(build(), "u", horizon, limits=limits).action


def plan_for_ever(rng, n):
    build = cases.plant(rng, n)
    return lambda: fg.plan(build(), "u", np.inf).gain


def plan_over_beliefs(rng, count):
    build = cases.hidden_process(rng, count)
    return lambda: fg.plan(build(), "u", np.inf, discount=0.9).bounds


def adapt(rng, acts):
    noise = rng.normal(0, 0.1, acts)

    def job():
        pilot, x = fg.Controller(cases.unknown_plant(), "u", 5), np.ones(1)
        for each in noise:
            x = 1.1 * x - 0.6 * pilot.act(x) + each

    return job


def control(rng, acts, n, **options):
    build, readings = cases.plant(rng, n, **options), rng.normal(0, 0.1, (acts, n // 2))

    def job():
        pilot = fg.Controller(build(), "u", 20, limits=1.0 if "limit" in options else None)
        for reading in readings:
            pilot.act(reading)

    return job


def simulate(rng, steps):
    build = cases.plant(rng, 4)
    return lambda: fg.simulate(fg.Controller(g := build(), "u", 20), g, steps, seed=0)


def identify(rng, length):
    y, u = cases.record(rng, length)
    return lambda: models.subspace_id(y, u).simulate(u)


def learn_manifold(rng, length):
    episode = cases.record(rng, length)
    return lambda: models.learn_manifold([episode], state_dim=3, seed=0)


def mosaic(rng, steps):
    from factorgraph.models.plants.switching import SwitchingPlant

    def job():
        plant = SwitchingPlant(seed=1)
        pilot = models.Mosaic(plant.target, dt=0.01, u_max=200.0, seed=0)
        for _ in range(steps):
            plant.step(pilot.act(plant.measure()))

    return job


once = partial(Job, grows=False)
large = {"n": 16, "modes": 4}
EVERY = [
    once("Smoother, 5 states, {} steps", 50, through(infer, cases.linear)),
    Job("Smoother, 5 states, {} steps", 20_000, through(infer, cases.linear)),
    Job("Smoother, a batch of {}", 200, through(infer, cases.batch)),
    once("Smoother, 64 states, {} steps", 1000, through(infer, cases.linear, n=64)),
    once("Smoother, 24 separate sensors, {} steps", 2000, through(infer, cases.sensors)),
    once(
        "Smoother, 16 states, 4 modes, flat prior, {} steps",
        1000,
        through(infer, cases.linear, flat=True, **large),
    ),
    once("Smoother, nonlinear, 16 states, {} steps", 1000, through(infer, cases.nonlinear, n=16)),
    Job(
        "Smoother, a function called back, {} steps", 300, through(infer_quietly, cases.called_back)
    ),
    once("Smoother, SumProduct, {} steps", 50, through(sum_product, cases.linear)),
    Job("Smoother, counts, {} steps", 2000, through(infer, cases.counts)),
    Job("Smoother, heavy tails, {} steps", 1000, through(infer, cases.heavy_tails)),
    Job("Smoother, affine SDE, {} uneven times", 3000, through(infer, cases.sde)),
    Job(
        "Smoother, nonlinear SDE, {} uneven times", 1000, through(infer, cases.sde, nonlinear=True)
    ),
    Job("Smoother, GaussNewton, {} steps", 500, through(gauss_newton, cases.nonlinear)),
    Job("Smoother, 200 particles, {} steps", 500, through(particles, cases.nonlinear)),
    Job("Pose graph with covariances, {} poses", 500, through(covariances, cases.poses)),
    once(
        "Most probable modes, 16 states, 4 modes, {} steps",
        1000,
        through(most_probable, cases.linear, **large),
    ),
    Job("Stream, 5 states, {} updates", 2000, through(stream, cases.linear)),
    once("Stream, 16 states, 4 modes, {} updates", 500, through(stream, cases.linear, **large)),
    Job("Stream, counts, {} updates", 1000, through(stream, cases.counts)),
    Job("Stream, affine SDE, {} stamped updates", 300, through(stream, cases.sde)),
    Job("Stream, {} late readings", 100, through(late_readings, cases.linear)),
    once("Stream, moving horizon, {} updates", 50, through(moving_horizon, cases.nonlinear)),
    once("Fit with errors, ARIMA(2, 1, 1), {} steps", 80, through(fit, cases.arima)),
    Job("Fit with errors, ARIMA(2, 1, 1), {} steps", 2000, through(fit, cases.arima)),
    Job("Fit with errors, level and season, {} dates", 1000, through(fit, cases.seasonal)),
    Job("Fit with errors, a factor of 6 series, {} steps", 3000, through(fit, cases.factors)),
    Job("Fit with errors, 3 regimes, {} steps", 2000, through(fit, cases.regimes)),
    Job("Fit with errors, counts, {} steps", 200, through(fit, cases.counts)),
    Job("Fit with errors, heavy tails, {} steps", 80, through(fit, cases.heavy_tails)),
    Job("Fit with errors, affine SDE, {} uneven times", 300, through(fit, cases.sde)),
    once(
        "Fit, 5 iterations, 16 states, 4 modes, {} steps",
        200,
        through(five_steps_of_a_fit, cases.linear, fitted=True, **large),
    ),
    Job("Gradient, 5 states, {} steps", 10_000, through(gradient, cases.linear, fitted=True)),
    Job(
        "Residual tests, level and season, {} dates", 3000, through(residual_tests, cases.seasonal)
    ),
    Job("Forecast, level and season, {} dates", 3000, through(forecast, cases.seasonal)),
    Job("Forecast, counts, {} steps", 2000, through(forecast, cases.counts)),
    Job("Sample, 5 states, {} steps", 20_000, through(sample, cases.linear)),
    Job("Sample, counts, {} steps", 10_000, through(sample, cases.counts)),
    Job("Sample 10 posterior paths, {} steps", 2000, through(posterior_draws, cases.linear)),
    once(
        "Sample 10 paths under Merge(8), 3 modes, {} steps",
        500,
        through(merged_draws, cases.linear, n=4, modes=3),
    ),
    Job("Sample a Bayesian mixture of {} points", 1000, through(posterior_draws, cases.mixture)),
    Job("Network, inference for {} rows", 3000, through(infer, cases.network)),
    Job("Network, learning from {} rows", 1000, through(learn_tables, cases.network)),
    Job("Network, inference on {} variables", 200, through(infer, cases.large_network)),
    Job("Network, write and read {} variables", 200, through(write_and_read, cases.large_network)),
    Job("Network, the command on {} variables", 200, command, in_process=False),
    Job("Plan, 16 states, 4 modes, {} steps", 500, partial(plan, **large)),
    Job("Plan, constrained, 6 states, {} steps", 1000, partial(plan, n=6, limit=0.3)),
    once("Plan, infinite horizon, {} states", 12, plan_for_ever),
    once("Plan, over beliefs, {} hidden states", 20, plan_over_beliefs),
    once("Controller, 16 states, 4 modes, {} acts", 50, partial(control, **large)),
    Job("Controller, constrained, 6 states, {} acts", 100, partial(control, n=6, limit=0.3)),
    Job("Controller, simulated for {} steps", 100, simulate),
    Job("Controller, adaptive, {} acts", 50, adapt),
    once("Controller, MOSAIC, {} acts", 600, mosaic),
    Job("Identification, linear, {} samples", 500, identify),
    once("Identification, switching, {} samples", 400, learn_manifold),
    Job("Diagnose, 2 modes, {} steps", 2000, through(diagnose, cases.linear, modes=2)),
    Job("Step 20 messages, half way through {} steps", 2000, through(step, cases.linear)),
    once("Export a page, {} steps", 50, through(page, cases.linear)),
    Job("Save and load a posterior, {} steps", 10_000, through(save_and_load, cases.linear)),
]
JOBS = {job.name.format(f"{job.size:,}"): job for job in EVERY}
