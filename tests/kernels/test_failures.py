"""A kernel that cannot be compiled or loaded leaves its work to the references, at whatever step that happens."""

import collections
import functools
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode import ops
from hf_fastdecode.ops import backend as backends
from hf_fastdecode.ops.noise import Placement
from hf_fastdecode.ops.state import Draw

from ..helpers import DEVICE, ON_GPU, randint, randn, random_state, tensor
from ..models import VOCAB, Spy, assert_as_stock, assert_same_output, build, prompts, run, run_patched, tiny
from .test_noise import written

launch = pytest.importorskip("hf_fastdecode.kernels.launch")

from hf_fastdecode.ops.noise import launcher as noise  # noqa: E402

ALWAYS, FIRST, SECOND = range(10**6), [0], [1]
FINISHING = {"sample_wide"}  # It follows a kernel that has finished some rows, so it is loaded before that one runs.


@pytest.fixture
def fail(monkeypatch, kernel_failures):
    """`fail(name, launches)` makes those launches of a kernel fail to load. None stands for every kernel."""
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton")
    monkeypatch.setattr(launch, "_failed", {}, raising=False)
    call, prepare = launch.Launch.__call__, launch.Launch.prepare
    seen, failed = collections.Counter(), []

    def refuse(*args):
        raise PermissionError("the cache is read-only")

    def arm(name, launches):
        def launch_or_fail(self, method, *args):
            own = self.kernel.__name__
            if method is call and own in FINISHING:
                return call(self, *args)
            seen[own] += 1
            if name in (own, None) and ".model." not in self.kernel.fn.__module__ and seen[own] - 1 in launches:
                failed.append(own)
                with monkeypatch.context() as patch:
                    patch.setattr(launch, "obtain", refuse)
                    patch.setattr(launch, "capability_of", lambda device: 90)
                    self._load("a new variant", args)
            return method(self, *args)

        monkeypatch.setattr(launch.Launch, "__call__", functools.partialmethod(launch_or_fail, call))
        monkeypatch.setattr(launch.Launch, "prepare", functools.partialmethod(launch_or_fail, prepare))

    if ON_GPU:
        noise.can_recompute(1, DEVICE)  # whose result is kept for the process
    yield arm
    assert failed, f"no kernel failed, of {dict(seen)}"
    kernel_failures.clear()


def failures(*names, once=()):
    """Each kernel at its first launch and at its second, after each of which it works again. Then all, for good."""
    cases = [(name, when) for name in names for when in (FIRST, SECOND)] + [(name, FIRST) for name in once]
    ids = [f"{name}-{when[0]}" for name, when in cases]
    return pytest.mark.parametrize(("name", "when"), [*cases, (None, ALWAYS)], ids=[*ids, "all"])


CALL = {"max_new_tokens": 3, "repetition_penalty": 3.0, "eos_token_id": None}
CALL |= {"suppress_tokens": list(range(9, VOCAB))}  # so that tokens repeat, and a stale history shows


@failures("follow", "scan", "sample", once=["record_ids", "sample_wide"])
def test_sampling(fail, name, when):
    fail(name, when)
    assert_as_stock(tiny("llama"), **prompts(), **CALL, do_sample=True, top_k=5, no_repeat_ngram_size=2)


@failures("scan", "sample")
def test_greedy_decoding(fail, name, when):
    fail(name, when)
    assert_as_stock(tiny("llama"), **prompts(), **CALL)


@failures("cut_by_shortlist", "cut_wide", "cut_band", "write_scores", "record_ids")
def test_a_callback_is_called_once_a_step(fail, name, when):
    fail(name, when)
    spies = Spy(), Spy()
    ours, theirs = ({"logits_processor": [spy]} for spy in spies)
    assert_as_stock(
        tiny("llama"),
        ours,
        theirs,
        **prompts(1),
        **CALL,
        do_sample=True,
        typical_p=0.9,
        output_scores=True,
        return_dict_in_generate=True,
    )
    torch.testing.assert_close(spies[0].seen, spies[1].seen)


