"""Decides whether a call that asks for `speculate` can, and opens its drafter."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..engine.draft_length import DraftLength
from ..engine.drafters import CATCHING_UP, Drafter, HeadDrafter, ModelDrafter, NgramDrafter
from ..engine.ragged_step import stage_for_all_drafts
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..fallbacks import Code, Fallback, Unsupported
from ..model.heads import Head, eagle, gemma, layers_of, mtp
from ..model.inspection import has_hooks
from ..ops.checks import past_limits
from ..ops.device_profile import profile_of
from ..ops.drafts import WIDEST
from ..runner.eager import Forward
from ..runner.graph_cache import GraphCache
from ..runner.heads import HeadRunner
from ..runner.replay import ReplayedForward
from ..runner.setup import Setup
from ..runner.visibility import Visibility
from .draft_model import prefilled
from .keywords import SpeculationConfig, vocabulary_of

LOOKUP, MTP = "prompt_lookup_num_tokens", "use_mtp"  # stock's keywords
_MOST_FROM_A_HEAD = 7  # drafts, unless the call names their number
_DEAREST_DRAFT = 0.25  # of a plain step. A draft model that was asked for is tried, however large it is.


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
            if isinstance(found, mtp.MtpLayer):
                like, device, dtype = found.projection.weight, model.device, model.dtype
                found = found if (like.device, like.dtype) == (device, dtype) else found.to(device, dtype)
        return found

    def head(self) -> Head | Unsupported | None:
        """That which is to draft, or why the checkpoint's own cannot."""
        draft, model = self._config.model, self._model
        if isinstance(draft, eagle.Eagle3Head):
            return eagle.Eagle(draft, model)
        if draft is not None or self._config.source == LOOKUP:
            return gemma.Assistant(draft, model) if gemma.is_assistant(draft) else None
        return mtp.Mtp(layer, model) if isinstance(layer := self._own_layer(), mtp.MtpLayer) else layer

    def _head_runner(self, forward: ReplayedForward, setup: Setup, stack: contextlib.ExitStack) -> HeadRunner | None:
        if (head := self.head()) is None:
            return None
        if isinstance(head, Unsupported):
            raise head
        if self._config.model is not None and has_hooks(self._config.model):
            raise Unsupported(Fallback(Code.USER_CODE, "it has hooks"))
        try:
            forward.prove_taps(head.taps)
        except Unsupported as error:
            if error.is_transient or self._config.model is None:
                raise
            raise ValueError(f"`speculate` needs a head that fits the model, but {error}.") from None
        assert forward.spec.step is not None
        # Without tensor cores, the kernels multiply only a lone row by 4-bit weights.
        if head.scores_all_ids and not setup.is_dry_run and profile_of(head.device).has_tensor_cores:
            with self._kept.analysing:
                head.shortlist = self._kept.shortlists.of(head.lm_head)
        runner = HeadRunner(head, forward.spec.step.form, forward.layers, vocabulary_of(self._model) or 1, setup)
        stack.callback(runner.close)
        runner.check()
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
        kept = self._kept if draft is None else self._kept.of_drafter(draft)
        setup = setup._replace(
            graph_cache=kept,
            began=next(kept.clock),
            visibility=Visibility(),
            prefix_cache=None,
            draft_head=None,
            may_guess=False,
        )
        try:
            if (head := self._head_runner(forward, setup, stack)) is not None:
                self._most, layers = _MOST_FROM_A_HEAD, len(layers_of(self._model)) or 1
                cost = min(head.head.nbytes / _size(self._model) + 1 / layers, _DEAREST_DRAFT)
                return HeadDrafter(request, forward, head, cost), head
        except Unsupported as error:
            if draft is not None or self._config.source == MTP:
                raise Unsupported(Fallback(Code.STEP, f"the draft head cannot be replayed: {error}")) from None
            request.note(f"The checkpoint's multi-token prediction layer did not draft, because {error}.")
        if draft is not None:
            runner = prefilled(draft, forward, request, self._given, self._generate, setup, self._widest, stack)
            cost = min(_size(draft) / _size(self._model), _DEAREST_DRAFT)
            return ModelDrafter(request, runner, forward.vocab, cost, type(draft).__name__), None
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
            "follows": head is not None and head.layer is not None,
        }
        length = DraftLength(len(request.prompts), self._config.tokens, self._most, drafter.cost, **kinds)
        return Speculation(drafter, length)
