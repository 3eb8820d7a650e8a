"""What transformers does with a quantised checkpoint on loading."""

from typing import Any

import transformers


def was_dequantised(model: Any) -> bool:
    """Whether a model that still has its quantiser was expanded on loading, as GGUF files are."""
    config = getattr(model.hf_quantizer, "quantization_config", None)
    if getattr(config, "quant_method", None) == "gguf":
        return not getattr(model.hf_quantizer, "packed_modules", None)
    return getattr(config, "dequantize", False) or not getattr(config, "run_compressed", True)


def expanded_for_want_of_a_gpu(model: Any) -> str | None:
    """The format of its checkpoint, if transformers dequantises that on a CPU and keeps it on a GPU.

    Loading leaves no trace of that on the model, so this reads the checkpoint's config, from local files only.
    """
    if not model.name_or_path or getattr(model, "hf_quantizer", None) is not None:
        return None
    try:
        stored = transformers.PretrainedConfig.get_config_dict(model.name_or_path, local_files_only=True)[0]
    except (OSError, ValueError):
        return None
    settings = stored.get("quantization_config") or stored.get("text_config", {}).get("quantization_config") or {}
    method = settings.get("quant_method")
    return method if method in ("fp8", "mxfp4") and not settings.get("dequantize") else None
