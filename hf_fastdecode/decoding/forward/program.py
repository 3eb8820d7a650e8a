"""One decode step with inputs at fixed addresses, for one size of batch and any length."""

from typing import Any

import torch

from ...ops.backend import Backend
from ...ops.key_values import KeyValues
from .graphs import Graph
from .shadow import Shadow


def bucket(items: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... Up to 16 rows, the weights take the time and the rows hardly any."""
    power = 1 << (items - 1).bit_length()
    return power * 3 // 4 if power > 16 and items <= power * 3 // 4 else power


class Program:
    """Once captured, it refers to no model and no store."""

    def __init__(self, store: KeyValues, backend: Backend, vocab: int) -> None:
        items, self._device = bucket(store.items), store.layers[0].keys.device
        self._vocab, self._with_kernels = vocab, backend.name == "triton"
        with torch.inference_mode(False):  # a later call may not be in that mode
            self._attention = backend.ops.Attention(store, items)
            self._tokens = torch.zeros(items * store.copies, 1, dtype=torch.int64, device=self._device)
            # Each row's first position, and last the length of the prompt.
            self._starts = torch.zeros(len(self._tokens) + 1, 1, dtype=torch.int64, device=self._device)
        self._home = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        self._shadow: Shadow | None = None
        self.graph: Graph | None = None

    @property
    def size(self) -> int:
        """Roughly what it keeps allocated, in bytes. Logits outweigh a step's other tensors."""
        return 0 if self.graph is None else self.graph.result.nbytes

    def load(self, positions: torch.Tensor | None, length: int) -> None:
        """Begins a call, in which rows start at these `positions` and the cache at this `length`."""
        if self._home is not None and (stream := torch.cuda.current_stream(self._device)) != self._home:
            stream.wait_stream(self._home)
        self._starts.zero_()
        self._starts[-1].fill_(length)
        if positions is not None:
            self._starts[: len(positions), 0] = positions

    def unload(self) -> None:
        """Ends a call. The buffers belong to the stream that allocated them, which must not reuse them too early."""
        self._drop_shadow()
        if self._home is not None and (stream := torch.cuda.current_stream(self._device)) != self._home:
            self._home.wait_stream(stream)

    def feed(self, tokens: torch.Tensor, store: KeyValues) -> None:
        if store.make_room():
            self._attention.bind(store)
        # Past the end of a call a token may be anything: -1 for a failed draw, or a pad id outside the vocabulary.
        torch.clamp(tokens, 0, self._vocab - 1, out=self._tokens.narrow(0, 0, len(tokens)))
        self._attention.step.fill_(store.steps)

    def build(
        self,
        model: Any,
        store: KeyValues,
        cache_key: str,
        *,
        with_positions: bool,
        autocast: torch.dtype | None,
        capture: bool,
    ) -> None:
        """Call `feed` first. Running the same step again writes the same keys and values again."""
        windows = [layer.window for layer in store.layers if layer.grows]
        self._shadow = Shadow(model, self._attention, windows, cache_key, with_kernels=self._with_kernels)
        self._with_positions, self._autocast = with_positions, autocast
        if capture:
            try:
                self._step()
                self.graph = Graph(self._step, self._device)
            finally:
                self._drop_shadow()

    def _drop_shadow(self) -> None:
        if self._shadow is not None:
            self._shadow.close()
            self._shadow = None

    def _step(self) -> torch.Tensor:
        assert self._shadow is not None
        now = self._starts + self._attention.step
        # A cached cast of a weight would go stale in a graph.
        with torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False):
            return self._shadow(self._tokens, now[:-1] if self._with_positions else None, now[-1, 0])

    def run(self) -> torch.Tensor:
        if self.graph is None:
            return self._step()
        self.graph.replay()
        return self.graph.result
