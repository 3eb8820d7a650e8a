"""The stand-ins that a step gets for its masks and its cache. Reading their values raises `UnsupportedStep`."""

import dataclasses
import types
from typing import Any

import torch
from transformers import Cache

from ...fallbacks import UnsupportedStep
from ..reasons import caller
from ..step import Step

METADATA = frozenset(
    {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point}
    | {getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")}
)


class Opaque(torch.Tensor):
    """A tensor with a shape and no values. `meaning` says what it stands for, and `what` names it in messages."""

    what: str
    meaning: Any
    masked: torch.Tensor | None

    @staticmethod
    def __new__(
        cls: type,
        what: str,
        meaning: Any,
        shape: tuple[int, ...],
        like: torch.Tensor,
        masked: torch.Tensor | None = None,
    ) -> "Opaque":
        """An encoder's mask knows the dummy output that it has `masked`."""
        self: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.what, self.meaning, self.masked = what, meaning, masked
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if function is torch.Tensor.to and not kwargs and args[1:] == (args[0].device,):
            return args[0]
        if function is torch.Tensor.view and args[1:] == (args[0].shape[0], -1) and args[0].ndim == 2:
            return args[0]
        if (
            function is torch.Tensor.__getitem__
            and getattr(args[0], "masked", None) is not None
            and args[1] == (..., None)
        ):
            return args[0].masked[..., :1]  # to multiply with that dummy, which the proof lets no result depend on
        if function is torch.nn.functional.pad and isinstance(meaning_of(args[0]), Stored):
            padding = (*args[1:], kwargs.get("pad"))[0]
            if len(padding) == 2 and padding[0] == 0 and not kwargs.get("value"):  # zeros add nothing to a score
                return args[0]
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        read = (each.what for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Opaque))
        what = next(read, "a mask or the cache")
        raise UnsupportedStep(f"{caller()} reads {what} itself, not through transformers' attention interface")


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Computes a lazy tensor, which a kernel cannot take."""
    return tensor.detach()


def meaning_of(value: Any) -> Any:
    return value.meaning if isinstance(value, Opaque) else None


@dataclasses.dataclass(eq=False)
class Stored:
    """One layer of the cache."""

    layer: int  # among those that hold keys
    new: tuple[torch.Tensor, torch.Tensor] | None  # the step's keys and values. None for cross-attention.
    expansion: tuple[torch.Tensor, torch.Tensor] | None = None  # (head, dim, latent), to keys and to values


def _keys_and_values(stored: Stored, shape: tuple[int, ...], like: torch.Tensor) -> tuple[Opaque, Opaque]:
    return Opaque("the cached keys", stored, shape, like), Opaque("the cached values", stored, shape, like)


class _CrossLayer(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise UnsupportedStep(f"{caller()} reads `{name}` of a layer of the cache")


class _Layers(dict):
    """Makes a cross-attention layer for any index that is asked for."""

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like

    def __missing__(self, layer: int) -> Any:
        keys, values = _keys_and_values(Stored(layer=layer, new=None), (1, 1, 1, 1), self._like)
        return self.setdefault(layer, _CrossLayer(keys=keys, values=values))

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Any:
        raise UnsupportedStep(f"{caller()} goes through the layers of the cache")


class StepCache(Cache):
    """Stores nothing, and passes new keys and values on to the attention.

    Its length is a tensor, because a graph would freeze a Python number.
    """

    layers: Any
    is_initialized, is_compileable = True, False

    def __init__(self, step: Step, like: torch.Tensor, *, across: bool = False) -> None:
        super().__init__(layers=[])
        self.layers, self.is_initialized = _Layers(like), step.tokens.shape[1] == 1  # as a prefill finds it
        self._length: torch.Tensor | int = 1 if across else step.length
        self._stated_length, self._recurrence = step.stated_length, step.form.recurrence
        self.updated: list[int] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = layer_idx if self._recurrence is None else self._recurrence.keyed.index(layer_idx)
        self.updated.append(layer)
        shape = (*keys.shape[:2], self._stated_length, *keys.shape[3:])
        return _keys_and_values(Stored(layer, (keys, values)), shape, keys)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedStep(f"{caller()} builds a mask in a way of its own")


class AlwaysUpdated(dict):
    """For an `EncoderDecoderCache` whose cross-attention has all its keys."""

    def get(self, layer: Any, default: Any = None) -> bool:
        return True

    def __missing__(self, layer: Any) -> bool:
        return True
