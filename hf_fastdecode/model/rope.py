"""Dynamic RoPE and LongRoPE, whose frequencies depend on the sequence's length.

The model's own prefill sets the frequencies. Replayed steps read a copy of them at a fixed address. At the length where
they would change again, the call falls back to the eager forward.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .observations import Observations

_CHOSEN = ("inv_freq", "max_seq_len_cached")  # how the names of what they choose end


def _kinds(module: Any) -> dict[str | None, str]:
    kinds = vars(module).get("rope_type")
    return kinds if isinstance(kinds, dict) else {None: str(kinds)}


def follows_the_length(module: Any) -> bool:
    return any("dynamic" in kind or kind == "longrope" for kind in _kinds(module).values())


def without_choices(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes or buffers, without those that change with the length."""
    return {name: value for name, value in attributes.items() if not name.endswith(_CHOSEN)}


def frequencies(module: Any) -> dict[str, torch.Tensor]:
    """Copies of those that it has chosen."""
    return {name: buffer.clone() for name, buffer in module._buffers.items() if name.endswith(_CHOSEN)}


def pinned(module: Any, index: int, observations: Observations) -> dict[str, torch.Tensor]:
    """The fixed copies of the frequencies of the model's `index`th such module."""
    with torch.inference_mode(False):
        if index not in observations.pinned_rope_buffers:
            observations.pinned_rope_buffers[index] = frequencies(module)
    return observations.pinned_rope_buffers[index]


def _limits(module: Any, furthest: int) -> Iterator[int]:
    for layers, kind in _kinds(module).items():
        if "dynamic" in kind:
            yield getattr(module, f"{layers}_max_seq_len_cached", module.max_seq_len_cached)
        elif kind == "longrope":
            settings = module.config.rope_parameters
            switch = (settings if layers is None else settings[layers])["original_max_position_embeddings"]
            if furthest <= switch:
                yield switch


def limit(modules: list[Any], furthest: int) -> float:
    """After a prefill up to `furthest`, the position at which their frequencies would change next."""
    return min((limit for module in modules for limit in _limits(module, furthest)), default=math.inf)
