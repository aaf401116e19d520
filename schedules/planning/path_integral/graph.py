"""A stage as a graph of its own, whose posterior is the optimal path distribution.

Step 0 holds the start. Step t + 1 holds stage t: its decision, its moves and its costs. Each slot
of the state is a variable, so nothing reaches back further than one step. The names of helper
variables end in a space, to keep them apart from the user's.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.coefficients import Values
from factorgraph.data.problem import Observed, Problem
from factorgraph.errors import ScheduleError
from factorgraph.expressions import Affine, Coefficient, Parameter, affine
from factorgraph.factor import Factor
from factorgraph.indexes.axes import Axes
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.stage import Stage, StageFactor
from factorgraph.schedules.planning.path_integral import cost_factors
from factorgraph.schedules.planning.path_integral.cost_factors import Given, Same, Timed
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable

Loader = Callable[[Task], np.ndarray]


class Unrolled:
    """Builds the template, and the problem for each task and start.

    Attributes
    ----------
    decided
        For each decided slot, the variable whose posterior at step 1 gives the action.
    drawn
        The variables of the modes that a stage draws by luck, whatever is decided.
    end
        A variable with one state. Asking about its last step makes a filter see all the costs.
    """

    def __init__(self, stage: Stage, temperature: float, noise: float, passive: bool) -> None:
        if stage.grounding.sizes:
            raise ScheduleError("The path integral takes no plates. Use schedules.Iterated().")
        if stage.constraints:
            raise ScheduleError(
                f"The path integral cannot keep {stage.constraints[0].instance}. Use "
                "schedules.Iterated()."
            )
        self.stage, self.temperature = stage, temperature
        self.variables: dict[str, Variable] = {}
        self._numbers: dict[Coefficient, Loader] = {}
        self._data: dict[str, Loader] = {}
        self._starts: dict[Slot, Coefficient] = {}
        self._multipliers: list[Coefficient] = []
        self._state = (*stage.modes, *stage.reals)
        self.clock = self._declare("clock ", "input", 1).prev
        self._data["clock "] = lambda task: np.zeros((task.horizon + 1, 1))
        self.end = self._declare("end ", "discrete", 1)
        self._inputs = {self._ref(x).variable.name: at for x, at in stage.input_parts.items()}
        moves = [self._renamed(each) for each in stage.dynamics]
        factors: list[Factor] = [Timed(move, self.clock, noise=noise) for move in moves]
        priors = [each for each in stage.earliest if self._is_prior(each)]
        factors += [self._penalty(each) for each in stage.earliest if each not in priors]
        factors += [self._copy(x) for x in self._state if x.lag and x.older(-1) in self._state]
        self.decided = {slot: self._ref(slot).variable for slot in (*stage.inputs, *stage.choices)}
        swayed = {*stage.inputs, *stage.choices}
        for each in stage.dynamics:
            swayed |= {each.child} if swayed & set(each.slots) else set()
        self.drawn = [self._ref(slot).variable for slot in stage.drawn if slot not in swayed]
        if stage.inputs:
            factors += self._passive(moves) if passive else self._latent(priors)
        factors += [
            self._first(variable)
            for variable in list(self.variables.values())
            if variable.name not in self._data and variable is not self.end
        ]
        self.template = Template(self.variables, tuple(factors), {})

    def problem(self, task: Task) -> Problem:
        """Return the problem for a task, short of its start."""
        axes = Axes()
        axes.fix(TIME, task.horizon + 1, "the horizon")
        values = {name: load(task) for name, load in self._data.items()}
        numbers = {which: load(task) for which, load in self._numbers.items()}
        observed = dict.fromkeys(values, Observed((), "none"))
        return Problem(
            self.template, values, observed, axes, (), numbers, {}, {}, compiled=task.compiled
        )

    def start(self, modes: tuple[int, ...], state: np.ndarray) -> dict[Coefficient, np.ndarray]:
        """Return the numbers that fix step 0 at one state of the modes and one point."""
        parts = dict(zip(self.stage.modes, np.array(modes, float), strict=True))
        parts |= {slot: state[at] for slot, at in self.stage.state_parts.items()}
        return {self._starts[slot]: np.array(part) for slot, part in parts.items()}

    def first_stage_free(self, problem: Problem) -> Problem:
        """Return a problem cut to its first stage, with every cost switched off."""
        numbers = {k: x[:2] if k.values.dims else x for k, x in problem.numbers.items()}
        numbers |= {multiplier: np.zeros(2) for multiplier in self._multipliers}
        values = {name: array[:2] for name, array in problem.values.items()}
        return replace(problem, values=values, numbers=numbers, axes=problem.axes.replaced(TIME, 2))

    def _declare(self, name: str, kind: Any, labels: Any, over: str | None = TIME) -> Variable:
        return self.variables.setdefault(name, Variable(name, kind, labels, over))

    def _ref(self, slot: Slot) -> Ref:
        """Return how the step of a stage mentions one of its hidden slots."""
        own, known = self.stage.grounding.template.variables[slot.name], slot in self._state
        kind = "discrete" if own.kind == "discrete" else "real"
        if slot.lag is None:
            return self._declare(slot.name, kind, own.labels if own.named else own.size, None)
        name = str(slot if known else slot.older())
        variable = self._declare(name, kind, own.labels if own.named else own.size)
        return variable.prev if known else Ref(variable)

    def _array(self, like: np.ndarray, load: Loader | None, timed: bool) -> Coefficient:
        which = Coefficient(None)
        which.values = Values(like, (TIME,) * timed)
        if load is not None:
            self._numbers[which] = load
        return which

    def _renamed(self, each: StageFactor) -> Factor:
        """Return a factor of a stage as a factor of its step here."""

        def change(atom: Any) -> Any:
            if isinstance(atom, Coefficient):
                timed = TIME in atom.values.dims
                load = functools.partial(_numbers, atom, each.ahead - 1 if timed else None)
                which = self._array(atom.values.array, load, timed)
                which.selectors = tuple(map(change, atom.selectors))
                return which
            slot, own = each.instance.options[atom][0].slot.older(-each.ahead), atom.variable
            if slot.name not in self.stage.grounding.known:
                return self._ref(slot)
            name, kind = f"{slot} ", "discrete" if own.kind == "discrete" else "input"
            self._data[name] = functools.partial(_data, slot)
            return Ref(self._declare(name, kind, own.size))

        return each.instance.factor.substituted(change)

    def _multiplier(self, each: StageFactor, task: Task) -> np.ndarray:
        return np.append(0.0, task.multipliers([each])) / self.temperature

    def _penalty(self, each: StageFactor) -> Factor:
        multiplier = self._array(np.zeros(1), functools.partial(self._multiplier, each), True)
        self._multipliers.append(multiplier)
        cost = self._renamed(each)
        return Timed(cost_factors.CostAsEvidence(cost, multiplier), self.clock, f"exp(-{cost})")

    def _copy(self, slot: Slot) -> Factor:
        out, other = Ref(self._ref(slot).variable), self._ref(slot.older(-1))
        if out.variable.kind == "discrete":
            return Timed(Same(out=out, other=other), self.clock, f"carry {slot}")
        return self._given(f"carry {slot}", out, other)

    def _first(self, variable: Variable) -> Factor:
        """Fix a variable at step 0: at the start, or at zero if it is no part of the state."""
        real, out = variable.kind != "discrete", variable.first if variable.over else variable
        zero = np.zeros((variable.size,) * real)
        value = self._array(zero, None, False)
        value.source = Parameter(f"start {variable}", zero)  # all that differs between most plans
        self._starts |= {slot: value for slot in self._state if str(slot) == variable.name}
        fixed = Given(out=affine(out), mean=affine(value)) if real else Same(out=out, other=value)
        return Timed(fixed, None, f"start {variable}")

    def _given(self, name: str, out: Ref, mean: Any, **root: Coefficient) -> Factor:
        return Timed(Given(out=affine(out), mean=affine(mean), **root), self.clock, name)

    def _is_prior(self, each: StageFactor) -> bool:
        """Tell whether a cost is a quadratic in the inputs alone."""
        factor = each.instance.factor
        modes = any(ref.variable.kind == "discrete" for ref in factor.refs)
        quadratic = factor.quadratic and not modes
        return quadratic and bool(each.slots) and set(each.slots) <= set(self.stage.inputs)

    def _split(self, whole: Ref) -> list[Factor]:
        """Give each input its own part of the inputs end to end."""
        return [
            self._given(f"take {slot.name}", Ref(self.decided[slot]), whole[chosen])
            for slot, chosen in self.stage.input_parts.items()
        ]

    def _latent(self, priors: list[StageFactor]) -> list[Factor]:
        """Give the inputs the distribution that their own costs stand for."""
        m, costs = self.stage.m, [(each, self._renamed(each)) for each in priors]
        prior = functools.partial(self._prior, costs)
        mean = self._array(np.zeros((1, m)), lambda task: prior(task)[0], True)
        root = self._array(np.zeros((1, m, m)), lambda task: prior(task)[1], True)
        whole = self._declare("inputs ", "real", m)
        drawn = self._given("draw the inputs", Ref(whole), mean, root=root)
        return [drawn, *self._split(Ref(whole))]

    def _prior(
        self, costs: list[tuple[StageFactor, Factor]], task: Task
    ) -> tuple[np.ndarray, np.ndarray]:
        m, steps = self.stage.m, task.horizon + 1
        slope, precision = np.zeros((steps, m)), np.zeros((steps, m, m))
        for each, cost in costs:
            values = [self._known(atom, task) for atom in cost_factors.port_atoms(cost)]
            ports = cost_factors.ports_with_inputs(cost, values, self._inputs, m)
            (name,) = (name for name, port in cost.ports.items() if isinstance(port, Affine))
            error, multiplier = ports[name], self._multiplier(each, task)
            local = cost.rules.expansion(**{**ports, name: error.mean})
            local = local.through(error.roots[cost_factors.INPUT]).scaled(multiplier)
            slope, precision = slope + local.gradient, precision + local.hessian
        # Step 0 has no inputs, and those of the last step move nothing that counts.
        precision[0] = np.eye(m)
        precision[-1] += np.diag(np.diag(precision[-1]) == 0)
        try:
            root = np.linalg.inv(np.linalg.cholesky(precision))
        except np.linalg.LinAlgError:
            raise ScheduleError(
                f"The path integral draws {', '.join(self.stage.decided)} from exp(-cost), so it "
                "needs a Cost on each input alone, with a positive weight at every step. Add one, "
                "or pass passive=True."
            ) from None
        return -np.matvec(root.mT @ root, slope), root

    def _known(self, atom: Coefficient | Ref, task: Task) -> np.ndarray | None:
        """Return a coefficient's numbers or a variable's data; None for what is decided."""
        if isinstance(atom, Coefficient):
            return self._numbers[atom](task)
        load = self._data.get(atom.variable.name)
        return load(task) if load else None

    def _passive(self, moves: list[Factor]) -> list[Factor]:
        """Hold the inputs at zero, and read them off the noise of the move that they enter."""
        pushed = [
            x
            for x in moves
            if any(ref.variable.name in self._inputs and not ref.delay for ref in x.refs)
        ]
        if len(pushed) != 1 or not pushed[0].linear:
            raise ScheduleError(
                "passive=True reads the inputs off the noise of one linear factor that they enter "
                f"at once, and here there are {pushed}. Leave it out, and give the inputs a Cost."
            )
        zero = self._array(np.zeros(self.stage.m), None, False)
        whole = Ref(self._declare("inputs ", "real", self.stage.m))
        out = Ref(self._declare("implied ", "real", self.stage.m))
        implied = cost_factors.ImpliedInput(pushed[0], out, self._inputs)
        return [
            self._given("no input", whole, zero),
            *self._split(whole),
            Timed(implied, self.clock, f"input implied by {pushed[0]}"),
        ]

    @property
    def action(self) -> Variable | None:
        """The variable whose posterior mean at step 1 is the real inputs, end to end."""
        return self.variables.get("implied ") or self.variables.get("inputs ")


def _numbers(which: Coefficient, shift: int | None, task: Task) -> np.ndarray:
    array = task.number(which)
    return array if shift is None else _steps(array, task, shift)


def _data(slot: Slot, task: Task) -> np.ndarray:
    array = task.values[slot.name]
    if slot.lag is None:
        return _steps(array[None], task, 0)
    return _steps(array, task, -1 - slot.lag)


def _steps(array: np.ndarray, task: Task, shift: int) -> np.ndarray:
    return array.take(task.now + shift + np.arange(task.horizon + 1), 0, mode="clip")
