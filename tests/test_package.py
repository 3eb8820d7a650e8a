import ast
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from .grammars.helpers import MODEL_VOCAB, byte_tokenizer
from .models import build, prompts

ROOT = Path(__file__).parents[1]
LAYERS = ["warming", "explaining", "patching", "seams", "registry", "switches", "generation", "engine", "runner"]
LAYERS += ["model", "cache", "processors", "grammars", "hf", "beams", "ops", "kernels", "fallbacks"]


def imports_of(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*ROOT.glob(f"hf_fastdecode/{layer}.py"), *ROOT.glob(f"hf_fastdecode/{layer}/**/*.py")]
    forbidden = [f"hf_fastdecode.{above}" for above in LAYERS[: LAYERS.index(layer)]]
    if LAYERS.index(layer) > LAYERS.index("hf"):
        forbidden.append("transformers")
    assert paths
    assert [(path.name, name) for path in paths for name in imports_of(path) if name.startswith(tuple(forbidden))] == []


@pytest.mark.every_transformers
def test_private_names_of_transformers_stand_in_one_folder():
    owners = (hf.GenerationMixin, hf.PreTrainedModel, hf.PretrainedConfig(), hf.GenerationConfig(), hf.DynamicCache())
    owners += (hf.cache_utils.DynamicSlidingWindowLayer,)
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    private -= set(dir(torch.nn.Module()))
    assert "_beam_search" in private
    found = [
        (path.name, name)
        for path in ROOT.glob("hf_fastdecode/**/*.py")
        if path.parent.name != "hf"
        for name in re.findall(r'(?:(?<!self)\.|")(_[a-z]\w*)', path.read_text())
        if name in private
    ]
    assert found == []


def test_every_public_name_is_in_the_manual():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("usage.md", "api.md", "samplers.md"))
    assert [name for name in [*fd.__all__, *fd.ops.__all__] if name not in manual] == []


@pytest.mark.every_transformers
def test_the_code_in_the_manual_runs():
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    given = {"fd": fd, "torch": torch, "tokenizer": byte_tokenizer()}
    assert blocks
    for block in blocks:
        exec(block, given | {"model": build("llama", vocab_size=MODEL_VOCAB), "inputs": prompts(1)})


def test_ci_runs_the_readme_s_test_command_first():
    (command,) = [line for line in (ROOT / "README.md").read_text().splitlines() if "pytest" in line]
    steps = [
        line for line in (ROOT / ".ci" / "run").read_text().splitlines() if re.match(r"python|install |tests ", line)
    ]
    assert steps[0] == command
