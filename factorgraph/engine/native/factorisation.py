"""Generated loops for Cholesky's factorisation, in place.

The rows go in panels as high as a vector is wide. Each tile of a panel takes in all the finished
rows while it is in registers, and is written once.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from factorgraph.engine.native.contractions import TILE_REGISTERS
from factorgraph.engine.native.ir import FLOAT, INT, BasicBlock, Value, vector_of
from factorgraph.engine.native.lanes import full
from factorgraph.engine.native.machine import Machine, Operand, Place, Strided

Tile = list[list[Value]]


def cholesky(machine: Machine, matrix: Strided, least: Operand, share: float) -> None:
    """Do as `linalg.cholesky` to a stack of matrices whose rows are whole vectors."""
    (*stack, n, m), build, width = matrix.shape, machine.builder, machine.width
    scales, floor = (machine.allocate((k,), float, remembered=False) for k in (width, n))
    across = TILE_REGISTERS[width] // width
    across = across if m > 3 * across * width and not machine.rare else 1
    for index, _ in machine.sweep(stack, -1, n**3):
        for k in machine.count(n):
            own = machine.read(matrix, (*index, k, k))
            own = machine.lanes.apply("multiply", [own, full(FLOAT, 1, share)])
            both = machine.lanes.combine("maximum", own, machine.read(least, (*index, k)))
            machine.write(floor, (k,), -1, both)
        # The sizes are arguments of the subroutines, which therefore serve every matrix.
        sizes = (machine.offset(0, index, matrix.strides[:-2]), m, n // width, n - n % width)
        first, length, panels, tail = (build.add(machine.value(x), INT(0)) for x in sizes)
        room = _Room(Strided(matrix.storage, (n * m,), (1,), first), length, floor, scales)
        if n >= width:
            with build.subroutine():
                for k in machine.count(panels, positive=True):
                    _Panel(machine, room, machine.offset(0, [k], [width]), width).factor(across)
        if n % width:
            with build.subroutine():
                _Panel(machine, room, tail, n % width).factor(1)


class _Room(NamedTuple):
    """A matrix's `entries`, in rows of some `length`, and the `floor` of each pivot.

    `scales` holds the reciprocals of one panel's pivots.
    """

    entries: Strided
    length: Value
    floor: Strided
    scales: Strided


class _Panel:
    """Some rows of a matrix, from `start` on."""

    def __init__(self, machine: Machine, room: _Room, start: Place, height: int) -> None:
        self.machine, self.room = machine, room
        self.start, self.rows = start, [machine.offset(start, [i], [1]) for i in range(height)]

    def factor(self, across: int) -> None:
        """Finish the rows, in tiles that are at most `across` vectors wide."""
        machine, build, width = self.machine, self.machine.builder, self.machine.width
        before = build.sdiv(machine.value(self.start), INT(width))
        for k in machine.count(before):
            for row in self.rows:
                self._write(row, machine.offset(0, [k], [width]), full(FLOAT, width, 0.0))
        self._corner()
        column = machine.offset(self.start, [1], [width])
        left = build.sdiv(build.sub(self.room.length, machine.value(column)), INT(width))
        if across > 1:
            wide = build.sdiv(left, INT(across))
            self._beside(column, wide, across)
            column = machine.offset(column, [wide], [across * width])
            left = build.srem(left, INT(across))
        self._beside(column, left, 1)

    def _corner(self) -> None:
        """Factor the tile on the diagonal."""
        machine, lanes, width = self.machine, self.machine.lanes, self.machine.width
        rest = [vector for (vector,) in self._reduced([self.start])]
        for i, row in enumerate(self.rows):
            pivot = lanes.shuffle(rest[i], [i])
            counts = lanes.compare(">", pivot, machine.read(self.room.floor, (row,)))
            inverse = lanes.apply("divide", [full(FLOAT, 1, 1.0), pivot])
            inverse = machine.builder.select(counts, inverse, full(FLOAT, 1, 0.0))
            scale = lanes.apply("sqrt", [inverse])
            machine.write(self.room.scales, (i,), -1, scale)
            upper = vector_of(INT, width)([-(lane >= i) for lane in range(width)])
            bits = machine.builder.bitcast(self._times(scale, rest[i]), upper.type)
            bits = machine.builder.and_(bits, upper)
            self._write(row, self.start, machine.builder.bitcast(bits, rest[i].type))
            shares = self._times(inverse, rest[i])
            for j in range(i + 1, len(rest)):
                rest[j] = self._less(rest[j], lanes.shuffle(rest[i], [j]), shares)

    def _beside(self, first: Place, count: Value, across: int) -> None:
        """Solve with the corner for `count` tiles, each `across` vectors wide."""
        machine, width = self.machine, self.machine.width
        for k in machine.count(count):
            columns = [
                machine.offset(first, [k, j], [across * width, width]) for j in range(across)
            ]
            tile = self._reduced(columns)
            for i, row in enumerate(self.rows):
                scale = machine.read(self.room.scales, (i,))
                done = [self._times(scale, vector) for vector in tile[i]]
                for column, vector in zip(columns, done, strict=True):
                    self._write(row, column, vector)
                tile[i + 1 :] = self._without(tile[i + 1 :], row, self.rows[i + 1 :], done)

    def _reduced(self, columns: Sequence[Place]) -> Tile:
        """Return a tile, less what the rows of earlier panels account for."""
        machine, build, width = self.machine, self.machine.builder, self.machine.width
        first = [[self._read(row, column, width) for column in columns] for row in self.rows]
        entry, count = build.block, machine.value(self.start)
        with build.if_then(build.icmp_signed(">", count, INT(0))):
            before = build.block
            for k in machine.count(count, positive=True):
                held = [[build.phi(vector.type) for vector in row] for row in first]
                done = [self._read(k, column, width) for column in columns]
                found = self._without(held, k, self.rows, done)
                self._reach(held, (first, before), (found, build.block))
            end = build.block
        after = [[build.phi(vector.type) for vector in row] for row in first]
        self._reach(after, (first, entry), (found, end))
        return after

    def _reach(self, phis: Tile, *ways: tuple[Tile, BasicBlock]) -> None:
        """Say what a tile is after each of the blocks that lead to it."""
        for tile, block in ways:
            for phi, vector in zip(chain(*phis), chain(*tile), strict=True):
                self.machine.builder.add_incoming(phi, vector, block)

    def _without(self, tile: Tile, by: Place, rows: Sequence[Place], done: list[Value]) -> Tile:
        """Return some `rows` of a tile, less their multiples of the finished row `by`."""
        shares = [self._read(by, row, 1) for row in rows]
        return [
            [self._less(vector, share, part) for vector, part in zip(row, done, strict=True)]
            for row, share in zip(tile, shares, strict=True)
        ]

    def _times(self, number: Value, vector: Value) -> Value:
        lanes = self.machine.lanes
        return lanes.apply("multiply", [lanes.shuffle(number, [0] * vector.type.count), vector])

    def _less(self, total: Value, number: Value, vector: Value) -> Value:
        return self.machine.lanes.apply("subtract", [total, self._times(number, vector)])

    def _read(self, row: Place, column: Place, width: int) -> Value:
        return self.machine.read(self.room.entries, self._index(row, column), -1, width)

    def _write(self, row: Place, column: Place, vector: Value) -> None:
        self.machine.write(self.room.entries, self._index(row, column), -1, vector)

    def _index(self, row: Place, column: Place) -> tuple[Place]:
        first = self.machine.builder.mul(self.machine.value(row), self.room.length)
        return (self.machine.offset(column, [first], [1]),)
