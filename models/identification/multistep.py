"""Judging and refining local linear models by their errors several steps ahead.

The mean path of the gated model follows, with v the inputs and a one::

    x[t+1] = sum over k of softmax(gate @ [x[t], 1])[k] * lines[k] @ [x[t], v[t]]
    y[t] = sensor @ [x[t], v[t]]
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg

from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.local import NEVER
from factorgraph.models.identification.prediction_error import EXACT, Equations, levenberg_marquardt

#: What the scatter of sampled paths about the mean path counts for, beside that path's errors.
SCATTER = 0.1
#: The most runs that cover one sample.
OVERLAP = 12
#: The most states at which that scatter is measured.
MOST_STATES = 400
#: The weight in a refinement's loss of the squared gaps between the modes' lines, and of their
#: gates, for one sample of data.
RIDGE, GATE_RIDGE = 0.1, 0.01


class LocalModels(NamedTuple):
    """The arrays of the module's equations, for the modes that were not pruned."""

    lines: np.ndarray
    gate: np.ndarray
    sensor: np.ndarray

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "LocalModels":
        """Gather the arrays of a `ManifoldModel`."""
        A, C, live = arrays["A"], arrays["C"], arrays["gate_bias"] > NEVER / 2
        B = arrays.get("B", A[..., :0])
        B = np.broadcast_to(B, (*A.shape[:2], B.shape[-1]))
        D = arrays.get("D", np.zeros((len(C), B.shape[-1])))
        return cls(
            np.concatenate([A, B, arrays["b"][..., None]], -1)[live],
            np.column_stack([arrays["gate"], arrays["gate_bias"]])[live],
            np.column_stack([C, D, arrays["d"]]),
        )

    def arrays(self, modes: int, feedthrough: bool) -> dict[str, np.ndarray]:
        """Return those of a `ManifoldModel`, short of the noise, with pruned ones up to `modes`."""
        n, spare = self.lines.shape[1], modes - len(self.lines)
        lines = np.pad(self.lines, ((0, spare), (0, 0), (0, 0)))
        gate = np.vstack([self.gate, np.tile([*np.zeros(n), NEVER], (spare, 1))])
        parts = [x[..., at] for x in (lines, self.sensor) for at in np.s_[:n, n:-1, -1]]
        found = dict(zip("ABbCDd", parts, strict=True), gate=gate[:, :n], gate_bias=gate[:, n])
        return {k: x for k, x in found.items() if x.size and (feedthrough or k != "D")}

    def chances(self, x: np.ndarray) -> np.ndarray:
        """Return the modes' probabilities (rows, modes) after states (rows, n)."""
        logits = x @ self.gate[:, :-1].T + self.gate[:, -1]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def moves(self, known: np.ndarray) -> np.ndarray:
        """Return each mode's next state (rows, modes, n), from rows of ``[x, v]``."""
        flat = self.lines.reshape(-1, known.shape[1])
        return (known @ flat.T).reshape(len(known), len(self.lines), -1)

    def run(
        self, start: np.ndarray, v: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """Return ``[x, v]`` (step, run, entry) along mean paths, with states kept in a range."""
        n = start.shape[1]
        known = np.concatenate([np.broadcast_to(start, (len(v), *start.shape)), v], -1)
        for now, after in zip(known, known[1:, :, :n], strict=False):
            mean = np.vecmat(self.chances(now[:, :n]), self.moves(now))
            np.minimum(np.maximum(mean, low), high, out=after)
        return known

    @property
    def entries(self) -> np.ndarray:
        """All the numbers, end to end."""
        return np.concatenate([x.ravel() for x in self])

    def moved(self, step: np.ndarray) -> "LocalModels":
        """Return the model after a step in its `entries`."""
        parts = np.split(step, np.cumsum([x.size for x in self])[:-1])
        return LocalModels(
            *(x + part.reshape(x.shape) for x, part in zip(self, parts, strict=True))
        )


class Runs(NamedTuple):
    """Free runs from many `start` states (run, n). `y` and `v` are (step, run, channel).

    `y` is NaN at the start itself, in gaps, and from the end of an episode or a missing input on.
    """

    start: np.ndarray
    y: np.ndarray
    v: np.ndarray
    #: How many different samples they cover, at most.
    samples: int

    @classmethod
    def of(cls, data: Episodes, states: np.ndarray, horizon: int, samples: int) -> "Runs":
        """Return runs from states that are not NaN, spread evenly, of about so many samples."""
        times = np.flatnonzero(~np.isnan(states).any(1))
        count = min(max(samples // horizon, 1), len(times), OVERLAP * len(times) // horizon + 1)
        times = times[np.linspace(0, len(times) - 1, count).astype(int)]
        places = times + np.arange(horizon + 1)[:, None]
        u, y = (x.take(places, 0, mode="clip") for x in (data.u, data.y))
        lost = places >= data.ends[np.searchsorted(data.ends, times, side="right")]
        lost[1:] |= np.logical_or.accumulate(np.isnan(u[:-1]).any(2))
        lost[0] = True
        v = np.concatenate([np.nan_to_num(u), np.ones((*places.shape, 1))], -1)
        return cls(
            states[times],
            np.where(lost[..., None], np.nan, y),
            v,
            min(len(data.y), count * horizon),
        )

    def errors(self, model: LocalModels, limits: np.ndarray) -> np.ndarray:
        """Return a model's errors (step, run, output) after the start; NaN where `y` is."""
        return (self.y - model.run(self.start, self.v, *limits) @ model.sensor.T)[1:]


class RunErrors:
    """A model's `errors` on some runs, and the `loss` that a refinement lowers.

    That is the mean log of the outputs' mean square errors. Paths with sampled modes scatter about
    the mean path, and counting some of that keeps the modes alike wherever they overlap.

    Parameters
    ----------
    limits
        The least and the greatest states.
    reach
        (outputs, n, n): how a change of state adds to each output's mean square error in a run.
    ridge
        The matrix of a quadratic form in the model's entries, which adds to the loss.
    """

    def __init__(
        self,
        model: LocalModels,
        runs: Runs,
        limits: np.ndarray,
        reach: np.ndarray,
        ridge: np.ndarray,
    ) -> None:
        self.model, self._limits, self._reach = model, limits, reach
        self._known, self._seen = model.run(runs.start, runs.v, *limits), ~np.isnan(runs.y)
        self.errors = np.where(self._seen, runs.y - self._known @ model.sensor.T, 0.0)
        self._counts = np.maximum(self._seen.sum((0, 1)), 1)
        variances = (self.errors**2).sum((0, 1)) / self._counts + EXACT
        stride = -(-len(runs.start) // MOST_STATES)
        self._points = np.hstack([runs.start, runs.v[0]])[::stride]
        chances, apart = _apart(model, self._points)
        apart = (np.sqrt(chances)[..., None] * apart).reshape(-1, apart.shape[-1])
        scatter = (reach * (apart.T @ apart)).sum((1, 2)) / len(chances)
        self._totals = variances + SCATTER * scatter
        self._ridge = ridge
        self.loss = float(np.log(self._totals).mean() + model.entries @ ridge @ model.entries)

    def equations(self) -> Equations:
        """Return the normal equations of a step in all the model's entries."""
        (lines, _, sensor), known = self.model, self._known
        n, p = lines.shape[1], len(sensor)
        by_state, slopes = _slopes(self.model, known[:-1].reshape(-1, known.shape[-1]))
        by_state, slopes = (x.reshape(*known[1:].shape[:2], n, -1) for x in (by_state, slopes))
        inside = (self._limits[0] < known[1:, :, :n]) & (known[1:, :, :n] < self._limits[1])
        slopes *= inside[..., None]
        by_state *= inside[..., None]
        for t in range(1, len(slopes)):
            slopes[t] += by_state[t] @ slopes[t - 1]
        scale = self._seen[1:] / np.sqrt(p * self._counts * self._totals)
        direct = _each_row(scale[..., None] * known[1:, :, None])
        rows = np.concatenate([(scale[..., None] * sensor[:, :n]) @ slopes, direct], -1)
        rows = rows.reshape(-1, rows.shape[-1])
        matrix, right = rows.T @ rows, (scale * self.errors[1:]).ravel() @ rows
        if len(lines) > 1:
            rows, apart = self._scatter()
            matrix[: rows.shape[1], : rows.shape[1]] += rows.T @ rows
            right[: rows.shape[1]] -= apart @ rows
        return matrix + self._ridge, right - self._ridge @ self.model.entries

    def _scatter(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes and the values of the terms whose squares add up to the scatter."""
        points, (modes, n, _) = self._points, self.model.lines.shape
        chances, apart = _apart(self.model, points)
        weight = SCATTER * (self._reach / self._totals[:, None, None]).mean(0) / len(points)
        variances, axes = np.linalg.eigh(weight)
        root = np.sqrt(np.maximum(variances, 0.0))[:, None] * axes.T
        row, mode = np.nonzero(chances > 1e-4)
        own = np.eye(modes)[mode]
        slopes = _by_entries(
            points[row], own, (own - chances[row])[..., None] * apart[row, mode, None] / 2
        )
        slopes -= _slopes(self.model, points)[1][row]
        root = np.sqrt(chances[row, mode])[:, None, None] * root
        return (root @ slopes).reshape(len(row) * n, -1), np.matvec(root, apart[row, mode]).ravel()


def refined(model: LocalModels, runs: Runs, limits: np.ndarray, feedthrough: bool) -> LocalModels:
    """Return a model of lower `RunErrors`, whose outputs read inputs only with `feedthrough`."""
    reach, free = _reach(model, runs.start, len(runs.y) - 1), np.ones(model.sensor.shape, bool)
    free[:, runs.start.shape[1] : -1] = feedthrough

    modes, shared = len(model.lines), model.sensor.size
    gaps = (np.eye(modes) - 1 / modes) / runs.samples
    parts = RIDGE * np.eye(model.lines[0].size), GATE_RIDGE * np.eye(model.gate[0].size)
    ridge = scipy.linalg.block_diag(*(np.kron(gaps, x) for x in parts), np.zeros((shared, shared)))

    def judged(trial: LocalModels) -> tuple[float, Callable[[], Equations]]:
        misses = RunErrors(trial, runs, limits, reach, ridge)
        return misses.loss, misses.equations

    entries = np.append(np.ones(model.lines.size + model.gate.size, bool), free)
    return levenberg_marquardt(model, judged, LocalModels.moved, entries, damping=1e-2)


def _reach(model: LocalModels, start: np.ndarray, horizon: int) -> np.ndarray:
    """Return `RunErrors.reach` under the average of the modes, with any growth taken out."""
    n = start.shape[1]
    A = np.tensordot(model.chances(start).mean(0), model.lines[..., :n], 1)
    A, seen = A / max(abs(np.linalg.eigvals(A)).max(), 1.0), [model.sensor[:, :n]]
    for _ in range(horizon - 1):
        seen.append(seen[-1] @ A)
    return np.einsum("h,hpi,hpj->pij", 1 - np.arange(horizon) / horizon, seen, seen)


def _apart(model: LocalModels, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the modes' probabilities, and how far each one's next state is from the mean."""
    chances, moves = model.chances(known[:, : model.lines.shape[1]]), model.moves(known)
    return chances, moves - np.vecmat(chances, moves)[:, None]


def _slopes(model: LocalModels, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes of the next mean in the state, and in the entries of the lines and gate."""
    (chances, apart), n = _apart(model, known), model.lines.shape[1]
    by_logits = chances[..., None] * apart
    by_state = np.tensordot(chances, model.lines[..., :n], 1) + by_logits.mT @ model.gate[:, :n]
    return by_state, _by_entries(known, chances, by_logits)


def _by_entries(known: np.ndarray, shares: np.ndarray, by_logits: np.ndarray) -> np.ndarray:
    """Return slopes (rows, n, entries), from the lines' `shares` and the slopes in the logits."""
    (rows, modes, n), width = by_logits.shape, known.shape[1]
    found = np.zeros((rows, n, modes * (n * width + n + 1)))
    by_lines = found[..., : modes * n * width].reshape(rows, n, modes, n, width)
    by_lines[:, np.arange(n), :, np.arange(n)] = shares[..., None] * known[:, None]
    by_gate = found[..., modes * n * width :].reshape(rows, n, modes, n + 1)
    np.multiply(by_logits.mT[..., None], known[:, None, None, [*range(n), -1]], out=by_gate)
    return found


def _each_row(x: np.ndarray) -> np.ndarray:
    """Return (..., p, p * width), in which row i of x (..., p, width) lies in block i."""
    return (np.eye(x.shape[-2])[..., None] * x[..., None, :]).reshape(*x.shape[:-1], -1)
