"""Captures and replays CUDA graphs without disturbing the rest of the process.

`torch.cuda.graph` waits for the device and empties the allocator's cache. It also leaves two things to go wrong:

- It marks the device's generator as capturing, so that other threads' random operations raise meanwhile, and all of
  them do for good if the capture fails. Here a copy of the generator takes that mark.
- A graph holds the address of cuBLAS's workspace, which `torch.compile` and PyTorch itself may free. Here that is
  allocated in a pool that is never released. Since graphs then share it, those of one device run one after another.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator

import torch

from ...ops.devices import generator_lock

_lock = threading.RLock()
_failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point at these


class _Device:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)  # from the pool that other code is least likely to use
        self.workspace_owner: torch.cuda.CUDAGraph | None = None
        self.last_replayed_on: torch.cuda.Stream | None = None


_shared_by = functools.cache(_Device)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting another graph would break a capture, and a cached cast of a weight would go stale in it."""
    collecting, caching = gc.isenabled(), torch.is_autocast_cache_enabled()
    try:
        gc.disable()
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        if collecting:
            gc.enable()


def _begin(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index]
    with generator_lock:
        state = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state())
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        finally:
            generator.graphsafe_set_state(state)


def _capture(
    work: Callable[[], torch.Tensor], pool: tuple[int, int], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_shared_by(device).stream):
        try:
            _begin(graph, pool, device)
            result = work()
            graph.capture_end()
        except BaseException:
            try:
                graph.capture_end()
            except RuntimeError:
                _failed.append(graph)
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(device.index, pool)
                    torch._C._cuda_releasePool(device.index, pool)
            raise
    return graph, result


def _multiply(matrix: torch.Tensor) -> torch.Tensor:
    """Uses the workspaces of cuBLAS and of cuBLASLt."""
    return torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])


def _capture_beside_workspace(
    work: Callable[[], torch.Tensor], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """Captures `work` in a pool of its own, once cuBLAS's workspace is in the permanent one."""
    shared = _shared_by(device)
    multiply = functools.partial(_multiply, torch.zeros(16, 16, device=device))
    multiply()
    before = shared.workspace_owner  # outlives the captures, because deleting a graph may drop the workspace
    pool = torch.cuda.graph_pool_handle() if before is None else before.pool()
    shared.workspace_owner = _capture(multiply, pool, device)[0]
    return _capture(work, torch.cuda.graph_pool_handle(), device)


class Graph:
    """`work` must have run before, so that its kernels are loaded. Each replay writes its `result` again."""

    def __init__(self, work: Callable[[], torch.Tensor], device: torch.device) -> None:
        self._device = device
        with _lock, torch.cuda.device(device), _undisturbed():
            with contextlib.suppress(torch.OutOfMemoryError):
                self._graph, self.result = _capture_beside_workspace(work, device)
                return
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
            self._graph, self.result = _capture_beside_workspace(work, device)

    def replay(self) -> None:
        shared, stream = _shared_by(self._device), torch.cuda.current_stream(self._device)
        with _lock:
            if shared.last_replayed_on is not None and shared.last_replayed_on != stream:
                stream.wait_stream(shared.last_replayed_on)
            shared.last_replayed_on = stream
            self._graph.replay()
