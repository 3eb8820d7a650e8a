"""Finds out how the installed release's decoding loops behave, by running each for one token on a stub of a model."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin
from transformers.generation import utils as generation
from transformers.modeling_outputs import CausalLMOutput

_VOCAB, _BEAMS = 4, 2
_SWITCHED_OFF = ("output_attentions", "output_hidden_states", "output_scores", "output_logits", "is_assistant")
_UNSET = ("_pad_token_tensor", "_eos_token_tensor", "prefill_chunk_size", "low_memory", "early_stopping")
# A copy of the class, made before this package can have wrapped any of its methods.
_Stock: Any = type("Stock", (), {name: each for name, each in vars(GenerationMixin).items() if name[:2] != "__"})


class _Stub(_Stock):
    """A model whose logits rise with the id. It also serves as the call's cache and streamer, and logs what it sees."""

    config = types.SimpleNamespace(is_encoder_decoder=False, get_text_config=lambda: _Stub)
    vocab_size = _VOCAB

    def __init__(self) -> None:
        self.events: list[str] = []
        self.candidates: list[int] = []  # the tokens that the stopping criteria are shown

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return CausalLMOutput(logits=torch.arange(_VOCAB).expand(_BEAMS, 1, -1))  # type: ignore[arg-type]

    def _keep_inputs(self, *args: Any, **kwargs: Any) -> Any:
        return args[-1]

    def _do_nothing(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    _prefill = __call__
    _update_model_kwargs_for_generation = _get_initial_cache_position = _keep_inputs
    prepare_inputs_for_generation = _valid_auto_compile_criteria = end = _do_nothing
    _optimize_model_for_decode = contextlib.nullcontext

    def reorder_cache(self, parents: torch.Tensor) -> None:
        self.events.append("reorder")

    def put(self, tokens: torch.Tensor) -> None:
        self.events.append("stream")

    def stop(self, ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.events.append("stop")
        self.candidates = ids[:, -1].tolist()
        return torch.ones(len(ids), dtype=torch.bool)


class _DrawInOrder(TorchFunctionMode):
    """Draws the ids 0, 1, 2 and so on, and so leaves the generator alone."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.multinomial, torch.Tensor.multinomial):
            return torch.arange(kwargs["num_samples"], device="cpu").repeat(len(args[0]), 1)
        return function(*args, **kwargs or {})


def _run(loop: Callable[..., Any], stub: _Stub, **inputs: Any) -> Any:
    config = types.SimpleNamespace(**dict.fromkeys((*_SWITCHED_OFF, *_UNSET)), max_length=2, length_penalty=1.0)
    vars(config).update(do_sample=True, return_dict_in_generate=True, num_beams=_BEAMS, num_return_sequences=1)
    criteria = generation.StoppingCriteriaList([stub.stop])
    with torch.device("cpu"), _DrawInOrder():
        ids = torch.zeros(_BEAMS, 1, dtype=torch.int64)
        return inspect.unwrap(loop)(stub, ids, lambda ids, scores: scores, criteria, config, False, **inputs)


class BeamSearch(NamedTuple):
    """The defaults are what the newest release does."""

    sorts_drawn_beams: bool = True
    reorders_any_cache: bool = True  # whatever its keyword. Older releases know only `past_key_values`.
    returns_any_cache: bool = True


@functools.cache
def beam_search() -> BeamSearch:
    stub = _Stub()
    keyword = next(name for name in generation.ALL_CACHE_NAMES if name != "past_key_values")
    try:
        output = _run(_Stock._beam_search, stub, **{keyword: stub})
    except Exception:  # a later release, whose loop needs more than the stub has
        return BeamSearch()
    is_sorted = stub.candidates != list(range(_VOCAB))
    return BeamSearch(is_sorted, "reorder" in stub.events, any(each is stub for each in output.values()))


@functools.cache
def streams_before_stopping() -> bool:
    stub = _Stub()
    try:
        _run(_Stock._sample, stub, streamer=stub)
    except Exception:
        return False
    return stub.events[0] == "stream"
