"""Receding-horizon control: a stream's beliefs, planned from afresh at every step."""

import contextlib
import copy
import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from factorgraph.data.problem import missing
from factorgraph.data.series import Series
from factorgraph.errors import (
    DataError,
    FactorGraphError,
    ImproperError,
    ScheduleError,
    inner_iterations,
)
from factorgraph.graph import Graph, require_graph
from factorgraph.indexes.axes import untimed
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.options import generator
from factorgraph.schedules import routing
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.planning import policy
from factorgraph.schedules.planning.base import Planner, Replanner
from factorgraph.schedules.planning.bellman.rules import Decision
from factorgraph.schedules.planning.formulation import initial_state
from factorgraph.schedules.planning.formulation.problem import Task, by_name
from factorgraph.schedules.planning.formulation.sensors import Sensors, leaves
from factorgraph.schedules.planning.formulation.stage import Stage
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.streaming.driver import RecurrentStream
from factorgraph.schedules.streaming.opening import stream
from factorgraph.variables import GAP, TIME, Ref, Variable

#: For each component of the state, how many steps its readings may take to pin a flat prior down.
PATIENCE = 4
#: Ends the name of an input as it stood while a reading was taken.
HELD = " held"


class _State(NamedTuple):
    """A stage's slots: those that the filter knows of, and the inputs that were applied."""

    stage: Stage
    hidden: list[Slot]
    remembered: list[Slot]

    @classmethod
    def of(cls, stage: Stage) -> "_State":
        slots = (*stage.modes, *stage.reals)
        remembered = [slot for slot in slots if slot.name in stage.decided]
        return cls(stage, [slot for slot in slots if slot not in remembered], remembered)


