"""Judging and refining a linear model by its errors one step ahead and in a free run.

The model is in innovations form, with v the inputs followed by a one::

    x[t+1] = A x[t] + B v[t] + K e[t]        y[t] = C x[t] + D v[t] + e[t]

A free run is the same with K at zero.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.linalg

from factorgraph.models.identification.episodes import Episodes

#: Longer stretches of data are cut, so that a start is never needed to many digits.
LONGEST = 1000
#: How many steps of a stretch that is held out may set its start.
HEAD = 25
#: The weight there of the errors one step ahead, beside the free run's. They differ far more.
AHEAD = 0.2
#: A refinement reads as many stretches as keep its Jacobian within so many numbers.
MOST_NUMBERS = 2 * 10**6
#: A mean square error of standardised outputs that is only round-off.
EXACT = 1e-14
#: A refinement ends after so many steps, or once one lowers the errors by less than this share.
MOST_STEPS, SETTLED = 20, 1e-3

Model = TypeVar("Model")
Equations = tuple[np.ndarray, np.ndarray]


class Innovations(NamedTuple):
    """The matrices of the module's equations."""

    A: np.ndarray
    B: np.ndarray
    K: np.ndarray
    C: np.ndarray
    D: np.ndarray

    @property
    def stable(self) -> bool:
        """Whether a free run stays bounded."""
        return _radius(self.A) < 1

    def stabilised(self) -> "Innovations":
        """Return the model with its unstable poles reflected into the unit circle."""
        poles, axes = np.linalg.eig(self.A)
        inside = np.where(abs(poles) < 1, poles, 0.999 / (poles.conj() + (poles == 0)))
        return self._replace(A=((axes * inside) @ np.linalg.pinv(axes)).real)

    def predicting(self) -> "Innovations":
        """Return the model with a gain under which it forgets its start, if there is one."""
        A, _, K, C, _ = self
        if _radius(A - K @ C) < 1:
            return self
        (p, n), G = C.shape, A - K @ C
        try:
            P = scipy.linalg.solve_discrete_are(G.T, C.T, 1e-6 * np.eye(n), np.eye(p))
        except (np.linalg.LinAlgError, ValueError):
            return self
        return self._replace(K=K + np.linalg.solve(C @ P @ C.T + np.eye(p), C @ P @ G.T).T)


