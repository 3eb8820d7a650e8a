"""Quicker ways to results that `generate()` works out anew in every call, before its loop starts."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig

from .as_shipped import is_transformers_own

_signatures: weakref.WeakKeyDictionary[Any, inspect.Signature] = weakref.WeakKeyDictionary()


def signature(method: Any, **options: Any) -> inspect.Signature:
    """`inspect.signature`, remembered for transformers' own methods. Each call asks for five or six."""
    function = method.__func__ if type(method) is types.MethodType else None
    if options or not is_transformers_own(function) or hasattr(function, "__signature__"):
        return inspect.signature(method, **options)
    if (known := _signatures.get(function)) is None:
        known = _signatures[function] = inspect.signature(method)
    return known


def generation_settings(config: Any, stock: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Those that were set on a model's config by mistake. Some releases build a default config even if it has none."""
    names = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    return {} if all(getattr(config, name, None) is None for name in names) else stock(config)
