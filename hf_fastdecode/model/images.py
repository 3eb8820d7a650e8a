"""Lets a vision encoder take each distinct image of a call once, however many prompts have it."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .inspection import has_hooks

ENCODE = "get_image_features"
_FOR_EACH_IMAGE, _UNUSED = ("pooler_output", "deepstack_features"), ("last_hidden_state", "hidden_states", "attentions")


def _by_image(given: dict[str, Any]) -> dict[str, Any] | None:
    """Each tensor as one for each image. A model that takes (row, image, ...) has one for each row."""
    tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    lists = (name for name, each in given.items() if isinstance(each, list | tuple | np.ndarray))
    if (pixels := tensors.get("pixel_values")) is None or set(lists) - {"vision_feature_layer"}:
        return None
    grid = tensors.get("image_grid_thw")
    count, parts = len(pixels if grid is None else grid), {}
    for name, each in tensors.items() if count > 1 else ():
        sizes = grid.prod(-1).tolist() if grid is not None and each is pixels else [1] * count
        if each.shape[:1] != (sum(sizes),):
            return None
        parts[name] = each.split(sizes)
    return parts or None


def _firsts(parts: dict[str, Any]) -> list[int]:
    """For each image, the first that equals it. Only those with the same sum are compared."""
    sums = torch.stack([each.sum(dtype=torch.float32) for each in parts["pixel_values"]]).tolist()
    known, firsts = dict[float, list[int]](), []
    for index, total in enumerate(sums):
        alike = known.setdefault(total, [])
        equal = (other for other in alike if all(torch.equal(own[index], own[other]) for own in parts.values()))
        firsts.append(first := next(equal, index))
        alike += [index] * (first == index)
    return firsts


def _repeated(output: Any, counts: list[int], order: list[int]) -> Any:
    """`counts` are the entries that each distinct image has in the output. None if that has another layout."""
    features = getattr(output, "pooler_output", None)
    if features is None or len(features) != sum(counts) or output.keys() - {*_FOR_EACH_IMAGE, *_UNUSED}:
        return None
    starts = [0, *itertools.accumulate(counts)]
    picked = [entry for each in order for entry in range(starts[each], starts[each + 1])]

    def pick(entries: Any) -> Any:
        return entries[picked] if isinstance(entries, torch.Tensor) else type(entries)(entries[each] for each in picked)

    def pick_tokens(entries: Any) -> Any:
        is_joined = isinstance(entries, torch.Tensor)
        return torch.cat(pick(entries.split(list(map(len, features))))) if is_joined else pick(entries)

    if (layers := getattr(output, "deepstack_features", None)) is not None:
        output.deepstack_features = list(map(pick_tokens, layers))
    output.pooler_output = pick(features)
    return output


def _once_each(owner: nn.Module) -> Callable[..., Any]:
    encode = getattr(owner, ENCODE)
    names = inspect.signature(encode).parameters

    @functools.wraps(encode)
    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        if (parts := _by_image(given)) is None or len(set(firsts := _firsts(parts))) == len(firsts):
            return encode(*args, **kwargs)
        if has_hooks(owner) or any(each.training for each in owner.modules()):  # Either may treat each copy otherwise.
            return encode(*args, **kwargs)
        distinct = sorted(set(firsts))
        given |= {name: torch.cat([own[each] for each in distinct]) for name, own in parts.items()}
        pixels, counts = given["pixel_values"], [1] * len(distinct)
        if pixels.ndim == 5 and "pixel_attention_mask" in names:  # which leaves out images of zeros
            counts = pixels.flatten(2).any(2).sum(1).tolist()
        output = _repeated(encode(**given), counts, [distinct.index(each) for each in firsts])
        return encode(*args, **kwargs) if output is None else output

    return run


def encoding_each_once(model: Any) -> dict[nn.Module, dict[str, Any]]:
    """The changes for `with_changes`."""
    owner = model.base_model
    return {owner: {ENCODE: _once_each(owner)}} if hasattr(owner, ENCODE) else {}
