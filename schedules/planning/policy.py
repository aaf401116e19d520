"""What a plan returns: a feedback law for each step, and the action to take now."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.errors import ScheduleError
from factorgraph.labels import dataset
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.discrete import align
from factorgraph.messages.quadratic import Quadratic
from factorgraph.results.beliefs import Axis, labelled
from factorgraph.schedules.planning.bellman.families import StageNaming, constraint_names
from factorgraph.schedules.planning.bellman.rules import Decision, Law, Situation
from factorgraph.schedules.planning.formulation import initial_state
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.stage import Stage
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.planning.closed_loop import CostEstimate

#: A start is near the origin if it lies within so many of its own standard deviations.
NEAR = 100.0


class Leg(NamedTuple):
    """One step of a path: the belief about the state, and what is decided in each mode."""

    state: Situation
    inputs: Any
    choice: Any


@dataclass(frozen=True, repr=False)
class Policy:
    """The result of `factorgraph.plan`. Row t is what to decide once step t is known.

    That is ``u[t] = gain[t] @ x[t] + offset[t]``. An input that moves the state within its own
    step is decided a step early, so for it row t gives ``u[t + 1]``.

    Attributes
    ----------
    exact
        Whether no controller with the graph's sensors does better.
    converged
        False if a search stopped before its tolerance was met.
    feasible
        Whether the plan keeps every constraint. If not, `violations` tells which gave way.
    """

    task: Task
    law: Law
    cost_to_go: Quadratic
    decision: Decision | None
    legs: Leg | None
    exact: bool
    converged: bool
    feasible: bool = True
    excess: Any = None
    #: A plan over beliefs knows its own cost, and this bound on the optimum.
    lower: float | None = None
    #: What finds the first action, if that is not the law alone.
    planner: Any = None
    #: For a plan without a start: the cost of its first decision, about the origin.
    first: Quadratic | None = None

    @property
    def violation(self) -> float:
        """The most by which any bound is broken at any step, in that bound's own units."""
        return np.float64(0.0 if self.excess is None else self.excess.max(initial=0.0))

    @functools.cached_property
    def violations(self) -> "xr.DataArray":
        """How far each entry of each constraint is broken, (time, constraint)."""
        constraints, columns = self.task.stage.constraints, list[np.ndarray]()
        for each in constraints:  # a row of `excess` has those that its decision can change
            for _ in range(each.instance.factor.size):  # type: ignore[attr-defined]
                columns.append(np.roll(self.excess[:, len(columns)], each.ahead))
        axis = Axis("constraint", constraint_names(self.task.stage, False))
        values = np.reshape(columns, (len(columns), self.task.horizon)).T
        return labelled(values, [TIME], self._axes, [axis], "violations")

    @functools.cached_property
    def gain(self) -> "xr.DataArray":
        """(time, modes, input, state). Several variables lie end to end along one axis."""
        labels = self._labels("inputs", "gain")
        return self._by_mode(self.law.gain, "gain", labels.inputs, labels.state)

    @functools.cached_property
    def offset(self) -> "xr.DataArray":
        """(time, modes, input)."""
        return self._by_mode(self.law.step, "offset", self._labels("inputs", "offset").inputs)

    @functools.cached_property
    def choice(self) -> "xr.DataArray | xr.Dataset":
        """The name of the best discrete action, (time, modes); a Dataset if there are several."""
        stage, found = self.task.stage, dict[Any, Any]()
        self._labels("choices", "choice")
        codes = np.unravel_index(self.law.choice, shape(stage.choices))
        for slot, code in zip(stage.choices, codes, strict=True):
            array = self._by_mode(code, str(slot.current))
            variable = self.task.template.variables[slot.name]
            names = np.fromiter(variable.labels, object) if variable.named else np.arange(slot.size)
            found[array.name] = array.copy(data=names[array.values])
        return next(iter(found.values())) if len(found) == 1 else dataset(found)

    @functools.cached_property
    def value(self) -> "xr.DataArray":
        """The cost to go where the real state is zero, (time, modes).

        Elsewhere it is ``value + gradient @ x + x @ hessian @ x / 2``.
        """
        return self._by_mode(self.cost_to_go.value, "value")

    @functools.cached_property
    def gradient(self) -> "xr.DataArray":
        """(time, modes, state); see `value`."""
        state = StageNaming(self.task.stage).state
        return self._by_mode(self.cost_to_go.gradient, "gradient", state)

    @functools.cached_property
    def hessian(self) -> "xr.DataArray":
        """Riccati's matrix, (time, modes, state, state_); see `value`."""
        state = StageNaming(self.task.stage).state
        return self._by_mode(self.cost_to_go.hessian, "hessian", state, state.twin)

    @property
    def action(self) -> Any:
        """What to apply now: an array, a state's name, or for several variables a dict of them."""
        return action(self.task.stage, self._started.decision)  # type: ignore[arg-type]

    @property
    def cost(self) -> float:
        """What the policy can expect to pay from its start, noise and estimation error included.

        Where there is no closed form, it is the mean of simulated runs; see `cost_stderr`.
        """
        return self._estimate.cost

    @property
    def cost_stderr(self) -> float:
        """The standard error of `cost`; zero where that has a closed form."""
        return self._estimate.stderr

    @property
    def average_cost(self) -> float:
        """Over an infinite horizon without a discount: what a step costs in the long run."""
        if not self.task.endless or self.task.discount < 1:
            raise ScheduleError("Only an infinite horizon without a discount has an average cost.")
        try:
            return self._estimate.rate
        except ScheduleError:  # in the long run, any start will do
            stage = self.task.stage
            zeros = {str(x): np.zeros(x.size) for x in stage.reals}
            even = {str(x): np.full(x.size, 1 / x.size) for x in stage.modes}
            task = replace(self.task, start=initial_state.read(stage, zeros | even, self.task))
            return replace(self, task=task, decision=None)._estimate.rate

    @property
    def nominal_cost(self) -> float:
        """The figure that the planner minimised, which may count on seeing the state exactly."""
        return float(self._started.decision.cost)  # type: ignore[union-attr]

    @property
    def bounds(self) -> tuple[float, float]:
        """A cost that no controller with the graph's sensors can beat, and `cost`."""
        if self.lower is not None or self.exact:
            return self.cost if self.lower is None else self.lower, self.cost
        return min(self.nominal_cost, self.cost) if self.legs is None else -np.inf, self.cost

    @functools.cached_property
    def path(self) -> Mapping[str, "xr.DataArray"]:
        """The mean of each real, and the probabilities of each discrete, under the plan."""
        if self.task.endless:
            raise ScheduleError("An infinite plan has no path. Use fg.simulate, or a horizon.")
        stage, legs = self.task.stage, self.legs or self._again(True).legs
        assert legs is not None
        labels, probs, found = StageNaming(stage), legs.state.probs, {}
        modes = tuple(range(1, probs.ndim))
        parts = {
            slot: probs.sum(tuple(axis for axis in modes if axis != own))
            for own, slot in zip(modes, stage.modes, strict=True)
        }
        reals = (stage.state_parts, legs.state.mean), (stage.input_parts, legs.inputs)
        for places, values in reals:
            mean = (probs[..., None] * values).sum(modes)
            parts |= {slot: mean[..., at] for slot, at in places.items()}
        codes = np.unravel_index(legs.choice, shape(stage.choices)) if stage.choices else ()
        for slot, code in zip(stage.choices, codes, strict=True):
            parts[slot] = (probs[..., None] * np.eye(slot.size)[code]).sum(modes)
        for slot, values in parts.items():
            if not (slot.lag or 0) > 0:
                axis = labels.axis(slot.current)
                found[axis.name] = labelled(values, [TIME], self._axes, [axis], axis.name)
        return found

    def __repr__(self) -> str:
        stage = self.task.stage
        quality = (
            "exact" if self.exact else self.approximation if self.converged else "not converged"
        )
        if not self.feasible:
            worst = self.violations.max(TIME).idxmax().item()
            quality = f"infeasible: {worst} gives way by {self.violation:.3g}"
        state = ", ".join(map(str, (*stage.modes, *stage.reals))) or "no state"
        return (
            f"Policy ({quality}) for {', '.join(stage.decided)} over "
            f"{np.inf if self.task.endless else self.task.horizon} steps, given {state}"
        )

    @property
    def approximation(self) -> str:
        """In what way the policy may fall short, if it is not `exact`."""
        if self.lower is not None:
            return "point-based"
        return "local" if self.legs else "dual" if self.planner else "certainty-equivalent"

    def _repr_html_(self) -> str:
        from factorgraph.plots import notebook

        return notebook.policy(self)

    @functools.cached_property
    def _started(self) -> "Policy":
        return self if self.decision is not None else self._again(False)

    @functools.cached_property
    def _estimate(self) -> "CostEstimate":
        from factorgraph.schedules.planning import closed_loop

        own = self._started
        assert own.decision is not None
        if own.lower is not None:
            return closed_loop.CostEstimate(own.nominal_cost)
        return closed_loop.estimate(own.task, own.decision, own.legs and own.law)

    def _again(self, along_path: bool) -> "Policy":
        """Return an exact plan's policy once more: from the prior, or with its path."""
        from factorgraph.schedules.planning import dynamic_programming
        from factorgraph.schedules.planning.formulation import prior, sensors
        from factorgraph.schedules.planning.ilqr import iterated

        how = self.planner or dynamic_programming.DynamicProgramming()
        how = iterated.Iterated(restarts=0) if along_path else how
        task = self.task if self.task.start else sensors.widened(prior.started(self.task), None)
        if self.first and not along_path and (task.endless or _near_origin(task)):
            return replace(self, task=task, decision=how.bind(task).decide(task, self.first))
        return how.bind(task).solve(task, task.compiled)

    @functools.cached_property
    def _axes(self) -> Any:
        task = self.task
        steps = range(task.now, task.now + task.horizon)
        known = task.axes.coords.get(TIME, ())[steps.start : steps.stop]
        return task.axes.replaced(TIME, task.horizon, known if len(known) == len(steps) else steps)

    def _labels(self, kind: str, wanted: str) -> StageNaming:
        if not getattr(self.task.stage, kind):
            other = ".choice" if kind == "inputs" else ".gain and .offset"
            raise ScheduleError(f"This plan has no .{wanted}. Read {other}.")
        return StageNaming(self.task.stage)

    def _by_mode(self, values: Any, name: str, *own: Any) -> "xr.DataArray":
        """Label rows by every mode that is known at a decision, even those that change nothing."""
        stage, labels = self.task.stage, StageNaming(self.task.stage)
        shown = stage.shown
        values = align(values, (TIME, *stage.modes), (TIME, *shown))
        values, dims = (values[0], []) if self.task.endless else (values, [TIME])
        return labelled(values, dims, self._axes, [*map(labels.axis, shown), *own], name)


