"""What crosses from one slice to the next, and the phases in which slices are all alike."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from factorgraph import memory
from factorgraph.engine.linalg import spans
from factorgraph.engine.program import Edge, Send
from factorgraph.layout.sliced.cliques import SliceClique, cliques
from factorgraph.layout.sliced.grounding import ONCE, Grounding, Instance, Slot
from factorgraph.layout.sliced.policy import Capacity, Collapse
from factorgraph.messages.discrete import Axes, union

#: The name of the axis that tells apart the components kept by `Prune` or `Merge`.
COMPONENT = "mixture component"
#: Roughly how many arrays of a mixture's full size are alive while a slice is worked on.
WORKING_COPIES = 12
#: Roughly what planning takes for each slot of each phase.
SLOT_BYTES = 1000


@dataclass(frozen=True, eq=False)
class Query:
    """A joint belief wanted at some steps, and the sends that put it to use.

    ``then(belief, loss)`` gets two local edges: a `messages.Joint`, and the slice's `mixture.Loss`
    (None if nothing collapses).
    """

    name: str
    reals: tuple[Slot, ...]
    discretes: tuple[Slot, ...]
    steps: range
    then: Callable[[Edge, Edge | None], list[Send]]


@dataclass(frozen=True)
class Frontier:
    """The slots in the joint message that leaves a slice. Its Gaussian has an axis a mode."""

    discretes: Axes = ()
    reals: Axes = ()
    modes: Axes = ()
    flat: bool = False

    def older(self) -> "Frontier":
        """Return the frontier as the next slice names it."""
        groups = (self.discretes, self.reals, self.modes)
        discretes, reals, modes = (tuple(slot.older() for slot in group) for group in groups)
        return Frontier(discretes, reals, modes, self.flat)

    @property
    def slots(self) -> Axes:
        """All the slots; none if nothing crosses."""
        return (*self.discretes, *self.reals)

    @property
    def spans(self) -> dict[Slot, slice]:
        """Where each real slot lies in the Gaussian."""
        return spans({slot: slot.size for slot in self.reals})

    @property
    def size(self) -> int:
        """The number of real components."""
        return sum(slot.size for slot in self.reals)


@dataclass(frozen=True)
class Slice:
    """Everything that happens at each of some steps.

    Attributes
    ----------
    before, after
        The frontier that arrives, in this slice's names, and the one that leaves.
    fresh
        The hidden slots that first exist here.
    aliases
        Slots of `after` that are pinned copies of a current slot.
    tables
        The instances that read no hidden real.
    cliques
        The groups of hidden reals that are independent given the discrete slots.
    """

    steps: range
    before: Frontier
    after: Frontier
    fresh: tuple[Slot, ...]
    aliases: tuple[Slot, ...]
    tables: tuple[Instance, ...]
    cliques: tuple[SliceClique, ...]
    queries: tuple[Query, ...]

    @property
    def carried(self) -> SliceClique | None:
        """The clique that the frontier's reals belong to."""
        return next((clique for clique in self.cliques if clique.carried), None)

    @property
    def merged(self) -> Axes:
        """The modes that the collapse at the end of the slice removes."""
        modes = self.carried.modes if self.carried and self.after.reals else ()
        return tuple(mode for mode in modes if mode not in self.after.modes)

    @property
    def component(self) -> Axes:
        """The new component axis, if the collapse makes one."""
        return tuple(mode for mode in self.after.modes if mode.name == COMPONENT and mode.lag == 0)


