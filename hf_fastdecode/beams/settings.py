"""The validated settings of a beam search."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..ops import checks
from ..ops.stage import Value, unless

EarlyStopping = bool | str | Sequence[bool | str] | np.ndarray | torch.Tensor

_NOT_NEGATIVE = checks.Range("a finite number, 0 or above", lambda x: (x >= 0) & checks.FINITE.holds(x))


def _stopping_mode(name: str, value: Any) -> bool | str:
    if isinstance(value, str | int | np.bool_ | np.integer) and value in (True, False, "never"):
        return str(value) if isinstance(value, str) else bool(value)
    raise ValueError(f'`{name}` must be True, False or "never", but is {reprlib.repr(value)}.')


def stopping_modes(value: Any) -> bool | str | list[bool | str]:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    if not checks.is_per_row(value):
        return _stopping_mode("early_stopping", value)
    return [_stopping_mode(f"early_stopping[{item}]", mode) for item, mode in enumerate(value)]


@dataclass(frozen=True, eq=False)
class SearchSettings:
    beams: int
    groups: int
    length_penalty: Value
    early_stopping: bool | str | list[bool | str]
    diversity_rate: Value | None
    diversity_penalty: Value | None
    patience: Value | None = None

    @classmethod
    def of(cls, scorer: Any) -> "SearchSettings":
        settings = cls(
            beams=int(checks.number("num_beams", scorer.num_beams, checks.POSITIVE_COUNT)),
            groups=int(checks.number("num_beam_groups", scorer.num_beam_groups, checks.POSITIVE_COUNT)),
            length_penalty=checks.setting("length_penalty", scorer.length_penalty, checks.FINITE),
            early_stopping=stopping_modes(scorer.early_stopping),
            diversity_rate=unless(0, checks.setting("diversity_rate", scorer.diversity_rate, checks.FINITE)),
            diversity_penalty=unless(0, checks.setting("diversity_penalty", scorer.diversity_penalty, _NOT_NEGATIVE)),
            patience=None
            if scorer.patience is None
            else checks.setting("patience", scorer.patience, checks.AT_LEAST_ONE),
        )
        if settings.beams % settings.groups:
            raise ValueError(f"`num_beam_groups` must divide `num_beams`, {settings.beams}, but is {settings.groups}.")
        if settings.diversity_penalty is not None and settings.groups == 1:
            raise ValueError("`diversity_penalty` acts between groups, so it needs `num_beam_groups` of 2 or more.")
        return settings

    def check_fits(self, items: int) -> None:
        for name in ("length_penalty", "early_stopping", "diversity_rate", "diversity_penalty", "patience"):
            checks.check_length(name, getattr(self, name), items, "prompt")

    def of_prompts(self, prompts: np.ndarray) -> "SearchSettings":
        listed = {name: value for name, value in vars(self).items() if checks.is_per_row(value)}
        picked: dict[str, Any] = {
            name: [value[each] for each in prompts] if isinstance(value, list) else value[torch.from_numpy(prompts)]
            for name, value in listed.items()
        }
        return replace(self, **picked)

    def stopping_is(self, mode: bool | str, items: int) -> torch.Tensor:
        modes = self.early_stopping if isinstance(self.early_stopping, list) else [self.early_stopping] * items
        return torch.tensor([each == mode for each in modes], dtype=torch.bool, device="cpu")
