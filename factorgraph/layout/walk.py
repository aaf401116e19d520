"""Walks over factors: each after its parents, and in search of a loop."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Literal, TypeVar

F = TypeVar("F", bound=Hashable)
V = TypeVar("V", bound=Hashable)


def has_loop(scopes: Iterable[Iterable[V]]) -> bool:
    """Tell whether factors over some sets of variables close a loop. Equal sets count once."""
    above, seen = dict[V, V](), set[frozenset[V]]()

    def root(v: V) -> V:
        while above.setdefault(v, v) != v:
            above[v] = v = above[above[v]]
        return v

    for scope in map(frozenset, scopes):
        if scope not in seen:
            seen.add(scope)
            if len(roots := {root(v) for v in scope}) < len(scope):
                return True
            above |= dict.fromkeys(roots, next(iter(roots))) if roots else {}
    return False


def parents_first(
    factors: Mapping[F, tuple[V | None, Iterable[V]]],
    unknown: Iterable[V],
    ties: Literal["listed", "sweeps", "breadth"],
) -> Iterator[tuple[F | None, V | None]]:
    """Visit every factor once, and give every unknown variable a value once.

    Parameters
    ----------
    factors
        For each factor: the child that it can give a value to, if any, and its parents.
    unknown
        The variables that have no value yet.
    ties
        Which goes next, of the factors whose parents all have values: the first that is listed,
        the next on repeated sweeps down the list, or the one that has waited longest.

    Yields
    ------
    A factor and its child; or a factor and None, if it only weighs values that are there; or None
    and a variable that the caller must supply, since it has no factor or lies on a cycle.
    """
    absent, listed, clock = dict.fromkeys(unknown), list(factors), itertools.count()
    waiting: dict[int, V | None] = {}
    lacking: list[set[V]] = []
    readers, mentions = defaultdict[V, list[int]](list), dict[V | None, int]()
    for i, (child, parents) in enumerate(factors.values()):
        needed = dict.fromkeys(parent for parent in parents if parent in absent)
        waiting[i] = child
        lacking.append(set(needed))
        mentions.setdefault(child, len(mentions))
        for parent in needed:
            mentions.setdefault(parent, len(mentions))
            readers[parent].append(i)
    ready: list[tuple[int, int]] = []
    turn, place = 0, -1

    def release(candidates: Iterable[int]) -> None:
        for i in (i for i in candidates if not lacking[i]):
            turns = {"listed": 0, "sweeps": turn + (i < place), "breadth": next(clock)}
            heapq.heappush(ready, (turns[ties], i))

    release(sorted(waiting, key=lambda i: mentions[waiting[i]]))
    while waiting or absent:
        if ready:
            turn, place = heapq.heappop(ready)
            factor, variable = listed[place], waiting.pop(place)
        else:
            children, factor, place = set(waiting.values()), None, -1
            variable = next((x for x in absent if x not in children), next(iter(absent)))
        if variable is None or variable not in absent:
            yield factor, None
            continue
        yield factor, variable
        del absent[variable]
        for i in readers[variable]:
            lacking[i].remove(variable)
        release(readers[variable])
