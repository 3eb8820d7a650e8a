"""Special cases for particular models and libraries, which no trace of a step could find."""

import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..fallbacks import Code, Fallback

# Their `prepare_inputs_for_generation` drops the cache when the sequences pass this length of the config.
_DROPS_CACHE_AT = dict.fromkeys(("phi3", "phi4_multimodal", "phimoe"), "original_max_position_embeddings")
# Their `token_type_ids` mark images, as other models' `mm_token_type_ids` do.
_TYPES_MARK_IMAGES = ("gemma3", "gemma3n")
# Attention that is written out as BART's once was, and that can go through the attention interface.
WRITTEN_OUT_ATTENTION = ("TrOCRAttention", "XGLMAttention")
# Their files ask whether they are being compiled only to skip a warning, for which they would read on the host.
WARN_UNLESS_COMPILED = ("transformers.models.csm.modeling_csm",)
# Unless it is told how many to keep, it leaves out the first token's logits, even if that is the only one.
DROPS_ITS_FIRST_LOGITS = ("CsmDepthDecoderForCausalLM",)
# Qwen-VL and its kin leave this on the model, for callers who pass no positions.
UNREAD_ATTRIBUTES = ("rope_deltas",)
# Qwen3-VL's decoder takes a list of features for the tokens that a mask marks. A method adds one to a layer's output.
DEEPSTACK, DEEPSTACK_MASK, ADD_DEEPSTACK = "deepstack_visual_embeds", "visual_pos_masks", "_deepstack_process"
# Hooks that a library sets for one of its features, so that no user could remove them. By the start of their names.
HOOKS_OF_FEATURES = {
    "peft.tuners.lora.model._adapter_names": Fallback(
        Code.USER_CODE,
        "`adapter_names` chooses an adapter for each row",
        "call `set_adapter`, and generate for one adapter at a time",
    ),
    "peft.tuners.lora.model._alora": Fallback(
        Code.USER_CODE, "PEFT switches an aLoRA adapter on with hooks, at its invocation tokens"
    ),
    **dict.fromkeys(
        (f"torch.nn.utils.{each}." for each in ("prune", "weight_norm", "spectral_norm")),
        Fallback(
            Code.WEIGHTS, "{} computes its weight anew in each forward", "make that permanent, as `prune.remove` does"
        ),
    ),
    "torch.distributed.fsdp.": Fallback(
        Code.WEIGHTS, "FSDP gathers the weights in each forward", "generate with an unsharded model"
    ),
}
ROPE_FOLLOWS_LENGTH = Fallback(Code.LENGTH, "the rotary embedding follows the length")
_BACKBONE = "backbone_model"  # CSM's decoder, which its `get_decoder` does not find
OWNER = "module"  # by which a weight of bitsandbytes points back at its layer


def cache_drop(config: Any) -> tuple[str, int] | None:
    name = _DROPS_CACHE_AT.get(config.model_type)
    return None if name is None or getattr(config, name, None) is None else (name, getattr(config, name))


def marks_images(config: Any, name: str) -> bool:
    """Whether zeros in this input say that a prompt is plain text."""
    return name == "mm_token_type_ids" or (name == "token_type_ids" and config.model_type in _TYPES_MARK_IMAGES)


def grows_its_table(module: nn.Module) -> bool:
    """M2M100 and its kin ask whether a table of positions must grow. Short of its end, it need not."""
    return hasattr(type(module), "make_weights")


def has_bias_by_distance(module: nn.Module) -> bool:
    """T5 and its kin give all keys beyond `relative_attention_max_distance` the same bias."""
    return bool(vars(module).get("has_relative_attention_bias"))


def clamps_only_in_a_prefill(module: nn.Module) -> bool:
    """Mamba-2's layers apply their `time_step_limit` to a prompt, and not to a generated token."""
    return tuple(vars(module).get("time_step_limit") or (0, math.inf)) != (0, math.inf)


def first_length_read(config: Any) -> int:
    """Llama 4 scales its queries by a step function of the length, padding included. Below this it is constant."""
    text = config.get_text_config(decoder=True)
    return text.floor_scale - 1 if text.model_type == "llama4_text" else 0


def looks_for_outliers(module: nn.Module) -> bool:
    """bitsandbytes' 8-bit layers count them on the host."""
    return bool(getattr(vars(module).get("state"), "threshold", 0))


def settle(module: Any, dtype: torch.dtype) -> bool:
    """Makes any change that the module would make to itself in its next forward, and says whether there may be one.

    PEFT takes an adapter that is merged and disabled out of the weights. bitsandbytes casts biases, and moves scales.
    """
    if vars(module).get("merged_adapters") and getattr(module, "disable_adapters", False):
        module.unmerge()
        return True
    if isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes."):
        module.forward(torch.zeros(1, module.in_features, dtype=dtype, device=module.weight.device))
        return True
    return False


def _beside(module: Any, decoder: Any) -> list[nn.Module] | None:
    """None if the module does not hold the decoder."""
    if module is decoder:
        return []
    inner = [each for each in module._modules.values() if each is decoder or isinstance(each, PreTrainedModel)]
    for holder in inner:
        if (found := _beside(holder, decoder)) is not None:
            return found + [each for each in inner if each is not holder]
    return None


def towers(model: Any) -> set[nn.Module]:
    """The models beside the decoder, such as encoders. They are not guarded, so a step that calls one is refused."""
    decoder = model._modules.get(_BACKBONE) or model.get_decoder()
    return set() if isinstance(decoder, nn.Linear) else set(_beside(model, decoder) or ())
