"""What transformers does with a quantised checkpoint on loading."""

import importlib
from typing import Any

from ..fallbacks import Code, Fallback
from .checkpoints import stored_quantisation

# These have been run beside stock. Others may hand tensors to kernels that neither a trace nor a lazy tensor sees.
REPLAYED_LIBRARIES = frozenset({"bitsandbytes", "torchao"})
FP8_LINEAR, _FP8_HOME, _FP8_EMBEDDING = "FP8Linear", "transformers.integrations.finegrained_fp8", "FP8Embedding"
MXFP4_REMEDY = "load it with `Mxfp4Config(dequantize=True)`, and its experts are packed again for our kernels"


def _method_of(model: Any) -> Any:
    return getattr(getattr(getattr(model, "hf_quantizer", None), "quantization_config", None), "quant_method", None)


def _was_dequantised(model: Any) -> bool:
    """Whether a model that still has its quantiser was expanded on loading, as GGUF files are."""
    config = getattr(model.hf_quantizer, "quantization_config", None)
    if _method_of(model) == "gguf":
        return not getattr(model.hf_quantizer, "packed_modules", None)
    return getattr(config, "dequantize", False) or not getattr(config, "run_compressed", True)


def has_readable_method(model: Any) -> bool:
    """Whether every layer that its quantiser makes is one that we know or refuse."""
    return _method_of(model) in ("compressed-tensors", "fp8")


def fallback_for(model: Any) -> Fallback | None:
    """For a model none of whose layers has our forward."""
    if (
        getattr(model, "hf_quantizer", None) is None
        or _was_dequantised(model)
        or _method_of(model) in REPLAYED_LIBRARIES
    ):
        return None
    text = f"the model is quantised by {type(model.hf_quantizer).__name__}, whose layers have not been checked"
    return Fallback(Code.WEIGHTS, text, MXFP4_REMEDY if _method_of(model) == "mxfp4" else None)


def is_in_fp8(module: Any) -> bool:
    """Whether it is a linear layer or a layer of experts of the fine-grained FP8. Its embedding is plain PyTorch."""
    return type(module).__module__ == _FP8_HOME and type(module).__name__ != _FP8_EMBEDDING


def scheme_of_experts(model: Any) -> Any:
    """compressed-tensors' scheme, by which transformers has expanded them."""
    if _method_of(model) != "compressed-tensors":
        return None
    integration = importlib.import_module("transformers.integrations.compressed_tensors")
    return integration.get_experts_scheme(model.hf_quantizer.compressor.quantization_config)


def would_use_hub_kernels(model: Any) -> bool:
    """Whether a checkpoint in MXFP4 that was expanded on this CPU may be left to the Hub's kernels on a GPU."""
    settings = stored_quantisation(model) if getattr(model, "hf_quantizer", None) is None else {}
    return settings.get("quant_method") == "mxfp4" and not settings.get("dequantize")
