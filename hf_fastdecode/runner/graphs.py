"""Captures and replays CUDA graphs without disturbing the rest of the process.

It calls the driver itself. `torch.cuda.CUDAGraph` marks the device's generator as capturing before torch 2.12, so that
other threads' random operations raise or repeat their numbers. A step draws nothing, and needs no generator.

A graph holds the address of cuBLAS's workspace, which `torch.compile` and PyTorch itself may free. Here that is
allocated in a pool that is never released. Since graphs then share it, those of one device run one after another.

The `cudaMallocAsync` allocator has no pools. What a capture allocates exists only once its graph has run, and freeing
it earlier aborts the process. There each graph is run at once, even if `work` raised halfway. It owns a workspace,
which goes with its stream.
"""

import contextlib
import ctypes
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator

import torch

from ..kernels import driver

Work = Callable[[Callable[[], None]], torch.Tensor]
Pool = tuple[int, int]

lock = threading.RLock()  # held while a graph's inputs and result are in use, and while graphs come or go

_RELAXED, _NON_BLOCKING, _AUTO_FREE_ON_LAUNCH = 2, 1, 1


class _Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self.permanent_pool = device, torch.cuda.graph_pool_handle()
        self.use(torch.cuda.current_stream(device))
        self._streams: dict[torch.cuda.Stream, Callable[[], object]] = {}  # for captures, each with its owner

    def use(self, stream: torch.cuda.Stream) -> None:
        self.last_stream, self.last_handle = stream, ctypes.c_void_p(stream.cuda_stream)  # on which a graph was used

    def stream_for(self, graph: "Graph") -> torch.cuda.Stream:
        """No other code uses it. Where there are no pools, no living graph was captured on it either."""
        stream = next((each for each, owner in self._streams.items() if has_pools() or owner() is None), None)
        if stream is None:
            driver.call("cuStreamCreate", ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING)
            stream = torch.cuda.ExternalStream(handle.value, self.device)
        self._streams[stream] = weakref.ref(graph)
        return stream


_devices: dict[torch.device, _Device] = {}


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def has_pools() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def follow_last_user(device: torch.device) -> None:
    """Under the `lock`. Makes the current stream wait for the one that last used a graph of this device."""
    if (shared := _devices.get(device)) is None:
        if device.type == "cuda":
            _devices[device] = _Device(device)
    elif torch._C._cuda_getCurrentRawStream(device.index) != (shared.last_handle.value or 0):
        stream = torch.cuda.current_stream(device)
        stream.wait_stream(shared.last_stream)
        shared.use(stream)


@contextlib.contextmanager
def releasing() -> Iterator[None]:
    """Around the dropping of graphs. Their pools would stay reserved, and of use to nobody, until memory ran out."""
    with lock:
        for each in _devices.values():
            each.last_stream.synchronize()
        yield
        torch.cuda.empty_cache()


def _release(executables: list[ctypes.c_void_p], device: torch.device, pool: Pool) -> None:
    for each in filter(None, executables):
        driver.call("cuGraphExecDestroy", each)
    torch._C._cuda_releasePool(device.index, pool)


def _destroy(graphs: list[ctypes.c_void_p]) -> None:
    for each in filter(None, graphs):
        driver.call("cuGraphDestroy", each)


def _capture(
    work: Work, pool: Pool, stream: torch.cuda.Stream, executables: list[ctypes.c_void_p] | None
) -> torch.Tensor:
    """It takes a reference to the pool, even if it fails. With no list of `executables` to fill, it only allocates."""
    handle, graphs, index = ctypes.c_void_p(stream.cuda_stream), list[ctypes.c_void_p](), stream.device.index
    result, flags = None, ctypes.c_ulonglong(_AUTO_FREE_ON_LAUNCH)

    def end() -> None:
        graphs.append(ctypes.c_void_p())
        driver.call("cuStreamEndCapture", handle, ctypes.byref(graphs[-1]))

    def split() -> None:
        end()
        driver.call("cuStreamBeginCapture_v2", handle, _RELAXED)

    with contextlib.ExitStack() as stack:
        stack.callback(_destroy, graphs)
        stack.enter_context(torch.cuda.stream(stream))
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        try:
            driver.call("cuStreamBeginCapture_v2", handle, _RELAXED)
            result = work(split)
            end()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                end()
            raise
        finally:
            torch._C._cuda_endAllocateToPool(index, pool)
            if executables is not None and (result is not None or not has_pools()):
                executables += (_instantiated(each, flags) for each in graphs if each)
    return result


def _instantiated(graph: ctypes.c_void_p, flags: ctypes.c_ulonglong) -> ctypes.c_void_p:
    """Null for an empty graph, as between two hooks."""
    executable, nodes = ctypes.c_void_p(), ctypes.c_size_t()
    driver.call("cuGraphGetNodes", graph, None, ctypes.byref(nodes))
    if nodes.value:
        driver.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, flags)
    return executable


def _multiply(matrix: torch.Tensor) -> torch.Tensor:
    """Uses the workspaces of cuBLAS and of cuBLASLt."""
    return torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep a contiguous tensor allocated, so that other graphs of its pool use that memory too."""
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    data = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return data.view(tensor.dtype).view(tensor.shape)


class Graph:
    """`work` must have run before, so that its kernels are loaded. Use it under the `lock`.

    `work` is given a function that ends one piece of the graph and begins the next. That needs `has_pools`.
    """

    def __init__(self, work: Work, device: torch.device, beside: "Graph | None" = None) -> None:
        """It shares the memory of the graph that it stands `beside`. A `result` is valid until either is replayed."""
        self._index, self._shared, self._pieces = device.index, _devices[device], list[ctypes.c_void_p]()
        self._pool: Pool = torch.cuda.graph_pool_handle() if beside is None else beside._pool
        with torch.cuda.device(device):
            stream = self._shared.stream_for(self)
            multiply = functools.partial(_multiply, torch.zeros(16, 16, device=device))
            multiply()
            if has_pools():
                _capture(lambda split: multiply(), self._shared.permanent_pool, stream, None)
            try:
                result = _capture(lambda split: work(split).contiguous(), self._pool, stream, self._pieces)
            finally:
                weakref.finalize(self, _release, self._pieces, device, self._pool).atexit = False
                if self._pieces and not has_pools():
                    self.replay()
            self.result = _unowned(result) if has_pools() else result

    def replay(self, piece: int = 0) -> None:
        if executable := self._pieces[piece]:
            before = torch._C._cuda_exchangeDevice(self._index)
            try:
                driver.call("cuGraphLaunch", executable, self._shared.last_handle)
            finally:
                torch._C._cuda_maybeExchangeDevice(before)
