"""The filters. Each function returns the tokens to remove. Settings are numbers or (rows, 1) tensors."""

import numpy as np
import torch

from ...kernels.sampling.outliers import ALWAYS_WITHIN, MEAN_GAPS, NEVER_BEYOND, ROUNDS
from ..stage import Value

AT_OR_ABOVE = 1 - 4e-6  # lets a probability that is XTC's threshold on paper reach it


def outside_top_k(scores: torch.Tensor, k: Value) -> torch.Tensor:
    vocab = scores.shape[1]
    if isinstance(k, torch.Tensor):
        ranked = scores.sort(descending=True).values
        return scores < ranked.gather(1, k.where(k >= 1, vocab).clamp(max=vocab).long() - 1)
    return scores < scores.topk(int(min(k, vocab))).values[:, -1:]


def _dropped_from_sorted(rising: torch.Tensor, spare: Value, min_keep: int) -> torch.Tensor:
    dropped = (rising.softmax(-1).cumsum(-1) <= spare) & (spare > 0)
    dropped[:, -min_keep:] = False
    return dropped


def outside_nucleus(scores: torch.Tensor, spare: Value, min_keep: int) -> torch.Tensor:
    """`spare` is 1 - p: the mass to leave out."""
    if scores.device.type != "cpu":
        rising, ids = scores.sort(stable=True)
        dropped = _dropped_from_sorted(rising, spare, min_keep)
        return torch.empty_like(dropped).scatter_(1, ids, dropped)
    # NumPy sorts values alone many times faster than PyTorch sorts them with their ids. The ids matter only where the
    # edge splits a tie, and there PyTorch's unstable sort splits it as it does for transformers.
    rising = torch.from_numpy(np.sort(scores.detach().numpy()))
    dropped = _dropped_from_sorted(rising, spare, min_keep)
    count = dropped.count_nonzero(1)[:, None]
    edge = rising.gather(1, count)
    outside = scores < edge
    split = ((count > 0) & (rising.gather(1, (count - 1).clamp(min=0)) == edge))[:, 0]
    if split.any():
        outside[split] = dropped[split].scatter(1, scores[split].sort().indices, dropped[split])
    return outside


def below_min_p(scores: torch.Tensor, min_p: Value, min_keep: int) -> torch.Tensor:
    probs = scores.softmax(-1)
    dropped = probs < probs.amax(-1, keepdim=True) * min_p
    if min_keep > 1:
        dropped.scatter_(1, probs.topk(min(min_keep, scores.shape[1])).indices, False)
    return dropped


def atypical(scores: torch.Tensor, mass: Value, min_keep: int) -> torch.Tensor:
    logprobs = scores.log_softmax(-1)
    distances = (logprobs - (logprobs * logprobs.exp()).nansum(-1, keepdim=True)).abs()
    rising, ids = distances.sort()
    short = scores.gather(1, ids).softmax(-1).cumsum(-1) < mass
    edge = short.sum(1, keepdim=True).clamp(min=min_keep - 1).clamp(max=scores.shape[1] - 1)
    return (distances > rising.gather(1, edge)) & (mass < 1)


def under_cutoff(scores: torch.Tensor, cutoff: Value, min_keep: int, *, by_entropy: bool) -> torch.Tensor:
    probs = scores.softmax(-1)
    if by_entropy:
        entropy = torch.special.entr(probs).sum(-1, keepdim=True)
        cutoff = (cutoff**0.5 * entropy.neg().exp()).clamp(max=cutoff)
    return (probs < cutoff) & outside_top_k(scores, min_keep)


def top_choices(scores: torch.Tensor, threshold: Value) -> torch.Tensor:
    """Those at or above the threshold, but for the least likely. Among ties that is the lowest id."""
    likely = (scores.softmax(-1) >= threshold * AT_OR_ABOVE) & scores.isfinite()
    return likely.scatter(1, scores.where(likely, torch.inf).argmin(1, keepdim=True), False)


def under_sigmas(scores: torch.Tensor, sigmas: Value) -> torch.Tensor:
    """The deviation leaves out the scores that `outliers.py` describes."""
    peak = scores.amax(-1, keepdim=True)
    counted = scores.where(scores.isfinite() & (scores >= peak - NEVER_BEYOND), torch.nan)
    for _ in range(ROUNDS):
        reach = (MEAN_GAPS * (peak - counted).nanmean(-1, keepdim=True)).clamp(min=ALWAYS_WITHIN)
        counted = counted.where(counted >= peak - reach, torch.nan)
    gaps = peak - counted
    variance = (gaps - gaps.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).nan_to_num()
    return (scores < peak - sigmas * variance.sqrt()) & (sigmas > 0)
