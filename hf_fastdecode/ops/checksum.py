"""Tells whether any value of some tensors has changed, also by a write that PyTorch's version counters miss."""

import hashlib
import itertools
from typing import Any

import numpy as np
import torch

_PIECE = 2**19  # bytes, for one program


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _pieces(address: int, size: int) -> np.ndarray:
    edges = np.unique(np.r_[0, np.arange(-address % 16, size, _PIECE), size])
    return np.stack([address + edges[:-1], np.diff(edges)], 1)


class Checksum:
    """It holds only the tensors' addresses, so each call must be given the same tensors."""

    def __init__(self) -> None:
        self._pieces: torch.Tensor | None = None

    def start(self) -> torch.Tensor | None:
        """Queues the kernel, if it has run before. The tensors' memory must still be there."""
        if self._pieces is None:
            return None
        from ..kernels.launch import LARGE, Launch  # which import Triton
        from ..kernels.model.checksum import checksum

        sums = self._pieces.new_empty(len(self._pieces))
        Launch(checksum, sums.device, (len(sums), 1), size=LARGE)(self._pieces, sums)
        return sums

    def sums(self, tensors: list[torch.Tensor], backend: str) -> Any:
        """One for each piece of the tensors. Only the first call waits for the device."""
        with torch._C.DisableTorchFunctionSubclass():
            if backend != "triton":
                return torch.tensor(list(map(_on_the_host, tensors)), device="cpu")
            if self._pieces is None:  # Other threads may have other streams, so this copy is waited for.
                spans = dict.fromkeys((each.data_ptr(), _extent(each)) for each in tensors)
                pieces = np.concatenate([_pieces(*each) for each in spans])
                self._pieces = torch.from_numpy(pieces).to(tensors[0].device)
        return self.start()

    def __call__(self, tensors: list[torch.Tensor], backend: str, started: torch.Tensor | None = None) -> bytes:
        """It waits for the device."""
        sums = self.sums(tensors, backend) if started is None else started
        return hashlib.sha256(sums.cpu().numpy().data).digest()

    def changed(self, tensors: list[torch.Tensor], backend: str, before: torch.Tensor) -> set[int]:
        """The addresses of those that no longer have these `sums`."""
        differs = (self.sums(tensors, backend) != before).cpu().numpy()
        if backend != "triton" or self._pieces is None:
            return {each.data_ptr() for each in itertools.compress(tensors, differs)}
        starts = self._pieces[:, 0].cpu().numpy()[differs]
        return {at for x in tensors if (((at := x.data_ptr()) <= starts) & (starts < at + _extent(x))).any()}


def _on_the_host(tensor: torch.Tensor) -> int:
    digest = hashlib.sha256(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data).digest()
    return int.from_bytes(digest[:7], "little")
