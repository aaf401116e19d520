"""The beliefs of a chain that the debugger has stopped part of the way."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Access
from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced.families import ForwardFamily
from factorgraph.layout.sliced.grounding import Grounding
from factorgraph.layout.sliced.messages import averaged, nothing_more
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.messages import discrete
from factorgraph.results.beliefs import Axis, Belief, DiscreteBelief, GaussianBelief, pointwise
from factorgraph.schedules.base import Rerun
from factorgraph.stepping.cursor import Cursor
from factorgraph.stepping.sites import AFTER, Address
from factorgraph.variables import Variable

if TYPE_CHECKING:
    from factorgraph.schedules.chain.beliefs import BeliefBinding


def belief_so_far(
    binding: "BeliefBinding",
    cursor: Cursor,
    variable: Variable,
    asked: Mapping[str, int],
    rerun: Rerun,
) -> Belief:
    """Return the filtered belief at one step, or the smoothed one once the backward pass is there.

    The step and the member of a batch are those `asked` for, or else the cursor's own.
    """
    sites, latest, along = cursor.sites, cursor.latest(), binding.grounding.along
    known = {**(latest.position if latest else {}), **asked}
    position = {dim: known.get(dim, 0) for dim in (*binding.grounding.batch, along)}
    frontiers = {e: e.view.frontier for e in sites.writers if isinstance(e.view, ForwardFamily)}
    # Passes that refine overwrite the messages, so the belief then takes a run of its own.
    leaving = sites.last_write(
        list(frontiers), position, cursor.at if binding.refinement else (AFTER,)
    )
    if leaving is None or leaving[0][:-1] > cursor.at:
        raise ScheduleError(
            f"No message has reached {along} {position[along]} yet, so there is no belief about "
            f"{variable.name!r} there. Go on with run.until({along}={position[along]})."
        )
    if not binding.refinement and (answer := binding.answers.get(variable.name)):
        own = {dim: i for dim, i in position.items() if answer.timed or dim != along}
        ready = sites.last_write(list(answer.edges.values()), own, (AFTER,))
        forward, frontier = leaving[1].edge.at(position), frontiers[leaving[1].edge]
        with cursor.trial():
            cursor.advance((*leaving[0][:-1], AFTER))
            if ready and ready[0][:-1] <= cursor.at:
                cursor.advance(ready[0])
                return pointwise(answer.belief(cursor.problem, cursor.workspace), position)
            if ready and answer.timed:
                _turn_around(cursor, position, forward, frontier, ready[0])
                return pointwise(answer.belief(cursor.problem, cursor.workspace), position)
            if found := _at_frontier(cursor, binding.grounding, variable, forward, frontier):
                return found
    # This run does not find the belief: it is about a gap in the data, say.
    how = binding.how
    if not any(s.backward and sites.nearest(s, position, cursor.at, False) for s in sites.all):
        how = dataclasses.replace(how, smoother=None)
    problem = cursor.problem.uncertain([variable.name])
    other = how.bind(problem, [[variable]])
    return pointwise(other.answers[variable.name].belief(problem, rerun(other, problem)), position)


def _turn_around(
    cursor: Cursor, position: dict[str, int], forward: Access, frontier: Frontier, goal: Address
) -> None:
    """Send one slice's backward messages, as if the series ended there unless one has come."""
    sites, saved = cursor.sites, []
    backward = [edge for edge in sites.writers if sites.against(edge) is forward.edge]
    if backward and not sites.last_write(backward, position, cursor.at):
        access = backward[0].at(position)
        saved.append((access, cursor.read(access)))
        cursor.write(access, nothing_more(frontier, cursor.read(forward)))
    try:
        first = next(site for site in sites.all if site.loops == sites[goal].loops)
        cursor.jump(first.address(position))
        cursor.advance(goal)
    finally:
        for access, old in saved:
            cursor.write(access, old)


def _at_frontier(
    cursor: Cursor, grounding: Grounding, variable: Variable, forward: Access, frontier: Frontier
) -> Belief | None:
    """Return a variable's part of a forward message, if that holds all its members."""
    slots = grounding.slots(variable)
    if not set(slots) <= set(frontier.slots):
        return None
    weights, state, _ = cursor.read(forward)
    weights = weights and discrete.probabilities(weights)

    def member(slot: Any) -> Any:
        if variable.kind == "discrete":
            return weights.marginal((slot,)).values
        return averaged(state.moments().part(frontier.spans[slot]), frontier.modes, weights, ())

    sizes = grounding.sizes
    plates = {dim: sizes[dim] for dim in variable.over if dim in sizes}
    found = tree.apply(
        lambda *each: np.reshape(each, (*plates.values(), *each[0].shape)), *map(member, slots)
    )
    dims, axes, axis = tuple(plates), cursor.problem.axes, Axis(variable.name, variable.labels)
    if variable.kind == "discrete":
        return DiscreteBelief(dims, axes, [axis], found)
    return GaussianBelief(dims, axes, axis, found.mean, found.cov, free=found.free)
