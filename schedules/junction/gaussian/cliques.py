"""Cliques of real variables: an elimination order, and merging cliques too small to call alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from factorgraph.layout import elimination_order
from factorgraph.layout.flat import Sites
from factorgraph.schedules.junction.refusal import CURE, require_tree

#: Up to this many sites, ordering in Python is quicker than importing scipy.
FEW_SITES = 1500
#: Children go before their parents only while no clique has more sites than this.
WIDEST_DIRECTED = 64
#: The fixed cost of one clique, in the units of `_cost`: about nanoseconds.
CALL = 250_000
#: Roughly how many arrays of a clique's full size are alive while it is worked on.
WORKING_COPIES = 30
COLLAPSE = CURE + " Over time, schedules.ForwardBackward() collapses the mixture."


@dataclass(eq=False)
class Clique:
    """Real sites that are eliminated together (`own`), and their separator (`shared`).

    `modes` are the discrete sites that it or any descendant depends on.
    `width` and `shared_width` count the hidden cells of `own` and of `shared`.
    """

    own: list[int]
    shared: set[int]
    modes: set[int]
    width: int
    shared_width: int
    children: list["Clique"] = field(default_factory=list)


def plan_cliques(
    layout: Sites,
    scopes: Sequence[Sequence[int]],
    modes: Sequence[Sequence[int]],
    widths: Mapping[int, int],
    parents: Mapping[int, Sequence[int]],
    small: bool,
) -> tuple[list[Clique], dict[int, int]]:
    """Return the cliques, children first, and each site's rank in the order of elimination.

    `scopes` and `modes` hold each factor's hidden real and discrete sites. `widths` counts each
    site's hidden cells, and `parents` has the parents of the sites that exactly one factor defines.
    With `small`, cliques are merged only where that saves arithmetic, and not to save calls.
    """
    graph = elimination_order.neighbours([*([site] for site in widths), *scopes])
    order = _order(graph, parents)
    rank = {site: i for i, site in enumerate(order)}
    own_modes: dict[int, set[int]] = {}
    for scope, each in zip(scopes, modes, strict=True):
        if each:
            own_modes.setdefault(min(scope, key=rank.__getitem__), set()).update(each)
    merger = _Merger(layout, widths, 0 if small else CALL)
    waiting: dict[int | None, list[Clique]] = {}
    for site in order:
        children = waiting.pop(site, [])
        shared = {other for other in graph[site] if rank[other] > rank[site]}
        shared = shared.union(*(child.shared for child in children)) - {site}
        below = own_modes.get(site, set()).union(*(child.modes for child in children))
        clique = Clique([site], shared, below, widths[site], merger.width(shared))
        merger.require_room(clique)
        clique.children = (
            merger.side_by_side([c for c in children if not merger.absorb(clique, c)])
            + clique.children
        )
        waiting.setdefault(min(shared, key=rank.__getitem__, default=None), []).append(clique)
    found = merger.side_by_side(waiting.get(None, []))
    for clique in found:
        found += clique.children
    return found[::-1], rank


class _Merger:
    def __init__(self, layout: Sites, widths: Mapping[int, int], call: int) -> None:
        self.call = call
        self.layout, self.widths, self.sizes = layout, widths, layout.size.tolist()

    def width(self, sites: set[int]) -> int:
        return sum(map(self.widths.__getitem__, sites))

    def require_room(self, clique: Clique) -> None:
        width = clique.width + clique.shared_width + 1
        nbytes = 8 * WORKING_COPIES * self._components(clique) * width**2
        sites = clique.modes or clique.shared
        require_tree(self.layout, nbytes, sites, COLLAPSE if clique.modes else CURE, whole=False)

    def absorb(self, parent: Clique, child: Clique) -> bool:
        """Merge a child into its parent, if one call on the two costs less than two."""
        if not self._worth_merging(parent, child, parent.shared_width):
            return False
        self._take(parent, child)
        return True

    def side_by_side(self, siblings: list[Clique]) -> list[Clique]:
        """Merge small siblings that have the same modes, as around a hub."""
        found, last = [], dict[frozenset[int], Clique]()
        for clique in siblings:
            other = last.get(key := frozenset(clique.modes))
            width = self.width(other.shared | clique.shared) if other else 0
            if other and self._worth_merging(other, clique, width):
                other.shared, other.shared_width = other.shared | clique.shared, width
                self._take(other, clique)
            else:
                last[key] = clique
                found.append(clique)
        return found

    def _take(self, clique: Clique, other: Clique) -> None:
        clique.own += other.own
        clique.width += other.width
        clique.children += other.children

    def _components(self, clique: Clique) -> int:
        return math.prod(map(self.sizes.__getitem__, clique.modes))

    def _worth_merging(self, clique: Clique, other: Clique, shared_width: int) -> bool:
        both = _cost(clique.width + other.width + shared_width)
        merged = both - _cost(clique.width + clique.shared_width)
        apart = self._components(other) * _cost(other.width + other.shared_width)
        # The larger the clique, the less a call matters beside its arithmetic.
        saved = self.call * min(1.0, 2 * self.call / both)
        return self._components(clique) * merged < apart + saved


def _cost(width: int) -> int:
    return width**2 * (min(width, 100 + width // 5) // 2 + 40)


def _order(graph: elimination_order.Neighbours, parents: Mapping[int, Sequence[int]]) -> list[int]:
    """Take children before their parents while that keeps cliques small.

    Beliefs then flow back the way that the model runs. The other way, a child with little or no
    noise gives its parent through an inverse, and along a stable chain round-off would compound.
    """
    if 2 * len(parents) >= len(graph):
        order = elimination_order.fewest_neighbours(graph, parents, WIDEST_DIRECTED)
        if len(order) == len(graph):
            return order
    if len(graph) <= FEW_SITES:
        return elimination_order.fewest_neighbours(graph, {})
    return _by_library(graph)


def _by_library(graph: elimination_order.Neighbours) -> list[int]:
    """Return SuperLU's multiple minimum degree order, from a factorisation that keeps nothing."""
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    sites = np.array(sorted(graph))
    rows = [[site, *graph[site]] for site in sites.tolist()]
    ends = np.cumsum([0, *map(len, rows)])
    weights = np.full(ends[-1], 1e-9)
    weights[ends[:-1]] = 1.0
    pattern = sparse.csc_array((weights, np.searchsorted(sites, np.concatenate(rows)), ends))
    factored = spilu(pattern, 0.5, 1, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return sites[np.argsort(factored.perm_c)].tolist()
