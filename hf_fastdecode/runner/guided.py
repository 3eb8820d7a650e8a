"""The forward under `guidance_scale`: each row has an unconditional one, which runs in the same steps."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cache import stock_caches
from ..cache.admission import admit
from ..cache.kv_cache import KVCache
from ..cache.prefixes import Prompt
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import logits_process
from ..model.spec import ModelSpec
from .eager import Fed, Forward
from .paged import PagedForward, rows_that_share
from .probing import UNLIKE_A_PROMPT
from .route import Kind

_ODD_PROMPTS = Fallback(Code.INPUTS, "the negative prompts are not one for each row, and padded on the left")


class Negatives(NamedTuple):
    prompts: list[Prompt]  # one for each row
    mask: torch.Tensor


def negatives_of(processor: Any, ids: torch.Tensor, spec: ModelSpec, counts_padding: Callable[[], bool]) -> Negatives:
    """Those of stock's processor. Raises `Unsupported` if the engine cannot prefill them as its forward would."""
    assert spec.step is not None and spec.sizes is not None
    negative, mask = logits_process.negative_prompts(processor, ids)
    if negative.shape != mask.shape or negative.ndim != 2 or len(negative) != len(ids) or not negative.shape[1]:
        raise Unsupported(_ODD_PROMPTS)
    tokens, is_real, form = negative.long().cpu().numpy(), mask.cpu().numpy() != 0, spec.step.form
    paddings = is_real.argmax(1)
    if is_real.sum() != is_real.size - paddings.sum() or ((tokens < 0) | (tokens >= spec.sizes.vocab)).any():
        raise Unsupported(_ODD_PROMPTS)
    if form.axes or (paddings.any() and form.has_token_rows) or negative.shape[1] >= spec.step.limits[0]:
        raise Unsupported(UNLIKE_A_PROMPT)
    shifts = paddings * counts_padding()
    keys = [(row[each:].tobytes(), shift) for row, each, shift in zip(tokens, paddings, shifts.tolist(), strict=True)]
    distinct = {key: Prompt(key[0], shift=key[1]) for key in keys}
    return Negatives([distinct[each] for each in keys], mask)


class GuidedForward(PagedForward):
    """It runs its own steps, so to the engine it is like the eager forward: all rows stay, and none is shared."""

    kind, can_share = Kind.GUIDED, False

    def __init__(self, negatives: Negatives, *paged: Any) -> None:
        super().__init__(*paged)
        self.prompts, self._mask = [*self.prompts, *negatives.prompts], negatives.mask
        self.share, self.can_queue_rows = rows_that_share(self.prompts, self._setup), False
        self._all, self._empty = np.arange(len(self.prompts)), copy.deepcopy(self.cache)
        steps, limit = self.spec.steps_until_limit(self._mask.shape[1], self._mask.shape[1])
        if steps < self.most_steps:
            self._limit_steps(steps, limit)

    def _admit(self, kv: KVCache, generated: Sequence[bytes]) -> None:
        """Prompts at other positions share no pages."""
        for row, prompt in enumerate(self.prompts):
            admit(kv, [prompt], [row], call=int(prompt.shift) if row >= self._rows else 0)

    def start(self, ids: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """The unconditional rows' logits follow the others', until it falls back."""
        return self.prefill(ids)

    def step(self, ids: torch.Tensor) -> torch.Tensor:
        if not self.is_eager:
            try:
                self.check_step(ids)
            except Unsupported as error:
                self.fall_back(error, lambda steps: [])
        if (runner := self.runner) is None:
            return Forward.step(self, ids)
        runner.kv.make_room()
        logits = runner.decode(self._all, ids.select(1, -1).repeat(2), self.share)
        runner.advance(self._all)
        self.count_step(len(self._all))
        return logits

    def keep_replies(self, fed: Fed, steps: np.ndarray) -> None:
        pass

    def fall_back(self, cause: Fallback | Unsupported, fed: Fed) -> None:
        """Stock's processor goes on with the unconditional rows."""
        if self.runner is not None:
            kv, length = self.runner.kv.copy_of(self._all[self._rows :]), self._mask.shape[1]
            kv.sequences, recurrence = kv.sequences - self._rows, self._proof.form.recurrence
            sizes = (self._rows, kv.sequences, length, self._steps, self._dtypes, recurrence and recurrence.keyed)
            stock_caches.hand_back(kv, stock_caches.PaddedBatch(*sizes), self._blank(length), self._empty, lazily=False)
            logits_process.resume_guidance(
                self._setup.guidance, self._empty, torch.nn.functional.pad(self._mask, (0, self._steps), value=1)
            )
        super().fall_back(cause, fed)

    def _take_kv(self, generated: int, fed: Fed) -> KVCache:
        return super()._take_kv(generated, fed).copy_of(self._all[: self._rows])
