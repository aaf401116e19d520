"""The task of following a target: its checked numbers, and the scaled terms of its graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from factorgraph.coefficients import numbers
from factorgraph.engine import linalg
from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.graph import Graph
from factorgraph.indexes.matching import Along
from factorgraph.variables import TIME, Variable

#: The default bandwidth, and the most that it may be times the step before tracking degrades.
BANDWIDTH, FASTEST = 20.0, 0.8
#: A target's motion below this share of its size is round-off.
STILL = 1e-9
#: By default the largest input is this many times a typical one.
LIMIT_IN_SCALES = 10


class Scales(NamedTuple):
    """Typical sizes by axis. `increment` is a step's change of velocity, or else of position."""

    position: np.ndarray
    velocity: np.ndarray
    increment: np.ndarray
    input: np.ndarray


class Terms(NamedTuple):
    """A tracking graph's variables, and expressions in them that are all of order one."""

    u: Variable
    dither: Variable
    before: Any
    now: Any
    last_input: Any
    change: Any
    wanted: Any


@dataclass(frozen=True)
class Tracking:
    """A target (time, positions then velocities), and how to follow it. Make one with `of`."""

    target: np.ndarray
    dt: float
    u_max: np.ndarray
    order: int
    bandwidth: float
    scales: Scales
    #: The names of the target's columns, if it had any. A measurement is matched to them.
    names: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, target: Any, dt: Any, u_max: Any, order: Any, bandwidth: Any, scales: Any
    ) -> "Tracking":
        """Check the arguments of `Mosaic`, and fill in those that were left out."""
        if order not in (1, 2):
            raise GraphError(f"order must be 1 or 2, not {order!r}.")
        given = numbers(target, "The target").turned([Along(TIME), Along()])
        target, order, dt = given.array, int(order), _positive(dt, "dt").item()
        target = np.ascontiguousarray(target[:, None] if target.ndim == 1 else target)
        if target.ndim != 2 or not target.size or target.shape[1] % order:
            raise GraphError(
                f"The target has shape {target.shape}, but must be (time, positions then "
                "velocities). For positions alone, on a first-order plant, give order=1."
            )
        if bandwidth is None:
            bandwidth = min(BANDWIDTH, FASTEST / dt)
        bandwidth = _positive(bandwidth, "bandwidth").item()
        if bandwidth * dt > FASTEST * (1 + 1e-9):
            raise GraphError(
                f"A bandwidth of {bandwidth:g} is too high for dt={dt:g}: tracking degrades beyond "
                f"{FASTEST / dt:g}. Lower it, leave it out, or take shorter steps."
            )
        u_max = _positive(u_max, "u_max", target.shape[1] // order)
        found = _scales(target, u_max, dt, bandwidth, scales)
        return cls(target, dt, u_max, order, bandwidth, found, given.columns)

    @property
    def axes(self) -> int:
        """The number of axes, and of inputs."""
        return len(self.u_max)

    def steps(self, seconds: float) -> float:
        """Return a time in steps. It stretches as the bandwidth falls, so units do not matter."""
        return seconds * BANDWIDTH / (self.bandwidth * self.dt)

    def reading(self, g: Graph) -> Variable:
        """Declare the measured state."""
        return g.real("state", self.names or self.target.shape[1], over="time")

    def terms(self, g: Graph, state: Sequence[Variable], centred: bool) -> Terms:
        """Declare the inputs, given the variables that make up the state, end to end.

        `centred` measures positions from the target's mean.
        """
        n, size, scales = self.axes, self.target.shape[1], self.scales
        target, ahead = (g.input(name, size, over="time") for name in ("target", "ahead"))
        u, dither = (g.input(name, n, over="time") for name in ("u", "dither"))
        unit = 1 / np.concatenate(scales[: self.order])
        origin = np.where(centred & (np.arange(size) < n), self.target.mean(0), 0.0)
        spans = linalg.spans({x: x.size for x in state}).items()
        top, last = slice(size - n, size), state[-1]
        wanted = ahead[top] - target[top]
        for x, at in spans:
            wanted = wanted + self._gains[:, at] @ (target[at] - x)
        return Terms(
            u,
            dither,
            before=[unit[at] * (x.prev - origin[at]) for x, at in spans],
            now=[unit[at] * (x - origin[at]) for x, at in spans],
            last_input=u.prev / scales.input,
            change=(last[-n:] - last.prev[-n:]) / scales.increment,
            wanted=wanted / scales.increment,
        )

    def at(self, t: int) -> np.ndarray:
        """Return the target at a step. Its last row is held."""
        return self.target[min(t, len(self.target) - 1)]

    @property
    def _gains(self) -> np.ndarray:
        """The feedback that damps the error of position critically, with poles at the bandwidth."""
        step = self.bandwidth * self.dt
        gains = [[step * self.bandwidth, 2 * step]] if self.order == 2 else [[step]]
        return np.kron(gains, np.eye(self.axes))


def _positive(value: Any, name: str, size: int = 1) -> np.ndarray:
    array = numbers(value, name).array.reshape(-1) if _finite(value) else np.zeros(1)
    if len(array) not in (1, size) or not (array > 0).all():
        each = f", or one for each of the {size} axes" * (size > 1)
        raise GraphError(f"{name} must be a positive, finite number{each}, not {value!r}.")
    return np.broadcast_to(array, size).copy()


def _finite(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind in "fiu" and bool(np.isfinite(array).all())


def _scales(
    target: np.ndarray, u_max: np.ndarray, dt: float, bandwidth: float, given: Any
) -> Scales:
    n = len(u_max)
    order = target.shape[1] // n
    names = [name for name in Scales._fields if order == 2 or name != "velocity"]
    if given is not None and not isinstance(given, Mapping):
        flat = np.ndim(given) == 0 or (len(given) == order * n and not any(map(np.ndim, given)))
        parts = np.split(_positive(given, "scales", order * n), order) if flat else given
        if len(parts) > len(names):
            raise GraphError(f"scales are the state's components, or {', '.join(names)} in turn.")
        given = dict(zip(names, parts, strict=False))
    for name in given or ():
        if name not in names:
            raise UnknownNameError("scale", name, names)
    found = {name: _positive(x, f"The {name} scale", n) for name, x in (given or {}).items()}

    def rms(rows: np.ndarray, yardstick: Any) -> np.ndarray:
        size = np.sqrt((rows**2).sum(0) / max(len(rows), 1))
        return np.where(size > STILL * yardstick, size, 0.0)

    positions, top = target[:, :n], target[:, -n:]
    position = found.get("position", rms(positions - positions.mean(0), abs(positions).max(0)))
    velocity = found.get("velocity", rms(top, 0.0) if order == 2 else position * bandwidth / 4)
    increment = found.get("increment", rms(np.diff(top, axis=0), abs(top).max(0)))
    if found.keys() & {"position", "velocity"} and position.all():
        # As for a sine of that size and speed.
        guess = dt * velocity * (velocity / position if order == 2 else 1.0)
        increment = np.where(increment > 0, increment, guess)
    scales = Scales(position, velocity, increment, found.get("input", u_max / LIMIT_IN_SCALES))
    if lacking := [name for name in names if not getattr(scales, name).all()]:
        example = {"position": 0.1, "velocity": 0.5} if order == 2 else {"position": 0.1}
        raise GraphError(
            f"The target does not vary enough to give the {lacking[0]} scale of axis "
            f"{getattr(scales, lacking[0]).argmin()}. Give typical sizes, as in scales={example}."
        )
    return scales
