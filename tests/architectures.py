"""A tiny random model of every type that transformers can generate with, made by shrinking its default config."""

import contextlib
import importlib.util
import inspect

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from .helpers import DEVICE, randint, randn
from .models import BOS, EOS, PAD, VOCAB, prompts

WINDOW, HIDDEN, PICTURE, PATCH = 8, 32, 16, 4
_MOST_WEIGHTS = 5_000_000
_SIZES = {
    128: "max_position_embeddings n_positions max_seq_len max_target_positions original_max_position_embeddings",
    96: "vocab_size decoder_vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size",
    64: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "shared_intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dense_intermediate_size mamba_d_ssm "
    "expert_ffn_hidden_size projector_hidden_size expert_intermediate_size prefix_dense_intermediate_size d_inner",
    HIDDEN: "hidden_size d_model n_embd embed_dim word_embed_proj_dim projection_dim lru_width attention_hidden_size "
    "out_hidden_size embedding_size emb_dim input_embedding_size output_embedding_size output_proj_dims "
    "projector_input_dim projector_output_dim vision_output_dim",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank kv_channels mamba_d_head conv_channels d_head swa_head_dim "
    "image_size",
    WINDOW: "sliding_window attention_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size "
    "chunk_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input laurel_rank num_mel_bins "
    "input_feat_per_channel",
    10: "max_source_positions",
    4: "num_local_experts num_experts n_routed_experts state_size mamba_d_state mamba_n_heads patch_size "
    "moe_num_experts zero_expert_num mm_tokens_per_image resampler_n_latents",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok "
    "encoder_num_hidden_layers decoder_num_hidden_layers encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads num_key_value_heads moe_k moe_topk num_encoder_layers "
    "linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
_LEFT_OPEN = ("head_dim", "num_experts_per_tok", "n_routed_experts", "moe_intermediate_size", "num_experts")
_SHARED = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED |= {"num_kv_shared_layers": 2, "num_key_value_heads": 1}
_ZAMBA = ["linear_attention", "hybrid", "hybrid"]

# What the rules above do not find, by the type of a config or of one of its parts.
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma3n_text": _SHARED | {"intermediate_size": 64, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "clip_vision_model": {"num_hidden_layers": 3},
    "codegen": {"n_head": 4},
    "diffllama": {"num_key_value_heads": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma4": {"vision_config": "gemma4_vision"},
    "glm4v_vision": {"depth": 1},
    "internvl_vision": {"image_size": PICTURE, "patch_size": PATCH},
    "llama4_vision_model": {"intermediate_size": 128},
    "vipllava": {"vision_feature_layers": [-1]},
    "gemma4_text": _SHARED | {"global_head_dim": 32},
    "gemma4_unified": {"vision_config": "gemma4_unified_vision"},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gemma4_vision": {"pooling_kernel_size": 2, "position_embedding_size": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kimi_linear": {"num_experts_per_tok": 2, "num_experts_per_token": 2, "linear_head_dim": 8, "linear_num_heads": 2}
    | {"mlp_layer_types": ["dense", "sparse"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": WINDOW},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": _ZAMBA,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": _ZAMBA,
        "adapter_rank": 4,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
    # With three or four experts, two of its beams tie.
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 5},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "mpt": {"use_cache": True},
    "mamba2": {"num_heads": 4},
    "nemotron_h": {"ssm_state_size": 4, "mamba_num_heads": 4, "mamba_head_dim": 16},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 90},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1], "window_size": 16},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    "qwen3_moe": {"norm_topk_prob": True},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "smollm3": {"no_rope_layers": [1, 0]},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "whisper": {"begin_suppress_tokens": None},
}
_MROPE = [2, 3, 3]

_TABLES = {
    "text": ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "images": ("IMAGE_TEXT_TO_TEXT",),
    "sound": ("SPEECH_SEQ_2_SEQ",),
}


