"""Up to three linear layers on the same few rows, in one launch.

With few rows a linear layer is one read of its weight. For a small weight cuBLAS takes longer to start than to read
it, and it is slow where the outputs are not a multiple of 8, as in most older vocabularies.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .launch import Pointer, Scalar


class Linear(NamedTuple):
    weight: Pointer  # (size, depth)
    bias: Pointer
    bias_size: Scalar  # 0 for none
    out: Pointer  # (rows, size)
    size: Scalar


class Tile(NamedTuple):
    """Compile-time constants."""

    rows: Scalar  # all of them
    outputs: Scalar
    stride: Scalar  # inputs in each turn of the loop
    stages: Scalar  # turns that are loaded at a time
    depth: Scalar  # inputs in all


@triton.jit
def project(inputs: tl.tensor, rows: tl.tensor, first: Linear, second: Linear, third: Linear, tile: Tile) -> None:
    """One program for each tile of outputs, layer after layer."""
    index = tl.program_id(0)
    weight, bias, bias_size, out, size = first.weight, first.bias, first.bias_size, first.out, first.size
    if index >= tl.cdiv(size, tile.outputs):
        index -= tl.cdiv(size, tile.outputs)
        weight, bias, bias_size, out, size = second.weight, second.bias, second.bias_size, second.out, second.size
        if index >= tl.cdiv(size, tile.outputs):
            index -= tl.cdiv(size, tile.outputs)
            weight, bias, bias_size, out, size = third.weight, third.bias, third.bias_size, third.out, third.size

    row, lane = tl.arange(0, tile.rows), tl.arange(0, tile.stride)
    output = index.to(tl.int64) * tile.outputs + tl.arange(0, tile.outputs)
    shift = tl.load(bias + output, mask=output < bias_size, other=0.0)
    # Tensor cores want 16 rows, and their operands pass through shared memory. One row is quicker without.
    sums = tl.zeros([tile.outputs, tile.stride] if tile.rows == 1 else [tile.rows, tile.outputs], tl.float32)
    for start in tl.range(0, tile.depth, tile.stride, num_stages=tile.stages):
        column = (start + lane)[None, :]
        inside = column < tile.depth
        left = tl.load(inputs + row[:, None] * tile.depth + column, mask=(row < rows)[:, None] & inside, other=0.0)
        exists = (output < size)[:, None] & inside
        right = tl.load(weight + output[:, None] * tile.depth + column, mask=exists, other=0.0)
        if tile.rows == 1:
            sums += right.to(tl.float32) * left.to(tl.float32)
        else:
            sums = tl.dot(left, tl.trans(right), sums)
    result = tl.sum(sums, 1)[None, :] if tile.rows == 1 else sums
    result += shift.to(tl.float32)[None, :]
    written = (row < rows)[:, None] & (output < size)[None, :]
    tl.store(out + row[:, None] * size + output[None, :], result.to(inputs.dtype.element_ty), mask=written)
