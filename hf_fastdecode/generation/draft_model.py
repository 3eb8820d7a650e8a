"""Prefills a draft model, on the inputs that its own `generate()` would prepare."""

import contextlib
import contextvars
import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from transformers.modeling_outputs import BaseModelOutput

from ..engine.request import Request
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model.copies import shallow_copy, with_changes
from ..runner.eager import Forward
from ..runner.model_runner import ModelRunner
from ..runner.opening import open_forward
from ..runner.setup import Setup
from .keywords import vocabulary_of
from .refusals import is_lone_decoder

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def _behind_the_encoder(draft: Any, model: Any) -> Any:
    """A shallow copy of the model, with the draft model's decoder and head."""
    config, own = copy.copy(draft.config), {model.get_decoder(): draft.get_decoder()}
    config.is_encoder_decoder, own[model.get_output_embeddings()] = True, draft.get_output_embeddings()
    holders = {each: {"config": config} for each in model.modules() if not own.keys().isdisjoint(each.children())}
    copies = with_changes(model, holders)
    for each in copies.values():
        each._modules.update({name: own[child] for name, child in each._modules.items() if child in own})
    return copies[model]


def _prepared(
    draft: Any,
    forward: Forward,
    request: Request,
    passed: dict[str, Any],
    generate: Callable[..., Any],
    *,
    shares_encoder: bool,
) -> tuple[torch.Tensor, Any, dict[str, Any], dict[str, Any]]:
    """The ids, config and inputs that stock's loop would get in the draft model's own call, and its keywords."""
    count, prefix = loops.rows_per_prompt(forward.config), ""
    taken = inspect.signature(draft.forward).parameters.keys() - {"inputs_embeds", "decoder_inputs_embeds"}
    given = {name: each for name, each in passed.items() if name in taken and isinstance(each, torch.Tensor)}
    if shares_encoder:  # which has run
        prefix, encoded = "decoder_", forward.inputs["encoder_outputs"]
        given = {
            "encoder_outputs": BaseModelOutput(last_hidden_state=encoded[0][::count].to(draft.get_decoder().dtype))
        }
    elif draft.config.is_encoder_decoder:
        prefix = "decoder_"
        if draft.training:  # Its encoder is about to run, and dropout would move the generator on.
            raise Unsupported(Fallback(Code.TRAINING, "the draft model is in training mode", "call its `eval()`"))
        if draft.main_input_name not in given:
            raise Unsupported(Fallback(Code.INPUTS, f"the draft model needs `{draft.main_input_name}`"))
        positions = getattr(draft.config, "max_position_embeddings", math.inf)
        if "input_ids" in given and given["input_ids"].shape[1] > positions:
            raise Unsupported(
                Fallback(Code.LENGTH, f"the input is longer than the draft model's {positions} positions")
            )
    if not request.prompts.shape[1]:
        raise Unsupported(Fallback(Code.INPUTS, "the draft model needs `input_ids`"))
    given[f"{prefix}input_ids"] = request.prompts[::count]
    last = (vocabulary_of(draft) or 1) - 1  # The model's vocabulary may be padded further.
    given |= {name: each.clamp(max=last) for name, each in given.items() if name.endswith("input_ids")}
    for name in {"attention_mask", f"{prefix}attention_mask"}:
        if (mask := forward.inputs.get(name)) is not None:
            given[name] = mask[::count]
    given = {
        name: each.to(draft.dtype) if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in given.items()
    }
    special = {name: getattr(forward.config, name) for name in _SPECIAL_IDS}
    plain = {"num_beams": 1, "use_cache": True, "max_length": request.prompts.shape[1] + 2}
    config = hf.GenerationConfig(do_sample=True, num_return_sequences=count, **plain, **special)

    def stop(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        return input_ids, generation_config, inputs, given

    # Its other settings, such as a temperature of 0, are not for this call.
    own_ids = {name: getattr(draft.generation_config, name) for name in _SPECIAL_IDS}
    draft = shallow_copy(draft, generation_config=hf.GenerationConfig(**own_ids))
    # In a context of its own it is no part of this call, even if a model drafts for itself.
    return contextvars.Context().run(generate, draft, generation_config=config, custom_generate=stop, **given)


def prefilled(
    own: Any,
    forward: Forward,
    request: Request,
    passed: dict[str, Any],
    generate: Callable[..., Any],
    setup: Setup,
    widest: int,
    stack: contextlib.ExitStack,
) -> ModelRunner:
    """For verify steps of up to `widest` tokens a row. `generate` is stock's, and `passed` are the caller's inputs."""
    draft = _behind_the_encoder(own, forward.model) if is_lone_decoder(own, forward.model) else own
    ids, config, inputs, given = _prepared(draft, forward, request, passed, generate, shares_encoder=draft is not own)
    causes: list[str] = []
    setup = setup._replace(given=given, on_eager=lambda cause, reason: causes.append(cause))
    try:
        drafting: Any = open_forward(draft, config, inputs, ids, setup, None)
        stack.callback(drafting.close)
        drafting.allow_drafts(ids)
        drafting.begin_drafts(widest)
        drafting.prefill(ids)
    except (Unsupported, torch.OutOfMemoryError) as error:
        why = next(iter(causes), error)
        raise Unsupported(Fallback(Code.STEP, f"the draft model cannot be replayed: {why}")) from None
    return drafting.runner
