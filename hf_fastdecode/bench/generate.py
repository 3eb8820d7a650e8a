"""All of generate(), prefill included: time and memory beside stock, and beside stock with torch.compile."""

import argparse
import copy
import functools
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from ..commands import positive_int, timed
from ..patching import last_run, patch
from . import memory
from .report import Row
from .timing import check
from .workloads import MODES, Pair, Work, add_model_option, models

_STANDARD = [
    ("llama-3.2-1b", 1, "chat", 128),
    ("llama-3.2-1b", 32, "chat", 128),
    ("llama-3.2-1b", 1, "beams", 128),
    ("llama-3.2-1b", 8, "16-beams", 2048),
    ("llama-3.2-1b", 8, "rollouts", 1024),
    ("qwen2.5-0.5b", 1, "chat", 128),
    ("llama-3.1-8b", 1, "chat", 128),
    ("llama-3.1-8b", 32, "chat", 128),
    ("bart-large", 32, "summary", 1024),
    ("whisper-small", 16, "5-beams", 1500),
]
_COMPILED = _STANDARD[:2]  # each takes most of a minute to compile
_CHECKED_STEPS = 8


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    parser.add_argument("--mode", nargs="+", choices=MODES, help="(greedy chat beams)")
    parser.add_argument("--prompt-tokens", type=positive_int, nargs="+", metavar="N", help="(128)")
    parser.add_argument("--new-tokens", type=positive_int, default=128, metavar="N", help="(%(default)s)")
    parser.add_argument(
        "--against",
        nargs="*",
        choices=("stock", "eager", "compile"),
        help="what else to time: stock, the patch with fast_forward=False, and stock with torch.compile, which takes "
        "no beams (stock; all three in the first two standard cases)",
    )


def _logits_are_the_model_s(model: Any, keywords: dict[str, Any], output: Any) -> bool:
    """Compares the logits along the last sequence with those of one plain forward over all of it."""
    sequence, steps = output.sequences[-1:], len(output.logits)
    rows = output.beam_indices[-1].tolist() if "beam_indices" in output else [-1] * steps
    ours = torch.stack([logits[row] for logits, row in zip(output.logits, rows, strict=True)])
    inputs = {"input_ids": sequence[:, :-1]}
    if model.config.is_encoder_decoder:
        inputs = {"decoder_input_ids": sequence[:, :-1], model.main_input_name: keywords[model.main_input_name][-1:]}
    expected = model(**inputs, use_cache=False).logits[0, -steps:].float()
    return bool((ours - expected).norm() < 0.25 * (expected - expected.mean(1, keepdim=True)).norm())


def _tokens_are_stock_s(model: Any, keywords: dict[str, Any], output: Any) -> bool:
    """Gives stock the very logits that the patched call chose from."""
    logits = list(output.logits)

    def replace(module: Any, inputs: Any, result: Any) -> None:
        result.logits = logits.pop(0)[:, None]

    torch.manual_seed(0)
    with model.register_forward_hook(replace):
        return torch.equal(GenerationMixin.generate(model, **keywords), output.sequences)


def check_work(pair: Pair, work: Work) -> None:
    keywords = work._replace(new_tokens=min(work.new_tokens, _CHECKED_STEPS)).keywords(pair.ours)
    torch.manual_seed(0)
    output = GenerationMixin.generate(pair.ours, **keywords, output_logits=True, return_dict_in_generate=True)
    # Half-precision logits tie, and the order of tied beams is unspecified.
    may_tie = "num_beams" in keywords and pair.ours.dtype != torch.float32
    same = _logits_are_the_model_s(pair.stock, keywords, output)
    same = same and (may_tie or _tokens_are_stock_s(pair.stock, keywords, output))
    check(same, f"{work.model} at batch {work.batch}, {work.mode}")


def _time_compiled(model: Any, work: Work, rounds: int) -> tuple[float, float]:
    """The seconds of the first call and of a warm one."""
    call = work.call(copy.copy(model), ours=False, cache_implementation="static")
    was_set = "TRITON_CACHE_DIR" in os.environ
    try:
        first, _, *warm = (timed(call, model.device)[1] for _ in range(rounds + 2))
    finally:
        if not was_set:  # Inductor sets it, and later cases would then compile their kernels anew
            os.environ.pop("TRITON_CACHE_DIR", None)
        torch.compiler.reset()
    return first, statistics.median(warm)


def _measure(work: Work, against: list[str], rounds: int, device: torch.device) -> Row:
    pair = models(work.model, device)
    calls = {"ours": work.call(pair.ours, ours=True)}
    stock_mib = None
    if "stock" in against:
        calls["stock"] = work.call(pair.stock, ours=False)
        stock_mib = memory.peak(calls["stock"], pair.stock, with_graphs=False)
    memory.release(device)
    patch(pair.ours, strict=True, prefix_cache=False)
    first_call = timed(calls["ours"], device)[1]
    check_work(pair, work)
    our_mib = memory.peak(calls["ours"], pair.ours, with_graphs=True)

    if "eager" in against:
        calls["eager"] = work.call(patch(copy.copy(pair.stock), fast_forward=False, strict=True), ours=True)
        calls["eager"]()

    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in sorted(calls, reverse=not index % 2):
            seconds[name].append(timed(calls[name], device)[1])
    warm = {name: statistics.median(each) for name, each in seconds.items()}
    used, first_compiled = last_run(pair.ours), None
    if "compile" in against and "num_beams" not in MODES[work.mode]:
        first_compiled, warm["compile"] = _time_compiled(pair.stock, work, rounds)

    per_step = {name: 1e3 * each / work.new_tokens for name, each in warm.items()}
    return work._asdict() | {
        "cuda_graph": used is not None and used.cuda_graph,
        "stock_ms_per_step": per_step.get("stock"),
        "eager_ms_per_step": per_step.get("eager"),
        "compile_ms_per_step": per_step.get("compile"),
        "our_ms_per_step": per_step["ours"],
        "speedup": warm["stock"] / warm["ours"] if "stock" in warm else None,
        "stock_mib": stock_mib,
        "our_mib": our_mib,
        "our_first_call_s": first_call,
        "compile_first_call_s": first_compiled,
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    on_gpu = device.type == "cuda"
    standard = on_gpu and not (arguments.model or arguments.batch or arguments.mode or arguments.prompt_tokens)
    chosen = [
        (name, batch, mode, length)
        for name in arguments.model or ["llama-3.2-1b" if on_gpu else "gpt2"]
        for batch in arguments.batch or ([1, 32] if on_gpu else [1])
        for mode in arguments.mode or ["greedy", "chat", "beams"]
        for length in arguments.prompt_tokens or [128]
    ]

    def against(case: tuple[str, int, str, int]) -> list[str]:
        usual = ["stock", "eager", "compile"] if standard and case in _COMPILED else ["stock"]
        return usual if arguments.against is None else arguments.against

    return [
        functools.partial(_measure, Work._make((*case, arguments.new_tokens)), against(case), arguments.rounds, device)
        for case in (_STANDARD if standard else chosen)
    ]
