"""Between transformers' caches and the shared store."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...ops.key_values import KeyValues, Layer
from .families import Unsupported
from .lazy_layers import LazyLayers


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _filled(part: Any) -> list[Any]:
    return [layer for layer in part.layers if layer.get_seq_length()]


def obstacle(cache: Any) -> str | None:
    """Why the store cannot stand for this cache."""
    remedy = "leave `cache_implementation` unset, and pass no cache but a `DynamicCache`"
    for part in _parts(cache):
        if type(part) is not DynamicCache:
            return f"the cache is a {type(part).__name__} ({remedy})"
        if part.offloading:
            return f"the cache is offloaded ({remedy})"
        for layer in part.layers:
            known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            if not known or getattr(layer, "record_past", False) or getattr(layer, "sliding_window", 2) < 2:
                return f"the cache has a {type(layer).__name__} that keeps other positions than usual"
    return None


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


def _fill(store: KeyValues, index: int, layer: Any, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
    keys, values = store.expand(index)
    layer.keys, layer.values = keys.to(dtypes[0]), values.to(dtypes[1])
    store.release(index)


def _later(fill: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """The same work as it would be done now: in this mode and on this stream, whose memory it reads and frees.

    It then waits, because the reader may be on another stream, and may have waited for this one already.
    """
    inference = torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> None:
        with torch.inference_mode(inference), contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            fill()
        if stream is not None:
            stream.synchronize()

    return run


def hand_back(store: KeyValues, prefilled: Any, cache: Any, *, lazily: bool) -> None:
    """Makes `cache` hold what stock's would by now, and uses up the store, which was made of `prefilled`.

    Only a cache that nobody has seen yet may be filled `lazily`. Any other keeps its lists and its layer objects.
    """
    indices = itertools.count()
    for ours, theirs in zip(_parts(prefilled), _parts(cache), strict=True):
        fills = {}
        for layer in _filled(ours):
            index = next(indices)
            steps = store.steps if store.layers[index].grows else 0
            if steps or store.copies > 1:
                fill = functools.partial(_fill, store, index, layer, (layer.keys.dtype, layer.values.dtype))
                if layer.is_sliding:
                    layer.cumulative_length += steps
                if lazily:
                    fills[id(layer)] = _later(fill, layer.keys.device)
                    del layer.keys, layer.values
                else:
                    fill()
        if lazily:
            theirs.layers = LazyLayers(ours.layers, fills)
        elif ours is not theirs:
            for old, new in zip(theirs.layers, ours.layers, strict=False):
                vars(old).update(vars(new))
            theirs.layers.extend(ours.layers[len(theirs.layers) :])
    if type(cache) is EncoderDecoderCache:
        cache.is_updated.update(prefilled.is_updated)
