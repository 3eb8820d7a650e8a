"""The beam step with PyTorch ops."""

import math

import torch

from ..counts.reference import tally
from ..devices import capturing
from ..scoring.reference import Scoring
from ..state import CLOSED, DEAD, EXHAUSTED, SATISFIED, Candidates, Contest, Pool


def of_group(values: torch.Tensor, contest: Contest, group: int) -> torch.Tensor:
    """A view of one group's part of per-row values, as (item, beam, ...)."""
    return values.unflatten(0, (contest.items, contest.groups, contest.width))[:, group]


def lower_chosen(logprobs: torch.Tensor, contest: Contest, group: int) -> torch.Tensor:
    """Hamming diversity: a copy of `logprobs` in which what an item's earlier groups chose is lowered."""
    assert contest.chosen is not None and contest.diversity_penalty is not None
    earlier = contest.chosen.view(contest.items, -1)[:, : group * contest.width]
    lowered = tally(earlier, earlier >= 0, logprobs.shape[1]) * contest.diversity_penalty[:, None]
    return (logprobs.unflatten(0, (contest.items, -1)) - lowered[:, None]).flatten(0, 1)


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The columns of each row's best scores, in order, the lowest first among equals."""
    if scores.shape[1] > 4 * count and not capturing(scores.device):
        head, columns = scores.topk(count + 1)
        if not (head[:, -2] > head[:, -1]).all():
            # Ties straddle the edge: take all that is above it, then the first of them.
            edge = head[:, -2:-1]
            tied = (scores == edge) | (scores.isnan() & edge.isnan())
            above = ~tied & ((scores > edge) | scores.isnan())
            taken = above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdim=True)))
            columns = taken.nonzero()[:, 1].view(-1, count)
        columns = columns[:, :count].sort().values
        return columns.gather(1, _best(scores.gather(1, columns), count))
    return scores.sort(descending=True, stable=True).indices[:, :count]


def candidates_at(
    columns: torch.Tensor, totals: torch.Tensor, logprobs: torch.Tensor, contest: Contest, group: int
) -> Candidates:
    """Describes some columns of `totals`, which is (item, beam * vocabulary). `logprobs` is (row, vocabulary)."""
    vocab = logprobs.shape[1]
    first = (torch.arange(contest.items, device=columns.device) * contest.groups + group) * contest.width
    parents, tokens = first[:, None] + columns // vocab, columns % vocab
    return Candidates(tokens, parents, totals.gather(1, columns), logprobs[parents, tokens])


