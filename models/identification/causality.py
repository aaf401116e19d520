"""Tests of how inputs and outputs are linked: by feedback, and by feedthrough."""

import math

import numpy as np

from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.regression import Sample, regress

#: The most numbers that a regression on the past reads.
MOST_COLUMNS = 600
#: How far back the test for feedback looks, and the least share that it takes for an effect.
LAGS, LEAST_FEEDBACK = 30, 0.02
#: That share is of the inputs' unpredictable variance, plus this much of all their variance.
SLIGHT = 0.01


def has_feedback(episodes: Episodes) -> bool:
    """Tell whether past outputs help to predict the inputs, beyond the inputs' own past.

    This is Granger's test, with the lags of both sides chosen by Schwarz's criterion.
    """
    y, u = episodes.y, episodes.u
    p, m = y.shape[1], u.shape[1]
    for lags in range(min(LAGS, MOST_COLUMNS // (p + m)) * bool(m), 0, -1):
        times, blocks = episodes.windows(
            [(u, range(-lags, 0)), (y, range(-lags, 0)), (u, range(1))]
        )
        if len(times) > max(4 * lags * (p + m), len(y) / 4):
            break
    else:
        return False
    sample, count = Sample.of(blocks), len(times)
    own, other, now = np.split(np.eye(len(sample.cov)), np.cumsum([lags * m, lags * p]))

    def criterion(*regressors: np.ndarray) -> float:
        known = sum(map(len, regressors))
        left = np.diag(sample.through(np.vstack([*regressors, now])).regression(known).cov)
        return float(np.log(left + SLIGHT).sum() + m * known * math.log(count) / count)

    depths = sorted({min(2**k, lags) for k in range(6)})
    without = min(criterion(own[-k * m :]) for k in depths)
    with_outputs = min(criterion(own[-k * m :], other[-j * p :]) for k in depths for j in depths)
    return with_outputs < without - LEAST_FEEDBACK


def feedthrough(episodes: Episodes, order: int) -> np.ndarray | None:
    """Return how the outputs move with the inputs of their own step, if Schwarz's criterion asks.

    That is beyond what their past predicts. Under feedback it would be the controller's doing.
    """
    y, u = episodes.y, episodes.u
    p, m = y.shape[1], u.shape[1]
    for lags in range(2 * order * bool(m), 0, -1):
        past = range(-lags, 0)
        times, (*on, now) = episodes.windows([(y, past), (u, past), (u, range(1)), (y, range(1))])
        if (count := len(times)) > max(4 * lags * (p + m), len(y) / 4):
            without, line = regress(now, on[:-1]), regress(now, on)
            before, after = (
                np.linalg.slogdet(x.cov + 1e-9 * np.eye(p))[1] for x in (without, line)
            )
            return line.slope[:, -m:] if before - after > p * m * math.log(count) / count else None
    return None
