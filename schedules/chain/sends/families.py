"""The families of the messages that only a chain's slices send."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.wiring import arguments
from factorgraph.expressions import Affine
from factorgraph.families import Arrays, Family, Naming, Parts
from factorgraph.families.discrete import TableFamily
from factorgraph.families.gaussian import MixtureFamily, edited_moments, miss
from factorgraph.labels import Axis, dataset
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Axes, Potential
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import Moments, retilted
from factorgraph.ports import prediction_error
from factorgraph.schedules.chain.sends.plates import Plate
from factorgraph.schedules.chain.sends.rules import Collapsed, Tilt

if TYPE_CHECKING:
    import xarray as xr


class LogDensityFamily(TableFamily):
    """The table of a factor whose real ports are all known."""

    def surprise(self, message: Potential, send: Send, inputs: Tree) -> Array:
        """Return how far the factor's child lies from any Gaussian prediction of it."""
        factor, called = send.source, arguments(send, inputs)
        if not factor.has.forward or called is None:
            return 0.0
        return miss(condition(prediction_error(factor, called[0])))


class TiltFamily(Family):
    """The `Tilt` that an instance gives, or a plate of them, or some readings."""

    def __init__(self, naming: Naming, modes: Axes, instance: Any) -> None:
        self.naming, self.modes, self.instance = naming, modes, instance

    def label(self, message: Tilt) -> "xr.Dataset":
        """Return the moments of the factor's ports, and their `log_likelihood`."""
        about = message.about
        along = self._own_axis(about.size) or Axis("argument", range(about.size))
        found = self.naming.moments(Moments(about.mean, about.cov), self.modes, along)
        return dataset({**found, "log_likelihood": self.naming.array(message.log_mass, self.modes)})

    def edit(self, message: Tilt, changes: Parts) -> Tilt:
        """Regress every vector on the factor's ports."""
        about = message.about
        moments = edited_moments(Moments(about.mean, about.cov), changes)
        source = (next(reversed(about.roots)), "replaced")
        vectors = {key: retilted(x, about, moments, source) for key, x in message.vectors.items()}
        log_mass = changes.get("log_likelihood", message.log_mass)
        return Tilt(log_mass, retilted(about, about, moments, source), vectors, message.resolved)

    def _own_axis(self, size: int) -> Axis | None:
        """Return a variable's axis, if the only real port is that variable and no map of it."""
        reals = self.instance.reals if isinstance(self.instance, Instance) else ()
        if [slot.size for slot in reals] != [size] or self.instance.factor.mean_port:
            return None
        slot, options = self.instance.reals[0], self.instance.options
        ports = [port for port in self.instance.factor.ports.values() if isinstance(port, Affine)]
        own = [p for p in ports for x in p.atoms() if x in options and options[x][0].slot == slot]
        return self.naming.axis(slot) if [str(port) for port in own] == [str(slot)] else None


class CollapseFamily(MixtureFamily):
    """A `Collapsed` mixture. Any `update` holds what went in, over the modes `old`."""

    def __init__(
        self, naming: Naming, modes: Axes, reals: Axes, update: Edge | None = None, old: Axes = ()
    ) -> None:
        super().__init__(naming, modes, reals)
        self.update, self.old = update, old

    def label(self, message: Collapsed) -> "xr.Dataset":
        """Return the components that are left, and what was `dropped` and `merged`."""
        lost = {name: float(value) for name, value in message.loss._asdict().items()}
        return dataset(self._moments(message.state) | lost)

    def edit(self, message: Collapsed, changes: Parts) -> Collapsed:
        """Change the components that are left."""
        return message._replace(state=edited_moments(message.state, changes))

    def loss(self, message: Collapsed) -> Array:
        """Return the nats lost by merging and by dropping."""
        return message.loss.merged - np.log(np.maximum(1 - message.loss.dropped, 1e-300))

    def before(self, send: Send, inputs: Tree) -> "xr.Dataset | None":
        """Return the update's components with their weights."""
        if self.update is None or (called := arguments(send, inputs)) is None:
            return None
        weights, _, components = called
        mean, cov, _ = components.moments()
        found = self.naming.moments(
            Moments(mean, cov), self.old, self.naming.components(self.reals)
        )
        found |= self.naming.weights(discrete.probabilities(weights).marginal(self.old))
        return dataset(found).assign_attrs(edge=self.update.name)


def reading_names(naming: Naming, readings: Iterable[Any]) -> list[str]:
    """Name the entries of some readings: a slot's partial data, or the children of instances."""
    every = [x for each in readings for x in (each.members if isinstance(each, Plate) else [each])]
    slots = [each.defines if isinstance(each, Instance) else each[1] for each in every]
    return [f"{slot}[{k}]" for slot in slots if slot is not None for k in naming.axis(slot).labels]


def states(naming: Naming) -> Family:
    """Return the family of chosen states, by slot."""
    return Arrays(lambda chosen: {str(s): naming.axis(s).labels[int(k)] for s, k in chosen.items()})
