"""Lays a stage's logit bias, sequence bias and bad words out as one dense table. Serves both backends."""

from collections import defaultdict

import torch

from .checks import check_bias_fits, check_ids
from .devices import id_tensor, to_device
from .stage import Bias, Phrase, Stage

_ANY, _NONE = -1, -2  # padding of a short phrase, and of a short row


class BiasTable:
    """`values[slot // share]` is a slot's bias."""

    def __init__(self, stage: Stage, slots: int, vocab: int, device: torch.device) -> None:
        bias = stage.logit_bias or Bias(sparse=({},))
        check_bias_fits(bias, vocab)
        for name, given in (("sequence_bias", stage.sequence_bias), ("bad_words_ids", stage.bad_words)):
            check_ids(name, [token for phrase in given or () for token in phrase.ids], vocab)
        phrases = (stage.sequence_bias or ()) + (stage.bad_words or ())
        singles = [phrase for phrase in phrases if len(phrase.ids) == 1]
        self._phrases = [phrase for phrase in phrases if len(phrase.ids) > 1]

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
        if self._phrases:
            self._prepare_phrases(slots, device)

    def _floats(self, values: object) -> torch.Tensor:
        return to_device(torch.tensor(values, dtype=torch.float32, device="cpu"), self.values.device, torch.float32)

    def _prepare_phrases(self, slots: int, device: torch.device) -> None:
        self.values = self.values.repeat_interleave(slots // len(self.values), 0)
        self.share = 1
        phrases = [*self._phrases, Phrase((0, 0), 0.0, 0)]  # the last one pads the lists below
        width = max(len(phrase.ids) for phrase in phrases) - 1
        self._prefixes = id_tensor([(_ANY,) * (width + 1 - len(ids)) + ids[:-1] for ids, _, _ in phrases], device)
        self._amounts = self._floats([phrase.value for phrase in phrases])
        self._min_lengths = id_tensor([phrase.min_length for phrase in phrases], device)
        by_token = defaultdict(list)
        for index, phrase in enumerate(self._phrases):
            by_token[phrase.ids[-1]].append(index)
        most = max(map(len, by_token.values()))
        self._tokens = id_tensor(list(by_token), device)
        self._sources = id_tensor([found + [-1] * (most - len(found)) for found in by_token.values()], device)
        self._base = self.values[:, self._tokens]

    def follow(self, ids: torch.Tensor) -> None:
        """Brings the entries that depend on how each row ends up to date."""
        if not self._phrases:
            return
        width = self._prefixes.shape[1]
        tail = torch.nn.functional.pad(ids[:, -width:], (max(width - ids.shape[1], 0), 0), value=_NONE)
        matches = ((tail[:, None] == self._prefixes) | (self._prefixes == _ANY)).all(-1)
        amounts = torch.where(matches & (self._min_lengths <= ids.shape[1]), self._amounts, 0.0)
        self.values[:, self._tokens] = self._base + amounts[:, self._sources].sum(-1)

    def touched(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Some ids, and for each row which of them may be biased; no other id is. None for a dense bias."""
        if self.sparse_ids is None:
            return None
        biased = self.values[:, self.sparse_ids] != 0
        if self._phrases:
            biased |= torch.isin(self.sparse_ids, self._tokens)
        return self.sparse_ids, biased
