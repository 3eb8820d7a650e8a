"""Where drafts come from. A wrong one costs time and never a token, so nothing here needs to be exact."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from ..ops.devices import upload
from ..ops.drafts import Bound
from ..ops.state import Progress
from ..runner import graphs
from ..runner.eager import Forward
from ..runner.heads import HeadRunner
from ..runner.model_runner import ModelRunner
from .draft_length import MOST_TOKENS
from .ragged_step import RaggedStep
from .request import Request

CATCHING_UP = 8  # tokens of a row in one such step, at most


class Drafter(Protocol):
    name: str  # for `last_run`
    cost: float  # of one draft, as a share of a plain step
    spare: int  # drafts that it writes beyond those that are checked. They show how it would do, at no cost.

    def write(self, step: RaggedStep, count: int, steps: np.ndarray, in_flight: int, force: Bound) -> bool:
        """Puts drafts after each row, which may be `in_flight` tokens past its `steps`. Returns whether it could.

        After each write it calls `force`, which overwrites drafts with the tokens that a grammar forces.
        """


def catch_up(runner: ModelRunner, step: RaggedStep, counts: np.ndarray) -> int:
    """Feeds each row its own ids until the KV cache has so many generated ones. Returns the tokens that it ran."""
    kv, tokens = runner.kv, 0
    width = next((each for each in (CATCHING_UP, 4, 2) if each * len(kv) <= MOST_TOKENS), 1)
    while (kv.generated < counts).any():
        kv.make_room(width)
        runner.verify(step.window_at(kv.generated, width))
        kv.advance_to(np.minimum(kv.generated + width, counts))
        tokens += width * len(kv)
    return tokens


class NgramDrafter:
    name, cost, spare = "n-grams", 0.0, 1

    def __init__(self, request: Request, sources: torch.Tensor | None) -> None:
        """`sources` are the encoder's ids, with a row for each prompt."""
        self._request, self._sources = request, sources
        self._lengths: torch.Tensor | None = None  # of the rows that it is bound to
        self._selected: torch.Tensor | None = None
        self._bound: dict[int, Bound] = {}  # by the number of drafts

    def write(self, step: RaggedStep, count: int, steps: np.ndarray, in_flight: int, force: Bound) -> bool:
        if step.lengths is not self._lengths:
            self._lengths, self._bound = step.lengths, {}
            if (sources := self._sources) is not None:
                prompts = upload(step.rows // (len(self._request.prompts) // len(sources)), step.ids.device)
                self._selected = sources.to(step.ids)[prompts].contiguous()
        if count not in self._bound:
            look_up = self._request.plan.backend.ops.drafts.look_up
            self._bound[count] = look_up(step.ids, step.lengths, self._selected, count + self.spare)
        self._bound[count]()
        force()
        return True


class _Draws:
    """Draws each draft from a drafter's logits, with the call's last stage and that token's own noise."""

    lengths: torch.Tensor  # of the rows with their drafts so far

    def __init__(self, request: Request, vocab: int) -> None:
        self._request, self._vocab = request, vocab
        self._followed: Any = None  # the call's bound stage
        self._sampler: Any = None
        self._outputs: tuple[Any, ...] = ()  # the sampler's other arguments

    def __call__(self, step: RaggedStep, logits: torch.Tensor, *, is_first: bool) -> None:
        """On the kernels its penalties read the call's own history, which holds no drafts."""
        if missing := self._vocab - logits.shape[1]:  # One of the two vocabularies is padded further.
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        theirs = self._request.plan.last_pass(logits, step.ids) if is_first else self._followed
        if theirs is not self._followed:
            ops, self._outputs = self._request.plan.backend.ops, (step.ids, -step.start, step.ids[:, 0], None)
            self._followed, self.lengths = theirs, step.lengths.clone()
            shared = {"history": theirs.history, "phrases": theirs.bias and theirs.bias.phrases}
            stage = replace(theirs.stage, grammar=None)  # whose masks would need the host between two drafts
            scoring = ops.Scoring(stage, theirs.rows, theirs.vocab, logits.device, **shared, lengths=self.lengths)
            draw = replace(step.draw_at(self.lengths), logprobs=None)
            self._sampler = ops.Sampler(scoring, draw, Progress(lengths=self.lengths))
        elif is_first:
            self.lengths.copy_(step.lengths)
        self._sampler(logits, *self._outputs)


class HeadDrafter:
    """A head follows the model through every step, also one with no drafts, so that its keys have no gaps."""

    spare = 0

    def __init__(self, request: Request, forward: Forward, head: HeadRunner, cost: float) -> None:
        self._forward, self._head, self.cost, self.name = forward, head, cost, head.head.name
        self._draw = _Draws(request, forward.vocab)

    def write(self, step: RaggedStep, count: int, steps: np.ndarray, in_flight: int, force: Bound) -> bool:
        assert self._forward.runner is not None
        kv, head = self._forward.runner.kv, self._head
        with graphs.lock:
            logits = head.draft(kv, step.lengths, step.window, has_logits=count > 0)
            for index in range(count):
                logits = head.draft_again(kv, step.window(self._draw.lengths, 1, 1)) if index else logits
                self._draw(step, logits, is_first=not index)
                force()
        return count > 0


class ModelDrafter:
    spare = 0

    def __init__(self, request: Request, runner: ModelRunner, vocab: int, cost: float, name: str) -> None:
        """The runner has prefilled all rows of the call. `vocab` is that of the call's own model."""
        self._request, self._runner, self.cost, self.name = request, runner, cost, name
        self._has_stepped = self._has_rested = self._has_given_up = False
        self._draw = _Draws(request, vocab)

    def _make_room(self, step: RaggedStep, steps: np.ndarray, tokens: int) -> bool:
        kv = self._runner.kv
        if not np.array_equal(kv.sequences, step.rows):
            kv.keep(np.isin(kv.sequences, step.rows))
            if not np.array_equal(kv.sequences, step.rows):
                return False
        try:
            if self._has_rested:
                catch_up(self._runner, step, steps - 1)
            kv.advance_to(steps - 2)
            kv.make_room(tokens)
        except torch.OutOfMemoryError:
            return False
        return True

    def write(self, step: RaggedStep, count: int, steps: np.ndarray, in_flight: int, force: Bound) -> bool:
        # A row that kept all its drafts has two tokens that this model has not seen. At first each has just one.
        back, self._has_stepped = 1 + self._has_stepped, True
        if count and not self._has_given_up and not self._make_room(step, steps, in_flight + count + 1):
            self._has_given_up = True
            self._request.note("The draft model stopped drafting, because the batch did not fit in memory.")
        self._has_rested = not count
        if self._has_given_up or not count:
            return False
        self._draw(step, self._runner.verify(step.window(step.lengths, back, back))[:, -1], is_first=True)
        force()
        for _ in range(count - 1):
            self._draw(step, self._runner.verify(step.window(self._draw.lengths, 1, 1))[:, 0], is_first=False)
            force()
        return True
