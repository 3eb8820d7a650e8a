"""What the engine is asked for, and what it gives back."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..fallbacks import because
from ..grammars.masks import NO_TOKEN
from ..ops.devices import upload
from ..ops.noise import Placement
from ..ops.state import Draw
from ..runner.visibility import Visibility
from .plan import Plan
from .stopping import Stopping
from .top_logprobs import Top, TopFinder


@dataclass
class Record:
    """Tuples with an entry per step, or None where they were not asked for."""

    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None


@dataclass(frozen=True)
class Request:
    prompts: torch.Tensor  # stock's padded batch, with a row for each beam or sample
    plan: Plan
    stopping: Stopping
    draw: Draw
    record: Record
    pad: int | None
    visibility: Visibility
    limits: np.ndarray | None = None  # each row's own `max_new_tokens`
    streamer: Any = None
    progress_bar: bool = False
    top: TopFinder | None = None
    has_rowwise: bool = False  # whether a `rowwise` processor runs, which needs rows of equal length
    reasons: list[str] = field(default_factory=list)  # which the engine adds to

    def most_tokens(self) -> np.ndarray:
        """For each row."""
        rows, length = self.prompts.shape
        limits = np.full(rows, min(max(self.stopping.max_length - length, 1), 2**62))
        return limits if self.limits is None else np.minimum(limits, self.limits)

    def lowered(self, limits: np.ndarray, steps: int) -> np.ndarray:
        """The rows' `limits` in a call that has been cut short. All may still reach the `steps` that some have made."""
        return np.minimum(limits, max(self.stopping.max_length - self.prompts.shape[1], steps))

    @property
    def is_watched(self) -> bool:
        """Whether the caller would notice if the loop started again."""
        return self.streamer is not None or self.visibility.runs_code or self.visibility.cache_was_passed

    def unsampleable(self, row: int, step: int, unit: str = "row") -> RuntimeError:
        cause = "its scores hold NaN or +inf, or are all -inf."
        return RuntimeError(
            f"Cannot sample {unit} {row} at step {step}: {NO_TOKEN if self.draw.needs_a_score else cause}"
        )

    @property
    def writes_scores(self) -> bool:
        """Whether somebody reads each step's processed scores."""
        return self.record.scores is not None or (self.top is not None and self.top.processed)

    def draw_for(self, placement: Placement) -> Draw:
        """For some rows. Each keeps the noise that it has in stock's draws of all rows."""
        draw, steps, device = self.draw, placement.first_steps, self.prompts.device
        if isinstance(draw.greedy, torch.Tensor):
            draw = replace(draw, greedy=draw.greedy[torch.from_numpy(placement.rows)])
        if draw.seeds is None:
            return replace(draw, placement=placement)
        steps = upload(steps, device) if isinstance(steps, np.ndarray) else steps
        return replace(draw, seeds=draw.seeds[upload(placement.rows, device)], steps=steps)

    def noise_can_wait(self, vocab: int) -> bool:
        """Whether rows may stand at different steps. Otherwise each of their steps would draw for the whole call."""
        draw, device = self.draw, self.prompts.device
        if device.type != "cuda" or draw.greedy is True or draw.seeds is not None:
            return True
        from ..ops.noise.launcher import can_recompute  # which imports Triton

        return can_recompute(len(self.prompts) * vocab, device)

    def note(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def note_ended_rows(self) -> None:
        self.note(f"Rows that had ended were decoded on, because {because(self.visibility.ended_rows)}.")


class Result(NamedTuple):
    sequences: torch.Tensor
    logprobs: torch.Tensor | None
    beams: dict[str, torch.Tensor | None]  # the fields that only a search's output has
    top: Top | None = None
