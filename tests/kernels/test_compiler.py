"""The compile server, in real processes. Compiling needs no GPU."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.every_triton

PRELUDE = """
import logging, os, signal, sys, threading, time
from hf_fastdecode.kernels.ahead import Urgency, one_call
from hf_fastdecode.kernels.compiler import requests, variants, waiting
from hf_fastdecode.kernels.compiler.variants import Runtime, Variant, fetch
from hf_fastdecode.kernels.compiler.waiting import obtain

def probe(warps=4, type="*i32", module="hf_fastdecode.kernels.probe"):
    options = {"num_warps": warps, "enable_fp_fusion": False}
    return Variant(module, "probe", "", (Runtime(type),), options, 90, variants.environment())

def endless(number):
    return probe(number, module="endless")

def started(*numbers):
    while not all(os.path.exists(f"started-{each}") for each in numbers):
        time.sleep(0.01)

def refuse(variant):
    raise AssertionError("The program's own process compiled.")

own_build, waiting.build = waiting.build, refuse
"""
# Importing this "kernel" leaves the child's process id in a file, and never ends.
ENDLESS = """
import itertools, os, time
for number in itertools.count():
    try:
        print(os.getpid(), file=open(f"started-{number}", "x"), flush=True)
    except FileExistsError:
        continue
    time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    env |= {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(Path(__file__).parents[2])}

    def start(code):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        return subprocess.Popen(
            command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    return start


def output_of(process):
    """It returns only once every process that holds the program's output has closed it."""
    out, errors = process.communicate(timeout=200)
    assert process.returncode == 0 and not errors, errors
    return out.split()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_gone(*pids):
    for _ in range(3000):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.02)
    raise AssertionError(f"Some of {pids} still run.")


QUIET = "logging.disable()\n"


def test_a_kernel_on_disk_needs_no_server_and_a_damaged_one_is_compiled_again(start, tmp_path):
    code = QUIET + "print(obtain(probe(2)).threads, bool(requests._connection.pid), 'torch' in sys.modules)"
    assert output_of(start(code)) == ["64", "True", "False"]
    assert output_of(start(code)) == ["64", "False", "False"]
    (file,) = tmp_path.glob("cache/*/probe-*")
    file.write_bytes(file.read_bytes()[:-9])
    assert output_of(start(code)) == ["64", "True", "False"]


def test_processes_that_share_a_cache_get_the_same_binaries(start):
    code = """
    import hashlib
    logging.disable()
    for warps in (1, 2, 4):
        requests.request(probe(warps), Urgency.LIKELY)
    print(*(hashlib.md5(obtain(probe(warps)).cubin).hexdigest() for warps in (1, 2, 4)))
    """
    first, *others = map(output_of, [start(code) for _ in range(3)])
    assert len(set(first)) == 3 and others == [first, first]


def test_compiles_run_side_by_side_and_end_with_the_program_even_after_a_fork(start, tmp_path):
    code = """
    logging.disable()
    requests.request(endless(1), Urgency.SPARE)
    started(0)
    requests.request(endless(2), Urgency.LIKELY)
    started(1)
    print(obtain(probe()).threads, requests._connection.pid, flush=True)  # which waits for neither
    if not (child := os.fork()):
        os.close(1), os.close(2)
        time.sleep(600)
    print(child)
    """
    threads, server, child = output_of(start(code))
    try:
        assert threads == "128"
        assert_gone(server, *(int((tmp_path / f"started-{each}").read_text()) for each in (0, 1)))
        assert is_running(child)
    finally:
        os.kill(int(child), 9)


def test_a_child_that_is_forked_during_a_compile_has_a_server_of_its_own(start):
    code = """
    logging.disable()
    requests.request(probe(1), Urgency.NEEDED)
    parent_s = requests._connection.pid
    if not os.fork():
        print(obtain(probe(2)).threads, requests._connection.pid not in (0, parent_s), flush=True)
        os._exit(0)
    os.wait()
    print(obtain(probe(1)).threads, requests._connection.pid == parent_s)
    """
    assert output_of(start(code)) == ["64", "True", "32", "True"]


def test_ctrl_c_ends_the_wait_and_leaves_the_server_alone(start):
    code = """
    logging.disable()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    requests.request(endless(1), Urgency.SPARE)
    started(0)
    files = len(os.listdir("/proc/self/fd"))
    threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
    try:
        obtain(endless(1))
    except KeyboardInterrupt:
        print(len(os.listdir("/proc/self/fd")) - files, os.waitpid(requests._connection.pid, os.WNOHANG)[0])
    """
    assert output_of(start(code)) == ["0", "0"]


@pytest.mark.parametrize(
    "fault",
    [
        "sys.executable = '/no/such/python'",
        "sys.executable = '/bin/false'",
        "requests.request(endless(1), Urgency.SPARE); started(0); os.killpg(requests._connection.pid, 9)",
    ],
    ids=["no interpreter", "another program", "killed"],
)
def test_without_a_server_the_program_compiles(start, fault):
    code = f"{QUIET}waiting.build = own_build; {fault}; print(obtain(probe(1)).threads, obtain(probe(2)).threads)"
    assert output_of(start(code)) == ["32", "64"]


def test_an_error_of_the_compiler_is_raised_in_the_program(start):
    code = """
    logging.disable()
    waiting.build = own_build
    try:
        obtain(probe(type="fp32"))
    except Exception as error:
        print(type(error).__name__)
    """
    assert output_of(start(code)) == ["CompilationError"]


def test_a_server_that_has_left_for_want_of_work_is_started_again(start):
    code = """
    logging.disable()
    requests.IDLE_SECONDS = 0
    requests._START = "import hf_fastdecode.kernels.compiler.requests as r; r.IDLE_SECONDS = 0.1; " + requests._START
    obtain(probe(1))
    first = requests._connection.pid
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    print(obtain(probe(2)).threads, requests._connection.pid != first, os.path.exists(f"/proc/{first}"))
    """
    assert output_of(start(code)) == ["64", "True", "False"]


def test_a_long_wait_is_logged_once_in_a_call(start, tmp_path):
    code = """
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    waiting.LONG_WAIT = 0
    with one_call():
        obtain(probe(1)), obtain(probe(2))
    with one_call():
        obtain(probe(1))
    waiting.LONG_WAIT = 600
    obtain(probe(4))
    """
    said = " ".join(output_of(start(code)))
    assert said.count("compile") == 1 and f"kept on disk, in {tmp_path / 'cache'}" in said
