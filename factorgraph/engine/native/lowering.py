"""From a recording to LLVM code, an operation at a time."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.engine.native import contractions, factorisation, fusion, logs, pipelining
from factorgraph.engine.native.ir import BIT, BYTE, FLOAT, INT, POINTER, Value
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
#: A kernel of more operations than the first is cut up, at its loops of more than the second.
LONG_KERNEL, LONG_LOOP = 3000, 100
COSTS = {"exp": 20, "log": 20, "log1p": 25}


class Lowering:
    """Emits a recording. Slot 0 of the kernel's table is a flag that asks it to stop."""

    def __init__(self, recording: Recording, width: int) -> None:
        self.machine = Machine(width)
        self.builder = self.machine.builder
        self.users = recording.users
        self.values: dict[TraceNode, Any] = {}
        #: Whether each watched value has moved, and the count of the current loop's iterations.
        self._moved: dict[TraceNode, Value] = {}
        self._turn: Any = None
        #: The block that a recurring program runs whenever its constants are new.
        self._setting_up: Any = None
        self._rooms: dict[TraceNode, Strided] = {}
        stores = {x for each in self.users.values() for x in each if x and x.op == "store"}
        #: The arrays that are added to a message as they are made, each with its store.
        self._adders = {
            x: store for store in stores for x in fusion.added_as_made(store, self.users)
        }
        self._long = sum(map(_length, recording.root.nodes)) > LONG_KERNEL
        last = max((i for i, x in enumerate(recording.root.nodes) if x.op == "loop"), default=0)
        for i, node in enumerate(recording.root.nodes):  # what is hoisted out of loops runs once
            with self._rarely(self._long and i < last and node.op != "loop"):
                self._emit([node])
        self.values.clear()  # some refer to this object, so only the collector would free them

    def _emit(self, nodes: Sequence[TraceNode]) -> None:
        for node in nodes:
            emit = getattr(self, "_" + node.op)
            self.values[node] = emit(node, *(self.values[arg] for arg in node.args))

    @contextmanager
    def _rarely(self, rare: bool) -> Iterator[None]:
        before = self.machine.rare
        self.machine.rare = before or rare
        yield
        self.machine.rare = before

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
        if _small(node.shape) or node.op not in ("matmul", "concatenate", "map"):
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
        once = len(self.users[node]) == 1 or not _small(node.shape)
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

    def _result(self, node: TraceNode, results: list[Strided]) -> Strided:
        return self._settled(node, results[node.attrs])

    def _settled(self, node: TraceNode, array: Strided) -> Strided:
        """Bring a small array that branches or iterations wrote back into registers."""
        if _small(node.shape) and not self.machine.rare:
            return self.machine.copy(array, self.machine.allocate(node.shape, node.kind))
        return array

    def _cond(self, node: TraceNode, test: Operand) -> list[Strided]:
        outs = [self.machine.allocate(x.shape, x.kind, False) for x in node.blocks[0].results]
        adder = next((self._adders[x] for x in self.users[node] if x in self._adders), None)
        with self.builder.if_else(self._number(test), likely=True) as branches:
            for rare, (branch, scope) in enumerate(zip(branches, node.blocks, strict=True)):
                pairs = list(zip(scope.results, outs, strict=True))
                for result, out in pairs:  # a large result is computed in place
                    if result.op == "map" and result.scope is scope and not _small(result.shape):
                        self._rooms.setdefault(result, out)
                with branch:
                    with self._rarely(bool(rare)):
                        self._emit(scope.nodes)
                    for result, out in pairs:
                        if adder and result not in self._adders:
                            self._add(self.values[result], self._sum(adder))
                        elif not (adder or self._rooms.get(result) is out or result.op == "unset"):
                            self.machine.copy(self.values[result], out)
        return outs

    def _steady(self, node: TraceNode, value: Operand, slack: Operand) -> Strided:
        return self._stored(node, value)

    def _watch(self, node: TraceNode, value: Strided, slack: Operand) -> Strided:
        """Note whether a value has stayed near a remembered one for long enough to have settled."""
        machine, build = self.machine, self.builder
        held, still = machine.allocate(node.shape, node.kind, False), machine.variable(BIT)
        first, counts = (
            build.icmp_signed("==", self._turn, INT(0)),
            (machine.variable(INT), machine.variable(INT)),
        )
        calm, busy = (build.select(first, INT(0), build.load(x, typ=INT)) for x in counts)
        # While a value keeps moving, it is looked at only now and then.
        due = build.icmp_signed("==", build.and_(self._turn, INT(3)), INT(0))
        build.store(BIT(0), still)
        with build.if_then(build.or_(due, build.icmp_signed(">", calm, INT(0)))):
            build.store(build.select(first, BIT(0), self._within(node, value, held, slack)), still)
            with build.if_then(build.not_(build.load(still, typ=BIT))):
                machine.copy(value, held)
        stays = build.load(still, typ=BIT)
        # A slow drift looks still from step to step, so wait a quarter as long as the moving took.
        waited = build.icmp_signed(">", calm, build.add(build.lshr(busy, INT(2)), INT(2)))
        self._moved[node] = build.not_(build.and_(stays, waited))
        longer = build.select(waited, INT(0), build.add(busy, INT(1)))
        build.store(build.select(stays, build.add(calm, INT(1)), INT(0)), counts[0])
        build.store(build.select(stays, busy, longer), counts[1])
        return value

    def _compare(self, node: TraceNode, value: Strided, _: Operand) -> Strided:
        """Note whether a value differs at all from the last, which may be an earlier run's."""
        machine, build = self.machine, self.builder
        held, known = machine.lasting(node.shape, node.kind), machine.lasting((), int, build.main)
        with build.goto_block(self._setting_up):
            build.store(INT(0), known.storage.pointer)
        fresh = build.icmp_signed("==", self._number(known), INT(0))
        same = self._within(node, value, held, None)
        self._moved[node] = build.or_(fresh, build.not_(same))
        with build.if_then(self._moved[node]):
            machine.copy(value, held)
            build.store(INT(1), known.storage.pointer)
        return value

    def _within(
        self, node: TraceNode, value: Operand, held: Operand, slack: Operand | None
    ) -> Value:
        if node.kind is bool:
            near = self._combined(
                "logical_not", [self._combined("logical_xor", [value, held], bool)], bool
            )
        elif slack is None:
            near = self._combined("equal", [value, held], bool)
        else:
            gap = self._combined(
                "absolute", [self._combined("subtract", [value, held], node.kind)], node.kind
            )
            near = self._combined("less_equal", [gap, slack], bool)
        return self._all(near)

    def _all(self, flags: Operand) -> Value:
        verdict = self.machine.allocate((1,) * len(flags.shape), bool)
        contractions.reduce(self.machine, "logical_and", flags, range(len(flags.shape)), verdict)
        return self._number(verdict)

    def _unless_settled(self, node: TraceNode, *_: Operand) -> None:
        (scope,) = node.blocks
        moved = functools.reduce(self.builder.or_, [self._moved[watch] for watch in node.args])
        with self.builder.if_then(moved):
            self.machine.lasts = bool(node.attrs)
            self._emit(scope.nodes)
            self.machine.lasts = False
        # What the block wrote is still in memory on later iterations, but not in registers.
        for each in scope.nodes:
            value = self.values[each]
            if isinstance(value, Strided) and each.op != "view":
                value.storage.known = None
        for each in scope.results:
            if each.op != "view":
                self.values[each] = self._settled(each, self.values[each])

    def _once(self, node: TraceNode) -> None:
        machine, (scope,) = self.machine, node.blocks
        kept = [machine.lasting(x.shape, x.kind) for x in scope.results]
        recall = self._number(self._slot(node))
        with self.builder.if_then(self.builder.icmp_signed("==", recall, INT(0)), likely=False):
            self._setting_up = self.builder.block
            self._emit(scope.nodes)
            for result, target in zip(scope.results, kept, strict=True):
                machine.copy(self.values[result], target)
        self._rooms.clear()
        for result, target in zip(scope.results, kept, strict=True):
            self.values[result] = self._settled(result, target)

    def _scan(self, node: TraceNode, *starts: Operand) -> list[Strided]:
        machine, (n, stops), (scope,) = self.machine, node.attrs, node.blocks
        index, *carried = scope.arguments
        rows = scope.results[len(carried) : len(scope.results) - stops]
        held = [machine.allocate(x.shape, x.kind, False) for x in carried]
        stacks = [machine.allocate((n, *x.shape), x.kind, False) for x in rows]
        for start, target in zip(starts, held, strict=True):
            machine.copy(start, target)
        for old, new, target in zip(carried, scope.results, held, strict=False):
            alone = not _small(old.shape) and scope.results.count(new) == 1
            writer = fusion.overwriter(scope, old, new, self.users) if alone else None
            if writer and writer not in self._rooms:
                self._rooms[writer] = self._rooms[new] = target
        done = self.builder.append_basic_block()
        for i in machine.count(INT(n)):
            self.values[index] = self._holding(i)
            for argument, array in zip(carried, held, strict=True):
                self.values[argument] = self._settled(argument, array)
            self._emit(scope.nodes)
            stop = self._number(self.values[scope.results[-1]]) if stops else None
            for row, stack in zip(rows, stacks, strict=True):
                target = machine.moved(stack, 0, i, row.shape)
                machine.copy(self.values[row], replace(target, strides=stack.strides[1:]))
            for end, target in zip(scope.results, held, strict=False):
                if self.values[end] is not target:
                    machine.copy(self.values[end], target)
            if stop is not None:
                self._leave_if(stop, done)
        self._arrive(done)
        return [*held, *stacks]

    def _loop(self, node: TraceNode, start: Operand, stop: Operand) -> None:
        """Emit a loop. In a long kernel each long one is a section, so that cores share them."""
        long = [x for x in node.scope.nodes if x.op == "loop" and _length(x) > LONG_LOOP]
        inside = self.builder.frame is not self.builder.main
        apart = self._long and len(long) > 1 and node in long and not inside
        with self.builder.section() if apart else nullcontext():
            self._iterate(node, start, stop)

    def _iterate(self, node: TraceNode, start: Operand, stop: Operand) -> None:
        build, (reverse, rare), (scope,) = self.builder, node.attrs, node.blocks
        first, end, outer = self._number(start), self._number(stop), self._turn
        early, turns = pipelining.early(scope), build.sub(end, first)
        done = build.append_basic_block()

        def visit(i: Value) -> None:
            index = build.sub(build.sub(end, INT(1)), i) if reverse else build.add(first, i)
            self._turn, self.values[scope.arguments[0]] = i, self._holding(index)

        if early.nodes:  # one turn more, in the first of which only the early work is done
            self._leave_if(build.icmp_signed("<", turns, INT(1)), done)
        counted = self.machine.count(build.add(turns, INT(1)) if early.nodes else turns)
        for i in map(self.machine.value, counted):
            flag = build.load_atomic(self.machine.slots, "monotonic", 8, typ=BYTE)
            self._leave_if(build.icmp_unsigned("!=", flag, BYTE(0)), done)
            with self._rarely(rare):
                if early.nodes:
                    before = build.sub(i, INT(1))
                    visit(build.select(build.icmp_signed("<", i, turns), i, before))
                    self._work_ahead(early)
                    with build.if_then(build.icmp_signed(">", i, INT(0)), likely=True):
                        visit(before)
                        self._emit(early.late)
                else:
                    visit(i)
                    self._emit(scope.nodes)
            self._turn = outer
            for finished in scope.results:
                self._leave_if(self._number(self.values[finished]), done)
        self._arrive(done)

    def _work_ahead(self, early: pipelining.Early) -> None:
        """Do a loop's early work, and leave in its place the values from the turn before."""
        self._emit(early.nodes)
        for node in early.kept:
            waiting = self.machine.allocate(node.shape, node.kind, False)
            ready = self.machine.copy(waiting, self.machine.allocate(node.shape, node.kind))
            self.machine.copy(self.values[node], waiting)
            self.values[node] = ready

    def _leave_if(self, test: Value, done: Any) -> None:
        onward = self.builder.append_basic_block()
        self.builder.cbranch(test, done, onward)
        self.builder.position_at_end(onward)

    def _arrive(self, done: Any) -> None:
        self.builder.branch(done)
        self.builder.position_at_end(done)


def _length(node: TraceNode) -> int:
    return 1 + sum(_length(each) for block in node.blocks for each in block.nodes)


def _small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= 2 * UNROLLED and math.prod(shape[:-1]) <= LEAST_ROWS
