import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_fastdecode.ops.device_profile import CARDS

triton = pytest.importorskip("triton")

LAYERS = {"attend", "normalise", "gate", "project", "project_gated", "project_experts", "delta_rule"}
SELECTING = {"sample", "sample_wide", "sample_band", "cut_by_shortlist", "cut_wide"}
ON_LOGITS = {"scan", "write_scores", "select_candidates", *SELECTING}
BOOKKEEPING = {
    "record_ids",
    "inherit",
    "follow",
    "update_beams",
    "trace_back",
    "look_up",
    "lay_out",
    "rescore",
    "accept",
}
SCANS = {"convolve_blocks", "solve_blocks", "delta_rule_runs", "scan_runs"}
REPLAYS = {"convolve_drafts", "delta_rule_drafts"}  # which overlap
GUIDING = {"summarise_blocks", "guide"}
KERNELS = {
    "forward": {
        *LAYERS,
        "copy_state",
        "store_tokens",
        "route",
        "convolve",
        "checksum",
        "attend_causally",
        *SCANS,
        *REPLAYS,
        "scan_drafts",
        "expand",
    },
    "sampling": {*ON_LOGITS, *BOOKKEEPING, "probe", "cut_band", "write_noise", "judge", "merge_candidates", *GUIDING},
}
STREAMING = {*LAYERS, *ON_LOGITS, "copy_state", "checksum", "attend_causally"} - {"sample_band"}
OVERLAPPING = {*LAYERS, *ON_LOGITS, *REPLAYS, "route", "convolve", "cut_band", "merge_candidates", "update_beams"}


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
@pytest.mark.parametrize(
    "card", [pytest.param(each, marks=[pytest.mark.every_triton] * (each in ("H100", "T4"))) for each in CARDS]
)
def test_every_kernel_compiles_with_no_gpu(card, half):
    if torch.cuda.is_available() and card != "H100":
        pytest.skip("the run without a GPU compiles for the other cards")
    built, profile = json.loads(python("-m", "tests.kernels.compile_all", card, half)), CARDS[card]
    optional = {"round_rows": profile.has_fp8, "add_parts": profile.has_tensor_cores} if half == "forward" else {}
    extra = set(filter(optional.get, optional))
    assert {kernel["name"] for kernel in built} == KERNELS[half] | extra
    for kernel in built:
        assert kernel["bytes"] > 0 and kernel["shared"] <= profile.shared_bytes, kernel
        assert 0 <= kernel["unpassed"] <= 4, kernel  # Triton's scratch pointers, for which the launcher has zeros
        assert kernel["overlaps"] == kernel["waits"] and not kernel["races"], kernel
        if kernel["name"] == "cut_by_shortlist":  # whose histogram Triton does not count
            assert kernel["shared"] + 16 * 1024 <= profile.shared_bytes, kernel
    overlapping = OVERLAPPING & KERNELS[half] | extra if profile.overlaps else set()
    assert {kernel["name"] for kernel in built if kernel["overlaps"]} == overlapping
    if card != "H100":
        return
    streaming = [kernel for kernel in built if kernel["aligned"] and kernel["name"] in STREAMING]
    assert {kernel["name"] for kernel in streaming} == STREAMING & KERNELS[half]
    for kernel in streaming:  # a bias or a chosen logit is read on its own
        assert kernel["loads"].get("16", 0) > 2 * kernel["loads"].get("2", 0), kernel


WITHOUT_THE_WAIT = """
import torch, triton
from hf_fastdecode.kernels.model import products
from tests.kernels import compile_all as every

products.finished = triton.jit(every.unchanged)
rows, layer = torch.zeros(2048, 1024, dtype=torch.bfloat16), every.random_layer("w4a16", 2048, 1024, device=every.CPU)
every.HALVES["one"] = (lambda: every.projections.project(rows, [layer], rows.dtype), lambda: None)
every.main("H100", "one")
"""


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="only this release is known to have the race")
def test_a_product_that_is_not_waited_for_is_found():
    assert json.loads(python("-c", WITHOUT_THE_WAIT))[0]["races"]


IN_ORDER = """
import sys, triton
from hf_fastdecode.kernels.compiler.variants import Constant, Variant, run_triton
from hf_fastdecode.kernels.beams import select
from hf_fastdecode.kernels.sampling import sample, scan

triton.compile = lambda source, **_: source.hash()
kernels = {"scan": scan.scan, "sample": sample.sample, "beams": select.select_candidates}
keys = {
    name: run_triton(Variant(fn.__module__, fn.__name__, "", (Constant(0),) * fn.__code__.co_argcount, {}, 90, {}))
    for name in sys.argv[1:]
    for fn in [kernels[name].fn]
}
print(sorted(keys.items()))
"""


@pytest.mark.every_triton
def test_a_kernel_compiles_under_one_key_whichever_came_before_it():
    assert python("-c", IN_ORDER, "scan", "sample", "beams") == python("-c", IN_ORDER, "beams", "sample", "scan")


QUANTISED = """
from tests.kernels import compile_all as every

every.HALVES["one"] = (every.exercise_quantised_weights, lambda: None)
every.main("RTX 3090", "one")
"""


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the run without a GPU compiles for the other cards")
@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="later releases compile every kernel for it")
def test_quantised_tiles_fit_a_card_with_little_shared_memory():
    assert max(each["shared"] for each in json.loads(python("-c", QUANTISED))) <= CARDS["RTX 3090"].shared_bytes
