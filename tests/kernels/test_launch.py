import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_fastdecode import FusedBeamScorer, ops

from ..helpers import randint, randn

launch = pytest.importorskip("hf_fastdecode.kernels.launch")


def test_batch_history_settings_and_seed_compile_nothing_new(kernels, monkeypatch):
    variants, call = set(), launch.Launch.__call__

    def record(self, *args):
        variant = [self.kernel.__name__, self.size]
        launch._lower(args + self.fixed, variant)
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


def test_threads_that_meet_a_new_variant_together_share_one_kernel(monkeypatch):
    """A second one would replace the first, which Triton then unloads from under any graph that holds it."""
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "compile_kernel", lambda *args: time.sleep(0.1))
    monkeypatch.setattr(launch, "_Code", lambda compiled: object())
    probe = launch.Launch(launch._probe, torch.device("cpu"), (1, 1))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: probe.load((), ()), range(4)))) == 1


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
