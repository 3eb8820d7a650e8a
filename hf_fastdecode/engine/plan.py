"""Turns a processor list into as few passes over the scores as its order allows, and runs them."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList
from transformers.generation.logits_process import WhisperNoSpeechDetection

from ..grammars.masks import Masks
from ..hf.as_shipped import is_as_shipped
from ..ops.backend import Backend, reference_because
from ..ops.checks import past_limits
from ..ops.devices import to_device
from ..ops.scoring import check_fits, seed_streams
from ..ops.scoring.bias import Phrases
from ..ops.stage import NOTHING, Stage, fuse
from ..processors.fast import FastProcessor
from ..processors.fused import StageProcessor
from ..processors.pure import Rowwise
from ..processors.twins import can_change_in_place, label_of, stage_of, watched
from .edits import LentIds
from .guidance import Guidance
from .rows import stage_for

_BIASES = ("logit_bias", "sequence_bias", "bad_words")


class Link:
    """Consecutive processors: one pass on the kernels if they have a `stage`, and else their own code."""

    def __init__(self, processors: list[Any], stage: Stage | None) -> None:
        self.processors, self.stage = LogitsProcessorList(processors), stage
        self.is_rowwise = len(processors) == 1 and type(processors[0]) is Rowwise
        self.scoring: Any = None
        self._selected: Stage | None = None  # the stage for some rows
        self._phrases: Phrases | None = None
        self._lengths: torch.Tensor | None = None
        self._watched = [] if stage is None else processors
        self._state = watched(self._watched)

    def bind(self, backend: Backend, scores: torch.Tensor, ids: torch.Tensor) -> Any:
        """The stage bound to such scores, or None if the processors must run themselves.

        They must once somebody assigns to their attributes in mid-call, as a temperature schedule does, and when the
        scores are not one row per sequence, as before some models' guidance.
        """
        state = watched(self._watched)
        unchanged = len(state) == len(self._state) and all(map(operator.is_, state, self._state))
        if self.stage is None or not unchanged or scores.ndim != 2 or scores.shape[0] != ids.shape[0]:
            self.stage = self.scoring = None
        elif self.scoring is None or self.scoring.vocab != scores.shape[1]:
            rows, vocab = scores.shape
            stage = self._selected or self.stage
            self.scoring = backend.ops.Scoring(
                stage, rows, vocab, scores.device, phrases=self._phrases, lengths=self._lengths
            )
        return self.scoring

    def select(self, pick: Callable[[Stage], Stage], device: torch.device, lengths: torch.Tensor | None) -> None:
        if self.stage is None:
            return
        if (bias := self.stage.logit_bias) is not None and bias.dense is not None and self._selected is None:
            dense = to_device(bias.dense, device, torch.float32)
            self.stage = replace(self.stage, logit_bias=replace(bias, dense=dense))
        if self.scoring is not None and self.scoring.bias is not None:
            self._phrases = self.scoring.bias.phrases
        self._selected, self._lengths, self.scoring = pick(self.stage), lengths, None


def _link(processors: Iterable[Any], exposed: Sequence[Any] = ()) -> list[Link]:
    links: list[Link] = []
    for processor in processors:
        stage = None if can_change_in_place(processor, exposed) else stage_of(processor)
        if stage is None or len(stage.passes()) > 1:
            links.append(Link([processor], None))
            continue
        before = links[-1].stage if links else None
        if before is not None and len(stage.steps) == 1 and (joined := before.then(stage)) is not None:
            merged = [joined]  # which is the usual case, and quicker
        else:
            merged = [] if before is None else fuse([before, stage])
        if before is not None and len(merged) <= 1:
            links[-1] = Link([*links[-1].processors, processor], merged[0] if merged else NOTHING)
        else:
            links.append(Link([processor], stage))
    return links


def _first_step_only(processors: list[Any], length: int | None) -> int | None:
    """The place of Whisper's no-speech detection, which only looks at the scores, and only at this length."""
    for place, processor in enumerate(processors):
        if type(processor) is WhisperNoSpeechDetection and processor.begin_index == length:
            return place if all(stage_of(each) is not None for each in processors[:place]) else None
    return None


