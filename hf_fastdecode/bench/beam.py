"""One beam step, from bfloat16 logits to the next beams, inside generate() but without the model or its cache."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from transformers.modeling_outputs import CausalLMOutput

from ..beams import FusedBeamScorer
from ..commands import CommandError, positive_int, wait_for
from ..patching import patched
from . import logits as sources
from .report import Row
from .timing import STEPS, Work, check, gpu_time

SHAPES = [(1, 4, 128256), (32, 4, 50304), (32, 4, 128256), (8, 16, 128256), (8, 64, 128256)]


def add_options(parser: argparse.ArgumentParser) -> None:
    sources.add_options(parser)
    parser.add_argument("--beams", type=positive_int, metavar="N", help="in place of the standard widths")


class _Stopwatch(hf.PreTrainedModel, hf.GenerationMixin):
    """A model with fixed logits. It times what the loop does between one forward and preparing the next."""

    def __init__(self, logits: torch.Tensor) -> None:
        super().__init__(hf.PretrainedConfig(vocab_size=logits.shape[1]))
        self.anchor = torch.nn.Parameter(logits.new_zeros(1))
        self.logits = logits[:, None]
        self.seconds: list[float] = []
        self.starts: list[float] = []

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **_: Any) -> dict[str, Any]:
        wait_for(input_ids.device)
        if self.starts:
            self.seconds.append(time.perf_counter() - self.starts[-1])
        return {}

    def forward(self, return_dict: bool = True) -> Any:
        output = CausalLMOutput(logits=self.logits)
        self.starts.append(time.perf_counter())
        return output

    def search(self, prompt: torch.Tensor, beams: int, **options: Any) -> Any:
        self.seconds, self.starts = [], []
        ends = {"eos_token_id": self.config.vocab_size - 1, "pad_token_id": 0, "max_new_tokens": STEPS + 2}
        return self.generate(prompt, num_beams=beams, use_cache=False, **ends, **options)


def _check(model: _Stopwatch, prompt: torch.Tensor, beams: int) -> bool:
    """bfloat16 logits tie, so ours must be as good as stock's, scored from the logits, rather than the same."""
    details = {"return_dict_in_generate": True, "num_return_sequences": beams}
    expected = model.search(prompt, beams, **details, output_scores=True).sequences_scores
    with patched(model, fast_forward=False, strict=True):
        found = model.search(prompt, beams, **details)
    rows = found.beam_indices.long()
    logprobs = model.logits[:, 0].float().log_softmax(-1)[rows, found.sequences[:, prompt.shape[1] :]]
    return torch.allclose(logprobs.where(rows >= 0, 0).sum(1) / (rows >= 0).sum(1), expected, atol=1e-5)


def _measure(arguments: argparse.Namespace, device: torch.device, batch: int, beams: int, vocab: int) -> Row:
    logits = sources.make("real", batch * beams, vocab, arguments, device)
    model, prompt = _Stopwatch(logits), sources.history(batch, 128, vocab, device)
    check(_check(model, prompt, beams), f"{batch} searches of {beams} beams over {vocab} ids")
    stock, ours = [], []
    for _ in range(arguments.rounds):
        model.search(prompt, beams)
        stock += model.seconds[1:]
        with patched(model, fast_forward=False, strict=True):
            model.search(prompt, beams)
        ours += model.seconds[1:]

    def start_search() -> Work:
        search = FusedBeamScorer(beams).start(batch, max_new_tokens=STEPS + 2, eos_token_id=vocab - 1)
        return lambda: search.step(logits)

    stock_wall, our_wall = 1e6 * statistics.median(stock), 1e6 * statistics.median(ours)
    return {
        "batch": batch,
        "beams": beams,
        "vocab": vocab,
        "stock_wall_us": stock_wall,
        "our_wall_us": our_wall,
        "speedup": stock_wall / our_wall,
        "our_gpu_us": gpu_time(start_search, arguments.rounds, device),
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    shapes = SHAPES
    if arguments.batch or arguments.beams or arguments.vocab or device.type == "cpu":
        shapes = [(batch, arguments.beams or 4, arguments.vocab or 128256) for batch in arguments.batch or [1, 8]]
    if any(beams < 2 or vocab < 2 for _, beams, vocab in shapes):
        raise CommandError("--beams and --vocab must be 2 or above")
    return [functools.partial(_measure, arguments, device, *shape) for shape in shapes]
