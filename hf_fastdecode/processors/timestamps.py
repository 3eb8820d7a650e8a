"""Whisper's rules for timestamps, for all rows at once. Stock's processor waits for the device in each row."""

import math
from typing import Any

import torch

from .. import compat


class TimestampRules:
    """Gives the scores that this `WhisperTimeStampLogitsProcessor` would."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._label = stock, type(stock).__name__

    def _banned(self, ids: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        stock, first_time = self._stock, self._stock.timestamp_begin
        if ids.shape[1] == stock.begin_index:
            latest = math.inf if stock.max_initial_timestamp_index is None else stock.max_initial_timestamp_index
            return (tokens < first_time) | (tokens > first_time + latest)
        # Times come in pairs, and the first one counts as the second of a pair.
        text = torch.nn.functional.pad(ids[:, stock.begin_index :], (1, 0), value=first_time - 1)
        is_time = text >= first_time
        follows_time = is_time[:, -2:-1] if text.shape[1] > 2 else torch.ones_like(is_time[:, :1])
        half_a_pair, whole_pair = is_time[:, -1:] & ~follows_time, is_time[:, -1:] & follows_time
        newest = text.gather(1, is_time.cumsum(1).argmax(1, keepdim=True))
        earliest = (newest + ~half_a_pair).masked_fill(whole_pair, len(tokens))
        too_early = (tokens >= first_time) & (tokens < earliest)
        return too_early | (half_a_pair & (tokens < stock.eos_token_id)) | (tokens == stock.no_timestamps_token_id)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens, first_time = torch.arange(scores.shape[1], device=scores.device), self._stock.timestamp_begin
        scores = scores.masked_fill(self._banned(input_ids, tokens), -math.inf)
        if compat.weighs_times_against_text(self._stock):
            text, times = scores.float().log_softmax(1).tensor_split([first_time], 1)
            scores[:, :first_time].masked_fill_((times.logsumexp(1) > text.amax(1))[:, None], -math.inf)
        return scores
