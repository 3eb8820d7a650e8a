"""Exponential noise for single tokens, so that a draw pays only for those that the filters leave.

`torch.multinomial(p, 1)` is `argmax(p / q)` with `q = empty_like(p).exponential_()`. On CUDA each `q[i]` is a pure
function of the generator's seed and offset, which `noise_at` recomputes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .launch import INTERPRETED, Pointer, Scalar
from .scores import CELL

FAST_LOG = tl.constexpr(not INTERPRETED)
SMALLEST = tl.constexpr(2.0**-24)


class Noise(NamedTuple):
    """One of three sources: `given` values, a stream per row if there are `seeds`, or else PyTorch's own stream."""

    given: Pointer  # (row, id)
    seeds: Pointer  # (row, 2) int64: the seed, and which of its streams
    steps: Pointer  # per row, added to `counter`
    seed: Scalar
    counter: Scalar  # the step, or a quarter of the generator's offset
    threads: Scalar  # of PyTorch's kernel


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def noise_at(
    noise: Noise, row: tl.tensor, vocab: tl.tensor, cells: tl.tensor, lanes: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    ids = cells * CELL + lanes
    if noise.given is not None:
        q = tl.load(noise.given + row.to(tl.int64) * vocab + ids, mask=wanted, other=1.0)
    elif noise.seeds is not None:
        step = noise.counter.to(tl.int32)
        if noise.steps is not None:
            step += tl.load(noise.steps + row).to(tl.int32)
        stream = tl.load(noise.seeds + 2 * row + 1).to(tl.int32)
        zero = tl.zeros_like(ids)
        word, _1, _2, _3 = tl.philox(tl.load(noise.seeds + 2 * row), ids, zero + step, zero + stream, zero)
        q = tl.maximum(-tl.log(_uniform(word)), SMALLEST)
    else:
        # Element i is output `turn % 4` of call `turn // 4` in thread `i % threads`, where `turn = i // threads`.
        start = row * vocab.to(tl.int32) + tl.maximum(cells, 0) * CELL
        thread = start % noise.threads + lanes
        turn = start // noise.threads + (thread >= noise.threads).to(tl.int32)
        thread = tl.where(thread >= noise.threads, thread - noise.threads, thread)
        call = noise.counter.to(tl.int64) + (turn >> 2)
        w0, w1, w2, w3 = tl.philox(noise.seed, call.to(tl.int32), (call >> 32).to(tl.int32), thread, thread * 0)
        odd = (turn & 1) != 0
        u = _uniform(tl.where((turn & 2) != 0, tl.where(odd, w3, w2), tl.where(odd, w1, w0)))
        if FAST_LOG:
            log = libdevice.fast_logf(u)
        else:
            log = tl.log(u)
        q = tl.where(u >= 1.0 - SMALLEST, SMALLEST, -log)
    return q


@triton.jit
def write_noise(noise: Noise, out: tl.tensor, vocab: tl.tensor) -> None:
    """Writes what a draw would use, to compare it with PyTorch's. The grid is (row, 1,024 ids)."""
    row = tl.program_id(0)
    cells = (tl.program_id(1) * 32 + tl.arange(0, 32))[:, None]
    lanes = tl.arange(0, CELL)[None, :]
    ids = cells * CELL + lanes
    tl.store(out + row.to(tl.int64) * vocab + ids, noise_at(noise, row, vocab, cells, lanes, ids < vocab), ids < vocab)
