"""Keeps a checkpoint's weights packed for the length of a call.

Meanwhile each quantised layer has a forward of ours, and compressed-tensors' hook does not expand the model. So the
analysis, the model's own prefill and an eager forward all leave the weights as they are. When the model's last call
has ended, it is as it was before. If any one layer cannot be read, no layer is touched, and the reason is kept.
"""

import contextlib
import contextvars
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ...fallbacks import Code, Fallback
from ...hf import experts_api, quantisers
from ...ops import backend
from ...ops.experts import experts_for
from ...ops.linear import Format, Layer, unreadable
from ..wrappers import is_compiled
from . import compressed_tensors, experts, fine_grained, gptq, repacking
from .reading import Reader, Unreadable
from .weights import Packed, dequantised

_READERS: tuple[Reader, ...] = (compressed_tensors, fine_grained, gptq)
_ABSENT = object()

_lock = threading.RLock()
_kept: dict[nn.Module, "_Kept"] = {}  # while they have calls
_is_inside = contextvars.ContextVar("hf_fastdecode_keeps_packed", default=False)
_agreeing: set[Any] = set()  # ways of storing weights that were found to be read as their library reads them
_with_layers: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()  # at a model's first call
_known: "weakref.WeakKeyDictionary[nn.Module, _Known]" = weakref.WeakKeyDictionary()


class _Known(NamedTuple):
    """What reading a linear layer has shown. Reading every layer in each call would take as long as three steps."""

    state: Any  # of its tensors then
    storage: tuple[Format | None, bool, bool]  # and whether it has zero points, and reordered inputs
    weight: Packed | None  # for the models that read a layer's weight, which stock would have expanded


def _reader_of(module: nn.Module) -> Reader | None:
    for each in _READERS:
        if each.owns(module):
            return each
    return None


def _checked(layer: Layer) -> Layer:
    if layer.quantisation is not None and (why := unreadable(layer)):
        raise Unreadable(why)
    return layer


def _read(module: Any) -> Layer:
    reader = _reader_of(module)
    assert reader is not None
    return _checked(reader.read(module))


def _linear_forward(module: nn.Module, input: torch.Tensor) -> torch.Tensor:
    layer = _read(module)
    return functional.linear(input, Packed(layer, input.dtype) if layer.quantisation else layer.weight, layer.bias)


def _experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if torch.is_grad_enabled():  # as in another thread's training step
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    kernels = experts_for(backend.choose(hidden_states.device).name if hidden_states.is_cuda else "torch")
    live, layer = top_k_index.new_ones(len(top_k_index)), experts.read(module)
    return experts.results_of_pairs(kernels, layer, None, hidden_states, top_k_index, top_k_weights, live).sum(0)


