import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

LAYERS = {"attend", "normalise", "gate", "project", "project_gated", "project_experts", "delta_rule"}
ON_LOGITS = {"scan", "sample", "store_cuts", "write_scores", "select_candidates"}
BOOKKEEPING = {"record_ids", "inherit", "follow", "update_beams", "trace_back", "look_up", "lay_out", "accept"}
KERNELS = {
    "forward": {*LAYERS, "copy_state", "store_tokens", "route", "convolve"},
    "sampling": {*ON_LOGITS, *BOOKKEEPING, "_probe", "write_noise", "judge", "merge_candidates"},
}
STREAMING = {*LAYERS, *ON_LOGITS, "copy_state"}
OVERLAPPING = {*LAYERS, "route", "convolve", "select_candidates", "merge_candidates", "update_beams"}


def python(*arguments):
    """Runs a program with the interpreter off, and returns the last line that it prints."""
    unset = ("TRITON_INTERPRET", "TRITON_STORE_BINARY_ONLY")  # The tests read the PTX.
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # which only slows the compiler here
    if "TRITON_CACHE_DIR" in env:  # whose entries may have no PTX
        env["TRITON_CACHE_DIR"] += "/with-ptx"
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("half", KERNELS)
@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.every_triton)])
def test_every_kernel_compiles_with_no_gpu(capability, half):
    built = json.loads(python("-m", "tests.kernels.compile_all", str(capability), half))
    assert {kernel["name"] for kernel in built} == KERNELS[half]
    for kernel in built:
        assert kernel["bytes"] > 0 and kernel["shared"] <= 99 * 1024, kernel  # all that sm_86 and sm_89 give a program
        assert kernel["overlaps"] == kernel["waits"], kernel
        if kernel["name"] == "store_cuts":  # Triton asks for no more than 48 KiB, of which the histogram takes 16
            assert kernel["shared"] <= 32 * 1024, kernel
    overlapping = OVERLAPPING & KERNELS[half] if capability >= 90 else set()
    assert {kernel["name"] for kernel in built if kernel["overlaps"]} == overlapping
    streaming = [kernel for kernel in built if kernel["aligned"] and kernel["name"] in STREAMING]
    assert {kernel["name"] for kernel in streaming} == STREAMING & KERNELS[half]
    for kernel in streaming:  # a bias or a chosen logit is read on its own
        assert kernel["loads"].get("16", 0) > 2 * kernel["loads"].get("2", 0), kernel


IN_ORDER = """
import sys, triton
from hf_fastdecode.kernels import launch
from hf_fastdecode.kernels.beams import select
from hf_fastdecode.kernels.sampling import sample, scan

triton.compile = lambda source, **_: source.hash()
kernels = {"scan": scan.scan, "sample": sample.sample, "beams": select.select_candidates}
keys = {
    name: launch.compile_kernel(kernels[name], (0,) * len(kernels[name].arg_names), launch.SMALL)
    for name in sys.argv[1:]
}
print(sorted(keys.items()))
"""


@pytest.mark.every_triton
def test_a_kernel_compiles_under_one_key_whichever_came_before_it():
    assert python("-c", IN_ORDER, "scan", "sample", "beams") == python("-c", IN_ORDER, "beams", "sample", "scan")
