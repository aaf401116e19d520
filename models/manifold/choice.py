"""Choosing among a linear model, its splits into modes, and the mixture, by cross-validation."""

import copy
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factorgraph.errors import DataError, inner_iterations
from factorgraph.models.identification import local, multistep, selection
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.multistep import LocalModels, Runs
from factorgraph.models.manifold import graphs
from factorgraph.models.manifold.mixture import FLOOR, Learned, MixtureRoute, extent
from factorgraph.models.manifold.signals import end_to_end
from factorgraph.schedules.chain.schedules import Filter, ForwardBackward
from factorgraph.schedules.fitting.fit import fit
from factorgraph.schedules.inference import infer
from factorgraph.schedules.variational.starts import kmeans

#: The numbers of modes that a linear model is split into, and the mark of the mixture among them.
SPLITS, MIXTURE = (2, 3, 4, 6, 10, 20), 0
#: Errors are judged up to the second of these steps ahead; one step, if not as far as the first.
SHORT, LONGEST = 8, 128
#: A model is clearly better than another with this share of its error.
CLEARLY = 0.75
#: The least that each doubling of the modes must take off the log of the held-out error.
PARSIMONY = 0.02
#: The most samples that start a rival, that set its noise, and that its runs cover.
START_SAMPLES, NOISE_SAMPLES, RUN_SAMPLES = 5000, 2000, 20000
#: The most numbers in a refinement's Jacobian, and the fewest errors for each entry refined.
MOST_NUMBERS, FEWEST_ERRORS = 4 * 10**6, 4
#: How often states are filtered afresh and the model refined from them, unless that changes the
#: error by less than this share.
ROUNDS, SETTLED = 4, 0.1
#: A refined model's states may leave their range in the data by this share of it.
MARGIN = 0.5
#: Stands for no limit on a linear model's states, and keeps an unstable one from overflowing.
FAR = 1e12


class Choice(NamedTuple):
    """A model, its held-out error and the linear model's, and over how many steps those are."""

    model: Learned
    error: float = np.nan
    linear_error: float = np.nan
    horizon: int = 0


def chosen(
    data: Episodes, filled: Episodes, route: MixtureRoute, feedback: bool, rng: np.random.Generator
) -> Choice:
    """Return the kind of model that does best on held-out data, fitted to all of them."""
    folds = [
        Rivals(data, filled, part, route, feedback, copy.deepcopy(rng))
        for part in selection.held_out(filled)
    ]
    first = folds[0]
    try:
        horizon, error, linear_error = first.horizon, first.judged(first.mixture), first.error(1)
        # Splitting a linear model helps where the state is hidden, over runs of some length.
        hidden = horizon > 1 and data.y.shape[1] < route.state_dim
        if hidden or error > CLEARLY * linear_error:
            return _contest(folds, data)
        gains = horizon > 1 and first.error(MIXTURE) < (1 - SETTLED) * error
    except DataError:  # too few to hold some out; the route refuses those that are too few for it
        return Choice(route.learned(data, filled, rng))
    model = route.learned(data, filled, rng)
    if gains:
        model, error = refined(model, data, horizon), first.error(MIXTURE)
    return Choice(model, error, linear_error, horizon)


def _contest(folds: list["Rivals"], data: Episodes) -> Choice:
    """Return the best of the refined models, from the simplest up."""
    first, horizon = folds[0], folds[0].horizon
    for fold in folds:
        fold.horizon = horizon
    # Half the standard error of the log of an error, counting runs that do not overlap.
    price = max(PARSIMONY, math.sqrt(horizon / (8 * min(len(data.y), RUN_SAMPLES))))

    def logs(modes: int, count: int = len(folds)) -> float:
        return float(np.log([fold.error(modes) for fold in folds[:count]]).mean())

    def beats(modes: int, other: int) -> bool:
        """A rival that falls clearly behind, beyond chance, is spared the remaining folds."""
        sizes = [k or first.mixture.live.sum() for k in (modes, other)]
        behind = 4 * price - np.log(CLEARLY)
        ahead = (logs(modes, k + 1) < logs(other, k + 1) + behind for k in range(len(folds)))
        return all(ahead) and logs(modes) + price * np.log2(sizes[0] / sizes[1]) < logs(other)

    best, failures = 1, 0
    for modes in SPLITS:
        if modes <= first.route.modes and failures < 2 + (best == 1):
            best, failures = (modes, 0) if beats(modes, best) else (best, failures + 1)
    best = MIXTURE if beats(MIXTURE, best) else best
    sample = data.thinned(RUN_SAMPLES)
    start = min((x.rival(best) for x in folds), key=lambda model: _error(model, sample, horizon))
    return Choice(refined(start, data, horizon), math.exp(logs(best)), math.exp(logs(1)), horizon)


