"""Generated code that keeps some calls of a user's function, for `call_sites` to check.

The same log carries the arguments and results of a function that is called back.
"""

import math
from collections.abc import Sequence

from factorgraph.engine.native.ir import INT, POINTER, Value
from factorgraph.engine.native.machine import Machine, Operand, Storage, Strided
from factorgraph.engine.user_code.call_sites import (
    CALLS,
    DOUBTED,
    DUE,
    ENTRY,
    FILLED,
    HEADER,
    KEPT,
    SAMPLES,
    UNSOUND,
)


def call_back(
    machine: Machine,
    log: Value,
    inputs: Sequence[Operand],
    outputs: Sequence[tuple[tuple[int, ...], type]],
    kinds: Sequence[type],
) -> list[Strided]:
    """Put arguments of some `kinds` in a site's log, call its address, and return the results."""
    build = machine.builder
    forms = [*zip([x.shape for x in inputs], kinds, strict=True), *outputs]
    sizes = [math.prod(shape) for shape, _ in forms]
    row = []
    for i, (shape, kind) in enumerate(forms):
        at = INT(HEADER + SAMPLES * sum(sizes) + sum(sizes[:i]))
        row.append(Strided.over(Storage(build.gep(log, [at], INT), kind, None), shape))
    for source, target in zip(inputs, row, strict=False):
        machine.copy(source, target)
    entry = build.load(build.gep(log, [INT(ENTRY)], INT), typ=POINTER)
    build.block.lines.append(f"call void {entry.name}()")
    return [machine.copy(x, machine.allocate(x.shape, x.storage.kind)) for x in row[len(inputs) :]]


def keep(
    machine: Machine,
    log: Value,
    start: int,
    samples: int,
    faults: Sequence[Value],
    arrays: Sequence[Strided],
) -> None:
    """Count a call, and copy its arrays into the site's log if it is a first fault or is due.

    The calls that are due are numbers 1, 3, 7, 15 and so on, so that the log costs next to nothing.
    """
    build = machine.builder

    def cell(at: int | Value) -> Value:
        place = INT(start + at) if isinstance(at, int) else build.add(at, INT(start))
        return build.gep(log, [place], source_etype=INT)

    def read(at: int) -> Value:
        return build.load(cell(at), typ=INT)

    calls = build.add(read(CALLS), INT(1))
    build.store(calls, cell(CALLS))
    due = build.icmp_signed(">", calls, read(DUE))
    with build.if_then(build.or_(due, build.or_(*faults)), likely=False):
        row = build.add(build.urem(read(KEPT), INT(samples)), INT(SAMPLES))
        wanted = due
        for kind in (UNSOUND, DOUBTED):
            first = build.and_(faults[kind], build.icmp_signed("==", read(FILLED + kind), INT(0)))
            row, wanted = build.select(first, INT(kind), row), build.or_(wanted, first)
        with build.if_then(wanted):
            order = build.add(build.load(log, typ=INT), INT(1))
            build.store(order, log)
            with build.if_else(build.icmp_signed("<", row, INT(SAMPLES))) as (fault, sample):
                with fault:
                    build.store(order, cell(build.add(row, INT(FILLED))))
                with sample:
                    build.store(build.add(read(KEPT), INT(1)), cell(KEPT))
                    build.store(build.add(calls, calls), cell(DUE))
            sizes = [math.prod(array.shape) for array in arrays]
            for i, array in enumerate(arrays):
                at = machine.value(machine.offset(HEADER + sum(sizes[:i]), [row], [sum(sizes)]))
                storage = Storage(cell(at), array.storage.kind, None)
                machine.copy(array, Strided.over(storage, array.shape))
