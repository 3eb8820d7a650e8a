"""PyTorch references of the rules that search a row's ids. The ids are right-aligned, and padded with `ABSENT`."""

import math

import torch

from ..checks import MAX_VOCAB
from ..counts.reference import count_ids
from ..stage import Timestamps, Value
from ..trie import edge_key

DEAREST_REPEAT = 1e30


def repeating_ngrams(ids: torch.Tensor, grams: torch.Tensor, vocab: int) -> torch.Tensor:
    """Marks the last id of each of (row, n-gram, n) `grams` whose others the row ends with."""
    ending = ids[:, None, ids.shape[1] - grams.shape[2] + 1 :]
    return count_ids(grams[..., -1], (grams[..., :-1] == ending).all(-1), vocab) > 0


def repeat_costs(ids: torch.Tensor, vocab: int, multiplier: Value, base: Value, allowed: Value) -> torch.Tensor:
    """DRY's penalty for each id. A repeat stops at a negative one."""
    longest, same = torch.zeros_like(ids), ids >= 0
    for back in range(1, ids.shape[1]):
        same[:, back - 1] = False
        same[:, back:] &= (ids[:, :-back] == ids[:, -back, None]) & (ids[:, :-back] >= 0)
        if not same.any():
            break
        longest += same
    costs = (multiplier * (base ** (longest - allowed).float()).clamp(max=3e38)).clamp(max=DEAREST_REPEAT)
    return costs.new_zeros(len(ids), vocab).scatter_reduce_(1, ids.clamp(min=0), costs * (longest >= allowed), "amax")


def trie_mask(ids: torch.Tensor, starts: torch.Tensor, edges: torch.Tensor, vocab: int) -> torch.Tensor:
    """0 for the ids that the trie allows, and -inf for the others."""
    nodes = torch.zeros_like(starts)
    for column in range(int(starts.min()), ids.shape[1]):
        tokens = ids[:, column, None]
        keys = edge_key(nodes, tokens)
        found = torch.searchsorted(edges, keys).clamp(max=len(edges) - 1)
        children = (found + 1).where((edges[found] == keys) & (tokens >= 0) & (tokens < MAX_VOCAB), -1)
        nodes = children.where(column >= starts, nodes)
    first, end = (torch.searchsorted(edges, edge_key(each, 0)) for each in (nodes, nodes + 1))
    places = first + torch.arange(int((end - first).max()), device=ids.device)
    allowed = count_ids(edges[places.clamp(max=len(edges) - 1)] % MAX_VOCAB, places < end, vocab)
    allowed += count_ids(ids[:, -1:], (first == end).expand_as(ids[:, -1:]), vocab)
    return torch.where(allowed > 0, 0.0, -math.inf)


def out_of_time(ids: torch.Tensor, starts: torch.Tensor, rules: Timestamps, vocab: int) -> torch.Tensor:
    """What Whisper's rules ban. Times come in pairs and never go back. The first id counts as the second of a pair."""
    tokens, first_time, count = torch.arange(vocab, device=ids.device), rules.first_time, ids.shape[1] - starts
    text = ids.where(torch.arange(ids.shape[1], device=ids.device) >= starts, first_time - 1)
    text = torch.nn.functional.pad(text, (2, 0), value=first_time - 1)
    is_time = text >= first_time
    follows_time = is_time[:, -2:-1] | (count < 2)
    half_a_pair, whole_pair = is_time[:, -1:] & ~follows_time, is_time[:, -1:] & follows_time
    newest = text.gather(1, is_time.cumsum(1).argmax(1, keepdim=True))
    too_early = (tokens >= first_time) & (tokens < (newest + ~half_a_pair).masked_fill(whole_pair, vocab))
    no_opening = (count == 0) & ((tokens < first_time) | (tokens > rules.latest_opening))
    return too_early | no_opening | (half_a_pair & (tokens < rules.first_special)) | (tokens == first_time - 1)
