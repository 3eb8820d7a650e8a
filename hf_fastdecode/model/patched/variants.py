"""Finds what a model's attention function computes, by calling it on random float32 inputs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...fallbacks import UnsupportedStep
from ..wrappers import author

Found = TypeVar("Found")
_POSITIONS, SCALES = 5, 8


class Variant(NamedTuple):
    """What the function does with its keywords. transformers' SDPA, for one, ignores `softcap`."""

    caps: bool
    has_sinks: bool
    gives_weights: bool


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides work that is no part of the step from the trace and the fusions."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def recall(known: dict[Any, Found], key: Any, observe: Callable[[], Found]) -> Found:
    if key not in known:
        with unobserved(), torch.autocast("cpu", enabled=False):
            known[key] = observe()
    return known[key]


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """Normal values on the CPU. They have few digits, so that their products are exact with TF32 too."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").bfloat16().float()


def spread_noise(*shape: int) -> torch.Tensor:
    """With a first dimension of rows, from so small that a norm's epsilon counts to so large that any clipping does."""
    return (noise(SCALES, *shape) + 0.5) * torch.logspace(-4, 3, SCALES, device="cpu").view(-1, *[1] * len(shape))


def agree(actual: Any, expected: torch.Tensor) -> bool:
    """Vector by vector, to float32's rounding."""
    if not isinstance(actual, torch.Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((actual - expected).norm(dim=-1) <= 2e-5 * expected.norm(dim=-1)).all())


def observe(
    function: Callable[..., Any], module: Any, queries: torch.Tensor, heads: int, scale: float, keywords: dict[str, Any]
) -> Variant:
    """`queries` are a step's, and `heads` those of its keys."""
    (_, query_heads, _, dim), device = queries.shape, queries.device
    cap, sinks = keywords.get("softcap"), keywords.get("s_aux")
    spreads = torch.tensor([1.0, 3.0, (cap or 1.0) / 2, (cap or 1.0) * 2], device="cpu").view(4, 1, 1, 1)
    queries = (noise(4, query_heads, 1, dim) * spreads / (scale * dim**0.5)).bfloat16().float().to(device)
    keys, values = (noise(4, heads, _POSITIONS, dim, seed=seed).to(device) for seed in (1, 2))
    bias = None
    if keywords.get("position_bias") is not None:
        bias = noise(1, query_heads, 1, _POSITIONS, seed=3).to(device)
        keywords = keywords | {"position_bias": bias}

    with torch.autocast(device.type, enabled=False):
        actual, weights = function(module, queries, keys, values, None, **keywords)
        keys, values = (each.repeat_interleave(query_heads // heads, 1) for each in (keys, values))
        for caps, has_sinks in itertools.product({bool(cap), False}, sorted({sinks is not None, False}, reverse=True)):
            scores = queries @ keys.mT * scale
            scores = (scores / cap).tanh() * cap if caps else scores
            scores = torch.nn.functional.pad(scores if bias is None else scores + bias, (0, 1), value=-torch.inf)
            if has_sinks and sinks is not None:
                scores[..., -1] = sinks.view(-1, 1)
            expected = (scores.softmax(-1)[..., :-1] @ values).transpose(1, 2)
            if actual.shape == expected.shape and (actual - expected).norm() < 4e-3 * expected.norm():
                return Variant(caps, has_sinks, weights is not None)
    raise UnsupportedStep(f"the attention function `{author(function)}` computes something that the kernel does not")
