"""Decides whether a call that asks for `speculate` can, and opens its drafter."""

import contextlib
import contextvars
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf

from ..engine.draft_length import DraftLength
from ..engine.drafters import Drafter, ModelDrafter, NgramDrafter
from ..engine.ragged_step import stage_for_all_drafts
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..ops.checks import past_limits
from ..runner.eager import Forward
from ..runner.opening import open_forward
from ..runner.replay import ReplayedForward
from ..runner.setup import Setup
from ..runner.visibility import Visibility
from .keywords import SpeculationConfig, vocabulary_of

_DEAREST_DRAFT = 0.25  # of a plain step. A draft model that was asked for is tried, however large it is.
_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def main_input(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Under its own name, however `generate()` was given it."""
    given = (*args, kwargs.get("inputs"), kwargs.get(model.main_input_name))
    return next(({model.main_input_name: each} for each in given if isinstance(each, torch.Tensor)), {})


def _fallbacks(forward: Forward, request: Request) -> Iterator[Fallback]:
    plan, stopping, rows = request.plan, request.stopping, len(request.prompts)
    if plan.unfused:
        yield Fallback(Code.CALLBACK, f"{', '.join(plan.names(fused=False)) or 'a processor'} must see every step")
    if plan.guidance:
        yield Fallback(Code.CALLBACK, "`guidance_scale` must see every step")
    if stopping.calls_back:
        yield Fallback(Code.CALLBACK, "a stopping criterion must see every step")
    elif request.visibility.each_step:
        yield Fallback(
            Code.CALLBACK,
            f"the streamer, a {type(request.streamer).__name__}, must see every step",
            "use one of transformers' own",
        )
    if request.record.scores is not None or request.record.logits is not None or forward.fields:
        yield Fallback(
            Code.OUTPUTS,
            "the output holds every step's scores, logits, hidden states or attentions",
            "`output_logprobs` does not",
        )
    if request.visibility.ended_rows and stopping.others and not stopping.pads_finished and rows > 1:
        yield Fallback(Code.OUTPUTS, "the cache takes rows that run on past their stop strings", "set `eos_token_id`")
    if not request.noise_can_wait(vocabulary_of(forward.model) or 1):
        yield Fallback(Code.DEVICE, "the kernels cannot reproduce PyTorch's noise here")
    if past_limits(rows, vocabulary_of(forward.model) or 1, request.prompts.shape[1]):
        yield Fallback(Code.INPUTS, "the call is larger than the kernels take")


def _size(model: Any) -> int:
    return sum(each.nbytes for each in model.get_decoder().parameters())


class Speculator:
    """For one call. `generate` is stock's, and `given` are the model's inputs as the caller passed them."""

    def __init__(self, speculation: SpeculationConfig, generate: Callable[..., Any], given: dict[str, Any]) -> None:
        self._speculation_config, self._generate, self._given = speculation, generate, given

    def _prepared(self, forward: Forward, request: Request) -> tuple[torch.Tensor, Any, dict[str, Any], dict[str, Any]]:
        """The ids, config and inputs that stock's loop would get in the draft model's own call, and its keywords."""
        draft, count, prefix = self._speculation_config.model, loops.rows_per_prompt(forward.config), ""
        taken = inspect.signature(draft.forward).parameters.keys() - {"inputs_embeds", "decoder_inputs_embeds"}
        given = {name: each for name, each in self._given.items() if name in taken and isinstance(each, torch.Tensor)}
        if draft.config.is_encoder_decoder:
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
        for name in {"attention_mask", f"{prefix}attention_mask"}:
            if (mask := forward.inputs.get(name)) is not None:
                given[name] = mask[::count]
        given = {name: each.to(draft.dtype) if each.is_floating_point() else each for name, each in given.items()}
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

        # In a context of its own it is no part of this call, even if a model drafts for itself.
        return contextvars.Context().run(self._generate, draft, generation_config=config, custom_generate=stop, **given)

    def _model_drafter(self, forward: Forward, request: Request, setup: Setup, stack: contextlib.ExitStack) -> Drafter:
        draft = self._speculation_config.model
        if draft.device != forward.model.device:
            raise Unsupported(
                Fallback(Code.DEVICE, f"the draft model is on {draft.device}, and the model on {forward.model.device}")
            )
        ids, config, inputs, given = self._prepared(forward, request)
        causes: list[str] = []
        setup = setup._replace(
            began=next(setup.graph_cache.clock),
            visibility=Visibility(),
            given=given,
            prefix_cache=None,
            on_eager=lambda cause, reason: causes.append(cause),
        )
        try:
            drafting = open_forward(draft, config, inputs, ids, setup, None)
            stack.callback(drafting.close)
            drafting.allow_drafts(ids)
            drafting.prefill(ids)
        except (Unsupported, torch.OutOfMemoryError) as error:
            raise Unsupported(
                Fallback(Code.STEP, f"the draft model cannot be replayed: {next(iter(causes), error)}")
            ) from None
        assert drafting.runner is not None
        return ModelDrafter(request, drafting.runner, min(_size(draft) / _size(forward.model), _DEAREST_DRAFT))

    def open(self, forward: Forward, request: Request, setup: Setup, stack: contextlib.ExitStack) -> Speculation:
        """Raises `Unsupported` if the call must decode plainly, which the forward then still can."""
        if fallbacks := list(_fallbacks(forward, request)):
            raise Unsupported(*fallbacks)
        forward.allow_drafts(request.prompts)
        assert isinstance(forward, ReplayedForward) and forward.spec.step is not None
        if self._speculation_config.model is not None:
            drafter = self._model_drafter(forward, request, setup, stack)
        else:
            sources = self._given.get("input_ids") if forward.model.config.is_encoder_decoder else None
            drafter = NgramDrafter(request, sources if sources is not None and sources.numel() else None)
        kinds = {
            "has_experts": bool(forward.spec.step.expert_bytes),
            "draws_in_turn": stage_for_all_drafts(request) is None,
        }
        length = DraftLength(self._speculation_config.tokens, self._speculation_config.most, drafter.cost, **kinds)
        return Speculation(drafter, length)
