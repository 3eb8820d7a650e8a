"""transformers' decoding loops: where this package wraps them, and the helpers that ours call in their place."""

import contextlib
import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from transformers import (
    GenerationMixin,
)
from transformers.generation import utils as generation

from ..fallbacks import Code, Fallback
from . import probes
from .as_shipped import is_transformers_own, parameters_of

GENERATE = "generate"
PREPARE_CONFIG = "_prepare_generation_config"
GET_PROCESSORS = "_get_logits_processor"
GET_CRITERIA = "_get_stopping_criteria"
SAMPLE = "_sample"
BEAM_SEARCH = "_beam_search"
ALIGN, WARP = "_extract_token_timestamps", "_dynamic_time_warping"  # Whisper's method, and a function that it calls
MISPLACED_SETTINGS = "_get_generation_parameters"  # a method of a model's config
TRAIN = "train"
MAY_COMPILE, COMPILED_CALL = "_valid_auto_compile_criteria", "get_compiled_call"  # by which a loop picks its forward
ENCODE_MEDIA = "_prepare_multimodal_encoder_kwargs_for_generation"  # Older releases do that in the prefill.

_SHARED = ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus")
_SIGNATURES = {SAMPLE: (*_SHARED, "streamer", "model_kwargs"), BEAM_SEARCH: (*_SHARED, "model_kwargs")}
_PROCESSOR_ARGUMENTS = {"generation_config", "input_ids_seq_length", "encoder_input_ids", "logits_processor"}
_FIRST_REPLAYED = (5, 17)
_parse_version = functools.cache(Version)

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

REPEAT, CARRY_OVER = "_expand_inputs_for_generation", "_update_model_kwargs_for_generation"
# What a stock step calls on the model besides its forward, and what has repeated the inputs for the beams.
STEP_METHODS = (
    "prepare_inputs_for_generation",
    CARRY_OVER,
    "_prefill",
    REPEAT,
)


@functools.cache
def _takes(method: Callable[..., Any] | None, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(method).bind(*range(1 + positional), **dict.fromkeys(keywords))  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def _has(helpers: list[tuple[str, int, list[str]]]) -> bool:
    return all(_takes(getattr(GenerationMixin, name, None), count, tuple(names)) for name, count, names in helpers)


def _slices_by_length() -> bool:
    """Whether a step is told how many ids are new. Before, `cache_position` told it."""
    return "next_sequence_length" in parameters_of(GenerationMixin.prepare_inputs_for_generation)


def _era() -> str:
    return "newest" if _slices_by_length() else "5.2" if hasattr(GenerationMixin, "_prefill") else "4.57"


def has_known_seams() -> bool:
    """Whether `generate()` still builds its processors and picks its loops where this package wraps them."""
    build = getattr(GenerationMixin, GET_PROCESSORS, None)
    loops = set(getattr(generation, "GENERATION_MODES_MAPPING", {}).values())
    known = build is not None and _PROCESSOR_ARGUMENTS.issubset(parameters_of(build))
    return known and all(name in loops and hasattr(GenerationMixin, name) for name in _SIGNATURES)


def is_known_loop(name: str, method: Callable[..., Any], config: Any) -> bool:
    """Whether the fused loop can stand in for `method`: it has the usual signature, and so has all that it calls."""
    tokens = hasattr(config, "_pad_token_tensor") and hasattr(config, "_eos_token_tensor")
    helpers = _has(_HELPERS) and _has(_PREFILLS[_era()]) and hasattr(generation, "ALL_CACHE_NAMES")
    return parameters_of(method) == _SIGNATURES[name] and tokens and helpers


def too_old_to_replay() -> Fallback | None:
    """Why the installed release rules the replayed forward out."""
    if _parse_version(transformers.__version__).release >= _FIRST_REPLAYED:
        return None
    first = ".".join(map(str, _FIRST_REPLAYED))
    return Fallback(
        Code.RELEASE, f"the replayed one needs transformers {first}, not {transformers.__version__}", "upgrade it"
    )


def _defined_on(cls: type, name: str) -> Any:
    return next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)


def overrides(model: Any, name: str) -> bool:
    return vars(model).get(name, _defined_on(type(model), name)) is not _defined_on(GenerationMixin, name)


def overridden_piece(model: Any, loop: str) -> str | None:
    return next((name for name in _REPLACED[loop] if overrides(model, name)), None)


def generate_wrapper(model: Any) -> str | None:
    """The class of transformers whose own `generate` stands between the caller and the ordinary one, as Whisper's."""
    owner = next(cls for cls in type(model).__mro__ if GENERATE in vars(cls))
    return owner.__name__ if owner is not GenerationMixin and owner.__module__.startswith("transformers") else None


def enters_loop_directly(model: Any) -> bool:
    """Whether the model's own `generate` prepares the config and then calls the sampling loop, as MusicGen's does.

    Any other model that did so would refuse this package's keywords as unused.
    """
    return (generate_wrapper(model) or "").startswith("Musicgen")


def takes_a_compiled_call(model: Any, loop: str) -> bool:
    """Whether the model's own loop is one of transformers' that asks for its forward, as CSM's does."""
    own = inspect.unwrap(getattr(type(model), loop))
    return loop not in vars(model) and is_transformers_own(own) and COMPILED_CALL in own.__code__.co_names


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


def rows_per_prompt(config: Any) -> int:
    """How many times `generate()` repeats each input before a loop starts."""
    return int(max(config.num_beams, config.num_return_sequences))


class Generating(NamedTuple):
    model: Any
    config: Any  # the call's own copy


def call_in_progress() -> Generating | None:
    """The innermost `generate()` on this thread's stack, leaving out an assistant model's. It may be unpatched."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(generation) and "generation_config" in frame.f_code.co_varnames:
            found = Generating(frame.f_locals.get("self"), frame.f_locals["generation_config"])
            if isinstance(found.model, GenerationMixin) and not found.config.is_assistant:
                return found
    return None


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


def any_rank_goes_on(model: Any, has_ended: bool, device: torch.device) -> bool:
    """A collective call."""
    return model._has_unfinished_sequences(has_ended, True, device=device)


def prefills_in_the_loop() -> bool:
    return _era() == "4.57"


def streams_before_stopping() -> bool:
    """Whether a streamer gets a token before the stopping criteria see it, as in older releases."""
    return probes.streams_before_stopping()


def keeps_first_edit() -> bool:
    """Whether beams keep what a processor writes into the ids in the first step. Later releases lend it a copy."""
    return _era() == "4.57"


def owner_of(name: str) -> Any:
    """The class or module that has something which this package wraps."""
    if name == ALIGN:
        return importlib.import_module("transformers.models.whisper.generation_whisper").WhisperGenerationMixin
    if name in (TRAIN, COMPILED_CALL):
        return transformers.PreTrainedModel
    return transformers.PretrainedConfig if name == MISPLACED_SETTINGS else GenerationMixin


def sorts_drawn_beams() -> bool:
    """Whether beam sampling ranks its candidates by score, or leaves them in the order drawn."""
    return probes.beam_search().sorts_drawn_beams
