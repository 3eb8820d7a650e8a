"""One patched `generate()` call: decides which loop can serve it, and refuses what cannot be honoured."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import Cache, GenerationMixin, StaticCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from ..cache.prefix_cache import PrefixCache
from ..engine import arrivals, memory
from ..engine.guidance import Guidance
from ..engine.plan import Plan
from ..engine.request import Request
from ..engine.speculation import Speculation, SpeculationStats
from ..fallbacks import Code, Fallback, Unsupported, because
from ..hf import loops
from ..model.formats.keeping import keeping_packed
from ..model.guards import Guards
from ..model.inspection import dispatch_modes, function_modes, has_hooks
from ..model.reasons import ran_without_graph
from ..model.wrappers import author, foreign_author
from ..ops import backend
from ..processors.grammar import CallGrammar
from ..runner import graphs
from ..runner.eager import Forward
from ..runner.graph_cache import GraphCache
from ..runner.guessing import WrongGuess
from ..runner.opening import device_fallback, open_forward
from ..runner.route import Kind
from ..runner.setup import Setup
from ..runner.synced import SyncedForward
from ..runner.visibility import Visibility
from . import assisted, report, reporting
from .decoding import Decoding
from .intake import Intake
from .keywords import NEW, Keywords
from .outputs import without_cache
from .own_loop import OwnLoop
from .processor_list import Layout, add_grammar, build_processors
from .refusals import check_fit, check_mode, check_plan, compile_constraints
from .report import Run
from .speculating import Speculator, main_input

Needing = Callable[[Keywords], Iterable[str]]  # names the keywords that the stock loop could not honour

_GUIDANCE = Fallback(Code.CALLBACK, "`guidance_scale` runs the model's own forward for its unconditional rows")
_warned: set[Callable[..., Any]] = set()


@dataclass(frozen=True)
class Options:
    """The arguments of `patch`."""

    fast_forward: bool = True
    strict: bool = False
    require_graph: bool = False
    prefix_cache: bool | int = True  # or its limit in bytes
    trust_code: bool = False

    def caches_prefixes(self, *, is_training: bool) -> bool:
        """By default not in training, which needs the memory and keeps changing the weights."""
        return bool(self.prefix_cache) and not (is_training and self.prefix_cache is True)

    @property
    def prefix_bytes(self) -> int | None:
        return None if self.prefix_cache is True else int(self.prefix_cache)


def unknown_loop(method: Callable[..., Any]) -> Fallback:
    reason = Fallback(
        Code.RELEASE, "this release of transformers has decoding methods that hf_fastdecode does not know"
    )
    if method not in _warned:
        _warned.add(method)
        warnings.warn(f"generate() runs the stock loop, because {reason}.", stacklevel=2)
    return reason


def _interceptions() -> Iterator[Fallback]:
    """The user's code that would take part in stock's choice of tokens, and that the kernels would skip."""
    for name, function in loops.functions_that_choose_tokens().items():
        if foreign_author(function) or getattr(function, "__name__", None) != name.rpartition(".")[2]:
            yield Fallback(Code.USER_CODE, f"`{name}` has been replaced with `{author(function)}`")
    for culprit in filter(None, map(foreign_author, (*function_modes(), *dispatch_modes()))):
        yield Fallback(Code.USER_CODE, f"the mode `{culprit}` would not see the kernels' work", "leave it for the call")


class Call:
    _may_repack = True

    def __init__(self, model: Any, options: Options, graph_cache: GraphCache, outer: "Call | None" = None) -> None:
        """It may be made inside an `outer` call, as an assistant model's is."""
        self.model, self.options, self.graph_cache, self._outer = model, options, graph_cache, outer
        self._began = next(graph_cache.clock)
        self.intake = Intake(model, self._warn)
        self.run: Run | None = None
        self._assistant: Any = None
        self._cache_was_passed, self._is_watched = True, False
        self._is_synced = self._is_inside = False  # the second, of a `generate` of ours
        self._is_replayed = False  # whether a loop of the model's own gets a replayed forward
        self._inner_guards: dict[Any, Guards] = {}
        self.own_loop: OwnLoop | None = None
        self._given: dict[str, Any] = {}
        self._passed: list[Any] | None = None  # the caller's own processors and criteria, if they are known
        self._speculator: Speculator | None = None
        self._grammar: CallGrammar | None = None
        self._rewind: Callable[[], None] = lambda: None  # the generator, for a call that starts again
        self._may_decline = False  # whether it was moved from stock's assisted decoding, and can still go back

    @property
    def keywords(self) -> Keywords:
        return self.intake.keywords

    @property
    def salt(self) -> str | None:
        return self.keywords.cache_salt or (self._outer.salt if self._outer else None)

    def generate(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs stock's `generate`, which comes back to `processors` and `decode`."""
        defaults, device = self.model.generation_config, self.model.device
        custom, paged = kwargs.get("custom_generate") is not None, kwargs.get("cache_implementation") == "paged"
        if not loops.has_known_seams():
            # Nothing can be added to such a release's call, so every keyword of this package is refused.
            kwargs = self.intake.take(kwargs, defaults)
            self.fall_back([unknown_loop(stock)], device, Keywords.given)
        elif custom or paged:
            # Such a loop may have keywords of the same names. Those in a config are this package's, and would be lost.
            stock_s = ("generation_config", "do_sample", "num_beams")
            self.intake.take({name: kwargs[name] for name in kwargs if paged or name in stock_s}, defaults)
            reason = "`custom_generate` was given" if custom else "continuous batching has a loop of its own"
            self.fall_back(
                [Fallback(Code.OWN_LOOP, reason)],
                device,
                lambda keywords: [name for name in keywords.given() if name in NEW],
            )
            self.intake.keywords = Keywords()
        else:
            kwargs = self.intake.take(kwargs, defaults)
            compile_constraints(self.keywords, self.model)
            self._assistant, self._given = kwargs.get("assistant_model"), kwargs
            self._passed = [*(kwargs.get("logits_processor") or ()), *(kwargs.get("stopping_criteria") or ())]
            self._cache_was_passed = any(isinstance(value, Cache) for value in kwargs.values())
            if (output := self._as_speculation(stock, args, kwargs)) is not None:
                return output
        return self._enter(stock, args, kwargs)

    def _can_start_again(self) -> bool:
        """After other calls have taken its memory. Nobody must be able to tell."""
        is_stock_s = self.run is not None and self.run.loop == "stock"
        return not (
            is_stock_s or self._is_synced or self._is_watched or self._cache_was_passed or has_hooks(self.model)
        )

    def _enter(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (speculation := self.keywords.speculate) is not None:
            self._speculator = Speculator(
                self.model, speculation, stock, kwargs | main_input(self.model, args, kwargs), self.graph_cache
            )
        self._is_inside, self._rewind = True, lambda: None

        def attempt() -> Any:
            self._rewind()
            return stock(self.model, *args, **kwargs)

        with memory.using(self.model.device), self._keeping_packed(), arrivals.in_turn():
            try:
                output = memory.patiently(attempt, self._can_start_again)
            finally:
                if (loop := self.own_loop) is not None and self.run is not None:
                    self.own_loop, self.run = None, loop.close(self.run)
        if self._grammar is not None:
            self._grammar.matchers.check(getattr(output, "sequences", output).long().cpu().numpy())
        return output if self.keywords.return_cache else without_cache(output)

    def _keeping_packed(self) -> contextlib.ExitStack:
        """Only where the forward may be replayed. Elsewhere stock's expanded weights are quicker."""
        draft = self._assistant or (self.keywords.speculate and self.keywords.speculate.model)
        with contextlib.ExitStack() as stack:
            if self.options.fast_forward and not (
                loops.too_old_to_replay() or self._device_fallback(self.model.device)
            ):
                for each in (self.model, draft) if isinstance(draft, GenerationMixin) else (self.model,):
                    stack.enter_context(keeping_packed(each, may_repack=self._may_repack))
            return stack.pop_all()

    def _as_speculation(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output of a call that asks for stock's assisted decoding, or None if it does not move."""
        moved = assisted.moved(self.model, args, kwargs)
        if moved is None or not self.options.fast_forward or self._device_fallback(self.model.device):
            return None
        intake, before = self.intake, (self.keywords, self._assistant)
        intake.keywords, self._assistant = replace(self.keywords, speculate=moved[0]), None
        intake.is_moved = self._may_decline = True
        try:
            return self._enter(stock, args, moved[1])
        except assisted.Declined:
            (intake.keywords, self._assistant), self._speculator, self.run = before, None, None
            intake.is_moved = self._may_decline = False
            return None

    def _device_fallback(self, device: torch.device) -> Fallback | None:
        return device_fallback(self.model, device)

    def _decline(self) -> None:
        if self._may_decline:
            raise assisted.Declined

    def _decodes_plainly(self, cause: str) -> str:
        """For a call that asked to speculate. Returns the reason."""
        self._decline()
        reason = f"`speculate` drafted nothing, because {cause}."
        self._warn(self.model, cause, reason, "does not speculate")
        return reason

    @staticmethod
    def _warn(model: Any, cause: str, reason: str, *outcome: str) -> None:
        report.warn_once(model, cause, reason, *outcome)

    def _backend(self, device: torch.device) -> backend.Backend:
        return backend.choose(device)

    def _is_slow(self, cause: str, reason: str, device: torch.device) -> None:
        """The forward is about to run eagerly, in either loop."""
        self._decline()
        if self.options.require_graph:
            raise RuntimeError(
                f"The model was patched with require_graph=True, and the forward would run eagerly because {cause}."
            )
        could_be_fast = "cuda" in (device.type, self.model.device.type) or os.environ.get(backend.VARIABLE)
        if self.options.fast_forward and could_be_fast:
            self._warn(self.model, cause, reason)

    def fall_back(
        self, fallbacks: list[Fallback], device: torch.device, needing: Needing = Keywords.needing_the_fused_loop
    ) -> None:
        """Notes that the stock loop is about to run, or raises if it may not."""
        cause = because(fallbacks)

        def refuse() -> None:
            for name in needing(self.keywords):
                raise ValueError(f"`{name}` as given needs the fused loop, which cannot run because {cause}.")

        self._decline()
        arrivals.ready()
        self.intake.skipping_unusable_keys(refuse)
        if self.options.strict:
            raise RuntimeError(
                f"The model was patched with strict=True, and the fused loop cannot run because {cause}."
            )
        reason = f"The stock loop ran, because {cause}."
        if not self._is_replayed:
            self._is_slow(cause, reason, device)
        plainly = [self._decodes_plainly("the stock loop ran")] if self.keywords.speculate else []
        self.run = Run("stock", self._backend(device).name, reasons=(reason, *plainly))

    def processors(self, built: Any, given: dict[str, Any]) -> Any:
        """Completes the list that stock has `built` from the arguments `given`."""
        config, inputs = given["generation_config"], given.get("encoder_input_ids")
        mask_name = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        layout = Layout(
            rows_per_prompt=loops.rows_per_prompt(config),
            prompt_length=given.get("input_ids_seq_length") or 0,
            mask=(given.get("model_kwargs") or {}).get(mask_name),
            samples=bool(config.do_sample),
        )

        def complete() -> list[Any]:
            check_mode(self.keywords, config, may_sample_later=self.intake.wrapper is not None)
            check_fit(self.keywords, self.model, None if inputs is None else len(inputs))
            return build_processors(built, list(given.get("logits_processor") or ()), self.keywords, layout)

        built[:] = self.intake.skipping_unusable_keys(complete)
        if config.do_sample:
            self._rewind = memory.begin_drawing()
        prompts = 0 if inputs is None else len(inputs)
        self._grammar = add_grammar(built, self.keywords, layout, prompts, loops.Generating(self.model, config))
        loop = loops.loop_for(config, self._assistant)
        device = torch.device(given.get("device") or self.model.device)
        if self.run is None and loop is None:
            mode = config.get_generation_mode(self._assistant).value.replace("_", " ")
            remedy = "use `speculate=`, or plain decoding, which are replayed" if mode.startswith("assisted") else None
            self.fall_back([Fallback(Code.OWN_LOOP, f"{mode} has a loop of its own", remedy)], device)
        elif self.run is None and loop is not None and loops.overrides(self.model, loop):
            self._enter_own_loop(loop, config, given.get("model_kwargs") or {}, device)
        return built

    def _enter_own_loop(self, loop: str, config: Any, inputs: dict[str, Any], device: torch.device) -> None:
        can_replay = self._is_inside and self.options.fast_forward and loops.takes_a_compiled_call(self.model, loop)
        is_ruled_out = (
            loops.too_old_to_replay()
            or self._device_fallback(device)
            or config.cache_implementation
            or config.prefill_chunk_size
        )
        self._is_replayed = (
            can_replay and not is_ruled_out and not any(isinstance(each, StaticCache) for each in inputs.values())
        )
        self.fall_back([Fallback(Code.OWN_LOOP, f"{type(self.model).__name__} has a loop of its own")], device)
        if self._is_replayed:
            setup = self._setup(device, self._backend(device), Visibility(cache_is_returned=True), None, sys.maxsize)
            self.own_loop = OwnLoop(self.model, config, setup._replace(has_own_loop=True))

    def _setup(
        self, device: torch.device, chosen: backend.Backend, visibility: Visibility, beams: int | None, steps: int
    ) -> Setup:
        return Setup(
            self.graph_cache,
            self._began,
            chosen,
            graphs.can_capture(device),
            beams,
            steps,
            visibility,
            self._given,
            on_eager=lambda cause, reason: self._is_slow(cause, reason, device),
            trusts_code=self.options.trust_code,
            kept_guards=self._outer._inner_guards if self._outer else None,
        )

    def _fallbacks(self, loop: str, ids: torch.Tensor, config: Any) -> Iterator[Fallback]:
        """Why the fused loop cannot serve this call."""
        if loop == loops.BEAM_SEARCH and config.low_memory:
            yield Fallback(Code.OWN_LOOP, "`low_memory` is on")
        if ids.ndim != 2 or ids.is_floating_point() or not len(ids):
            yield Fallback(Code.INPUTS, f"the sequences are {ids.dtype} of shape {tuple(ids.shape)}, not rows of ids")
        if piece := loops.overridden_piece(self.model, loop):
            yield Fallback(Code.OWN_LOOP, f"{type(self.model).__name__} overrides `{piece}`")

    def decode(
        self,
        loop: str,
        stock: Callable[..., Any],
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        """Takes the arguments of stock's loops."""
        ids, config = input_ids, generation_config
        if self.keywords.constraints is not None:
            inputs.pop("tokenizer", None)  # Stock would pass it on to a forward that may not take it.
        interceptions = list(_interceptions())
        fallbacks = [*self._fallbacks(loop, ids, config), *interceptions]
        length = ids.shape[1] if self.model.config.is_encoder_decoder and not fallbacks else None
        passed = [*logits_processor, *stopping_criteria] if self._passed is None else self._passed
        searching = loop == loops.BEAM_SEARCH or self.keywords.beam_scorer is not None
        guidance = None if fallbacks or searching else Guidance.of(logits_processor, passed)
        plan = Plan(logits_processor, len(ids), self._backend(ids.device), length, guidance)
        if fallbacks:
            plan.expose(passed)
            processors = plan.for_stock_loop(fuses=not interceptions)
            with backend.noting_failures() as failures:
                try:
                    self.fall_back(fallbacks, ids.device)
                    return stock(self.model, ids, processors, stopping_criteria, config, **inputs)
                finally:
                    if self.run is not None:
                        self.run = reporting.completed(self.run, plan, self.model, failures)

        check_plan(plan, self.model, ids.shape[1])
        self._is_synced = bool(inputs.pop("synced_gpus", False))
        streamer = inputs.pop("streamer", None) if loop == loops.SAMPLE else None
        if searching and streamer is not None:
            raise ValueError("`streamer` cannot be used with `beam_scorer`.")

        decoding = Decoding(config, self.keywords, searches=searching, cache_was_passed=self._cache_was_passed)
        request = decoding.request(self.model, plan, ids, stopping_criteria, streamer, passed)
        beams, steps = loops.rows_per_prompt(config) if searching else None, int(request.most_tokens().max()) - 1
        setup = self._setup(ids.device, plan.backend, request.visibility, beams, steps)._replace(
            prefix_cache=self._prefix_cache(ids.device),
            salt=self.salt,
            guidance=guidance.processor if guidance and guidance.needs_rows else None,
            is_synced=self._is_synced,
            draft_head=self._speculator.head if self._speculator else None,
        )
        is_plain = not (request.visibility.runs_code or request.progress_bar or guidance)
        if is_plain and memory.is_alone():
            with contextlib.suppress(WrongGuess):
                return self._run_fused(decoding, request, inputs, setup._replace(may_guess=True))
        return self._run_fused(decoding, request, inputs, setup)

    def _prefix_cache(self, device: torch.device) -> PrefixCache | None:
        cache = self.graph_cache.prefixes
        if not self.options.caches_prefixes(is_training=self.model.training):
            cache.clear()
            return None
        cache.configure(self.options.prefix_bytes, device)
        return cache

    def _speculation(
        self, forward: Forward, request: Request, setup: Setup, stack: contextlib.ExitStack
    ) -> Speculation | None:
        if self.keywords.speculate is None or not setup.steps:
            self._may_decline = False
            return None
        try:
            if self._speculator is None:
                raise Unsupported(
                    Fallback(
                        Code.OWN_LOOP, f"{type(self.model).__name__} does not pass through transformers' own `generate`"
                    )
                )
            speculation = self._speculator.open(forward, request, setup, stack)
        except Unsupported as cause:
            request.note(self._decodes_plainly(str(cause)))
            return None
        self._may_decline = False
        return speculation

    def _note_guidance(self, forward: Forward, request: Request) -> None:
        """For a call whose other forwards are replayed."""
        processors = [*request.plan.unfused, request.plan.guidance and request.plan.guidance.processor]
        if forward.kind is not Kind.GUIDED and any(
            isinstance(each, UnbatchedClassifierFreeGuidanceLogitsProcessor) for each in processors
        ):
            forward.runs_guidance, forward.can_share = True, False
            cause = Unsupported(_GUIDANCE, *forward.why_no_guidance)
            request.note(reason := ran_without_graph(cause))
            self._is_slow(str(cause), reason, request.prompts.device)

    def _open_forward(self, config: Any, inputs: dict[str, Any], ids: torch.Tensor, setup: Setup) -> Forward:
        if not self.options.fast_forward:
            return (SyncedForward if setup.is_synced else Forward)(self.model, config, inputs, sampling=not setup.beams)
        return open_forward(self.model, config, inputs, ids, setup, self._device_fallback(ids.device))

    def _run_fused(self, decoding: Decoding, request: Request, inputs: dict[str, Any], setup: Setup) -> Any:
        speculation, self._is_watched = None, request.is_watched
        with backend.noting_failures() as failures, contextlib.ExitStack() as stack:
            forward = self._open_forward(decoding.config, inputs, request.prompts, setup)
            stack.callback(forward.close)
            try:
                if forward.kind is not Kind.EAGER:
                    self._note_guidance(forward, request)
                speculation = self._speculation(forward, request, setup, stack)
                return decoding.run(forward, request, speculation)
            finally:
                stats = speculation.stats if speculation else SpeculationStats()
                self.run = reporting.of_fused_loop(forward, request, stats, decoding.most_calls, failures)
