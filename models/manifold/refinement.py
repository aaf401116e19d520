"""Refining a gated model's mean dynamics, on single steps or on free runs from its filter's states.

EM is content with modes that disagree where they overlap, so long as the wrong one is unlikely. A
filter then explains a bad reading by that mode, and a plan counts on it. These refinements fit the
average of the modes to the data, and make them agree.
"""

import math

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError, inner_iterations
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.multistep import LocalModels, Objective, Penalties, Runs
from factorgraph.models.manifold import graphs, mixture
from factorgraph.models.manifold.mixture import FLOOR, Learned, extent
from factorgraph.models.manifold.signals import end_to_end
from factorgraph.schedules.chain.schedules import Filter, ForwardBackward
from factorgraph.schedules.fitting.fit import fit
from factorgraph.skeleton import shared

#: For single steps between states, and for free runs, whose errors are correlated.
IN_STEPS, IN_RUNS = Penalties(0.5, 0.01, 0.001), Penalties(0.1, 30.0, 0.01)
#: Runs that cover no more samples than this are easily overfitted, so the modes are kept closer.
FEW, IN_FEW_RUNS = 2000, IN_RUNS._replace(scatter=0.3)
#: The most samples that set a model's noise, and that a refinement reads.
NOISE_SAMPLES, RUN_SAMPLES = 2000, 20000
#: The most numbers in the Jacobian of runs, and the fewest errors for each entry refined.
MOST_NUMBERS, FEWEST_ERRORS = 4 * 10**6, 4
#: The most pairs of points that stand for the beliefs about single steps.
MOST_PAIRS = 4000
#: The fit to those starts close, and ends once a step gains less than this share.
STEPS_SETTLED = 3e-3
#: How often states are filtered afresh and the model refined from them, unless that changes the
#: error by less than this share.
ROUNDS, SETTLED = 4, 0.1
#: A refined model's states may leave their range in the data by this many times that range.
MARGIN = 1.5


