"""Choosing among a linear model, its splits into modes, and the mixture, by cross-validation."""

import copy
import functools
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factorgraph.errors import DataError
from factorgraph.models.identification import selection
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.multistep import LocalModels
from factorgraph.models.manifold import refinement
from factorgraph.models.manifold.mixture import FLOOR, Learned, MixtureRoute
from factorgraph.models.manifold.refinement import RUN_SAMPLES, FilterPass

#: Stands for the mixture among the rivals, which otherwise go by their number of modes.
MIXTURE = 0
#: Errors are judged up to the second of these steps ahead; one step, if not as far as the first.
SHORT, LONGEST = 8, 128
#: A model is clearly better than another with this share of its error.
CLEARLY = 0.75
#: The least that each doubling of the modes must take off the log of the error.
PARSIMONY = 0.02
#: The weight of the held-out error against the training error, as in Efron's .632 estimator.
HELD_OUT = 0.632
#: The most samples that start a rival.
START_SAMPLES = 5000
#: Stands for no limit on a linear model's states, and keeps an unstable one from overflowing.
FAR = 1e12


class Choice(NamedTuple):
    """A model, its held-out error and the linear model's, and over how many steps those are.

    The `others` are models that the data cannot tell from it.
    """

    model: Learned
    error: float = np.nan
    linear_error: float = np.nan
    horizon: int = 0
    others: tuple[Learned, ...] = ()


def chosen(
    data: Episodes, filled: Episodes, route: MixtureRoute, feedback: bool, rng: np.random.Generator
) -> Choice:
    """Return the kind of model that does best on held-out data, fitted to all of them."""
    folds = [
        Rivals(data, filled, part, route, feedback, copy.deepcopy(rng))
        for part in selection.held_out(filled)
    ]
    first, sample = folds[0], data.thinned(RUN_SAMPLES)
    try:
        horizon = first.horizon
        # Splitting a linear model helps where the state is hidden, over runs of some length.
        if horizon > 1 and first.hidden:
            return _contest(folds, sample)
        error, linear_error = first.judged(first.mixture), first.error(1)
        if error > CLEARLY * linear_error:
            return _contest(folds, sample)
        gains = horizon > 1 and first.error(MIXTURE) < CLEARLY * error
    except DataError:  # too few to hold some out; the route refuses those that are too few for it
        return Choice(route.learned(data, filled, rng))
    model = refinement.on_steps(route.continued(first.mixture, data), data)
    if gains:
        model = refinement.on_runs(FilterPass(model, sample), horizon).model
    return Choice(model, first.error(MIXTURE) if gains else error, linear_error, horizon)


def _contest(folds: list["Rivals"], data: Episodes) -> Choice:
    """Return the best of the refined models, from the simplest up."""
    first, horizon = folds[0], folds[0].horizon
    for fold in folds:
        fold.horizon = horizon
    # Half the standard error of the log of an error, counting runs that do not overlap.
    price = max(PARSIMONY, math.sqrt(horizon / (8 * len(data.y))))

    def loss(modes: int, count: int = len(folds)) -> float:
        return statistics.fmean(fold.loss(modes) for fold in folds[:count])

    def beats(modes: int, other: int) -> bool:
        """A rival that falls clearly behind, beyond chance, is spared the remaining folds."""
        ours, theirs = (k or first.mixture.live.sum() for k in (modes, other))
        behind = 4 * price - math.log(CLEARLY)
        ahead = (loss(modes, k + 1) < loss(other, k + 1) + behind for k in range(len(folds)))
        return all(ahead) and loss(modes) + price * math.log2(ours / theirs) < loss(other)

    best, sizes = 1, _sizes(first.route.modes)
    for modes in sizes:
        best = modes if beats(modes, best) else best
        if best != modes and modes >= 4:  # two may be too few to show a gain
            break
    # Where a linear model follows a hidden state throughout, its splits are the better start.
    followed = first.hidden and SHORT <= first.longest <= first.linear_reach
    if first.route.per_component or not followed:
        best = MIXTURE if beats(MIXTURE, best) else best
    starts = [FilterPass(fold.rival(best).model, data) for fold in folds]
    starts.sort(key=lambda each: each.error(horizon))
    if best == 1 or len(folds) == 1:
        starts = starts[:1]
    else:  # a short record leaves several models open: each fold's, also of other small sizes
        near = (k for k in sizes if best != k <= max(best, 4) and loss(k) < loss(best) + 4 * price)
        starts += [FilterPass(fold.rival(k).model, data) for k in near for fold in folds]
    model, *others = (refinement.on_runs(start, horizon).model for start in starts)
    errors = (statistics.geometric_mean(fold.error(k) for fold in folds) for k in (best, 1))
    return Choice(model, next(errors), next(errors), horizon, tuple(others))


