"""The register tile behind every matrix product: linear layers, attention scores and attention values."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollout.kernels.cpu import simd
from rollout.kernels.cpu.simd import FLOATS, I32, I64, WORDS, ArgumentTypes, primitive
from rollout.kernels.cpu.target import LANES, PANEL, TILE_ROWS

_VECTORS = PANEL // LANES

_Sums = list[list[ir.Value]]  # for each row, the variables of its vectors


def _add_widened(
    builder: ir.IRBuilder, factors: list[ir.Value], format: str, bits: list[ir.Value], count: int, sums: _Sums
) -> None:
    """Adds a line of `b` to the sums, in float32. Each of `factors` points to `count` floats of a row of `a`."""
    for half in range(count):
        columns = [simd.widen(builder, format, vector, high_half=bool(half)) for vector in bits]
        for pointer, row_sums in zip(factors, sums, strict=True):
            factor = simd.broadcast(builder, builder.load(builder.gep(pointer, [I64(half)])))
            for total, column in zip(row_sums, columns, strict=True):
                builder.store(simd.multiply_add(builder, factor, column, builder.load(total)), total)


def _add_pairs(builder: ir.IRBuilder, factors: list[ir.Value], bits: list[ir.Value], count: int, sums: _Sums) -> None:
    """Does what `_add_widened` does for bfloat16 on both sides, with both halves of a word at once."""
    if count == 1:  # the other half may hold any bits
        bits = [builder.and_(vector, WORDS(0xFFFF)) for vector in bits]
    for pointer, row_sums in zip(factors, sums, strict=True):
        if count == 1:
            pair = builder.zext(builder.load(pointer), I32)
        else:
            pair = builder.load(builder.bitcast(pointer, I32.as_pointer()), align=2)
        factor = simd.broadcast(builder, pair)
        for total, column in zip(row_sums, bits, strict=True):
            builder.store(simd.multiply_add_pairs(builder, factor, column, builder.load(total)), total)


def _emit(
    builder: ir.IRBuilder,
    a_format: str,
    b_format: str,
    a_rows: list[ir.Value],
    b: ir.Value,
    b_stride: ir.Value,
    depth: ir.Value,
    c: ir.Value,
    c_stride: ir.Value,
    accumulate: ir.Value,
    ahead: ir.Value,
    ahead_step: ir.Value,
) -> None:
    """Emits the code of `tile` for a fixed number of rows, with every sum in a register."""
    rows = len(a_rows)

    def vector_at(base: ir.Value, offset: ir.Value, index: int, kind: ir.Type) -> ir.Value:
        return builder.bitcast(builder.gep(base, [builder.add(offset, I64(index * LANES))]), kind.as_pointer())

    pointers = [[vector_at(c, builder.mul(c_stride, I64(r)), v, FLOATS) for v in range(_VECTORS)] for r in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in row] for row in pointers]
    outputs = [(pointers[r][v], sums[r][v]) for r in range(rows) for v in range(_VECTORS)]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for pointer, total in outputs:
            builder.store(builder.load(pointer, align=4), total)

    per_word = 1 if b_format == "float32" else 2
    b_words = builder.bitcast(b, I32.as_pointer())

    def add_line(line: ir.Value, halves: int) -> None:
        bits = [
            builder.load(vector_at(b_words, builder.mul(line, b_stride), v, WORDS), align=4) for v in range(_VECTORS)
        ]
        first = builder.mul(line, I64(per_word))
        factors = [builder.gep(a_row, [first]) for a_row in a_rows]
        if a_format == "bfloat16":
            assert b_format == "bfloat16"
            _add_pairs(builder, factors, bits, halves, sums)
        else:
            _add_widened(builder, factors, b_format, bits, halves, sums)

    lines = builder.udiv(depth, I64(per_word))
    with cgutils.for_range(builder, lines) as loop:
        wanted = builder.add(ahead, builder.mul(loop.index, ahead_step))
        for offset in range(0, 4 * PANEL, 64):
            simd.emit_prefetch(builder, builder.add(wanted, I64(offset)))
        add_line(loop.index, per_word)
    if per_word == 2:
        with builder.if_then(builder.trunc(depth, ir.IntType(1)), likely=False):
            add_line(lines, 1)
    for pointer, total in outputs:
        builder.store(builder.load(total), pointer, align=4)


def _emit_for_each_height(
    builder: ir.IRBuilder, kinds: ArgumentTypes, rows: ir.Value, row_at: Callable[[int], ir.Value], *operands: ir.Value
) -> None:
    """Emits a branch for each number of rows. `row_at` emits the address of one row of `a`, where `kinds` starts."""
    end = builder.append_basic_block()
    switch = builder.switch(rows, end)
    for count in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(count), block)
        builder.position_at_end(block)
        _emit(builder, kinds[0].format, kinds[2].format, [row_at(row) for row in range(count)], *operands)
        builder.branch(end)
    builder.position_at_end(end)


@primitive(lambda *_: types.void)
def tile(
    builder: ir.IRBuilder, kinds: ArgumentTypes, rows: ir.Value, a: ir.Value, a_stride: ir.Value, *operands: ir.Value
) -> None:
    """Computes c[:rows, :PANEL] (+)= a[:rows, :depth] @ b[:depth, :PANEL], for at most TILE_ROWS rows.

    Kernels call it as tile(rows, a, a_stride, b, b_stride, depth, c, c_stride, accumulate, ahead, ahead_step).

    Each output is summed in order of depth, so its bits do not depend on `rows`. The sums are float32. `a` is
    float32, or bfloat16 if `b` is too.

    `b` is lines of 32-bit words, `b_stride` words apart. A word holds one float32 or two successive 16-bit values of a
    column. Line i prefetches the address ahead + i * ahead_step.
    """

    def row_at(row: int) -> ir.Value:
        return builder.gep(a, [builder.mul(a_stride, I64(row))])

    _emit_for_each_height(builder, kinds[1:], rows, row_at, *operands)


@primitive(lambda *_: types.void)
def gathered_tile(builder: ir.IRBuilder, kinds: ArgumentTypes, *arguments: ir.Value) -> None:
    """Does what `tile` does, for the rows of `a` that the int32 `source_rows` [rows] name.

    Kernels call it as gathered_tile(rows, source_rows, a, a_stride, ...). It is a function of its own, so that its
    caller's values take none of its registers.
    """
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = ir.Function(builder.module, kind, builder.module.get_unique_name("gathered_tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    body = ir.IRBuilder(function.append_basic_block())
    rows, source_rows, a, a_stride, *operands = function.args

    def row_at(row: int) -> ir.Value:
        source_row = body.sext(body.load(body.gep(source_rows, [I64(row)])), I64)
        return body.gep(a, [body.mul(a_stride, source_row)])

    _emit_for_each_height(body, kinds[2:], rows, row_at, *operands)
    body.ret_void()
    builder.call(function, arguments)
