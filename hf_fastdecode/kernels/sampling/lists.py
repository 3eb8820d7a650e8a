"""Writes and sorts short lists in a program's own scratch memory."""

import triton
import triton.language as tl

from ..language import INTERPRETED

ASSEMBLY = tl.constexpr(not INTERPRETED)
STORE_4 = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; }")
STORE_8 = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b64 [$1], $2; }")


@triton.jit
def scatter(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores 4 or 8 bytes from the thread that holds them. `tl.store` would first trade them through shared memory."""
    if ASSEMBLY:
        operands = (pointers.to(tl.int64), values, mask.to(tl.int32))
        if values.dtype == tl.int64:
            tl.inline_asm_elementwise(STORE_8, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)
        else:
            tl.inline_asm_elementwise(STORE_4, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, values, mask=mask)


@triton.jit
def sort(packed: tl.tensor, count: tl.tensor, out: tl.tensor) -> None:
    """Sorts distinct packed keys into `out`, largest first, by counting for each how many beat it."""
    start = 0
    while start < count:
        at = start + tl.arange(0, 128)[:, None]
        mine = tl.load(packed + at, mask=at < count, other=0)
        beaten = tl.zeros((128, 4), tl.int32)  # four threads share the rivals of a key
        rivals = 0
        while rivals < count:
            for turn in range(8):
                rival_at = rivals + 4 * turn + tl.arange(0, 4)[None, :]
                beaten += (tl.load(packed + rival_at, mask=rival_at < count, other=-(2**63)) > mine).to(tl.int32)
            rivals += 32
        scatter(out + tl.sum(beaten, 1, keep_dims=True), mine, at < count)
        start += 128
    tl.debug_barrier()
