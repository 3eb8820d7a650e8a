"""Turns a tile of quantised weights into floats, in registers. `ops/linear.py` describes the formats.

Triton unpacks a tile directly in the layout of the tensor cores only if all that goes into it is a constant or has been
loaded. With a `tl.arange` or a scalar among its operands, the unpacked tile takes a detour through shared memory. That
is why the shifts pass through a load, and the codebook is part of the code.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import HAS_PTX, Pointer, Scalar

PLAIN, UNSIGNED, INDEX, SIGNED, FP8 = map(tl.constexpr, ("PLAIN", "UNSIGNED", "INDEX", "SIGNED", "FP8"))
NESTED_BLOCK = tl.constexpr(256)


class Scales(NamedTuple):
    """Where one layer's are. A pointer that the format has no use for repeats the first."""

    plain: Pointer  # or their bytes
    zeros: Pointer
    groups: Pointer
    nested_codebook: Pointer
    nested_scales: Pointer
    offset: Pointer


class Storage(NamedTuple):
    """Compile-time constants."""

    codes: Scalar
    packed: Scalar  # codes in an element
    order: Scalar  # of those, with a hexadecimal digit for each
    across: Scalar
    transposed: Scalar
    height: Scalar
    width: Scalar
    codebook: Scalar  # the bits of its float32 entries, in text, since a tuple is no constant
    flat: Scalar  # whether the blocks are counted through the whole weight
    has_zeros: Scalar
    reordered: Scalar
    nested: Scalar
    is_e2m1: Scalar  # whether the codebook is that of 4-bit floats, as in MXFP4
    paired: Scalar  # whether the card computes on two bfloat16 at once, and this is not the interpreter


@triton.jit
def either(second: tl.tensor, first_scales: Scales, second_scales: Scales) -> Scales:
    """With a pointer for each output, as a column. Both layers must have their inputs in order."""
    second = second[:, None]
    return Scales(
        tl.where(second, second_scales.plain, first_scales.plain),
        tl.where(second, second_scales.zeros, first_scales.zeros),
        first_scales.groups,
        tl.where(second, second_scales.nested_codebook, first_scales.nested_codebook),
        tl.where(second, second_scales.nested_scales, first_scales.nested_scales),
        tl.where(second, second_scales.offset, first_scales.offset),
    )


