"""The model's keyword inputs, which `generate()` has repeated for every beam or sample before a loop starts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import cache_api, loops
from ..model import quirks
from ..model.step import EMBEDS, Encoded, Form

TOKENIZERS = ("tokenizer", "assistant_tokenizer")  # which stock's loops pass on to the model, unread
# Arguments of the loop, a trainer's targets, and requests for outputs. None of them changes the logits.
_NO_INPUTS = (
    *(*TOKENIZERS, "use_cache", "logits_to_keep", "labels", "shift_labels"),
    *("num_items_in_batch", "output_attentions", "output_hidden_states"),
)
NO_ORDINARY_CACHE = Fallback(Code.OWN_CACHE, "the model takes none of transformers' ordinary caches")


class Names(NamedTuple):
    """Of the inputs that a step has its own form of."""

    cache: str
    mask: str
    positions: str
    ids: str


def names_of(model: Any, inputs: dict[str, Any]) -> Names:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    own = (f"{prefix}{name}" for name in ("attention_mask", "position_ids", "input_ids"))
    return Names(cache_api.cache_key(inputs) or "", *own)


def others_in(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those that a step is not given."""
    known = (*names_of(model, inputs), *_NO_INPUTS, "encoder_outputs", "attention_mask")
    return {name: value for name, value in inputs.items() if name not in known and value is not None}


def _cache_fallback(model: Any, cache: Any, use_cache: bool) -> Fallback | None:
    if not use_cache:
        return Fallback(Code.CACHE, "`use_cache` is off, in the call or in a config", "pass `use_cache=True`")
    if cache is None:
        return NO_ORDINARY_CACHE
    if bool(model.config.is_encoder_decoder) != hasattr(cache, "cross_attention_cache"):
        return Fallback(Code.CACHE, f"the cache is a {type(cache).__name__}, which is not this model's kind")
    if fallback := stock_caches.fallback_for(cache):
        return fallback
    return _replaced(cache)


def _replaced(cache: Any) -> Fallback | None:
    method = stock_caches.replaced_method(cache)
    return None if method is None else Fallback(Code.CACHE, f"the cache's `{method}` has been replaced")


def own_cache_fallback(cache: Any) -> Fallback | None:
    """For the cache that a prefill has left: why not even modules that run as Python could serve it between pieces."""
    parts = stock_caches.parts_of(cache)
    if not all(isinstance(each, DynamicCache) and not each.offloading for each in parts) or not stock_caches.rows_in(
        cache
    ):
        return NO_ORDINARY_CACHE
    return _replaced(cache)


def input_fallbacks(model: Any, inputs: dict[str, Any], rows: int) -> Iterator[Fallback]:
    names = names_of(model, inputs)
    if fallback := _cache_fallback(model, inputs.get(names.cache), bool(inputs.get("use_cache"))):
        yield fallback
    for name, ranks in ((names.mask, (2,)), (names.positions, (2, 3))):
        if (value := inputs.get(name)) is not None and (value.ndim not in ranks or value.shape[-2] != rows):
            yield Fallback(Code.STEP, f"`{name}` has the shape {tuple(value.shape)}")


def encoder_mask(inputs: dict[str, Any], name: str | None) -> torch.Tensor | None:
    """The mask that the proof has seen reach the cross-attention."""
    return inputs["encoder_outputs"].get("attention_mask") if name == "encoder_outputs" else inputs.get(name or "")


def with_blank_rows_shown(mask: torch.Tensor | None, cache: Any) -> torch.Tensor | None:
    """MusicGen's unconditional rows hide their whole input. Their values are zeros, so any attention gives zeros."""
    if mask is None or mask.ndim != 2 or not (is_hidden := ~mask.any(1, keepdim=True)).any():
        return mask
    values = [each for _, each in stock_caches.tensors_of(cache.cross_attention_cache)]
    return mask if not values or torch.stack(values)[:, is_hidden[:, 0]].any() else (mask != 0) | is_hidden


def check_encoder_mask(mask: torch.Tensor | None, rows: int) -> None:
    if mask is not None and (mask.ndim != 2 or len(mask) != rows):
        raise Unsupported(Fallback(Code.INPUTS, f"`attention_mask` has the shape {tuple(mask.shape)}"))
    if mask is not None and not mask.any(1).all():
        raise Unsupported(Fallback(Code.INPUTS, "a row of `attention_mask` hides the whole input"))


