"""A new process with an empty cache of kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.generation import head_start
from hf_fastdecode.kernels.ahead import current_pass
from hf_fastdecode.ops import backend

from ..helpers import ON_GPU, random_state
from ..models import build, prompts, run

launch = pytest.importorskip("hf_fastdecode.kernels.launch")

PROGRAM = """
import json, torch
import hf_fastdecode as fd
from hf_fastdecode.kernels.compiler import waiting
from tests.models import build, prompts, run

waited, wait = [], waiting._wait_for_server
waiting._wait_for_server, waiting.build = lambda variant: waited.append(variant.name) or wait(variant), None
model = fd.patch(build("llama", 2).bfloat16(), require_graph=True)
output = run(model, **prompts(), do_sample=True, return_dict_in_generate=True, output_logits=True)
print(json.dumps([torch.stack(output.logits).tolist(), output.sequences.tolist(), fd.last_run(model).reasons, waited]))
"""


@pytest.mark.gpu
def test_the_first_program_and_the_next_give_the_same_bits(tmp_path):
    def program():
        env, root = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}, Path(__file__).parents[2]
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1]), done.stderr.count("waiting for Triton")

    ((*first, waited), lines), ((*second, waited_again), later_lines) = program(), program()
    assert first == second and "attend_causally" in waited and not waited_again and lines <= 1 and not later_lines


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1},
        {"num_beams": 4},
    ],
    ids=str,
)
def test_patch_requests_the_kernels_that_usual_calls_choose_their_tokens_with(kernels, monkeypatch, mode):
    requested, used, call = set(), set(), launch.Launch.__call__

    def record(self, *args):
        described = [*map(launch._describe, args + self.fixed), self.size]
        if not ON_GPU and self.kernel.__name__.startswith("sample"):  # whose noise is of another kind on a GPU
            described[0] = None
        (used if current_pass() is None else requested).add((self.kernel.__name__, repr(described)))
        if current_pass() is None:
            call(self, *args)

    model, state = build("llama"), random_state()
    monkeypatch.setattr(launch.Launch, "__call__", record)
    monkeypatch.setattr(backend, "may_compile_for", lambda device: True)
    head_start._request.cache_clear()
    fd.patch(model, fast_forward=False)
    assert torch.equal(random_state(), state) and not used
    run(model, **prompts(), **mode, max_new_tokens=2)
    assert used and not {name for name, _ in used - requested}
