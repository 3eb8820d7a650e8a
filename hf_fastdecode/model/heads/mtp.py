"""A checkpoint's own multi-token prediction (MTP) layer, which transformers discards on loading.

It is one more of the model's decoder layers, behind a projection of a token's embedding and the last hidden state.
The first such layer makes every draft, from its own output after the first.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from ...cache.pages import Layer
from ...fallbacks import Code, Fallback, Unsupported
from ...hf import cache_api, quantisers
from ...hf.checkpoints import Checkpoint
from ..formats.reading import Unreadable
from ..formats.stored import stored_parameter
from . import LAST, Drafted, Head, picked


class _Names(NamedTuple):
    """In a checkpoint, after a common prefix."""

    projection: str
    of_embedding: str
    of_hidden: str
    norm: str
    block: str

    def stored(self, key: str) -> str:
        """Of an entry of an `MtpLayer`'s state."""
        holder, _, rest = key.partition(".")
        return getattr(self, holder) + rest


QWEN = _Names("fc.", "pre_fc_norm_embedding.", "pre_fc_norm_hidden.", "norm.", "layers.0.")
_DEEPSEEK = _Names("eh_proj.", "enorm.", "hnorm.", "shared_head.norm.", "")  # and GLM
_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")  # of such layers, in a config


class MtpLayer(nn.Module):
    """Its modules have the fields of `_Names` as their names."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config, last = decoder.config, len(decoder.layers) - 1
        self.projection = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.of_embedding, self.of_hidden, self.norm = (
            type(decoder.norm)(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        if not hasattr(decoder, "rotary_emb"):
            raise Unreadable("the model has no `rotary_emb`")
        self.block = type(decoder.layers[last])(config, last)
        for module in self.block.modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = 0


def _found_in(checkpoint: Checkpoint) -> tuple[str, _Names] | None:
    """The first layer's prefix, and its names."""
    for names in (QWEN, _DEEPSEEK):
        end = f"{names.of_hidden}weight"
        if prefixes := [key.removesuffix(end) for key in checkpoint.keys if key.endswith(f".{end}")]:
            return min(prefixes, key=lambda each: (len(each), each)), names
    return None


def _is_announced(model: Any) -> bool:
    return any(getattr(model.config.get_text_config(), name, None) for name in _COUNTS)


def load(model: Any) -> MtpLayer | None:
    """From the model's local files. None if they have no such layer, and `Unsupported` if it cannot be read."""
    if (checkpoint := Checkpoint.of(model)) is None and model.name_or_path and _is_announced(model):
        raise Unsupported(Fallback(Code.WEIGHTS, f"no safetensors files could be read at `{model.name_or_path}`"))
    if checkpoint is None or (found := _found_in(checkpoint)) is None:
        return None
    (prefix, names), scheme, weights = found, quantisers.scheme_of_experts(model), {}
    try:
        with torch.device("meta"):
            layer = MtpLayer(model.get_decoder())
        parameters = dict(layer.named_parameters())
        for key, like in layer.state_dict().items():
            dtype = model.dtype if key in parameters else like.dtype
            name = prefix + names.stored(key)
            weights[key] = stored_parameter(checkpoint, name, len(like), scheme, dtype, model.device)
        layer.load_state_dict(weights, assign=True)
    except torch.OutOfMemoryError:
        raise Unsupported(Fallback(Code.MEMORY, "there was no memory for it")) from None
    except (Unreadable, AttributeError, KeyError, RuntimeError, TypeError) as error:
        why = error.args[0] if type(error) is Unreadable else " ".join(str(error).split())
        raise Unsupported(
            Fallback(Code.WEIGHTS, f"its weights are not those of the model's last layer: {why}")
        ) from None
    return layer.eval().requires_grad_(False)


class Mtp(Head):
    name, taps = "multi-token prediction", (LAST,)

    def __init__(self, layer: MtpLayer, model: Any) -> None:
        decoder = model.get_decoder()
        super().__init__(model, decoder.config, model.dtype, model.device)
        self.layer, self.rotary_emb, self.lm_head = layer, decoder.rotary_emb, model.get_output_embeddings()
        self.sizes = (decoder.config.hidden_size,) * 2

    def own_layer(self, layers: tuple[Layer, ...]) -> Layer:
        return layers[-1]._replace(window=None)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        cache: Any,
        features: torch.Tensor | None = None,
        hidden: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        picks: torch.Tensor | None = None,
    ) -> Drafted:
        layer, embeds = self.layer, self.embedded(input_ids, inputs_embeds)
        both = [layer.of_embedding(embeds), layer.of_hidden(features if hidden is None else hidden)]
        if hasattr(self.rotary_emb, "mrope_section"):  # which takes three axes, and not the text's fourth
            position_ids = position_ids[-3:] if position_ids.ndim == 3 else position_ids.expand(3, -1, -1)
        hidden = layer.block(
            layer.projection(torch.cat(both, -1)),
            attention_mask=attention_mask,
            position_embeddings=self.rotary_emb(embeds, position_ids),
            **{cache_api.cache_field(): cache},
        )
        hidden = picked(layer.norm(hidden), picks)
        return Drafted(self.logits(hidden), hidden)
