"""Decides whether a call that asks for `speculate` can, and opens its drafter."""

import contextlib
import contextvars
import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from transformers.modeling_outputs import BaseModelOutput

from ..engine.draft_length import DraftLength
from ..engine.drafters import CATCHING_UP, Drafter, HeadDrafter, ModelDrafter, NgramDrafter
from ..engine.ragged_step import stage_for_all_drafts
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model.copies import with_changes
from ..model.heads import Head, eagle, gemma, mtp
from ..model.inspection import has_hooks
from ..ops.checks import past_limits
from ..ops.drafts import WIDEST
from ..runner.eager import Forward
from ..runner.graph_cache import GraphCache
from ..runner.heads import HeadRunner
from ..runner.opening import open_forward
from ..runner.replay import ReplayedForward
from ..runner.setup import Setup
from ..runner.visibility import Visibility
from .keywords import SpeculationConfig, vocabulary_of
from .refusals import is_lone_decoder

LOOKUP, MTP = "prompt_lookup_num_tokens", "use_mtp"  # stock's keywords
_MOST_FROM_A_HEAD = 7  # drafts, unless the call names their number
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


def _behind_the_encoder(draft: Any, model: Any) -> Any:
    """A shallow copy of the model, with the draft model's decoder and head."""
    config, own = copy.copy(draft.config), {model.get_decoder(): draft.get_decoder()}
    config.is_encoder_decoder, own[model.get_output_embeddings()] = True, draft.get_output_embeddings()
    holders = {each: {"config": config} for each in model.modules() if not own.keys().isdisjoint(each.children())}
    copies = with_changes(model, holders)
    for each in copies.values():
        each._modules.update({name: own[child] for name, child in each._modules.items() if child in own})
    return copies[model]


