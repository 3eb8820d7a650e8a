"""Attention with PyTorch ops, segment by segment. It reads lengths on the host, so no graph can hold it."""

import numpy as np
import torch

from ...cache.kv_cache import KVCache, Segment
from . import Geometry, Query, Vectors


def rotate(vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """RoPE on the first `cos.shape[-1]` dims, in the layout of transformers' `rotate_half`."""
    half = cos.shape[-1] // 2
    low, high, rest = vectors.tensor_split([half, 2 * half], -1)
    return torch.cat([torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin, rest], -1)


def _finished(vectors: Vectors) -> torch.Tensor:
    values, norm, cos, sin = vectors
    values = (values if norm is None else norm(values)).float()
    return values if cos is None or sin is None else rotate(values, cos[:, None], sin[:, None])


def _confine_overflow(values: torch.Tensor, keys: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """As `confine_overflow` in the kernels does, for a cache of this dtype."""
    is_finite = values.to(dtype).isfinite()
    is_sound = is_finite if keys.shape == values.shape else is_finite.all(-1, keepdim=True)
    return values.where(is_finite, 0), keys.where(is_sound, torch.nan)


def _scores(queries: torch.Tensor, keys: torch.Tensor, live: torch.Tensor, origin: int, query: Query) -> torch.Tensor:
    """The scores of (row, token, head, group, dim) `queries`, which in self-attention are the last positions.

    The result is (row, head, group, token, position + 1), and ends with the sink's. Chunks are counted from `origin`.
    """
    scores = torch.einsum("rthgd,rhld->rhgtl", queries, keys) * query.scale
    if query.softcap is not None:
        scores = (scores / query.softcap).tanh() * query.softcap
    positions = torch.arange(len(live), device=live.device)
    own = positions[-queries.shape[1] :, None]
    distance = own - positions
    if query.bias is not None:
        last = query.bias.shape[1] - 1
        scores += query.bias[:, last - distance.clamp(0, last)].view(scores.shape[1:])
    if query.keys is not None or query.window:
        window = query.window or len(live)
        live = live & (distance >= 0) & (distance <= ((own - origin) % window if query.chunked else window - 1))
    scores = torch.nn.functional.pad(scores.masked_fill(~live, -torch.inf), (0, 1), value=-torch.inf)
    if query.sinks is not None:
        scores[..., -1] = query.sinks.view(*scores.shape[1:3], 1)
    return scores


class Attention:
    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.clock, self._follow = geometry.new_clock(device), geometry.causal or geometry.verifies
        self._is_causal = geometry.causal

    def bind(self, kv: KVCache, segments: np.ndarray) -> None:
        self._kv, self._segments = kv, [Segment(*each) for each in segments.tolist()]

    def record(self, scores: list[torch.Tensor]) -> None:
        self._records = scores

    def unbind(self) -> None:
        for name in ("_kv", "_records"):
            vars(self).pop(name, None)

    def _places(self, segment: Segment) -> list[np.ndarray]:
        """The row and the position of each of its tokens."""
        members, clock = np.arange(segment.tokens), self.clock[segment.first] if self.clock.ndim else self.clock
        return [segment.row + members * (not self._follow), segment.position + int(clock) + members * self._follow]

    def _read(self, layer: int, segment: Segment) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values that a segment attends to, as (plane, row, head, position, dim), and their mask."""
        kv, (rows, positions) = self._kv, self._places(segment)
        rows, end, stored, live = np.unique(rows), positions[-1] + 1, [], []
        if (imported := kv.imported.get(layer)) is not None:
            keys, values, mask = (each[segment.prompt] for each in imported)
            stored.append(
                torch.stack([keys, values][: kv.layers[layer].planes])[:, None].expand(-1, len(rows), -1, -1, -1)
            )
            live.append(mask[len(mask) - keys.shape[1] :])
        if layer in kv.homes:
            pool, place = kv.homes[layer]
            stored.append(kv.reader(pool, rows, np.full(len(rows), end), end)(place))
            live.append(torch.ones(end, dtype=torch.bool, device=kv.device))
        return torch.cat(stored, 3).float(), torch.cat(live)

    def _origin(self, layer: int, segment: Segment) -> int:
        """Where its first token stands among the positions that are read. A window may have dropped it."""
        if (imported := self._kv.imported.get(layer)) is None:
            return 0
        return int(imported.mask[segment.prompt].byte().argmax()) - (imported.mask.shape[1] - imported.keys.shape[2])

    def __call__(self, layer: int, query: Query) -> torch.Tensor:
        if query.keys is not None and query.values is not None:
            rows, positions = np.concatenate([self._places(each) for each in self._segments], 1)
            tokens = [token for each in self._segments for token in range(each.first, each.first + each.tokens)]
            keys, values, dtype = _finished(query.keys), _finished(query.values), self._kv.layers[layer].dtype
            if query.latent:
                new = torch.cat(_confine_overflow(keys, values, dtype), 2)[:, None]
            else:
                new = torch.stack(_confine_overflow(values, keys, dtype)[::-1], 1)
            self._kv.write(layer, rows, positions, new[tokens])
        queries = _finished(query.queries).unflatten(1, (self._kv.layers[layer].heads, -1))
        out = queries.new_zeros(*queries.shape[:3], query.shape[2], dtype=query.dtype)
        with torch.autocast(queries.device.type, enabled=False):
            for segment in self._segments:
                stored, live = self._read(layer, segment)
                live[: min(query.first, segment.prompt_length) * (not self._is_causal)] = False
                if query.keys is None and layer in self._kv.homes:  # Nothing has been stored at its own position.
                    stored[..., -1, :], live[-1] = 0, False
                keys, values = stored[0], stored[-1, ..., : query.shape[2]]
                own = slice(segment.first, segment.first + segment.tokens)
                by_row = queries[own].unflatten(0, (len(keys), -1))
                scores = _scores(by_row, keys, live, self._origin(layer, segment), query)
                out[own] = torch.einsum("rhgtl,rhld->rthgd", scores.softmax(-1)[..., :-1], values).flatten(0, 1)
                if query.record is not None:
                    record = self._records[query.record][own]
                    record.copy_(scores[..., -record.shape[2] :].flatten(1, 3))
        return out.flatten(1, 2)
