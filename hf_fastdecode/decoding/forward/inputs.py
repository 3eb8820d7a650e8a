"""The model's keyword inputs, which `generate()` has repeated for every beam or sample before a loop starts."""

from typing import Any, NamedTuple

import torch

from ... import compat
from . import caches
from .families import Family, Unsupported

_SETTINGS = ("use_cache", "logits_to_keep")
_PER_ROW = ("attention_mask", "decoder_attention_mask", "position_ids", "decoder_position_ids")


class Names(NamedTuple):
    """Of the decoder's inputs."""

    cache: str
    mask: str
    positions: str


def check_inputs(model: Any, family: Family, inputs: dict[str, Any], rows: int) -> Names:
    """Raises `Unsupported` for an input that a decode step would read, other than those that the store stands for."""
    key, prefix = compat.cache_key(inputs), "decoder_" if model.config.is_encoder_decoder else ""
    if key is None or inputs[key] is None or not inputs.get("use_cache"):
        raise Unsupported("`use_cache` is off")
    caches.check_plain(inputs[key])
    if bool(prefix) != hasattr(inputs[key], "cross_attention_cache"):
        raise Unsupported(f"the cache is a {type(inputs[key]).__name__}, which is not this model's kind")
    for name, value in inputs.items():
        if name in (key, *_SETTINGS) or value is None or value is False or (type(value) is dict and not value):
            continue
        if name in _PER_ROW:
            if value.ndim != 2 or len(value) != rows:
                raise Unsupported(f"`{name}` has the shape {tuple(value.shape)}")
        elif name == "token_type_ids" and family.typed_tokens and not value.any():
            continue
        elif name not in (("encoder_outputs", "inputs_embeds", "input_features") if prefix else ("inputs_embeds",)):
            raise Unsupported(f"`{name}` was given")
    if prefix and inputs.get("attention_mask") is not None and not inputs["attention_mask"].any(1).all():
        raise Unsupported("a row of `attention_mask` hides the whole input")
    return Names(key, f"{prefix}attention_mask", f"{prefix}position_ids")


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