def forward_of(module: nn.Module) -> Any:
    """The function of ours that is the module's forward now, if any."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return function if function is _linear_forward or function is _experts_forward else None


def layer_of(module: nn.Module) -> Layer | None:
    """Of a linear layer that is being kept."""
    reader = _reader_of(module) if forward_of(module) is _linear_forward else None
    return None if reader is None else reader.read(module)


def storage_of(module: nn.Module) -> Any:
    """Of such a layer, all but its tensors that its forward depends on. None for any other module."""
    return _known[module].storage if forward_of(module) is _linear_forward and module in _known else None


def fallback_for(model: nn.Module) -> Fallback | None:
    """Why the model's quantised layers run their library's code, and cannot be replayed."""
    kept = _kept.get(model)
    if kept is not None and (kept.fallback or kept.has_layers or quantisers.has_readable_method(model)):
        return kept.fallback
    return quantisers.fallback_for(model)


def asks_for_fp8_inputs(model: nn.Module) -> bool:
    return model in _kept and _kept[model].has_fp8_inputs


def _compare(reader: Reader, module: nn.Module, layer: Layer) -> None:
    """Once a process, in case a release of the library stores its weights otherwise."""
    assert layer.quantisation is not None
    format, scales, *others = layer.quantisation
    if (key := (type(module), format, scales.dtype, *(each is None for each in others))) in _agreeing:
        return
    try:
        theirs = reader.dequantise(module)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise Unreadable(f"this release of the library has another interface ({error})") from error
    if theirs is not None:
        ours = dequantised(layer, theirs.dtype)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=2**-6, atol=0):
            raise Unreadable("the library gives its weights other values")
    _agreeing.add(key)


def _has_packed_experts(module: Any) -> bool:
    is_packed = "down_proj" in module._parameters and (quantisers.is_in_fp8(module) or repacking.holds_any(module))
    return is_packed and experts_api.chooses_experts(module) and "forward" not in vars(module)


class _Kept:
    def __init__(self, model: Any) -> None:
        self.calls, self.has_layers, self.has_fp8_inputs = 0, False, False
        self.fallback: Fallback | None = None
        self._undo: list[tuple[dict[Any, Any], Any, Any, Any]] = []  # a table, a key, our value, and the one before
        self._dtype, self._device = model.dtype, model.device
        try:
            for name, module in model.named_modules():
                self._keep(name, module)
        except BaseException as error:
            self.restore()
            if not isinstance(error, Unreadable):
                raise
            self.fallback = Fallback(Code.WEIGHTS, *error.args)
            return
        if (found := compressed_tensors.expanding_hook(model)) is not None:
            self._set(model._forward_pre_hooks, {found[0]: self._gated(found[1])})

    def _set(self, table: dict[Any, Any], changes: dict[Any, Any]) -> None:
        for key, value in changes.items():
            self._undo.append((table, key, value, table.get(key, _ABSENT)))
            table[key] = value

    def _keep(self, name: str, module: Any) -> None:
        if is_compiled(module):
            raise Unreadable(
                f"`torch.compile` cannot follow our forward of the quantised layers in `{name or 'the model'}`"
            )
        reader = _reader_of(module)
        is_the_library_s = reader is not None and reader.has_own_forward(module)
        if type(module._parameters) is not dict:
            self._set(vars(module), compressed_tensors.without_offloading(module))
        try:
            if _has_packed_experts(module):
                for each in map(_checked, experts.read(module)[:2]):
                    self.has_fp8_inputs |= each.quantisation is not None and each.quantisation.format.fp8_inputs
                self._set(vars(module), {"forward": types.MethodType(_experts_forward, module)})
            elif reader is not None:
                self._keep_linear(reader, module, is_the_library_s)
        except Unreadable as error:
            why, *remedy = error.args
            text = f"the kernels do not know how {reader.LIBRARY if reader else 'transformers'} stores `{name}`: {why}"
            raise Unreadable(text, *remedy) from None
        self.has_layers |= reader is not None

    def _know(self, reader: Reader, module: nn.Module) -> _Known:
        tensors = [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
        state = [self._dtype, self._device, *((id(x), x.is_inference() or x._version) for x in tensors)]
        if (known := _known.get(module)) is None or known.state != state:
            layer, reference = _checked(reader.read(module)), weakref.ref(module)
            if (how := layer.quantisation) is None:
                known = _Known(state, (None, False, False), None)
            else:
                _compare(reader, module, layer)
                weight = (
                    Packed(layer, self._dtype, lambda: _read(reference())) if reader is compressed_tensors else None
                )
                known = _Known(state, (how.format, how.zeros is not None, how.groups is not None), weight)
            _known[module] = known
        return known

    def _keep_linear(self, reader: Reader, module: nn.Module, is_the_library_s: bool) -> None:
        _, (format, *_), weight = self._know(reader, module)
        if not is_the_library_s:
            raise Unreadable("its `forward` has been replaced, as for offloading", "load it onto one GPU")
        self.has_fp8_inputs |= format is not None and format.fp8_inputs
        self._set(vars(module), {"forward": types.MethodType(_linear_forward, module)})
        if weight is not None:
            self._set(vars(module), {"weight": weight})

    def _gated(self, expand: Callable[..., Any]) -> Callable[..., Any]:
        def keep_packed(*args: Any) -> None:
            """A plain forward in another thread expands the model, as in stock."""
            if not _is_inside.get():
                self.restore()
                expand(*args)

        return keep_packed

    def restore(self) -> None:
        """Leaves what somebody else has changed meanwhile."""
        with _lock:
            while self._undo:
                table, key, ours, before = self._undo.pop()
                if table.get(key, _ABSENT) is ours and before is _ABSENT:
                    del table[key]
                elif table.get(key, _ABSENT) is ours:
                    table[key] = before


def leave_to_stock(model: nn.Module) -> None:
    """For the rest of its calls, since stock is about to compile its forward."""
    if (kept := _kept.get(model)) is not None:
        kept.restore()


@contextlib.contextmanager
def keeping_packed(model: Any, *, may_repack: bool) -> Iterator[None]:
    """If it `may_repack`, experts that transformers has expanded on loading become packed again, and stay so."""
    with _lock:
        has_repacked = repacking.has_repacked(model, may_begin=may_repack and model not in _kept)
        if model not in _with_layers:
            _with_layers[model] = any(map(_reader_of, model.modules()))
        if has_repacked or _with_layers[model] or quantisers.has_readable_method(model):
            kept = _kept[model] = _kept.get(model) or _Kept(model)
            kept.calls += 1
        else:
            kept = None
    token = _is_inside.set(_is_inside.get() or kept is not None)
    try:
        yield
    finally:
        _is_inside.reset(token)
        with _lock:
            if kept is not None:
                kept.calls -= 1
                if not kept.calls:
                    _kept.pop(model).restore()
