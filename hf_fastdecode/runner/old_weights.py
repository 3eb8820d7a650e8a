"""The weights as a hooked step has used them, for a rerun of that step.

A tensor that a hook gives new `data` leaves its old values here. A write in place leaves none, and can only be noticed:
by PyTorch's version counters, or by a checksum where those miss it, as they do through `.data`.
"""

import operator
from typing import NamedTuple

import torch
from torch import nn

from ..model.shadow import Shadow
from ..model.snapshot import Snapshot
from ..ops.checksum import Checksum
from .graph_runner import GraphRunner

_OVERWRITTEN = (
    "A hook has done something after which a replayed step must start again, such as using the cache, but a weight "
    "that the step had used has been overwritten. Assign a new tensor to its `data`, or patch with fast_forward=False."
)
_VERSION = operator.attrgetter("_version")


def _counted(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if type(each) is nn.Parameter and not each.is_inference()]


class _Piece(NamedTuple):
    """What a piece of the graph reads."""

    tensors: list[torch.Tensor]
    counted: list[torch.Tensor]
    versions: list[int]  # of those, when it last read them


class OldWeights:
    """For one call. A checksum in each step would double its time, so there is one, at the start.

    A weight whose version then rises gets one of its own, before a piece reads it.
    """

    def __init__(self, graphs: GraphRunner) -> None:
        tensors, self._checksum, self._backend = graphs.guards.tensors, graphs.state.checksum, graphs.backend
        with torch._C.DisableTorchFunctionSubclass():
            self._old = {id(each): each.data for each in tensors}
        self._tensors, self._sums = tensors, self._checksum.sums([self._old[id(x)] for x in tensors], self._backend)
        self._versions = {id(each): each._version for each in _counted(tensors)}  # at each one's latest checksum
        self._rewritten: dict[int, tuple[Checksum, torch.Tensor]] = {}
        self._pieces: list[_Piece] = []
        self._used: list[_Piece] = []  # in this step

    def follow(self, scopes: list[Snapshot]) -> None:
        self._pieces = [_Piece(each.tensors, _counted(each.tensors), []) for each in scopes]

    def note(self, index: int) -> None:
        """Records the versions of the weights that this piece of the graph is about to read."""
        if not index:
            self._used.clear()
        piece = self._pieces[index]
        if (versions := list(map(_VERSION, piece.counted))) != piece.versions:
            piece = self._pieces[index] = piece._replace(versions=versions)
            for key, version in zip(map(id, piece.counted), versions, strict=True):
                if self._versions.get(key, version) != version:
                    checksum = self._rewritten[key][0] if key in self._rewritten else Checksum()
                    self._rewritten[key] = checksum, checksum.sums([self._old[key]], self._backend)
                    self._versions[key] = version
        self._used.append(piece)

    def _were_overwritten(self) -> bool:
        if any(list(map(_VERSION, each.counted)) != each.versions for each in self._used):
            return True
        used = {id(each) for piece in self._used for each in piece.tensors if type(each) is nn.Parameter}
        changed = self._checksum.changed([self._old[id(each)] for each in self._tensors], self._backend, self._sums)

        def differs(key: int) -> bool:
            if key not in self._rewritten:
                return self._old[key].data_ptr() in changed
            checksum, sums = self._rewritten[key]
            return bool(checksum.changed([self._old[key]], self._backend, sums))

        return any(map(differs, used & self._old.keys()))

    def give_to(self, shadow: Shadow) -> None:
        """In place of the tensors whose `data` has been replaced. Raises `RuntimeError` if some are lost."""
        if self._were_overwritten():
            raise RuntimeError(_OVERWRITTEN)
        for table in (each for x in shadow.copies.values() for each in (x._parameters, x._buffers, vars(x))):
            for name, tensor in list(table.items()):
                old = self._old.get(id(tensor)) if type(tensor) in (torch.Tensor, nn.Parameter) else None
                if old is not None and not tensor.is_set_to(old):
                    table[name] = old
