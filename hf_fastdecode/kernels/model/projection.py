"""Linear layers on few rows: up to three on the same inputs, or the two of a gated activation, in one launch.

With few rows a linear layer is one read of its weight. For a small weight cuBLAS takes longer to start than to read
it, and it is slow where the outputs are not a multiple of 8, as in most older vocabularies.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer, Scalar
from .layers import gated
from .overlap import admit_next, await_previous, prefetch


class Linear(NamedTuple):
    weight: Pointer  # (size, depth)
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
    overlaps: Scalar
    ahead: Scalar  # weights of each output that are fetched while the previous kernel runs
    admits_early: Scalar  # whether the next kernel may share the chip from the start


@triton.jit
def _multiply(
    inputs: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    exists: tl.tensor,
    bias: tl.tensor,
    biased: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """This program's part of the results, as (rows, outputs). `weights` point at the start of each output's."""
    first = tl.program_id(1) * tile.span
    prefetch(weights + first, tl.where(exists, tl.minimum(-first + tile.depth, tile.ahead), 0), tile.overlaps)
    await_previous(tile.overlaps)
    admit_next(tile.overlaps and tile.admits_early)

    shift = tl.load(bias, mask=biased, other=0.0)
    row, lane = tl.arange(0, tile.rows), tl.arange(0, tile.stride)
    if tile.rows == 1:  # tensor cores want 16 rows, and their operands pass through shared memory
        sums = tl.zeros([tile.outputs, tile.stride], tl.float32)
    elif tile.outputs >= 64:  # Hopper's quickest instruction wants 64 on the left
        sums = tl.zeros([tile.outputs, tile.rows], tl.float32)
    else:
        sums = tl.zeros([tile.rows, tile.outputs], tl.float32)
    for start in tl.range(0, tile.span, tile.stride, num_stages=tile.stages, loop_unroll_factor=tile.unrolled):
        column = (first + start + lane)[None, :]
        inside = column < tile.depth
        left = tl.load(inputs + row[:, None] * tile.depth + column, mask=(row < rows)[:, None] & inside, other=0.0)
        right = tl.load(weights[:, None] + column, mask=exists[:, None] & inside, other=0.0)
        if tile.rows == 1:
            sums += right.to(tl.float32) * left.to(tl.float32)
        elif tile.outputs >= 64:
            sums = tl.dot(right, tl.trans(left), sums)
        else:
            sums = tl.dot(left, tl.trans(right), sums)
    admit_next(tile.overlaps)
    if tile.rows == 1:
        sums = tl.sum(sums, 1)[None, :]
    elif tile.outputs >= 64:
        sums = tl.trans(sums)
    return sums + shift.to(tl.float32)[None, :]


@triton.jit
def _store(out: tl.tensor, results: tl.tensor, rows: tl.tensor, output: tl.tensor, size: tl.tensor, tile: Tile) -> None:
    row = tl.arange(0, tile.rows)[:, None]
    cell = out + (tl.program_id(1) * rows + row) * size + output[None, :]
    tl.store(cell, results.to(out.dtype.element_ty), mask=(row < rows) & (output < size)[None, :])


@triton.jit
def project(inputs: tl.tensor, rows: tl.tensor, first: Linear, second: Linear, third: Linear, tile: Tile) -> None:
    """The grid is (tile of outputs, part of the inputs), layer after layer. The first part gets the bias."""
    index = tl.program_id(0).to(tl.int64)
    weight, bias, bias_size, out, size = first.weight, first.bias, first.bias_size, first.out, first.size
    if index >= tl.cdiv(size, tile.outputs):
        index -= tl.cdiv(size, tile.outputs)
        weight, bias, bias_size, out, size = second.weight, second.bias, second.bias_size, second.out, second.size
        if index >= tl.cdiv(size, tile.outputs):
            index -= tl.cdiv(size, tile.outputs)
            weight, bias, bias_size, out, size = third.weight, third.bias, third.bias_size, third.out, third.size

    output = index * tile.outputs + tl.arange(0, tile.outputs)
    biased = output < tl.where(tl.program_id(1) == 0, bias_size, 0)
    results = _multiply(inputs, rows, weight + output * tile.depth, output < size, bias + output, biased, tile)
    _store(out, results, rows, output, size, tile)


@triton.jit
def project_gated(
    inputs: tl.tensor, rows: tl.tensor, gates: Linear, ups: Linear, apart: tl.tensor, gelu: tl.constexpr, tile: Tile
) -> None:
    """Writes `act(gates) * ups` to `gates.out`. A tile's outputs alternate between the two layers.

    The second weight starts `apart` elements after the first. Choosing between two pointers would lose their alignment
    from Triton 3.8 on, and with it the 16-byte loads.
    """
    index = tl.program_id(0).to(tl.int64) * tile.outputs + tl.arange(0, tile.outputs)
    output, is_up = index // 2, index % 2 == 1
    weights = gates.weight + (index % 2 * apart + output * tile.depth)
    bias = tl.where(is_up, ups.bias, gates.bias) + output
    biased = output < tl.where(is_up, ups.bias_size, gates.bias_size)
    results = _multiply(inputs, rows, weights, output < gates.size, bias, biased, tile)
    opening, up = tl.split(tl.reshape(results.to(inputs.dtype.element_ty), [tile.rows, tile.outputs // 2, 2]))
    output = tl.program_id(0).to(tl.int64) * (tile.outputs // 2) + tl.arange(0, tile.outputs // 2)
    _store(gates.out, gated(opening, up, gelu), rows, output, gates.size, tile)
