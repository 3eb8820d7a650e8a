"""A patched model of any architecture gives stock's results, by the path that `docs/models.md` lists for it.

With `SUPPORT_TABLE=FILE` in the environment, each test appends the path that it saw to that file as a line of JSON.
"""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode import compat

from .architectures import KIND_OF, build
from .helpers import ON_GPU, random_state
from .models import run

MODES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "top_p": 0.9}, "beams": {"num_beams": 3}}
CALL = {"repetition_penalty": 1.2, "max_new_tokens": 7, "return_dict_in_generate": True}


def documented_forward(model_type):
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    return re.search(rf"^\| {KIND_OF[model_type]} \| (\w+) \|.*`{model_type}`", page, re.MULTILINE)[1]


@pytest.mark.parametrize("model_type", KIND_OF)
def test_results_are_stock_s(model_type, monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")  # which switches the shared cache on
    model, inputs = build(model_type)
    expected = {mode: (run(model, **inputs, **CALL, **settings), random_state()) for mode, settings in MODES.items()}
    fd.patch(model)
    paths = {}
    for mode, settings in MODES.items():
        actual, (stock, state) = run(model, **inputs, **CALL, **settings), expected[mode]
        assert type(actual) is type(stock) and list(actual) == list(stock)
        assert actual.sequences.tolist() == stock.sequences.tolist(), mode
        assert torch.equal(random_state(), state)
        used = fd.last_run(model)
        assert used.cuda_graph == (ON_GPU and used.shared_cache)
        paths[mode] = [used.loop, used.backend, "replayed" if used.shared_cache else "eager"]
    if path := os.environ.get("SUPPORT_TABLE"):
        with open(path, "a") as table:
            print(json.dumps({"model_type": model_type, "kind": KIND_OF[model_type], **paths}), file=table)
    forward = "eager" if compat.too_old_to_replay() else documented_forward(model_type)
    assert list(paths.values()) == [["fused", "triton" if ON_GPU else "torch", forward]] * len(MODES)
