"""Gives each draw its noise, and moves the generator on exactly as `torch.multinomial` would."""

import functools

import torch

from ...kernels.launch import INTERPRETED, Aligned, Launch, Long, ceil_div
from ...kernels.noise import Noise, write_noise
from ..devices import capturing, generator_lock
from ..state import Draw

# PyTorch fills a tensor of more float32 elements than this in several launches, each with its own offset.
_MOST_IN_ONE_LAUNCH = 2**29


@functools.cache
def _resident_threads(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return 256 * properties.multi_processor_count * (properties.max_threads_per_multi_processor // 256)


def _layout(elements: int, device: torch.device) -> tuple[int, int]:
    """The threads that `exponential_` would use, and how far it would move the generator's offset."""
    threads = min(256 * ((elements + 255) // 256), _resident_threads(device))
    return threads, 4 * ((elements - 1) // (4 * threads) + 1)


def _at(seed: int, offset: int, threads: int) -> Noise:
    return Noise(None, None, None, Long((seed + 2**63) % 2**64 - 2**63), Long(offset // 4), Aligned(threads))


def _reserve(generator: torch.Generator, elements: int, device: torch.device) -> Noise:
    """Takes from the generator the numbers that `exponential_` would use."""
    threads, advance = _layout(elements, device)
    with generator_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + advance)
    return _at(seed, offset, threads)


@functools.cache
def can_recompute(device: torch.device) -> bool:
    """Whether this PyTorch lays its noise out as the kernels assume. It makes no such promise."""
    for rows, vocab in ((3, 1000), (2, 2 * _resident_threads(device) + 1001)):
        ours, theirs = (torch.Generator(device).manual_seed(2**63 + 12345) for _ in range(2))
        for generator in (ours, theirs):
            generator.set_offset(2**34 - 4)
        expected = torch.empty(rows, vocab, dtype=torch.float32, device=device).exponential_(generator=theirs)
        actual = torch.empty_like(expected)
        noise = _reserve(ours, rows * vocab, device)
        Launch(write_noise, device, (rows, ceil_div(vocab, 1024)))(noise, actual, Long(vocab))
        if ours.get_offset() != theirs.get_offset() or not torch.equal(actual, expected):
            return False
    return True


def next_noise(draw: Draw, step: int, rows: int, vocab: int, device: torch.device) -> Noise:
    if draw.seeds is not None:
        return Noise(None, draw.seeds, draw.steps, None, Long(step), None)
    if draw.position is not None:
        (seed, offset), (threads, advance) = draw.position, _layout(rows * vocab, device)
        return _at(seed, offset + step * advance, threads)
    if capturing(device):
        # A replay cannot read the generator from the host. Its own random ops do move on, so they supply seeds.
        seeds = torch.empty(rows, 2, dtype=torch.int64, device=device).random_(generator=draw.generator)
        return Noise(None, seeds, None, None, Long(0), None)
    if not INTERPRETED and 0 < rows * vocab <= _MOST_IN_ONE_LAUNCH and can_recompute(device):
        return _reserve(draw.generator or torch.cuda.default_generators[device.index], rows * vocab, device)
    given = torch.empty(rows, vocab, dtype=torch.float32, device=device).exponential_(generator=draw.generator)
    return Noise(given, None, None, None, None, None)
