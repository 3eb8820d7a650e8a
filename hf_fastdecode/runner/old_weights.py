"""The weights as a hooked step has used them, for a rerun of that step.

A tensor that a hook gives new `data` leaves its old values here. A write in place leaves none, and can only be noticed:
by PyTorch's version counters, or by a checksum where those miss it, as they do through `.data`.
"""

import operator

import torch
from torch import nn

from ..model.shadow import Shadow
from ..model.snapshot import Snapshot
from .graph_runner import GraphRunner

_OVERWRITTEN = (
    "A hook has done something after which a replayed step must start again, such as using the cache, but a weight "
    "that the step had used has been overwritten. Assign a new tensor to its `data`, or patch with fast_forward=False."
)
_VERSION = operator.attrgetter("_version")


def _counted(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if type(each) is nn.Parameter and not each.is_inference()]


class OldWeights:
    """For one call. A checksum in each step would double its time, so there is one, at the start."""

    def __init__(self, graphs: GraphRunner) -> None:
        tensors, self._checksum, self._backend = graphs.guards.tensors, graphs.state.checksum, graphs.backend
        with torch._C.DisableTorchFunctionSubclass():
            self._memory = [each.data for each in tensors]
        pairs = zip(tensors, self._memory, strict=True)
        self._values = {id(each): (each, old) for each, old in pairs if type(each) in (torch.Tensor, nn.Parameter)}
        self._first_versions = {id(each): each._version for each in _counted(tensors)}
        self._sums = self._checksum.sums(self._memory, self._backend)
        self._pieces: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []  # all that each reads, and the counted
        self._used: list[tuple[list[torch.Tensor], list[torch.Tensor], list[int]]] = []  # in this step, with versions

    def follow(self, scopes: list[Snapshot]) -> None:
        self._pieces = [(each.tensors, _counted(each.tensors)) for each in scopes]

    def note(self, piece: int) -> None:
        """Records the versions of the weights that this piece of the graph is about to read."""
        if not piece:
            self._used.clear()
        tensors, counted = self._pieces[piece]
        self._used.append((tensors, counted, list(map(_VERSION, counted))))

    def _were_overwritten(self) -> bool:
        if any(list(map(_VERSION, counted)) != versions for _, counted, versions in self._used):
            return True
        changed = self._checksum.changed(self._memory, self._backend, self._sums)
        weights = (each for tensors, *_ in self._used for each in tensors if type(each) is nn.Parameter)
        # A weight whose version rose before this piece read it has a new checksum anyway, so that proves nothing.
        uncounted = (x for x in weights if x.is_inference() or x._version == self._first_versions.get(id(x)))
        return any(id(each) in self._values and self._values[id(each)][1].data_ptr() in changed for each in uncounted)

    def give_to(self, shadow: Shadow) -> None:
        """In place of the tensors whose `data` has been replaced. Raises `RuntimeError` if some are lost."""
        if self._were_overwritten():
            raise RuntimeError(_OVERWRITTEN)
        for table in (each for x in shadow.copies.values() for each in (x._parameters, x._buffers, vars(x))):
            for name, tensor in list(table.items()):
                if id(tensor) in self._values and not tensor.is_set_to(old := self._values[id(tensor)][1]):
                    table[name] = old