class FilterPass:
    """A model, and what its filter believes of each step of some data.

    Attributes
    ----------
    steps
        The joint belief about the state before each step and after it.
    states
        The mean at each sample; NaN in gaps, and until enough of an episode has been seen.
    """

    def __init__(self, model: Learned, data: Episodes) -> None:
        self.model, self.data, self.means = model, data, LocalModels.of(model.arrays)
        g = graphs.recordings(_with_own_inputs(model.arrays))
        problem = Problem.read(g, end_to_end(data))
        refs, (p, n), ages = [g["x"].prev, g["x"]], model.arrays["C"].shape, data.ages
        # Asking for the joint belief alone saves a pass, and its kernel.
        binding = Filter("gpb1").bind_joint(twin := shared(problem), refs)
        self.steps = binding.result(problem, binding.run(twin)).joint(*refs)
        x = self.states = np.vstack([np.full(n, np.nan), self.steps.values[:, n:]])
        early = ages < min(5 * (-(-n // p) - 1), np.median(ages) // 2)
        x[np.isnan(data.y).all(1) | early] = np.nan
        if np.isnan(x).all():
            raise DataError("There is too little data to find any state.")

    def squares(self, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums and the counts (step, output) of the squared errors of many runs."""
        runs = Runs.of(self.data, self.states, horizon, 2 * RUN_SAMPLES)
        paths = self.means.run(runs.start, runs.v, *self.model.limits)
        errors = (runs.y - paths @ self.means.sensor.T)[1:]
        return np.nansum(errors**2, 1), (~np.isnan(errors)).sum(1)

    def error(self, horizon: int, variance: float = 1.0) -> float:
        """Return the RMS error up to `horizon` steps ahead, over the root of a `variance`."""
        sums, counts = (x.sum(0) for x in self.squares(horizon))
        return float(np.sqrt((sums / np.maximum(counts, 1)).sum() / variance + 1e-14))

    def objective(self, means: LocalModels, horizon: int) -> Objective | None:
        """Return the loss of runs from the states; None if they are too few for so many entries."""
        (p, n), entries = self.model.arrays["C"].shape, len(means.entries)
        samples = min(MOST_NUMBERS // (entries * max(n, p)), RUN_SAMPLES // 2)
        if min(samples, len(self.data.y)) * p < FEWEST_ERRORS * entries:
            return None
        limits = extent(self.states, MARGIN) if len(means.lines) > 1 else self.model.limits
        runs = Runs.of(self.data, self.states, horizon, samples)
        return Objective(means, runs, limits, IN_RUNS if runs.samples > FEW else IN_FEW_RUNS)


def on_steps(model: Learned, data: Episodes) -> Learned:
    """Return a model whose mean dynamics fit the steps that its filter believes in."""
    now = FilterPass(model, data := data.thinned(RUN_SAMPLES))
    arrays, means, n = model.arrays, now.means, len(model.arrays["Q"])
    times, (_, u) = data.windows([(now.states, range(-1, 1)), (data.u, range(-1, 0))])
    if len(means.lines) == 1 or len(times) * n < FEWEST_ERRORS * means.lines.size:
        return model
    # A step stands as pairs of sigma points. Where steps are many, each gives only some of its own.
    pairs = np.arange(min(max(MOST_PAIRS, len(times)), 2 * n * len(times)))
    step, axis = pairs % len(times), (pairs // len(times) + pairs % len(times)) % (2 * n)
    variances, axes = np.linalg.eigh(now.steps.cov.values[times - 1])
    offset = axes[step, :, axis] * np.sqrt(2 * n * np.maximum(variances[step, axis, None], 0.0))
    centre = now.steps.values[times[step] - 1]
    before, after = np.hsplit(np.vstack([centre + offset, centre - offset]), 2)
    v = np.tile(np.column_stack([u, np.ones(len(u))])[step], (2, 2, 1))
    # The next state is read as it is, in units of its noise.
    white = np.linalg.inv(np.linalg.cholesky(arrays["Q"]))
    start = means._replace(sensor=np.pad(white, ((0, 0), (0, v.shape[-1]))))
    runs = Runs(before, np.stack([np.nan * after, after @ white.T]), v, len(times))
    fixed, own_inputs = LocalModels(*map(np.zeros_like, start)), np.ndim(arrays.get("B", 0)) == 3
    fixed.sensor[:], fixed.lines[..., n:-1] = True, not own_inputs
    unbounded = np.outer([-np.inf, np.inf], np.ones(n))
    found = Objective(start, runs, unbounded, IN_STEPS).minimised(start, fixed, STEPS_SETTLED)
    misses = after - found.run(before, v, *unbounded)[1, :, :n]
    changed = found.arrays(len(arrays["A"]), False)
    changed = {name: changed[name] for name in ["A", "b", "gate", "gate_bias", *"B" * own_inputs]}
    limits = extent(now.states, mixture.MARGIN)
    noise = misses.T @ misses / len(misses) + FLOOR["Q"] * np.eye(n)
    return model._replace(arrays=arrays | changed | {"Q": noise}, limits=limits)


def on_runs(now: FilterPass, horizon: int, start: LocalModels | None = None) -> FilterPass:
    """Return a model of lower errors in runs from its filter's states, with the noise to match.

    It starts from the model's own mean dynamics, or else from others in the same basis.
    """
    best, least = now, now.error(horizon)
    arrays, means = now.model.arrays, start or now.means
    fixed = LocalModels(*map(np.zeros_like, means))
    fixed.sensor[:, len(arrays["Q"]) : -1] = "D" not in arrays
    for turn in range(ROUNDS):
        if (objective := now.objective(means, horizon)) is None:
            break
        means = objective.minimised(means, fixed)
        arrays = arrays | means.arrays(len(arrays["A"]), "D" in arrays)
        # Other noise gives other states to start from, which the later rounds get used to.
        arrays = arrays if turn else with_noise(arrays, now.data)
        now = FilterPass(Learned(arrays, objective.limits, refined=True), now.data)
        error = now.error(horizon)
        settled = abs(math.log(error / least)) < SETTLED
        if error < least:
            best, least = now, error
        if settled:
            break
    return best


def split(now: FilterPass, modes: int, horizon: int) -> FilterPass:
    """Return a refined model with more modes, split along the direction that promises most."""
    x, C = now.states[~np.isnan(now.states).any(1)], now.model.arrays["C"]
    # The axes of the whitened state are taken in order of how much the outputs show of them.
    root = np.linalg.cholesky(np.atleast_2d(np.cov(x.T)) + 1e-9 * np.eye(x.shape[1]))
    axes = np.linalg.svd(C @ root)[2] @ np.linalg.inv(root)
    directions = [*axes, *(axes[0] + axes[1:2]), *(axes[0] - axes[1:2])]
    starts = [now.means.split(x, direction, modes) for direction in directions]
    objective = now.objective(starts[0], horizon)
    return on_runs(now, horizon, min(starts, key=objective.promised)) if objective else now


def with_noise(arrays: dict[str, np.ndarray], data: Episodes) -> dict[str, np.ndarray]:
    """Return the arrays with the most probable Q and R."""
    with inner_iterations():
        found = fit(
            graphs.recordings(arrays),
            end_to_end(data.thinned(NOISE_SAMPLES)),
            ForwardBackward(graphs.collapse(arrays)),
            fixed=[name for name in arrays if name not in FLOOR],
            floor=FLOOR,
            restarts=0,
            iterations=8,
            tol=1.0,
            progress=False,
        )
    return dict(found)


def _with_own_inputs(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays with a B for each mode, so that all models share their kernels."""
    if "B" not in arrays:
        return arrays
    return arrays | {"B": arrays["B"] * np.ones((len(arrays["A"]), 1, 1))}
