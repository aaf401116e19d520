"""A junction tree for one pattern of evidence, and the runs that use it."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.errors import ImpossibleEvidenceError, impossible
from factorgraph.layout import elimination_order
from factorgraph.layout.flat import Flat
from factorgraph.layout.flat.linear import true_evidence
from factorgraph.layout.flat.sites import batch_place
from factorgraph.messages.rows import Conditional
from factorgraph.schedules.junction.evidence import Evidence, Pattern
from factorgraph.schedules.junction.gaussian import passes
from factorgraph.schedules.junction.gaussian.equations import GroupEquations
from factorgraph.schedules.junction.gaussian.forest import GaussianClique, GaussianForest
from factorgraph.schedules.junction.leaves import Leaves
from factorgraph.schedules.junction.refusal import require_tree
from factorgraph.schedules.junction.tables import TreeTables
from factorgraph.schedules.junction.tree import Scope, Tree

#: A batch is run in parts whose working arrays take about this much memory.
PART_BYTES = 2**27


class Loaded(NamedTuple):
    """The discrete tree's leaves once the reals are gone: ``exp(logs + log_scale)``."""

    evidence: Evidence
    conditionals: dict[GaussianClique, Conditional]
    logs: np.ndarray
    log_scale: np.ndarray
    inward: passes.Inward | None = None


