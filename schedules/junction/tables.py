"""Running a tree's contractions on log weights: in NumPy, or through the kernel once that pays."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.engine.linalg import logsumexp, peak
from factorgraph.engine.runner import PATIENCE_SECONDS
from factorgraph.messages.discrete import align
from factorgraph.schedules.junction.tree import Contraction, Scope, Tree

#: A run that visits more entries than this takes NumPy longer than loading the kernel takes.
MANY_ENTRIES = 10**7
#: What a contraction costs NumPy beyond its entries, in entries.
OVERHEAD = 1000
KERNEL = "factorgraph.schedules.junction.kernel"


def contract(scopes: Sequence[Scope], by_max: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``log sum(exp(a + b))``, or the largest term, over the axes that the result lacks.

    `scopes` are those of the result, `a` and `b`. Each array has one more axis, last, for a batch.
    An axis that only the result has gets length one.
    """
    out, mine, its = scopes
    summed = tuple(v for v in dict.fromkeys(mine + its) if v not in out)
    joint = align(a, mine, summed + out) + align(b, its, summed + out)
    if not summed:
        return joint
    joint = joint.reshape(-1, *joint.shape[len(summed) :])
    return joint.max(0) if by_max else logsumexp(joint, 0)


class TreeTables:
    """A tree ready to run. Leaves come as (batch, all their entries), each with a largest of 0."""

    #: The time that all trees have spent in NumPy: they share one kernel.
    _spent = 0.0

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.starts, self.inward_length, self.length = tree.placed()
        self._runs = 0
        sizes = np.array([tree.entries[table] for table in tree.answers], int)
        self._answer_sizes, self.answer_starts = sizes, np.cumsum(sizes) - sizes

    def shape(self, table: int) -> tuple[int, ...]:
        """Return the lengths of a table's axes."""
        return tuple(self.tree.sizes[v] for v in self.tree.scopes[table])

    def rule(self, each: Contraction, by_max: bool) -> Callable[..., np.ndarray]:
        """Return the NumPy function of one contraction."""
        return functools.partial(contract, [self.tree.scopes[table] for table in each], by_max)

    def posteriors(self, leaves: np.ndarray, compiled: bool | None) -> tuple[Any, np.ndarray]:
        """Return the log of the total weight, (batch,), and the answers' logs end to end."""
        tree = self.tree
        if self._compiles(len(leaves), compiled):
            found = self._kernel(leaves, None)[0]
        else:
            tables = self._numpy(leaves, tree.inward + tree.outward, False)
            found = self.rows([tables[table] for table in tree.roots + tree.answers], len(leaves))
        return found[:, : len(tree.roots)].sum(1), found[:, len(tree.roots) :]

    def normalised(self, answers: np.ndarray) -> np.ndarray:
        """Return the probabilities that the answers' logs stand for."""
        starts, sizes = self.answer_starts, self._answer_sizes
        if not len(starts):
            return answers
        weights = np.exp(answers - np.maximum.reduceat(answers, starts, 1).repeat(sizes, 1))
        return weights / np.add.reduceat(weights, starts, 1).repeat(sizes, 1)

    def inward(self, leaves: np.ndarray, by_max: bool, compiled: bool | None) -> np.ndarray:
        """Return the logs of the leaves and the inward messages, each at its place in `starts`."""
        if self._compiles(len(leaves), compiled):
            return self._kernel(leaves, by_max)[1]
        tables = self._numpy(leaves, self.tree.inward, by_max)
        return self.rows(list(tables.values()), len(leaves))

    def total(self, inward: np.ndarray) -> np.ndarray:
        """Return the log of the total weight, (batch,), given the inward messages."""
        return inward[:, self.starts[self.tree.roots]].sum(1)

    def rows(self, tables: Sequence[np.ndarray], batch: int) -> np.ndarray:
        """Return tables, whose last axis is the batch, end to end as (batch, entries)."""
        return np.concatenate([np.empty((0, batch)), *(x.reshape(-1, batch) for x in tables)]).T

    def choose(
        self, inward: np.ndarray, states: np.ndarray, rng: np.random.Generator | None = None
    ) -> None:
        """Fill `states` (draws, batch, sites) from the roots down: by chance, or with the best."""
        scopes, sizes = self.tree.scopes, self.tree.sizes
        flat, rows = inward.reshape(-1), np.arange(len(inward)) * inward.shape[1]
        for out, *pair in reversed(self.tree.inward):
            kept = scopes[out]
            free = [v for v in dict.fromkeys(scopes[pair[0]] + scopes[pair[1]]) if v not in kept]
            if not free:
                continue
            shape, known = [sizes[v] for v in free], states[..., list(kept)]
            # Many draws meet the same few states, and each of those needs its weights only once.
            case = (rows + known @ np.array(list(self._strides(out).values()), int)).ravel()
            some, which = [np.arange(len(case))] * 2
            if len(states) > 1:
                _, some, which = np.unique(case, return_index=True, return_inverse=True)
            logs = np.zeros((len(some), *shape))
            grid = np.indices((1, *shape), sparse=True)[1:]
            for table in pair:
                strides = self._strides(table)
                base = rows + known @ np.array([strides.get(v, 0) for v in kept], int)
                place = self.starts[table] + base.ravel()[some].reshape(-1, *[1] * len(free))
                steps = (strides[v] * x for v, x in zip(free, grid, strict=True) if v in strides)
                logs += flat[sum(steps, place)]
            logs = logs.reshape(len(some), -1)
            picked = logs.argmax(1)[which] if rng is None else _draw(logs, which, rng)
            for v, state in zip(free, np.unravel_index(picked, shape), strict=True):
                states[..., v] = state.reshape(states.shape[:2])

    def _strides(self, table: int) -> dict[int, int]:
        shape = self.shape(table)
        return {v: math.prod(shape[i + 1 :]) for i, v in enumerate(self.tree.scopes[table])}

    def _compiles(self, batch: int, compiled: bool | None) -> bool:
        tree = self.tree
        self._runs += 1
        if compiled is not None or not tree.inward:
            return bool(compiled and tree.inward)
        work = batch * tree.work + OVERHEAD * (len(tree.inward) + len(tree.outward))
        repeated = self._runs > 2 or TreeTables._spent > 10 * PATIENCE_SECONDS
        return KERNEL in sys.modules or work > MANY_ENTRIES or repeated

    def _numpy(
        self, leaves: np.ndarray, contractions: Sequence[Contraction], by_max: bool
    ) -> dict[int, np.ndarray]:
        tree, began, batch = self.tree, time.perf_counter(), len(leaves)
        needed = 8 * batch * (sum(tree.entries) + 4 * tree.widest)
        memory.require(needed, "The junction tree in NumPy", "Leave out compiled=False.")
        tables = dict(enumerate(self.split(leaves)))
        tables[tree.one] = np.zeros(batch)
        with np.errstate(divide="ignore"):
            for out, a, b in contractions:
                tables[out] = self.rule((out, a, b), by_max)(tables[a], tables[b])
        TreeTables._spent += time.perf_counter() - began
        return tables

    def split(self, leaves: np.ndarray) -> list[np.ndarray]:
        """Return each leaf with its own axes, and then the batch's."""
        ends = itertools.pairwise(self.starts[: self.tree.one + 1].tolist())
        return [leaves.T[i:j].reshape(*self.shape(t), -1) for t, (i, j) in enumerate(ends)]

    def _kernel(self, leaves: np.ndarray, by_max: bool | None) -> tuple[np.ndarray, np.ndarray]:
        """Run both passes if `by_max` is None. Otherwise run the inward one, and keep its logs."""
        from factorgraph.schedules.junction import kernel

        contractions, places, first, axes, wanted, columns, longest = self._arrays
        batch, block = len(leaves), max(kernel.BLOCK, longest)
        how, rows, length = kernel.PLAIN, 1, self.length
        if by_max is not None:
            how = kernel.LOG_MAX if by_max else kernel.LOG_SUM
            rows, length = batch, self.inward_length
            contractions, wanted, columns = contractions[: len(self.tree.inward)], wanted[:0], 0
        stores, results = np.empty((rows, length + 2 * block)), np.empty((batch, columns))
        kernel.run(
            *(contractions, places, first, axes, wanted, self.tree.one, how),
            *(np.ascontiguousarray(leaves), stores, results),
            *(np.empty((kernel.MOST_AXES, 5), int), np.empty((3, block), int), np.empty(block)),
            np.empty((len(places), 3)),
        )
        return results, stores

    @functools.cached_property
    def _arrays(self) -> tuple[Any, ...]:
        tree = self.tree

        def joined(rows: Sequence[Sequence[int]]) -> np.ndarray:
            return np.fromiter(itertools.chain.from_iterable(rows), int)

        variables, rank = joined(tree.scopes), np.zeros(len(tree.sizes), int)
        rank[tree.order.variables] = np.arange(len(tree.rank))
        axes = np.column_stack([rank[variables], np.asarray(tree.sizes)[variables]])
        places, wanted = np.column_stack([self.starts, tree.entries]), tree.roots + tree.answers
        return (
            joined(tree.inward + tree.outward).reshape(-1, 3),
            places,
            np.cumsum([0, *map(len, tree.scopes)]),
            axes,
            np.array(wanted),
            int(places[wanted, 1].sum()),
            int(axes[:, 1].max()),
        )


def _draw(logs: np.ndarray, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a draw from each of the rows `which` of some log weights."""
    running = np.cumsum(np.exp(logs - peak(logs, 1)), 1)
    running = running / running[:, -1:] + np.arange(len(logs))[:, None]
    chance = np.minimum(which + rng.random(len(which)), np.nextafter(which + 1.0, 0))
    return np.searchsorted(running.ravel(), chance, "right") - which * logs.shape[1]
