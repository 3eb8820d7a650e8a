"""Launches the GEMM kernels, which take at most 128 rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..kernels.language import INTERPRETED, ceil_div
from ..kernels.launch import Launch, Long, Size, extent
from ..kernels.model import projection as kernels
from ..kernels.model.quantised import Scales, Storage
from .device_profile import profile_of
from .linear import Format, Layer

_PREFETCHED = 2**22  # bytes of weights: what arrives while the kernel before ends
_MOST_HIDDEN = 128  # an adapter's rank times the parts of its first half, all of which every program reads


class _Blocks(NamedTuple):
    outputs: int
    stride: int
    stages: int
    registers: int | None = None
    resident: int = 1  # programs that a multiprocessor needs to be busy
    parts: int = 4  # the most


def _best_blocks(inputs: torch.Tensor, layer: Layer, *, wide: bool) -> _Blocks:
    """On an H100. `wide` tiles read the inputs less often, but there must be enough of them to fill the chip."""
    rows, whole = len(inputs), max(triton.next_power_of_2(inputs.shape[1]), 32)
    if rows == 1 and layer.format == Format.PLAIN:
        # The assembler would space the loads out to save registers. Allowed so many, it issues them together.
        return _Blocks(2 if whole >= 2048 else 4, min(whole, 2048), 1, 96)
    if rows == 1:
        return _Blocks(4 if layer.format == Format.FP8 else 8, min(whole, 2048), 1)
    if inputs.dtype == torch.float32 and rows <= 32:
        return _Blocks(64, 64, 3, parts=8)
    if inputs.dtype == torch.float32:
        return _Blocks(32, 64 if rows <= 64 else 32, 3, resident=2, parts=8)
    if layer.format != Format.PLAIN:  # Dequantising is arithmetic, so a multiprocessor needs more programs.
        return _Blocks(64, 64, 4, resident=2) if rows > 64 else _Blocks(64, 128, 3, resident=4, parts=8)
    stride = 256 // layer.weight.itemsize
    if rows > 64:
        return _Blocks(64, stride // 2, 4)
    if wide:
        return _Blocks(64, stride, 4 if rows <= 32 else 3)
    return _Blocks(32, stride, 6 if rows <= 32 else 4)


def _blocks(inputs: torch.Tensor, layer: Layer, *, wide: bool) -> _Blocks:
    """With as many stages and programs as the card's shared memory holds."""
    blocks, card = _best_blocks(inputs, layer, wide=wide), profile_of(inputs.device)
    if len(inputs) == 1:
        return blocks
    weight_bytes = blocks.outputs * layer.weight[0].nbytes / inputs.shape[1]
    stage_bytes = int(blocks.stride * (max(triton.next_power_of_2(len(inputs)), 16) * inputs.itemsize + weight_bytes))
    stages = card.stages(blocks.stages, stage_bytes, min(blocks.resident, 2))
    resident = blocks.resident if stages == blocks.stages else card.resident(blocks.resident, 4, stages * stage_bytes)
    return blocks._replace(stages=stages, resident=resident)


