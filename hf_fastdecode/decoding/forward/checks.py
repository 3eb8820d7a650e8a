"""What can only be checked after the prefill. Each check raises `Unsupported`."""

import torch

from ...ops.key_values import KeyValues
from .families import Unsupported
from .guards import uses_tf32

_WIDEST_HEAD = 256
# How far a new program's logits may lie from the model's own, as a share of their spread. On small pretrained models
# rounding alone gives up to 0.01 in float16 and 0.08 in bfloat16.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


def check_store(store: KeyValues, length: int) -> None:
    """The kernel reads by address, so it must never meet other shapes than these."""
    for layer in store.layers:
        if layer.keys.shape != layer.values.shape or layer.keys.shape[3] > _WIDEST_HEAD:
            raise Unsupported(f"the attention kernel takes keys and values of one size, up to {_WIDEST_HEAD}")
        if len(layer.keys) != store.items:
            raise Unsupported("the encoder's outputs have another batch size than the decoder's inputs")
        if layer.mask.shape != (store.items, length if layer.grows else layer.keys.shape[2]):
            raise Unsupported("the attention mask has another length than the cache")


def check_logits(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """`dtype` is that of the step's products. A float32 bias can make the logits wider."""
    tolerance = _TOLERANCE[torch.float16 if dtype == torch.float32 and uses_tf32() else dtype]
    expected = expected.float()
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    last_bit = torch.finfo(dtype).eps * expected.norm()  # some models' logits lie far from zero
    if not (logits - expected).norm() <= tolerance * spread + last_bit:
        raise Unsupported("a step on the shared cache gave other logits than the model's own")
