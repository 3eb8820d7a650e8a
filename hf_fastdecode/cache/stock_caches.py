"""Inspects transformers' caches, imports them into the KV cache, and fills them from it again."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache

from ..fallbacks import Code, Fallback
from ..hf import as_shipped, cache_api
from ..ops.devices import upload
from .kv_cache import ImportedKV, KVCache
from .lazy_layers import LazyLayers
from .pages import Layer
from .states import Recurrence, State, packed, state_in

Dtypes = tuple[torch.dtype, torch.dtype]  # of a layer's keys and values, which differ under autocast


def parts_of(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _attending(part: Any) -> list[Any]:
    return [layer for layer in part.layers if cache_api.holds_keys(layer)]


def _filled(part: Any) -> list[Any]:
    return [layer for layer in _attending(part) if layer.get_seq_length()]


def fallback_for(cache: Any) -> Fallback | None:
    """Why the paged KV cache cannot replace this cache, if it cannot."""
    remedy = "leave `cache_implementation` unset, and pass no cache but a `DynamicCache`"
    for part in parts_of(cache):
        if type(part) is not DynamicCache:
            return Fallback(Code.CACHE, f"the cache is a {type(part).__name__}", remedy)
        if part.offloading:
            return Fallback(Code.CACHE, "the cache is offloaded", remedy)
        for layer in part.layers:
            if not cache_api.is_ordinary(layer) or (cache_api.is_recurrent(layer) and part is not cache):
                return Fallback(
                    Code.OWN_CACHE,
                    f"the cache has a {type(layer).__name__}, which holds more than keys, values and states",
                )
            if getattr(layer, "record_past", False) or getattr(layer, "sliding_window", 2) < 2:
                return Fallback(
                    Code.CACHE, f"the cache has a {type(layer).__name__} that keeps other positions than usual"
                )
    return None


def holders_of(cache: Any) -> list[Any]:
    """The cache, and its self-attention and cross-attention parts if it has those."""
    return [cache, *parts_of(cache)] if type(cache) is EncoderDecoderCache else [cache]


def objects_of(cache: Any) -> list[Any]:
    """Those, and all their layers."""
    return [*holders_of(cache), *(layer for part in parts_of(cache) for layer in part.layers)]


def growing_layers(cache: Any) -> list[Any]:
    """Those to which a step adds keys."""
    return _filled(parts_of(cache)[0])


def replaced_method(cache: Any) -> str | None:
    """Names a method of the cache that the user has replaced, and that a replayed step would skip."""
    growth = (part.layer_class_to_replicate for part in parts_of(cache))
    objects = [*objects_of(cache), *(object.__new__(cls) for cls in growth if cls is not None)]
    # Objects of one class with the same attributes need one look.
    for each in {(type(each), *vars(each)): each for each in objects}.values():
        if name := as_shipped.replaced_method(each, type(each)):
            return f"{type(each).__name__}.{name}"
    return None


def tensors_of(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The keys and values of each layer that has any."""
    return [(layer.keys, layer.values) for part in parts_of(cache) for layer in _filled(part)]


def is_recurrent(cache: Any) -> bool:
    return any(map(cache_api.is_recurrent, parts_of(cache)[0].layers))


def length_of(cache: Any) -> int:
    """0 if no layer holds keys."""
    return next((layer.get_seq_length() for layer in _filled(parts_of(cache)[0])), 0)


def is_empty(cache: Any) -> bool:
    return not length_of(cache) and not states_of(cache)


def states_of(cache: Any) -> dict[State, torch.Tensor]:
    return {
        State(index, kind, key, tuple(tensor.shape[1:]), tensor.dtype): tensor
        for index, layer in enumerate(parts_of(cache)[0].layers)
        if cache_api.is_recurrent(layer)
        for kind in cache_api.KINDS_OF_STATE
        for key, tensor in getattr(layer, kind).items()
        if tensor is not None
    }


def recurrence_of(cache: Any) -> Recurrence:
    """Of a cache that has been prefilled."""
    keyed = tuple(index for index, layer in enumerate(cache.layers) if layer in _filled(cache))
    flags = (tuple(each.has_previous_state.values()) if cache_api.is_recurrent(each) else None for each in cache.layers)
    return Recurrence(tuple(states_of(cache)), keyed, tuple(flags))


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [*(each for pair in tensors_of(cache) for each in pair), *states_of(cache).values()]


def rows_in(cache: Any) -> int:
    """0 if it holds nothing."""
    return next(map(len, _tensors(cache)), 0)


def has_rows(cache: Any, rows: int) -> bool:
    return all(len(each) == rows for each in _tensors(cache))


