"""Every private name of transformers that this package relies on, and every difference between its releases.

Differences are found by looking at the installed code. Only the replayed forward goes by version number, because it
rests on what each model's step was seen to do.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from transformers import GenerationMixin, modeling_flash_attention_utils, modeling_layers, modeling_utils
from transformers.generation import utils as generation

GENERATE = "generate"
GET_PROCESSORS = "_get_logits_processor"
GET_CRITERIA = "_get_stopping_criteria"
SAMPLE = "_sample"
BEAM_SEARCH = "_beam_search"
ALIGN, WARP = "_extract_token_timestamps", "_dynamic_time_warping"  # Whisper's method, and a function that it calls

_SHARED = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus")
_SIGNATURES = {SAMPLE: (*_SHARED, "streamer", "model_kwargs"), BEAM_SEARCH: (*_SHARED, "model_kwargs")}
_PROCESSOR_ARGUMENTS = {"generation_config", "input_ids_seq_length", "encoder_input_ids", "logits_processor"}
_FIRST_REPLAYED = (5, 17)

# The helpers that the fused loops call, each with a count of positional arguments and the keywords that it must take.
_HELPERS = [("_update_model_kwargs_for_generation", 2, ["is_encoder_decoder"]), ("_valid_auto_compile_criteria", 2, [])]
_POSITIONS: tuple[str, int, list[str]] = ("_get_initial_cache_position", 3, [])
_PREFILLS = {  # by the last release that starts a call this way
    "4.57": [_POSITIONS, ("_prefill_chunking", 2, [])],
    "5.2": [_POSITIONS, ("_prefill", 3, [])],
    "newest": [("_prefill", 3, ["is_first_iteration"])],
}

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

REPEAT = "_expand_inputs_for_generation"
# What a stock step calls on the model besides its forward, and what has repeated the inputs for the beams.
STEP_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
    REPEAT,
)
# Globals of a modeling file, which its attention layers use.
ATTENTION_TABLE = "ALL_ATTENTION_FUNCTIONS"
ROTATE = "apply_rotary_pos_emb"
# The `kernels` package marks a module whose forward it has set. It wraps a function in a module too, and gives each
# module that calls the function a copy of that.
KERNEL_MARK, KERNEL_FUNCTIONS = "_kernel_repo", "_kernel_funcs"
# A model hooks its layers when it is first asked for their outputs.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
CAPTURE_OF_OUTPUTS = (HOOKS_INSTALLED, "_forward_hooks")
# Attributes of a module that a replayed step has no use for.
OUTSIDE_A_REPLAY = ("_gradient_checkpointing_func", HOOKS_INSTALLED, KERNEL_MARK, KERNEL_FUNCTIONS)


@functools.cache
def _takes(method: Callable[..., Any] | None, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(method).bind(*range(1 + positional), **dict.fromkeys(keywords))  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def _has(helpers: list[tuple[str, int, list[str]]]) -> bool:
    return all(_takes(getattr(GenerationMixin, name, None), count, tuple(names)) for name, count, names in helpers)


@functools.lru_cache  # each `patch` brings new wrappers
def _parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


def _slices_by_length() -> bool:
    """Whether a step is told how many ids are new. Before, `cache_position` told it."""
    return "next_sequence_length" in _parameters(GenerationMixin.prepare_inputs_for_generation)


def _era() -> str:
    return "newest" if _slices_by_length() else "5.2" if hasattr(GenerationMixin, "_prefill") else "4.57"


def has_known_seams() -> bool:
    """Whether `generate()` still builds its processors and picks its loops where this package wraps them."""
    build = getattr(GenerationMixin, GET_PROCESSORS, None)
    loops = set(getattr(generation, "GENERATION_MODES_MAPPING", {}).values())
    known = build is not None and _PROCESSOR_ARGUMENTS.issubset(_parameters(build))
    return known and all(name in loops and hasattr(GenerationMixin, name) for name in _SIGNATURES)


def is_known_loop(name: str, method: Callable[..., Any], config: Any) -> bool:
    """Whether the fused loop can stand in for `method`: it has the usual signature, and so has all that it calls."""
    tokens = hasattr(config, "_pad_token_tensor") and hasattr(config, "_eos_token_tensor")
    helpers = _has(_HELPERS) and _has(_PREFILLS[_era()]) and hasattr(generation, "ALL_CACHE_NAMES")
    return _parameters(method) == _SIGNATURES[name] and tokens and helpers


def too_old_to_replay() -> str | None:
    """Why the installed release rules the replayed forward out."""
    if Version(transformers.__version__).release >= _FIRST_REPLAYED:
        return None
    first = ".".join(map(str, _FIRST_REPLAYED))
    return f"the replayed one needs transformers {first}, not {transformers.__version__} (upgrade it)"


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
    return int(max(config.num_beams, config.num_return_sequences))


class SpecialTokens(NamedTuple):
    pad: int | None
    eos: list[int] | None


def special_tokens(config: Any) -> SpecialTokens:
    pad, eos = config._pad_token_tensor, config._eos_token_tensor
    return SpecialTokens(None if pad is None else int(pad), None if eos is None else eos.flatten().tolist())


def prefill(model: Any, ids: torch.Tensor, config: Any, inputs: dict[str, Any], *, sampling: bool) -> Any:
    """The first forward of a call. It may change `inputs`."""
    era = _era()
    if era == "newest":
        return model._prefill(ids, config, inputs, is_first_iteration=not config.is_assistant)
    if era == "5.2" and not config.is_assistant:
        return model._prefill(ids, config, inputs)
    inputs.update(model._get_initial_cache_position(ids.shape[1], ids.device, inputs))
    if era == "4.57" and sampling and config.prefill_chunk_size is not None:
        after_chunks = model._prefill_chunking(ids, config, **inputs)
        inputs.clear()
        inputs.update(after_chunks)
    return model(**next_inputs(model, ids, inputs), return_dict=True)


def next_inputs(model: Any, ids: torch.Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    if not _slices_by_length():
        return model.prepare_inputs_for_generation(ids, **inputs)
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


def streams_before_stopping() -> bool:
    """Whether a streamer gets a token before the stopping criteria see it, as in older releases."""
    return "put" in inspect.unwrap(getattr(GenerationMixin, SAMPLE)).__code__.co_names


def keeps_first_edit() -> bool:
    """Whether beams keep what a processor writes into the ids in the first step. Later releases lend it a copy."""
    return _era() == "4.57"


def cache_key(inputs: dict[str, Any]) -> str | None:
    return next((name for name in generation.ALL_CACHE_NAMES if name in inputs), None)


@functools.cache
def _knows_one_cache(job: str) -> bool:
    """Whether this is an older release whose loops look only for `past_key_values`, to "reorder" or to "return" it."""
    code = inspect.unwrap(getattr(GenerationMixin, BEAM_SEARCH)).__code__
    return "past_key_values" in code.co_consts and (job == "reorder" or "ALL_CACHE_NAMES" not in code.co_names)


def reordered_cache_key(inputs: dict[str, Any]) -> str | None:
    if _knows_one_cache("reorder"):
        return None if inputs.get("past_key_values") is None else "past_key_values"
    return cache_key(inputs)


def returned_cache(cache: Any, inputs: dict[str, Any]) -> Any:
    return inputs.get("past_key_values") if _knows_one_cache("return") else cache


def reorders_its_cache(model: Any) -> bool:
    return hasattr(type(model), "_reorder_cache") or "_reorder_cache" in vars(model)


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


def holds_nothing(layer: Any) -> bool:
    """Newer caches have such a layer for each of the model's that shares another's keys, or does not attend."""
    return type(layer) is getattr(transformers.cache_utils, "DummyLayer", None)


def processor_classes(*names: str) -> tuple[type, ...]:
    """Those that this release has."""
    return tuple(getattr(transformers, name) for name in names if hasattr(transformers, name))


def weighs_times_against_text(processor: Any) -> bool:
    return bool(processor._detect_timestamp_from_logprob)


def owner_of(method: str) -> type:
    """The class that has a method which this package wraps."""
    if method != ALIGN:
        return GenerationMixin
    return importlib.import_module("transformers.models.whisper.generation_whisper").WhisperGenerationMixin


def sorts_drawn_beams() -> bool:
    """Whether beam sampling ranks its candidates by score, or leaves them in the order drawn."""
    return "sort" in inspect.unwrap(GenerationMixin._get_top_k_continuations).__code__.co_names


def phrase_min_length(processor: Any, ids: tuple[int, ...]) -> int:
    """How long a row must be for a sequence bias to apply. Older releases want one id more than the prefix."""
    return len(ids) - hasattr(processor, "multi_token_biases")


def attention_named(name: str | None) -> Any:
    """None for eager attention, which each modeling file has its own function for."""
    return getattr(modeling_utils, ATTENTION_TABLE).get(name)


def attention_function(config: Any) -> Any:
    return attention_named(config._attn_implementation)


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
    code = inspect.unwrap(attention).__code__
    names = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_consts}
    if is_flash_attention(attention):
        names.update(modeling_flash_attention_utils.FlashAttentionKwargs.__annotations__)
    return frozenset(name for name in names if isinstance(name, str))


def is_seam(name: str, value: Any) -> bool:
    """Whether this global of a modeling file attends, rotates or builds a mask."""
    builds_mask = name.startswith("create_") and getattr(value, "__module__", None) == "transformers.masking_utils"
    return value is not None and (builds_mask or name in (ATTENTION_TABLE, ROTATE))


def with_dense_masks(config: Any) -> Any:
    """Changes the config, so that its masks are built as tensors of booleans."""
    config._attn_implementation = "sdpa"
    return config


def chooses_experts(module: torch.nn.Module) -> bool:
    """Whether it is a layer of experts that has several implementations."""
    return "_experts_implementation" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())


def with_batched_experts(config: Any) -> Any:
    """A config for the implementation that stock's sampling loop takes on a GPU, which has no loop on the host."""
    if config._experts_implementation != "grouped_mm":
        return config
    config = copy.copy(config)
    config._experts_implementation_internal = "batched_mm"
    return config


@functools.cache
def checkpoints_without_gradients() -> bool:
    """Whether a training layer with gradient checkpointing drops its cache even in `generate()`."""
    layer = type("Probe", (modeling_layers.GradientCheckpointingLayer,), {"forward": lambda self: False})()
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, lambda *args: True
    with torch.no_grad():
        return layer()


def is_idle_hook(hook: Any, module: torch.nn.Module) -> bool:
    """Hooks that transformers, PEFT and TRL leave on a model, and that do nothing in a decode step."""
    home, name = str(getattr(hook, "__module__", "")), getattr(hook, "__name__", "")
    if not home.startswith(("transformers.", "peft.")):
        return home == "trl.models.activation_offloading"  # which only decides what is saved for a backward
    if name == "neftune_post_forward_hook":
        return not module.training
    return name in ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
