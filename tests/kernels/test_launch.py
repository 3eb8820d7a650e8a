import collections
import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode import FusedBeamScorer, ops
from hf_fastdecode.kernels.ahead import Urgency, request_kernels, run_compiled

from ..helpers import DEVICE, randint, randn
from ..models import prompts, run, tiny

launch = pytest.importorskip("hf_fastdecode.kernels.launch")


def test_batch_history_settings_and_seed_compile_nothing_new(kernels, monkeypatch):
    variants, call = set(), launch.Launch.__call__

    def record(self, *args):
        variant = [self.kernel.__name__, self.size]
        launch._lower(args + self.fixed, variant, [])
        variants.add(tuple(variant))
        call(self, *args)

    def work(rows, length, k, p, seed):
        torch.manual_seed(seed)
        logits = randn(rows, 128)
        scores = ops.apply_penalties(
            logits, randint(128, rows, length), repetition_penalty=1.0 + p, temperature=0.1 + p
        )
        ops.sample(ops.filter_logits(scores, top_k=k, top_p=p), top_k=k, top_p=p)
        FusedBeamScorer(rows, length_penalty=p).start(1, max_new_tokens=length, eos_token_id=1).step(logits)

    monkeypatch.setattr(launch.Launch, "__call__", record)
    # A row that may keep many tokens gets a larger program while the chip has room, so there are two sets of variants.
    work(2, 7, 5, 0.5, 0)
    work(2, 7, 0, 0.5, 0)
    first = set(variants)
    for arguments in [(1, 1, 1, 0.9, 2**63 + 1), (3, 16, 16, 1.0, 1), (4, 9, 0, 0.7, 5), (16, 40, 0, 0.25, 2**32)]:
        work(*arguments)
    assert variants == first


def test_the_usual_samplers_share_their_large_kernels(kernels, monkeypatch):
    variants, call = collections.defaultdict(set), launch.Launch.__call__

    def record(self, *args):
        variants[self.kernel.__name__].add(repr([*map(launch._describe, args + self.fixed), self.size]))
        call(self, *args)

    monkeypatch.setattr(launch.Launch, "__call__", record)
    model = fd.patch(tiny("llama"), fast_forward=False)
    for rows, settings in [
        (1, {"eos_token_id": None}),
        (2, {"repetition_penalty": 1.2, "top_p": 0.9, "temperature": 0.5}),
        (2, {"min_p": 0.1, "max_new_tokens": [1, 2], "top_k": 7}),
    ]:
        run(model, **prompts(rows), **{"max_new_tokens": 2, "do_sample": True, "top_k": 5} | settings)
    assert len(variants["sample"]) == len(variants["sample_wide"]) == 1


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the disk, the compile server and the driver. Returns what happens, in order."""
    events, disk = [], set()

    def obtain(variant):
        events.append(("wait", warps := variant.options["num_warps"]))
        disk.add(warps)
        return warps

    def function(warps, *_):
        return types.SimpleNamespace(launch=lambda *_: events.append(("launch", warps)))

    def request(variant, urgency):
        events.append((urgency.name, variant.options["num_warps"]))

    fakes = {"INTERPRETED": False, "_loaded": {}, "obtain": obtain, "request": request, "Function": function}
    for name, fake in (fakes | {"capability_of": lambda device: 90, "_has_one_gpu": lambda: True}).items():
        monkeypatch.setattr(launch, name, fake)
    monkeypatch.setattr(launch.variants, "fetch", lambda variant: variant.options["num_warps"] in disk or None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    return events


def probes(*warps):
    for each in warps:
        launch.Launch(launch.probe, torch.device("cpu"), (1, 1), size=launch.Size(each))(torch.zeros(1).int())
    return "done"


def test_work_that_lacks_kernels_requests_them_all_before_it_waits(compiler):
    probes(1)
    compiler.clear()
    assert run_compiled(lambda: probes(1, 2, 1, 4, 2), lambda: request_kernels(lambda: probes(1, 8), Urgency.SPARE))
    assert compiler == [
        *[("launch", 1), ("NEEDED", 2), ("NEEDED", 4), ("SPARE", 8)],
        *[("launch", 1), ("wait", 2), ("launch", 2), ("launch", 1), ("wait", 4), ("launch", 4), ("launch", 2)],
    ]


def test_work_whose_kernels_are_on_disk_runs_once(compiler, monkeypatch):
    probes(1, 2)
    compiler.clear()
    monkeypatch.setattr(launch, "_loaded", {})
    assert run_compiled(lambda: probes(1, 2), lambda: 1 / 0) == "done"
    assert [each for each in compiler if each[0] != "wait"] == [("launch", 1), ("launch", 2)]


def test_a_tensor_on_the_host_is_refused(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    probe = launch.Launch(launch.probe, torch.device("cuda", 0), (1, 1))
    with pytest.raises(ValueError, match="not on cuda"):
        probe(torch.zeros(1, dtype=torch.int32, device="cpu"))


@pytest.mark.gpu
def test_a_launch_as_the_first_work_of_a_thread():
    out, probe = torch.zeros(2, dtype=torch.int32, device=DEVICE), launch.Launch(launch.probe, DEVICE, (1, 1))
    probe(out)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(probe, out[1:]).result()
    assert out.tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(kernels):
    logits = randn(3, 5000, scale=3).to("cuda:1")
    torch.manual_seed(0)
    expected = torch.multinomial(logits.softmax(-1), 1)[:, 0]
    torch.manual_seed(0)
    assert torch.equal(ops.sample(logits).tokens, expected)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_kernels_follow_the_current_stream(kernels):
    logits = randn(4, 50304)
    ops.sample(logits, temperature=0)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        logits[:, 77] = 100
        assert ops.sample(logits, temperature=0).tokens.tolist() == [77] * 4
