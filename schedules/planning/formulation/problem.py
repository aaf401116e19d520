"""A planning problem: a graph with its costs, what is to be decided, and within what limits."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data.clocks import no_times
from factorgraph.data.problem import Problem, missing, read_series
from factorgraph.errors import DataError, FileError, GraphError, ScheduleError
from factorgraph.expressions import Affine, Coefficient, Operation
from factorgraph.factor import Factor
from factorgraph.graph import Graph, require_graph
from factorgraph.indexes.axes import untimed
from factorgraph.indexes.matching import Labelled, MismatchError
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.options import require_count
from factorgraph.schedules.planning.bellman.rules import Limits
from factorgraph.schedules.planning.formulation.initial_state import StartBelief
from factorgraph.schedules.planning.formulation.stage import Stage, StageFactor
from factorgraph.template import Template
from factorgraph.variables import GAP, TIME, Ref, Variable


class TemplateWithCosts(Template):
    """A template in which costs count as factors, so that their arrays are checked and read."""

    @classmethod
    def of(cls, graph: Graph) -> "TemplateWithCosts":
        """Return the one that a graph's template keeps."""
        own = graph.template
        return own.bound("costed", lambda: cls(*own.parts))

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor, with ``x - x.prev ~ N(m, Q)`` written as the distribution of x."""
        return tuple(map(_solved, self.all_factors))


@dataclass(frozen=True)
class Task(Problem):
    """Checked, private copies of everything that a plan was given; see `factorgraph.plan`.

    `guess` holds real inputs (horizon, m) and joint choices (horizon,). `measured` names the
    sensors, where those are not the graph's leaves. `whole` is the start as a belief about all that
    they depend on, or gives that for their stage. An `endless` task has one step, which recurs.
    The numbers of a `learned` one come from a controller's beliefs about random parameters.
    """

    stage: Stage
    horizon: int
    now: int
    discount: float
    limits: Limits | None
    start: StartBelief | None = None
    guess: tuple[np.ndarray, np.ndarray] | None = None
    seed: Any = 0
    measured: tuple[str, ...] | None = None
    whole: Any = None
    endless: bool = False
    learned: bool = False

    @classmethod
    def pose(
        cls,
        graph: Graph,
        decided: Any,
        horizon: float,
        data: Any,
        sizes: Mapping[str, int] | None,
        parameters: Mapping[str, Any] | None,
        now: int | None,
        discount: float,
        limits: Any = None,
        compiled: bool | None = None,
        measured: Any = None,
    ) -> "Task":
        """Check a call's arguments against a graph."""
        require_graph(graph)
        if endless := isinstance(horizon, float) and horizon == np.inf:
            horizon, now = 1, 0
        require_count(horizon, "horizon")
        horizon = int(horizon)
        require_count(now or 0, "now", 0)
        memory.require(64 * horizon, f"A horizon of {horizon:,}", "Plan less far ahead.")
        if not isinstance(discount, int | float | np.floating) or not 0 < discount <= 1:
            raise ScheduleError(f"The discount must be above 0 and at most 1, not {discount!r}.")
        template = TemplateWithCosts.of(graph)
        names, given = decided_names(template, decided), read_series(template, data)
        timed = template.timed_arrays or any(TIME in each.dims for each in given.values())
        length = {} if timed else {TIME: max(horizon, template.reach.get(TIME, (1,))[0])}
        problem = Problem.read(
            template, given, {**length, **(sizes or {})}, parameters, compiled=compiled
        )
        _check_data(problem, names, horizon if now is None else None)
        plates = tuple(problem.plates.items())
        stage = template.bound((names, problem.form, plates), lambda: Stage(problem, names))
        if endless:
            _require_steady(problem, stage)
        return cls(
            **{name: getattr(problem, name) for name in Problem.__dataclass_fields__},
            stage=stage,
            horizon=horizon,
            now=int(now or 0),
            discount=float(discount),
            limits=_limits(problem, stage, limits),
            measured=_sensors(template, measured),
            endless=endless,
        )

    def to_saved(self) -> dict[str, Any]:
        """Return what `from_saved` rebuilds the task from."""
        if self.learned:
            raise FileError("A plan on learned parameters is not saved. Save its controller.")
        horizon = np.inf if self.endless else self.horizon
        call = (self.graph, self.stage.decided, horizon, dict(self.given), self.sizes)
        names = "limits", "start", "guess", "seed", "compiled", "measured"
        rest = {name: getattr(self, name) for name in names}
        rest["whole"] = self.whole() if callable(self.whole) else self.whole
        return {"call": (*call, dict(self.parameters), self.now, self.discount), **rest}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Task":
        """Return the task that gave `saved`."""
        rest = {name: value for name, value in saved.items() if name != "call"}
        return replace(cls.pose(*saved["call"]), **rest)

    def __reduce__(self) -> Any:
        return Task.from_saved, (self.to_saved(),)

    @property
    def graph(self) -> Graph:
        """The graph as inference reads it."""
        own = self.template
        return Graph.of(own.bound("plain", lambda: Template(*own.parts)))

    @property
    def timeless(self) -> bool:
        """Whether a later `now` would change nothing."""
        given = (self.template.variables[name] for name in self.values)
        return self.endless or (self.stage.timeless and all(TIME not in x.over for x in given))

    @property
    def beyond_riccati(self) -> str | None:
        """Why one backward pass cannot solve the task exactly, if it cannot."""
        stage = self.stage
        if stage.nonlinear:
            return f"{stage.nonlinear[0].instance} is not linear or quadratic"
        if self.limits is not None:
            return "the inputs have limits"
        if stage.constraints:
            return f"there is {stage.constraints[0].instance} to keep"
        if stage.choices and stage.n:
            return f"the best {stage.choices[0].name} depends on the real {stage.reals[0]}"
        return None

    def repeats(self, other: "Task") -> bool:
        """Tell whether this task differs from another only in its start."""
        return self.numbers is other.numbers and self.values is other.values and self.timeless

    def clipped(self, inputs: np.ndarray) -> np.ndarray:
        """Return inputs (..., m) moved to within the limits."""
        return np.clip(inputs, *self.limits) if self.limits else inputs

    def with_parameters(self, parameters: Mapping[str, Any]) -> "Task":
        """Return the task with other values for some more parameters."""
        merged = {**self.parameters, **parameters}
        order = self.axes.orders(self.template.dims)
        problem = Problem.read(self.template, self.given, self.sizes, merged, order)
        return replace(self, numbers=problem.numbers, parameters=problem.parameters)

    def window(self, array: np.ndarray, axis: int, before: int = 0) -> np.ndarray:
        """Return an array's entries from `before` now to past the horizon, holding its ends."""
        return array.take(
            np.arange(self.now - before, self.now + self.horizon + 1), axis, mode="clip"
        )

    def multipliers(self, costs: Sequence[StageFactor], present: bool = False) -> np.ndarray:
        """Return each cost's weight in each stage, (horizon, costs); zero where it is absent.

        It is discounted to the start, or with `present` to its own stage.
        """
        if self.endless:
            return self.discount ** np.array([[float(each.ahead) for each in costs]])
        found = np.zeros((self.horizon, len(costs)))
        history = self.start is None or self.start.history
        for column, (instance, ahead) in zip(found.T, costs, strict=True):
            steps, refs = np.arange(ahead, self.horizon + ahead), instance.factor.refs
            if TIME in instance.factor.dims:
                applies = steps >= (0 if history else max(ref.delay for ref in refs))
            else:
                pins = [ref.step for ref in refs if ref.step is not None]
                places = [pin - self.now if pin >= 0 else self.horizon + pin for pin in pins]
                applies = steps == max(places, default=ahead)
            weights = self.discount ** (ahead if present else steps)
            column[:] = np.where(applies & (steps < self.horizon), weights, 0.0)
        return found

    def guessing(self, guess: Any) -> "Task":
        """Return the task with a first guess at each decided variable, padded with its last row."""
        if guess is None:
            return self
        stage = self.stage
        inputs, choices = [np.zeros((self.horizon, 0))], np.zeros(self.horizon, int)
        given = read_series(self.template, by_name(stage, guess, "guess"))
        for slot in (*stage.inputs, *stage.choices):
            rows: Any = np.zeros((1, slot.size)) if slot in stage.inputs else np.zeros(1, int)
            if slot.name in given:
                each = given[slot.name]
                plates = untimed(each.dims)
                rows = np.moveaxis(each.array, each.dims.index(TIME), len(plates))
                rows = self.axes.ordered(rows, plates, each.coords, f"the guess for {slot.name!r}")
                rows = np.moveaxis(rows, len(plates), 0)[:, *slot.member]
            if not len(rows) or missing(rows).any():
                raise DataError(f"The guess for {slot.name!r} is empty or has gaps. Fill them.")
            rows = rows.take(np.arange(self.horizon), 0, mode="clip")
            if slot in stage.inputs:
                inputs.append(rows)
            else:
                choices = choices * slot.size + rows
        return replace(self, guess=(np.hstack(inputs), choices))


