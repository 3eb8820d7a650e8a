"""The models whose decode step is known to be safe on the shared cache and in a graph.

A class belongs here when its step depends on nothing but the token, its position and the cache; when its attention goes
through transformers' attention interface, straight after any rotary embedding; and when `tests/models.py` builds it.
"""

from typing import Any, NamedTuple

from .reasons import Unsupported


class Family(NamedTuple):
    limit: str | None = None  # the config's length from which only the model's own code knows what a step does
    limit_is_switch: bool = False  # whether prompts that are already past it decode as usual
    typed_tokens: bool = False  # whether `token_type_ids` of zero change nothing
    masks_encoder: bool = True  # whether the cross-attention heeds an encoder-decoder's `attention_mask`
    checkpoints_always: bool = False  # whether gradient checkpointing drops the cache even without gradients


_FAMILIES = {
    "BartForConditionalGeneration": Family("max_position_embeddings"),
    "Gemma2ForCausalLM": Family(),
    "Gemma3ForCausalLM": Family(),
    "Gemma3ForConditionalGeneration": Family(typed_tokens=True),
    "GPT2LMHeadModel": Family("n_positions", checkpoints_always=True),
    "GPTNeoXForCausalLM": Family(),
    "LlamaForCausalLM": Family(),
    "MarianMTModel": Family("max_position_embeddings"),
    "MistralForCausalLM": Family(),
    "Phi3ForCausalLM": Family("original_max_position_embeddings", limit_is_switch=True),
    "Qwen2ForCausalLM": Family(),
    "Qwen3ForCausalLM": Family(),
    "T5ForConditionalGeneration": Family(),
    "WhisperForConditionalGeneration": Family("max_target_positions", masks_encoder=False),
}

OUTSIDE_THE_STEP = ("encoder", "vision_tower", "multi_modal_projector")  # names of modules


def family_of(model: Any) -> Family:
    cls = type(model)
    if cls.__name__ not in _FAMILIES or not cls.__module__.startswith("transformers.models."):
        name = cls.__name__ if cls.__module__.startswith("transformers.") else f"{cls.__module__}.{cls.__name__}"
        raise Unsupported(f"{name} is not among the models whose step is known to be safe to replay")
    return _FAMILIES[cls.__name__]
