import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.hf import probes

pytestmark = pytest.mark.every_transformers


@pytest.mark.parametrize("loop", ["_sample", "_beam_search"])
def test_the_stub_has_all_that_this_release_s_loops_need(loop):
    """Otherwise a probe would give its default."""
    probes._run(getattr(probes._Stock, loop), stub := probes._Stub())
    assert stub.events == ["stop"]


@pytest.mark.parametrize("probe", [probes.beam_search, probes.streams_before_stopping])
def test_a_probe_neither_depends_on_its_surroundings_nor_changes_them(probe, monkeypatch, capfd):
    expected, state = probe.__wrapped__(), torch.get_rng_state()
    monkeypatch.setattr(hf.GenerationMixin, "_get_top_k_continuations", None)
    with fd.patched(), torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert probe.__wrapped__() == expected
    assert torch.equal(torch.get_rng_state(), state) and capfd.readouterr() == ("", "")
