"""Learning a switching linear model on a manifold, from recordings."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from factorgraph.engine.sharing import one_blas_thread
from factorgraph.errors import DataError, UnknownNameError, warn_unconverged
from factorgraph.models.identification import atlas, causality, gaps
from factorgraph.models.identification.atlas import Atlas
from factorgraph.models.identification.episodes import (
    Episodes,
    require_dither,
    require_excitation,
    standardised,
)
from factorgraph.models.identification.projection import Projection
from factorgraph.models.manifold import graphs
from factorgraph.models.manifold.choice import Choice, chosen
from factorgraph.models.manifold.mixture import Learned, MixtureRoute
from factorgraph.models.manifold.model import ManifoldModel
from factorgraph.options import generator, require_count

ROUTES, SWITCHING = ("shared", "per-component"), ("gated", "markov")
#: The default number of modes. It doubles for over two states, given so many steps of data.
MODES, AMPLE = 10, 2000
#: The steps of EM that are taken by default.
STEPS = 10


@one_blas_thread
def learn_manifold(
    episodes: Any,
    state_dim: int,
    modes: int | None = None,
    seed: Any = 0,
    *,
    route: Literal["shared", "per-component"] = "shared",
    switching: Literal["gated", "markov"] = "gated",
    charts: int | None = None,
    iterations: int | None = None,
    progress: bool | None = None,
) -> ManifoldModel:
    """Learn local linear models of a plant, on one state of few dimensions.

    A variational mixture of regressions divides the state space, EM fits everything, and the modes
    are made to agree where they overlap. Its rivals are a linear model and that model split into
    modes, refined on their errors several steps ahead. The error on held-out data chooses, and is
    reported as the result's ``error``.

    Parameters
    ----------
    episodes
        A list of pairs ``(y, u)``: outputs (time, p) and inputs (time, m), in any units. ``u[t]``
        acts after ``y[t]``. NaN is missing, and u is None for a plant without inputs.
    state_dim
        The number of states. It may exceed the number of outputs.
    modes
        The most local models. By default 10, or 20 for over two states and 2,000 samples, or fewer
        where the data are short.
    seed
        For the mixture's first regions.
    route
        Where EM starts: from states in one ``"shared"`` basis, or as in the paper from a subspace
        identification ``"per-component"``, aligned afterwards.
    switching
        Whether the last state picks the mode, or as in the paper the last mode does. The
        paper's switching gives the mixture, with no rivals.
    charts
        How many output matrices to use. By default one, unless many outputs are found to fold.
    iterations
        The most steps of EM; running out of them raises a `ConvergenceWarning`. By default it
        stops after 10 with no warning, since the start is close and later steps gain little.
        Zero returns the mixture's start, with no rivals.
    progress
        As for `factorgraph.fit`.

    Returns
    -------
    ManifoldModel
    """
    recorded = Episodes.read(episodes)
    require_count(state_dim, "state_dim")
    steps = STEPS if iterations is None else iterations
    require_count(steps, "iterations", 0)
    for name, count in (("modes", modes), ("charts", charts)):
        if count is not None:
            require_count(count, name)
    for name, given, known in (("route", route, ROUTES), ("switching", switching, SWITCHING)):
        if given not in known:
            raise UnknownNameError(name, given, known)
    rng, n = generator(seed), int(state_dim)
    data, (y_mean, y_scale, u_mean, u_scale) = standardised(recorded)
    modes = _affordable(data, n, modes)
    require_excitation(data, n + 2)
    require_dither(data)
    # Only starts are found from stand-ins. Everything else reads the gaps as gaps.
    whole = gaps.filled(data.y, n, atlas.span(n), rng)
    projection = _reader(whole, n, charts, rng)
    data, filled = (replace(data, y=projection.readings(y)) for y in (data.y, whole))
    feedback = causality.has_feedback(filled)
    D = None if feedback or isinstance(projection, Atlas) else causality.feedthrough(filled, n)
    if D is not None:
        data = replace(data, y=np.where(np.isnan(data.u).any(1)[:, None], np.nan, data.y))
    gated = switching == "gated"
    mixture = MixtureRoute(n, modes, route == "per-component", gated, steps, D, progress)
    if gated and steps:
        choice = chosen(data, filled, mixture, feedback, rng)
    else:
        choice = Choice(mixture.learned(data, filled, rng))
    if iterations is not None and not choice.model.converged:
        warn_unconverged("The model's EM", f"Raise iterations= from {steps}.")
    projection = projection.rescaled(y_mean, y_scale)
    others = tuple(_in_units(x, projection, u_mean, u_scale, recorded) for x in choice.others)
    return replace(
        _in_units(choice.model, projection, u_mean, u_scale, recorded),
        error=choice.error,
        linear_error=choice.linear_error,
        horizon=choice.horizon,
        others=others,
    )


def _in_units(
    model: Learned,
    projection: Projection | Atlas,
    u_mean: np.ndarray,
    u_scale: np.ndarray,
    recorded: Episodes,
) -> ManifoldModel:
    """Return a model of standardised data as one of the data themselves."""
    arrays, (low, high) = dict(model.arrays), model.limits
    for slope, offset in ("Bb", "Dd"):
        if slope in arrays:
            arrays[slope] = arrays[slope] / u_scale
            arrays[offset] = arrays[offset] - arrays[slope] @ u_mean
    if isinstance(projection, Projection) and not projection.reduces:
        arrays, unit = graphs.lifted(arrays, projection), np.ones_like(projection.scale)
        projection = Projection(0 * unit, unit, projection.basis)
    return ManifoldModel(
        arrays, projection, model.live, low, high, u_scale, recorded.channels, model.refined
    )


def _affordable(data: Episodes, n: int, modes: int | None) -> int:
    """Return the number of modes to start from, or raise if the data support too few."""
    steps, each = len(data.y) - len(data.ends), 2 * (n + data.u.shape[1] + 2)
    if steps < (needed := each * max(modes or 1, 3)):
        raise DataError(
            f"There is too little data: {steps} steps, where {n} states"
            f"{f' and {modes} modes' if modes else ''} need at least {needed}. Record more, or ask "
            "for fewer."
        )
    return modes or min(MODES * (2 if n > 2 and steps >= AMPLE else 1), steps // (2 * each))


def _reader(
    y: np.ndarray, n: int, charts: int | None, rng: np.random.Generator
) -> Projection | Atlas:
    """Return what takes the outputs to the few readings that the model is of."""
    found = None if charts == 1 else Atlas.of(y, n, charts, rng)
    if found is None and (charts or 1) > 1:
        raise DataError(
            f"The outputs show no surface of {n} dimensions to chart: that takes more outputs than "
            "states, some curvature, and 80 samples. Leave charts= out."
        )
    return found or Projection.of(y, n, 2 * n + 2)
