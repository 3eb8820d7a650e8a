"""Several processes, and models that do not fit one device."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import transformers as hf

import hf_fastdecode as fd

from ..helpers import DEVICE, ON_GPU
from ..models import assert_same_output, build, prompts, run

ROOT = Path(__file__).parents[2]


def launch_on_two_cpus(script):
    """`--multi_gpu` is the launcher that starts several processes without MPI. They are kept off any GPU."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, script]
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-3000:]
    return [line for line in result.stdout.splitlines() if "Gloo" not in line]


@pytest.mark.hub
@pytest.mark.skipif(ON_GPU, reason="compares with one process on the CPU")
@pytest.mark.slow
def test_prompts_split_across_processes_give_one_process_s_texts(capsys):
    runpy.run_path(str(ROOT / "examples/split_prompts.py"))
    alone = capsys.readouterr().out.splitlines()
    assert len(set(alone)) == 5 and launch_on_two_cpus("examples/split_prompts.py") == alone


@pytest.mark.slow
def test_synced_ranks_that_finish_at_different_steps():
    printed = launch_on_two_cpus("tests/deployment/synced_ranks.py")
    assert sorted(printed) == ["rank 0 of 2 made 3 tokens", "rank 1 of 2 made 7 tokens"]


def loaded(folder, **placement):
    build("llama", layers=2).save_pretrained(folder / "model")
    return hf.AutoModelForCausalLM.from_pretrained(folder / "model", offload_folder=folder / "offload", **placement)


def split(folder, second_layer):
    main = DEVICE.index if ON_GPU else "cpu"
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    return loaded(folder, device_map=dict.fromkeys(names, main) | {"model.layers.1": second_layer})


PLACEMENTS = {
    "auto": lambda folder: loaded(folder, device_map="auto"),
    "a layer on the cpu": lambda folder: split(folder, "cpu"),
    "a layer on disk": lambda folder: split(folder, "disk"),
    "cpu offload": lambda folder: accelerate.cpu_offload(build("llama").cpu(), DEVICE),
    "disk offload": lambda folder: accelerate.disk_offload(build("llama").cpu(), folder, DEVICE),
}


@pytest.mark.every_transformers
@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_placed_model_gives_stock_s_results(tmp_path, placement):
    model = PLACEMENTS[placement](tmp_path)
    for mode in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
        expected = run(model, **prompts(), **mode)
        with fd.patched(model, strict=True):
            assert_same_output(run(model, **prompts(), **mode), expected)
        assert fd.last_run(model).cuda_graph == (ON_GPU and placement == "auto")
