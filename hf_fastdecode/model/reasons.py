"""The sentences of `Run.reasons` about the forward."""

import inspect
from typing import Literal

from ..fallbacks import Code, Fallback, Unsupported

# What a call on the shared cache did not replay: some of its steps, or anything, because it had no decode step.
ReplayGap = Literal["eager steps", "no step"] | None

ONE_TOKEN = "No graph was replayed, because the call ended with its first token."
ON_CPU = "No graph was replayed, because the inputs are on cpu."

TRUST = "if that code has no side effects in Python, patch with `trust_code=True`"
_PLUMBING = ("torch", "hf_fastdecode", "contextlib")


def caller() -> str:
    """Names the innermost function that is running and is neither PyTorch's nor this package's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    if frame is None:
        return "the step"
    owner = frame.f_locals.get("self")
    return f"`{frame.f_code.co_name}`" if owner is None else f"`{type(owner).__name__}.{frame.f_code.co_name}`"


def ran_eagerly(cause: object, after_tokens: int = 0) -> str:
    start = f"After {after_tokens} tokens the" if after_tokens else "The"
    return f"{start} forward ran eagerly, on an ordinary cache, because {cause}."


def ran_without_graph(cause: Fallback | Unsupported) -> str:
    return f"Some steps ran eagerly, because {cause}."


def ran_in_python(modules: tuple[str, ...], cause: str) -> str:
    others = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return (
        f"The step was replayed in pieces, with Python between them for {named(modules[0])}{others}, because {cause}."
    )


def ran_on_the_whole_batch(cause: str) -> str:
    return f"Each step was replayed on stock's whole batch, because {cause}."


def named(module: str) -> str:
    return f"`{module}`" if module else "the model"


def prefilled_itself(cause: str) -> str:
    return f"The prefill ran through the model's own forward, padding included, because {cause}."


def mixes_rows(culprit: str) -> Fallback:
    example = "as a layer does that has one router or one scale for the whole batch"
    text = f"a row's result in {culprit} depends on the other rows, {example}"
    return Fallback(Code.STEP, text, "in torchao, use `granularity=PerRow()`")


def was_given(name: str) -> Fallback:
    remedy = "tokenise with `return_token_type_ids=False`, if the model needs none"
    return Fallback(
        Code.STEP, f"`{name}` was given, and the step reads it", remedy if name == "token_type_ids" else None
    )
