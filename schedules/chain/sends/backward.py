"""Beliefs within a slice, and the backward message that leaves it.

The backward pass rebuilds each slice from the forward message that reached it. That costs less
than storing the slice's conditionals would, and keeps memory to the frontier alone.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import Arrays, Family
from factorgraph.families.discrete import TableFamily
from factorgraph.families.gaussian import MixtureFamily
from factorgraph.layout.sliced import ordering
from factorgraph.layout.sliced.cliques import SliceClique
from factorgraph.layout.sliced.messages import (
    Backward,
    Forward,
    Joint,
    averaged,
    backward_message,
    nothing_more,
    realigned,
    settling,
)
from factorgraph.layout.sliced.slices import Query, Slice
from factorgraph.messages import discrete, mixture
from factorgraph.messages.discrete import Axes, Potential, Weights, union
from factorgraph.messages.elimination import Update
from factorgraph.messages.gaussian import Moments
from factorgraph.schedules.chain.sends import rules
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.chain.sends.work import Context, SliceWork, part

Smoother = Literal["ec", "ep", "kim"]


def at_frontier(phase: Slice, query: Query) -> bool:
    """Tell whether the messages that leave a slice are enough to answer a query."""
    after = phase.after
    inside = set(query.reals) <= set(after.reals) and set(query.discretes) <= set(after.discretes)
    return inside and not (query.reals and set(query.discretes) & set(phase.merged))


def queried(phase: Slice, clique: SliceClique) -> Axes:
    """Return the slots of a clique that queries need and the frontier does not give."""
    inner = [query.reals for query in phase.queries if not at_frontier(phase, query)]
    return tuple(slot for slot in union(*inner) if slot in clique.slots)


def add_scopes(work: SliceWork) -> None:
    """Make sure that the discrete slots of each query meet in one table."""
    for query in work.phase.queries:
        if not at_frontier(work.phase, query):
            clique = _home(work.phase, query)
            axes = union(query.discretes, clique.modes if clique else ())
            known = [table.axes for table in work.tables] + [i.modes for i in work.phase.cliques]
            if not any(set(axes) <= set(each) for each in known):
                work.add_table(axes, Derived(functools.partial(rules.table, axes, 0.0)))


class SlicePosterior:
    """Finds posteriors inside a slice from that of its leaving frontier.

    Parameters
    ----------
    work
        The slice, built as far as its sums.
    steps
        Those sums.
    later
        The posterior of the leaving frontier: a `Backward`.
    final
        The posterior of the discrete slots that stay joint to the end of the slice.
    queried_moments
        For each clique, the moments of its queried slots, with their slots and their modes.
    """

    def __init__(
        self,
        work: SliceWork,
        steps: Sequence[ordering.Sum],
        later: Any,
        final: Any,
        queried_moments: dict[SliceClique, tuple[Any, Axes, Axes]],
    ) -> None:
        self.work, self.later, self.final = work, later, final
        self.queried_moments = queried_moments
        first = len(work.tables) - len(steps)
        self._consumer = {i: (first + n, step) for n, step in enumerate(steps) for i in step.inputs}
        self._found: dict[tuple[int, Axes], Any] = {}

    def weights(self, axes: Axes, table: int | None = None) -> Any:
        """Return the posterior of discrete slots that lie within one table."""
        tables = self.work.tables
        if not axes:
            return None
        if table is None:
            table = next((i for i, t in enumerate(tables) if set(axes) <= set(t.axes)), -1)
        trail = [(table, axes)]
        while trail[-1] not in self._found and trail[-1][0] in self._consumer:
            result, step = self._consumer[trail[-1][0]]
            trail.append((result, step.keep))
        for key in reversed(trail):
            if key not in self._found:
                self._found[key] = self._one_down(*key)
        return self._found[table, axes]

    def _one_down(self, table: int, axes: Axes) -> Any:
        if not axes:
            return Derived(lambda: Weights((), np.ones(())))
        if table not in self._consumer:
            return Derived(lambda final: final.marginal(axes), self.final)
        result, step = self._consumer[table]
        args = [[self.work.tables[i].value for i in step.inputs], self._found[result, step.keep]]
        name, view = f"posterior({', '.join(map(str, axes))})", TableFamily(self.work.labels)
        return self.work.send(
            name, "spread back", functools.partial(discrete.spread, keep=axes), args, view
        )

    def moments(self, clique: SliceClique, slots: Sequence[Hashable], keep: Axes) -> Derived:
        """Return the moments of some queried slots for each state of `keep`."""
        parts, order, modes = self.queried_moments[clique]
        sizes = {
            key: self.work.phase.before.size if key == rules.PAST else key.size for key in order
        }
        chosen, axes = _positions(sizes, slots), union(modes, keep)
        weights = (
            None
            if set(modes) <= set(keep)
            else self.weights(axes, -1 if set(axes) <= set(self._final_axes) else None)
        )
        return Derived(lambda all_, w: averaged(all_.part(chosen), modes, w, keep), parts, weights)

    @property
    def _final_axes(self) -> Axes:
        return self.work.phase.component + self.work.final_axes

    def answer(self, query: Query, loss: Edge | None = None) -> None:
        """Add the sends that answer a query and put the answer to use."""
        phase, work = self.work.phase, self.work
        args: list[Any]
        if at_frontier(phase, query):
            rule: Any = functools.partial(_from_frontier, phase, query)
            args = [work.context.store.forward(phase.after) if query.reals else None, self.later]
        else:
            clique, rule = _home(phase, query), Joint
            args = [
                self.weights(query.discretes),
                clique and self.moments(clique, query.reals, query.discretes),
            ]
        view = MixtureFamily(work.labels, query.discretes, query.reals)
        work.sends += query.then(
            work.send(f"belief({query.name})", "combine", rule, args, view), loss
        )


def filtered(work: ForwardWork) -> None:
    """Answer a slice's queries from the forward pass alone."""
    phase, leaving = work.phase, work.context.store.forward(work.phase.after)
    axes, tables = work.final_axes, [work.tables[i].value for i in work.rest]
    final = Derived(lambda parts: discrete.probabilities(discrete.product(parts, axes)), tables)
    queried_moments = {
        clique: (
            Derived(lambda u: u.given(u.kept.prior()), update),
            queried(phase, clique),
            work.modes[clique],
        )
        for clique, update in work.updates.items()
    }
    later = Derived(
        lambda m: Backward(m.weights and discrete.probabilities(m.weights), None), leaving
    )
    readout = SlicePosterior(work, work.steps, later, final, queried_moments)
    for query in phase.queries:
        readout.answer(query, work.collapsed)


