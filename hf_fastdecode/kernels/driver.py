"""Loads and launches a binary through the CUDA driver.

Triton's own launcher needs a C compiler. Release 3.6 runs that for each new signature, which takes as long as
compiling a small kernel.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

_INVALID_CONTEXT = 201
_DYNAMIC_SHARED_BYTES, _PREFER_SHARED, _PLAIN_SHARED_BYTES = 8, 1, 48 * 1024
_OVERLAP = (ctypes.c_int64 * 9)(6, 1)  # a `CUlaunchAttribute` that allows programmatic dependent launch

# One buffer holds a `CUlaunchConfig`, and then each parameter in eight bytes. Triton adds its scratch pointers to a
# kernel's parameters, and the spare zeros serve for those.
_CONFIG, _CONFIG_BYTES = "@7IPPI4x", 56
_SLOTS, _SPARE = {"i32": "i4x", "fp32": "f4x", "i64": "q"}, "32x"
_MOST_PARAMETERS = 1024


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(name: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'unknown error').decode()}")


def call(name: str, *args: Any) -> None:
    _check(name, getattr(_library(), name)(*args))


def version() -> int:
    call("cuDriverGetVersion", ctypes.byref(number := ctypes.c_int()))
    return number.value


def _enter_context(index: int) -> None:
    """A new thread has no context until PyTorch first launches something in it."""
    call("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
    if not context:
        call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)


class _Buffers(threading.local):
    def __init__(self) -> None:
        buffer = (ctypes.c_int64 * (_CONFIG_BYTES // 8 + _MOST_PARAMETERS))()
        first = ctypes.addressof(buffer) + _CONFIG_BYTES
        slots = struct.pack(f"{_MOST_PARAMETERS}P", *range(first, first + 8 * _MOST_PARAMETERS, 8))
        self.pair = buffer, (ctypes.c_void_p * _MOST_PARAMETERS).from_buffer_copy(slots)


_buffers = _Buffers()


class Function:
    """A loaded kernel. It is never unloaded, since a graph may hold it."""

    def __init__(self, binary: tuple[str, int, int, bytes], types: Sequence[str], index: int, overlaps: bool) -> None:
        """`types` are those of its parameters, in Triton's words. Device `index` must be the current one."""
        name, threads, shared, cubin = binary
        _enter_context(index)
        self._handle, self._index, self._launch = ctypes.c_void_p(), index, _library().cuLaunchKernelEx
        call("cuModuleLoadData", ctypes.byref(module := ctypes.c_void_p()), cubin)
        call("cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        call("cuFuncSetAttribute", self._handle, _DYNAMIC_SHARED_BYTES, shared)  # which fails if the card has less
        if shared > _PLAIN_SHARED_BYTES:
            call("cuFuncSetCacheConfig", self._handle, _PREFER_SHARED)
        self._pack = struct.Struct("".join([_CONFIG, *(_SLOTS.get(each, "P") for each in types), _SPARE])).pack_into
        self._block, self._attributes = (1, threads, 1, 1, shared), (ctypes.addressof(_OVERLAP), int(overlaps))

    def launch(self, grid: tuple[int, int], stream: int, leading: Sequence[Any], trailing: Sequence[Any]) -> None:
        buffer, parameters = _buffers.pair
        self._pack(buffer, 0, *grid, *self._block, stream, *self._attributes, *leading, *trailing)
        if status := self._launch(buffer, self._handle, parameters, None):
            if status == _INVALID_CONTEXT:
                _enter_context(self._index)
                status = self._launch(buffer, self._handle, parameters, None)
            _check("cuLaunchKernelEx", status)
