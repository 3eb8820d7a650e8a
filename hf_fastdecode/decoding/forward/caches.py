"""Between transformers' caches and the shared store."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ... import compat
from ...ops.key_values import KeyValues, Layer
from .families import Unsupported


def _expanded(layer: Any) -> Any:
    state = vars(layer)
    state["keys"], state["values"] = state["_expand"]()
    layer.__class__ = type(layer).__base__
    del state["_expand"], state["_length"]
    return layer


def _compact(ordinary: type) -> type:
    """A cache layer whose rows are still in the store. Touching or copying it makes it an `ordinary` one."""

    def expanding(name: str) -> property:
        return property(
            lambda layer: getattr(_expanded(layer), name), lambda layer, value: setattr(_expanded(layer), name, value)
        )

    members = {
        "keys": expanding("keys"),
        "values": expanding("values"),
        "get_seq_length": lambda layer: layer._length,
        "__reduce_ex__": lambda layer, protocol: _expanded(layer).__reduce_ex__(protocol),
        compat.LAYER_TYPE: None,  # or transformers would register the class
    }
    return type(f"Compact{ordinary.__name__}", (ordinary,), members)


_COMPACT: dict[type, type] = {each: _compact(each) for each in (DynamicLayer, DynamicSlidingWindowLayer)}


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _filled(part: Any) -> list[Any]:
    return [layer for layer in part.layers if layer.get_seq_length()]


def check_plain(cache: Any) -> None:
    for part in _parts(cache):
        if type(part) is not DynamicCache:
            raise Unsupported(f"the cache is a {type(part).__name__}")
        if part.offloading:
            raise Unsupported("the cache is offloaded")
        for layer in part.layers:
            known = type(layer) in (*_COMPACT, *_COMPACT.values())
            if not known or getattr(layer, "record_past", False) or getattr(layer, "sliding_window", 2) < 2:
                raise Unsupported(f"the cache has a {type(layer).__name__} that keeps other positions than usual")


def has_equal_copies(cache: Any, rows: int, copies: int) -> bool:
    """Whether the rows of each item hold the same. Raises if the cache is not one for these rows."""
    tensors = [each for part in _parts(cache) for layer in _filled(part) for each in (layer.keys, layer.values)]
    if any(len(each) != rows for each in tensors):
        raise Unsupported("the cache that was passed in has another number of rows")
    if copies == 1:
        return True
    grouped = (each.unflatten(0, (-1, copies)) for each in tensors)
    return all(torch.equal(each, each[:, :1].expand_as(each)) for each in grouped)


def _with_layers(cache: Any, change: Callable[[Any], Any]) -> Any:
    other = copy.copy(cache)
    if type(cache) is EncoderDecoderCache:
        other.self_attention_cache, other.cross_attention_cache = (_with_layers(each, change) for each in _parts(cache))
        other.is_updated = dict(cache.is_updated)
    else:
        other.layers = [change(layer) for layer in cache.layers]
    return other


def first_copies(cache: Any, copies: int) -> Any:
    """Another cache, with each item's first row."""

    def thinned(layer: Any) -> Any:
        layer = copy.copy(layer)
        if layer.get_seq_length():
            layer.keys, layer.values = layer.keys[::copies], layer.values[::copies]
        return layer

    return _with_layers(cache, thinned)


def read_only(cache: Any) -> Any:
    """A cache for one step, which leaves this one as it is and never holds a second copy of it."""

    def forgetful(layer: Any) -> Any:
        other = copy.copy(layer)
        other.update = lambda *args, **kwargs: copy.copy(layer).update(*args, **kwargs)
        return other

    return _with_layers(cache, forgetful)


def _tight(tensor: torch.Tensor) -> torch.Tensor:
    """A sliding layer holds a view of the whole prompt."""
    is_tight = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_tight else tensor.clone(memory_format=torch.contiguous_format)


def store_of(cache: Any, masks: list[torch.Tensor | None], copies: int, *, reorders: bool) -> KeyValues:
    """Takes over the tensors of a cache that has one row per item. `masks` are the decoder's and the encoder's."""
    filled = [_filled(part) for part in _parts(cache)]
    dtypes = {each.dtype for part in filled for layer in part for each in (layer.keys, layer.values)}
    dtype = functools.reduce(torch.promote_types, dtypes)  # they differ under autocast
    layers = []
    for part, mask in zip(filled, masks, strict=False):
        if mask is None:
            mask = part[0].keys.new_ones(len(part[0].keys), part[0].get_seq_length(), dtype=torch.bool)
        mask = mask.to(part[0].keys.device, torch.bool, copy=True, memory_format=torch.contiguous_format)
        for layer in part:
            layer.keys, layer.values = _tight(layer.keys), _tight(layer.values)
            window = getattr(layer, "sliding_window", None)
            layers.append(Layer(layer.keys.to(dtype), layer.values.to(dtype), mask, part is filled[0], window))
    return KeyValues(layers, copies, reorders=reorders)


def _expand(store: KeyValues, index: int, dtypes: tuple[torch.dtype, torch.dtype]) -> list[torch.Tensor]:
    return [tensor.to(dtype) for tensor, dtype in zip(store.expand(index), dtypes, strict=True)]


def hand_back(store: KeyValues, prefilled: Any, cache: Any) -> None:
    """Makes `cache` hold what stock's would by now. The store, which was made of `prefilled`, is then its own."""
    layers = [layer for part in _parts(prefilled) for layer in _filled(part)]
    for index, (layer, stored) in enumerate(zip(layers, store.layers, strict=True)):
        steps = store.steps if stored.grows else 0
        if steps or store.copies > 1:
            length, state = layer.get_seq_length() + steps, vars(layer)
            expand = functools.partial(_expand, store, index, (state.pop("keys").dtype, state.pop("values").dtype))
            state.update(_expand=expand, _length=length)
            if layer.is_sliding:
                layer.cumulative_length = length
            layer.__class__ = _COMPACT[type(layer)]
    for ours, theirs in zip(_parts(prefilled), _parts(cache), strict=True):
        theirs.layers = ours.layers
    if type(cache) is EncoderDecoderCache:
        cache.is_updated = prefilled.is_updated
