"""A stage: the settings of one pass over the scores, and the rule for folding consecutive stages into one."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from .trie import TokenTrie

Value = float | torch.Tensor  # for all rows, or one per row
Allowed = Callable[[torch.Tensor, int], torch.Tensor]  # from the ids, each row's bit plane of so many words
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


class Source(NamedTuple):
    """Something of each prompt's encoder input. Negative ids are none."""

    table: torch.Tensor  # (prompts, ids), or (prompts, n-grams, n)
    shared: bool = True  # whether the rows are shared out among the prompts, or only the first ones have any

    def for_rows(self, rows: int) -> torch.Tensor:
        table = self.table.repeat_interleave(max(rows // len(self.table), 1) if self.shared else 1, 0)[:rows]
        return torch.cat([table, table.new_full((rows - len(table), *table.shape[1:]), -1)])


class Constraint(NamedTuple):
    trie: "TokenTrie"
    together: int | None  # rows that get the trie's tokens back, at score 0, if none of them has any other left


class Decay(NamedTuple):
    """`abs(score) * (factor ** n - 1)` is added to these ids, where a row is `n` longer than `decay_from`."""

    factor: float
    ids: tuple[int, ...]
    spares_infinity: bool


class Timestamps(NamedTuple):
    """Whisper's rules, for the ids from `times_from` on."""

    first_time: int  # the id of time 0. The one before it is never allowed.
    first_special: int  # the ids under it are words
    latest_opening: int  # the highest id that may come first
    weighs: bool  # whether times shut text out where together they are likelier than any of it


def _at(rank: int) -> Any:
    """A step that is off unless given. Steps run in order of rank, and those of one rank commute."""
    return field(default=None, metadata={"rank": rank})


@dataclass(frozen=True, eq=False)
class Stage:
    logit_bias: Bias | None = _at(0)
    sequence_bias: tuple[Phrase, ...] | None = _at(0)
    encoder_repetition_penalty: float | None = _at(1)
    repetition_penalty: Value | None = _at(2)
    presence_penalty: Value | None = _at(3)
    frequency_penalty: Value | None = _at(3)
    dry_multiplier: Value | None = _at(4)
    no_repeat_ngram_size: int | None = _at(5)
    encoder_ngrams: Source | None = _at(5)
    bad_words: tuple[Phrase, ...] | None = _at(5)
    min_length: Value | None = _at(5)
    trie: Constraint | None = _at(6)
    forced_bos: AtLength | None = _at(7)
    forced_eos: AtLength | None = _at(8)
    remove_invalid: bool | None = _at(9)
    length_decay: Decay | None = _at(10)
    suppress: tuple[int, ...] | None = _at(11)
    begin_suppress: AtLength | None = _at(11)
    timestamps: Timestamps | None = _at(12)
    grammar: Allowed | None = _at(13)
    top_n_sigma: Value | None = _at(14)
    temperature: Value | None = _at(15)
    top_k: Value | None = _at(16)
    top_p: Value | None = _at(17)
    min_p: Value | None = _at(18)
    typical_p: Value | None = _at(19)
    epsilon_cutoff: Value | None = _at(20)
    eta_cutoff: Value | None = _at(21)
    xtc_probability: Value | None = _at(22)
    renormalise: bool | None = _at(23)

    encoder_ids: Source | None = None
    prompt_ignore_length: Value = 0.0
    count_from: Value = 0.0
    uncounted: torch.Tensor | None = None  # (rows, prompt length): padding, which presence and frequency skip
    dry_base: Value = 1.75
    dry_allowed_length: Value = 2.0
    dry_sequence_breakers: tuple[int, ...] = ()
    dry_padding: torch.Tensor | None = None  # like `uncounted`
    penalty_exempt_ids: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    trie_from: Value = 0.0
    decay_from: Value = 0.0
    times_from: Value = 0.0
    xtc_threshold: Value = 0.1
    coin_seeds: torch.Tensor | None = None  # (rows, 2): a seed and a stream. None for the generator's, and the row.
    coins_from: Value = 0.0  # the length at step 0
    min_tokens_to_keep: int = 1
    filter_value: float = -math.inf

    @cached_property
    def steps(self) -> list[str]:
        """The names of the steps that are on, in order."""
        return [name for name in RANKS if getattr(self, name) is not None]

    @property
    def counts(self) -> bool:
        return self.presence_penalty is not None or self.frequency_penalty is not None

    def has(self, steps: Iterable[str]) -> bool:
        return not set(self.steps).isdisjoint(steps)

    @cached_property
    def filters(self) -> bool:
        return self.has(FILTERS)

    @cached_property
    def reads_ids(self) -> bool:
        """Whether its results depend on more of a row than its length."""
        phrases = (self.sequence_bias or ()) + (self.bad_words or ())
        return self.has(_READ_IDS) or any(len(each.ids) > 1 for each in phrases)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that are in use."""
        return {name: value for step in self.steps for name, value in self._settings_of(step).items()}

    @property
    def columns(self) -> set[str]:
        """The settings in use that name a column of the ids."""
        return self.settings.keys() & _COLUMNS

    def passes(self) -> list["Stage"]:
        """Itself, unless a filter has to count the finite scores that an earlier one filled in."""
        return [self] if self.filter_value == -math.inf else self._fused_anew or [self]

    @cached_property
    def _fused_anew(self) -> list["Stage"]:
        """Always the same objects, because XTC's coins follow a stage from one step to the next."""
        return fuse([self])

    def split(self) -> list["Stage"]:
        """One stage per step."""
        return [self.only([step]) for step in self.steps]

    def only(self, steps: Iterable[str]) -> "Stage":
        return NOTHING._with({name: value for step in steps for name, value in self._settings_of(step).items()})

    def _with(self, settings: dict[str, Any]) -> "Stage":
        """As `replace`, which is slow for so many frozen fields. Fusing a call's processors makes many stages."""
        stage = object.__new__(Stage)
        vars(stage).update(zip(_FIELDS, _values_of(self), strict=True), **settings)
        return stage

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
        if step in ("suppress", "begin_suppress") and self.has(("remove_invalid", "length_decay")):
            return None  # the kernels suppress tokens where they force them, which is before those
        if step == "grammar" and self.has(("trie", "remove_invalid", "length_decay", "timestamps")):
            return None  # the kernels apply its mask in the trie's place, which is before the others
        shared = {name for mine in self.steps for name in _DETAILS.get(mine, ())}.intersection(_DETAILS.get(step, ()))
        if not all(_is_same(getattr(self, name), getattr(later, name)) for name in shared):
            return None
        return self._with(later._settings_of(step))


_FIELDS = [entry.name for entry in fields(Stage)]
_values_of = operator.attrgetter(*_FIELDS)
RANKS: dict[str, int] = {entry.name: entry.metadata["rank"] for entry in fields(Stage) if entry.metadata}
_DETAILS = {
    "encoder_repetition_penalty": ("encoder_ids", "penalty_exempt_ids"),
    "repetition_penalty": ("prompt_ignore_length", "penalty_exempt_ids"),
    "presence_penalty": ("count_from", "uncounted", "penalty_exempt_ids"),
    "frequency_penalty": ("count_from", "uncounted", "penalty_exempt_ids"),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_padding", "penalty_exempt_ids"),
    "min_length": ("eos_token_id",),
    "trie": ("trie_from",),
    "length_decay": ("decay_from",),
    "timestamps": ("times_from",),
    "top_k": ("filter_value",),
    **dict.fromkeys(
        ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), ("min_tokens_to_keep", "filter_value")
    ),
    "xtc_probability": ("xtc_threshold", "coin_seeds", "coins_from", "filter_value"),
}
PENALTIES = tuple(step for step, details in _DETAILS.items() if "penalty_exempt_ids" in details)
FILTERS = tuple(step for step, details in _DETAILS.items() if "filter_value" in details)
BAND_FILTERS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "xtc_probability")  # which weigh what the others have left
# The steps that only sampling uses, each with the value that switches it off.
SAMPLING = {"top_n_sigma": 0.0, "temperature": 1.0} | dict.fromkeys(FILTERS, 0.0) | {"top_p": 1.0, "typical_p": 1.0}
_COLUMNS = {"min_length", "prompt_ignore_length", "count_from", "trie_from", "decay_from", "times_from", "coins_from"}
_READ_IDS = (*PENALTIES, "no_repeat_ngram_size", "encoder_ngrams", "trie", "timestamps")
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


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor) and a == b)


def unless(neutral: float, value: Value) -> Value | None:
    """None for a setting that changes nothing."""
    return None if not isinstance(value, torch.Tensor) and value == neutral else value


def larger(a: Value, b: Value) -> Value:
    if isinstance(a, torch.Tensor):
        return torch.maximum(a, b.to(a)) if isinstance(b, torch.Tensor) else a.clamp(min=b)
    return larger(b, a) if isinstance(b, torch.Tensor) else max(a, b)
