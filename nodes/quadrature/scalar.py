"""The moments of a Gaussian times a likelihood of one number, whose shape is known.

`adaptive` must search for a density. Here the derivatives give the mode and the likelihood says
where its own peak is, so one visit to a grid that is fine around both is enough at any scale.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.control import cond, loop
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.nonlinear import quadrature
from factorgraph.messages.sources import Ahead

#: The points for a product that is nearly Gaussian, and for any other.
FEW, MANY = 16, 160
#: The grid reaches this many of the Gaussian's standard deviations beyond the mode and the peak.
REACH = 9.0
#: The most steps towards the mode. Doubling and then halving them crosses any gap.
MOST_STEPS = 400
#: A heavy tail can ask for a negative precision, which a filter cannot hold. So a belief keeps this
#: share of its own precision, and of the likelihood's curvature.
RETAINED = 0.3
#: The most steps towards the Gaussian whose product with a likelihood has given moments.
MOST_FITS = 24

#: Gives some arrays from a likelihood and values of x.
Function = Callable[[Any, Array], Tree]


class ScalarLikelihood(Protocol):
    """A tuple of arrays that make a function of one number x, elementwise."""

    def log(self, x: Array) -> Array:
        """Return the log, less any constant."""

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Return the log's derivative, and a curvature that is positive."""

    def landmarks(self) -> tuple[Array, Array, Array, Array]:
        """Return ``peak, width, smooth, window``.

        The function peaks, or has its edge, within about a `width` of `peak`. A product that is
        narrower than `smooth` is nearly Gaussian. A flat belief is integrated over a Gaussian
        `window` about the peak.
        """


def match(
    likelihood: ScalarLikelihood,
    mean: Array,
    variance: Array,
    flat: Array,
    ahead: Ahead | None,
    retained: float = RETAINED,
) -> tuple[Array, Array, Array]:
    """As `tilted`. With what lies `ahead`, match moments under that too, and divide it out.

    The mass is then that of a Gaussian which has the likelihood's own mass under both.
    """
    if ahead is None:
        return tilted(likelihood, mean, variance, flat)
    own = np.where(flat, 0.0, 1 / variance)
    helps = own + ahead.precision > RETAINED * own
    slope, precision = (np.where(helps, x, 0.0) for x in (ahead.slope, ahead.precision))
    both = np.where(helps, 1 / (own + precision), variance)
    slope = slope - precision * (mean - ahead.at)
    log_mass, step, left = tilted(likelihood, mean + slope * both, both, flat & ~helps)
    moved = step + slope * both
    least = retained * (own + likelihood.slopes(mean + moved)[1])
    least = np.maximum(least, (1e-4 * step / both) ** 2)  # or its peak would lie too far off
    left = 1 / np.maximum(1 / left - precision, np.where(precision == 0, 0.0, least))
    back = (slope - precision * moved) * left
    # Each of the four beliefs, before and after, with and without what is ahead, at the new mean.
    squares = step * step / both - own * moved * moved + back * back / left
    volumes = both / np.where(flat, 0.5 / np.pi, variance) * (1 + precision * left)
    return log_mass + np.where(helps, 0.5 * (squares + np.log(volumes)), 0.0), moved - back, left


def tilted(
    likelihood: ScalarLikelihood,
    mean: Array,
    variance: Array,
    flat: Array = np.False_,
    function: Function | None = None,
) -> Any:
    """Return the log mass of ``N(mean, variance)`` times a likelihood, its shift and its variance.

    Where the belief is `flat`, it has density one. With a `function`, return the mean of that.
    """
    peak, width, smooth, window = likelihood.landmarks()
    centre: Array = np.where(flat, peak, mean)
    variance = np.where(flat, window * window, variance)
    mode, scale = _mode(likelihood, centre, 1 / variance, smooth)
    spread = tree.apply(lambda x: x[..., None], likelihood)

    def moments(points: Array, log_volumes: Array) -> Tree:
        """Integrate on some points that are measured from the mode."""
        away = mode[..., None] + points
        logs = spread.log(centre[..., None] + away) - (0.5 / variance)[..., None] * away * away
        top = linalg.peak(logs + log_volumes, -1)
        weights = np.exp(logs + log_volumes - top)
        total = weights.sum(-1)
        if function is not None:
            values = function(spread, centre[..., None] + away)
            return tree.apply(lambda x: (weights * x).sum(-1) / total, values)
        first = (weights * points).sum(-1) / total
        gaps = points - first[..., None]
        return np.log(total) + top[..., 0], first, (weights * gaps * gaps).sum(-1) / total

    def nearly_gaussian() -> Tree:
        (nodes,), weights = quadrature.gauss_hermite(1, FEW)
        return moments(scale[..., None] * nodes, np.log(weights) + nodes**2 / 2 + HALF_LOG_TWO_PI)

    def any_shape() -> Tree:
        return moments(*_two_foci(scale, peak - centre - mode, width, REACH * np.sqrt(variance)))

    found = cond((scale < smooth).all(), nearly_gaussian, any_shape)
    if function is not None:
        return found
    log_total, first, second = found
    log_mass = log_total + np.log(scale / np.sqrt(np.where(flat, 1.0, 2 * np.pi * variance)))
    return log_mass, (centre - mean) + mode + first, second


