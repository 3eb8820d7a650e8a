"""Gemma 4's assistant. It has no keys or values, and attends to the model's last sliding and last full layer."""

from typing import Any

import torch

from ...cache.pages import Layer
from . import LAST, Drafted, Head, is_same_vocabulary

_SLIDING = "sliding_attention"


def is_assistant(module: Any) -> bool:
    return hasattr(getattr(module, "config", None), "backbone_hidden_size") and hasattr(module, "pre_projection")


def _attention_shapes(decoder: Any) -> dict[str, tuple[int, int]]:
    """Key-value heads and their size, for each type of layer."""
    layers: Any = (getattr(each, "self_attn", None) for each in getattr(decoder, "layers", ()))
    heads = decoder.config.num_attention_heads
    return {
        x.layer_type: (heads // x.num_key_value_groups, x.head_dim) for x in layers if hasattr(x, "is_kv_shared_layer")
    }


def misfit(assistant: Any, model: Any) -> str | None:
    text, theirs = model.config.get_text_config(decoder=True), _attention_shapes(model.get_decoder())
    if not theirs:
        return f"it reads the KV cache of a Gemma 4 model, and this is a {type(model).__name__}"
    if assistant.backbone_hidden_size != text.hidden_size:
        return (
            f"it reads hidden states of size {assistant.backbone_hidden_size}, and the model's have {text.hidden_size}"
        )
    if not is_same_vocabulary(assistant.vocab_size, text.vocab_size):
        return f"it has {assistant.vocab_size} ids, and the model {text.vocab_size}"
    for kind, shape in _attention_shapes(assistant.model).items():
        if theirs.get(kind) != shape:
            return f"its {kind} reads keys of (heads, size) {shape}, and the model's has {theirs.get(kind, 'none')}"
    return None


class Assistant(Head):
    taps = (LAST,)

    def __init__(self, assistant: Any, model: Any) -> None:
        super().__init__(model, assistant.config.get_text_config(), assistant.dtype, assistant.device)
        self.name, self.sizes = type(assistant).__name__, (assistant.backbone_hidden_size,) * 2
        self.kinds, self.decoder, self.lm_head = (
            tuple(dict.fromkeys(self.config.layer_types)),
            assistant.model,
            assistant.lm_head,
        )
        self.pre_projection, self.post_projection = assistant.pre_projection, assistant.post_projection
        text = model.config.get_text_config(decoder=True)
        self.model_s_kinds, self.window = tuple(text.layer_types), text.sliding_window
        self.clusters, self.scores_all_ids = assistant.masked_embedding, assistant.masked_embedding is None

    def layers_read(self, layers: tuple[Layer, ...]) -> dict[int, Layer]:
        """A cache that was made without a config has no windows."""
        last = {kind: place for place, kind in enumerate(self.model_s_kinds[: len(layers)])}
        return {last[x]: layers[last[x]]._replace(window=self.window if x == _SLIDING else None) for x in self.kinds}

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """A small assistant scores only the likeliest clusters' tokens. Its own code reads a value on the host."""
        if (clusters := self.clusters) is None:
            return super().logits(hidden)
        best = clusters.centroids(hidden).topk(clusters.centroid_intermediate_top_k).indices
        ids = clusters.token_ordering.long().view(clusters.num_centroids, -1)[best].flatten(2)
        scores = (self.lm_head.weight[ids] @ hidden[..., None])[..., 0]
        return scores.new_full((*ids.shape[:2], self.config.vocab_size), -torch.inf).scatter_(2, ids, scores)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        cache: Any,
        features: torch.Tensor | None = None,
        hidden: torch.Tensor | None = None,
        **unused: Any,
    ) -> Drafted:
        both = torch.cat([self.embedded(input_ids, None), features if hidden is None else hidden], -1)  # type: ignore[list-item]
        hidden = self.decoder(
            inputs_embeds=self.pre_projection(both),
            attention_mask=dict.fromkeys(self.kinds),
            position_ids=position_ids,
            shared_kv_states={x: (cache.layers[i].keys, cache.layers[i].values) for i, x in enumerate(self.kinds)},
            use_cache=False,
        ).last_hidden_state
        return Drafted(self.logits(hidden), self.post_projection(hidden))
