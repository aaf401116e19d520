"""The forward pass through a slice: from its sums and its collapse to the message that leaves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge
from factorgraph.engine.tree import Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.layout.sliced.cliques import SliceClique
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import realigned
from factorgraph.layout.sliced.slices import Frontier, Slice
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Potential, union
from factorgraph.messages.gaussian import Root
from factorgraph.schedules.chain.sends import rules
from factorgraph.schedules.chain.sends.families import CollapseFamily
from factorgraph.schedules.chain.sends.work import SliceWork, part
from factorgraph.schedules.collapse import Capacity


class ForwardWork(SliceWork):
    """The forward pass through a slice, from the arriving message to the one that leaves."""

    #: The edge of the slice's `rules.Collapsed`, if anything collapses.
    collapsed: Edge | None = None

    def finish(
        self, evidence: Access, queried: Callable[[SliceClique], Sequence[Slot]] = lambda _: ()
    ) -> None:
        """Add every send. The slice's log evidence goes to `evidence`."""
        phase, context, carried = self.phase, self.context, self.phase.carried
        mixed = (
            self._mix_early(carried)
            if carried and context.collapse.early and phase.merged
            else None
        )
        for clique in phase.cliques:
            self.condition(clique, queried(clique), state=mixed if clique.carried else None)
        self.steps, self.rest = self.sum_out(self.tables, self.final_axes)
        tables, state, assigned = [self.tables[i].value for i in self.rest], None, None
        if carried and phase.after.reals:
            state, assigned = self._collapse(carried, tables)
        close = functools.partial(_close, phase, context.by_max, context.store.votes)
        outputs = (context.store.forward(phase.after), evidence)
        self.sends.append(
            wire("pass forward", close, [tables, assigned, state, self.votes], outputs)
        )

    def _mix_early(self, clique: SliceClique) -> Derived:
        """Merge the arriving components for each state of the new modes, as the IMM filter does."""
        before, after = self.phase.before, self.phase.after
        modes = self.modes[clique] = union(
            clique.selectors, (m for m in clique.modes if m in after.modes)
        )
        both, tables = union(modes, before.modes), list(self.tables)
        _, rest = self.sum_out(tables, both)

        def mix(message: Any, parts: list[Potential]) -> rules.Collapsed:
            weights = discrete.product(parts, both)
            return rules.collapse(
                both,
                modes,
                self.context.by_max,
                weights,
                None,
                realigned(message.state, before.modes, both),
            )

        view = CollapseFamily(self.labels, modes, before.reals)
        self.collapsed = self.send(
            "mixed",
            "mix for each new mode",
            mix,
            [self.arriving, [tables[i].value for i in rest]],
            view,
        )
        return part(self.collapsed, "state")

    def _collapse(self, clique: SliceClique, tables: list[Any]) -> tuple[Derived, Derived | None]:
        phase, policy, modes = self.phase, self.context.collapse, self.modes[clique]
        kept, parts, assigned = phase.after.modes, part(self.updates[clique], "kept"), None
        if set(modes) <= set(kept):
            return Derived(functools.partial(realigned, axes=modes, onto=kept), parts), None
        weights = Derived(discrete.product, tables)
        if isinstance(policy, Capacity) and phase.component:
            rule = functools.partial(rules.groups, policy, modes, kept[1:])
            self.sends.append(wire(f"choose by {policy}", rule, [weights, parts], self.groups()))
            assigned = self.membership()
        rule = functools.partial(rules.collapse, phase.component + modes, kept, self.context.by_max)
        gone = ", ".join(str(mode) for mode in modes if mode not in kept)
        view = CollapseFamily(self.labels, kept, phase.after.reals, self.updates[clique], modes)
        self.collapsed = self.send(
            "collapsed", f"collapse over {gone}", rule, [weights, assigned, parts], view
        )
        return part(self.collapsed, "state"), assigned


def _close(
    phase: Slice,
    by_max: bool,
    like: Tree,
    tables: list[Potential],
    assigned: Potential | None,
    state: Root | None,
    votes: Tree,
) -> Tree:
    every = tables if assigned is None else [*tables, assigned]
    message, evidence = rules.close(phase.after, by_max, every, state)
    if assigned is not None:  # what is pruned counts too
        evidence = rules.close(Frontier(), by_max, tables, None)[1]
    if like is not None:
        message = message._replace(votes=votes or tree.apply(lambda x: np.zeros(x.shape), like))
    return message, evidence
