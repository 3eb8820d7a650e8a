"""Chooses between the Triton kernels and their PyTorch references."""

import functools
import importlib
import os
from typing import NamedTuple

import torch

from ..kernels.failures import KernelUnavailable as KernelUnavailable
from ..kernels.failures import describe, has_any_failed
from ..kernels.failures import noting_failures as noting_failures
from .device_profile import OLDEST, profile_of
from .protocols import Ops

VARIABLE = "HF_FASTDECODE_BACKEND"


class Backend(NamedTuple):
    name: str
    ops: Ops
    cause: str | None = None  # why it is not Triton. It completes "because ...".

    @property
    def reason(self) -> str | None:
        return self.cause and f"The Triton kernels did not run, because {self.cause}."


@functools.cache
def load(name: str, cause: str | None = None) -> Backend:
    if name == "torch":
        from . import torch_backend

        return Backend(name, torch_backend, cause)
    from . import triton_backend

    return Backend(name, triton_backend, cause)


def is_interpreted() -> bool:
    """Whether kernels run in Triton's interpreter. Asking imports Triton."""
    from ..kernels.language import INTERPRETED

    return INTERPRETED


@functools.cache
def _why_unfit(device: torch.device) -> str | None:
    """Why compiled kernels cannot run on this device, as far as is known without the compiler."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA device"
    if torch.version.hip:
        return "they are written for NVIDIA GPUs"
    if profile_of(device).capability < OLDEST:
        return f"they need compute capability {OLDEST / 10} or above"
    try:
        importlib.import_module("triton")
    except Exception as error:
        return f"Triton did not start ({describe(error)})"
    return None


@functools.cache
def _why_probe_fails(device: torch.device) -> str | None:
    try:
        from ..kernels.launch import load_probe

        load_probe(device)
    except Exception as error:  # a driver that is older than Triton's assembler, or a GPU that is newer
        return f"a kernel could not be compiled and loaded for this GPU and driver ({describe(error)})"
    return None


def may_compile_for(device: torch.device) -> bool:
    return os.environ.get(VARIABLE) != "torch" and _why_unfit(device) is None and not is_interpreted()


def reference_because(cause: str) -> Backend:
    return load("torch", cause)


def choose(device: torch.device, *, probes: bool = False) -> Backend:
    """The probe kernel shows whether any kernel can run. On a new machine it waits a second for the compile server, so
    it is tried only if asked for, or once another kernel has failed."""
    forced = os.environ.get(VARIABLE)
    if forced == "torch":
        return reference_because(f"{VARIABLE} is torch")
    if forced and forced != "triton":
        raise ValueError(f"{VARIABLE} must be triton or torch, but is {forced!r}.")
    cause = _why_unfit(device)
    if cause is None and (probes or forced or has_any_failed()):
        cause = _why_probe_fails(device)
    if cause is None:
        return load("triton")
    if not forced:
        return reference_because(cause)
    if os.environ.get("TRITON_INTERPRET") and is_interpreted():
        return load("triton")
    raise RuntimeError(
        f"{VARIABLE} is triton, but the kernels cannot run: {cause}. "
        "To run them in Triton's interpreter, set TRITON_INTERPRET=1 before Triton is imported."
    )
