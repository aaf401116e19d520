"""The last resort: differences of the evidence, for entries whose gradient no statistics give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Probing(NamedTuple):
    """The second difference to aim for, in nats, within a factor of `slack`.

    The `first` probe is this share of the entry's size.
    """

    bend: float
    slack: float
    first: float


#: Probes of about a thousandth of a standard error; for a noisy evidence, of two or three.
SMOOTH, NOISY = Probing(1e-6, 30.0, 1e-4), Probing(6.0, 3.0, 0.1)
#: How often a probe may be resized at one point.
RESIZES = 12


class Differences:
    """Central differences of a function that is minus infinity where it is undefined.

    The wide probes of a `noisy` one stay within a third of each coordinate that is one of `roots`.
    """

    def __init__(
        self, function: Callable[[np.ndarray], float], noisy: bool, roots: np.ndarray | None = None
    ) -> None:
        self._roots = roots if noisy else None
        self._function, self._probing = function, NOISY if noisy else SMOOTH
        self._probes: dict[int, float] = {}

    def __call__(
        self, x: np.ndarray, value: float, chosen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope and the curvature along the chosen entries, at two calls for each."""
        slopes, bends = np.zeros((2, len(x)))
        for i in np.flatnonzero(chosen).tolist():
            slopes[i], bends[i] = self._along(x, value, i)
        return slopes, bends

    def _along(self, x: np.ndarray, value: float, i: int) -> tuple[float, float]:
        wanted, slack = max(self._probing.bend, 1e-11 * abs(value)), self._probing.slack
        h = self._probes.pop(i, self._probing.first * (abs(x[i]) or 1.0))
        unit = np.arange(len(x)) == i
        found, most = (0.0, 0.0), np.inf
        if self._roots is not None and self._roots[i] and x[i]:
            most = abs(x[i]) / 3
        h = min(h, most)
        for _ in range(RESIZES):
            up, down = (self._function(x + sign * h * unit) - value for sign in (1, -1))
            slope, bend = (up - down) / 2, abs(up + down)
            if np.isfinite(up) != np.isfinite(down):  # at a bound, go twice as far the other way
                sign, near = (1, up) if np.isfinite(up) else (-1, down)
                far = self._function(x + 2 * sign * h * unit) - value
                slope, bend = sign * (2 * near - far / 2), abs(far - 2 * near)
            if not np.isfinite(bend):
                h /= 10
                continue
            found = slope / h, max(bend, 1e-3 * abs(slope)) / h**2
            if (wanted / slack < bend or h == most) and bend < wanted * slack:
                self._probes[i] = h
                break
            h = min(h * np.clip((wanted / max(bend, 1e-300)) ** 0.5, 1e-2, 1e2), most)
        return found
