"""The loop of every GEMM kernel: one tile of outputs times some rows of inputs, for any format of weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, finished
from ..overlap import admit_next, await_previous
from . import quantised
from .quantised import FP8, INDEX, PLAIN, UNSIGNED, Scales, Storage


class Tile(NamedTuple):
    """Compile-time constants."""

    rows: Scalar  # 1 uses no tensor cores
    outputs: Scalar
    run: Scalar  # outputs of a gate that are followed by as many of its ups. 0 for one layer's, in order.
    stride: Scalar  # inputs in each turn of the loop
    group: Scalar  # of those, how many are scaled together
    late: Scalar  # whether a turn is one group, whose products are scaled and not its weights
    stages: Scalar  # turns that are loaded at a time
    unrolled: Scalar  # turns that are written out, so that their loads are in flight together
    span: Scalar  # inputs in a part
    depth: Scalar  # inputs in all
    turned: Scalar  # whether the weights are the left operand
    precision: Scalar  # of a product of float32
    whole: Scalar = False  # whether all its outputs exist, so that they need no mask


class Weights(NamedTuple):
    """Those of one tile."""

    start: Pointer  # of the layer's
    scales: Scales
    size: Scalar  # the layer's outputs
    first: Scalar  # of the tile's
    gap: Scalar  # outputs from a gate to its up
    apart: Scalar  # and elements from one's weight to the other's
    end: Scalar  # no gate or output is as high


@triton.jit
def outputs_of(weights: Weights, tile: Tile, each: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's outputs counted `each` at a time, whether they exist, and 1 for those of the ups."""
    index, run = tl.arange(0, tile.outputs // each), tile.run // each
    side = 0 * index
    if tile.run:
        side, index = index // run % 2, index // (2 * run) * run + index % run
    index += weights.first if each == 1 else tl.multiple_of(weights.first // each, 4)
    end = weights.end if each == 1 else tl.multiple_of(weights.end // each, 4)
    exists = tl.full(index.shape, True, tl.int1) if tile.whole else index < end
    return index + side * (weights.gap // each), exists, side


@triton.jit
def halves_of(results: tl.tensor, run: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gates and the ups among a tile's (rows, outputs)."""
    rows: tl.constexpr = results.shape[0]
    half: tl.constexpr = results.shape[1] // 2
    if run > 1:
        results = tl.permute(tl.reshape(results, [rows, half // run, 2, run]), (0, 1, 3, 2))
    return tl.split(tl.reshape(results, [rows, half, 2]))


@triton.jit
def starts_of(weights: Weights, storage: Storage, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    """The first element of each of the tile's rows, and whether it exists."""
    index, exists, side = outputs_of(weights, tile, storage.packed if storage.across else 1)
    offset = index if storage.transposed else index.to(tl.int64) * (tile.depth // storage.packed)
    return weights.start + (offset + side * weights.apart), exists


@triton.jit
def _within(exists: tl.tensor, column: tl.tensor, end: tl.constexpr, tile: Tile) -> tl.tensor:
    """The mask of a turn's load."""
    if tile.depth % tile.span:
        exists &= column < end
    return exists


@triton.jit
def _load(weights: Weights, start: tl.tensor, storage: Storage, tile: Tile) -> tl.tensor:
    """The elements for a turn's inputs."""
    starts, exists = starts_of(weights, storage, tile)
    packed: tl.constexpr = 1 if storage.across else storage.packed
    column = (tl.multiple_of(start // packed, tile.stride // packed) + tl.arange(0, tile.stride // packed))[None, :]
    cells = starts[:, None] + column
    if storage.transposed:
        cells = starts[:, None] + column * (tl.multiple_of(weights.size // 8, 4) if storage.across else weights.size)
    return tl.load(cells, mask=_within(exists[:, None], column, tile.depth // packed, tile), other=0.0)


@triton.jit
def _as_loaded(weights: Weights, values: tl.tensor) -> tl.tensor:
    """These numbers, none negative, as the default of a load of nothing. `quantised.py` says why."""
    return tl.load(weights.start + 0 * values, mask=values < -tl.num_programs(0), other=values)


@triton.jit
def _scales(weights: Weights, start: tl.tensor, storage: Storage, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    """Those of a turn and its zero points, as (outputs, groups)."""
    output, exists, _ = outputs_of(weights, tile, 1)
    groups: tl.constexpr = tile.stride // tile.group
    group = (tl.multiple_of(start // tile.group, groups) + tl.arange(0, groups))[None, :]
    if storage.reordered:
        column = tl.load(weights.scales.groups + group, mask=group < tile.depth, other=0)
    else:
        column = group if tile.group == storage.width else group * tile.group // storage.width
    output, exists = output[:, None], _within(exists[:, None], group, (tile.depth + tile.group - 1) // tile.group, tile)
    sizes = quantised.scales_at(
        weights.scales, output, group * tile.group, column, exists, weights.size, tile.depth, storage
    )
    zeros = sizes
    if storage.codes == UNSIGNED:
        shifts = _as_loaded(weights, quantised.shifts_of(output, storage))
        zeros = quantised.zeros_at(weights.scales, shifts, output, column, exists, weights.size, tile.depth, storage)
    return sizes, zeros


@triton.jit
def _spread(values: tl.tensor, tile: Tile, each: tl.constexpr = 1) -> tl.tensor:
    """From (outputs, groups) to a column for every `each` inputs."""
    shape: tl.constexpr = (tile.outputs, tile.stride // tile.group, tile.group // each)
    return tl.reshape(tl.broadcast_to(values[:, :, None], shape), [tile.outputs, tile.stride // each])


@triton.jit
def _factors(weights: Weights, start: tl.tensor, storage: Storage, tile: Tile) -> tl.tensor:
    """The scales of a turn, as (outputs, groups). They make up for what `unscaled` FP8 lacks."""
    sizes = _scales(weights, start, storage, tile)[0].to(tl.float32)
    return sizes * 256.0 if storage.codes == FP8 and weights.start.dtype.element_ty == tl.int8 else sizes


@triton.jit
def dequantised(weights: Weights, start: tl.tensor, storage: Storage, tile: Tile, dtype: tl.constexpr) -> tl.tensor:
    """A turn's quantised weights, as (outputs, inputs). A `late` tile leaves their `_factors` to the caller."""
    elements = _load(weights, start, storage, tile)
    sizes, zeros = _scales(weights, start, storage, tile)
    if storage.packed == 1:
        values = quantised.unscaled(elements, storage, tl.float32)
        sizes = _factors(weights, start, storage, tile)
    elif (
        storage.order == 0x76543210
        and tile.group > 1
        and quantised.fits_bytes(storage.paired, storage.codes, storage.is_e2m1, dtype)
    ):
        words, places = tl.broadcast(elements[:, :, None], _as_loaded(weights, tl.arange(0, 4))[None, None, :])
        shape: tl.constexpr = (tile.outputs, tile.stride // 2)
        values = quantised.values_of_bytes(
            tl.reshape(words, shape), tl.reshape(places, shape), _spread(zeros, tile, 2), storage, dtype
        )
        values = tl.reshape(values, [tile.outputs, tile.stride])
    else:
        shifts = _as_loaded(weights, quantised.shifts_of(tl.arange(0, storage.packed), storage))
        if storage.across:
            codes = elements[:, None, :] >> shifts[None, :, None]
        else:
            codes = elements[:, :, None] >> shifts[None, None, :]
        values = quantised.values_of(
            tl.reshape(codes, [tile.outputs, tile.stride]), _spread(zeros, tile), storage, dtype
        )
    return values.to(dtype) if tile.late else quantised.scaled(values, _spread(sizes, tile), storage, dtype)


@triton.jit
def _by_group(values: tl.tensor, tile: Tile) -> tl.tensor:
    if tile.group > 1:
        values = tl.sum(tl.reshape(values, [values.shape[0], tile.stride // tile.group, tile.group]), 2)
    return values


@triton.jit
def _times_one_row(left: tl.tensor, weights: Weights, start: tl.tensor, storage: Storage, tile: Tile) -> tl.tensor:
    """A turn's products, as (outputs, groups). Scales for whole outputs of 8-bit weights are left to the caller."""
    left, right = left.to(tl.float32), _load(weights, start, storage, tile)
    if storage.packed == 1:
        products = _by_group(quantised.unscaled(right, storage, tl.float32) * left, tile)
        if storage.width < tile.depth:
            products *= _factors(weights, start, storage, tile)
    else:
        sizes, zeros = _scales(weights, start, storage, tile)
        right = quantised.unpacked(right, storage, 0, 1)
        if storage.across:
            right = tl.permute(tl.reshape(right, [tile.outputs // 8, tile.stride, 8]), (0, 2, 1))
        right = tl.reshape(right, [tile.outputs, tile.stride])
        if storage.codes == INDEX:
            products = _by_group(right * left, tile)
        else:
            products = _by_group(right * quantised.lifted(left, storage), tile) * quantised.LIFT
            products -= zeros.to(tl.float32) * _by_group(left, tile)
        products *= sizes.to(tl.float32)
    return products


@triton.jit
def multiply(
    rows: tl.tensor, real: tl.tensor, weights: Weights, first: tl.tensor, storage: Storage, tile: Tile
) -> tl.tensor:
    """The float32 results for the part from input `first` on, as (rows, outputs). `rows` point at their inputs."""
    is_byte: tl.constexpr = storage.codes != PLAIN and storage.packed == 1
    if is_byte and storage.width >= tile.depth:
        output, exists, _ = outputs_of(weights, tile, 1)
        factors = quantised.scales_at(weights.scales, output[:, None], 0, 0, exists[:, None], 0, tile.depth, storage)
        factors = tl.trans(factors.to(tl.float32))
        if storage.codes == FP8 and weights.start.dtype.element_ty == tl.int8:
            factors *= 256.0
    if tile.rows == 1:  # tensor cores want 16 rows, and their operands pass through shared memory
        sums = tl.zeros([tile.outputs, tile.stride // tile.group], tl.float32)
    elif tile.turned:
        sums = tl.zeros([tile.outputs, tile.rows], tl.float32)
    else:
        sums = tl.zeros([tile.rows, tile.outputs], tl.float32)
    for turn in tl.range(0, tile.span, tile.stride, num_stages=tile.stages, loop_unroll_factor=tile.unrolled):
        start = first + turn
        column = (start + tl.arange(0, tile.stride))[None, :]
        left = tl.load(rows[:, None] + column, mask=_within(real[:, None], column, tile.depth, tile), other=0.0)
        if tile.rows == 1:
            sums += _times_one_row(left, weights, start, storage, tile)
        else:
            if storage.packed > 1:
                right = dequantised(weights, start, storage, tile, left.dtype)
            else:
                right = quantised.unscaled(_load(weights, start, storage, tile), storage, left.dtype)
            if tile.late:
                products = tl.dot(right, tl.trans(left), input_precision=tile.precision)
                sums += products * _factors(weights, start, storage, tile)
            elif tile.turned:
                sums = tl.dot(right, tl.trans(left), sums, input_precision=tile.precision)
            else:
                sums = tl.dot(left, tl.trans(right), sums, input_precision=tile.precision)
            if left.dtype == tl.float32 or weights.start.dtype.element_ty != left.dtype:
                sums = finished(sums)
    if tile.rows == 1:
        sums = tl.sum(sums, 1)[None, :]
    elif tile.turned:
        sums = tl.trans(sums)
    if is_byte and storage.width >= tile.depth:
        sums *= factors
    return sums


@triton.jit
def expand(weights: Weights, out: tl.tensor, storage: Storage, tile: Tile) -> None:
    """Writes the outputs from `first` to `end` as floats. The grid is (tile of outputs, turn)."""
    at, start = tl.program_id(0) * tile.outputs, tl.program_id(1) * tile.stride
    own = Weights(weights.start, weights.scales, weights.size, weights.first + at, 0, 0, weights.end)
    values = dequantised(own, start, storage, tile, out.dtype.element_ty)
    output, column = (at + tl.arange(0, tile.outputs))[:, None], (start + tl.arange(0, tile.stride))[None, :]
    inside = (output < weights.end - weights.first) & (column < tile.depth)
    tl.store(out + output.to(tl.int64) * tile.depth + column, values, mask=inside)


@triton.jit
def round_rows(
    inputs: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    depth: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """To FP8, with a scale for each row. One program per row."""
    admit_next(overlaps)
    await_previous(overlaps)
    column = tl.arange(0, block)
    at = tl.program_id(0).to(tl.int64) * depth + column
    row = tl.load(inputs + at, mask=column < depth, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row), 0) / 448.0, 2.0**-100)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + at, (row * (1.0 / scale)).to(tl.float8e4nv), mask=column < depth)