def _select_ragged(totals: torch.Tensor, logprobs: torch.Tensor, contest: Contest) -> Candidates:
    assert contest.offsets is not None
    rows, count, device = len(totals), contest.count, totals.device
    columns = _best(totals, min(count, totals.shape[1]))
    share = columns.shape[1]
    owners = torch.searchsorted(contest.offsets, torch.arange(rows, device=device), right=True)
    order = totals.gather(1, columns).flatten().sort(descending=True, stable=True).indices
    order = order[owners[order // share].sort(stable=True).indices]
    at = contest.offsets[:-1, None] * share + torch.arange(count, device=device)
    real = at < contest.offsets[1:, None] * share
    picked = order[at.clamp(0, len(order) - 1)]
    parents, tokens = picked // share, columns.flatten()[picked]
    return Candidates(
        tokens, parents.where(real, -1), totals[parents, tokens].where(real, -math.inf), logprobs[parents, tokens]
    )


class Selector:
    def __init__(self, scoring: Scoring, contest: Contest, *, log_softmax: bool, processed: bool) -> None:
        self.scoring, self.contest, self.log_softmax, self.processed = scoring, contest, log_softmax, processed

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        logits = self.scoring.unscaled(logits)
        self._raw, self._ids = logits.log_softmax(-1) if self.log_softmax else logits, ids

    def __call__(self, group: int) -> Candidates:
        contest, scores = self.contest, self._raw
        if contest.chosen is not None:
            scores = lower_chosen(scores, contest, group)
        if self.scoring.stage.steps:
            scores = self.scoring.apply_(scores.clone(memory_format=torch.contiguous_format), self._ids)
        logprobs = scores if self.processed else self._raw
        totals = scores if contest.running is None else scores + contest.running[:, None]
        if contest.frozen is not None:
            alone = torch.nn.functional.pad(contest.frozen[:, None], (0, totals.shape[1] - 1), value=-math.inf)
            totals = torch.where(contest.frozen.isnan()[:, None], totals, alone)
        if contest.offsets is not None:
            return _select_ragged(totals, logprobs, contest)
        ranked = totals if contest.bonus is None else totals + contest.bonus[:, None]
        columns = _best(of_group(ranked, contest, group).flatten(1), contest.count)
        return candidates_at(columns, of_group(totals, contest, group).flatten(1), logprobs, contest, group)


def extend(ids: torch.Tensor, tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
    return torch.cat([ids.index_select(0, parents), tokens.unsqueeze(1)], 1)


class Updater:
    writes_ids = False

    def __init__(self, contest: Contest, pool: Pool, *, with_ids: bool) -> None:
        self.contest, self.pool = contest, pool
        rows = torch.arange(len(pool.scores), device=pool.scores.device)
        assert contest.running is not None
        self._first = rows[: contest.width].expand(contest.items, -1)
        self._end_ids = torch.nn.functional.pad(pool.end_ids.sort().values, (0, 1), value=2**62)  # ends every search
        self._statuses = pool.status.view(contest.items, -1).unbind(1)
        self._views = [
            [of_group(values, contest, group) for values in (rows, contest.running, pool.scores, pool.endings)]
            for group in range(contest.groups)
        ]

    def __call__(
        self,
        index: int,
        group: int,
        last: bool,
        found: Candidates,
        stopped: torch.Tensor | None,
        trail: Candidates,
        divisors: torch.Tensor,
        ids: None = None,
    ) -> None:
        contest, pool, width = self.contest, self.pool, self.contest.width
        status, (rows, running, pool_scores, pool_endings) = self._statuses[group], self._views[group]
        active = ((status & (CLOSED | SATISFIED)) == 0).unsqueeze(1)
        stops = (self._end_ids.gather(1, torch.searchsorted(self._end_ids, found.tokens)) == found.tokens) | last
        if stopped is not None:
            stops |= stopped.view(stops.shape)

        totals = ranked = torch.where(stops, found.totals + DEAD, found.totals)
        if contest.bonus is not None:
            ranked = totals + contest.bonus[found.parents]
        picked = ranked.sort(descending=True, stable=True).indices[:, :width]
        running.copy_(totals.gather(1, picked))
        entries = torch.cat([picked, self._first], 1)
        places = torch.cat([rows, rows + pool.scores.numel()], 1) + 2 * index * pool.scores.numel()
        for record, values in zip(trail, found, strict=True):
            record.view(-1).index_put_((places,), values.gather(1, entries))
        if contest.chosen is not None:
            of_group(contest.chosen, contest, group).copy_(found.tokens.gather(1, picked).where(active, -1))

        now, hope = divisors[index].unbind(1)
        ended = (found.totals / now.unsqueeze(1)).where(stops & active, -math.inf)[:, :width]
        scores, sources = torch.cat([pool_scores, ended], 1).sort(descending=True, stable=True)
        endings = torch.cat([pool_endings, rows + index * pool.scores.numel()], 1)
        pool_scores.copy_(scores[:, :width])
        pool_endings.copy_(endings.gather(1, sources[:, :width]))

        worst = scores[:, width - 1] if pool.missing is None else DEAD
        closed = ((status & CLOSED) != 0) | ~(running.amax(1) / hope > worst)
        if pool.missing is None:
            satisfied = torch.where(pool.early, pool_endings.amin(1) >= 0, closed)
        else:
            missing = pool.missing.view(contest.items, -1)[:, group]
            satisfied = closed | (missing.sub_((~(ended <= DEAD)).sum(1)) <= 0)
        status.copy_((closed * CLOSED).add_(satisfied, alpha=SATISFIED).add_(stops.all(1), alpha=EXHAUSTED))


def trace_back(trail: Candidates, endings: torch.Tensor, steps: int) -> torch.Tensor:
    """(hypothesis, step): the entries of the flattened trail that lead to each ending, and -1 after it."""
    rows = trail.parents.shape[2]
    final = endings.div(rows, rounding_mode="floor")
    index = torch.arange(steps, device=endings.device)[:, None]
    starts, real = (2 * index + (final == index)) * rows, final >= index
    parents, row, entries = trail.parents.view(-1), endings % rows, []
    for start, exists in zip(reversed(starts.unbind()), reversed(real.unbind()), strict=True):
        entries.append(start + row)
        row = parents[entries[-1]].where(exists, row)
    return torch.stack(entries[::-1]).where(real, -1).T.contiguous()
