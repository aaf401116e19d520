"""LLVM's assembly language, written as text.

The methods are named as in `llvmlite.ir`, whose objects take several times as long to make and
print. Equal instructions of a block are written once, and so are equal subroutines.
"""

import functools
import hashlib
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
#: Values are named ``%m1`` in the kernel, ``%l1`` in a section and ``%s1`` in a subroutine.
_OUTER = {"%l": re.compile(r"%m\d+"), "%s": re.compile(r"%[ml]\d+")}
_CALLED = re.compile(r"call void @(\w+)")
_WEIGHTS = '!0 = !{!"branch_weights", i32 1, i32 99}\n!1 = !{!"branch_weights", i32 99, i32 1}'


class Type:
    """A type, known by identity. Calling it gives a constant."""

    def __init__(self, text: str, element: Any = None, count: int = 0) -> None:
        self.text, self.element, self.count = text, element, count

    def __call__(self, value: Any) -> "Value":
        """Return a number, or for a vector a sequence of them, as a constant of this type."""
        if self is INT:
            return _integer(value)
        if self.element is None:
            return Value(self, _literal(self, value), constant=value)
        items = ", ".join([f"{self.element.text} {_literal(self.element, x)}" for x in value])
        return Value(self, f"{self.text[0]}{items}{self.text[-1]}", constant=value)


FLOAT, INT, BIT, BYTE, LANE, POINTER = map(Type, ("double", "i64", "i1", "i8", "i32", "ptr"))


@functools.cache
def vector_of(element: Type, count: int) -> Type:
    """Return the type of a vector."""
    return Type(f"<{count} x {element.text}>", element, count)


@functools.lru_cache(4096)
def array_of(element: Type, count: int) -> Type:
    """Return the type of an array in memory."""
    return Type(f"[{count} x {element.text}]", element, count)


@functools.lru_cache(4096)
def _integer(n: int) -> "Value":
    return Value(INT, str(int(n)), constant=n)


def _literal(of: Type, number: float) -> str:
    return "0x" + struct.pack(">d", number).hex() if of is FLOAT else str(int(number))


class Value:
    """A constant, or the result of an instruction in `block`."""

    __slots__ = ("block", "constant", "name", "origin", "type", "typed")

    def __init__(self, of: Type, name: str, block: Any = None, constant: Any = None) -> None:
        self.type, self.name, self.block, self.constant = of, name, block, constant
        self.typed = f"{of.text} {name}"
        #: For a shuffle of one vector: that vector, and the lanes that were picked.
        self.origin: tuple[Value, Sequence[int]] | None = None


class BasicBlock:
    """Instructions that run in a row. More can be added after its `exit` is known."""

    def __init__(self, function: "Definition") -> None:
        self.function, self.label = function, f"b{len(function.blocks)}"
        self.phis: dict[Value, list[str]] = {}
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}
        self.exit = "ret void"
        #: Rises in the order in which blocks are begun, so it is less in one that dominates.
        self.rank = 0
        function.blocks.append(self)

    def __str__(self) -> str:
        phis = [f"{x.name} = phi {x.type.text} {', '.join(ways)}" for x, ways in self.phis.items()]
        return "\n".join([self.label + ":", *phis, *self.lines, self.exit])


