"""The names of a stage's slots, and the families of a plan's messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.families import Arrays, Family
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.messages.discrete import Axes
from factorgraph.messages.gaussian import Gaussian
from factorgraph.results.beliefs import Axis
from factorgraph.schedules.planning.bellman.rules import DECISION, Bounded
from factorgraph.schedules.planning.formulation.stage import Stage


class StageNaming(SlotNaming):
    """Names a stage's slots, those of the next step as ``x.next``."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.grounding.template)
        self.stage = stage

    def axis(self, key: Slot) -> Axis:
        """Return the axis of a slot's states or components."""
        return super().axis(key)._replace(name=spoken(key))

    @property
    def state(self) -> Axis:
        """The axis of the real state."""
        return self.components(self.stage.reals, "state")

    @property
    def inputs(self) -> Axis:
        """The axis of the real inputs."""
        return self.components(tuple(slot.current for slot in self.stage.inputs), "input")

    @property
    def both(self) -> Axis:
        """The axis of the real state and inputs, end to end."""
        return self.components((*self.stage.reals, *self.stage.inputs), "decision")

    def fields(self, modes: Axes, **axes: tuple[Axis, ...]) -> Family:
        """Return the family that shows some fields of a message, each over its own `axes`."""
        return Arrays(lambda message: self.parts(modes, message._asdict(), axes))

    def quadratic(self, modes: Axes, along: Axis) -> Family:
        """Return the family of a `Quadratic`."""
        return self.fields(modes, value=(), gradient=(along,), hessian=(along, along.twin))

    def slopes(self, vectors: Mapping[Slot, Gaussian]) -> dict[str, Any]:
        """Label the mean of each of some slots, and any derivatives by the decision."""
        found: dict[str, Any] = {}
        for slot, vector in vectors.items():
            prefix, own = f"{spoken(slot)} " * (len(vectors) > 1), self.axis(slot)
            arrays = {"mean": vector.mean, "slope": vector.roots.get(DECISION)}
            parts = self.parts(self.stage.axes, arrays, {"mean": (own,), "slope": (self.both, own)})
            found |= {prefix + name: part for name, part in parts.items()}
        return found

    def bounded(self, found: Bounded) -> dict[str, Any]:
        """Label a constraint's quantity and its bounds."""
        own = (Axis("entry", tuple(range(found.quantity.size))),)
        arrays = np.broadcast_arrays(found.quantity.mean, found.lower, found.upper)
        named = dict(zip(("mean", "lower", "upper"), arrays, strict=True))
        return self.parts(self.stage.axes, named, dict.fromkeys(named, own))

    def parts(
        self, modes: Axes, arrays: Mapping[str, Array], axes: Mapping[str, tuple[Axis, ...]]
    ) -> dict[str, Any]:
        """Label the arrays that `axes` names, each over the `modes` that it varies with."""
        found = {}
        for name, own in axes.items():
            if (values := arrays[name]) is not None and np.size(values):
                core = np.shape(values)[np.ndim(values) - len(own) :]
                lead = np.shape(values)[: np.ndim(values) - len(own)]
                kept = [m for m, n in zip(modes[::-1], lead[::-1], strict=False) if n > 1][::-1]
                values = np.reshape(values, (*(mode.size for mode in kept), *core))
                found[name] = self.array(values, kept, *own)
        return found


def constraint_names(stage: Stage, limited: bool) -> tuple[str, ...]:
    """Return a name of its own for each entry of a stage's constraints, and of any limits."""
    wholes: list[Any] = [(str(x.instance), x.instance.factor) for x in stage.constraints]
    found: list[str] = []
    for i, (name, factor) in enumerate(wholes):
        earlier = sum(other == name for other, _ in wholes[:i])
        name += f" #{earlier + 1}" * bool(earlier)
        found += [f"{name}[{k}]" for k in range(factor.size)] if factor.size > 1 else [name]
    return (*found, *(f"limits[{k}]" for k in range(stage.m * limited)))


def spoken(slot: Slot) -> str:
    """Return a slot's name for a reader."""
    return f"{slot.current}.next" if slot.lag == -1 else str(slot)
