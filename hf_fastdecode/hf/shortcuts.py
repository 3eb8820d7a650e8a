"""A quicker way to a result that `generate()` works out anew in every call, before its loop starts."""

from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig


def generation_settings(config: Any, stock: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Those that were set on a model's config by mistake. Some releases build a default config even if it has none."""
    names = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    return {} if all(getattr(config, name, None) is None for name in names) else stock(config)
