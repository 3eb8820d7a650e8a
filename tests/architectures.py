"""Tiny random models of many architectures, made by shrinking each one's default config."""

import torch
import transformers as hf

from .helpers import DEVICE, randn
from .models import BOS, EOS, PAD, prompts

VOCAB, PLACEHOLDER = 96, 90

_SIZES = {
    VOCAB: "vocab_size decoder_vocab_size",
    64: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "shared_intermediate_size encoder_ffn_dim decoder_ffn_dim max_position_embeddings n_positions max_seq_len",
    32: "hidden_size d_model n_embd embed_dim word_embed_proj_dim projection_dim lru_width attention_hidden_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_local_experts num_experts n_routed_experts state_size mamba_d_state sliding_window",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads "
    "num_experts_per_tok",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}


def _shrunk(model_type, **changes):
    """The arguments of a small config."""
    defaults = hf.CONFIG_MAPPING[model_type]().to_dict()
    sizes = {name: size for name, size in _SMALL.items() if isinstance(defaults.get(name), int)}
    tokens = {name: token for name, token in _TOKENS.items() if name in defaults or defaults.get("is_encoder_decoder")}
    return sizes | tokens | changes


def _part(model_type, **changes):
    return {"model_type": model_type} | _shrunk(model_type, **changes)


def _with_placeholders(count):
    inputs = prompts(length=4 + count)
    inputs["input_ids"][:, 3 : 3 + count] = PLACEHOLDER
    return inputs


def _image(count):
    return _with_placeholders(count) | {"pixel_values": randn(2, 3, 8, 8)}


def _image_patches():
    inputs = _with_placeholders(4)
    inputs["input_ids"][:, 2] = PLACEHOLDER + 1
    return inputs | {
        "pixel_values": randn(32, 3 * 2 * 2 * 2),
        "image_grid_thw": inputs["input_ids"].new_tensor([[1, 4, 4]] * 2),
    }


_PICTURES = {"image_size": 8, "patch_size": 4}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 8}
_ROUTED = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_MROPE = {"type": "mrope", "rope_type": "default", "mrope_section": [2, 3, 3]}

# By kind and model type: a function for the config's own arguments, and one for the inputs. Either may be left out.
KINDS = {
    "dense": dict.fromkeys(
        [
            "bloom",
            "cohere",
            "falcon",
            "gemma",
            "glm4",
            "gpt2",
            "gpt_bigcode",
            "gpt_neox",
            "gptj",
            "granite",
            "llama",
            "mpt",
            "olmo2",
            "opt",
            "phi",
            "phi3",
            "qwen2",
            "qwen3",
            "smollm3",
            "stablelm",
            "xglm",
        ]
    ),
    "sliding window": dict.fromkeys(["cohere2", "gemma2", "gemma3_text", "mistral", "olmo3", "starcoder2"]),
    "mixture of experts": {
        **dict.fromkeys(
            [
                "gpt_oss",
                "granitemoe",
                "llama4_text",
                "mixtral",
                "olmoe",
                "qwen2_moe",
                "qwen3_moe",
                "switch_transformers",
            ]
        ),
        "deepseek_v3": (lambda: _ROUTED | {"head_dim": 8},),
    },
    "state space or recurrent": {
        **dict.fromkeys(["falcon_mamba", "mamba"]),
        "mamba2": (lambda: {"num_heads": 4, "n_groups": 1, "chunk_size": 8},),
    },
    "hybrid": {
        "bamba": (lambda: _MAMBA_2 | {"attn_layer_indices": [1]},),
        "jamba": (lambda: {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},),
        "falcon_h1": (lambda: _MAMBA_2 | {"mamba_d_ssm": 64},),
        "minimax": None,
        "qwen3_next": (
            lambda: {
                "layer_types": ["linear_attention", "full_attention"],
                "linear_key_head_dim": 8,
                "linear_value_head_dim": 8,
            },
        ),
        "recurrent_gemma": (lambda: {"num_hidden_layers": 3},),
    },
    "encoder-decoder": dict.fromkeys(["bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5"]),
    "vision-language": {
        "llava": (
            lambda: {
                "text_config": _part("llama"),
                "vision_config": _part("clip_vision_model", **_PICTURES),
                "image_token_index": PLACEHOLDER,
            },
            lambda: _image(4),
        ),
        "paligemma": (
            lambda: {
                "text_config": _part("gemma"),
                "vision_config": _part("siglip_vision_model", **_PICTURES, projection_dim=32),
                "image_token_index": PLACEHOLDER,
            },
            lambda: _image(4),
        ),
        "qwen2_vl": (
            lambda: {
                "text_config": _part("qwen2_vl_text", rope_scaling=_MROPE),
                "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
                "image_token_id": PLACEHOLDER,
                "vision_start_token_id": PLACEHOLDER + 1,
            },
            _image_patches,
        ),
    },
    "audio": {
        "moonshine": (
            lambda: {
                f"{side}_{name}": 2
                for side in ("encoder", "decoder")
                for name in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
            },
            lambda: {"input_values": randn(2, 2000)},
        ),
        "speech_to_text": (
            lambda: {"conv_channels": 16, "input_feat_per_channel": 8},
            lambda: {"input_features": randn(2, 20, 8)},
        ),
        "whisper": (
            lambda: {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
            lambda: {"input_features": randn(2, 8, 20)},
        ),
    },
}
KIND_OF = {model_type: kind for kind, members in KINDS.items() for model_type in members}
_LOADERS = {"vision-language": "AutoModelForImageTextToText", "audio": "AutoModelForSpeechSeq2Seq"}


def build(model_type):
    """A model, and inputs for it."""
    kind = KIND_OF[model_type]
    changes, inputs = (*(KINDS[kind][model_type] or (dict,)), prompts)[:2]
    config = hf.CONFIG_MAPPING[model_type](**_shrunk(model_type, **changes()))
    text = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(1)
        model = getattr(hf, _LOADERS.get(kind, text)).from_config(config)
        for weight in model.parameters():  # as they start, the logits are so flat that beams tie
            if weight.ndim == 2:
                weight.normal_(std=0.25)
    return model.eval().to(DEVICE), inputs()
