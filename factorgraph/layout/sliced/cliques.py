"""The hidden real variables of a slice, in connected groups, with an order for their factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.walk import parents_first
from factorgraph.messages.discrete import Axes, union

if TYPE_CHECKING:
    from factorgraph.layout.sliced.slices import Frontier, Query

#: Stands for the frontier among the slots that are grouped.
_FRONTIER = "frontier"


class Move(NamedTuple):
    """One thing done to a clique's joint belief.

    ``define`` adds a slot by its factor's `forward` rule, and ``flat`` adds one without a factor.
    ``alias`` pins a copy. ``constrain`` makes a `forward` rule's residual a reading of zero,
    ``observe`` does so for a slot's partial data, and ``tilt`` applies a `tilted` rule.
    ``correct`` puts a factor's true noise in place of the Gaussian that defined its slot. Counts
    with gaps are tilted by their data first, and then defined only in their gaps.
    """

    kind: Literal["define", "flat", "alias", "constrain", "observe", "tilt", "correct"]
    subject: Any


@dataclass(frozen=True, eq=False)
class SliceClique:
    """Hidden reals that are jointly Gaussian given `modes`, and independent of all others.

    `flats` counts the flat components that it brings in and that the evidence integrates over.
    """

    slots: tuple[Slot, ...]
    modes: Axes
    selectors: Axes
    moves: tuple[Move, ...]
    carried: bool
    flat: bool
    flats: int

    @property
    def conditioned(self) -> bool:
        """Whether a reading, or any factor but a slot's own distribution, bears on it."""
        return any(move.kind in ("constrain", "observe", "tilt") for move in self.moves)

    @property
    def independent_readings(self) -> bool:
        """Whether every factor that gives it a reading has independent noise in each component."""
        observed = {slot for kind, slot in self.moves if kind == "observe"}
        return all(
            x.factor.diagonal_noise
            for kind, x in self.moves
            if kind == "constrain" or (kind == "define" and x.defines in observed)
        )

    @property
    def exact(self) -> bool:
        """Whether every rule that it applies is exact."""
        return all(
            x.factor.linear and kind != "tilt" for kind, x in self.moves if isinstance(x, Instance)
        )


def cliques(
    grounding: Grounding,
    instances: Sequence[Instance],
    queries: Sequence["Query"],
    fresh: Sequence[Slot],
    aliases: Sequence[Slot],
    before: "Frontier",
    leaving: Sequence[Slot],
) -> tuple[SliceClique, ...]:
    """Group a slice's hidden reals. Those that cross to or from other slices form one group."""
    aliases = [slot for slot in aliases if grounding.is_real(slot)]
    crossing = [*before.reals, *leaving]
    links: list[Sequence[Any]] = [[slot] for slot in fresh if grounding.is_real(slot)]
    links += [[each, *each.reals] for each in instances]
    links += [query.reals for query in queries] + [[slot, slot.current] for slot in aliases]
    found = []
    for group in _connected([*links, [_FRONTIER, *crossing] if crossing else []]):
        own = [each for each in instances if each in group]
        carried = _FRONTIER in group
        slots = tuple(each for each in group if isinstance(each, Slot))
        new = [slot for slot in fresh if slot in group]
        moves = _moves(grounding, own, new, [slot for slot in aliases if slot in group])
        selectors = union(*(each.discretes for each in own))
        modes = union(selectors, before.modes if carried else ())
        if carried and modes:  # what is asked for each state must be tracked for each state
            asked = (
                query.discretes for query in queries if query.reals and query.reals[0] in group
            )
            selectors = union(selectors, *asked)
            modes = union(selectors, modes)
        flats = [slot for kind, slot in moves if kind == "flat"]
        flat = bool(flats) or (carried and before.flat)
        inexact = [each for each in own if not (each.factor.linear or each.factor.has.reweighted)]
        if flat and inexact:
            names = ", ".join(sorted({slot.name for slot in flats or before.reals}))
            hint = (
                " If the node is a distribution, name the port that it is of as its `child`. If "
                "that is a reading with gaps, pass it as a port of its own, to this node alone."
            )
            raise ScheduleError(
                f"{inexact[0]} needs proper beliefs to work on. Give {names} a prior."
                + hint * (inexact[0].factor.child is None)
            )
        counted = sum(slot.size for slot in flats if grounding.template.refs[slot.name])
        found.append(SliceClique(slots, modes, selectors, tuple(moves), carried, flat, counted))
    return tuple(found)


def _connected(links: Sequence[Sequence[Any]]) -> list[dict[Any, None]]:
    """Return the groups, in a fixed order, that the links join. Importing networkx costs more."""
    home: dict[Any, dict[Any, None]] = {}
    for link in links:
        groups = [home.setdefault(each, {each: None}) for each in link]
        largest = max(groups, key=len, default={})
        for group in groups:
            if group is not largest:
                largest.update(group)
                home.update(dict.fromkeys(group, largest))
    return list({id(group): group for group in home.values()}.values())


def _moves(
    grounding: Grounding,
    instances: Sequence[Instance],
    fresh: Sequence[Slot],
    aliases: Sequence[Slot],
) -> list[Move]:
    """Order factors parents first. A slot that no factor can bring in starts flat.

    Factors that work on the sources come last, where the beliefs about their ports are narrowest.
    """
    moves: list[Move] = []
    last: list[Move] = []
    factors = {}
    for each in instances:
        child = each.defines if each.factor.has.forward else None
        factors[each] = child, [x.current if x in aliases else x for x in each.reals if x != child]
    for factor, slot in parents_first(factors, fresh, "sweeps"):
        if slot is not None:
            seen = slot.name in grounding.observed
            counted = seen and factor is not None and factor.factor.counts
            moves += [Move("tilt", factor)] * counted
            moves.append(Move("flat", slot) if factor is None else Move("define", factor))
            moves += [Move("alias", alias) for alias in aliases if alias.current == slot]
            moves += [Move("observe", slot)] * (seen and not counted)
        elif factor is not None:
            name, _ = factor.factor.rule("forward", "tilted", needed=_need(factor))
            move = Move("constrain" if name == "forward" else "tilt", factor)
            (last if factor.factor.has.reweighted else moves).append(move)
    for each in (x for kind, x in moves if kind == "define" and x.factor.has.corrected):
        name = each.defines.name
        if len(grounding.template.refs[name]) > 1 or name in grounding.observed:
            last.append(Move("correct", each))
    # A state makes its jump before a reading is judged to be an outlier.
    return moves + sorted(last, key=lambda x: x.kind == "tilt" and x.subject.factor.heavy_tailed)


def _need(instance: Instance) -> str:
    return f"for a Gaussian belief about {', '.join(map(str, instance.reals)) or 'its child'}"
