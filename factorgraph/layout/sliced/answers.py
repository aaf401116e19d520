"""Questions about a chain's variables, the edges that collect the answers, and their labels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import GraphError
from factorgraph.families.gaussian import MixtureFamily
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Grounding
from factorgraph.layout.sliced.messages import Joint, shape
from factorgraph.layout.sliced.slices import Query
from factorgraph.messages.discrete import Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.messages.nonlinear.angles import wrapped
from factorgraph.results.posterior import at_members, joint_axes
from factorgraph.variables import Ref

#: From this many reals on, a belief's matrices take enough memory to be worth sparing.
MANY_REALS = 8


class Arrangement:
    """How results lie in stored edges, and how to bring them into the user's order."""

    def __init__(self, grounding: Grounding, shared: tuple[str, ...]) -> None:
        self.grounding, self.shared = grounding, shared

    def dims(self, timed: bool) -> tuple[str, ...]:
        """Return the dimensions of a result's edge, in the order that the loops visit them."""
        along = (self.grounding.along,) * timed
        return (*along, *self.shared) if self.shared else (*self.grounding.batch, *along)

    def arranged(
        self,
        members: Sequence[Array],
        stored: Sequence[str],
        plates: Sequence[str],
        dims: Sequence[str],
    ) -> Array:
        """Return one array over `dims`, from one over `stored` for each member of `plates`."""
        array = members[0]
        if plates:
            sizes = [self.grounding.sizes[dim] for dim in plates]
            array = np.stack(members).reshape(*sizes, *array.shape)
        have = [*plates, *stored]
        if have == list(dims):
            return array
        return np.moveaxis(array, [have.index(dim) for dim in dims], range(len(dims)))


class Answer:
    """The joint belief about some references, at every step and member where they all exist.

    `last` reads variables that do not move with time at the last step, where a filter knows most.
    """

    def __init__(self, arrangement: Arrangement, refs: Sequence[Ref], last: bool) -> None:
        grounding = self.grounding = arrangement.grounding
        self.arrangement, self.refs = arrangement, refs
        self._axes = joint_axes(refs)
        if inputs := [ref for ref in refs if ref.variable.kind == "input"]:
            raise GraphError(f"{inputs[0]} is an input, so there is no belief about it.")
        if split := [ref for ref in refs if ref.variable.name in grounding.template.split]:
            raise GraphError(
                f"{split[0]} is split among factors, so only fg.infer and its forecasts have a "
                "belief about it, and no joint one. Give each factor a variable of its own."
            )
        if known := [ref for ref in refs if ref.variable.name in grounding.known]:
            raise GraphError(
                f"Its node only weighs the readings of {known[0]}, and does not predict them, so "
                "there is no joint belief with it. Ask about the other variables."
            )
        whole = _over_looped_plates(refs, grounding)
        self.over = tuple(dict.fromkeys(dim for ref in whole for dim in ref.free))
        self.timed = grounding.along in self.over
        self.plates = [dim for dim in self.over if dim in grounding.sizes]
        self.steps = grounding.steps(whole, f"The joint belief about {list(refs)}")
        if last and not any(grounding.along in ref.variable.over for ref in refs):
            self.steps = range(grounding.length - 1, grounding.length)
        if not self.steps:
            raise GraphError(f"The series is too short for a belief about {list(refs)}.")
        #: Whether the belief can be flat in any slice; the edges are made once that is known.
        self.flat = False
        self.edges: dict[Query, Edge] = {}
        places = itertools.product(*(range(grounding.sizes[dim]) for dim in self.plates))
        self.queries = [self._query(dict(zip(self.plates, place, strict=True))) for place in places]

    def belief(self, problem: Problem, workspace: Workspace) -> Any:
        """Return the labelled belief from a finished run."""
        along, axes = self.grounding.along, problem.axes
        dims = tuple(dict.fromkeys((*problem.batch, *self.over, *self.grounding.batch)))
        stored, edges = self.arrangement.dims(self.timed), list(self.edges.values())
        found = workspace.arrays[edges[0]]
        if dims != stored:
            members = zip(
                *(workspace.arrays[self.edges[query]] for query in self.queries), strict=True
            )
            found = [self.arrangement.arranged(each, stored, self.plates, dims) for each in members]
        if self.timed and self.steps.start:
            later = slice(self.steps.start, None)
            found = [array[(slice(None),) * dims.index(along) + (later,)] for array in found]
            axes = axes.part(along, later)
        arrays = found if self._axes.states else [None, *found]
        return at_members(self._axes.belief(dims, axes, *arrays), self.refs)

    def _query(self, member: dict[str, int]) -> Query:
        grounding = self.grounding
        slots = [grounding.options(ref, member, self.steps, None)[0].slot for ref in self.refs]
        reals = tuple(slot for slot in slots if grounding.is_real(slot))
        discretes = tuple(slot for slot in slots if not grounding.is_real(slot))
        name = ", ".join(map(str, slots))
        query = Query(
            name, reals, discretes, self.steps, lambda belief, _: self._keep(query, belief)
        )
        return query

    def _keep(self, query: Query, belief: Edge) -> list[Send]:
        lead, n = shape(query.discretes), sum(slot.size for slot in query.reals)
        if query not in self.edges:
            matrix = Spec((*lead, n, n), float, self.arrangement.shared)
            free = replace(matrix, mostly_zero=n >= MANY_REALS) if self.flat else None
            like = Joint(
                Weights(query.discretes, Spec(lead)) if lead else None,
                Moments(Spec((*lead, n)), matrix, free) if n else None,
            )
            view = MixtureFamily(SlotNaming(self.grounding.template), query.discretes, query.reals)
            self.edges[query] = Edge(
                f"result({query.name})", like, self.arrangement.dims(self.timed), view=view
            )
        known = self.grounding.template.periods
        periods = np.hstack([[], *(known.get(x.name, np.zeros(x.size)) for x in query.reals)])
        shown = Derived(_on_circle, belief, periods) if periods.any() else belief
        return [wire("record", self._with_free, [shown], self.edges[query], bookkeeping=True)]

    def _with_free(self, joint: Joint) -> Joint:
        if self.flat and joint.moments is not None and joint.moments.free is None:
            return joint._replace(moments=joint.moments._replace(free=0.0))
        return joint


def _over_looped_plates(refs: Sequence[Ref], grounding: Grounding) -> list[Ref]:
    """Return the references without their picks along the plates that are not written out.

    A pass visits those members one at a time, so all the references must pick the same one.
    """
    looped = {
        dim: at for ref in refs for dim, at in ref.picks.items() if dim not in grounding.sizes
    }
    found = []
    for ref in refs:
        for dim in looped.keys() & ref.variable.over:
            if ref.picks.get(dim) != looped[dim]:
                raise GraphError(
                    f"This schedule takes the members of {dim!r} one at a time, so it has no joint "
                    f"belief about {list(refs)}. Read each member on its own, or use "
                    "schedules.JunctionTree()."
                )
        picks = {dim: at for dim, at in ref.picks.items() if dim not in looped}
        found.append(Ref(ref.variable, ref.delay, ref.step, picks))
    return found


def _on_circle(joint: Joint, periods: np.ndarray) -> Joint:
    assert joint.moments is not None
    return joint._replace(moments=joint.moments._replace(mean=wrapped(joint.moments.mean, periods)))
