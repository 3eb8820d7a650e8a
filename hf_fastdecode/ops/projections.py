"""Launches the GEMM kernels. Plain weights and adapters take at most 128 rows, and quantised weights any number."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..kernels.language import ceil_div
from ..kernels.launch import Launch, Long, Size, extent
from ..kernels.model import projection as kernels
from ..kernels.model.products import Tile
from . import tiles
from .device_profile import profile_of
from .linear import INDEX, UNSIGNED, Layer
from .tiles import Blocks, constants, format_of

_PREFETCHED = 2**22  # bytes of weights: what arrives while the kernel before ends
_MOST_HIDDEN = 128  # an adapter's rank times the parts of its first half, all of which every program reads


class _Rows(NamedTuple):
    given: torch.Tensor  # (rows, depth)
    multiplied: torch.Tensor  # the same, or in FP8
    scales: torch.Tensor | None = None


def _rows(inputs: torch.Tensor, layer: Layer) -> _Rows:
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if len(rows) > 1 and tiles.can_round(rows, layer):
        return _Rows(rows, *tiles.rounded(rows))
    return _Rows(rows, rows)


def _unpacks(layer: Layer, rows: int) -> bool:
    """Whether the GEMM is bound by its arithmetic on packed codes."""
    return len(format_of(layer).order) > 1 and rows > 1


def _for_one_row(layer: Layer, size: int, whole: int) -> Blocks | None:
    """Of a quantised layer. None where tensor cores are quicker, with 15 rows of padding."""
    how = layer.quantisation
    assert how is not None
    if how.format.across or how.groups is not None:
        return None
    if layer.is_transposed:
        return Blocks(32, min(whole, 512 if size <= layer.depth else 1024), 1, resident=4)
    if len(how.format.order) < 8:
        return Blocks(8, min(whole, 2048), 1)
    if size > 2**16:  # a vocabulary
        return Blocks(16, min(whole, 2048), 1, 128)
    if 6144 <= size <= 8192:
        return Blocks(16, min(whole, 2048), 1)
    return Blocks(8, min(whole, 4096 if size > 8192 else 2048), 1, 128)


def _for_rows(inputs: torch.Tensor, layer: Layer, size: int, *, wide: bool) -> Blocks:
    """Of a quantised layer. Unpacking is arithmetic, so a multiprocessor needs more programs than for FP8 inputs."""
    rows, format, is_fp8 = len(inputs), format_of(layer), inputs.itemsize == 1
    card = profile_of(inputs.device)
    multiprocessors = card.multiprocessors
    if rows <= 64:
        rows, is_alone = max(triton.next_power_of_2(rows), 16), not wide and size <= 64 * multiprocessors
        if format.codes == UNSIGNED and tiles.can_scale_late(layer) and not (is_alone and layer.is_transposed):
            blocks = Blocks(64, 128, 3, resident=4, parts=8, rows=rows, late=True)
            return blocks._replace(stages=4) if is_alone else blocks
        if layer.is_reordered:  # A stage has a scale and a word of zero points for every weight.
            return Blocks(64, 128 if card.holds_large_tiles else 64, 3, resident=4, parts=8, rows=rows)
        if not is_fp8:
            return Blocks(64, 256 if is_alone else 128, 3, resident=4, parts=8, rows=rows)
        if format.width < layer.depth:
            return Blocks(64, 128, 8 if is_alone else 4, resident=2, rows=rows)
        return Blocks(64, 256, 5 if size <= 64 * multiprocessors else 4, rows=rows)
    if layer.is_reordered:
        return Blocks(64, 64, 3, resident=2, rows=128)
    if rows <= 128 or not card.holds_large_tiles or ceil_div(rows, 256) * ceil_div(size, 128) < 0.7 * multiprocessors:
        return Blocks(128, 128, 4, rows=128, warps=8) if is_fp8 else Blocks(64, 128, 3, resident=2, rows=128)
    if len(format.order) == 1 and format.width < layer.depth:  # Late scales take a second set of sums.
        return Blocks(128, 128, 4 if is_fp8 else 3, rows=128, warps=8)
    if len(format.order) < 8:
        return Blocks(128, 128 if is_fp8 else 64, 3 if is_fp8 else 4, rows=256, warps=8)
    # Two programs to a multiprocessor let one unpack while the other waits for its product.
    if layer.is_transposed and not format.across:
        return Blocks(128, 64, 3, resident=2, rows=128)
    waves = ceil_div(rows, 256) * ceil_div(size, 64) / (2 * multiprocessors)
    if waves < 0.8 * math.ceil(waves) and not format.across:
        return Blocks(64, 128, 2 if format.codes == INDEX else 3, resident=2, rows=128)
    return Blocks(64, 64, 3, resident=2, rows=256)


def _best_blocks(inputs: torch.Tensor, layer: Layer, size: int, *, wide: bool) -> Blocks:
    """On an H100. `wide` tiles read the inputs less often, but there must be enough of them to fill the chip."""
    rows, whole = len(inputs), max(triton.next_power_of_2(inputs.shape[1]), 32)
    if inputs.dtype == torch.float32 and rows > 1:
        return Blocks(64, 64, 3, parts=8) if rows <= 32 else Blocks(32, 64 if rows <= 64 else 32, 3, None, 2, 8)
    if layer.quantisation is not None:
        blocks = _for_one_row(layer, size, whole) if rows == 1 else None
        if rows == 1 and (inputs.dtype == torch.float32 or not profile_of(inputs.device).has_tensor_cores):
            return blocks or Blocks(32, 128, 1, resident=4)
        return blocks or _for_rows(inputs, layer, size, wide=wide)
    if rows == 1:
        # The assembler would space the loads out to save registers. Allowed so many, it issues them together.
        return Blocks(2 if whole >= 2048 else 4, min(whole, 2048), 1, 96)
    stride = 256 // layer.weight.itemsize
    if rows > 64:
        return Blocks(64, stride // 2, 4)
    if wide:
        return Blocks(64, stride, 4 if rows <= 32 else 3)
    return Blocks(32, stride, 6 if rows <= 32 else 4)


def _blocks(inputs: torch.Tensor, layers: Sequence[Layer], *, wide: bool) -> Blocks:
    """With as many stages and programs as the card's shared memory holds."""
    layer, card = layers[0], profile_of(inputs.device)
    blocks = _best_blocks(inputs, layer, sum(each.size for each in layers), wide=wide)
    rows = blocks.rows or (1 if len(inputs) == 1 else min(max(triton.next_power_of_2(len(inputs)), 16), 128))
    if rows == 1:
        return blocks._replace(rows=1)
    stage_bytes = tiles.stage_bytes(inputs, layer, blocks._replace(rows=rows))
    stages = card.stages(blocks.stages, stage_bytes, min(blocks.resident, 2))
    resident = blocks.resident if stages == blocks.stages else card.resident(blocks.resident, 4, stages * stage_bytes)
    return blocks._replace(stages=stages, resident=resident, rows=rows)


