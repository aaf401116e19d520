"""Moving-horizon estimation: each update finds the mode of a window, starting from the last one."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem, read_series
from factorgraph.data.series import Series
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send, Shift
from factorgraph.engine.tree import Spec
from factorgraph.errors import DataError, GraphError, ScheduleError
from factorgraph.families import observation
from factorgraph.layout.flat import Flat
from factorgraph.layout.sliced.messages import Joint
from factorgraph.messages.discrete import Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import pointwise
from factorgraph.schedules.gauss_newton import start
from factorgraph.schedules.gauss_newton.binding import (
    LaplacePosterior,
    ModeSearch,
    in_numpy,
    with_outputs,
)
from factorgraph.schedules.gauss_newton.search import CONVERGED
from factorgraph.schedules.gauss_newton.window import ArrivalRows, Horizon
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.recurrence.base import Recurrence
from factorgraph.schedules.recurrence.program import FOREVER, Phase, StepProgram
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.variables import TIME, Ref, Variable

#: Roughly what one variable at one step of the window takes, in the plan and its rows.
SITE_BYTES = 20_000


class WindowMode(NamedTuple):
    """The mode of the window after so many `steps`, and how its search ended.

    `values` has each real variable, with any axis of time first and a full window long. `arrival`
    is that of this window, and `upcoming` that of the next.
    """

    steps: np.ndarray
    values: dict[str, np.ndarray]
    arrival: ArrivalRows
    upcoming: ArrivalRows
    status: np.ndarray
    iterations: np.ndarray
    length: np.ndarray


class HorizonStep(StepProgram):
    """One send, which runs the search on the window."""

    def __init__(self, recurrence: "MovingHorizon", problem: Problem) -> None:
        self.schedule, self.windows = recurrence.schedule, Horizon(problem, recurrence.lag)
        variables, length = problem.template.variables, self.windows.length
        sites = sum(math.prod(self._shape(v).values()) for v in variables.values())
        memory.require(SITE_BYTES * sites, f"A window of {length:,} steps", "Use a shorter lag.")
        data, recent = {}, {}
        for name in problem.observed:
            v = variables[name]
            like = Spec((), int) if v.kind == "discrete" else Spec((v.size,))
            edge = Edge(f"data {name}", like, (*problem.batch, *v.over), view=observation(v))
            along: dict[str, Any] = {
                dim: [Shift(k + 1 - length) for k in range(length)] if dim == TIME else range(n)
                for dim, n in self._shape(v).items()
            }
            places = (dict(zip(along, x, strict=True)) for x in itertools.product(*along.values()))
            data[edge], recent[name] = name, [edge.at(place) for place in places]
        reals = (v for v in variables.values() if v.kind == "real")
        values = {v.name: np.zeros((*self._shape(v).values(), v.size)) for v in reals}
        count, arrival = np.zeros((), int), ArrivalRows.flat(self.windows.size)
        like = tree.spec_of(WindowMode(count, values, arrival, arrival, count, count, np.zeros(())))
        self.mode, self.executor = Edge("window", like), Edge("executor", Spec((), int))
        rule = functools.partial(in_numpy, self._solve)
        inputs = [self.mode, recent, self.executor]
        phase = Phase(range(FOREVER), [Send("find the mode", rule, inputs, self.mode)])
        exact = all(factor.linear for factor in problem.template.factors)
        options: dict[str, Any] = {"depth": length + 2, "exact": exact, "needs_inputs": False}
        super().__init__(
            problem, [phase], data, lambda _: {self.executor: np.zeros((), int)}, {}, **options
        )

    def posterior(
        self, mode: WindowMode, recent: Mapping[str, np.ndarray], compiled: bool | None
    ) -> LaplacePosterior:
        """Return the beliefs about a window, given its mode and its data with time first."""
        problem = self._window(int(mode.steps) - 1, recent, mode.arrival, compiled)
        search = ModeSearch.of(problem, {}, self.schedule.iterations, self.schedule.tol)
        point = self._point(problem, mode.values, 0)
        readings = Evidence.of(search.plan.layout, problem).readings
        point = np.where(np.isnan(readings) & ~search.plan.pattern.known_cells, point, readings)
        return search.posterior(problem, point, mode.status, mode.iterations, mode.length)

    def _shape(self, variable: Variable) -> dict[str, int]:
        sizes = self.windows.problem.sizes | {TIME: self.windows.length}
        return {dim: sizes[dim] for dim in sorted(variable.over, key=lambda dim: dim != TIME)}

    def _window(
        self, t: int, recent: Mapping[str, np.ndarray], arrival: ArrivalRows, compiled: bool | None
    ) -> Problem:
        variables, count = self.windows.problem.template.variables, len(self.windows.steps(t))
        values = {name: _latest(variables[name], x, count) for name, x in recent.items()}
        return with_outputs(replace(self.windows.window(t, values, arrival), compiled=compiled))

    def _point(self, problem: Problem, values: Mapping[str, np.ndarray], later: int) -> np.ndarray:
        """Lay out the values of a window, for one that ends so many steps later."""
        layout = Flat.of(problem).sites
        point = np.full((1, layout.cells), np.nan)
        for name, array in values.items():
            variable = problem.template.variables[name]
            if TIME in variable.over:
                array = np.concatenate([array, np.full((later, *array.shape[1:]), np.nan)])
            point[0, layout.cells_of(name)] = _latest(variable, array, layout.sizes[TIME]).ravel()
        return point

    def _solve(self, old: WindowMode, recent: Mapping[str, list[Any]], executor: int) -> WindowMode:
        horizon, t, how = self.windows, int(old.steps), self.schedule
        variables = horizon.problem.template.variables
        arrays = {
            name: np.reshape(each, (*self._shape(variables[name]).values(), *np.shape(each[0])))
            for name, each in recent.items()
        }
        problem = self._window(t, arrays, old.upcoming, (None, False, True)[executor])
        layout = Flat.of(problem).sites
        guess = start.guessed(layout, problem, self._guess(problem, t))
        if t:
            guess = np.where(np.isnan(held := self._point(problem, old.values, 1)), guess, held)
        search = ModeSearch.of(problem, guess, how.iterations, how.tol)
        if unknown := search.plan.hidden:
            raise ScheduleError(
                f"{layout.variable(unknown[0]).name!r} is discrete and has no data at time {t}. A "
                "moving horizon moves only real variables: give it, or leave the schedule out."
            )
        found = search.found(problem)
        search.warn(problem, found)
        values, upcoming = {}, old.upcoming
        for name, before in old.values.items():
            variable, values[name] = variables[name], np.full(before.shape, np.nan)
            own = found.point[0, layout.cells_of(name)].reshape(*layout.shape(variable), -1)
            _latest(variable, values[name], layout.sizes[TIME])[...] = own
        if t + 1 >= horizon.length:
            evidence = Evidence.of(layout, problem)._replace(point=found.point)
            upcoming = horizon.next_arrival(search.plan, evidence, old.upcoming)
        ending = found.status[0], found.iterations[0], found.length[0]
        return WindowMode(old.steps + 1, values, old.upcoming, upcoming, *ending)

    def _guess(self, problem: Problem, t: int) -> dict[str, Any]:
        """Return the guess for the newest step: its row of a series, or at first a single value."""
        found, template = dict[str, Any](), self.windows.problem.template
        for name, value in (self.schedule.guess or {}).items():
            variable, row = template.variable(name), None
            if TIME not in variable.over or np.shape(value) in ((), (variable.size,)):
                found |= {} if t else {name: value}
                continue
            with contextlib.suppress(DataError):
                row = readings.read(template, {name: value})[name]
                if t:
                    continue
            if row is None:
                series = read_series(template, {name: value})[name]
                axis, coords = series.dims.index(TIME), dict(series.coords)
                if t >= series.array.shape[axis]:
                    continue
                coords.pop(TIME, None)
                row = Series(
                    series.array.take(t, axis), tuple(d for d in series.dims if d != TIME), coords
                )
            array = np.full((problem.sizes[TIME], *row.array.shape), np.nan)
            array[-1], axis = (
                row.array,
                len(row.dims) + 1 - len(variable.over) + variable.over.index(TIME),
            )
            found[name] = Series(
                np.moveaxis(array, 0, axis), (*row.dims[:axis], TIME, *row.dims[axis:]), row.coords
            )
        return found


def _latest(variable: Variable, array: np.ndarray, count: int) -> np.ndarray:
    """Return a view of the last steps of an array that has time first, in the variable's order."""
    if TIME not in variable.over:
        return array
    return np.moveaxis(array[len(array) - count :], 0, variable.over.index(TIME))