def expectation(
    function: Function, likelihood: ScalarLikelihood, mean: Array, variance: Array
) -> Tree:
    """As `average`, under the Gaussian times the likelihood that has this mean and variance.

    That is the belief from which the moments came, and unlike them it has the likelihood's tails.
    """
    if isinstance(variance, float):
        return function(likelihood, mean)
    zero = np.zeros(np.shape(likelihood.log(mean)))
    variance = np.maximum(variance, 1e-20 * mean * mean + 1e-200) + zero

    def nearer(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        precision, shift, _, rate, last = state
        moved, left = tilted(likelihood, mean + shift / precision, 1 / precision)[1:]
        miss = shift / precision + moved
        lack = 1 / variance - 1 / left
        rate = np.where(lack * last < 0, rate / 2, rate)  # a heavy tail makes it overshoot
        wanted = np.maximum(precision + rate * lack, precision / 8)
        error = np.maximum(abs(miss) / np.sqrt(variance), abs(left / variance - 1))
        return wanted, shift - rate * miss / left, error.max(), rate, lack

    start = 1 / variance, zero, np.ones(()), zero + 1, zero
    precision, shift, *_ = loop(MOST_FITS, nearer, start, until=lambda state: state[2] < 1e-4)
    return tilted(likelihood, mean + shift / precision, 1 / precision, function=function)


def average(function: Function, likelihood: ScalarLikelihood, mean: Array, variance: Array) -> Tree:
    """Return the mean of ``function(likelihood, x)`` for a Gaussian x that has been read."""
    if isinstance(variance, float):
        return function(likelihood, mean)
    (nodes,), weights = quadrature.gauss_hermite(1, 2 * FEW)
    points = mean[..., None] + np.sqrt(variance)[..., None] * nodes
    found = function(tree.apply(lambda x: x[..., None], likelihood), points)
    return tree.apply(lambda values: (values * weights).sum(-1), found)


def _mode(
    likelihood: ScalarLikelihood, centre: Array, precision: Array, smooth: Array
) -> tuple[Array, Array]:
    """Return how far the product's nearest mode is from the centre, and its scale there.

    Newton's steps are taken while they shrink. Otherwise the step doubles until the mode is
    bracketed, and then the bracket is halved.
    """

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, low, high, last, proposed = state[:5]
        slope, curvature = likelihood.slopes(centre + x)
        slope, curvature = slope - precision * x, curvature + precision
        newton, rising = slope / curvature, slope > 0
        close = (slope * newton < 1e-2) & (abs(newton) < 0.2 * smooth)
        done = ~(slope * slope > 1e-2 * precision) | close
        low, high = np.where(rising, x, low), np.where(rising, high, x)
        far = np.where(rising, high, low)
        other = np.where(abs(far) < np.inf, (far - x) / 2, 2 * last)
        good = done | ((abs(newton) < 0.6 * abs(proposed)) & (abs(newton) < abs(far - x)))
        move = np.where(good, newton, other)
        return x + move, low, high, move, newton, curvature, done

    zero = np.zeros(np.shape(centre + precision))
    start = zero, zero - np.inf, zero + np.inf, zero, zero + np.inf, zero, zero > 0
    mode, *_, curvature, _ = loop(MOST_STEPS, step, start, until=lambda state: state[-1].all())
    return mode, 1 / np.sqrt(curvature)


def _two_foci(scale: Array, other: Array, width: Array, reach: Array) -> tuple[Array, Array]:
    """Return points that crowd around zero and around `other`, and their log volumes in `scale`s.

    They are evenly spaced in ``u = arcsinh(x / scale) + arcsinh((x - other) / width)``, which is a
    quadratic equation for x.
    """
    ends = np.minimum(other, 0.0) - reach, np.maximum(other, 0.0) + reach
    low, high = (np.arcsinh(x / scale) + np.arcsinh((x - other) / width) for x in ends)
    scale, other, width, low, gap = (
        x[..., None] for x in (scale, other, width, low, (high - low) / (MANY - 1))
    )
    half = np.exp(0.5 * (low + gap * np.arange(MANY)))
    a, b = scale * half + width / half, scale / half + width * half
    far = abs(other) + np.sqrt(other * other + a * b)
    first = half * np.where(other > 0, far / a, b / far)  # exp(arcsinh(x / scale))
    second = half * half / first
    density = 2 / (first + 1 / first) + 2 * scale / (width * (second + 1 / second))
    return 0.5 * scale * (first - 1 / first), np.log(gap / density)
