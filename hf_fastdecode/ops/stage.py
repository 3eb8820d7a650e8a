"""A stage: the settings of one pass over the scores, and the rule for folding consecutive stages into one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

Value = float | torch.Tensor  # for all rows, or one per row
ABSENT = -(2**62)  # fills up the ids of a row that is shorter than the others, on the left


@dataclass(frozen=True, eq=False)
class Bias:
    dense: torch.Tensor | None = None  # (rows or 1, vocabulary)
    sparse: tuple[dict[int, float], ...] = ()
    rows: int | None = None  # that it is meant for, shared out evenly among its own; None for any


class Phrase(NamedTuple):
    """Adds `value` to the last of `ids` when the row ends with the others and is at least `min_length` long."""

    ids: tuple[int, ...]
    value: float
    min_length: int


class AtLength(NamedTuple):
    length: int | np.ndarray  # for all rows, or one per row
    ids: tuple[int, ...]


def _at(rank: int) -> Any:
    """A step that is off unless given. Steps run in order of rank, and those of one rank commute."""
    return field(default=None, metadata={"rank": rank})


@dataclass(frozen=True, eq=False)
class Stage:
    logit_bias: Bias | None = _at(0)
    sequence_bias: tuple[Phrase, ...] | None = _at(0)
    repetition_penalty: Value | None = _at(1)
    presence_penalty: Value | None = _at(2)
    frequency_penalty: Value | None = _at(2)
    no_repeat_ngram_size: int | None = _at(3)
    bad_words: tuple[Phrase, ...] | None = _at(3)
    min_length: Value | None = _at(3)
    forced_bos: AtLength | None = _at(4)
    forced_eos: AtLength | None = _at(5)
    suppress: tuple[int, ...] | None = _at(6)
    begin_suppress: AtLength | None = _at(6)
    temperature: Value | None = _at(7)
    top_k: Value | None = _at(8)
    top_p: Value | None = _at(9)
    min_p: Value | None = _at(10)

    prompt_ignore_length: Value = 0.0
    count_from: Value = 0.0
    uncounted: torch.Tensor | None = None  # (rows, prompt length): padding, which presence and frequency skip
    eos_token_id: tuple[int, ...] = ()
    min_tokens_to_keep: int = 1
    filter_value: float = -math.inf

    @cached_property
    def steps(self) -> list[str]:
        """The names of the steps that are on, in order."""
        return [name for name in RANKS if getattr(self, name) is not None]

    @property
    def counts(self) -> bool:
        return self.presence_penalty is not None or self.frequency_penalty is not None

    @property
    def filters(self) -> bool:
        return self.top_k is not None or self.top_p is not None or self.min_p is not None

    def passes(self) -> list["Stage"]:
        """Itself, unless a filter has to count the finite scores that an earlier one filled in."""
        return [self] if self.filter_value == -math.inf else fuse([self]) or [self]

    def split(self) -> list["Stage"]:
        """One stage per step."""
        return [self.only([step]) for step in self.steps]

    def only(self, steps: Iterable[str]) -> "Stage":
        return Stage(**{name: value for step in steps for name, value in self._settings_of(step).items()})

    def _settings_of(self, step: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (step, *_DETAILS.get(step, ()))}

    def then(self, later: "Stage") -> "Stage | None":
        """The stage that does this one and then `later`, a single step, or None if one pass cannot."""
        (step,) = later.steps
        if any(RANKS[mine] > RANKS[step] for mine in self.steps):
            return None
        if getattr(self, step) is not None:
            if step != "min_length" or self.eos_token_id != later.eos_token_id:
                return None
            return replace(self, min_length=larger(getattr(self, step), getattr(later, step)))
        if later.filters and self.filters and not self.filter_value == later.filter_value == -math.inf:
            return None  # the later filter would have to count the filled-in scores
        if step == "min_p" and self.top_p is not None and self.min_tokens_to_keep != later.min_tokens_to_keep:
            return None
        same_span = self.count_from is later.count_from and self.uncounted is later.uncounted
        if later.counts and self.counts and not same_span:
            return None
        return replace(self, **later._settings_of(step))


RANKS: dict[str, int] = {entry.name: entry.metadata["rank"] for entry in fields(Stage) if entry.metadata}
_DETAILS = {
    "repetition_penalty": ("prompt_ignore_length",),
    "presence_penalty": ("count_from", "uncounted"),
    "frequency_penalty": ("count_from", "uncounted"),
    "min_length": ("eos_token_id",),
    "top_k": ("filter_value",),
    "top_p": ("min_tokens_to_keep", "filter_value"),
    "min_p": ("min_tokens_to_keep", "filter_value"),
}
NOTHING = Stage()


def fuse(stages: Iterable[Stage]) -> list[Stage]:
    """The fewest stages that do the same as these, in the same order."""
    fused: list[Stage] = []
    for stage in stages:
        for part in stage.split():
            merged = fused[-1].then(part) if fused else None
            if merged is None:
                fused.append(part)
            else:
                fused[-1] = merged
    return fused


def unless(neutral: float, value: Value) -> Value | None:
    """None for a setting that changes nothing."""
    return None if not isinstance(value, torch.Tensor) and value == neutral else value


def larger(a: Value, b: Value) -> Value:
    if isinstance(a, torch.Tensor):
        return torch.maximum(a, b.to(a)) if isinstance(b, torch.Tensor) else a.clamp(min=b)
    return larger(b, a) if isinstance(b, torch.Tensor) else max(a, b)
