"""`apply_penalties`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from . import backend, checks
from .bindings import key_of, may_keep_counts, run_bound
from .checks import LogitBias, PerRow, TokenIds
from .counts import Indices, TokenCounts, checked_slots
from .devices import per_row, to_device
from .scoring import check_fits
from .settings import penalty_stage
from .stage import Bias, Stage, unless


def no_ids(rows: int, device: torch.device) -> torch.Tensor:
    return torch.empty(rows, 0, dtype=torch.int64, device=device)


def row_flags(name: str, flags: Sequence[bool] | torch.Tensor, rows: int, device: torch.device) -> torch.Tensor:
    flags = torch.as_tensor(flags)
    if flags.ndim != 1 or (flags.dtype != torch.bool and len(flags)):
        raise TypeError(f"`{name}` must be one True or False per row, but is {flags.dtype}, {tuple(flags.shape)}.")
    checks.check_length(name, flags, rows)
    return to_device(flags, device, torch.bool).contiguous()


def _table_size(stage: Stage, history: torch.Tensor | TokenCounts | None) -> int | None:
    """The number of slots, as far as any argument tells it."""
    if history is not None:
        return len(history)
    values = [getattr(stage, name) for name in stage.steps]
    sizes = [value.rows if isinstance(value, Bias) else len(value) for value in values if not isinstance(value, float)]
    return next((size for size in sizes if size is not None), None)


def _with_counts(stage: Stage, counts: TokenCounts, logits: torch.Tensor, vocab: int) -> Stage:
    if counts.vocab_size != vocab or counts.device != logits.device:
        raise ValueError(
            f"`history` counts {counts.vocab_size} ids on {counts.device}, but the logits have {vocab} on "
            f"{logits.device}. For a padded vocabulary, pass `vocab_size`."
        )
    for name in ("prompt_ignore_length", "count_from"):
        if unless(0, getattr(stage, name)) is not None:
            raise ValueError(f"`{name}` needs ids. With TokenCounts, leave tokens out or add them with `prompt=True`.")
    if stage.min_length is None:
        return stage
    return replace(stage, min_length=per_row(stage.min_length, len(counts), counts.device) - counts.lengths)


def _checked_out(out: torch.Tensor | None, logits: torch.Tensor) -> torch.Tensor:
    if out is None:
        return torch.empty_like(logits, memory_format=torch.contiguous_format)
    checks.check_logits("out", out, (logits.ndim,))
    if out.shape != logits.shape or out.device != logits.device:
        raise ValueError(f"`out` must be {tuple(logits.shape)} on {logits.device}, like the logits.")
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("`out` is an expanded tensor, so its elements cannot each be written.")
    return out


def _bind(
    stage: Stage,
    logits: torch.Tensor,
    history: torch.Tensor | TokenCounts | None,
    slots: Indices | None,
    skip: Sequence[bool] | torch.Tensor | None,
    vocab_size: int | None,
    dtype: torch.dtype,
) -> Callable[..., torch.Tensor]:
    """A function of such logits, their ids or None, and the output."""
    rows, width, device = len(logits), logits.shape[-1], logits.device
    sizes = checks.Range(f"a whole number from 1 to {width}", lambda x: checks.POSITIVE_COUNT.holds(x) and x <= width)
    vocab = width if vocab_size is None else int(checks.number("vocab_size", vocab_size, sizes))
    checks.check_ids("eos_token_id", stage.eos_token_id, vocab)
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_length"):
        if history is None and getattr(stage, name) is not None:
            raise ValueError(f"`{name}` needs a `history`.")

    size = rows if slots is None else _table_size(stage, history)
    if history is not None and len(history) != size:
        raise ValueError(f"`history` has {len(history)} rows, but the logits have {rows}. To map them, pass `slots`.")
    check_fits(stage, size or 0, "row" if slots is None else "slot")
    of_row = None if slots is None else checked_slots("slots", slots, rows, size, device)
    if of_row is None and (skip is not None or logits.ndim == 3):
        of_row = torch.arange(rows, device=device)
    if of_row is not None:
        of_row = of_row.clamp(max=0) if size is None else of_row
        if skip is not None:
            of_row = of_row.masked_fill(row_flags("skip", skip, rows, device), -1)
        if logits.ndim == 3:
            of_row = of_row[:, None].expand(logits.shape[:2]).flatten().contiguous()

    size = 1 if size is None else size
    chosen, tallies, empty = backend.choose(device), None, no_ids(size, device)
    if isinstance(history, TokenCounts):
        stage, chosen, tallies = _with_counts(stage, history, logits, vocab), history._backend, history._history
    scoring = chosen.ops.Scoring(
        stage, logits.numel() // width, vocab, device, history=tallies, slots=of_row, slot_count=size, finite_in=dtype
    )

    def run(logits: torch.Tensor, ids: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
        scoring.forget()
        ids = empty if ids is None else ids
        if out.ndim == 2:
            return scoring.write(logits, ids, out)
        flat = logits.flatten(0, 1)
        if out.is_contiguous():
            scoring.write(flat, ids, out.flatten(0, 1))
            return out
        return out.copy_(scoring.write(flat, ids, out.new_empty(flat.shape)).view(out.shape))

    return run


def apply_penalties(
    logits: torch.Tensor,
    history: torch.Tensor | TokenCounts | None = None,
    *,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    logit_bias: LogitBias | None = None,
    temperature: PerRow = 1.0,
    prompt_ignore_length: PerRow = 0,
    count_from: PerRow = 0,
    min_length: PerRow = 0,
    eos_token_id: TokenIds | None = None,
    slots: Indices | None = None,
    skip: Sequence[bool] | torch.Tensor | None = None,
    vocab_size: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Applies bias, repetition, presence and frequency penalties, minimum length and temperature, in that order.

    Args:
        logits: (rows, vocabulary), or (rows, positions, vocabulary), where every position sees the row's history.
        history: each row's ids so far, or a `TokenCounts`. Ids outside the vocabulary are skipped.
        prompt_ignore_length, count_from: the first position of the ids that the repetition penalty sees, and that the
            presence and frequency penalties see.
        min_length: `eos_token_id` is masked while the history is shorter than this.
        slots: row `r` uses entry `slots[r]` of the history and of every per-row setting.
        skip: rows to pass through unchanged.
        vocab_size: columns from here on are padding, and become -inf.
        out: where to write, which may be `logits` itself.

    Returns:
        Scores of the logits' shape and type. A finite half-precision logit stays finite unless it is masked.
    """
    checks.check_logits("logits", logits, (2, 3))
    out, ids, is_counted = _checked_out(out, logits), None, isinstance(history, TokenCounts)
    if history is not None and not is_counted:
        history = ids = to_device(checks.history("history", history), logits.device, torch.int64)
    settings: Any = (logit_bias, repetition_penalty, prompt_ignore_length, presence_penalty, frequency_penalty)
    settings += (count_from, min_length, eos_token_id, temperature)
    # A minimum length is bound less the lengths that the counts have now.
    may_keep = type(min_length) is int and not min_length if is_counted else may_keep_counts(logits)
    key = key_of(*settings, slots, skip, vocab_size, None if ids is None else ids.shape[0]) if may_keep else None

    def bind() -> Callable[..., torch.Tensor]:
        return _bind(penalty_stage(*settings, trust_device=True), logits, history, slots, skip, vocab_size, out.dtype)

    return run_bound(history if is_counted else apply_penalties, key and (key, out.dtype), bind, logits, ids, out)