def by_name(stage: Stage, given: Any, what: str) -> dict[str, Any]:
    """Return a value for each of some decided variables, given a mapping or the only one's."""
    if not isinstance(given, Mapping):
        if len(stage.decided) > 1:
            raise DataError(f"With several inputs, give {what} by name: {list(stage.decided)}.")
        return {stage.decided[0]: given}
    found = {stage.grounding.template.variable(key).name: value for key, value in given.items()}
    if others := [name for name in found if name not in stage.decided]:
        raise DataError(f"{others[0]!r} is not planned, so it takes no {what}.")
    return found


def _solved(factor: Factor) -> Factor:
    out, mean = factor.ports.get(factor.child or ""), factor.ports.get(factor.mean_port or "")
    if not (isinstance(out, Affine) and isinstance(mean, Affine)):
        return factor
    first, *rest = out.terms
    child = first.source
    if first.operations or not rest or not isinstance(child, Variable) or child.kind != "real":
        return factor
    minus, clone = Operation("*", Coefficient(-1.0).resolved(())), copy.copy(factor)
    moved = tuple(term._replace(operations=(*term.operations, minus)) for term in rest)
    clone.ports = {
        **factor.ports,
        factor.child or "": Affine((first,)),
        factor.mean_port or "": Affine(mean.terms + moved),
    }
    return clone


