"""Every private name of transformers that this package relies on, and every difference between its releases.

Differences are found by looking at the installed code, never by version number.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin, modeling_utils
from transformers.generation import utils as generation

GENERATE = "generate"
GET_PROCESSORS = "_get_logits_processor"
SAMPLE = "_sample"
BEAM_SEARCH = "_beam_search"

_SHARED = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus")
_SIGNATURES = {SAMPLE: (*_SHARED, "streamer", "model_kwargs"), BEAM_SEARCH: (*_SHARED, "model_kwargs")}
_NEEDED = ("_prefill", "_update_model_kwargs_for_generation", "_valid_auto_compile_criteria")

# Pieces of the stock loops that the fused ones replace. A model that overrides one needs the stock loop.
_REPLACED = {
    SAMPLE: ("_has_unfinished_sequences",),
    BEAM_SEARCH: (
        "_has_unfinished_sequences",
        "_beam_search_has_unfinished_sequences",
        "_check_early_stop_heuristic",
        "_get_running_beams_for_next_iteration",
        "_get_top_k_continuations",
        "_update_finished_beams",
    ),
}

# What a stock step calls on the model besides its forward, and what has repeated the inputs for the beams.
STEP_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
    "_expand_inputs_for_generation",
)
# Globals of a modeling file, which its attention layers use.
ATTENTION_TABLE = "ALL_ATTENTION_FUNCTIONS"
ROTATE = "apply_rotary_pos_emb"


@functools.cache
def is_known_loop(name: str, method: Callable[..., Any]) -> bool:
    known = tuple(inspect.signature(method).parameters) == _SIGNATURES[name]
    return known and all(hasattr(GenerationMixin, needed) for needed in _NEEDED)


def overrides(model: Any, name: str) -> bool:
    stock = inspect.getattr_static(GenerationMixin, name, None)
    return inspect.getattr_static(model, name, None) is not stock


def overridden_piece(model: Any, loop: str) -> str | None:
    return next((name for name in _REPLACED[loop] if overrides(model, name)), None)


def generate_wrapper(model: Any) -> str | None:
    """The class of transformers whose own `generate` stands between the caller and the ordinary one, as Whisper's."""
    owner = next(cls for cls in type(model).__mro__ if GENERATE in vars(cls))
    return owner.__name__ if owner is not GenerationMixin and owner.__module__.startswith("transformers") else None


def loop_for(config: Any, assistant: Any) -> str | None:
    """The name of the method that will decode, or None if it is not one of the two ordinary loops."""
    method = generation.GENERATION_MODES_MAPPING.get(config.get_generation_mode(assistant))
    return method if method in _SIGNATURES else None


def rows_per_prompt(config: Any) -> int:
    """How many times `generate()` repeats each input before a loop starts."""
    return max(config.num_beams, config.num_return_sequences)


class SpecialTokens(NamedTuple):
    pad: int | None
    eos: list[int] | None


def special_tokens(config: Any) -> SpecialTokens:
    pad, eos = config._pad_token_tensor, config._eos_token_tensor
    return SpecialTokens(None if pad is None else int(pad), None if eos is None else eos.flatten().tolist())


def prefill(model: Any, ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(ids, config, inputs, is_first_iteration=not config.is_assistant)


def next_inputs(model: Any, ids: torch.Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    return model.prepare_inputs_for_generation(ids, next_sequence_length=1 if inputs["use_cache"] else None, **inputs)


def carry_over(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Takes the cache from a forward's outputs, and lengthens the masks and positions by one."""
    is_encoder_decoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(outputs, inputs, is_encoder_decoder=is_encoder_decoder)


def sampling_forward(model: Any, config: Any, inputs: dict[str, Any]) -> Callable[..., Any]:
    """The model, or the compiled call that stock's sampling loop would make with a static cache."""
    return (
        model.get_compiled_call(config.compile_config) if model._valid_auto_compile_criteria(inputs, config) else model
    )


@contextlib.contextmanager
def sampling_mode(model: Any) -> Iterator[None]:
    """Some releases switch expert layers to another implementation for the sampling loop."""
    with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        yield


def cache_key(inputs: dict[str, Any]) -> str | None:
    return next((name for name in generation.ALL_CACHE_NAMES if name in inputs), None)


def reorder_cache(model: Any, cache: Any, parents: torch.Tensor) -> Any:
    if hasattr(model, "_reorder_cache"):
        return model._reorder_cache(cache, parents)
    if not hasattr(cache, "reorder_cache"):
        raise ValueError(f"Beam search must reorder the cache, and that of {type(model).__name__} cannot be reordered.")
    cache.reorder_cache(parents)
    return cache


@functools.cache
def cache_field() -> str:
    """The field of a generation's output that holds the cache."""
    names = {field.name for field in dataclasses.fields(generation.GenerateDecoderOnlyOutput)}
    return "cache" if "cache" in names else "past_key_values"


def sorts_drawn_beams() -> bool:
    """Whether beam sampling ranks its candidates by score, or leaves them in the order drawn."""
    return "sort" in inspect.unwrap(GenerationMixin._get_top_k_continuations).__code__.co_names


def phrase_min_length(processor: Any, ids: tuple[int, ...]) -> int:
    """How long a row must be for a sequence bias to apply. Older releases want one id more than the prefix."""
    return len(ids) - hasattr(processor, "multi_token_biases")


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def attention_function(config: Any) -> Any:
    """None for eager attention, which each modeling file has its own function for."""
    return getattr(modeling_utils, ATTENTION_TABLE).get(attention_name(config))


def attention_table(function: Callable[..., Any]) -> Any:
    """Stands in for the table of attention functions, and gives this one whatever the config names."""
    return types.SimpleNamespace(get_interface=lambda name, default: function)


def is_idle_hook(hook: Any) -> bool:
    """Hooks that transformers and PEFT leave on a model, and that do nothing in a decode step."""
    ours = str(getattr(hook, "__module__", "")).startswith(("transformers.", "peft."))
    return ours and getattr(hook, "__name__", "") in (
        "output_capturing_hook",
        "make_inputs_require_grad",
        "make_inputs_require_grads",
    )
