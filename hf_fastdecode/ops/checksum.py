"""Tells whether any value of some tensors has changed, also by a write that PyTorch's version counters miss."""

import hashlib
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

    def __call__(self, tensors: list[torch.Tensor], backend: str, started: torch.Tensor | None = None) -> bytes:
        """It waits for the device."""
        with torch._C.DisableTorchFunctionSubclass():
            if backend != "triton":
                return _on_the_host(tensors)
            if self._pieces is None:  # Other threads may have other streams, so this copy is waited for.
                spans = dict.fromkeys((each.data_ptr(), _extent(each)) for each in tensors)
                self._pieces = torch.from_numpy(np.concatenate([_pieces(*each) for each in spans])).to(
                    tensors[0].device
                )
        sums: Any = self.start() if started is None else started
        return hashlib.sha256(sums.cpu().numpy().data).digest()


def _on_the_host(tensors: list[torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for each in tensors:
        digest.update(each.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.digest()
