"""Attention for one new token a row, in one launch that a CUDA graph can replay for any later call."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...kernels import attention as kernels
from ...kernels.launch import Launch, Size, can_overlap, ceil_div, extent
from ..devices import id_tensor, multiprocessors
from ..key_values import PAGE, KeyValues, Query

_MOST_SPLITS = 32


class _Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int
    resident: int  # programs on one multiprocessor


def _tiling(queries: int, width: int, stored: torch.Tensor, heads: int, *, half: bool) -> _Tiling:
    """Tiles as large as the registers and 96 KiB of shared memory hold. `heads` are those of all items."""
    if not half:  # these products use no tensor cores, and need many more registers
        return _Tiling(16, max(min(2048 // width, 64), 16), 1, 4, 4 if width <= 64 else 2)
    tile = max(min(queries, 64, 8192 // width), 16)
    keys, cells, room = min(2**15 // width, 256) // stored.itemsize, tile * width, multiprocessors(stored.device)
    if cells > 4096:
        return _Tiling(tile, keys // 2, 2, 8, 2)
    # With few programs, shorter blocks can be dealt out more widely. With many, more of them fit the chip at once.
    if tile == 16 and not room // 8 < heads <= 3 * room:
        keys = min(keys, 64)
    return _Tiling(tile, keys, 2, 4, 3 if cells <= 1024 else 2)


def _spans(mask: torch.Tensor) -> torch.Tensor:
    live = mask.view(torch.uint8)
    return torch.stack([live.argmax(1), live.shape[1] - live.flip(1).argmax(1)], 1)


def _vectors(tensor: torch.Tensor | None) -> kernels.Vectors:
    if tensor is None:
        return kernels.Vectors(None, None, None)
    tensor = tensor if tensor.stride(2) == 1 else tensor.contiguous()
    return kernels.Vectors(tensor, extent(tensor.stride(0)), extent(tensor.stride(1)))


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Attention:
    """For stores with the layers and copies of this one, and at most so many `items`. It keeps no store alive."""

    def __init__(self, store: KeyValues, items: int) -> None:
        like = store.layers[0].keys
        self._items, self._copies, self._stored = items, store.copies, like.new_empty(1)
        self._heads = [layer.keys.shape[1] for layer in store.layers]
        self.step = like.new_zeros((), dtype=torch.int64)  # the caller sets it before each step
        self._table = like.new_zeros(len(store.layers), len(kernels.Entry._fields), dtype=torch.int64)
        self._tickets: dict[int, torch.Tensor] = {}
        self._pointed_at: list[torch.Tensor] = []

    def bind(self, store: KeyValues) -> None:
        """Must be called whenever the store has made room, and before `step` is set.

        The kernel may read the table while the launch before it still runs, so that launch must not be what wrote it.
        """
        device, lineage = self._table.device, store.lineage
        masks = {layer.mask.data_ptr(): layer.mask for layer in store.layers}
        spans = {address: _spans(mask) for address, mask in masks.items()}
        pages = {
            kind: id_tensor([0 if page is None else page.data_ptr() for page in each], device)
            for kind, each in store.pages.items()
        }
        entries = [
            kernels.Entry(
                *(store.items, layer.keys.data_ptr(), layer.values.data_ptr(), layer.keys.shape[2]),
                *(layer.mask.data_ptr(), layer.mask.shape[1], spans[layer.mask.data_ptr()].data_ptr()),
                *((pages[layer.kind].data_ptr(), place) if layer.grows else (0, 0)),
                *((0, 0) if lineage is None else (lineage.data_ptr(), lineage.shape[1])),
            )
            for layer, place in zip(store.layers, store.places, strict=True)
        ]
        self._table.copy_(id_tensor(entries, device))
        self._pointed_at = [*spans.values(), *pages.values()]

    def _shape(self, query: Query, heads: int) -> tuple[kernels.Shape, _Tiling]:
        group, dim = query.queries.shape[1] // heads, query.queries.shape[2]
        width, queries = max(triton.next_power_of_2(dim), 16), triton.next_power_of_2(self._copies * group)
        tiling = _tiling(queries, width, self._stored, self._items * heads, half=query.dtype != torch.float32)
        used, size = min(queries, tiling.queries), dim * self._stored.itemsize
        return kernels.Shape(
            copies=self._copies,
            heads=heads,
            group=group,
            dim=dim,
            turned=0 if query.cos is None else query.cos.shape[1],
            width=width,
            tile=tiling.queries,
            used=used,
            beams=min(ceil_div(tiling.queries, group) + bool(tiling.queries % group), self._copies),
            block=tiling.keys,
            stages=tiling.stages,
            merged=max(min(4096 // (used * width), 8), 1),
            page=PAGE,
            vector_bytes=size,
            alignment=math.gcd(16, size),
            overlaps=can_overlap(self._table.device),
            stored=self._stored,
        ), tiling

    def __call__(self, index: int, query: Query) -> torch.Tensor:
        device, heads = self._table.device, self._heads[index]
        shape, tiling = self._shape(query, heads)
        programs = self._items * heads * ceil_div(self._copies * shape.group, shape.tile)
        splits = max(min(tiling.resident * multiprocessors(device) // programs, _MOST_SPLITS), 1)
        if programs not in self._tickets:
            self._tickets[programs] = torch.zeros(programs, dtype=torch.int32, device=device)
        room = programs * splits if splits > 1 else 1
        parts = torch.empty(room, 2 * shape.used * shape.width, dtype=torch.float32, device=device)
        out = torch.empty(query.queries.shape, dtype=query.dtype, device=device)
        scoring = kernels.Scoring(
            *(float(query.scale), query.window, None if query.softcap is None else float(query.softcap)),
            *(_dense(query.bias), None if query.bias is None else query.bias.shape[1]),
            *(_dense(query.cos), _dense(query.sin)),
        )
        Launch(kernels.attend, device, (programs, splits), size=Size(tiling.warps, overlaps=shape.overlaps))(
            *map(_vectors, query[:3]),
            *(out, self._table[index], self.step, parts, self._tickets[programs]),
            *(scoring, kernels.Shape._make([*map(tl.constexpr, shape[:-1]), self._stored]), query.keys is not None),
        )
        return out
