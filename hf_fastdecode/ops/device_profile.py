"""What the launch shapes need to know about a card."""

import functools
import os
from typing import Any, NamedTuple

import torch

from ..kernels import driver

OLDEST = 75  # compute capability
_KIB, _MIB = 2**10, 2**20


class DeviceProfile(NamedTuple):
    capability: int  # 90 for 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one program may have, which is about all that its multiprocessor has
    threads: int  # of one multiprocessor
    l2_bytes: int
    overlaps: bool = False  # whether it has programmatic dependent launch

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. It leaves those of compute capability 7.5 to cuBLAS."""
        return self.capability >= 80

    @property
    def holds_large_tiles(self) -> bool:
        """Of 128 outputs by 256 rows, in its shared memory."""
        return self.shared_bytes > 128 * _KIB

    @property
    def has_fp8(self) -> bool:
        """In its tensor cores."""
        return self.capability >= 89

    def resident(self, wanted: int, warps: int, shared_bytes: int) -> int:
        """How many of the `wanted` programs fit on one multiprocessor."""
        return max(min(wanted, self.threads // (32 * warps), self.shared_bytes // shared_bytes), 1)

    def stages(self, wanted: int, stage_bytes: int, resident: int = 1) -> int:
        """How many of a pipeline's `wanted` stages fit, beside those of the other `resident` programs."""
        return min(wanted, max(self.shared_bytes // (resident * stage_bytes), 2))


CARDS = {
    "T4": DeviceProfile(75, 40, 64 * _KIB, 1024, 4 * _MIB),
    "A100": DeviceProfile(80, 108, 163 * _KIB, 2048, 40 * _MIB),
    "RTX 3090": DeviceProfile(86, 82, 99 * _KIB, 1536, 6 * _MIB),
    "L4": DeviceProfile(89, 58, 99 * _KIB, 1536, 48 * _MIB),
    "H100": DeviceProfile(90, 132, 227 * _KIB, 2048, 50 * _MIB, overlaps=True),
    "B200": DeviceProfile(100, 148, 227 * _KIB, 2048, 126 * _MIB, overlaps=True),
    "RTX 5090": DeviceProfile(120, 170, 99 * _KIB, 1536, 96 * _MIB, overlaps=True),
}
WITHOUT_A_GPU = CARDS["H100"]._replace(multiprocessors=4, overlaps=False)


def _read(device: torch.device) -> DeviceProfile:
    card: Any = torch.cuda.get_device_properties(device)
    capability, threads = 10 * card.major + card.minor, card.max_threads_per_multi_processor
    # Graphs hold overlapping launches from CUDA 12.3 on, and PyTorch also runs on older drivers.
    overlaps = capability >= 90 and not torch.version.hip and driver.version() >= 12030
    sizes = (card.multi_processor_count, card.shared_memory_per_block_optin, threads, card.L2_cache_size)
    return DeviceProfile(capability, *sizes, overlaps and os.environ.get("TRITON_INTERPRET", "") in ("", "0"))


@functools.cache
def profile_of(device: torch.device) -> DeviceProfile:
    """Where `TRITON_OVERRIDE_ARCH` has Triton write an older card's code, the shapes are that card's too."""
    own, named = _read(device) if device.type == "cuda" else WITHOUT_A_GPU, os.environ.get("TRITON_OVERRIDE_ARCH")
    other = next((each for each in CARDS.values() if named == f"sm{each.capability}"), own)
    return other._replace(multiprocessors=own.multiprocessors, overlaps=own.overlaps and other.overlaps)
