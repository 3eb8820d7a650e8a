"""GPU memory over the weights, in MiB."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _graph_pools(field: str) -> int:
    return sum(segment[field] for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))


def _held(allocated: int, *, with_graphs: bool) -> float:
    """The allocator does not count what a graph uses in passing, so its pools are counted whole, or not at all."""
    return (allocated + (_graph_pools("total_size") if with_graphs else 0) - _graph_pools("allocated_size")) / 2**20


def _over_weights(allocated: int, model: Any, *, with_graphs: bool) -> float:
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return _held(allocated - weights, with_graphs=with_graphs)


def release(device: torch.device) -> None:
    """Gives back what earlier work has left with the allocator: stock's outgrown caches, and pools of dead graphs."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak(work: Callable[[], object], model: Any, *, with_graphs: bool) -> float | None:
    """Runs the work once, on any device."""
    release(model.device)
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    work()
    if model.device.type != "cuda":
        return None
    return _over_weights(torch.cuda.max_memory_allocated(), model, with_graphs=with_graphs)


def kept(model: Any) -> float | None:
    if model.device.type != "cuda":
        return None
    return _over_weights(torch.cuda.memory_allocated(), model, with_graphs=True)


def freed_by(work: Callable[[], object], device: torch.device) -> float | None:
    """Runs the work, on any device. It counts all of the graphs' pools, of which cuBLAS's workspace would stay."""
    release(device)
    before = _held(torch.cuda.memory_allocated(), with_graphs=True) if device.type == "cuda" else None
    work()
    return None if before is None else before - _held(torch.cuda.memory_allocated(), with_graphs=False)


@contextlib.contextmanager
def capped(size: int | None, device: torch.device) -> Iterator[None]:
    """Lets the allocator reserve only so many bytes more than are in use now."""
    if size is None or device.type != "cuda":
        yield
        return
    release(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_allocated() + size) / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
