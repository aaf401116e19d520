"""Whole paths of the discrete variables: the most probable one, or draws."""

import functools
import math
from typing import Any

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Scan, Step
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.workspace import Workspace
from factorgraph.families import Arrays
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import shape
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.results.draws import SAMPLE
from factorgraph.results.explanation import Explanation
from factorgraph.schedules.chain.beliefs import Pass
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.sends import traceback
from factorgraph.schedules.collapse import Collapse, KeepLast, Merge, Prune
from factorgraph.skeleton import shared

#: Paths keep up to this many components for each mode, within this many updates a step.
MOST_KEPT, MOST_UPDATES = 8, 72
#: Roughly the most multiplications a step that choosing which components to merge may take.
MOST_PAIRING = 300_000


def bind(problem: Problem, collapse: Collapse, drawn: bool = False) -> "PathBinding":
    """Bind the search for the best path or, if `drawn`, for paths along the dimension `SAMPLE`."""
    problem.require_inputs()
    make = functools.partial(PathBinding, problem, collapse, drawn)
    return timeline.bound(problem, ("paths", collapse, drawn), collapse.settling, (), make)


def for_best(problem: Problem) -> Collapse:
    """Return the policy that keeps as many histories in the search as the cost allows."""
    updates, _ = bind(shared(problem), KeepLast()).mixture
    k = min(MOST_KEPT, MOST_UPDATES // updates) if updates else 1
    return Prune(k) if k > 1 else KeepLast()


def for_draws(problem: Problem, collapse: Collapse) -> Collapse:
    """Return a policy that keeps more than the usual small ones, as far as the cost allows.

    Draws are of whole paths, which a collapse that serves each step's belief can still distort.
    """
    if not isinstance(collapse, KeepLast) or collapse.n > 1:
        return collapse
    updates, size = bind(problem, KeepLast(), drawn=True).mixture
    if not updates:
        return KeepLast()
    k = min(MOST_KEPT, MOST_UPDATES // updates, math.isqrt(MOST_PAIRING // (updates * size**3)))
    return Merge(k) if k > 1 else KeepLast()


class PathBinding(ChainBinding):
    """A forward pass, then a pass back that picks states. Real variables are integrated out."""

    def __init__(self, problem: Problem, collapse: Collapse, drawn: bool, line: Timeline) -> None:
        super().__init__(problem, line)
        self._draws = (SAMPLE,) * drawn
        #: The edges of uniform numbers, which the caller fills.
        self.chances: list[Edge] = []
        self._states: dict[Slot, Edge] = {}
        self.plan(collapse, (), None, by_max=not drawn)
        context, last = self.context, self.phases[-1]
        steps = self.sweep(lambda phase: self.forward(phase).sends)
        back: list[Step] = []
        if last.after.discretes:
            back.append(self.at_end(traceback.start(context, last, self._chances())))
        read = any(clique.carried and clique.conditioned for clique in self.cliques)
        merging = [phase for phase in self.phases if phase.merged and read]
        #: The components and the reals of the largest mixture that collapses, if that matters.
        self.mixture = max(
            ((math.prod(shape(p.carried.modes)), p.after.size) for p in merging if p.carried),
            default=(0, 0),
        )
        merges = drawn and bool(merging)
        if merges and last.after.reals:
            back += self.turn(context)
        back += self.sweep(
            lambda p: traceback.traced_back(context, p, self._chances(), self._record, merges),
            reverse=True,
        )
        self.assemble([*steps, *([Scan(SAMPLE, back)] if drawn else back)], threaded=True)

    def codes(self, problem: Problem, workspace: Workspace) -> dict[str, Array]:
        """Return the picked states of each hidden discrete variable, (draws, batch, its own)."""
        grounding, found = self.grounding, {}
        for variable in grounding.hidden:
            if variable.kind == "discrete":
                edges = [self._states[slot] for slot in grounding.slots(variable)]
                dims = (*self._draws, *problem.batch, *variable.over)
                members = [workspace[edge] for edge in edges]
                found[variable.name] = self.arrangement.arranged(
                    members, edges[0].dims, grounding.spelled(variable), dims
                )
        return found

    def result(self, problem: Problem, workspace: Workspace) -> Explanation:
        """Return the best path."""
        _, total = self.step_evidence(problem, workspace)
        smoother = Pass(self.context.collapse, "ep")
        return Explanation(
            problem,
            self.codes(problem, workspace),
            total,
            self.exact,
            lambda given: smoother.bind(given).solve(given, given.compiled),
        )

    def _chances(self) -> traceback.Chance:
        """Return a supply of edges of uniform numbers, each different within one slice."""
        supply = iter(range(2**31))

        def chance() -> Any:
            if not self._draws:
                return None
            edge = Edge(f"chance {next(supply)}", Spec(), (SAMPLE, *self.arrangement.dims(True)))
            self.chances.append(edge)
            return edge

        return chance

    def _record(self, slot: Slot) -> Any:
        dims = (*self._draws, *self.arrangement.dims(slot.lag is not None))
        axis = self.context.store.labels.axis(slot)
        view = Arrays(lambda code: {axis.name: axis.labels[int(code)]})
        return self._states.setdefault(
            slot, Edge(f"state({slot})", Spec((), int), dims, view=view)
        ).at()