class TreePlan:
    """The Gaussian `forest`, the discrete `tree` and its `leaves`, for one pattern. It has no data.

    Parameters
    ----------
    asked
        Arrays (positions, references) of sites whose joints are wanted in place of the marginals.
    hint
        The elimination order of a similar plan, to try first.
    two_way
        As for `GaussianForest`.

    Attributes
    ----------
    hidden
        The discrete sites whose marginals are the tree's first answers.
    questions
        For each row of those, its hidden real sites and its hidden discrete ones.
    root_leaves, answer_of
        The leaf that each root of the forest fills. For each such leaf, and each that stands for a
        question, the number of the tree's answer that is its posterior.
    """

    #: What turns a group of factors into rows.
    equations = GroupEquations

    def __init__(
        self,
        flat: Flat,
        pattern: Pattern,
        asked: Sequence[np.ndarray] | None = None,
        hint: elimination_order.EliminationOrder | None = None,
        two_way: bool = False,
    ) -> None:
        self._flat, self.asked = flat, asked
        self.layout = layout = flat.sites
        self.pattern, unknown = pattern, ~pattern.known
        is_real, is_mode = unknown & ~layout.discrete, unknown & layout.discrete
        self.questions: list[tuple[Scope, Scope]] = [
            (tuple(row[is_real[row]].tolist()), tuple(np.unique(row[is_mode[row]]).tolist()))
            for rows in asked or ()
            for row in rows
        ]
        parts = [p for g in flat.groups for p in (g.split(unknown) if layout.any_real else [g])]
        self.leaves = leaves = Leaves(layout, pattern.known)
        leaves.factors([part for part in parts if not is_real[part.sites[0]].any()])
        leaves.indicators(np.flatnonzero(pattern.maybe))
        self.forest = None
        self.root_leaves: dict[GaussianClique, int] = {}
        if is_real.any():
            gaussian = [part for part in parts if is_real[part.sites[0]].any()]
            together = [(reals, modes) for reals, modes in self.questions if reals]
            sources = [self.equations(part, pattern) for part in gaussian]
            self.forest = forest = GaussianForest(layout, sources, pattern, together, two_way)
            self.root_leaves = {x: leaves.blank(x.modes, forest.mentions(x)) for x in forest.roots}
        asking = {modes for reals, modes in self.questions if modes and not reals}
        self.question_leaves = {modes: leaves.blank(modes) for modes in sorted(asking)}
        hidden = np.flatnonzero(is_mode).tolist()
        for site in sorted(set(hidden).difference(*leaves.scopes)):
            leaves.blank((site,))
        self.hidden = hidden if asked is None else []
        blanks = *self.root_leaves.values(), *self.question_leaves.values()
        joints = [leaf for leaf in blanks if leaves.scopes[leaf]]
        self.answer_of = {leaf: len(self.hidden) + i for i, leaf in enumerate(joints)}
        sizes = layout.size.tolist()
        order = elimination_order.search(leaves.scopes, sizes, hint=hint)
        if not order.complete or order.work > elimination_order.BEYOND_REPAIR:
            require_tree(layout, 8 * order.work, order.largest, whole=order.complete)
        self.tree = Tree(leaves.scopes, sizes, order, self.hidden, joints)
        self.tables = TreeTables(self.tree)
        self.nbytes = 32 * int(leaves.starts[-1]) + (self.forest.nbytes if self.forest else 0)
        require_tree(layout, 8 * self.tables.length + self.nbytes, order.largest)

    @functools.cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The hidden discrete sites' cells, the known discrete sites, and their first cells."""
        layout, known = self.layout, np.flatnonzero(self.pattern.known & self.layout.discrete)
        hidden = (layout.discrete & ~self.pattern.known).repeat(layout.size)
        return np.flatnonzero(hidden), known, layout.start[known]

    @functools.cached_property
    def two_way(self) -> "TreePlan":
        """The plan to turn to after an `UnstableError`."""
        return type(self)(self._flat, self.pattern, self.asked, self.tree.order, two_way=True)

    def asking(self, asked: Sequence[np.ndarray]) -> "TreePlan":
        """Return the plan for some joint beliefs, in this order of elimination if it serves."""
        return type(self)(self._flat, self.pattern, asked, self.tree.order)

    def loads(self, evidence: Evidence, keeping: bool = False) -> Iterator[Loaded]:
        """Eliminate the reals, for one part of the batch at a time.

        `keeping` tells that every member's inward messages will be kept.
        """
        nbytes = self.nbytes + 8 * self.tables.inward_length * keeping
        for part in evidence.parts(max(PART_BYTES // (nbytes + 1), 1)):
            logs, inward = self.leaves.load(part), None
            if self.forest:
                inward = self.inward(self.forest, part)
                self.fill(logs, inward.weights)
            conditionals = inward.conditionals if inward else {}
            yield Loaded(part, conditionals, logs, self.leaves.centre(logs), inward)

    def inward(self, forest: GaussianForest, evidence: Evidence) -> passes.Inward:
        """Return the inward pass over the Gaussian cliques."""
        return passes.Inward.of(forest, evidence)

    def fill(self, logs: np.ndarray, weights: Sequence[np.ndarray]) -> None:
        """Put the log weights of the forest's roots, each (batch, entries), among the leaves'."""
        for leaf, each in zip(self.root_leaves.values(), weights, strict=True):
            logs[:, self.leaves.starts[leaf] : self.leaves.starts[leaf + 1]] = each

    def answer(self, probs: np.ndarray, leaf: int | None) -> np.ndarray:
        """Return a leaf's posterior, (batch, its axes), from all the answers end to end."""
        if leaf is None or leaf not in self.answer_of:
            return np.ones(len(probs))
        start, shape = self.tables.answer_starts[self.answer_of[leaf]], self.tables.shape(leaf)
        return probs[:, start : start + self.tree.entries[leaf]].reshape(-1, *shape)

    def beliefs(self, loaded: Loaded, answers: np.ndarray) -> passes.Beliefs:
        """Return the pass back over the Gaussian cliques, given the tree's normalised answers."""
        if self.forest is None:
            return iter(())
        probs = {root: self.answer(answers, leaf) for root, leaf in self.root_leaves.items()}
        if self.forest.two_way and loaded.inward:
            return passes.both_ways(self.forest, loaded.inward, probs)
        return passes.outward(self.forest, loaded.conditionals, probs)

    def stable(self, loaded: Loaded, answers: np.ndarray) -> bool:
        """Tell whether going back by conditionals keeps round-off small."""
        try:
            collections.deque(self.beliefs(loaded, answers), 0)
        except passes.UnstableError:
            return False
        return True

    def flat_sites(self, loaded: Loaded, every: bool = False) -> list[int]:
        """Return the sites that were integrated over a flat direction.

        What no factor reads is left out of the evidence, and here unless `every` is asked for.
        """
        found = [
            clique.cells[: clique.count][given.flat.reshape(-1, clique.count).any(0)]
            for clique, given in loaded.conditionals.items()
            if given.flat.any()
        ]
        if not found:
            return []
        cells = np.concatenate(found)
        if not every:
            cells = cells[~self.layout.unread(loaded.evidence.problem.template)[cells]]
        return self.layout.sites_at(cells).tolist()

    def require_possible(self, loaded: Loaded, total: np.ndarray) -> np.ndarray:
        """Return the log evidence, given the tree's part; or raise, naming what rules it out."""
        total = total + loaded.log_scale
        if np.isfinite(total).all():
            return true_evidence(loaded.evidence.problem, total) if self.layout.any_real else total
        member, tables = int(np.argmin(np.isfinite(total))), self.tables
        inward = tables.inward(loaded.logs[member : member + 1], True, None)[0]
        starts = tables.starts[: self.tree.one + 1 + len(self.tree.inward)]
        empty = int(np.argmin(np.maximum.reduceat(inward[: tables.inward_length], starts)))
        below = self.tree.below(empty)
        sites = [site for leaf in below for site in self.leaves.mentions(leaf)]
        seen = loaded.evidence.described(self.layout, member, sites)
        if not seen:
            raise ImpossibleEvidenceError(
                f"Every state of the graph has weight zero: {self.leaves.origin(below[0])} and the "
                "factors around it allow none. Check their zeros."
            )
        where = batch_place(loaded.evidence.problem, loaded.evidence.first + member)
        raise impossible(f"The evidence{where}", f"{seen} has probability zero")
