"""What a model's functions were found to compute, when they were called on test inputs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..ops.experts import Gate

if TYPE_CHECKING:
    from .fusions.recognition import Activation, Normalisation, Rope
    from .patched.masks import Rule
    from .patched.variants import Variant


Key = Any  # a function, and all that its result may depend on


@dataclass
class Observations:
    """Kept with a model's graphs, for as long as its guards hold.

    None means that no kernel computes the same.
    """

    attention_variants: "dict[Key, Variant]" = field(default_factory=dict)
    # Some functions build one mask, and others one for each kind of layer.
    mask_rules: "dict[Key, Rule | dict[str, Rule | None] | None]" = field(default_factory=dict)
    mla_expansions: dict[Key, tuple[int, int] | None] = field(default_factory=dict)  # heads, and a key's size
    moe_gates: dict[Key, Gate | None] = field(default_factory=dict)
    leaf_modules: "dict[Key, Normalisation | Activation | None]" = field(default_factory=dict)
    rope_functions: "dict[Key, Rope | None]" = field(default_factory=dict)
    convolution_has_silu: dict[Key, bool | None] = field(default_factory=dict)
    is_delta_rule: dict[Key, bool] = field(default_factory=dict)
    is_scan: dict[Key, bool] = field(default_factory=dict)
    codebooks: dict[Key, tuple[float, ...]] = field(default_factory=dict)  # of bitsandbytes' 4-bit formats
    pinned_rope_buffers: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)  # see `rope.pinned`
