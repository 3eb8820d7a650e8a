"""Facts about devices, and moving settings there without synchronising, also while a graph is being captured."""

import functools
import math
import threading

import numpy as np
import torch

from .stage import Value

generator_lock = threading.Lock()  # held while a generator's state is read and then written


def global_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@functools.cache
def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"  # which builds a string each time


def capturing(device: torch.device) -> bool:
    return _is_cuda(device) and torch.cuda.is_current_stream_capturing()


def to_device(values: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    values = values.to(dtype)
    if values.device.type != "cpu" or not capturing(device):
        return values.to(device, non_blocking=device.type == "cuda" and not values.is_pinned())
    # A graph cannot hold a copy from ordinary host memory, but it can hold fills: one for each run of equal values.
    moved = torch.empty(values.numel(), dtype=dtype, device=device)
    runs, lengths = values.flatten().unique_consecutive(return_counts=True)
    for part, value in zip(moved.split(lengths.tolist()), runs.tolist(), strict=False):
        part.fill_(value)
    return moved.view(values.shape)


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy of any size, which waits for nothing that has been queued. No graph can hold it."""
    host = torch.from_numpy(np.ascontiguousarray(values))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device, copy=True)


def free_memory(device: torch.device) -> float:
    """The bytes that this process could still allocate, its allocator's cache included. Infinite except on CUDA."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (statistics[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    return min(free + reserved, torch.cuda.get_per_process_memory_fraction(device) * total) - allocated


def total_memory(device: torch.device) -> float:
    """In bytes. The CPU, where only tests take the replayed path, counts as a small card."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 2**33


def per_row(value: Value, rows: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return to_device(value, device, dtype).contiguous()
    return torch.full((rows,), value, dtype=dtype, device=device)


def id_tensor(ids: object, device: torch.device) -> torch.Tensor:
    return to_device(torch.tensor(ids, dtype=torch.int64, device="cpu"), device, torch.int64)