class Slicer:
    """Walks along the series, and cuts it into phases wherever anything changes."""

    def __init__(self, grounding: Grounding, collapse: Collapse, queries: Sequence[Query]) -> None:
        self.grounding, self.collapse, self.queries = grounding, collapse, queries
        self._users: list[Instance | Query] = [*grounding.instances, *queries]
        self._current = [slot for v in grounding.hidden for slot in grounding.slots(v)]
        switching = [each for each in grounding.instances if each.reals and each.discretes]
        self._switches_for = max((len(each.steps) for each in switching), default=0)
        self._depth: dict[Slot, int] = {}
        self._pins: dict[Slot, int] = {}
        self._youngest: dict[Slot, int] = {}
        for user in self._users:
            for slot in (*user.reals, *user.discretes):
                if slot.pin is not None:
                    self._pins[slot] = max(self._pins.get(slot, 0), user.steps.stop)
                elif slot.lag is not None:
                    self._depth[slot.current] = max(self._depth.get(slot.current, 0), slot.lag)
                    if user.reals and slot in user.discretes:
                        lag = self._youngest.get(slot.current, slot.lag)
                        self._youngest[slot.current] = min(lag, slot.lag)
        # Each of the first steps is a phase of its own, which lists every lag.
        if (lag := max(self._depth.values(), default=0)) > 1:
            nbytes = SLOT_BYTES * lag * sum(self._depth.values())
            memory.require(nbytes, f"A chain that reaches {lag:,} steps back", "Use a shorter lag.")

    def phases(self) -> list[Slice]:
        """Return the distinct slices in order, each with the steps that it covers."""
        length = self.grounding.length
        cuts = changes(self._users, length)
        for slot, stop in self._pins.items():
            cuts |= {slot.pin or 0, (slot.pin or 0) + 1, stop - 1 if stop < length else stop}
        found, frontier = [], Frontier()
        for start, stop in itertools.pairwise(sorted(cut for cut in cuts if cut <= length)):
            while start < stop:
                one = self._slice(start, frontier.older())
                end = stop if one.after == frontier else start + 1
                found.append(replace(one, steps=range(start, end)))
                frontier, start = one.after, end
        return found

    def _ungrouped(self, t: int, before: Frontier) -> Slice:
        """Return a step's slice with no cliques and no modes: every instance is among `tables`."""
        grounding, needed = self.grounding, self._needed(t)
        reals = tuple(slot for slot in needed if grounding.is_real(slot))
        return Slice(
            range(t, t + 1),
            before,
            Frontier(tuple(slot for slot in needed if slot not in reals), reals),
            tuple(slot for slot in self._current if slot.lag == 0 or t == 0),
            tuple(slot for slot in self._pins if slot.pin == t),
            tuple(each for each in grounding.instances if t in each.steps),
            (),
            tuple(query for query in self.queries if t in query.steps),
        )

    def _slice(self, t: int, before: Frontier) -> Slice:
        one = self._ungrouped(t, before)
        discretes, reals = one.after.discretes, one.after.reals
        gaussian = [each for each in one.tables if each.reals or not each.factor.has.log_density]
        found = cliques(
            self.grounding, gaussian, one.queries, one.fresh, one.aliases, before, reals
        )
        after = Frontier(discretes)
        for clique in found:
            if clique.carried and reals:
                modes = self._kept_modes(clique.modes, discretes)
                after = Frontier(union(discretes, modes), reals, modes, clique.flat)
            self._require_room(clique, after.modes if clique.carried else (), t)
        tables = tuple(each for each in one.tables if each not in gaussian)
        return replace(one, after=after, tables=tables, cliques=found)

    def _needed(self, t: int) -> list[Slot]:
        """Return the slots that later slices read. Lags from before the start are padding."""
        if self.grounding.along == ONCE:
            return []
        lagged = [slot.older(lag) for slot, depth in self._depth.items() for lag in range(depth)]
        end = self.grounding.length
        held = [
            s
            for s, stop in self._pins.items()
            if (s.pin or 0) <= t and (t < stop - 1 or stop == end)
        ]
        return [*lagged, *(slot for slot in self._current if slot.lag is None), *held]

    def _kept_modes(self, modes: Axes, needed: Axes) -> Axes:
        def keeps(mode: Slot) -> bool:
            if mode.name == COMPONENT:
                return False
            if mode.lag is None:
                return mode in needed or self.collapse.keeps(self.grounding.length, False)
            return self.collapse.keeps(
                mode.lag - self._youngest.get(mode.current, 0), mode in needed
            )

        kept = tuple(mode for mode in modes if keeps(mode))
        if isinstance(self.collapse, Capacity):
            components = math.prod(mode.size for mode in modes if mode not in kept)
            # A mixture that is bound to fill gets its full size at once, which saves compiling
            # a phase for each step of its growth.
            full = components > self.collapse.k or any(mode.name == COMPONENT for mode in modes)
            if full or (components > 1 and self._switches_for > self.collapse.settling):
                return (Slot(COMPONENT, self.collapse.k), *sorted(kept, key=_order))
            kept = modes
        return tuple(sorted(kept, key=_order))

    def _require_room(self, clique: SliceClique, kept: Axes, t: int) -> None:
        components = math.prod(mode.size for mode in clique.modes)
        width = 2 * sum(slot.size for slot in clique.slots) + 1
        names = sorted({slot.name for slot in clique.slots})
        memory.require(
            8 * WORKING_COPIES * components * width**2,
            f"At step {t}, a mixture of {components:,} Gaussians over {', '.join(names[:8])}",
            self.collapse.cure,
        )
        if isinstance(self.collapse, Capacity) and any(mode.name == COMPONENT for mode in kept):
            # Each old component is weighed for each new one, and `Merge` also tries every pair.
            rivals = components // math.prod(x.size for x in kept if x.name != COMPONENT)
            pairs = rivals * width**2 if self.collapse.pairwise else 0
            memory.require(
                8 * components * (pairs + width * int(self.collapse.k)),
                f"At step {t}, reducing {components:,} Gaussians by {self.collapse}",
                "Keep fewer. A few dozen are usually enough.",
            )


def changes(users: Iterable[Instance | Query], length: int) -> set[int]:
    """Return the ends of a series and of its first step, and where any user starts or stops."""
    return {0, 1, length, *(t for user in users for t in (user.steps.start, user.steps.stop))}


def _order(slot: Slot) -> tuple[str, tuple[int, ...], int, int]:
    return slot.name, slot.member, -1 if slot.lag is None else slot.lag, slot.pin or 0
