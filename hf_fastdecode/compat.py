"""Every private name of transformers that this package relies on, and every difference between its releases.

Differences are found by looking at the installed code. Only the replayed forward goes by version number, because it
rests on what each model's step was seen to do.
"""

import contextlib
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
from transformers import (
    GenerationMixin,
    cache_utils,
    masking_utils,
    modeling_flash_attention_utils,
    modeling_layers,
    modeling_utils,
)
from transformers.generation import utils as generation

GENERATE = "generate"
PREPARE_CONFIG = "_prepare_generation_config"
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

# The keywords that turn on stock's assisted decoding.
DRAFTERS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
# Its other options, with the values that stock fills in.
ASSISTANT_OPTIONS = {
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
    **dict.fromkeys(("max_matching_ngram_size", "assistant_ensemble_weight", "speculation_type")),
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
_DENSE = "sdpa"  # the attention implementation whose masks are tensors of booleans
_USUAL_MASKS = {  # by the file of an attention function
    "eager": "eager_mask",
    "sdpa_attention": "sdpa_mask",
    "flash_attention": "flash_attention_mask",
    "flex_attention": "flex_attention_mask",
}
# The files that a step runs through and that call PyTorch alone.
PLAIN_PYTORCH = tuple(
    f"transformers.{name}"
    for name in ("models.", "masking_utils", "integrations.sdpa_attention", "pytorch_utils", "modeling_rope_utils")
)
# Those of its recurrent layers: one token's convolution and gated delta rule, and a mask that one token has no need of.
CONVOLVE, DELTA_RULE = "causal_conv1d_update", "torch_recurrent_gated_delta_rule"
_RECURRENT_MASK = "create_recurrent_attention_mask"
KINDS_OF_STATE, COUNT_OF_TOKENS = ("conv_states", "recurrent_states"), "cumulative_length_linear"  # of a cache's layer
EXPAND, EXPANSION = "expand_kv", "kv_b_proj"  # a latent attention's method, and the layer that it applies
# What the experts interface calls on a layer of experts.
EXPERT_METHODS = ("_apply_gate", "_apply_post_expert_norm")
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


def _is_transformers_own(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")  # which, unlike `__module__`, no decorator copies
    return home.startswith("transformers.")


@functools.lru_cache
def _methods_of(cls: type) -> frozenset[str]:
    found = (name for each in cls.__mro__ for name, value in vars(each).items() if inspect.isfunction(value))
    return frozenset(name for name in found if name == "__call__" or not name.startswith("__"))


def replaced_method(instance: Any, cls: type) -> str | None:
    """A method of one of transformers' classes that somebody has replaced, on the class or on this instance."""
    own = vars(instance)
    names = (name for name in _methods_of(cls) if name in own or not _is_transformers_own(getattr(cls, name, None)))
    return min(names, default=None)


def is_as_shipped(instance: Any, *classes: type) -> bool:
    """Whether it is of exactly one of these classes, and runs transformers' own code."""
    return type(instance) in classes and replaced_method(instance, type(instance)) is None


def unregistered_subclass(cls: type, namespace: dict[str, Any]) -> type:
    """Of a cache or its layer. An ordinary subclass of a layer would take its place in transformers' tables."""
    return type(cls.__name__, (cls,), {"_layer_type": None, "__module__": cls.__module__, **namespace})


def overridden_piece(model: Any, loop: str) -> str | None:
    return next((name for name in _REPLACED[loop] if overrides(model, name)), None)


def generate_wrapper(model: Any) -> str | None:
    """The class of transformers whose own `generate` stands between the caller and the ordinary one, as Whisper's."""
    owner = next(cls for cls in type(model).__mro__ if GENERATE in vars(cls))
    return owner.__name__ if owner is not GenerationMixin and owner.__module__.startswith("transformers") else None


def enters_loop_directly(model: Any) -> bool:
    """Whether the model's own `generate` calls the sampling loop directly, as MusicGen's does."""
    return generate_wrapper(model) is not None and SAMPLE in inspect.unwrap(type(model).generate).__code__.co_names


def loop_for(config: Any, assistant: Any) -> str | None:
    """The name of the method that will decode, or None if it is not one of the two ordinary loops."""
    method = generation.GENERATION_MODES_MAPPING.get(config.get_generation_mode(assistant))
    return method if method in _SIGNATURES else None


def functions_that_choose_tokens() -> dict[str, Any]:
    """Those of PyTorch that stock's loops and filters call, and whose work the kernels do."""
    functional = torch.nn.functional
    names = ("argmax", "multinomial", "topk", "sort", "softmax", "log_softmax")
    found = {f"torch.{name}": getattr(torch, name) for name in names}
    return found | {f"torch.nn.functional.{name}": getattr(functional, name) for name in ("softmax", "log_softmax")}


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


@functools.cache
def _cache_layers(*names: str) -> tuple[Any, ...]:
    """The classes that this release has."""
    return tuple(getattr(cache_utils, name) for name in names if hasattr(cache_utils, name))


def is_ordinary(layer: Any) -> bool:
    """Whether a layer of a cache holds keys and values that grow, or states of one size, or both, or nothing."""
    recurrent = (f"LinearAttention{each}Layer" for each in ("", "AndFullAttention", "AndSlidingWindowAttention"))
    return type(layer) in _cache_layers("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", *recurrent)


def holds_keys(layer: Any) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin)


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, _cache_layers("LinearAttentionLayer"))


