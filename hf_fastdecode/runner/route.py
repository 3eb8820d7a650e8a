"""Chooses a call's forward. `generate()` runs the route, and `explain()` describes it."""

import enum
from typing import NamedTuple

from ..fallbacks import Code, Fallback
from ..model import quirks
from ..model.spec import ModelSpec

LONGEST_MLA_PROMPT = 2048  # Attention on MLA's latents takes over three times the arithmetic.
LONGEST_WITHOUT_TENSOR_CORES = 1024  # where attention then takes about half as long as the GEMMs


class Kind(enum.Enum):
    PAGED = enum.auto()  # the engine prefills the prompts into pages, and replays the steps
    IMPORTED = enum.auto()  # the model prefills them, and the replayed steps read its KV cache
    GUIDED = enum.auto()  # paged, with the unconditional rows of `guidance_scale`
    STEPWISE = enum.auto()  # stock also prepares each step's inputs, and Python may run between a step's pieces
    EAGER = enum.auto()


class CallShape(NamedTuple):
    """As much of a call as its route depends on."""

    fallbacks: tuple[Fallback, ...]  # why its device or its inputs rule a replay out
    padded_length: int
    longest: int | None = None  # of its prompts, if they are of a kind that the engine can prefill
    ignores_padding: bool = False  # whether it has none, or none that would change a result if the step read the length
    has_tensor_cores: bool = True
    needs_pages: bool = False  # for a draft head, or because the prefix cache has seen most of its prompts


class Route(NamedTuple):
    kind: Kind
    fallbacks: tuple[Fallback, ...] = ()  # why it is not the kind before, unless the call's inputs make that plain


def slower_prefill(call: CallShape, spec: ModelSpec) -> Fallback | None:
    """Why the model would prefill these prompts more quickly than the engine."""
    if spec.step is not None and spec.step.is_latent and (call.longest or 0) > LONGEST_MLA_PROMPT:
        return Fallback(Code.LENGTH, "latent attention takes long ones more quickly once it has expanded them")
    if not call.has_tensor_cores and (call.longest or 0) > LONGEST_WITHOUT_TENSOR_CORES:
        return Fallback(Code.LENGTH, "PyTorch's attention takes long ones more quickly on this card")
    return None


def _prefill_fallback(call: CallShape, spec: ModelSpec, longest: int) -> Fallback | None:
    assert spec.step is not None
    if spec.step.reads_length and not call.ignores_padding:
        return Fallback(Code.STEP, "the step reads the length of the padded batch")
    if not call.needs_pages and (fallback := slower_prefill(call, spec)):
        return fallback
    if spec.rope_follows_length:
        return quirks.ROPE_FOLLOWS_LENGTH
    if longest >= spec.step.limits[0]:
        return Fallback(Code.LENGTH, "they reach its last position")
    steps, limit = spec.steps_until_limit(longest, call.padded_length)
    return None if steps > 0 else limit


def can_be_cut(fallbacks: tuple[Fallback, ...]) -> bool:
    """Whether the stepwise route may get round all of these."""
    return all(each.code in (Code.STEP, Code.OWN_CACHE) for each in fallbacks)


def choose_route(call: CallShape, spec: ModelSpec) -> Route:
    if fallbacks := (*spec.fallbacks, *call.fallbacks):
        return Route(Kind.STEPWISE if can_be_cut(fallbacks) else Kind.EAGER, fallbacks)
    if spec.step is None:
        return Route(Kind.STEPWISE)
    own = None if call.longest is None else _prefill_fallback(call, spec, call.longest)
    if call.longest is not None and not own and not spec.prefill_fallbacks:
        return Route(Kind.PAGED)
    if spec.has_barred_modules:  # which its own prefill may call, and must then give stock's rows
        return Route(Kind.STEPWISE)
    return Route(Kind.IMPORTED, (own,) if own else spec.prefill_fallbacks)
