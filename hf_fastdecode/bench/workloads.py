"""Real architectures with random weights, and calls of `generate()` on them."""

import argparse
import copy
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf

from ..commands import load_model
from ..patching import unpatch
from .logits import history


def _shape(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 32768,
    }


def _whisper_small() -> Any:
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sides: dict[str, Any] = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    return hf.WhisperConfig(d_model=768, **sides)


ARCHITECTURES: dict[str, Callable[[], Any]] = {
    "gpt2": hf.GPT2Config,
    "qwen2.5-0.5b": lambda: hf.Qwen2Config(**_shape(151936, 896, 4864, 24, 14, 2), tie_word_embeddings=True),
    "llama-3.2-1b": lambda: hf.LlamaConfig(**_shape(128256, 2048, 8192, 16, 32, 8), tie_word_embeddings=True),
    "llama-3.1-8b": lambda: hf.LlamaConfig(**_shape(128256, 4096, 14336, 32, 32, 8)),
    "bart-large": hf.BartConfig,
    "whisper-small": _whisper_small,
}
_CHAT = {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "chat": _CHAT,
    "beams": {"do_sample": False, "num_beams": 4},
    "5-beams": {"do_sample": False, "num_beams": 5},
    "16-beams": {"do_sample": False, "num_beams": 16},
    "summary": {"do_sample": False, "num_beams": 4, "no_repeat_ngram_size": 3},
    "rollouts": _CHAT | {"num_return_sequences": 8},  # with log-probs
}


class Pair(NamedTuple):
    """Two models with the same modules, so that one can stay patched while the other is timed."""

    ours: Any
    stock: Any


@functools.lru_cache(maxsize=1)
def _model(name: str, device: torch.device) -> Any:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if name not in ARCHITECTURES:
        return load_model(name, device)[0].to(dtype)
    config = ARCHITECTURES[name]()
    auto: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    auto = hf.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else auto
    torch.manual_seed(0)
    with device:
        return auto.from_config(config, dtype=dtype).eval()


def models(name: str, device: torch.device) -> Pair:
    """Unpatched, with nothing left over from the case before."""
    model = _model(name, device)
    unpatch(model)
    gc.collect()
    return Pair(model, copy.copy(model))


class Work(NamedTuple):
    model: str
    batch: int
    mode: str
    prompt_tokens: int
    new_tokens: int

    def keywords(self, model: Any) -> dict[str, Any]:
        """For `generate()`. No row ends early."""
        config, device = model.config, model.device
        if config.model_type == "whisper":
            shape = (self.batch, config.num_mel_bins, 2 * config.max_source_positions)
            sound = torch.randn(shape, generator=torch.Generator(device).manual_seed(1), device=device)
            inputs: dict[str, Any] = {"input_features": sound.to(model.dtype)}
        else:
            ids = history(self.batch, self.prompt_tokens, config.get_text_config().vocab_size, device)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        return inputs | MODES[self.mode] | {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}

    def call(self, model: Any, *, ours: bool, **more: Any) -> Callable[[], Any]:
        keywords = self.keywords(model) | more
        if self.mode != "rollouts":
            return lambda: model.generate(**keywords)
        if ours:
            return lambda: model.generate(**keywords, output_logprobs=True).logprobs

        def with_logprobs() -> torch.Tensor:
            """Leaner than `compute_transition_scores`, which stacks the logits."""
            output = model.generate(**keywords, output_logits=True, return_dict_in_generate=True)
            tokens = output.sequences[:, -len(output.logits) :].split(1, 1)
            return torch.cat(
                [each.log_softmax(-1).gather(1, ids) for each, ids in zip(output.logits, tokens, strict=True)], 1
            )

        return with_logprobs


def add_model_option(parser: argparse.ArgumentParser) -> None:
    choices = f"an architecture with random weights ({', '.join(ARCHITECTURES)}), a Hub name or a folder"
    parser.add_argument("--model", nargs="+", metavar="NAME", help=choices)
