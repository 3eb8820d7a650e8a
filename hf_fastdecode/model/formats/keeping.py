"""Keeps a checkpoint's weights packed for the length of a call.

Meanwhile each quantised layer has a forward of ours, and compressed-tensors' hook does not expand the model. So the
analysis, the model's own prefill and an eager forward all leave the weights as they are. When the model's last call
has ended, the layers get their own forwards back. If any one cannot be read, none is touched, and the reason is kept.
"""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...fallbacks import Code, Fallback
from ...hf import quantisers
from ...ops.linear import Format, Layer
from ..wrappers import is_compiled
from . import compressed_tensors, deferring, experts, forwards, repacking
from .reading import Reader, Unreadable
from .weights import Packed, dequantised

_ABSENT = object()


class Storage(NamedTuple):
    """All but its tensors that a linear layer's forward depends on."""

    format: Format | None = None
    has_zeros: bool = False
    is_reordered: bool = False


class _Reading(NamedTuple):
    """What a linear layer was found to be. Reading every layer in each call would take as long as three steps."""

    state: Any  # of its tensors then
    storage: Storage
    weight: Packed | None = None  # for the models that read a layer's weight, which stock would have expanded


_kept: dict[nn.Module, "_Kept"] = {}  # while they have calls
_has_layers: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()  # at a model's first call
_readings: "weakref.WeakKeyDictionary[nn.Module, _Reading]" = weakref.WeakKeyDictionary()
_compared: set[Any] = set()  # kinds of layer that we dequantise as their library does


def storage_of(module: nn.Module) -> Storage | None:
    """Of a linear layer that has our forward."""
    is_ours = forwards.forward_of(module) is forwards.linear_forward
    return _readings[module].storage if is_ours and module in _readings else None


def fallback_for(model: nn.Module) -> Fallback | None:
    """Why the model's quantised layers run their library's code, and cannot be replayed."""
    kept = _kept.get(model)
    if kept is not None and (kept.fallback or _has_layers[model] or quantisers.has_readable_method(model)):
        return kept.fallback
    return quantisers.fallback_for(model)


def asks_for_fp8_inputs(model: nn.Module) -> bool:
    return model in _kept and _kept[model].has_fp8_inputs


def _compare(reader: Reader, module: nn.Module, layer: Layer) -> None:
    """Once a process, in case a release of the library stores its weights otherwise."""
    assert layer.quantisation is not None
    format, scales, *others = layer.quantisation
    if (key := (type(module), format, scales.dtype, *(each is None for each in others))) in _compared:
        return
    try:
        theirs = reader.dequantise(module)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise Unreadable(f"this release of the library has another interface ({error})") from error
    if theirs is not None:
        ours = dequantised(layer, theirs.dtype)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=2**-6, atol=0):
            raise Unreadable("the library gives its weights other values")
    _compared.add(key)


def _reading_of(reader: Reader, module: nn.Module, dtype: torch.dtype) -> _Reading:
    tensors = [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
    state = [dtype, *((x.data_ptr(), x.dtype, x.is_inference() or x._version) for x in tensors)]
    if (reading := _readings.get(module)) is None or reading.state != state:
        layer, reading = forwards.read(module), _Reading(state, Storage())
        if (how := layer.quantisation) is not None:
            _compare(reader, module, layer)
            weight = Packed(layer, dtype, forwards.LiveLayer(module)) if reader is compressed_tensors else None
            reading = _Reading(state, Storage(how.format, how.zeros is not None, layer.is_reordered), weight)
        _readings[module] = reading
    return reading


class _Kept:
    def __init__(self, model: Any) -> None:
        self.calls, self.has_fp8_inputs, self._dtype = 0, False, model.dtype
        self.fallback: Fallback | None = None
        self._changes: list[tuple[dict[str, Any], str, Any, Any]] = []  # a table, a name, our value, and the one before
        modules = dict(model.named_modules())
        self._expansion = deferring.resume(model, modules.values())
        try:
            for name, module in modules.items():
                self._keep(name, module)
        except BaseException as error:
            self.restore()
            if not isinstance(error, Unreadable):
                raise
            self.fallback = Fallback(Code.WEIGHTS, *error.args)
        else:
            self._expansion = self._expansion or deferring.defer(model)

    def _change(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        table = vars(module)
        for name, value in attributes.items():
            self._changes.append((table, name, value, table.get(name, _ABSENT)))
            table[name] = value

    def _keep(self, name: str, module: Any) -> None:
        if is_compiled(module):
            raise Unreadable(f"`{name or 'forward'}` has been compiled, and so the quantised layers run their own code")
        reader = forwards.reader_of(module)
        runs_own_code = reader is not None and (reader.has_own_forward(module) or bool(forwards.forward_of(module)))
        if type(module._parameters) is not dict:
            self._change(module, compressed_tensors.without_offloading(module))
        try:
            if experts.are_packed(module):
                formats = [
                    x.quantisation and x.quantisation.format for x in map(forwards.checked, experts.read(module)[:2])
                ]
                self._change(module, {"forward": types.MethodType(forwards.experts_forward, module)})
            elif reader is None:
                return
            elif not runs_own_code:
                raise Unreadable("its `forward` has been replaced, as for offloading", "load it onto one GPU")
            else:
                _, storage, weight = _reading_of(reader, module, self._dtype)
                formats, forward = [storage.format], types.MethodType(forwards.linear_forward, module)
                self._change(module, {"forward": forward} if weight is None else {"forward": forward, "weight": weight})
        except Unreadable as error:
            why, *remedy = error.args
            text = f"the kernels do not know how {reader.LIBRARY if reader else 'transformers'} stores `{name}`: {why}"
            raise Unreadable(text, *remedy) from None
        self.has_fp8_inputs = self.has_fp8_inputs or any(each and each.fp8_inputs for each in formats)

    def restore(self) -> None:
        """Leaves what somebody else has changed meanwhile."""
        while self._changes:
            table, name, ours, before = self._changes.pop()
            if table.get(name, _ABSENT) is ours and before is _ABSENT:
                del table[name]
            elif table.get(name, _ABSENT) is ours:
                table[name] = before
        if self._expansion is not None:
            self._expansion.release()


def leave_to_stock(model: nn.Module) -> None:
    """Gives the layers their own forwards until the running calls end, because stock is about to compile them."""
    with deferring.lock:
        if model in _kept:
            _kept[model].restore()


@contextlib.contextmanager
def keeping_packed(model: Any, *, may_repack: bool) -> Iterator[None]:
    """If it `may_repack`, experts that transformers has expanded on loading become packed again, and stay so."""
    with deferring.lock:
        if may_repack and model not in _kept:
            repacking.repack_once(model)
        if model not in _has_layers:
            _has_layers[model] = any(map(forwards.reader_of, model.modules()))
        kept = None
        if _has_layers[model] or repacking.was_repacked(model) or quantisers.has_readable_method(model):
            kept = _kept[model] = _kept.get(model) or _Kept(model)
            kept.calls += 1
    try:
        yield
    finally:
        with deferring.lock:
            if kept is not None:
                kept.calls -= 1
                if not kept.calls:
                    _kept.pop(model).restore()
