"""Draft logits from a quarter of an output layer's bytes. In a large vocabulary that layer is most of a draft's time.

A 4-bit copy of the layer picks a *shortlist* of ids, and the layer itself scores only those. Rounded scores alone would
lose one draft in five, since a hidden state has a few very large entries.
"""

import math
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ...ops.linear import LOWEST_FIRST, UNSIGNED, Format, Layer, Quantisation
from ..formats.weights import Packed

LENGTH = 512  # ids: the best of each residue, so that the frequent ones, which are neighbours, do not compete
FEWEST_BYTES = 2**27  # of a layer. For a smaller one, the further launches would take as long as they save.
_SLICE = 2**13  # ids that are rounded at a time


def logits_of(ids: torch.Tensor, weight: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """Minus infinity for all but each row's `ids`."""
    scores = (weight[ids] @ hidden[..., None])[..., 0]
    return scores.new_full((*ids.shape[:-1], len(weight)), -torch.inf).scatter_(-1, ids, scores)


def _gains_from_one(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.bias is not None or type(layer.weight) is not nn.Parameter:
        return False
    return layer.weight.nbytes >= FEWEST_BYTES and layer.weight.shape[1] % 32 == 0


class Shortlist(nn.Module):
    codes: torch.Tensor
    scales: torch.Tensor
    residues: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        (size, depth), self.training = weight.shape, False
        self.group, rows = math.gcd(depth, 128), -(-size // LENGTH) * LENGTH
        self.register_buffer("codes", weight.new_zeros(rows, depth // 8, dtype=torch.int32))
        self.register_buffer("scales", weight.new_zeros(rows, depth // self.group))
        self.register_buffer("residues", torch.arange(LENGTH, device=weight.device))

    def round(self, weight: torch.Tensor) -> None:
        """In place, so that graphs stay valid. The mean row adds the same to every score, and is left out."""
        mean = weight.mean(0)
        for first in range(0, len(weight), _SLICE):
            groups = (weight[first : first + _SLICE] - mean).float().unflatten(1, (-1, self.group))
            scales, own = groups.abs().amax(2, keepdim=True) / 7.49, slice(first, first + len(groups))
            codes = ((groups / scales).nan_to_num_().round_() + 8).flatten(1).to(torch.uint8)
            self.codes[own], self.scales[own] = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32), scales[..., 0]

    def forward(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        layer = Layer(self.codes, None, Quantisation(Format(UNSIGNED, 1, self.group, LOWEST_FIRST[4]), self.scales))
        best = functional.linear(hidden, Packed(layer, hidden.dtype)).unflatten(-1, (-1, LENGTH)).argmax(-2)
        ids = torch.add(self.residues, best, alpha=LENGTH)
        return logits_of(ids.clamp_(max=len(weight) - 1) if len(weight) % LENGTH else ids, weight, hidden)


class Shortlists:
    """One for each output layer, for as long as that lives."""

    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[nn.Module, tuple[Shortlist, object, object]]()

    def of(self, layer: nn.Module) -> Shortlist | None:
        """It follows the writes that PyTorch counts. After any other, it only picks worse ids."""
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