def _catalogue():
    """Each type's kind and class. A later table wins, so a type is tried in its fullest form."""
    found = {}
    for kind, tables in _TABLES.items():
        for table in tables:
            for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
                hears = kind == "text" and "audio_config" in getattr(_config_class(model_type), "sub_configs", ())
                found[model_type] = ("sound" if hears else kind, name)
    return dict(sorted(found.items()))


def _config_class(model_type):
    """By name, because flash-linear-attention registers configs of its own for Mamba's types."""
    return getattr(hf, hf.CONFIG_MAPPING[model_type].__name__) if model_type in hf.CONFIG_MAPPING else None


CATALOGUE = _catalogue()


def _special_ids(defaults):
    """Placeholders and their like get ids that the prompts do not use."""
    names = [
        name
        for name, value in defaults.items()
        if type(value) is not bool and name.endswith(("token_id", "token_index"))
    ]
    return {name: _TOKENS.get(name, VOCAB + 1 + index) for index, name in enumerate(names)}


def _shrunk(config):
    """The arguments of a small config like this one."""
    defaults = config.to_dict()
    small = {name: size for name, size in _SMALL.items() if type(defaults.get(name)) is int} | _special_ids(defaults)
    small |= {name: token for name, token in _TOKENS.items() if name in defaults or config.is_encoder_decoder}
    small |= {name: _SMALL[name] for name in _LEFT_OPEN if defaults.get(name, 0) is None}
    if defaults.get("layer_types"):
        kinds = list(dict.fromkeys(defaults["layer_types"]))
        small["layer_types"] = kinds if len(kinds) > 1 else kinds * 2
        small["num_hidden_layers"] = len(small["layer_types"])
    if "qk_rope_head_dim" in defaults:
        small.pop("head_dim", None)
    if "num_key_value_heads" in defaults:
        small["num_key_value_heads"] = 2 if "kv_lora_rank" in defaults else 1
    if "is_decoder" in defaults and not config.is_encoder_decoder and not config.sub_configs:
        small["is_decoder"] = True
    rope = defaults.get("rope_parameters") or {}
    if "mrope_section" in rope or (
        config.model_type.endswith("text")
        and any(each in config.model_type for each in ("_vl_text", "_vl_moe_text", "glm4v_", "glm_ocr"))
    ):
        small["rope_parameters"] = rope | {"mrope_section": _MROPE, "partial_rotary_factor": 1.0}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            small[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
    changes = _CHANGES.get(config.model_type, {})
    parts = {name: _shrunk(_config_class(changes[name])()) for name in config.sub_configs if name in changes}
    return small | changes | parts


def _config(model_type):
    cls, parts = _config_class(model_type), _CHANGES.get(model_type, {})
    if "decoder" not in parts:
        return cls(**_shrunk(cls()))
    encoder, decoder = _config(parts["encoder"]), _config(parts["decoder"])
    encoder.is_decoder = False
    return cls.from_encoder_decoder_configs(encoder, decoder, **_TOKENS)


def missing_layers(model_type):
    """The kinds of module that the type's default config has, and its tiny model lacks."""

    def kinds(config):
        with torch.device("meta"):
            return {type(each).__name__ for each in getattr(hf, CATALOGUE[model_type][1])(config).modules()}

    if "decoder" in _CHANGES.get(model_type, {}):  # It joins any two types, which are swept themselves.
        return set()
    try:
        real = kinds(_config_class(model_type)())
    except (AssertionError, TypeError, ValueError):  # Its default config leaves sizes open, or they do not fit.
        return set()
    return real - kinds(_config(model_type))


def _on(device, inputs):
    return {name: value.to(device) for name, value in inputs.items()}


def _grid(*sizes):
    return torch.tensor([sizes] * 2)


def _pictures(model, takes):
    """One for each of two prompts, in the form that the model's forward takes."""
    config, pictures = model.config, randn(2, 3, PICTURE, PICTURE)
    if "image_grid_thw" in takes:
        size = 3 * getattr(config.vision_config, "temporal_patch_size", 1) * PATCH**2
        return {"pixel_values": randn(2 * 16, size), "image_grid_thw": _grid(1, 4, 4)}
    if "image_position_ids" in takes:
        places = torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(2, 1, 1)
        return {"pixel_values": randn(2, 16, 3 * PATCH**2).sigmoid(), "image_position_ids": places}
    if "pixel_attention_mask" in takes and "spatial_shapes" not in takes:
        return {"pixel_values": pictures[:, None]}
    if hasattr(config, "image_grid_pinpoints"):
        config.image_grid_pinpoints = [[PICTURE, PICTURE]]
        return {"pixel_values": torch.stack([pictures, -pictures], 1), "image_sizes": _grid(PICTURE, PICTURE)}
    is_pixtral = getattr(getattr(config, "vision_config", None), "model_type", None) == "pixtral"
    return {"pixel_values": pictures} | ({"image_sizes": _grid(PICTURE, PICTURE)} if is_pixtral else {})


def _sounds(model, takes):
    if model.main_input_name == "input_values":
        mask = torch.ones(2, 2400, dtype=torch.int64)
        mask[1, 1600:] = 0
        return {"input_values": randn(2, 2400), "attention_mask": mask}
    features = randn(2, 8, 20)
    masks = {
        name: randint(2, 2, 20, low=1) for name in ("feature_attention_mask", "input_features_mask") if name in takes
    }
    return {"input_features": features.mT if "speech_to_text" in model.config.model_type else features} | masks


def _with_placeholders(model, media, modality):
    """Prompts with as many as the model asks for."""
    token, takes = getattr(model.config, f"{modality}_token_id"), inspect.signature(model.forward).parameters
    for count in (37, 36, 17, 16, 10, 5, 4, 2, 1):  # some models take too few without a word
        inputs = _on("cpu", prompts(length=5 + count))
        inputs["input_ids"][:, 3 : 3 + count] = token
        if (start := getattr(model.config, "vision_start_token_id", None)) is not None:
            inputs["input_ids"][:, 2] = start
        for name in {"mm_token_type_ids", "token_type_ids"}.intersection(takes):
            inputs[name] = (inputs["input_ids"] == token).long()
        with contextlib.suppress(IndexError, RuntimeError, ValueError), torch.no_grad():
            model(**inputs, **media)
            return inputs | media
    raise ValueError("no number of placeholders fits")


def _with_media(model, kind):
    takes = inspect.signature(model.forward).parameters
    media = _on("cpu", _pictures(model, takes) if kind == "images" else _sounds(model, takes))
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        return media
    return _with_placeholders(model, media, "image" if kind == "images" else "audio")


def build(model_type):
    """A model, the kind of its inputs, and those. It raises where the rules here make no model that works.

    A model of images or sound gets text if they make nothing else that it takes.
    """
    kind, name = CATALOGUE[model_type]
    cls, config = getattr(hf, name), _config(model_type)
    with torch.device("meta"):
        if sum(each.numel() for each in cls(config).parameters()) > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(1)
        model = cls(config)
        for weight in model.parameters():  # as they start, the logits are so flat that beams tie
            if weight.ndim > 1:
                weight.normal_(std=0.25)
            else:
                weight += 0.1 * torch.randn_like(weight)
    trial = DEVICE if importlib.util.find_spec("fla") else "cpu"  # transformers 5.17 hands it any device's tensors
    model.eval().to(trial)
    found, inputs = "text", _on(trial, prompts())
    with contextlib.suppress(AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        if kind != "text":
            model.generate(**(media := _on(trial, _with_media(model, kind))), max_new_tokens=1)
            found, inputs = kind, media
    # On the CPU a bad index only raises. Some models also rebuild a layer in their first call.
    model.generate(**inputs, max_new_tokens=2)
    return model.to(DEVICE), found, _on(DEVICE, inputs)
