"""Linear plants whose dynamics jump between regimes, and the targets that they are to follow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.errors import DataError


class Regime(NamedTuple):
    """``dx/dt = A x + B u``. The state is the positions, then any velocities."""

    A: np.ndarray
    B: np.ndarray

    @classmethod
    def mechanical(cls, mass: Any, damping: Any, stiffness: Any) -> "Regime":
        """Return ``M p'' + B p' + K p = u``, from scalars or square matrices."""
        M, B, K = (np.atleast_2d(np.array(x, float)) for x in (mass, damping, stiffness))
        push, eye = np.linalg.inv(M), np.eye(len(M))
        return cls(np.block([[0 * eye, eye], [-push @ K, -push @ B]]), np.r_[0 * eye, push])

    def discretised(self, dt: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the exact matrices of one step under a held input."""
        from scipy.linalg import expm

        n, m = self.B.shape
        step = expm(dt * np.block([[self.A, self.B], [np.zeros((m, n + m))]]))
        return step[:n, :n], step[:n, n:]


#: Masses on springs and dampers, in SI units.
MASSES = tuple(Regime.mechanical(*each) for each in [(1, 2, 8), (5, 7, 4), (8, 3, 1)])
STIFF_MASSES = tuple(Regime.mechanical(*each) for each in [(2, 1, 20), (3, 10, 5), (6, 4, 40)])
#: Symmetric matrices of mass, damping and stiffness, each given as its entries (11, 12, 22).
TWO_AXES = tuple(
    Regime.mechanical(*np.array(each)[:, [[0, 1], [1, 2]]])
    for each in [
        [(1.5, 0.5, 2), (2, 0.5, 3), (8, -3, 6)],
        [(5, -2, 3), (7, 2, 4), (4, 1, 10)],
        [(8, 3, 6), (3, -1, 5), (1, 0.5, 2)],
    ]
)
#: ``dx/dt = a x + b u``; the last is unstable.
FIRST_ORDER = tuple(
    Regime(np.array([[a]]), np.array([[b]])) for a, b in [(-1.0, 2.0), (-5.0, 0.5), (2.0, 1.0)]
)
#: The target's sines: amplitudes in metres, and for each axis frequencies in hertz.
AMPLITUDES, FREQUENCIES = (0.1, 0.05, 0.02), ((0.7, 1.3, 2.3), (0.5, 1.1, 1.9))


class SwitchingPlant:
    """A simulated plant that visits its regimes in turn, and a target of sines with random phases.

    Parameters
    ----------
    regimes
        Two axes at most, such as `MASSES`, `STIFF_MASSES`, `TWO_AXES` or `FIRST_ORDER`.
    dt, dwell, duration
        The step, the stay in each regime and the length of the target, in seconds.
    u_max
        Inputs are clipped to this; by default 200 at second order and 10 at first.
    noise
        Multiplies all noise. At 1 the sensors have 0.1 mm and 2 mm/s (first order: 0.2 mm), and
        the velocity diffuses by 0.02 in a second (first order: the position, by 0.002).
    load
        A constant that adds to the input.
    sensor_noise
        Multiplies the noise of the sensors alone.
    outliers
        The share of readings of velocity (first order: of position) that are wild. Each is off by
        a Gaussian error as large as the target's own spread.
    velocities
        Whether velocities are measured. If not, they read as NaN.
    seed
        For the phases and the noise.

    Attributes
    ----------
    target
        (time, positions then velocities). The plant starts on it.
    state, time
        The true state, and the number of steps taken.
    """

    def __init__(
        self,
        regimes: Sequence[Regime] = MASSES,
        dt: float = 0.01,
        *,
        dwell: float = 2.0,
        duration: float = 12.0,
        u_max: float | None = None,
        noise: float = 1.0,
        load: float = 0.0,
        sensor_noise: float = 1.0,
        outliers: float = 0.0,
        velocities: bool = True,
        seed: Any = None,
    ) -> None:
        size, self.axes = regimes[0].B.shape
        if not 0 < dt <= min(dwell, duration) or self.axes > len(FREQUENCIES):
            raise DataError("A plant has at most two axes, and 0 < dt <= dwell and duration.")
        self.order, self.dt, self.load, self.time = size // self.axes, dt, load, 0
        self.u_max = u_max or (200.0 if self.order == 2 else 10.0)
        self.steps = [regime.discretised(dt) for regime in regimes]
        self._stay, self._rng = round(dwell / dt), np.random.default_rng(seed)
        sensor, process = ([1e-4, 2e-3], [0, 0.02]) if self.order == 2 else ([2e-4], [0.002])
        self._sensor = noise * sensor_noise * np.repeat(sensor, self.axes)
        self._process = noise * np.sqrt(dt) * np.repeat(process, self.axes)
        rates = 2 * np.pi * np.array(FREQUENCIES[: self.axes])
        times = dt * np.arange(round(duration / dt) + 1)
        angles = times[:, None, None] * rates + self._rng.uniform(0, 2 * np.pi, rates.shape)
        motion = [np.sin(angles) @ AMPLITUDES, (rates * np.cos(angles)) @ AMPLITUDES]
        self.target = np.concatenate(motion[: self.order], -1)
        self.state = self.target[0].copy()
        self._outliers, self._velocities = outliers, velocities
        # A generator of their own, so that outliers leave all other noise as it was.
        self._wild = self._rng.spawn(1)[0]

    @property
    def regime(self) -> int:
        """The regime that governs the next step."""
        return self.time // self._stay % len(self.steps)

    def measure(self) -> np.ndarray:
        """Return a noisy reading of the state."""
        n, reading = (
            self.axes,
            self.state + self._sensor * self._rng.standard_normal(len(self.state)),
        )
        if self._outliers and np.any(wild := self._wild.random(n) < self._outliers):
            reading[-n:] += wild * self._wild.normal(0.0, self.target[:, -n:].std(0))
        if not self._velocities:
            reading[n:] = np.nan
        return reading

    def step(self, u: Any) -> None:
        """Apply an input for one step."""
        A, B = self.steps[self.regime]
        force = np.minimum(np.maximum(np.reshape(u, self.axes), -self.u_max), self.u_max)
        noise = self._process * self._rng.standard_normal(len(self.state))
        self.state = A @ self.state + B @ (force + self.load) + noise
        self.time += 1
