"""Turns a tile of quantised weights into floats, in registers. `ops/linear.py` describes the formats."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import INTERPRETED, Pointer, Scalar

INT8, FP8, FOUR_BIT = map(tl.constexpr, ("INT8", "FP8", "FOUR_BIT"))
NESTED_BLOCK = tl.constexpr(256)
_HAS_PTX = tl.constexpr(not INTERPRETED)


class Scales(NamedTuple):
    """Where one layer's are. The last three are for double quantisation, and otherwise repeat the first."""

    plain: Pointer  # or their bytes
    nested_codebook: Pointer
    nested_scales: Pointer
    offset: Pointer


class Storage(NamedTuple):
    """Compile-time constants."""

    format: Scalar
    shared: Scalar  # whether all outputs have one scale
    block: Scalar  # 4-bit weights with one scale
    group: Scalar  # those that a thread scales together, which divides both a block and a row
    nested: Scalar


@triton.jit
def either(second: tl.tensor, first_scales: Scales, second_scales: Scales) -> Scales:
    """With a pointer for each output, as a column."""
    second = second[:, None]
    return Scales(
        tl.where(second, second_scales.plain, first_scales.plain),
        tl.where(second, second_scales.nested_codebook, first_scales.nested_codebook),
        tl.where(second, second_scales.nested_scales, first_scales.nested_scales),
        tl.where(second, second_scales.offset, first_scales.offset),
    )


@triton.jit
def hold(codebook: tl.tensor) -> tl.tensor:
    """Each thread of a warp takes one entry, so that a look-up is a shuffle. Triton takes the result for a scalar."""
    if _HAS_PTX:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)
        codebook = tl.load(codebook + (lane & 15))
    return codebook


# A shuffle reads only the low five bits of its lane, and lanes 16 to 31 repeat the others, so no index needs a mask.
_SHUFFLE = "shr.b32 index, $8, {bit}; shfl.sync.idx.b32 ${result}, $9, index, 31, -1; "
_LOOK_UP = tl.constexpr(
    "{ .reg .b32 index; "
    + "".join(_SHUFFLE.format(bit=8 * (each % 4) + 4 * (each < 4), result=each) for each in range(8))
    + "}"
)


@triton.jit
def look_up(pairs: tl.tensor, held: tl.tensor) -> tl.tensor:
    """From (outputs, n) bytes to their (outputs, 2n) entries of the codebook."""
    if _HAS_PTX:
        first, second = tl.inline_asm_elementwise(
            _LOOK_UP,
            "=&f,=&f,=&f,=&f,=&f,=&f,=&f,=&f,r,f,f,f,f",
            [pairs, held],
            dtype=(tl.float32, tl.float32),
            is_pure=True,
            pack=4,
        )
    else:
        first, second = tl.load(held + (pairs >> 4)), tl.load(held + (pairs & 15))
    return tl.reshape(tl.join(first, second), [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def scales_of_groups(scales: Scales, group: tl.tensor, exists: tl.tensor, storage: Storage) -> tl.tensor:
    """Groups are counted through the whole weight."""
    block = group.to(tl.uint32) // (storage.block // storage.group)
    values = tl.load(scales.plain + block, mask=exists, other=0)
    if storage.nested:
        outer = tl.load(scales.nested_scales + block // NESTED_BLOCK, mask=exists, other=0.0)
        values = tl.load(scales.nested_codebook + values) * outer + tl.load(scales.offset)
    return values


@triton.jit
def unscaled(weights: tl.tensor, storage: Storage) -> tl.tensor:
    """The 8-bit formats become floats by moving their bits, which is quick, and works on a GPU that has no FP8."""
    if storage.format == INT8:  # into the last bits of 1.5 * 2^23
        weights = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    if storage.format == FP8:  # into a float16, whose exponent's bias makes them 256 times too small
        weights = ((weights.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
    return weights


@triton.jit
def scales_of_outputs(scales: Scales, output: tl.tensor, exists: tl.tensor, storage: Storage) -> tl.tensor:
    """For the results of `unscaled` weights, as a row."""
    cells = scales.plain + (0 * output if storage.shared else output)[:, None]
    values = tl.trans(tl.load(cells, mask=exists[:, None], other=0.0).to(tl.float32))
    return values * 256.0 if storage.format == FP8 else values
