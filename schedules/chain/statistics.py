"""The E step along a chain: statistics are summed inside the backward pass, and never stored."""

import functools

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Edge, Send, Step
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ImproperError
from factorgraph.families import Arrays, family_of
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.messages import Joint
from factorgraph.layout.sliced.slices import Query
from factorgraph.learning.learners import learners
from factorgraph.learning.statistics import Statistics, Sums, rooted
from factorgraph.messages.gaussian import Gaussian
from factorgraph.schedules.chain import disturbances
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.sends import backward
from factorgraph.schedules.chain.sends.lines import KeptLines
from factorgraph.schedules.chain.tallies import Tally
from factorgraph.schedules.collapse import Collapse


def bind(problem: Problem, collapse: Collapse, smoother: backward.Smoother) -> "StatisticsBinding":
    """Return the passes whose result is a problem's `Statistics`."""
    problem.require_inputs()
    make = functools.partial(StatisticsBinding, problem, collapse, smoother)
    return timeline.bound(problem, ("statistics", collapse, smoother), collapse.settling, (), make)


class StatisticsBinding(ChainBinding):
    """A forward pass, and a backward one that adds up each factor's statistics as it goes.

    That is the disturbance smoother wherever it serves, and otherwise the smoother of the states.
    """

    def __init__(
        self,
        problem: Problem,
        collapse: Collapse,
        smoother: backward.Smoother,
        line: timeline.Timeline,
    ) -> None:
        super().__init__(problem, line)
        # A gap in counts that others read has no density, so the evidence is then differenced.
        read = {x.defines.variable for x in problem.template.counting if x.defines}
        gappy = any(v in read and v.name in problem.observed for v in self.grounding.hidden)
        self._learners = {} if gappy else learners(problem.template)
        places = {learner.factor: i for i, learner in self._learners.items()}
        learning = [
            (each, self._learners[places[each.factor]])
            for each in self.grounding.instances
            if each.factor in places and each.steps
        ]
        hidden = [learner for each, learner in learning if each.reals]
        adjoint = bool(hidden) and disturbances.serves(self.grounding)
        adjoint = adjoint and all(learner.adjoint_atoms is not None for learner in hidden)
        tallies = [Tally(self.port_inputs, x, by, adjoint and bool(x.reals)) for x, by in learning]
        #: The tallies of each factor and kind of sums.
        self._tallies: dict[tuple[int, bool], list[Tally]] = {}
        for tally in tallies:
            key = places[tally.instance.factor], tally.adjoint
            self._tallies.setdefault(key, []).append(tally)
        self._idle = self._learners.keys() - {i for i, _ in self._tallies}
        self.sizes |= {dim: n for tally in tallies for dim, n in tally.sizes.items()}
        if adjoint:
            self.plan(collapse, [], None)
            self.context.lines = KeptLines(self.grounding.along)
            forth = self.sweep(lambda phase: self.forward(phase).sends)
            back = self._disturbances(disturbances.DisturbancePass(self.context, tallies))
        else:
            self.plan(collapse, [*map(_query, tallies)], None)
            forth = self.forward_passes(self.forward, smoother)
            back = self.smoothing(smoother)
        self.assemble(forth + back)

    def result(self, problem: Problem, workspace: Workspace) -> Statistics:
        """Return the statistics."""
        _, evidence = self.step_evidence(problem, workspace)
        if self.improper(problem, workspace):
            names = {slot.name for each in self.cliques if each.flat for slot in each.slots}
            raise ImproperError(
                f"There is no likelihood to maximise: nothing pins down {', '.join(sorted(names))} "
                "along some direction of a flat prior. Give it a prior or more data."
            )
        if self.refinement:
            self.refinement.converged(workspace)
        sums: dict[int, Sums] = {i: self._learners[i].empty() for i in self._idle}
        adjoints: dict[int, Sums] = {}
        for (i, adjoint), tallies in self._tallies.items():
            if len(tallies) == 1 and tallies[0].whole:
                blank = self._learners[i].blank_adjoint if adjoint else self._learners[i].blank
                found = tree.rebuild(blank, map(np.ndarray.copy, workspace.arrays[tallies[0].edge]))
            else:
                found = self._learners[i].empty(adjoint)
                for tally in tallies:
                    tree.apply(tally.add, found, workspace[tally.edge])
            (adjoints if adjoint else sums)[i] = found
        return Statistics(float(evidence.sum()), sums, self.exact, adjoints=adjoints)

    def _disturbances(self, smoother: disturbances.DisturbancePass) -> list[Step]:
        last, start = self.phases[-1], []
        if last.after.reals:
            start = [smoother.start(last.after)]
            start += [backward.start(self.context, last)] if smoother.smooths else []
        return [*map(self.at_end, start), *self.sweep(smoother.sends, reverse=True)]


def _query(tally: Tally) -> Query:
    each = tally.instance
    return Query(str(each), each.reals, each.discretes, each.steps, functools.partial(_add, tally))


def _add(tally: Tally, belief: Edge, _: Edge | None) -> list[Send]:
    """Return the sends that add an instance's statistics under its joint belief."""
    instance, sends, beliefs = tally.instance, [], {}
    if instance.reals:
        view = Arrays(lambda pair: family_of(belief).label(pair[0]))
        rooted = Edge(f"posterior({instance})", view=view)
        sends.append(wire("factor the covariance", _rooted, [belief], rooted))
        for slot, chosen in spans({slot: slot.size for slot in instance.reals}).items():
            beliefs[slot] = Derived(lambda pair, chosen=chosen: pair[1][chosen], rooted)
    weight = Derived(lambda joint: joint.weights and joint.weights.values, belief)
    return [*sends, tally.send(tally.learner.occurrence, [weight], beliefs)]


def _rooted(joint: Joint) -> tuple[Joint, Gaussian]:
    assert joint.moments is not None
    return joint, rooted(joint.moments.mean, joint.moments.cov)
