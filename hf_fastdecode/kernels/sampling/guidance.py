"""Classifier-free guidance, which moves a row's scores away from those of its unconditional row.

    u + scale * (c - u), where c and u are the two rows' logits, or their log-softmax

`summarise_blocks` gives each block's maximum and sum of exponentials, and `guide` adds those up for its row.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)
MOST_BLOCKS = tl.constexpr(128)  # that are added up at once


@triton.jit
def summarise_blocks(logits: tl.tensor, stride: tl.int64, vocab: tl.int32, summaries: tl.tensor) -> None:
    """One program for each (row, block). `summaries` is (row, block, 2)."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + ids, mask=ids < vocab, other=float("-inf")).to(tl.float32)
    top = tl.maximum(tl.max(values, 0), -3e38)
    own = summaries + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(own, top)
    tl.store(own + 1, tl.sum(tl.exp(values - top), 0))


@triton.jit
def _log_softmax(values: tl.tensor, summaries: tl.tensor, row: tl.tensor) -> tl.tensor:
    blocks = tl.num_programs(1)
    top, total, first = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32), 0 * blocks
    while first < blocks:
        index = first + tl.arange(0, MOST_BLOCKS)
        tops = tl.load(summaries + 2 * (row * blocks + index), mask=index < blocks, other=-3e38)
        sums = tl.load(summaries + 2 * (row * blocks + index) + 1, mask=index < blocks, other=0.0)
        higher = tl.maximum(top, tl.max(tops, 0))
        total, top = total * tl.exp(top - higher) + tl.sum(sums * tl.exp(tops - higher), 0), higher
        first += MOST_BLOCKS
    return values - top - tl.log(total)


@triton.jit
def guide(
    logits: tl.tensor,
    stride: tl.int64,
    vocab: tl.int32,
    summaries: tl.tensor | None,
    out: tl.tensor,
    scale: tl.float32,
    ROUNDS: tl.constexpr,
) -> None:
    """One program for each (row, block) of `out`. The unconditional rows follow all the others in `logits`.

    If it `ROUNDS`, their log-softmax is rounded to the logits' dtype, as stock's is.
    """
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    other = row + tl.num_programs(0)
    given = tl.load(logits + row * stride + ids, mask=ids < vocab).to(tl.float32)
    plain = tl.load(logits + other * stride + ids, mask=ids < vocab).to(tl.float32)
    if summaries is not None:
        given, plain = _log_softmax(given, summaries, row), _log_softmax(plain, summaries, other)
        if ROUNDS:
            plain = plain.to(logits.dtype.element_ty).to(tl.float32)
    tl.store(out + row * vocab + ids, scale * (given - plain) + plain, mask=ids < vocab)
