"""Subspace identification by weighted canonical correlation between the past and the future."""

import math
from typing import NamedTuple

import numpy as np

from factorgraph.errors import DataError
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.prediction_error import Innovations, response
from factorgraph.models.identification.regression import Line, Sample, canonical, predictive

#: The free run that tunes a reduced model covers as many samples as fit in so many numbers.
MOST_NUMBERS = 10**7


class Realisation(NamedTuple):
    """A linear state-space model.

    Attributes
    ----------
    system
        The line from the state and input to the next state and the output, with their joint noise.
    state_cov
        The covariance of the state, whose mean is zero.
    error
        The mean square error of its free run, if it was tuned to that; otherwise infinite.
    """

    system: Line
    state_cov: np.ndarray
    error: float


class Subspace:
    """The windows of some standardised episodes, and how their past predicts their future.

    Parameters
    ----------
    episodes, window
        The past and the future are each `window` samples.
    weights
        One for each sample: that of the windows whose future starts there.
    feedback
        Whether the inputs answer the outputs. The future inputs then carry the future noise, and
        are not partialled out. A long autoregression takes out their effect instead (Jansson 2003).

    Attributes
    ----------
    times, count
        Where each future starts, and how many of those have weight.
    correlations
        The canonical correlations, once the future inputs are partialled out of both sides.
    """

    def __init__(
        self,
        episodes: Episodes,
        window: int,
        weights: np.ndarray | None = None,
        feedback: bool = False,
    ) -> None:
        p, m = self._p, self._m = episodes.y.shape[1], episodes.u.shape[1]
        both = np.hstack([episodes.y, episodes.u])
        self.times, (rows,) = episodes.windows([(both, range(-window, window))])
        self._rows, self._weighted, self._feedback = rows, weights is not None, feedback
        weights = None if weights is None else weights[self.times]
        self.count = len(rows) if weights is None else int(np.count_nonzero(weights))
        if not self.count:
            raise DataError(
                f"There is too little data: no episode has {2 * window} successive samples, with "
                f"weight and without gaps, for a window of {window}. Record more, or shorten it. "
                f"The outputs were read as {len(episodes.y)} samples of {p} channels."
            )
        # Everything below is a linear map of these columns, so one pass over the data serves.
        self._sample = Sample.of([rows], weights)
        columns = np.eye(rows.shape[1]).reshape(2 * window, p + m, -1)
        self._past, self._next = (np.concatenate(columns[k : window + k]) for k in (0, 1))
        self._y, self._u = columns[window:, :p], columns[window:, p:]
        if feedback:
            slope = self._regression(self._y[0], self._past).slope
            later = [np.concatenate(columns[k : window + k]) for k in range(window)]
            future = np.eye(rows.shape[1])[len(self._past) :]
            rest = [
                y - slope @ lags @ future.T @ future for y, lags in zip(self._y, later, strict=True)
            ]
            self._partial = self._sample.through(np.vstack([self._past, *rest])).cov
        else:
            both = np.vstack([self._past, *self._y])
            self._partial = self._regression(both, np.concatenate(self._u)).cov
        self.correlations, directions = canonical(self._partial, len(self._past))
        self._variates = np.sqrt(self.correlations)[:, None] * directions

    def suggested_order(self) -> int:
        """Return the rank of the past's effect on the future, by Hannan and Quinn's criterion."""
        count, orders = self._sample.effective, np.arange(1, len(self.correlations) + 1)
        explained = -count * np.log(np.maximum(1 - self.correlations**2, 1e-12)).cumsum()
        parameters = orders * (len(self._partial) - orders)
        return int(orders[np.argmax(explained - 2 * math.log(math.log(count + 3)) * parameters)])

    def states(self, order: int) -> np.ndarray:
        """Return the leading canonical variates of the past at each of `times`."""
        return (self._rows - self._sample.mean) @ (self._variates[:order] @ self._past).T

    def realise(self, order: int) -> Realisation:
        """Return the model whose state is the leading canonical variates of the past.

        Below the suggested order no model fits everything, and the most predictable part of the
        future need not be the largest. Unweighted, the reduced model that runs free best is taken.
        """
        usual = self._variates[:order]
        if self._weighted or not self._m or order >= self.suggested_order():
            return self._realised(usual, False)
        other = predictive(self._partial, len(self._past))[:order]
        return min((self._realised(read, True) for read in (usual, other)), key=lambda x: x.error)

    def innovations(self, order: int) -> Innovations:
        """Return the model on the leading variates. With feedback its D is zero."""
        read, u, y = self._variates[:order], self._u[0], self._y[0]
        x, n, m = read @ self._past, order, self._m
        output = self._regression(y, x if self._feedback else np.vstack([x, u]))
        C, D = np.hsplit(np.pad(output.slope, ((0, 0), (0, m * self._feedback))), [n])
        step = self._regression(read @ self._next, np.vstack([x, u, y - C @ x - D @ u]))
        A, B, K = np.hsplit(step.slope, [n, n + m])
        B = np.column_stack([B, step.intercept + K @ output.intercept])
        return Innovations(A, B, K, C, np.column_stack([D, output.intercept]))

    def autoregression(self) -> Innovations:
        """Return the regression of the outputs on the past, with a state for each past output."""
        p, m, n = self._p, self._m, len(self._y) * self._p
        on = self._past if self._feedback else np.vstack([self._past, self._u[0]])
        line = self._regression(self._y[0], on)
        past, D = np.hsplit(
            np.pad(line.slope, ((0, 0), (0, m * self._feedback))), [len(self._past)]
        )
        K, B = np.hsplit(past.reshape(p, -1, p + m)[:, ::-1].swapaxes(0, 1).reshape(n, -1), [p])
        C, D = np.eye(p, n), np.column_stack([D, line.intercept])
        return Innovations(np.eye(n, k=p) + K @ C, np.pad(B, ((0, 0), (0, 1))) + K @ D, K, C, D)

    def _regression(self, target: np.ndarray, on: np.ndarray) -> Line:
        """Return the line of some combinations of the windows' columns on others."""
        return self._sample.through(np.vstack([on, target])).regression(len(on))

    def _realised(self, read: np.ndarray, free: bool) -> Realisation:
        n, m, error = len(read), self._m, np.inf
        stacked = np.vstack([read @ self._past, self._u[0], read @ self._next, self._y[0]])
        joint = self._sample.through(stacked)
        shift = np.concatenate([joint.mean[:n], np.zeros(m), joint.mean[:n], np.zeros(self._p)])
        joint = joint._replace(mean=joint.mean - shift)
        slope = joint.regression(n + m).slope
        if free and abs(np.linalg.eigvals(slope[:n, :n])).max() < 1:
            count = min(len(self.times), max(MOST_NUMBERS // ((n + self._p) ** 2 * m), 1000))
            rows = (self._rows[:count] - self._sample.mean) @ stacked.T
            x, u, _, y = np.split(rows, np.cumsum([n, m, n]), 1)
            slope[:, n:], error = _free_run_gains(slope[:n, :n], slope[n:, :n], self.times, x, u, y)
        return Realisation(joint.residual(slope), joint.cov[:n, :n], error)


def _free_run_gains(
    A: np.ndarray, C: np.ndarray, times: np.ndarray, x: np.ndarray, u: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the ``[B; D]`` of least free-run error, which is linear in them, and that error.

    The run starts afresh from the state `x` wherever `times` skips.
    """
    (count, m), (p, n) = u.shape, C.shape
    fresh = np.diff(times[:count], prepend=-2) > 1
    # One row for the start's response, and one for each entry of B.
    pushes = np.kron(np.eye(n), np.roll(u, 1, 0)[..., None]) * ~fresh[:, None, None]
    pushes = np.concatenate([(x * fresh[:, None])[:, None], pushes], 1)
    runs = np.split(pushes, np.flatnonzero(fresh)[1:])
    states = np.concatenate([response(A.T, run) for run in runs]).mT
    seen = np.concatenate([C @ states, np.kron(np.eye(p), u[:, None])], -1).reshape(count * p, -1)
    rest = y.ravel() - seen[:, 0]
    gains = np.linalg.lstsq(seen[:, 1:], rest)[0]
    return gains.reshape(n + p, m), float(np.mean((rest - seen[:, 1:] @ gains) ** 2))
