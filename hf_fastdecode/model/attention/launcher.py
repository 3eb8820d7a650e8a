"""Launches the attention kernel. Lengths and addresses are in a table on the device, so a graph serves any call."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...cache import cascade
from ...cache.kv_cache import KVCache
from ...cache.pages import PAGE
from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Launch, Size, extent
from ...kernels.model import attention as kernels
from ...kernels.model import pages, prefill_attention, store
from ...kernels.model.vectors import Vectors as Loaded
from ...ops.device_profile import DeviceProfile, profile_of
from ...ops.devices import upload
from ...ops.layers import gain_of
from . import Geometry, Query, Vectors

_MOST_RESIDENT = 4  # programs on one multiprocessor, of any tiling


class _Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int
    resident: int  # programs on one multiprocessor
    precision: str = "ieee"


# By the width of a head. The first that fits the card's shared memory is taken.
_PREFILL_TILINGS = {
    64: [_Tiling(64, 128, 5, 4, 0), _Tiling(64, 64, 3, 4, 0)],
    128: [_Tiling(64, 64, 5, 4, 0), _Tiling(64, 64, 3, 4, 0), _Tiling(64, 32, 3, 4, 0)],
    256: [_Tiling(64, 32, 5, 4, 0), _Tiling(64, 16, 3, 4, 0)],
    512: [_Tiling(32, 16, 3, 8, 0), _Tiling(32, 16, 1, 8, 0)],
}


def _without_tensor_cores(queries: int, width: int) -> _Tiling:
    """Such products need many more registers, and padding costs as much as a query."""
    tile = min(max(queries, 2), 16, 4096 // width)
    return _Tiling(tile, max(min(2048 // width, 64), 16), 1, 4 if width <= 256 else 8, 4 if width <= 64 else 2)


def _tiling(card: DeviceProfile, queries: int, width: int, itemsize: int, heads: int, *, half: bool) -> _Tiling:
    """Tiles as large as the registers hold. `heads` are those of all segments."""
    if not card.has_tensor_cores:
        return _without_tensor_cores(queries, width)
    if not half and width == 128:  # three products of TF32 halves
        return _Tiling(16, 64, 1, 4, 2, "tf32x3")
    if not half:
        return _without_tensor_cores(16, width)._replace(queries=16)
    tile = max(min(queries, 64, 8192 // width), 16)
    keys, cells, room = min(2**15 // width, 256) // itemsize, tile * width, card.multiprocessors
    if cells > 4096:
        return _Tiling(tile, max(keys // 2, 16), 2, 8, 2)
    # With few programs, shorter blocks can be dealt out more widely. With many, more of them fit the chip at once.
    if tile == 16 and not room // 8 < heads <= 3 * room:
        keys = min(keys, 64)
    return _Tiling(tile, keys, 2, 4, 3 if cells <= 1024 else 2)


def _prefill_tiling(card: DeviceProfile, width: int, itemsize: int, *, half: bool) -> _Tiling:
    """For long runs of one row's tokens. They are bound by arithmetic, and fill the chip with no splitting."""
    if INTERPRETED:  # which pays for each program
        return _Tiling(256, 64, 1, 4, 0)
    if not card.has_tensor_cores:
        return _without_tensor_cores(16, width)._replace(resident=0)
    if not half:
        return _Tiling(max(min(4096 // width, 64), 16), 32 if width <= 128 else 16, 1, 4 if width <= 256 else 8, 0)
    # A block's page addresses take stages of their own, so 5 stages hold 3 blocks, and 3 hold 2.
    for tiling in _PREFILL_TILINGS[max(width, 64)]:
        if (2 * tiling.queries + (tiling.stages + 1) * tiling.keys * itemsize) * width <= card.shared_bytes - 3072:
            break
    return tiling


def _spans(mask: torch.Tensor) -> torch.Tensor:
    live = mask.view(torch.uint8)
    return torch.stack([live.argmax(1), live.shape[1] - live.flip(1).argmax(1)], 1)


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _vectors(vectors: Vectors | None) -> Loaded:
    if vectors is None:
        return Loaded(None, None, None, None, gain_of(None), None, None, None)
    values, norm, cos, sin = vectors
    values = values if values.stride(2) == 1 else values.contiguous()
    return Loaded(
        *(values, extent(values.stride(0)), extent(values.stride(1))),
        *(None if norm is None else float(norm.epsilon), gain_of(norm)),
        *(_dense(cos), _dense(sin), None if cos is None else tl.constexpr(cos.shape[1])),
    )


class Attention:
    """It holds only the addresses of the bound KV cache, so a kept graph does not keep that cache alive."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry, self._device, self._card = geometry, device, profile_of(device)
        self._stored = torch.empty(1, dtype=next((each.dtype for each in geometry.layers), None), device=device)
        self.clock = geometry.new_clock(device)
        self._table = self.clock.new_zeros(len(geometry.layers), len(pages.Entry._fields))
        self._tickets = torch.zeros(_MOST_RESIDENT * self._card.multiprocessors, dtype=torch.int32, device=device)
        self._records = self.clock.new_empty(0, 2)
        self._pointed_at: list[torch.Tensor] = []
        self._spans: dict[int, torch.Tensor] = {}  # by the address of a mask of the bound cache

    def _imported_fields(self, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor) -> tuple[int, ...]:
        """The last six of an `Entry`."""
        if mask.data_ptr() not in self._spans:
            self._spans[mask.data_ptr()] = _spans(mask)
        spans = self._spans[mask.data_ptr()]
        return keys.data_ptr(), values.data_ptr(), keys.shape[2], mask.data_ptr(), mask.shape[1], spans.data_ptr()

    def bind(self, kv: KVCache, segments: np.ndarray) -> None:
        """The kernel may read the table while the launch before it still runs, so that one must not have written it."""
        if not kv.layers:
            return
        addresses = [pool.addresses[table].ravel() for pool, table in zip(kv.pools, kv.tables, strict=True)]
        members, segments = (
            (segments, cascade.grouped(segments)) if self._geometry.cascades else (segments[:0], segments)
        )
        lists = upload(np.concatenate([segments.ravel(), *addresses, members.ravel()]), self._device)
        self._pointed_at, self._spans = [lists], {}
        common = pages.Entry(
            segments=lists.data_ptr(),
            live=len(segments),
            tokens=segments[:, pages.COUNT.value].sum(),
            width=kv.tables.shape[2],
            indirection=kv.indirection.data_ptr(),
            capacity=kv.indirection.shape[1],
            members=lists.data_ptr() + lists.nbytes - members.nbytes,
        )
        entries = np.tile(np.array(common, np.int64), (len(kv.layers), 1))
        if kv.homes:
            layers, (pools, places) = list(kv.homes), np.array(list(kv.homes.values())).T
            entries[layers, pages.PAGES.value] = lists.data_ptr() + segments.nbytes + pools * kv.tables[0].nbytes
            entries[layers, pages.OFFSET.value] = places * np.array([pool.layer_bytes for pool in kv.pools])[pools]
        for layer, imported in kv.imported.items():
            entries[layer, pages.KEYS.value :] = self._imported_fields(*imported)
        self._table.copy_(upload(entries, self._device))

    def record(self, scores: list[torch.Tensor]) -> None:
        places = upload(np.array([(each.data_ptr(), each.shape[2] - 1) for each in scores]), self._device)
        with torch.inference_mode(False):
            self._records = self._records if len(self._records) else self.clock.new_empty(places.shape)
        self._records.copy_(places)

    def unbind(self) -> None:
        self._pointed_at, self._spans = [], {}

    def _shape(self, query: Query, heads: int) -> tuple[pages.Shape, _Tiling]:
        geometry, card, half = self._geometry, self._card, query.dtype != torch.float32
        group, dim, whole = query.shape[1] // heads, query.shape[2], query.queries.values.shape[2]
        width, queries = max(triton.next_power_of_2(dim), 16), triton.next_power_of_2(geometry.share * group)
        segments = ceil_div(geometry.segments, geometry.share) if geometry.cascades else geometry.segments
        if geometry.causal:
            tiling = _prefill_tiling(card, width, self._stored.itemsize, half=half)
        else:
            tiling = _tiling(card, queries, width, self._stored.itemsize, segments * heads, half=half)
        used, size = min(queries, tiling.queries), whole * self._stored.itemsize
        resident = tiling.resident and card.resident(tiling.resident, tiling.warps, 2 * tiling.keys * size)
        touched = ceil_div(tiling.queries, group) + bool(tiling.queries % group)
        return pages.Shape(
            share=geometry.share,
            verifies=geometry.verifies,
            cascades=geometry.cascades,
            imported=geometry.imported,
            heads=heads,
            group=group,
            dim=dim,
            width=width,
            tail=whole - dim,
            tail_width=max(triton.next_power_of_2(whole - dim), 16),
            tile=tiling.queries,
            used=used,
            beams=1 if geometry.causal or geometry.verifies else min(touched, geometry.share),
            block=tiling.keys,
            stages=tiling.stages,
            precision=tiling.precision,
            resident=resident * card.multiprocessors,
            merged=max(min(4096 // (used * width), 8), 1),
            page=PAGE,
            vector_bytes=size,
            alignment=math.gcd(16, size),
            overlaps=card.overlaps and not geometry.causal,
            stored=self._stored,
        ), tiling

    def __call__(self, layer: int, query: Query) -> torch.Tensor:
        device, geometry, entry = self._device, self._geometry, self._table[layer]
        shape, tiling = self._shape(query, geometry.layers[layer].heads)
        constants = pages.Shape._make([*map(tl.constexpr, shape[:-1]), self._stored])
        queries, keys, values = map(_vectors, query[:3])
        rule = kernels.Scores(
            scale=float(query.scale),
            first=query.first,
            window=query.window,
            chunked=query.chunked,
            softcap=None if query.softcap is None else float(query.softcap),
            bias=_dense(query.bias),
            bias_width=None if query.bias is None else query.bias.shape[1],
            sinks=_dense(query.sinks),
            record=None if query.record is None else self._records[query.record],
        )
        work = geometry.segments * shape.heads * ceil_div(shape.share * shape.group, shape.tile)
        out = torch.empty(query.shape, dtype=query.dtype, device=device)
        if geometry.causal:
            if not query.is_stored:
                grid = (geometry.segments * shape.heads, ceil_div(shape.share, store.STORED_TOKENS.value))
                Launch(store.store_tokens, device, grid)(keys, values, entry, constants)
            launch = Launch(prefill_attention.attend_causally, device, (work, 1), size=Size(tiling.warps, fuses=True))
            launch(queries, out, len(out), entry, rule, constants)
            return out

        splitting = min(shape.resident, work * kernels.MOST_SPLITS.value)
        parts = torch.empty(max(splitting, 1), 2 * shape.used * shape.width, dtype=torch.float32, device=device)
        grows = geometry.layers[layer].grows
        launch = Launch(
            kernels.attend, device, (max(work, splitting), 1), size=Size(tiling.warps, None, shape.overlaps)
        )
        launch(queries, keys, values, out, len(out), entry, self.clock, parts, self._tickets, rule, constants, grows)
        return out
