"""The MOSAIC controller: a stream on its graph, fed with the target and the readings."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph.errors import DataError, UnknownNameError
from factorgraph.graph import Graph
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis, labelled, stamp
from factorgraph.models.mosaic.systems import NAMED, Beam, Paper
from factorgraph.models.mosaic.tracking import LIMIT_IN_SCALES, Tracking
from factorgraph.options import generator
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.streaming.opening import stream

if TYPE_CHECKING:
    import xarray as xr

#: An input's scale is too large if that much of it moves the state by this many of the target's
#: increments. It is then lowered so as to move it by `USUAL_GAIN`.
MOST_GAIN, USUAL_GAIN = 30.0, 3.0


class Mosaic:
    """Follow a target with a plant whose dynamics jump, learning a module for each regime.

    Nothing is known of the plant but that it has an input for each axis. The readings may be noisy,
    wild or missing.

    Parameters
    ----------
    target
        (time, positions then velocities); at first order, (time, positions). Its last row is held.
    dt
        The time between calls of `act`.
    u_max
        The largest input either way: a scalar, or one for each axis.
    seed
        For the noise that explores.
    order
        2 if the input drives the acceleration, and 1 if it drives the velocity.
    bandwidth
        How fast an error is corrected, in radians per unit of time: at most ``0.8 / dt``. By
        default 20, or that limit if it is lower.
    scales
        Typical sizes, by default the target's own. A target that is still, or moves steadily, needs
        them. Give one for each component of the state, or a dict with any of ``position``,
        ``velocity``, ``increment`` (one step's change of the last of those) and ``input``. The
        last is ``u_max / 10`` by default, and is lowered if the first steps show it far too large.
    system
        ``"beam"``; the paper's ``"bayes"`` or ``"map"``; or your own `Beam` or `Paper`.

    Attributes
    ----------
    stream
        The running `Stream`. Its `beliefs` hold everything that has been learned.

    Examples
    --------
    >>> from factorgraph.models.plants.switching import SwitchingPlant
    >>> plant = SwitchingPlant(seed=0)
    >>> mosaic = Mosaic(plant.target, dt=0.01, u_max=200.0, seed=0)
    >>> for _ in range(300):
    ...     plant.step(mosaic.act(plant.measure()))
    >>> int(mosaic.responsibility.values.argmax())
    1
    """

    def __init__(
        self,
        target: Any,
        dt: float,
        u_max: Any,
        seed: Any = None,
        *,
        order: int = 2,
        bandwidth: float | None = None,
        scales: Any = None,
        system: str | Beam | Paper = "beam",
    ) -> None:
        if not isinstance(system, Beam | Paper):
            if str(system).lower() not in NAMED:
                raise UnknownNameError("system", system, NAMED)
            system = NAMED[system.lower()]
        self.task = task = Tracking.of(target, dt, u_max, order, bandwidth, scales)
        self.system, self._rng = system, generator(seed)
        self.stream = self._opened(task)
        self._dither = self._rng.standard_normal(task.axes)
        #: The data so far, while the input's scale is still in question; then None.
        self._early: list[dict[str, np.ndarray]] | None = None
        if np.array_equal(task.scales.input, task.u_max / LIMIT_IN_SCALES):
            self._early = []
        self._warm_up()

    @property
    def graph(self) -> Graph:
        """The graph that the stream runs. Its variable ``module`` holds the responsibilities."""
        return self.stream.graph

    @property
    def schedule(self) -> Any:
        """The schedule that the stream runs."""
        return self.stream.opening.schedule

    @property
    def bandwidth(self) -> float:
        """How fast an error is corrected."""
        return self.task.bandwidth

    @property
    def responsibility(self) -> "xr.DataArray":
        """The weights behind the last input, (module,).

        They are the belief about ``module``; in the paper's system, the mean of ``weights``.
        """
        beliefs = self.stream.beliefs or self._idle
        return self._stamp(np.asarray(beliefs[self.system.responsibility]))

    def act(self, measurement: Any, applied: Any = None) -> np.ndarray:
        """Learn from the last step, and return the next input, (axes,).

        Parameters
        ----------
        measurement
            The state: positions, then velocities. NaN or None is missing, so for positions alone
            give NaN as the velocities. The paper's system, which has no sensor model, holds its
            last input through a reading with any gap.
        applied
            The input that really acted since the last call, where it differs from the one returned.
        """
        live, data = self.stream, self.data(measurement)
        last = before = live.beliefs
        if applied is not None and last is not None:
            before = live.observe({"u": self._applied(applied)})
        try:
            if not self._filters and np.isnan(data["state"]).any():
                data |= self._held(data["state"])
            u = live.update(data).value("u")
        except BaseException:
            live.rewind(last)
            raise
        self._dither = self._rng.standard_normal(len(u))
        if self._early is not None and before is not None:
            self._early.append({name: before.value(name) for name in (*data, "u")})
            self._check_scale([*self._early, data | {"u": u}])
        return u

    def data(self, measurement: Any) -> dict[str, np.ndarray]:
        """Return what `act` would give the stream next: the reading, the target and the dither."""
        task, t = self.task, self.stream.time + 1
        return {
            "state": self._checked("state", measurement, "The measurement"),
            "target": task.at(t),
            "ahead": task.at(t + 1),
            "dither": self._dither,
        }

    def to_saved(self) -> dict[str, Any]:
        """Return all that the future depends on."""
        kept = {"task": self.task, "system": self.system, "stream": self.stream}
        kept |= {"rng": self._rng, "dither": self._dither}
        return kept | {"early": self._early}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        """Return a controller that goes on as the saved one would."""
        self = cls.__new__(cls)
        self.task, self.system, self._dither = saved["task"], saved["system"], saved["dither"]
        self.stream, self._rng = copy.copy(saved["stream"]), copy.deepcopy(saved["rng"])
        self._early = copy.copy(saved.get("early"))
        self._warm_up()
        return self

    def __reduce__(self) -> Any:
        return self.from_saved, (self.to_saved(),)

    def __repr__(self) -> str:
        return f"Mosaic after {self.stream.time + 1} steps, as {self.system}"

    def _opened(self, task: Tracking) -> Any:
        graph = self.system.graph(task, self._rng)
        return stream(graph, schedule=self.system.schedule(task), compiled=True)

    def _held(self, reading: np.ndarray) -> dict[str, np.ndarray]:
        """Return the data that skip a step. Part of a reading would stall the loop to compile."""
        last = self.stream.beliefs
        u = np.zeros(self.task.axes) if last is None else last.value("u")
        return {"u": u, "state": np.where(np.isinf(reading), reading, np.nan)}

    def _check_scale(self, rows: list[dict[str, np.ndarray]]) -> None:
        """Lower the scale of any input that has proved far too strong, and learn `rows` again."""
        task, weights = self.task, np.asarray(self.stream.beliefs["predictor"])
        readings_a_weight = len(rows) / weights.shape[-1]
        in_charge = weights[self.responsibility.values.argmax()]
        gains = np.linalg.norm(in_charge[:, -task.axes :], axis=0)
        if readings_a_weight > 2 and (gains > MOST_GAIN).any():
            excess = np.where(gains > MOST_GAIN, gains / USUAL_GAIN, 1.0)
            task = replace(task, scales=task.scales._replace(input=task.scales.input / excess))
            live = self._opened(task)
            for row in rows:
                live.update(row)
            self.task, self.stream, self._early = task, live, None
            self._warm_up()
        elif readings_a_weight > 8:
            self._early = None

    def _warm_up(self) -> None:
        """Compile by a dry run, so that no call of `act` has to, and label the responsibilities."""
        self._filters = "position" in self.stream.opening.template.variables
        spare = type(self.stream)(self.stream.opening)
        self._idle = spare.update(self.data(self.task.target[0]))
        axis = Axis("module", range(self.system.modules))
        first = np.asarray(self._idle[self.system.responsibility])
        self._stamp = stamp(labelled(first, (), Axes(), [axis], "responsibility"))

    def _applied(self, value: Any) -> np.ndarray:
        applied = self._checked("u", value, "The applied input")
        if np.isnan(applied).any():
            raise DataError(f"The applied input {applied.tolist()} has gaps. Give it in full.")
        return applied

    def _checked(self, name: str, value: Any, what: str) -> np.ndarray:
        template = self.stream.opening.template
        size = template.variables[name].size
        if type(value) is np.ndarray and value.shape == (size,) and value.dtype == float:
            return value
        if value is None:
            return np.full(size, np.nan)
        try:
            found = readings.read(template, {name: value})[name]
        except DataError as error:
            raise DataError(f"{what} must be {size} numbers. {error}") from None
        if found.dims:
            raise DataError(f"{what} must be {size} numbers, not a batch along {found.dims[0]!r}.")
        return found.array
