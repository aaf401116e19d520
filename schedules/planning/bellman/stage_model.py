"""A stage as plain arrays: where each state and decision leads, what is read, and the cost.

Below, k counts the joint modes, c the joint choices, d the joint outcomes of what a stage draws, n
the real state, m the inputs and p the real readings. Costs are discounted to their own step.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.engine import tree
from factorgraph.engine.linalg import spans
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import OWN, Gaussian, stack
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.rules import DECISION, Law
from factorgraph.schedules.planning.formulation import evaluation
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors
from factorgraph.schedules.planning.formulation.stage import StageFactor


class Branches(NamedTuple):
    """Each (k, c, d): its probability, the next mode, and the discrete reading.

    The next state and the real readings, end to end, are ``offset + (x, u) @ slope`` plus noise of
    covariance `noise`. `cost` is (k, c), about zero; None where it is not quadratic.
    """

    probs: np.ndarray
    mode: np.ndarray
    symbol: np.ndarray
    offset: np.ndarray
    slope: np.ndarray
    noise: np.ndarray
    cost: Any


class StageModel:
    """A task's stage, or with `sensors` the wider one, evaluated in NumPy."""

    def __init__(self, task: Task, sensors: Sensors | None = None) -> None:
        self.stage = stage = sensors.stage if sensors else task.stage
        copies = {x: task.number(own) for x, own in (sensors.originals if sensors else {}).items()}
        self.task = replace(task, numbers={**task.numbers, **copies}) if copies else task
        readings = sensors.readings if sensors else []
        self.signals = [x for x in readings if stage.grounding.is_real(x)]
        self.symbols = tuple(x for x in readings if x not in self.signals)
        self.k, self.c, self.d = (
            math.prod(shape(axes)) for axes in (stage.modes, stage.choices, stage.drawn)
        )
        self.n, self.m, self.p = stage.n, stage.m, sum(shape(tuple(self.signals)))
        self.costs = [each for each in stage.costs if each.instance.factor.has.value]
        self.weights = task.multipliers(self.costs, present=True)
        self._fixed = task.timeless and not stage.nonlinear
        self._kept: dict[bytes, Branches] = {}

    @property
    def size(self) -> int:
        """Roughly how many numbers a step's `branches` hold."""
        return self.k * self.c * self.d * (1 + self.n + self.m + self.p) ** 2

    def ports(
        self, each: StageFactor, t: int, values: Mapping[Slot, Any], rank: int, child: bool = True
    ) -> dict[str, Any]:
        """Return a factor's ports in stage t, given the hidden slots with `rank` leading axes."""
        task, grounding, step = self.task, self.stage.grounding, self.task.now + t + each.ahead

        def value(slot: Slot) -> Any:
            if slot.name not in grounding.known:
                return values[slot.older(-each.ahead)]
            given = slot.name in task.values
            found = evaluation.datum(task, grounding, slot, step) if given else np.zeros(slot.size)
            return np.asarray(found)[(None,) * rank]

        without = None if child else each.instance.factor.child
        return evaluation.ports_at(task, each.instance, step, value, rank, without)

    def weights_at(self, t: int) -> np.ndarray:
        """Return each cost's multiplier in stage t. An endless task has one row for all."""
        return self.weights[min(t, len(self.weights) - 1)]

    def branches(self, t: int, about: np.ndarray | None = None) -> Branches:
        """Return stage t, to first order `about` a state and inputs where it is not linear."""
        key = self.weights_at(t).tobytes()
        if self._fixed and key in self._kept:
            return self._kept[key]
        memory.require(32 * self.size, "The branches of one step", "Plan with fewer modes.")
        linear = about is None or not self.stage.nonlinear
        with np.errstate(all="ignore"):
            found = self._branches(t, np.zeros(self.n + self.m) if linear else about, True)
        self._kept = {key: found}
        return found

    def dynamics(self, t: int) -> Branches:
        """Return a linear stage t without its cost."""
        return self._branches(t, np.zeros(self.n + self.m), False)

    def backup(self, branches: Branches, later: Quadratic) -> Quadratic:
        """Return the cost (k, c) of deciding, given the next step's cost to go (k)."""
        n, weights = self.n, self.task.discount * branches.probs
        if not n + self.m:
            value = np.vecdot(weights, later.value[branches.mode])
            return branches.cost._replace(value=branches.cost.value + value)
        ahead = Quadratic(*(part[branches.mode] for part in later))
        spread = 0.5 * (ahead.hessian * branches.noise[..., :n, :n]).sum((-2, -1))
        ahead = ahead.moved(branches.offset[..., :n]).through(branches.slope[..., :n])
        ahead = ahead._replace(value=ahead.value + spread).scaled(weights)
        return branches.cost.plus(Quadratic(*(part.sum(2) for part in ahead)))

    def minimise(self, cost: Quadratic) -> tuple[Quadratic, Law]:
        """Return the least of a cost (k, c) in each mode, and the law that gives it."""
        lead, rank = shape((*self.stage.modes, *self.stage.choices)), len(self.stage.modes)
        with np.errstate(all="ignore"):
            found = rules.minimise(
                self.stage, Quadratic(*(x.reshape(lead + x.shape[2:]) for x in cost))
            )
        return tree.apply(lambda x: np.reshape(x, (self.k, *np.shape(x)[rank:])), found)

    def nothing(self) -> Quadratic:
        """Return a cost to go of zero."""
        k, n = self.k, self.n
        return Quadratic(np.zeros(k), np.zeros((k, n)), np.zeros((k, n, n)))

    def _branches(self, t: int, about: Any, charged: bool) -> Branches:
        stage, n, size = self.stage, self.n, self.n + self.m
        axes, rank, full = stage.axes, len(stage.axes), shape(stage.axes)
        point = Gaussian.of(about[(None,) * rank], {DECISION: np.eye(size)})
        parts = spans({slot: slot.size for slot in (*stage.reals, *stage.inputs)})
        values: dict[Slot, Any] = {slot: point[at] for slot, at in parts.items()}
        values |= {slot: align(np.arange(slot.size), (slot,), axes) for slot in axes}
        probs = np.ones((1,) * rank)
        for each in stage.dynamics:
            factor, drawn = each.instance.factor, each.child in stage.drawn
            ports = self.ports(each, t, values, rank, drawn)
            if drawn:
                probs = probs * rules.chance(factor, ports).probs
            else:
                values[each.child] = rules.predict(factor, (OWN, each.child), True, ports)

        def flat(array: Any, *core: int) -> np.ndarray:
            return np.broadcast_to(array, full + core).reshape(self.k, self.c, self.d, *core)

        ahead = stack([values[x] for x in (*(x.older(-1) for x in stage.reals), *self.signals)])
        width, roots = n + self.p, dict(ahead.roots)
        slope = flat(roots.pop(DECISION, 0.0), size, width)
        noise = flat(sum(root.mT @ root for root in roots.values()), width, width)
        offset = flat(ahead.mean, width) - about @ slope if width else flat(0.0, 0)
        mode, symbol = (flat(joint(x, values)) for x in (stage.next_modes, self.symbols))
        cost = None
        if charged and not self.task.stage.nonlinear:
            cost = self._cost(t, values, probs).moved(-about)
        return Branches(flat(probs), mode, symbol, offset, slope, noise, cost)

    def _cost(self, t: int, values: Mapping[Slot, Any], probs: np.ndarray) -> Quadratic:
        size, rank = self.n + self.m, len(self.stage.axes)
        lead = shape((*self.stage.modes, *self.stage.choices))
        drawn = tuple(range(len(lead), rank))
        total = Quadratic(np.zeros(()), np.zeros(size), np.zeros((size, size)))
        for each, weight in zip(self.costs, self.weights_at(t), strict=True):
            ports = self.ports(each, t, values, rank)
            term = rules.charge(each.instance.factor, size, ports, np.asarray(weight))
            total = total.plus(term.scaled(probs).summed(drawn))
        shapes = ((size,) * core for core in range(3))
        return Quadratic(
            *(
                np.broadcast_to(x, lead + (1,) * len(drawn) + core).reshape(self.k, self.c, *core)
                for x, core in zip(total, shapes, strict=True)
            )
        )


def joint(slots: Sequence[Slot], values: Mapping[Slot, Any]) -> Any:
    """Return the number of the joint state of some discrete slots."""
    return functools.reduce(lambda code, x: code * x.size + values[x], slots, 0)
