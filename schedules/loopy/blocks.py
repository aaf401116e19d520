"""A rule group cut into blocks of factors, one to a vector lane, and the sends of a block."""

import functools

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Position, Send
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.families import scalar
from factorgraph.layout.flat.names import FactorNames
from factorgraph.schedules.loopy import naming
from factorgraph.schedules.loopy.families import (
    ENTRY,
    PROBLEM,
    BeliefsFamily,
    BlockFamily,
    ChangeFamily,
    Messages,
)
from factorgraph.schedules.loopy.network import RuleGroup
from factorgraph.schedules.loopy.rules.base import Rule, cavity
from factorgraph.schedules.loopy.rules.matching import Projected
from factorgraph.schedules.loopy.rules.tables import Discrete

ITERATION = "iteration"
#: Flooding takes factors this many at a time, if there are enough of them and they are small.
LANES, FEWEST_FACTORS, MOST_WORK = 16, 24, 4096
#: By this iteration, a change within the resolution of a factor's quadrature counts as none.
JITTER_ITERATIONS = 250


class SharedEdges:
    """The edges that all rule groups share. `batch` is ``(PROBLEM,)``, or empty."""

    def __init__(self, batch: tuple[str, ...], names: FactorNames) -> None:
        self.batch, self.names = batch, names
        self.beliefs = Edge("products of messages", Spec(), (*batch, ENTRY))
        #: The largest change in a message in this iteration, and how many could not be sent.
        self.change = Edge(
            "largest change so far", Spec(), batch, fill=0.0, view=scalar("change", np.asarray)
        )
        self.skipped = Edge("skipped", Spec((), int), batch, fill=0)
        #: A factor cannot send while a negative precision makes its cavity improper. `stalled` says
        #: that this happened lately, and `restricted` is the share of such precisions left out.
        self.restricted = Edge("restricted", Spec(), batch, fill=0.0)
        self.stalled = Edge("stalled", Spec((), bool), batch, fill=False)
        self.iterations = Edge("iterations", Spec((), int), batch, fill=0)
        self.settled = Edge("settled", Spec((), bool), batch, view=scalar("settled", np.asarray))
        self.damping, self.tol = Edge("damping", Spec()), Edge("tol", Spec())
        #: The least log weight that a message gives a state that it does not rule out.
        self.floor = Edge("floor", Spec())


