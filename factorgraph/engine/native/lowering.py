"""From a recording to LLVM code: its branches and loops, and the work that those may skip."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from factorgraph.engine.native import fusion, pipelining
from factorgraph.engine.native.ir import BIT, BYTE, INT, Value
from factorgraph.engine.native.machine import (
    Operand,
    Strided,
)
from factorgraph.engine.native.operations import ArrayOperations, is_small
from factorgraph.engine.recording import Recording
from factorgraph.engine.tracing.trace import TraceNode

#: A kernel of more operations than the first is cut up, at its loops of more than the second.
LONG_KERNEL, LONG_LOOP = 3000, 100


class Lowering(ArrayOperations):
    """Emits a recording. Slot 0 of the kernel's table is a flag that asks it to stop."""

    def __init__(self, recording: Recording, width: int) -> None:
        super().__init__(recording, width)
        #: Whether each watched value has moved, and the count of the current loop's iterations.
        self._moved: dict[TraceNode, Value] = {}
        self._turn: Any = None
        #: The block that a recurring program runs whenever its constants are new.
        self._setting_up: Any = None
        self._long = sum(map(_length, recording.root.nodes)) > LONG_KERNEL
        last = max((i for i, x in enumerate(recording.root.nodes) if x.op == "loop"), default=0)
        for i, node in enumerate(recording.root.nodes):  # what is hoisted out of loops runs once
            with self._rarely(self._long and i < last and node.op != "loop"):
                self._emit([node])
        self.values.clear()  # some refer to this object, so only the collector would free them

    @contextmanager
    def _rarely(self, rare: bool) -> Iterator[None]:
        before = self.machine.rare
        self.machine.rare = before or rare
        yield
        self.machine.rare = before

    def _result(self, node: TraceNode, results: list[Strided]) -> Strided:
        return self._settled(node, results[node.attrs])

    def _settled(self, node: TraceNode, array: Strided) -> Strided:
        """Bring a small array that branches or iterations wrote back into registers."""
        if is_small(node.shape) and not self.machine.rare:
            return self.machine.copy(array, self.machine.allocate(node.shape, node.kind))
        return array

    def _cond(self, node: TraceNode, test: Operand) -> list[Strided]:
        outs = [self.machine.allocate(x.shape, x.kind, False) for x in node.blocks[0].results]
        adder = next((self._adders[x] for x in self.users[node] if x in self._adders), None)
        with self.builder.if_else(self._number(test), likely=True) as branches:
            for rare, (branch, scope) in enumerate(zip(branches, node.blocks, strict=True)):
                pairs = list(zip(scope.results, outs, strict=True))
                for result, out in pairs:  # a large result is computed in place
                    if result.op == "map" and result.scope is scope and not is_small(result.shape):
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
            alone = not is_small(old.shape) and scope.results.count(new) == 1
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
