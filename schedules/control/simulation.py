"""A controller in closed loop with a graph or a function."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem, missing, read_series
from factorgraph.errors import DataError, GraphError, ImproperError, ScheduleError
from factorgraph.factor import components_of
from factorgraph.graph import Graph
from factorgraph.labels import Axis, dataset, labelled, unused
from factorgraph.layout.sliced.grounding import Grounding, Instance, Shape, Slot
from factorgraph.messages.barrier import NO_BOUND
from factorgraph.options import generator, require_count
from factorgraph.schedules.control.controller import Controller
from factorgraph.schedules.planning.formulation import evaluation
from factorgraph.schedules.planning.formulation.problem import Task, TemplateWithCosts
from factorgraph.schedules.recurrence import readings
from factorgraph.variables import GAP, TIME, Variable

if TYPE_CHECKING:
    import xarray as xr


def simulate(
    controller: Controller,
    plant: Graph | Callable[[Any, Any], Any],
    steps: int,
    start: Any = None,
    *,
    sensor: Callable[[Any], Any] | None = None,
    data: Any = None,
    parameters: Mapping[str, Any] | None = None,
    seed: Any = None,
) -> "xr.Dataset":
    """Run a copy of a controller against a plant, and return what happened at each step.

    Parameters
    ----------
    controller
        A `Controller`. It is left as it was.
    plant
        A graph, whose variables are matched to the controller's by name; or a function
        ``plant(state, input)`` that returns the next state.
    start
        The first state. For a graph, a dict by name, or the value of the controller's one state.
        What it leaves out is drawn from the graph's prior.
    sensor
        ``sensor(x)`` returns the measurement, and may add noise, gaps or faults. It is given a
        function's state, or a dict of a graph's readings. By default they are measured as they are.
    data, parameters
        For a graph: values that it is made to take, such as a timetable of faults, and other values
        for its parameters. Data hold their last entry, and their gaps are drawn.
    seed
        For a graph's noise: anything that `numpy.random.default_rng` takes.

    Returns
    -------
    xarray.Dataset
        Over time: the plant's variables, the inputs, and the ``cost`` of each step under a graph's
        own costs. The controller's beliefs are ``x_mean``, ``x_std`` and ``s_probs``. Limits are in
        the attributes ``lower`` and ``upper`` of what they bound.
    """
    if not isinstance(controller, Controller):
        raise DataError(f"simulate runs a fg.Controller, not {type(controller).__name__}.")
    require_count(steps, "steps", error=DataError)
    memory.require(1000 * int(steps), f"A simulation of {steps:,} steps", "Take fewer.")
    pilot, task = copy.copy(controller), controller._task
    world: GraphPlant | FunctionPlant
    if isinstance(plant, Graph):
        world = GraphPlant(plant, pilot, steps, start, data, parameters, generator(seed))
    elif not callable(plant):
        raise DataError(f"The plant is a graph or a function (state, input), not {plant!r}.")
    elif start is None or data is not None or parameters is not None:
        raise DataError("A plant function needs start=, and takes no data= or parameters=.")
    else:
        world = FunctionPlant(plant, pilot, start)
    rows = defaultdict[str, list[Any]](list)
    like: dict[str, tuple[tuple[str, ...], list[Axis]]] = {}
    for _ in range(steps):
        action = pilot.act(world.read(sensor or (lambda x: x)))
        world.apply(action if isinstance(action, dict) else {task.stage.decided[0]: action})
        for name, row, *form in _believed(pilot, world.unseen):
            rows[name].append(row)
            like[name] = tuple(form)
    found = world.history()
    axes = task.axes.replaced(TIME, steps, range(steps))
    for name, each in rows.items():
        if len(each) == steps:
            found[unused(name, found)] = labelled(np.array(each), *_on(axes, *like[name]))
    for name, lower, upper in _bounds(task):
        if (array := found.get(name, found.get(f"{name}_mean"))) is not None:
            array.attrs["lower"] = np.maximum(array.attrs.get("lower", -np.inf), lower)
            array.attrs["upper"] = np.minimum(array.attrs.get("upper", np.inf), upper)
    for name in task.stage.decided:
        found[name].attrs["role"] = "input"
    return _together(found, {*found, *pilot.graph.variables})


class GraphPlant:
    """Draws a graph's variables one step at a time, parents first."""

    def __init__(
        self,
        graph: Graph,
        pilot: Controller,
        steps: int,
        start: Any,
        data: Any,
        parameters: Mapping[str, Any] | None,
        rng: np.random.Generator,
    ) -> None:
        own, self.task, self.steps, self.rng = graph.template, pilot._task, steps, rng
        if own.random:
            raise GraphError(
                f"A plant has true values, and {own.random[0]!r} is random. Simulate against a "
                "graph with numbers in its place, or against a function."
            )
        self.template = template = TemplateWithCosts.of(graph)
        self.measured = [name for name in pilot._measured if name in template.variables]
        for name in (*self.task.stage.decided, *(self.measured or pilot._measured)):
            _require_alike(template.variable(name), self.task.template.variables[name])
        self.problem = self._problem(read_series(template, data), parameters)
        self.grounding = Grounding(self.problem, Shape.over_time(self.problem), steps)
        self._definers = defaultdict[Slot, list[Instance]](list)
        for each in self.grounding.instances:
            if each.factor.planning_only:
                continue
            if each.factor.defines is None:
                raise ScheduleError(f"{each} is no variable's distribution, so it cannot be drawn.")
            self._definers[each.options[each.factor.defines][0].slot.current].append(each)
        self.unseen = [name for name in pilot.graph.variables if name not in self.measured]
        self._slots = [x for v in template.variables.values() for x in self.grounding.slots(v)]
        self._values: dict[tuple[Slot, int], Any] = {}
        self._noise: dict[Slot, Any] = {}
        self._fixed = self._codes(_named_start(self.task, start))
        self._leading = {x.name for x in self.task.stage.inputs + self.task.stage.choices if x.lag}
        self._inputs = {
            slot: np.zeros(slot.size) if self.grounding.is_real(slot) else 0
            for slot in self._slots
            if slot.name in self.task.stage.decided
        }
        self._time = 0
        refs = (ref for factor in own.factors for ref in factor.refs)
        #: Whether an input moves anything within the step at which it is decided.
        self._feedthrough = any(
            not ref.delay and ref.variable.name in {*self.task.stage.decided} - self._leading
            for ref in refs
        )

    def read(self, sensor: Callable[[Any], Any]) -> Any:
        """Draw the next step with the inputs as they stand, and return its measurement."""
        self._noise = {}
        self._draw(self._inputs)
        return sensor({name: self._at(name, self._time) for name in self.measured})

    def apply(self, action: Mapping[str, Any]) -> None:
        """Finish the step with new inputs, under the same noise."""
        new = self._codes(action)
        for slot in self._slots if self._feedthrough else ():
            self._values.pop((slot, self._time), None)
        self._draw({x: (self._inputs if x.name in self._leading else new)[x] for x in new})
        self._inputs, self._time = new, self._time + 1

    def history(self) -> "dict[str, xr.DataArray]":
        """Return every variable, and the cost of each step."""
        axes, found = self.problem.axes.replaced(TIME, self.steps, range(self.steps)), {}
        for name, variable in self.template.variables.items():
            rows = np.array([self._at(name, t) for t in range(self.steps)])
            own = [] if variable.kind == "discrete" else [Axis(name, variable.labels)]
            found[name] = labelled(rows, *_on(axes, self.grounding.spelled(variable), own))
        found.pop(GAP, None)
        costs, total = [x for x in self.grounding.instances if x.factor.has.value], []
        for t in range(self.steps if costs else 0):
            ports = [(x.factor, self._ports(x, t)) for x in costs if t in x.steps]
            total.append(sum(float(factor.rules.value(**at)) for factor, at in ports))
        if costs:
            found[unused("cost", found)] = labelled(np.array(total, float), [TIME], axes)
        return found

    def _problem(self, given: dict[str, Any], parameters: Any) -> Problem:
        template, task = self.template, self.task
        if planned := [name for name in given if name in task.stage.decided]:
            raise DataError(f"The controller decides {planned[0]!r}, so it takes no data.")
        sizes = {dim: n for dim, n in task.plates.items() if dim in template.dims}
        known = {k: x for k, x in task.given.items() if k in template.variables} | given
        if not (template.timed_arrays or any(TIME in each.dims for each in known.values())):
            sizes[TIME] = self.steps
        problem = Problem.read(template, known, sizes, parameters, task.axes.orders(sizes))
        if problem.batch:
            raise DataError(f"A simulation is one run, not a batch over {list(problem.batch)}.")
        return problem

    def _codes(self, given: Mapping[str, Any]) -> dict[Slot, Any]:
        rows = readings.aligned(self.problem, readings.read(self.template, given))
        found = {x: rows[x.name][x.member] for x in self._slots if x.name in rows}
        return {slot: row for slot, row in found.items() if not missing(np.asarray(row)).any()}

    def _draw(self, inputs: Mapping[Slot, Any]) -> None:
        t = self._time
        self._values |= {(slot, t): x for slot, x in inputs.items()}
        self._values |= {(slot, 0): x for slot, x in self._fixed.items() if not t}
        for slot in self._slots:
            self._value(slot, t)

    def _value(self, slot: Slot, t: int) -> Any:
        """Return a slot as step t names it, drawing it if that has not been done."""
        when = slot.pin if slot.pin is not None else 0 if slot.lag is None else t - slot.lag
        key = slot.current, when
        if key not in self._values:
            self._values[key] = None
            self._values[key] = self._new(*key)
        if self._values[key] is None:
            raise ScheduleError(f"{slot} defines itself within a step. Let one factor read .prev.")
        return self._values[key]

    def _new(self, slot: Slot, t: int) -> Any:
        real, given = self.grounding.is_real(slot), np.nan
        if slot.name in self.problem.values:
            given = evaluation.datum(self.problem, self.grounding, slot, t)
            if not missing(np.asarray(given)).any():
                return given
        found = [each for each in self._definers[slot] if t in each.steps]
        if len(found) > 1:
            raise ScheduleError(f"{found[0]} and {found[1]} both define {slot} at step {t}.")
        if found:
            factor = found[0].factor
            if slot not in self._noise:
                self._noise[slot] = self.rng.standard_normal(slot.size if real else ())
            parents = self._ports(found[0], t, factor.child)
            value = evaluation.drawn(factor, self._noise[slot], parents)
            return np.where(np.isnan(given), value, given) if real else value
        if t and self._definers[slot]:  # its factor looks further back, so it stays as it began
            return self._value(slot, t - 1)
        if self._definers[slot] and all(
            ref.variable.name != slot.name or ref is each.defines
            for each in self.template.factors
            for ref in each.refs
        ):
            return np.full(slot.size, np.nan) if real else -1  # a sensor with no reading yet
        raise DataError(
            f"The plant does not say what {slot} is at step {t}. Give it a factor of its own, or "
            f"a value in {'data=' if t else 'start= or data='}."
        )

    def _ports(self, each: Instance, t: int, without: str | None = None) -> dict[str, Any]:
        return evaluation.ports_at(self.problem, each, t, lambda x: self._value(x, t), 0, without)

    def _at(self, name: str, t: int) -> Any:
        """Return a variable at a step as a user writes it: components, or the names of states."""
        variable = self.template.variables[name]
        rows = np.array([self._value(slot, t) for slot in self.grounding.slots(variable)])
        plates = [self.grounding.sizes[dim] for dim in self.grounding.spelled(variable)]
        rows = rows.reshape((*plates, *rows.shape[1:]))
        if variable.kind == "discrete" and (variable.named or (rows < 0).any()):
            return np.fromiter([*variable.labels, None], object)[rows]
        return rows


