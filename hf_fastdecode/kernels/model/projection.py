"""GEMMs: up to three linear layers on the same inputs, or the two of a gated activation, in one launch.

    out = inputs @ dequantise(weight).T + bias + sum(hidden @ up.T * scale for each adapter)

With few rows a linear layer is one read of its weight. For a small weight cuBLAS takes longer to start than to read
it, and it is slow where the outputs are not a multiple of 8, as in most older vocabularies. On float32
it uses no tensor cores, where three products of TF32 halves are as exact. It cannot read quantised weights, so those
come here with any number of rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous, prefetch
from . import quantised
from .layers import gated
from .products import Tile, Weights, halves_of, multiply, outputs_of, starts_of
from .quantised import Scales, Storage


class Update(NamedTuple):
    """The second half of a LoRA adapter. An earlier launch of `project` has done the first."""

    hidden: Pointer  # (parts, rows, rank) float32
    up: Pointer  # (size, rank)
    rank: Scalar  # 0 for none
    scale: Scalar


class Linear(NamedTuple):
    weight: Pointer  # as in `ops/linear.py`
    scales: Scales
    bias: Pointer
    bias_size: Scalar  # 0 for none
    out: Pointer  # (parts, rows, size)
    size: Scalar


class Inputs(NamedTuple):
    start: Pointer  # (rows, depth)
    rows: Scalar
    scales: Pointer  # of rows in FP8, or None


class Timing(NamedTuple):
    """Compile-time constants."""

    overlaps: Scalar
    ahead: Scalar  # elements of each output's weights that are fetched while the previous kernel runs
    admits_early: Scalar  # whether the next kernel may share the chip from the start
    tiled: Scalar  # whether there are several tiles of rows, which run in turn and share weights in the L2 cache


class Ranks(NamedTuple):
    """Compile-time constants of the adapters."""

    adapters: Scalar  # for each layer
    most: Scalar
    block: Scalar  # of a rank, taken at a time
    parts: Scalar  # of `hidden`


@triton.jit
def _place(inputs: Inputs, tile: Tile, timing: Timing) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of outputs, and its rows. The last of several tiles ends with the last row."""
    index, row = tl.program_id(0), tl.arange(0, tile.rows)
    if timing.tiled:
        tiles = tl.cdiv(inputs.rows, tile.rows)
        index, row = index // tiles, tl.minimum(index % tiles * tile.rows, inputs.rows - tile.rows).to(tl.int64) + row
    return index, row