def recurrent_layer(entries: dict[str, Any], shapes: dict[str, dict[int, Any]], has_begun: tuple[bool, ...]) -> Any:
    """A layer that has been prefilled. The first two are by kind of state, and their values by a state's key."""
    layer, keys = object.__new__(*_cache_layers("LinearAttentionLayer")), range(len(has_begun))
    vars(layer).update(
        entries,
        **{f"is_{kind}_initialized": {key: key in shapes[kind] for key in keys} for kind in KINDS_OF_STATE},
        **{COUNT_OF_TOKENS: types.SimpleNamespace(add_=lambda tokens: None)},
        number_of_states=len(has_begun),
        has_previous_state=dict(enumerate(has_begun)),
        conv_kernel_size={key: shape[-1] for key, shape in shapes["conv_states"].items()},
        record_past=False,
    )
    return layer


def count_tokens(layer: Any, tokens: int) -> None:
    """Newer recurrent layers keep the length of what their first convolution has seen."""
    if hasattr(layer, COUNT_OF_TOKENS) and layer.conv_states[0] is not None:
        getattr(layer, COUNT_OF_TOKENS).add_(tokens)


def processor_classes(*names: str) -> tuple[type, ...]:
    """Those that this release has."""
    return tuple(getattr(transformers, name) for name in names if hasattr(transformers, name))


def weighs_times_against_text(processor: Any) -> bool:
    return bool(processor._detect_timestamp_from_logprob)


def constraint_of(processor: Any) -> tuple[Any, int]:
    """A prefix constraint's function, and the rows of each prompt."""
    return processor._prefix_allowed_tokens_fn, int(processor._num_beams)


def _last_score(processor: Any, scores: list[list[float]]) -> float:
    with torch.device("cpu"):
        return float(processor(torch.zeros(len(scores), 2, dtype=torch.int64), torch.tensor(scores))[-1, 0])


@functools.cache
def rescues_constrained_rows() -> bool:
    """Whether a prompt whose rows have no token left gets the constraint's tokens back."""
    return _last_score(transformers.PrefixConstrainedLogitsProcessor(lambda *_: [0], 1), [[-torch.inf]]) == 0


@functools.cache
def shares_out_encoder_ids() -> bool:
    """Older releases apply prompt `i`'s encoder repetition penalty to row `i`, however many rows a prompt has."""
    processor = transformers.EncoderRepetitionPenaltyLogitsProcessor(2.0, torch.tensor([[0]], device="cpu"))
    return _last_score(processor, [[1.0], [1.0]]) != 1