class FunctionPlant:
    """Steps a user's function, and keeps its states, measurements and inputs."""

    def __init__(self, function: Callable[[Any, Any], Any], pilot: Controller, start: Any) -> None:
        self.function, self.task, self.sensors = function, pilot._task, pilot._measured
        self.state = np.array(start, float) if isinstance(start, list | tuple) else start
        self.unseen = [name for name in pilot.graph.variables if name not in self.sensors]
        self._rows: list[dict[str, Any]] = []
        states = _states(self.task)
        variable = self.task.template.variables[states[0]] if len(states) == 1 else None
        fits = variable and np.size(start) == (1 if variable.kind == "discrete" else variable.size)
        self._name = states[0] if fits else unused("state", self.task.template.variables)

    def read(self, sensor: Callable[[Any], Any]) -> Any:
        """Return the measurement of the present state."""
        state, reading = copy.deepcopy(self.state), sensor(copy.deepcopy(self.state))
        row = dict(reading) if isinstance(reading, Mapping) else {self.sensors[0]: reading}
        row |= state if isinstance(state, Mapping) else {self._name: state}
        self._rows.append({str(name): copy.deepcopy(x) for name, x in row.items()})
        return reading

    def apply(self, action: Mapping[str, Any]) -> None:
        """Move to the next state."""
        self._rows[-1] |= copy.deepcopy(action)
        given = action if len(action) > 1 else next(iter(action.values()))
        self.state = self.function(copy.deepcopy(self.state), given)
        if self.state is None:
            raise DataError("The plant function must return the next state, and returned None.")

    def history(self) -> "dict[str, xr.DataArray]":
        """Return the states, measurements and inputs."""
        import xarray as xr

        found, steps = {}, len(self._rows)
        for name in dict.fromkeys(name for row in self._rows for name in row):
            variable = self.task.template.variables.get(name)
            real = variable is None or variable.kind != "discrete"
            rows: list[Any] = [row.get(name) for row in self._rows]
            rows = [np.nan if real and x is None else x for x in rows]
            array, own = np.array(np.broadcast_arrays(*rows)), {}
            if variable is not None and real and array.size == steps * variable.size:
                array, own = array.reshape(steps, -1), {name: list(variable.labels)}
            dims = list(own) or [f"{name}_{i}" for i in range(array.ndim - 1)]
            found[name] = xr.DataArray(array, {TIME: range(steps), **own}, [TIME, *dims])
        return found