@triton.jit
def _results(
    inputs: Inputs,
    row: tl.tensor,
    weights: Weights,
    bias: tl.tensor,
    biased: tl.tensor,
    storage: Storage,
    tile: Tile,
    timing: Timing,
) -> tl.tensor:
    """This program's part of them, as (rows, outputs)."""
    first = tl.program_id(1) * tile.span
    if timing.ahead:
        starts, exists = starts_of(weights, storage, tile)
        ahead = tl.where(exists, tl.minimum((-first + tile.depth) // storage.packed, timing.ahead), 0)
        prefetch(starts + first // storage.packed, ahead, timing.overlaps)
    await_previous(timing.overlaps)
    admit_next(timing.overlaps and timing.admits_early)
    shift = tl.load(bias, mask=biased, other=0.0)
    real = tl.full([tile.rows], True, tl.int1) if timing.tiled else row < inputs.rows
    sums = multiply(inputs.start + row * tile.depth, real, weights, first, storage, tile)
    admit_next(timing.overlaps)
    if inputs.scales is not None:
        sums *= tl.load(inputs.scales + row, mask=real, other=0.0)[:, None]
    return sums + shift.to(tl.float32)[None, :]


@triton.jit
def _adapt(
    results: tl.tensor, update: Update, rows: tl.tensor, output: tl.tensor, wanted: tl.tensor, ranks: Ranks
) -> tl.tensor:
    """Adds an adapter's share to the `wanted` outputs."""
    row = tl.arange(0, results.shape[0])[:, None]
    for first in tl.static_range(0, ranks.most, ranks.block):
        index = (first + tl.arange(0, ranks.block))[None, :]
        inside = index < update.rank
        up = tl.load(update.up + output[:, None] * update.rank + index, mask=wanted[:, None] & inside, other=0.0)
        hidden = tl.zeros([results.shape[0], ranks.block], tl.float32)
        for part in tl.static_range(ranks.parts):
            cells = update.hidden + (part * rows + row) * update.rank + index
            hidden += tl.load(cells, mask=(row < rows) & inside, other=0.0)
        hidden *= update.scale
        if results.shape[0] == 1:
            # Rounded on their own. Fused into the sum, they would leave each thread of a warp with other last bits.
            results += tl.sum(tl.fma(up.to(tl.float32), hidden, 0.0), 1)[None, :]
        else:
            results = tl.dot(hidden, tl.trans(up.to(tl.float32)), results, input_precision="tf32x3")
    return results


@triton.jit
def _store(layer: Linear, results: tl.tensor, row: tl.tensor, rows: tl.tensor, output: tl.tensor) -> None:
    cell = layer.out + (tl.program_id(1) * rows + row[:, None]) * layer.size + output[None, :]
    tl.store(cell, results.to(cell.dtype.element_ty), mask=(row < rows)[:, None] & (output < layer.size)[None, :])


@triton.jit
def _one_of(three: tl.tuple, which: tl.tensor) -> tl.tuple:
    chosen = three[0]
    if which == 1:
        chosen = three[1]
    if which == 2:
        chosen = three[2]
    return chosen


@triton.jit
def project(
    inputs: Inputs,
    layers: tl.tuple,
    updates: tl.tuple,
    storage: Storage,
    ranks: Ranks,
    tile: Tile,
    timing: Timing,
) -> None:
    """The grid is (tile, part of the inputs), layer after layer. The first part gets bias and adapters."""
    index, row = _place(inputs, tile, timing)
    second = tl.cdiv(layers[0].size, tile.outputs)
    third = second + tl.cdiv(layers[1].size, tile.outputs)
    which = (index >= second).to(tl.int32) + (index >= third).to(tl.int32)
    index -= tl.where(index >= third, third, tl.where(index >= second, second, 0)).to(tl.int32)
    layer = _one_of(layers, which)

    weights = Weights(layer.weight, layer.scales, layer.size, index * tile.outputs, 0, 0, layer.size)
    output, exists, _ = outputs_of(weights, tile, 1)
    biased = output < tl.where(tl.program_id(1) == 0, layer.bias_size, 0)
    results = _results(inputs, row, weights, layer.bias + output, biased, storage, tile, timing)
    for each in tl.static_range(ranks.adapters):
        if tl.program_id(1) == 0:
            results = _adapt(results, _one_of(updates[each], which), inputs.rows, output, exists, ranks)
    _store(layer, results, row, inputs.rows, output)


@triton.jit
def project_gated(
    inputs: Inputs,
    layers: tl.tuple,
    updates: tl.tuple,
    apart: tl.tensor,
    gelu: tl.constexpr,
    storage: Storage,
    ranks: Ranks,
    tile: Tile,
    timing: Timing,
) -> None:
    """Writes `act(gates) * ups` to the first layer's `out`. A tile has the same outputs of both layers.

    The second weight starts `apart` times 16 bytes after the first. Choosing between two pointers would lose their
    alignment from Triton 3.8 on, and with it the 16-byte loads.
    """
    gates, ups = layers[0], layers[1]
    index, row = _place(inputs, tile, timing)
    first, is_up = index * (tile.outputs // 2), tl.arange(0, tile.outputs) // tile.run % 2 == 1
    apart *= 128 // gates.weight.dtype.element_ty.primitive_bitwidth
    scales = quantised.either(is_up, gates.scales, ups.scales)
    weights = Weights(gates.weight, scales, gates.size, first, 0, apart, gates.size)
    output, exists, sides = outputs_of(weights, tile, 1)
    bias, biased = (
        tl.where(is_up, ups.bias, gates.bias) + output,
        output < tl.where(is_up, ups.bias_size, gates.bias_size),
    )
    results = _results(inputs, row, weights, bias, biased, storage, tile, timing)
    for each in tl.static_range(ranks.adapters):
        for side in tl.static_range(2):
            results = _adapt(results, updates[each][side], inputs.rows, output, exists & (sides == side), ranks)
    opening, up = halves_of(results.to(gates.out.dtype.element_ty), tile.run)
    _store(gates, gated(opening, up, gelu), row, inputs.rows, first + tl.arange(0, tile.outputs // 2))


class Sum(NamedTuple):
    parts: Pointer  # (part, count) float32
    out: Pointer
    count: Scalar


SUMMED = tl.constexpr(1024)  # by a program


@triton.jit
def add_parts(sums: tl.tuple, parts: tl.constexpr, overlaps: tl.constexpr) -> None:
    """Finishes the layers of a split-K launch. The grid is (block of results, layer)."""
    admit_next(overlaps)
    own, at = _one_of(sums, tl.program_id(1)), tl.program_id(0) * SUMMED + tl.arange(0, SUMMED)
    await_previous(overlaps)
    total = tl.zeros([SUMMED], tl.float32)
    for part in tl.static_range(parts):
        total += tl.load(own.parts + part * own.count + at, mask=at < own.count)
    tl.store(own.out + at, total.to(own.out.dtype.element_ty), mask=at < own.count)