@failures("scan", "select_candidates", "update_beams", "inherit", "record_ids", once=["trace_back"])
def test_beam_search(fail, name, when):
    fail(name, when)
    seen = [], []
    ours, theirs = (
        {"stopping_criteria": [lambda ids, scores, own=own: own.append(ids.tolist()) or ids[:, -1] == 7]}
        for own in seen
    )
    assert_as_stock(tiny("llama"), ours, theirs, **prompts(1), **CALL, num_beams=2, num_return_sequences=2)
    assert seen[0] == seen[1]


def assert_as_on_the_references(monkeypatch, **call):
    actual, state = run_patched(tiny("llama"), **call), random_state()
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    assert_same_output(actual, run_patched(tiny("llama"), **call))
    assert torch.equal(random_state(), state)


@failures("update_beams", once=["select_candidates"])
def test_one_group_of_a_diverse_search(fail, monkeypatch, name, when):
    fail(name, when)
    groups = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 4}
    assert_as_on_the_references(monkeypatch, **prompts(1), **groups, max_new_tokens=2, output_logprobs=True)


@failures("judge", once=["sample_band", "select_candidates"])
def test_the_keywords_that_stock_lacks(fail, monkeypatch, name, when):
    fail(name, when)
    call = {"seed": [4], "top_n_sigma": 2, "xtc_probability": 0.5, "frequency_penalty": 1.0, "top_logprobs": 2}
    assert_as_on_the_references(monkeypatch, **prompts(1), **call, do_sample=True, max_new_tokens=2)


@pytest.mark.parametrize("penalty", [1.0, 3.0], ids=["drafts at once", "drafts in turn"])
@failures("sample", once=["scan"])
def test_speculation(replayed_on_references, fail, penalty, name, when):
    fail(name, when)
    speculate_as_stock(repetition_penalty=penalty)


@pytest.mark.parametrize("name", ["look_up", "lay_out", "accept"])
@pytest.mark.parametrize("when", [FIRST, range(1, 99)], ids=["first", "later"])
def test_the_kernels_of_drafts(replayed_on_references, fail, name, when):
    fail(name, when)
    speculate_as_stock(repetition_penalty=1.0)


@pytest.mark.parametrize("when", [ALWAYS, range(1, 99, 2)], ids=["always", "now and then"])
def test_a_draft_model_s_draws_which_read_the_call_s_history(replayed_on_references, fail, when):
    fail("sample", when)
    speculate_as_stock(build("llama"))


def speculate_as_stock(drafter=True, **call):
    model, ids = build("llama"), tensor([[3, 4, 5, 3, 4, 3]])
    call = CALL | call | {"input_ids": ids, "do_sample": True, "top_k": 2, "max_new_tokens": 16 if ON_GPU else 6}
    call |= {"suppress_tokens": [0, 1, 2, *range(6, VOCAB)]}
    expected, state = run(model, **call), random_state()
    assert_same_output(run(fd.patch(model), **call, speculate=drafter), expected)
    assert torch.equal(random_state(), state) and fd.last_run(model).drafted


@failures("sample")
def test_rows_that_leave_the_batch(replayed_on_references, fail, name, when):
    fail(name, when)
    model, call = build("llama"), {**prompts(), **CALL, "do_sample": True}
    expected, state = run(model, **call), random_state()
    actual = run(fd.patch(model), **call | {"max_new_tokens": [1, 3]})
    assert torch.equal(actual[1], expected[1]) and torch.equal(random_state(), state)


def use_the_ops():
    torch.manual_seed(0)
    logits, counts, results = randn(2, 70), ops.TokenCounts(2, 70, DEVICE), []
    counts.update(randint(70, 2, 30), prompt=True)
    search = fd.FusedBeamScorer(2).start(1, max_new_tokens=2)
    for _ in range(2):
        counts.update(tensor([[31] * 200 + [63]]), slots=[1])
        counts.reorder([1, 0])
        scores = logits.clone()
        ops.apply_penalties(scores, counts, repetition_penalty=1.5, frequency_penalty=0.01, out=scores)
        results += [scores, ops.sample(scores, top_k=9), search.step(scores), counts.to_dense()]
    results += [fd.FastTopKLogitsWarper(4)(None, logits), ops.beam_step(logits, [0, 2], 2)]
    copy = pickle.loads(pickle.dumps(counts))
    return [
        *results,
        ops.apply_penalties(logits, copy, repetition_penalty=2.0),
        search.hypotheses()[0][0].tokens,
        random_state(),
    ]


