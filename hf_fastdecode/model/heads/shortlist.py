"""Draft logits from a quarter of an output layer's bytes. In a large vocabulary that layer is most of a draft's time.

A 4-bit copy of the layer scores all ids, and the layer itself then scores a *shortlist* of the best. Rounded scores
alone would change one draft in four, since a hidden state has a few very large entries.
"""

import math
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ...ops import backend
from ...ops.checks import KERNEL_DTYPES
from ...ops.linear import LOWEST_FIRST, UNSIGNED, Format, Layer, Quantisation
from ..formats.weights import Packed

# Ids fall into buckets by `id % LENGTH`, and each bucket's best is listed. That spreads the frequent, low ids evenly.
LENGTH = 512
_LARGEST_CODE = 7.49  # in magnitude, before rounding
FEWEST_BYTES = 2**27  # of a layer. For a smaller one, the further launches would take as long as they save.
_SLICE = 2**13  # ids that are rounded at a time


def _gains_from_one(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.bias is not None or type(layer.weight) is not nn.Parameter:
        return False
    weight = layer.weight
    is_readable = weight.dtype in KERNEL_DTYPES and weight.is_contiguous() and weight.shape[1] % 32 == 0
    return is_readable and weight.nbytes >= FEWEST_BYTES


class Shortlist(nn.Module):
    codes: torch.Tensor
    scales: torch.Tensor
    mean: torch.Tensor  # of the rows. It adds the same to every score, so the codes leave it out.

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        (size, depth), self.training = weight.shape, False
        self.group = math.gcd(depth, 128)
        self.register_buffer("codes", weight.new_empty(size, depth // 8, dtype=torch.int32))
        self.register_buffer("scales", weight.new_empty(size, depth // self.group))
        self.register_buffer("mean", weight.new_empty(depth))

    def round(self, weight: torch.Tensor) -> None:
        """In place, so that graphs stay valid."""
        mean = torch.mean(weight, 0, out=self.mean)
        for first in range(0, len(weight), _SLICE):
            groups = (weight[first : first + _SLICE] - mean).float().unflatten(1, (-1, self.group))
            scales, own = groups.abs().amax(2, keepdim=True) / _LARGEST_CODE, slice(first, first + len(groups))
            codes = ((groups / scales).nan_to_num_().round_() + 8).flatten(1).to(torch.uint8)
            self.codes[own], self.scales[own] = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32), scales[..., 0]

    def forward(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        layer = Layer(self.codes, None, Quantisation(Format(UNSIGNED, 1, self.group, LOWEST_FIRST[4]), self.scales))
        rough = functional.linear(hidden, Packed(layer, hidden.dtype))
        rough, rows = (each.flatten(0, -2).contiguous() for each in (rough, hidden))
        logits = backend.choose(weight.device).ops.drafts.rescore(rough, rows, weight, self.mean, LENGTH)
        return logits.view(*hidden.shape[:-1], -1)


class Shortlists:
    """One for each output layer, for as long as that lives."""

    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[nn.Module, tuple[Shortlist, object, object]]()

    def of(self, layer: nn.Module) -> Shortlist | None:
        """It follows changes of the weight. One through `.data` goes unseen, and then it lists worse ids."""
        if not _gains_from_one(layer):
            return None
        weight: Any = layer.weight
        kind = weight.shape, weight.dtype, weight.device
        version = weight.data_ptr(), weight.is_inference() or weight._version
        own, last_kind, last_version = self._kept.pop(layer, (None, None, None))
        try:
            with torch.inference_mode(False), torch.no_grad():
                if own is None or kind != last_kind:
                    own, last_version = Shortlist(weight), None
                if version != last_version:
                    own.round(weight)
        except torch.OutOfMemoryError:
            return None
        self._kept[layer] = own, kind, version
        return own
