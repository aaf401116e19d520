"""Further passes of a smoother, which match moments again in the light of later readings.

A filter fits each count's Gaussian under the belief so far, which may be vague. Going back gives
what the later readings say about the count's rate: its smoothed belief over its filtered one. The
next forward pass fits the Gaussian under both. That is expectation propagation along the chain.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Edge, Scan, Send, Step
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import Arrays
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import Joint
from factorgraph.layout.sliced.slices import Query, Slice
from factorgraph.learning.statistics import rooted
from factorgraph.messages.sources import FAINT, Ahead, marginals
from factorgraph.schedules.chain import backward, plates
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.forward import ForwardWork

#: The dimension of the further passes, and their number.
REFINEMENT, PASSES = "pass of refinement", 3

Members = tuple[Instance, ...]


class Refinement:
    """The edges and passes for a planned chain's factors that have a `reweighted` rule.

    Those that meet modes are left as the filter has them. The evidence stays the filter's too.
    """

    def __init__(self, binding: ChainBinding) -> None:
        self._binding, self._filtered = binding, dict[Members, Edge]()
        self._members = {phase.steps: _members(phase) for phase in binding.phases}
        self._ahead, dims = binding.context.ahead, binding.arrangement.dims(True)
        for members in dict.fromkeys(x for each in self._members.values() for x in each):
            factor = members[0].factor
            n = len(members) * factor.ports[factor.child or ""].size
            view = Arrays(functools.partial(self._parts, Axis("argument", range(n))))
            like: Any = Ahead(*[Spec((n,))] * 3)
            self._ahead[members] = Edge(f"ahead of {members[0]}", like, dims, fill=0.0, view=view)
            name, like = f"filtered {members[0]}", {"mean": Spec((n,)), "var": Spec((n,))}
            self._filtered[members] = Edge(name, like, dims, view=view)

    def __bool__(self) -> bool:
        return bool(self._filtered)

    def among(self, axes: Axes) -> Axes:
        """Return a problem's axes with that of the passes."""
        return axes.replaced(REFINEMENT, PASSES)

    def records(self, work: ForwardWork) -> list[Send]:
        """Return the sends that keep a forward pass's belief about each factor's argument."""
        return [
            wire("record", _moments, [work.tilts[each]], self._filtered[each], bookkeeping=True)
            for each in self._members[work.phase.steps]
        ]

    def passes(self, smoother: backward.Smoother) -> Step:
        """Return the loop that goes back and then forward again."""
        binding, context = self._binding, replace(self._binding.context, draws=None)
        evidence = replace(binding.evidence, name="log mass")

        def back(phase: Slice) -> list[Send]:
            queries = tuple(self._query(phase, each) for each in self._members[phase.steps])
            return backward.smoothed(context, replace(phase, queries=queries), smoother)

        def forth(phase: Slice) -> list[Send]:
            work = ForwardWork(context, phase)
            work.finish(evidence.at())
            return [*work.sends, *self.records(work)]

        last = binding.phases[-1]
        crosses = last.after.discretes or last.after.reals
        turn = [binding.at_end(backward.start(context, last))] if crosses else []
        return Scan(REFINEMENT, [*turn, *binding.sweep(back, reverse=True), *binding.sweep(forth)])

    def _query(self, phase: Slice, members: Members) -> Query:
        first, port_inputs = members[0], self._binding.port_inputs
        places = spans({slot: slot.size for slot in first.reals})

        def look_ahead(belief: Edge, _: Edge | None) -> list[Send]:
            whole = Derived(_rooted, belief)
            vectors = {slot: Derived(lambda x, at=at: x[at], whole) for slot, at in places.items()}
            if len(members) > 1:
                ports = port_inputs.stacked(members, (), vectors) | {"members": len(members)}
            else:
                ports = port_inputs.ports(first, (), vectors)
            rule = functools.partial(_ahead, first.factor.rules.argument)
            args = [ports, self._filtered[members]]
            return [wire("look ahead", rule, args, self._ahead[members], source=first.factor)]

        return Query(str(first), first.reals, (), phase.steps, look_ahead)

    def _parts(self, along: Axis, message: Any) -> dict[str, Any]:
        named = message if isinstance(message, dict) else message._asdict()
        labels = self._binding.context.store.labels
        return {name: labels.array(array, (), along) for name, array in named.items()}


def _members(phase: Slice) -> list[Members]:
    """Return the instances, alone or in plates, whose moments are matched without modes."""
    return [
        plates.members(subject)
        for clique in phase.cliques
        if not clique.modes
        for kind, subject in plates.moves(clique, phase.after.reals if clique.carried else ())
        if kind in ("tilt", "correct") and subject.factor.has.reweighted
    ]


def _moments(tilt: Any) -> dict[str, Array]:
    return dict(zip(("mean", "var"), marginals(tilt.about), strict=True))


def _rooted(joint: Joint) -> Any:
    assert joint.moments is not None
    return rooted(joint.moments.mean, joint.moments.cov)


def _ahead(argument: Any, ports: dict[str, Any], filtered: dict[str, Array]) -> Ahead:
    """Divide the smoothed belief about an argument by the filtered one, unless that is certain."""
    (mean, var), before = marginals(argument(**ports)), filtered["var"]
    unsure = (before > 1e-18 * mean * mean + 1e-190) & (var > 0)
    slope, precision = (mean - filtered["mean"]) / before, 1 / var - 1 / before
    precision = np.where(abs(precision) * var > FAINT, precision, 0.0)  # or it may be round-off
    return Ahead(*(np.where(unsure, x, 0.0) for x in (mean, slope, precision)))