class Blocks:
    """The edges of one rule group.

    Parameters
    ----------
    numbers
        The rule group's numbers for some problem, of which only the shapes matter.
    together
        Whether all factors send before any belief changes, so that they can go side by side.
    spare
        Add a block with no factor in it.
    """

    def __init__(
        self,
        rule_group: RuleGroup,
        name: str,
        shared: SharedEdges,
        numbers: Tree,
        together: bool,
        spare: bool,
    ) -> None:
        self.rule_group, self.dim, self.shared = rule_group, name, shared
        many_small = rule_group.count >= FEWEST_FACTORS and rule_group.rule.work <= MOST_WORK
        lanes = LANES if together and many_small else 1
        self.count = -(-rule_group.count // lanes) + spare
        places = np.arange(self.count * lanes).reshape(-1, lanes)
        self._factors = np.minimum(places, rule_group.count - 1)
        shape, about = (rule_group.rule.width, lanes), (rule_group, shared.names, name)
        view, (factors, variables) = BlockFamily(*about, to_variable=True), naming.ends(rule_group)
        self.factors = Edge("factors", Spec((lanes,), int), (name,))
        self.entries = Edge("entries", Spec(shape, int), (name,))
        self.held = Edge(f"messages of {rule_group}", Spec(shape), (*shared.batch, name), fill=0.0)
        self.cavities = Edge(
            f"{variables} -> {factors}", view=BlockFamily(*about, to_variable=False)
        )
        like = Messages(Spec(shape), Spec((lanes,), int)) if together else None
        self.proposed = Edge(f"{factors} -> {variables}", like, (name,) * together, view=view)
        self.change = Edge("change", view=ChangeFamily(*about, to_variable=True))
        self.beliefs = Edge("beliefs", view=BeliefsFamily(*about, to_variable=True))
        self.damped = Edge(f"damped {factors} -> {variables}", view=view)
        self.log_mass = Edge(
            f"log mass of {rule_group}", Spec((lanes,)), (*shared.batch, name), fill=np.nan
        )
        self.numbers = tree.apply(functools.partial(self._edge, lanes), numbers)
        #: For each entry of `held`, that of the beliefs which it is multiplied into.
        self.held_entries = self._laid_out(rule_group.entries)
        self._wiring = {
            self.factors: np.where(places < rule_group.count, places, -1),
            self.entries: self.held_entries,
        }
        self._loaded: tuple[Tree, dict[Edge, Array]] | None = None

    def load(self, numbers: Tree) -> dict[Edge, Array]:
        """Return the arrays of the edges that the sends only read."""
        if (loaded := self._loaded) is None or loaded[0] is not numbers:
            pairs = zip(tree.leaves(self.numbers), tree.leaves(numbers), strict=True)
            loaded = numbers, {edge: self._array(edge, array) for edge, array in pairs}
            self._loaded = loaded if numbers is self.rule_group.kept else None
        return self._wiring | loaded[1]

    def messages(self, held: np.ndarray) -> np.ndarray:
        """Return the array of `held` as (entries, batch, factors)."""
        held = np.moveaxis(held.reshape(-1, *held.shape[-3:]), 2, 0)
        return held.reshape(*held.shape[:2], -1)[..., : self.rule_group.count]

    def hold(self, held: np.ndarray, messages: np.ndarray) -> None:
        """Write `messages` into the array of `held`."""
        held[...] = self._laid_out(messages.swapaxes(0, 1), 1).reshape(held.shape)

    def propose(self, block: Position | None = None, trial: bool = False) -> list[Send]:
        """Return the sends that compute the messages of a block, by default the loop's own.

        In a `trial` they are only measured, and never reach the beliefs.
        """
        shared, rule, at = self.shared, self.rule_group.rule, self._at(block)
        source = self.rule_group.groups[0].origin(0)
        beliefs = shared.beliefs.at({ENTRY: at(self.entries)})
        reads = [self.cavities, at(self.held), tree.apply(at, self.numbers), shared.floor]
        return [
            Send(
                "divide the beliefs by the last messages",
                _cavities,
                [beliefs, at(self.held), at(self.factors)],
                self.cavities,
                bookkeeping=trial,
            ),
            Send(
                rule.label,
                functools.partial(_propose, rule, 0.0 if rule.exact else source.resolution),
                [*reads, shared.iterations, shared.restricted, shared.change, shared.skipped],
                (self.proposed, self.change, shared.change, shared.skipped),
                source=source,
                bookkeeping=trial,
            ),
        ]

    def weigh(self) -> Send:
        """Return the send that finds a block's terms of the evidence."""
        at, rule = self._at(None), self.rule_group.rule
        beliefs = self.shared.beliefs.at({ENTRY: at(self.entries)})
        return Send(
            "weigh the factors' beliefs",
            lambda beliefs, held, numbers: rule.log_mass(cavity(beliefs, held), held, numbers),
            [beliefs, at(self.held), tree.apply(at, self.numbers)],
            self.log_mass,
            source=self.rule_group.groups[0].origin(0),
            bookkeeping=True,
        )

    def absorb(self, damping: Edge, block: Position | None = None) -> list[Send]:
        """Return the sends that move a block's messages, and the beliefs, as proposed."""
        at = self._at(block)
        beliefs = self.shared.beliefs.at({ENTRY: at(self.entries)})
        reads = [beliefs, at(self.entries), at(self.factors)]
        shown = functools.partial(_shown, self.rule_group.rule, self.rule_group.layout.one)
        return [
            Send(
                "damp, and add the change",
                _absorb,
                [self.proposed, at(self.held), damping],
                (self.damped, at(self.held), beliefs),
                add=True,
                bookkeeping=True,
            ),
            # Nothing reads this, so compiled code leaves it out.
            Send("multiply into the beliefs", shown, reads, self.beliefs),
        ]

    def _at(self, block: Position | None) -> "functools.partial[Access]":
        return functools.partial(Edge.at, positions={} if block is None else {self.dim: block})

    def _edge(self, lanes: int, array: np.ndarray) -> Edge:
        *core, problems, factors = array.shape
        like = Spec((*core, lanes if factors > 1 else 1), tree.kind(array.dtype))
        dims = (PROBLEM,) * (problems > 1) + (self.dim,) * (factors > 1)
        return Edge(f"numbers of {self.rule_group}", like, dims)

    def _array(self, edge: Edge, array: np.ndarray) -> np.ndarray:
        array = np.moveaxis(array, -2, 0)
        array = self._laid_out(array, 1) if self.dim in edge.dims else array
        return np.ascontiguousarray(array if PROBLEM in edge.dims else array[0])

    def _laid_out(self, array: np.ndarray, axis: int = 0) -> np.ndarray:
        """Cut the last axis into blocks, which go to `axis`, and lanes."""
        return np.ascontiguousarray(np.moveaxis(array.take(self._factors, -1), -2, axis))


def _cavities(beliefs: Array, held: Array, factors: Array) -> Messages:
    return Messages(cavity(beliefs, held), factors)


def _propose(
    rule: Rule,
    resolution: float,
    cavities: Messages,
    held: Array,
    numbers: Tree,
    floor: Array,
    iteration: Array,
    restricted: Array,
    largest: Array,
    skipped: Array,
) -> Tree:
    options = [restricted] if isinstance(rule, Projected) else []
    values, change, valid, provisional = rule.propose(cavities.values, held, numbers, *options)
    if isinstance(rule, Discrete):
        values = np.where(values == -np.inf, values, np.maximum(values, floor))
    used = cavities.factors >= 0
    sent = used & valid
    change = np.where(sent, change, 0.0)
    if resolution:  # such messages may jitter for ever, so ever more of that is overlooked
        overlooked = resolution * np.exp(np.minimum(iteration - JITTER_ITERATIONS, 0) / 8)
        change = np.where(change < overlooked, 0.0, change)
    return (
        Messages(np.where(sent, values, held), cavities.factors),
        Messages(change, cavities.factors),
        np.maximum(largest, change.max()),
        skipped + (used & (~sent | provisional)).sum(),
    )


def _absorb(proposed: Messages, held: Array, damping: Array) -> Tree:
    step = np.where(held == -np.inf, 0.0, (1.0 - damping) * (proposed.values - held))
    return proposed._replace(values=held + step), step, step


def _shown(rule: Rule, padding: int, beliefs: Array, entries: Array, factors: Array) -> Messages:
    """Return the beliefs at some entries. Reals that only pad are made proper, not flat."""
    unit = np.zeros((rule.width, 1))
    for port, part in zip(rule.ports, rule.parts(unit), strict=True):
        port.form(part)[np.arange(port.size), np.arange(port.size), 0] = 1.0
    return Messages(np.where(entries == padding, unit, beliefs), factors)
