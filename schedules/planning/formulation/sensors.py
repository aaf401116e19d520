"""What a controller reads at each step, and the larger state that a belief must then cover."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Observed
from factorgraph.errors import DataError, GraphError, ScheduleError
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import shape
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.planning.formulation import initial_state, prior
from factorgraph.schedules.planning.formulation.initial_state import PartialBelief, StartBelief
from factorgraph.schedules.planning.formulation.problem import Task, TemplateWithCosts
from factorgraph.schedules.planning.formulation.stage import Stage
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable


class Sensed(Factor):
    """Marks a variable as read, so that a stage carries all that it depends on."""

    planning_only = quadratic = True


class Sensors:
    """A task's stage, widened to hold the next step's readings and all that they depend on.

    Attributes
    ----------
    stage
        The wider stage. Its decisions are the task's.
    readings
        The slots that are read after a decision.
    hidden
        The slots of the state that are not read.
    refusal
        Why the sensors cannot be put in a stage, if they cannot.
    originals
        The graph's own coefficient, for each copy that a stand-in for a sensor holds.
    """

    def __init__(self, task: Task) -> None:
        self.stage = plain = task.stage
        self.readings: list[Slot] = []
        self.originals: dict[Coefficient, Coefficient] = {}
        self.refusal: str | None = None
        unknown = {*plain.decided, *task.values}
        names = [x for x in task.measured or leaves(task.template) if x not in unknown]
        moving = (x.name for x in (*plain.modes, *plain.reals) if x.lag is not None)
        seen = set(names or moving) | unknown
        if names or any(x.lag is None for x in (*plain.modes, *plain.reals)):
            try:
                self._widen(task, names or sorted(seen - unknown))
            except (ScheduleError, GraphError) as error:
                self.refusal = str(error)
        stage = self.stage
        slots = [x for x in (*stage.modes, *stage.drawn) if x.size > 1]
        self._doubted = [x for x in slots if x.name not in seen]
        self.hidden = [x for x in stage.modes if x in self._doubted]
        self.hidden += [x for x in stage.reals if x.name not in seen]
        self.wider = (stage.modes, stage.reals) != (plain.modes, plain.reals)
        self._plain = plain
        #: The arrays that set how the state moves and what is read.
        arrays = (x for each in stage.dynamics for x in each.instance.factor.coefficients)
        self.coefficients = [self.originals.get(x, x) for x in arrays]
        #: Whether the state that costs depend on is known at every decision.
        self.complete = {*plain.modes, *plain.reals}.isdisjoint(self.hidden)
        self._gaussian = not (self.refusal or stage.nonlinear or (stage.choices and stage.n))

    @classmethod
    def of(cls, task: Task) -> "Sensors":
        """Return a task's sensors, which its template keeps."""
        return task.template.bound(("sensors", task.stage, task.measured), lambda: cls(task))

    @functools.cached_property
    def own_modes(self) -> tuple[np.ndarray, ...]:
        """The state of each of the task's own modes, in each joint mode of the wider stage."""
        modes, codes = self.stage.modes, np.indices(shape(self.stage.modes))
        return tuple(codes[modes.index(x)].ravel() for x in self._plain.modes)

    @functools.cached_property
    def own_reals(self) -> list[int]:
        """Where the task's own reals lie in the wider state."""
        places = range(self.stage.n)
        return [i for x in self._plain.reals for i in places[self.stage.state_parts[x]]]

    def timetables(self, task: Task) -> list[np.ndarray]:
        """Return the data for modes, which may pick among the `coefficients`."""
        return [x for x in task.values.values() if x.dtype != float]

    def settled(self, task: Task) -> bool:
        """Tell whether all that is hidden never changes, and is known for certain at the start."""
        plain = task.stage
        hidden = [x for x in self.hidden if x in (*plain.modes, *plain.reals)]
        if not hidden or task.start is None or any(x.lag is not None for x in hidden):
            return not hidden
        probs, _, cov = task.start.belief
        return bool(probs.max() == 1 and not (cov.any() and set(hidden) & set(plain.reals)))

    def optimal(self, task: Task) -> bool:
        """Tell whether the best law for a known state is also the best with these sensors.

        It is if the state is known, or if the only doubt is Gaussian (the separation theorem).
        """
        if self.complete or self.settled(task):
            return True
        certain = task.start is not None and task.start.belief.probs.max() == 1
        known = all(certain and x.lag is None and x in task.stage.modes for x in self._doubted)
        return bool(self._gaussian and known)

    def start(self, task: Task) -> StartBelief:
        """Return a task's start as a belief about the wider state."""
        assert task.start is not None
        if task.whole is not None:
            return task.whole() if callable(task.whole) else task.whole
        probs, mean, cov = task.start.belief
        known = PartialBelief(task.stage.modes, probs, task.stage.reals, mean, cov)
        return _completed(task, [known], self.stage) if self.wider else task.start

    def _widen(self, task: Task, names: list[str]) -> None:
        template, plain = task.template, task.stage
        variables, factors = dict(template.variables), list(template.all_factors)
        prompt = {x.name for x in (*plain.inputs, *plain.choices) if not x.lag}
        read = []
        for name in names:
            variable = variables[name]
            own = [x for x in template.factors if x.defines and x.defines.variable is variable]
            if any(x.variable.name in prompt and not x.delay for f in own for x in f.refs):
                # As in a controller, the reading is taken before the input changes.
                variable = Variable(f"{name} read", variable.kind, variable.size, variable.over)
                variables[variable.name] = variable
                change = functools.partial(self._held, name, variable, prompt)
                factors += [factor.substituted(change) for factor in own]
            read.append(variable)
        factors += [Sensed(of=variable).resolved() for variable in read]
        wider = TemplateWithCosts(variables, tuple(factors), *template.parts[2:])
        # An input that only a sensor reads needs no data for a plan, and counts as zero.
        idle = {k for k, v in variables.items() if v.kind == "input"} - set(plain.decided)
        observed = dict.fromkeys(idle, Observed((), "none")) | dict(task.observed)
        self.stage = Stage(replace(task, template=wider, observed=observed), plain.decided)
        slots = [x.older(-1) for variable in read for x in self.stage.grounding.slots(variable)]
        made = {each.child for each in self.stage.dynamics}
        self.readings = [slot for slot in slots if slot in made]

    def _held(self, name: str, twin: Variable, prompt: set[str], atom: Any) -> Any:
        if isinstance(atom, Coefficient):
            clone = copy.copy(atom)
            clone.selectors = tuple(self._held(name, twin, prompt, x) for x in atom.selectors)
            self.originals[clone] = atom
            return clone
        if atom.variable.name == name and not atom.delay:
            return Ref(twin, 0, atom.step, atom.picks) if atom is not atom.variable else twin
        late = atom.variable.name in prompt and not atom.delay
        return Ref(atom.variable, 1, atom.step, atom.picks) if late else atom


