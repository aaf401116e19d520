"""Sums of each factor's statistics, added up inside a backward pass and never stored by step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.families import Arrays, Family, Naming
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import shape
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.learning.learners import FactorLearner
from factorgraph.learning.statistics import Sums


class Tally:
    """The edge that sums one instance's statistics, and where its entries lie among the cells.

    States that the data give, and the dimensions that loops run over, are positions along the edge.
    `adjoint` says that the sums are those of the disturbance smoother.
    """

    def __init__(
        self, port_inputs: PortInputs, instance: Instance, learner: FactorLearner, adjoint: bool
    ) -> None:
        self.instance, self.learner, self.adjoint = instance, learner, adjoint
        self._port_inputs, grid, modes = port_inputs, learner.grid, instance.discretes
        slots = [instance.options[ref][0].slot for ref in grid.discretes.values()]
        self._known = {f"state of {slot}": slot for slot in slots if slot not in modes}
        lengths = dict(zip(grid.dims, grid.shape, strict=False))
        self.sizes = {dim: n for dim, n in lengths.items() if dim not in instance.member}
        self.sizes |= {dim: slot.size for dim, slot in self._known.items()}
        blank = learner.blank_adjoint if adjoint else learner.blank
        like = tree.apply(lambda x: Spec(shape(modes) + x.shape), blank)
        view = _sums_family(SlotNaming(port_inputs.grounding.template), modes)
        self.edge = Edge(f"statistics of {instance}", like, tuple(self.sizes), fill=0.0, view=view)
        axes = np.indices((*self.sizes.values(), *shape(modes)), sparse=True)
        along: dict[Any, Any] = {**instance.member}
        along |= dict(zip((*self.sizes, *modes), axes, strict=True))
        along |= {slot: along[dim] for dim, slot in self._known.items()}
        self._index = tuple(along[key] for key in (*grid.dims, *slots))
        #: Whether the edge's arrays are laid out as all of the factor's cells are.
        self.whole = len(axes) == len(self._index) and all(
            a is b for a, b in zip(axes, self._index, strict=True)
        )

    def add(self, cells: np.ndarray, sums: np.ndarray) -> None:
        """Add one array of the finished edge to the factor's cells."""
        cells[self._index] += sums

    def send(self, rule: Callable[..., Sums], args: Sequence[Any], beliefs: dict[Any, Any]) -> Send:
        """Return the send of ``rule(*args, values)``, given the beliefs about hidden slots."""
        instance, learner, port_inputs = self.instance, self.learner, self._port_inputs
        atoms = (learner.adjoint_atoms or ()) if self.adjoint else learner.atoms
        values = [port_inputs.value(instance, instance.discretes, beliefs, x) for x in atoms]
        cell = self.edge.at({dim: port_inputs.data(slot) for dim, slot in self._known.items()})
        label = "expected statistics"
        return wire(label, rule, [*args, values], cell, add=True, source=instance.factor)


def _sums_family(labels: Naming, modes: tuple[Any, ...]) -> Family:
    def parts(sums: Sums) -> dict[str, Any]:
        count = labels.array(sums.count, modes)
        found: dict[str, Any] = {"count": count}
        for path, leaf in tree.named(sums.total):
            name = "_".join(path) or "sum"
            own = [f"{name}_{i}" for i in range(np.ndim(leaf) - count.ndim)]
            found[name] = ((*count.dims, *own), leaf)
        return found

    return Arrays(parts)
