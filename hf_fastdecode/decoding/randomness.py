"""Where a call's random numbers come from."""

import collections
import contextlib
from collections.abc import Iterator

import torch

from ..ops.devices import generator_lock, to_device
from ..ops.state import Draw
from .keywords import Keywords
from .lookout import PATIENCE


def make_draw(keywords: Keywords, do_sample: bool, rows: int, device: torch.device) -> Draw:
    """For `rows` draws a step, shared out evenly among the prompts."""
    greedy: bool | torch.Tensor = not do_sample
    if keywords.greedy is not None:
        greedy = keywords.greedy.repeat_interleave(rows // len(keywords.greedy))
    seed, generator, seeds = keywords.seed, None, None
    if isinstance(seed, torch.Tensor):
        seeds = torch.cartesian_prod(seed, torch.arange(rows // len(seed), device="cpu"))
        seeds = to_device(seeds, device, torch.int64).contiguous()
    elif seed is not None:
        generator = torch.Generator(device).manual_seed(seed)
    return Draw(greedy, generator, seeds, logprobs=keywords.output_logprobs)


class Rewinder:
    """Gives the global generator back the numbers that were drawn past the end of a call."""

    def __init__(self, draw: Draw, device: torch.device) -> None:
        self._generator: torch.Generator | None = None
        if draw.greedy is not True and draw.generator is None and draw.seeds is None:
            cuda = device.type == "cuda"
            self._generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        self._states: collections.deque[tuple[torch.Tensor, torch.Tensor]] = collections.deque(maxlen=PATIENCE)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around a step that may have to be undone."""
        if self._generator is None:
            yield
            return
        before = self._generator.get_state()
        yield
        self._states.append((before, self._generator.get_state()))

    def undo(self, steps: int) -> None:
        """Stops at numbers that another thread has taken since, which must not be given out twice."""
        if self._generator is None:
            return
        with generator_lock:
            for _ in range(steps):
                before, after = self._states.pop()
                if not torch.equal(self._generator.get_state(), after):
                    break
                self._generator.set_state(before)


def check_sampled(failed: list[bool], step: int, unit: str = "row") -> None:
    if any(failed):
        raise RuntimeError(
            f"Cannot sample {unit} {failed.index(True)} at step {step}: its scores hold NaN or +inf, or are all -inf."
        )
