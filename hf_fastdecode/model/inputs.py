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
    given = [each for each in (ids, mask, positions) if each is not None]
    if any(each.shape != ids.shape or each.is_floating_point() for each in given):
        return None
    tokens, *others = torch.stack([each.to(ids.device, torch.int64) for each in given]).cpu().numpy()
    real = np.ones(tokens.shape, bool) if mask is None else others[0] != 0
    paddings = tokens.shape[1] - real.sum(1)
    expected = np.arange(tokens.shape[1]) - paddings[:, None]
    stated = np.arange(tokens.shape[1]) if positions is None else others[-1]
    in_vocabulary = (tokens >= 0) & (tokens < model.config.get_text_config(decoder=True).vocab_size)
    is_plain = np.where(real, (stated == expected) & (expected >= 0), expected < 0) & in_vocabulary
    if not is_plain.all() or not real[:, -1].all():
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
