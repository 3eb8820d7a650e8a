"""The model's keyword inputs, which `generate()` has repeated for every beam or sample before a loop starts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import compat
from . import caches
from .families import Family

# What a decode step does not read: arguments of the loop, a trainer's targets, the inputs of the prefill and the
# encoder, and requests for outputs that this loop is only chosen when nobody gets to see.
_UNREAD = (
    *("tokenizer", "assistant_tokenizer", "use_cache", "logits_to_keep", "labels", "shift_labels"),
    *("num_items_in_batch", "inputs_embeds", "input_features", "output_attentions", "output_hidden_states"),
)


class Names(NamedTuple):
    """Of the inputs that the store stands for."""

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
    return caches.obstacle(cache)


def input_obstacles(model: Any, family: Family, inputs: dict[str, Any], rows: int) -> Iterator[str]:
    """The inputs that a decode step would read, other than those that the store stands for."""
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


def first_copies(inputs: dict[str, Any], names: Names, copies: int) -> dict[str, Any]:
    """The inputs with one row per item."""

    def thinned(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim > 1:
            return value[::copies].contiguous()
        return value

    if copies == 1:
        return dict(inputs)
    compact = {name: thinned(value) for name, value in inputs.items()}
    compact[names.cache] = caches.first_copies(inputs[names.cache], copies)
    if (encoded := inputs.get("encoder_outputs")) is not None:
        compact["encoder_outputs"] = type(encoded)(**{name: thinned(value) for name, value in encoded.items()})
    return compact