class Controller:
    """Filters measurements, plans from the belief, and returns the first input of the plan.

    Inputs were zero before the first step, and stay so until a flat prior is pinned down. A reading
    that an input feeds through to at its own step is taken before that input changes. Random
    parameters are learned as it runs, and it is cautious while it knows little of them.

    Parameters
    ----------
    graph, inputs, horizon, schedule, limits, discount, sizes, parameters, seed
        As for `plan`. The horizon moves on with each step, and so does ``.last`` in a cost. The
        default `Iterated` takes up to 40 passes a step and never warns. One of your own raises a
        `ConvergenceWarning` the first time that it falls short.
    measured
        The variable that `act` is given, unless it is given a dict. By default the one that no
        other depends on, or failing that the only one. A list names all that a dict may hold.
    filtering
        The schedule of the stream, such as ``schedules.Filter("imm")``.
    data
        Whatever is known in advance, by step from the first `act`. It holds its last entry.
    compiled
        False never compiles. Otherwise the first `act` compiles all that later ones can need, and
        True makes it an error if that cannot be done.

    Attributes
    ----------
    beliefs
        The stream's beliefs after the last measurement; None before the first.
    time
        The number of measurements so far.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Any,
        horizon: float,
        *,
        measured: Any = None,
        schedule: Planner[Any] | None = None,
        filtering: Schedule | None = None,
        limits: Any = None,
        data: Any = None,
        discount: float = 1.0,
        sizes: Mapping[str, int] | None = None,
        parameters: Mapping[str, Any] | None = None,
        seed: Any = 0,
        compiled: bool | None = None,
    ) -> None:
        graph = Graph.of(require_graph(graph).template)  # whose functions stay as they are now
        self._believed = None
        if graph.template.random:
            from factorgraph.schedules.planning.hidden_state.adaptive import BelievedGraph

            self._believed = BelievedGraph(graph.template, inputs, sizes)
        known = self._believed.graph if self._believed else graph
        task = Task.pose(
            known, inputs, horizon, data, sizes, parameters, 0, discount, limits, compiled, measured
        )
        self._task, stage, self.graph = task, task.stage, graph
        self.schedule = routing.for_plan(task, schedule, repeated=True)
        self._order = task.axes.orders(task.axes.coords)
        _require_one_order(task, self._order)
        binding = self.schedule.bind(task)
        self._replan, self._runner, self._ready = binding.replanner(), binding.runner, False
        self._doubting = any(each.instance.factor.probability for each in stage.constraints)
        self._measured = list(task.measured or _measurable(graph, stage.decided))
        plates = task.plates
        self._options = {
            "inputs": list(stage.decided),
            "horizon": horizon,
            "measured": measured and self._measured,
            "schedule": schedule,
            "filtering": filtering,
            "limits": copy.deepcopy(limits),
            "data": copy.deepcopy(data),
            "discount": discount,
            "sizes": plates,
            "parameters": task.parameters,
            "compiled": compiled,
        }
        self._prompt = [slot.name for slot in (*stage.inputs, *stage.choices) if not slot.lag]
        sensed, self._held = _with_held_inputs(graph, self._prompt)
        self._live = stream(
            sensed, 0, filtering, sizes=plates, parameters=parameters, compiled=compiled
        )
        #: The parameters that the filter reads, with their coefficients.
        self._filtered = {
            each.name: which
            for which in readings.coefficients(sensed.template)
            for each in which.parameters
        }
        self._rng = generator(seed)
        self._state, self._wider = _State.of(stage), _State.of(Sensors.of(task).stage)
        rest = {name: _rest(task.template.variables[name], plates) for name in stage.decided}
        #: What was applied after each of the latest measurements, newest first.
        self._history = [rest] * (1 + max([0, *(slot.lag or 0 for slot in self._wider.remembered)]))
        self._guess: Any = None
        self._last: Task | None = None
        self.beliefs: Any = None
        self.time = 0

    def act(
        self, measurement: Any, applied: Any = None, parameters: Mapping[str, Any] | None = None
    ) -> Any:
        """Take in a measurement and return the input to apply, in the form of `Policy.action`.

        A call that raises changes nothing.

        Parameters
        ----------
        measurement
            The value of the `measured` variable, or a dict by name. NaN or None is missing. A new
            value for something in `data` is taken to last over this step's horizon. For an `SDE`
            without ``dt``, the dict may give the measurement's ``"time"``.
        applied
            The input that really acted since the last call, where it differs from the one
            returned. The first call ignores it.
        parameters
            Other values for named `Parameter` objects, such as a goal, for this step alone.
        """
        history, live, before = self._history, self._live, self._live.beliefs
        if applied is not None and self.time:
            history = [history[0] | self._checked(applied), *history[1:]]
        last, (task, data) = history[0], self._given(measurement, parameters)
        random = self._rng.bit_generator.state
        try:
            if self.time and self._prompt:
                live.observe({name: last[name] for name in self._prompt})
            # An input that is yet to be decided keeps its last value until the next call.
            data |= last | {name + HELD: last[name] for name in self._held}
            beliefs = self._update(data, parameters)
            if not self._ready:
                self._prepare(beliefs, data, history)
            start = self._start(beliefs, history, self.time)
            whole = functools.partial(self._start, beliefs, history, self.time, True)
            task = task.replaced(
                now=self.time, start=start, whole=whole, guess=self._guess, seed=self._rng
            )
            if self._believed and start:
                task, decision, guess = self._adapted(task, beliefs)
            else:
                decision, guess = self._replan(task) if start else (_idle(task), None)
        except BaseException:
            live.rewind(before)
            self._rng.bit_generator.state = random
            raise
        found = policy.values(task.stage, decision)
        self._history = [found, *history[:-1]]
        self.beliefs, self._last, self._guess = beliefs, start and task, guess
        self.time += 1
        return policy.sole({k: x.copy() if type(x) is np.ndarray else x for k, x in found.items()})

    @property
    def policy(self) -> Any:
        """The whole plan from the last step's belief and guess, worked out again."""
        task = self._last and replace(self._last, seed=copy.deepcopy(self._rng))
        with inner_iterations():  # `act` has warned if need be
            return task and self.schedule.bind(task).solve(task, task.compiled)

    def to_saved(self) -> dict[str, Any]:
        """Return everything that the future depends on."""
        state = {"stream": self._live, "history": self._history, "guess": self._guess}
        return {"graph": self.graph, **self._options, "seed": self._rng, "time": self.time, **state}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return a controller that goes on exactly as the one that gave `saved`."""
        options = dict(saved)
        state = [options.pop(name) for name in ("stream", "history", "guess", "time")]
        found = cls(**options)
        found._live, found._history, found._guess, found.time = state
        found.beliefs = found._live.beliefs
        return found

    def __deepcopy__(self, memo: Any = None) -> Self:
        forked = {"stream": copy.copy(self._live), "seed": copy.deepcopy(self._rng)}
        return self.from_saved(self.to_saved() | forked)

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        return type(self).from_saved, (self.to_saved(),)

    def __repr__(self) -> str:
        task = self._task
        return (
            f"Controller of {', '.join(task.stage.decided)} at time {self.time}, planning "
            f"{np.inf if task.endless else task.horizon} steps by {self.schedule}"
        )

    def _adapted(self, task: Task, beliefs: Any) -> tuple[Task, Decision, Any]:
        """Plan on what is believed of the random parameters, and excite what is not yet known."""
        assert self._believed is not None
        task = self._believed.informed(task, beliefs)
        try:
            decision, guess = self._replan(task)
        except (DataError, ScheduleError):  # the first estimates may be of a hopeless plant
            decision, guess = _idle(task), None
        return task, self._believed.excited(task, beliefs, decision, self._rng), guess

    def _update(self, data: dict[str, Any], parameters: Any) -> Any:
        """Filter a step. The first one gives the stream the most general form that it can take."""
        live, variables = self._live, self._task.template.variables
        read = parameters and {k: x for k, x in parameters.items() if k in self._filtered}
        args = (data, read) if read else (data,)
        if not self.time:
            given = {*self._task.stage.decided, *self._task.values}
            names = dict.fromkeys(x for x in (*self._measured, *data) if x in variables)
            gaps = [x for x in names if x not in given and variables[x].kind != "input"]
            gaps = [x for x in gaps if TIME in variables[x].over]
            moving = [k for k, which in self._filtered.items() if TIME not in which.values.dims]
            for form in ((gaps, moving), (gaps, ()), ((), moving)):
                with contextlib.suppress(FactorGraphError):
                    live.expect(*form)
                    return live.update(*args)
            live.expect()
        return live.update(*args)

    def _prepare(self, beliefs: Any, data: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """Compile the plan, and rehearse the filter's next steps, so that no later act compiles."""
        self._ready, live = True, self._live
        if self._task.compiled is False or not isinstance(live, RecurrentStream):
            return
        self._runner.hurry()
        if isinstance(self._replan, Replanner):
            task = self._task
            self._replan.prepare(self._believed.informed(task, beliefs) if self._believed else task)
        live.hurry()
        variables = self._task.template.variables
        usual = {k: x for k, x in data.items() if k in variables and TIME in variables[k].over}
        lost = {k: x for k, x in usual.items() if k not in self._measured}
        lags = max([0, *(slot.lag or 0 for slot in self._state.hidden)])
        try:
            for row in [usual] * (lags + 1) + [lost]:
                with contextlib.suppress(FactorGraphError):  # a real step will report it
                    self._start(live.update(row), history, live.time)
        finally:
            live.rewind(beliefs)

    def _given(self, measurement: Any, parameters: Any) -> tuple[Task, dict[str, Any]]:
        """Return this step's task, short of its start, and its data for the stream."""
        task, variables = self._task, self._task.template.variables
        if isinstance(measurement, Mapping) and task.template.clocked and TIME in measurement:
            rest = {key: value for key, value in measurement.items() if key != TIME}
            task, data = self._given(rest, parameters)
            del data[GAP]  # the filter follows the stamps, and the plan keeps its own steps
            return task, data | {TIME: measurement[TIME]}
        if isinstance(measurement, Mapping):
            data = {task.template.variable(key).name: x for key, x in measurement.items()}
            if planned := [name for name in data if name in task.stage.decided]:
                raise DataError(f"{planned[0]!r} is not measured. Give what acted as applied=.")
        elif len(self._measured) == 1:
            data = {self._measured[0]: measurement}
        else:
            raise DataError(
                f"Any of {self._measured} may be what was measured. Give a dict by name, or tell "
                "the controller with measured=."
            )
        if self._order:  # the stream must list each plate's members as the plan does
            for name, each in readings.read(task.template, data).items():
                array = task.axes.ordered(each.array, each.dims, each.coords, repr(name))
                data[name] = Series(array, each.dims)
        if parameters:
            task = task.with_parameters(parameters)
        for name, values in self._task.values.items():
            over = variables[name].over
            if name in data:
                row = self._rows({name: data[name]})[name]
                row = np.expand_dims(row, over.index(TIME)) if TIME in over else row
                held = np.broadcast_to(row, values.shape)
                task = task.replaced(values={**task.values, name: held})
            elif TIME in over:
                row = values.take(self.time, over.index(TIME), mode="clip")
                plain = row.dtype == float
                data[name] = row if plain else Series(np.array(row), untimed(over))
            elif not self.time:
                data[name] = Series(values, over)
        return task, data

    def _start(
        self, beliefs: Any, history: list[dict[str, Any]], time: int, whole: bool = False
    ) -> initial_state.StartBelief | None:
        """Return the belief about the state; or the `whole` of what the sensors depend on."""
        stage, hidden, remembered = self._wider if whole else self._state
        try:
            partials = initial_state.from_posterior(beliefs, hidden, spread=whole or self._doubting)
        except ImproperError:
            if time < PATIENCE * stage.n:
                return None
            raise
        # At the first steps, what would lie before the start is taken to be as it first was.
        for slot in hidden:
            if (slot.lag or 0) > time:
                (first,) = initial_state.from_posterior(beliefs, [slot._replace(lag=time)])
                partials.append(first._replace(**{"reals" if first.reals else "modes": (slot,)}))
        for slot in remembered:
            age = (slot.lag or 0) - (slot.name in self._prompt)
            partials.append(initial_state.from_value(stage, slot, history[age][slot.name]))
        return initial_state.assemble(stage, partials)

    def _checked(self, applied: Any) -> dict[str, Any]:
        given = by_name(self._task.stage, applied, "applied=")
        variables = self._task.template.variables
        return {
            name: row if row.dtype == float else np.fromiter(variables[name].labels, object)[row]
            for name, row in self._rows(given).items()
        }

    def _rows(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return one step's values as checked arrays without gaps."""
        task = self._task
        rows = readings.aligned(task, readings.read(task.template, given))
        if gaps := [name for name in given if name not in rows or missing(rows[name]).any()]:
            raise DataError(f"The value given for {gaps[0]!r} has gaps. It must be known in full.")
        return rows


def _require_one_order(task: Task, plates: Collection[str]) -> None:
    """Raise if the graph's arrays, which are all that the stream has, order a plate otherwise."""
    for factor, which in task.template.labelled if plates else ():
        for dim, labels in which.values.coords.items():
            if dim in plates and not labels.equals(task.axes.coords[dim]):
                raise DataError(
                    f"{which} in {factor} lists {dim!r} in an order of its own. For a controller, "
                    "give the data and every array one order."
                )


def _measurable(graph: Graph, decided: tuple[str, ...]) -> list[str]:
    """Return the leaves over time, or failing any, every child."""
    children = (factor.defines.variable for factor in graph.template.factors if factor.defines)
    every = dict.fromkeys(x.name for x in children if TIME in x.over and x.name not in decided)
    return [name for name in leaves(graph.template) if name in every] or list(every)


def _with_held_inputs(graph: Graph, prompt: list[str]) -> tuple[Graph, list[str]]:
    """Return the graph with a stand-in for each real input that is read before it is decided."""
    sensed, refs = graph.copy(), graph.template.refs
    twins = {
        name: sensed.input(name + HELD, graph[name].size, graph[name].over)
        for name in prompt
        if graph[name].kind == "input" and not all(ref.delay for ref in refs[name])
    }

    def change(atom: Any) -> Any:
        if isinstance(atom, Ref) and atom.variable.name in twins and not atom.delay:
            return Ref(twins[atom.variable.name], 0, atom.step, atom.picks)
        return atom

    if twins:
        sensed.factors = [factor.substituted(change) for factor in graph.template.factors]
    return sensed, list(twins)


def _idle(task: Task) -> Decision:
    return Decision(task.clipped(np.zeros(task.stage.m)), 0, np.nan)


def _rest(variable: Variable, sizes: Mapping[str, int]) -> Any:
    """Return an input's value before the first step: zero, or its first state."""
    plates = [sizes[dim] for dim in untimed(variable.over)]
    if variable.kind != "discrete":
        return np.zeros((*plates, variable.size))
    return np.full(plates, variable.labels[0], object) if plates else variable.labels[0]