class Plan:
    """The processors of one call. Those that are not known keep their place, and see what they would see in stock."""

    def __init__(
        self, processors: Any, rows: int, backend: Backend, length: int | None = None, guidance: Guidance | None = None
    ) -> None:
        """`length` is that of the prompts, if all rows are to take their first step together.

        `guidance` stands for the first of the processors.
        """
        self.guidance = guidance
        if guidance is not None:
            processors = processors[1:]
        self.backend, self._rows, self._length = backend, rows, length
        self._opening: list[Any] = []  # are shown a copy of the first step's scores, for the last one's sake
        if type(processors) is list or is_as_shipped(processors, LogitsProcessorList):
            if (place := _first_step_only(processors, length)) is not None:
                self._opening, processors = processors[: place + 1], [*processors[:place], *processors[place + 1 :]]
            self.links = _link(processors)
        else:
            self.links = [Link([processors], None)]
        self._is_opening = bool(self._opening)
        for link in self.links:
            check_fits(link.stage or NOTHING, rows)
        self._nothing = Link([], NOTHING)
        self.lent, self.has_selected = LentIds(), False
        self.counts_edits = False  # which costs a wait for the device after each callback
        self.edits = 0  # how often a callback has written into the ids

    @classmethod
    def of_stage(cls, stage: Stage, rows: int, backend: Backend) -> "Plan":
        plan = cls([], rows, backend)
        plan.links = [Link([], stage)]
        return plan

    def expose(self, passed: Sequence[Any]) -> None:
        """Callbacks can reach these objects. A processor among them with a table to edit runs its own code."""
        processors = [each for link in self.links for each in link.processors]
        if any(can_change_in_place(each, passed) for each in processors):
            self.links = _link(processors, passed)

    def seed_coins(self, seed: int | torch.Tensor | None, prompts: torch.Tensor) -> None:
        """With a seed for each prompt, XTC's steps are counted from its end, so that its padding does not matter."""
        for link in self.links:
            if link.stage is not None and link.stage.xtc_probability is not None:
                start = float(prompts.shape[1]) * isinstance(seed, torch.Tensor)
                link.stage = replace(
                    link.stage, coin_seeds=seed_streams(seed, self._rows, prompts.device), coins_from=start
                )

    def fit(self, scores: torch.Tensor, ids: torch.Tensor) -> None:
        """Turns to the references if the kernels do not take these sizes."""
        if self.backend.name == "triton" and (reason := past_limits(len(ids), scores.shape[-1], ids.shape[-1])):
            self.backend = reference_because(reason)

    @property
    def unfused(self) -> list[Any]:
        """The processors that run their own code."""
        return [each for link in self.links if link.stage is None for each in link.processors]

    @property
    def callbacks(self) -> list[Any]:
        """Those of them that may depend on anything, and change anything."""
        return [each for link in self.links if link.stage is None and not link.is_rowwise for each in link.processors]

    @property
    def masks(self) -> list[Masks]:
        """Of the grammars that run inside the kernels."""
        return [each for link in self.links if link.stage and isinstance(each := link.stage.grammar, Masks)]

    def send(self, ids: torch.Tensor, width: int = 1) -> None:
        """The next draw will be from these ids. Grammars can then work while the forward runs."""
        for masks in self.masks:
            masks.send(ids, width)

    @functools.cached_property
    def bytes_per_score(self) -> int:
        """Roughly what a step allocates for each row and id: tallies, tables of biases, and scores between passes."""
        stages = [link.stage or NOTHING for link in self.links]
        tables = sum(5 * each.counts + 4 * each.has(_BIASES) + 4 * each.has(["dry_multiplier"]) for each in stages)
        return 1 + tables + 8 * (len(stages) > 1)

    def select(self, rows: np.ndarray, device: torch.device, lengths: torch.Tensor | None = None) -> None:
        """From now on the scores are of these rows. With `lengths`, each row's ids end at its own."""
        self.has_selected = True
        for link in (*self.links, self._nothing):
            link.select(lambda stage: stage_for(stage, rows, self._rows), device, lengths)
        for masks in self.masks:
            masks.select(rows, lengths)

    def names(self, fused: bool) -> tuple[str, ...]:
        """The class names of the processors that run inside kernels, or of the others."""
        inside = [
            label_of(each)
            for link in self.links
            for each in link.processors
            if (link.stage is not None or isinstance(each, StageProcessor | FastProcessor)) == fused
        ]
        first = [*self._opening[-1:], *([self.guidance.processor] if self.guidance else ())]
        return tuple(dict.fromkeys([*map(label_of, first * fused), *inside]))

    @property
    def _last(self) -> Link:
        return self.links[-1] if self.links else self._nothing

    @property
    def only_stage(self) -> Stage | None:
        """The whole of the next step's work, if that is one pass."""
        return None if len(self.links) > 1 or self._is_opening or self.guidance else self._last.stage

    def last_pass(self, logits: torch.Tensor, ids: torch.Tensor) -> Any:
        return self._last.bind(self.backend, logits, ids)

    def run(
        self, scores: torch.Tensor, ids: torch.Tensor, takes: Callable[[Stage], bool], *, owned: bool
    ) -> tuple[torch.Tensor, Any]:
        """Runs the links, leaving the last to the caller if it `takes` it. Returns the scores and a stage to finish.

        Unless the scores are `owned`, unknown processors get a float32 copy, which they may write into. If they return
        another dtype, the later processors work in it, as in stock.
        """
        if self._is_opening:
            LogitsProcessorList(self._opening)(ids[:, : self._length], scores.to(torch.float32, copy=True))
            self._is_opening = False
        for link in self.links:
            if owned and scores.dtype != torch.float32:
                link.stage = None
            scoring = link.bind(self.backend, scores, ids)
            if scoring is None:
                scores = scores if owned else scores.to(torch.float32, copy=True)
                if link.is_rowwise:
                    scores = link.processors[0](ids.clone(memory_format=torch.contiguous_format), scores)
                else:
                    scores = self.call_back(link.processors, ids, scores)
            elif link is self.links[-1] and takes(scoring.stage):
                return scores, scoring
            elif not scoring.stage.steps:
                continue
            else:
                scores = scoring.write(scores, ids, scores.new_empty(scores.shape, dtype=torch.float32))
            owned = True
        scoring = self._nothing.bind(self.backend, scores, ids)
        if scoring is None:
            raise ValueError(
                f"The scores are {tuple(scores.shape)}, but must be one row for each of {len(ids)} sequences."
            )
        return scores, scoring

    def call_back(self, callback: Callable[[torch.Tensor, Any], Any], ids: torch.Tensor, scores: Any) -> Any:
        """Calls processors or stopping criteria, which may write into `ids`."""
        result = callback(self.lent.lend(ids), scores)
        self.keep_edits(ids)
        return result

    def keep_edits(self, ids: torch.Tensor) -> None:
        """After any of the user's code has run, which may have kept the ids that an earlier callback was given."""
        if self.lent.take_back(ids, compares=self.counts_edits):
            self.edits += 1
            self.forget()

    def forget(self) -> None:
        """The next ids need not extend the last ones."""
        for link in self.links:
            if link.scoring is not None:
                link.scoring.forget()
        for masks in self.masks:
            masks.forget()

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        for link in self.links:
            if link.scoring is not None:
                link.scoring.reorder(parents, width)

    def for_stock_loop(self, *, fuses: bool) -> LogitsProcessorList:
        """The same work as stateless processors. Only a pass with a filter gains from the kernels there."""
        processors = LogitsProcessorList()
        for link in self.links:
            if link.stage is not None and (link.stage.grammar or not (fuses and link.stage.filters)):
                link.stage = None
            processors.append(_Stateless(link, self))
        return processors


class _Stateless:
    def __init__(self, link: Link, plan: Plan) -> None:
        self.link, self.plan = link, plan

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.link.scoring = None  # the stock loop reorders rows unannounced
        self.plan.fit(scores, input_ids)
        scoring = self.link.bind(self.plan.backend, scores, input_ids)
        if scoring is None:
            return self.link.processors(input_ids, scores)
        return scoring.write(scores, input_ids, scores.new_empty(scores.shape))
