"""Attention for one new token a row, with PyTorch ops. It reads lengths on the host, so no graph can hold it."""

import torch

from ..key_values import PAGE, KeyValues, Query


def _rotate(vectors: torch.Tensor, query: Query) -> torch.Tensor:
    vectors = vectors.float()
    if query.cos is None or query.sin is None:
        return vectors
    half = query.cos.shape[1] // 2
    low, high, rest = vectors.tensor_split([half, 2 * half], -1)
    turned = torch.cat([low, high], -1) * query.cos[:, None] + torch.cat([-high, low], -1) * query.sin[:, None]
    return torch.cat([turned, rest], -1)


class Attention:
    def __init__(self, store: KeyValues, items: int) -> None:
        self.step = torch.zeros((), dtype=torch.int64, device=store.layers[0].keys.device)
        self._store = store

    def bind(self, store: KeyValues) -> None:
        self._store = store

    def __call__(self, index: int, query: Query) -> torch.Tensor:
        store = self._store
        layer, rows, step = store.layers[index], store.rows, store.steps
        items, heads, length, dim = layer.keys.shape
        queries = _rotate(query.queries, query)[:rows].view(items, store.copies, heads, -1, dim)
        own = store.generated(index, max(step - (query.window or step + 1) + 1, 0) if layer.grows else step)
        if query.keys is not None and query.values is not None:
            new = torch.stack([_rotate(query.keys, query), query.values.float()])[:, :rows].to(own.dtype)
            page = store.pages[layer.kind][step // PAGE]
            assert page is not None
            page[store.places[index], :, :, :, step % PAGE] = new
            own = torch.cat([own, new[:, :, :, None]], 3)
        count = own.shape[3]
        own_keys, own_values = own.float().view(2, items, store.copies, heads, count, dim)

        with torch.autocast(queries.device.type, enabled=False):
            shared_scores = torch.einsum("ichgd,ihld->ichgl", queries, layer.keys.float())
            scores = torch.cat([shared_scores, queries @ own_keys.mT], -1) * query.scale
            if query.softcap is not None:
                scores = (scores / query.softcap).tanh() * query.softcap
            back = torch.arange(length + step, 0, -1, device=scores.device)
            distance = torch.cat([back[:length], back[len(back) - count + 1 :], back.new_zeros(min(count, 1))])
            if query.bias is not None:
                columns = (query.bias.shape[1] - 1 - distance).clamp(min=0)
                scores += query.bias[:, columns].view(heads, -1, len(columns))
            seen = torch.cat([layer.mask[:, layer.mask.shape[1] - length :], layer.mask.new_ones(items, count)], 1)
            if query.window is not None:
                seen &= distance < query.window
            weights = scores.masked_fill(~seen[:, None, None, None], -torch.inf).softmax(-1)
            mixed = torch.einsum("ichgl,ihld->ichgd", weights[..., :length], layer.values.float())
            mixed += weights[..., length:] @ own_values

        out = query.queries.new_zeros(query.queries.shape, dtype=query.dtype)
        out[:rows] = mixed.reshape(rows, -1, dim)
        return out
