"""Lays a stage's logit bias, sequence bias and bad words out as one dense table. Serves both backends."""

from collections import defaultdict
from typing import NamedTuple

import torch

from .checks import check_bias_fits, check_ids
from .devices import id_tensor, to_device
from .stage import Bias, Phrase, Stage


class _Group(NamedTuple):
    """Phrases of one length. A row matches at most one finite amount for each token, so their sum has no order."""

    prefixes: torch.Tensor  # (phrases, length - 1)
    columns: torch.Tensor  # of their last tokens, among the last tokens of all groups
    amounts: torch.Tensor
    min_length: int


class BiasTable:
    """`values[slot // share]` is a slot's bias."""

    def __init__(self, stage: Stage, slots: int, vocab: int, device: torch.device) -> None:
        bias = stage.logit_bias or Bias(sparse=({},))
        check_bias_fits(bias, vocab)
        for name, given in (("sequence_bias", stage.sequence_bias), ("bad_words_ids", stage.bad_words)):
            check_ids(name, [token for phrase in given or () for token in phrase.ids], vocab)
        phrases = (stage.sequence_bias or ()) + (stage.bad_words or ())
        singles = [phrase for phrase in phrases if len(phrase.ids) == 1]

        constant: dict[int, float] = defaultdict(float)
        for phrase in singles:
            constant[phrase.ids[0]] += phrase.value
        columns = sorted({phrase.ids[-1] for phrase in phrases}.union(*bias.sparse))
        if bias.dense is None:
            self.values = torch.zeros(len(bias.sparse), vocab, dtype=torch.float32, device=device)
            entries = [(row, *entry) for row, entries in enumerate(bias.sparse) for entry in entries.items()]
            rows, ids, values = zip(*entries, strict=True) if entries else ((), (), ())
            self.values[id_tensor(rows, device), id_tensor(ids, device)] = self._floats(values)
        else:
            self.values = to_device(bias.dense, device, torch.float32).contiguous()
        if constant:
            shift = self._floats(list(constant.values())).expand(len(self.values), -1)
            self.values = self.values.index_add(1, id_tensor(list(constant), device), shift)
        self.sparse_ids = None if bias.dense is not None else id_tensor(columns, device)
        self.share = max(slots // len(self.values), 1) if bias.rows else 2**31 - 1
        self._groups: list[_Group] = []
        if longer := [phrase for phrase in phrases if len(phrase.ids) > 1]:
            self._prepare_phrases(longer, slots, device)

    def _floats(self, values: object) -> torch.Tensor:
        return to_device(torch.tensor(values, dtype=torch.float32, device="cpu"), self.values.device, torch.float32)

    def _prepare_phrases(self, phrases: list[Phrase], slots: int, device: torch.device) -> None:
        self.values = self.values.repeat_interleave(slots // len(self.values), 0)
        self.share = 1
        column_of = {token: column for column, token in enumerate({phrase.ids[-1] for phrase in phrases})}
        self._tokens = id_tensor(list(column_of), device)
        self._base = self.values[:, self._tokens]
        by_length = defaultdict(list)
        for phrase in phrases:
            by_length[len(phrase.ids), phrase.min_length].append(phrase)
        self._groups = [
            _Group(
                prefixes=id_tensor([phrase.ids[:-1] for phrase in group], device),
                columns=id_tensor([column_of[phrase.ids[-1]] for phrase in group], device),
                amounts=self._floats([phrase.value for phrase in group]),
                min_length=max(min_length, length - 1),
            )
            for (length, min_length), group in by_length.items()
        ]

    def follow(self, ids: torch.Tensor) -> None:
        """Brings the entries that depend on how each row ends up to date."""
        if not self._groups:
            return
        totals = self._base.clone()
        for prefixes, columns, amounts, min_length in self._groups:
            if ids.shape[1] >= min_length:
                matches = (ids[:, None, -prefixes.shape[1] :] == prefixes).all(-1)
                totals.index_add_(1, columns, torch.where(matches, amounts, 0.0))
        self.values[:, self._tokens] = totals

    def touched(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Some ids, and for each row which of them may be biased; no other id is. None for a dense bias."""
        if self.sparse_ids is None:
            return None
        biased = self.values[:, self.sparse_ids] != 0
        if self._groups:
            biased |= torch.isin(self.sparse_ids, self._tokens)
        return self.sparse_ids, biased
