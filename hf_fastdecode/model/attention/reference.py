"""Attention with PyTorch ops, segment by segment. It reads lengths on the host, so no graph can hold it."""

import numpy as np
import torch

from ...cache.kv_cache import KVCache, Segment
from . import Geometry, Query


def _rotate(vectors: torch.Tensor, query: Query) -> torch.Tensor:
    vectors = vectors.float()
    if query.cos is None or query.sin is None:
        return vectors
    half = query.cos.shape[1] // 2
    low, high, rest = vectors.tensor_split([half, 2 * half], -1)
    turned = torch.cat([low, high], -1) * query.cos[:, None] + torch.cat([-high, low], -1) * query.sin[:, None]
    return torch.cat([turned, rest], -1)


def _attend(queries: torch.Tensor, stored: torch.Tensor, live: torch.Tensor, query: Query) -> torch.Tensor:
    """`queries` are (row, token, head, group, dim). Unless they attend across, they are the last of the positions."""
    keys, values = stored
    scores = torch.einsum("rthgd,rhld->rhgtl", queries, keys) * query.scale
    if query.softcap is not None:
        scores = (scores / query.softcap).tanh() * query.softcap
    positions = torch.arange(len(live), device=live.device)
    distance = positions[-queries.shape[1] :, None] - positions
    if query.bias is not None:
        last = query.bias.shape[1] - 1
        scores += query.bias[:, last - distance.clamp(0, last)].view(scores.shape[1:])
    if query.keys is not None:
        live = live & (distance >= 0) & (distance < (query.window or len(live)))
    return torch.einsum("rhgtl,rhld->rthgd", scores.masked_fill(~live, -torch.inf).softmax(-1), values)


class Attention:
    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.clock, self._causal = torch.zeros((), dtype=torch.int64, device=device), geometry.causal

    def bind(self, kv: KVCache, segments: np.ndarray) -> None:
        self._kv, self._segments = kv, [Segment(*each) for each in segments.tolist()]

    def unbind(self) -> None:
        vars(self).pop("_kv", None)

    def _places(self, segment: Segment) -> list[np.ndarray]:
        """The row and the position of each of its tokens."""
        members, position = np.arange(segment.tokens), segment.position + int(self.clock)
        return [segment.row + members * (not self._causal), position + members * self._causal]

    def _read(self, layer: int, segment: Segment) -> tuple[torch.Tensor, torch.Tensor]:
        """All that it attends, as (keys or values, row, head, position, dim), and which positions are not padding."""
        kv, (rows, positions) = self._kv, self._places(segment)
        rows, end, stored, live = np.unique(rows), positions[-1] + 1, [], []
        if (borrowed := kv.borrowed.get(layer)) is not None:
            keys, values, mask = (each[segment.prompt] for each in borrowed)
            stored.append(torch.stack([keys, values])[:, None].expand(-1, len(rows), -1, -1, -1))
            live.append(mask[len(mask) - keys.shape[1] :])
        if layer in kv.homes:
            pool, place = kv.homes[layer]
            stored.append(kv.reader(pool, rows, np.full(len(rows), end), end)(place))
            live.append(torch.ones(end, dtype=torch.bool, device=kv.device))
        return torch.cat(stored, 3).float(), torch.cat(live)

    def __call__(self, layer: int, query: Query) -> torch.Tensor:
        if query.keys is not None and query.values is not None:
            rows, positions = np.concatenate([self._places(each) for each in self._segments], 1)
            tokens = [token for each in self._segments for token in range(each.first, each.first + each.tokens)]
            new = torch.stack([_rotate(query.keys, query), query.values.float()], 1)
            self._kv.write(layer, rows, positions, new[tokens])
        queries = _rotate(query.queries, query).unflatten(1, (self._kv.layers[layer].heads, -1))
        out = torch.zeros_like(queries, dtype=query.dtype, memory_format=torch.contiguous_format)
        with torch.autocast(queries.device.type, enabled=False):
            for segment in self._segments:
                stored, live = self._read(layer, segment)
                own = slice(segment.first, segment.first + segment.tokens)
                out[own] = _attend(queries[own].unflatten(0, (stored.shape[1], -1)), stored, live, query).flatten(0, 1)
        return out.flatten(1, 2)