def has_equal_rows(cache: Any, rows_per_prompt: int) -> bool:
    """Whether the rows of each prompt hold the same."""
    grouped = (each.unflatten(0, (-1, rows_per_prompt)) for each in _tensors(cache))
    return rows_per_prompt == 1 or all(torch.equal(each, each[:, :1].expand_as(each)) for each in grouped)


def _with_layers(cache: Any, change: Callable[[Any], Any]) -> Any:
    other = copy.copy(cache)
    if type(cache) is EncoderDecoderCache:
        other.self_attention_cache, other.cross_attention_cache = (
            _with_layers(each, change) for each in parts_of(cache)
        )
        other.is_updated = dict(cache.is_updated)
    else:
        other.layers = [change(layer) for layer in cache.layers]
    return other


def _own_copy(layer: Any, stride: int = 1) -> Any:
    """A copy of a layer. Recurrent states change in place, so they are cloned, with every `stride`th row."""
    layer = copy.copy(layer)
    for name, value in vars(layer).items() if cache_api.is_recurrent(layer) else ():
        if name in cache_api.KINDS_OF_STATE:
            setattr(layer, name, {key: None if each is None else each[::stride].clone() for key, each in value.items()})
        elif type(value) is dict or name == cache_api.COUNT_OF_TOKENS:
            setattr(layer, name, copy.deepcopy(value))
    return layer


def first_rows(cache: Any, rows_per_prompt: int) -> Any:
    """Another cache, with each prompt's first row."""

    def deduplicated(layer: Any) -> Any:
        layer = _own_copy(layer, rows_per_prompt)
        if cache_api.holds_keys(layer) and layer.keys is not None and len(layer.keys):
            layer.keys, layer.values = layer.keys[::rows_per_prompt], layer.values[::rows_per_prompt]
        return layer

    return _with_layers(cache, deduplicated)


def read_only(cache: Any) -> Any:
    """A cache for one step, which leaves this one as it is and never holds a second copy of its keys and values."""

    def forgetful(layer: Any) -> Any:
        other = _own_copy(layer)
        other.update = lambda *args, **kwargs: copy.copy(layer).update(*args, **kwargs)
        return other

    return _with_layers(cache, forgetful)


