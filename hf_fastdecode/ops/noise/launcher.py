"""Gives each draw its noise, and moves the generator on exactly as `torch.multinomial` would."""

import functools
import logging

import numpy as np
import torch

from ...kernels.ahead import current_pass
from ...kernels.failures import KernelUnavailable
from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Aligned, Launch, Long
from ...kernels.sampling.noise import Noise, write_noise
from ..devices import capturing, generator_lock, global_generator, upload
from ..state import Draw
from . import Placement, reference

logger = logging.getLogger("hf_fastdecode")

# PyTorch fills a tensor of more float32 elements than this in several launches, each with its own offset.
_MOST_IN_ONE_LAUNCH = 2**29
_ALL_STEPS = 2**25  # more than the kernels take ids in a row


@functools.cache
def _resident_threads(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return 256 * properties.multi_processor_count * (properties.max_threads_per_multi_processor // 256)


@functools.lru_cache
def _layout(elements: int, device: torch.device) -> tuple[int, int]:
    """The threads that `exponential_` would use, and how far it would move the generator's offset."""
    threads = min(256 * ((elements + 255) // 256), _resident_threads(device))
    return threads, 4 * ((elements - 1) // (4 * threads) + 1)


@functools.lru_cache
def _pieces(elements: int, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """Where each of PyTorch's launches begins, and its offset, both with one more entry for the end.

    It halves a large tensor until the pieces fit. Before those it also takes the numbers for the whole, and drops them.
    """

    def halves(size: int) -> list[int]:
        return [size] if size <= _MOST_IN_ONE_LAUNCH else halves(size // 2) + halves(size - size // 2)

    sizes = halves(elements)
    dropped = _layout(elements, device)[1] if len(sizes) > 1 else 0
    return np.cumsum([0, *sizes]), np.cumsum([dropped, *(_layout(size, device)[1] for size in sizes)])


def _places(rows: np.ndarray, offsets: np.ndarray | int, total: int, vocab: int, device: torch.device) -> torch.Tensor:
    """The kernels' table for some of `total` rows, each of which draws at its own offset."""
    starts, within = _pieces(total * vocab, device)
    first = rows * vocab
    piece = starts.searchsorted(first, "right") - 1
    edges = np.minimum(starts[piece + 1] - first, vocab)
    columns = (first - starts[piece], (offsets + within[piece]) // 4, edges, (offsets + within[piece + 1]) // 4)
    return upload(np.stack(columns, 1).ravel(), device)


def _at(seed: int, offset: int, threads: int, places: torch.Tensor, elements: int = 0) -> Noise:
    signed = Long(seed if seed < 2**63 else seed - 2**64)
    in_pieces = 1 if elements > _MOST_IN_ONE_LAUNCH else None
    return Noise(
        None, None, None, signed, Long(offset // 4), Aligned(threads), places, min(places.numel(), 1), in_pieces
    )


@functools.cache
def _no_places(device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.int64, device=device)


def _advance(elements: int, device: torch.device) -> int:
    return _layout(elements, device)[1] if elements <= _MOST_IN_ONE_LAUNCH else int(_pieces(elements, device)[1][-1])


def _claim(generator: torch.Generator, elements: int, device: torch.device, steps: int = 1) -> tuple[int, int]:
    """Takes from the generator the numbers that `exponential_` would use, and returns its seed and their offset."""
    advance = steps * _advance(elements, device)
    with generator_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + advance)
    return seed, offset


def _for_all(generator: torch.Generator, rows: int, vocab: int, device: torch.device) -> Noise:
    (seed, offset), threads = _claim(generator, rows * vocab, device), _layout(rows * vocab, device)[0]
    if rows * vocab <= _MOST_IN_ONE_LAUNCH:
        return _at(seed, offset, threads, _no_places(device))
    # The kernels read the offset from the places, and `noise_values` reads it from the counter.
    return _at(seed, offset, threads, _places(np.arange(rows), offset, rows, vocab, device), rows * vocab)


def _for_some(generator: torch.Generator, placement: Placement, step: int, vocab: int, device: torch.device) -> Noise:
    elements, claims, (steps, indices) = placement.total * vocab, placement.claims, placement.by_step(step)
    for own in steps:
        claims[own] = claims.get(own) or _claim(generator, elements, device)
    offsets = np.array([*(claims[own][1] for own in steps), 0])[indices]
    places = _places(placement.rows, offsets, placement.total, vocab, device)
    return _at(claims[steps[-1]][0] if steps else 0, 0, _layout(elements, device)[0], places, elements)


def _for_drafts(generator: torch.Generator, placement: Placement, step: int, vocab: int, device: torch.device) -> Noise:
    """The host does not know which steps the rows have reached, so one claim takes all that there can be."""
    if step not in placement.kept:
        elements, claims = placement.total * vocab, placement.claims
        seed, offset = claims[0] = claims.get(0) or _claim(generator, elements, device, _ALL_STEPS)
        advance = _advance(elements, device)
        places = _places(placement.rows, offset + step * advance, placement.total, vocab, device)
        noise = _at(seed, advance, _layout(elements, device)[0], places, elements)
        placement.kept[step] = noise._replace(steps=placement.first_steps)
    return placement.kept[step]


def give_back(draw: Draw, steps: int, vocab: int, device: torch.device) -> None:
    """Returns a speculative call's unused noise to the generator, unless somebody else has drawn meanwhile."""
    if (placement := draw.placement) is None or not placement.claims:
        return
    if not can_recompute(elements := placement.total * vocab, device):
        return reference.give_back(placement, draw.generator, steps, vocab, device)
    generator, (seed, offset) = draw.generator or global_generator(device), placement.claims[0]
    advance = _advance(elements, device)
    with generator_lock:
        if (generator.initial_seed(), generator.get_offset()) == (seed, offset + _ALL_STEPS * advance):
            generator.set_offset(offset + steps * advance)


def _generator_at(seed: int, offset: int, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(seed % 2**64)
    generator.set_offset(offset)
    return generator


def _fill(whole: torch.Tensor, seed: int, offset: int) -> torch.Tensor:
    return whole.exponential_(generator=_generator_at(seed, offset, whole.device))


def _with_formula(noise: Noise, log1p: bool) -> Noise:
    return noise._replace(log1p=1) if log1p else noise


def _matches(rows: int, vocab: int, compared: np.ndarray, device: torch.device, log1p: bool) -> bool:
    ours, theirs = (_generator_at(2**63 + 12345, 2**34 - 4, device) for _ in range(2))
    expected = torch.empty(rows, vocab, dtype=torch.float32, device=device).exponential_(generator=theirs)
    expected = expected[upload(compared, device)]
    actual = torch.empty_like(expected)
    noise = _for_some(ours, Placement(rows, compared, 0 * compared, np.zeros(rows, bool), {}), 0, vocab, device)
    Launch(write_noise, device, (len(compared), ceil_div(vocab, 1024)))(
        _with_formula(noise, log1p), actual, Long(vocab)
    )
    return ours.get_offset() == theirs.get_offset() and torch.equal(actual, expected)


@functools.cache
def _uses_log1p(device: torch.device) -> bool:
    """Which of the two known formulas is left to try. `_knows_noise` then tests it."""
    return not _matches(3, 1000, np.arange(3), device, False)


@functools.cache
def _warn_of_unknown_noise() -> None:
    logger.warning(
        "PyTorch %s draws its noise in a way that the kernels do not know. Sampling gives the same tokens, but it is "
        "slower, does not speculate, and does not split a batch that is larger than memory.",
        torch.__version__,
    )


@functools.cache
def _knows_noise(device: torch.device, in_pieces: bool) -> bool:
    """Whether this PyTorch's noise has the layout and a formula that the kernels assume. It makes no such promise."""
    if in_pieces:  # 2 GiB for a moment, with the edge inside the middle row
        draws = [(_MOST_IN_ONE_LAUNCH // 2**16 + 1, 2**16 + 1, np.array([0, 2**12, 2**13]))]
    else:
        draws = [(3, 1000, np.arange(3)), (2, 2 * _resident_threads(device) + 1001, np.arange(2))]
    try:
        known = all(_matches(*each, device, _uses_log1p(device)) for each in draws)
    except KernelUnavailable:  # which has been logged
        return False
    if not known:
        _warn_of_unknown_noise()
    return known


@functools.lru_cache
def can_recompute(elements: int, device: torch.device) -> bool:
    """Whether the kernels can work out the noise of single tokens in a draw of this size."""
    if INTERPRETED or not elements or not _knows_noise(device, False):
        return False
    return elements <= _MOST_IN_ONE_LAUNCH or _knows_noise(device, True)


def _likely_noise(device: torch.device) -> Noise:
    """For a draw that only requests its kernels. Those of the test of the formula are requested too."""
    noise, out = _at(0, 0, 256, _no_places(device)), torch.empty(1, 1, dtype=torch.float32, device=device)
    likely = _with_formula(noise, torch.__version__ >= "2.16.0.dev0")
    for each in (noise, likely):
        Launch(write_noise, device, (1, 1))(each, out, Long(1))
    return likely


def next_noise(draw: Draw, step: int, rows: int, vocab: int, device: torch.device) -> Noise:
    placement = draw.placement
    if draw.seeds is not None:
        return Noise(seeds=draw.seeds, steps=draw.steps, counter=Long(step))
    if current_pass() is not None:
        return _likely_noise(device)
    if draw.position is not None:
        (seed, offset), (threads, advance) = draw.position, _layout(rows * vocab, device)
        return _with_formula(_at(seed, offset + step * advance, threads, _no_places(device)), _uses_log1p(device))
    if capturing(device):
        # A replay cannot read the generator from the host. Its own random ops do move on, so they supply seeds.
        seeds = torch.empty(rows, 2, dtype=torch.int64, device=device).random_(generator=draw.generator)
        return Noise(seeds=seeds, counter=Long(0))
    if can_recompute((rows if placement is None else placement.total) * vocab, device):
        generator = draw.generator or global_generator(device)
        if placement is None:
            noise = _for_all(generator, rows, vocab, device)
        else:
            has_drafts = isinstance(placement.first_steps, torch.Tensor)
            noise = (_for_drafts if has_drafts else _for_some)(generator, placement, step, vocab, device)
        return _with_formula(noise, _uses_log1p(device))
    if placement is not None:
        return Noise(reference.placed_noise(placement, draw.generator, step, vocab, device))
    return Noise(torch.empty(rows, vocab, dtype=torch.float32, device=device).exponential_(generator=draw.generator))


def noise_values(noise: Noise, draw: Draw, step: int, rows: int, vocab: int, device: torch.device) -> torch.Tensor:
    """What the kernels would read from `next_noise`'s result, as (rows, vocab). The generator stays where it is.

    PyTorch's stream is drawn again from a copy of the generator, since no other op has its approximate logarithm.
    """
    if noise.given is not None:
        return noise.given
    if noise.seeds is not None:
        steps = torch.full_like(noise.seeds[:, :1], noise.counter)
        steps = steps if noise.steps is None else steps + noise.steps[:, None]
        return reference.seeded_noise(noise.seeds[:, :1], noise.seeds[:, 1:], steps, torch.arange(vocab, device=device))
    if (placement := draw.placement) is None:
        return _fill(torch.empty(rows, vocab, dtype=torch.float32, device=device), noise.seed, 4 * noise.counter)

    def fill(whole: torch.Tensor, own: int) -> torch.Tensor:
        if isinstance(placement.first_steps, np.ndarray):
            return _fill(whole, *placement.claims[own])
        seed, offset = placement.claims[0]
        return _fill(whole, seed, offset + own * _advance(whole.numel(), device))

    return reference.pick_rows(placement, step, vocab, device, fill)
