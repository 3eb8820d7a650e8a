"""What the two backends' `Scoring` classes have in common: a stage, checked against a batch and bound to it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..checks import check_ids, check_length
from ..devices import capturing, to_device, upload
from ..noise.coins import seed_for_call, seed_for_step
from ..stage import ABSENT, Bias, Source, Stage
from .bias import BiasTable, Phrases

_FORCED_BOS, _FORCED_EOS, _BEGINNING = 1, 2, 4  # the bits of a phase
FORCING = _FORCED_BOS | _FORCED_EOS


def check_fits(stage: Stage, rows: int, unit: str = "row") -> None:
    for name, value in vars(stage).items():
        if value is not None and isinstance(value, (torch.Tensor, Bias)):
            check_length(name, value, rows, unit)


def check_ids_fit(stage: Stage, vocab: int) -> None:
    for name, forced in (("forced_bos_token_id", stage.forced_bos), ("forced_eos_token_id", stage.forced_eos)):
        check_ids(name, forced.ids if forced else (), vocab)
    for name in ("penalty_exempt_ids", "dry_sequence_breakers"):
        check_ids(name, getattr(stage, name), vocab)
    if stage.trie is not None:
        stage.trie.trie._check_vocabulary(vocab)


def seed_streams(seed: int | torch.Tensor | None, rows: int, device: torch.device) -> torch.Tensor:
    """(rows, 2) on the host: the seeds shared out evenly, and each row's stream. None asks the device's generator."""
    if seed is None:
        seed = seed_for_call(device)
    seeds = torch.as_tensor(seed, device="cpu").view(-1)
    return torch.cartesian_prod(seeds, torch.arange(rows // len(seeds), device="cpu"))


def last_ids(ids: torch.Tensor, ends: torch.Tensor, count: int) -> torch.Tensor:
    """The `count` ids before each of (row, n) `ends`, as (row, n, count), with `ABSENT` before a row's first."""
    columns = ends[..., None] + torch.arange(-count, 0, device=ids.device)
    return ids.gather(1, columns.clamp(min=0).flatten(1)).view_as(columns).masked_fill_(columns < 0, ABSENT)


def unpack_plane(words: torch.Tensor, vocab: int) -> torch.Tensor:
    """(row, id) flags from int32 words, in which bit `id % 32` belongs to an id."""
    return (words[..., None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1).flatten(1)[:, :vocab] != 0


class BaseScoring:
    """Applies a stage to one batch, step after step.

    Calls take each row's `ids` so far. These must extend the ids of the call before, unless `reorder` came between.
    With a `history` (the backend's own type), that is read instead and the ids are only measured. With `slots`, row `r`
    uses entry `slots[r]` of the settings and the history, or is left as it is where that is negative. If
    `finite_in` is a half-precision type, finite scores are held within its range. `phrases` are those of an earlier
    binding of the stage, which take long to lay out.

    With `lengths`, row `r` holds only its first `lengths[r]` ids. The ids then keep their width, and the draws move
    the lengths on.
    """

    def __init__(
        self,
        stage: Stage,
        rows: int,
        vocab: int,
        device: torch.device,
        *,
        history: Any = None,
        slots: torch.Tensor | None = None,
        slot_count: int | None = None,
        from_probabilities: bool = False,
        finite_in: torch.dtype | None = None,
        phrases: Phrases | None = None,
        lengths: torch.Tensor | None = None,
    ) -> None:
        self.stage, self.rows, self.vocab, self.device = stage, rows, vocab, device
        self.history, self.slots, self.from_probabilities = history, slots, from_probabilities
        self.lengths = lengths
        self.slot_count = rows if slot_count is None else slot_count
        self.largest = torch.finfo(finite_in).max if finite_in in (torch.float16, torch.bfloat16) else None
        check_fits(stage, self.slot_count)
        check_ids_fit(stage, vocab)
        biased = stage.logit_bias or stage.sequence_bias or stage.bad_words
        self.bias = None
        if biased and rows:
            self.bias = BiasTable(stage.logit_bias, phrases or Phrases(stage, vocab, device), self.slot_count, vocab)
        timed = {_FORCED_BOS: stage.forced_bos, _FORCED_EOS: stage.forced_eos, _BEGINNING: stage.begin_suppress}
        self._timed = {bit: rule for bit, rule in timed.items() if rule is not None}
        self._times: dict[int, Any] = {bit: rule.length for bit, rule in self._timed.items()}
        if lengths is not None:
            self._times = {bit: upload(np.array(each), device) for bit, each in self._times.items()}

    def known(self, ids: tuple[int, ...]) -> list[int]:
        return [token for token in ids if 0 <= token < self.vocab]

    def held(self, ids: torch.Tensor) -> torch.Tensor:
        """With `ABSENT` past each row's length."""
        if self.lengths is None:
            return ids
        return ids.where(torch.arange(ids.shape[1], device=ids.device) < self.lengths[:, None], ABSENT)

    def for_rows(self, source: Source) -> torch.Tensor:
        return to_device(source.for_rows(self.rows), self.device, torch.int64)

    @cached_property
    def coin_seeds(self) -> torch.Tensor:
        """(rows, 2) on the device. Unless the stage has its own, `seed_coins` fills in the first column."""
        if (given := self.stage.coin_seeds) is not None:
            return to_device(given, self.device, torch.int64).contiguous()
        return torch.arange(self.rows, device=self.device)[:, None].repeat(1, 2)

    def seed_coins(self, ids: torch.Tensor) -> None:
        """Before each step with XTC. A replay cannot read the generator from the host, so a graph draws the seeds."""
        if self.stage.coin_seeds is not None:
            return
        if capturing(self.device):
            self.coin_seeds[:, 0].random_()
        else:
            self.coin_seeds[:, 0].fill_(seed_for_step(self.stage, ids.shape[1], self.device))

    @property
    def rescued_together(self) -> int | None:
        together = self.stage.trie and self.stage.trie.together
        return 1 if together and self.rows % together else together

    def phase_at(self, length: int | torch.Tensor) -> int | np.ndarray | torch.Tensor:
        """A bit for each rule that holds at this length. It is per row if this length or a rule's is."""
        return sum(bit * (time == length) for bit, time in self._times.items())

    def forced_in(self, phase: int) -> tuple[int, ...] | None:
        return next((self._timed[bit].ids for bit in (_FORCED_EOS, _FORCED_BOS) if phase & bit), None)

    def suppressed_in(self, phase: int) -> tuple[int, ...]:
        return (self.stage.suppress or ()) + (self._timed[_BEGINNING].ids if phase & _BEGINNING else ())

    def forget(self) -> None:
        """The next call's ids need not extend the last one's."""

    def reorder(self, parents: torch.Tensor, width: int) -> None:
        """Row `r` continues row `parents[r]`, which is in the same run of `width` rows."""

    def write(self, logits: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fills and returns `out`. Columns past the vocabulary get -inf."""
        raise NotImplementedError
