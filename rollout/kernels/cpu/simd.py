"""Pointers and vectors for Numba kernels, lowered to portable LLVM vector code.

`load`, `store` and their `_bits` forms take the number of values left in the row and never touch more.

A function that takes a `builder` emits LLVM code. Kernels call those marked `@primitive` without their first two
arguments.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from rollout.kernels.cpu.target import CONVERTS_FLOAT16, LANES, MULTIPLIES_BFLOAT16

# What kernels annotate with. `compiler` turns the names into Numba types.
Floats: TypeAlias = Any
Doubles: TypeAlias = Any
Bytes: TypeAlias = Any
Shorts: TypeAlias = Any
Ints: TypeAlias = Any
Longs: TypeAlias = Any
Stored: TypeAlias = Any  # points to weights, in the dtype that the kernel is compiled for
Incoming: TypeAlias = Any  # points to a copy's source, in a second such dtype
Computed: TypeAlias = Any  # points to the inputs of products, or to KV, in the backend's `compute_dtype`

ArgumentTypes: TypeAlias = Sequence[types.Type]  # the Numba types that a primitive is called with

I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
LONGS = ir.VectorType(I64, LANES // 2)


class Pointer(types.CPointer):
    """A pointer that can be offset with `+`. The two 16-bit float formats are told apart by `format`."""

    def __init__(self, format: str) -> None:
        self.format = format
        super().__init__(types.uint16 if format.endswith("float16") else getattr(types, format))
        self.name = f"pointer_{format}"

    @property
    def key(self) -> str:
        return self.format


class VectorType(types.Type):
    """The Numba type of one vector register."""


floats = VectorType("floats")
words = VectorType("words")
longs = VectorType("longs")
_LLVM = {floats: FLOATS, words: WORDS, longs: LONGS}
_SCALAR = {floats: types.float32, words: types.uint32, longs: types.uint64}
register_model(Pointer)(models.PointerModel)
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM[kind]))


def primitive(typer: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, argument types, *values)` callable from kernels. `typer` gives the result's type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            result = emit(builder, signature.args, *values)
            return context.get_dummy_value() if result is None else result

        def handle() -> None: ...

        class Template(AbstractTemplate):
            key = handle

            def generic(self, kinds: ArgumentTypes, keywords: object) -> Signature | None:
                kinds = [types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds]
                return typer(*kinds)(*kinds)

        infer_global(handle, types.Function(Template))
        lower_builtin(handle, types.VarArg(types.Any))(lower)
        return handle

    return decorate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emits a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    empty = ir.VectorType(value.type, lanes)(None)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), empty, [0] * lanes)


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Starts reading a line into the second-level cache. Any address is safe."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def widen(builder: ir.IRBuilder, format: str, bits: ir.Value, high_half: bool = False) -> ir.Value:
    """Returns the floats whose stored bits are in `bits`. 16-bit ones are in the low or high half of each word."""
    if format == "float32":
        return builder.bitcast(bits, FLOATS)
    if format == "float16" and CONVERTS_FLOAT16:
        halves = builder.trunc(builder.lshr(bits, WORDS(16)) if high_half else bits, ir.VectorType(I16, LANES))
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    top = builder.and_(bits, WORDS(-0x10000)) if high_half else builder.shl(bits, WORDS(16))
    if format == "bfloat16":
        return builder.bitcast(top, FLOATS)
    aligned = builder.and_(builder.ashr(top, WORDS(3)), WORDS(-0x70000001))  # float16's fields in float32's places
    return builder.fmul(builder.bitcast(aligned, FLOATS), FLOATS(2.0**112))


def multiply_add_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Adds to each float of `c` the products of the two bfloat16 values in that word of `a` and of `b`."""
    if MULTIPLIES_BFLOAT16:  # these are the types of LLVM 15, which later versions upgrade
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, c, a, b)
    for high_half in (True, False):
        c = multiply_add(builder, widen(builder, "bfloat16", a, high_half), widen(builder, "bfloat16", b, high_half), c)
    return c


