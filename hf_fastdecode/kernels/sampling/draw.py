"""What the two kernels of a draw share: the race's arithmetic, and the step's bookkeeping.

The draw is a race, the Gumbel-max trick: the token with the largest probability / noise wins.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, is_given
from .arguments import CELL, Step, length_of
from .history import record_token
from .keys import flip, pack, to_key
from .noise import Noise, noise_at, over_noise
from .scan import Summary, row_mass
from .scores import load_unscaled, weight_of
from .selection import SWEEP, Field, load_rows

# Recomputed noise lies between 2**-33 and 23, so a token this much less likely than the best one cannot win.
HOPELESS = tl.constexpr(4e-12)
HOPELESS_IF_CLAMPED = tl.constexpr(1e-9)  # PyTorch's `-log(u)` stays above 2**-25


class Outputs(NamedTuple):
    tokens: Pointer
    tokens_stride: Scalar
    logprobs: Pointer
    logprobs_stride: Scalar


class Now(NamedTuple):
    """All that changes from one draw to the next."""

    step: Step
    noise: Noise  # None if every row is greedy
    out: Outputs


class Progress(NamedTuple):
    """Per-row state. The first three pointers may be null, and the next three None."""

    skip: Pointer
    finished: Pointer
    failed: Pointer
    lengths: Pointer
    limits: Pointer
    logprob_sums: Pointer
    end_ids: Pointer
    end_stride: Scalar
    end_count: Scalar
    pads: Scalar  # 1 if a skipped or finished row gets the token `pad`
    pad: Scalar
    records: Scalar  # 1 if the token is added to the tallies


@triton.jit
def load_token(field: Field, token: tl.tensor) -> tl.tensor:
    score, _ = load_rows(field, field.first, token // CELL, token % CELL)
    return score


@triton.jit
def first_with(field: Field, key: tl.tensor) -> tl.tensor:
    """The lowest id with the row's largest key."""
    cell = field.size
    start = 0
    while (start < field.size) & (cell == field.size):
        cells = start + tl.arange(0, SWEEP)
        inside = cells < field.size
        cell = tl.min(tl.where(inside & (tl.load(field.maxima + cells, mask=inside) == key), cells, field.size), 0)
        start += SWEEP
    lanes = tl.arange(0, CELL)
    x, valid = load_rows(field, field.first, cell + tl.zeros_like(lanes), lanes)
    return cell * CELL + tl.min(tl.where(valid & (to_key(x) == key), lanes, CELL), 0)


@triton.jit
def run(
    field: Field, noise: Noise, cells: tl.tensor, lanes: tl.tensor, x: tl.tensor, peak: tl.tensor, runs: tl.tensor
) -> tl.tensor:
    """Packed (result, id) keys, in which the lowest id wins a tie. Negative for tokens that do not run."""
    weight = weight_of(x, peak)
    runs &= weight > 0
    result = over_noise(weight, noise_at(noise, field.first, field.step.vocab, cells, lanes, runs))
    return tl.where(runs, pack(result.to(tl.int32, bitcast=True), flip(cells * CELL + lanes)), -1)


@triton.jit
def is_idle(progress: Progress, row: tl.tensor) -> tl.tensor:
    skips = tl.load(progress.skip + row, mask=is_given(progress.skip), other=0) != 0
    return skips | (tl.load(progress.finished + row, mask=is_given(progress.finished), other=0) != 0)


@triton.jit
def write_padding(out: Outputs, progress: Progress, row: tl.tensor) -> None:
    tl.store(out.tokens + row.to(tl.int64) * out.tokens_stride, progress.pad, mask=progress.pads != 0)
    if out.logprobs is not None and progress.limits is None:
        tl.store(out.logprobs + row.to(tl.int64) * out.logprobs_stride, 0.0)


@triton.jit
def finish(
    field: Field,
    summary: Summary,
    out: Outputs,
    progress: Progress,
    token: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    processed: tl.constexpr,
) -> None:
    """Log-probs are of the filtered scores, which have this `peak` and `mass`, if `processed`, and else of the logits.

    Where rows have lengths of their own, the outputs are whole rows, and the token takes the place of its draft.
    """
    row, logprob = field.first.to(tl.int64), tl.full((), 0.0, tl.float32)
    if processed:
        logprob = load_token(field, tl.maximum(token, 0)) - peak - tl.log(mass)
    elif summary.raw_masses is not None:
        raw_peak, raw_mass = row_mass(summary.raw_masses, row, field.rules.quads)
        logprob = load_unscaled(field.step, field.rules, row, token, token >= 0) - raw_peak - tl.log(raw_mass)
    length = length_of(field.step.length, row)
    column = length if field.step.length.dtype.is_ptr() else 0
    if progress.limits is not None:
        stops = tl.load(out.tokens + row * out.tokens_stride + column) != token
        stops |= (token < 0) | (length + 1 >= tl.load(progress.limits + row))
    tl.debug_barrier()
    tl.store(out.tokens + row * out.tokens_stride + column, token)
    if out.logprobs is not None:
        tl.store(out.logprobs + row * out.logprobs_stride + column, tl.where(token < 0, float("nan"), logprob))
    if progress.limits is not None:
        tl.store(progress.skip + row, stops)
    if token < 0:
        tl.store(progress.failed + row, True, mask=is_given(progress.failed))
    else:
        if progress.records != 0:
            record_token(field.rules, row, token, length)
        if progress.lengths is not None:
            tl.store(progress.lengths + row, tl.load(progress.lengths + row) + 1)
        if progress.logprob_sums is not None:
            tl.store(progress.logprob_sums + row, tl.load(progress.logprob_sums + row) + logprob)
        end = 0
        while end < progress.end_count:
            at = end + tl.arange(0, 256)
            ends = tl.load(progress.end_ids + row * progress.end_stride + at, mask=at < progress.end_count, other=-1)
            tl.store(progress.finished + row + 0 * at, ends == token, mask=ends == token)
            end += 256
