"""The forward that stock runs."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import cache_api, loops
from ..model.details import Details, asks_of, fields_for
from ..model.reasons import ReplayGap
from .model_runner import ModelRunner
from .route import Kind

Fed = Callable[[int], list[bytes]]  # gives each row's first so many generated ids


class Forward:
    """Calls the model exactly as stock's loops do, so the logits have the same bits."""

    cuda_graph = shared_cache = False  # whether they were used
    reasons: tuple[str, ...] = ()  # and if not, why
    replay_gap: ReplayGap = None
    python_modules: tuple[str, ...] = ()  # for which Python runs between the pieces of a step
    runs_guidance = False  # whether `guidance_scale` calls the model's own forward beside it
    why_no_guidance: tuple[Fallback, ...] = ()  # and why its own steps do not have those rows
    prefill_tokens = cached_tokens = decode_tokens = 0
    kind = Kind.EAGER
    can_run_ahead = False  # whether a step past the end of the call is harmless, and rows may leave
    can_share = can_queue_rows = False  # whether it can share steps with other calls, and its rows can start late
    vocab: int
    runner: ModelRunner | None = None

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any], *, sampling: bool) -> None:
        """`sampling` for what only stock's sampling loop does: compiling the step, and in 4.57 chunking the prompt."""
        self.model, self.config, self.inputs, self._sampling = model, config, inputs, sampling
        self._call = loops.sampling_forward(model, config, inputs) if sampling else model
        self.fields = fields_for(asks_of(config, inputs), bool(model.config.is_encoder_decoder))
        self.details: list[Details] = []  # of each forward so far, if there are `fields`

    def _logits(self, outputs: Any, ids: torch.Tensor) -> torch.Tensor:
        self.inputs = loops.carry_over(self.model, outputs, self.inputs)
        if self.fields:
            self.details.append({name: getattr(outputs, name) for name in self.fields})
        logits = outputs.logits
        # A view would keep the logits of every position alive.
        return logits.select(1, -1).to(ids.device, copy=logits.shape[1] > 1)

    def _uncached(self, ids: torch.Tensor) -> int:
        """The positions of each prompt that the prefill will take."""
        embeds = None if self.model.config.is_encoder_decoder else self.inputs.get("inputs_embeds")
        length = (ids if embeds is None else embeds).shape[1]
        cached = 0 if stock_caches.fallback_for(self.cache) else stock_caches.length_of(self.cache)
        return length - cached if length > cached else length  # the caller may have left out what is cached

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        self.prefill_tokens = len(ids) * self._uncached(ids)
        return self._logits(loops.prefill(self.model, ids, self.config, self.inputs, sampling=self._sampling), ids)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` are the whole sequences, the newest token included."""
        self.decode_tokens += len(ids) if self.inputs.get("use_cache") else ids.numel()
        return self._logits(self._decode(ids), ids)

    def _decode(self, ids: torch.Tensor) -> Any:
        return self._call(**loops.next_inputs(self.model, ids, self.inputs), return_dict=True)

    def look_ahead(self, ids: torch.Tensor) -> None:
        """While the device draws the last of these ids. The next step may be theirs, unless the call has ended."""

    def start(self, ids: torch.Tensor) -> torch.Tensor | None:
        """The first logits, unless it leaves the prefill to the engine."""
        return self.prefill(ids)

    def allow_drafts(self, ids: torch.Tensor) -> None:
        """Before `start`. Raises `Unsupported` unless rows can move at their own pace, by several tokens a step."""
        raise Unsupported(Fallback(Code.STEP, "the forward is not replayed"))

    def sampling_steps(self) -> contextlib.AbstractContextManager[None]:
        """Around the sampling loop's steps."""
        return loops.sampling_mode(self.model) if self._sampling else contextlib.nullcontext()

    def reorder(self, parents: torch.Tensor, slots: np.ndarray) -> None:
        """For the beams that have these slots in their engine."""
        key = cache_api.reordered_cache_key(self.inputs)
        if key is not None:
            self.inputs[key] = cache_api.reorder_cache(self.model, self.inputs[key], parents)

    def has_model_changed(self) -> bool:
        """After a callback, whether a replayed step would now be wrong."""
        return False

    def commit(self, generated: int) -> None:
        """Stock's cache would by now hold so many generated tokens."""

    def keep_replies(self, fed: Fed, steps: np.ndarray) -> None:
        """For the prefix cache, once each row is known to have ended after so many `steps`."""

    def wait_for_other_ranks(self, ids: torch.Tensor) -> None:
        """Under `synced_gpus`, once the call has ended with these ids."""

    def finish(self, fed: Fed) -> None:
        """Brings `cache` up to date with the last `commit`. A step that ran ahead of that leaves no trace."""

    def close(self) -> None:
        """Does the same for a cache that the caller passed, if an exception has kept the loop from it."""

    @property
    def cache(self) -> Any:
        return self.inputs.get(cache_api.cache_key(self.inputs) or "")
