"""The sends that both passes start a slice with: its factors, its conditioning and its sums."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine.control import steady
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, Sender, wire
from factorgraph.factor import Factor
from factorgraph.families import Arrays
from factorgraph.families.discrete import TableFamily
from factorgraph.families.gaussian import PredictionFamily, UpdateFamily
from factorgraph.layout.sliced import ordering
from factorgraph.layout.sliced.cliques import SliceClique
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import realigned, settling, shape
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.sliced.slices import Slice
from factorgraph.layout.sliced.store import Store
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Axes, union
from factorgraph.messages.gaussian import OWN, Gaussian, Root, gaussian
from factorgraph.ports import prediction_error
from factorgraph.schedules.chain.sends import plates, rules
from factorgraph.schedules.chain.sends.families import LogDensityFamily, TiltFamily, reading_names
from factorgraph.schedules.chain.sends.lines import KeptLines
from factorgraph.schedules.chain.sends.plates import Plate
from factorgraph.schedules.collapse import Collapse


@dataclass
class Context:
    """What all the slices of one bound chain have in common.

    `by_max` maximises over discrete slots in place of summing. With `noise`, each Gaussian factor
    is shifted by a draw of its own noise, which makes the posterior mean a posterior sample. With
    `draws`, which gives an edge of so many standard normals, the backward pass draws the reals.
    With `lines`, it does not fit nonlinear factors again.
    `ahead` has, for some instances, what later readings say about them; see `refinement`.
    The readings of `voters` may outvote earlier ones; see `messages.votes`.
    """

    port_inputs: PortInputs
    store: Store
    collapse: Collapse
    by_max: bool = False
    noise: Callable[[Instance], Edge] | None = None
    draws: Callable[[int], Edge] | None = None
    lines: KeptLines | None = None
    groups: dict[range, Edge] = field(default_factory=dict)
    ahead: dict[tuple[tuple[Instance, ...], Axes], Derived] = field(default_factory=dict)
    voters: Sequence[tuple[Instance, ...]] = ()


class SliceTable(NamedTuple):
    """A `Potential` that some send computes, and its axes."""

    axes: Axes
    value: Any


def part(message: Any, name: str) -> Derived:
    """Return one field of a message."""
    return Derived(lambda value: getattr(value, name), message)


class SliceWork(Sender):
    """Builds the sends of a slice up to its discrete sums. Both passes start this way."""

    def __init__(self, context: Context, phase: Slice) -> None:
        self.context, self.phase, self.labels = context, phase, context.store.labels
        super().__init__()
        self.tables: list[SliceTable] = []
        self.updates: dict[SliceClique, Edge] = {}
        #: For each clique: counts of the flat entries that were fixed before its update.
        self.resolved: dict[SliceClique, list[Any]] = {clique: [] for clique in phase.cliques}
        #: The `Tilt` of each instance, or plate of them, that has a `reweighted` rule.
        self.tilts: dict[tuple[Instance, ...], Edge] = {}
        self.modes = {clique: clique.modes for clique in phase.cliques}
        #: The number of the table that holds each clique's likelihood.
        self.likelihoods: dict[SliceClique, int] = {}
        self.arriving = context.store.forward(context.store.earlier(phase), -1)
        #: The votes that leave the slice.
        self.votes: Any = None
        if context.store.votes and phase.steps.start:
            self.votes = part(self.arriving, "votes")
        self._discrete_factors()

    def add_table(self, axes: Axes, value: Any) -> int:
        """Add a potential to those that the slice multiplies, and return its number."""
        self.tables.append(SliceTable(axes, value))
        return len(self.tables) - 1

    def condition(
        self,
        clique: SliceClique,
        queried: Sequence[Hashable] = (),
        later: Any = None,
        state: Any = None,
        past: int = 0,
    ) -> Edge:
        """Apply a clique's factors and readings. `queried` get their smoothing conditional."""
        modes, kept = self.modes[clique], self.phase.after.reals if clique.carried else ()
        vectors = (
            self._arriving_vectors(modes, state, rules.PAST in queried) if clique.carried else {}
        )
        readings: dict[Hashable, rules.Reading] = {}
        priors, jumps = {}, []
        for kind, subject in clique.moves if self.context.noise else plates.moves(clique, kept):
            if kind in ("tilt", "correct") and subject.factor.has.reweighted:
                vectors = self._read_early(clique, vectors, readings)
                if (members := plates.members(subject)) in self.context.voters:
                    priors[members] = self._ports(members, modes, vectors)
                jumps += [members] * (kind == "correct")
                vectors = self._reweigh(clique, kind, subject, vectors)
            elif isinstance(subject, Plate):
                vectors[subject], readings[subject] = self._plate(
                    subject, kind == "define", modes, vectors
                )
            elif kind == "flat":
                vectors[subject] = Derived(functools.partial(rules.flat, subject, subject.size))
            elif kind == "alias":
                vectors[subject] = vectors[subject.current]
            elif kind == "observe":
                port_inputs, key = self.context.port_inputs, ("reading", subject)
                vectors[key] = Derived(
                    lambda a, b: a - b, vectors[subject], port_inputs.data(subject)
                )
                readings[key] = _reading(
                    port_inputs.data(subject), port_inputs.seen(subject), modes
                )
                vectors[subject] = Derived(rules.read, vectors[subject], *readings[key])
            elif kind == "tilt":
                vectors = self._tilt(subject, modes, vectors)
            elif kind == "define":
                vectors[subject.defines] = self._defined(subject, modes, vectors)
            else:
                vectors[subject], readings[subject] = self._residual(subject, modes, vectors)
        if priors and len(priors) == len(self.context.voters):
            vectors = self._vote(modes, priors, jumps, vectors, kept)
        # A lag from before the start of the series is a constant that nothing reads.
        padding = {slot: Derived(Gaussian.of, np.zeros(slot.size)) for slot in kept}
        args = (
            [(vectors[key], reading) for key, reading in readings.items()],
            [(padding | vectors)[slot] for slot in kept],
            [vectors[key] for key in queried],
            len(modes),
            later,
            past,
            clique.independent_readings,
        )
        name = f"update({', '.join(map(str, kept or clique.slots))})"
        view = UpdateFamily(self.labels, modes, kept, lambda: reading_names(self.labels, readings))
        update = self.updates[clique] = self.send(
            name, "condition on the readings", rules.update, args, view
        )
        likelihood = Derived(functools.partial(rules.table, modes), part(update, "log_likelihood"))
        self.likelihoods[clique] = self.add_table(modes, likelihood)
        return update

    def sum_out(self, tables: list[SliceTable], keep: Axes) -> tuple[list[ordering.Sum], list[int]]:
        """Add sends that sum all but `keep` out of `tables`, appending each result to them."""
        ordering.require_room(keep)
        steps, rest = ordering.sums([table.axes for table in tables], keep)
        rule, verb = (
            (discrete.max_out, "maximise") if self.context.by_max else (discrete.sum_out, "sum")
        )
        for inputs, kept in steps:
            gone = [axis for axis in union(*(tables[i].axes for i in inputs)) if axis not in kept]
            edge = self.send(
                f"sum({', '.join(map(str, kept))})",
                f"{verb} over {', '.join(map(str, gone))}",
                functools.partial(rule, keep=kept),
                [[tables[i].value for i in inputs]],
                TableFamily(self.labels),
            )
            tables.append(SliceTable(kept, edge))
        return steps, rest

    @property
    def final_axes(self) -> Axes:
        """The discrete slots that stay joint to the end of the slice, before any new component."""
        phase, carried = self.phase, self.phase.carried
        leaving = [slot for slot in phase.after.discretes if slot not in phase.component]
        return union(self.modes[carried] if carried else (), leaving)

    def groups(self) -> Edge:
        """Return the edge that records which new component each old one joined."""
        phase, store = self.phase, self.context.store
        assert phase.carried is not None
        like, ring = (
            Spec(shape(phase.carried.modes), int),
            {store.along: store.history} if store.history else {},
        )
        modes = phase.carried.modes
        edge = Edge(
            "groups",
            like,
            (store.along,) * (len(phase.steps) > 1),
            ring=ring,
            view=Arrays(lambda group: {"group": self.labels.array(group, modes)}),
        )
        return self.context.groups.setdefault(phase.steps, edge)

    def membership(self) -> Derived:
        """Return the potential that ties the new component to the old ones."""
        assert self.phase.carried is not None
        axes = self.phase.component + self.phase.carried.modes
        return Derived(functools.partial(rules.membership, axes), self.groups())

    def _discrete_factors(self) -> None:
        phase, port_inputs = self.phase, self.context.port_inputs
        before, view = phase.before.discretes, TableFamily(self.labels)
        if before:
            renamed = Derived(lambda m: replace(m.weights, axes=before), self.arriving)
            self.add_table(before, renamed)
        for each in plates.tables(phase.tables):
            members, density = plates.members(each), LogDensityFamily(self.labels)
            axes = members[0].discretes
            ports = self._ports(members, axes, {})
            rule = functools.partial(rules.log_table, each.factor, axes, ports.pop("members", 0))
            edge = self.send(str(each), "log density", rule, [ports], density, each.factor)
            self.add_table(axes, edge)
        fresh = [slot for slot in phase.fresh if not port_inputs.grounding.is_real(slot)]
        for slot in fresh:
            if slot.name in port_inputs.grounding.observed:
                rule = functools.partial(rules.evidence, (slot,))
                self.add_table(
                    (slot,),
                    self.send(f"evidence({slot})", "read", rule, [port_inputs.data(slot)], view),
                )
        for slot in phase.aliases:
            if not port_inputs.grounding.is_real(slot):
                self._constant((slot.current, slot), np.where(np.eye(slot.size), 0.0, -np.inf))
        covered = set(union(*(table.axes for table in self.tables)))
        for slot in union(fresh, phase.after.discretes):
            if slot in fresh and slot not in covered:
                self._constant((slot,), np.zeros(slot.size))
            elif slot not in covered and slot not in phase.component:  # a lag from before the start
                self._constant((slot,), np.where(np.arange(slot.size), -np.inf, 0.0))

    def _constant(self, axes: Axes, log_weights: np.ndarray) -> None:
        self.add_table(axes, Derived(functools.partial(rules.table, axes, log_weights)))

    def _arriving_vectors(self, modes: Axes, state: Any, with_source: bool) -> dict[Hashable, Any]:
        before = self.phase.before
        if not before.reals:
            return {}
        state = state or Derived(
            lambda message: realigned(settling(message.state, modes), before.modes, modes),
            self.arriving,
        )
        vectors: dict[Hashable, Any] = (
            {rules.PAST: Derived(rules.source_of, state)} if with_source else {}
        )
        for slot, span in before.spans.items():
            vectors[slot] = Derived(functools.partial(_component, span), state)
        return vectors

    def _predict(
        self, instance: Instance, modes: Axes, vectors: dict[Any, Any], out: Any = None
    ) -> Edge:
        factor, noise, port_inputs = instance.factor, self.context.noise, self.context.port_inputs
        ports = port_inputs.ports(instance, modes, vectors, without=factor.child)
        slot = instance.defines
        if out is None and slot and slot.name in port_inputs.grounding.observed:
            out = port_inputs.data(slot)
        kind, forward = factor.predictor(given=out is not None)
        if kind == "forward_given":
            ports[factor.child or ""] = Derived(lambda value: gaussian(value).mean, out)
        if self.context.lines and factor.has.linearised and not modes:
            ports |= self.context.lines.port(self.phase, instance, ports, vectors, self.sends)
        rule = functools.partial(_forward, forward, instance)
        view = PredictionFamily(self.labels, modes, slot or "out")
        name = f"{instance} -> {slot or factor.ports[factor.child or '']}"
        return self.send(name, "predict", rule, [ports, noise and noise(instance)], view, factor)

    def _defined(self, instance: Instance, modes: Axes, vectors: dict[Any, Any]) -> Any:
        port_inputs, slot = self.context.port_inputs, instance.defines
        found = self._predict(instance, modes, vectors)
        if slot and instance.factor.counts and slot.name in port_inputs.grounding.observed:
            return Derived(rules.read, found, port_inputs.data(slot), port_inputs.seen(slot))
        return found

    def _residual(
        self, instance: Instance, modes: Axes, vectors: dict[Any, Any]
    ) -> tuple[Derived, rules.Reading]:
        factor, port_inputs = instance.factor, self.context.port_inputs
        out = port_inputs.ports(instance, modes, vectors)[factor.child or ""]
        residual = Derived(lambda a, b: a - b, self._predict(instance, modes, vectors, out), out)
        known = factor.defines and factor.defines.variable.name in port_inputs.grounding.known
        return residual, rules.Reading(out if known else None)

    def _plate(
        self, plate: Plate, gappy: bool, modes: Axes, vectors: dict[Any, Any]
    ) -> tuple[Any, rules.Reading]:
        """Return a plate's residuals and readings. Children with gaps are added to `vectors`."""
        port_inputs, members, factor = self.context.port_inputs, plate.members, plate.factor
        ports = port_inputs.stacked(
            members, modes, vectors, without=factor.child if gappy else None
        )

        def predict(ports: dict[str, Any]) -> Gaussian:
            vector = prediction_error(factor, {factor.child or "": 0.0} | ports)
            return plates.end_to_end(vector, len(members), len(modes)).named(plate)

        view = PredictionFamily(self.labels, modes, "out")
        name = f"{plate} -> {'out' if gappy else 'residual'}"
        edge = self.send(name, "predict", predict, [ports], view, factor)
        if not gappy:
            return edge, rules.Reading()
        children: list[Any] = [each.defines for each in members]
        for i, slot in enumerate(children):
            own = Derived(lambda v, at=i * slot.size, n=slot.size: v[at : at + n], edge)
            vectors[slot] = Derived(rules.read, own, port_inputs.data(slot), port_inputs.seen(slot))
        readings = Derived(np.concatenate, [port_inputs.data(slot) for slot in children])
        seen = Derived(np.concatenate, [port_inputs.seen(slot) for slot in children])
        return Derived(lambda a, b: a - b, edge, readings), _reading(readings, seen, modes)

    def _tilt(
        self, instance: Instance, modes: Axes, vectors: dict[Any, Any]
    ) -> dict[Hashable, Any]:
        rule = functools.partial(rules.tilt, instance.factor.rules.tilted, instance)
        args = [self.context.port_inputs.ports(instance, modes, vectors), vectors]
        view = TiltFamily(self.labels, modes, instance)
        edge = self.send(str(instance), "match moments", rule, args, view, instance.factor)
        return self._tilted(edge, modes, vectors)

    def _reweigh(
        self, clique: SliceClique, kind: str, subject: Instance | Plate, vectors: dict[Any, Any]
    ) -> dict[Hashable, Any]:
        modes, factor = self.modes[clique], subject.factor
        own: Any = factor.rules.corrected if kind == "correct" else factor.rules.reweighted
        ports = self._ports(plates.members(subject), modes, vectors)
        ports["ahead"] = self.context.ahead.get((plates.members(subject), modes))
        rule = functools.partial(rules.reweigh, own, (kind, subject))
        view = TiltFamily(self.labels, modes, subject)
        edge = self.send(str(subject), "match moments", rule, [ports, vectors], view, factor)
        self.tilts[plates.members(subject)] = edge
        self.resolved[clique].append(part(edge, "resolved"))
        return self._tilted(edge, modes, vectors)

    def _ports(self, members: Sequence[Instance], modes: Axes, vectors: dict[Any, Any]) -> Any:
        return plates.ports(self.context.port_inputs, members, modes, vectors)

    def _vote(
        self,
        modes: Axes,
        priors: dict[Any, Any],
        jumps: list[Any],
        vectors: dict[Any, Any],
        kept: Axes,
    ) -> dict[Hashable, Any]:
        voters = self.context.voters
        rule = functools.partial(rules.vote, [each[0].factor for each in voters], kept)
        ports = [(priors[each], self._ports(each, modes, vectors)) for each in voters]
        steps = [
            Derived(functools.partial(_argument, x[0].factor), self._ports(x, modes, vectors))
            for x in jumps
        ]
        tilt, view = Edge("outvoted", view=TiltFamily(self.labels, modes, None)), Arrays()
        args, self.votes = [self.votes, ports, steps, vectors], Edge("votes", view=view)
        self.sends.append(wire("count the outliers", rule, args, (tilt, self.votes)))
        return self._tilted(tilt, modes, vectors)

    def _read_early(
        self, clique: SliceClique, vectors: dict[Any, Any], readings: dict[Hashable, rules.Reading]
    ) -> dict[Hashable, Any]:
        """Condition on any waiting `readings` now, and take them off the list."""
        if not readings:
            return vectors
        modes, rest = self.modes[clique], {k: x for k, x in vectors.items() if k not in readings}
        waiting = [(vectors[key], readings.pop(key)) for key in list(readings)]
        rule = functools.partial(rules.reweigh, rules.read_early, "readings")
        args = [{"readings": waiting, "rivals": len(modes)}, rest]
        view = TiltFamily(self.labels, modes, None)
        edge = self.send("readings", "condition on the readings", rule, args, view)
        self.resolved[clique].append(part(edge, "resolved"))
        return self._tilted(edge, modes, rest)

    def _tilted(self, edge: Edge, modes: Axes, vectors: dict[Any, Any]) -> dict[Hashable, Any]:
        """Add a `Tilt`'s mass to the tables, and return its vectors."""
        self.add_table(
            modes, Derived(functools.partial(rules.table, modes), part(edge, "log_mass"))
        )
        return {key: Derived(lambda tilt, key=key: tilt.vectors[key], edge) for key in vectors}


def _reading(value: Any, seen: Any, modes: Axes) -> rules.Reading:
    return rules.Reading(value, seen if modes else Derived(steady, seen))


def _argument(factor: Factor, ports: dict[str, Any]) -> Gaussian:
    return factor.rules.argument(**ports)


def _component(chosen: slice, state: Root) -> Gaussian:
    return Root(state.mean[..., chosen], state.root[..., chosen], state.flat).on(rules.PAST)


def _forward(
    rule: Callable[..., Gaussian], source: Hashable, ports: dict[str, Any], noise: Array
) -> Gaussian:
    vector = rule(**ports)
    if noise is not None:
        vector += np.vecmat(noise[..., : vector.roots[OWN].shape[-2]], vector.roots[OWN])
    return vector.named(source)
