"""The backward pass that picks one state for each discrete slot: the best, or a draw."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.program import Access, Send, Shift
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import Backward, at_states, backward_message
from factorgraph.layout.sliced.slices import Frontier, Slice
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Axes, Potential, Weights
from factorgraph.messages.gaussian import Moments, Rooted
from factorgraph.schedules.chain.sends import backward
from factorgraph.schedules.chain.sends.families import states
from factorgraph.schedules.chain.sends.work import Context, SliceWork

#: Gives a new source of uniform numbers, one a step; or None, to take the best state.
Chance = Callable[[], Any]


def chosen(context: Context, frontier: Frontier, shift: int = 0) -> Access:
    """Return the states picked for a frontier's discrete slots."""
    like = {slot: Spec((), int) for slot in frontier.discretes}
    edge = context.store.edge("chosen", frontier, like, 2, states(context.store.labels))
    return edge.at({context.store.along: Shift(shift)})


def start(context: Context, phase: Slice, chance: Chance) -> Send:
    """Return the send that picks the last frontier's states."""
    return wire(
        "pick the last states",
        lambda message, uniform: discrete.choose([message.weights], {}, uniform),
        [context.store.forward(phase.after), chance()],
        chosen(context, phase.after),
    )


def traced_back(
    context: Context, phase: Slice, chance: Chance, result: Callable[[Slot], Access], merges: bool
) -> list[Send]:
    """Return the sends that extend the picked states through a slice, into `result`.

    Where a chain `merges` components, the later modes no longer tell which of them the later data
    favour. The pass then carries the posterior of the reals given the states drawn so far, and
    weighs each component by it: Rao-Blackwellised backward simulation.
    """
    work, reals = SliceWork(context, phase), None
    if merges:
        reals = backward.conditioned(work, backward.arriving(context, phase), "ep")
    else:
        for clique in phase.cliques:
            work.condition(clique)
    steps, rest = work.sum_out(work.tables, work.final_axes)
    picked: Any = chosen(context, phase.after) if phase.after.discretes else {}
    groups = [[work.tables[i].value for i in step.inputs] for step in steps]
    if not set(work.final_axes) <= set(phase.after.discretes):
        groups.append(
            [
                *(work.tables[i].value for i in rest),
                *([work.membership()] if phase.component else []),
                *([reals.density] if reals and reals.density else []),
            ]
        )
    for tables in reversed(groups):
        picked = work.send(
            "states", "pick", _choose, [tables, picked, chance()], states(work.labels)
        )
    for slot in phase.fresh:
        if not context.port_inputs.grounding.is_real(slot):
            state = Derived(lambda states, slot=slot: states[slot], picked)
            work.sends.append(
                wire("record", lambda code: code, [state], result(slot), bookkeeping=True)
            )
    earlier = context.store.earlier(phase)
    if reals and phase.carried and earlier.reals:
        moments, _, modes = reals.queried_moments[phase.carried]
        leaving = functools.partial(_given_states, earlier, modes)
        args = [picked, reals.rooted or moments]
        work.sends.append(wire("pass backward", leaving, args, context.store.backward(earlier, -1)))
    if earlier.discretes:
        rule = functools.partial(_renamed, earlier.discretes)
        work.sends.append(wire("pass backward", rule, [picked], chosen(context, earlier, -1)))
    return work.sends


def _choose(
    tables: Sequence[Potential], picked: dict[Slot, Array], uniform: Array
) -> dict[Slot, Array]:
    return discrete.choose(tables, picked, uniform)


def _renamed(slots: Sequence[Slot], picked: dict[Slot, Array]) -> dict[Slot, Array]:
    return {slot: picked[slot.older()] for slot in slots}


def _given_states(
    earlier: Frontier, modes: Axes, picked: dict[Slot, Array], parts: Moments | Rooted
) -> Backward:
    """Return the backward message given the picked states. `parts` start with the source."""
    if isinstance(parts, Moments):
        parts = at_states(parts.part(slice(earlier.size)), modes, picked)
    certain = np.ones(())
    for slot in earlier.discretes:
        certain = certain[..., None] * (np.arange(slot.size) == picked[slot.older()])
    return backward_message(earlier, Weights((), certain) if earlier.discretes else None, parts)