@triton.jit
def shifts_of(index: tl.tensor, storage: Storage) -> tl.tensor:
    """The first bit of each of these codes in its int32."""
    order = tl.full([], storage.order, tl.int32)
    return ((order >> index % storage.packed * 4) & 15) * (32 // storage.packed)


@triton.jit
def scales_at(
    scales: Scales,
    output: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    size: tl.tensor,
    depth: tl.constexpr,
    storage: Storage,
) -> tl.tensor:
    """For a column of outputs. `column` counts their blocks, or for flat scales `start` counts their inputs."""
    if storage.flat and depth % storage.width:
        block = (output.to(tl.uint32) * depth + start) // storage.width
    elif storage.transposed:
        block = column * size + output
    else:
        block = output // storage.height * ((depth + storage.width - 1) // storage.width) + column
    values = tl.load(scales.plain + block, mask=exists, other=0)
    if storage.nested:
        outer = tl.load(scales.nested_scales + block // NESTED_BLOCK, mask=exists, other=0.0)
        values = tl.load(scales.nested_codebook + values) * outer + tl.load(scales.offset + 0 * output)
    elif values.dtype == tl.uint8:  # 2 ** -127 is the one that has no exponent of its own
        values = tl.maximum(values.to(tl.int32) << 7, 1 << 6).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def zeros_at(
    scales: Scales,
    shifts: tl.tensor,
    output: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    size: tl.tensor,
    depth: tl.constexpr,
    storage: Storage,
) -> tl.tensor:
    """The zero points of these outputs, in their `column` of blocks. `shifts` locate each one in its int32."""
    bits: tl.constexpr = 32 // storage.packed
    if not storage.has_zeros:
        zeros = tl.full([1, 1], 2 ** (bits - 1), tl.int32)
    else:
        word = output // storage.packed
        if storage.transposed:
            word += column * (size // storage.packed)
        else:
            word = word * ((depth + storage.width - 1) // storage.width) + column
        zeros = (tl.load(scales.zeros + word, mask=exists, other=0) >> shifts) & (2**bits - 1)
    return zeros


@triton.constexpr_function
def _entry(codebook: str, index: int) -> int:
    return int(codebook.split()[index])


@triton.constexpr_function
def _look_up_code(codebook: str, count: int) -> str:
    """Each thread of a warp holds one entry, so a look-up is one shuffle.

    A shuffle reads only five bits of its lane, and lanes 16 to 31 repeat the others, so no index needs a mask.
    """
    text = "{ .reg .b32 lane, held; .reg .pred p; mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.b32 held, 0; "
    for index, bits in enumerate(codebook.split()):
        text += f"setp.eq.u32 p, lane, {index}; selp.b32 held, {bits}, held, p; "
    return text + "".join(f"shfl.sync.idx.b32 ${at}, held, ${count + at}, 31, -1; " for at in range(count)) + "}"


@triton.constexpr_function
def _operands(count: int) -> str:
    return ",".join(["=&r"] * count + ["r"] * count)


@triton.jit
def look_up(codes: tl.tensor, storage: Storage, each: tl.constexpr) -> tl.tensor:
    """The entries for the lowest four bits. A thread takes `each` at a time."""
    if HAS_PTX:
        code: tl.constexpr = _look_up_code(storage.codebook, each)
        values = tl.inline_asm_elementwise(code, _operands(each), [codes], tl.int32, True, each)
    else:
        values = tl.zeros_like(codes)
        for index in tl.static_range(16):
            values = tl.where(codes & 15 == index, _entry(storage.codebook, index), values)
    return values.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _pair_code(bits: int, is_bfloat16: bool, gathering: str) -> str:
    """Two codes become the last bits of two large floats, less their zero points in $3."""
    kind, large, minus_one = ("bf16", 0x4300, 0xBF80) if is_bfloat16 else ("f16", 0x6400, 0xBC00)
    return (
        f"{{ .reg .b32 pair, zeros, by; {gathering} or.b32 zeros, $3, {large * 0x10001}; "
        f"lop3.b32 pair, pair, {(2**bits - 1) * 0x10001}, {large * 0x10001}, 0xea; "
        f"mov.b32 by, {minus_one * 0x10001}; fma.rn.{kind}x2 $0, zeros, by, pair; }}"
    )


@triton.constexpr_function
def fits_halves(paired: bool, codes: str, packed: int, dtype: tl.dtype) -> bool:
    """Whether two codes can be converted at once, in 16-bit floats."""
    return bool(paired and codes == UNSIGNED and (dtype == tl.float16 or (dtype == tl.bfloat16 and packed == 8)))


@triton.constexpr_function
def _byte_code(is_e2m1: bool, is_bfloat16: bool) -> str:
    """PTX for a byte's two codes. An E2M1 float's bits are moved into a bfloat16, which is multiplied by 2 ** 126."""
    picking = "or.b32 by, $2, 0x4440; prmt.b32 pair, $1, 0, by;"
    if not is_e2m1:
        return _pair_code(4, is_bfloat16, f"{picking} mul.lo.u32 pair, pair, 0x1001;")
    return (
        f"{{ .reg .b32 pair, signs, by; {picking} mul.lo.u32 signs, pair, 0x1001000; mul.lo.u32 pair, pair, 0x40040; "
        "and.b32 pair, pair, 0x01C001C0; lop3.b32 pair, signs, 0x80008000, pair, 0xea; "
        "mov.b32 by, 0x7E807E80; mov.b32 signs, 0x80008000; fma.rn.bf16x2 $0, pair, by, signs; }"
    )


@triton.constexpr_function
def fits_bytes(paired: bool, codes: str, is_e2m1: bool, dtype: tl.dtype) -> bool:
    """Whether the two 4-bit codes of a byte can be converted at once."""
    return bool(paired and dtype == tl.bfloat16) if is_e2m1 else fits_halves(paired, codes, 8, dtype)


@triton.jit
def values_of_bytes(
    words: tl.tensor, places: tl.tensor, zeros: tl.tensor, storage: Storage, dtype: tl.constexpr
) -> tl.tensor:
    """Of the two codes in one byte of each word, in a new dimension. It needs `fits_bytes`."""
    code: tl.constexpr = _byte_code(storage.is_e2m1, dtype == tl.bfloat16)
    zeros = 0 * places if storage.is_e2m1 else zeros * 0x10001
    pairs = tl.inline_asm_elementwise(code, "=r,r,r,r", [words, places, zeros], tl.int32, True, 1)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def values_of(codes: tl.tensor, zeros: tl.tensor, storage: Storage, dtype: tl.constexpr) -> tl.tensor:
    """Of packed codes, each in the lowest bits of its own int32. They are exact, in this dtype or in float32."""
    bits: tl.constexpr = 32 // storage.packed
    if storage.codes == INDEX:
        values = look_up(codes, storage, 8)
    elif fits_halves(storage.paired, storage.codes, storage.packed, dtype):
        code: tl.constexpr = _pair_code(bits, dtype == tl.bfloat16, "prmt.b32 pair, $1, $2, 0x5410;")
        values = tl.inline_asm_elementwise(code, "=r,r,r,r", [codes, zeros.to(tl.int16)], tl.int16, True, 2)
        values = values.to(dtype, bitcast=True)
    else:  # as the last bits of 2 ** 23
        values = ((codes & (2**bits - 1)) | 0x4B000000).to(tl.float32, bitcast=True) - (zeros.to(tl.float32) + 2.0**23)
    return values


@triton.jit
def scaled(values: tl.tensor, sizes: tl.tensor, storage: Storage, dtype: tl.constexpr) -> tl.tensor:
    """`values * sizes`, rounded once to `dtype`."""
    if not storage.paired or values.dtype != sizes.dtype or values.dtype != dtype or dtype == tl.float32:
        weights = (values.to(tl.float32) * sizes.to(tl.float32)).to(dtype)
    else:
        code: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, n;" if dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, n;"
        whole: tl.constexpr = "{ .reg .b32 n; mov.b32 n, 0x80008000; " + code + " }"
        weights = tl.inline_asm_elementwise(whole, "=r,r,r", [values, sizes], values.dtype, True, 2)
    return weights


@triton.jit
def unpacked(words: tl.tensor, storage: Storage, first: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """Every `step`th code of each word as a float32, in new dimensions of two. Each thread keeps its own words.

    Integers are only masked, which makes them denormal floats. `lifted` makes up for that.
    """
    bits: tl.constexpr = 32 // storage.packed
    if step < storage.packed:
        values = tl.join(unpacked(words, storage, first, 2 * step), unpacked(words, storage, first + step, 2 * step))
    else:
        shift: tl.constexpr = storage.order // 16**first % 16 * bits
        moved: tl.constexpr = shift if storage.across or storage.codes == INDEX else shift // 16 * 16
        if storage.codes == INDEX:
            values = look_up(words >> moved, storage, 4)
        else:
            values = ((words >> moved) & ((2**bits - 1) * 2 ** (shift - moved))).to(tl.float32, bitcast=True)
    return values


LIFT = tl.constexpr(2.0**85)  # what the products of `unpacked` integers and `lifted` inputs are too small by


@triton.jit
def lifted(inputs: tl.tensor, storage: Storage) -> tl.tensor:
    """For a row of float32."""
    shift = shifts_of(tl.arange(0, inputs.shape[1])[None, :], storage) & (0 if storage.across else 15)
    return inputs * ((127 + 64 - shift) << 23).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _fp8_code(count: int, is_bfloat16: bool) -> str:
    """Each byte is widened with its sign, and moved to where the exponent of a 16-bit float ends."""
    text = f"{{ .reg .b32 bytes, by, none; {'cvt.u32.u16 bytes, $1' if count == 2 else 'mov.b32 bytes, $2'}; "
    shift, mask = (4, "0x87F087F0") if is_bfloat16 else (7, "0xBF80BF80")
    for at in range(count // 2):
        text += f"prmt.b32 ${at}, bytes, 0, {0x9180 + 0x2222 * at}; shl.b32 ${at}, ${at}, {shift}; "
        text += f"and.b32 ${at}, ${at}, {mask}; "
        if is_bfloat16:  # times 2 ** 112
            text += f"mov.b32 by, 0x77807780; mov.b32 none, 0x80008000; fma.rn.bf16x2 ${at}, ${at}, by, none; "
    return text + "}"


@triton.jit
def unscaled(weights: tl.tensor, storage: Storage, dtype: tl.constexpr) -> tl.tensor:
    """The 8-bit formats become floats by moving their bits, which is quick, and works on a GPU that has no FP8.

    FP8 comes out 256 times too small, for the bias of a float16's exponent.
    """
    if storage.codes == SIGNED:  # into the last bits of 1.5 * 2^23
        weights = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    elif weights.dtype == tl.int8:
        if not HAS_PTX:
            weights = ((weights.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
        elif dtype == tl.float32:
            weights = tl.inline_asm_elementwise(_fp8_code(4, False), "=r,=r,r", [weights], tl.float16, True, 4)
        elif dtype == tl.float16 or not storage.paired:  # Tensor cores want two neighbours in a thread.
            weights = tl.inline_asm_elementwise(_fp8_code(2, False), "=r,h", [weights], tl.float16, True, 2)
            weights = weights if dtype == tl.float16 else weights.to(tl.float32)
        else:
            weights = tl.inline_asm_elementwise(_fp8_code(2, True), "=r,h", [weights], tl.bfloat16, True, 2)
    return weights.to(dtype)
