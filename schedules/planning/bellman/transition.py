"""The sends that carry a state and inputs through the factors of one stage."""

import functools
import operator
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Access, Edge, Shift
from factorgraph.engine.wiring import Derived, Sender
from factorgraph.families import Arrays
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.messages.gaussian import stack
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.families import StageNaming, spoken
from factorgraph.schedules.planning.formulation.stage import Stage, StageFactor
from factorgraph.variables import TIME


class Transition(Sender):
    """Builds a stage's sends, as far as its costs and the next state.

    Parameters
    ----------
    point
        A `Gaussian` of the state and the inputs, end to end.
    size
        The entries of its source `rules.DECISION`; zero where no derivatives are wanted.
    active
        The edge that holds the multiplier of each cost, and then of each constraint, at each step.
    noisy
        Whether the factors' noise adds to the costs.
    charged
        Whether to send the costs at all.
    """

    def __init__(
        self,
        stage: Stage,
        port_inputs: PortInputs,
        point: Any,
        size: int,
        active: Edge | np.ndarray,
        noisy: bool,
        charged: bool = True,
    ) -> None:
        self._size, self._active = size, active
        self.stage, self.port_inputs, self.labels = stage, port_inputs, StageNaming(stage)
        super().__init__()
        self.chances: list[Edge] = []
        parts = spans({slot: slot.size for slot in (*stage.reals, *stage.inputs)})
        self._vectors: dict[Any, Any] = {
            slot: Derived(operator.itemgetter(at), point) for slot, at in parts.items()
        }
        for each in stage.dynamics:
            if each.child in stage.drawn:
                self._draw(each)
            else:
                self._predict(each, noisy)
        if stage.averaged:
            self._average()
        #: The next state's reals, end to end.
        self.state = Derived(stack, [self._vectors[slot.older(-1)] for slot in stage.reals])
        #: Each cost, as a `Quadratic` of the decision.
        self.costs = [
            self.send(
                str(each.instance),
                "charge the next step's cost" if each.ahead else "charge the cost",
                functools.partial(rules.charge, each.instance.factor, size, smooth=stage.smoothed),
                [self._ports(each), Derived(operator.itemgetter(i), active)],
                self.labels.quadratic(stage.axes, self.labels.both),
                each.instance.factor,
            )
            for i, each in enumerate(stage.costs if charged else ())
        ]

    def bounded(self) -> list[Edge]:
        """Add the send of each constraint's quantity and bounds."""
        return [
            self.send(
                str(each.instance),
                "measure the constraint",
                functools.partial(rules.bound, each.instance.factor),
                [self._ports(each), Derived(operator.itemgetter(i), self._active)],
                Arrays(self.labels.bounded),
                each.instance.factor,
            )
            for i, each in enumerate(self.stage.constraints, len(self.stage.costs))
        ]

    def curvature(self, constraint: StageFactor, prices: Any) -> Edge:
        """Add the send of the cost that a constraint's bending adds, at some prices."""
        factor = constraint.instance.factor
        return self.send(
            f"curvature of {constraint.instance}",
            "weigh the constraint's curvature by its price",
            functools.partial(rules.curvature, factor, self._size),
            [self._ports(constraint), prices],
            self.labels.quadratic(self.stage.axes, self.labels.both),
            factor,
        )

    def expected(self, name: str, *more: Edge) -> Edge:
        """Add the send that totals the costs and any `more`, over (modes, choices)."""
        stage, drawn = self.stage, ", ".join(map(spoken, self.stage.drawn))
        return self.send(
            name,
            f"add up, and average over {drawn}" if drawn else "add up",
            functools.partial(rules.expect, stage),
            [self.chances, [*self.costs, *more]],
            self.labels.quadratic((*stage.modes, *stage.choices), self.labels.both),
        )

    def backward(self, later: Any, about: Any, *more: Edge, bend: Any = None) -> Edge:
        """Add the sends for the cost of a decision and all after it, given the `later` cost."""
        future = self.send(
            "future cost",
            "pull the cost to go back through the dynamics",
            functools.partial(rules.pull_back, self.stage),
            [later, about, self.state, bend],
            self.labels.quadratic(self.stage.axes, self.labels.both),
        )
        return self.expected("cost of deciding", future, *more)

    def _ports(self, each: StageFactor, without: str | None = None) -> dict[str, Any]:
        modes = tuple(slot.older(each.ahead) for slot in self.stage.axes)
        beliefs = {slot.older(each.ahead): vector for slot, vector in self._vectors.items()}
        ports = self.port_inputs.ports(each.instance, modes, beliefs, without)
        own = set(map(id, beliefs.values()))
        return tree.apply(lambda leaf: _later(leaf, each.ahead, own), ports)

    def _predict(self, each: StageFactor, noisy: bool) -> None:
        factor, child = each.instance.factor, each.child
        self._vectors[child] = self.send(
            f"{each.instance} -> {spoken(child)}",
            "predict" if factor.linear else "linearise",
            functools.partial(rules.predict, factor, child, noisy),
            [self._ports(each, factor.child)],
            Arrays(lambda vector: self.labels.slopes({child: vector})),
            factor,
        )

    def _draw(self, each: StageFactor) -> None:
        factor = each.instance.factor
        edge = self.send(
            f"{each.instance} -> {spoken(each.child)}",
            "weigh the modes",
            functools.partial(rules.chance, factor),
            [self._ports(each)],
            self.labels.fields(self.stage.axes, probs=(), score=(self.labels.both,)),
            factor,
        )
        self.chances.append(edge)

    def _average(self) -> None:
        stage, gated = self.stage, set(self.stage.averaged)
        drawn = [each for each in stage.dynamics if each.child in stage.drawn]
        chances = [x for x, each in zip(self.chances, drawn, strict=True) if gated & {*each.slots}]
        made = [each.child for each in stage.dynamics if each.child not in stage.drawn]
        edge = self.send(
            "mean path",
            f"average over {', '.join(map(spoken, stage.averaged))}",
            functools.partial(rules.average, tuple(map(stage.axes.index, stage.averaged))),
            [chances, {slot: self._vectors[slot] for slot in made}],
            Arrays(self.labels.slopes),
        )
        self._vectors |= {slot: Derived(operator.itemgetter(slot), edge) for slot in made}


def _later(value: Any, steps: int, spared: set[int]) -> Any:
    """Return a port's value with its data and coefficients read some steps later."""
    if isinstance(value, Derived) and id(value) not in spared:
        return Derived(value.function, *tree.apply(lambda x: _later(x, steps, spared), value.args))
    if isinstance(value, Access):
        positions = [
            Shift(at.by + steps) if dim == TIME and isinstance(at, Shift) else at
            for dim, at in zip(value.edge.dims, value.positions, strict=True)
        ]
        return Access(value.edge, tuple(positions))
    return value
