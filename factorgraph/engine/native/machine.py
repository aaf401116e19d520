"""Arrays and loops as the generated code sees them.

Small operations are unrolled and their vectors remembered, so they stay in registers. Larger ones
loop over memory, each in a subroutine. Memory is the stack for small arrays and one scratch block
for the rest.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from factorgraph.engine.native import ir
from factorgraph.engine.native.ir import BIT, BYTE, FLOAT, INT, Value
from factorgraph.engine.native.lanes import COMPUTED, Lanes, full
from factorgraph.engine.tracing.trace import contiguous_strides


class Offset(NamedTuple):
    """A whole number `fixed`, plus multiples of some that the generated code computes."""

    fixed: int
    terms: tuple[tuple[Value, int], ...]


#: An index along an axis: known now, or computed by the generated code.
Place = int | Value | Offset

STORED = {float: FLOAT, int: INT, bool: BYTE}
#: The most vector instructions to write out in place of a loop.
UNROLLED = 48
#: The same, in code that seldom runs.
UNROLLED_IF_RARE = 8
#: The most elements in an array on the stack.
STACKED = 256
#: The most bytes of arrays on the stack. Threads may have as little as 512 KiB in all.
STACK_BYTES = 96 * 2**10
#: An array with more short rows than this is not kept in registers, so its rows share vectors.
LEAST_ROWS = UNROLLED // 4


@dataclass(eq=False)
class Storage:
    """A block of memory, and the vectors known to have been written at fixed offsets in it."""

    #: None for a new array until code first reads or writes its memory.
    pointer: Any
    kind: type
    known: dict[int, tuple[Value, int]] | None = field(default_factory=dict)
    #: The contents, where they are constant.
    numbers: list[float] | None = None
    #: Writes put off until something reads the memory: (block, offset, vector). None once it has.
    unwritten: list[tuple[Any, int, Value]] | None = None
    size: int = 0
    #: The function whose stack it lies on, and in which its vectors are `known`.
    frame: Any = None
    #: Whether it must still be there in the call's next run.
    lasts: bool = False


@dataclass(frozen=True)
class Strided:
    """An array inside a `Storage`."""

    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Place = 0

    @classmethod
    def over(cls, storage: Storage, shape: tuple[int, ...]) -> "Strided":
        """Return the contiguous array at the start of a storage."""
        return cls(storage, shape, contiguous_strides(shape))


@dataclass(frozen=True)
class Computed:
    """An array that is never stored: ``lanes(index, axis, width)`` computes a run of elements."""

    shape: tuple[int, ...]
    lanes: Callable[[Sequence[Place], int, int], Value]
    cost: int = 1


@dataclass(frozen=True)
class Mapped:
    """An array that is never stored: an elementwise `function` of vectors from `args`."""

    shape: tuple[int, ...]
    function: Callable[[Sequence[Value]], Value]
    args: Sequence["Operand"]
    cost: int = 1


Operand = Strided | Computed | Mapped


def lane_axis(shape: Sequence[int]) -> int:
    """Return the axis to vectorise: the last that is longer than one, or -1 if there is none."""
    return max((axis for axis, n in enumerate(shape) if n > 1), default=-1)


def cost(array: Operand) -> int:
    """Return roughly how many instructions one read takes."""
    return 0 if isinstance(array, Strided) else array.cost


def _steps(array: Strided, block: Sequence[int]) -> list[int]:
    """Return how far from its start each element of a block over the last axes lies."""
    strides = array.strides[-len(block) :]
    return [sum(map(operator.mul, at, strides)) for at in itertools.product(*map(range, block))]


def _is_dense(steps: Sequence[int]) -> bool:
    """Tell whether one load takes in these elements and no others."""
    return set(steps) == set(range(len(set(steps))))


class Machine:
    """Emits one function, ``kernel(slots, scratch)``, for vectors of `width` floats."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.builder = build = ir.Builder()
        self.slots, self.scratch = build.arguments
        self.scratch_bytes = self._stack_bytes = 0
        build.branch(first := build.append_basic_block())
        build.position_at_end(first)
        self.lanes = Lanes(self.builder)
        #: Whether the code being emitted seldom runs, so that it should be small.
        self.rare = False
        #: Whether the arrays being allocated must still be there in the call's next run.
        self.lasts = False

    def variable(self, of: ir.Type) -> Value:
        """Return a place on the stack for one value."""
        return self.builder.alloca(of)

    def operation(self, instructions: int) -> AbstractContextManager[None]:
        """Return the context in which to emit an operation: a subroutine, if it is long."""
        apart = self.rolls(instructions) and not self._apart
        return self.builder.subroutine() if apart else nullcontext()

    @property
    def _apart(self) -> bool:
        return self.builder.block.function is not self.builder.frame

    def allocate(self, shape: tuple[int, ...], kind: type, remembered: bool = True) -> Strided:
        """Return a new array. One that is written more than once must not be `remembered`."""
        storage = Storage(None, kind, None, size=math.prod(shape), frame=self.builder.frame)
        storage.lasts = self.lasts
        if remembered:
            storage.known, storage.unwritten = {}, []
        return Strided.over(storage, shape)

    def lasting(self, shape: tuple[int, ...], kind: type, frame: Any = None) -> Strided:
        """Return a new array in the scratch block, which is still there in the call's next run."""
        with self.builder.goto_block((frame or self.builder.frame).entry):
            pointer = self.builder.gep(self.scratch, [INT(self.scratch_bytes)], BYTE)
        self.scratch_bytes += -(-8 * math.prod(shape) // 64) * 64
        return Strided.over(Storage(pointer, kind, None), shape)

    def offset(self, start: Place, index: Sequence[Place], strides: Sequence[int]) -> Place:
        """Return ``start + index . strides``."""
        fixed, terms = 0, []
        for place, step in zip((start, *index), (1, *strides), strict=True):
            if isinstance(place, int):
                fixed += place * step
            elif isinstance(place, Offset):
                fixed += place.fixed * step
                terms += [(value, times * step) for value, times in place.terms if step]
            elif step:
                terms.append((place, step))
        return Offset(fixed, tuple(terms)) if terms else fixed

    def value(self, place: Place) -> Value:
        """Return an index as a value of the generated code."""
        if not isinstance(place, Offset):
            return INT(place) if isinstance(place, int) else place
        parts = [x if times == 1 else self.builder.mul(x, INT(times)) for x, times in place.terms]
        return functools.reduce(self.builder.add, parts + [INT(place.fixed)] * bool(place.fixed))

    def moved(self, array: Strided, axis: int, by: Place, shape: tuple[int, ...]) -> Strided:
        """Return the part of an array that starts `by` elements along an axis."""
        offset = self.offset(array.offset, [by], [array.strides[axis]])
        return Strided(array.storage, shape, array.strides, offset)

    def read(self, array: Operand, index: Sequence[Place], axis: int = -1, width: int = 1) -> Value:
        """Return `width` consecutive elements along `axis`, from `index` on."""
        if isinstance(array, Computed):
            return array.lanes(index, axis, width)
        if isinstance(array, Mapped):
            return array.function([self.read(arg, index, axis, width) for arg in array.args])
        step = array.strides[axis] if width > 1 else 0
        return self._gathered(array, index, [lane * step for lane in range(width)])

    def write(self, array: Strided, index: Sequence[Place], axis: int, vector: Value) -> None:
        """Store consecutive elements along `axis`, from `index` on."""
        start, width = self.offset(array.offset, index, array.strides), vector.type.count
        if width == 1 or array.strides[axis] == 1:
            self._store(array.storage, start, vector)
            return
        for lane in range(width):
            at = self.offset(start, [lane], [array.strides[axis]])
            self._store(array.storage, at, self.lanes.shuffle(vector, [lane]))

    def copy(self, source: Operand, target: Strided) -> Strided:
        """Store every element of `source` in `target`, and return that."""
        with self.operation(self.instructions(source)):
            return self._copy(source, target)

    def instructions(self, array: Operand) -> int:
        """Return roughly how many instructions it takes to read a whole array."""
        axis = lane_axis(array.shape)

        def scattered(x: Operand) -> int:
            if isinstance(x, Mapped):
                return sum(map(scattered, x.args))
            return isinstance(x, Computed) or (x.strides[axis] > 1 and not x.storage.known)

        loads = scattered(array) * math.prod(array.shape) if axis >= 0 else 0
        return (1 + cost(array)) * self.vectors(array.shape) + 2 * loads

    def weight(self, array: Operand) -> int:
        """Return what reading one vector of an array counts for, in deciding whether to loop."""
        if self._apart:  # a loop costs little beside the call
            return self.instructions(array) // self.vectors(array.shape)
        return 1 + cost(array)

    def vectors(self, shape: Sequence[int]) -> int:
        """Return how many vectors an array takes up."""
        axis = lane_axis(shape)
        return math.prod(-(-n // self.width) if i == axis else n for i, n in enumerate(shape))

    def _copy(self, source: Operand, target: Strided) -> Strided:
        shape, weight = source.shape, self.weight(source)
        wide = len(shape) > 1 and min(shape[-2:]) >= 2 * self.width and not self.rare
        if wide and isinstance(source, Strided) and source.strides[-2] == target.strides[-1] == 1:
            return self._transpose(source, target)
        if block := self._block(source, target):
            (rows, *inner), axis = block, len(shape) - len(block)
            work = weight * -(-shape[axis] // rows)
            for outer, _ in self.sweep(shape[:axis], -1, work):
                for start, count in self.blocks(shape[axis], rows, self.rolls(work)):
                    index = (*outer, start, *[0] * len(inner))
                    vector = self._read_block(source, index, (count, *inner))
                    at = self.offset(target.offset, index, target.strides)
                    self._store(target.storage, at, vector)
            return target
        axis = lane_axis(shape)
        for index, width in self.sweep(shape, axis, weight):
            self.write(target, index, axis, self.read(source, index, axis, width))
        return target

    def _transpose(self, source: Strided, target: Strided) -> Strided:
        """Copy columns into rows, a square at a time. The last squares overlap the others."""
        (*stack, rows, columns), n, build = source.shape, self.width, self.builder
        halves = [[at + i // 2 + n * (i % 2) for i in range(n)] for at in (0, n // 2)]

        def starts(size: int) -> Iterator[Value]:
            for k in self.count(-(-size // n)):
                start, last = build.mul(self.value(k), INT(n)), INT(size - n)
                yield build.select(build.icmp_signed("<", start, last), start, last)

        for index, _ in self.sweep(stack, -1, rows * columns):
            for i in starts(rows):
                for j in starts(columns):
                    at = [(*index, i, self.offset(j, [k], [1])) for k in range(n)]
                    square = [self.read(source, place, -2, n) for place in at]
                    for _ in range(n.bit_length() - 1):  # each turn interleaves the two halves
                        pairs = zip(square[: n // 2], square[n // 2 :], strict=True)
                        square = [self.lanes.shuffle(a, x, b) for a, b in pairs for x in halves]
                    for k, row in enumerate(square):
                        self.write(target, (*index, self.offset(i, [k], [1]), j), -1, row)
        return target

    def count(self, n: Place, rolled: bool = True, positive: bool = False) -> Iterator[Place]:
        """Yield each index below `n`; or, if `rolled`, one index inside a generated loop.

        Values made in that loop may be used after it if `n` is fixed, or promised `positive`.
        """
        if isinstance(n, int) and (n <= 1 or not rolled):
            yield from range(n)
            return
        build, n = self.builder, self.value(n)
        before, body, after = build.block, build.append_basic_block(), build.append_basic_block()
        if positive or n.constant is not None:
            build.branch(body)
        else:
            build.cbranch(build.icmp_signed(">", n, INT(0)), body, after)
        build.position_at_end(body)
        index = build.phi(INT)
        yield index
        following = build.add(index, INT(1), flags=["nsw"])
        build.add_incoming(index, INT(0), before)
        build.add_incoming(index, following, build.block)
        build.cbranch(build.icmp_signed("<", following, n), body, after)
        build.position_at_end(after)

    def blocks(self, n: int, size: int, rolled: bool) -> Iterator[tuple[Place, int]]:
        """Cut `n` into blocks of `size` and a remainder, and yield each start and length."""
        for block in self.count(n // size, rolled):
            yield self.offset(0, [block], [size]), size
        if n % size:
            yield n - n % size, n % size

    def rolls(self, instructions: int) -> bool:
        """Tell whether this much work is better written as a loop."""
        return instructions > (UNROLLED_IF_RARE if self.rare else UNROLLED)

    def sweep(
        self, shape: Sequence[int], axis: int, weight: int, prefix: tuple[Place, ...] = ()
    ) -> Iterator[tuple[tuple[Place, ...], int]]:
        """Visit an array in vectors along `axis`; yield the index and the width of each."""
        at = len(prefix)
        if at == len(shape):
            yield prefix, 1
            return
        steps = [-(-n // self.width) if i == axis else n for i, n in enumerate(shape)]
        # Inside a loop that is long anyway, writing out much gains nothing.
        looped = any(not isinstance(place, int) for place in prefix)
        rolled = self.rolls(weight * math.prod(steps[at:]) * (2 if looped else 1))
        for start, width in self.blocks(shape[at], self.width if at == axis else 1, rolled):
            for index, inner in self.sweep(shape, axis, weight, (*prefix, start)):
                yield index, max(width, inner)

    def _block(self, source: Operand, target: Strided) -> tuple[int, ...] | None:
        """Return a block of several short rows that fills a vector, if a long copy can use one."""
        shape = source.shape
        if self.rare or math.prod(shape[: lane_axis(shape)]) <= LEAST_ROWS or 0 in shape:
            return None
        axis = max(i for i in range(len(shape)) if i == 0 or math.prod(shape[i:]) > self.width)
        block = (min(shape[axis], self.width // math.prod(shape[axis + 1 :])), *shape[axis + 1 :])
        size = math.prod(block)

        def dense(array: Operand) -> bool:
            if isinstance(array, Strided):
                return _is_dense(_steps(array, block))
            return isinstance(array, Mapped) and all(map(dense, array.args))

        wider = size > shape[lane_axis(shape)]
        return (
            block if wider and dense(source) and _steps(target, block) == [*range(size)] else None
        )

    def _read_block(self, array: Any, index: Sequence[Place], block: Sequence[int]) -> Value:
        if isinstance(array, Mapped):
            return array.function([self._read_block(arg, index, block) for arg in array.args])
        return self._gathered(array, index, _steps(array, block))

    def _gathered(self, array: Strided, index: Sequence[Place], steps: list[int]) -> Value:
        """Return the elements that lie `steps` on from the one at `index`."""
        start, storage = self.offset(array.offset, index, array.strides), array.storage
        # LLVM cannot always pass a vector of truth values to a function.
        passed = storage.frame is not self.builder.block.function
        known = None if passed and storage.kind is bool else storage.known
        if known and isinstance(start, int) and all(start + step in known for step in steps):
            return self.lanes.assemble([known[start + step] for step in steps])
        if _is_dense(steps):
            return self.lanes.shuffle(self._load(storage, start, max(steps) + 1), steps)
        scattered = [self.offset(start, [step], [1]) for step in steps]
        return self.lanes.assemble([(self._load(storage, at, 1), 0) for at in scattered])

    def _memory(self, storage: Storage) -> Value:
        """Return room for an array: on the stack if it is small, and for as long as that lasts."""
        size, kind, frame = storage.size, storage.kind, storage.frame
        if storage.lasts or size > STACKED or self._stack_bytes + 8 * size > STACK_BYTES:
            return self.lasting((size,), kind, frame).storage.pointer
        aligned = size >= self.width and kind is not bool  # straddling cache lines costs double
        pointer = self.builder.alloca(
            ir.array_of(STORED[kind], size), 8 * self.width * aligned, frame
        )
        self._stack_bytes += 8 * (-(-size // self.width) * self.width if aligned else size)
        return pointer

    def _address(self, storage: Storage, offset: Place) -> Value:
        if storage.pointer is None:
            storage.pointer = self._memory(storage)
        pointer, element = storage.pointer, STORED[storage.kind]
        if isinstance(offset, Value):
            offset = Offset(0, ((offset, 1),))
        fixed, terms = (offset, ()) if isinstance(offset, int) else offset
        for index, step in terms:
            if step < 0:
                index, step = self.builder.mul(index, INT(step)), 1
            pointer = self.builder.gep(pointer, [index], ir.array_of(element, step))
        return self.builder.gep(pointer, [INT(fixed)], element) if fixed else pointer

    def _load(self, storage: Storage, offset: Place, width: int) -> Value:
        held = ir.vector_of(STORED[storage.kind], width)
        if storage.numbers is not None and isinstance(offset, int):
            computed = ir.vector_of(COMPUTED[storage.kind], width)
            return computed(storage.numbers[offset : offset + width])
        self._catch_up(storage)
        vector = self.builder.load(self._address(storage, offset), align=1, typ=held)
        if storage.kind is bool:
            return self.builder.icmp_unsigned("!=", vector, full(BYTE, width, 0))
        return vector

    def _store(self, storage: Storage, offset: Place, vector: Value) -> None:
        width = vector.type.count
        own = storage.frame is self.builder.block.function
        if isinstance(offset, int) and storage.known is not None and own:
            storage.known.update({offset + lane: (vector, lane) for lane in range(width)})
            if storage.unwritten is not None:
                storage.unwritten.append((self.builder.block, offset, vector))
                return
        self._put(storage, offset, vector)

    def _catch_up(self, storage: Storage) -> None:
        """Make the writes that were put off, each at the end of the block that it belongs to."""
        for block, offset, vector in storage.unwritten or ():
            with self.builder.goto_block(block):
                self._put(storage, offset, vector)
        storage.unwritten = None

    def _put(self, storage: Storage, offset: Place, vector: Value) -> None:
        width = vector.type.count
        if vector.type.element == BIT:
            vector = self.builder.zext(vector, ir.vector_of(BYTE, width))
        self.builder.store(vector, self._address(storage, offset), align=1)
