"""The step graphs that a model keeps between calls."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..fallbacks import Fallback
from ..model.observations import Observations
from . import graphs
from .step_graph import Shape, StepGraph

MOST_SETS = 8
MOST_GRAPHS = 64  # in a set
MOST_BYTES = 2**28  # in all sets, apart from one that the last call needed


class GraphSet:
    """The graphs of one state of a model. They share a memory pool, and a buffer outside it for their logits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.steps: dict[Shape, StepGraph] = {}
        self.verdicts: dict[Hashable, Any] = {}  # of proofs and comparisons. An `Unsupported` is one that failed.
        self.observations = Observations()
        self.failure: Fallback | None = None  # why a capture failed
        self._buffers: list[torch.Tensor] = []  # rising in size
        self._streams: set[torch.cuda.Stream] = set()  # that own some of the memory

    @property
    def size(self) -> int:
        """Roughly what it keeps allocated, in bytes. Logits outweigh a step's other tensors."""
        return 2 * sum(map(len, self._buffers))

    def _room_for(self, logits: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            if not self._buffers or len(self._buffers[-1]) < logits.nbytes:
                self._buffers.append(torch.empty(logits.nbytes, dtype=torch.uint8, device=self._device))
            return self._buffers[-1][: logits.nbytes].view(logits.dtype).view(logits.shape)

    def capture(self, step: StepGraph, compute: Callable[[], torch.Tensor], logits: torch.Tensor) -> None:
        """`compute` must have run before, and given these `logits`."""
        out, beside = self._room_for(logits), next((each.graph for each in self.steps.values()), None)
        step.graph = graphs.Graph(lambda: out.copy_(compute()), self._device, beside)
        self.steps[step.shape] = step
        if self._device.type == "cuda":
            self._streams.add(torch.cuda.current_stream(self._device))

    def _other_streams(self) -> set[torch.cuda.Stream]:
        return self._streams and self._streams - {torch.cuda.current_stream(self._device)}

    def open(self) -> None:
        for stream in self._other_streams():
            torch.cuda.current_stream(self._device).wait_stream(stream)

    def close(self, largest: int) -> None:
        """Ends a call, whose `largest` logits took so many bytes. Graphs far larger than that are not kept."""
        for stream in self._other_streams():  # which must not reuse its memory too early
            stream.wait_stream(torch.cuda.current_stream(self._device))
        oversized = self.size > MOST_BYTES and 2 * largest < len(self._buffers[-1])
        if self.steps and (self.failure or oversized or len(self.steps) > MOST_GRAPHS):
            with graphs.releasing():
                self.steps, self._buffers, self._streams = {}, [], set()


class GraphCache:
    """A call takes its set out of the cache, so no two calls ever share one. The least recently used are dropped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[Hashable, GraphSet]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, key: Hashable) -> GraphSet | None:
        with self._lock:
            for index in reversed(range(len(self._entries))):
                if self._entries[index][0] == key:
                    return self._entries.pop(index)[1]
        return None

    def put(self, key: Hashable, graph_set: GraphSet) -> None:
        with self._lock:
            if self._is_full():
                with graphs.releasing():
                    while self._is_full():
                        del self._entries[0]
            self._entries.append((key, graph_set))

    def _is_full(self) -> bool:
        return len(self._entries) >= MOST_SETS or sum(each.size for _, each in self._entries) > MOST_BYTES

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
