"""One sampling step, from bfloat16 logits to a token: repetition penalty, temperature, filter and draw."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from ..decoding.outputs import Outputs
from ..decoding.plan import Plan
from ..decoding.sample_loop import TokenStep
from ..ops import backend
from ..ops.state import Draw
from . import logits as sources
from .report import Row
from .timing import Work, check, gpu_time, wall_times

add_options = sources.add_options

VOCAB = 128256
CELLS = [
    *(("real", batch, VOCAB) for batch in (1, 8, 32, 128, 512)),
    ("real", 32, 50304),
    ("real", 32, 262144),
    *(("flat", batch, VOCAB) for batch in (1, 32, 512)),
]
FILTERS = {"top-k 50, top-p 0.9": 50, "top-p 0.9": 0}


def stock_processors(top_k: int) -> Any:
    first = [hf.RepetitionPenaltyLogitsProcessor(1.1), hf.TemperatureLogitsWarper(0.7)]
    return hf.LogitsProcessorList([*first, *([hf.TopKLogitsWarper(top_k)] if top_k else []), hf.TopPLogitsWarper(0.9)])


def start_ours(processors: Any, logits: torch.Tensor, ids: torch.Tensor, draw: Draw) -> Work:
    """The step as the loop runs it, which also appends the token, counts it and checks for the end."""
    plan = Plan(processors, len(ids), backend.choose(ids.device))
    step = TokenStep(plan, ids, draw, Outputs(hf.GenerationConfig()), end_ids=[logits.shape[1]], pad=0)
    return lambda: step(logits)


def _measure(arguments: argparse.Namespace, device: torch.device, name: str, kind: str, batch: int, vocab: int) -> Row:
    logits, ids = sources.make(kind, batch, vocab, arguments, device), sources.history(batch, 1024, vocab, device)
    processors = stock_processors(FILTERS[name])

    def stock() -> torch.Tensor:
        return torch.multinomial(processors(ids, logits.to(torch.float32, copy=True)).softmax(-1), 1)[:, 0]

    ours = functools.partial(start_ours, processors, logits, ids, Draw())
    drawn: list[Any] = []
    for work in (stock, ours()):
        torch.manual_seed(0)
        drawn.append(work())
    check(torch.equal(*drawn), f"{name} on {kind} logits of shape ({batch}, {vocab})")
    stock_wall, our_wall = wall_times([lambda: stock, ours], arguments.rounds, device)
    return {
        "filter": name,
        "logits": kind,
        "batch": batch,
        "vocab": vocab,
        "stock_wall_us": stock_wall,
        "our_wall_us": our_wall,
        "speedup": stock_wall / our_wall,
        "stock_gpu_us": gpu_time(lambda: stock, arguments.rounds, device, steps=4),
        "our_gpu_us": gpu_time(ours, arguments.rounds, device),
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    cells = CELLS
    if arguments.batch or arguments.vocab or device.type == "cpu":
        cells = list(itertools.product(("real", "flat"), arguments.batch or [1, 8], [arguments.vocab or VOCAB]))
    return [functools.partial(_measure, arguments, device, name, *cell) for name in FILTERS for cell in cells]