def _bounds(task: Task) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the limits, and each fixed constraint on a variable or on some of its components."""
    for slot, part in task.stage.input_parts.items() if task.limits else ():
        yield slot.name, task.limits.lower[part], task.limits.upper[part]  # type: ignore[union-attr]
    for factor in (each.instance.factor for each in task.stage.constraints):
        if "quantity" not in factor.ports or len(factor.refs) > 1 or factor.dims != (TIME,):
            continue
        picked = components_of(factor.ports["quantity"])
        sides = factor.ports["lower"], factor.ports["upper"]
        if picked is None or any(x.values.dims for x in sides):
            continue
        source, chosen = picked
        found = np.outer([-np.inf, np.inf], np.ones(source.variable.size))
        found[0, chosen], found[1, chosen] = map(task.number, sides)
        lower, upper = np.where(abs(found) < NO_BOUND, found, np.copysign(np.inf, found))
        yield source.variable.name, lower, upper


def _states(task: Task) -> list[str]:
    """Return the variables of a task's state: the real ones, if there are any."""
    slots = [x for x in task.stage.reals if x.name not in task.stage.decided] or task.stage.modes
    return list(dict.fromkeys(slot.name for slot in slots if slot.name not in task.stage.decided))


def _named_start(task: Task, start: Any) -> Mapping[str, Any]:
    if start is None or isinstance(start, Mapping):
        return start or {}
    if len(names := _states(task)) != 1:
        raise DataError(f"The state is {names}, so give start= as a dict by name.")
    return {names[0]: start}


