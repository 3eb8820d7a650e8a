"""Multi-head latent attention (MLA) with weight absorption, so that the cache is never expanded.

The cache holds a latent `c` and a RoPE key `r` for each position. The model would expand them to each head's key (K c,
r) and value V c. Here a query (q, s) becomes (q K, s) instead, all heads attend to (c, r) with `c` as the value, and V
is applied to the result.
"""

from typing import Any

import torch
from torch import nn

from ...fallbacks import UnsupportedStep
from ...hf import attention_api, quantisers
from ..copies import shallow_copy
from ..formats import forwards
from ..formats.weights import dequantised
from ..observations import Observations
from .stand_ins import Opaque, Stored, meaning_of
from .variants import agree, noise, recall


def _expands_as_usual(module: Any, rank: int, turned: int) -> tuple[int, int] | None:
    """The heads, and the size of `K c`, if the module's method does the above on random float32 inputs."""
    projection = getattr(module, attention_api.EXPANSION)
    weight, latents, keys = noise(projection.out_features, rank), noise(2, 1, 3, rank, seed=1), noise(2, 1, 3, turned)
    twin = shallow_copy(module, **{attention_api.EXPANSION: lambda inputs: inputs @ weight.T})
    actual = getattr(type(module), attention_api.EXPAND)(twin, latents, keys)
    heads, size = actual[0].shape[1], actual[0].shape[3] - turned
    both = latents @ weight.view(heads, -1, rank).mT
    expected = torch.cat([both[..., :size], keys.expand(-1, heads, -1, -1)], 3), both[..., size:]
    return (heads, size) if all(map(agree, actual, expected)) else None


def _matrix(projection: Any, like: torch.Tensor) -> torch.Tensor:
    """A linear layer's weight. With an adapter or quantisation, it is found by applying the layer to the identity."""
    if any("bias" in name for name, _ in projection.named_parameters()):
        raise UnsupportedStep("the latent attention's expansion has a bias")
    if (layer := forwards.layer_of(projection)) is not None:
        return dequantised(layer, like.dtype) if layer.quantisation else layer.weight
    if type(projection) is nn.Linear and type(projection.weight) is nn.Parameter:
        return projection.weight
    library = type(projection).__module__.partition(".")[0]
    if type(projection) is not nn.Linear and library not in ("peft", *quantisers.REPLAYED_LIBRARIES):
        raise UnsupportedStep(f"the latent attention is expanded by a {type(projection).__name__}")
    return projection(torch.eye(like.shape[3], dtype=like.dtype, device=like.device)[None])[0].T


def expanded(observations: Observations, module: Any, latents: Any, keys: Any) -> tuple[Opaque, Opaque]:
    """Replaces the module's method that expands latents. The results only record which matrices it would apply."""
    stored = meaning_of(latents)
    if not isinstance(stored, Stored) or stored is not meaning_of(keys) or stored.new is None:
        raise UnsupportedStep("the latent attention expands other latents than those of the cache")
    rank, turned = (each.shape[3] for each in stored.new)
    plain = (each for name, each in vars(module).items() if type(each) in (bool, int, float) and name != "layer_idx")
    key = (type(module), rank, turned, *plain)
    found = recall(observations.mla_expansions, key, lambda: _expands_as_usual(module, rank, turned))
    if found is None:
        raise UnsupportedStep(
            f"`{type(module).__name__}.{attention_api.EXPAND}` computes something that the kernel does not"
        )
    heads, size = found
    both = _matrix(getattr(module, attention_api.EXPANSION), stored.new[0]).unflatten(0, (heads, -1))
    meaning = Stored(stored.layer, stored.new, (both[:, :size], both[:, size:]))
    rows, _, length, _ = latents.shape
    sizes = {"the cached keys": size + turned, "the cached values": both.shape[1] - size}
    first, second = (Opaque(what, meaning, (rows, heads, length, dim), latents) for what, dim in sizes.items())
    return first, second


def absorbed(queries: torch.Tensor, to_keys: torch.Tensor) -> torch.Tensor:
    """From (row, head, token, dim) to the same with the cache's dim."""
    size, (rows, heads, tokens, _) = to_keys.shape[1], queries.shape
    by_head = queries.transpose(0, 1).reshape(heads, rows * tokens, -1)
    latent = torch.bmm(by_head[..., :size].to(to_keys.dtype), to_keys)
    return torch.cat([latent, by_head[..., size:].to(latent.dtype)], 2).view(heads, rows, tokens, -1).transpose(0, 1)


def as_values(mixed: torch.Tensor, to_values: torch.Tensor) -> torch.Tensor:
    """From (token, head, latent) to (token, head, dim)."""
    return torch.bmm(mixed.transpose(0, 1).to(to_values.dtype), to_values.mT).transpose(0, 1)