def _round_to_bfloat16(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Returns words that hold the nearest bfloat16 in their low halves. Ties go to even."""
    if MULTIPLIES_BFLOAT16:
        halves = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, LANES), values)
        return builder.zext(halves, WORDS)
    bits = builder.bitcast(values, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, WORDS(0x7FFF)), is_odd), WORDS(16))
    is_nan = builder.fcmp_unordered("uno", values, values)  # the carry could make it a number
    return builder.select(is_nan, WORDS(0x7FC0), rounded)


def _lanes_below(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


def _as_bits(builder: ir.IRBuilder, kind: Pointer, pointer: ir.Value) -> tuple[ir.Value, ir.Type, str]:
    """Returns `pointer` as one to a vector of integers, that vector's type, and its suffix in intrinsics' names."""
    width = kind.dtype.bitwidth
    vector = ir.VectorType(ir.IntType(width), LANES)
    return builder.bitcast(pointer, vector.as_pointer()), vector, f"v{LANES}i{width}.p0"


def _load_bits(builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value, count: ir.Value) -> ir.Value:
    pointer, vector, suffix = _as_bits(builder, kinds[0], pointer)
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=1), result)
        with part:
            mask = _lanes_below(builder, count)
            builder.store(call(builder, f"llvm.masked.load.{suffix}", vector, pointer, I32(1), mask, vector(0)), result)
    return builder.zext(builder.load(result), WORDS)


def _store_bits(
    builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value, count: ir.Value, bits: ir.Value
) -> None:
    pointer, vector, suffix = _as_bits(builder, kinds[0], pointer)
    bits = builder.trunc(builder.bitcast(bits, WORDS), vector)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(bits, pointer, align=1)
        with part:
            mask = _lanes_below(builder, count)
            call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), bits, pointer, I32(1), mask)


load_bits = primitive(lambda *_: words)(_load_bits)
store_bits = primitive(lambda *_: types.void)(_store_bits)


@primitive(lambda *_: types.void)
def store(builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value, count: ir.Value, values: ir.Value) -> None:
    """Stores up to `count` floats, as float32 or rounded to bfloat16."""
    if kinds[0].format == "bfloat16":
        values = _round_to_bfloat16(builder, values)
    _store_bits(builder, kinds, pointer, count, values)


@primitive(lambda *_: floats)
def load(builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Loads up to `count` values as float32. The lanes past them are 0."""
    return widen(builder, kinds[0].format, _load_bits(builder, kinds, pointer, count))


@primitive(lambda *_: words)
def first_lanes(builder: ir.IRBuilder, kinds: ArgumentTypes, x: ir.Value, count: ir.Value) -> ir.Value:
    """Keeps the first `count` words of `x` and zeroes the others."""
    return builder.select(_lanes_below(builder, count), x, WORDS(0))


@primitive(lambda *_: floats)
def where_at_least(
    builder: ir.IRBuilder, kinds: ArgumentTypes, x: ir.Value, bound: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    """Returns `then` in the lanes where x >= bound or x is NaN, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_unordered(">=", x, bound), then, otherwise)


@primitive(lambda *_: types.boolean)
def any_above(builder: ir.IRBuilder, kinds: ArgumentTypes, x: ir.Value, bound: ir.Value) -> ir.Value:
    mask = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered(">", x, bound), mask), mask(0))


@primitive(lambda *_: floats)
def fma(builder: ir.IRBuilder, kinds: ArgumentTypes, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return multiply_add(builder, a, b, c)


@primitive(lambda *_: floats)
def fma_pairs(builder: ir.IRBuilder, kinds: ArgumentTypes, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return multiply_add_pairs(builder, a, b, c)


def _extreme(comparison: str) -> Callable[..., Any]:
    def emit(builder: ir.IRBuilder, kinds: ArgumentTypes, a: ir.Value, b: ir.Value) -> ir.Value:
        compare = builder.fcmp_ordered if a.type.element == F32 else builder.icmp_unsigned
        return builder.select(compare(comparison, a, b), a, b)

    return emit


def _add(builder: ir.IRBuilder, kinds: ArgumentTypes, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b) if a.type.element == F32 else builder.add(a, b)


def _across_lanes(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    """Makes a primitive that reduces a vector to a number, by combining its halves again and again."""

    def emit(builder: ir.IRBuilder, kinds: ArgumentTypes, x: ir.Value) -> ir.Value:
        while x.type.count > 1:
            half = x.type.count // 2
            halves = [shuffle(builder, x, x, list(range(start, start + half))) for start in (0, half)]
            x = combine(builder, kinds, *halves)
        return builder.extract_element(x, I32(0))

    return primitive(_SCALAR.__getitem__)(emit)


maximum = primitive(lambda a, b: a)(_extreme(">"))
minimum = primitive(lambda a, b: a)(_extreme("<"))
lane_max = _across_lanes(_extreme(">"))
lane_min = _across_lanes(_extreme("<"))
lane_sum = _across_lanes(_add)

# In each of these, the first lambda gives the type of the result, and the second emits the code.
as_longs = primitive(lambda x: longs)(lambda builder, kinds, x: builder.bitcast(x, LONGS))
lane_numbers = primitive(lambda: words)(lambda builder, kinds: WORDS(list(range(LANES))))
value_bytes = primitive(lambda p: types.int64)(lambda builder, kinds, p: I64(kinds[0].dtype.bitwidth // 8))
address = primitive(lambda p: types.int64)(lambda builder, kinds, p: builder.ptrtoint(p, I64))
prefetch = primitive(lambda _: types.void)(lambda builder, kinds, address: emit_prefetch(builder, address))
as_double = primitive(lambda word: types.float64)(lambda builder, kinds, word: builder.bitcast(word, ir.DoubleType()))


@primitive(lambda pointer: Pointer("int32"))
def word_pointer(builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, I32.as_pointer())


@primitive(lambda pointer, like: like)
def pointer_like(builder: ir.IRBuilder, kinds: ArgumentTypes, pointer: ir.Value, like: ir.Value) -> ir.Value:
    """Returns `pointer` as one to the kind of values that `like` points to."""
    return builder.bitcast(pointer, like.type)


@intrinsic
def splat(typing: object, value: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """Returns a vector with `value`, as float32, in every lane."""
    return floats(types.float32), lambda context, builder, signature, values: broadcast(builder, values[0])


@primitive(lambda x: floats)
def exp(builder: ir.IRBuilder, kinds: ArgumentTypes, x: ir.Value) -> ir.Value:
    """Returns e**x for x <= 80, within 2 units in the last place. It is 0 below -80, which keeps denormals away."""
    rounder = FLOATS(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = multiply_add(builder, x, FLOATS(1.4426950408889634), rounder)
    power = builder.fsub(shifted, rounder)
    rest = multiply_add(builder, power, FLOATS(-0.693359375), x)  # ln 2 in two parts, the first product exact
    rest = multiply_add(builder, power, FLOATS(2.1219444005469057e-4), rest)
    series = FLOATS(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(builder, series, rest, FLOATS(1 / factorial))
    scale = builder.shl(builder.add(builder.bitcast(shifted, WORDS), WORDS(127)), WORDS(23))
    result = builder.fmul(series, builder.bitcast(scale, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, FLOATS(-80.0)), FLOATS(0.0), result)


def _define_operator(symbol: Callable[..., object], on_floats: str | None, on_integers: str | None) -> None:
    """Defines an operator for a vector on the left, and a vector of the same type or a number on the right."""

    @infer_global(symbol)
    class Template(AbstractTemplate):
        def generic(self, kinds: ArgumentTypes, keywords: object) -> Signature | None:
            left, right = kinds
            if isinstance(left, VectorType):
                return left(left, left if isinstance(right, VectorType) else _SCALAR[left])
            if isinstance(left, Pointer) and symbol is operator.add:
                return left(left, types.int64)
            return None

    @lower_builtin(symbol, VectorType, types.Any)
    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        left, right = values
        if right.type != left.type:
            right = broadcast(builder, right, left.type.count)
        instruction = on_floats if left.type == FLOATS else on_integers
        return getattr(builder, str(instruction))(left, right)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.xor, None, "xor")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "lshr")
lower_builtin(operator.add, Pointer, types.Integer)(lambda context, builder, _, args: builder.gep(args[0], args[1:]))
