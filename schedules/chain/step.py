"""A chain's slices as the program that a stream runs once for each update."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.control import steady
from factorgraph.engine.linalg import diagonal
from factorgraph.engine.program import Edge, Send, Shift
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import scalar
from factorgraph.layout.sliced.messages import Forward
from factorgraph.layout.sliced.slices import Slice
from factorgraph.layout.sliced.timeline import Timeline, needed
from factorgraph.messages.gaussian import SETTLED
from factorgraph.schedules.chain.binding import InnerPass
from factorgraph.schedules.chain.sends import backward
from factorgraph.schedules.chain.sends.backward import Smoother
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.collapse import Collapse
from factorgraph.schedules.recurrence import sliced
from factorgraph.schedules.recurrence.program import Phase, Repeated
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.schedules.chain.refinement import Refinement

#: Counts are matched again for this many steps after they have left the window.
REVISED = 12
#: The covariance of more reals than this costs enough to be worth holding still.
FEW_REALS = 4
#: A covariance is held once it has stayed calm for this share of the steps that it moved in.
PATIENCE = 0.25


class ChainStep(sliced.SlicedProgram):
    """The forward pass through the new steps and, with a lag, the backward pass over the window.

    By default it finds the belief about each variable that has had no data. With a lag and counts,
    each update smooths the window and some steps before it afresh, as the batch smoother would.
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
        #: How many steps before the newest an update may run again.
        self.reach = lag + REVISED * bool(lag and any(f.counts for f in problem.template.factors))
        if about is None:
            about = [(v,) for v in chain.grounding.hidden if v.name not in problem.observed]
        answers = sliced.answers(chain.arrangement, about)
        chain.plan(collapse, sliced.queries(answers, line), self.reach + 3)
        chain.count_votes()
        chain.mark_flat(answers.values())
        self.refinement: Refinement | None = None
        if (
            lag
            and not chain.context.voters
            and any(f.has.reweighted for f in problem.template.factors)
        ):
            from factorgraph.schedules.chain import refinement

            self.refinement = refinement.Refinement(chain) or None
        self._slices = {sliced.extended(x.steps, line): x for x in chain.phases}
        phases: list[Phase | Repeated] = [*self._forward(answering=not lag)]
        if self.refinement:
            phases.append(self._further(self.refinement, smoother))
        if lag:
            phases += self._back(lag, lambda each: backward.smoothed(chain.context, each, smoother))
        delay = max([0, *(ref.delay for ref in sliced.mentions(problem.template, about))])
        super().__init__(
            problem,
            phases,
            chain.port_inputs,
            answers,
            varying,
            total=chain.total,
            evidence=chain.evidence,
            depth=self.reach + delay + 3,
            window=self.reach + 3,
            sizes=chain.sizes,
            exact=chain.exact,
        )

    def _forward(self, answering: bool, again: bool = False) -> list[Phase]:
        chain, refinement, phases = self.chain, self.refinement, []
        reach = self.reach if refinement else None
        whole, gappy = sliced.real_readings(chain.port_inputs)
        for steps, each in self._slices.items():
            work = chain.step(each, answering)
            sends, leaving = work.sends, chain.context.store.forward(each.after)
            if refinement:
                sends = [
                    *[refinement.restart(each)] * (not again),
                    *sends,
                    *refinement.records(work),
                ]
            finite = [chain.total, *whole, Derived(_moments, leaving)]
            phases.append(Phase(steps, needed(sends), finite, gappy, reach))
        return phases

    def _back(self, reach: int, sends: Callable[[Slice], list[Send]]) -> list[Phase]:
        slices = self._slices.items()
        turns = [
            Phase(steps, [backward.start(self.chain.context, each)], reach=0)
            for steps, each in slices
            if each.after.slots
        ]
        return turns + [
            Phase(steps, needed(sends(x)), reach=reach, reverse=True)
            for steps, x in reversed(slices)
        ]

    def _further(self, refinement: "Refinement", smoother: Smoother) -> Repeated:
        """Return the passes that match the window's moments again, as the batch smoother does."""
        from factorgraph.schedules.chain.refinement import REFINEMENT

        back = self._back(self.reach, lambda each: refinement.back(each, smoother))
        judge = Phase(
            range(max(steps.stop for steps in self._slices)), [refinement.judge()], reach=0
        )
        phases = [*back, judge, *self._forward(False, True)]
        return Repeated(REFINEMENT, phases, refinement.settled, refinement.warn)


class RunningChain(InnerPass):
    """A chain with running sums: the `total` log evidence, and the `unresolved` flat directions.

    `waiting` is how many more steps a calm covariance must stay so, before it is held still.
    """

    def __init__(self, problem: Problem, line: Timeline) -> None:
        super().__init__(problem, line, in_step=False)
        dims = self.arrangement.dims(True)
        self.unresolved = replace(self.unresolved, dims=dims)
        self.total = Edge("total log evidence", Spec(), dims, view=scalar("log_evidence"))
        self.waiting: Edge | None = None

    def step(self, phase: Slice, answering: bool) -> ForwardWork:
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
        work.sends = [*[carry] * self.flat, *self._holding(work), tally]
        return work

    def _holding(self, work: ForwardWork) -> list[Send]:
        """Return a slice's sends, with the covariance that leaves it held still once it settles.

        Compiled code then finds the same covariance at each update, and skips the work on it. As
        the stream's state says when that is, no answer depends on what the code remembers.
        """
        store, after = self.context.store, work.phase.after
        repeats = len(work.phase.steps) > 1 and store.earlier(work.phase) == after
        if not (repeats and self.exact and after.size > FEW_REALS) or after.modes:
            return work.sends
        self.waiting = self.waiting or replace(
            self.total, name="waiting", fill=0.0, view=scalar("count")
        )
        leaving, before = store.forward(after), self.waiting.at({TIME: Shift(-1)})

        def held(send: Send) -> Send:
            args = [Derived(send.rule, *send.inputs), work.arriving, before]
            return wire(send.label, _held, args, (*send.output, self.waiting))

        return [held(send) if leaving in send.writes else send for send in work.sends]

    def _unread_gaps(self, phase: Slice) -> list[Any]:
        """Return, for the slots that start flat, counts of the gaps that no factor will read."""
        grounding, found = self.grounding, list[Any]()
        for kind, slot in (move for clique in phase.cliques for move in clique.moves):
            flat = kind == "flat" and grounding.template.refs[slot.name]
            if flat and (never := grounding.unread(slot, phase.steps)).any():
                seen = self.port_inputs.seen(slot) if slot.name in grounding.observed else np.False_
                found.append(Derived(lambda seen, never: (never & ~seen).sum(), seen, never))
        return found


def _held(found: tuple[Forward, Array], arriving: Forward, waiting: Array) -> tuple[Any, ...]:
    """Keep the arriving root in place of one that has long differed from it only by round-off."""
    (message, evidence), ready = found, steady(waiting == 0)
    assert message.state is not None and arriving.state is not None
    new, old = message.state, arriving.state.settling()
    calm = (abs(new.root - old.root) <= SETTLED * abs(diagonal(old.root))).all()
    if new.flat is not None:
        calm = calm & ~(new.flat | old.flat).any()
    new = new._replace(root=np.where(calm & ready, old.root, new.root))
    waiting = np.where(calm, np.maximum(waiting - 1, 0.0), waiting + PATIENCE)
    return message._replace(state=new), evidence, waiting


def _moments(message: Forward) -> list[Array]:
    """Return the arrays that show whether the mean or the covariance overflows."""
    state = message.state
    return [] if state is None else [state.mean, state.root * state.root]
