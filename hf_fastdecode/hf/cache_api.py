"""transformers' caches and their layers, and where its loops keep them."""

import dataclasses
import functools
import types
from typing import Any

import torch
from transformers import cache_utils
from transformers.generation import utils as generation

from . import probes

KINDS_OF_STATE, COUNT_OF_TOKENS = ("conv_states", "recurrent_states"), "cumulative_length_linear"  # of a cache's layer
LENGTHS = ("get_seq_length", "cumulative_length")  # by which a layer tells its length
CONTENTS = frozenset({"keys", "values", *KINDS_OF_STATE, COUNT_OF_TOKENS, "__dict__", "__reduce_ex__"})


def unregistered_subclass(cls: type, namespace: dict[str, Any]) -> type:
    """Of a cache or its layer. An ordinary subclass of a layer would take its place in transformers' tables."""
    return type(cls.__name__, (cls,), {"_layer_type": None, "__module__": cls.__module__, **namespace})


def cache_key(inputs: dict[str, Any]) -> str | None:
    return next((name for name in generation.ALL_CACHE_NAMES if name in inputs), None)


def _has_usual_cache(inputs: dict[str, Any]) -> bool:
    """Every release treats such a cache alike, so no probe need run."""
    return inputs.get(generation.ALL_CACHE_NAMES[0]) is not None


def reordered_cache_key(inputs: dict[str, Any]) -> str | None:
    if _has_usual_cache(inputs) or probes.beam_search().reorders_any_cache:
        return cache_key(inputs)
    return None if inputs.get("past_key_values") is None else "past_key_values"


def returned_cache(cache: Any, inputs: dict[str, Any]) -> Any:
    is_returned = _has_usual_cache(inputs) or probes.beam_search().returns_any_cache
    return cache if is_returned else inputs.get("past_key_values")


def reorders_its_cache(model: Any) -> bool:
    return hasattr(type(model), "_reorder_cache") or "_reorder_cache" in vars(model)


def reorder_cache(model: Any, cache: Any, parents: torch.Tensor) -> Any:
    if hasattr(model, "_reorder_cache"):
        return model._reorder_cache(cache, parents)
    if not hasattr(cache, "reorder_cache"):
        raise ValueError(f"Beam search must reorder the cache, and that of {type(model).__name__} cannot be reordered.")
    cache.reorder_cache(parents)
    return cache


@functools.cache
def cache_field() -> str:
    """The field of a generation's output that holds the cache."""
    names = {field.name for field in dataclasses.fields(generation.GenerateDecoderOnlyOutput)}
    return "cache" if "cache" in names else "past_key_values"


@functools.cache
def _cache_layers(*names: str) -> tuple[Any, ...]:
    """The classes that this release has."""
    return tuple(getattr(cache_utils, name) for name in names if hasattr(cache_utils, name))


def is_ordinary(layer: Any) -> bool:
    """Whether a layer of a cache holds keys and values that grow, or states of one size, or both, or nothing."""
    recurrent = (f"LinearAttention{each}Layer" for each in ("", "AndFullAttention", "AndSlidingWindowAttention"))
    return type(layer) in _cache_layers("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", *recurrent)


def holds_keys(layer: Any) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin)


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, _cache_layers("LinearAttentionLayer"))


def recurrent_layer(entries: dict[str, Any], shapes: dict[str, dict[int, Any]], has_begun: tuple[bool, ...]) -> Any:
    """A layer that has been prefilled. The first two are by kind of state, and their values by a state's key."""
    layer, keys = object.__new__(*_cache_layers("LinearAttentionLayer")), range(len(has_begun))
    vars(layer).update(
        entries,
        **{f"is_{kind}_initialized": {key: key in shapes[kind] for key in keys} for kind in KINDS_OF_STATE},
        **{COUNT_OF_TOKENS: types.SimpleNamespace(add_=lambda tokens: None)},
        number_of_states=len(has_begun),
        has_previous_state=dict(enumerate(has_begun)),
        conv_kernel_size={key: shape[-1] for key, shape in shapes["conv_states"].items()},
        record_past=False,
    )
    return layer


def count_tokens(layer: Any, tokens: int) -> None:
    """Newer recurrent layers keep the length of what their first convolution has seen."""
    if hasattr(layer, COUNT_OF_TOKENS) and layer.is_conv_states_initialized[0]:
        getattr(layer, COUNT_OF_TOKENS).add_(tokens)
