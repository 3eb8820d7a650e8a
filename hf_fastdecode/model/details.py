"""Hidden states and attention weights, for the calls that return them."""

import collections
import math
from typing import Any, NamedTuple

import torch

from ..cache.kv_cache import KVCache
from ..fallbacks import Code, Fallback, Unsupported
from .step import Form, Outputs, Weights

Details = dict[str, Any]  # of one forward, by the field of the model's output
_ROWS = -3  # the dimension of hidden states. Gemma 3n's have one more before it.


class Hidden(NamedTuple):
    leading: tuple[int, ...]
    width: int
    dtype: torch.dtype


Layout = dict[str, tuple[Hidden | Weights | None, ...] | None]


def asks_of(config: Any, inputs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """The keywords with which the model is asked for what the call returns."""
    names = ("output_attentions", "output_hidden_states") if config.return_dict_in_generate else ()
    values = {name: inputs.get(name) or True for name in names if getattr(config, name)}
    return tuple((name, tuple(each) if isinstance(each, list | set) else each) for name, each in values.items())


def fields_for(asks: tuple[tuple[str, Any], ...], is_encoder_decoder: bool) -> list[str]:
    fields = ["decoder_" * is_encoder_decoder + name.removeprefix("output_") for name, _ in asks]
    return fields + ["cross_attentions"] * ("decoder_attentions" in fields)


def fields_of(form: Form) -> list[str]:
    return fields_for(form.asks, form.encoded is not None)


def layout_of(outputs: Outputs, rows: int) -> Layout:
    def entry(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not name.endswith("hidden_states") or value.shape[_ROWS:-1] != (rows, 1):
            raise Unsupported(
                Fallback(
                    Code.OUTPUTS,
                    f"the model's `{name}` are not of the usual kind",
                    "leave them off unless you read them",
                )
            )
        return Hidden(tuple(value.shape[:_ROWS]), value.shape[-1], value.dtype)

    details: Details = outputs.details
    return {name: field and tuple(entry(name, each) for each in field) for name, field in details.items()}


def repeated(details: Details, count: int) -> Details:
    """Repeats each prompt's outputs for its `count` beams or samples."""

    def entry(name: str, value: torch.Tensor | None) -> torch.Tensor | None:
        return None if value is None else value.repeat_interleave(count, _ROWS if "hidden" in name else 0)

    return {name: field and tuple(entry(name, each) for each in field) for name, field in details.items()}


class Recorder:
    """Gives the attention kernel buffers for a replayed step's scores, and turns them into stock's outputs."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._weights = [each for field in layout.values() for each in field or () if isinstance(each, Weights)]
        self._groups: list[tuple[list[Weights], torch.Tensor]] = []

    def room_for_scores(self, kv: KVCache, length: int) -> list[torch.Tensor]:
        """For a step that brings stock's cache to this `length`. Attentions of one shape share a tensor."""
        own_layers, alike = sum(layer.grows for layer in kv.layers), collections.defaultdict(list)
        for each in self._weights:
            across = kv.imported[own_layers + each.layer].keys.shape[2] if each.is_cross else None
            alike[each.heads, across or min(length, kv.layers[each.layer].window or length), each.dtype].append(each)
        self._groups = [
            (members, torch.full((len(members), len(kv), heads, width + 1), -math.inf, device=kv.device).float())
            for (heads, width, _), members in alike.items()
        ]
        found = {
            each.record: part for members, scores in self._groups for each, part in zip(members, scores, strict=True)
        }
        return [found[index] for index in range(len(found))]

    def collect(self, hidden: torch.Tensor | None, padded_rows: int, rows: int) -> Details:
        """`hidden` holds the hidden states one after another, each with padding rows."""
        weights: dict[Weights, torch.Tensor] = {}
        for members, scores in self._groups:
            shares = scores.softmax(-1)[..., None, :-1].to(members[0].dtype).contiguous()
            weights.update(zip(members, shares, strict=True))
        rest = None if hidden is None else hidden.clone()

        def entry(value: Hidden | Weights | None) -> torch.Tensor | None:
            nonlocal rest
            if not isinstance(value, Hidden) or rest is None:
                return weights.get(value)  # type: ignore[arg-type]
            shape = (*value.leading, padded_rows, 1, value.width)
            own, rest = rest.tensor_split([math.prod(shape)])
            return own.view(shape).narrow(_ROWS, 0, rows).to(value.dtype).contiguous()

        return {name: field and tuple(map(entry, field)) for name, field in self._layout.items()}
