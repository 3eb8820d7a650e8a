"""GEMMs on few rows: up to three linear layers on the same inputs, or the two of a gated activation, in one launch.

    out = inputs @ dequantise(weight).T + bias + sum(hidden @ up.T * scale for each adapter)

With few rows a linear layer is one read of its weight. For a small weight cuBLAS takes longer to start than to read
it, and it is slow where the outputs are not a multiple of 8, as in most older vocabularies. On float32
it uses no tensor cores, where three products of TF32 halves are as exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous, prefetch
from . import quantised
from .layers import gated
from .quantised import FOUR_BIT, FP8, INT8, Scales, Storage


class Update(NamedTuple):
    """The second half of a LoRA adapter. An earlier launch of `project` has done the first."""

    hidden: Pointer  # (parts, rows, rank) float32
    up: Pointer  # (size, rank)
    rank: Scalar  # 0 for none
    scale: Scalar


class Linear(NamedTuple):
    weight: Pointer  # (size, depth), or half as many bytes
    scales: Scales
    bias: Pointer
    bias_size: Scalar  # 0 for none
    out: Pointer  # (parts, rows, size)
    size: Scalar


class Tile(NamedTuple):
    """Compile-time constants."""

    rows: Scalar  # all of them
    outputs: Scalar
    stride: Scalar  # inputs in each turn of the loop
    stages: Scalar  # turns that are loaded at a time
    unrolled: Scalar  # turns that are written out, so that their loads are in flight together
    span: Scalar  # inputs in a part
    depth: Scalar  # inputs in all
    packed: Scalar  # weights in an element
    overlaps: Scalar
    ahead: Scalar  # elements of each output's weights that are fetched while the previous kernel runs
    admits_early: Scalar  # whether the next kernel may share the chip from the start


class Ranks(NamedTuple):
    """Compile-time constants of the adapters."""

    adapters: Scalar  # for each layer
    most: Scalar
    block: Scalar  # of a rank, taken at a time
    parts: Scalar  # of `hidden`


@triton.jit
def _multiply(
    inputs: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    scales: Scales,
    codebook: tl.tensor,
    output: tl.tensor,
    exists: tl.tensor,
    bias: tl.tensor,
    biased: tl.tensor,
    storage: Storage,
    tile: Tile,
) -> tl.tensor:
    """This program's part of the results, as (rows, outputs). `weights` point at the start of each output's."""
    first = tl.program_id(1) * tile.span
    ahead = tl.where(exists, tl.minimum((-first + tile.depth) // tile.packed, tile.ahead), 0)
    prefetch(weights + first // tile.packed, ahead, tile.overlaps)
    await_previous(tile.overlaps)
    admit_next(tile.overlaps and tile.admits_early)

    shift = tl.load(bias, mask=biased, other=0.0)
    if storage.format == FOUR_BIT:
        held = quantised.hold(codebook)
    if storage.format == INT8 or storage.format == FP8:
        factors = quantised.scales_of_outputs(scales, output, exists, storage)
    row, lane = tl.arange(0, tile.rows), tl.arange(0, tile.stride)
    groups: tl.constexpr = tile.stride // storage.group
    if tile.rows == 1:  # tensor cores want 16 rows, and their operands pass through shared memory
        sums = tl.zeros([tile.outputs, groups], tl.float32)
    elif tile.outputs >= 64:  # Hopper's quickest instruction wants 64 on the left
        sums = tl.zeros([tile.outputs, tile.rows], tl.float32)
    else:
        sums = tl.zeros([tile.rows, tile.outputs], tl.float32)
    for start in tl.range(0, tile.span, tile.stride, num_stages=tile.stages, loop_unroll_factor=tile.unrolled):
        column = (first + start + lane)[None, :]
        inside = column < tile.depth
        left = tl.load(inputs + row[:, None] * tile.depth + column, mask=(row < rows)[:, None] & inside, other=0.0)
        if storage.format == FOUR_BIT:
            pair = (tl.multiple_of((first + start) // 2, 16) + tl.arange(0, tile.stride // 2))[None, :]
            pairs = tl.load(weights[:, None] + pair, mask=exists[:, None] & (pair < tile.depth // 2), other=0)
            group = ((first + start) // storage.group + tl.arange(0, groups))[None, :]
            wanted = exists[:, None] & (group < tile.depth // storage.group)
            group += output.to(tl.int32)[:, None] * (tile.depth // storage.group)
            sizes = quantised.scales_of_groups(scales, group, wanted, storage)
            right = quantised.look_up(pairs, held)
        else:
            right = tl.load(weights[:, None] + column, mask=exists[:, None] & inside, other=0.0)
            right = quantised.unscaled(right, storage)
        if tile.rows == 1:
            products = right.to(tl.float32) * left.to(tl.float32)
            if storage.group > 1:
                products = tl.sum(tl.reshape(products, [tile.outputs, groups, storage.group]), 2)
            sums += products * sizes if storage.format == FOUR_BIT else products
        else:
            if storage.format == FOUR_BIT:
                right = tl.reshape(right, [tile.outputs, groups, storage.group]) * sizes[:, :, None]
                right = tl.reshape(right, [tile.outputs, tile.stride])
            if tile.outputs >= 64:
                sums = tl.dot(right.to(left.dtype), tl.trans(left), sums, input_precision="tf32x3")
            else:
                sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="tf32x3")
    admit_next(tile.overlaps)
    if tile.rows == 1:
        sums = tl.sum(sums, 1)[None, :]
    elif tile.outputs >= 64:
        sums = tl.trans(sums)
    if storage.format == INT8 or storage.format == FP8:
        sums *= factors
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
def _store(out: tl.tensor, results: tl.tensor, rows: tl.tensor, output: tl.tensor, size: tl.tensor, tile: Tile) -> None:
    row = tl.arange(0, tile.rows)[:, None]
    cell = out + (tl.program_id(1) * rows + row) * size + output[None, :]
    tl.store(cell, results.to(out.dtype.element_ty), mask=(row < rows) & (output < size)[None, :])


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
    inputs: tl.tensor,
    rows: tl.tensor,
    layers: tl.tuple,
    updates: tl.tuple,
    codebook: tl.tensor,
    storage: Storage,
    ranks: Ranks,
    tile: Tile,
) -> None:
    """The grid is (tile of outputs, part of the inputs), layer after layer. The first part gets bias and adapters."""
    index = tl.program_id(0).to(tl.int64)
    second = tl.cdiv(layers[0].size, tile.outputs)
    third = second + tl.cdiv(layers[1].size, tile.outputs)
    which = (index >= second).to(tl.int32) + (index >= third).to(tl.int32)
    index -= tl.where(index >= third, third, tl.where(index >= second, second, 0))
    layer = _one_of(layers, which)

    output = index * tile.outputs + tl.arange(0, tile.outputs)
    exists, biased = output < layer.size, output < tl.where(tl.program_id(1) == 0, layer.bias_size, 0)
    weights, bias = layer.weight + output * (tile.depth // tile.packed), layer.bias + output
    results = _multiply(inputs, rows, weights, layer.scales, codebook, output, exists, bias, biased, storage, tile)
    for each in tl.static_range(ranks.adapters):
        if tl.program_id(1) == 0:
            results = _adapt(results, _one_of(updates[each], which), rows, output, exists, ranks)
    _store(layer.out, results, rows, output, layer.size, tile)


@triton.jit
def project_gated(
    inputs: tl.tensor,
    rows: tl.tensor,
    layers: tl.tuple,
    updates: tl.tuple,
    codebook: tl.tensor,
    apart: tl.tensor,
    gelu: tl.constexpr,
    storage: Storage,
    ranks: Ranks,
    tile: Tile,
) -> None:
    """Writes `act(gates) * ups` to the first layer's `out`. A tile's outputs alternate between the two layers.

    The second weight starts `apart` times 16 bytes after the first. Choosing between two pointers would lose their
    alignment from Triton 3.8 on, and with it the 16-byte loads.
    """
    gates, ups = layers[0], layers[1]
    index = tl.program_id(0).to(tl.int64) * tile.outputs + tl.arange(0, tile.outputs)
    output, is_up = index // 2, index % 2 == 1
    apart *= 128 // gates.weight.dtype.element_ty.primitive_bitwidth
    weights = gates.weight + (index % 2 * apart + output * (tile.depth // tile.packed))
    scales = quantised.either(is_up, gates.scales, ups.scales)
    bias = tl.where(is_up, ups.bias, gates.bias) + output
    exists, biased = output < gates.size, output < tl.where(is_up, ups.bias_size, gates.bias_size)
    results = _multiply(inputs, rows, weights, scales, codebook, output, exists, bias, biased, storage, tile)
    for each in tl.static_range(ranks.adapters):
        for side in tl.static_range(2):
            results = _adapt(results, updates[each][side], rows, output, exists & (index % 2 == side), ranks)
    opening, up = tl.split(tl.reshape(results.to(gates.out.dtype.element_ty), [tile.rows, tile.outputs // 2, 2]))
    output = tl.program_id(0).to(tl.int64) * (tile.outputs // 2) + tl.arange(0, tile.outputs // 2)
    _store(gates.out, gated(opening, up, gelu), rows, output, gates.size, tile)
