"""Where a call's random numbers come from."""

import torch

from ..ops.devices import to_device
from ..ops.state import Draw
from .keywords import Keywords


def make_draw(keywords: Keywords, do_sample: bool, rows: int, device: torch.device) -> Draw:
    """For `rows` draws a step, shared out evenly among the prompts."""
    greedy: bool | torch.Tensor = not do_sample
    if keywords.greedy is not None:
        greedy = keywords.greedy.repeat_interleave(rows // len(keywords.greedy))
    seed, generator, seeds = keywords.seed, None, None
    if isinstance(seed, torch.Tensor):
        seeds = torch.cartesian_prod(seed, torch.arange(rows // len(seed), device="cpu"))
        seeds = to_device(seeds, device, torch.int64).contiguous()
    elif seed is not None:
        generator = torch.Generator(device).manual_seed(seed)
    return Draw(greedy, generator, seeds, logprobs=keywords.output_logprobs)


def check_sampled(failed: list[bool], step: int, unit: str = "row") -> None:
    if any(failed):
        raise RuntimeError(
            f"Cannot sample {unit} {failed.index(True)} at step {step}: its scores hold NaN or +inf, or are all -inf."
        )
