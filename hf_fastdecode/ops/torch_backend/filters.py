"""Top-k, top-p and min-p. Each function returns the tokens to remove. Settings are numbers or (rows, 1) tensors."""

import torch

from ..stage import Value

_HEAD = 256


def outside_top_k(scores: torch.Tensor, k: Value) -> torch.Tensor:
    vocab = scores.shape[1]
    if isinstance(k, torch.Tensor):
        ranked = scores.sort(descending=True).values
        return scores < ranked.gather(1, k.where(k >= 1, vocab).clamp(max=vocab).long() - 1)
    return scores < scores.topk(int(min(k, vocab))).values[:, -1:]


def _clear_edge(scores: torch.Tensor, spare: Value, min_keep: int) -> torch.Tensor | None:
    """The lowest score of each nucleus, if the best few tokens show it beyond doubt. It saves the CPU a sort."""
    head, ids = scores.topk(_HEAD)
    behind = 1 - scores.softmax(-1).gather(1, ids).cumsum(-1)
    last = (behind > spare).sum(-1, keepdim=True).clamp(min=min_keep - 1)
    if not (last < _HEAD - 1).all() or not ((behind - spare).abs() > 2e-5).all():
        return None
    edge = head.gather(1, last)
    return edge if (edge > head.gather(1, last + 1)).all() else None


def outside_nucleus(scores: torch.Tensor, spare: Value, min_keep: int) -> torch.Tensor:
    """`spare` is 1 - p: the mass to leave out."""
    on_cpu = scores.device.type == "cpu"
    edge = _clear_edge(scores, spare, min_keep) if on_cpu and scores.shape[1] > 4 * _HEAD else None
    if edge is not None:
        return scores < edge
    # The CPU's unstable sort splits ties as transformers does there.
    rising, ids = scores.sort(stable=not on_cpu)
    dropped = (rising.softmax(-1).cumsum(-1) <= spare) & (spare > 0)
    dropped[:, -min_keep:] = False
    return torch.empty_like(dropped).scatter_(1, ids, dropped)


def below_min_p(scores: torch.Tensor, min_p: Value, min_keep: int) -> torch.Tensor:
    probs = scores.softmax(-1)
    dropped = probs < probs.amax(-1, keepdim=True) * min_p
    if min_keep > 1:
        dropped.scatter_(1, probs.topk(min(min_keep, scores.shape[1])).indices, False)
    return dropped
