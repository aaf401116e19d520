"""The lines that a forward pass fits to nonlinear factors, kept for the backward pass.

Fitting one to sigma points costs several times the rest of a step, to run and to compile.
"""

from collections.abc import Mapping
from typing import Any

from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.expressions import Affine
from factorgraph.families import Arrays
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.slices import Slice
from factorgraph.messages.nonlinear.sigma_points import Linearisation
from factorgraph.variables import Ref

#: A line is kept if it has at most this many times the numbers of a covariance of the frontier.
LARGEST = 2


class KeptLines:
    """The edges of the lines of a chain that runs `along` a dimension."""

    def __init__(self, along: str) -> None:
        self._along = along
        self._edges: dict[tuple[range, Instance], Edge] = {}

    def port(
        self,
        phase: Slice,
        instance: Instance,
        ports: Mapping[str, Any],
        vectors: Mapping[Any, Any],
        sends: list[Send],
    ) -> dict[str, Edge]:
        """Return the port that gives a factor its line, if that is kept.

        The first pass to ask gains the send that fits it. `vectors` has the unknown slots.
        """
        factor, key = instance.factor, (phase.steps, instance)
        if key not in self._edges:
            n, m = _unknowns(instance, vectors), factor.ports[factor.child or ""].size or 1
            if not n or m * (n + m) > LARGEST * phase.after.size**2:
                return {}
            like = Linearisation(Spec((n,)), Spec((m,)), Spec((m, n)), Spec((m, m)))
            dims = (self._along,) * (len(phase.steps) > 1)
            edge = self._edges[key] = Edge(f"line of {instance}", like, dims, view=Arrays())
            fit, given = factor.rules.linearised, {factor.child or "": None, **ports}
            sends.append(wire("fit a line", lambda own: fit(**own), [given], edge, source=factor))
        return {"line": self._edges[key]}


def _unknowns(instance: Instance, vectors: Mapping[Any, Any]) -> int:
    """Return how many components the parents have that arrive as Gaussians."""

    def unknown(port: Affine) -> bool:
        refs = (atom for atom in port.atoms() if isinstance(atom, Ref))
        return any(each.slot in vectors for ref in refs for each in instance.options[ref])

    parents = (
        port for name, port in instance.factor.ports.items() if name != instance.factor.child
    )
    return sum(port.size or 1 for port in parents if isinstance(port, Affine) and unknown(port))