def decided_names(template: Template, decided: Any) -> tuple[str, ...]:
    """Return the names of the variables to decide, given one or a list of them."""
    keys: Sequence[Any] = decided if isinstance(decided, list | tuple) else [decided]
    if not keys or not all(isinstance(key, str | Ref) for key in keys):
        raise GraphError(f"A plan decides a variable or a list of them, not {decided!r}.")
    variables = dict.fromkeys(template.variable(key) for key in keys)
    if still := [variable for variable in variables if TIME not in variable.over]:
        raise GraphError(f"A plan decides {still[0]} at each step. Declare it with over='time'.")
    return tuple(variable.name for variable in variables)


def _sensors(template: Template, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    keys = given if isinstance(given, list | tuple) else [given]
    if not keys or not all(isinstance(key, str | Ref) for key in keys):
        raise DataError(f"measured= is a variable or a list of them, not {given!r}.")
    return tuple(template.variable(key).name for key in keys)


def _require_steady(problem: Problem, stage: Stage) -> None:
    """Raise unless every step of a plan is like every other."""
    variables = problem.template.variables
    moving = [str(each.instance) for each in stage.costs if TIME not in each.instance.factor.dims]
    for name, values in problem.values.items():
        if TIME in (over := variables[name].over) and np.diff(values, axis=over.index(TIME)).any():
            moving.append(f"the data for {name!r}")
    for factor, which in problem.template.labelled:
        if (
            TIME in (dims := which.values.dims)
            and np.ptp(problem.number(which), dims.index(TIME)).any()
        ):
            moving.append(f"{which} in {factor}")
    if moving:
        raise ScheduleError(
            f"Over an infinite horizon every step must be alike, which is not so of {moving[0]}. "
            "Leave that out, or give a finite horizon."
        )


def _check_data(problem: Problem, decided: Sequence[str], length: int | None) -> None:
    if problem.batch:
        raise DataError(f"A plan takes one problem, not a batch over {list(problem.batch)}.")
    if problem.template.clocked and GAP not in problem.values:
        raise no_times()
    for name in problem.values:
        if name in decided or not problem.complete(name):
            raise DataError(
                f"The data of a plan are what is known in advance, without gaps, and {name!r} is "
                "not. Pass what was measured through start=, and a first try through guess=."
            )
    if length is not None and problem.sizes[TIME] != length:
        raise DataError(
            f"The graph or the data span {problem.sizes[TIME]} steps of 'time', but the horizon is "
            f"{length}. Make them agree, or pass now= to say at which step the plan begins."
        )


def _limits(problem: Problem, stage: Stage, given: Any) -> Limits | None:
    if given is None:
        return None
    named = by_name(stage, given, "limits") if isinstance(given, Mapping) else None
    if not stage.inputs or any(slot.name in (named or ()) for slot in stage.choices):
        raise DataError("Limits are for real inputs. To rule a choice out, give it a high Cost.")
    bounds = [
        _bounds(problem, given if named is None else named.get(x.name), x) for x in stage.inputs
    ]
    lower, upper = np.hstack(bounds)
    return Limits(lower, upper) if np.isfinite([lower, upper]).any() else None


def _bounds(problem: Problem, given: Any, slot: Slot) -> np.ndarray:
    def read(bound: Any, absent: float) -> np.ndarray:
        found = Labelled.of(absent if bound is None else bound)
        found = found.arranged([problem.template.along(slot.name)])
        return np.broadcast_to(np.array(found.array, float), slot.size)

    try:
        if isinstance(given, tuple):
            lower, upper = given
            found = np.array([read(lower, -np.inf), read(upper, np.inf)])
        else:
            found = np.outer([-1, 1], read(given, np.inf))
        if ((found[0] <= found[1]) & (found[0] < np.inf) & (found[1] > -np.inf)).all():
            return found
    except MismatchError as error:
        raise DataError(f"The limits of {slot.name!r} {error}") from None
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"The limits of {slot.name!r} must be a largest size, or a tuple (lower, upper) in order, "
        f"each a number or {slot.size} of them; not {given!r}."
    )
