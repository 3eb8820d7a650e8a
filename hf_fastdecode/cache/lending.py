"""Lends transformers' cache to the paged KV cache, while other code still holds it and asks for its length."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..hf import cache_api
from . import stock_caches
from .kv_cache import KVCache
from .tripwire import TOUCH, Tripwire


class Loan:
    """Its layers tell their right length. Any other use of what they hold calls `on_touch` first."""

    def __init__(self, cache: Any, kv: KVCache, prefilled: Any, shape: stock_caches.PaddedBatch) -> None:
        """`kv` was imported from `prefilled`, a copy of the `cache`."""
        self.cache, self.kv, self._prefilled, self._shape = cache, kv, prefilled, shape
        self.steps = 0
        self._parts = [(part, part.layers, list(part.layers)) for part in stock_caches.parts_of(cache)]
        self._places = {id(layer): place for place, layer in enumerate(stock_caches.growing_layers(cache))}
        self._lengths = {
            id(each): each.get_seq_length() for *_, own in self._parts for each in own if cache_api.holds_keys(each)
        }
        self._tripwire: Tripwire | None = None

    @classmethod
    def of(cls, cache: Any, new_kv: Callable[..., KVCache], masks: list[Any], beams: int, *, latent: bool) -> "Loan":
        """A search's `beams` must hold the same. `masks` are the decoder's and the encoder's."""
        prefilled = stock_caches.first_rows(cache, beams)
        layers, dtypes = stock_caches.layers_of(prefilled, latent=latent), stock_caches.dtypes_of(prefilled)
        kv, masks = new_kv(layers), [None if each is None else each[::beams] for each in masks]
        keyed = stock_caches.recurrence_of(prefilled).keyed if kv.states else None
        kv.import_kv(stock_caches.import_kv(prefilled, masks, layers), beams, stock_caches.import_states(prefilled))
        stock_caches.drop_states(prefilled)
        shape = stock_caches.PaddedBatch(len(kv), np.arange(len(kv)), stock_caches.length_of(cache), 0, dtypes, keyed)
        return cls(cache, kv, prefilled, shape)

    @property
    def length(self) -> int:
        return self._shape.prompt_length + self.steps

    def is_intact(self) -> bool:
        return all(part.layers is layers and layers == own for part, layers, own in self._parts)

    def watch(self, on_touch: Callable[[], None], updated: Callable[[], frozenset[int]]) -> None:
        """`updated` tells which layers have the keys of a step that is under way."""

        def peek(layer: Any, name: str) -> Any:
            if name not in cache_api.LENGTHS or id(layer) not in self._lengths:
                return TOUCH if name in cache_api.CONTENTS else object.__getattribute__(layer, name)
            place = self._places.get(id(layer))
            length = self._lengths[id(layer)] + (0 if place is None else self.steps + (place in updated()))
            return (lambda *args, **kwargs: length) if name == cache_api.LENGTHS[0] else length

        self._tripwire = Tripwire([each for *_, layers in self._parts for each in layers], on_touch, peek)
        self._tripwire.arm()

    def unwatch(self) -> None:
        if self._tripwire is not None:
            self._tripwire.disarm()
            self._tripwire = None

    def advance(self) -> None:
        self.kv.advance()
        self.steps += 1

    def give_back(self) -> None:
        """With all the steps that are complete."""
        self.unwatch()
        others = [(part, part.layers) for part, *_ in self._parts]
        for part, _, own in self._parts:
            part.layers = list(own)
        try:
            stock_caches.hand_back(
                self.kv, self._shape._replace(generated=self.steps), self._prefilled, self.cache, lazily=False
            )
        finally:
            for part, layers in others:
                part.layers = layers
