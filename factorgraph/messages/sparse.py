"""Sums and maxima over a table of log weights, at a cost that follows its nonzero weights.

Each column is packed into a list of its nonzero rows (the ELLPACK format). That is part of the
rule, so the pattern of zeros is data: a kernel packs a table once, unless it changes with time.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond, loop, scan
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tree import Array, Tree

#: Shorter columns are not worth packing.
LEAST_ROWS = 48
#: Packing beats a dense sum of logs while at most one weight in so many is nonzero.
FEW = 3
#: At one in so many it beats a matrix product too.
VERY_FEW = 16


class PackedTable(NamedTuple):
    """The first `width` entries of `rows` and `logs` list the nonzero weights of each column.

    `few` tells whether they do, and `very_few` whether to prefer them to a matrix product.
    """

    rows: Array
    logs: Array
    width: Array
    few: Array
    very_few: Array

    @classmethod
    def of(cls, table: Array) -> "PackedTable":
        """Pack a traced table (n, ...), whose columns run along its first axis."""
        n, columns = len(table), table.shape[1:]
        width, shape = np.where(table > -np.inf, 1, 0).sum(0).max(), (n // FEW, *columns)

        def upward(k: Array, below: Array) -> tuple[Array, Array]:
            nearest = np.where(table[n - 1 - k] > -np.inf, n - 1 - k, below)
            return nearest, nearest

        def packed() -> tuple[Array, Array]:
            # For each entry, from the last row up: the first nonzero row from there on, or n.
            nearest = np.moveaxis(scan(n, upward, np.full(columns, n))[1], 0, -1)

            def take(k: Array, state: tuple[Array, Array]) -> tuple[Tree, Tree]:
                start = state[0]
                row = linalg.pick(nearest, np.maximum(n - 1 - start, 0), -1)
                row = np.where(start < n, row, n)
                within = np.minimum(row, n - 1)
                log = linalg.pick(np.moveaxis(table, 0, -1), within, -1)
                return (row + 1, k + 1), (within, np.where(row < n, log, -np.inf))

            start = np.zeros(columns, int), np.zeros((), int)
            return scan(n // FEW, take, start, until=lambda state: state[1] >= width)[1]

        few = width <= n // FEW
        rows, logs = cond(~few, lambda: (linalg.unset(shape, int), linalg.unset(shape)), packed)
        return cls(rows, logs, width, few, width <= n // VERY_FEW)

    def products(
        self, vector: Array, weights: Array, offsets: np.ndarray, shape: tuple[int, ...]
    ) -> Array:
        """Return the plain product of the table and log weights for its rows and for its columns.

        `offsets`, shaped as the table, says where each entry goes in a result of some `shape`.
        """
        by_row = lift(offsets.reshape(len(offsets), -1)[:, 0])

        def entries(k: Array, _: Array) -> tuple[Array, tuple[Array, Array]]:
            terms = np.exp(linalg.pick(vector, self.rows[k], -1) + self.logs[k] + weights)
            return k + 1, (by_row[self.rows[k]] + offsets[0], terms)

        _, found = scan(len(self.rows), entries, np.zeros((), int), lambda k: k >= self.width)
        return linalg.scattered(shape, found[0], found[1], self.width)

    def folded(self, vector: Array, by_max: bool = False) -> Array:
        """Return the log sum, or the maximum, of each column times log weights (..., n)."""

        def add(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, _ = state  # the total is in units of the largest term so far
            term = linalg.pick(vector, self.rows[k], -1) + self.logs[k]
            if not by_max:
                ratio = np.exp(-abs(term - np.maximum(top, -1e300)))
                total = np.where(term > top, total * ratio + 1.0, total + ratio)
            return np.maximum(top, term), total, k + 1

        shape = np.broadcast_shapes(vector.shape[:-1], self.rows.shape[1:])
        start = np.full(shape, -np.inf), np.zeros(() if by_max else shape), np.zeros((), int)
        top, total, _ = loop(len(self.rows), add, start, lambda state: state[2] >= self.width)
        return top if by_max else top + np.log(total)
