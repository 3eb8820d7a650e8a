"""transformers' tables of attention and mask functions."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from transformers import (
    masking_utils,
    modeling_flash_attention_utils,
    modeling_utils,
)

from .experts_api import experts_table

# Globals of a modeling file, which its attention layers use.
ATTENTION_TABLE = "ALL_ATTENTION_FUNCTIONS"
_DENSE = "sdpa"  # the attention implementation whose masks are tensors of booleans
_USUAL_MASKS = {  # by the file of an attention function
    "eager": "eager_mask",
    "sdpa_attention": "sdpa_mask",
    "flash_attention": "flash_attention_mask",
    "flex_attention": "flex_attention_mask",
}
EXPAND, EXPANSION = "expand_kv", "kv_b_proj"  # a latent attention's method, and the layer that it applies


def attention_named(name: str | None) -> Any:
    """None for eager attention, which each modeling file has its own function for."""
    return getattr(modeling_utils, ATTENTION_TABLE).get(name)


def _mask_named(name: str | None) -> Any:
    """None where transformers builds no mask at all."""
    table = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return table[name] if name in table._global_mapping else None


def registered_functions(config: Any) -> tuple[Any, ...]:
    """What the config's implementations stand for in transformers' tables, and the mask of `with_dense_masks`."""
    name, experts = config._attn_implementation, experts_table().get(config._experts_implementation)
    return attention_named(name), _mask_named(name), _mask_named(_DENSE), experts


def function_tables() -> list[dict[str, Any]]:
    """The dictionaries behind `registered_functions`."""
    tables = (getattr(modeling_utils, ATTENTION_TABLE), masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, experts_table())
    return [each for table in tables for each in (table._global_mapping, table._local_mapping)]


def masks_of(config: Any) -> Iterator[tuple[str, Any, bool]]:
    """The config's attention implementation, and the one of `with_dense_masks`.

    Each comes with its mask function, and with whether that is the one which transformers gives such attention.
    """
    for name in (config._attn_implementation, _DENSE):
        home, mask = str(getattr(attention_named(name), "__module__", "eager")).rpartition(".")[2], _mask_named(name)
        yield name, mask, mask is not None and mask is getattr(masking_utils, _USUAL_MASKS.get(home, ""), mask)


def attention_table(attend: Callable[..., Any]) -> Any:
    """Stands in for the table of attention functions. `attend` is first given the name and the eager function."""
    return types.SimpleNamespace(get_interface=lambda name, default: functools.partial(attend, name, default))


def is_flash_attention(function: Any) -> bool:
    """Hub kernels for flash attention go through the same function."""
    return getattr(function, "__module__", None) == "transformers.integrations.flash_attention"


def is_fused_attention(function: Any) -> bool:
    return is_flash_attention(function) or function.__module__ == "transformers.integrations.flex_attention"


@functools.lru_cache
def keywords_read_by(attention: Callable[..., Any]) -> frozenset[str]:
    """Its parameters, and every string in its code, since it may look any of those up in its `**kwargs`.

    Running it would show only the branches taken, and flash attention cannot run on a CPU.
    """
    code = inspect.unwrap(attention).__code__
    names = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_consts}
    if is_flash_attention(attention):
        names.update(modeling_flash_attention_utils.FlashAttentionKwargs.__annotations__)
    return frozenset(name for name in names if isinstance(name, str))


def with_dense_masks(config: Any) -> Any:
    """Changes the config, so that its masks are built as tensors of booleans."""
    config._attn_implementation = _DENSE
    return config