def _tight(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in contiguous memory of just its size. A sliding layer's keys are a view of the whole prompt's."""
    is_tight = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_tight else tensor.clone(memory_format=torch.contiguous_format)


def windows_of(cache: Any) -> tuple[int | None, ...]:
    return tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)


def layers_of(cache: Any, *, latent: bool = False) -> tuple[Layer, ...]:
    """The shapes of a cache that has been prefilled: the decoder's layers, and then those of any cross-attention."""
    dtype = functools.reduce(torch.promote_types, itertools.chain(*dtypes_of(cache)), torch.bool)

    def shape(layer: Any, grows: bool) -> Layer:
        (heads, dim), window = layer.keys.shape[1::2], getattr(layer, "sliding_window", None)
        return Layer(heads, dim + latent * layer.values.shape[3], dtype, window, grows, latent * dim)

    return tuple(shape(layer, not is_cross) for is_cross, part in enumerate(parts_of(cache)) for layer in _filled(part))


def dtypes_of(cache: Any) -> tuple[Dtypes, ...]:
    return tuple((keys.dtype, values.dtype) for keys, values in tensors_of(cache))


def import_kv(cache: Any, masks: list[torch.Tensor | None], layers: tuple[Layer, ...]) -> list[ImportedKV]:
    """The tensors of a cache that has one row per prompt. `masks` are the decoder's and the encoder's."""
    imported: list[ImportedKV] = []
    for part, mask in zip(map(_filled, parts_of(cache) if layers else ()), masks, strict=False):
        if mask is None:
            mask = part[0].keys.new_ones(len(part[0].keys), part[0].get_seq_length(), dtype=torch.bool)
        mask = mask.to(part[0].keys.device, torch.bool, copy=True, memory_format=torch.contiguous_format)
        for layer in part:
            dtype, latent = layers[0].dtype, layers[len(imported)].latent
            if latent:
                keys = values = torch.cat([layer.keys, layer.values], 3).to(dtype)
                layer.keys, layer.values = keys[..., :latent].to(layer.keys), keys[..., latent:].to(layer.values)
            else:
                layer.keys, layer.values = _tight(layer.keys), _tight(layer.values)
                keys, values = layer.keys.to(dtype), layer.values.to(dtype)
            imported.append(ImportedKV(keys, values, mask))
    return imported


def put_states(cache: Any, states: Iterable[State], tensors: Iterable[torch.Tensor | None]) -> None:
    for state, tensor in zip(states, tensors, strict=False):
        getattr(cache.layers[state.layer], state.kind)[state.key] = tensor


def drop_states(cache: Any) -> None:
    put_states(cache, states_of(cache), itertools.repeat(None))


def import_states(cache: Any) -> torch.Tensor | None:
    """Moves them into a slot for each row. The cache keeps views of those."""
    if not (tensors := states_of(cache)):
        return None
    slots = packed(states := tuple(tensors), list(tensors.values()))
    put_states(cache, states, (state_in(slots, states, index) for index in range(len(states))))
    return slots


def count_tokens(cache: Any, tokens: int) -> None:
    for layer in cache.layers:
        cache_api.count_tokens(layer, tokens)


def blank(cache: Any, length: int) -> Any:
    """Empties a recurrent cache of this length. Its layers stay as a prefill leaves them, for `hand_back` to fill."""
    count_tokens(cache, -length)
    drop_states(cache)
    for layer in _filled(cache):
        layer.keys, layer.values = layer.keys[:0].clone(), layer.values[:0].clone()
    return cache


class PaddedBatch(NamedTuple):
    """What stock's cache holds at some point of a call."""

    rows: int
    running: np.ndarray  # those of them that the KV cache has. The others get zeros, as padding does.
    prompt_length: int  # with its padding
    generated: int
    dtypes: tuple[Dtypes, ...]
    keyed: tuple[int, ...] | None  # the layers that hold keys, in a recurrent cache

    def with_all_rows(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        if len(self.running) == self.rows:
            return tensor
        whole = tensor.new_zeros(*tensor.shape[:dim], self.rows, *tensor.shape[dim + 1 :])
        return whole.index_copy_(dim, upload(self.running, tensor.device), tensor)


class _Expansion:
    """Copies layers out of the KV cache in stock's padded layout, and frees each one's imported tensors."""

    def __init__(self, kv: KVCache, shape: PaddedBatch) -> None:
        self._kv, self._shape = kv, shape
        self._readers: dict[int, Callable[[int], torch.Tensor]] = {}

    def _paged(self, index: int, count: int) -> torch.Tensor:
        kv, shape = self._kv, self._shape
        pool, place = kv.homes[index]
        if pool not in self._readers:
            self._readers[pool] = kv.reader(pool, np.arange(len(kv)), kv.origins + shape.generated, count)
        return shape.with_all_rows(self._readers[pool](place), 1)

    def fill(self, index: int, layer: Any) -> None:
        kv, shape = self._kv, self._shape
        imported, window, grows = kv.imported.get(index), kv.layers[index].window, kv.layers[index].grows
        length = shape.prompt_length + shape.generated
        kept = length if window is None else min(length, window - 1)
        paged = kept if imported is None else min(shape.generated, kept)
        parts = [[each] for each in self._paged(index, paged)] if grows else [[], []]
        for part, prompts in zip(parts, imported[:2] if imported else (), strict=False):
            prompts = prompts[:, :, prompts.shape[2] - (kept - paged) :] if grows else prompts
            part.insert(0, prompts.repeat_interleave(shape.rows // len(prompts), 0))
        planes: Any = (torch.cat(part, 2) if len(part) > 1 else part[0] for part in parts)
        if latent := kv.layers[index].latent:
            planes = next(planes).tensor_split([latent], 3)
        keys, values = (each.contiguous().to(dtype) for each, dtype in zip(planes, shape.dtypes[index], strict=True))
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
        kv.imported.pop(index, None)


def _later(fill: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Defers `fill`, which will run in the current inference mode and on the current stream.

    It then synchronises, because whoever reads the cache may be on another stream.
    """
    inference = torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> None:
        with torch.inference_mode(inference), contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            fill()
        if stream is not None:
            stream.synchronize()

    return run


def hand_back(kv: KVCache, shape: PaddedBatch, prefilled: Any, cache: Any, *, lazily: bool) -> None:
    """Fills transformers' `cache` with what stock would have left in it. `kv` cannot be used afterwards.

    `prefilled` is the cache that `kv` was imported from, or a `blank` one, if any. Only a cache that the caller has not
    seen yet may be filled `lazily`, because that replaces its list of layers.
    """
    indices, expansion = itertools.count(), _Expansion(kv, shape)
    is_paged, prefilled = not kv.imported, cache if prefilled is None else prefilled
    if kv.states is not None:
        put_states(prefilled, kv.states.states, (shape.with_all_rows(each, 0) for each in kv.states.take_out()))
        count_tokens(prefilled, shape.generated)
    for ours, theirs in zip(parts_of(prefilled), parts_of(cache), strict=True):
        fills = {}
        if shape.keyed is not None:
            layers = [ours.layers[each] for each in shape.keyed]
        else:
            layers = _attending(ours) if is_paged else _filled(ours)
        for layer in layers:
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
