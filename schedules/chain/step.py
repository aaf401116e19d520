"""A chain's slices as the program that a stream runs once for each update."""

from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Send, Shift
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import scalar
from factorgraph.layout.sliced.messages import Forward
from factorgraph.layout.sliced.slices import Slice
from factorgraph.layout.sliced.timeline import Timeline, needed
from factorgraph.schedules.chain import backward
from factorgraph.schedules.chain.backward import Smoother
from factorgraph.schedules.chain.binding import InnerPass
from factorgraph.schedules.collapse import Collapse
from factorgraph.schedules.recurrence import sliced
from factorgraph.schedules.recurrence.program import Phase
from factorgraph.variables import TIME


class ChainStep(sliced.SlicedProgram):
    """The forward pass through the new steps and, with a lag, the backward pass over the window.

    By default it finds the belief about each variable that has had no data.
    """

    def __init__(
        self,
        problem: Problem,
        collapse: Collapse,
        smoother: Smoother,
        lag: int,
        varying: frozenset[str],
        about: sliced.Questions | None,
        line: Timeline,
    ) -> None:
        self.chain = chain = RunningChain(problem, line)
        if about is None:
            about = [(v,) for v in chain.grounding.hidden if v.name not in problem.observed]
        answers = sliced.answers(chain.arrangement, about)
        chain.plan(collapse, sliced.queries(answers, line), lag + 3)
        chain.count_votes()
        for answer in answers.values():
            names = {ref.variable.name for ref in answer.refs}
            answer.flat = any(i.flat and names & {s.name for s in i.slots} for i in chain.cliques)
        slices, context = {sliced.extended(x.steps, line): x for x in chain.phases}, chain.context
        phases, (whole, gappy) = [], sliced.real_readings(chain.port_inputs)
        for steps, each in slices.items():
            sends = needed(chain.step(each, answering=not lag))
            finite = [chain.total, *whole, Derived(_moments, context.store.forward(each.after))]
            phases.append(Phase(steps, sends, "new", finite, gappy))
        if lag:
            phases += [
                Phase(steps, needed([backward.start(context, each)]), "newest")
                for steps, each in slices.items()
                if each.after.discretes or each.after.reals
            ]
            phases += [
                Phase(steps, needed(backward.smoothed(context, each, smoother)), "window")
                for steps, each in reversed(slices.items())
            ]
        reach = max([0, *(ref.delay for ref in sliced.mentions(problem.template, about))])
        super().__init__(
            problem,
            phases,
            chain.port_inputs,
            answers,
            varying,
            total=chain.total,
            evidence=chain.evidence,
            depth=lag + reach + 3,
            window=lag + 3,
            exact=chain.exact,
        )


class RunningChain(InnerPass):
    """A chain with running sums: the `total` log evidence, and the `unresolved` flat directions."""

    def __init__(self, problem: Problem, line: Timeline) -> None:
        super().__init__(problem, line, in_step=False)
        dims = self.arrangement.dims(True)
        self.unresolved = replace(self.unresolved, dims=dims)
        self.total = Edge("total log evidence", Spec(), dims, view=scalar("log_evidence"))

    def step(self, phase: Slice, answering: bool) -> list[Send]:
        """Return the forward pass through a slice, which may answer the queries too."""
        work = self.forward(phase, answering)

        def before(edge: Edge) -> Any:
            return edge.at({TIME: Shift(-1)}) if phase.steps.start else 0

        args = [before(self.unresolved), self._unread_gaps(phase)]
        carry = wire(
            "carry over",
            lambda count, gaps: count - sum(gaps),
            args,
            self.unresolved,
            bookkeeping=True,
        )
        tally = wire(
            "add", np.add, [before(self.total), self.evidence], self.total, bookkeeping=True
        )
        return [*[carry] * self.flat, *work.sends, tally]

    def _unread_gaps(self, phase: Slice) -> list[Any]:
        """Return, for the slots that start flat, counts of the gaps that no factor will read."""
        grounding, found = self.grounding, list[Any]()
        for kind, slot in (move for clique in phase.cliques for move in clique.moves):
            flat = kind == "flat" and grounding.template.refs[slot.name]
            if flat and (never := grounding.unread(slot, phase.steps)).any():
                seen = self.port_inputs.seen(slot) if slot.name in grounding.observed else np.False_
                found.append(Derived(lambda seen, never: (never & ~seen).sum(), seen, never))
        return found


def _moments(message: Forward) -> list[Array]:
    """Return the arrays that show whether the mean or the covariance overflows."""
    state = message.state
    return [] if state is None else [state.mean, state.root * state.root]
