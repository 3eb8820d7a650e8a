"""Between transformers' caches and the KV cache."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import compat
from ..ops.devices import upload
from .kv_cache import Borrowed, KVCache, Layer
from .lazy_layers import LazyLayers

Dtypes = tuple[torch.dtype, torch.dtype]  # of a layer's keys and values, which differ under autocast


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _attending(part: Any) -> list[Any]:
    return [layer for layer in part.layers if not compat.holds_nothing(layer)]


def _filled(part: Any) -> list[Any]:
    return [layer for layer in _attending(part) if layer.get_seq_length()]


def obstacle(cache: Any) -> str | None:
    """Why the KV cache cannot stand for this cache."""
    remedy = "leave `cache_implementation` unset, and pass no cache but a `DynamicCache`"
    for part in _parts(cache):
        if type(part) is not DynamicCache:
            return f"the cache is a {type(part).__name__} ({remedy})"
        if part.offloading:
            return f"the cache is offloaded ({remedy})"
        for layer in _attending(part):
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                return f"the cache has a {type(layer).__name__}, which holds other things than keys and values"
            if getattr(layer, "record_past", False) or getattr(layer, "sliding_window", 2) < 2:
                return f"the cache has a {type(layer).__name__} that keeps other positions than usual"
    return None


def tensors_of(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The keys and values of each layer that has any."""
    return [(layer.keys, layer.values) for part in _parts(cache) for layer in _filled(part)]


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [each for pair in tensors_of(cache) for each in pair]


def has_rows(cache: Any, rows: int) -> bool:
    return all(len(each) == rows for each in _tensors(cache))


def has_equal_rows(cache: Any, rows_per_prompt: int) -> bool:
    """Whether the rows of each prompt hold the same."""
    grouped = (each.unflatten(0, (-1, rows_per_prompt)) for each in _tensors(cache))
    return rows_per_prompt == 1 or all(torch.equal(each, each[:, :1].expand_as(each)) for each in grouped)


def _with_layers(cache: Any, change: Callable[[Any], Any]) -> Any:
    other = copy.copy(cache)
    if type(cache) is EncoderDecoderCache:
        other.self_attention_cache, other.cross_attention_cache = (_with_layers(each, change) for each in _parts(cache))
        other.is_updated = dict(cache.is_updated)
    else:
        other.layers = [change(layer) for layer in cache.layers]
    return other


def first_rows(cache: Any, rows_per_prompt: int) -> Any:
    """Another cache, with each prompt's first row."""

    def thinned(layer: Any) -> Any:
        layer = copy.copy(layer)
        if layer.keys is not None and len(layer.keys):
            layer.keys, layer.values = layer.keys[::rows_per_prompt], layer.values[::rows_per_prompt]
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


def windows_of(cache: Any) -> tuple[int | None, ...]:
    return tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)


def layers_of(cache: Any) -> tuple[Layer, ...]:
    """The shapes of a cache that has been prefilled: the decoder's layers, and then those of any cross-attention."""
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in _tensors(cache)))
    return tuple(
        Layer(layer.keys.shape[1], layer.keys.shape[3], dtype, getattr(layer, "sliding_window", None), not is_cross)
        for is_cross, part in enumerate(_parts(cache))
        for layer in _filled(part)
    )


def dtypes_of(cache: Any) -> tuple[Dtypes, ...]:
    return tuple((keys.dtype, values.dtype) for keys, values in tensors_of(cache))


def borrow(cache: Any, masks: list[torch.Tensor | None], dtype: torch.dtype) -> list[Borrowed]:
    """The tensors of a cache that has one row per prompt. `masks` are the decoder's and the encoder's."""
    borrowed = []
    for part, mask in zip(map(_filled, _parts(cache)), masks, strict=False):
        if mask is None:
            mask = part[0].keys.new_ones(len(part[0].keys), part[0].get_seq_length(), dtype=torch.bool)
        mask = mask.to(part[0].keys.device, torch.bool, copy=True, memory_format=torch.contiguous_format)
        for layer in part:
            layer.keys, layer.values = _tight(layer.keys), _tight(layer.values)
            borrowed.append(Borrowed(layer.keys.to(dtype), layer.values.to(dtype), mask))
    return borrowed


class Rectangle(NamedTuple):
    """What stock's cache holds at some point of a call."""

    rows: int
    running: np.ndarray  # those of them that the KV cache has. The others get zeros, as padding does.
    prompt_length: int  # with its padding
    generated: int
    dtypes: tuple[Dtypes, ...]


class _Expansion:
    """Copies layers out of the KV cache, and lets go of what each had borrowed."""

    def __init__(self, kv: KVCache, shape: Rectangle) -> None:
        self._kv, self._shape = kv, shape
        self._readers: dict[int, Callable[[int], torch.Tensor]] = {}

    def _paged(self, index: int, count: int) -> torch.Tensor:
        kv, shape = self._kv, self._shape
        pool, place = kv.homes[index]
        if pool not in self._readers:
            self._readers[pool] = kv.reader(pool, np.arange(len(kv)), kv.prompt_lengths + shape.generated, count)
        both = self._readers[pool](place)
        if len(kv) == shape.rows:
            return both
        return both.new_zeros(2, shape.rows, *both.shape[2:]).index_copy_(1, upload(shape.running, kv.device), both)

    def fill(self, index: int, layer: Any) -> None:
        kv, shape = self._kv, self._shape
        borrowed, window, grows = kv.borrowed.get(index), kv.layers[index].window, kv.layers[index].grows
        length = shape.prompt_length + shape.generated
        kept = length if window is None else min(length, window - 1)
        paged = kept if borrowed is None else min(shape.generated, kept)
        parts = [[each] for each in self._paged(index, paged)] if grows else [[], []]
        for part, prompts in zip(parts, borrowed[:2] if borrowed else (), strict=False):
            prompts = prompts[:, :, prompts.shape[2] - (kept - paged) :] if grows else prompts
            part.insert(0, prompts.repeat_interleave(shape.rows // len(prompts), 0))
        keys, values = (
            (torch.cat(part, 2) if len(part) > 1 else part[0]).contiguous().to(dtype)
            for part, dtype in zip(parts, shape.dtypes[index], strict=True)
        )
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
        kv.borrowed.pop(index, None)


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


def hand_back(kv: KVCache, shape: Rectangle, prefilled: Any, cache: Any, *, lazily: bool) -> None:
    """Makes `cache` hold what stock's would, and uses `kv` up. `prefilled` is the cache that it borrows from, if any.

    Only a cache that nobody has seen yet may be filled `lazily`. Any other keeps its lists and its layer objects.
    """
    indices, expansion = itertools.count(), _Expansion(kv, shape)
    is_paged, prefilled = prefilled is None, cache if prefilled is None else prefilled
    for ours, theirs in zip(_parts(prefilled), _parts(cache), strict=True):
        fills = {}
        for layer in _attending(ours) if is_paged else _filled(ours):
            index = next(indices)
            if is_paged or len(layer.keys) < shape.rows or (shape.generated and kv.layers[index].grows):
                fill = functools.partial(expansion.fill, index, layer)
                if lazily:
                    fills[id(layer)] = _later(fill, kv.device)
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
