"""A binary join tree over discrete variables, as a table of contractions (Shenoy 1997).

Every message is one contraction: multiply two tables, and sum over the variables that the result
lacks. Inward, two messages meet and make a third. Outward, the message to each of the two is that
of the third, contracted with the other's. No clique is ever stored, and nothing is divided.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from factorgraph.layout.elimination_order import EliminationOrder

Scope = tuple[int, ...]
#: How many of a bucket's smallest tables are considered as partners for the very smallest.
PARTNERS = 6
#: Tables of this many entries hand their memory on once they are no longer needed.
WORTH_REUSING = 2048
#: ``(out, a, b)`` for ``out = sum(a * b)``, by table number.
Contraction = tuple[int, int, int]


class Tree:
    """The contractions that give the total weight, and the posterior of some scopes.

    Parameters
    ----------
    leaves
        The scopes of the first tables. The next table, `one`, is the constant 1.
    sizes
        The number of states of each variable.
    order
        The order in which to sum variables out.
    singles, joints
        The variables, and the leaves, whose posteriors are wanted.

    Attributes
    ----------
    scopes, entries
        For each table, its axes and its size.
    inward, outward
        The contractions, in order. Each of `answers` is the result of an outward one.
    roots
        Tables without axes, whose product is the total weight apart from any such leaves.
    work, widest
        The entries that all contractions visit, and the most that one does.
    """

    def __init__(
        self,
        leaves: Sequence[Scope],
        sizes: Sequence[int],
        order: EliminationOrder,
        singles: Collection[int],
        joints: Sequence[int],
    ) -> None:
        self.sizes, self.order, self.one = sizes, order, len(leaves)
        self.rank = {v: i for i, v in enumerate(order.variables)}
        self.scopes = [*leaves, ()]
        self.entries = [self._count(scope) for scope in self.scopes]
        self.inward: list[Contraction] = []
        self.outward: list[Contraction] = []
        self.roots: list[int] = []
        self.answers: list[int] = []
        #: For each inward table, the entries that the contraction which takes it visits.
        self._visits: dict[int, int] = {}
        self._collect()
        self.work = sum(self._visits[a] for _, a, _ in self.inward)
        self.widest = max(self._visits.values(), default=1)
        self._distribute(singles, joints)

    def below(self, table: int) -> list[int]:
        """Return the leaves that an inward table is made from, nearest first."""
        made, found = {each[0]: each for each in self.inward}, [table]
        for each in found:
            found += made[each][1:] if each in made else ()
        return [each for each in found if each < self.one]

    def placed(self) -> tuple[np.ndarray, int, int]:
        """Return where each table starts in one array, and its length after each pass."""
        entries, answers = self.entries, set(self.answers)
        large = {table for table, size in enumerate(entries) if size >= WORTH_REUSING}
        touching = [each for each in self.outward if not large.isdisjoint(each)] if large else []
        last = {table: each for each in touching for table in each[1:]}
        spare: dict[int, list[int]] = {}
        #: For a table that takes over memory, the first that had it.
        owner: dict[int, int] = {}
        for each in touching:
            if free := spare.get(entries[each[0]]):
                owner[each[0]] = free.pop()
            for table in each[1:]:
                if table in large and last[table] is each and table not in answers:
                    spare.setdefault(entries[table], []).append(owner.get(table, table))
        own = np.array(entries)
        own[list(owner)] = 0
        ends = np.cumsum(own)
        starts = ends - own
        starts[list(owner)] = starts[list(owner.values())]
        return starts, int(ends[self.one + len(self.inward)]), int(ends[-1])

    def _count(self, variables: Collection[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, variables))

    def _collect(self) -> None:
        """Sum the variables out in order, each from the bucket of the tables that hold it."""
        rank, scopes, entries, sizes = self.rank.__getitem__, self.scopes, self.entries, self.sizes
        buckets: list[list[tuple[int, int]]] = [[] for _ in self.rank]
        holders = dict(Counter(itertools.chain.from_iterable(scopes)))
        for table, scope in enumerate(scopes):
            if scope:
                buckets[min(map(rank, scope))].append((entries[table], table))
        for bucket in buckets:
            heapq.heapify(bucket)
            while bucket:
                visits, a = heapq.heappop(bucket)
                b = self._partner(a, bucket) if bucket else self.one
                both = [*(mine := scopes[a])]
                for v in scopes[b]:
                    if v in mine:
                        holders[v] -= 1
                    else:
                        both.append(v)
                        visits *= sizes[v]
                kept, size, out = [], 1, len(scopes)
                for v in both:
                    if holders[v] > 1:
                        kept.append(v)
                        size *= sizes[v]
                # What is summed out soonest changes slowest, so inner loops run over plain rows.
                kept.sort(key=rank)
                scopes.append(tuple(kept))
                entries.append(size)
                self._visits[a] = self._visits[b] = visits
                self.inward.append((out, a, b))
                if kept:
                    heapq.heappush(buckets[rank(kept[0])], (size, out))
                else:
                    self.roots.append(out)

    def _partner(self, table: int, bucket: list[tuple[int, int]]) -> int:
        """Take from a bucket the table that makes the smallest product with another."""
        if len(bucket) == 1 or (mine := {*self.scopes[table]}).issubset(self.scopes[bucket[0][1]]):
            return heapq.heappop(bucket)[1]
        few = [heapq.heappop(bucket) for _ in range(min(len(bucket), PARTNERS))]
        best = min(few, key=lambda x: x[0] * self._count(mine.difference(self.scopes[x[1]])))
        for each in few:
            if each is not best:
                heapq.heappush(bucket, each)
        return best[1]

    def _distribute(self, singles: Collection[int], joints: Sequence[int]) -> None:
        """Send messages outward, as far as the tables that the answers are read from."""
        scopes, entries, visits = self.scopes, self.entries, self._visits
        # A variable is read where that costs least. A leaf gets a message only for that purpose.
        costs = {t: entries[t] + (visits[t] if t < self.one else 0) for t in visits}
        home = {v: t for t in sorted(costs, key=costs.__getitem__)[::-1] for v in scopes[t]}
        self.answers = [*range(len(scopes), len(scopes) + len(singles) + len(joints))]
        scopes += [*((v,) for v in singles), *(scopes[t] for t in joints)]
        entries += [*(self.sizes[v] for v in singles), *(entries[t] for t in joints)]
        asked: dict[int, list[int]] = {}
        homes = [*map(home.__getitem__, singles), *joints]
        for table, answer in zip(homes, self.answers, strict=True):
            asked.setdefault(table, []).append(answer)
        needed = set(asked)
        for out, a, b in self.inward:
            if a in needed or b in needed:
                needed.add(out)
        back = dict.fromkeys(self.roots, self.one)
        for out, a, b in reversed(self.inward):
            for table, other in ((a, b), (b, a)):
                if table in needed:
                    back[table] = message = len(scopes)
                    scopes.append(scopes[table])
                    entries.append(entries[table])
                    self.outward.append((message, back[out], other))
                    self.work += visits[table]
                    for answer in asked.get(table, ()):
                        self.outward.append((answer, table, message))
                        self.work += entries[table]
