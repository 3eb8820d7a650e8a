"""The sweep of all model types. `python -m tests.sweep` runs it too, and writes the manual's tables."""

import re
from unittest.mock import ANY

import pytest
import torch
import transformers as hf

from hf_fastdecode.hf import loops

from .architectures import CATALOGUE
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
IN_PIECES, EAGER = "deepseek_v32 deepseek_v4 gpt_neo switch_transformers", "bloom xlnet"
EXPECTED = {name: (kind, "replayed") for kind, names in REPLAYED.items() for name in names.split()}
EXPECTED |= dict.fromkeys(IN_PIECES.split(), ("text", "in pieces")) | dict.fromkeys(EAGER.split(), ("text", "eager"))


MANUAL = PAGE_OF_MODELS.read_text()


def path_in_the_manual(model_type):
    replayed, pieces, eager, *_ = re.split(r"\| Replayed in pieces|\| Eager, because|\| Replayed, but", MANUAL)
    if f"| `{model_type}` |" in pieces:
        return ANY, "in pieces"
    if row := re.search(rf"^\| (\w+) \| \d+ \|.*`{model_type}`", replayed, re.MULTILINE):
        return row[1], "replayed"
    return (ANY, "eager") if re.search(rf"\| [^|]*`{model_type}`[^|]* \|$", eager, re.MULTILINE) else None


@pytest.mark.slow
@pytest.mark.skipif(bool(loops.too_old_to_replay()), reason="the tiny configs are those of transformers 5")
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[pytest.mark.every_transformers] * (name in EXPECTED)) for name in CATALOGUE],
)
def test_results_are_stock_s(model_type, monkeypatch):
    """On any release no type is wrong, and the commonest keep their path. On the manual's release all do."""
    if not ON_GPU:
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # with which features follow the size of a batch
    found = outcome(model_type)
    assert found["forward"] != "wrong", found
    is_manual_s = f"wrote these tables with transformers {hf.__version__} " in MANUAL
    if expected := path_in_the_manual(model_type) if is_manual_s else EXPECTED.get(model_type):
        assert (found.get("kind"), found["forward"]) == expected, found
    elif found["forward"] == "not built":
        pytest.skip(f"no tiny model of it works: {found['reasons'][0]}")


def test_the_manual_lists_each_by_its_path():
    assert {name: path_in_the_manual(name) for name in EXPECTED} == EXPECTED
