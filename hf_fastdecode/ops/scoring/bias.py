"""Lays a stage's logit bias, sequence bias and bad words out as one dense table. Serves both backends."""

from collections import defaultdict
from typing import NamedTuple

import torch

from ..checks import check_bias_fits, check_ids
from ..devices import id_tensor, to_device
from ..stage import ABSENT, Bias, Stage


class _Group(NamedTuple):
    """Phrases of one length. A row matches at most one finite amount for each token, so their sum has no order."""

    phrases: int
    size: int
    min_length: int
    place: int  # of its first id


def _floats(values: object, device: torch.device) -> torch.Tensor:
    return to_device(torch.tensor(values, dtype=torch.float32, device="cpu"), device, torch.float32)


class Phrases:
    """A stage's sequence bias and bad words on the device. They are the same for any rows."""

    def __init__(self, stage: Stage, vocab: int, device: torch.device) -> None:
        for name, given in (("sequence_bias", stage.sequence_bias), ("bad_words_ids", stage.bad_words)):
            check_ids(name, [token for phrase in given or () for token in phrase.ids], vocab)
        constant: dict[int, float] = defaultdict(float)
        by_length = defaultdict(list)
        for phrase in (stage.sequence_bias or ()) + (stage.bad_words or ()):
            if len(phrase.ids) == 1:
                constant[phrase.ids[0]] += phrase.value
            else:
                by_length[len(phrase.ids), phrase.min_length].append(phrase)
        self.groups: list[_Group] = []
        ids: list[int] = []
        amounts: list[float] = []
        for (size, min_length), group in by_length.items():
            self.groups.append(_Group(len(group), size, max(min_length, size - 1), len(ids)))
            ids += [token for phrase in group for token in phrase.ids]
            amounts += [phrase.value for phrase in group]
        last_ids = {phrase.ids[-1] for group in by_length.values() for phrase in group}
        self.device, self.touched = device, last_ids.union(constant)
        self.singles, self.shifts = id_tensor(list(constant), device), _floats(list(constant.values()), device)
        self.ids, self.amounts = id_tensor(ids, device), _floats(amounts, device)
        self.table, self.last_ids = id_tensor(self.groups, device).flatten(), id_tensor(list(last_ids), device)
        self.longest = max((each.min_length for each in self.groups), default=0)  # of the endings that are looked at


class BiasTable:
    """`values[slot // share]` is a slot's bias."""

    def __init__(self, bias: Bias | None, phrases: Phrases, slots: int, vocab: int) -> None:
        bias, device, self.phrases = bias or Bias(sparse=({},)), phrases.device, phrases
        check_bias_fits(bias, vocab)
        if bias.dense is None:
            self.values = torch.zeros(len(bias.sparse), vocab, dtype=torch.float32, device=device)
            entries = [(row, *entry) for row, entries in enumerate(bias.sparse) for entry in entries.items()]
            rows, ids, values = zip(*entries, strict=True) if entries else ((), (), ())
            self.values[id_tensor(rows, device), id_tensor(ids, device)] = _floats(values, device)
        else:
            self.values = to_device(bias.dense, device, torch.float32).contiguous()
        if len(phrases.singles):
            self.values = self.values.index_add(1, phrases.singles, phrases.shifts.expand(len(self.values), -1))
        self.sparse_ids = None
        if bias.dense is None:
            self.sparse_ids = id_tensor(sorted(phrases.touched.union(*bias.sparse)), device)
        self.share = max(slots // len(self.values), 1) if bias.rows else 2**31 - 1
        if phrases.groups:
            self.values, self.share = self.values.repeat_interleave(slots // len(self.values), 0), 1
            self.bases = self.values[:, phrases.last_ids]

    def follow(self, ids: torch.Tensor) -> None:
        """Brings the entries that depend on how each row ends up to date. A kernel does the same."""
        phrases = self.phrases
        self.values[:, phrases.last_ids] = self.bases
        all_amounts = phrases.amounts.split([group.phrases for group in phrases.groups])
        for (count, size, min_length, place), amounts in zip(phrases.groups, all_amounts, strict=True):
            if ids.shape[1] >= min_length:
                group = phrases.ids[place : place + count * size].view(count, size)
                matches = (ids[:, None, 1 - size :] == group[:, :-1]).all(-1) & (ids[:, -min_length, None] != ABSENT)
                self.values.index_add_(1, group[:, -1], torch.where(matches, amounts, 0.0))

    def touched(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Some ids, and for each row which of them may be biased; no other id is. None for a dense bias."""
        if self.sparse_ids is None:
            return None
        biased = self.values[:, self.sparse_ids] != 0
        if self.phrases.groups:
            biased |= torch.isin(self.sparse_ids, self.phrases.last_ids)
        return self.sparse_ids, biased
