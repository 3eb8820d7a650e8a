"""Real architectures with random weights, and calls of `generate()` on them."""

import argparse
import contextlib
import copy
import functools
import gc
import importlib
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..commands import CommandError, load_model
from ..hf import experts_api
from ..patching import unpatch
from . import checkpoints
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


def _qwen3_vl_2b() -> Any:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
    return hf.Qwen3VLConfig(
        text_config=_shape(151936, 2048, 6144, 28, 16, 8) | {"rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [5, 11, 17]},
        tie_word_embeddings=True,
    )


def _gemma4_e2b() -> Any:
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    sizes = _shape(262144, 1536, 6144, 35, 8, 1)
    return hf.Gemma4TextConfig(**sizes, num_kv_shared_layers=20, use_double_wide_mlp=True, layer_types=kinds)


def _musicgen_small() -> Any:
    text = hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    sizes = {"codebook_size": 2048, "sampling_rate": 32000, "num_filters": 64, "upsampling_ratios": [8, 5, 4, 4]}
    codec = hf.EncodecConfig(**sizes, target_bandwidths=[2.2], use_causal_conv=False)
    parts = {"text_encoder": text, "audio_encoder": codec, "decoder": hf.MusicgenDecoderConfig()}
    return hf.MusicgenConfig(**{name: each.to_dict() for name, each in parts.items()})


ARCHITECTURES: dict[str, Callable[[], Any]] = {
    "gpt2": hf.GPT2Config,
    "qwen2.5-0.5b": lambda: hf.Qwen2Config(**_shape(151936, 896, 4864, 24, 14, 2), tie_word_embeddings=True),
    "llama-3.2-1b": lambda: hf.LlamaConfig(**_shape(128256, 2048, 8192, 16, 32, 8), tie_word_embeddings=True),
    "llama-3.1-8b": lambda: hf.LlamaConfig(**_shape(128256, 4096, 14336, 32, 32, 8)),
    "qwen3-0.6b": lambda: hf.Qwen3Config(
        **_shape(151936, 1024, 3072, 28, 16, 8), head_dim=128, tie_word_embeddings=True
    ),
    "smollm3-3b": lambda: hf.SmolLM3Config(),
    "qwen3.5-2b": lambda: hf.Qwen3_5TextConfig(
        **_shape(248320, 2048, 6144, 24, 8, 2), linear_num_value_heads=16, tie_word_embeddings=True
    ),
    "gemma4-e2b": _gemma4_e2b,
    "qwen3-30b-a3b": lambda: hf.Qwen3MoeConfig(
        **_shape(151936, 2048, 6144, 48, 32, 4), head_dim=128, norm_topk_prob=True
    ),
    "gpt-oss-20b": lambda: hf.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "qwen3-vl-2b": _qwen3_vl_2b,
    "nllb-600m": lambda: hf.M2M100Config(vocab_size=256206),
    "bart-large": hf.BartConfig,
    "whisper-small": _whisper_small,
    "musicgen-small": _musicgen_small,
    "csm-1b": lambda: hf.CsmConfig(),
}
CHAT = {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "chat": CHAT,
    "beams": {"do_sample": False, "num_beams": 4},
    "5-beams": {"do_sample": False, "num_beams": 5},
    "16-beams": {"do_sample": False, "num_beams": 16},
    "summary": {"do_sample": False, "num_beams": 4, "no_repeat_ngram_size": 3},
    "rollouts": CHAT | {"num_return_sequences": 8},  # with log-probs
}


class Pair(NamedTuple):
    """Two models with the same modules, so that one can stay patched while the other is timed."""

    ours: Any
    stock: Any


def optional(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise CommandError(f"this needs {library}: pip install {library.partition('.')[0]}") from error


def best_attention() -> contextlib.AbstractContextManager[Any]:
    """cuDNN plans its attention anew for each length, so stock is at its best without it."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _quantised(model: Any, format: str) -> Any:
    """As `from_pretrained` makes it, which leaves the head alone. NF4 has QLoRA's double quantisation."""
    if format == "nf4":
        optional("bitsandbytes")
        settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": model.dtype}
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True, **{f"bnb_4bit_{name}": each for name, each in settings.items()}
        )
    else:
        torchao = optional("torchao.quantization")
        kind = torchao.Int8WeightOnlyConfig if format == "int8" else torchao.Float8WeightOnlyConfig
        config = hf.TorchAoConfig(kind(set_inductor_config=False))  # which would switch TF32 on for later jobs
    given = {"config": model.config, "state_dict": model.state_dict(), "dtype": model.dtype, "device_map": model.device}
    return type(model).from_pretrained(None, **given, quantization_config=config)


def _from_a_checkpoint(name: str, device: torch.device, format: str) -> Any:
    """Its files last as long as the model, whose first call may read its experts from them."""
    folder = tempfile.TemporaryDirectory()
    checkpoints.write(ARCHITECTURES[name](), format, Path(folder.name), device)
    options = {"quantization_config": hf.Mxfp4Config(dequantize=True)} if format == "mxfp4" else {}
    model = hf.AutoModelForCausalLM.from_pretrained(folder.name, device_map=device, **options)
    weakref.finalize(model, folder.cleanup)
    return model


def build_model(name: str, device: torch.device, format: str | None = None) -> Any:
    if format in checkpoints.FORMATS:
        return _from_a_checkpoint(name, device, format)
    if format is not None:
        return _quantised(build_model(name, device), format)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if name not in ARCHITECTURES:
        return load_model(name, device)[0].to(dtype)
    config = ARCHITECTURES[name]()
    auto: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    auto = hf.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else auto
    auto = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else auto
    auto = hf.AutoModelForTextToWaveform if config.model_type in ("musicgen", "csm") else auto
    torch.manual_seed(0)
    with device:
        model = auto.from_config(config, dtype=dtype).eval()
    if any(map(experts_api.chooses_experts, model.modules())):
        # Random layers draw all tokens' states together, and so to the same experts. Large embeddings keep them apart.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=16.0)
    return model


_model = functools.lru_cache(maxsize=1)(build_model)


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
