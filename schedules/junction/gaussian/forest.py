"""The Gaussian cliques as dense matrices, and where each factor's rows go in them."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.layout.flat import Group, Sites
from factorgraph.layout.flat.groups import alike
from factorgraph.messages.rows import Embedding, Rows
from factorgraph.schedules.junction.evidence import Evidence, Pattern
from factorgraph.schedules.junction.gaussian.cliques import (
    COLLAPSE,
    WORKING_COPIES,
    Clique,
    plan_cliques,
)
from factorgraph.schedules.junction.gaussian.equations import GroupEquations, ReadingEquations
from factorgraph.schedules.junction.refusal import CURE, require_tree
from factorgraph.schedules.junction.tree import Scope


class Placement(NamedTuple):
    """Where the rows of some factors go in a clique's matrix.

    They are the `instances` of ``GaussianForest.sources[source]``, and all read the same modes.
    `axes` puts those modes in the clique's order, and `modes` is their shape among the clique's.
    A known cell has the column past the last, which is dropped.
    """

    source: int
    instances: np.ndarray
    axes: tuple[int, ...]
    modes: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray


@dataclass(eq=False)
class GaussianClique:
    """A clique: the cells of its `own` sites, the first `count`, and then those that it shares."""

    own: list[int]
    shared: list[int]
    modes: Scope
    shape: tuple[int, ...]
    cells: np.ndarray
    count: int
    children: list["GaussianClique"]
    links: list[Embedding] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    height: int = 0

    def link(self, cells: np.ndarray, modes: Scope) -> Embedding:
        """Return where some cells and modes lie here. A cell that is not here is past the last."""
        order = np.argsort(self.cells)
        found = order[np.minimum(np.searchsorted(self.cells, cells, sorter=order), len(order) - 1)]
        shape = tuple(
            n if mode in modes else 1 for mode, n in zip(self.modes, self.shape, strict=True)
        )
        return Embedding(np.where(self.cells[found] == cells, found, len(order)), shape)


class GaussianForest:
    """The hidden reals of a graph, as a forest of Gaussian cliques.

    Parameters
    ----------
    equations
        Those of the factors that read a hidden real.
    together
        Hidden real sites and modes that must share a clique, for a joint belief.
    two_way
        Prepare for `passes.both_ways`: small cliques, each with every mode of its tree.

    Attributes
    ----------
    ordered, roots
        All the cliques, children first, and those without a parent.
    homes
        For each of the `sources`: the number of the clique that each instance's rows go to.
    nbytes
        The memory that one member of a batch takes.
    """

    def __init__(
        self,
        layout: Sites,
        equations: Sequence[GroupEquations],
        pattern: Pattern,
        together: Sequence[tuple[Scope, Scope]],
        two_way: bool,
    ) -> None:
        self.layout, self.pattern, self.two_way = layout, pattern, two_way
        self.sources: list[GroupEquations | ReadingEquations] = list(equations)
        if len(maybe := np.flatnonzero(pattern.maybe_cells)):
            self.sources.append(ReadingEquations(maybe, layout))
        hidden = np.flatnonzero(~layout.discrete & ~pattern.known).tolist()
        if hidden:  # the largest variable alone may be too much to list
            site = hidden[layout.size[hidden].argmax()]
            width = int((~pattern.known_cells[layout.start[site] : layout.start[site + 1]]).sum())
            memory.require(8 * width**2, f"The covariance of {layout.name(site)}", "Use a plate.")
        starts, unknown = layout.start.tolist(), (~pattern.known_cells).tolist()
        self._cells = {
            s: [c for c in range(starts[s], starts[s + 1]) if unknown[c]] for s in hidden
        }
        reals = [each.reals[:, ~pattern.known[each.reals[0]]] for each in self.sources]
        scopes = [row for each in reals for row in _tuples(each)]
        modes = [row for each in self.sources for row in _tuples(each.modes)]
        found, self._rank = plan_cliques(
            layout,
            [*scopes, *(reals for reals, _ in together)],
            [*modes, *(states for _, states in together)],
            {site: len(cells) for site, cells in self._cells.items()},
            self._parents([each.group for each in equations]),
            two_way,
        )
        for planned in reversed(found) if two_way else ():
            for child in planned.children:
                child.modes = planned.modes
        made: dict[Clique, GaussianClique] = {}
        for planned in found:
            own, shared = (
                sorted(x, key=self._rank.__getitem__) for x in (planned.own, planned.shared)
            )
            states, children = tuple(sorted(planned.modes)), [made[c] for c in planned.children]
            cells = np.array([cell for site in own + shared for cell in self._cells[site]])
            shape = tuple(layout.size[list(states)].tolist())
            made[planned] = clique = GaussianClique(
                own, shared, states, shape, cells, planned.width, children
            )
            clique.links = [
                clique.link(child.cells[child.count :], child.modes) for child in children
            ]
        self.ordered = list(made.values())
        self.roots = [clique for clique in self.ordered if not clique.shared]
        self._home = {site: clique for clique in self.ordered for site in clique.own}
        ranks, numbers = np.zeros((2, layout.count), int)
        ranks[list(self._rank)] = list(self._rank.values())
        for number, clique in enumerate(self.ordered):
            numbers[clique.own] = number
        self.homes = [numbers[x[np.arange(len(x)), ranks[x].argmin(1)]] for x in reals]
        self._place()
        mixed = any(root.modes for root in self.roots)
        #: Whether the members of a batch have the same matrices.
        self.shared = not mixed and not any(source.varies for source in self.sources)
        self.nbytes = self._require_room()

    def home(self, sites: Iterable[int]) -> GaussianClique:
        """Return the clique that holds some sites of one factor or question."""
        return self._home[min(sites, key=self._rank.__getitem__)]

    def mentions(self, root: GaussianClique) -> list[int]:
        """Return every site that the factors in one tree read."""
        tree = [root]
        for clique in tree:
            tree += clique.children
        each = [
            self.sources[p.source].sites[p.instances].ravel() for f in tree for p in f.placements
        ]
        return np.concatenate([np.zeros(0, int), *each]).tolist()

    def own_rows(self, evidence: Evidence, shared: bool) -> Iterator[Rows]:
        """Yield the rows of the factors in each clique."""
        batch = len(evidence.states)
        sources = [each.rows(evidence, shared) for each in self.sources]
        return self.placed(sources, *((1, batch) if shared else (batch, 1)))

    def placed(self, sources: Sequence[Rows], lead: int, sides: int) -> Iterator[Rows]:
        """Yield each clique's rows from those of the `sources`, for `lead` systems with `sides`."""
        for clique in self.ordered:
            n = len(clique.cells)
            values, extent = np.zeros((2, lead, *clique.shape, clique.height, n + sides))
            exact = np.zeros((lead, *clique.shape, clique.height), int)
            log_scale = np.zeros((lead, *clique.shape, sides))
            for placement in clique.placements:
                found = [_lined(array, placement) for array in sources[placement.source]]
                width = placement.columns.shape[-1]
                # Known cells land on the first right-hand side, which is then written over.
                for into, array in zip((values, extent), found, strict=False):
                    into[..., placement.rows[..., None], placement.columns] = array[..., :width]
                    into[..., placement.rows, n:] = array[..., width:]
                exact[..., placement.rows] = found[2]
                log_scale += found[3].sum(-2)
            yield Rows(values, extent, exact, log_scale)

    @functools.cached_property
    def block_starts(self) -> np.ndarray:
        """Where each site's covariance starts, when those of all real sites lie end to end."""
        return np.concatenate([[0], np.cumsum(self.layout.size**2 * ~self.layout.discrete)])

    @functools.cached_property
    def blocks(self) -> Mapping[GaussianClique, tuple[np.ndarray, ...]]:
        """For each clique: the rows and columns of its own sites' covariances, and their places."""
        found, layout = {}, self.layout
        for clique in self.ordered:
            cells = clique.cells[: clique.count]
            sites = layout.sites_at(cells)
            i, j = np.nonzero(sites[:, None] == sites)
            within = cells - layout.start[sites]
            places = self.block_starts[sites[i]] + within[i] * layout.size[sites[i]] + within[j]
            found[clique] = i, j, places
        return found

    def _parents(self, groups: Sequence[Group]) -> dict[int, list[int]]:
        """Return the hidden real parents of each hidden site that has just one distribution."""
        found: dict[int, list[list[int]]] = {}
        for group in groups:
            if (column := group.child) is not None and group.sites[0, column] in self._cells:
                for row in group.sites.tolist():
                    found.setdefault(row.pop(column), []).append(row)
        return {
            child: [site for site in each[0] if site in self._cells]
            for child, each in found.items()
            if len(each) == 1
        }

    def _place(self) -> None:
        """Give each instance its rows, in the clique where its first site is eliminated."""
        for number, source in enumerate(self.sources):
            keys = np.column_stack([self.homes[number], source.modes])
            for instances in alike(keys):
                home, *modes = keys[instances[0]].tolist()
                clique, states = self.ordered[home], tuple(modes)
                link = clique.link(source.cells[instances], states)
                count = len(instances) * source.height
                lines = np.arange(clique.height, clique.height + count).reshape(len(instances), -1)
                axes = tuple(2 + i for i in sorted(range(len(states)), key=states.__getitem__))
                where = axes, link.modes, lines, link.columns[:, None]
                clique.placements.append(Placement(number, instances, *where))
                clique.height += count

    def _require_room(self) -> int:
        def entries(clique: GaussianClique) -> int:
            n = len(clique.cells) + 1
            return math.prod(clique.shape) * n * max(n, clique.height // 8)

        largest = max(self.ordered, key=entries)
        nbytes = 8 * (3 * sum(map(entries, self.ordered)) + WORKING_COPIES * entries(largest))
        cure = COLLAPSE if largest.modes else CURE
        require_tree(self.layout, nbytes, largest.modes or largest.own + largest.shared, cure)
        return nbytes


def _tuples(matrix: np.ndarray) -> Iterable[Scope]:
    """Return a matrix's rows. Tuples of integers, unlike lists, spare the garbage collector."""
    return zip(*matrix.T.tolist(), strict=True) if matrix.size else [()] * len(matrix)


def _lined(array: np.ndarray, placement: Placement) -> np.ndarray:
    """Return a placement's instances as (batch, the clique's modes, instances, the rest)."""
    taken = array[:, placement.instances]
    if not placement.modes:
        return taken
    rest = range(2 + len(placement.axes), array.ndim)
    moved = taken.transpose(0, *placement.axes, 1, *rest)
    return moved.reshape(len(array), *placement.modes, *moved.shape[1 + len(placement.axes) :])
