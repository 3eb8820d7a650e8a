"""Lets an op, or a processor that is called on its own, keep its launches and scratch memory between calls.

Setting them up takes the host longer than the kernels run. They are kept outside their owner, so that it copies and
pickles as before, and they go when it does.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from . import backend
from .devices import capturing

Result = TypeVar("Result")

_PLAIN = {type(None), bool, int, float, str}  # which compare by value, and which nobody can change in place
_MOST_COUNTED = 2**25  # scores, each of which may take five bytes. For more, the device takes longer than the host.
_kept: dict[int, dict[str, Any]] = {}  # by the owner's id, which is quicker than a weak key


def key_of(*settings: Any) -> Hashable | None:
    """None unless they are all plain values, or tuples of those."""
    types = tuple(map(type, settings))
    if _PLAIN.issuperset(types):
        return settings, types
    entries = [each if type(each) is tuple else (each,) for each in settings]
    types = tuple(type(entry) for each in entries for entry in each)
    return (settings, types) if _PLAIN.issuperset(types) else None


def may_keep_counts(scores: torch.Tensor) -> bool:
    return scores.numel() <= _MOST_COUNTED


@functools.cache
def _stream_getter() -> Callable[[torch.device], int | None]:
    from ..kernels.launch import current_stream  # which imports Triton

    return current_stream


def run_bound(
    owner: Any, settings: Hashable | None, bind: Callable[[], Callable[..., Result]], scores: torch.Tensor, *args: Any
) -> Result:
    """`bind()(scores, *args)`. The owner keeps what `bind` returns until the settings or the kind of scores change."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run_bound(owner, settings, bind, scores, *args)
    device = scores.device
    if settings is None or backend.choose(device).name != "triton" or capturing(device):
        return bind()(scores, *args)
    key = (settings, scores.shape, scores.dtype, device, _stream_getter()(device), torch.is_inference_mode_enabled())
    if (kept := _kept.get(id(owner))) is None:
        kept = _kept[id(owner)] = {}
        weakref.finalize(owner, _kept.pop, id(owner), None)
    last = kept.pop("last", None)  # while it is out, another thread makes its own
    if last is None or last[0] != key:
        del last
        last = key, bind()
    result = last[1](scores, *args)
    kept["last"] = last
    return result
