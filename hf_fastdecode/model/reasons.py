"""The sentences that say why a forward was not replayed."""

import inspect
from collections.abc import Sequence

ONE_TOKEN = "No graph was replayed, because the call ended with its first token."
ON_CPU = "No graph was replayed, because the inputs are on cpu."
EAGERLY = "ran eagerly"
UNCHECKED = "whose layers have not been checked"
_PLUMBING = ("torch", "hf_fastdecode", "contextlib")


def because(obstacles: Sequence[str]) -> str:
    return "; and because ".join(obstacles)


def caller() -> str:
    """Names the innermost function that is running and is neither PyTorch's nor this package's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    if frame is None:
        return "the step"
    owner = frame.f_locals.get("self")
    return f"`{frame.f_code.co_name}`" if owner is None else f"`{type(owner).__name__}.{frame.f_code.co_name}`"


class Unsupported(Exception):
    """The model's own code must run. Each argument is an obstacle, and completes "because ..."."""

    def __str__(self) -> str:
        return because(self.args)


class Inconclusive(Unsupported):
    """An obstacle of this call alone, which is not remembered."""


def ran_eagerly(cause: str, after_tokens: int = 0) -> str:
    start = f"After {after_tokens} tokens the" if after_tokens else "The"
    return f"{start} forward {EAGERLY}, on an ordinary cache, because {cause}."


def ran_without_graph(cause: str) -> str:
    return f"Some steps {EAGERLY}, because {cause}."


def prefilled_itself(cause: str) -> str:
    return f"The model's own forward took the prompts, with their padding, because {cause}."


def mixes_rows(culprit: str) -> str:
    example = "as a layer does that has one router or one scale for the whole batch"
    return f"a row's result in {culprit} depends on the other rows, {example} (in torchao, use `granularity=PerRow()`)"


def was_given(name: str) -> str:
    remedy = " (tokenise with `return_token_type_ids=False`, if the model needs none)"
    return f"`{name}` was given, and the step reads it" + remedy * (name == "token_type_ids")