@pytest.mark.parametrize(
    ("name", "when"),
    [("record_ids", SECOND), ("inherit", SECOND), ("write_scores", SECOND), ("scan", [0, 3]), (None, ALWAYS)],
    ids=str,
)
def test_the_public_ops(fail, monkeypatch, name, when):
    fail(name, when)
    actual = use_the_ops()
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    torch.testing.assert_close(actual, use_the_ops())


def test_the_merge_of_a_wide_search(fail):
    fail("merge_candidates", ALWAYS)
    scores = randn(2, 70)
    assert torch.equal(ops.beam_step(scores, [0, 2], 64).scores, scores.flatten().topk(64).values)


@pytest.mark.parametrize("kind", ["all rows", "some rows", "speculating"])
def test_claimed_noise_is_drawn_again_as_the_kernels_would_recompute_it(monkeypatch, kind):
    if not ON_GPU:  # The kernel stands in for `exponential_` on CUDA, and an offset for the generator.
        offsets, none = iter(range(40, 10**4, 400)), tensor([], torch.int64)
        monkeypatch.setattr(noise, "can_recompute", lambda *_: True)
        monkeypatch.setattr(noise, "_uses_log1p", lambda _: False)
        monkeypatch.setattr(noise, "_layout", lambda *_: (256, 4))
        monkeypatch.setattr(noise, "_pieces", noise._pieces.__wrapped__)
        monkeypatch.setattr(noise, "_claim", lambda *_: (2**63 + 5, next(offsets)))
        monkeypatch.setattr(
            noise, "_fill", lambda whole, *at: whole.copy_(written(noise._at(*at, 256, none), *whole.shape))
        )
    torch.manual_seed(2**63 + 5)
    rows, idle, claims = np.array([4, 2, 0]), np.zeros(5, bool), {}
    for step, firsts in enumerate([[0, 0, 0], [0, -1, 0], [0, -2, -1]]):
        firsts = tensor(firsts) if kind == "speculating" else np.array(firsts)
        draw = Draw(placement=None if kind == "all rows" else Placement(5, rows, firsts, idle, claims))
        source, state = noise.next_noise(draw, step, 3, 100, DEVICE), random_state()
        assert torch.equal(noise.noise_values(source, draw, step, 3, 100, DEVICE), written(source, 3, 100))
        assert torch.equal(random_state(), state) and source.given is None


def test_a_failure_is_compiled_once_logged_once_and_noted_in_each_block(monkeypatch, caplog, kernel_failures):
    from hf_fastdecode.kernels import failures

    def run_out(*args):
        compiled.append(None)
        raise pytest.importorskip("triton").OutOfResources(2, 1, "shared memory")

    def attempt(dtype=torch.int32):
        with pytest.raises(backends.KernelUnavailable, match=r"`probe`.*OutOfResources"):
            launch.Launch(launch.probe, DEVICE, (1, 1))(tensor([0], dtype))

    compiled = []
    for module, name in ((launch, "_loaded"), (launch, "_failed"), (failures, "_reasons")):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_has_one_gpu", lambda: True)
    monkeypatch.setattr(launch, "obtain", run_out)
    monkeypatch.setattr(launch, "capability_of", lambda device: 90)
    with caplog.at_level(logging.WARNING, "hf_fastdecode"), backends.noting_failures() as outer:
        attempt(), attempt(torch.int64)
        with backends.noting_failures() as later:
            attempt()
        with backends.noting_failures() as elsewhere, ThreadPoolExecutor(1) as pool:
            pool.submit(attempt).result()
    assert len(compiled) == 2 and [record.name for record in caplog.records] == ["hf_fastdecode"]
    assert len(outer) == 1 and later == outer and not elsewhere
    kernel_failures.clear()


def test_the_exception_is_imported_without_triton():
    code = "import sys; sys.modules['triton'] = None; from hf_fastdecode.ops.backend import KernelUnavailable"
    subprocess.run([sys.executable, "-c", code], check=True)
