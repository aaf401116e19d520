"""Judging and refining local linear models by their errors several steps ahead.

The mean path of the gated model follows, with v the inputs and a one::

    x[t+1] = sum over k of softmax(gate @ [x[t], 1])[k] * lines[k] @ [x[t], v[t]]
    y[t] = sensor @ [x[t], v[t]]
"""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import softmax

from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.local import NEVER
from factorgraph.models.identification.prediction_error import (
    EXACT,
    SETTLED,
    Equations,
    damped_step,
    levenberg_marquardt,
)

#: The most runs that cover one sample.
OVERLAP = 6
#: The most states at which the scatter of the modes is measured.
MOST_STATES = 400
#: The damping of the first step.
DAMPING = 1e-2
#: About how many numbers of the Jacobian are made at a time.
AT_ONCE = 10**6


class Penalties(NamedTuple):
    """What a refinement's loss counts besides the errors of the mean path.

    Attributes
    ----------
    scatter
        The weight of the variance of paths with sampled modes about the mean path.
    lines, gate
        The weights of the squared gaps between the modes' entries, for one sample of data.
    """

    scatter: float
    lines: float
    gate: float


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
        return softmax(x @ self.gate[:, :-1].T + self.gate[:, -1], 1)

    def run(
        self, start: np.ndarray, v: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """Return ``[x, v]`` (step, run, entry) along mean paths, with states kept in a range."""
        (modes, n, width), count = self.lines.shape, len(start)
        # One product gives the logits and the moves. Runs lie on the last axis, for speed.
        weights = np.zeros((1 + n, modes, width))
        weights[0][:, [*range(n), -1]], weights[1:] = self.gate, self.lines.swapaxes(0, 1)
        weights, bounds = weights.reshape(-1, width), (low[:, None], high[:, None])
        known = np.empty((len(v), width, count))
        known[0, :n], known[:, n:] = start.T, v.mT
        for now, after in zip(known, known[1:, :n], strict=False):
            found = (weights @ now).reshape(1 + n, modes, count)
            odds = np.exp(found[0] - found[0].max(0))
            found[0] = 1.0
            sums = (found * odds).sum(1)
            np.minimum(np.maximum(sums[1:] / sums[0], bounds[0]), bounds[1], out=after)
        return np.ascontiguousarray(known.mT)

    def split(self, x: np.ndarray, direction: np.ndarray, count: int) -> "LocalModels":
        """Return `count` modes, by halving the largest regions of states `x` along a direction."""
        shares, along = self.chances(x).T + 1e-12, x @ direction
        largest = np.argsort(-shares.sum(1))[: count - len(shares)]
        shares = shares[largest] / shares[largest].sum(1, keepdims=True)
        mean = shares @ along
        sd = np.sqrt(np.vecdot(shares, (along - mean[:, None]) ** 2)) + 1e-6
        # Soft borders leave each half some say, and so some slope, everywhere.
        tilt = np.column_stack([np.outer(1 / sd, direction), -mean / sd])
        gate = np.vstack([self.gate, self.gate[largest] - tilt])
        gate[largest] += tilt
        return LocalModels(np.vstack([self.lines, self.lines[largest]]), gate, self.sensor)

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


class Objective:
    """What a refinement lowers, for models of one size on some `runs`.

    That is the mean log of the outputs' mean square errors. Paths with sampled modes scatter about
    the mean path, and counting some of that keeps the modes alike wherever they overlap.

    Parameters
    ----------
    limits
        The least and the greatest states.

    Attributes
    ----------
    reach
        (outputs, n, n): what the variance of a step adds to each output's mean square error.
    ridge
        The matrix of a quadratic form in the model's entries, which adds to the loss.
    """

    def __init__(
        self, model: LocalModels, runs: Runs, limits: np.ndarray, penalties: Penalties
    ) -> None:
        self.runs, self.limits, modes = runs, limits, len(model.lines)
        self.reach = penalties.scatter * _reach(model, runs.start, len(runs.y) - 1)
        gaps, shared = (np.eye(modes) - 1 / modes) / runs.samples, model.sensor.size
        self.ridge = scipy.linalg.block_diag(
            np.kron(gaps, penalties.lines * np.eye(model.lines[0].size)),
            np.kron(gaps, penalties.gate * np.eye(model.gate[0].size)),
            np.zeros((shared, shared)),
        )

    def minimised(
        self, model: LocalModels, fixed: LocalModels, settled: float = SETTLED
    ) -> LocalModels:
        """Return a model of lower loss, by steps in the entries that are zero in `fixed`."""

        def judged(trial: LocalModels) -> tuple[float, Callable[[], Equations]]:
            misses = RunErrors(trial, self)
            return misses.loss, misses.equations

        free = fixed.entries == 0
        return levenberg_marquardt(model, judged, LocalModels.moved, free, DAMPING, settled)

    def promised(self, model: LocalModels) -> float:
        """Return the loss that the first step from a model is expected to reach."""
        misses = RunErrors(model, self)
        matrix, right = misses.equations()
        return misses.loss - float(right @ damped_step(matrix, right, DAMPING))


class RunErrors:
    """A model's `errors` on the runs of an `Objective`, and its `loss`."""

    def __init__(self, model: LocalModels, objective: Objective) -> None:
        runs, ridge = objective.runs, objective.ridge
        self.model, self._objective, self._seen = model, objective, ~np.isnan(runs.y)
        self._known = model.run(runs.start, runs.v, *objective.limits)
        self.errors = np.where(self._seen, runs.y - self._known @ model.sensor.T, 0.0)
        self._counts = np.maximum(self._seen.sum((0, 1)), 1)
        variances = (self.errors**2).sum((0, 1)) / self._counts + EXACT
        self._points = self._known[0, :: -(-len(runs.start) // MOST_STATES)]
        chances, apart = _apart(model, self._points)
        apart = (np.sqrt(chances)[..., None] * apart).reshape(-1, apart.shape[-1])
        self._totals = variances + (objective.reach * (apart.T @ apart)).sum((1, 2)) / len(chances)
        self.loss = float(np.log(self._totals).mean() + model.entries @ ridge @ model.entries)

    def equations(self) -> Equations:
        """Return the normal equations of a step in all the model's entries."""
        ridge, entries = self._objective.ridge, self.model.entries
        matrix, right = ridge.copy(), -ridge @ entries
        count = max(AT_ONCE // (self._known[1:, 0].size * len(entries)), 32)
        parts = (self._misses(np.s_[:, i : i + count]) for i in range(0, len(self._seen[0]), count))
        for rows, misses in itertools.chain(parts, [self._scatter()]):
            size = rows.shape[1]
            matrix[:size, :size] += rows.T @ rows
            right[:size] += misses @ rows
        return matrix, right

    def _misses(self, runs: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes of some runs' outputs, and their errors, each over its scale."""
        sensor, known, (low, high) = self.model.sensor, self._known[runs], self._objective.limits
        n, p = len(low), len(sensor)
        by_state, slopes = _slopes(self.model, known[:-1].reshape(-1, known.shape[-1]))
        by_state, slopes = (x.reshape(*known[1:].shape[:2], n, -1) for x in (by_state, slopes))
        clipped = (known[1:, :, :n] <= low) | (high <= known[1:, :, :n])
        slopes[clipped], by_state[clipped] = 0.0, 0.0
        for t in range(1, len(slopes)):
            slopes[t] += by_state[t] @ slopes[t - 1]
        scale = self._seen[runs][1:] / np.sqrt(p * self._counts * self._totals)
        rows = np.empty((*scale.shape, slopes.shape[-1] + sensor.size))
        np.matmul(scale[..., None] * sensor[:, :n], slopes, out=rows[..., : -sensor.size])
        rows[..., -sensor.size :] = _each_row(scale[..., None] * known[1:, :, None])
        return rows.reshape(-1, rows.shape[-1]), (scale * self.errors[runs][1:]).ravel()

    def _scatter(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for the terms whose squares add up to the scatter."""
        points, (modes, n, _) = self._points, self.model.lines.shape
        chances, apart = _apart(self.model, points)
        weight = (self._objective.reach / self._totals[:, None, None]).mean(0) / len(points)
        variances, axes = np.linalg.eigh(weight)
        root = np.sqrt(np.maximum(variances, 0.0))[:, None] * axes.T
        row, mode = np.nonzero(chances > 1e-4)
        own = np.eye(modes)[mode]
        slopes = _by_entries(
            points[row], own, (own - chances[row])[..., None] * apart[row, mode, None] / 2
        )
        slopes -= _slopes(self.model, points)[1][row]
        root = np.sqrt(chances[row, mode])[:, None, None] * root
        return (root @ slopes).reshape(len(row) * n, -1), -np.matvec(root, apart[row, mode]).ravel()


def _reach(model: LocalModels, start: np.ndarray, horizon: int) -> np.ndarray:
    """Return `Objective.reach` under the average of the modes, with any growth taken out."""
    n = start.shape[1]
    A = np.tensordot(model.chances(start).mean(0), model.lines[..., :n], 1)
    A, seen = A / max(abs(np.linalg.eigvals(A)).max(), 1.0), [model.sensor[:, :n]]
    for _ in range(horizon - 1):
        seen.append(seen[-1] @ A)
    return np.einsum("h,hpi,hpj->pij", 1 - np.arange(horizon) / horizon, seen, seen)


def _apart(model: LocalModels, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the modes' probabilities, and how far each one's next state is from the mean."""
    chances = model.chances(known[:, : model.lines.shape[1]])
    moves = np.tensordot(known, model.lines, (1, 2))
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
