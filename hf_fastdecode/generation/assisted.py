"""Converts a call of stock's assisted decoding to `speculate`, if the tokens are the same or stock would raise."""

from typing import Any

from transformers import Cache, GenerationMixin

from ..hf import loops
from ..model.heads.eagle import Eagle3Head
from .keywords import Arguments, SpeculationConfig, other_drafters
from .refusals import draft_misfit
from .speculating import LOOKUP, MTP, main_input

_MODEL = "assistant_model"


class Declined(Exception):
    """A converted call cannot speculate after all. Nothing has been drawn yet, so it starts again unconverted."""


def _stays(arguments: Arguments, rows: int) -> bool:
    given = {name: each for name, each in arguments.kwargs.items() if each is not None}
    is_batch = rows * (arguments.get("num_return_sequences") or 1) > 1
    return (
        "streamer" in given
        or any(name.startswith("assistant_") for name in given.keys() - {_MODEL})
        or any(arguments.get(name) not in (None, usual) for name, usual in loops.ASSISTANT_OPTIONS.items())
        or any(isinstance(each, Cache) for each in given.values())  # which a second start would find changed
        or (arguments.get("num_beams") or 1) > 1
        or (bool(arguments.get("do_sample")) and not is_batch)
    )


def moved(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[SpeculationConfig, dict[str, Any]] | None:
    """The call's `SpeculationConfig`, and its other keywords. None if it is not to be converted."""
    arguments = Arguments(kwargs, model.generation_config)
    if (names := other_drafters(arguments)) not in ([_MODEL], [LOOKUP], [MTP]):
        return None
    if isinstance(kwargs.get(_MODEL), Eagle3Head):
        raise TypeError(
            "transformers cannot draft with an `Eagle3Head`. Pass it as `speculate`, not `assistant_model`."
        )
    if _stays(arguments, next(map(len, main_input(model, args, kwargs).values()), 1)):
        return None
    value = arguments.take(names[0])
    if names == [_MODEL]:
        fits = isinstance(value, GenerationMixin) and not draft_misfit(value, model)
        return (SpeculationConfig(value), arguments.kwargs) if fits else None
    arguments.set(names[0], None)
    if names == [MTP]:
        return SpeculationConfig(source=MTP), arguments.kwargs
    return (
        (SpeculationConfig(most=value, source=LOOKUP), arguments.kwargs) if type(value) is int and value > 0 else None
    )
