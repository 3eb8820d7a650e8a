"""`python -m hf_fastdecode.run`, in real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from .forward.helpers import NEEDS_5_17, fresh
from .helpers import DEVICE, ON_GPU
from .models import tokenizer

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
RUNNER = [sys.executable, "-m", "hf_fastdecode.run"]
LOG_EACH_RUN = """
import logging, os
logger = logging.getLogger("hf_fastdecode")
logger.setLevel(logging.DEBUG)
logger.addHandler(logging.FileHandler(os.path.join(os.path.dirname(__file__), "runs.log")))
"""


def run(*command, **options):
    return subprocess.run([*RUNNER, *map(str, command)], cwd=ROOT, capture_output=True, text=True, **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a model, and a `sitecustomize` of the user's own, which logs each call of every process."""
    fresh("llama").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(LOG_EACH_RUN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton" if ON_GPU else "torch")
    return tmp_path


def summaries(folder):
    lines = (folder / "runs.log").read_text().splitlines()
    return [line.split()[2].rstrip(",") for line in lines if line.startswith("fast path:")]


def installed(name, *modules):
    for module in modules:
        pytest.importorskip(module)
    return shutil.which(name, path=BIN) or pytest.skip(f"needs {name}")


SCRIPT = """
import multiprocessing, sys

def generate(folder, device):
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    model.generate(torch.tensor([[5, 6]], device=device), min_new_tokens=3, max_new_tokens=3)
    return model

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=generate, args=sys.argv[1:])
    child.start()
    from hf_fastdecode import last_run, unpatch
    unpatch(model := generate(*sys.argv[1:]))
    model.generate(max_new_tokens=2)
    child.join()
    sys.exit(7 if last_run(model).shared_cache and not child.exitcode else 1)
"""


@NEEDS_5_17
@pytest.mark.slow
def test_a_script_and_its_child_are_patched(folder):
    (folder / "script.py").write_text(SCRIPT)
    result = run(sys.executable, folder / "script.py", folder, DEVICE)
    assert result.returncode == 7, result.stderr
    assert summaries(folder) == ["yes", "yes"]


def test_a_command_gets_its_arguments_and_input_and_pays_for_no_import():
    program = "import sys; print(sys.argv[1:], input(), {'torch', 'hf_fastdecode'} & set(sys.modules))"
    result = run("--", sys.executable, "-c", program, "--help", "a b", "--", "$HOME", input="hello")
    assert result.stdout == "['--help', 'a b', '--', '$HOME'] hello set()\n"


def test_a_signal_reaches_the_command():
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("no-such-command", 127, "no such command"),
        ("train.py", 127, "no such command. To run a script, put `python` before it"),
        ("./LICENSE", 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_run_gets_one_line(command, status, message):
    result = run(command, "--flag")
    assert (result.returncode, result.stderr) == (status, f"error: cannot run {command!r}: {message}\n")


def test_no_command():
    assert (result := run()).returncode == 2 and "a command is needed" in result.stderr


@pytest.mark.slow
@NEEDS_5_17
def test_lm_eval(folder):
    rows = [{"question": text, "answer": "a"} for text in ("the cat", "a dog sat", "why")]
    (folder / "rows.json").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "tiny",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 6, "min_new_tokens": 3},
    }
    (folder / "tiny.yaml").write_text(json.dumps(task))
    options = ["--model_args", f"pretrained={folder}", "--device", DEVICE, "--batch_size", 2]
    result = run(installed("lm_eval"), "--model", "hf", "--tasks", folder / "tiny.yaml", *options)
    assert result.returncode == 0, result.stderr[-3000:]
    assert summaries(folder) == ["yes", "yes"]


@pytest.mark.slow
@NEEDS_5_17
def test_transformers_serve(folder):
    program = installed("transformers", "fastapi", "uvicorn", "openai")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "serve", folder, "--host", "127.0.0.1", "--port", port, "--device", DEVICE]
    server = subprocess.Popen([*RUNNER, *map(str, command)], cwd=ROOT, start_new_session=True)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def chat(**settings):
        body = {"model": str(folder), "messages": [{"role": "user", "content": "the cat"}], "max_tokens": 6} | settings
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=240) as response:
            return response.read()

    try:
        for _ in range(480):
            with socket.socket() as client:
                if server.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        assert b'"content"' in chat(stop=["never"]) and b'"delta"' in chat(stream=True, temperature=0.7, seed=1)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert summaries(folder) == ["yes", "yes"]
