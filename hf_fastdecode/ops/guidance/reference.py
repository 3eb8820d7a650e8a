"""The reference for `kernels/sampling/guidance.py`."""

import torch

from . import Mix


def guide(logits: torch.Tensor, mix: Mix) -> torch.Tensor:
    """Float32 scores for the first half of the rows. The second half are their unconditional ones."""
    given, plain = logits.chunk(2)
    given, plain = given.float(), plain if mix.normalises and mix.rounds else plain.float()
    if mix.normalises:
        given, plain = given.log_softmax(-1), plain.log_softmax(-1)
    return mix.scale * (given - plain) + plain
