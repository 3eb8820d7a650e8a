"""EAGLE-3 (Li et al., 2025): one Llama layer on three of a model's hidden states, with a smaller vocabulary."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama as llama

from ...cache.pages import Layer
from ...hf import attention_api, cache_api
from . import Drafted, Head, is_same_vocabulary, layers_of, picked

_CONFIG, _WEIGHTS, _PICKLED = "config.json", "model.safetensors", "pytorch_model.bin"
_TAPS = "eagle_aux_hidden_state_layer_ids"


class _Layer(nn.Module):
    """Its attention reads a token's embedding beside the hidden state."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = llama.LlamaAttention(config, 0), llama.LlamaMLP(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            size = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, size, config.attention_bias))
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.norm_before_residual = bool(getattr(config, "norm_before_residual", False))

    def forward(self, embeds: torch.Tensor, hidden: torch.Tensor, **attending: Any) -> torch.Tensor:
        normed = self.hidden_norm(hidden)
        attended = self.self_attn(torch.cat([self.input_layernorm(embeds), normed], -1), **attending)[0]
        hidden = (normed if self.norm_before_residual else hidden) + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def _stated_taps(config: Any) -> tuple[int, ...] | None:
    """SpecForge numbers the layers whose outputs are read, and vLLM those whose inputs are."""
    if outputs := (getattr(config, "eagle_config", None) or {}).get(_TAPS):
        return tuple(sorted(each + 1 for each in outputs))
    return tuple(sorted(getattr(config, _TAPS, None) or ())) or None