def leaves(template: Template) -> list[str]:
    """Return the children over time that nothing but a cost or a constraint depends on."""
    factors = [factor for factor in template.factors if not factor.planning_only]
    parents = {ref.variable.name for f in factors for ref in f.refs if ref is not f.defines}
    children = (f.defines.variable for f in factors if f.defines is not None)
    return list(dict.fromkeys(x.name for x in children if TIME in x.over and x.name not in parents))


def widened(task: Task, given: Any) -> Task:
    """Return a started task that keeps what `given` says of the wider state; None is the prior."""
    if not (sensors := Sensors.of(task)).wider:
        return task
    stage = sensors.stage
    if given is None:
        return replace(
            task, whole=lambda: _completed(task, prior.about(task, stage.essential), stage)
        )
    if isinstance(given, Mapping | Posterior):
        with contextlib.suppress(DataError):
            known = initial_state.described(stage, given, task)
            return replace(task, whole=functools.partial(_completed, task, known, stage))
    return task


def _completed(task: Task, known: list[PartialBelief], stage: Stage) -> StartBelief:
    """Return the product of some beliefs, and of the prior for each slot that they leave out."""
    covered = {slot for each in known for slot in (*each.modes, *each.reals)}
    rest = [x for x in stage.essential if x not in covered]
    decided = [x for x in rest if x.name in stage.decided]
    known = known + [
        PartialBelief(reals=(x,), mean=np.zeros(x.size))
        if stage.grounding.is_real(x)
        else PartialBelief((x,), np.eye(x.size)[0])
        for x in decided
    ]
    if rest := [x for x in rest if x not in decided]:
        known += prior.about(task, rest)
    return initial_state.assemble(stage, known)
