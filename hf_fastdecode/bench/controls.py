"""What per-row settings, every penalty, log-probs and a long history add to the sampling step."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..ops.state import Draw
from ..processors import FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper
from . import logits as sources
from .cells import VOCAB
from .report import Row
from .step import start_ours, stock_processors
from .timing import check, gpu_time, wall_times

add_options = sources.add_options


def _everything(batch: int, vocab: int) -> list[Any]:
    """Settings that differ from row to row, around those of the plain step."""
    spread = torch.linspace(0.9, 1.1, batch)
    penalties = FusedPenaltyLogitsProcessor(
        1.1 * spread,
        0.3 * spread,
        0.1 * spread,
        logit_bias=[{(row * 97 + 1009 * index) % vocab: 1.0 for index in range(8)} for row in range(batch)],
        min_length=[10**6 * (row % 2) for row in range(batch)],
        eos_token_id=0,
    )
    return [penalties, FusedSamplingLogitsWarper(0.7 * spread, (50 * spread).round(), 0.9 * spread, 0.01 * spread)]


def _measure(arguments: argparse.Namespace, device: torch.device, batch: int) -> Row:
    vocab = arguments.vocab or VOCAB
    logits, processors = sources.make("real", batch, vocab, arguments, device), _everything(batch, vocab)
    short, long = (sources.history(batch, length, vocab, device) for length in (1024, 32768))
    for ids in (short, long):  # stock has no such settings, so the processors, then its draw, stand in
        torch.manual_seed(0)
        expected = torch.multinomial(processors[1](ids, processors[0](ids, logits.float())).softmax(-1), 1)[:, 0]
        torch.manual_seed(0)
        drawn: Any = start_ours(processors, logits, ids, Draw(logprobs="raw"))()
        check(torch.equal(drawn, expected), f"per-row settings at batch {batch}")

    full = Draw(seeds=torch.arange(2 * batch, device=device).view(batch, 2), logprobs="raw")
    starts: list[Any] = [
        functools.partial(start_ours, stock_processors(50), logits, short, Draw()),
        functools.partial(start_ours, processors, logits, short, full),
        functools.partial(start_ours, processors, logits, long, full),
    ]
    row: Row = {"batch": batch, "vocab": vocab}
    times: dict[str, list[Any]] = {
        "wall": wall_times(starts, arguments.rounds, device),
        "gpu": [gpu_time(start, arguments.rounds, device) for start in starts],
    }
    for clock, (plain, everything, longer) in times.items():
        row[f"plain_{clock}_us"] = plain
        row[f"everything_over_plain_{clock}"] = everything and plain and everything / plain
        row[f"32k_over_1k_{clock}"] = longer and everything and longer / everything
    return row


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    batches = arguments.batch or ([1, 8] if device.type == "cpu" else [1, 32, 128, 512])
    return [functools.partial(_measure, arguments, device, batch) for batch in batches]
