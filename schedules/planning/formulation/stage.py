"""A graph as a decision process: what is known at a decision, and what happens before the next.

Slots are named as at the decision's step, so those of the next step have a lag of -1. An input
that moves the state within its own step is *leading*: it is chosen from the step before.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from factorgraph.data.problem import Problem
from factorgraph.engine.linalg import spans
from factorgraph.errors import GraphError, ScheduleError
from factorgraph.expressions import Coefficient
from factorgraph.layout.sliced.grounding import Grounding, Instance, Shape, Slot
from factorgraph.layout.walk import parents_first
from factorgraph.messages.discrete import Axes
from factorgraph.variables import TIME, Ref

#: A series long enough for any lag or pinned step. Which steps a cost applies at is found later.
ENDLESS = 2**40


class StageFactor(NamedTuple):
    """A factor within a stage: at the decision's step if `ahead` is 0, or at the next if 1."""

    instance: Instance
    ahead: int

    @property
    def child(self) -> Slot:
        """The slot that it is the distribution of."""
        assert self.instance.defines is not None
        return self.instance.defines.older(-self.ahead)

    @property
    def slots(self) -> list[Slot]:
        """The hidden slots that it mentions."""
        return [slot.older(-self.ahead) for slot in self.instance.hidden]


class Stage:
    """The smallest state that the costs depend on, and the factors that move it.

    Attributes
    ----------
    modes, reals
        The discrete and real slots that are known at a decision.
    choices, inputs
        The discrete and real slots that are decided.
    dynamics
        The factors between one decision and the next, parents first.
    costs
        The costs that are charged between them.
    earliest
        The same costs, each charged to the last decision that can change it.
    constraints
        The constraints, placed in the same way.
    axes
        The modes, the choices, and the discrete slots that the dynamics draw.
    """

    def __init__(self, problem: Problem, decided: Sequence[str]) -> None:
        template = problem.template
        self.grounding = grounding = Grounding(problem, Shape.over_time(problem), ENDLESS)
        self.decided = tuple(decided)
        acts = [slot for name in decided for slot in grounding.slots(template.variables[name])]
        costs = [each for each in grounding.instances if each.factor.planning_only]
        if all(each.factor.bounding for each in costs):
            raise GraphError("There is nothing to plan for. Add a Cost to the graph.")
        self._definers = self._find_definers(costs)
        carried = {x.current for each in self._definers.values() for x in each.hidden if x.lag}
        self._leading = {act for act in acts if self._descendants([act]) & carried}
        prompt = [act for act in acts if act not in self._leading]
        self._late = {*prompt, *self._descendants(prompt)}
        decisions = [act.older(-(act in self._leading)) for act in acts]
        self.choices, self.inputs = self._split(decisions)

        # A cost that the decision at its own step cannot change is charged to the one before.
        placed = [StageFactor(each, int(not self._late & set(each.hidden))) for each in costs]
        self.earliest = [each for each in placed if not each.instance.factor.bounding]
        self.constraints = [each for each in placed if each.instance.factor.bounding]
        for each in self.constraints:
            _require_known_bounds(each.instance, decided)
        state, self.dynamics = self._gather(placed, set(decisions))
        self.costs = [
            StageFactor(each, 0) if set(each.hidden) <= state else StageFactor(each, ahead)
            for each, ahead in self.earliest
        ]
        if unused := set(decided) - {x.name for p in placed + self.dynamics for x in p.slots}:
            raise GraphError(
                f"No cost depends on {sorted(unused)[0]!r}, so there is nothing to choose it by. "
                "Let the dynamics or a Cost read it."
            )
        self.modes, self.reals = self._split(self.ordered(state))
        self.drawn, _ = self._split(each.child for each in self.dynamics)
        self.axes: Axes = (*self.modes, *self.choices, *self.drawn)
        self.next_modes = tuple(slot.older(-1) for slot in self.modes)
        self.n, self.m = (sum(slot.size for slot in x) for x in (self.reals, self.inputs))
        #: Where each real slot lies in the state, and each real input among the inputs.
        self.state_parts = spans({slot: slot.size for slot in self.reals})
        self.input_parts = spans({slot: slot.size for slot in self.inputs})

    def ordered(self, slots: Iterable[Slot]) -> Axes:
        """Return slots in the order of the graph's variables, and newest first."""
        order = {name: i for i, name in enumerate(self.grounding.template.variables)}
        return tuple(sorted(slots, key=lambda x: (order[x.name], x.lag or 0, x.member)))

    @property
    def gates(self) -> list[StageFactor]:
        """The discrete factors that read real slots."""
        return [each for each in self.dynamics if each.child in self.drawn and each.instance.reals]

    @property
    def averaged(self) -> Axes:
        """The gated modes that are not carried on, over which a path takes the mean."""
        return tuple(each.child for each in self.gates if each.child not in self.next_modes)

    @functools.cached_property
    def shown(self) -> Axes:
        """The modes, and those others that are known at a decision and that some factor reads."""
        read = {
            slot.current
            for each in self.grounding.instances
            for slot in each.discretes
            if slot != each.defines and not slot.member and slot.name not in self.decided
        }
        gated = {x.defines for x in self.grounding.instances if x.reals}
        return self.ordered({*self.modes, *(read - gated - self._late)})

    @functools.cached_property
    def nonlinear(self) -> list[StageFactor]:
        """The factors that keep the cost to go from being quadratic."""
        curved = [p for p in self.dynamics if p.instance.reals and not p.instance.factor.linear]
        costs = [p for p in self.costs if p.instance.reals and not p.instance.factor.quadratic]
        return curved + costs

    @functools.cached_property
    def smoothed(self) -> bool:
        """Whether noise spreads a linear system's runs, over costs that are not quadratic."""
        if self.choices or not self.nonlinear or not set(self.nonlinear) <= set(self.costs):
            return False
        factors = [each.instance.factor for each in self.dynamics]
        covs = [factor.ports[factor.cov_port] for factor in factors if factor.cov_port]
        return bool(self.n) and any(
            not isinstance(cov, Coefficient) or cov.parameters or cov.values.array.any()
            for cov in covs
        )

    @functools.cached_property
    def timeless(self) -> bool:
        """Whether no array has an axis of time, and no cost is pinned to a step from the start."""
        pins = [
            ref.step
            for each in (*self.costs, *self.constraints)
            for ref in each.instance.factor.refs
        ]
        return not self.grounding.template.timed_arrays and all(
            pin is None or pin < 0 for pin in pins
        )

    @functools.cached_property
    def essential(self) -> list[Slot]:
        """The state's slots without which no step can be taken: all but the costs' history."""
        read = [slot for each in self.dynamics for slot in each.slots if slot.lag]
        return [
            slot
            for slot in (*self.modes, *self.reals)
            if not slot.lag or any(x.current == slot.current and x.lag >= slot.lag for x in read)
        ]

    def _split(self, slots: Iterable[Slot]) -> tuple[Axes, Axes]:
        every = list(slots)
        reals = tuple(slot for slot in every if self.grounding.is_real(slot))
        return tuple(slot for slot in every if slot not in reals), reals

    def _find_definers(self, costs: Sequence[Instance]) -> dict[Slot, Instance]:
        """Return the factor that defines each slot that the costs depend on, at any distance."""
        steady = [
            each
            for each in self.grounding.instances
            if not each.factor.planning_only and TIME in each.factor.dims
        ]
        definers: dict[Slot, Instance] = {}
        pending = list(costs)
        for reader in pending:
            for slot in reader.hidden:
                if slot.pin is not None:
                    raise ScheduleError(
                        f"{reader} ties {slot} to other steps, which a plan cannot carry. Use a "
                        "variable without over='time' for the value that they share."
                    )
                if slot.current not in definers and slot.name not in self.decided:
                    pending += self._own(slot.current, steady, definers)
        for each in self.grounding.instances:
            self._require_generative(each, definers)
        return definers

    def _own(
        self, slot: Slot, steady: Sequence[Instance], definers: dict[Slot, Instance]
    ) -> list[Instance]:
        if self.grounding.template.variables[slot.name].kind == "input":
            raise ScheduleError(
                f"The costs depend on the input {slot.name!r}. Give it in data=, or plan it too."
            )
        if slot.lag is None:
            return []
        found = [each for each in steady if each.defines == slot]
        if not found:
            raise ScheduleError(
                f"Nothing says how {slot} comes about at each step. To plan, give it a factor of "
                f"its own, such as Normal({slot}, ...) or Categorical({slot}, ...), or data."
            )
        definers[slot] = found[0]
        return found[:1]

    def _require_generative(self, each: Instance, definers: dict[Slot, Instance]) -> None:
        """Refuse a factor that would reweigh the paths, since a plan would pass over it."""
        slots, child = [slot.current for slot in each.hidden], each.defines
        if each.factor.planning_only or not any(slot in definers for slot in slots):
            return
        if TIME not in each.factor.dims:
            about = slots if child is None else [child.current]
            if all(x not in definers or each.steps.start < definers[x].steps.start for x in about):
                return  # a prior for the start
        elif (child is not None and definers.get(child, each) is each) or (
            child is None and each.factor.defines is not None and not _moves(each, definers)
        ):
            return
        raise ScheduleError(
            f"{each} is not the one distribution of a variable, so it is no part of how the system "
            "moves. To plan, write each variable as the child of one factor, and wishes as a Cost."
        )

    def _descendants(self, roots: Iterable[Slot]) -> set[Slot]:
        return _reached(roots, {slot: each.hidden for slot, each in self._definers.items()})

    def _gather(
        self, costs: list[StageFactor], decisions: set[Slot]
    ) -> tuple[set[Slot], list[StageFactor]]:
        state, definers = set[Slot](), dict[Slot, StageFactor]()
        pending = [slot for each in costs for slot in each.slots]
        for slot in pending:
            if slot in decisions or slot in state or slot in definers:
                continue
            if slot.lag == -1 or slot in self._late:
                definers[slot] = StageFactor(self._definers[slot.current], -(slot.lag or 0))
                pending += definers[slot].slots
            else:
                state.add(slot)
                pending.append(slot.older(-1))
        factors = {p: (child, [x for x in p.slots if x != child]) for child, p in definers.items()}
        order = list(parents_first(factors, definers, "breadth"))
        if any(each is None for each, _ in order):
            names = sorted({x.name for x in definers if x in _reached([x], dict(factors.values()))})
            raise ScheduleError(
                f"{names} define each other within a step. To plan, let one read .prev."
            )
        return state, [each for each, _ in order if each is not None]


def _require_known_bounds(constraint: Instance, decided: Sequence[str]) -> None:
    ports = constraint.factor.ports
    for atom in (*ports["lower"].atoms(), *ports["upper"].atoms()):
        if (
            isinstance(atom, Ref)
            and atom.variable.kind == "input"
            and atom.variable.name in decided
        ):
            raise GraphError(
                f"A bound of {constraint} reads {atom}, which is being planned. Bound the "
                "difference, or put it in function=."
            )


def _reached(roots: Iterable[Slot], parents: Mapping[Slot, Iterable[Slot]]) -> set[Slot]:
    """Return the slots that descend from some roots. A root does only if it lies on a cycle."""
    found, frontier = set[Slot](), set(roots)
    while frontier:
        frontier = {slot for slot, own in parents.items() if not frontier.isdisjoint(own)} - found
        found |= frontier
    return found


def _moves(instance: Instance, definers: dict[Slot, Instance]) -> bool:
    """Tell whether a factor's child is one of the slots that the costs depend on."""
    ref = instance.factor.defines
    return ref is not None and any(x.slot.current in definers for x in instance.options[ref])
