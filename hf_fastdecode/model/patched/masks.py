"""Finds the rule behind a model's attention mask, such as causal or sliding, so that the kernel needs no mask.

It calls the model's mask function for a few tokens far into a sequence, and compares the result with each rule.
"""

import copy
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import Cache

from ...fallbacks import UnsupportedStep
from ...hf import attention_api
from ..observations import Observations
from ..reasons import caller
from ..step import Step
from ..wrappers import author, foreign_author
from .stand_ins import Opaque, meaning_of

_TOKENS, _PADDING, _NEAREST = 3, 5, 2**14
_STANDARD = ("config", "inputs_embeds", "attention_mask", "position_ids", "encoder_hidden_states")


class Padding(NamedTuple):
    """What an `Opaque` stands for if it is a 2-D `attention_mask`."""

    name: str


class Rule(NamedTuple):
    """What an `Opaque` stands for if it is a 4-D mask that the model has built."""

    padding: str | None  # the input whose padding it hides
    causal: bool
    window: int | None = None
    chunked: bool = False


def _expected(rule: Rule, real: torch.Tensor) -> torch.Tensor:
    """(row, token, position), for the last tokens of rows that are padded on the left."""
    keys = real.cumsum(1)[:, None] - 1
    queries, seen = keys[..., -_TOKENS:].mT, real[:, None].expand(-1, _TOKENS, -1)
    if rule.causal:
        seen = seen & (keys <= queries)
    if rule.window is not None:
        seen = seen & (keys // rule.window == queries // rule.window if rule.chunked else queries - keys < rule.window)
    return seen


def _rule_of(built: list[tuple[torch.Tensor, Any]], padding: str | None, chunk: int | None) -> Rule | None:
    """Takes pairs of a padding and its mask. None if the kernel has no such rule."""
    if all(mask is None for _, mask in built):
        return Rule(None, causal=False)
    if any(mask is None or mask.ndim != 4 for _, mask in built):
        return None
    candidates = [Rule(padding, False), Rule(padding, True), Rule(padding, True, int(built[0][1][0, 0, -1].sum()))]
    for rule in candidates + [Rule(padding, True, chunk, chunked=True)] * bool(chunk):
        if rule.window != 0 and all(torch.equal(mask[:, 0], _expected(rule, real)) for real, mask in built):
            return rule
    return None


def _build_far(create: Callable[..., Any], given: dict[str, Any], lengths: list[int]) -> Iterator[Any]:
    config = attention_api.with_dense_masks(copy.deepcopy(given["config"]))
    for length in lengths:
        real = torch.ones(2, length, dtype=torch.bool, device="cpu")
        real[1, :_PADDING] = given["attention_mask"] is None
        cache = types.SimpleNamespace(
            get_seq_length=lambda *args, past=length - _TOKENS, **kwargs: past,
            get_mask_sizes=lambda *args, sizes=(length, 0), **kwargs: sizes,
        )
        cache.get_query_offset = cache.get_seq_length
        far: dict[str, Any] = {name: cache for name, value in given.items() if isinstance(value, Cache)}
        far |= {"config": config, "inputs_embeds": torch.empty(2, _TOKENS, 0, device="cpu"), "position_ids": None}
        far |= {"attention_mask": real, "encoder_hidden_states": torch.empty(2, length, 0, device="cpu")}
        yield real, create(**{name: None if value is None else far.get(name, value) for name, value in given.items()})


def _observe(create: Callable[..., Any], given: dict[str, Any], padding: str | None) -> Any:
    """A rule, or a dictionary of them where `create` gives a mask for each kind of layer."""
    for name, mask, is_usual in attention_api.masks_of(given["config"]):
        if not is_usual or foreign_author(mask):
            found = "has no mask" if mask is None else f"has the mask `{author(mask)}`"
            raise UnsupportedStep(f"the attention implementation {name!r} {found}", "use transformers' own")
    config = given["config"].get_text_config()
    window, chunk = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    size = max(each if isinstance(each, int) else 0 for each in (window, chunk, _NEAREST))
    edge = -(-size // (chunk or 1)) * (chunk or 1)  # of a chunk, which the first row's tokens straddle
    built = list(_build_far(create, given, [edge + 2, 2 * size + 11]))
    if not isinstance(built[0][1], dict):
        return _rule_of(built, padding, chunk)
    return {kind: _rule_of([(real, each[kind]) for real, each in built], padding, chunk) for kind in built[0][1]}


def stand_in(
    create: Callable[..., Any], args: Any, kwargs: Any, step: Step, observations: Observations, key: Any
) -> Any:
    """Replaces a call of `create`, which builds a mask in transformers. `key` tells a step's calls apart."""
    given = dict(zip(inspect.signature(create).parameters, args, strict=False)) | kwargs
    mask = given["attention_mask"]
    if isinstance(mask, Opaque) and not isinstance(mask.meaning, Padding):
        return mask
    if mask is not None and not isinstance(mask, Opaque):
        raise UnsupportedStep(f"{caller()} makes up an attention mask of its own")
    blocks = given.get("block_sequence_ids")  # of tokens that see one another, as an image's may. -1 is none.
    if blocks is not None and (step.is_constant is None or (step.is_constant(blocks) and (blocks == -1).all())):
        given["block_sequence_ids"] = None
    others = {name: each for name, each in given.items() if name not in _STANDARD and not isinstance(each, Cache)}
    for name, value in others.items():
        if isinstance(value, torch.Tensor) or callable(value):
            raise UnsupportedStep(f"{caller()} builds its mask with `{name}`")
    padding = None if mask is None else meaning_of(mask).name
    key = (key, create, padding, vars(given["config"]).get("is_causal"), *others.items())
    if key not in observations.mask_rules:
        observations.mask_rules[key] = _observe(create, given, padding)

    def opaque(rule: Rule | None) -> Opaque:
        rows, tokens = step.tokens.shape
        return Opaque("the attention mask", rule, (rows, 1, tokens, step.stated_length), given["inputs_embeds"])

    rules = observations.mask_rules[key]
    return {kind: opaque(rule) for kind, rule in rules.items()} if isinstance(rules, dict) else opaque(rules)