class Speculator:
    """For one call. `generate` is stock's, and `given` are the model's inputs as the caller passed them."""

    def __init__(
        self,
        model: Any,
        config: SpeculationConfig,
        generate: Callable[..., Any],
        given: dict[str, Any],
        kept: GraphCache,
    ) -> None:
        self._model, self._config, self._generate, self._given, self._kept = model, config, generate, given, kept
        self._most = min(config.most or WIDEST, WIDEST - 1)  # drafts in a step

    def _own_layer(self) -> mtp.MtpLayer | Unsupported | None:
        """The checkpoint's files are read once, unless memory was short. The layer follows the model's moves."""
        model, kept = self._model, self._kept
        with kept.analysing, torch.inference_mode(False), torch.no_grad():
            try:
                found = kept.own_head[0] if kept.own_head else mtp.load(model)
            except Unsupported as error:
                found = Unsupported(*error.args)
            kept.own_head = [] if isinstance(found, Unsupported) and found.is_transient else [found]
            if isinstance(found, mtp.MtpLayer) and (found.norm.weight.device, found.norm.weight.dtype) != (
                model.device,
                model.dtype,
            ):
                found.to(model.device, model.dtype)
        return found

    def head(self) -> Head | Unsupported | None:
        """That which is to draft, or why the checkpoint's own cannot."""
        draft, model = self._config.model, self._model
        if isinstance(draft, eagle.Eagle3Head):
            return eagle.Eagle(draft, model)
        if draft is not None or self._config.source == LOOKUP:
            return gemma.Assistant(draft, model) if gemma.is_assistant(draft) else None
        return mtp.Mtp(layer, model) if isinstance(layer := self._own_layer(), mtp.MtpLayer) else layer

    def _prepared(
        self, draft: Any, forward: Forward, request: Request
    ) -> tuple[torch.Tensor, Any, dict[str, Any], dict[str, Any]]:
        """The ids, config and inputs that stock's loop would get in the draft model's own call, and its keywords."""
        count, prefix = loops.rows_per_prompt(forward.config), ""
        taken = inspect.signature(draft.forward).parameters.keys() - {"inputs_embeds", "decoder_inputs_embeds"}
        given = {name: each for name, each in self._given.items() if name in taken and isinstance(each, torch.Tensor)}
        if draft is not self._config.model:  # It stands behind the model's encoder, which has run.
            prefix, encoded = "decoder_", forward.inputs["encoder_outputs"]
            given = {
                "encoder_outputs": BaseModelOutput(last_hidden_state=encoded[0][::count].to(self._config.model.dtype))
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

        # In a context of its own it is no part of this call, even if a model drafts for itself.
        return contextvars.Context().run(self._generate, draft, generation_config=config, custom_generate=stop, **given)

    def _model_drafter(self, forward: Forward, request: Request, setup: Setup, stack: contextlib.ExitStack) -> Drafter:
        own = draft = self._config.model
        if is_lone_decoder(own, self._model):
            draft = _behind_the_encoder(own, self._model)
        ids, config, inputs, given = self._prepared(draft, forward, request)
        causes: list[str] = []
        setup = setup._replace(given=given, on_eager=lambda cause, reason: causes.append(cause))
        try:
            drafting: Any = open_forward(draft, config, inputs, ids, setup, None)
            stack.callback(drafting.close)
            drafting.allow_drafts(ids)
            drafting.begin_drafts(self._widest)
            drafting.prefill(ids)
        except (Unsupported, torch.OutOfMemoryError) as error:
            raise Unsupported(
                Fallback(Code.STEP, f"the draft model cannot be replayed: {next(iter(causes), error)}")
            ) from None
        cost = min(_size(draft) / _size(self._model), _DEAREST_DRAFT)
        return ModelDrafter(request, drafting.runner, forward.vocab, cost, type(own).__name__)

    def _head_runner(self, forward: ReplayedForward, setup: Setup, stack: contextlib.ExitStack) -> HeadRunner | None:
        if (head := self.head()) is None:
            return None
        if isinstance(head, Unsupported):
            raise head
        if self._config.model is not None and has_hooks(self._config.model):
            raise Unsupported(Fallback(Code.USER_CODE, "it has hooks"))
        assert forward.spec.step is not None
        runner = HeadRunner(head, forward.spec.step.form, forward.layers, vocabulary_of(self._model) or 1, setup)
        stack.callback(runner.close)
        runner.check(forward.spec.step.form, forward.layers)
        return runner

    @property
    def _widest(self) -> int:
        return max(self._config.tokens or self._most, CATCHING_UP - 1) + 1

    def _drafter(
        self, forward: ReplayedForward, request: Request, setup: Setup, stack: contextlib.ExitStack
    ) -> tuple[Drafter, HeadRunner | None]:
        draft, device = self._config.model, self._model.device
        if draft is not None and (own := next(draft.parameters()).device) != device:
            raise Unsupported(Fallback(Code.DEVICE, f"the draft model is on {own}, and the model on {device}"))
        began = next(setup.graph_cache.clock)
        setup = setup._replace(
            began=began, visibility=Visibility(), prefix_cache=None, draft_head=None, may_guess=False
        )
        try:
            if (head := self._head_runner(forward, setup, stack)) is not None:
                self._most, layers = _MOST_FROM_A_HEAD, len(getattr(self._model.get_decoder(), "layers", "1"))
                cost = min(head.head.nbytes / _size(self._model) + 1 / layers, _DEAREST_DRAFT)
                return HeadDrafter(request, forward, head, cost), head
        except Unsupported as error:
            if draft is not None or self._config.source == MTP:
                raise Unsupported(Fallback(Code.STEP, f"the draft head cannot be replayed: {error}")) from None
            request.note(f"The checkpoint's multi-token prediction layer did not draft, because {error}.")
        if draft is not None:
            return self._model_drafter(forward, request, setup, stack), None
        if self._config.source == MTP:
            raise Unsupported(Fallback(Code.WEIGHTS, "the model's local files have no multi-token prediction layer"))
        sources = self._given.get("input_ids") if self._model.config.is_encoder_decoder else None
        return NgramDrafter(request, sources if sources is not None and sources.numel() else None), None

    def open(self, forward: Forward, request: Request, setup: Setup, stack: contextlib.ExitStack) -> Speculation:
        """Raises `Unsupported` if the call must decode plainly, which the forward then still can."""
        if fallbacks := list(_fallbacks(forward, request)):
            raise Unsupported(*fallbacks)
        forward.allow_drafts(request.prompts)
        assert isinstance(forward, ReplayedForward) and forward.spec.step is not None
        drafter, head = self._drafter(forward, request, setup, stack)
        forward.begin_drafts(self._widest, head)
        kinds = {
            "has_experts": bool(forward.spec.step.expert_bytes),
            "draws_in_turn": stage_for_all_drafts(request) is None,
        }
        length = DraftLength(len(request.prompts), self._config.tokens, self._most, drafter.cost, **kinds)
        return Speculation(drafter, length)
