"""All of generate(), prefill included: greedy decoding, the chat setting and 4 beams."""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from ..commands import load_model, positive_int, timed
from ..patching import patched
from .logits import history
from .report import Row
from .timing import check


def _shape(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


ARCHITECTURES: dict[str, Callable[[], Any]] = {
    "gpt2": hf.GPT2Config,
    "qwen2.5-0.5b": lambda: hf.Qwen2Config(**_shape(151936, 896, 4864, 24, 14, 2), tie_word_embeddings=True),
    "llama-3.2-1b": lambda: hf.LlamaConfig(**_shape(128256, 2048, 8192, 16, 32, 8), tie_word_embeddings=True),
    "llama-3.1-8b": lambda: hf.LlamaConfig(**_shape(128256, 4096, 14336, 32, 32, 8)),
}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "chat": {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "beams": {"do_sample": False, "num_beams": 4},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    models = f"an architecture with random weights ({', '.join(ARCHITECTURES)}), a Hub name or a folder"
    parser.add_argument("--model", nargs="+", metavar="NAME", help=models)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--prompt-tokens", type=positive_int, default=128, metavar="N", help="(%(default)s)")
    parser.add_argument("--new-tokens", type=positive_int, default=48, metavar="N", help="(%(default)s)")


@functools.lru_cache(maxsize=1)
def _model(name: str, device: torch.device) -> Any:
    if name not in ARCHITECTURES:
        return load_model(name, device)[0]
    torch.manual_seed(0)
    with device:
        return hf.AutoModelForCausalLM.from_config(ARCHITECTURES[name]()).eval()


def _same_tokens(model: Any, generate: Callable[[bool, int], Any], steps: int) -> bool:
    """Gives the patched call the very logits that stock got, because a forward need not repeat bit for bit."""
    logits: list[torch.Tensor] = []

    def record(module: Any, inputs: Any, output: Any) -> None:
        logits.append(output.logits[:, -1:].clone())

    def replay(module: Any, inputs: Any, output: Any) -> None:
        output.logits = logits.pop(0)

    with model.register_forward_hook(record):
        expected, _ = generate(False, steps)
    with model.register_forward_hook(replay):
        return torch.equal(generate(True, steps)[0], expected)


def _measure(arguments: argparse.Namespace, device: torch.device, name: str, batch: int, mode: str) -> Row:
    model, new_tokens = _model(name, device), arguments.new_tokens
    ids = history(batch, arguments.prompt_tokens, model.config.get_text_config().vocab_size, device)

    def generate(ours: bool, steps: int) -> tuple[torch.Tensor, float]:
        lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        torch.manual_seed(0)
        with patched(model, strict=True) if ours else contextlib.nullcontext():
            return timed(lambda: model.generate(**inputs, **lengths, **MODES[mode]), device)

    # Half-precision logits tie, and the order of tied beams is unspecified.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model.to(torch.float32 if mode == "beams" else dtype)
    check(_same_tokens(model, generate, min(new_tokens, 8)), f"{name} at batch {batch}, {mode}")
    model.to(dtype)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for index in range(arguments.rounds + 1):
        for ours in (bool(index % 2), not index % 2):
            seconds[ours].append(generate(ours, new_tokens)[1])
    stock, patch = (1e3 * statistics.median(seconds[ours][1:]) / new_tokens for ours in (False, True))
    row = {"model": name, "batch": batch, "mode": mode}
    return row | {"stock_ms_per_step": stock, "our_ms_per_step": patch, "speedup": stock / patch}


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    on_cpu = device.type == "cpu"
    return [
        functools.partial(_measure, arguments, device, name, batch, mode)
        for name in arguments.model or (["gpt2"] if on_cpu else ["gpt2", "llama-3.2-1b"])
        for batch in arguments.batch or ([1] if on_cpu else [1, 32])
        for mode in arguments.mode
    ]