class HorizonSnapshot(Snapshot[HorizonStep]):
    """Laplace's approximation at the mode of a window, which is worked out on first access."""

    @property
    def converged(self) -> bool:  # type: ignore[override]
        """Whether the newest update's search met its tolerance."""
        return bool((self._modes(self.buffer).status == CONVERGED).all())

    @property
    def iterations(self) -> int:  # type: ignore[override]
        """The number of points that the newest update tried."""
        return int(self._modes(self.buffer).iterations.max())

    def joint_at(self, refs: Sequence[Ref], t: int) -> tuple[tuple[str, ...], Joint]:
        """Return a belief about one step of the window."""
        for ref in refs:
            if (
                ref.step is not None
                or t - ref.delay < self.stepper.program.windows.steps(self.newest).start
            ):
                raise GraphError(
                    f"At time {t} the window holds no {ref}. Use a longer lag, or fg.infer."
                )
        parts, batch = [], self.problem.batch_shape
        for posterior in self._posteriors:
            belief: Any = posterior[refs[0]] if len(refs) == 1 else posterior.joint(*refs)
            if TIME in belief.dims:
                belief = pointwise(belief, {TIME: belief.axes.sizes[TIME] - 1 - self.newest + t})
            parts.append(belief._arrays())

        def stacked(name: str) -> Any:
            like = next((each[name] for each in parts if name in each), None)
            if like is None:
                return None
            shape = (
                *(belief.axes.sizes[dim] for dim in belief.dims),
                *like.shape[len(belief.dims) :],
            )
            return np.reshape(
                [np.broadcast_to(x.get(name, 0.0), shape) for x in parts], batch + shape
            )

        probs, *moments = map(stacked, ("_probs", "_mean", "_cov", "_free"))
        weights = None if probs is None else Weights((), probs)
        joint = Joint(weights, None if moments[0] is None else Moments(*moments))
        return (*self.problem.batch, *belief.dims), joint

    def _modes(self, buffer: np.ndarray) -> Any:
        return self.stepper.read(buffer, self.stepper.program.mode, self.newest)

    @functools.cached_property
    def _posteriors(self) -> list[LaplacePosterior]:
        return self._found(self.buffer)

    def _found(self, buffer: np.ndarray) -> list[LaplacePosterior]:
        """Return the beliefs about the window in a buffer, for each member of the batch."""
        stepper, modes, found = self.stepper, self._modes(buffer), []
        data = stepper.data(buffer, int(modes.steps.max()) - 1)
        for member in np.ndindex(self.problem.batch_shape):
            recent = {name: x[(slice(None), *member)] for name, x in data.rows.items()}
            recent |= {name: x[(*member, ...)] for (name, _), x in data.fixed.items()}
            mode = tree.apply(lambda x, at=member: x[(*at, ...)], modes)
            found.append(stepper.program.posterior(mode, recent, stepper.compiled))
        return found

    def _total(self, buffer: np.ndarray) -> np.ndarray:
        modes = self._modes(buffer)
        if not modes.steps.any():
            return np.zeros(self.problem.batch_shape)
        found = self._posteriors if buffer is self.buffer else self._found(buffer)
        window = np.reshape([each.log_evidence for each in found], self.problem.batch_shape)
        return window + modes.arrival.log_scale


@dataclass(frozen=True)
class MovingHorizon(Recurrence[HorizonStep]):
    """The search of a `GaussNewton` schedule, over the steps of the lag.

    A step that leaves the window is integrated out, with its factors linearised where it then was.
    """

    schedule: Any

    snapshot = HorizonSnapshot
    rereads = True

    def program(self, problem: Problem, t: int) -> HorizonStep:
        """Return the step."""
        if self.varying:
            raise ScheduleError(
                f"A moving horizon takes no value for {min(self.varying)!r} at a single step. "
                "Declare it with g.input, or give it an axis of time."
            )
        return HorizonStep(self, problem)

    def draw(self, stepper: Stepper[HorizonStep], t: int) -> None:
        """Leave the choice of executor to the search, which compiles its own parts."""
        stepper.patience = -1
        stepper.workspace[stepper.program.executor][...] = (None, False, True).index(
            stepper.compiled
        )
