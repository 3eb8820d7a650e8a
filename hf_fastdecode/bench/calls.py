"""Many chat calls of random batch sizes and lengths on a newly patched model, so that every capture counts."""

import argparse
import functools
import random
from collections.abc import Callable

import torch

from ..commands import positive_int, timed
from ..patching import last_run, patch
from . import memory
from .generate import check_work
from .report import Row
from .workloads import Work, add_model_option, models


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    parser.add_argument("--calls", type=positive_int, default=200, metavar="N", help="(%(default)s)")
    parser.add_argument("--tokens", type=positive_int, default=128, metavar="N", help="most new tokens (%(default)s)")


def _measure(arguments: argparse.Namespace, device: torch.device, name: str) -> Row:
    """Stock makes the first `--rounds` calls twice. Its total is estimated from the steps of the second time."""
    draw, most = random.Random(0), arguments.tokens
    batches = arguments.batch or range(1, 33)
    works = [
        Work(name, draw.choice(batches), "chat", draw.randint(1, 4 * most), draw.randint(-(-most // 8), most))
        for _ in range(arguments.calls)
    ]
    pair = models(name, device)
    patch(pair.ours, strict=True, prefix_cache=False)
    ours, replayed = 0.0, 0
    kept: list[float | None] = []
    for index, work in enumerate(works, 1):
        ours += timed(work.call(pair.ours, ours=True), device)[1]
        replayed += getattr(last_run(pair.ours), "cuda_graph", False)
        if 4 * index // len(works) > len(kept):
            kept.append(memory.kept(pair.ours))
    check_work(pair, works[-1])

    sample = works[: arguments.rounds]
    scale = sum(work.new_tokens for work in works) / sum(work.new_tokens for work in sample)
    first, warm = (
        scale * sum(timed(work.call(pair.stock, ours=False), device)[1] for work in sample) for _ in range(2)
    )
    row: Row = {"model": name, "calls": len(works), "replayed": replayed, "our_s": ours}
    row |= {"stock_s": first, "warm_stock_s": warm, "speedup": warm / ours}
    return row | {f"kept_mib_after_{25 * quarter}%": mib for quarter, mib in enumerate(kept, 1)}


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    names = arguments.model or ["llama-3.2-1b" if device.type == "cuda" else "gpt2"]
    return [functools.partial(_measure, arguments, device, name) for name in names]