def start(context: Context, phase: Slice) -> Send:
    """Return the send that turns around at the last step, where nothing more is to come."""
    store, rule = context.store, functools.partial(nothing_more, phase.after)
    noise = context.draws(phase.after.size) if context.draws and phase.after.reals else None
    args = [store.forward(phase.after), noise]
    return wire("turn around", rule, args, store.backward(phase.after))


class Conditioned(NamedTuple):
    """A slice's reals given the later data.

    `queried_moments` is as for `SlicePosterior`. `density` is the later data's likelihood for each
    merged component, if any. `rooted` is the arriving source's posterior, if it has no modes.
    """

    queried_moments: dict[SliceClique, tuple[Any, Axes, Axes]]
    density: Any
    rooted: Any


def arriving(context: Context, phase: Slice) -> Any:
    """Return the backward message that reaches a slice."""
    if phase.after.slots:
        return context.store.backward(phase.after)
    return Derived(lambda: Backward(None, None))


def conditioned(work: SliceWork, later: Any, smoother: Smoother) -> Conditioned:
    """Add the sends that carry the `later` message to each clique's reals."""
    phase, after, store = work.phase, work.phase.after, work.context.store
    queried_moments, density, rooted = {}, None, None
    moments: Any
    for clique in phase.cliques:
        past = (rules.PAST,) if clique.carried and phase.before.reals else ()
        order, modes = past + queried(phase, clique), clique.modes
        if not (clique.carried and after.reals):
            moments = part(work.condition(clique, order), "others")
        elif not phase.merged:
            source: Any = Derived(
                lambda message, modes=modes: realigned(
                    settling(message.source, modes), after.modes, modes
                ),
                later,
            )
            apart = bool(past) and not (modes or work.context.draws)
            update = work.condition(clique, order, source, past=phase.before.size * apart)
            moments = part(update, "others")
            if apart:
                rooted, order = part(update, "past"), order[1:]
        else:
            modes = phase.component + modes
            rule = functools.partial(_unmerge, after.modes, modes, smoother == "ep")
            args: list[Any] = [work.condition(clique, order), store.forward(after), later]
            args.append(work.membership() if phase.component else None)
            split = work.send(
                "components", "undo the collapse", rule, args, _components_family(work, modes)
            )
            moments, density = (
                Derived(lambda pair: pair[0], split),
                Derived(lambda pair: pair[1], split),
            )
        if work.context.draws and order:
            size = phase.before.size * len(past) + sum(slot.size for slot in queried(phase, clique))
            args = [moments, work.context.draws(size)]
            moments = work.send("draws", "draw given the later draws", rules.drawn, args, None)
        queried_moments[clique] = (moments, order, modes)
    return Conditioned(queried_moments, density, rooted)


