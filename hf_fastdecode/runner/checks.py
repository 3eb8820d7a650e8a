"""What can only be checked once the model's own forward has run. Each check raises `Unsupported`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..cache.kv_cache import KVCache
from ..fallbacks import Code, Fallback, Unsupported
from ..model.survey import uses_tf32

# How far a step's logits may lie from the model's own, as a share of their spread. On small pretrained models
# rounding alone gives up to 0.01 in float16 and 0.08 in bfloat16.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25, torch.float8_e4m3fn: 0.25}


def check_imported(kv: KVCache, length: int) -> None:
    """The kernel reads by address, so it must never meet other shapes than these."""
    for layer, (keys, values, mask) in zip(kv.layers, kv.imported.values(), strict=True):
        if keys.shape != values.shape:
            raise Unsupported(Fallback(Code.STEP, "the attention kernel takes keys and values of one size"))
        if len(keys) != len(kv.imported[0].keys):
            raise Unsupported(
                Fallback(Code.INPUTS, "the encoder's outputs have another batch size than the decoder's inputs")
            )
        if mask.shape != (len(keys), length if layer.grows else keys.shape[2]):
            raise Unsupported(Fallback(Code.INPUTS, "the attention mask has another length than the cache"))


class _Nudged(TorchFunctionMode):
    """Moves every other result of a linear layer by its last bit, or by that of FP8 if inputs are rounded to that."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._least = torch.finfo(dtype).eps if dtype.itemsize == 1 else 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.nn.functional.linear, torch.addmm):
            result[..., ::2] *= 1 + max(torch.finfo(result.dtype).eps, self._least)
        return result


def check_logits(logits: torch.Tensor, expected: torch.Tensor, again: Callable[[], Any], dtype: torch.dtype) -> None:
    """`again` computes the `expected` ones once more. `dtype` is that of the step's products.

    Some models blow rounding up, as untrained ones with sharp attention do. They may differ by what it does to them.
    """
    if not expected.isfinite().all():
        raise Unsupported(
            Fallback(Code.NOT_FINITE, "the logits are not finite, so a new graph could not be checked against them")
        )
    tolerance = _TOLERANCE[torch.float16 if dtype == torch.float32 and uses_tf32() else dtype]
    expected = expected.float()
    spread, distance = (expected - expected.mean(1, keepdim=True)).norm(), (logits - expected).norm()
    last_bit = min(torch.finfo(dtype).eps, 2**-7) * expected.norm()  # some models' logits lie far from zero
    if distance <= tolerance * spread + last_bit:
        return
    with _Nudged(dtype):
        nudged = again()
    if not distance <= 1.25 * (nudged - expected).norm():
        raise Unsupported(Fallback(Code.STEP, "a step on the shared cache gave other logits than the model's own"))
