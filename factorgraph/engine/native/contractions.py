"""Generated loops for the operations that combine many elements: reductions and products."""

import itertools
import math
from collections.abc import Sequence

from factorgraph.engine.native.ir import FLOAT, Value
from factorgraph.engine.native.lanes import COMPUTED, full
from factorgraph.engine.native.machine import Machine, Operand, Place, Strided, cost, lane_axis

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
    weight = 1 + cost(source)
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


def matmul(
    machine: Machine, left: Strided, right: Strided, out: Strided, zeros: tuple[str | None, ...]
) -> None:
    """Multiply stacks of matrices, a tile of the result at a time, each held in registers.

    `zeros` tells, for each factor, if it is zero ``"below"`` or ``"above"`` its diagonal.
    """
    with machine.operation(machine.vectors(out.shape) * left.shape[-1] // 2):
        _matmul(machine, left, right, out, zeros)


def _matmul(
    machine: Machine, left: Strided, right: Strided, out: Strided, zeros: tuple[str | None, ...]
) -> None:
    *stack, rows, columns = out.shape
    inner, vectors = left.shape[-1], -(-columns // machine.width)
    across = 1 if machine.rare else min(vectors, 4 if machine.width == 8 else 3)
    most = min(4 if machine.rare else 8, TILE_REGISTERS[machine.width] // across)
    down = -(-rows // -(-rows // most))
    work = rows * vectors * inner
    rolled = machine.rolls(work // 2)
    for index, _ in machine.sweep(stack, -1, work):
        for column, breadth in machine.blocks(columns, across * machine.width, rolled):
            for row, height in machine.blocks(rows, down, rolled):
                tile_rows = [machine.offset(row, [i], [1]) for i in range(height)]
                tile_columns = [
                    (machine.offset(column, [start], [1]), width)
                    for start, width in machine.blocks(breadth, machine.width, rolled=False)
                ]
                ends = [machine.offset(row, [height], [1])] * (zeros[0] == "above")
                ends += [machine.offset(column, [breadth], [1])] * (zeros[1] == "below")
                terms = _terms(machine, row if zeros[0] == "below" else 0, [inner, *ends])
                _tile(machine, left, right, out, index, tile_rows, tile_columns, terms)


def _terms(machine: Machine, first: Place, ends: list[Place]) -> tuple[Place, Place]:
    """Return the first inner index that can give a nonzero term, and how many do; at least one."""
    if len(ends) == 1 and isinstance(first, int):
        return first, machine.offset(ends[0], [first], [-1])
    lanes = machine.lanes
    start, one, *stops = (lanes.vector(machine.value(x)) for x in (first, 1, *ends))
    count = lanes.apply("subtract", [_pairwise(machine, "minimum", stops), start])
    return first, lanes.scalar(lanes.combine("maximum", count, one))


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

    def accumulate(k: Place, sums: list[Value]) -> list[Value]:
        others = [machine.read(right, (*stack, k, start), -1, width) for start, width in columns]
        entries = [machine.read(left, (*stack, row, k)) for row in rows]
        pairs = [(lanes.shuffle(entries[i], [0] * columns[j][1]), others[j]) for i, j in cells]
        if not sums:
            return [lanes.apply("multiply", pair) for pair in pairs]
        return [lanes.fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

    sums: list[Value] = []
    first, count = terms
    if count != 1 and inner > 1 and machine.rolls(inner * len(cells) // 2):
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
        machine.write(out, (*stack, rows[i], columns[j][0]), -1, total)
