"""Generated loops for the operations that combine many elements: reductions and products."""

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from factorgraph.engine.native.ir import FLOAT, INT, Type, Value, vector_of
from factorgraph.engine.native.lanes import COMPUTED, full
from factorgraph.engine.native.machine import Machine, Operand, Place, Strided, lane_axis

#: Vector registers given to one tile of a matrix product, by the machine's vector width.
TILE_REGISTERS = {8: 24, 4: 12, 2: 12}


def reduce(machine: Machine, name: str, source: Operand, axes: Sequence[int], out: Strided) -> None:
    """Fold `axes` of `source` into `out` with the ufunc `name`."""
    with machine.operation(machine.instructions(source)):
        _reduce(machine, name, source, axes, out)


def _reduce(
    machine: Machine, name: str, source: Operand, axes: Sequence[int], out: Strided
) -> None:
    lanes, axis = machine.lanes, lane_axis(source.shape)
    folded = [n if i in axes else 1 for i, n in enumerate(source.shape)]
    along = axis if axis in axes else -1
    vectors = math.prod(-(-n // machine.width) if i == along else n for i, n in enumerate(folded))
    weight = machine.weight(source)
    for index, width in machine.sweep(out.shape, -1 if axis in axes else axis, vectors * weight):
        widths = [width] if along < 0 else _widths(folded[along], machine.width)
        totals = {n: _Total(machine, name, out.storage.kind, n, vectors * weight) for n in widths}
        for inner, run in machine.sweep(folded, along, weight):
            at = [inner[i] if i in axes else index[i] for i in range(len(folded))]
            totals[max(width, run)].add(machine.read(source, at, axis, max(width, run)))
        parts = [total.value() for total in totals.values()]
        if along >= 0:
            parts = [lanes.across(name, part) for part in parts]
        machine.write(out, index, axis, _pairwise(machine, name, parts))


def _widths(n: int, width: int) -> list[int]:
    return [each for each in (width * (n >= width), n % width) if each]


def _pairwise(machine: Machine, name: str, parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return machine.lanes.combine(name, *(_pairwise(machine, name, half) for half in halves))


class _Total:
    """A running reduction: a balanced tree where it is unrolled, a variable inside loops."""

    def __init__(self, machine: Machine, name: str, kind: type, width: int, work: int) -> None:
        self.machine, self.name = machine, name
        self.parts: list[Value] = []
        self.variable = None
        if machine.rolls(work):
            extreme = math.inf if kind is float else 2**63 - 1
            neutral = {"maximum": -extreme, "minimum": extreme, "multiply": 1, "logical_and": 1}
            start = full(COMPUTED[kind], width, neutral.get(name, 0))
            self.type, self.variable = start.type, machine.variable(start.type)
            machine.builder.store(start, self.variable)

    def add(self, vector: Value) -> None:
        if self.variable is None:
            self.parts.append(vector)
        else:
            total = self.machine.lanes.combine(self.name, self.value(), vector)
            self.machine.builder.store(total, self.variable)

    def value(self) -> Value:
        if self.variable is None:
            return _pairwise(self.machine, self.name, self.parts)
        return self.machine.builder.load(self.variable, typ=self.type)


def scatter(machine: Machine, offsets: Strided, terms: Strided, count: Value, out: Strided) -> None:
    """Add the first `count` rows of `terms` to a contiguous array, each entry at its offset."""
    lanes, flat = machine.lanes, Strided(out.storage, (math.prod(out.shape),), (1,), out.offset)
    for k in machine.count(count):
        for index, _ in machine.sweep(terms.shape[1:], -1, math.prod(terms.shape)):
            at = [lanes.scalar(machine.read(offsets, (k, *index)))]
            both = [machine.read(flat, at), machine.read(terms, (k, *index))]
            machine.write(flat, at, -1, lanes.apply("add", both))


def matmul(
    machine: Machine, left: Strided, right: Strided, out: Strided, sparse: bool, upper: bool
) -> None:
    """Multiply stacks of matrices, a tile of the result at a time, each held in registers.

    If `sparse`, each tile leaves out the terms before the first that is not zero, and after the
    last. They are found at run time, so triangular, banded and empty factors all gain.
    If `upper`, the tiles below the diagonal are left unwritten.
    """
    with machine.operation(machine.vectors(out.shape) * left.shape[-1] // 2):
        _matmul(machine, left, right, out, sparse, upper)


def _matmul(
    machine: Machine, left: Strided, right: Strided, out: Strided, sparse: bool, upper: bool
) -> None:
    *stack, rows, columns = out.shape
    inner, vectors = left.shape[-1], -(-columns // machine.width)
    small = machine.rare and not sparse and rows > 1  # a lone sum would wait on itself
    across = min(vectors, 2 if sparse or upper else 1 if small else 4 if machine.width == 8 else 3)
    most = min(4 if small else 8, TILE_REGISTERS[machine.width] // across)
    down = -(-rows // -(-rows // most))
    work = rows * vectors * inner
    rolled = machine.rolls(work // 2)
    for index, _ in machine.sweep(stack, -1, work):
        if sparse:
            spans = machine.allocate((rows, 2), int, remembered=False)
            for row, height in machine.blocks(rows, down, rolled):
                span = _nonzero_span(machine, left, index, row, height, -1)
                machine.write(spans, (row, 0), -1, span)
        for column, breadth in machine.blocks(columns, across * machine.width, rolled):
            if sparse:
                span = _nonzero_span(machine, right, index, column, breadth, -2)
            for row, height in machine.blocks(rows, down, rolled):
                tile_rows = [machine.offset(row, [i], [1]) for i in range(height)]
                tile_columns = [
                    (machine.offset(column, [start], [1]), width)
                    for start, width in machine.blocks(breadth, machine.width, rolled=False)
                ]
                terms: tuple[Place, Place] = (0, inner)
                if sparse:
                    terms = _overlap(machine, span, machine.read(spans, (row, 0), -1, 2), inner)
                with _above(machine, row, column, breadth) if upper else nullcontext():
                    _tile(machine, left, right, out, index, tile_rows, tile_columns, terms)


def _above(
    machine: Machine, row: Place, column: Place, breadth: int
) -> AbstractContextManager[None]:
    """Return the context of code that runs only for a tile that reaches the upper triangle."""
    row, end = machine.value(row), machine.value(machine.offset(column, [breadth], [1]))
    return machine.builder.if_then(machine.builder.icmp_signed("<", row, end))


def _nonzero_span(
    machine: Machine, matrix: Strided, stack: Sequence[Place], at: Place, size: int, axis: int
) -> Value:
    """Return how many entries along `axis` are zero at either end of a band of rows or columns.

    The band has `size` of them from `at` on. The two counts may fall short by a vector or two.
    """
    build, lanes, n = machine.builder, machine.lanes, matrix.shape[axis]
    lengthwise = matrix.strides[axis] == 1  # then a vector takes in several places at once
    step = machine.width if lengthwise else 1
    runs: list[tuple[Place, int]] = [(i, step) for i in range(size)]
    if not lengthwise:
        runs = [*machine.blocks(size, machine.width, rolled=False)]

    def occupied(k: Place) -> Value:
        merged: dict[int, Value] = {}  # the bits of all entries together, for each width
        for start, width in runs:
            j = machine.offset(at, [start], [1])
            place = (*stack, j, k) if axis == -1 else (*stack, k, j)
            entries = machine.read(matrix, place, axis if lengthwise else -3 - axis, width)
            bits = build.bitcast(entries, vector_of(INT, width))
            merged[width] = build.or_(bits, merged[width]) if width in merged else bits
        tests = []
        for width, bits in merged.items():
            nonzero = lanes.compare("!=", build.bitcast(bits, vector_of(FLOAT, width)), 0.0)
            mask = Type(f"i{width}")
            tests.append(build.icmp_signed("!=", build.bitcast(nonzero, mask), mask(0)))
        return functools.reduce(build.or_, tests)

    counts = []
    for first, way in ((0, step), (n - step, -step)):
        zeros, done = machine.variable(INT), build.append_basic_block()
        for i in machine.count(n // step):
            build.store(machine.value(machine.offset(0, [i], [step])), zeros)
            onward = build.append_basic_block()
            build.cbranch(occupied(machine.offset(first, [i], [way])), done, onward)
            build.position_at_end(onward)
        build.branch(done)
        build.position_at_end(done)
        counts.append((lanes.vector(build.load(zeros, INT)), 0))
    return lanes.assemble(counts)


def _overlap(machine: Machine, one: Value, other: Value, n: int) -> tuple[Place, Place]:
    """Return the first of n terms that two `_nonzero_span` leave, and how many; at least one."""
    lanes = machine.lanes
    zeros = lanes.combine("minimum", lanes.combine("maximum", one, other), full(INT, 2, n - 1))
    count = machine.builder.sub(full(INT, 1, n), lanes.across("add", zeros))
    return lanes.scalar(zeros), lanes.scalar(lanes.combine("maximum", count, full(INT, 1, 1)))


def _tile(
    machine: Machine,
    left: Strided,
    right: Strided,
    out: Strided,
    stack: tuple[Place, ...],
    rows: list[Place],
    columns: list[tuple[Place, int]],
    terms: tuple[Place, Place],
) -> None:
    lanes, inner, build = machine.lanes, left.shape[-1], machine.builder
    cells = list(itertools.product(range(len(rows)), range(len(columns))))
    wanted = columns
    if right.shape[-1] > machine.width and right.storage.known in (None, {}):
        # Part of a vector takes several loads, so the last one reaches back over its neighbour.
        whole = machine.width
        columns = [(machine.offset(at, [width - whole], [1]), whole) for at, width in wanted]

    def accumulate(k: Place, sums: list[Value]) -> list[Value]:
        others = [machine.read(right, (*stack, k, start), -1, width) for start, width in columns]
        entries = [machine.read(left, (*stack, row, k)) for row in rows]
        pairs = [(lanes.shuffle(entries[i], [0] * columns[j][1]), others[j]) for i, j in cells]
        if not sums:
            return [lanes.apply("multiply", pair) for pair in pairs]
        return [lanes.fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

    sums: list[Value] = []
    first, count = terms
    if not isinstance(count, int) or (inner > 1 and machine.rolls(inner * len(cells) // 2)):
        before = build.block
        for k in machine.count(count, positive=True):
            held = [build.phi(full(FLOAT, columns[j][1], 0.0).type) for _, j in cells]
            sums = accumulate(machine.offset(first, [k], [1]), held)
            for phi, total in zip(held, sums, strict=True):
                build.add_incoming(phi, full(FLOAT, phi.type.count, 0.0), before)
                build.add_incoming(phi, total, build.block)
    else:
        # A lone chain of sums would wait on itself, so a thin tile runs several.
        chains = max(1, min(4 // len(cells), inner // 2))
        partial: list[list[Value]] = [[] for _ in range(chains)]
        for k in range(inner):
            partial[k % chains] = accumulate(k, partial[k % chains])
        sums = [_pairwise(machine, "add", parts) for parts in zip(*partial, strict=True)]
    for (i, j), total in zip(cells, sums, strict=True):
        own = lanes.shuffle(total, range(columns[j][1])[-wanted[j][1] :])
        machine.write(out, (*stack, rows[i], wanted[j][0]), -1, own)
