"""Choosing a linear model's window and order by cross-validation."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factorgraph.engine.sharing import one_blas_thread
from factorgraph.errors import DataError
from factorgraph.models.identification.causality import MOST_COLUMNS, has_feedback
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.prediction_error import (
    Errors,
    Innovations,
    Stretches,
    held_out_loss,
    refined,
)
from factorgraph.models.identification.regression import Line, Sample
from factorgraph.models.identification.subspace import Realisation, Subspace

#: The windows that are tried, as far as the data allow.
WINDOWS = (1, 2, 4, 7, 10, 15, 22, 32)
#: The highest order that is tried, unless the canonical correlations suggest more.
USUAL_ORDER = 12
#: Each of so many parts is held out in turn, until so many samples have been.
FOLDS, MOST_JUDGED = 3, 5000
#: How many orders are refined.
FINALISTS = 4
#: Losses within this of each other count as equal, besides what chance explains.
EQUAL = 0.002


class Recipe(NamedTuple):
    """How to make a model: whether to force it to be `stable`, and whether to `refine` it.

    It starts as the subspace estimate, or as the regression on the window if `autoregressive`.
    """

    window: int
    order: int
    stable: bool
    autoregressive: bool = False
    refine: bool = False


class Fold:
    """Some episodes, and the models that recipes make of them."""

    def __init__(self, episodes: Episodes, feedback: bool) -> None:
        self.data, self._feedback = Stretches.of(episodes), feedback
        self.subspace = functools.cache(functools.partial(Subspace, episodes, feedback=feedback))

    def model(self, recipe: Recipe) -> Innovations:
        """Follow a recipe."""
        subspace = self.subspace(recipe.window)
        model = (
            subspace.autoregression()
            if recipe.autoregressive
            else subspace.innovations(recipe.order)
        )
        model = (model.stabilised() if recipe.stable and not model.stable else model).predicting()
        return refined(model, self.data, self._feedback) if recipe.refine else model


def windows(episodes: Episodes, order: int | None) -> list[int]:
    """Return the windows that can reveal an order, and that the data have enough of."""
    p, m = episodes.y.shape[1], episodes.u.shape[1]
    least = -(-(order or 1) // p)
    tried = sorted({least, least + 1, 2 * least, *(w for w in WINDOWS if w > least)})
    complete = np.hstack([episodes.y, episodes.u]).sum(1, keepdims=True)
    parts = [training for training, _ in _splits(replace(episodes, y=complete))]
    return [
        window
        for window in tried
        if window <= least + 1 or 2 * window * (p + m) <= MOST_COLUMNS
        if all(len(x.windows([(x.y, range(2 * window))])[0]) > 3 * window * (p + m) for x in parts)
    ]


@one_blas_thread
def selected(
    episodes: Episodes, order: int | None, tried: Sequence[int]
) -> tuple[Realisation, int]:
    """Return the model of the recipe that does best on data held out, and its window.

    Among recipes that do equally well, one that is stable wins, and then the smallest.
    """
    feedback = has_feedback(episodes)
    folds = [
        (Fold(training, feedback), Stretches.of(rest).thinned(MOST_JUDGED))
        for training, rest in _splits(episodes)
    ]
    slack = EQUAL + 4 / sum(judged.seen.sum() for _, judged in folds)

    @functools.cache
    def merit(recipe: Recipe) -> float:
        losses = [held_out_loss(fold.model(recipe), judged, feedback) for fold, judged in folds]
        return np.mean(losses) + slack * (recipe.order + 2 * (not recipe.stable) - recipe.refine)

    recipes, p = list[Recipe](), episodes.y.shape[1]
    for window in tried:
        subspace = folds[0][0].subspace(window)
        most = min(max(USUAL_ORDER, subspace.suggested_order()), len(subspace.correlations))
        recipes += [Recipe(window, n, False) for n in ([order] if order else range(1, most + 1))]
    for lags in range(1, min(max(tried), USUAL_ORDER) + 1):
        if order == lags * p or (order is None and lags * p <= 2 * USUAL_ORDER):
            recipes.append(Recipe(lags, lags * p, False, autoregressive=True))
    best: dict[tuple[int, bool], Recipe] = {}
    for free in recipes:
        unstable = not all(fold.model(free).stable for fold, _ in folds)
        for recipe in (free._replace(stable=True), free)[: 1 + unstable]:
            kind = recipe.order, recipe.stable
            best[kind] = min(best.get(kind, recipe), recipe, key=merit)
    ranked = sorted(best.values(), key=merit)
    finalists = ranked[:FINALISTS] + [each for each in ranked if each.stable][:1]
    finalists += [each._replace(refine=True) for each in finalists]
    whole = Fold(episodes, feedback)
    for recipe in sorted(finalists, key=merit):
        run = Errors(model := whole.model(recipe), whole.data, free=False)
        if np.isfinite(run.variances).all():
            return _realised(model, run, whole.data.seen[..., 0]), recipe.window
    raise DataError(
        "No linear model of that order can follow the outputs. Ask for fewer states, or record "
        "with richer inputs."
    )


def held_out(episodes: Episodes) -> list[np.ndarray]:
    """Return masks of the parts of the samples that are held out in turn, the latest first."""
    count = np.cumsum(~np.isnan(episodes.y).any(1))
    parts = np.maximum(count - 1, 0) * FOLDS // max(count[-1], 1)
    needed = -(-MOST_JUDGED * FOLDS // max(count[-1], 1))
    return [parts == k for k in range(FOLDS)[::-1][:needed]]


def _splits(episodes: Episodes) -> list[tuple[Episodes, Episodes]]:
    """Return pairs of the episodes: without one part of their samples, and with only that."""

    def only(chosen: np.ndarray) -> Episodes:
        return replace(episodes, y=np.where(chosen[:, None], episodes.y, np.nan))

    return [(only(~part), only(part)) for part in held_out(episodes)]


def _realised(model: Innovations, run: Errors, seen: np.ndarray) -> Realisation:
    A, B, K, C, D = model
    states, noise = Sample.of([run.states[seen]]), Sample.of([run.errors[seen]])
    R = noise.residual(np.zeros((len(C), 0))).cov
    spread = np.vstack([K, np.eye(len(C))])
    intercept = np.append(B[:, -1] + A @ states.mean - states.mean, D[:, -1] + C @ states.mean)
    slope = np.block([[A, B[:, :-1]], [C, D[:, :-1]]])
    return Realisation(Line(slope, intercept, spread @ R @ spread.T), states.cov, np.inf)
