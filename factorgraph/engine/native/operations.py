"""LLVM code for each recorded operation on arrays, and the choice of where its result lies."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine.native import contractions, factorisation, fusion, logs
from factorgraph.engine.native.ir import FLOAT, INT, POINTER, Value
from factorgraph.engine.native.lanes import full
from factorgraph.engine.native.machine import (
    LEAST_ROWS,
    STORED,
    UNROLLED,
    Computed,
    Machine,
    Mapped,
    Operand,
    Place,
    Storage,
    Strided,
    cost,
    lane_axis,
)
from factorgraph.engine.recording import Recording
from factorgraph.engine.tracing.trace import TraceNode, contiguous_strides

#: The most instructions fused into one expression.
LONGEST_FUSED = 100
COSTS = {"exp": 20, "log": 20, "log1p": 25}


class ArrayOperations:
    """Emits operations that hold no others, each by the method of its name."""

    def __init__(self, recording: Recording, width: int) -> None:
        self.machine = Machine(width)
        self.builder = self.machine.builder
        self.users = recording.users
        self.values: dict[TraceNode, Any] = {}
        self._rooms: dict[TraceNode, Strided] = {}
        stores = {x for each in self.users.values() for x in each if x and x.op == "store"}
        #: The arrays that are added to a message as they are made, each with its store.
        self._adders = {
            x: store for store in stores for x in fusion.added_as_made(store, self.users)
        }

    def _emit(self, nodes: Sequence[TraceNode]) -> None:
        for node in nodes:
            emit = getattr(self, "_" + node.op)
            self.values[node] = emit(node, *(self.values[arg] for arg in node.args))

    def _number(self, array: Operand) -> Value:
        return self.machine.lanes.scalar(self.machine.read(array, [0] * len(array.shape)))

    def _holding(self, number: Place) -> Strided:
        array = self.machine.allocate((), int)
        self.machine.write(array, (), -1, self.machine.lanes.vector(self.machine.value(number)))
        return array

    def _stored(self, node: TraceNode, source: Operand) -> Strided:
        room = self._room(node)
        return room if source is room else self.machine.copy(source, room)

    def _room(self, node: TraceNode) -> Strided:
        """Return where to put a node's value: in a concatenation that takes it, if possible."""
        if node not in self._rooms:
            whole = self._host(node)
            if whole is None:
                self._rooms[node] = self.machine.allocate(node.shape, node.kind)
            else:
                start = sum(x.shape[whole.attrs] for x in whole.args[: whole.args.index(node)])
                self._rooms[node] = self.machine.moved(
                    self._room(whole), whole.attrs, start, node.shape
                )
        return self._rooms[node]

    def _host(self, node: TraceNode) -> TraceNode | None:
        if is_small(node.shape) or node.op not in ("matmul", "concatenate", "map"):
            return None
        users = self.users[node]
        for user in users:
            joins = user is not None and user.op == "concatenate" and user.scope is node.scope
            if user is not None and joins and user.args.count(node) == 1:
                # Any other reader takes the array to be contiguous.
                packed = self._room(user).strides == contiguous_strides(user.shape)
                if len(users) == 1 or (packed and math.prod(user.shape[: user.attrs]) == 1):
                    return user
        return None

    def _lazily(self, node: TraceNode, array: Computed | Mapped) -> Operand:
        """Leave an array uncomputed where another operation can compute it in passing."""
        once = len(self.users[node]) == 1 or not is_small(node.shape)
        if once and fusion.consumer(node, self.users) and array.cost < LONGEST_FUSED:
            return array
        return self._stored(node, array)

    def _slot(self, node: TraceNode) -> Strided:
        table = Strided(Storage(self.machine.slots, int, None), (), (), node.attrs + 1)
        return self._stored(node, table)

    def _constant(self, node: TraceNode) -> Strided:
        numbers = (1 * np.frombuffer(node.attrs, node.kind)).tolist()
        table = self.builder.table(node.attrs)
        return Strided.over(Storage(table, node.kind, None, numbers), node.shape)

    def _unset(self, node: TraceNode) -> Strided:
        return self.machine.allocate(node.shape, node.kind, remembered=False)

    def _told(self, slot: int, offset: int) -> Value:
        """Return a pointer some numbers past an address in the kernel's table."""
        address = self._number(Strided(Storage(self.machine.slots, int, None), (), (), slot + 1))
        start = self.builder.inttoptr(address, POINTER)
        return self.builder.gep(start, [INT(offset)], source_etype=INT)

    def _given(self, node: TraceNode) -> Strided:
        return Strided.over(Storage(self._told(*node.attrs), float, None), node.shape)

    def _audit(
        self, node: TraceNode, unsound: Operand, doubted: Operand, *arrays: Any
    ) -> list[Strided]:
        slot, offset, samples, results = node.attrs
        faults, machine = [self._number(unsound), self._number(doubted)], self.machine
        logs.keep(machine, self._told(slot, 0), offset, samples, faults, arrays)
        passed = arrays[len(arrays) - results :]
        return [machine.copy(x, machine.allocate(x.shape, x.storage.kind)) for x in passed]

    def _callback(self, node: TraceNode, *args: Operand) -> list[Strided]:
        slot, offset, turns, outputs = node.attrs
        log, kinds = self._told(slot, offset), [arg.kind for arg in node.args[turns:]]
        return logs.call_back(self.machine, log, args[turns:], outputs, kinds)

    def _window(self, node: TraceNode, address: Operand, row: Operand) -> Strided:
        start = self.builder.mul(self._number(row), INT(math.prod(node.shape)))
        base = self.builder.inttoptr(self._number(address), POINTER)
        pointer = self.builder.gep(base, [start], source_etype=STORED[node.kind])
        return Strided.over(Storage(pointer, node.kind, None), node.shape)

    def _load(self, node: TraceNode, address: Operand, row: Operand) -> Strided:
        if not row.shape:
            return self._stored(node, self._window(node, address, row))
        machine = self.machine

        def lanes(index: Sequence[Place], axis: int, width: int) -> Value:
            cells = self._cells(node.kind, address, machine.read(row, index, axis, width))
            return machine.lanes.assemble([(machine.read(cell, ()), 0) for cell in cells])

        return self._stored(node, Computed(node.shape, lanes, 16))

    def _store(self, node: TraceNode, address: Operand, row: Operand, value: Operand) -> None:
        machine, kind = self.machine, node.args[2].kind
        if node.args[2] in self._adders:
            return
        if not row.shape:
            target = self._window(node.args[2], address, row)
            if node.attrs == "if changed":
                same = self._combined("equal", [target, value], bool)
                with self.builder.if_then(self.builder.not_(self._all(same)), likely=False):
                    machine.copy(value, target)
            elif node.attrs == "add":
                self._add(value, target)
            else:
                machine.copy(value, target)
            return
        axis = lane_axis(row.shape)
        for index, width in machine.sweep(row.shape, axis, 16 + cost(value)):
            vector = machine.read(value, index, axis, width)
            cells = self._cells(kind, address, machine.read(row, index, axis, width))
            for lane, cell in enumerate(cells):
                entry = machine.lanes.shuffle(vector, [lane])
                if node.attrs == "add":
                    entry = machine.lanes.apply("add", [machine.read(cell, ()), entry], kind)
                machine.write(cell, (), -1, entry)

    def _cells(self, kind: type, address: Operand, rows: Value) -> list[Strided]:
        """Return the scalars of an edge at each of a vector of positions."""
        storage = Storage(self.builder.inttoptr(self._number(address), POINTER), kind, None)
        lanes = range(rows.type.count)
        return [Strided(storage, (), (), self.machine.lanes.scalar(rows, lane)) for lane in lanes]

    def _view(self, node: TraceNode, base: Strided) -> Strided:
        offset, strides = node.attrs
        start = self.machine.offset(base.offset, [offset], [1])
        return Strided(base.storage, node.shape, strides, start)

    def _copy(self, node: TraceNode, source: Operand) -> Strided:
        return self._stored(node, source)

    def _combined(self, name: str, args: Sequence[Operand], kind: type) -> Mapped:
        function = functools.partial(self.machine.lanes.apply, name, of=kind)
        return Mapped(args[0].shape, function, args, COSTS.get(name, 1) + sum(map(cost, args)))

    def _all(self, flags: Operand) -> Value:
        verdict = self.machine.allocate((1,) * len(flags.shape), bool)
        contractions.reduce(self.machine, "logical_and", flags, range(len(flags.shape)), verdict)
        return self._number(verdict)

    def _map(self, node: TraceNode, *args: Operand) -> Operand:
        return self._lazily(node, self._combined(node.attrs, args, node.kind))

    def _gather(self, node: TraceNode, base: Strided, offsets: Operand) -> Operand:
        machine, (offset, strides) = self.machine, node.attrs
        start = machine.offset(base.offset, [offset], [1])

        def shifted(by: Value, lane: int) -> Strided:
            moved = machine.offset(start, [machine.lanes.scalar(by, lane)], [1])
            return Strided(base.storage, node.shape, strides, moved)

        def lanes(index: Sequence[Place], axis: int, width: int) -> Value:
            if width == 1 or (isinstance(offsets, Strided) and offsets.strides[axis] == 0):
                return machine.read(shifted(machine.read(offsets, index), 0), index, axis, width)
            by = machine.read(offsets, index, axis, width)
            parts = [machine.moved(shifted(by, i), axis, i, node.shape) for i in range(width)]
            return machine.lanes.assemble([(machine.read(part, index), 0) for part in parts])

        return self._lazily(node, Computed(node.shape, lanes, 4))

    def _concatenate(self, node: TraceNode, *parts: Operand) -> Strided:
        return self._joined(parts, node.attrs, self._room(node))

    def _joined(self, parts: Sequence[Operand], axis: int, out: Strided) -> Strided:
        start = 0
        for part in parts:
            target = self.machine.moved(out, axis, start, part.shape)
            if not (
                isinstance(part, Strided)
                and part.storage is target.storage
                and part.offset == target.offset
            ):
                self.machine.copy(part, target)
            start += part.shape[axis]
        return out

    def _reduce(self, node: TraceNode, source: Operand) -> Strided:
        out = self.machine.allocate(node.shape, node.kind)
        if math.prod(node.shape):
            contractions.reduce(self.machine, node.attrs[0], source, node.attrs[1], out)
        return out

    def _matmul(self, node: TraceNode, left: Strided, right: Strided) -> Strided:
        out = self._room(node)
        if math.prod(node.shape):
            contractions.matmul(self.machine, left, right, out, *node.attrs)
        return out

    def _cholesky(self, node: TraceNode, floor: Operand, *parts: Operand) -> Strided:
        out = self._joined(parts, -1, self.machine.allocate(node.shape, float, remembered=False))
        factorisation.cholesky(self.machine, out, floor, node.attrs)
        return out

    def _scatter(
        self, node: TraceNode, offsets: Strided, terms: Strided, count: Strided
    ) -> Strided:
        if node in self._adders:
            out = self._sum(self._adders[node])
        else:
            out = self.machine.allocate(node.shape, float, remembered=False)
            self.machine.copy(Computed(node.shape, lambda *at: full(FLOAT, at[2], 0.0)), out)
        contractions.scatter(self.machine, offsets, terms, self._number(count), out)
        return out

    def _add(self, value: Operand, total: Strided) -> None:
        self.machine.copy(self._combined("add", [total, value], total.storage.kind), total)

    def _sum(self, store: TraceNode) -> Strided:
        """Return the message that a store adds to."""
        address, row, value = store.args
        return self._window(value, self.values[address], self.values[row])


def is_small(shape: tuple[int, ...]) -> bool:
    """Tell whether an array is kept in registers."""
    return math.prod(shape) <= 2 * UNROLLED and math.prod(shape[:-1]) <= LEAST_ROWS
