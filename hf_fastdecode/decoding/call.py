"""One patched `generate()` call: decides which loop can serve it, refuses what cannot be honoured, and reports."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import StoppingCriteriaList

from .. import compat
from ..ops import backend
from .arrange import Batch, arrange
from .beam_loop import beam_search
from .forward import Forward, Shelf, choose_forward
from .keywords import Keywords
from .plan import Plan
from .refusals import check_fit, check_mode
from .report import Run
from .sample_loop import sample

_warned: set[Callable[..., Any]] = set()


@dataclass(frozen=True)
class Options:
    """The arguments of `patch`."""

    fast_forward: bool
    strict: bool


def unknown_loop(method: Callable[..., Any]) -> str:
    reason = "this release of transformers has decoding methods that hf_fastdecode does not know"
    if method not in _warned:
        _warned.add(method)
        warnings.warn(f"generate() runs the stock loop, because {reason}.", stacklevel=2)
    return reason


class Call:
    def __init__(self, model: Any, options: Options, shelf: Shelf, keywords: Keywords, assistant: Any = None) -> None:
        self.model, self.options, self.keywords, self.assistant = model, options, keywords, assistant
        self._shelf = shelf if options.fast_forward else None
        self.run: Run | None = None
        self._wrapper = compat.generate_wrapper(model)
        if self._wrapper and keywords.output_logprobs:
            raise ValueError(f"`output_logprobs` cannot be honoured, because {self._wrapper}.generate would drop it.")
        if self._wrapper and (names := list(keywords.per_prompt())):
            raise ValueError(f"`{names[0]}` must be one value, because {self._wrapper}.generate may regroup the batch.")

    def fall_back(self, reason: str, device: torch.device, needing: list[str] | None = None) -> None:
        """Notes that the stock loop is about to run, or raises if it may not."""
        needing = self.keywords.needing_the_fused_loop() if needing is None else needing
        if needing:
            raise ValueError(f"`{needing[0]}` as given needs the fused loop, which cannot run because {reason}.")
        if self.options.strict:
            raise RuntimeError(
                f"The model was patched with strict=True, and the fused loop cannot run because {reason}."
            )
        self.run = Run("stock", backend.choose(device).name, reasons=(f"The stock loop ran, because {reason}.",))

    def processors(self, built: Any, given: dict[str, Any]) -> Any:
        """Completes the list that stock has `built` from the arguments `given`."""
        config, inputs = given["generation_config"], given.get("encoder_input_ids")
        check_mode(self.keywords, config, may_sample_later=self._wrapper is not None)
        check_fit(self.keywords, self.model, None if inputs is None else len(inputs))
        mask_name = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        batch = Batch(
            copies=compat.rows_per_prompt(config),
            prompt_length=given.get("input_ids_seq_length") or 0,
            mask=(given.get("model_kwargs") or {}).get(mask_name),
        )
        built[:] = arrange(built, list(given.get("logits_processor") or ()), self.keywords, batch)

        loop = compat.loop_for(config, self.assistant)
        device = torch.device(given.get("device") or self.model.device)
        if self.run is None and loop is None:
            mode = config.get_generation_mode(self.assistant).value.replace("_", " ")
            self.fall_back(f"{mode} has a loop of its own", device)
        elif self.run is None and loop is not None and compat.overrides(self.model, loop):
            self.fall_back(f"{type(self.model).__name__} has a loop of its own", device)
        return built

    def _obstacle(self, loop: str, ids: torch.Tensor, config: Any, synced_gpus: bool) -> str | None:
        """Why the fused loop cannot serve this call."""
        if synced_gpus:
            return "`synced_gpus` is on"
        for name in ("output_attentions", "output_hidden_states"):
            if config.return_dict_in_generate and getattr(config, name):
                return f"`{name}` is on"
        if loop == compat.BEAM_SEARCH and config.low_memory:
            return "`low_memory` is on"
        if ids.ndim != 2 or ids.is_floating_point() or not len(ids):
            return f"the sequences are {ids.dtype} of shape {tuple(ids.shape)}, not rows of ids"
        piece = compat.overridden_piece(self.model, loop)
        return piece and f"{type(self.model).__name__} overrides `{piece}`"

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
        plan = Plan(logits_processor, len(ids), backend.choose(ids.device))
        obstacle = self._obstacle(loop, ids, config, inputs.get("synced_gpus", False))
        if obstacle:
            self.fall_back(obstacle, ids.device)
            assert self.run is not None
            reasons = self.run.reasons
            try:
                return stock(self.model, ids, plan.for_stock_loop(), stopping_criteria, config, **inputs)
            finally:
                self._report(plan, reasons, None)

        inputs.pop("synced_gpus", None)
        searching = loop == compat.BEAM_SEARCH or self.keywords.beam_scorer is not None
        streamer = inputs.pop("streamer", None) if loop == compat.SAMPLE else None
        if searching and streamer is not None:
            raise ValueError("`streamer` cannot be used with `beam_scorer`.")
        listed = stopping_criteria if type(stopping_criteria) is StoppingCriteriaList else [stopping_criteria]
        callbacks = [*plan.unfused, *listed, *([] if streamer is None else [streamer])]
        forward = choose_forward(self.model, config, inputs, ids, self._shelf, callbacks, beams=searching)
        try:
            if searching:
                return beam_search(forward, plan, ids, stopping_criteria, config, self.keywords)
            return sample(forward, plan, ids, stopping_criteria, config, self.keywords, streamer)
        finally:
            forward.close()
            self._report(plan, forward.reasons, forward)

    def _report(self, plan: Plan, reasons: tuple[str, ...], forward: Forward | None) -> None:
        """The stock loop has no `forward`."""
        loop, unfused = "stock" if forward is None else "fused", plan.names(fused=False)
        if plan.backend.reason:
            reasons += (plan.backend.reason,)
        if unfused and loop == "fused":
            reasons += (f"The scores were written out on every step for {', '.join(unfused)}, which ran unfused.",)
        elif len(plan.links) > 1 and loop == "fused":
            reasons += (
                "The scores were written out on every step, because the processors' order needs several passes.",
            )
        used = (False, False) if forward is None else (forward.cuda_graph, forward.shared_cache)
        self.run = Run(loop, plan.backend.name, *used, plan.names(fused=True), unfused, reasons)
