"""A part of the sweep of all model types. `python -m tests.sweep` runs the whole."""

import re

import pytest

from hf_fastdecode import compat

from .helpers import ON_GPU
from .sweep import PAGE_OF_MODELS, outcome

REPLAYED = {
    "text": "cohere2 gemma3n_text gemma4_text glm4 gpt_oss granite llama4_text m2m_100 mbart ministral mixtral mt5 "
    "olmo2 opt pegasus phi smollm3 starcoder2 xglm bamba deepseek_v3 falcon_h1 glm4_moe_lite jamba kimi_linear "
    "lfm2_moe mamba mamba2 nemotron_h qwen3_5_text qwen3_moe qwen3_next",
    "images": "gemma3 gemma4 llava mistral3 paligemma qwen2_5_vl qwen3_5 qwen3_vl qwen3_vl_moe smolvlm "
    "vision-encoder-decoder",
    "sound": "moonshine qwen2_audio",
}
EAGER = "bloom xlnet"
EXPECTED = {name: (kind, "replayed") for kind, names in REPLAYED.items() for name in names.split()}
EXPECTED |= dict.fromkeys(EAGER.split(), ("text", "eager"))


@pytest.mark.slow
@pytest.mark.skipif(bool(compat.too_old_to_replay()), reason="the tiny configs are those of transformers 5")
@pytest.mark.parametrize("model_type", EXPECTED)
def test_results_are_stock_s(model_type, monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    found = outcome(model_type)
    assert (found.get("kind"), found["forward"]) == EXPECTED[model_type], found


def test_the_manual_lists_each_by_its_path():
    replayed, eager = re.split(r"\| Eager, because", PAGE_OF_MODELS.read_text().partition("The sweep could make")[0])
    for model_type, (kind, forward) in EXPECTED.items():
        pattern = rf"^\| {kind} \|.*`{model_type}`" if forward == "replayed" else f"`{model_type}`"
        assert re.search(pattern, replayed if forward == "replayed" else eager, re.MULTILINE), model_type
