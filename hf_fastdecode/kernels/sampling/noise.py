"""Exponential noise for single tokens, so that a draw pays only for those that the filters leave.

`torch.multinomial(p, 1)` is `argmax(p / q)` with `q = empty_like(p).exponential_()`. On CUDA each `q[i]` is a pure
function of the generator's seed and offset, which `noise_at` recomputes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..language import INTERPRETED, Pointer, Scalar
from .arguments import CELL

FAST_MATH = tl.constexpr(not INTERPRETED)
CLAMPED = tl.constexpr(2.0**-24)  # PyTorch's `-log(u)` where u is 1 or next to it
SERIES_BELOW = tl.constexpr(2**24 - 1)  # the words whose u is under 2**-8
ALL_BITS = tl.constexpr(2**32 - 1)

_ROUND = (
    "mul.wide.u32 left, c0, 0xD2511F53; mul.wide.u32 right, c2, 0xCD9E8D57; mov.b64 {low0, c0}, right;"
    "mov.b64 {low2, c2}, left; xor.b32 c0, c0, c1; xor.b32 c0, c0, k0; xor.b32 c2, c2, c3; xor.b32 c2, c2, k1;"
    "mov.b32 c1, low0; mov.b32 c3, low2; add.u32 k0, k0, 0x9E3779B9; add.u32 k1, k1, 0xBB67AE85;"
)
_PHILOX = tl.constexpr(
    "{ .reg .b32 c0, c1, c2, c3, k0, k1, low0, low2; .reg .b64 left, right;"
    "mov.b32 c0, $4; mov.b32 c1, $5; mov.b32 c2, $6; mov.b32 c3, 0; mov.b32 k0, $7; mov.b32 k1, $8;"
    f"{_ROUND * 10} mov.b32 $0, c0; mov.b32 $1, c1; mov.b32 $2, c2; mov.b32 $3, c3; }}"
)
_OPERANDS = tl.constexpr("=r,=r,=r,=r,r,r,r,r,r")


class Noise(NamedTuple):
    """One of three sources: `given` values, a stream per row if there are `seeds`, or else PyTorch's own stream."""

    given: Pointer = None  # (row, id)
    seeds: Pointer = None  # (row, 2) int64: the seed, and which of its streams
    steps: Pointer = None  # per row. With `seeds` it is added to `counter`. Otherwise each moves `places` on by that.
    seed: Scalar = None
    counter: Scalar = None  # the step, or a quarter of the generator's offset
    threads: Scalar = None  # of PyTorch's kernel
    # (row, 4) int64, for rows that are not those of one launch of PyTorch's: the index of the row's first element in
    # its launch, that launch's counter, the id at which the next launch takes over, and its counter.
    places: Pointer = None
    placed: Scalar = None  # 1 if there are `places`. It is a run-time value, so that rows leave with no new compile.
    in_pieces: Scalar = None  # 1 if another launch may take over inside a row. The code for that costs registers.
    log1p: Scalar = None  # 1 if PyTorch's noise is `-log(1 - u)`, as from release 2.16 on, and None for `-log(u)`


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def _philox(
    seed: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Philox4x32-10 with a last counter word of 0. `tl.philox` spends two instructions on each product."""
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    c0, c1, c2, c3 = c0.to(tl.uint32), c1.to(tl.uint32), c2.to(tl.uint32), tl.zeros_like(c2).to(tl.uint32)
    if FAST_MATH:  # As one operation, it spares the compiler a good part of a second.
        c0, c1, c2, c3 = tl.inline_asm_elementwise(
            _PHILOX, _OPERANDS, (c0, c1, c2, k0, k1), (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1
        )
    else:
        for _ in tl.static_range(10):
            left, right = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
            c0, c2 = (right >> 32).to(tl.uint32) ^ c1 ^ k0, (left >> 32).to(tl.uint32) ^ c3 ^ k1
            c1, c3 = right.to(tl.uint32), left.to(tl.uint32)
            k0, k1 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False), tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def _seeded_word(seeds: tl.tensor, row: tl.tensor, ids: tl.tensor, step: tl.tensor) -> tl.tensor:
    stream, zero = tl.load(seeds + 2 * row + 1).to(tl.int32), tl.zeros_like(ids)
    word, _1, _2, _3 = _philox(tl.load(seeds + 2 * row), ids, zero + step, zero + stream)
    return word


@triton.jit
def seeded_uniform(seeds: tl.tensor, row: tl.tensor, ids: tl.tensor, step: tl.tensor) -> tl.tensor:
    return _uniform(_seeded_word(seeds, row, ids, step))


@triton.jit
def seeded_exponential(word: tl.tensor) -> tl.tensor:
    """`-log(u)`. Near 1 a float32 `u` loses the word's low bits, so there it is the Taylor series in `v = 1 - u`."""
    flipped = word ^ ALL_BITS
    near_one = flipped < SERIES_BELOW
    v = _uniform(tl.where(near_one, flipped, word))
    return tl.where(near_one, v * ((v * (1 / 3) + 0.5) * v + 1.0), -tl.log(v))


@triton.jit
def _fast_log(x: tl.tensor) -> tl.tensor:
    if FAST_MATH:
        log = libdevice.fast_logf(x)  # lg2.approx, times ln 2
    else:
        log = tl.log(x)
    return log


@triton.jit
def pytorch_exponential(word: tl.tensor, log1p: tl.tensor) -> tl.tensor:
    """What `exponential_` makes of a random word, bit for bit. The fused multiply-adds are part of that."""
    if log1p is None:
        u = _uniform(word)
        log = _fast_log(u)
        q = tl.where(u >= 1.0 - CLAMPED, CLAMPED, -log)
    else:
        near_zero = word < SERIES_BELOW
        v = _uniform(tl.where(near_zero, word, word ^ ALL_BITS))  # u for the series, and 1 - u for the logarithm
        q = tl.where(near_zero, v * tl.fma(tl.fma(v, 1 / 3, 0.5), v, 1.0), -_fast_log(v))
    return q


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
        q = seeded_exponential(_seeded_word(noise.seeds, row, ids, step))
    else:
        # Element i is output `turn % 4` of call `turn // 4` in thread `i % threads`, where `turn = i // threads`.
        place, placed = noise.places + 4 * row, noise.placed != 0
        start = tl.load(place, mask=placed, other=row * vocab.to(tl.int64)).to(tl.int32)
        counter = tl.load(place + 1, mask=placed, other=noise.counter.to(tl.int64))
        moved = 0 if noise.steps is None else tl.load(noise.steps + row) * noise.counter
        start = start + tl.maximum(cells, 0) * CELL
        threads = noise.threads.to(tl.int32)
        thread = start % threads + lanes
        turn = start // threads + (thread >= threads).to(tl.int32)
        thread = tl.where(thread >= threads, thread - threads, thread)
        call = counter + moved + (turn >> 2)
        if noise.in_pieces is not None:
            edge = tl.load(place + 2).to(tl.int32)
            past = ids >= edge
            thread, turn = tl.where(past, (ids - edge) % threads, thread), tl.where(past, (ids - edge) // threads, turn)
            call = tl.where(past, tl.load(place + 3) + moved + (turn >> 2), call)
        w0, w1, w2, w3 = _philox(noise.seed.to(tl.int64), call, call >> 32, thread)
        odd = (turn & 1) != 0
        word = tl.where((turn & 2) != 0, tl.where(odd, w3, w2), tl.where(odd, w1, w0))
        q = pytorch_exponential(word, noise.log1p)
    return q


@triton.jit
def over_noise(weight: tl.tensor, q: tl.tensor) -> tl.tensor:
    """`weight / q`. Noise is never near the ends of float32's range, where a plain division takes extra care."""
    if FAST_MATH:
        ratio = libdevice.fast_dividef(weight, q)
    else:
        ratio = weight / q
    return ratio


@triton.jit
def write_noise(noise: Noise, out: tl.tensor, vocab: tl.tensor) -> None:
    """Writes what a draw would use, to compare it with PyTorch's. The grid is (row, 1,024 ids)."""
    row = tl.program_id(0)
    cells = (tl.program_id(1) * 32 + tl.arange(0, 32))[:, None]
    lanes = tl.arange(0, CELL)[None, :]
    ids = cells * CELL + lanes
    tl.store(out + row.to(tl.int64) * vocab + ids, noise_at(noise, row, vocab, cells, lanes, ids < vocab), ids < vocab)
