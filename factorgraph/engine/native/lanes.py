"""Elementwise functions on short vectors of machine numbers."""

import functools
import math
from collections.abc import Sequence

from factorgraph.engine.native.ir import BIT, FLOAT, INT, LANE, Builder, Type, Value, vector_of
from factorgraph.engine.native.symbols import LIBM

COMPUTED = {float: FLOAT, int: INT, bool: BIT}

# Only fusing a multiply with an add is allowed: NaN and infinity carry meaning.
_FUSE = ("contract",)
_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_LOGIC = {"logical_and": "and_", "logical_or": "or_", "logical_xor": "xor", "logical_not": "not_"}
_COMPARISONS = {
    **{"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="},
    **{"equal": "==", "not_equal": "!="},
}
_INSTRUCTIONS = {"sqrt", "floor", "ceil", "rint"}
# log(2) in two parts, the first of which times any exponent is exact.
_LOG2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)
_LOG2_LOW = -4.2009150726810846e-11


@functools.cache
def _mask(picks: tuple[int, ...]) -> Value:
    return vector_of(LANE, len(picks))(picks)


def full(element: Type, width: int, value: float) -> Value:
    """Return a constant vector."""
    return vector_of(element, width)([value] * width)


class Lanes:
    """Emits vector arithmetic. Every value is a vector, if only of one lane."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def apply(self, name: str, args: Sequence[Value], of: type = float) -> Value:
        """Emit the NumPy ufunc `name`, whose result has type `of`."""
        build, first = self.builder, args[0]
        real = first.type.element == FLOAT
        if name in _ARITHMETIC:
            if real:
                return getattr(build, "f" + _ARITHMETIC[name])(*args, flags=_FUSE)
            return getattr(build, _ARITHMETIC[name])(*args)
        if name in _LOGIC:
            return getattr(build, _LOGIC[name])(*args)
        if name in _COMPARISONS:
            return self.compare(_COMPARISONS[name], *args)
        if name in _INSTRUCTIONS:
            return self._intrinsic(name, first)
        if name == "cast":
            return self._cast(first, of)
        if own := getattr(self, "_" + name, None):
            return own(*args)
        return self._libm(LIBM[name], args)

    def combine(self, name: str, a: Value, b: Value) -> Value:
        """Emit one step of a reduction. Unlike `apply`, extremes need not pass a NaN on."""
        if name in ("maximum", "minimum"):
            return self._where(self.compare(">" if name == "maximum" else "<", a, b), a, b)
        return self.apply(name, [a, b])

    def compare(self, relation: str, a: Value, b: Value | float) -> Value:
        """Emit a comparison, false for NaN unless it is ``!=``."""
        b = self._like(a, b) if isinstance(b, int | float) else b
        if a.type.element != FLOAT:
            return self.builder.icmp_signed(relation, a, b)
        emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return emit(relation, a, b)

    def shuffle(self, a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
        """Return the lanes `picks` of `a` followed by `b`."""
        if list(picks) == list(range(a.type.count)):
            return a
        if b is not None:
            return self.builder.shuffle_vector(a, b, _mask(tuple(picks)))
        if a.origin is not None:
            source, earlier = a.origin
            return self.shuffle(source, [earlier[i] for i in picks])
        if a.constant is not None:
            return vector_of(a.type.element, len(picks))([a.constant[i] for i in picks])
        found = self.builder.shuffle_vector(a, a, _mask(tuple(picks)))
        found.origin = (a, picks)
        return found

    def assemble(self, lanes: Sequence[tuple[Value, int]]) -> Value:
        """Return one vector made of the given lanes of others."""
        width, parts = len(lanes), {vector: None for vector, _ in lanes}
        first, *rest = (self.shuffle(x, [at if v is x else 0 for v, at in lanes]) for x in parts)
        for source, part in zip(list(parts)[1:], rest, strict=True):
            blend = [i + width * (v is source) for i, (v, _) in enumerate(lanes)]
            first = self.shuffle(first, blend, part)
        return first

    def across(self, name: str, vector: Value) -> Value:
        """Reduce the lanes of a vector to one."""
        width = vector.type.count
        if width == 1:
            return vector
        half = width // 2
        low, high = (self.shuffle(vector, range(at, at + half)) for at in (0, half))
        total = self.across(name, self.combine(name, low, high))
        return self.combine(name, total, self.shuffle(vector, [width - 1])) if width % 2 else total

    def scalar(self, vector: Value, lane: int = 0) -> Value:
        """Return one lane as a scalar."""
        return self.builder.extract_element(vector, LANE(lane))

    def vector(self, scalar: Value) -> Value:
        """Return a scalar as a vector of one lane."""
        return self.builder.insert_element(full(scalar.type, 1, 0), scalar, LANE(0))

    def _like(self, a: Value, value: float) -> Value:
        return full(a.type.element, a.type.count, value)

    def _intrinsic(self, name: str, x: Value) -> Value:
        return self.builder.call(f"llvm.{name}.v{x.type.count}f64", [x])

    def _libm(self, name: str, args: Sequence[Value]) -> Value:
        lanes = range(args[0].type.count)
        found = [
            self.builder.call(name, [self.scalar(arg, lane) for arg in args]) for lane in lanes
        ]
        return self.assemble([(self.vector(value), 0) for value in found])

    def _cast(self, x: Value, of: type) -> Value:
        target = vector_of(COMPUTED[of], x.type.count)
        if of is bool:
            return self.compare("!=", x, 0)
        if x.type.element == BIT:
            return (self.builder.uitofp if of is float else self.builder.zext)(x, target)
        if of is float:
            return self.builder.sitofp(x, target)
        in_range = self.compare("<", self._absolute(x), 2.0**63)
        return self.builder.fptosi(self._where(in_range, x, self._like(x, 0)), target)

    def _where(self, test: Value, yes: Value, no: Value) -> Value:
        return self.builder.select(test, yes, no)

    def _rounded_product(self, a: Value, b: Value) -> Value:
        return self.builder.fmul(a, b)  # never fused with a sum, as in NumPy

    def _negative(self, x: Value) -> Value:
        return self.builder.fneg(x) if x.type.element == FLOAT else self.builder.neg(x)

    def _absolute(self, x: Value) -> Value:
        if x.type.element == FLOAT:
            return self._intrinsic("fabs", x)
        return self._where(self.compare("<", x, 0), self._negative(x), x)

    def _maximum(self, a: Value, b: Value) -> Value:
        return self._where(self.compare("!=", a, a), a, self.combine("maximum", a, b))

    def _minimum(self, a: Value, b: Value) -> Value:
        return self._where(self.compare("!=", a, a), a, self.combine("minimum", a, b))

    def _remainder(self, a: Value, b: Value) -> Value:
        build = self.builder
        if a.type.element == INT and (mask := _low_bits(b)) is not None:
            return build.and_(a, self._like(a, mask))
        rest, wraps = self._truncated(a, b)
        if a.type.element == FLOAT:
            rest = self._where(wraps, rest, self._signed(rest, b))
        return self._where(wraps, self.apply("add", [rest, b]), rest)

    def _floor_divide(self, a: Value, b: Value) -> Value:
        build, (rest, wraps) = self.builder, self._truncated(a, b)
        if a.type.element == INT:
            whole = build.sub(build.sdiv(a, self._safe(b)), self._cast(wraps, int))
            return self._where(self.compare("==", b, self._safe(b)), whole, build.mul(a, b))
        whole = build.fsub(build.fdiv(build.fsub(a, rest), b), self._cast(wraps, float))
        ratio = build.fdiv(a, b)
        whole = self._signed(self._intrinsic("rint", whole), ratio)
        return self._where(self.compare("==", b, 0.0), ratio, whole)

    def _truncated(self, a: Value, b: Value) -> tuple[Value, Value]:
        """Return the remainder as C has it, and whether its sign is not the divisor's."""
        build = self.builder
        rest = build.frem(a, b) if a.type.element == FLOAT else build.srem(a, self._safe(b))
        opposed = build.xor(self.compare("<", rest, 0), self.compare("<", b, 0))
        return rest, build.and_(opposed, self.compare("!=", rest, 0))

    def _safe(self, divisor: Value) -> Value:
        """Return one in place of 0 and -1, by which a division of integers can trap."""
        traps = self.builder.or_(self.compare("==", divisor, 0), self.compare("==", divisor, -1))
        return self._where(traps, self._like(divisor, 1), divisor)

    def _signed(self, size: Value, sign: Value) -> Value:
        return self.builder.call(f"llvm.copysign.v{size.type.count}f64", [size, sign])

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """Emit ``a * b + c``."""
        b, c = (self._like(a, x) if isinstance(x, float) else x for x in (b, c))
        return self.builder.call(f"llvm.fmuladd.v{a.type.count}f64", [a, b, c])

    def _polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Estrin's scheme, whose steps do not wait for each other."""
        terms = [self._like(x, c) for c in coefficients]
        while len(terms) > 1:
            pairs = [self.fma(x, terms[i + 1], terms[i]) for i in range(0, len(terms) - 1, 2)]
            terms, x = pairs + terms[2 * len(pairs) :], self.apply("multiply", [x, x])
        return terms[0]

    def _exp(self, x: Value) -> Value:
        """2^k exp(r) with |r| <= log(2) / 2. Results below 3e-308 are zero, not subnormal."""
        build, width = self.builder, x.type.count
        # Adding 1.5 * 2^52 rounds to an integer and leaves it in the low bits.
        magic = 1.5 * 2.0**52
        shifted = self.fma(x, 1 / math.log(2), magic)
        k = build.fsub(shifted, self._like(x, magic))
        r = self.fma(k, -_LOG2_LOW, self.fma(k, -_LOG2_HIGH, x))
        series = self._polynomial(r, [1 / math.factorial(n) for n in range(14)])
        exponent = build.shl(build.bitcast(shifted, vector_of(INT, width)), full(INT, width, 52))
        scaled = build.add(build.bitcast(series, exponent.type), exponent)
        beyond = self._where(
            self.compare("<", x, 0.0), self._like(x, 0.0), self.fma(x, math.inf, 0.0)
        )
        within = build.and_(self.compare(">", x, -708.0), self.compare("<", x, 709.78))
        return self._where(within, build.bitcast(scaled, x.type), beyond)

    def _log(self, x: Value) -> Value:
        """k log(2) + 2 artanh((m - 1) / (m + 1)), for x = 2^k m with m between 0.71 and 1.41."""
        build, width = self.builder, x.type.count
        subnormal = self.compare("<", x, 2.0**-1022)
        normal = self._where(subnormal, self.apply("multiply", [x, self._like(x, 2.0**54)]), x)
        bits = build.bitcast(normal, vector_of(INT, width))
        root_half = full(INT, width, 0x3FE6A09E667F3BCD)
        exponent = build.ashr(build.sub(bits, root_half), full(INT, width, 52))
        m = build.bitcast(build.sub(bits, build.shl(exponent, full(INT, width, 52))), x.type)
        lift = self._where(subnormal, self._like(x, 54.0), self._like(x, 0.0))
        k = build.fsub(build.sitofp(exponent, x.type), lift)
        s = build.fdiv(build.fsub(m, self._like(x, 1.0)), build.fadd(m, self._like(x, 1.0)))
        series = self._polynomial(self.apply("multiply", [s, s]), [2 / n for n in range(1, 21, 2)])
        result = self.fma(s, series, self.apply("multiply", [k, self._like(x, math.log(2))]))
        negative = self._where(self.compare("<", x, 0.0), self._like(x, math.nan), x)
        special = self._where(self.compare("==", x, 0.0), self._like(x, -math.inf), negative)
        ordinary = build.and_(self.compare(">", x, 0.0), self.compare("<", x, math.inf))
        return self._where(ordinary, result, special)

    def _log1p(self, x: Value) -> Value:
        """log(u) for u = 1 + x, less the first-order effect of rounding u."""
        build, one = self.builder, self._like(x, 1.0)
        u = build.fadd(x, one)
        rounding = build.fdiv(build.fsub(build.fsub(u, one), x), u)
        rounding = self._where(self.compare("!=", rounding, rounding), self._like(x, 0.0), rounding)
        return self._where(self.compare("==", u, 1.0), x, build.fsub(self._log(u), rounding))


def _low_bits(divisor: Value) -> int | None:
    """Return one less than a constant divisor that is a power of two."""
    values = set(divisor.constant or ())
    n = values.pop() if len(values) == 1 else 0
    return n - 1 if n > 0 and n & (n - 1) == 0 else None