@functools.cache
def decay_spares_infinity() -> bool:
    """In older releases the exponential length decay turns a banned end id into NaN."""
    processor = transformers.ExponentialDecayLengthPenalty((0, 2.0), torch.tensor([0], device="cpu"), 0)
    return _last_score(processor, [[-torch.inf]]) == -torch.inf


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


def _mask_named(name: str | None) -> Any:
    """None where transformers builds no mask at all."""
    table = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return table[name] if name in table._global_mapping else None


def registered_functions(config: Any) -> tuple[Any, ...]:
    """What the config's implementations stand for in transformers' tables, and the mask of `with_dense_masks`."""
    name, experts = config._attn_implementation, _experts_table().get(config._experts_implementation)
    return attention_named(name), _mask_named(name), _mask_named(_DENSE), experts


def function_tables() -> list[dict[str, Any]]:
    """The dictionaries behind `registered_functions`."""
    tables = (getattr(modeling_utils, ATTENTION_TABLE), masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, _experts_table())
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
    code = inspect.unwrap(attention).__code__
    names = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_consts}
    if is_flash_attention(attention):
        names.update(modeling_flash_attention_utils.FlashAttentionKwargs.__annotations__)
    return frozenset(name for name in names if isinstance(name, str))


def is_seam(name: str, value: Any) -> bool:
    """Whether this global of a modeling file attends, rotates, builds a mask or may call another package's kernel."""
    builds_mask = name.startswith("create_") and getattr(value, "__module__", None) == "transformers.masking_utils"
    is_named = name in (ATTENTION_TABLE, ROTATE) or (builds_mask and name != _RECURRENT_MASK)
    return value is not None and (is_named or pytorch_version(value) is not None)


def without_module(function: Any) -> Any:
    """The `kernels` package wraps a function in a module, whose forward has it in its closure."""
    if not isinstance(function, torch.nn.Module):
        return function
    forward = type(function).forward
    is_wrapper = forward.__module__.startswith("kernels.") and "forward" not in vars(function)
    return inspect.getclosurevars(forward).nonlocals.get("func", forward) if is_wrapper else function.forward


def pytorch_version(function: Any) -> Callable[..., Any] | None:
    """Of a function that calls flash-linear-attention, causal-conv1d or mamba-ssm wherever those are installed."""
    function = without_module(function)
    if not isinstance(function, types.FunctionType) or "is_new_implementation" not in function.__code__.co_freevars:
        return None
    return function.__wrapped__  # type: ignore[attr-defined]


def keywords_for(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that a `pytorch_version` is given."""
    return {name: each for name, each in keywords.items() if name in _parameters(function)}


def with_dense_masks(config: Any) -> Any:
    """Changes the config, so that its masks are built as tensors of booleans."""
    config._attn_implementation = _DENSE
    return config


def chooses_experts(module: torch.nn.Module) -> bool:
    """Whether it is a layer of experts that has several implementations."""
    return "_experts_implementation" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())


@functools.cache
def _experts_table() -> Any:
    return importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS


def experts_function(module: Any) -> Any:
    """None for the loop that each modeling file has."""
    return _experts_table().get(module.config._experts_implementation)


class ExpertLayer(NamedTuple):
    up: tuple[torch.Tensor, torch.Tensor | None]  # (expert, outputs, inputs), and the bias
    down: tuple[torch.Tensor, torch.Tensor | None]
    is_gated: bool
    activate: Callable[[torch.Tensor], torch.Tensor]
    finish: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None  # takes each pair's result and expert


def expert_layer(module: Any) -> ExpertLayer:
    """What a module that `chooses_experts` promises to every implementation."""

    def bank(name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return weight.mT if module.is_transposed else weight, bias

    up, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    finish = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return ExpertLayer(bank(up), bank("down_proj"), module.has_gate, activate, finish)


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
