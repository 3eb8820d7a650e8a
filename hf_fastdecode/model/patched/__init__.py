"""A model's step on the paged KV cache.

It runs the model's own code, on shallow copies of its modules that share the weights. In the copies, attention and
experts go to the kernels, and masks and the cache are stand-ins. The model, its config and transformers' registries
stay as they are, so other threads and the model's own `forward` see nothing of this.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import EncoderDecoderCache

from ...fallbacks import UnsupportedStep
from ...hf import attention_api, experts_api, modeling_api
from ...hf.as_shipped import parameters_of
from .. import quirks, rope
from ..attention import Vectors
from ..code import code_of
from ..copies import shallow_copy
from ..details import fields_of
from ..formats import forwards
from ..guards import Guards
from ..heads import LAST, layers_of
from ..observations import Observations
from ..shadow import LEFT_ALONE, TABLES, Barred, refusing_changes
from ..step import Outputs, Step, call_with, keywords_of
from ..wrappers import is_own_method, liger_forward
from . import adapters, masks, mla, moe, rebinding
from .attending import AllStored, Attending, by_token
from .recurring import Recurring
from .stand_ins import AlwaysUpdated, Opaque, StepCache, meaning_of
from .variants import unobserved

if TYPE_CHECKING:
    from ..fusions import Fuser

_NEVER_FUSED = (nn.Linear, nn.Embedding, nn.Dropout, nn.Identity)


def _refuse_tower(name: str, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedStep(f"the step calls a {name}, which stands beside the decoder")


class PatchedCopy:
    # These exist only while a step runs.
    _step: Step
    _attending: Attending
    _masks: Iterator[int]
    _tapped: dict[int, torch.Tensor]
    _fuser: "Fuser | None" = None

    def __init__(self, model: Any, guards: Guards, cache_key: str, observations: Observations) -> None:
        self._guards, self._cache_key, self._observations = guards, cache_key, observations
        self._like = torch.empty(0, dtype=model.dtype, device=model.device)
        self.pinned: list[torch.Tensor] = []  # that stand in for buffers
        self._rebound: dict[Any, Any] = {}
        self._copies: dict[nn.Module, Any] = {}
        self._model = self._copy(model)
        if (decoder := self._copies.get(model.get_decoder())) is not None:
            vars(decoder)["forward"] = functools.partial(self._decode, decoder.forward)
        for index, layer in enumerate(map(self._copies.get, layers_of(model))):
            if layer is not None:
                vars(layer)["forward"] = functools.partial(self._tap, index, layer.forward)
        if (head := self._copies.get(model.get_output_embeddings())) is not None:
            vars(head)["forward"] = functools.partial(self._pick, head.forward)

    def close(self) -> None:
        """The copies refer to themselves, and would hold on to the weights until a garbage collection."""
        for each in (*self._copies.values(), self):
            vars(each).clear()

    def refusing_changes(self) -> contextlib.AbstractContextManager[None]:
        return refusing_changes(self._copies.values())

    def _copy(self, module: nn.Module) -> Any:
        if module in self._copies:
            return self._copies[module]
        if module in self._guards.barred:
            return Barred(module, self._guards)
        copy = self._copies[module] = shallow_copy(module)
        attributes = vars(copy)
        for name in attributes.keys() - LEFT_ALONE:
            if type(value := attributes[name]) in TABLES:
                attributes[name] = value.copy()
            elif is_own_method(module, name, value):
                del attributes[name]
        attributes.pop("forward", None)  # which the guards have found to do what the class's does
        attributes.update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        attributes.pop(modeling_api.HOOKS_INSTALLED, None)
        if module in self._guards.towers:
            attributes["named_children"] = tuple  # so that transformers hooks none of the model's own
            attributes["forward"] = functools.partial(_refuse_tower, type(module).__name__)
            return copy
        attributes["_modules"] = {
            name: None if child is None else self._copy(child) for name, child in module._modules.items()
        }
        self._rebind(module, copy)
        self._adapt(module, copy)
        return copy

    def _rebind(self, module: nn.Module, copy: Any) -> None:
        cls, attributes = type(module), vars(copy)
        if cls not in self._rebound:
            names = rebinding.methods_with_seams(code_of(cls))
            self._rebound[cls] = {name: rebinding.with_globals(getattr(cls, name), self._stand_in) for name in names}
        methods = dict(self._rebound[cls])
        if (known := liger_forward(module) or forwards.forward_of(module)) is not None:
            methods["forward"] = known
        attributes.update({name: types.MethodType(function, copy) for name, function in methods.items()})
        if (
            not module._modules
            and not module._buffers
            and not isinstance(module, _NEVER_FUSED)
            and not forwards.forward_of(module)
        ):
            function = methods.get("forward", cls.forward)
            attributes["forward"] = functools.partial(self._leaf, function, copy, len(self._copies))

    def _adapt(self, module: nn.Module, copy: Any) -> None:
        attributes = vars(copy)
        if module in self._guards.rope_modules:
            frequencies = rope.pinned(module, self._guards.rope_modules.index(module), self._observations)
            self.pinned += frequencies.values()
            attributes["_buffers"].update(frequencies)
            attributes["forward"] = types.MethodType(inspect.unwrap(type(module).forward), copy)
        if experts_api.chooses_experts(module):
            attributes["forward"] = functools.partial(self._moe, copy, ("experts", len(self._copies)))
        if hasattr(type(module), attention_api.EXPAND):
            attributes[attention_api.EXPAND] = functools.partial(mla.expanded, self._observations, copy)
        if hasattr(type(module), quirks.ADD_DEEPSTACK):
            attributes[quirks.ADD_DEEPSTACK] = adapters.add_deepstack
        if quirks.grows_its_table(module):
            attributes["forward"] = functools.partial(adapters.without_growing, self._like.device, copy.forward)
        if quirks.has_bias_by_distance(module):
            attributes["compute_bias"] = functools.partial(self._bias, copy)
        if type(module).__name__ in quirks.WRITTEN_OUT_ATTENTION:
            attributes["forward"] = functools.partial(adapters.through_the_interface, self._attend, copy)

    def _stand_in(self, name: str, value: Any) -> Any:
        if name == modeling_api.IS_COMPILING:  # so that it skips the checks that only warn, and read on the host
            return lambda: True
        if name == rebinding.SUPER:
            return functools.partial(rebinding.Super, self._stand_in)
        if name == attention_api.ATTENTION_TABLE:
            return attention_api.attention_table(self._attend)
        if (own := modeling_api.pytorch_version(value)) is not None:
            return functools.partial(self._recur, name, own)
        return functools.partial(self._rotate if name == modeling_api.ROTATE else self._mask, value)

    def _decode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (given := self._step.given) is not None:
            forward = functools.partial(call_with, forward, keywords_of(given, self._step.tokens.shape))
        outputs = forward(*args, **kwargs)
        if LAST in self._step.form.taps:
            self._tapped[LAST] = outputs[0]
        return outputs

    def _tap(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index in self._step.form.taps:
            self._tapped[index] = args[0] if args else kwargs["hidden_states"]
        return forward(*args, **kwargs)

    def _features(self, outputs: Any) -> list[torch.Tensor]:
        """By now the next norm's launch has computed each, so no fusion is lost."""
        tapped = [self._tapped.get(each, self._like) for each in self._step.form.taps]
        if any(each.shape[:-1] != self._step.tokens.shape for each in tapped):
            raise UnsupportedStep("the model's hidden states are not one vector for each token")
        return tapped

    def _pick(self, forward: Callable[..., Any], hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (picks := self._step.picks) is not None and not self._picks_itself(self._step):
            hidden = hidden.index_select(0 if self._step.form.has_token_rows else 1, picks)
        return forward(hidden, *args, **kwargs)

    def _picks_itself(self, step: Step) -> bool:
        """`logits_to_keep` chooses among a row's tokens, and cannot choose rows."""
        return "logits_to_keep" in parameters_of(type(self._model).forward) and not step.form.has_token_rows

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        return self._attending(*args, **kwargs)

    def _mask(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if create.__name__ == modeling_api.RECURRENT_MASK:
            return create(*args, **kwargs)
        with unobserved():
            return masks.stand_in(create, args, kwargs, self._step, self._observations, next(self._masks))

    def _bias(self, module: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._attending.biases.append(adapters.bias_by_distance(module))
        return self._attending.biases[-1]

    def _rotate(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fused = self._fuser.rotate(function, args, kwargs) if self._fuser else None
        return function(*args, **kwargs) if fused is None else fused

    def _moe(self, module: Any, key: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        add_up = self._fuser.add_up if self._fuser else lambda parts: parts.sum(0)
        return moe.moe_forward(self._step, self._observations, key, add_up, module, *args, **kwargs)

    def _recur(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kwargs = modeling_api.keywords_for(function, kwargs)
        fused = self._fuser.recurrent.apply(name, function, args, kwargs) if self._fuser else None
        return function(*args, **kwargs) if fused is None else fused

    def _leaf(self, function: Callable[..., Any], module: Any, index: int, *args: Any, **kwargs: Any) -> Any:
        fused = self._fuser.apply(function, module, index, args) if self._fuser and not kwargs else None
        return function(module, *args, **kwargs) if fused is None else fused

    def _padding(self, step: Step, name: str) -> Opaque:
        is_encoder_s = step.encoded is not None and not name.startswith("decoder_")
        shape = (len(step.tokens), 1 if is_encoder_s else step.stated_length)
        return Opaque(f"`{name}`", masks.Padding(name), shape, step.tokens, step.encoded if is_encoder_s else None)

    def _new_cache(self, step: Step) -> StepCache:
        return StepCache(step, self._like)

    def _with_cross_attention(self, step: Step, cache: StepCache) -> Any:
        if step.form.encoded is None:
            return cache
        both = EncoderDecoderCache(cache, StepCache(step, self._like, across=True))
        both.is_updated = AlwaysUpdated()
        return both

    def _inputs(self, step: Step, cache: StepCache) -> dict[str, Any]:
        prefix = "decoder_" * (step.form.encoded is not None)
        inputs = {f"{prefix}input_ids": step.tokens, self._cache_key: self._with_cross_attention(step, cache)}
        inputs |= {"use_cache": True, "return_dict": True, **dict(step.form.asks)}
        if step.form.has_keys:
            inputs[step.form.mask] = self._padding(step, step.form.mask)
        if step.positions is not None:
            inputs[f"{prefix}position_ids"] = step.positions
        if step.picks is not None and self._picks_itself(step):
            inputs["logits_to_keep"] = step.picks
        elif not step.causal and type(self._model).__name__ in quirks.DROPS_ITS_FIRST_LOGITS:
            inputs["logits_to_keep"] = 1
        if step.form.encoded is not None:
            fields = {"last_hidden_state": step.encoded}
            if any(field.name == "attention_mask" for field in dataclasses.fields(step.form.encoded.cls)):
                fields["attention_mask"] = self._padding(step, "encoder_outputs")
            inputs["attention_mask"] = self._padding(step, "attention_mask")
            inputs["encoder_outputs"] = step.form.encoded.cls(**fields)
        return inputs

    def _end(self, outputs: Any) -> None:
        """Is shown the model's output."""

    def _new_fuser(self, step: Step, backend: str) -> "Fuser":
        from ..fusions import Fuser  # which imports this package

        return Fuser(self._observations, step, backend)

    def __call__(self, step: Step, *, backend: str | None = None, others: dict[str, Any] | None = None) -> Outputs:
        """The fusions run on `backend`, and with None there are none. `others` are further inputs of the model."""
        inputs = self._inputs(step, cache := self._new_cache(step))
        fuser = self._fuser = None if backend is None else self._new_fuser(step, backend)
        vectors = fuser.vectors if fuser else lambda tensor: Vectors(by_token(tensor))
        self._step, self._attending = step, Attending(step, self._observations, vectors, step.form.mask)
        self._masks, self._tapped, recurring = itertools.count(), {}, None
        if step.form.recurrence is not None and step.states is not None:
            recurring = Recurring(step.form.recurrence, fuser.recurrent if fuser else step.states)
            cache.layers = recurring.layers()
        try:
            with (
                adapters.Capturable(step.tokens, checks=step.layers is None),
                fuser or contextlib.nullcontext(),
            ):
                outputs = self._model(**inputs, **others or {})
                logits = outputs.logits.flatten(0, 1)
                if step.picks is not None and len(logits) != len(step.picks):
                    raise UnsupportedStep("the model does not give the logits of just the tokens that it is asked for")
                details = {name: self._detail(outputs.get(name)) for name in fields_of(step.form)}
                if recurring is not None:
                    recurring.finish()
                self._end(outputs)
                features = [each.flatten(0, 1) for each in self._features(outputs)]
            return Outputs(logits, details, self._attending.finish(cache.updated), self._attending.is_latent, features)
        except AllStored:
            return Outputs(self._like.new_empty(0, 1), {}, None, self._attending.is_latent)
        finally:
            del self._step, self._attending, self._fuser, self._tapped

    def _detail(self, entries: Any) -> Any:
        if entries is None:
            return None
        return tuple(each if each is None else meaning_of(each) or each.contiguous() for each in entries)
