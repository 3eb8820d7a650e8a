"""Moves stock's assisted decoding to the speculative loop, where that gives the same tokens or stock would refuse."""

from typing import Any

from transformers import Cache, GenerationMixin

from .. import compat
from .keywords import Arguments, Wish
from .refusals import draft_misfit

_MOVED = ("assistant_model", "prompt_lookup_num_tokens")


class Declined(Exception):
    """A call that was moved will not speculate after all. Nothing has been drawn, so it starts again as it was."""


def asked_for(arguments: Arguments) -> list[str]:
    """The keywords that switch stock's assisted decoding on."""
    return [name for name in (*_MOVED, *compat.OTHER_DRAFTERS) if arguments.get(name) not in (None, False)]


def _has_other_options(arguments: Arguments) -> bool:
    if any(
        name.startswith("assistant_") and name not in _MOVED and each is not None
        for name, each in arguments.kwargs.items()
    ):
        return True
    return any(arguments.get(name) not in (None, usual) for name, usual in compat.ASSISTANT_OPTIONS.items())


def moved(model: Any, kwargs: dict[str, Any], rows: int | None) -> tuple[Wish, dict[str, Any]] | None:
    """What to speculate with, and the call without stock's keyword. None if it stays. `rows` are those of its input."""
    arguments = Arguments(kwargs, model.generation_config)
    names = asked_for(arguments)
    if len(names) != 1 or names[0] not in _MOVED or _has_other_options(arguments):
        return None
    # A second start would find a cache that was passed in changed.
    if kwargs.get("streamer") is not None or any(isinstance(each, Cache) for each in kwargs.values()):
        return None
    is_batch = (rows or 1) * (arguments.get("num_return_sequences") or 1) > 1
    if (arguments.get("num_beams") or 1) > 1 or (arguments.get("do_sample") and not is_batch):
        return None
    value = arguments.take(names[0])
    if names[0] == "prompt_lookup_num_tokens":
        arguments.set(names[0], None)
        return (Wish(most=value), arguments.kwargs) if type(value) is int and value > 0 else None
    return (
        (Wish(value), arguments.kwargs)
        if isinstance(value, GenerationMixin) and not draft_misfit(value, model)
        else None
    )
