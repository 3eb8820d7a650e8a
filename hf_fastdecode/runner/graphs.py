"""Captures and replays CUDA graphs without disturbing the rest of the process.

`torch.cuda.graph` waits for the device and empties the allocator's cache. It also leaves two things to go wrong:

- Before torch 2.12 it marks the device's generator as capturing, so that other threads' random operations raise
  meanwhile, and all of them do for good if the capture fails. Here a copy of the generator takes that mark.
- A graph holds the address of cuBLAS's workspace, which `torch.compile` and PyTorch itself may free. Here that is
  allocated in a pool that is never released. Since graphs then share it, those of one device run one after another.

The `cudaMallocAsync` allocator has no pools. What a capture allocates exists only once its graph has run, and freeing
it earlier aborts the process. There each graph is run at once, and owns a workspace, which goes with its stream.
"""

import contextlib
import ctypes
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

from ..ops.devices import generator_lock

Work = Callable[[], torch.Tensor]

_lock = threading.RLock()
_failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point at these


class _Device:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)  # from the pool that other code is least likely to use
        self.workspace_owner: torch.cuda.CUDAGraph | None = None
        self.last_replayed_on: torch.cuda.Stream | None = None
        self._own_streams: dict[torch.cuda.Stream, weakref.ref[torch.cuda.CUDAGraph]] = {}

    def stream_for(self, graph: torch.cuda.CUDAGraph) -> torch.cuda.Stream:
        """One on which no living graph was captured. PyTorch's own streams come from a small pool."""
        stream = next((each for each, owner in self._own_streams.items() if owner() is None), None)
        if stream is None:
            handle, non_blocking = ctypes.c_void_p(), 1
            if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking):
                raise RuntimeError(f"cuStreamCreate failed with status {status}")
            stream = torch.cuda.ExternalStream(handle.value, self.stream.device)
        self._own_streams[stream] = weakref.ref(graph)
        return stream


_shared_by = functools.cache(_Device)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_pools() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


@contextlib.contextmanager
def releasing() -> Iterator[None]:
    """Around the dropping of graphs. Their pools would stay reserved, and of use to nobody, until memory ran out."""
    with _lock:
        yield
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Collecting another graph would break a capture."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def _generator_spared(device: torch.device) -> Iterator[None]:
    if torch.__version__ >= "2.12":
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    with generator_lock:
        state = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state())
            yield
        finally:
            generator.graphsafe_set_state(state)


def _abandon(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    """Frees the pool of a capture that CUDA has refused."""
    if torch.__version__ >= "2.14":
        graph.reset()
        return
    _failed.append(graph)
    for undo in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
        with contextlib.suppress(RuntimeError):  # `capture_end` has done more or less of this
            undo(device.index, pool)


def _capture(work: Work, pool: tuple[int, int], device: torch.device) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph, shared, ended = torch.cuda.CUDAGraph(), _shared_by(device), False
    try:
        with torch.cuda.stream(shared.stream if _has_pools() else shared.stream_for(graph)):
            try:
                with _generator_spared(device):
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
                result = work()
                graph.capture_end()
                ended = True
            except BaseException:
                try:
                    graph.capture_end()
                    ended = True
                except RuntimeError:
                    _abandon(graph, pool, device)
                raise
    finally:
        if ended and not _has_pools():
            _replay(graph, device)
    return graph, result


def _replay(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    shared, stream = _shared_by(device), torch.cuda.current_stream(device)
    with _lock:
        if shared.last_replayed_on is not None and shared.last_replayed_on != stream:
            stream.wait_stream(shared.last_replayed_on)
        shared.last_replayed_on = stream
        graph.replay()


def _multiply(matrix: torch.Tensor) -> torch.Tensor:
    """Uses the workspaces of cuBLAS and of cuBLASLt."""
    return torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])


def _capture_beside_workspace(
    work: Work, pool: tuple[int, int] | None, device: torch.device
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """Captures `work` in this pool or a new one, once cuBLAS's workspace is in the permanent one."""
    shared = _shared_by(device)
    multiply = functools.partial(_multiply, torch.zeros(16, 16, device=device))
    multiply()
    if _has_pools():
        before = shared.workspace_owner  # outlives the captures, because deleting a graph may drop the workspace
        permanent = torch.cuda.graph_pool_handle() if before is None else before.pool()
        shared.workspace_owner = _capture(multiply, permanent, device)[0]
    return _capture(work, pool or torch.cuda.graph_pool_handle(), device)


class Graph:
    """`work` must have run before, so that its kernels are loaded. Each replay writes its `result` again."""

    _graph: torch.cuda.CUDAGraph

    def __init__(self, work: Work, device: torch.device, beside: "Graph | None" = None) -> None:
        """It reuses the memory of the graph that it stands `beside`, so both must keep their results elsewhere."""
        self._device = device
        pool = beside._graph.pool() if beside is not None and _has_pools() else None
        with _lock, torch.cuda.device(device), _uncollected():
            with contextlib.suppress(torch.OutOfMemoryError):
                self._graph, self.result = _capture_beside_workspace(work, pool, device)
                return
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
            self._graph, self.result = _capture_beside_workspace(work, pool, device)

    def replay(self) -> None:
        _replay(self._graph, self._device)