class Stretches(NamedTuple):
    """Data without gaps, side by side: `y` and `v` are (step, stretch, channel).

    `seen` (step, stretch, 1) is false, and the data are zero, past the end of a shorter one.
    """

    y: np.ndarray
    v: np.ndarray
    seen: np.ndarray

    @classmethod
    def of(cls, episodes: Episodes) -> "Stretches":
        """Cut episodes at their gaps, and into pieces of much the same length."""
        y, v = episodes.y, np.hstack([episodes.u, np.ones((len(episodes.y), 1))])
        times = np.flatnonzero(~np.isnan(y).any(1) & ~np.isnan(v).any(1))
        fresh = (np.diff(times, prepend=-2) > 1) | np.isin(times, episodes.ends)
        runs = np.split(times, np.flatnonzero(fresh)[1:])
        usual = sum(len(run) ** 2 for run in runs) // max(len(times), 1)
        most = max(min(usual, 8 * len(times) // len(runs), LONGEST), 1)
        runs = [part for run in runs for part in np.array_split(run, -(-len(run) // most) or 1)]
        places = np.full((max(map(len, runs)), len(runs)), -1)
        for column, run in zip(places.T, runs, strict=True):
            column[: len(run)] = run
        seen = places[..., None] >= 0
        return cls(np.where(seen, y[places], 0.0), np.where(seen, v[places], 0.0), seen)

    def thinned(self, samples: int) -> "Stretches":
        """Return stretches from all over the data, of about so many samples in all."""
        steps, count = self.seen.shape[:2]
        return Stretches(*(x[:, :: -(-steps * count // max(samples, steps))] for x in self))


class Errors:
    """A model's `states` and `errors` on some stretches, one step ahead or running `free`.

    Parameters
    ----------
    start
        The first state of each stretch. By default it is the one that fits the stretch best.
    ridge
        A matrix that draws that fit toward zero.

    Attributes
    ----------
    variances
        Each output's mean square error, allowing for fitted starts. Infinite if it diverges.
    """

    def __init__(
        self,
        model: Innovations,
        data: Stretches,
        free: bool,
        start: np.ndarray | None = None,
        ridge: np.ndarray | float = 0.0,
    ) -> None:
        A, B, K, C, D = self._model = model._replace(K=model.K * (not free))
        (y, v, seen), (p, n) = data, C.shape
        self._F, self._data, self._free = A - K @ C, data, free
        self.variances = np.full(p, np.inf)
        # A start could not undo much growth in a free run, and a predictor may have none.
        if _radius(self._F) >= np.exp(20 / len(y) * free):
            return
        pushes = _later(v @ (B - K @ D).T + y @ K.T)
        pushes[0] = 0.0 if start is None else start
        self.states, left = response(self._F.T, pushes), seen.sum(0)
        if start is None:
            powers = response(self._F.T, np.pad(np.eye(n)[None], ((0, len(y) - 1), (0, 0), (0, 0))))
            self._starts = _by_stretch(seen[..., None] * (C @ powers.mT)[:, None])
            gram = self._starts.mT @ self._starts + ridge
            self._fits = np.linalg.pinv(gram, 1e-14, hermitian=True) @ self._starts.mT
            misses = _by_stretch((y - self.states @ C.T - v @ D.T)[..., None])
            self.states, left = self.states + (self._fits @ misses)[..., 0] @ powers, left - n / p
        self.errors = seen * (y - self.states @ C.T - v @ D.T)
        if count := np.maximum(left, 0).sum():
            self.variances = (self.errors**2).sum((0, 1)) / count + EXACT

    def equations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal equations of a step in ``[A, B, K]`` and then ``[C, D]``."""
        (_, _, K, C, _), (_, v, seen) = self._model, self._data
        p, scale = len(C), np.sqrt(self.variances * seen.sum())[:, None]
        read = np.concatenate([self.states, v], -1)
        signals = np.concatenate([read, self.errors * (not self._free)], -1)
        # How output k moves with entry (i, j) is signal j through the transposed system.
        inner = _later(response(self._F, signals[:, :, None, :, None] * C[:, None])).mT
        outer = np.eye(p)[..., None] * read[:, :, None, None] - K.T @ inner[..., : read.shape[-1]]
        slopes = np.concatenate([x.reshape(*x.shape[:3], -1) for x in (inner, outer)], -1)
        rows = _by_stretch(seen[..., None] * slopes)
        rows = (rows - self._starts @ (self._fits @ rows)).reshape(-1, p, rows.shape[-1]) / scale
        rows = rows.reshape(-1, rows.shape[-1])
        misses = _by_stretch(self.errors[..., None] / scale).ravel()
        return rows.T @ rows, misses @ rows


def held_out_loss(model: Innovations, data: Stretches, feedback: bool) -> float:
    """Return the mean log of the mean square errors, one step ahead and in any free run.

    Only the first steps of a stretch set the start of its free run, as when the model is used.
    """
    ahead, head = Errors(model, data, False), min(HEAD, len(data.y) // 2)
    if not (head and _runs_free(model, feedback) and np.isfinite(ahead.variances).all()):
        return _loss([ahead])
    first, rest = (Stretches(*(x[part] for x in data)) for part in np.s_[:head, head:])
    states = ahead.states[data.seen[..., 0]]
    prior = np.linalg.pinv(states.T @ states / len(states), 1e-14, hermitian=True)
    run = Errors(model, first, False, ridge=ahead.variances.mean() * prior)
    start = run.states[-1] @ model.A.T + first.v[-1] @ model.B.T + run.errors[-1] @ model.K.T
    return AHEAD * _loss([ahead]) + (1 - AHEAD) * _loss([Errors(model, rest, True, start)])


def refined(model: Innovations, data: Stretches, feedback: bool) -> Innovations:
    """Return a model of lower errors, which is stable if the first one is.

    Under `feedback` only the errors one step ahead count, and the inputs' entries of D are fixed.
    """
    (p, n), width = model.C.shape, model.B.shape[1]
    free = np.ones((p, n + width), bool)
    free[:, n:-1] = not feedback
    free = np.append(np.ones(n * (n + width + p), bool), free)
    if len(data.y) * p * len(free) > 4 * MOST_NUMBERS:
        return model
    data = data.thinned(MOST_NUMBERS // (p * len(free)))

    def judged(trial: Innovations) -> tuple[float, Callable[[], Equations]]:
        errors = _errors(trial, data, feedback)

        def equations() -> Equations:
            matrices, rights = zip(*map(Errors.equations, errors), strict=True)
            return np.sum(matrices, 0), np.sum(rights, 0)

        return _loss(errors) if trial.stable or not model.stable else np.inf, equations

    return levenberg_marquardt(model, judged, _moved, free, 1e-4, SETTLED)


def levenberg_marquardt(
    model: Model,
    judged: Callable[[Model], tuple[float, Callable[[], Equations]]],
    moved: Callable[[Model, np.ndarray], Model],
    free: np.ndarray,
    damping: float,
    settled: float,
) -> Model:
    """Return a model of lower loss, after damped Gauss-Newton steps in its `free` entries.

    `judged` gives a model's loss, and a function for the normal equations of a step from it.
    The steps end once one gains less than `settled`.
    """
    loss, equations = judged(model)
    for _ in range(MOST_STEPS if np.isfinite(loss) else 0):
        matrix, right = equations()
        matrix, right, step = matrix[np.ix_(free, free)], right[free], np.zeros(len(free))
        while damping < 1e4:
            step[free] = damped_step(matrix, right, damping)
            after, equations = judged(trial := moved(model, step))
            if after < loss:
                break
            damping *= 5
        else:
            break
        gain, damping = loss - after, max(damping / 10, 1e-12)
        model, loss = trial, after
        if gain < settled:
            break
    return model


def damped_step(matrix: np.ndarray, right: np.ndarray, damping: float) -> np.ndarray:
    """Return the solution of some normal equations, with Marquardt's damping of their diagonal."""
    scale = np.diag(matrix) + 1e-9 * np.trace(matrix) / len(matrix) + 1e-300
    return np.linalg.solve(matrix + np.diag(damping * scale), right)


def _runs_free(model: Innovations, feedback: bool) -> bool:
    """Under feedback a free run would be credited with the noise that it reads from the inputs."""
    return not feedback and model.B.shape[1] > 1


def _errors(model: Innovations, data: Stretches, feedback: bool) -> list[Errors]:
    return [Errors(model, data, free) for free in (False, True)[: 1 + _runs_free(model, feedback)]]


def _loss(errors: list[Errors]) -> float:
    return float(np.mean(np.log([each.variances for each in errors])))


def _moved(model: Innovations, step: np.ndarray) -> Innovations:
    (p, n), width = model.C.shape, model.B.shape[1]
    upper, lower = np.split(step, [n * (n + width + p)])
    parts = *np.hsplit(upper.reshape(n, -1), [n, n + width]), *np.hsplit(lower.reshape(p, -1), [n])
    return Innovations(*map(np.add, model, parts))


def response(F: np.ndarray, pushes: np.ndarray) -> np.ndarray:
    """Return x with ``x[t] = x[t - 1] @ F + pushes[t]``, by halving the number of steps."""
    if len(pushes) == 1:
        return pushes

    def times(rows: np.ndarray) -> np.ndarray:
        return (rows.reshape(-1, len(F)) @ F).reshape(rows.shape)

    x = pushes.copy()
    x[1::2] = response(F @ F, times(x[:-1:2]) + x[1::2])
    x[2::2] += times(x[1:-1:2])
    return x


def _later(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(x[:1]), x[:-1]])


def _by_stretch(x: np.ndarray) -> np.ndarray:
    """Turn (step, stretch, output, column) into (stretch, step and output, column)."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[-1])


def _radius(matrix: np.ndarray) -> float:
    return float(abs(np.linalg.eigvals(matrix)).max())
