"""The models of time series that econometricians fit, each a few lines of graph.

Every unknown is a `fg.Parameter`, so ``fg.fit(graph, {"y": series})`` is all that is left. The
reading is ``y``. Any regressors are the input ``u``, and their weights the parameter ``beta``.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import Parameter, applied, array
from factorgraph.expressions.stationarity import invertible
from factorgraph.graph import Graph
from factorgraph.nodes import Normal, Stationary
from factorgraph.options import require_count
from factorgraph.variables import Variable

Names = int | Sequence[Hashable]
Trend = Literal["constant", "level", "drift", "linear", "smooth"]
#: For each trend: whether the level has noise, and whether the slope has; None for no slope.
TRENDS = {
    "constant": (False, None),
    "level": (True, None),
    "drift": (True, False),
    "linear": (True, True),
    "smooth": (False, True),
}
#: The most lags, or steps in a season, that a model's state may hold.
MOST_LAGS = 2000


def structural(
    trend: Trend | None = "level",
    season: float | None = None,
    cycle: float | None = None,
    *,
    harmonics: int | None = None,
    autoregressive: int = 0,
    irregular: bool = True,
    regressors: Names | None = None,
    step: Any = None,
) -> Graph:
    """Return ``y = level + season + cycle + noise``, in which each part drifts (Harvey 1989).

    Each part is a variable of that name, whose first component enters y. Its variance is a
    parameter such as ``level_var``. The level, the slope and the season start flat.

    Parameters
    ----------
    trend
        ``"level"`` is a random walk, and ``"constant"`` stays put. ``"linear"`` adds a ``slope``
        that is a random walk too. In ``"drift"`` only the level has noise, and in ``"smooth"`` only
        the slope.
    season
        The number of steps after which a pattern repeats. Its values over them sum to noise.
    cycle
        The period, in steps, from which to start the search for a damped, stationary cycle. That
        has the parameters ``period`` and ``damping``.
    harmonics
        Make the season a sum of this many drifting sinusoids. Its period may then be fractional.
    autoregressive
        The order of a stationary part of that name, with the coefficients ``ar``.
    irregular
        Whether y has noise of its own, of variance ``irregular_var``.
    regressors
        Their number or their names.
    step
        What one step of time is, as for `Graph`.
    """
    g = Graph(step=step)
    y, parts = g.real("y", over="time"), _regression(g, regressors)
    if trend is not None:
        if not isinstance(trend, str) or trend not in TRENDS:
            raise UnknownNameError("trend", trend, TRENDS)
        (noisy, bends), level = TRENDS[trend], g.real("level", over="time")
        drift = level.prev
        if bends is not None:
            slope = g.real("slope", over="time")
            g.add(Normal(slope, slope.prev, _variance("slope") if bends else 0.0))
            drift += slope.prev
        g.add(Normal(level, drift, _variance("level") if noisy else 0.0))
        parts.append(level)
    if season is not None or harmonics is not None:
        parts.append(_season(g, season, harmonics)[0])
    if cycle is not None:
        wave, period = g.real("cycle", 2, "time"), Parameter("period", cycle, bounds=(2, None))
        turn = Parameter("damping", 0.9, bounds=(0, 1)) * array(_rotation(2 * np.pi / period))
        g.add(Stationary(wave), Normal(wave, turn @ wave.prev, _variance("cycle")))
        parts.append(wave[0])
    if _order(autoregressive, "autoregressive"):
        own = g.real("autoregressive", over="time")
        ar = Parameter("ar", 0.5 * np.eye(autoregressive)[0])
        mean = sum(weight * own.lag(k + 1) for k, weight in enumerate(ar))
        g.add(Stationary(own), Normal(own, mean, _variance("autoregressive")))
        parts.append(own)
    return g.add(Normal(y, sum(parts), _variance("irregular") if irregular else 0.0))


def arima(
    order: tuple[int, int, int] = (1, 0, 0),
    seasonal: tuple[int, int, int, int] | None = None,
    *,
    mean: bool | None = None,
    regressors: Names | None = None,
    step: Any = None,
) -> Graph:
    """Return a regression whose errors are a seasonal ARIMA process, with its exact likelihood.

    With B the lag, ``(1 - ar B...)(1 - seasonal_ar B^s...)`` times the differenced errors equals
    ``(1 + ma B...)(1 + seasonal_ma B^s...)`` times ``shock``, which has the variance ``shock_var``.
    The first component of the variable ``arma`` is that stationary process. A fit keeps it
    stationary and invertible. What differencing removes starts flat.

    Parameters
    ----------
    order
        (p, d, q): the autoregressive order, the number of differences, and the moving average's.
    seasonal
        (P, D, Q, s): the same for the lag s.
    mean
        Whether the differenced errors have a parameter ``mean``. By default they have if nothing is
        differenced; otherwise it would be a drift.
    regressors, step
        As for `structural`.
    """
    p, d, q = _orders(order, "order", "p, d, q")
    P, D, Q, s = _orders((0, 0, 0, 1) if seasonal is None else seasonal, "seasonal", "P, D, Q, s")
    require_count(s, "s", least=1 + bool(P or D or Q), error=GraphError)
    n, lost = max(p + s * P, q + s * Q + 1), d + s * D
    _order(n + lost, "lags")
    ar = _product(_lags("ar", p), _lags("seasonal_ar", P), s, sign=-1.0)
    ma = _product(_lags("ma", q), _lags("seasonal_ma", Q), s, sign=1.0)
    g = Graph(step=step)
    y, shock, x = g.real("y", 1, "time"), g.real("shock", 1, "time"), g.real("arma", n, "time")
    # The first column holds the autoregression, and the rest shift the state up.
    lags = np.column_stack([np.arange(1, n + 1), np.eye(n, n - 1, dtype=int) - 1])
    A, R = _at_lags(ar, lags), _at_lags(ma, np.arange(n)[:, None])
    g.add(Normal(shock, 0.0, _variance("shock")), Stationary(x))
    g.add(Normal(x, A @ x.prev + R @ shock, 0.0))
    errors = x[0] + Parameter("mean", 0.0) if (not lost if mean is None else mean) else x[0]
    if lost:
        differences = np.ones(1)
        for lag in [1] * d + [s] * D:
            differences = np.convolve(differences, np.r_[1.0, np.zeros(lag - 1), -1.0])
        total, first = g.real("integrated", lost, "time"), np.eye(lost, 1)
        undo = np.eye(lost, k=-1) - first * differences[1:]
        g.add(Normal(total, undo @ total.prev + first @ errors, 0.0))
        errors = total[0]
    return g.add(Normal(y, sum(_regression(g, regressors), errors), 0.0))


def dynamic_factor(
    series: Names,
    factors: Names = 1,
    order: int = 1,
    *,
    error_order: int = 0,
    mean: bool = False,
    step: Any = None,
) -> Graph:
    """Return ``y = loadings @ factor + errors``, where a few stationary factors move many series.

    The factors follow ``factor = ar[0] @ factor.prev + ar[1] @ factor.lag(2) + ... + N(0, I)``. The
    errors of the series are independent, with the variances ``error_var``. To fix the rotation, the
    first series loads only on the first factor, the second on the first two, and so on. The sign of
    each factor is arbitrary.

    Parameters
    ----------
    series, factors
        Their numbers or their names. A DataFrame's columns will do.
    order
        How many lags the factors follow.
    error_order
        If not zero, the errors are the variable ``error``, and each is an autoregression of this
        order with the coefficients ``error_ar``, (lag, series).
    mean
        Whether each series has a parameter ``mean``. Without it, give the series zero mean.
    step
        As for `structural`.
    """
    g = Graph(step=step)
    y, factor = g.real("y", series, "time"), g.real("factor", factors, "time")
    n, k = y.size, factor.size
    if k > n:
        raise GraphError(f"{n} series cannot identify {k} factors. Ask for fewer.")
    free = np.where(np.tri(n, k), np.inf, 0.0)
    start = np.tri(n, k) / np.arange(1, k + 1) * np.where(np.eye(n, k), 1.0, 0.5)
    common = Parameter("loadings", _labelled(start, y, factor), bounds=(-free, free)) @ factor
    if mean:
        common += Parameter("mean", _labelled(np.zeros(n), y))
    moves: Any = 0.0
    if _order(order, "order"):
        ar = Parameter("ar", 0.5 * np.eye(order)[0, :, None, None] * np.eye(k))
        moves = sum(A @ factor.lag(lag + 1) for lag, A in enumerate(ar))
    g.add(Stationary(factor), Normal(factor, moves, 1.0))
    noise = Parameter("error_var", _labelled(np.ones(n), y), bounds=(0, None))
    if not _order(error_order, "error_order"):
        return g.add(Normal(y, common, noise))
    error = g.real("error", y.labels if y.named else n, "time")
    own = Parameter("error_ar", np.zeros((error_order, n)))
    moves = sum(weights * error.lag(lag + 1) for lag, weights in enumerate(own))
    return g.add(Stationary(error), Normal(error, moves, noise), Normal(y, common + error, 0.0))


def _variance(name: str) -> Parameter:
    return Parameter(f"{name}_var", 1.0, bounds=(0, None))


def _rotation(angle: Any) -> list[list[Any]]:
    cos, sin = np.cos(angle), np.sin(angle)
    return [[cos, sin], [-sin, cos]]


def _season(g: Graph, period: Any, harmonics: int | None) -> Variable:
    """Add a variable whose first component is a seasonal pattern."""
    if harmonics is None:
        require_count(period, "season", least=2, most=MOST_LAGS, error=GraphError)
        season, first = g.real("season", period - 1, "time"), np.eye(period - 1, 1)
        A = np.eye(period - 1, k=-1) - first
        g.add(Normal(season, A @ season.prev, _variance("season") * first[:, 0]))
        return season
    if not isinstance(period, int | float | np.integer) or not 2 <= period < np.inf:
        raise GraphError(f"harmonics= needs a season of two steps or more, not {period!r}.")
    require_count(harmonics, "harmonics", most=min(int(period // 2), MOST_LAGS), error=GraphError)
    n = 2 * harmonics - (2 * harmonics == period)  # at two steps a turn, the sine is always zero
    A = np.zeros((2 * harmonics,) * 2)
    for j in range(harmonics):
        A[2 * j : 2 * j + 2, 2 * j : 2 * j + 2] = _rotation(2 * np.pi * (j + 1) / period)
    waves, season = g.real("harmonics", n, "time"), g.real("season", 1, "time")
    g.add(Normal(waves, A[:n, :n] @ waves.prev, _variance("season")))
    g.add(Normal(season, (1.0 - np.arange(n) % 2) @ waves, 0.0))
    return season


def _regression(g: Graph, regressors: Names | None) -> list[Any]:
    if regressors is None:
        return []
    u = g.input("u", regressors, "time")
    return [Parameter("beta", _labelled(np.zeros(u.size), u)) @ u]


def _labelled(values: np.ndarray, *along: Variable) -> Any:
    """Return initial values under the names of some variables' components, if the first has any."""
    if not along[0].named:
        return values
    import pandas as pd

    axes = (pd.Index(each.labels, tupleize_cols=False) for each in along)
    return (pd.Series if len(along) == 1 else pd.DataFrame)(values, *axes)


