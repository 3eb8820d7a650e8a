"""A model's step on the paged KV cache.

It runs the model's own code, on shallow copies of its modules that share the weights. In the copies, attention and
the rotary embedding go to one kernel, and some small layers to others. The model, its config and transformers'
registries stay as they are, so other threads and the model's own `forward` see nothing of this.
"""

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from .. import compat
from .attention import Attention, Geometry, Query
from .quirks import OUTSIDE_THE_STEP
from .reasons import Unsupported
from .wrappers import is_own_method

# Keywords that reach the attention function and mean nothing to it.
_IRRELEVANT = frozenset({"position_ids", "use_cache", "return_dict", "logits_to_keep", "encoder_attention_mask"})


class _NoCache(Cache):
    """Hands each new key and value on to the attention function. Its length is a tensor, which no graph can freeze."""

    def __init__(self, layers: list[Any], length: Callable[[], torch.Tensor | int]) -> None:
        super().__init__(layers=layers)
        self._length = length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return keys, values

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._length()


def _with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    copy = types.FunctionType(
        function.__code__, function.__globals__ | replacements, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _bias_by_distance(module: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """T5's bias for a query at the distance from which all keys get the same."""
    furthest = module.relative_attention_max_distance
    return module.compute_bias(1, furthest + 1, past_seen_tokens=furthest)


def _masked_window(module: Any) -> int | None:
    """The window of the mask that stock would build. It follows the config, also where that was changed later."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _by_token(vectors: torch.Tensor) -> torch.Tensor:
    """From (row, head, token, dim) to (token, head, dim). It copies nothing, since rows or tokens are one."""
    return vectors.transpose(1, 2).flatten(0, 1)


class Step(NamedTuple):
    """A decode step has (rows, 1) tokens, and a causal one (1, tokens)."""

    attend: Attention
    geometry: Geometry
    tokens: torch.Tensor
    positions: torch.Tensor | None
    length: torch.Tensor  # of stock's cache, padding included
    picks: torch.Tensor | None  # the tokens whose logits are wanted, if not all


class PatchedCopy:
    _step: Step  # that is running

    def __init__(self, model: Any, cache_key: str, *, with_kernels: bool) -> None:
        self._with_kernels, self._cache_key = with_kernels, cache_key
        self._caps = compat.attention_name(model.config) != "sdpa"  # transformers' SDPA path ignores `softcap`
        self._angles: tuple[torch.Tensor, torch.Tensor] | None = None
        self._encoded = torch.empty(1, 1, 1, 1, dtype=model.dtype, device=model.device)
        self._globals = {compat.ATTENTION_TABLE: compat.attention_table(self._attention), compat.ROTATE: self._rotate}
        self._rebound: dict[type, Any] = {}
        self._copies: list[nn.Module] = []
        self._model = self._copy(model)

    def close(self) -> None:
        """The copies refer to themselves, and would hold on to the weights until a garbage collection."""
        for each in (*self._copies, self):
            vars(each).clear()

    def _copy(self, module: nn.Module, own_name: str = "") -> Any:
        cls = type(module)
        copy: Any = object.__new__(cls)
        self._copies.append(copy)
        attributes = vars(copy)
        attributes.update({name: each for name, each in vars(module).items() if not is_own_method(module, name, each)})
        attributes.pop("forward", None)  # which the guards have found to do what the class's does
        attributes.update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        attributes["_modules"] = {
            name: child if child is None or name in OUTSIDE_THE_STEP else self._copy(child, name)
            for name, child in module._modules.items()
        }
        if cls not in self._rebound:
            forward = inspect.unwrap(cls.forward)
            attends = compat.ATTENTION_TABLE in forward.__code__.co_names
            self._rebound[cls] = _with_globals(forward, self._globals) if attends else None
        if self._rebound[cls] is not None:
            attributes["forward"] = types.MethodType(self._rebound[cls], copy)
        if self._with_kernels:
            from .fusions import fuse  # which imports Triton

            fuse(copy, own_name)
        if attributes.get("has_relative_attention_bias"):
            attributes["compute_bias"] = functools.partial(_bias_by_distance, module)
        return copy

    def _rotate(self, queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        rows = len(queries)
        self._angles = (cos.expand(rows, -1, -1).flatten(0, 1), sin.expand(rows, -1, -1).flatten(0, 1))
        return queries, keys

    def _attention(
        self,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: Any,
        scaling: float,
        softcap: float | None = None,
        position_bias: torch.Tensor | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        scaling, sliding_window = float(scaling), others.get("sliding_window")
        if "sliding_window" in others and others.pop("sliding_window") != _masked_window(module):
            raise Unsupported("the attention layers and the config disagree about the sliding window")
        for name, value in others.items():
            if name not in _IRRELEVANT and (isinstance(value, torch.Tensor) or value):
                raise Unsupported(f"the attention takes `{name}`, which the kernel does not know")
        step, layer = self._step, module.layer_idx
        if keys is self._encoded:
            if position_bias is not None and module.has_relative_attention_bias:
                raise Unsupported("the cross-attention has a position bias")
            layer, query = self._own_layers + layer, Query(_by_token(queries), None, None, scaling)
        else:
            cached_window = step.geometry.layers[layer].window
            if step.geometry.causal and sliding_window != cached_window:
                raise Unsupported("the cache has another sliding window than the attention layers")
            (cos, sin), self._angles = self._angles or (None, None), None
            query = Query(
                queries=_by_token(queries),
                keys=_by_token(keys),
                values=_by_token(values),
                scale=scaling,
                window=min(filter(None, (sliding_window, cached_window)), default=None),
                softcap=softcap if self._caps else None,
                bias=None if position_bias is None else position_bias[0, :, 0],
                cos=cos,
                sin=sin,
            )
        return step.attend(layer, query).unflatten(0, step.tokens.shape), None

    def __call__(self, step: Step) -> torch.Tensor:
        """Returns (tokens or picks, vocabulary) logits."""
        self._step, self._own_layers = step, sum(layer.grows for layer in step.geometry.layers)
        layers = [types.SimpleNamespace(keys=self._encoded, values=self._encoded)] * self._own_layers
        cache: Cache = _NoCache(layers, lambda: step.length)
        # transformers takes a mask of four dimensions as it is, and the kernel has its own.
        inputs: dict[str, Any] = {"input_ids": step.tokens, "attention_mask": self._encoded}
        if step.positions is not None:
            inputs["position_ids"] = step.positions
        if step.picks is not None:
            inputs["logits_to_keep"] = step.picks
        if self._model.config.is_encoder_decoder:
            cache = EncoderDecoderCache(cache, _NoCache(layers, lambda: 1))
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs.update(attention_mask=self._encoded, encoder_outputs=BaseModelOutput(self._encoded[0]))  # type: ignore[arg-type]
        return self._model(**inputs, **{self._cache_key: cache}, use_cache=True, return_dict=True).logits.flatten(0, 1)
