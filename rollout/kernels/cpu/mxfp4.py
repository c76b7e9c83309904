"""Dequantises MXFP4, the 4-bit format of the OCP Microscaling specification, into bfloat16, which holds it exactly.

A code has a sign, two bits of exponent and one of mantissa. The values of a block share a scale, a power of two.
"""

from __future__ import annotations

import math

import torch
from llvmlite import ir
from torch import Tensor

from rollout.kernels.cpu.compiler import compiled
from rollout.kernels.cpu.graph import invoke
from rollout.kernels.cpu.simd import (
    FLOATS,
    WORDS,
    ArgumentTypes,
    Floats,
    Ints,
    Stored,
    load,
    load_bits,
    primitive,
    store_bits,
)
from rollout.kernels.cpu.target import LANES

BLOCK_VALUES = 32
_WORD_VALUES = 8  # in a 32-bit word, the first in its lowest bits
_SCALES = torch.tensor([*(2.0 ** (exponent - 127) for exponent in range(255)), math.nan])


@primitive(lambda codes, scales: codes)
def _bfloat16_bits(builder: ir.IRBuilder, kinds: ArgumentTypes, codes: ir.Value, scales: ir.Value) -> ir.Value:
    """Returns the values of the codes in the lowest four bits of each word, times `scales`."""
    magnitudes = builder.and_(codes, WORDS(7))
    normal = builder.shl(builder.add(magnitudes, WORDS(2 * 126)), WORDS(22))  # code 2 is 1.0
    subnormal = builder.mul(magnitudes, WORDS(126 << 23))  # code 1 is 0.5
    unsigned = builder.select(builder.icmp_signed(">", magnitudes, WORDS(1)), normal, subnormal)
    signs = builder.shl(builder.and_(codes, WORDS(8)), WORDS(28))
    values = builder.fmul(builder.bitcast(builder.or_(unsigned, signs), FLOATS), scales)
    return builder.lshr(builder.bitcast(values, WORDS), WORDS(16))


def _dequantize(codes: Ints, scales: Floats, num_rows: int, width: int, out: Stored) -> None:
    """Fills `out` [num_rows, width] from `codes` and `scales`, whose columns hold those of `out`."""
    for row in range(num_rows):
        row_codes = codes + row // _WORD_VALUES * width
        row_scales = scales + row // BLOCK_VALUES * width
        shift = row % _WORD_VALUES * 4
        for i in range(0, width, LANES):
            left = width - i
            bits = _bfloat16_bits(load_bits(row_codes + i, left) >> shift, load(row_scales + i, left))
            store_bits(out + (row * width + i), left, bits)


def dequantize_transposed(blocks: Tensor, scales: Tensor, out: Tensor) -> None:
    """Fills `out` [num_blocks * BLOCK_VALUES, width] from the bytes [width, num_blocks, 16] and [width, num_blocks]."""
    width, num_blocks = scales.shape
    assert out.shape == (num_blocks * BLOCK_VALUES, width) and out.dtype == torch.bfloat16 and out.is_contiguous()
    codes = blocks.view(torch.int32).flatten(1).T.contiguous()  # it is cheapest to transpose them while they are small
    invoke(compiled(_dequantize, torch.bfloat16), codes, _SCALES[scales.T.int()].contiguous(), len(out), width, out)
