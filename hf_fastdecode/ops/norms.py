"""The norms that the kernels compute, and their PyTorch reference."""

from typing import NamedTuple

import torch


class Norm(NamedTuple):
    """An RMS norm or a LayerNorm over the last dimension."""

    epsilon: float
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    centred: bool = False  # whether the mean is taken off
    around_one: bool = False  # whether it multiplies by 1 + weight
    rounds_first: bool = False  # whether it rounds to the inputs' dtype before that

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        values = inputs.float()
        if self.centred:
            values = values - values.mean(-1, keepdim=True)
        values = values * (values.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        if self.weight is not None:
            values = values.to(inputs.dtype).float() if self.rounds_first else values
            values = values * (self.weight.float() + self.around_one)
        return (values if self.bias is None else values + self.bias).to(inputs.dtype)
