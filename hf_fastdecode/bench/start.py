"""A new process's first calls, each timed once. For a new machine's, point TRITON_CACHE_DIR at an empty folder."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..commands import timed
from ..patching import last_run, patch
from .logits import history
from .report import Row
from .workloads import CHAT, build_model

# Rows, prompt tokens, new tokens and settings.
CALLS: dict[str, tuple[int, int, int, dict[str, Any]]] = {
    "first answer": (1, 40, 256, CHAT),
    "the same again": (1, 40, 256, CHAT),
    "longer prompt": (1, 700, 64, CHAT),
    "greedy": (1, 40, 64, {}),
    "batch of 8": (8, 150, 64, CHAT),
    "batch of 50, rows end": (50, 150, 64, {"do_sample": True, "top_k": 0, "eos_token_id": list(range(2000, 7000))}),
    "4 samples": (2, 40, 64, CHAT | {"num_return_sequences": 4}),
    "4 beams": (2, 40, 64, {"num_beams": 4}),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="llama-3.2-1b", metavar="NAME", help="as for `generate` (%(default)s)")
    parser.add_argument("--stock", action="store_true", help="time the calls unpatched instead")


def _generate(model: Any, rows: int, length: int, new_tokens: int, settings: dict[str, Any]) -> None:
    ids = history(rows, length, model.config.get_text_config().vocab_size, model.device)
    keywords = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "eos_token_id": None} | settings
    model.generate(ids, max_new_tokens=new_tokens, **keywords)


def _measure(model: Any, name: str, *, patches: bool) -> Row:
    _, seconds = timed(lambda: _generate(patch(model) if patches else model, *CALLS[name]), model.device)
    return {"call": name, "s": seconds, "replayed": getattr(last_run(model), "cuda_graph", False)}


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    model = build_model(arguments.model, device)
    _generate(model, 1, 8, 2, CHAT)  # CUDA's own start-up, which every program pays
    return [
        functools.partial(_measure, model, name, patches=not index and not arguments.stock)
        for index, name in enumerate(CALLS)
    ]
