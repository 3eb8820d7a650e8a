"""The model's keyword inputs, which `generate()` has repeated for every beam or sample before a loop starts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import compat
from ..cache import stock_caches
from .quirks import Family

# What a decode step does not read: arguments of the loop, a trainer's targets, the inputs of the prefill and the
# encoder, and requests for outputs that this loop is only chosen when nobody gets to see.
_UNREAD = (
    *("tokenizer", "assistant_tokenizer", "use_cache", "logits_to_keep", "labels", "shift_labels"),
    *("num_items_in_batch", "inputs_embeds", "input_features", "output_attentions", "output_hidden_states"),
)
_PADDING, _NOT_PLAIN = -1, -2  # in place of ids


class Names(NamedTuple):
    """Of the inputs that the KV cache stands for."""

    cache: str
    mask: str
    positions: str
    encoder_mask: str | None


def names_of(model: Any, family: Family, inputs: dict[str, Any]) -> Names:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    encoder_mask = "attention_mask" if prefix and family.masks_encoder else None
    return Names(compat.cache_key(inputs) or "", f"{prefix}attention_mask", f"{prefix}position_ids", encoder_mask)


def _cache_obstacle(model: Any, cache: Any, use_cache: bool) -> str | None:
    if cache is None or not use_cache:
        return "`use_cache` is off, in the call or in a config (pass `use_cache=True`)"
    if bool(model.config.is_encoder_decoder) != hasattr(cache, "cross_attention_cache"):
        return f"the cache is a {type(cache).__name__}, which is not this model's kind"
    return stock_caches.obstacle(cache)


def input_obstacles(model: Any, family: Family, inputs: dict[str, Any], rows: int) -> Iterator[str]:
    """The inputs that a decode step would read, other than those that the KV cache stands for."""
    names = names_of(model, family, inputs)
    if obstacle := _cache_obstacle(model, inputs.get(names.cache), bool(inputs.get("use_cache"))):
        yield obstacle
    encoded = ("encoder_outputs", "attention_mask") if model.config.is_encoder_decoder else ()
    for name, value in inputs.items():
        if name in (names.cache, *_UNREAD) or value is None or value is False or (type(value) is dict and not value):
            continue
        if name in (names.mask, names.positions, names.encoder_mask):
            if value.ndim != 2 or len(value) != rows:
                yield f"`{name}` has the shape {tuple(value.shape)}"
            elif name == names.encoder_mask and not value.any(1).all():
                yield "a row of `attention_mask` hides the whole input"
        elif name not in encoded and (name != "token_type_ids" or not family.typed_tokens or value.any()):
            remedy = " (tokenise with `return_token_type_ids=False`, if the model needs none)"
            yield f"`{name}` was given" + remedy * (name == "token_type_ids" and not family.typed_tokens)


def plain_prompts(model: Any, family: Family, inputs: dict[str, Any], ids: torch.Tensor) -> list[bytes] | None:
    """Each row's ids without its padding, if they are all that the prefill reads: text, padded on the left."""
    names, limit = names_of(model, family, inputs), getattr(model.config, family.limit or "", None)
    cache, mask, positions = (inputs.get(name) for name in names[:3])
    if model.config.is_encoder_decoder or inputs.get("inputs_embeds") is not None:
        return None
    if cache is None or not cache.layers or cache.get_seq_length() or not 0 < ids.shape[1] < (limit or np.inf):
        return None
    if any(each is not None and each.shape != ids.shape for each in (mask, positions)):
        return None
    is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device, torch.bool)
    stated = torch.arange(ids.shape[1], device=ids.device) if positions is None else positions.to(ids.device)
    is_plain = (is_real.cumsum(1) - stated == 1) | ~is_real
    is_plain &= ids.clamp(0, model.config.get_text_config(decoder=True).vocab_size - 1) == ids
    tokens = ids.long().where(is_real, _PADDING).where(is_plain, _NOT_PLAIN).cpu().numpy()  # in one transfer
    is_token = tokens > _PADDING
    paddings = is_token.argmax(1)
    if tokens.min() == _NOT_PLAIN or np.count_nonzero(is_token) != tokens.size - paddings.sum():
        return None
    return [row[padding:].tobytes() for row, padding in zip(tokens, paddings.tolist(), strict=True)]


def first_rows(inputs: dict[str, Any], names: Names, rows_per_prompt: int) -> dict[str, Any]:
    """The inputs with one row per prompt."""

    def thinned(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim > 1:
            return value[::rows_per_prompt].contiguous()
        return value

    if rows_per_prompt == 1:
        return dict(inputs)
    compact = {name: thinned(value) for name, value in inputs.items()}
    compact[names.cache] = stock_caches.first_rows(inputs[names.cache], rows_per_prompt)
    if (encoded := inputs.get("encoder_outputs")) is not None:
        compact["encoder_outputs"] = type(encoded)(**{name: thinned(value) for name, value in encoded.items()})
    return compact
