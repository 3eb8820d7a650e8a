"""A checksum of a model's weights, which reads them once at the speed of the device's memory.

    sum of word[i] * key(i), modulo 2^64, for each piece of the weights

`key` is one-to-one and never 0. So a change of one word and a swap of two always show, and any other change does
unless it happens to cancel in 64 bits.
"""

import triton
import triton.language as tl

from ..language import pipelined

BLOCK = tl.constexpr(1024)  # times four words


@triton.jit
def _key(index: tl.tensor) -> tl.tensor:
    key = (index.to(tl.uint32) + 1) * 0x2C1B3C6D
    key = (key ^ (key >> 15)) * 0x297A2D39
    return (key ^ (key >> 15)).to(tl.uint64)


@triton.jit
def checksum(pieces: tl.tensor, out: tl.tensor) -> None:
    """One program for each of (piece, 2): an address and a size in bytes. One of 16 bytes or more is aligned to 16."""
    address, size = tl.load(pieces + 2 * tl.program_id(0)), tl.load(pieces + 2 * tl.program_id(0) + 1).to(tl.int32)
    words, quads = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16), size // 16
    sums = tl.zeros([BLOCK, 4], tl.uint64)
    for first in pipelined(0 * quads, quads, 0 * quads + BLOCK, num_stages=1):
        quad = first + tl.arange(0, BLOCK)[:, None]
        index = 4 * quad + tl.arange(0, 4)[None, :]
        sums += tl.load(words + index, mask=quad < quads, other=0).to(tl.uint64) * _key(index)
    rest = 16 * quads + tl.arange(0, 16)
    tail = tl.load(address.to(tl.pointer_type(tl.uint8)) + rest, mask=rest < size, other=0).to(tl.uint64) * _key(rest)
    tl.store(out + tl.program_id(0), (tl.sum(tl.sum(sums, 1), 0) + tl.sum(tail, 0)).to(tl.int64))
