"""The beam step with PyTorch ops."""

import math

import torch

from ..counts.reference import count_ids
from ..devices import capturing
from ..scoring.reference import Scoring
from ..state import CLOSED, DEAD, EXHAUSTED, SATISFIED, BeamGroups, Candidates, Pool


def of_group(values: torch.Tensor, beam_groups: BeamGroups, group: int) -> torch.Tensor:
    """A view of one group's part of per-row values, as (item, beam, ...)."""
    return values.unflatten(0, (beam_groups.items, beam_groups.groups, beam_groups.width))[:, group]


def lower_chosen(logprobs: torch.Tensor, beam_groups: BeamGroups, group: int) -> torch.Tensor:
    """Hamming diversity: a copy of `logprobs` in which what an item's earlier groups chose is lowered."""
    assert beam_groups.chosen is not None and beam_groups.diversity_penalty is not None
    earlier = beam_groups.chosen.view(beam_groups.items, -1)[:, : group * beam_groups.width]
    lowered = count_ids(earlier, earlier >= 0, logprobs.shape[1]) * beam_groups.diversity_penalty[:, None]
    return (logprobs.unflatten(0, (beam_groups.items, -1)) - lowered[:, None]).flatten(0, 1)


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
    columns: torch.Tensor, totals: torch.Tensor, logprobs: torch.Tensor, beam_groups: BeamGroups, group: int
) -> Candidates:
    """Describes some columns of `totals`, which is (item, beam * vocabulary). `logprobs` is (row, vocabulary)."""
    vocab = logprobs.shape[1]
    first = (torch.arange(beam_groups.items, device=columns.device) * beam_groups.groups + group) * beam_groups.width
    parents, tokens = first[:, None] + columns // vocab, columns % vocab
    return Candidates(tokens, parents, totals.gather(1, columns), logprobs[parents, tokens])


def _select_ragged(totals: torch.Tensor, logprobs: torch.Tensor, beam_groups: BeamGroups) -> Candidates:
    assert beam_groups.offsets is not None
    rows, count, device = len(totals), beam_groups.count, totals.device
    columns = _best(totals, min(count, totals.shape[1]))
    share = columns.shape[1]
    owners = torch.searchsorted(beam_groups.offsets, torch.arange(rows, device=device), right=True)
    order = totals.gather(1, columns).flatten().sort(descending=True, stable=True).indices
    order = order[owners[order // share].sort(stable=True).indices]
    at = beam_groups.offsets[:-1, None] * share + torch.arange(count, device=device)
    real = at < beam_groups.offsets[1:, None] * share
    picked = order[at.clamp(0, len(order) - 1)]
    parents, tokens = picked // share, columns.flatten()[picked]
    return Candidates(
        tokens, parents.where(real, -1), totals[parents, tokens].where(real, -math.inf), logprobs[parents, tokens]
    )


class Selector:
    def __init__(self, scoring: Scoring, beam_groups: BeamGroups, *, log_softmax: bool, processed: bool) -> None:
        self.scoring, self.beam_groups, self.log_softmax, self.processed = scoring, beam_groups, log_softmax, processed

    def begin(self, logits: torch.Tensor, ids: torch.Tensor) -> None:
        logits = self.scoring.unscaled(logits)
        self._raw, self._ids = logits.log_softmax(-1) if self.log_softmax else logits, ids

    def __call__(self, group: int) -> Candidates:
        beam_groups, scores = self.beam_groups, self._raw
        if beam_groups.chosen is not None:
            scores = lower_chosen(scores, beam_groups, group)
        if self.scoring.stage.steps:
            scores = self.scoring.apply_(scores.clone(memory_format=torch.contiguous_format), self._ids)
        logprobs = scores if self.processed else self._raw
        totals = scores if beam_groups.running is None else scores + beam_groups.running[:, None]
        if beam_groups.frozen is not None:
            alone = torch.nn.functional.pad(beam_groups.frozen[:, None], (0, totals.shape[1] - 1), value=-math.inf)
            totals = torch.where(beam_groups.frozen.isnan()[:, None], totals, alone)
        if beam_groups.offsets is not None:
            return _select_ragged(totals, logprobs, beam_groups)
        ranked = totals if beam_groups.bonus is None else totals + beam_groups.bonus[:, None]
        columns = _best(of_group(ranked, beam_groups, group).flatten(1), beam_groups.count)
        return candidates_at(columns, of_group(totals, beam_groups, group).flatten(1), logprobs, beam_groups, group)


def extend(ids: torch.Tensor, tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
    return torch.cat([ids.index_select(0, parents), tokens.unsqueeze(1)], 1)


class Updater:
    writes_ids = False

    def __init__(self, beam_groups: BeamGroups, pool: Pool, *, with_ids: bool) -> None:
        self.beam_groups, self.pool = beam_groups, pool
        rows = torch.arange(len(pool.scores), device=pool.scores.device)
        assert beam_groups.running is not None
        self._first = rows[: beam_groups.width].expand(beam_groups.items, -1)
        self._end_ids = torch.nn.functional.pad(pool.end_ids.sort().values, (0, 1), value=2**62)  # ends every search
        self._statuses = pool.status.view(beam_groups.items, -1).unbind(1)
        self._views = [
            [of_group(values, beam_groups, group) for values in (rows, beam_groups.running, pool.scores, pool.endings)]
            for group in range(beam_groups.groups)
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
        beam_groups, pool, width = self.beam_groups, self.pool, self.beam_groups.width
        status, (rows, running, pool_scores, pool_endings) = self._statuses[group], self._views[group]
        active = ((status & (CLOSED | SATISFIED)) == 0).unsqueeze(1)
        stops = (self._end_ids.gather(1, torch.searchsorted(self._end_ids, found.tokens)) == found.tokens) | last
        if stopped is not None:
            stops |= stopped.view(stops.shape)

        totals = ranked = torch.where(stops, found.totals + DEAD, found.totals)
        if beam_groups.bonus is not None:
            ranked = totals + beam_groups.bonus[found.parents]
        picked = ranked.sort(descending=True, stable=True).indices[:, :width]
        running.copy_(totals.gather(1, picked))
        entries = torch.cat([picked, self._first], 1)
        places = torch.cat([rows, rows + pool.scores.numel()], 1) + 2 * index * pool.scores.numel()
        for record, values in zip(trail, found, strict=True):
            record.view(-1).index_put_((places,), values.gather(1, entries))
        if beam_groups.chosen is not None:
            of_group(beam_groups.chosen, beam_groups, group).copy_(found.tokens.gather(1, picked).where(active, -1))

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
            missing = pool.missing.view(beam_groups.items, -1)[:, group]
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