def _timing(rows: _Rows, layers: Sequence[Layer], tile: Tile, blocks: Blocks, *, wide: bool) -> kernels.Timing:
    layer, size, is_tiled = layers[0], sum(each.size for each in layers), len(rows.given) > tile.rows
    ahead = _PREFETCHED // (size * ceil_div(tile.depth, tile.span) * layer.weight.itemsize) // 64 * 64
    can_fetch = not (is_tiled or layer.is_transposed) and blocks.warps == 4
    return kernels.Timing(
        overlaps=profile_of(rows.given.device).overlaps,
        ahead=min(ahead, tile.span // len(format_of(layer).order)) if can_fetch else 0,
        admits_early=tile.depth <= size if tile.rows == 1 else not (wide or is_tiled),
        tiled=is_tiled,
    )


def _linears(rows: _Rows, layers: Sequence[Layer], outs: Sequence[torch.Tensor]) -> tuple[kernels.Linear, ...]:
    """A pointer that is never read has the type of one that could be."""
    any_bias = next((each.bias for each in layers if each.bias is not None), outs[0].view(-1))

    def linear(layer: Layer, out: torch.Tensor) -> kernels.Linear:
        bias = (any_bias, 0) if layer.bias is None else (layer.bias, layer.size)
        weight = layer.weight if rows.scales is None else layer.weight.view(rows.multiplied.dtype)
        return kernels.Linear(weight, tiles.scales_of(layer), *bias, out, extent(layer.size))

    return tuple(map(linear, layers, outs))


def _updates(given: torch.Tensor, layers: Sequence[Layer]) -> tuple[Any, kernels.Ranks]:
    """Applies the first half of every adapter, in one launch for all the layers' first adapters, and so on."""
    most = max((len(each.down) for layer in layers for each in layer.adapters), default=0)
    updates, parts = [], 0
    for index in range(max(len(layer.adapters) for layer in layers)):
        adapters = {place: layer.adapters[index] for place, layer in enumerate(layers) if index < len(layer.adapters)}
        downs = [Layer(each.down) for each in adapters.values()]
        blocks = _blocks(given, downs, wide=False)
        blocks = blocks if len(given) == 1 else blocks._replace(outputs=16)
        hidden = _in_parts(_Rows(given, given), downs, blocks, max(min(_MOST_HIDDEN // most, 8), 1), is_first_half=True)
        own = {
            place: kernels.Update(each, up, extent(len(down)), float(scale))
            for (place, (down, up, scale)), each in zip(adapters.items(), hidden, strict=True)
        }
        none = next(iter(own.values()))._replace(rank=extent(0))
        updates.append(tuple(own.get(place, none) for place in range(3)))
        parts = len(hidden[0])
    return tuple(updates) or None, kernels.Ranks(len(updates), most, 16 if most <= 16 else 32, parts)


def _launch(
    rows: _Rows,
    layers: Sequence[Layer],
    outs: Sequence[torch.Tensor],
    blocks: Blocks,
    tile: Tile,
    timing: kernels.Timing,
    *gating: Any,
) -> None:
    first, (updates, ranks), linears = layers[0], _updates(rows.given, layers), _linears(rows, layers, outs)
    kernel, sizes = (kernels.project_gated, [2 * first.size]) if gating else (kernels.project, [x.size for x in layers])
    tile = tile._replace(whole=_unpacks(first, tile.rows) and not any(size % tile.outputs for size in sizes))
    programs = sum(ceil_div(size, tile.outputs) for size in sizes) * ceil_div(len(rows.given), tile.rows)
    grid, card = (programs, ceil_div(tile.depth, tile.span)), profile_of(rows.given.device)
    # Programs that start early take the first room that is free. Those that unpack would then wait for each other.
    is_busy = timing.overlaps and _unpacks(first, tile.rows)
    shared = card.shared_bytes // (ceil_div(grid[0] * grid[1], card.multiprocessors) + 1) + 1024 if is_busy else 0
    size = Size(blocks.warps, blocks.registers, timing.overlaps, fuses=True, shared=shared)
    Launch(kernel, rows.given.device, grid, size=size)(
        kernels.Inputs(rows.multiplied, len(rows.given), rows.scales),
        linears if gating else (linears * 3)[:3],  # no program gets a repeat
        updates,
        *gating,
        tiles.storage_of(first),
        *map(constants, (ranks, tile, timing)),
    )


def _in_parts(
    rows: _Rows, layers: Sequence[Layer], blocks: Blocks, parts: int, *, is_first_half: bool = False
) -> list[torch.Tensor]:
    tile = tiles.tile_of(layers[0], blocks, blocks.rows or 1, parts)
    shape, timing = (ceil_div(tile.depth, tile.span), len(rows.given)), _timing(rows, layers, tile, blocks, wide=True)
    outs = [rows.given.new_empty(*shape, each.size, dtype=torch.float32) for each in layers]
    _launch(rows, layers, outs, blocks, tile, timing._replace(admits_early=timing.admits_early or is_first_half))
    return outs


def _split(rows: _Rows, layers: Sequence[Layer]) -> tuple[Blocks, int]:
    """For a split-K GEMM, with the number of parts that fills the chip."""
    blocks, card = _blocks(rows.multiplied, layers, wide=True), profile_of(rows.given.device)
    room = blocks.resident * card.multiprocessors / ceil_div(len(rows.given), blocks.rows or 1)
    most = max(min(room * blocks.outputs / sum(each.size for each in layers), blocks.parts), 1)
    if not _unpacks(layers[0], len(rows.given)):
        return blocks, round(most)
    # Round down, since a program that is not resident starts only when another ends. Equal parts need no masks.
    turns = layers[0].depth / blocks.stride
    most = max(min(most, turns // 2), 1)
    equal = (each for each in range(math.ceil(0.7 * most), int(most) + 1) if not turns % each)
    return blocks, max(equal, default=int(most))


def _add_parts(parts: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]) -> None:
    sums = tuple(kernels.Sum(each, out, extent(out.numel())) for each, out in zip(parts, outs, strict=True))
    grid = (ceil_div(max(each.numel() for each in outs), kernels.SUMMED.value), len(outs))
    overlaps = profile_of(outs[0].device).overlaps
    launch = Launch(kernels.add_parts, outs[0].device, grid, size=Size(4, overlaps=overlaps))
    launch((sums * 3)[:3], tl.constexpr(len(parts[0])), overlaps)


def project(inputs: torch.Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> list[torch.Tensor]:
    """Applies one to three layers that `fit_one_launch`.

    Packed layers too small to fill the GPU run as a split-K GEMM, which gains more than the launch of its sum costs.
    """
    rows, outs = _rows(inputs, layers[0]), [inputs.new_empty(*inputs.shape[:-1], x.size, dtype=dtype) for x in layers]
    if _unpacks(layers[0], len(rows.given)) and (split := _split(rows, layers))[1] > 1:
        _add_parts(_in_parts(rows, layers, *split), outs)
        return outs
    blocks = _blocks(rows.multiplied, layers, wide=False)
    tile = tiles.tile_of(layers[0], blocks, blocks.rows or 1)
    _launch(rows, layers, outs, blocks, tile, _timing(rows, layers, tile, blocks, wide=False))
    return outs


def project_in_parts(inputs: torch.Tensor, layer: Layer) -> torch.Tensor:
    """A split-K GEMM, which gives a layer with few outputs more programs. Sum the float32 result over dim 0."""
    rows = _rows(inputs, layer)
    (out,) = _in_parts(rows, [layer], *_split(rows, [layer]))
    return out.view(-1, *inputs.shape[:-1], layer.size)


def project_gated(inputs: torch.Tensor, gates: Layer, ups: Layer, dtype: torch.dtype, *, gelu: bool) -> torch.Tensor:
    """The layers must `fit_one_launch`, and have their inputs in order."""
    rows, out, pair = _rows(inputs, gates), inputs.new_empty(*inputs.shape[:-1], gates.size, dtype=dtype), (gates, ups)
    blocks = _blocks(rows.multiplied, pair, wide=True)
    tile = tiles.tile_of(gates, blocks, blocks.rows or 1, is_gated=True)
    apart = Long((ups.weight.data_ptr() - gates.weight.data_ptr()) // 16)
    _launch(rows, pair, (out, out), blocks, tile, _timing(rows, pair, tile, blocks, wide=True), apart, gelu)
    return out