def _sizes(most: int) -> list[int]:
    """Return the numbers of modes to split into: doublings, and the `most` if that adds half."""
    return [min(2**k, most) for k in range(1, most.bit_length() + 1) if 3 * 2**k <= 4 * most]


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
        self.route, self._rng = replace(route, progress=False), rng
        self._training, self._rest = (data.part(x).thinned(RUN_SAMPLES) for x in (~part, part))
        self._variance = float(np.nanvar(data.y, 0).sum()) + 1e-12
        self._start = [x.part(~part).thinned(START_SAMPLES) for x in (data, filled)]
        self.hidden = data.y.shape[1] < route.state_dim
        lengths = np.diff(self._rest.ends, prepend=0)
        #: The most steps ahead to judge. Under feedback later inputs would give the noise away.
        self.longest = 1 if feedback else min(lengths @ lengths // lengths.sum() // 2, LONGEST)
        #: The refined model with so many modes, and its held-out error.
        self.rival = functools.cache(self._rival)
        self.error = functools.cache(lambda modes: self.judged(self.rival(modes).model))
        self.loss = functools.cache(self._loss)

    @functools.cached_property
    def mixture(self) -> Learned:
        """The paper's model."""
        data, filled = self._start
        return refinement.on_steps(self.route.learned(data, filled, self._rng), data)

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
        arrays = refinement.with_noise(arrays | noise, data)
        return Learned(arrays, np.outer([-FAR, FAR], np.ones(n)), refined=True)

    @functools.cached_property
    def linear_reach(self) -> int:
        """How many steps ahead the linear model predicts half the outputs' variance."""
        return self._foreseen(self.linear, 0.5)

    @functools.cached_property
    def horizon(self) -> int:
        """How far ahead to judge: not far under chaos, where a model would learn to give up."""
        if self.longest < SHORT:
            return 1
        if (found := self.linear_reach) < self.longest:
            found = max(found, self._foreseen(self.mixture, 0.05))
        return found if found >= SHORT else 1

    def _loss(self, modes: int) -> float:
        """Return the log error that a rival is chosen by. Held-out errors alone vary too much."""
        own = self.rival(modes).error(self.horizon, self._variance)
        return HELD_OUT * math.log(self.error(modes)) + (1 - HELD_OUT) * math.log(own)

    def judged(self, model: Learned) -> float:
        """Return a model's held-out RMS error, over the outputs' standard deviation."""
        return FilterPass(model, self._rest).error(self.horizon, self._variance)

    def _foreseen(self, model: Learned, share: float) -> int:
        """Return for how many steps a model's errors stay within a share of the variance."""
        sums, counts = (x.cumsum(0) for x in FilterPass(model, self._rest).squares(self.longest))
        return int(((sums / np.maximum(counts, 1)).sum(1) < share * self._variance).cumprod().sum())

    def _rival(self, modes: int) -> FilterPass:
        if modes > 1:
            halved = 2 ** math.ceil(math.log2(modes) - 1)
            return refinement.split(self.rival(halved), modes, self.horizon)
        model = self.mixture if modes == MIXTURE else self.linear
        return refinement.on_runs(FilterPass(model, self._training), self.horizon)