def kinds_in(inputs: dict[str, Any]) -> tuple[Any, ...]:
    """As much of the inputs as decides what a step is given, and whether it reads that."""

    def kind(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape[:-2] if value.ndim == 3 and not value.is_floating_point() else ()
        return value if isinstance(value, bool | int | float | str) else type(value)

    return tuple(
        (name, kind(value)) for name, value in inputs.items() if value is not None and name != "attention_mask"
    )


def inputs_of_a_step(
    model: Any, inputs: dict[str, Any], ids: torch.Tensor, asks: tuple[Any, ...]
) -> tuple[Form, dict[str, Any]]:
    """How stock would call the model after the prefill, and with which other inputs, for two rows. It runs nothing."""
    names, longer = names_of(model, inputs), torch.nn.functional.pad(ids, (0, 1))
    if quirks.cache_drop(model.config):  # which would take a cache that is still empty for one to drop
        inputs = inputs | {names.cache: None}
    prepared = loops.next_inputs(model, longer, loops.carry_over(model, {}, dict(inputs)))
    tokens, positions = prepared.get(names.ids), prepared.get(names.positions)
    if tokens is None or any(each is not None and each.shape[-2:] != (len(ids), 1) for each in (tokens, positions)):
        raise Unsupported(
            Fallback(Code.STEP, "`prepare_inputs_for_generation` gives a step more than each row's last token")
        )
    encoded = None
    if model.config.is_encoder_decoder:
        output = prepared["encoder_outputs"]
        encoded = Encoded(type(output), output[0].shape[-1], output[0].dtype)

    def two_rows(value: Any) -> Any:
        has_rows = isinstance(value, torch.Tensor) and value.shape[:1] == ids.shape[:1]
        return torch.cat([value[:1]] * 2) if has_rows else value

    others = {name: two_rows(value) for name, value in others_in(model, prepared).items() if name != names.cache}
    return Form(None if positions is None else tuple(positions.shape[:-2]), encoded, asks), others


def _is_nothing(model: Any, name: str, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return quirks.marks_images(model.config, name) and not value.any()
    return (value is False and name != "is_causal") or (type(value) is dict and not value)


class Unpadded(NamedTuple):
    """The rows of a decoder's call that are padded on the left, if at all, and that continue no cache."""

    is_real: np.ndarray  # (row, token)
    texts: list[bytes] | None  # each row's ids, if those are all that the prefill reads
    longest: int  # by length or by position
    pad: int  # an id that the padding has


def unpadded(model: Any, inputs: dict[str, Any], ids: torch.Tensor, form: Form) -> Unpadded | None:
    cache, mask, positions = (inputs.get(name) for name in names_of(model, inputs)[:3])
    if model.config.is_encoder_decoder or cache is None or not cache.layers or not stock_caches.is_empty(cache):
        return None
    others = {name for name, each in others_in(model, inputs).items() if not _is_nothing(model, name, each)}
    ids = ids.new_zeros(inputs[EMBEDS].shape[:2]) if EMBEDS in others else ids
    if not ids.shape[1] or any(each is not None and each.shape[-2:] != ids.shape for each in (mask, positions)):
        return None
    if positions is not None and positions.is_floating_point():
        return None
    mask = mask != 0 if mask is not None and mask.is_floating_point() else mask
    given = (each.to(ids.device, torch.int64) for each in (ids, mask, positions) if each is not None)
    tokens, *rest = torch.cat([each.reshape(-1, *ids.shape) for each in given]).cpu().numpy()  # in one transfer
    is_real, columns = np.ones(tokens.shape, bool) if mask is None else rest.pop(0) != 0, np.arange(ids.shape[1])
    paddings = is_real.argmax(1)
    if np.count_nonzero(is_real) != tokens.size - paddings.sum():
        return None
    longest, pad = ids.shape[1] - int(paddings.min()), int(tokens[paddings.argmax(), 0])
    if others and rest:
        return Unpadded(is_real, None, max(longest, *(int(each.max()) + 1 for each in rest)), pad)
    is_odd = (tokens < 0) | (tokens >= model.config.get_text_config(decoder=True).vocab_size)
    for stated in rest or [columns] * (form.axes is not None):
        is_odd |= stated + paddings[:, None] != columns
    if (is_odd & is_real).any():
        return None
    texts = (
        None if others else [row[padding:].tobytes() for row, padding in zip(tokens, paddings.tolist(), strict=True)]
    )
    return Unpadded(is_real, texts, longest, pad)
