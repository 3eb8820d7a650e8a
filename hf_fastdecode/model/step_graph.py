"""One shape of step, with its inputs at fixed addresses so that a graph can replay it."""

from typing import NamedTuple

import numpy as np
import torch

from ..cache.kv_cache import KVCache, Layer
from ..ops.devices import upload
from .attention import Geometry, attention_for
from .graphs import Graph
from .patched_copy import PatchedCopy, Step


def bucket(count: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... Up to 16 rows, the weights take the time and the rows hardly any."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 16 and count <= power * 3 // 4 else power


class Shape(NamedTuple):
    """All that a graph fixes besides the model. Tokens that no segment has are filler."""

    geometry: Geometry
    tokens: int
    picks: int = 0  # tokens whose logits a causal step returns. A decode step returns all.
    with_positions: bool = True


def decode_shape(
    layers: tuple[Layer, ...], rows: int, segments: int, share: int, *, borrowed: bool, with_positions: bool = True
) -> Shape:
    geometry = Geometry(layers, min(bucket(segments), bucket(rows)), share, causal=False, borrowed=borrowed)
    return Shape(geometry, bucket(rows), with_positions=with_positions)


class StepGraph:
    """Between calls it refers to no model and no cache."""

    def __init__(self, shape: Shape, backend: str, device: torch.device) -> None:
        self.shape = shape
        with torch.inference_mode(False):  # a later call may not be in that mode
            self.attention = attention_for(backend, shape.geometry, device)
            self._inputs = torch.zeros(2 * shape.tokens + 1 + shape.picks, dtype=torch.int64, device=device)
            # The starts are each token's position, and last the length that stock's cache would have.
            self._tokens, self._starts, self._picks = self._inputs.split([shape.tokens, shape.tokens + 1, shape.picks])
        self.graph: Graph | None = None

    def bind(
        self,
        kv: KVCache,
        segments: np.ndarray,
        positions: np.ndarray,
        *,
        length: int = 0,
        tokens: np.ndarray | tuple[()] = (),
        picks: list[int] | tuple[()] = (),
    ) -> None:
        self.attention.bind(kv, segments)
        inputs, size = np.zeros(len(self._inputs), np.int64), self.shape.tokens
        for start, values in ((0, tokens), (size, positions), (2 * size, [length, *picks])):
            inputs[start : start + len(values)] = values
        self._inputs.copy_(upload(inputs, self._inputs.device))

    def feed(self, tokens: torch.Tensor, clock: int, vocab: int) -> None:
        """For a decode step, which comes `clock` steps after the one that `bind` described."""
        # A row that has ended may hold anything: -1 for a failed draw, or a pad id outside the vocabulary.
        torch.clamp(tokens, 0, vocab - 1, out=self._tokens.narrow(0, 0, len(tokens)))
        self.attention.clock.fill_(clock)

    def compute(self, model: PatchedCopy) -> torch.Tensor:
        """The step's logits. Running it again writes the same keys and values again."""
        now, causal = self._starts + self.attention.clock, self.shape.geometry.causal
        tokens, positions = (each.unsqueeze(0 if causal else 1) for each in (self._tokens, now[:-1]))
        given = positions if self.shape.with_positions else None
        return model(Step(self.attention, self.shape.geometry, tokens, given, now[-1], self._picks if causal else None))
