"""Implements transformers' attention interface for one step: checks each call, and gives the kernel a `Query`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...fallbacks import UnsupportedStep
from ...hf import attention_api
from ..attention import Query, Vectors
from ..observations import Observations
from ..reasons import caller
from ..step import Step, Weights
from ..wrappers import foreign_author
from . import mla, variants
from .masks import Rule
from .stand_ins import Opaque, Stored, meaning_of
from .variants import Variant, unobserved

_MODELLED = ("dropout", "scaling", "softcap", "s_aux", "position_bias", "sliding_window", "is_causal")
_HARMLESS = ("position_ids", "output_attentions")
_WIDEST_HEAD, _WIDEST_TAIL = 512, 64


def by_token(vectors: torch.Tensor) -> torch.Tensor:
    """From (row, head, token, dim) to (token, head, dim). It copies nothing, since rows or tokens are one."""
    return vectors.transpose(1, 2).flatten(0, 1)


def _is_set(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or bool(value)


def _scale(queries: torch.Tensor, keywords: dict[str, Any]) -> float:
    return queries.shape[3] ** -0.5 if keywords.get("scaling") is None else float(keywords["scaling"])


class AllStored(Exception):
    """Ends a prefill step of which no logits are wanted. What would follow reaches nothing else."""


class _Call(NamedTuple):
    layer: int
    is_cross: bool
    is_latent: bool


class Attending:
    def __init__(self, step: Step, observations: Observations, vectors: Callable[[Any], Vectors], padding: str) -> None:
        """`padding` names the decoder's mask."""
        self._step, self._observations, self._vectors, self._padding = step, observations, vectors, padding
        self._own_layers = sum(layer.grows for layer in step.layers or ())
        self._calls: list[_Call] = []
        self._stored: weakref.WeakSet[Stored] = weakref.WeakSet()  # so that lazy keys go with their layer
        self.biases: list[torch.Tensor] = []  # position biases that depend only on the distance, as T5's do
        self._encoder_masks: set[str | None] = set()

    def _variant(self, name: str, eager: Any, module: Any, queries: torch.Tensor, heads: int, **keywords: Any) -> Any:
        function = attention_api.attention_named(name) or eager
        if function is not eager and (culprit := foreign_author(function)) is not None:
            raise UnsupportedStep(f"the attention implementation {name!r} is `{culprit}`", "use transformers' own")
        for keyword in attention_api.keywords_read_by(function).intersection(keywords).difference(_MODELLED, _HARMLESS):
            if _is_set(keywords[keyword]):
                raise UnsupportedStep(f"the attention takes `{keyword}`, which the kernel does not know")
        if keywords.get("dropout"):
            raise UnsupportedStep(f"{caller()} draws random numbers for its dropout", "call `model.eval()`")
        keywords = {key: keywords[key] for key in _MODELLED if key in keywords}
        scalars = [type(value) if isinstance(value, torch.Tensor) else repr(value) for value in keywords.values()]
        plain = [each for key, each in vars(module).items() if type(each) in (bool, int, float) and key != "layer_idx"]
        key = (function, type(module), queries.shape[1::2], heads, *keywords, *scalars, *plain)
        if key not in self._observations.attention_variants:
            # Flash and flex attention take no float32 or compile. They compute what the eager function does.
            is_fused = attention_api.is_fused_attention(function)
            scale = _scale(queries, keywords)
            with unobserved():
                found = variants.observe(eager if is_fused else function, module, queries, heads, scale, keywords)
            self._observations.attention_variants[key] = found._replace(
                gives_weights=found.gives_weights and not is_fused
            )
        return self._observations.attention_variants[key]

    def _check_cross_attention(self, mask: Any, module: Any, keywords: dict[str, Any]) -> None:
        rule = Rule(None, causal=False) if mask is None else meaning_of(mask)
        if not isinstance(rule, Rule) or rule.causal or rule.padding == self._padding:
            raise UnsupportedStep("the cross-attention has a mask that the kernel does not know")
        if keywords.get("position_bias") is not None and vars(module).get("has_relative_attention_bias", True):
            raise UnsupportedStep("the cross-attention has a position bias")
        self._encoder_masks.add(rule.padding)

    def _window(self, name: str, mask: Any, module: Any, layer: int, keywords: dict[str, Any]) -> dict[str, Any]:
        rule, step = meaning_of(mask), self._step
        if not isinstance(rule, Rule) or rule.padding != self._padding:
            raise UnsupportedStep(
                f"{caller()} has a mask that is neither full, sliding nor chunked, or ignores padding"
            )
        # Without padding, stock leaves a causal mask out and goes by the module.
        if not rule.causal or (step.causal and not getattr(module, "is_causal", True)):
            raise UnsupportedStep("the attention is not causal")
        ignores_mask = attention_api.is_flash_attention(attention_api.attention_named(name))
        if ignores_mask and not rule.chunked and keywords.get("sliding_window") != rule.window:
            raise UnsupportedStep("the attention layers and the config disagree about the sliding window")
        cached = rule.window if step.layers is None else step.layers[layer].window
        if cached != rule.window and (step.causal or (rule.chunked and cached is not None)):
            raise UnsupportedStep("the cache has another window than the attention mask")
        return {"window": min(filter(None, (rule.window, cached)), default=None), "chunked": rule.chunked}

    def _bias(self, bias: torch.Tensor | None) -> torch.Tensor | None:
        if bias is not None and (self._step.causal or not any(bias is each for each in self.biases)):
            raise UnsupportedStep("the attention has a position bias that the kernel does not know")
        return None if bias is None else bias[0, :, 0]

    def _check_shapes(self, layer: int, queries: torch.Tensor, new: tuple[torch.Tensor, ...]) -> int:
        """The kernel reads by address, so any other shape is refused. Returns the size of a head in the cache."""
        rows, tokens = self._step.tokens.shape
        heads, dim = new[0].shape[1::2] if new else (1, queries.shape[3])
        if self._step.layers is not None:
            heads, dim = self._step.layers[layer][:2]
        fits = queries.shape[::2] == (rows, tokens) and queries.shape[1] % heads == 0 and dim <= queries.shape[3]
        if not fits or dim > _WIDEST_HEAD or any(each.shape != (rows, heads, tokens, dim) for each in new):
            raise UnsupportedStep(f"the attention kernel takes keys and values of one size, up to {_WIDEST_HEAD}")
        return dim

    def _check_mla_shapes(self, layer: int, queries: torch.Tensor, new: tuple[torch.Tensor, ...], size: int) -> None:
        """`size` is that of a query's part without RoPE, which is multiplied with the latents."""
        (rows, tokens), rank, tail = self._step.tokens.shape, new[0].shape[3], queries.shape[3] - size
        shapes = (queries.shape[::2], *(each.shape for each in new))
        fits = shapes == ((rows, tokens), (rows, 1, tokens, rank), (rows, 1, tokens, tail))
        if self._step.layers is not None:
            cached = self._step.layers[layer]
            fits &= (cached.heads, cached.latent, cached.dim) == (1, rank, rank + tail)
        if not fits or rank > _WIDEST_HEAD or not 0 < tail <= _WIDEST_TAIL:
            raise UnsupportedStep(f"the attention kernel takes one head of latents, of up to {_WIDEST_HEAD} dims")

    def _operands(self, layer: int, queries: Any, stored: Stored) -> tuple[Vectors, Vectors | None, Vectors | None]:
        if stored.expansion and stored.new:
            self._check_mla_shapes(layer, queries, stored.new, stored.expansion[0].shape[1])
            plain = (mla.absorbed(queries, stored.expansion[0]), *stored.new)
            return tuple(Vectors(by_token(each)) for each in plain)  # type: ignore[return-value]
        dim = self._check_shapes(layer, queries, stored.new or ())
        keys, values = map(self._vectors, stored.new) if stored.new else (None, None)
        return self._vectors(queries[..., :dim] if dim < queries.shape[3] else queries), keys, values

    def __call__(
        self, name: str, eager: Any, module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any, **kw: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`name` is the config's for its attention, and `eager` the function of the model's file."""
        stored, step = meaning_of(keys), self._step
        if not isinstance(stored, Stored) or stored is not meaning_of(values):
            raise UnsupportedStep(f"{caller()} attends to other keys and values than those of the cache")
        if step.form.has_own_cache:
            raise UnsupportedStep(f"{caller()} attends to a cache that other layers use in a way of their own")
        layer = stored.layer + self._own_layers * (stored.new is None)
        operands = self._operands(layer, queries, stored)
        heads = keys.shape[1] if stored.new else queries.shape[1] // getattr(module, "num_key_value_groups", 1)
        variant: Variant = self._variant(name, eager, module, queries, heads, **kw)
        if stored.new is None:
            self._check_cross_attention(attention_mask, module, kw)
            own: dict[str, Any] = {}
        else:
            own = self._window(name, attention_mask, module, layer, kw) | {"bias": self._bias(kw.get("position_bias"))}

        records = variant.gives_weights and "output_attentions" in dict(step.form.asks)
        query = Query(
            *operands,
            scale=_scale(queries, kw),
            softcap=kw["softcap"] if variant.caps else None,
            sinks=kw["s_aux"] if variant.has_sinks else None,
            is_stored=stored in self._stored,
            record=len(self._calls) if records else None,
            latent=stored.expansion[0].shape[2] if stored.expansion else 0,
            **own,
        )
        self._calls.append(_Call(stored.layer, stored.new is None, stored.expansion is not None))
        self._stored.add(stored)
        with torch._C.DisableTorchFunction():
            out = step.attend(layer, query)
        if (
            step.picks is not None
            and not len(step.picks)
            and len({each.layer for each in self._calls}) == self._own_layers
        ):
            raise AllStored
        if stored.expansion:
            out = mla.as_values(out, stored.expansion[1])
        elif padding := queries.shape[3] - out.shape[2]:
            out = torch.nn.functional.pad(out, (0, padding))
        out = out.unflatten(0, step.tokens.shape)
        if query.record is None:
            return out, None
        weights = Weights(query.record, stored.layer, stored.new is None, queries.shape[1], query.dtype)
        return out, Opaque("the attention weights", weights, (*queries.shape[:3], step.stated_length), out)

    @property
    def is_latent(self) -> bool:
        kinds = {each.is_latent for each in self._calls}
        if len(kinds) > 1:
            raise UnsupportedStep("only some of the attention layers are latent")
        return True in kinds

    def finish(self, updated: list[int]) -> str | None:
        """Checks that the step has used the cache as it is laid out. Returns the name of the encoder's mask."""
        if self._step.form.has_own_cache:
            return None
        own, cross = ({each.layer for each in self._calls if each.is_cross == kind} for kind in (False, True))
        counts = (len(own), len(cross))
        if self._step.layers is not None:
            counts = (self._own_layers, len(self._step.layers) - self._own_layers)
        layouts = (sorted(updated), sorted(own), sorted(cross))
        if not (own or self._step.form.recurrence or self._step.form.reads_model) or layouts != tuple(
            list(range(count)) for count in (counts[0], *counts)
        ):
            raise UnsupportedStep("the step does not update and attend to each layer of the cache, once")
        if len(self._encoder_masks) > 1:
            raise UnsupportedStep("the cross-attention has a mask that the kernel does not know")
        return next(iter(self._encoder_masks), None)
