"""Tells whether any value of some tensors has changed, also by a write that PyTorch's version counters miss."""

import hashlib

import numpy as np
import torch

from .devices import upload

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

    def __call__(self, tensors: list[torch.Tensor], backend: str) -> bytes:
        """It waits for the device."""
        with torch._C.DisableTorchFunctionSubclass():
            return self._on_the_device(tensors) if backend == "triton" else _on_the_host(tensors)

    def _on_the_device(self, tensors: list[torch.Tensor]) -> bytes:
        from ..kernels.launch import LARGE, Launch  # which import Triton
        from ..kernels.model.checksum import checksum

        if self._pieces is None:
            spans = dict.fromkeys((each.data_ptr(), _extent(each)) for each in tensors)
            self._pieces = upload(np.concatenate([_pieces(*each) for each in spans]), tensors[0].device)
        out = self._pieces.new_empty(len(self._pieces))
        Launch(checksum, out.device, (len(out), 1), size=LARGE)(self._pieces, out)
        return hashlib.sha256(out.cpu().numpy().data).digest()


def _on_the_host(tensors: list[torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for each in tensors:
        digest.update(each.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.digest()
