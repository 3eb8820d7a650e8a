"""The same work on vLLM's and FlashInfer's kernels, wherever they can be imported (vLLM 0.35, FlashInfer 0.7).

Each rival offers one or more routes, of which the benchmark reports the fastest. FlashInfer has no penalties, so its
routes begin with vLLM's.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..commands import first_line

Route = Callable[[int], torch.Tensor]  # from the number of a call, which seeds it, to tokens
NAMES = ("vllm", "flashinfer", "cake")


class Task(NamedTuple):
    logits: torch.Tensor
    ids: torch.Tensor
    repetition_penalty: float
    temperature: float
    top_k: int
    top_p: float

    def each_row(self, value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((len(self.logits),), value, dtype=dtype, device=self.logits.device)


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # absent, or built for another PyTorch
        print(f"{name} is left out: {first_line(error)}", file=sys.stderr)
        return None


def _penalised(task: Task, penalties: Any, rows: torch.Tensor) -> Callable[[], torch.Tensor]:
    """vLLM penalises a float32 copy in place, from a bit for each id of the prompt and counts of the rest."""
    (count, vocab), device = task.logits.shape, task.logits.device
    seen = torch.zeros(count, -(-vocab // 32) * 32, dtype=torch.int32, device=device).scatter_(1, task.ids, 1)
    bits = (seen.view(count, -1, 32) << torch.arange(32, dtype=torch.int32, device=device)).sum(2, dtype=torch.int32)
    counts = torch.zeros(count, vocab, dtype=torch.int32, device=device)
    first, off = task.each_row(0, torch.int32), task.each_row(0.0)
    tables = (rows, first, first, task.each_row(task.repetition_penalty), off, off, bits, counts)

    def run() -> torch.Tensor:
        scores = task.logits.float()
        penalties.apply_penalties(scores, *tables)
        return scores

    return run


def vllm_mask(scores: torch.Tensor, top_k: int, top_p: float) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Filters float32 scores like these, in place."""
    masks = _module("vllm.v1.sample.ops.topk_topp_triton") if scores.is_cuda else None
    if masks is None:
        return None
    k = scores.new_full((len(scores),), top_k, dtype=torch.int32) if top_k else None
    p = scores.new_full((len(scores),), top_p)
    return functools.partial(masks.apply_top_k_top_p_triton, k=k, p=p, has_topp_only_rows=not top_k)


def _flashinfer(
    task: Task, sampling: Any, scaled: Callable[[], torch.Tensor], probabilities: Callable[[], torch.Tensor]
) -> list[Route]:
    def route(draw: Any, source: Callable[[], torch.Tensor], *filters: float, deterministic: bool) -> Route:
        return lambda call: draw(source(), *filters, deterministic=deterministic, seed=call + 1, offset=0)

    ways: list[tuple[Any, ...]] = [(sampling.top_p_sampling_from_probs, probabilities, task.top_p)]
    if task.top_k:
        ways = [
            (sampling.top_k_top_p_sampling_from_logits, scaled, task.top_k, task.top_p),
            (sampling.top_k_top_p_sampling_from_probs, probabilities, task.top_k, task.top_p),
        ]
    return [route(*way, deterministic=deterministic) for way in ways for deterministic in (True, False)]


def routes(task: Task, calls: int) -> dict[str, list[Route]]:
    """By rival. A route may be called with the numbers under `calls`."""
    penalties = _module("vllm.v1.worker.gpu.sample.penalties") if task.logits.is_cuda else None
    gumbel: Any = penalties and _module("vllm.v1.worker.gpu.sample.gumbel")
    mask = gumbel and vllm_mask(task.logits.float(), task.top_k, task.top_p)
    if not mask:
        return {}
    rows = torch.arange(len(task.logits), dtype=torch.int32, device=task.logits.device)
    penalised, temperatures, seeds = _penalised(task, penalties, rows), task.each_row(task.temperature), rows.long()
    positions = [task.each_row(call, torch.int64) for call in range(calls)]

    def scaled() -> torch.Tensor:
        scores = penalised()
        gumbel.apply_temperature(scores, rows, temperatures)
        return scores

    def vllm(call: int) -> torch.Tensor:
        return gumbel.gumbel_sample(mask(scaled()), rows, temperatures, seeds, positions[call], False, False)

    found: dict[str, list[Route]] = {"vllm": [vllm]}
    sampling = _module("flashinfer.sampling")
    if sampling is None:
        return found

    def probabilities() -> torch.Tensor:
        return sampling.softmax(penalised(), task.temperature)

    cake: Any = _module("flashinfer.cake_sampling") if task.top_k else None

    def cake_route(source: Callable[[], torch.Tensor]) -> Route:
        draw = cake.top_k_top_p_sampling_from_probs
        return lambda call: draw(source(), task.top_k, task.top_p, philox_seed=call + 1, philox_offset=0)

    found["flashinfer"] = _flashinfer(task, sampling, scaled, probabilities)
    if cake is not None:
        found["cake"] = [cake_route(probabilities), cake_route(lambda: scaled().softmax(-1))]
    return found


def versions() -> dict[str, str]:
    """Of the rivals that have been used, as far as they tell."""
    known = {name: getattr(sys.modules.get(name), "__version__", None) for name in ("vllm", "flashinfer")}
    return {name: version for name, version in known.items() if version}