def _tile(inputs: torch.Tensor, layers: Sequence[Layer], blocks: _Blocks, parts: int, *, wide: bool) -> kernels.Tile:
    (rows, depth), weight, size = inputs.shape, layers[0].weight, sum(each.size for each in layers)
    span, packed = ceil_div(depth, parts * blocks.stride) * blocks.stride, depth // weight.shape[1]
    return kernels.Tile(
        rows=1 if rows == 1 else max(triton.next_power_of_2(rows), 16),
        outputs=512 if INTERPRETED else blocks.outputs,  # the interpreter pays for each program
        stride=blocks.stride,
        stages=blocks.stages,
        unrolled=2 if rows == 1 and span == 2 * blocks.stride else None,
        span=span,
        depth=depth,
        packed=packed,
        overlaps=profile_of(inputs.device).overlaps,
        ahead=min(_PREFETCHED // (size * parts * weight.itemsize) // 64 * 64, span // packed),
        admits_early=depth <= size if rows == 1 else not wide,
    )


def _storage(layer: Layer, tile: kernels.Tile) -> Storage:
    if layer.quantisation is None:
        return Storage(Format.PLAIN.name, False, 0, 1, False)
    format, scales, block, _, nested = layer.quantisation
    group = 16 if format != Format.FOUR_BIT else math.gcd(block, tile.depth, tile.stride, 32 if tile.rows == 1 else 64)
    return Storage(format.name, len(scales) == 1, block, group, nested is not None)


def _linears(layers: Sequence[Layer], outs: Sequence[torch.Tensor]) -> tuple[kernels.Linear, ...]:
    """A pointer that is never read has the type of one that could be."""
    unread = outs[0].view(-1)
    any_bias = next((each.bias for each in layers if each.bias is not None), unread)

    def linear(layer: Layer, out: torch.Tensor) -> kernels.Linear:
        values, nested = (layer.quantisation.scales, layer.quantisation.nested) if layer.quantisation else (unread, ())
        bias = (any_bias, 0) if layer.bias is None else (layer.bias, layer.size)
        return kernels.Linear(layer.weight, Scales(values, *nested or [values] * 3), *bias, out, extent(layer.size))

    return tuple(map(linear, layers, outs))


def _updates(rows: torch.Tensor, layers: Sequence[Layer]) -> tuple[Any, kernels.Ranks]:
    """Applies the first half of every adapter, in one launch for all the layers' first adapters, and so on."""
    most = max((len(each.down) for layer in layers for each in layer.adapters), default=0)
    updates, parts = [], 0
    for index in range(max(len(layer.adapters) for layer in layers)):
        adapters = {place: layer.adapters[index] for place, layer in enumerate(layers) if index < len(layer.adapters)}
        downs = [Layer(each.down) for each in adapters.values()]
        blocks = _blocks(rows, downs[0], wide=False)
        blocks = blocks if len(rows) == 1 else blocks._replace(outputs=16)
        tile = _tile(rows, downs, blocks, max(min(_MOST_HIDDEN // most, 8), 1), wide=False)
        hidden = _in_parts(rows, downs, tile._replace(admits_early=True), blocks)
        own = {
            place: kernels.Update(each, up, extent(len(down)), float(scale))
            for (place, (down, up, scale)), each in zip(adapters.items(), hidden, strict=True)
        }
        none = next(iter(own.values()))._replace(rank=extent(0))
        updates.append(tuple(own.get(place, none) for place in range(3)))
        parts = len(hidden[0])
    return tuple(updates) or None, kernels.Ranks(len(updates), most, 16 if most <= 16 else 32, parts)


def _launch(
    kernel: Any,
    rows: torch.Tensor,
    layers: Sequence[Layer],
    linears: Any,
    tile: kernels.Tile,
    blocks: _Blocks,
    *more: Any,
) -> None:
    first, (updates, ranks) = layers[0], _updates(rows, layers)
    sizes = [2 * first.size] if kernel is kernels.project_gated else [each.size for each in layers]
    grid = (sum(ceil_div(size, tile.outputs) for size in sizes), ceil_div(tile.depth, tile.span))
    constants = (type(each)(*map(tl.constexpr, each)) for each in (_storage(first, tile), ranks, tile))
    launch = Launch(kernel, rows.device, grid, size=Size(4, blocks.registers, tile.overlaps, fuses=True))
    launch(rows, len(rows), linears, updates, first.quantisation and first.quantisation.codebook, *more, *constants)


def _into(
    outs: list[torch.Tensor], rows: torch.Tensor, layers: Sequence[Layer], tile: kernels.Tile, blocks: _Blocks
) -> list[torch.Tensor]:
    linears = (_linears(layers, outs) * 3)[:3]  # no program gets a repeat
    _launch(kernels.project, rows, layers, linears, tile, blocks)
    return outs


def _in_parts(rows: torch.Tensor, layers: Sequence[Layer], tile: kernels.Tile, blocks: _Blocks) -> list[torch.Tensor]:
    parts = ceil_div(tile.depth, tile.span)
    outs = [rows.new_empty(parts, len(rows), each.size, dtype=torch.float32) for each in layers]
    return _into(outs, rows, layers, tile, blocks)


def _rows(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.reshape(-1, inputs.shape[-1]).contiguous()


def project(inputs: torch.Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> list[torch.Tensor]:
    """Applies one to three layers that `fit_one_launch`."""
    rows, outs = _rows(inputs), [inputs.new_empty(*inputs.shape[:-1], each.size, dtype=dtype) for each in layers]
    blocks = _blocks(rows, layers[0], wide=False)
    return _into(outs, rows, layers, _tile(rows, layers, blocks, 1, wide=False), blocks)


def project_in_parts(inputs: torch.Tensor, layer: Layer) -> torch.Tensor:
    """A split-K GEMM, which gives a layer with few outputs more programs. Sum the float32 result over dim 0."""
    rows = _rows(inputs)
    blocks = _blocks(rows, layer, wide=True)
    room = blocks.resident * profile_of(rows.device).multiprocessors
    parts = max(min(round(room * blocks.outputs / layer.size), blocks.parts), 1)
    (out,) = _in_parts(rows, [layer], _tile(rows, [layer], blocks, parts, wide=True), blocks)
    return out.view(-1, *inputs.shape[:-1], layer.size)


def project_gated(inputs: torch.Tensor, gates: Layer, ups: Layer, dtype: torch.dtype, *, gelu: bool) -> torch.Tensor:
    rows, out, pair = _rows(inputs), inputs.new_empty(*inputs.shape[:-1], gates.size, dtype=dtype), (gates, ups)
    blocks = _blocks(rows, gates, wide=True)
    apart = Long((ups.weight.data_ptr() - gates.weight.data_ptr()) // 16)
    tile = _tile(rows, pair, blocks, 1, wide=True)
    _launch(kernels.project_gated, rows, pair, _linears(pair, (out, out)), tile, blocks, apart, gelu)
    return out