def _lags(name: str, count: int) -> Any:
    """Return the coefficients of a lag polynomial. A moving average's must be invertible."""
    if not count:
        return np.zeros(0)
    if not name.endswith("ma"):
        return Parameter(name, np.zeros(count))
    if count == 1:
        return Parameter(name, [0.0], bounds=(-1, 1))
    return applied(invertible, Parameter(name, np.zeros(count)))


def _product(own: Any, seasonal: Any, s: int, sign: float) -> Any:
    """Return c with ``1 + sign c B... = (1 + sign own B...)(1 + sign seasonal B^s...)``."""
    p, P = own.shape[0], seasonal.shape[0]
    if not P:
        return own
    lags = np.arange(1, p + s * P + 1)[:, None] - s * np.arange(P + 1)
    return _at_lags(own, lags, sign) @ np.concatenate([[1.0], sign * seasonal])


def _at_lags(coefficients: Any, lags: np.ndarray, first: float = 1.0) -> Any:
    """Return a polynomial's coefficient at each lag: `first` at zero, and zero out of range."""
    within = (lags >= 0) & (lags <= coefficients.shape[0])
    return np.concatenate([[first], coefficients, [0.0]])[np.where(within, lags, -1)]


def _order(value: Any, name: str) -> int:
    require_count(value, name, least=0, most=MOST_LAGS, error=GraphError)
    return int(value)


def _orders(given: Any, name: str, parts: str) -> list[int]:
    if not isinstance(given, tuple | list) or len(given) != len(parts.split()):
        raise GraphError(f"{name}= takes ({parts}), not {given!r}.")
    return [_order(each, name) for each in given]
