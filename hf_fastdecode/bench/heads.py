"""Draft heads of random weights and published sizes. They show what a step costs, and nothing of acceptance."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers as hf

from ..model.heads import mtp
from ..model.heads.eagle import Eagle3Head

_DRAFT_VOCABULARY = 32000  # of EAGLE-3's head for Llama-3.1-8B
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def eagle_for(model: Any) -> Eagle3Head:
    config = hf.LlamaConfig(**{name: getattr(model.config, name) for name in _SIZES})
    with model.device:
        return Eagle3Head(config, torch.arange(min(_DRAFT_VOCABULARY, config.vocab_size))).to(model.dtype).eval()


def give_an_mtp_layer(model: Any, folder: str) -> None:
    """The model then seems to have come from this folder, whose checkpoint has such a layer under Qwen's names."""
    with model.device:
        layer = mtp.MtpLayer(model.get_decoder()).to(model.dtype)
    weights = {"mtp." + mtp.QWEN.stored(key): each for key, each in layer.state_dict().items()}
    safetensors.torch.save_file(weights, Path(folder) / "model.safetensors")
    model.name_or_path = folder
