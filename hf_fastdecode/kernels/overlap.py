"""Programmatic dependent launch: a kernel starts while the one before it still runs. It needs compute capability 9.0.

The kernels of a decode step are so short that memory would stand idle for much of the time between them. One that
`overlaps` is placed on the chip once its predecessor has called `admit_next`, and fetches its weights into the L2 cache
meanwhile. A program must call `await_previous` before it writes anything, and before it reads anything that the step
has computed. At least one program must call it, so that the kernel does not end before its predecessor.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def admit_next(overlaps: tl.constexpr) -> None:
    if overlaps:
        gdc_launch_dependents()


@triton.jit
def await_previous(overlaps: tl.constexpr) -> None:
    if overlaps:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, counts: tl.tensor, overlaps: tl.constexpr) -> None:
    """Asks for `counts` elements at each of `starts`, in whole multiples of 16 bytes. It is for programs of 4 warps."""
    if overlaps:
        # Every thread runs the instruction, so those that only hold a repeat of an address get a size of 0.
        repeat = tl.arange(0, max(128 // starts.shape[0], 1))[:, None]
        sizes = tl.where(repeat == 0, counts[None, :] * (starts.dtype.element_ty.primitive_bitwidth // 8), 0)
        addresses = tl.broadcast_to(starts.to(tl.int64)[None, :], sizes.shape)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [tl.ravel(addresses) & -16, tl.ravel(sizes).to(tl.int32) & -16],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
