"""Calls as people make them, patched beside stock: time, memory, and whether each gets the fast path."""

import argparse
import contextlib
import functools
import gc
import statistics
from collections.abc import Callable
from typing import Any

import torch

from ..commands import DEFAULT_MODEL, CommandError, timed
from ..hf import experts_api
from ..patching import last_run, patched
from . import memory
from .job_list import JOBS, PAD, Job, Props
from .report import Row
from .workloads import best_attention, build_model

_LONG_CALL = 2.0  # seconds, from which one timing does
_WARM_UP = 40  # tokens: past the first page of the cache, and so every kernel variant


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"or the start of some (all): {', '.join(JOBS)}")
    parser.add_argument("--no-stock", action="store_true", help="time the patched call alone")
    parser.add_argument("--warm", action="store_true", help="make one short patched call each, to compile its kernels")
    for option, default in (("--tokenizer", DEFAULT_MODEL), ("--whisper", "openai/whisper-small")):
        parser.add_argument(option, default=default, metavar="NAME", help="a Hub name or a folder (%(default)s)")


class _Models:
    """Holds one at a time, and drops it before it builds the next: the largest fills a card."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._built: dict[Any, Any] = {}

    def get(self, job: Job) -> Any:
        if (key := (job.model, job.format)) not in self._built:
            self._built.clear()
            gc.collect()
            memory.release(self._device)
            self._built[key] = build_model(job.model, self._device, job.format)
            self._built[key].generation_config.update(pad_token_id=PAD, eos_token_id=None, forced_eos_token_id=None)
        return self._built.pop(key) if job.changes_model else self._built[key]


def _time(call: Callable[..., Any], tokens: int, device: torch.device, rounds: int = 1) -> tuple[Any, float]:
    """The last output, and the median seconds."""
    times: list[float] = []
    while len(times) < rounds and max(times, default=0) < _LONG_CALL:
        torch.manual_seed(3)
        output, seconds = timed(lambda: call(max_new_tokens=tokens), device)
        times.append(seconds)
    return output, statistics.median(times)


def _experts_read(model: Any, output: Any, steps: int) -> float | None:
    """By a layer in a decode step, on average, as the model's own forward routes the same tokens."""
    counts: list[torch.Tensor] = []

    def count(module: Any, args: Any) -> None:
        chosen = args[1].view(*output.shape, -1)[:, -steps:-1]
        counts.append(torch.nn.functional.one_hot(chosen).amax((0, 2)).sum(1))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        layers = [
            hooks.enter_context(each.register_forward_pre_hook(count))
            for each in filter(experts_api.chooses_experts, model.modules())
        ]
        if layers:
            model(output, logits_to_keep=1, use_cache=False)
    return torch.cat(counts).float().mean().item() if counts else None


def _measure(name: str, arguments: argparse.Namespace, models: _Models) -> Row:
    job = JOBS[name]
    model = models.get(job)
    props = Props(model, arguments.tokenizer, arguments.whisper)
    call, device = job.prepare(props), model.device
    on_gpu, stock = device.type == "cuda", None
    # Rows that leave pass through every size of graph. Under a cap that is a small part of the one timed call.
    warm_up = job.new_tokens if job.prompt_tokens and not job.cap else min(job.new_tokens, 2 if job.cap else _WARM_UP)
    with best_attention():
        with patched(model, prefix_cache=job.caches), memory.capped(job.cap, device):
            first = _time(call, warm_up, device)[1]
            if arguments.warm:
                return {"job": name, "first_call_s": first}
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated() if on_gpu else 0
            output, ours = _time(call, job.new_tokens, device, arguments.rounds)
            mib = (torch.cuda.max_memory_allocated() - before) / 2**20 if on_gpu else None
        if job.stock and not arguments.no_stock:
            call = job.for_stock(props) if job.for_stock else call
            call(max_new_tokens=3)
            stock = _time(call, job.new_tokens, device, arguments.rounds)[1]
    used = last_run(model)
    assert used is not None
    return {
        "job": name,
        "stock_ms": stock and 1e3 * stock,
        "our_ms": 1e3 * ours,
        "our_ms_per_step": 1e3 * ours / job.new_tokens,
        "our_tokens_per_s": job.prompt_tokens and int((output[:, job.prompt_tokens :] != PAD).sum()) / ours,
        "speedup": stock and stock / ours,
        "our_mib": mib,
        "held_gib": before / 2**30 if on_gpu and job.format else None,
        "experts_read": None if job.format else _experts_read(model, output, job.new_tokens),
        "forward": "replayed" if used.shared_cache else "stock loop" if used.loop == "stock" else "eager",
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    for wanted in arguments.names:
        if not any(name.startswith(wanted) for name in JOBS):
            raise CommandError(f"no job's name starts with {wanted!r}; --help lists them")
    if device.type != "cuda" and not arguments.names:
        raise CommandError("all the jobs need a GPU of 80 GB, so name those to run here; --help lists them")
    names, models = [name for name in JOBS if name.startswith(tuple(arguments.names or [""]))], _Models(device)
    return [functools.partial(_measure, name, arguments, models) for name in names]
