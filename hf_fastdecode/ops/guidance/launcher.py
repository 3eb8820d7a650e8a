"""Launches the kernels of classifier-free guidance."""

import torch

from ...kernels.failures import KernelUnavailable
from ...kernels.language import ceil_div
from ...kernels.launch import Launch, extent
from ...kernels.sampling import guidance as kernels
from ..checks import KERNEL_DTYPES
from . import Mix, reference


def guide(logits: torch.Tensor, mix: Mix) -> torch.Tensor:
    if logits.dtype not in KERNEL_DTYPES or logits.stride(1) != 1:
        return reference.guide(logits, mix)
    (rows, vocab), device, summaries = logits.shape, logits.device, None
    blocks, given = ceil_div(vocab, kernels.BLOCK.value), (logits, extent(logits.stride(0)), vocab)
    out = logits.new_empty(rows // 2, vocab, dtype=torch.float32)
    try:
        if mix.normalises:
            summaries = out.new_empty(rows, blocks, 2)
            Launch(kernels.summarise_blocks, device, (rows, blocks))(*given, summaries)
        Launch(kernels.guide, device, (rows // 2, blocks))(*given, summaries, out, float(mix.scale), mix.rounds)
    except KernelUnavailable:
        return reference.guide(logits, mix)
    return out
