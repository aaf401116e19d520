"""The search for an order in which to sum variables out.

Simplicial variables, whose neighbours are all joined already, go first: that is never wrong. For
the rest no one greedy rule is good on all graphs: weighted fill suits Bayesian networks, and a
sweep suits grids. So several are tried, and then parts of the best order are redone with noise, for
about as long as a few runs would take. Effort is counted, not timed, so orders are repeatable.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

Neighbours = dict[int, set[int]]
#: What to do where no order fits in memory.
CURE = "Use an approximate schedule, such as schedules.Loopy()."
#: An order is given up once its tables hold this many entries.
HOPELESS = 2**44
#: Beyond this many entries, no refinement would bring an order within reach.
BEYOND_REPAIR = 2**36
#: A graph several times this size is first judged by a part of it, which cannot be harder.
PROBE = 2500
#: A unit of effort is about a microsecond. The search may spend one for this many entries...
ENTRIES_PER_EFFORT = 150
#: ...and this many in all.
MOST_EFFORT = 1_200_000
#: How many rules are tried besides the first, before any noise.
RULES = 3
#: A variable with more neighbours than this is left to the search, even if it is simplicial.
FEW_NEIGHBOURS = 16


class EliminationOrder(NamedTuple):
    """Variables in order, with the entries of all their cliques and the largest clique.

    An order that was given up is not `complete`, and its `work` is only a lower bound.
    """

    variables: list[int]
    work: int
    largest: frozenset[int]
    complete: bool = True


def neighbours(scopes: Iterable[Collection[int]]) -> Neighbours:
    """Return, for each variable, the others that share a scope with it."""
    found: Neighbours = {}
    for scope in scopes:
        for v in scope:
            found.setdefault(v, set()).update(scope)
    for v, around in found.items():
        around.discard(v)
    return found


def search(
    scopes: Iterable[Collection[int]],
    sizes: Sequence[int],
    keep: Collection[int] = (),
    hint: EliminationOrder | None = None,
) -> EliminationOrder:
    """Return a cheap order for all variables but `keep`, given the number of states of each.

    `hint` is the order of a similar graph. It is kept if it costs about as much here as there.
    """
    graph = neighbours(scopes)
    # Some part of a graph has a least degree of half the mean, and so a clique that large.
    if sum(map(len, graph.values())) > 2 * HOPELESS.bit_length() * len(graph):
        hub = max(graph, key=lambda v: len(graph[v]))
        return EliminationOrder([], HOPELESS, frozenset(graph[hub]), False)
    keep = set(keep)
    first = _simplicial(graph, sizes, keep)
    if graph.keys() <= keep:
        return first
    rest = _searched(graph, sizes, keep, hint)
    largest = max(first.largest, rest.largest, key=lambda x: math.prod(sizes[v] for v in x))
    work = first.work + rest.work
    return EliminationOrder(first.variables + rest.variables, work, largest, rest.complete)


def _simplicial(graph: Neighbours, sizes: Sequence[int], keep: set[int]) -> EliminationOrder:
    """Take out of a graph, lowest first, every variable that is or becomes simplicial."""
    heap, waiting = sorted(graph.keys() - keep), {*graph}
    order, work, peak, largest = [], 0, 0, frozenset[int]()
    while heap:
        waiting.remove(v := heapq.heappop(heap))
        around, entries = graph[v], sizes[v]
        if (others := len(around) - 1) >= FEW_NEIGHBOURS:
            continue
        for u in around:
            if others and len(around & graph[u]) < others:
                break
            entries *= sizes[u]
        else:
            order.append(v)
            work += entries
            if entries > peak:
                peak, largest = entries, frozenset([v, *around])
            for u in graph.pop(v):
                graph[u].remove(v)
                if u not in waiting:
                    waiting.add(u)
                    heapq.heappush(heap, u)
    return EliminationOrder(order, work, largest)


def _searched(
    graph: Neighbours, sizes: Sequence[int], keep: set[int], hint: EliminationOrder | None
) -> EliminationOrder:
    if len(graph) > 3 * PROBE:
        near = set(_breadth_first(graph, max(graph, key=lambda v: len(graph[v])))[:PROBE])
        probe = _Search({v: graph[v] & near for v in near}, sizes, keep).run(refine=False)
        if not probe.complete:
            return probe
    searching = _Search(graph, sizes, keep)
    if hint is not None:
        listed = dict.fromkeys([*hint.variables, *graph])
        trial = _Trial(searching, 2 * hint.work + 1)
        if trial.follow(v for v in listed if v in graph and v not in keep).order.complete:
            return trial.order
    return searching.run()


def fewest_neighbours(
    graph: Neighbours, parents: Mapping[int, Collection[int]], widest: float = math.inf
) -> list[int]:
    """Return a minimum-degree order in which each variable comes before its `parents`.

    It stops short at a cycle of parents, or where the next clique would be past `widest`.
    """
    graph = {v: set(around) for v, around in graph.items()}
    children = Counter(v for each in parents.values() for v in each)
    heap, order = sorted((len(graph[v]), v) for v in graph if not children[v]), []
    while heap:
        degree, v = heapq.heappop(heap)
        if v in graph and degree == len(graph[v]):
            if degree > widest:
                break
            order.append(v)
            children.subtract(parents.get(v, ()))
            for u in _remove(graph, v):
                if not children[u]:
                    heapq.heappush(heap, (len(graph[u]), u))
    return order


def _remove(graph: Neighbours, v: int) -> set[int]:
    """Take a variable out, joining its neighbours to each other. Return them."""
    around = graph.pop(v)
    for u in around:
        graph[u] |= around
        graph[u] -= {u, v}
    return around


class _Trial:
    """One order under way. It stops once it costs `bound`."""

    def __init__(self, search: "_Search", bound: int) -> None:
        self.search, self.bound = search, bound
        self.graph = {v: set(around) for v, around in search.graph.items()}
        self.variables: list[int] = []
        self.work, self.peak, self.largest = 0, 0, frozenset[int]()
        search.effort += len(self.graph)

    @property
    def order(self) -> EliminationOrder:
        return EliminationOrder(self.variables, self.work, self.largest, self.work < self.bound)

    def follow(self, variables: Iterable[int]) -> "_Trial":
        for v in variables:
            if not self._count(v):
                break
            _remove(self.graph, v)
        return self

    def greedy(self, weight: Sequence[int], score: Callable[[int, int], float]) -> "_Trial":
        """Take the variable of least ``score(variable, fill)`` until none is left.

        Its fill is the sum, over the pairs of its neighbours not yet joined, of their weights'
        product. It is kept up to date edge by edge, so that a hub costs no more than its edges.
        """
        graph, keep = self.graph, self.search.keep
        total: Callable[[set[int]], int] = len
        if weight is not self.search.ones:
            total = lambda some: sum(map(weight.__getitem__, some))  # noqa: E731
        degree, fill = {v: total(around) for v, around in graph.items()}, {}
        for v, around in graph.items():
            pairs = degree[v] ** 2
            for u in around:
                pairs -= weight[u] * (weight[u] + total(around & graph[u]))
            fill[v] = pairs // 2
        self.search.effort += sum(map(len, graph.values()))
        scores = {v: score(v, fill[v]) for v in graph if v not in keep}
        heap = sorted((value, v) for v, value in scores.items())
        while heap:
            value, v = heapq.heappop(heap)
            if scores.get(v) != value:
                continue
            if not self._count(v):
                break
            around = graph[v]
            touched = set(around)
            for a in around if fill[v] else ():
                for b in around - graph[a] - {a}:
                    common = graph[a] & graph[b]
                    shared, product = total(common), weight[a] * weight[b]
                    for c in common:
                        fill[c] -= product
                    for x, y in ((a, b), (b, a)):
                        fill[x] += weight[y] * (degree[x] - shared)
                        degree[x] += weight[y]
                        graph[x].add(y)
                    touched |= common
                    self.search.effort += 2
            for u in around:
                graph[u].remove(v)
                degree[u] -= weight[v]
                fill[u] -= weight[v] * (degree[u] - degree[v] + weight[u])
            del graph[v], scores[v]
            self.search.effort += len(touched)
            for u in touched:
                if u in scores and scores[u] != (value := score(u, fill[u])):
                    scores[u] = value
                    heapq.heappush(heap, (value, u))
        return self

    def sweep(self, rng: random.Random) -> "_Trial":
        """Cross each connected part level by level, from one of its far ends."""
        for v in rng.sample(list(self.graph), len(self.graph)):
            if v in self.graph and v not in self.search.keep and self.work < self.bound:
                levels = _breadth_first(self.graph, _breadth_first(self.graph, v)[-1])
                self.follow(u for u in levels if u not in self.search.keep)
        return self

    def states(self, v: int) -> int:
        """Return the entries of the clique that taking a variable out would form."""
        around, sizes = self.graph[v], self.search.sizes
        if len(around) > HOPELESS.bit_length():
            return 2 * HOPELESS
        return math.prod(map(sizes.__getitem__, around), start=sizes[v])

    def _count(self, v: int) -> bool:
        entries = self.states(v)
        self.variables.append(v)
        self.work += entries
        self.search.effort += 1 + len(self.graph[v]) // 2
        if entries > self.peak:
            self.peak, self.largest = entries, frozenset([v, *self.graph[v]])
        return self.work < self.bound


class _Search:
    def __init__(self, graph: Neighbours, sizes: Sequence[int], keep: set[int]) -> None:
        self.graph, self.sizes, self.keep, self.effort = graph, sizes, keep, 0
        self.rng, self.ones = random.Random(0), [1] * len(sizes)
        self.weights = sizes if len({sizes[v] for v in graph}) > 1 else self.ones

    def run(self, refine: bool = True) -> EliminationOrder:
        best = self._by_fill(_Trial(self, HOPELESS), self.weights, 0.0).order
        one_trial = self.effort
        for attempt in itertools.count():
            allowed = min(best.work // ENTRIES_PER_EFFORT - one_trial, MOST_EFFORT)
            if attempt == 0:  # a sweep is cheap, and on a grid it wins by far
                allowed = best.work // ENTRIES_PER_EFFORT
            if self.effort >= allowed or (best.complete and not refine):
                break
            if attempt >= RULES and best.work > BEYOND_REPAIR:
                break
            found = self._attempt(attempt, best)
            if found.complete:
                best = found
        return best

    def _attempt(self, attempt: int, best: EliminationOrder) -> EliminationOrder:
        trial, rng = _Trial(self, min(best.work, HOPELESS)), self.rng
        if attempt == 0:
            return trial.sweep(rng).order
        if attempt == 1 and self.weights is not self.ones:
            return self._by_fill(trial, self.ones, 0.0).order
        if attempt == 2:
            return trial.greedy(self.ones, lambda v, fill: fill and trial.states(v)).order
        if best.complete and rng.random() < 0.7:
            trial.follow(best.variables[: int(len(best.variables) * rng.random() ** 0.5)])
        if rng.random() < 0.15:
            return trial.sweep(rng).order
        return self._by_fill(trial, rng.choice([self.weights, self.ones]), rng.random()).order

    def _by_fill(self, trial: _Trial, weight: Sequence[int], noise: float) -> _Trial:
        graph, chance = trial.graph, self.rng.random
        bias = {v: 1.0 + noise * chance() for v in graph}
        # Fill for each neighbour favours the rim of what has gone already over a fresh hole.
        power = chance() if noise else 0.0
        return trial.greedy(
            weight, lambda v, fill: fill and fill * bias[v] / len(graph[v]) ** power
        )


def _breadth_first(graph: Mapping[int, set[int]], start: int) -> list[int]:
    order, seen = [start], {start}
    for v in order:
        fresh = graph[v] - seen
        seen |= fresh
        order += sorted(fresh, key=lambda u: len(graph[u]))
    return order