def action(stage: Stage, decision: Decision) -> Any:
    """Return a decision as the user's variables."""
    return sole(values(stage, decision))


def sole(found: dict[str, Any]) -> Any:
    """Return the values by name, or the only one."""
    return found if len(found) > 1 else next(iter(found.values()))


def values(stage: Stage, decision: Decision) -> dict[str, Any]:
    """Return a decision by variable: components, or the names of states."""
    members: dict[str, list[Any]] = {name: [] for name in stage.decided}
    variables = stage.grounding.template.variables
    for slot, part in stage.input_parts.items():
        members[slot.name].append(decision.inputs[part].copy())
    if stage.choices:
        codes = np.unravel_index(decision.choice, shape(stage.choices))
        for slot, code in zip(stage.choices, codes, strict=True):
            members[slot.name].append(variables[slot.name].labels[int(code)])
    found = {}
    for name, parts in members.items():
        plates = [stage.grounding.sizes[dim] for dim in variables[name].over if dim != TIME]
        found[name] = np.reshape(parts, (*plates, *np.shape(parts[0]))) if plates else parts[0]
    return found


def _near_origin(task: Task) -> bool:
    """Tell whether a start loses few digits in costs that are expanded about the origin."""
    assert task.start is not None
    _, mean, cov = task.start.belief
    return bool((abs(mean) <= NEAR * np.sqrt(np.diagonal(cov, 0, -2, -1))).all())