class Definition:
    """The blocks of a function, and its values by name."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.blocks: list[BasicBlock] = []
        self.values: dict[str, Value] = {}
        self.entry = BasicBlock(self)

    def value(self, of: Type, block: BasicBlock) -> Value:
        """Return a value with a new name."""
        name = f"{self.prefix}{len(self.values)}"
        self.values[name] = value = Value(of, name, block)
        return value

    def release(self) -> None:
        """Break the cycles among its parts, which the garbage collector would take long over."""
        for block in self.blocks:
            vars(block).clear()
        vars(self).clear()

    def __str__(self) -> str:
        return "{\n" + "\n".join(map(str, self.blocks)) + "\n}"


class Subroutine(NamedTuple):
    """The text of a function. A `section` calls others."""

    parameters: str
    body: str
    section: bool


def _binary(operation: str) -> Callable[..., Value]:
    def emit(self: "Builder", a: Value, b: Value, flags: Sequence[str] = ()) -> Value:
        return self.pure(a.type, f"{operation} {' '.join(flags)} {a.typed}, {b.name}")

    return emit


def _conversion(operation: str) -> Callable[["Builder", Value, Type], Value]:
    return lambda self, x, to: self.pure(to, f"{operation} {x.typed} to {to.text}")


def _comparison(operation: str, order: str, equality: str) -> Callable[..., Value]:
    def emit(self: "Builder", relation: str, a: Value, b: Value) -> Value:
        test = (equality if relation in ("==", "!=") else order) + _RELATIONS[relation]
        of = vector_of(BIT, a.type.count) if a.type.count else BIT
        return self.pure(of, f"{operation} {test} {a.typed}, {b.name}")

    return emit


class Builder:
    """Writes ``kernel(slots, scratch)`` and its subroutines, at the end of the current `block`.

    Attributes
    ----------
    declared
        The declaration of each function from outside, by name.
    subroutines
        The subroutines and the sections, each by a name that is a digest of it.
    frame
        The kernel, or the section that is being written.
    """

    def __init__(self) -> None:
        self.main = self.frame = Definition("%m")
        self.block = self.main.entry
        self.arguments = [self.main.value(POINTER, self.block) for _ in range(2)]
        self.declared: dict[str, str] = {}
        self.subroutines: dict[str, Subroutine] = {}
        self.tables: dict[str, Value] = {}
        self._ranks = itertools.count(1)

    add, sub, mul, sdiv, srem, urem = map(_binary, ("add", "sub", "mul", "sdiv", "srem", "urem"))
    fadd, fsub, fmul, fdiv, frem = map(_binary, ("fadd", "fsub", "fmul", "fdiv", "frem"))
    and_, or_, xor, shl, ashr, lshr = map(_binary, ("and", "or", "xor", "shl", "ashr", "lshr"))
    zext, uitofp, sitofp, fptosi = map(_conversion, ("zext", "uitofp", "sitofp", "fptosi"))
    bitcast, inttoptr = map(_conversion, ("bitcast", "inttoptr"))
    icmp_signed, icmp_unsigned = _comparison("icmp", "s", ""), _comparison("icmp", "u", "")
    fcmp_ordered, fcmp_unordered = _comparison("fcmp", "o", "o"), _comparison("fcmp", "u", "u")

    def emit(self, of: Type, text: str, block: BasicBlock | None = None) -> Value:
        """Add an instruction that gives a value."""
        block = block or self.block
        value = block.function.value(of, block)
        block.lines.append(f"{value.name} = {text}")
        return value

    def pure(self, of: Type, text: str, block: BasicBlock | None = None) -> Value:
        """Add an instruction that depends on its operands alone, unless the block has it."""
        known = (block or self.block).known
        if text not in known:
            known[text] = self.emit(of, text, block)
        return known[text]

    def not_(self, x: Value) -> Value:
        """Negate truth values."""
        return self.xor(x, x.type([1] * x.type.count if x.type.count else 1))

    def neg(self, x: Value) -> Value:
        """Negate integers."""
        return self.pure(x.type, f"sub {x.type.text} zeroinitializer, {x.name}")

    def fneg(self, x: Value) -> Value:
        """Negate floats."""
        return self.pure(x.type, f"fneg {x.typed}")

    def select(self, test: Value, yes: Value, no: Value) -> Value:
        """Choose between two values, lane by lane."""
        return self.pure(yes.type, f"select {test.typed}, {yes.typed}, {no.typed}")

    def shuffle_vector(self, a: Value, b: Value, mask: Value) -> Value:
        """Pick lanes of `a` followed by `b`."""
        of = vector_of(a.type.element, mask.type.count)
        return self.pure(of, f"shufflevector {a.typed}, {b.typed}, {mask.typed}")

    def extract_element(self, vector: Value, lane: Value) -> Value:
        """Take one lane."""
        return self.pure(vector.type.element, f"extractelement {vector.typed}, {lane.typed}")

    def insert_element(self, vector: Value, scalar: Value, lane: Value) -> Value:
        """Replace one lane."""
        return self.pure(vector.type, f"insertelement {vector.typed}, {scalar.typed}, {lane.typed}")

    def call(self, name: str, args: Sequence[Value]) -> Value:
        """Call a pure function from outside, whose result has the type of its first argument."""
        of = args[0].type
        if name not in self.declared:
            # Without the attribute LLVM may call another function, which is not bound.
            attribute = "" if name.startswith("llvm.") else "nobuiltin"
            types = ", ".join(arg.type.text for arg in args)
            self.declared[name] = f"declare {of.text} @{name}({types}) {attribute}"
        return self.pure(of, f"call {of.text} @{name}({', '.join([x.typed for x in args])})")

    def table(self, numbers: bytes) -> Value:
        """Return a pointer to constant numbers. Subroutines get it as they get any other value."""
        escaped = "\\" * bool(numbers) + numbers.hex("\\")
        content = f'[{len(numbers)} x i8] c"{escaped}"'
        if content not in self.tables:
            self.tables[content] = Value(POINTER, f"@table{len(self.tables)}")
        return self.pure(POINTER, f"bitcast {self.tables[content].typed} to ptr", self.main.entry)

    def alloca(self, of: Type, align: int = 0, function: Definition | None = None) -> Value:
        """Return room on the stack of a function; by default, of the current one."""
        text = f"alloca {of.text}" + (f", align {align}" if align else "")
        return self.emit(POINTER, text, (function or self.block.function).entry)

    def gep(self, pointer: Value, indices: Sequence[Value], source_etype: Type) -> Value:
        """Move a pointer on by some elements."""
        (index,) = indices
        text = f"getelementptr {source_etype.text}, {pointer.typed}, {index.typed}"
        block = self.block
        if index.block is not None:  # as soon as its operands exist, so outside any loop it can be
            block = block.function.entry
            for own in (pointer.block, index.block):
                if own.function is block.function and own.rank > block.rank:
                    block = own
        return self.pure(POINTER, text, block)

    def load(self, pointer: Value, typ: Type, align: int = 0) -> Value:
        """Read memory."""
        return self.emit(
            typ, f"load {typ.text}, {pointer.typed}" + f", align {align}" * (align > 0)
        )

    def load_atomic(self, pointer: Value, ordering: str, align: int, typ: Type) -> Value:
        """Read memory that another thread may write."""
        return self.emit(typ, f"load atomic {typ.text}, {pointer.typed} {ordering}, align {align}")

    def store(self, value: Value, pointer: Value, align: int = 0) -> None:
        """Write memory."""
        text = f"store {value.typed}, {pointer.typed}" + f", align {align}" * (align > 0)
        self.block.lines.append(text)

    def phi(self, of: Type) -> Value:
        """Return a value that depends on which block ran last; see `add_incoming`."""
        value = self.block.function.value(of, self.block)
        self.block.phis[value] = []
        return value

    def add_incoming(self, phi: Value, value: Value, source: BasicBlock) -> None:
        """Say what a `phi` is after a block."""
        phi.block.phis[phi].append(f"[{value.name}, %{source.label}]")

    def append_basic_block(self) -> BasicBlock:
        """Return a new block of the current function."""
        return BasicBlock(self.block.function)

    def position_at_end(self, block: BasicBlock) -> None:
        """Begin a block."""
        self.block, block.rank = block, next(self._ranks)

    @contextmanager
    def goto_block(self, block: BasicBlock) -> Iterator[None]:
        """Add to an earlier block for a while."""
        before, self.block = self.block, block
        yield
        self.block = before

    def branch(self, target: BasicBlock) -> None:
        """End the block with a jump."""
        self.block.exit = f"br label %{target.label}"

    def cbranch(
        self, test: Value, yes: BasicBlock, no: BasicBlock, likely: bool | None = None
    ) -> None:
        """End the block with a choice of two."""
        weights = "" if likely is None else f", !prof !{int(likely)}"
        self.block.exit = f"br {test.typed}, label %{yes.label}, label %{no.label}{weights}"

    @contextmanager
    def if_then(self, test: Value, likely: bool | None = None) -> Iterator[None]:
        """Write code that runs only if a test holds."""
        then, after = self.append_basic_block(), self.append_basic_block()
        self.cbranch(test, then, after, likely)
        with self._arm(then, after):
            yield
        self.position_at_end(after)

    @contextmanager
    def if_else(self, test: Value, likely: bool | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield the contexts in which to write the two arms of a test."""
        then, otherwise, after = (self.append_basic_block() for _ in range(3))
        self.cbranch(test, then, otherwise, likely)
        yield self._arm(then, after), self._arm(otherwise, after)
        self.position_at_end(after)

    @contextmanager
    def subroutine(self) -> Iterator[None]:
        """Write code as a function of whatever values it reads, and call that.

        LLVM takes far longer over one long function than over its parts. Values that are made
        inside cannot be used afterwards.
        """
        function = Definition("%s")
        with self.goto_block(function.entry):
            yield
        self._call(function)

    @contextmanager
    def section(self) -> Iterator[None]:
        """Write a long part of the kernel as a `subroutine` that may call others."""
        self.frame = function = Definition("%l")
        with self.goto_block(function.entry):
            self.branch(first := self.append_basic_block())
            self.position_at_end(first)
            yield
        self.frame = self.main
        self._call(function, section=True)

    def main_module(self) -> str:
        """Return the text of a module that defines the kernel."""
        slots, scratch = self.arguments
        return self._module(
            *(
                f"{x.name} = private constant {content}, align 64"
                for content, x in self.tables.items()
            ),
            f"define void @kernel({slots.typed}, ptr noalias {scratch.name}) nounwind {self.main}",
        )

    def module(self, names: Iterable[str]) -> str:
        """Return the text of a module that defines some subroutines, or one section."""
        form = "define void @{}({}) nounwind {}"
        return self._module(*(form.format(name, *self.subroutines[name]) for name in names))

    def _module(self, *definitions: str) -> str:
        text = "\n".join(definitions)
        called = dict.fromkeys(_CALLED.findall(text))
        own = [f"declare void @{x}({self.subroutines[x].parameters}) nounwind" for x in called]
        return "\n".join([*self.declared.values(), *own, text, _WEIGHTS])

    def _call(self, function: Definition, section: bool = False) -> None:
        """Make parameters of the outer values that a function reads, and call it."""
        renamed: dict[str, str] = {}
        outer = _OUTER[function.prefix]
        body = outer.sub(lambda x: renamed.setdefault(x[0], f"%p{len(renamed)}"), str(function))
        function.release()
        args = [self.frame.values.get(name) or self.main.values[name] for name in renamed]
        types = ["ptr noalias" if x is self.arguments[1] else x.type.text for x in args]
        parameters = ", ".join(map(" ".join, zip(types, renamed.values(), strict=True)))
        name = "f" + hashlib.sha256((parameters + body).encode()).hexdigest()[:32]
        self.subroutines[name] = Subroutine(parameters, body, section)
        self.block.lines.append(f"call void @{name}({', '.join([x.typed for x in args])})")

    @contextmanager
    def _arm(self, block: BasicBlock, after: BasicBlock) -> Iterator[None]:
        self.position_at_end(block)
        yield
        self.branch(after)