def smoothed(context: Context, phase: Slice, smoother: Smoother) -> list[Send]:
    """Return the backward pass through a slice; see `ForwardBackward` for the smoothers."""
    work, store, later = SliceWork(context, phase), context.store, arriving(context, phase)
    add_scopes(work)
    queried_moments, density, rooted = conditioned(work, later, smoother)
    steps, rest = work.sum_out(work.tables, work.final_axes)
    readout = SlicePosterior(
        work, steps, later, _final(work, rest, later, density, smoother != "kim"), queried_moments
    )
    for query in phase.queries:
        readout.answer(query)
    earlier, before = store.earlier(phase), phase.before
    if before.slots:
        weights = readout.weights(before.discretes, 0)
        source = rooted or (
            readout.moments(phase.carried, [rules.PAST], before.modes)
            if phase.carried and before.reals
            else None
        )
        leaving = functools.partial(backward_message, earlier)
        work.sends.append(
            wire("pass backward", leaving, [weights, source], store.backward(earlier, -1))
        )
    return work.sends


def _final(work: SliceWork, rest: list[int], later: Any, density: Any, correct: bool) -> Any:
    """Return the posterior of the slots that stay joint to the end of the slice."""
    phase, weights = work.phase, part(later, "weights")
    axes = phase.component + work.final_axes
    if set(axes) == set(phase.after.discretes):
        return weights
    tables = {i: work.tables[i].value for i in rest}
    if density is not None and phase.carried is not None:
        own = work.likelihoods[phase.carried]
        if correct:
            tables[-1] = density
        else:  # Kim's weights leave out what the reals say, short of impossibility
            tables[own] = Derived(
                lambda t: Potential(t.axes, np.where(t.values > -np.inf, 0.0, -np.inf)), tables[own]
            )
    parts = [*tables.values(), *([work.membership()] if phase.component else [])]
    name, rule = f"posterior({', '.join(map(str, axes))})", functools.partial(rules.reopen, axes)
    return work.send(name, "weigh the components", rule, [parts, weights], TableFamily(work.labels))


def _unmerge(
    kept: Axes,
    modes: Axes,
    dividing: bool,
    update: Update,
    whole: Forward,
    later: Backward,
    assigned: Potential | None,
) -> tuple[Moments, Potential]:
    merged, smoothed = (realigned(each, kept, modes) for each in (whole.state, later.source))
    member = np.True_ if assigned is None else assigned.values == 0
    source, density = mixture.split(update.kept, merged, smoothed, dividing, member)
    return update.given(source), rules.table(modes, density)


def _components_family(work: SliceWork, modes: Axes) -> Family:
    return Arrays(lambda pair: {"log_density": work.labels.array(pair[1].values, modes)})


def _from_frontier(phase: Slice, query: Query, forward: Forward, later: Backward) -> Joint:
    after, keep = phase.after, query.discretes
    weights = later.weights.marginal(keep) if later.weights and keep else None
    if not query.reals:
        return Joint(weights, None)
    assert forward.state is not None
    chosen = _positions({slot: slot.size for slot in after.reals}, query.reals)
    state = settling(forward.state, after.modes)
    state = state._replace(mean=state.mean[..., chosen], root=state.root[..., chosen])
    shares = later.weights and later.weights.marginal(union(after.modes, keep))
    return Joint(
        weights,
        averaged(state.moments(settling(later.source, after.modes)), after.modes, shares, keep),
    )


def _home(phase: Slice, query: Query) -> SliceClique | None:
    return next((i for i in phase.cliques if query.reals and query.reals[0] in i.slots), None)


def _positions(sizes: dict[Any, int], wanted: Sequence[Hashable]) -> Any:
    """Return where some vectors lie among others that are end to end: a slice, if they adjoin."""
    places = spans(sizes)
    found = [places[key].start + i for key in wanted for i in range(sizes[key])]
    run = range(found[0], found[0] + len(found))
    return slice(run.start, run.stop) if found == list(run) else found
