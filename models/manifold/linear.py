"""A linear state-space model from recordings."""

import functools
from collections.abc import Collection, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.errors import DataError, GraphError
from factorgraph.graph import Graph
from factorgraph.models.identification import selection
from factorgraph.models.identification.episodes import (
    Channels,
    Episodes,
    require_dither,
    require_excitation,
    signal,
    standardised,
)
from factorgraph.models.identification.subspace import Subspace
from factorgraph.models.manifold.signals import first_outputs, inputs, named, recording
from factorgraph.nodes import Normal
from factorgraph.options import require_count
from factorgraph.schedules.chain.schedules import Filter
from factorgraph.schedules.inference import infer

#: The window for weighted data, and for those that are too few to choose one by.
WINDOW = 10


@dataclass(frozen=True, eq=False)
class LinearModel:
    """``x[t+1] = A x[t] + B u[t] + b + w[t]`` and ``y[t] = C x[t] + D u[t] + d + v[t]``.

    Attributes
    ----------
    A, B, C, D, b, d
        In the units of the data. The offsets `b` and `d` carry the operating point.
    Q, R, S
        The covariances of w and of v, and between them. The state is what the past predicts, so
        both hold the innovation, and `R` exceeds the sensors' own noise.
    state_cov
        The covariance of the state over the data, and so the prior of the first one.
    correlations
        The canonical correlations between the past and the future, largest first.
    suggested_order
        How many of them stand out from chance.
    channels
        The names of the outputs and inputs, if the data had any. Later data are matched to them.
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    b: np.ndarray
    d: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    S: np.ndarray
    state_cov: np.ndarray
    correlations: np.ndarray
    suggested_order: int
    channels: Channels = Channels()  # noqa: RUF009

    @property
    def state_dim(self) -> int:
        """The number of states."""
        return len(self.A)

    @functools.cached_property
    def graph(self) -> Graph:
        """The model over ``x``, ``y`` and ``u``. Reading ``y.prev`` parts its two noises."""
        g, (p, m) = Graph(), self.D.shape
        x = g.real("x", self.state_dim, over="time")
        y = g.real("y", self.channels.y or p, over="time")
        scale = np.sqrt(np.diag(self.R))
        K = np.linalg.solve(self.R / np.outer(scale, scale), (self.S / scale).T).T / scale
        after = (self.A - K @ self.C) @ x.prev + K @ y.prev + (self.b - K @ self.d)
        reading = self.C @ x + self.d
        if m:
            u = g.input("u", self.channels.u or m, over="time")
            after, reading = after + (self.B - K @ self.D) @ u.prev, reading + self.D @ u
        variances, axes = np.linalg.eigh(self.Q - K @ self.S.T)
        return g.add(
            Normal(x.first, 0.0, cov=self.state_cov),
            Normal(x, after, cov=(axes * np.maximum(variances, 0.0)) @ axes.T),
            Normal(y, reading, cov=self.R),
        )

    def predict(self, y: Any, u: Any = None) -> np.ndarray:
        """Return (time, outputs), whose row t is ``E[y[t] | y[:t], u[:t + 1]]``."""
        y, u = recording(y, u, len(self.C), self.B.shape[1], self.channels)
        # The state at t given y[:t] is the filter's, a step later, on readings that lag by one.
        data = {"y.prev": np.vstack([np.full_like(y[:1], np.nan), y[:-1]]), **named(u)}
        return np.asarray(infer(self._lagging, data, Filter())["y"])

    def simulate(self, u: Any, y_start: Any = None) -> np.ndarray:
        """Return the free run (time, outputs) under inputs `u`, which begins with `y_start`."""
        u = inputs(u, self.B.shape[1], self.channels.u)
        start = first_outputs(y_start, len(self.C), self.channels.y, len(u))
        y = np.vstack([start, np.full((len(u) - len(start), len(self.C)), np.nan)])
        return np.where(np.isnan(y), self.predict(y, u if u.size else None), y)

    def __repr__(self) -> str:
        outputs, channels = self.D.shape
        return f"LinearModel: {self.state_dim} states, {channels} inputs, {outputs} outputs"

    @functools.cached_property
    def _lagging(self) -> Graph:
        g = self.graph.copy()
        return g.add(
            Normal(g.real("y.prev", len(self.C), over="time"), g["y"].prev, cov=0.0),
            Normal(g["y.prev"].first, 0.0, cov=1.0),
        )


def subspace_id(
    y: Any,
    u: Any = None,
    state_dim: int | None = None,
    window: int | None = None,
    *,
    weights: Any = None,
) -> LinearModel:
    """Identify a linear model by canonical correlation analysis, and refine it by its errors.

    Parameters
    ----------
    y, u
        Outputs (time, p) and inputs (time, m), in any units; ``u[t]`` acts after ``y[t]``. For
        several episodes give a list or a stack of arrays for each, or only a list of ``(y, u)``
        pairs. Windows with a NaN are left out.
    state_dim
        The order. By default the error on held-out data chooses it.
    window
        How many samples make the past, and the future. By default held-out error chooses it. Give
        one to get the paper's estimate, which is quick, unrefined and biased under feedback.
    weights
        One for each sample, in the form of `y`: that of the windows whose future starts there.
        They too ask for the paper's estimate, by default with a window of 10.

    Returns
    -------
    LinearModel
    """
    for count, name in ((window, "window"), (state_dim, "state_dim")):
        if count is not None:
            require_count(count, name)
    raw = Episodes.read(_pairs(y, u))
    episodes, (y_mean, y_scale, u_mean, u_scale) = standardised(raw)
    tried = selection.windows(episodes, state_dim) if window is None and weights is None else []
    if len(tried) > 1:
        _require_rich_inputs(episodes, (state_dim or 1) + 2)
        found, window = selection.selected(episodes, state_dim, tried)
        subspace = Subspace(episodes, window)
    else:
        window = window or WINDOW
        weights = None if weights is None else _weights(weights, raw)
        subspace = _subspace(episodes, state_dim, window, weights)
        order = state_dim or subspace.suggested_order()
        _require_rich_inputs(episodes, min(2 * window, order + 2))
        found = subspace.realise(order)
        unstable = abs(np.linalg.eigvals(found.system.slope[:order, :order])).max() > 1
        if (
            unstable
            and weights is None
            and window <= max(selection.windows(episodes, order), default=0)
        ):
            found, _ = selection.selected(episodes, order, [window])
    (slope, intercept, cov), state_cov, order = found.system, found.state_cov, len(found.state_cov)
    rows, columns = np.append(np.ones(order), y_scale), np.append(np.ones(order), u_scale)
    slope, cov = rows[:, None] * slope / columns, cov * np.outer(rows, rows)
    offset = rows * intercept + np.append(np.zeros(order), y_mean) - slope[:, order:] @ u_mean
    x, rest = slice(order), slice(order, None)
    return LinearModel(
        *(slope[x, x], slope[x, rest], slope[rest, x], slope[rest, rest], offset[x], offset[rest]),
        *(cov[x, x], cov[rest, rest], cov[x, rest], state_cov),
        *(subspace.correlations, subspace.suggested_order(), raw.channels),
    )


def _subspace(episodes: Episodes, order: int | None, window: int, weights: Any) -> Subspace:
    """Return the windows of one length, if they are enough to reveal an order."""
    p, m = episodes.y.shape[1], episodes.u.shape[1]
    if order is not None and order > window * p:
        raise GraphError(
            f"A window of {window} samples of {p} outputs cannot reveal {order} states. "
            f"Use window={-(-order // p) + 1} or more."
        )
    subspace = Subspace(episodes, window, weights)
    if subspace.count <= (needed := 2 * window * (p + m)):
        raise DataError(
            f"There is too little data: {subspace.count} windows, where more than {needed} are "
            f"needed. Record more, or use a window shorter than {window}."
        )
    return subspace


def _require_rich_inputs(episodes: Episodes, order: int) -> None:
    require_excitation(episodes, order)
    require_dither(episodes)


def _several(value: Any) -> bool:
    """Tell a list of episodes from a list of rows: rows are many, short and equally long."""
    if isinstance(value, np.ndarray):
        return value.ndim == 3
    if not isinstance(value, list | tuple) or not value or not hasattr(value[0], "__len__"):
        return False
    lengths = {len(each) if hasattr(each, "__len__") else 0 for each in value}
    return np.ndim(value[0]) > 1 or len(lengths) > 1 or len(value[0]) > len(value)


def _pairs(y: Any, u: Any) -> Sequence[tuple[Any, Any]]:
    """Return the episodes as pairs, from any of the forms that `subspace_id` takes."""
    first = y[0] if isinstance(y, list | tuple) and y else None
    if isinstance(first, list | tuple) and len(first) == 2 and np.ndim(first[0]):
        if u is not None:
            raise DataError("The pairs hold u already. Give the order by name, as state_dim=.")
        return y
    if not _several(y):
        return [(y, u)]
    if u is not None and (not isinstance(u, Collection) or len(u) != len(y)):
        raise DataError(f"y holds {len(y)} episodes, so u must be a list of as many.")
    return list(zip(y, [None] * len(y) if u is None else u, strict=True))


def _weights(weights: Any, episodes: Episodes) -> np.ndarray:
    several = isinstance(weights, Sized) and len(weights) == len(episodes.ends)
    parts = [signal(x, "weights", 1)[:, 0] for x in (weights if several else [weights])]
    found = np.concatenate(parts)
    if len(found) != len(episodes.y) or not (found >= 0).all():
        raise DataError(f"weights= needs {len(episodes.y)} numbers, zero or more: one a sample.")
    return found