def _require_alike(theirs: Variable, ours: Variable) -> None:
    same = not (theirs.named and ours.named) or list(theirs.labels) == list(ours.labels)
    if theirs.size != ours.size or not (same or ours.kind == "discrete"):
        raise GraphError(
            f"{ours.name!r} has {list(theirs.labels)} in the plant, but {list(ours.labels)} for "
            "the controller. Declare it alike in both."
        )


def _believed(pilot: Controller, names: list[str]) -> Iterator[tuple[Any, ...]]:
    """Yield each part of the controller's beliefs: its name, values, plates and own axes."""
    for name in names:
        variable = pilot.graph.variables[name]
        if variable.kind == "input" or name in (*pilot._task.stage.decided, *pilot._task.values):
            continue
        belief, own = pilot.beliefs[name], [Axis(name, variable.labels)]
        if variable.kind == "random":
            mean = belief.mean
            yield f"{name}_mean", mean.values, (), [Axis(x, mean[x].values) for x in mean.dims]
        elif variable.kind == "discrete":
            yield f"{name}_probs", belief.values, belief.dims, own
        else:
            values = np.full(belief.std.shape, np.nan)
            with contextlib.suppress(ImproperError):
                values = belief.values
            yield f"{name}_mean", values, belief.dims, own
            yield f"{name}_std", belief.std.values, belief.dims, own


def _on(axes: Any, plates: Any, own: list[Axis]) -> tuple[Any, ...]:
    return [TIME, *plates], axes, own


def _together(found: "dict[str, xr.DataArray]", names: set[str]) -> "xr.Dataset":
    """Return a Dataset, in which no axis can have the name of a variable: x runs along x_."""
    axes: dict[str, list[Any]] = {}
    for name, array in found.items():
        for dim in map(str, array.dims[1:]):
            new, labels = unused(dim, names), array[dim].values.tolist()
            while axes.setdefault(new, labels) != labels:
                new = unused(new + "_", names)
            array = array.rename({dim: new}) if new != dim else array
        found[name] = array
    return dataset(found)
