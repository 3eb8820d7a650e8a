"""`filter_logits` and `sample`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import backend, checks
from ..bindings import key_of, run_bound
from ..checks import PerRow
from ..devices import capturing, per_row, to_device
from ..penalties import no_ids, row_flags
from ..scoring import check_fits
from ..settings import filter_stage, spare_rows
from ..stage import NOTHING, Stage
from ..state import Draw, Progress

EndIds = int | Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor


class Sampled(NamedTuple):
    tokens: torch.Tensor  # (rows,) int64
    logprobs: torch.Tensor | None  # (rows,) float32


def bind_stage(stage: Stage, like: torch.Tensor, *, saturate: bool) -> Callable[..., torch.Tensor]:
    """A function of such 2-D logits, and of their ids or None. It keeps no history, and returns a new tensor."""
    (rows, vocab), device, finite_in = like.shape, like.device, like.dtype if saturate else None
    ops, empty = backend.choose(device).ops, no_ids(rows, device)
    passes = [ops.Scoring(each, rows, vocab, device, finite_in=finite_in) for each in stage.passes()]

    def run(logits: torch.Tensor, ids: torch.Tensor | None) -> torch.Tensor:
        for scoring in passes:
            scoring.forget()
            logits = scoring.write(
                logits, empty if ids is None else ids, torch.empty_like(logits, memory_format=torch.contiguous_format)
            )
        return logits

    return run


@torch.no_grad()
def filter_logits(
    logits: torch.Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    min_tokens_to_keep: int = 1,
    filter_value: float = -math.inf,
) -> torch.Tensor:
    """Applies temperature, top-k, top-p and min-p to (rows, vocabulary) logits, in that order, into a new tensor.

    Top-k keeps every tie at its cut, and top-p is measured on what top-k left.
    """
    checks.check_logits("logits", logits)
    stage = filter_stage(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        min_tokens_to_keep=min_tokens_to_keep,
        filter_value=filter_value,
        trust_device=True,
    )
    check_fits(stage, len(logits))
    return bind_stage(stage, logits, saturate=True)(logits, None)


def end_id_table(name: str, ids: EndIds, rows: int, vocab: int | None, device: torch.device, unit: str) -> torch.Tensor:
    """(1 or rows, ids), from one id, one per row, or a matrix with one row for all or for each, padded with -1."""
    if not checks.is_per_row(ids):
        ids = [checks.token_ids(name, ids)]  # type: ignore[arg-type]
    elif isinstance(ids, list | tuple) and ids and all(isinstance(row, list | tuple) for row in ids):
        width = max(map(len, ids))  # type: ignore[arg-type]
        ids = [[*row, *[-1] * (width - len(row))] for row in ids]  # type: ignore[misc, arg-type]
    table = checks.integer_tensor(name, ids, (1, 2))
    if table.ndim == 1 or len(table) != 1:
        checks.check_length(name, table, rows, unit)
    if table.device.type == "cpu" and vocab is not None:
        checks.check_ids(name, table[table != -1].tolist(), vocab)
    return to_device(table[:, None] if table.ndim == 1 else table, device, torch.int64).contiguous()


def _row_seeds(seed: object, rows: int, device: torch.device) -> torch.Tensor:
    if not checks.is_per_row(seed):
        seeds = per_row(checks.seed("seed", seed), rows, device, torch.int64)
        return torch.stack([seeds, torch.arange(rows, device=device)], 1)
    on_device = isinstance(seed, torch.Tensor) and seed.device.type != "cpu"
    seeds = checks.integer_tensor("seed", seed, (1,)) if on_device else checks.seeds(seed)
    checks.check_length("seed", seeds, rows)
    return torch.nn.functional.pad(to_device(seeds, device, torch.int64)[:, None], (0, 1))


def _steps(step: PerRow | None, lengths: torch.Tensor | None, rows: int, device: torch.device) -> torch.Tensor:
    given = lengths if step is None else step
    if given is None:
        raise ValueError("A draw with `seed` depends on the step, so it needs `step` or `lengths`.")
    steps = checks.setting("step", given, checks.COUNT, trust_device=True)
    checks.check_length("step", steps, rows)
    if capturing(device) and not (isinstance(steps, torch.Tensor) and steps.is_cuda):
        raise ValueError("In a CUDA graph `step` must be a tensor on the device, or every replay would draw the same.")
    return per_row(steps, rows, device, torch.int64)


def _check_needs(*needs: tuple[str, object, str, object]) -> None:
    for name, given, needed, present in needs:
        if given is not None and present is None:
            raise ValueError(f"`{name}` needs {needed}.")


def sample(
    logits: torch.Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    from_probabilities: bool = False,
    generator: torch.Generator | None = None,
    seed: int | Sequence[int] | np.ndarray | torch.Tensor | None = None,
    step: PerRow | None = None,
    skip: Sequence[bool] | torch.Tensor | None = None,
    finished: torch.Tensor | None = None,
    end_ids: EndIds | None = None,
    lengths: torch.Tensor | None = None,
    logprobs: bool | str = True,
    logprob_sums: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> Sampled:
    """Draws one token per row from the filtered distribution, as `torch.multinomial` would from the same generator.

    Args:
        logits: (rows, vocabulary); probabilities if `from_probabilities`.
        temperature: 0 makes a row greedy.
        seed: draws from seeds in place of a generator. With one per row, a draw depends only on that seed and `step`.
        step: how far each seeded row has come. It defaults to `lengths`.
        skip, finished: rows to leave alone. `finished` is also set in place where a token is among `end_ids`.
        end_ids: one id, one per row, or a matrix of several with one row for all or for each.
        lengths: increased in place for each row that gets a token.
        logprobs: True or "raw" for log-probs under the input, "processed" for those under the distribution that was
            sampled, False for none. They are added in place to `logprob_sums`.
        out: where to write the tokens.

    Returns:
        Tokens and log-probs. A row that is left alone keeps its entry of `out` (-1 without one) and has log-prob 0.
        A row that cannot be sampled (NaN, +inf, all -inf) gets token -1 and log-prob NaN, and its state is kept.
    """
    checks.check_logits("logits", logits)
    rows, vocab = logits.shape
    kind = checks.logprob_kind("logprobs", logprobs)
    checks.check_state("out", out, logits, torch.int64)
    state = (
        checks.check_state("finished", finished, logits, torch.bool),
        checks.check_state("lengths", lengths, logits, torch.int32, torch.int64),
        checks.check_state("logprob_sums", logprob_sums, logits, torch.float32),
    )

    def bind() -> Callable[..., None]:
        device = logits.device
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        stage = filter_stage(**filters, temperatures=checks.POSITIVE_OR_ZERO, trust_device=True)  # type: ignore[arg-type]
        check_fits(stage, rows)
        _check_needs(
            ("end_ids", end_ids, "`finished` to write to", finished),
            ("logprob_sums", logprob_sums, "`logprobs` to be on", kind),
            ("step", step, "`seed`", seed),
        )
        if generator is not None and seed is not None:
            raise ValueError("Pass `generator` or `seed`, not both.")
        if generator is not None and generator.device.type != device.type:
            raise ValueError(f"`generator` is for {generator.device}, but the logits are on {device}.")

        greedy = stage.temperature == 0
        if isinstance(greedy, torch.Tensor):
            stage = spare_rows(stage, greedy)
        elif greedy:
            stage = NOTHING
        seeds = None if seed is None else _row_seeds(seed, rows, device)
        draw = Draw(greedy, generator, seeds, None if seed is None else _steps(step, lengths, rows, device), kind)
        progress = Progress(
            skip=None if skip is None else row_flags("skip", skip, rows, device),
            finished=finished,
            lengths=lengths,
            logprob_sums=logprob_sums,
            end_ids=None if end_ids is None else end_id_table("end_ids", end_ids, rows, vocab, device, "row"),
            pad=-1 if out is None else None,
        )
        ops, probabilities = backend.choose(device).ops, checks.flag("from_probabilities", from_probabilities)
        sampler = ops.Sampler(ops.Scoring(stage, rows, vocab, device, from_probabilities=probabilities), draw, progress)
        empty = no_ids(rows, device)
        return lambda logits, tokens, logprobs: sampler(logits, empty, 0, tokens, logprobs)

    key = None
    if seed is None and skip is None:
        key = key_of(temperature, top_k, top_p, min_p, from_probabilities, step, end_ids, kind, out is None)
    result = Sampled(
        logits.new_empty(rows, dtype=torch.int64) if out is None else out,
        logits.new_empty(rows, dtype=torch.float32) if kind else None,
    )
    run_bound(sample, key and (key, generator, state), bind, logits, *result)
    return result
