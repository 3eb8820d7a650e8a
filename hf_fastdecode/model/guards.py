"""What a survey of a model means for a call, and whether it still holds later in that call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..fallbacks import Fallback
from ..ops.device_profile import profile_of
from .formats import keeping
from .hooks import Hooked
from .snapshot import Snapshot
from .survey import OF_CALLS, Survey, process_settings


class Guards(Survey):
    @property
    def fallbacks(self) -> list[Fallback]:
        """Why the model must run its own forward, whichever modules its step uses."""
        may_not_matter = (
            each.code in OF_CALLS and self.barred.issuperset(where) for each, where in self._found.items()
        )
        return [] if all(may_not_matter) else self.all_fallbacks

    @property
    def is_plain(self) -> bool:
        """Whether the engine may prefill and step in its own way: no code of the user's would notice."""
        return not (self.hooked or self.has_trusted_code or self.fallbacks)

    @property
    def all_fallbacks(self) -> list[Fallback]:
        """Including those of `barred` modules, which matter only if the step calls them."""
        names = {module: name for name, module in self._model.named_modules()} if self._found else {}

        def where(modules: list[nn.Module]) -> str:
            first = f"`{names[modules[0]]}`" if names.get(modules[0]) else "the model"
            others = len(set(modules)) - 1
            return f"{first} (like {others} more)" if others else first

        return [each._replace(text=each.text.replace("{}", where(modules), 1)) for each, modules in self._found.items()]

    @property
    def precision(self) -> torch.dtype:
        """That of a step's products. In a float32 model a quantised layer may still round its inputs."""
        dtype = self.autocast or self._model.dtype
        if dtype != torch.float32 and keeping.asks_for_fp8_inputs(self._model) and profile_of(self._device).has_fp8:
            return torch.float8_e4m3fn
        return torch.bfloat16 if self._is_quantised and dtype == torch.float32 else dtype

    def writes(self) -> int:
        """As PyTorch counts them. It misses those through `.data`."""
        with torch._C.DisableTorchFunctionSubclass():
            return sum(each._version for each in self.tensors if not each.is_inference())

    def serve(self, model: Any, device: torch.device, *, trust: bool) -> bool:
        """Whether they hold for another thread's call too. Not if that has run an encoder, whose hooks do anything."""
        is_same = (model, device, trust) == (self._model, self._device, self._trust) and not self.towers
        return is_same and not (self._found or self.hooked) and self.has_same_settings()

    def is_untouched(self, device: torch.device, *, trust: bool) -> bool:
        """Whether new guards would be the same as these. It needs `watch`."""
        is_alike = (device, trust) == (self._device, self._trust) and self.is_plain and not self.barred
        return is_alike and self._snapshot is not None and self._snapshot.is_current() and self.has_same_settings()

    def still_hold(self) -> bool:
        """Quick while nothing was touched. Otherwise the model is looked over again."""
        assert self._snapshot is not None
        if self._snapshot.is_current() and self.has_same_settings():
            return True
        now = self.anew(watch=True)
        is_cut = all(self.hooked.get(module, Hooked()).covers(each) for module, each in now.hooked.items())
        if now.state != self.state or now.fallbacks or not is_cut:
            return False
        self._snapshot, self._watched, self._codes = now._snapshot, now._watched, now._codes
        return True

    def anew(self, *, watch: bool = False, among_hooks: bool = False) -> "Guards":
        among_hooks |= self._among_hooks
        return Guards(self._model, self._device, watch=watch, trust=self._trust, among_hooks=among_hooks)

    @property
    def has_own_autocast(self) -> bool:
        """Whether a wrapper of the model's forward sets another than the caller has."""
        return self.autocast != (self._settings[0] or None)

    def callers_autocast(self) -> torch.autocast:
        """To look the model over from inside its forward."""
        return torch.autocast(self._device.type, self._settings[0] or None, bool(self._settings[0]))

    def has_same_settings(self) -> bool:
        return process_settings(self._device) == self._settings

    def snapshot_of(self, modules: Iterable[nn.Module]) -> Snapshot:
        """Of what these modules read, apart from their children and their code. It needs `watch`."""
        own = [self._watched[each] for each in modules if each in self._watched]
        containers, tensors = [each for x in own for each in x.containers], [each for x in own for each in x.tensors]
        return Snapshot(containers, tensors, {place: table for x in own for place, table in x.places.items()}, [])

    def snapshot_for_every_piece(self) -> Snapshot:
        """Of the code. Trusted code may read any module, so then it is of the whole model."""
        assert self._snapshot is not None
        return self._snapshot if self.has_trusted_code else Snapshot([], [], {}, self._codes)
