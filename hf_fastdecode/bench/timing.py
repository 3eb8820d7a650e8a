"""Measures a step in microseconds, as the host sees it and as the GPU does."""

import functools
import statistics
from collections.abc import Callable

import torch

from ..commands import CommandError, timed

Work = Callable[[], object]
STEPS = 16  # timed in each round, after one that is not
SEEDS = 64  # calls in a graph, so that rounds of rejection average out


def check(holds: object, what: str) -> None:
    if not holds:
        raise CommandError(f"nothing was timed, because the result differs from stock's for {what}")


def wall_times(starts: list[Callable[[], Work]], rounds: int, device: torch.device) -> list[float]:
    """The median time of one call, from an idle device to an idle device. Rounds alternate among the contenders.

    Each round starts its work anew, so that state, such as a history, does not drift.
    """
    samples: list[list[float]] = [[] for _ in starts]
    for _ in range(rounds):
        for start, seconds in zip(starts, samples, strict=True):
            work = start()
            work()
            seconds += [timed(work, device)[1] for _ in range(STEPS)]
    return [1e6 * statistics.median(seconds) for seconds in samples]


def _elapsed(work: Work) -> float:
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the device busy while the timed one is queued
    begin.record()
    work()
    end.record()
    end.synchronize()
    return 1e3 * begin.elapsed_time(end)


def replay_time(call: Callable[[int], object], rounds: int, device: torch.device, calls: int = SEEDS) -> float | None:
    """The median over rounds of the mean time of a call, in a CUDA graph of `calls` calls, which get their number."""
    if device.type != "cuda":
        return None
    call(0)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.graph(graph, stream=stream):
        for number in range(calls):
            call(number)
    return statistics.median(_elapsed(graph.replay) for _ in range(rounds)) / calls


@functools.cache
def _bytes_per_microsecond(device: torch.device) -> float:
    source = torch.randn(2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(_elapsed(lambda: target.copy_(source)) for _ in range(3))


def read_time(tensor: torch.Tensor) -> float | None:
    """Of one read of `tensor`, at the rate at which a large copy moves bytes."""
    return tensor.nbytes / _bytes_per_microsecond(tensor.device) if tensor.is_cuda else None


def gpu_time(start: Callable[[], Work], rounds: int, device: torch.device, steps: int = STEPS) -> float | None:
    """The median over rounds of the mean time of a call, with all calls queued before the GPU begins the first."""
    if device.type != "cuda":
        return None
    samples: list[float] = []
    delay = 2**24  # cycles
    while len(samples) < rounds:
        work = start()
        work()
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(delay)
        begin.record()
        for _ in range(steps):
            work()
        end.record()
        queued_in_time = not begin.query()
        end.synchronize()
        if queued_in_time:
            samples.append(1e3 * begin.elapsed_time(end) / steps)
        elif (delay := 2 * delay) > 2**29:  # the work waits for the device, or overfills its queue
            return None
    return statistics.median(samples)
