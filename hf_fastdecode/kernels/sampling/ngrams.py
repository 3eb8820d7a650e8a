"""Rebuilds each row's bit plane of the tokens that would repeat an n-gram. One program per row."""

import triton
import triton.language as tl

from .scores import CELL, length_of

BLOCK = tl.constexpr(1024)


@triton.jit
def ban_repeats(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    vocab: tl.tensor,
    quads: tl.tensor,
    banned: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ids += row * row_stride
    banned += row * quads * 4
    start = 0
    while start < quads * 4:
        cells = start + tl.arange(0, BLOCK)
        tl.store(banned + cells, 0, mask=cells < quads * 4)
        start += BLOCK
    tl.debug_barrier()

    windows = length_of(length, row) - size + 1  # also where the row's last `size - 1` ids begin
    start = 0
    while start < windows:
        window = (start + tl.arange(0, BLOCK)).to(tl.int64)
        same = window < windows
        offset = 0
        while offset < size - 1:
            wanted = tl.load(ids + (windows + offset).to(tl.int64) * column_stride)
            same &= tl.load(ids + (window + offset) * column_stride, mask=same, other=0) == wanted
            offset += 1
        tokens = tl.load(ids + (window + size - 1) * column_stride, mask=same, other=-1)
        same = (tokens >= 0) & (tokens < vocab)
        tokens = tl.where(same, tokens, 0).to(tl.int32)
        tl.atomic_or(banned + tokens // CELL, 1 << (tokens % CELL), mask=same, sem="relaxed")
        start += BLOCK