class Eagle3Head(nn.Module):
    """An EAGLE-3 draft head, for `generate(..., speculate=head)`.

    Args:
        config: A `LlamaConfig` of its one layer. `target_hidden_size` and `eagle_aux_hidden_state_layer_ids` may say
            which hidden states it reads.
        ids: The model's ids that it can draft, in rising order. By default all.
    """

    ids: torch.Tensor
    embed_tokens: nn.Embedding | None

    def __init__(self, config: hf.LlamaConfig, ids: torch.Tensor | None = None) -> None:
        super().__init__()
        ids = torch.arange(config.vocab_size, device="cpu") if ids is None else ids.long()
        if ids.ndim != 1 or not len(ids) or ids.min() < 0 or ids.max() >= config.vocab_size:
            raise ValueError(f"An EAGLE-3 head's ids must be a list of some of its {config.vocab_size} tokens.")
        self.config = config = attention_api.with_dense_masks(copy.deepcopy(config))
        self.target_size = getattr(config, "target_hidden_size", None) or config.hidden_size
        self.fc = nn.Linear(len(_stated_taps(config) or range(3)) * self.target_size, config.hidden_size, bias=False)
        self.midlayer, self.rotary_emb = _Layer(config), llama.LlamaRotaryEmbedding(config)
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, len(ids), bias=False)
        self.register_module("embed_tokens", None)  # Most heads use the model's.
        self.register_buffer("ids", ids, persistent=False)

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, **download: Any
    ) -> "Eagle3Head":
        """Loads a head onto the CPU, from a folder or the Hub, in the layout of EAGLE, SpecForge or Speculators.

        `download` takes the Hub's keywords, such as `revision` and `token`.
        """

        def path_of(file: str) -> str | None:
            try:
                return hf.utils.cached_file(os.fspath(name), file, **download)
            except OSError:
                if file != _WEIGHTS:
                    raise
                return None

        settings = json.loads(Path(path_of(_CONFIG) or "").read_text(encoding="utf-8-sig"))
        settings |= settings.pop("transformer_layer_config", None) or {}
        for key in ("architectures", "auto_map", "model_type", "layer_types"):
            settings.pop(key, None)
        if (path := path_of(_WEIGHTS)) is not None:
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path_of(_PICKLED) or "", "cpu", weights_only=True)
        weights = {key.replace("layers.0.", "midlayer.", 1): each for key, each in weights.items() if key != "t2d"}
        if "midlayer.hidden_norm.weight" not in weights:
            raise ValueError(f"{os.fspath(name)!r} is no EAGLE-3 head: its layer has no `hidden_norm`.")
        offsets = weights.pop("d2t", None)
        with torch.device("meta"):
            ids = None if offsets is None else offsets + torch.arange(len(offsets), device="cpu")
            head = cls(hf.LlamaConfig(**settings), ids)
            if "embed_tokens.weight" in weights:
                head.embed_tokens = nn.Embedding(*weights["embed_tokens.weight"].shape)
        head.rotary_emb, dtype = (
            llama.LlamaRotaryEmbedding(head.config),
            dtype or weights["midlayer.mlp.up_proj.weight"].dtype,
        )
        try:
            head.load_state_dict({key: each.to(dtype, copy=True) for key, each in weights.items()}, assign=True)
        except RuntimeError as error:
            raise ValueError(f"{os.fspath(name)!r} is no EAGLE-3 head of a known kind. {error}") from None
        return head.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes it in EAGLE's own layout, which vLLM and SGLang load too."""
        ids, folder = self.ids.cpu(), Path(folder)
        tables = {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(self.config.vocab_size), ids)}
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(ids), "num_hidden_layers": 1}
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(self.state_dict() | tables, folder / _WEIGHTS, {"format": "pt"})
        (folder / _CONFIG).write_text(json.dumps(self.config.to_diff_dict() | own, indent=2))

    def taps(self, layers: int) -> tuple[int, ...]:
        """The entries of `hidden_states` that it reads, for a model of so many layers."""
        return _stated_taps(self.config) or (2, layers // 2, layers - 3)

    def forward(
        self,
        inputs_embeds: torch.Tensor,
        hidden: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
    ) -> torch.Tensor:
        """The next hidden states, whose logits are `lm_head(norm(...))`. With no mask its attention is causal.

        `hidden` is of the token before each embedded one: `fc` of the model's features, or an earlier result.
        """
        attending = {"attention_mask": attention_mask, cache_api.cache_field(): cache}
        return self.midlayer(
            inputs_embeds, hidden, position_embeddings=self.rotary_emb(hidden, position_ids), **attending
        )


def misfit(head: Eagle3Head, model: Any) -> str | None:
    text = model.config.get_text_config(decoder=True)
    layers, sizes = len(layers_of(model)), (head.target_size, getattr(text, "hidden_size", 0))
    if sizes[0] != sizes[1]:
        return f"it reads hidden states of size {sizes[0]}, and the model's have {sizes[1]}"
    if not is_same_vocabulary(head.config.vocab_size, text.vocab_size):
        return f"it has {head.config.vocab_size} ids, and the model {text.vocab_size}"
    if not all(0 <= each < layers for each in head.taps(layers)):
        return f"it reads the inputs of layers {list(head.taps(layers))}, and the model's decoder has {layers} `layers`"
    size = (head.embed_tokens or model.get_input_embeddings()).weight.shape[1]
    if size != head.config.hidden_size:
        return f"it takes embeddings of size {head.config.hidden_size}, and the model's have {size}"
    return None


class Eagle(Head):
    def __init__(self, head: Eagle3Head, model: Any) -> None:
        super().__init__(model, head.config, head.norm.weight.dtype, head.norm.weight.device)
        self.head, self.name, self.taps = head, type(head).__name__, head.taps(len(layers_of(model)))
        self.lm_head = head.lm_head
        self.sizes, self.has_own_embeddings = (head.fc.in_features, head.fc.out_features), head.embed_tokens is not None

    def own_layer(self, layers: tuple[Layer, ...]) -> Layer:
        return Layer(self.config.num_key_value_heads, self.head.midlayer.self_attn.head_dim, self.dtype)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        features: torch.Tensor | None = None,
        hidden: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        picks: torch.Tensor | None = None,
        **attending: Any,
    ) -> Drafted:
        head: Any = self.head
        if self.has_own_embeddings:
            inputs_embeds = head.embed_tokens(input_ids.clamp(max=head.embed_tokens.num_embeddings - 1))
        hidden = head.fc(features) if hidden is None else hidden
        positions = position_ids if position_ids.ndim == 2 else position_ids[-1]
        hidden = picked(head(self.embedded(input_ids, inputs_embeds), hidden, positions, **attending), picks)
        own = self.logits(normed := head.norm(hidden))
        if own.shape[-1] < self.config.vocab_size:
            own = own.new_full((*own.shape[:-1], self.config.vocab_size), -torch.inf).index_copy_(-1, head.ids, own)
        return Drafted(own, normed if getattr(self.config, "norm_output", False) else hidden)