class Rivals:
    """The models of the data without a `part`, and their errors on that part."""

    def __init__(
        self,
        data: Episodes,
        filled: Episodes,
        part: np.ndarray,
        route: MixtureRoute,
        feedback: bool,
        rng: np.random.Generator,
    ) -> None:
        self.route, self._feedback, self._rng = replace(route, progress=False), feedback, rng
        self._training, self._rest = data.part(~part), data.part(part).thinned(RUN_SAMPLES)
        self._start = [x.part(~part).thinned(START_SAMPLES) for x in (data, filled)]
        #: The refined model with so many modes, and its held-out error.
        self.rival = functools.cache(self._rival)
        self.error = functools.cache(lambda modes: self.judged(self.rival(modes)))

    @functools.cached_property
    def mixture(self) -> Learned:
        """The paper's model."""
        return self.route.learned(self._start[0], self._start[1], self._rng)

    @functools.cached_property
    def linear(self) -> Learned:
        """The model of `subspace_id`, with spare modes so that all rivals share their kernels."""
        (data, filled), n, slots = self._start, self.route.state_dim, self.route.modes
        if windows := selection.windows(filled, n):
            (slope, intercept, cov), state_cov, _ = selection.selected(filled, n, windows)[0]
            root = np.eye(len(cov))
            root[:n, :n] = np.linalg.cholesky(state_cov + 1e-9 * np.trace(state_cov) * np.eye(n))
            white = np.linalg.inv(root)
            rows = white @ np.column_stack([slope[:, :n] @ root[:n, :n], slope[:, n:], intercept])
            fitted, cov = (
                LocalModels(rows[None, :n], np.zeros((1, n + 1)), rows[n:]),
                white @ cov @ white.T,
            )
            noise = {"Q": cov[:n, :n] + FLOOR["Q"] * np.eye(n), "R": np.diag(cov)[n:] + FLOOR["R"]}
        else:  # the episodes are too short for windows
            one = replace(self.route, modes=1).learned(data, filled, self._rng).arrays
            fitted, noise = LocalModels.of(one), {name: one[name] for name in "QR"}
        arrays = fitted.arrays(slots, self.route.feedthrough is not None)
        arrays = _with_noise(arrays | noise, data)
        return Learned(arrays, np.outer([-FAR, FAR], np.ones(n)), refined=True)

    @functools.cached_property
    def horizon(self) -> int:
        """How far ahead to judge. Under feedback later inputs would give the noise away."""
        lengths = np.diff(self._rest.ends, prepend=0)
        longest = int(np.clip(lengths @ lengths // lengths.sum() // 2, 1, LONGEST))
        if self._feedback or longest < SHORT:
            return 1

        def foreseen(model: Learned, share: float) -> int:
            sums, counts = (x.cumsum(0) for x in _squares(model, self._rest, longest))
            within = (sums / np.maximum(counts, 1)).sum(1) < share * self._variances.sum()
            return int(within.cumprod().sum())

        # A chaotic plant must get a short one, or its model would be taught to give up early.
        found = max(foreseen(self.linear, 0.5), foreseen(self.mixture, 0.05))
        return found if found >= SHORT else 1

    def judged(self, model: Learned) -> float:
        """Return a model's held-out RMS error, over the outputs' standard deviation."""
        return _error(model, self._rest, self.horizon, self._variances)

    @functools.cached_property
    def _variances(self) -> np.ndarray:
        return np.nanvar(np.vstack([self._training.y, self._rest.y]), 0) + 1e-12

    def _rival(self, modes: int) -> Learned:
        horizon = self.horizon
        if modes == 1:
            return refined(self.linear, self._training, horizon)
        model = self.mixture if modes == MIXTURE else self.rival(1)
        arrays = _with_own_inputs(model.arrays)
        x = _states(arrays, self._start[0])
        x = x[~np.isnan(x).any(1)]
        if modes != MIXTURE:
            lines, _, sensor = LocalModels.of(arrays)
            regions = np.eye(modes)[kmeans(x, modes, self._rng)]
            # Soft borders leave each mode some say, and so some slope, everywhere.
            gate = np.column_stack(local.discriminant(x, regions))[regions.any(0)] / 2
            split = LocalModels(lines.repeat(len(gate), 0), gate, sensor)
            arrays = arrays | split.arrays(self.route.modes, "D" in arrays)
        return refined(Learned(arrays, extent(x, MARGIN), True), self._training, horizon)


def refined(model: Learned, data: Episodes, horizon: int) -> Learned:
    """Return a model of lower errors in runs from its filter's states, with the noise to match."""
    arrays, limits, data = _with_own_inputs(model.arrays), model.limits, data.thinned(RUN_SAMPLES)
    fitted, p = LocalModels.of(arrays), data.y.shape[1]
    samples = min(
        MOST_NUMBERS // (len(fitted.entries) * max(len(arrays["Q"]), p)), RUN_SAMPLES // 2
    )
    if min(samples, len(data.y)) * p < FEWEST_ERRORS * len(fitted.entries):
        return model
    least = _error(model, data, horizon)
    for turn in range(ROUNDS):
        x = _states(arrays, data)
        limits = extent(x, MARGIN) if len(fitted.lines) > 1 else limits
        runs = Runs.of(data, x, horizon, samples)
        fitted = multistep.refined(fitted, runs, limits, "D" in arrays)
        arrays = arrays | fitted.arrays(len(arrays["A"]), "D" in arrays)
        # Other noise gives other states to start from, which the later rounds get used to.
        arrays = arrays if turn else _with_noise(arrays, data)
        error = _error(trial := Learned(arrays, limits, refined=True), data, horizon)
        settled = abs(math.log(error / least)) < SETTLED
        if error < least:
            model, least = trial, error
        if settled:
            break
    return model


def _with_own_inputs(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays with a B for each mode."""
    if "B" not in arrays:
        return arrays
    return arrays | {"B": arrays["B"] * np.ones((len(arrays["A"]), 1, 1))}


def _with_noise(arrays: dict[str, np.ndarray], data: Episodes) -> dict[str, np.ndarray]:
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


def _states(arrays: dict[str, np.ndarray], data: Episodes) -> np.ndarray:
    """Return the filter's means; NaN in gaps, and until it has seen enough of an episode."""
    graph = graphs.recordings(_with_own_inputs(arrays))
    x = np.array(infer(graph, end_to_end(data), Filter(graphs.collapse(arrays)))["x"])
    (n, p), ages = arrays["C"].T.shape, data.ages
    x[np.isnan(data.y).all(1) | (ages < min(5 * (-(-n // p) - 1), np.median(ages) // 2))] = np.nan
    if np.isnan(x).all():
        raise DataError("There is too little data to find any state.")
    return x


def _squares(model: Learned, data: Episodes, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums and the counts (step, output) of the squared errors of many runs."""
    runs = Runs.of(data, _states(model.arrays, data), horizon, 4 * RUN_SAMPLES)
    errors = runs.errors(LocalModels.of(model.arrays), model.limits)
    return np.nansum(errors**2, 1), (~np.isnan(errors)).sum(1)


def _error(
    model: Learned, data: Episodes, horizon: int, variances: np.ndarray | float = 1.0
) -> float:
    sums, counts = (x.sum(0) for x in _squares(model, data, horizon))
    return float(np.sqrt((sums / np.maximum(counts, 1)).sum() / np.sum(variances) + 1e-14))
