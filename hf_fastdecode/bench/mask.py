"""`FusedSamplingLogitsWarper` called on its own, on float32 scores, beside stock's filters and vLLM's mask."""

import argparse
import functools
from collections.abc import Callable

import torch
import transformers as hf

from ..processors import FusedSamplingLogitsWarper
from . import logits as sources
from .cells import Cell, add_options, cells
from .report import Row
from .rivals import vllm_mask
from .step import TEMPERATURE, stock_filters
from .timing import STEPS, Work, check, replay_time, wall_times

__all__ = ["add_options", "cases"]


def _mass_apart(scores: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The most mass in a row that only one of two results keeps, beyond that of the least likely survivor."""
    probabilities = scores.double().softmax(-1)
    edge = probabilities.where(ours.isfinite(), 1.0).amin(1)
    return float((probabilities.where(ours.isfinite() != theirs.isfinite(), 0.0).sum(1) - edge).max())


def _measure(arguments: argparse.Namespace, device: torch.device, cell: Cell) -> Row:
    scores = sources.make(cell.logits, cell.batch, cell.vocab, arguments, device).float() / TEMPERATURE
    stock = functools.partial(hf.LogitsProcessorList(stock_filters(cell.top_k, cell.top_p)), None, scores)
    ours = functools.partial(FusedSamplingLogitsWarper(top_k=cell.top_k, top_p=cell.top_p), None, scores)
    check(_mass_apart(scores, ours(), stock()) < 1e-4, str(cell))
    starts: list[Callable[[], Work]] = [lambda: stock, lambda: ours]
    vllm_gpu, mask = None, vllm_mask(scores, cell.top_k, cell.top_p)
    if mask is not None:
        # It works in place, so each call needs a fresh copy, whose time does not count.
        def start_vllm() -> Work:
            copies = [scores.clone() for _ in range(STEPS + 1)]
            return lambda: mask(copies.pop())

        starts.append(start_vllm)
        both = replay_time(lambda _: mask(scores.clone()), arguments.rounds, device, STEPS)
        copy = replay_time(lambda _: scores.clone(), arguments.rounds, device, STEPS)
        vllm_gpu = both and copy and both - copy
    stock_wall, our_wall, *vllm_wall = wall_times(starts, arguments.rounds, device)
    our_gpu = replay_time(lambda _: ours(), arguments.rounds, device, STEPS)
    return {
        **cell._asdict(),
        "stock_gpu_us": replay_time(lambda _: stock(), 3, device, 4),
        "vllm_gpu_us": vllm_gpu,
        "our_gpu_us": our_gpu,
        "over_vllm": vllm_gpu and our_gpu and vllm_gpu / our_gpu,
        "stock_wall_us": stock_wall,
        "vllm_wall_us": vllm_wall[0] if vllm_wall else None,
        "our_wall_us": our_wall,
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    return [functools.partial(_measure, arguments, device, cell) for cell in cells(arguments, device)]
